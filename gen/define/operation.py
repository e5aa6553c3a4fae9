"""What an operation is: a formula over declared tensors, and whatever it has of its own."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property, lru_cache, wraps
from typing import Any

import numpy as np

from kernelgate.case import Signature
from kernelgate.dtypes import BF16, F32
from kernelgate.errors import Unsupported
from kernelgate.roles import Role
from kernelgate.rules import Rule
from kernelgate.tiled import Shape, Tiled

from .axes import Axes, Tensor, batch_axes, names_in, roles_of
from .draws import Draws
from .geometry import FloatType, geometry_of
from .trace import Place

Arrays = dict[str, np.ndarray]
Stage = Callable[..., Any]  # one step of a reference, which a model may replace
Stages = dict[str, Any]  # replacements for a reference's stages or a case's parameters, by name


@dataclass(frozen=True)
class Draft:
    """A case before its tensors exist: listing drafts is cheap, building them is not."""

    id: str
    hazard: str  # the fault that it hunts, in a sentence
    inputs: Callable[[Draws], Arrays]
    params: Mapping[str, Any] = field(default_factory=dict)
    # The full shapes of tiled tensors. An output's size that is None is that of its tile.
    repeated: Mapping[str, Shape] = field(default_factory=dict)
    tiles: Mapping[str, Shape] = field(default_factory=dict)  # the inputs' stored shapes, if known
    profiles: Sequence[str] | None = None  # by default, all of the operation's
    flops: int | None = None  # marks a model-sized case, which `gate bench` times
    moved: int | None = None  # the bytes that such a case must move, if not all of its tensors
    milder: Sequence[Callable[[Draws], Arrays]] = ()  # inputs to try if those have no finite bound
    is_dispensable: bool = False  # ... and whether the case is left out if none has


@dataclass(frozen=True)
class Expected:
    """What one profile demands of one case."""

    outputs: Arrays  # the reference in the outputs' own types, which must pass the rules
    rules: Sequence[Rule]
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Model:
    """A kernel written over the reference's stages: a correct variant or a known mistake.

    `compute` takes a case's inputs and parameters, and `profile` if it names that. It returns the
    output (a dict for several), rounded or not, or raises Unsupported where it does not apply.
    """

    name: str  # for a mistake, it completes "looks like: ..."
    compute: Callable[..., Any]
    profiles: Sequence[str] | None = None  # by default, all of the operation's
    is_derived: bool = False  # nobody chose it for this formula, so it may change nothing there


def varied(reference: Callable[..., Any], name: str, /, *profiles: str, **changes: Any) -> Model:
    """The reference with some of its stages, or of the case's parameters, replaced."""

    @wraps(reference)
    def compute(**case: Any) -> Any:
        return reference(**case | changes)

    return Model(name, compute, profiles or None)


def models(
    reference: Callable[..., Any], table: Mapping[str, Stages], *profiles: str
) -> list[Model]:
    return [varied(reference, name, *profiles, **changes) for name, changes in table.items()]


@dataclass(frozen=True)
class Operation:
    """Made by `operation`. Each part that is left out follows from the formula."""

    formula: Callable[..., Any]
    tensors: Mapping[str, Tensor]
    name: str
    family: str  # its file
    revision: int = 1  # rises when its meaning changes
    profiles: Sequence[str] = ("f32", "half")
    batch: str | None = None  # the axis of independent rows, if not the outputs' first; "" for none
    # Rules that are derived by hand, from a case's inputs and parameters, and `profile` if named.
    expect: Callable[..., Expected] | None = None
    # The same for all profiles at once, where they share the work. It leaves out one that cannot
    # judge the case. It and the models get each input as `Tiled`, so that a long axis stays short.
    expect_all: Callable[..., dict[str, Expected]] | None = None
    cases: Callable[[], Iterable[Draft]] | None = None
    # Its hazards at one shape. The annotation of its parameter says which geometry it takes.
    at_shape: Callable[[Any], Iterable[Draft]] | None = None
    variants: Sequence[Model] = ()
    mistakes: Sequence[Model] = ()
    derives_models: bool = True  # False if those two lists are whole, and `separable` is given
    typical: Mapping[str, Any] = field(default_factory=dict)  # for parameters without a default
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # the only ones of some axes
    # For `case_from`: the types of the first input, and those of others besides the first's.
    input_types: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # It is given a user's arguments by name, and raises GateError if they break the contract.
    # It may return some of them in the form that a case holds: completed, or `Tiled`.
    admit: Callable[..., Mapping[str, Any] | None] = lambda **_: None
    # What `completed` finds out about a formula.
    finds_cases: bool = False
    multiples: Mapping[str, int] = field(default_factory=dict)  # of which an axis's sizes must be
    sentinels: Collection[
        tuple[str, int]
    ] = ()  # integer inputs, and values that they are tested for
    separable: Collection[str] = ()  # axes whose places do not bear on each other
    notes: Sequence[str] = ()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.formula(*arguments, **named)

    def using(self, **parts: Any) -> "Operation":
        """The operation, with these fields of its own."""
        return replace(self, **parts)

    @cached_property
    def signature(self) -> Signature:
        arguments = inspect.signature(self.expect or self.formula).parameters
        defaults = {name: one.default for name, one in arguments.items() if name != "profile"}
        needed = [name for name in defaults if defaults[name] is inspect.Parameter.empty]
        always = [n for n, v in defaults.items() if self.finds_cases and v is not None]
        outputs = [n for n, t in self.tensors.items() if n not in defaults or t.role == "state"]
        return Signature(
            self.name,
            self.revision,
            inputs=[name for name in needed if name in self.tensors],
            params=[n for n in defaults if n in needed + always and n not in self.tensors],
            options={name: default for name, default in defaults.items() if name not in needed},
            outputs=outputs,
            profiles=list(self.profiles),
            optional_outputs=[name for name in outputs if self.tensors[name].optional],
            optional_inputs=[n for n in defaults if n in self.tensors and n not in needed],
        )

    def roles(self, params: Mapping[str, Any]) -> dict[str, Role]:
        known = self.with_defaults(params)
        return roles_of(self.tensors, self.signature.outputs, known, self.batch)

    @property
    def is_by_hand(self) -> bool:
        """Whether its rules are, so that its formula need not be one that can be traced."""
        return bool(self.expect or self.expect_all)

    @property
    def place(self) -> Place:
        code = self.formula.__code__
        return Place(code.co_filename, code.co_firstlineno, 0)

    @property
    def inputs(self) -> list[str]:
        """The optional ones too."""
        return [n for n in self.tensors if n in (*self.signature.inputs, *self.signature.options)]

    @property
    def type_parameters(self) -> list[str]:
        return [t.dtype for t in self.tensors.values() if t.dtype in self.signature.options]  # type: ignore[misc]

    @property
    def usual(self) -> dict[str, Any]:
        """A value for each parameter."""
        defaults = {n: v for n, v in self.signature.options.items() if n not in self.tensors}
        return {**self.typical, **defaults}

    @property
    def axes(self) -> list[str]:
        """Those whose sizes a case chooses, in the order of an id and of --shape."""
        tensors = [self.tensors[name] for name in self.inputs]
        spelled = (axis for one in tensors for axis in (*one.axes(self.usual), *one.over))
        found = (name for axis in spelled for name in names_in(axis) if name not in self.usual)
        return list(dict.fromkeys(found))

    @property
    def batch_axis(self) -> str:
        """In a ragged batch, that of the sequences. Empty if there is none."""
        if self.batch is not None:
            return self.batch
        found = batch_axes(self.tensors, self.signature.outputs, self.usual)
        ragged = {axis for one in self.tensors.values() for axis in one.over}
        return next((axis for axis in self.axes if axis in found - ragged), "")

    def with_defaults(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.signature.options, **params}

    def writes_through(self, index: str) -> bool:
        """Whether it points into a state, so that its values must be distinct."""
        pools = (t.axes(self.usual) for t in self.tensors.values() if t.role == "state")
        return any(set(self.tensors[index].over) & set(axes) for axes in pools)

    def case_type(self, arguments: Mapping[str, Any]) -> np.dtype:
        """That of the tensors which have none of their own; if quantized, that of the result."""
        usual = (n for n in self.inputs if not self.tensors[n].dtype and n in arguments)
        dtype = next((arguments[name].dtype for name in usual), F32)
        result = self.tensors[self.signature.outputs[0]]
        return dtype if dtype.itemsize > 1 else result.type(BF16, self.with_defaults(arguments))

    def types(self, arguments: Mapping[str, Any]) -> dict[str, np.dtype]:
        usual = self.case_type(arguments)
        states = {n: arguments[n].dtype for n, t in self.tensors.items() if t.role == "state"}
        return {name: one.type(usual, arguments) for name, one in self.tensors.items()} | states

    def named(self, result: Any) -> dict[str, Any]:
        """What a formula returns, by name: an output, several in order, or a dict of some."""
        names = self.signature.outputs
        if not isinstance(result, Mapping):
            values = result if isinstance(result, tuple) else (result,)
            if len(values) != len(names):
                raise ValueError(f"it returns {len(values)} of the outputs {', '.join(names)}")
            result = dict(zip(names, values, strict=True))
        found = {
            n: v if np.ndim(v) else np.reshape(v, 1) for n, v in result.items() if v is not None
        }
        if not found or found.keys() - set(names):
            raise ValueError(f"it returns {', '.join(found) or 'nothing'}, not {', '.join(names)}")
        return found

    def operands(self, tiles: Mapping[str, Tiled], params: Mapping[str, Any]) -> Arrays:
        """What the formula runs on: the tiles, but whole along an axis that it may sum over."""
        if self.expect_all:
            return dict(tiles)  # type: ignore[arg-type]
        known, arrays = self.with_defaults(params), {}
        for name, tiled in tiles.items():
            axes = self.tensors[name].axes(known) if not self.expect else []
            whole = [axis not in self.separable for axis in axes] or False
            arrays[name] = Tiled(
                tiled.tile, tuple(np.where(whole, tiled.shape, tiled.tile.shape))
            ).whole()
        return arrays

    def window(self, output: str, tiles: Mapping[str, Tiled], params: Mapping[str, Any]) -> Any:
        """The part of the formula's result that the rest repeats."""
        known = self.with_defaults(params)
        cut = {
            axis: period
            for name, tiled in tiles.items()
            for axis, period, size in zip(
                self.tensors[name].axes(known), tiled.tile.shape, tiled.shape, strict=True
            )
            if period < size
        }
        return tuple(slice(cut.get(axis)) for axis in self.tensors[output].axes(known))

    def drafts(self) -> Iterable[Draft]:
        assert self.cases
        return self.cases()

    @cached_property
    def geometry(self) -> Any:
        """What `at_shape` takes: the class that it names, or else one made from the axes."""
        if not self.at_shape:
            return None
        (named,) = inspect.signature(self.at_shape).parameters.values()
        return named.annotation if is_dataclass(named.annotation) else self._own_geometry

    @cached_property
    def _own_geometry(self) -> Any:
        arguments = inspect.signature(self.formula, eval_str=True).parameters
        keys = {n: (arguments[n].annotation, v) for n, v in self.usual.items()}
        keys |= dict.fromkeys(self.type_parameters, (FloatType, None))
        return geometry_of(self.name, {axis: axis in self.separable for axis in self.axes}, keys)


def operation(**tensors: Axes | Tensor) -> Callable[[Callable[..., Any]], Operation]:
    """Make a NumPy formula an operation, given the axes of each of its tensors.

    Names that are no argument are outputs. Their first axis is the batch, and inputs without it
    are weights.
    """
    declared = {name: t if isinstance(t, Tensor) else Tensor(t) for name, t in tensors.items()}
    return lambda formula: Operation(formula, declared, formula.__name__, formula.__name__)


def apply_change(change: Stage, known: Mapping[str, Any]) -> Any:
    """Call it with the values that it names. Where one is missing, its model does not apply."""
    needs = _needs(change)
    if any(known.get(need) is None for need in needs):
        raise Unsupported
    return change(**{need: known[need] for need in needs})


@lru_cache(maxsize=4096)
def _needs(change: Stage) -> list[str]:
    return [
        name
        for name, one in inspect.signature(change).parameters.items()
        if one.default is one.empty
    ]


@lru_cache(maxsize=4096)
def names_profile(function: Callable[..., Any]) -> bool:
    return "profile" in inspect.signature(function).parameters


def call(function: Callable[..., Any], arguments: Mapping[str, Any], profile: str) -> Any:
    """Call a reference or a model. Overflow and NaN are often the point, so NumPy keeps quiet."""
    named = {"profile": profile} if names_profile(function) else {}
    with np.errstate(all="ignore"):
        return function(**arguments, **named)

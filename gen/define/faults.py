"""The known mistakes and the correct variants that follow from a formula's primitive steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, F32, rounded, type_of
from kernelgate.errors import Unsupported

from .accumulators import summed_in
from .bounds import U32, row_sum
from .operation import Arrays, Model, Operation, Stage, apply_change
from .reading import FormulaError, read_again
from .replay import replay, roundable
from .roundings import in_lanes, to_bf16, to_f16, truncated, without_f16_subnormals
from .trace import Place, Program, Step

LOG2_E = 1 / np.log(2)


def changed(
    operation: Operation, table: Mapping[str, Mapping[str, Any]], *profiles: str
) -> list[Model]:
    """Models in which some of the formula's parameters, variables or outputs have other values.

    Each new value is a function, which names what it needs of those, of the inputs and `dtype`.
    It may call the old one `value`.
    """

    def compute(changes: Mapping[str, Stage], /, **case: Any) -> Arrays:
        floats = [n for n in case if n in operation.tensors and type_of(case[n].dtype).is_float]
        given = case | {name: case[name].astype(F32) for name in floats}
        known = operation.with_defaults(given) | {"dtype": operation.case_type(case)}

        def new(name: str, **more: Any) -> Any:
            scope = known | more
            return apply_change(changes[name], scope | {"value": scope.get(name)})

        def change(step: Step, _: list[np.ndarray], value: np.ndarray) -> Any:
            names = [name for name, one in variables.items() if one is step]
            known.update(dict.fromkeys(names, value))
            for name in changes.keys() & names:
                known[name] = value = new(name)
            return value

        case |= {name: new(name) for name in changes if name in known}
        program = read_again(operation, case)
        variables = {n: s for n, s in program.named.items() if n not in {*known, *program.outputs}}
        outputs = replay(program, case, change)
        return outputs | {name: new(name, **outputs) for name in changes.keys() & outputs.keys()}

    return [
        Model(name, partial(compute, changes), profiles or None) for name, changes in table.items()
    ]


def narrowed(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A change: the value is rounded to the tensors' type."""
    return rounded(value, dtype)


def _peak(values: np.ndarray) -> np.ndarray:
    return values.max(axis=-1, keepdims=True)


def _counting(times: Callable[[np.ndarray, int], np.ndarray]) -> Stage:
    """A sum that takes term i of n `times(i, n)` times."""
    return lambda t: row_sum(t * times(np.arange(t.shape[-1]), t.shape[-1]).astype(F32))


def _whole_tree_levels(i: np.ndarray, n: int) -> np.ndarray:
    """With 8 elements to a thread, a halving tree reaches only a power of two of the warps."""
    return i // 256 < 1 << max(((n + 255) // 256).bit_length() - 1, 0)


def _polynomial_exp(power: np.ndarray, coefficients: list[float]) -> np.ndarray:
    """2 to the whole part of the power, times a polynomial in its fraction."""
    whole, fraction = np.divmod(np.maximum(power, -200) * LOG2_E, 1)
    return np.exp2(whole) * np.polyval(coefficients, fraction) * (power > -200)


def _flushed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return without_f16_subnormals(values) if dtype == F16 else values


def _one_newton_step(x: np.ndarray) -> np.ndarray:
    guess = (0x5F3759DF - (np.array(x).view(np.int32) >> 1)).view(F32)
    return 1 / (guess * (1.5 - 0.5 * x * guess * guess))


def _product_in(dtype: np.dtype, depth: int, narrow: Stage = rounded) -> Stage:
    """A long product takes at most 512 steps."""
    return lambda a, b: summed_in(dtype, max(depth, a.shape[-1] // 512), narrow)(a, b)


def to_tf32(values: np.ndarray) -> np.ndarray:
    return (np.array(values).view(np.int32) & -(1 << 13)).view(F32)


# For each kind of step: its name, and what can go wrong in it, as a function of its arguments.
_WRONG_STEPS: dict[str, tuple[str, dict[str, Stage]]] = {
    "sum": ("the sum", {
        "misses the last element": _counting(lambda i, n: i < n - 1),
        "misses the elements past a multiple of 8": _counting(lambda i, n: i < n - n % 8),
        "repeats the last element to fill a warp":
            _counting(lambda i, n: 1 + (i == n - 1) * (-n % 32)),
        "counts the first element twice": _counting(lambda i, n: 1 + (i == 0)),
        "covers only the first warp's elements": _counting(lambda i, n: i % 256 < 32),
        "covers only the first 1,024 elements": _counting(lambda i, n: i < 1024),
        "covers only the first 65,536 elements": _counting(lambda i, n: i < 65536),
        "loses the warps past a power of two": _counting(_whole_tree_levels),
        "runs into the next row to fill a vector":
            lambda t: row_sum(t) + row_sum(np.roll(t, -1, axis=0)[..., : -t.shape[-1] % 8]),
        "is not reset between rows": lambda t: np.cumsum(row_sum(t), axis=0),
        "of the first row serves every row": lambda t: row_sum(t[:1]),
        "is accumulated in f16": lambda t: in_lanes(t, 32, F16),
        "is accumulated in bf16": lambda t: in_lanes(t, 32, BF16),
        "is stored as f16": lambda t: to_f16(row_sum(t)),
    }),
    "mean": ("the mean", {
        "divides by n - 1": lambda total, n: total / (n - 1),
        "divides by a padded width": lambda total, n: total / (n + -n % 32),
        "is not divided by n": lambda total, n: total,
    }),
    "max": ("the peak", {
        "starts at 0": lambda x: np.maximum(_peak(x), 0),
        "is not subtracted": lambda x: 0,
        "is the largest magnitude": lambda x: _peak(np.abs(np.where(x > -np.inf, x, 0))),
        "misses the last element": lambda x: _peak(x[..., : max(x.shape[-1] - 1, 1)]),
        "covers only the first 1,024 elements": lambda x: _peak(x[..., :1024]),
        "of all rows serves each": np.max,
    }),
    "cumsum": ("the running sum", {
        "leaves out its own term": lambda t: t.cumsum(axis=-1) - t,
        "starts again after 1,024 terms": lambda t: np.concatenate(
            [part.cumsum(axis=-1) for part in np.split(t, range(1024, t.shape[-1], 1024), -1)], -1),
        "is accumulated in f16": lambda t: t.cumsum(axis=-1, dtype=F16),
    }),
    "matmul": ("the product", {
        "misses its last term": lambda a, b: a[..., :-1] @ b[..., :-1, :],
        "misses the terms past a multiple of 32":
            lambda a, b: a[..., : (k := a.shape[-1] // 32 * 32)] @ b[..., :k, :],
        "is accumulated in f16": _product_in(F16, 16),
        "is accumulated in bf16": _product_in(BF16, 16),
        "cuts its operands to TF32": lambda a, b: to_tf32(a) @ to_tf32(b),
    }),
    "exp": ("exp", {
        "is exp2, without log2 e": np.exp2,
        "has log2 e cut to 1.44": lambda x: np.exp2(1.44 * x),
        "is a linear bit trick": partial(_polynomial_exp, coefficients=[1, 1]),
        "is a cubic": partial(_polynomial_exp, coefficients=[0.0771, 0.2276, 0.6951, 1]),
        "comes from an f16 table": lambda x: to_f16(np.exp(to_f16(x))),
    }),
    "sqrt": ("the root", {
        "is left out": lambda x: x,
        "is a bit trick with one Newton step": _one_newton_step,
        "is a 12-bit estimate": lambda x: 1 / truncated(x**-0.5, F16),
    }),
    "tanh": ("tanh", {
        "is an 11-bit estimate": lambda x: truncated(np.tanh(x), F16),
        "overflows as (e - 1) / (e + 1)": lambda x: np.where(x > 44.4, np.nan, np.tanh(x)),
    }),
    "erf": ("erf", {"is approximated by tanh": lambda x: np.tanh(1.128379 * x + 0.100911 * x**3)}),
    "log": ("log", {"is log2": np.log2}),
    "log1p": ("log1p", {"is log(1 + x)": lambda x: np.log(1 + x)}),
    "expm1": ("expm1", {"is exp(x) - 1": lambda x: np.exp(x) - 1}),
    "sin": ("the sine", {"takes its angle in f16": lambda x: np.sin(to_f16(x))}),
    "cos": ("the cosine", {"takes its angle in f16": lambda x: np.cos(to_f16(x))}),
    "square": ("the square", {"is taken in f16": lambda x, _: to_f16(x * x)}),
}  # fmt: skip
_WRONG_STORES: dict[str, Stage] = {
    "{} is truncated, not rounded": truncated,
    "{} passes through f16": lambda y, _: to_f16(y),
    "{} passes through bf16": lambda y, _: to_bf16(y),
    "{} is 0.2% too large": lambda y, _: y * 1.002,
    "{} is zero past the last whole vector": (
        lambda y, _: np.where(np.arange(y.shape[-1]) < y.shape[-1] // 8 * 8, y, 0)
    ),
    "f16 subnormals are flushed in {}": _flushed,
}
_WRONG_WEIGHTS: dict[str, Stage] = {
    "the index of {} wraps at 1,024": lambda w: w.take(np.arange(w.shape[-1]) % 1024, -1),
    "neighbours in {} are swapped": lambda w: w.take(np.arange(w.shape[-1]) ^ 1, -1, mode="clip"),
    "{} is rounded to bf16": lambda w: to_bf16(w).astype(w.dtype),
}


def _in_step(operation: Operation, kind: str, place: Place, wrong: Stage, /, **case: Any) -> Arrays:
    def change(step: Step, args: list[np.ndarray], value: np.ndarray) -> Any:
        is_it = step.place == place and step.kind == kind and value.size and args[0].size
        return wrong(*args) if is_it else value

    return replay(read_again(operation, case), case, change)


def _outside_the_root(step: Step, known: Mapping[Step, np.ndarray]) -> Any:
    """√a + c for √(a + c), where c is a constant."""
    if step.op == "sqrt" and (total := step.args[0].origin).op == "add":
        constant, other = sorted(total.args, key=lambda one: one.is_data)
        if not constant.is_data and other.shape == step.shape:
            return np.sqrt(known[other]) + known[constant]
    return None


def _in_one_pass(step: Step, known: Mapping[Step, np.ndarray]) -> Any:
    """Σx² - n · mean² for Σ(x - mean)²."""
    if step.op == "sum" and (square := step.args[0]).kind == "square":
        centred = square.args[0]
        if centred.op == "subtract" and centred.args[1].origin.kind == "mean":
            x, mean = (known[one] for one in centred.args)
            return row_sum(x * x) - row_sum(x) * mean if mean.shape == step.shape else None
    return None


# Mistakes that span several steps. Each gives None for a step that does not end its pattern.
_WRONG_FORMS: dict[str, Stage] = {
    "eps is added outside the root": _outside_the_root,
    "the variance is E[x²] - E[x]²": _in_one_pass,
}


def _in_form(operation: Operation, wrong: Stage, /, **case: Any) -> Arrays:
    known: dict[Step, np.ndarray] = {}

    def change(step: Step, _: list[np.ndarray], value: np.ndarray) -> Any:
        other = wrong(step, known)
        return known.setdefault(step, value if other is None else other)

    return replay(read_again(operation, case), case, change)


def _in_store(operation: Operation, name: str, wrong: Stage, /, **case: Any) -> Arrays:
    if name not in (outputs := replay(read_again(operation, case), case)):
        raise Unsupported
    return outputs | {name: wrong(outputs[name], operation.types(case)[name])}


def _in_argument(operation: Operation, name: str, wrong: Stage, /, **case: Any) -> Arrays:
    if case.get(name) is None:
        raise Unsupported
    case[name] = wrong(case[name])
    try:
        return replay(read_again(operation, case), case)
    except FormulaError as error:  # an option on which the shapes depend
        raise Unsupported from error


def derived_mistakes(operation: Operation, programs: Sequence[Program]) -> Iterator[Model]:
    """`programs` are readings of the formula that between them take each of its branches."""

    def model(name: str, compute: Callable[..., Arrays], *given: Any, quiet: bool = False) -> Model:
        # What is quieter than two roundings is no mistake where every step may be rounded.
        profiles = operation.profiles[:1] if quiet else None
        return Model(name, partial(compute, operation, *given), profiles, is_derived=True)

    for kind, (noun, faults) in _WRONG_STEPS.items():
        steps = [s for p in programs for s in p.steps if s.is_data and s.kind == kind]
        places = list({step.place: step for step in steps if not step.is_inner}.items())
        for place, step in places:
            of = " of squares" * (kind == "sum" and step.args[0].origin.kind == "square")
            on_line = [other for other, _ in places if other.line == place.line]
            number = f" no. {on_line.index(place) + 1}" * (len(on_line) > 1)
            where = f"{number} in line {place.line}" * (len(places) > 1)
            for words, wrong in faults.items():
                yield model(f"{noun}{of}{where} {words}", _in_step, kind, place, wrong)

    blanks = {s: np.ones(s.shape, F32) for program in programs for s in program.steps}
    for words, wrong in _WRONG_FORMS.items():
        if any(wrong(step, blanks) is not None for step in blanks):
            yield model(words, _in_form, wrong)

    signature, roles = operation.signature, operation.roles(operation.typical)
    for name in (name for name in signature.outputs if not operation.tensors[name].exact):
        for words, wrong in _WRONG_STORES.items():
            if operation.tensors[name].dtype == "f32" and wrong in (truncated, _flushed):
                continue  # it has no last rounding
            yield model(words.format(name), _in_store, name, wrong, quiet=wrong is truncated)
    for name, one in operation.tensors.items():
        if roles[name].kind == "weight" and one.is_float:
            yield from (
                model(w.format(name), _in_argument, name, f) for w, f in _WRONG_WEIGHTS.items()
            )
    for name, default in signature.options.items():
        if name not in operation.tensors and name not in operation.type_parameters:
            words = f"is fixed at {default}" if name in signature.params else "is ignored"
            yield model(f"{name} {words}", _in_argument, name, lambda _, default=default: default)


def _variant(
    operation: Operation, lanes: int, ulps: int, rounds: bool, /, *, profile: str, **case: Any
) -> Arrays:
    """Sums run in `lanes` chains, and with `ulps` the functions are the fast ones, so far off."""
    program, dtype = read_again(operation, case), operation.case_type(case)
    narrow = roundable(program, profile, dtype) if rounds else set()
    off = np.float32(1 + 2 * ulps * U32)
    forms: dict[str, Stage] = {"either": lambda *forms: forms[lanes.bit_length() % len(forms)]}
    if lanes:
        forms["sum"] = lambda terms: in_lanes(terms, lanes)
        forms["matmul"] = _product_in(F32, 8, truncated if ulps else rounded)
    if ulps:
        forms["divide"] = lambda a, b: a * (1 / b)
        forms["sqrt"] = lambda x: np.sqrt(x) * off
        forms["exp"] = lambda x: np.exp2(x * np.float32(LOG2_E)) * off
        forms["tanh"] = lambda x: 1 - 2 / (1 + np.exp(2 * x))

    def change(step: Step, args: list[np.ndarray], value: np.ndarray) -> Any:
        if step.op in forms and args[0].size:
            value = forms[step.op](*args)
        value = value * (np.abs(value) >= 2.0**-126) if ulps and step.args else value
        return rounded(value, dtype) if step in narrow else value

    return replay(program, case, change)


def derived_variants(operation: Operation) -> Iterator[Model]:
    for name, lanes, ulps, rounds in (
        ("the formula in float32", 0, 0, False),
        ("serial sums", 1, 0, False),
        ("serial sums, and every rounding that is allowed", 1, 0, True),
        ("32 lanes, and fast functions that err high", 32, 2, False),
        ("8 lanes, fast functions that err high, and every rounding", 8, 1, True),
        ("1,024 lanes, fast functions that err low, and every rounding", 1024, -2, True),
    ):
        yield Model(name, partial(_variant, operation, lanes, ulps, rounds), is_derived=True)

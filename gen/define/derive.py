"""Derives an operation's pass rules by running its formula on estimates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from kernelgate.dtypes import F32, F64, cast, type_of
from kernelgate.errors import GateError
from kernelgate.rules import Bounded, Exact, Rule
from kernelgate.tiled import Tiled

from . import primitives
from .bounds import SIGMAS, U32, bounded
from .estimate import Estimate, rearranged
from .operation import Expected, Operation, call
from .reading import read_for_bounds
from .replay import replay, roundable
from .trace import Program, Step
from .traced import COMPARISONS, LOGIC

_KEEP_VALUES = {"input", "move", "gather", "negative", "absolute", "max", "maximum", "minimum"}
_KEEP_VALUES |= {"where", "either", "sign", "mark"}
_NEAR_THE_LIMIT = 0.99  # of a type's range; a kernel's value may lie past it
_SLIGHT = 2.0**-10  # of a row's values: what an overflow may change
_VAGUE = 0.25  # of a row's values: an error that no test should pass


class Unbounded(GateError):
    """A correct kernel could give anything for these inputs."""


@np.errstate(all="ignore")
def expected(
    operation: Operation,
    tiles: Mapping[str, Tiled],
    params: Mapping[str, Any],
    profile: str,
    *,
    picky: bool = False,
    blames: bool = True,
    program: Program | None = None,
) -> Expected:
    """picky: refuse NaN, overflow and useless bounds.
    blames: a refusal names the line at fault, which takes another run.
    program: the formula, if it is read.
    """
    arguments = {**operation.operands(tiles, params), **params}
    if operation.expect_all:
        if profile not in (found := call(operation.expect_all, arguments, "")):
            raise Unbounded(f"profile {profile} does not judge these inputs")
        return found[profile]
    if operation.expect:
        return call(operation.expect, arguments, profile)
    types = operation.types(arguments)
    program = program or read_for_bounds(operation, arguments)
    run = _Run(
        program, arguments, profile, operation.case_type(arguments), types, operation.finds_cases
    )
    estimates, outputs = run.outputs(), {}
    rules: list[Rule] = []
    for name, estimate in estimates.items():
        window = operation.window(name, tiles, params)
        estimate = rearranged(itemgetter(window), [estimate])
        outputs[name] = cast(estimate.value, types[name])
        if not np.isfinite(estimate.radius).all() or (
            picky and not _is_sound(run, estimate, outputs[name])
        ):
            line = run.culprit(name) if blames else operation.place
            raise Unbounded(f"{line}: {name} has no finite bound in profile {profile}")
        if picky and _is_vague(estimate):
            place = program.outputs[name].place
            raise Unbounded(
                f"{place}: {name} has no useful bound in profile {profile}: it is all error"
            )
        is_nan, specified = np.isnan(estimate.value), None
        if is_nan.any() and any(step.op in ("sum", "max") for step in program.steps):
            batch = operation.roles(params)[name].batch  # a reduction may spread it, or drop it
            others = tuple(axis for axis in range(is_nan.ndim) if axis != batch)
            specified = np.broadcast_to(~is_nan.any(others, keepdims=True), is_nan.shape).copy()
        tensor = operation.tensors[name]
        is_moved = tensor.role == "state" and not np.any(estimate.radius)
        is_moved = is_moved and (not operation.finds_cases or _only_moves(program.outputs[name]))
        if tensor.exact or (is_moved and np.array_equal(outputs[name], estimate.value, True)):
            rules.append(Exact(name, outputs[name]))
        else:
            rule = _rule(name, estimate, types[name], specified)
            rules.append(replace(rule, any_infinity=tensor.any_infinity))
    return Expected(outputs, rules, operation.notes)


def _only_moves(output: Step) -> bool:
    """Arithmetic on zeros is exact too, but free to give either sign."""
    steps = {output}
    while steps and all(step.op in _KEEP_VALUES | {"constant"} for step in steps):
        steps = {one for step in steps for one in step.args if not one.is_truth}
    return not steps


def _is_sound(run: "_Run", estimate: Estimate, stored: np.ndarray) -> bool:
    """An infinity is a result only if the formula spells one, as a mask does."""
    largest = type_of(stored.dtype).limits[1] * _NEAR_THE_LIMIT
    fits = np.abs(estimate.value) + estimate.radius <= largest
    is_mask = any(
        step.op == "constant" and np.isinf(step.detail).any() for step in run.program.steps
    )
    saturates = not type_of(stored.dtype).has_infinity
    return bool(
        (fits | np.isinf(estimate.value) & is_mask | np.isfinite(estimate.value) & saturates).all()
    )


def _is_vague(estimate: Estimate) -> bool:
    sizes = np.abs(np.nan_to_num(estimate.value, posinf=0, neginf=0))
    is_vague = estimate.radius > _VAGUE * sizes.max(axis=-1, keepdims=True, initial=0) + 2.0**-24
    return bool(sizes.size and np.mean(is_vague | np.zeros(sizes.shape, bool)) > 0.5)


def _rule(name: str, estimate: Estimate, dtype: np.dtype, specified: np.ndarray | None) -> Bounded:
    estimate = estimate.keeping(lambda key, _: isinstance(key, primitives.WorkedOut))
    groups: dict[Step, list[np.ndarray]] = {}
    for key, one in estimate.shared.items():
        groups.setdefault(key.step, []).append(estimate.whole(one.slope))  # type: ignore[attr-defined]
    # A few roundings have a worst case under 7 sigma, and may well all lean one way.
    is_noise = SIGMAS * estimate.noise < estimate.cap
    return bounded(
        name,
        estimate.value,
        dtype,
        noise=np.where(is_noise, estimate.noise, 0),
        drift=estimate.drift + np.where(is_noise, 0, estimate.cap),
        shifts=list(groups.values()),
        leans=dtype != F32,
        specified=specified,
    )


@dataclass
class _Run:
    """One case, in one profile."""

    program: Program
    inputs: Mapping[str, Any]
    profile: str
    dtype: np.dtype
    types: Mapping[str, np.dtype]
    is_general: bool  # its cases are derived, so none keeps a kernel's order of sums in mind
    terms: dict[Step, int] = field(default_factory=dict)  # the most in a sum or product, but for 0
    overflows: dict[Step, np.ndarray] = field(default_factory=dict)  # where a kernel's value may

    @cached_property
    def _users(self) -> Mapping[Step, list[Step]]:
        return self.program.users()

    @cached_property
    def _roundable(self) -> set[Step]:
        return roundable(self.program, self.profile, self.dtype)

    def _limit(self, step: Step) -> float:
        if step.op in _KEEP_VALUES:
            return np.inf
        return type_of(self.dtype if step in self._roundable else F32).limits[1] * _NEAR_THE_LIMIT

    def outputs(self) -> dict[str, Estimate]:
        estimates: dict[str, Estimate] = self.program.evaluate(self._estimate)
        if not self.overflows:
            return estimates
        # An overflow may be harmless, as in 1 / (1 + exp(x)). What it changes is one more error.
        lost = replay(self.program, self.inputs, self._overflowing, F64)
        for name, one in estimates.items():
            change, sizes = (
                np.abs(lost[name] - one.value),
                np.nan_to_num(np.abs(one.value), posinf=0),
            )
            slight = _SLIGHT * sizes.max(axis=-1, keepdims=True, initial=0) + one.radius + 2.0**-24
            estimates[name] = one.erring(np.where(change <= slight, change, np.inf)).settled()
        return estimates

    def _overflowing(self, step: Step, args: list[np.ndarray], value: np.ndarray) -> np.ndarray:
        is_lost = (np.abs(value) > self._limit(step)) | self.overflows.get(step, False)
        return np.where(is_lost, value * np.inf, value)

    def culprit(self, output: str) -> str:
        """The line of the first step that leaves its range, or whose error has no bound."""
        found: list[Step] = []

        def watch(step: Step, args: list[Estimate]) -> Estimate:
            estimate = self._estimate(step, args)
            if step.args and not np.all(
                np.abs(estimate.value) + estimate.radius < self._limit(step)
            ):
                found.append(step)
            return estimate

        self.program.evaluate(watch)
        return str([*found, self.program.outputs[output]][0].place)

    def _estimate(self, step: Step, args: list[Estimate]) -> Estimate:
        if step.op == "divide":
            args[1] = self._rounded(step, primitives.reciprocal(args[1]), is_part=True).settled()
        if step.op not in ("move", "sum", "max", "mark"):
            ends = slice(-2) if step.op == "matmul" else slice(None)
            for place, source in enumerate(step.args):
                if step.op == "gather" or np.prod(source.shape[ends]) < np.prod(step.shape[ends]):
                    # A reciprocal's errors are not those of its operand.
                    key = (source, "reciprocal") if step.op == "divide" and place else source
                    args[place] = args[place].for_copies(key)
        result = self._rounded(step, self._in_float32(step, args))
        sizes, limit = np.abs(result.value), self._limit(step)
        if (sizes > limit * _SLIGHT).any():  # its error may take a value past the limit
            reach = np.fmax(np.abs(result.least), np.abs(result.most))
            if (is_lost := (sizes > limit) | (reach > limit) & np.isfinite(reach)).any():
                self.overflows[step] = is_lost
        return result.settled()

    def _in_float32(self, step: Step, args: list[Estimate]) -> Estimate:
        match step.op:
            case "input":
                return Estimate(self.inputs[step.detail].astype(F64))
            case "constant":
                return primitives.constant(step.detail, self.program.folding.get(step, 0.0))
            case "move" | "gather":
                return rearranged(step.detail, args)
            case "may_round":
                return args[0]
            case "mark":
                return step.detail.estimate(step, self.profile, self.dtype, *args)
            case "add" | "subtract":
                total = primitives.add(args[0], args[1], 1 if step.op == "add" else -1)
                return self._as_a_start(step, args, total)
            case "negative":
                return primitives.negative(args[0])
            case "multiply" | "divide":
                return primitives.multiply(args[0], args[1], 1 if step.op == "multiply" else 2)
            case "maximum" | "minimum":
                return primitives.maximum(getattr(np, step.op), *args)
            case "where":
                return primitives.where(*args)
            case "either":
                return primitives.either(step, *args)
            case "max":
                return self._peak(step, args[0])
            case "sum" | "cumsum":
                return self._sum(step, args[0])
            case "matmul":
                self._count(step, args[0].value, args[1].value.mT)
                return primitives.matmul(
                    step, args[0], args[1], self.dtype if step in self._roundable else None
                )
            case op if op in COMPARISONS | LOGIC:
                model: Any = primitives.logic if op in LOGIC else primitives.compare
                return model(getattr(np, op), *args)
        return primitives.function(step.op, args[0])

    def _count(self, step: Step, *factors: np.ndarray) -> None:
        if self.is_general and step.op != "cumsum":
            self.terms[step] = min(np.count_nonzero(one, -1).max(initial=0) for one in factors)

    def _as_a_start(self, step: Step, args: list[Estimate], total: Estimate) -> Estimate:
        """An accumulator may start at what is added to it, as at a bias. Each term then loses up
        to an ulp of that."""
        for source, start in zip(step.args, args[::-1], strict=True):
            source = source.origin
            if source.op == "multiply":  # a constant factor may go into an operand
                data = [one.origin for one in source.args if one.is_data]
                source = data[0] if len(data) == 1 else source
            if count := self.terms.get(source):
                total = total.erring(2 * U32 * count * np.nan_to_num(np.abs(start.value), posinf=0))
        return total

    def _sum(self, step: Step, terms: Estimate) -> Estimate:
        self._count(step, terms.value)
        source = step.args[0].origin
        rescales = source.op == "exp" and source.follows("max")
        is_moment = source.kind != "square" or source.follows("sum")  # a mean, or a variance
        return primitives.summed(
            step,
            terms,
            chain=np.inf if self.is_general else primitives.CHAIN,
            rescales=rescales,
            updates=bool(step.detail) and is_moment,
        )

    def _peak(self, step: Step, terms: Estimate) -> Estimate:
        """A shift that no output depends on, as in a softmax, may be off by any amount."""
        peak = primitives.peak(terms)
        if not (np.any(peak.drift) and np.any(peak.value + 1 != peak.value)):
            return peak
        usual, shifted = (
            replay(self.program, self.inputs, lambda s, _, v, by=by: v + by * (s is step), F64)  # type: ignore[misc]
            for by in (0, 1)
        )
        is_free = all(
            np.allclose(usual[n], shifted[n], 1e-8, 1e-300, equal_nan=True) for n in usual
        )
        return Estimate(peak.value, shared=peak.shared) if is_free else peak

    def _rounded(self, step: Step, estimate: Estimate, is_part: bool = False) -> Estimate:
        """With the rounding to 16 bits that the profile allows here. A reciprocal `is_part`."""
        if step not in self._roundable or (is_part and not step.args[1].is_data):
            return estimate
        if not (step.is_data or is_part):
            return primitives.rounded_as_it_is(step, estimate, self.dtype)
        if step.op == "may_round" and not (step.detail.scaled or self._feeds_a_product(step)):
            return primitives.rounded_as_it_is(step, estimate, self.dtype)
        stored = [self.types[name] for name, one in self.program.outputs.items() if one is step]
        is_last = not (self._users[step] or is_part) and set(stored) == {
            self.dtype
        }  # rounds anyway
        if is_last or (step.op in _KEEP_VALUES and not is_part):
            return estimate
        if is_part:  # its overflow is no step's, so nothing else would see it
            estimate = estimate.erring(
                np.where(np.abs(estimate.value) > self._limit(step), np.inf, 0)
            )
        if step.op in ("add", "subtract"):
            estimate = primitives.absorbing(step, estimate, self.dtype)
        return primitives.rounded_at_any_scale((step, is_part), estimate, self.dtype)

    def _feeds_a_product(self, step: Step) -> bool:
        return any(
            user.op == "matmul" or (user.op in ("move", "gather") and self._feeds_a_product(user))
            for user in self._users[step]
        )

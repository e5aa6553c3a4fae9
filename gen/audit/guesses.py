"""Descriptions of a fault that are on no list: one change to an argument, a step or an output.

Each function lists those that could matter on one case, the plainest first. A guess with a number
in it gets that number from the case.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from kernelgate.dtypes import F32, type_of
from kernelgate.terminal import count, plural

from ..define.faults import to_tf32
from ..define.operation import Stage
from ..define.roundings import to_bf16, to_f16
from ..define.trace import Step
from .suspect import Guess, Suspect, spelled

_NARROW: dict[str, Stage] = {"bf16": to_bf16, "f16": to_f16}
_COUNTS = sorted({*range(1, 9), *(m << power for m in (1, 3) for power in range(3, 17))})
_POWERS = [1 << power for power in range(1, 17)]
_LIMITS = (1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1, 5, 6, 7, 10, 15, 20, 30, 50, 80, 88, 100, 127,
           240, 448, 1e4, 65504)  # fmt: skip
_SIGNS = {"add": "+", "subtract": "-", "multiply": "·", "divide": "/", "matmul": "@"}
_TWINS = {
    "add": "subtract", "multiply": "divide", "maximum": "minimum", "sin": "cos", "exp": "exp2",
    "less": "less_equal", "greater": "greater_equal", "rint": "floor", "log": "log2",
}  # fmt: skip
_TWINS |= {b: a for a, b in _TWINS.items()}
_CARRIERS = ("move", "gather", "may_round", "mark", "either")


def guesses(seed: Suspect) -> Iterator[Guess]:
    if kept := next(filter(seed.is_unwritten, seed.wrong), None):  # many a change would give that
        yield Guess(f"{kept} keeps its old values", output=(kept, None), copies=kept)
        return
    for family in _options, _outputs, _inputs, _terms, _steps:
        yield from family(seed)


def _options(seed: Suspect) -> Iterator[Guess]:
    operation = seed.operation
    for name, default in operation.signature.options.items():
        given = seed.arguments.get(name, default)
        if isinstance(given, np.ndarray) or given != default:
            ignored = partial(lambda _, default: default, default=default)
            yield Guess(f"the option `{name}` has no effect", argument=(name, ignored))
    for name, value in operation.with_defaults(seed.case.params).items():
        if isinstance(value, Mapping):
            for key in value:
                yield from _parameter(seed, f"{name}'s {key}", value[key], partial(_in, name, key))
        elif name not in operation.type_parameters:
            yield from _parameter(seed, name, value, partial(lambda n, f: (n, f), name))


def _in(name: str, key: str, change: Stage) -> tuple[str, Stage]:
    return name, lambda given: {**given, key: change(given[key])}


def _parameter(seed: Suspect, name: str, value: Any, at: Stage) -> Iterator[Guess]:
    def were(words: object, change: Stage) -> Guess:
        return Guess(f"behaves as if {name} were {words}", argument=at(change))

    def fixed(other: Any) -> Guess:
        return were(spelled(other), lambda _: other)

    def times(factor: float) -> Guess:
        return were(f"{spelled(factor)} times its value", lambda v: v * factor)

    if isinstance(value, bool | str):
        field = getattr(seed.operation.geometry, "__dataclass_fields__", {}).get(name)
        choices = getattr(field.type.__metadata__[0], "choices", ()) if field else ()
        yield from map(fixed, [not value] if isinstance(value, bool) else choices)
    elif isinstance(value, int):
        yield from (were("1 more", lambda v: v + 1), were("1 less", lambda v: v - 1))
        yield from (were("doubled", lambda v: 2 * v), were("halved", lambda v: v // 2))
        yield from (fixed(other) for other in (1, *_POWERS) if other <= 4 * value)
    elif isinstance(value, float):
        yield from (fixed(0.0), fixed(1.0), were("negated", operator.neg))
        yield were("its reciprocal", lambda v: 1 / v)
        yield were("squared", lambda v: v * v)
        yield were("its square root", lambda v: abs(v) ** 0.5)
        for label, narrow in _NARROW.items():
            yield were(f"rounded to {label}", partial(lambda v, f: float(f(v)), f=narrow))
        if best := seed.search(fixed, value or 1.0):
            yield from seed.roundest(fixed, best)
            yield from seed.roundest(times, best / value) if value else ()


def _places(size: int, noun: str) -> Iterator[tuple[str, Stage]]:
    """Ways to get an index i of n wrong, each with words for the place that it then reads."""
    yield f"the {noun} before", lambda i, n: (i - 1) % n
    yield f"the next {noun}", lambda i, n: (i + 1) % n
    yield f"the last {noun}", lambda i, n: 0 * i + n - 1
    for j in range(min(size, 8)):
        yield f"{noun} {j}", partial(lambda i, n, j: 0 * i + j, j=j)
    for step in (step for step in (1, *_POWERS) if step < size):
        yield f"{noun} i XOR {step}", partial(lambda i, n, s: i ^ s, s=step)
        if step > 1:
            yield f"{noun} i mod {step}", partial(lambda i, n, s: i % s, s=step)
            yield f"{noun} i div {step}", partial(lambda i, n, s: i // s, s=step)
            yield f"{noun} i - {step}", partial(lambda i, n, s: (i - s) % n, s=step)
            yield f"{noun} i + {step}", partial(lambda i, n, s: (i + s) % n, s=step)
    yield f"the {plural(noun)} in reverse", lambda i, n: n - 1 - i
    yield f"the other half of the {plural(noun)}", lambda i, n: (i + n // 2) % n
    yield f"the first half of the {plural(noun)}, twice", lambda i, n: i % -(-n // 2)
    yield f"the even {plural(noun)}, then the odd", lambda i, n: np.r_[i[::2], i[1::2]]
    yield f"both halves of the {plural(noun)} in turn", lambda i, n: i // 2 + i % 2 * (n // 2)


def _misread(seed: Suspect, name: str, array: np.ndarray) -> Iterator[tuple[str, Stage]]:
    def taken(a: np.ndarray, axis: int, place: Stage) -> np.ndarray:
        return a.take(place(np.arange(a.shape[axis]), a.shape[axis]), axis, mode="clip")

    for axis, noun in enumerate(seed.case.roles[name].axes):
        for words, place in _places(array.shape[axis], noun) if array.shape[axis] > 1 else ():
            yield words, partial(taken, axis=axis, place=place)
    if array.ndim > 1:
        yield "the transposed layout", lambda a: a.swapaxes(-1, -2).reshape(a.shape)
        yield "a column-major layout", lambda a: a.reshape(a.shape[::-1]).T


def _outputs(seed: Suspect) -> Iterator[Guess]:
    for name in seed.wrong:
        right, floats = seed.right[name], type_of(seed.got[name].dtype).is_float
        for other, array in seed.arguments.items():
            if np.shape(array) == right.shape and floats and other != name:
                yield Guess(f"{name} is {other}, unchanged", output=(name, None), copies=other)
        if floats:
            yield from _fitted(seed, name, partial(lambda n, w, f: Guess(w, output=(n, f)), name))
        for words, change in _misread(seed, name, right):
            yield Guess(f"{name} holds the values of {words}", output=(name, change))
        for axis, noun in enumerate(seed.case.roles[name].axes):
            for j in seed.sources(name, axis):
                change = partial(lambda a, j, x: a.take([j], x, mode="clip"), j=j, x=axis)
                yield Guess(f"{name} holds the values of {noun} {j}", output=(name, change))


def _fitted(seed: Suspect, what: str, make: Callable[[str, Stage], Guess]) -> Iterator[Guess]:
    def times(gain: float) -> Guess:
        return make(f"behaves as if {what} were multiplied by {spelled(gain)}", lambda v: v * gain)

    def plus(shift: float) -> Guess:
        return make(f"behaves as if {spelled(shift)} were added to {what}", lambda v: v + shift)

    for guess, neutral in (times, 1.0), (plus, 0.0):
        if (best := seed.descend(guess, neutral)) is not None:
            yield from seed.roundest(guess, best)


def _inputs(seed: Suspect) -> Iterator[Guess]:
    arrays = {n: a for n, a in seed.arguments.items() if isinstance(a, np.ndarray) and a.size}
    for name, array in arrays.items():
        changes: dict[str, Stage] = {"all 1": np.ones_like, "all 0": np.zeros_like}
        if seed.case.roles[name].kind in ("index", "offsets"):
            changes = {}
        if type_of(array.dtype).is_float:
            changes |= {"negated": operator.neg, "its reciprocal": np.reciprocal}
            changes |= {"squared": np.square, "its magnitude": np.abs}
        elif array.itemsize > 1:
            changes |= {"1 more": lambda a: a + 1, "1 less": lambda a: a - 1}
            changes |= {"0, 1, 2, ...": lambda a: np.indices(a.shape)[-1]}
            changes |= {"cut to 8 bits": lambda a: a % 256, "cut to 16 bits": lambda a: a % 65536}
        else:
            changes = {"stored with its nibbles swapped": lambda a: a << 4 | a >> 4}
        changes |= {f"rounded to {label}": narrow for label, narrow in _NARROW.items()}
        for words, change in changes.items():
            yield Guess(f"behaves as if {name} were {words}", argument=(name, change))
    for a, b in combinations(arrays, 2):
        if (arrays[a].shape, arrays[a].dtype) == (arrays[b].shape, arrays[b].dtype):
            yield Guess(f"behaves as if {a} and {b} were swapped", swaps=(a, b))
            for one, other in (a, b), (b, a):
                yield Guess(f"{other} is read for {one}", argument=(one, None), copies=other)
    for name, array in arrays.items():
        for words, change in _misread(seed, name, array):
            yield Guess(f"{name} is read from {words}", argument=(name, change))


def _windows(size: int, noun: str) -> Iterator[tuple[str, Stage]]:
    """Which of n terms are kept, with words for that."""
    for k in (k for k in _COUNTS if k < size):
        some = noun if k == 1 else count(k, noun)
        yield f"lacks its last {some}", partial(lambda i, n, k: i < n - k, k=k)
        yield f"lacks its first {some}", partial(lambda i, n, k: i >= k, k=k)
        yield f"has only its first {some}", partial(lambda i, n, k: i < k, k=k)
    for k in (k for k in _POWERS if k < size):
        words = f"lacks the {plural(noun)} past a multiple of {k:,}"
        yield words, partial(lambda i, n, k: i < n - n % k, k=k)
        yield f"has only its last block of {k:,}", partial(lambda i, n, k: i >= ~-n // k * k, k=k)
        words = f"has only the first half of every {k:,} {plural(noun)}"
        yield words, partial(lambda i, n, k: i % k < k // 2, k=k)
        words = f"lacks the last of every {k:,} {plural(noun)}"
        yield words, partial(lambda i, n, k: i % k < k - 1, k=k)
    yield f"has only the first half of its {plural(noun)}", lambda i, n: i < n // 2


def _kept(values: np.ndarray, keep: Stage, rest: float = 0) -> np.ndarray:
    return np.where(keep(np.arange(values.shape[-1]), values.shape[-1]), values, F32.type(rest))


def _terms(seed: Suspect) -> Iterator[Guess]:
    """Without a formula, only an input's columns can stand for the terms of a sum."""
    shorter: dict[str, Stage] = {
        "sum": lambda keep, _, t: _kept(t, keep).sum(axis=-1, keepdims=True),
        "max": lambda keep, _, t: _kept(t, keep, -np.inf).max(axis=-1, keepdims=True),
        "matmul": lambda keep, _, a, b: _kept(a, keep) @ b,
        "exp": lambda keep, value, _: _kept(value, keep),
    }
    for step in sorted(seed.steps, key=lambda step: step.op == "exp"):
        if step.op in shorter and step.args[0].shape:
            what = {"sum": "the sum of", "max": "the peak of", "matmul": "the sum in"}.get(step.op)
            of = _name(seed, step.args[0] if step.op in ("sum", "max") else step)
            for words, keep in _windows(seed.longest(step), "term"):
                change = partial(shorter[step.op], keep)
                yield Guess(f"{what or 'each row of'} {of} {words}", step=(step, change))
            yield from _longer(step, f"{what} {of}") if step.op == "sum" else ()
    for name, array in seed.arguments.items() if not seed.steps else ():
        if isinstance(array, np.ndarray) and type_of(array.dtype).is_float:
            for words, keep in _windows(array.shape[-1], "term"):
                change = partial(_kept, keep=keep)
                yield Guess(f"the sum over {name} {words}", argument=(name, change))


def _longer(step: Step, what: str) -> Iterator[Guess]:
    def padded(width: Stage, total: Any, terms: np.ndarray, blank: np.ndarray) -> Any:
        return total + (width(terms.shape[-1]) - terms.shape[-1]) * blank[..., :1]

    yield Guess(f"{what} runs over all rows", step=(step, lambda total, _: total.sum()))
    widths = {"a power of two": lambda n: 1 << (n - 1).bit_length()}
    widths |= {f"a multiple of {k:,}": partial(lambda k, n: n + -n % k, k) for k in _POWERS[:12]}
    for words, width in widths.items():
        words = f"{what} includes padding up to {words}, whose inputs are 0"
        yield Guess(words, step=(step, partial(padded, width)), pads=True)


def _steps(seed: Suspect) -> Iterator[Guess]:
    def on_value(step: Step, words: str, change: Stage) -> Guess:
        return Guess(words, step=(step, lambda value, *_: change(value)))

    real = [step for step in seed.steps if not step.is_truth]
    for step in (step for step in real if step.op != "input"):
        for label, narrow in _NARROW.items():
            yield on_value(step, f"{_name(seed, step)} is rounded to {label}", narrow)
        if step.op == "matmul":
            for label, narrow in (*_NARROW.items(), ("TF32", to_tf32)):
                words = f"the operands of {_name(seed, step)} are rounded to {label}"
                yield Guess(words, step=(step, partial(lambda f, _, a, b: f(a) @ f(b), narrow)))
    for step in seed.steps:
        yield from _other_forms(seed, step)
    for step in real:
        name, size = _name(seed, step), np.abs(seed.values[step][np.isfinite(seed.values[step])])
        yield from _fitted(seed, name, partial(on_value, step))
        for limit in _LIMITS if size.size and step.is_data else ():
            sides = {"±": (-limit, limit), "at most ": (None, limit), "at least -": (-limit, None)}
            sides = sides if 1 <= limit < size.max() else {}
            sides |= {"at least ": (limit, None)} if size.min() < limit < 1 else {}
            for words, ends in sides.items():
                words = f"behaves as if {name} were clamped to {words}{spelled(limit)}"
                yield on_value(step, words, partial(lambda v, e: v.clip(*e), e=ends))


def _other_forms(seed: Suspect, step: Step) -> Iterator[Guess]:
    """A step that is left out, done twice, or done with a like function."""

    def were(form: str, change: Stage) -> Guess:
        words = f"behaves as if `{_form(seed, step, step.op)}` were `{form}`"
        return Guess(words, step=(step, change))

    if step.op in ("sum", "max", "matmul", "cumsum") or not step.args:
        return
    for place, argument in enumerate(step.args):
        if argument.is_truth == step.is_truth:
            yield were(_term(seed, argument), partial(lambda i, _, *args: args[i], place))
    if step.op in _TWINS:
        twin = getattr(np, _TWINS[step.op])
        yield were(_form(seed, step, _TWINS[step.op]), lambda _, *args: twin(*args))
    if step.op in _SIGNS:
        own, (a, b) = getattr(np, step.op), (_term(seed, one) for one in step.args)
        sign, whole = _SIGNS[step.op], _form(seed, step, step.op)
        yield were(f"{whole} {sign} {b}", lambda value, _, second: own(value, second))
        if step.op in ("add", "multiply"):
            yield were(f"{a} {sign} {whole}", lambda value, first, _: own(first, value))
            yield were(f"{b} {_SIGNS[_TWINS[step.op]]} {a}", lambda _, x, y: twin(y, x))
        else:
            yield were(f"{b} {sign} {a}", lambda _, first, second: own(second, first))


def _name(seed: Suspect, step: Step) -> str:
    return f"`{_term(seed, step, is_bare=True)}`"


def _term(seed: Suspect, step: Step, depth: int = 2, is_bare: bool = False) -> str:
    """By the formula's own variable, or else spelled out."""
    while step.op in _CARRIERS and (step.place, step.op) not in seed.names:
        step = step.args[0]
    if step.op == "input":
        return str(step.detail)
    if step.op == "constant":
        value = step.detail.item() if step.detail.size == 1 else "…"
        named = (name for name, v in seed.arguments.items() if type(v) is float and v == value)
        return next(named, spelled(value))
    if name := seed.names.get((step.place, step.op)):
        return name
    form = _form(seed, step, step.op, depth) if depth else "…"
    return f"({form})" if step.op in _SIGNS and depth and not is_bare else form


def _form(seed: Suspect, step: Step, op: str, depth: int = 2) -> str:
    terms = [_term(seed, one, depth - 1, is_bare=op not in _SIGNS) for one in step.args]
    return f" {_SIGNS[op]} ".join(terms) if op in _SIGNS else f"{op}({', '.join(terms)})"

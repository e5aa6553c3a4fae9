"""Descriptions of a fault that are on no list: one change to an argument, a step or an output.

Each function lists those that could matter on one case, the plainest first. A guess with a number
in it gets that number from the case.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, product, starmap
from typing import Any

import numpy as np

from kernelgate.dtypes import F32, type_of
from kernelgate.terminal import count, plural

from ..define.faults import to_tf32
from ..define.operation import Arrays, Stage
from ..define.roundings import to_bf16, to_f16
from ..define.trace import Step
from .suspect import CARRIERS, Edit, Guess, Suspect, spelled

_Make = Callable[[str, Stage], Guess]  # from its words, and what becomes of the value

_NARROW: dict[str, Stage] = {"bf16": to_bf16, "f16": to_f16}
_COUNTS = sorted(
    {*range(1, 9), *range(12, 64, 4), *(m << power for m in (1, 3) for power in range(3, 17))}
)
_POWERS = [1 << power for power in range(1, 17)]
_LIMITS = (1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1, 5, 6, 7, 10, 15, 20, 30, 50, 80, 88, 100, 127,
           240, 448, 1e4, 65504)  # fmt: skip
_SIGNS = {"add": "+", "subtract": "-", "multiply": "·", "divide": "/", "matmul": "@"}
_TWINS = {
    "add": "subtract", "multiply": "divide", "maximum": "minimum", "sin": "cos", "exp": "exp2",
    "less": "less_equal", "greater": "greater_equal", "rint": "floor", "log": "log2",
}  # fmt: skip
_TWINS |= {b: a for a, b in _TWINS.items()} | {"sqrt": "square"}
_OF_FLOATS: dict[str, Stage] = {
    "negated": operator.neg, "its reciprocal": np.reciprocal, "squared": np.square,
    "its magnitude": np.abs, "its sigmoid": lambda a: 1 / (1 + np.exp(-a.astype(F32))),
    "its exponential": np.exp, "its logarithm": np.log,
    "rounded to bf16": to_bf16, "rounded to f16": to_f16,
}  # fmt: skip
_OF_INTEGERS: dict[str, Stage] = {
    "1 more": lambda a: a + 1, "1 less": lambda a: a - 1,
    "doubled": lambda a: 2 * a, "halved": lambda a: a // 2,
}  # fmt: skip
_OF_INDICES: dict[str, Stage] = _OF_INTEGERS | {
    "0, 1, 2, ...": lambda a: np.indices(a.shape)[-1],
    "at least 0": lambda a: a.clip(0), "at least 1": lambda a: a.clip(1),
    "cut to 8 bits": lambda a: a % 256, "cut to 16 bits": lambda a: a % 65536,
}  # fmt: skip


def guesses(seed: Suspect) -> Iterator[Guess]:
    if kept := next(filter(seed.is_unwritten, seed.wrong), None):  # many a change would give that
        yield Guess(f"{kept} keeps its old values", outputs=lambda case: {kept: case[kept]})
        return
    for family in _options, _outputs, _inputs, _pages, _terms, _steps:
        yield from family(seed)


def _on_argument(name: str, words: str, change: Stage) -> Guess:
    return Guess(words, arguments=lambda case: {name: change(case[name])})


def _on_output(name: str, words: str, change: Stage) -> Guess:
    return Guess(words, outputs=lambda case: {name: change(case.right[name])})


def _on_key(name: str, key: str, words: str, change: Stage) -> Guess:
    return _on_argument(name, words, lambda given: {**given, key: change(given[key])})


def _on_step(step: Step, words: str, change: Stage) -> Guess:
    return Guess(words, step=(step, lambda value, *_: change(value)))


def _taking(**sources: str) -> Edit:
    return lambda case: {name: case[source] for name, source in sources.items()}


def _options(seed: Suspect) -> Iterator[Guess]:
    operation = seed.operation
    for name, default in operation.signature.options.items():
        given = seed.arguments.get(name, default)
        if isinstance(given, np.ndarray) or given != default:
            ignored = partial(lambda _, default: default, default=default)
            yield _on_argument(name, f"the option `{name}` has no effect", ignored)
    params = operation.with_defaults(seed.case.params)
    for name, value in params.items():
        if isinstance(value, Mapping):
            for key in value:
                yield from _parameter(
                    seed, f"{name}'s {key}", value[key], partial(_on_key, name, key)
                )
        elif name not in operation.type_parameters:
            yield from _parameter(seed, name, value, partial(_on_argument, name))
    yield from _mixed_up({n: type(v) for n, v in params.items() if type(v) in (int, float)})


def _mixed_up(kinds: Mapping[str, object]) -> Iterator[Guess]:
    """Two arguments of one kind."""
    for a, b in combinations(kinds, 2):
        if kinds[a] == kinds[b]:
            yield Guess(f"behaves as if {a} and {b} were swapped", _taking(**{a: b, b: a}))
            yield Guess(f"{b} is read for {a}", _taking(**{a: b}))
            yield Guess(f"{a} is read for {b}", _taking(**{b: a}))


def _parameter(seed: Suspect, name: str, value: Any, make: _Make) -> Iterator[Guess]:
    def were(words: object, change: Stage) -> Guess:
        return make(f"behaves as if {name} were {words}", change)

    def fixed(other: Any) -> Guess:
        return were(spelled(other), lambda _: other)

    def times(factor: float) -> Guess:
        return were(f"{spelled(factor)} times its value", lambda v: v * factor)

    if isinstance(value, bool | str):
        field = getattr(seed.operation.geometry, "__dataclass_fields__", {}).get(name)
        choices = getattr(field.type.__metadata__[0], "choices", ()) if field else ()
        yield from map(fixed, [not value] if isinstance(value, bool) else choices)
    elif isinstance(value, int):
        yield from starmap(were, _OF_INTEGERS.items())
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


def _places(size: int, noun: str, likely: int = 0) -> Iterator[tuple[str, Stage]]:
    """Ways to get an index i of n wrong, each with words for the place that it then reads."""
    if size == 1:
        return
    yield f"the {noun} before", lambda i, n: (i - 1) % n
    yield f"the next {noun}", lambda i, n: (i + 1) % n
    yield f"the last {noun}", lambda i, n: 0 * i + n - 1
    for j in sorted({*range(min(size, 8)), likely}):
        yield f"{noun} {j}", partial(lambda i, n, j: 0 * i + j, j=j)
    for step in (step for step in (1, *_POWERS) if step < size):
        yield f"{noun} i XOR {step}", partial(lambda i, n, s: i ^ s, s=step)
        if step > 1:
            yield f"{noun} i mod {step}", partial(lambda i, n, s: i % s, s=step)
            yield f"{noun} i div {step}", partial(lambda i, n, s: i // s, s=step)
            yield f"the first {noun} of every {step}", partial(lambda i, n, s: i - i % s, s=step)
            yield f"{noun} i - {step}", partial(lambda i, n, s: (i - s) % n, s=step)
            yield f"{noun} i + {step}", partial(lambda i, n, s: (i + s) % n, s=step)
    yield f"the {plural(noun)} in reverse", lambda i, n: n - 1 - i
    yield f"the other half of the {plural(noun)}", lambda i, n: (i + n // 2) % n
    yield f"the first half of the {plural(noun)}, twice", lambda i, n: i % -(-n // 2)
    yield f"the even {plural(noun)}, then the odd", lambda i, n: np.r_[i[::2], i[1::2]]
    yield f"both halves of the {plural(noun)} in turn", lambda i, n: i // 2 + i % 2 * (n // 2)


def _moved(case: Suspect, name: str, array: np.ndarray, noun: str, place: Stage) -> np.ndarray:
    """Places are those of the whole axis, along which the array's tile repeats."""
    axis = case.case.roles[name].axes.index(noun)
    size, stored = case.shape(name)[axis], array.shape[axis]
    return array.take(place(np.arange(size), size)[:stored].clip(0, size - 1), axis, mode="wrap")


def _layouts(array: np.ndarray) -> Iterator[tuple[str, Stage]]:
    if array.ndim > 1:
        yield "the transposed layout", lambda a: a.swapaxes(-1, -2).reshape(a.shape)
        yield "a column-major layout", lambda a: a.reshape(a.shape[::-1]).T


def _outputs(seed: Suspect) -> Iterator[Guess]:
    def moved(name: str, noun: str, place: Stage, case: Suspect) -> Arrays:
        return {name: _moved(case, name, case.right[name], noun, place)}

    for name in seed.wrong:
        right, make = seed.right[name], partial(_on_output, name)
        if type_of(seed.got[name].dtype).is_float:
            for other, array in seed.arguments.items():
                if np.shape(array) == right.shape and other != name:
                    yield Guess(f"{name} is {other}, unchanged", outputs=_taking(**{name: other}))
            yield from _fitted(seed, name, make)
        for axis, noun in enumerate(seed.case.roles[name].axes):
            for words, place in _places(seed.shape(name)[axis], noun, seed.source(name, axis)):
                edit = partial(moved, name, noun, place)
                yield Guess(f"{name} holds the values of {words}", outputs=edit)
        yield from (make(f"{name} holds the values of {w}", f) for w, f in _layouts(right))


def _fitted(
    seed: Suspect, what: str, make: _Make, constant: float | None = None
) -> Iterator[Guess]:
    def times(gain: float) -> Guess:
        return make(f"behaves as if {what} were multiplied by {spelled(gain)}", lambda v: v * gain)

    def plus(shift: float) -> Guess:
        return make(f"behaves as if {spelled(shift)} were added to {what}", lambda v: v + shift)

    def were(value: float) -> Guess:
        return make(f"behaves as if {what} were {spelled(value)}", lambda _: value)

    forms = [(times, 1.0), (plus, 0.0)] if constant is None else [(were, constant), (times, 1.0)]
    for guess, neutral in forms:
        if (best := seed.descend(guess, neutral)) is not None:
            yield from seed.roundest(guess, best)


def _inputs(seed: Suspect) -> Iterator[Guess]:
    def moved(names: Sequence[str], noun: str, place: Stage, case: Suspect) -> Arrays:
        return {name: _moved(case, name, case[name], noun, place) for name in names}

    arrays = {n: a for n, a in seed.arguments.items() if isinstance(a, np.ndarray) and a.size}
    for name, array in arrays.items():
        changes: dict[str, Stage] = {"all 0": np.zeros_like, "all 1": np.ones_like}
        if type_of(array.dtype).is_float:
            changes |= _OF_FLOATS
        elif array.itemsize > 1:
            changes |= _OF_INDICES
        else:
            changes |= {"stored with its nibbles swapped": lambda a: a << 4 | a >> 4}
        for words, change in changes.items():
            yield _on_argument(name, f"behaves as if {name} were {words}", change)
    yield from _mixed_up({name: (array.shape, array.dtype) for name, array in arrays.items()})
    for name, array in arrays.items() if not seed.steps else ():  # else each is a step
        if array.dtype == F32:  # a narrower type would round the result
            yield from _fitted(seed, name, partial(_on_argument, name))
    # The small ones first, which are most often misread. One wrong index may serve several.
    for noun, names in _readers(seed, sorted(arrays, key=lambda name: arrays[name].size)):
        size = seed.shape(names[0])[seed.case.roles[names[0]].axes.index(noun)]
        who = f"{' and '.join(names)} {'are' if names[1:] else 'is'}"
        for words, place in _places(size, noun):
            yield Guess(f"{who} read from {words}", partial(moved, names, noun, place))
    for name, array in arrays.items():
        yield from (_on_argument(name, f"{name} is read from {w}", f) for w, f in _layouts(array))


def _readers(seed: Suspect, names: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """Each axis of each input; then each axis that just two inputs have, with both."""
    axes = {name: seed.case.roles[name].axes for name in names}
    yield from ((noun, [name]) for name in names for noun in axes[name])
    for noun in dict.fromkeys(noun for own in axes.values() for noun in own):
        if len(pair := sorted(name for name in names if noun in axes[name])) == 2:
            yield noun, pair


def _pages(seed: Suspect) -> Iterator[Guess]:
    """Only some entries in each row of a table of indices are wrong."""

    def edit(table: str, which: Stage, source: Stage, case: Suspect) -> Arrays:
        old = case[table]
        return {table: np.where(which(np.arange(old.shape[1]), case), source(old), old)}

    def is_last(table: str, lengths: str, entry: np.ndarray, case: Suspect) -> np.ndarray:
        roles = case.case.roles
        pool, (axis, *_) = next(
            (n, at) for n in roles if (at := roles[n].places(roles[table].over))
        )
        return entry == (case[lengths][:, None] - 1) // case.shape(pool)[axis + 1]

    roles = {name: seed.case.roles[name] for name in seed.case.tiles}
    for table in (name for name in roles if roles[name].kind == "index"):
        if len((role := roles[table]).axes) != 2:
            continue
        (member, noun), page, size = role.axes, role.over[0], seed.shape(table)[1]
        entries: dict[str, Stage] = {
            f"the last {page} of each {member}": partial(is_last, table, name)
            for name in roles
            if roles[name].axes == (member,) and roles[name].kind != "offsets"
        }
        for j in range(min(size, 8)):
            entries[f"the {page} in {noun} {j} of {table}"] = partial(lambda j, i, _: i == j, j)
        for j in (j for j in (1, *_POWERS) if j < size):
            words = f"each {page} from {noun} {j:,} of {table} on"
            entries[words] = partial(lambda j, i, _: i >= j, j)
        sources: dict[str, Stage] = {
            f"{page} 0": np.zeros_like,
            f"that of the {noun} before": lambda t: np.hstack([t[:, :1], t[:, :-1]]),
            f"that of the next {noun}": lambda t: np.hstack([t[:, 1:], t[:, -1:]]),
            f"that of {noun} 0": lambda t: t[:, :1],
            f"the next {page} in memory": lambda t: t + 1,
        }
        for which, source in product(entries, sources):
            change = partial(edit, table, entries[which], sources[source])
            yield Guess(f"{which} is replaced by {source}", change)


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
    }
    if any(step.op in ("sum", "matmul") for step in seed.steps):  # else no row has terms
        shorter["exp"] = lambda keep, value, _: _kept(value, keep)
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
                yield _on_argument(name, f"the sum over {name} {words}", partial(_kept, keep=keep))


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
    real = [step for step in seed.steps if not step.is_truth]
    for step in (step for step in real if step.op != "input"):
        for label, narrow in _NARROW.items():
            yield _on_step(step, f"{_name(seed, step)} is rounded to {label}", narrow)
        if step.op == "matmul":
            for label, narrow in (*_NARROW.items(), ("TF32", to_tf32)):
                words = f"the operands of {_name(seed, step)} are rounded to {label}"
                yield Guess(words, step=(step, partial(lambda f, _, a, b: f(a) @ f(b), narrow)))
    for step in seed.steps:
        yield from _other_forms(seed, step)
    for step in real:
        name, size = _name(seed, step), np.abs(seed.values[step][np.isfinite(seed.values[step])])
        constant = step.detail.item() if step.op == "constant" and step.detail.size == 1 else None
        yield from _fitted(seed, name, partial(_on_step, step), constant)
        for limit in _LIMITS if size.size and step.is_data else ():
            sides = {"±": (-limit, limit), "at most ": (None, limit), "at least -": (-limit, None)}
            sides = sides if 1 <= limit < size.max() else {}
            sides |= {"at least ": (limit, None)} if size.min() < limit < 1 else {}
            for words, ends in sides.items():
                words = f"behaves as if {name} were clamped to {words}{spelled(limit)}"
                yield _on_step(step, words, partial(lambda v, e: v.clip(*e), e=ends))


def _other_forms(seed: Suspect, step: Step) -> Iterator[Guess]:
    """A step that is left out, done twice, or done with a like function."""

    def were(form: str, change: Stage) -> Guess:
        words = f"behaves as if `{_form(seed, step, step.op)}` were `{form}`"
        return Guess(words, step=(step, change))

    if step.kind == "mean":
        words = f"behaves as if the mean {_name(seed, step)} were a sum"
        yield Guess(words, step=(step, lambda _, total, __: total))
    if step.kind in ("sum", "mean", "max", "matmul", "cumsum") or not step.args:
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
    while step.op in CARRIERS and (step.place, step.op) not in seed.names:
        step = step.args[0]
    if step.op == "input":
        return str(step.detail)
    if step.op == "constant":
        value = step.detail.item() if step.detail.size == 1 else "…"
        named = (name for name, v in seed.arguments.items() if type(v) is float and v == value)
        return next(named, spelled(value))
    if name := seed.names.get((step.place, step.op)):
        return name
    if step.kind == "mean":  # whose divisor is this case's alone
        total = step.args[0].origin
        return f"mean({_term(seed, total.args[0], max(depth - 1, 0), is_bare=True)})"
    form = _form(seed, step, step.op, depth) if depth else "…"
    return f"({form})" if step.op in _SIGNS and depth and not is_bare else form


def _form(seed: Suspect, step: Step, op: str, depth: int = 2) -> str:
    terms = [_term(seed, one, depth - 1, is_bare=op not in _SIGNS) for one in step.args]
    if op == "negative":
        return f"-{_term(seed, step.args[0], depth - 1)}"
    return f" {_SIGNS[op]} ".join(terms) if op in _SIGNS else f"{op}({', '.join(terms)})"

"""The array that a formula is run on. It turns each NumPy function into primitive steps."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from kernelgate.dtypes import F32, F64
from kernelgate.tiled import Shape

from .spellings import SPELLINGS
from .trace import RECORDING, Mark, Refused, Step, record

ARITHMETIC = {"add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "absolute"}
FUNCTIONS = {"exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos"}
STAIRS = {"sign", "rint", "floor", "ceil"}
COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
LOGIC = {"logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "invert"}
_MOVES = {
    "reshape", "ravel", "transpose", "swapaxes", "moveaxis", "expand_dims", "squeeze", "copy",
    "roll", "flip", "tril", "triu", "diagonal", "diag", "matrix_transpose",
}  # fmt: skip
_GATHERS = {"take", "take_along_axis", "repeat", "tile", "broadcast_to", "sliding_window_view"}
_JOINS = {"concatenate", "stack", "hstack", "vstack", "column_stack"}
_NO_VALUES = "a floating tensor has no values while the formula is read"
# What a formula sees of a floating tensor's type. One formula serves all three.
_CASE_TYPE, _SOME_FLOAT = (np.dtype(F64, metadata={"is_case_type": b}) for b in (True, False))
CAST = Mark((), scaled=False)


class Traced(NDArrayOperatorsMixin):
    def __init__(self, step: Step, has_case_type: bool = False) -> None:
        self.step, self._float_type = step, _CASE_TYPE if has_case_type else _SOME_FLOAT

    shape = property(lambda self: self.step.shape)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    dtype = property(lambda self: getattr(self.step.known, "dtype", self._float_type))
    T = property(lambda self: np.transpose(self))
    mT = property(lambda self: np.swapaxes(self, -1, -2))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Traced"]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if (known := self.step.known) is None:
            raise Refused(f"{_NO_VALUES}: choose with np.where, and index by integer tensors")
        return np.array(known, dtype)

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __index__(self) -> int:
        return operator.index(self.__array__())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if name in ("reshape", "transpose"):  # these methods take their tuple spread out too
            return lambda *sizes: _move(lambda a: getattr(a, name)(*_plain(sizes)), [self])
        function = getattr(np, {"flatten": "ravel"}.get(name, name), None)
        if function is None:
            return getattr(self.__array__(), name)
        return partial(function, self)

    def astype(self, dtype: Any, **_: Any) -> Any:
        if dtype is _CASE_TYPE and self.step.known is None:
            return _step("may_round", self, detail=CAST)
        if np.dtype(dtype) in (F32, F64):
            return self * 1.0 if self.step.is_truth or self.dtype != F64 else Traced(self.step)
        if self.step.known is None:
            is_integer = np.dtype(dtype).kind in "iu"
            advice = "use np.rint and np.clip" if is_integer else "may_round marks a rounding"
            raise Refused(f"astype({np.dtype(dtype)}) has no error model; {advice}")
        return constant(self.step.known.astype(dtype))

    def __getitem__(self, index: Any) -> "Traced":
        parts = _plain(index if isinstance(index, tuple) else (index,))
        return _move(lambda a: a[parts], [self], any(np.ndim(part) for part in parts))

    def __setitem__(self, index: Any, value: Any) -> None:
        parts = _plain(index if isinstance(index, tuple) else (index,))

        def written(array: np.ndarray, part: np.ndarray) -> np.ndarray:
            (array := array.astype(np.result_type(array, part)))[parts] = part
            return array

        self.step = _move(written, [self, value], np.size(value) < self[index].size).step

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        name, (out,) = ufunc.__name__, options.pop("out", [None])
        if method != "__call__":
            name, ufunc = f"{name}.{method}", getattr(ufunc, method)
        elif options:
            raise Refused(f"np.{name} with {', '.join(options)}= has no error model")
        result = _known(ufunc, args, options) if name != "matmul" and method != "at" else None
        result = _ufunc(name, args, options) if result is None else result
        if isinstance(out, Traced):
            out.step = result.step
        return out if isinstance(out, Traced) else result

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        if name in ("shape", "ndim", "size"):
            return function(_blank(args[0].shape), *args[1:], **options)
        if (result := _known(function, args, options)) is not None:
            return result
        if name in _MOVES | _GATHERS:
            rest, named = _plain(args[1:]), {key: _plain(v) for key, v in options.items()}
            return _move(lambda a: function(a, *rest, **named), args[:1], name in _GATHERS)
        if name in _JOINS:
            return _move(lambda *parts: function(parts, *args[1:], **options), list(args[0]))
        if name not in _COMPOSED:
            raise Refused(f"{function.__module__.replace('numpy', 'np')}.{name} has no error model")
        return _COMPOSED[name](*args, **options)


def constant(value: Any) -> Traced:
    if isinstance(value, Traced):
        return value
    if isinstance(value, list | tuple) and any(isinstance(item, Traced) for item in value):
        return np.stack(value)  # type: ignore[return-value]
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise Refused(f"{value!r} is no real number")
    return Traced(record("constant", [], array.shape, array, is_truth=array.dtype == bool))


def _blank(shape: Shape) -> np.ndarray:
    return np.broadcast_to(np.int8(0), shape)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value.__array__()[()] if isinstance(value, Traced) else value


def _known(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """The result, if it is integers or truths that follow from known ones."""
    try:
        plain, named = _plain(args), {name: _plain(value) for name, value in options.items()}
    except Refused:
        return None
    if isinstance(function, np.ufunc):
        RECORDING.get().spend(np.broadcast(*plain).size)
        if function.__name__ in COMPARISONS:
            _note_sentinels(function, *(a.step.known if isinstance(a, Traced) else a for a in args))
    with np.errstate(all="ignore"):
        result = function(*plain, **named)
    if isinstance(result, list | tuple):
        return type(result)(map(constant, result))
    return constant(result) if np.asarray(result).dtype.kind in "biu" else None


def _note_sentinels(compare: np.ufunc, left: Any, right: Any) -> None:
    """`labels != -100` or `ids >= 0` singles out a value that a random draw would never give."""
    program = RECORDING.get()
    for array, number, order in (left, right, 1), (right, left, -1):
        if not isinstance(number, int | np.integer):
            continue
        of_padding, of_first = (compare(*(value, number)[::order]) for value in (-1, 0))
        is_equality = compare in (np.equal, np.not_equal)
        for name, given in program.integers.items():
            if np.may_share_memory(array, given) and (is_equality or of_padding != of_first):
                program.sentinels.add((name, int(number) if is_equality else -1))


def _step(op: str, *operands: Any, detail: Any = None, **flags: bool) -> Traced:
    args = [constant(operand).step for operand in operands]
    return Traced(record(op, args, np.broadcast_shapes(*(a.shape for a in args)), detail, **flags))


def _move(function: Callable[..., Any], sources: Sequence[Any], copies: bool = False) -> Traced:
    """A function that only moves elements, or fills in zeros. `copies` if it may repeat some."""
    args = [constant(source).step for source in sources]
    if all(step.known is not None for step in args):
        return constant(function(*(step.known for step in args)))
    shape = np.shape(function(*(_blank(step.shape) for step in args)))
    op = "gather" if copies or len(set(args)) < len(args) else "move"
    return Traced(record(op, args, shape, function, is_truth=all(a.is_truth for a in args)))


def rearranged(function: Callable[[np.ndarray], np.ndarray], value: Any) -> Any:
    """By a function that only moves elements, or fills in zeros. Their errors stay independent."""
    return _move(function, [value]) if isinstance(value, Traced) else function(value)


def _ufunc(name: str, args: Sequence[Any], options: dict[str, Any]) -> Traced:
    if name in _COMPOSED:
        return _COMPOSED[name](*args, **options)
    if name in COMPARISONS or (name in LOGIC and all(constant(a).step.is_truth for a in args)):
        return _step(name, *args, is_truth=True)
    if name not in ARITHMETIC | FUNCTIONS | STAIRS:
        raise Refused(f"np.{name} has no error model")
    # To scale by 1 or to shift by 0 costs nothing, so an option at its default does not either.
    neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}.get(name)
    for kept, other in (args, args[::-1])[: 1 + (name in ("add", "multiply"))] * (len(args) - 1):
        is_real = isinstance(kept, Traced) and kept.step.known is None and not kept.step.is_truth
        if is_real and isinstance(other, int | float) and other == neutral:
            return Traced(kept.step)
    return _step(name, *args)


def _inner(value: Traced) -> Traced:
    value.step.is_inner = value.step.op != "input"
    return value


def _power(base: Any, exponent: Any) -> Traced:
    if isinstance(exponent, Traced) or np.ndim(exponent) or 2 * exponent % 1 or abs(exponent) > 8:
        return _step("exp", _inner(_step("multiply", _inner(_step("log", base)), exponent)))
    factors = [base] * int(abs(exponent)) + ([np.sqrt(base)] if exponent % 1 else [])
    product = reduce(operator.mul, factors or [np.ones_like(base)])
    return 1 / product if exponent < 0 else Traced(product.step)


def _reduced(
    op: str, a: Traced, axis: Any = None, *, keepdims: bool = False, of: str = "", **rest: Any
) -> Any:
    if (initial := rest.pop("initial", None)) is not None and op == "max":
        return np.maximum(_reduced(op, a, axis, keepdims=keepdims, **rest), initial)
    if op == "sum" and not of and "where" in rest:
        a = _where(rest.pop("where"), a, 0.0)
    if initial is not None or rest.keys() - {"dtype"}:
        raise Refused(f"np.{op} with {', '.join(rest) or 'initial'}= has no error model")
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    others = [size for place, size in enumerate(a.shape) if place not in axes]
    length = math.prod(a.shape[place] for place in axes)
    terms = a
    if axes != (a.ndim - 1,):
        terms = _move(lambda v: np.moveaxis(v, axes, range(-len(axes), 0)), [a])
        terms = terms.reshape(*others, length)
    if op == "max" and not length:
        raise ValueError("an empty axis has no maximum")
    result = Traced(record(op, [terms.step], (*others, 1), of))
    kept = tuple(1 if place in axes else size for place, size in enumerate(a.shape))
    shape = kept if keepdims else tuple(others)
    return result if result.shape == shape else result.reshape(shape)


def _mean(a: Traced, axis: Any = None, *, ddof: int = 0, **options: Any) -> Traced:
    total = _reduced("sum", a, axis, of="mean", **options)
    length = _inner(constant(float(a.size // max(total.size, 1) - ddof)))
    return _step("divide", total, length, detail="mean")


def _var(a: Traced, axis: Any = None, **options: Any) -> Traced:
    centred = a - _mean(a, axis, keepdims=True)
    return _mean(centred * centred, axis, **options)


def _norm(a: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, 2) or (ord and a.ndim > 1 and not isinstance(axis, int)):
        raise Refused(f"np.linalg.norm with ord={ord} has no error model")
    return np.sqrt(_reduced("sum", a * a, axis, keepdims=keepdims))


def _cumsum(a: Traced, axis: int | None = None, dtype: Any = None) -> Any:
    if axis is None:
        return _step("cumsum", a.ravel())
    return _step("cumsum", a.swapaxes(axis, -1)).swapaxes(axis, -1)


def _matmul(left: Any, right: Any) -> Traced:
    a, b = constant(left), constant(right)
    if b.ndim == 1:
        return _matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return _matmul(a[None], b)[..., 0, :]
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a product of shapes {a.shape} and {b.shape}")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    RECORDING.get().spend(math.prod(shape) * a.shape[-1] // 32 + a.size + b.size)
    return Traced(record("matmul", [a.step, b.step], shape))


def _einsum(subscripts: str, *operands: Any, optimize: Any = None) -> Traced:
    """As products of two operands, from the left."""
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    arrays = [constant(operand) for operand in operands]
    np.einsum_path(subscripts, *(_blank(array.shape) for array in arrays))  # says what is wrong
    spare = "".join(letter for letter in "ZYXWVUTSRQPONMLKJIHGFEDCBA" if letter not in subscripts)
    widths = [
        a.ndim - len(s.replace("...", "")) for a, s in zip(arrays, given.split(","), strict=True)
    ]
    spelled = [
        s.replace("...", spare[:n][::-1]) for s, n in zip(given.split(","), widths, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    result = result.replace("...", spare[: max(widths)][::-1])

    def arranged(array: Traced, have: str, *groups: str) -> Traced:
        """Summed over the letters in no group, and with one axis for each group."""
        want = "".join(groups)
        gone = "".join(dict.fromkeys(letter for letter in have if letter not in want))
        sizes = dict(zip(have, array.shape, strict=True))
        array = _move(partial(np.einsum, f"{have}->{want}{gone}"), [array])
        array = array.sum(tuple(range(len(want), array.ndim))) if gone else array
        return array.reshape([math.prod(sizes[letter] for letter in group) for group in groups])

    a, left = arrays[0], spelled[0]
    for place, (b, right) in enumerate(zip(arrays[1:], spelled[1:], strict=True), 2):
        later = result + "".join(spelled[place:])
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        both, summed, rows, columns = (
            "".join(c for c in sizes if (c in left, c in right, c in later) == membership)
            for membership in [(1, 1, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1)]
        )
        x, y = arranged(a, left, *both, rows, summed), arranged(b, right, *both, summed, columns)
        a, left = _matmul(x, y) if summed else x * y, both + rows + columns
        a = a.reshape(*a.shape[:-2], *(sizes[letter] for letter in rows + columns))
    return arranged(a, left, *result)


def _dot(a: Any, b: Any) -> Traced:
    if np.ndim(b) > 2:
        raise Refused("np.dot of more than two axes has no error model; use @ or np.einsum")
    return _matmul(a, b)


def _split(function: Any, a: Traced, sections: Any, axis: int = 0) -> list[Traced]:
    def part(place: int, array: np.ndarray) -> np.ndarray:
        return function(array, _plain(sections), axis)[place]

    count = len(function(_blank(a.shape), _plain(sections), axis))
    return [_move(partial(part, place), [a]) for place in range(count)]


def _pad(a: Traced, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise Refused(f"np.pad with mode={mode!r} has no error model")
    padded = _move(lambda v: np.pad(v, pad_width, mode), [a], mode != "constant")  # type: ignore[call-overload]
    if not constant_values:
        return padded
    return _step("where", np.pad(np.ones(a.shape, bool), pad_width), padded, constant_values)


def _where(condition: Any, a: Any, b: Any) -> Traced:
    condition = constant(condition)
    return _step("where", condition if condition.step.is_truth else condition != 0, a, b)


def _full_like(a: Traced, fill_value: Any, dtype: Any = None, shape: Any = None) -> Traced:
    is_float = dtype is None or np.dtype(dtype).kind == "f"
    filling = constant(fill_value).astype(F64 if is_float else dtype)
    return _move(lambda v: np.broadcast_to(v, a.shape if shape is None else shape), [filling], True)


_COMPOSED: dict[str, Callable[..., Any]] = {
    "positive": lambda a: Traced(a.step),
    "power": _power,
    "exp2": lambda a: np.exp(_inner(a * math.log(2))),
    "log2": lambda a: _inner(np.log(a)) / math.log(2),
    "log10": lambda a: _inner(np.log(a)) / math.log(10),
    "erf": lambda a: _step("erf", a),
    "where": _where,
    "sum": partial(_reduced, "sum"),
    "max": partial(_reduced, "max"),
    "min": lambda a, *rest, **options: -_reduced("max", -a, *rest, **options),
    "mean": _mean,
    "var": _var,
    "norm": _norm,
    "cumsum": _cumsum,
    "matmul": _matmul,
    "dot": _dot,
    "einsum": _einsum,
    "split": partial(_split, np.split),
    "array_split": partial(_split, np.array_split),
    "pad": _pad,
    "full_like": _full_like,
    "zeros_like": lambda a, dtype=None, shape=None: _full_like(a, 0.0, dtype, shape),
    "ones_like": lambda a, dtype=None, shape=None: _full_like(a, 1.0, dtype, shape),
}
_COMPOSED |= SPELLINGS | {"empty_like": _COMPOSED["zeros_like"]}


class TracingNumPy:
    """Stands in for the formula's `np`, so that the arrays that it makes are traced too.

    A kernel computes the angles of np.arange(n) in float32, like everything else.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def _made(self, name: str, *args: Any, **options: Any) -> Traced:
        return constant(getattr(np, name)(*_plain(args), **options))

    def finfo(self, dtype: Any) -> Any:
        if dtype is _CASE_TYPE or dtype is _SOME_FLOAT:
            raise Refused(
                "one formula serves every type: give np.finfo a type, or write the number"
            )
        return np.finfo(dtype)

    def arange(self, *args: Any, **options: Any) -> Traced:
        return self._made("arange", *args, **options)

    def zeros(self, *args: Any, **options: Any) -> Traced:
        return self._made("zeros", *args, **options)

    def ones(self, *args: Any, **options: Any) -> Traced:
        return self._made("ones", *args, **options)

    def full(self, *args: Any, **options: Any) -> Traced:
        return self._made("full", *args, **options)

    def asarray(self, value: Any, dtype: Any = None) -> Traced:
        return constant(value).astype(dtype) if dtype else Traced(constant(value).step)

    empty, array = zeros, asarray


def may_round(value: Any, *profiles: str, scaled: bool = False) -> Any:
    """Mark a value that a correct kernel may hold in the tensors' type.

    profiles: only in these. A profile that a mark names admits the marks and nothing else.
    scaled: it may be rounded times any factor, as probabilities are under a running maximum.
    """
    if RECORDING.get(None) is None:
        return value
    return _step("may_round", value, detail=Mark(profiles, scaled))


def either(first: Any, *others: Any) -> Any:
    """Forms of one value that are equal in exact arithmetic. A correct kernel may use any."""
    return _step("either", first, *others) if RECORDING.get(None) else first


def erf(x: Any) -> Any:
    """The error function, which NumPy lacks."""
    if isinstance(x, Traced):
        return _step("erf", x)
    exact = np.asarray(np.frompyfunc(math.erf, 1, 1)(np.asarray(x, F64)), F64)
    return exact.astype(np.result_type(x, 1.0))

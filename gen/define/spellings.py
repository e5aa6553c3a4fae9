"""NumPy functions that are other spellings of those with an error model, and so need none."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, nearer in (
        (a_min, np.maximum),
        (min, np.maximum),
        (a_max, np.minimum),
        (max, np.minimum),
    ):
        a = a if limit is None else nearer(a, limit)
    return a


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    pairs = reversed(list(zip(condlist, choicelist, strict=True)))
    return reduce(lambda rest, pair: np.where(pair[0], pair[1], rest), pairs, default)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = (
        normalize_axis_tuple(own, np.ndim(v)) for own, v in zip(pair, (a, b), strict=True)
    )
    a, b = np.moveaxis(a, left, range(-len(left), 0)), np.moveaxis(b, right, range(len(right)))
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    if a.shape[len(rows) :] != b.shape[: len(right)]:
        raise ValueError(f"a product of shapes {a.shape} and {b.shape}")
    terms = np.prod(b.shape[: len(right)], dtype=int)
    return (a.reshape(-1, terms) @ b.reshape(terms, -1)).reshape(*rows, *columns)


def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    a = np.moveaxis(a, axis, -1)
    return np.moveaxis(reduce(lambda v, _: v[..., 1:] - v[..., :-1], range(n), a), -1, axis)


def _log_sum_exp(a: Any, axis: Any = 0, keepdims: bool = False) -> Any:
    peak = np.max(a, axis, keepdims=True)
    result = peak + np.log(np.sum(np.exp(a - peak), axis, keepdims=True))
    return result if keepdims else np.squeeze(result, axis)


def _along_first_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """A ufunc's methods have that for their default."""
    return lambda a, axis=0, **options: function(a, axis, **options)


SPELLINGS: dict[str, Callable[..., Any]] = {
    "fabs": np.absolute,
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1 / a,
    "hypot": lambda a, b: np.sqrt(a * a + b * b),
    "logaddexp": lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))),
    "expit": lambda a: 1 / (1 + np.exp(-a)),
    "fmax": np.maximum,
    "fmin": np.minimum,
    "clip": _clip,
    "round": lambda a, decimals=0: np.rint(a * 10**decimals) / 10**decimals,
    "trunc": lambda a: np.where(a < 0, np.ceil(a), np.floor(a)),
    "select": _select,
    "diff": _diff,
    "amax": np.max,
    "amin": np.min,
    "std": lambda *args, **options: np.sqrt(np.var(*args, **options)),
    "count_nonzero": lambda a, axis=None, **options: np.sum(1.0 * (a != 0), axis, **options),
    "any": lambda a, axis=None, **options: np.max(1.0 * (a != 0), axis, **options) > 0.5,
    "all": lambda a, axis=None, **options: np.min(1.0 * (a != 0), axis, **options) > 0.5,
    "add.reduce": _along_first_axis(np.sum),
    "maximum.reduce": _along_first_axis(np.max),
    "minimum.reduce": _along_first_axis(np.min),
    "logaddexp.reduce": _log_sum_exp,
    "add.accumulate": _along_first_axis(np.cumsum),
    "outer": lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    "inner": lambda a, b: _tensordot(a, b, (-1, -1)),
    "vecdot": lambda a, b: np.sum(a * b, -1),
    "tensordot": _tensordot,
}

"""Edits of an array, from which the known mistakes of several operations are made."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgate.dtypes import F16, F32, rounded

from ..define.operation import Stage
from ..define.roundings import truncated

Table = dict[str, dict[str, Any]]  # for `changed`

WRONG_Y: Table = {
    "y is truncated, not rounded": {"y": lambda y, dtype: truncated(y, dtype)},
    "y is 0.2% too large": {"y": lambda y: y * 1.002},
}
FAST_TANH: Table = {"tanh is 2^-17 too small": {"tanh": lambda tanh: tanh * (1 - 2.0**-17)}}


def float32_in_f16(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Float32 tensors are rounded to f16, as far as it holds them."""
    return np.where(np.isfinite(half := rounded(value, F16)) & (dtype == F32), half, value)


def only(keep: Callable[[np.ndarray, int], Any], axis: int) -> Stage:
    """Place i of n along an axis counts `keep(i, n)` times."""
    return lambda value: value * keep(np.indices(value.shape, sparse=True)[axis], value.shape[axis])


def whole_tiles(size: int, axis: int) -> Stage:
    """What lies past the last whole tile is lost."""
    return only(lambda i, n: i < n & -size, axis)


def moved(source: Callable[[np.ndarray], np.ndarray], axis: int) -> Stage:
    """Place i along an axis gets what lies at `source(i)`."""
    return lambda value: value.take(source(np.arange(value.shape[axis])), axis, mode="clip")


def transposed(value: np.ndarray) -> np.ndarray:
    """The same memory, read with the other axis first."""
    return value.reshape(value.shape[::-1]).T


def stored_transposed(value: np.ndarray) -> np.ndarray:
    return value.T.reshape(value.shape)


def parts_of(x: np.ndarray, narrow: Stage, count: int) -> list[np.ndarray]:
    """Narrow values, of which each holds what the ones before it left of x."""
    parts: list[np.ndarray] = []
    for _ in range(count):
        parts.append(narrow(x - sum(parts)))
    return parts

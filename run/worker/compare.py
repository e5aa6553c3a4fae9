"""Compares two copies of a tensor, bit for bit."""

from collections.abc import Mapping

import numpy as np

from kernelgate.dtypes import F64, bits_of
from kernelgate.rules.rule import worst_index
from kernelgate.tiled import Tiled, corner

from ..protocol import Outputs

_SMALL_BYTES = 1 << 16  # up to here, comparing copies as bytes is quicker than NumPy's calls


def aligned(a: Tiled, b: Tiled) -> tuple[np.ndarray, np.ndarray]:
    """Their tiles if those have one shape, else the whole tensors."""
    return (a.tile, b.tile) if a.tile.shape == b.tile.shape else (a.whole(), b.whole())


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    if a.nbytes <= _SMALL_BYTES:
        return a.tobytes() == b.tobytes()
    return np.array_equal(bits_of(a), bits_of(b))


def differing(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where the bits differ. All NaNs are alike."""
    unequal = bits_of(a) != bits_of(b)
    with np.errstate(invalid="ignore"):
        return unequal & ((a == a) | (b == b)) if unequal.any() else unequal


def first_difference(
    name: str, a: Tiled, b: Tiled, ignored: np.ndarray | None = None
) -> str | None:
    """Words such as "y[0,3] went from 1.5 to 1.25", or None if there is no difference."""
    before, after = aligned(a, b)
    if same_bits(before, after):
        return None
    unequal = differing(before, after)
    if ignored is not None:
        unequal &= ~Tiled(ignored[corner(unequal.shape)], unequal.shape).whole()
    if not unequal.any():
        return None
    index = worst_index(unequal)
    with np.errstate(invalid="ignore"):
        old, new = before[index].astype(F64), after[index].astype(F64)
    return f"{name}[{','.join(map(str, index))}] went from {old:.9g} to {new:.9g}"


def specified_part(outputs: Outputs, unspecified: Mapping[str, Tiled]) -> Outputs:
    """With zeros where any bits do."""
    cleared = dict(outputs)
    for name in outputs.keys() & unspecified:
        values = outputs[name].whole().copy()
        bits_of(values)[unspecified[name].whole()] = 0
        cleared[name] = Tiled(values, values.shape)
    return cleared


def first_change(first: Outputs, later: Outputs, ignored: Mapping[str, np.ndarray]) -> str | None:
    """An optional output that only one of them has is no change."""
    changes = (first_difference(n, first[n], later[n], ignored.get(n)) for n in first if n in later)
    return next(filter(None, changes), None)

"""Marks for what kernels on quantized tensors do.

A mark passes its first argument on, and adds the errors that it admits.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgate.dtypes import F64

from .mark_errors import Estimated, Narrow, Product, Quantized, Sum
from .trace import RECORDING, record
from .traced import Traced, constant, rearranged


def decoded(decode: Callable[..., np.ndarray], *packed: Any) -> Any:
    """The real numbers that `decode` makes of integer tensors. It may use all of NumPy."""
    values = np.asarray(decode(*map(np.asarray, packed)), F64)
    if RECORDING.get(None) is None:
        return values
    return Traced(record("constant", [], values.shape, values, is_data=True))


def product(
    a: Any,
    b: Any,
    *,
    start: Any = None,
    offset: Any = None,
    split: Sequence[str] = (),
    decoded_in: Sequence[str] = (),
    fp8_chain: Mapping[str, float] = {},
    scales: tuple[Any, Any] = (None, None),
    cut_in: Sequence[str] = (),
    f16_chain: Sequence[str] = (),
) -> Any:
    """a @ b, in float32 and in whatever else these profiles admit.

    start: a value that the accumulator may hold from the start, as a bias. It is not added.
    offset: b may be a difference of two terms up to this size, which a kernel sums apart.
    split: here the parts of a split sum may be held in the tensors' type.
    decoded_in: here b, its scale and its two terms may be.
    fp8_chain: how many products each profile may sum in the short accumulator of fp8 tensor cores.
    scales: those that a and b hold, if they are e4m3 codes times a scale.
    cut_in: here float32 operands may be cut to TF32, or rounded to f16 as far as they fit.
    f16_chain: here f16 tensors may have an accumulator of f16.
    """
    named = {"start": start, "offset": offset, "a_scale": scales[0], "b_scale": scales[1]}
    given = {name: value for name, value in named.items() if value is not None}
    model = Product(split, decoded_in, fp8_chain, cut_in, f16_chain, [*given])
    return _marked(model, a @ b, a, b, *given.values())


def by_expert(rows: Any, matrices: Any, ids: Any, width: int, **admitted: Any) -> Any:
    """Each row [K] times the transposed matrix [width, K] that its id names. -1 gives zeros.

    A case may hold only the first experts, and a matrix's first rows, which then repeat.
    """
    experts = np.asarray(ids).ravel()
    live = np.flatnonzero(experts >= 0)
    used, expert = np.unique(experts[live] % len(matrices), return_inverse=True)
    place = (expert[:, None] == np.arange(len(used))).cumsum(axis=0)[range(len(live)), expert] - 1

    def sort(values: np.ndarray) -> np.ndarray:
        stacked = np.zeros((len(used), place.max(initial=0) + 1, values.shape[-1]), values.dtype)
        stacked[expert, place] = values.reshape(len(experts), -1)[live]
        return stacked

    def unsort(values: np.ndarray) -> np.ndarray:
        flat = np.zeros((len(experts), width), values.dtype)
        flat[live] = values[expert, place][:, np.arange(width) % values.shape[-1]]
        return flat.reshape(*ids.shape, width)

    chosen = matrices if len(used) == len(matrices) else matrices[used]
    return rearranged(unsort, product(rearranged(sort, rows), chosen.mT, **admitted))


def may_split(terms: Any, *profiles: str) -> Any:
    """The sum along the last axis. In these profiles it may be kept in the tensors' type."""
    return _marked(Sum(profiles), terms.sum(axis=-1), terms)


def may_narrow(value: Any, *profiles: str) -> Any:
    """Like `may_round`, but as noise, which averages out in a later product."""
    return _marked(Narrow(profiles), value)


def may_quantize(value: Any, *profiles: str, group: int = 128) -> Any:
    """In these profiles, groups along the last axis may be quantized to e4m3 under their peak."""
    return _marked(Quantized(profiles, group), value)


def may_estimate(tanh: Any, *profiles: str) -> Any:
    """In these profiles a tanh may be the hardware's, which is within 2^-16 of its value."""
    return _marked(Estimated(profiles), tanh)


def _marked(model: Any, value: Any, *others: Any) -> Any:
    if RECORDING.get(None) is None:
        return value
    args = [constant(one).step for one in (value, *others)]
    return Traced(record("mark", args, args[0].shape, model))

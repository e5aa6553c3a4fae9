"""moe: y[t] = Σ weights[t, j] · (w2[e] @ glu(w1[e] @ x[t] + b1[e]) + b2[e]), where e = ids[t, j].

w1 [E, 2N, K] has its gate rows first, and w2 is [E, K, N]. An id of -1 adds nothing. With scales
the weights are e4m3 in blocks of 128 by 128, or with format="mxfp4" packed as for fp4_gemm.

half:  each stage may be rounded to x's type. The sum over j is float32.
f32:   only y is rounded.
eager: as half, and the sum over j may be kept in x's type.
fp8:   as half; with e4m3 weights, each product's activations may be e4m3 too, in groups of 128.
tf32:  as half; float32 operands of the products may be cut to TF32 or rounded to f16.
f16_sums: as tf32; with f16 tensors, the products' accumulators may be f16.
"""

from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import E4M3, F16, F32, F64, U8, rounded

from ...define.accumulators import summed_in
from ...define.axes import index, tensor
from ...define.faults import changed, narrowed, to_tf32
from ...define.geometry import require, require_shape
from ...define.marks import by_expert, decoded, may_narrow, may_quantize, may_split
from ...define.operation import Stage, operation
from ...define.roundings import to_bf16, to_f16, without_f16_subnormals
from ...formats import fp4, fp8
from ..edits import WRONG_Y, float32_in_f16, moved, only, whole_tiles
from .cases import at_shape, drafts

CUT = ("tf32", "f16_sums")
NARROW = ("half", "eager", "fp8", *CUT)


def _stage(value: Any) -> Any:
    return may_narrow(value, *NARROW)


def _matrices(w: Any, scale: Any, format: str | None) -> Any:
    if format:
        return decoded(partial(fp4.decode, format=format), w, scale)
    return w if scale is None else w * fp8.spread(scale, w.shape)


@operation(
    x="tokens terms",
    w1="experts projections terms",
    w2="experts columns n",
    ids=index("tokens choices", into="experts"),
    weights=tensor("tokens choices", "f32"),
    b1="experts 2*n",
    b2="experts columns",
    w1_scale="experts projection_blocks term_blocks",
    w2_scale="experts column_blocks n_blocks",
    y="tokens columns",
)
def moe(
    x: Any,
    w1: Any,
    w2: Any,
    ids: Any,
    weights: Any,
    b1: Any = None,
    b2: Any = None,
    w1_scale: Any = None,
    w2_scale: Any = None,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    format: str | None = None,
) -> Any:
    is_fp8 = w1_scale is not None and not format
    quantizing, decoding = ["fp8"] * is_fp8, NARROW * (w1_scale is not None)
    chain = dict.fromkeys(quantizing, 128)
    times = partial(
        by_expert, ids=ids, decoded_in=decoding, fp8_chain=chain, cut_in=CUT, f16_chain=["f16_sums"]
    )
    first, second = _matrices(w1, w1_scale, format), _matrices(w2, w2_scale, format)
    columns, n = second.shape[1:]

    rows = may_quantize(np.repeat(x[:, None], ids.shape[1], axis=1), *quantizing)
    projected = _stage(times(rows, first, width=2 * n))
    both = projected if b1 is None else _stage(projected + b1[ids])
    gate, up = both[..., :n], both[..., n:]
    g, u = (gate, up) if limit is None else (np.minimum(gate, limit), np.clip(up, -limit, limit))
    share = _stage(1 / (1 + np.exp(-(g if alpha == 1 else _stage(alpha * g)))))
    f, factor = _stage(g * share), _stage(u + beta) if beta else u
    hidden = _stage(f * factor)
    early = np.where(weights == 0, 1, weights)[..., None]  # a kernel may weight before w2
    operand = may_quantize(_stage(hidden * early) / early, *quantizing)
    down = _stage(times(operand, second, width=columns))
    output = down if b2 is None else _stage(down + b2[ids])
    weighted = _stage(output * _stage(np.where(ids >= 0, weights, 0))[..., None])
    return may_split(weighted.swapaxes(1, 2), "eager")


def _running(order: Stage) -> dict[str, Any]:
    """The sum over j is rounded at each step, in an order that the ids give."""

    def y(weighted: np.ndarray, ids: np.ndarray, dtype: np.dtype) -> np.ndarray:
        total = np.zeros(())
        for part in np.take_along_axis(weighted, order(ids)[..., None], 1).swapaxes(0, 1):
            total = rounded(total + rounded(part, dtype), dtype)
        return total

    return {"y": y}


def _in_fp8(change: Stage) -> dict[str, Any]:
    def operand(value: Any, w1_scale: Any) -> np.ndarray:
        return change(value.astype(F64)) if w1_scale.dtype == F32 else value

    return {"rows": operand, "operand": operand}


def _weighted_early(hidden: np.ndarray, early: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return rounded(hidden * early, dtype) / early


def _in_16_bits(rows: Any, matrices: Any, ids: Any, like: Any, dtype: np.dtype) -> np.ndarray:
    sums = summed_in(dtype, 16)(rows[..., None, :], matrices[ids % len(matrices)].mT)[..., 0, :]
    return sums.take(np.arange(like.shape[2]), axis=2, mode="wrap")


def _scales(change: Stage, *names: str) -> dict[str, Any]:
    return dict.fromkeys(names or ("w1_scale", "w2_scale"), change)


def _ids(change: Stage) -> dict[str, Any]:
    return {"ids": lambda ids: np.where(ids < 0, ids, change(ids))}


def _rank(ids: np.ndarray) -> np.ndarray:
    """How many pairs before each have its expert."""
    return np.tril(ids.reshape(-1, 1) == ids.ravel(), -1).sum(axis=1).reshape(ids.shape)


def _is_repeat(ids: np.ndarray) -> np.ndarray:
    return np.tril(ids[:, :, None] == ids[:, None], -1).any(axis=2)


_STAGES = ("projected", "both", "share", "f", "factor", "hidden", "down", "output", "weighted")
_EVERY_STAGE: dict[str, Any] = dict.fromkeys(("first", "second", *_STAGES), narrowed)
_CORRECT_IF_NARROW: dict[str, Any] = {
    "three roundings, and the weight before the last":
        dict.fromkeys(("both", "hidden", "weighted"), narrowed),
    "the routing weight joins the activations before they are rounded":
        {"operand": _weighted_early, "weighted": narrowed},
    "every stage and the routing weights are rounded":
        _EVERY_STAGE | {"weights": lambda weights, dtype: rounded(weights, dtype)},
}  # fmt: skip
_CORRECT_IF_EAGER: dict[str, Any] = {
    "every stage is rounded, and the sum by expert": _EVERY_STAGE | _running(np.argsort),
}
_CORRECT_IF_FP8: dict[str, Any] = {
    "e4m3 activations": _in_fp8(partial(fp8.quantized, group=128)) | {"both": narrowed},
    "e4m3 activations under powers of two": _in_fp8(partial(fp8.quantized, group=128, ceil=True)),
}


def _overflowing(value: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(half := to_f16(value)), half, value)


_OPERANDS = ("rows", "first", "operand", "second")
_CORRECT_IF_CUT: dict[str, Any] = {
    "float32 operands are cut to TF32": dict.fromkeys(_OPERANDS, lambda value, dtype:
        to_tf32(value.astype(F32)) if dtype == F32 else value),
    "float32 operands are rounded to f16 where they fit": dict.fromkeys(_OPERANDS, float32_in_f16),
}  # fmt: skip
_CORRECT_IN_F16_SUMS: dict[str, Any] = {
    "f16 tensors have accumulators of f16": {
        "projected": lambda value, rows, first, ids, dtype:
            _in_16_bits(rows, first, ids, value, F16) if dtype == F16 else value,
        "down": lambda value, operand, second, ids, dtype:
            _in_16_bits(operand, second, ids, value, F16) if dtype == F16 else value},
}  # fmt: skip
_WRONG: dict[str, Any] = WRONG_Y | {
    "-1 names the last expert": {"ids": lambda ids, w1: np.where(ids < 0, len(w1) - 1, ids)},
    "-1 still adds b2": {"weighted": lambda weighted, ids, b2, weights:
        weighted + (weights * (ids < 0))[..., None] * b2[0]},
    "a token without an expert keeps what y held":
        {"y": lambda y, ids: np.where((ids < 0).all(axis=1, keepdims=True), np.nan, y)},
    "a token's choices end at its first -1":
        {"ids": lambda ids: np.where(np.minimum.accumulate(ids, axis=1) < 0, -1, ids)},
    "an expert that is named twice counts once":
        {"ids": lambda ids: np.where(_is_repeat(ids), -1, ids)},
    "ids are kept in 8 bits": _ids(lambda ids: ids % 256),
    "experts from 128 on are lost": _ids(lambda ids: np.where(ids < 128, ids, -1)),
    "experts past the last whole warp wrap": _ids(lambda ids: ids % max(ids.max() + 1 & -32, 32)),
    "the highest expert is lost": _ids(lambda ids: np.where(ids < ids.max(), ids, -1)),
    "empty experts are left out of the numbering":
        _ids(lambda ids: np.searchsorted(np.unique(ids[ids >= 0]), ids)),
    "an expert takes only 8 tokens": _ids(lambda ids: np.where(_rank(ids) < 8, ids, -1)),
    "only the first 8 choices count": {"weighted": only(lambda j, k: j < 8, 1)},
    "choices past a power of two are lost":
        {"weighted": only(lambda j, k: j < 1 << k.bit_length() - 1, 1)},
    "the routing weights keep the order of the sorted ids":
        {"weights": lambda weights, ids: np.take_along_axis(weights, ids.argsort(axis=1), 1)},
    "the routing weights are left out": {"weights": lambda weights: np.ones_like(weights)},
    "the routing weights are applied twice": {"weights": lambda weights: weights**2},
    "the routing weights are renormalised":
        {"weights": lambda weights: weights / weights.sum(axis=1, keepdims=True)},
    "a negative routing weight counts as padding": {"weights": lambda weights: weights.clip(0)},
    "the routing weight is applied to x": {
        "rows": lambda rows, weights: rows * weights[..., None],
        "weighted": lambda output, ids: output * (ids >= 0)[..., None]},
    "b2 is added after the routing weight": {"weighted": lambda weighted, output, down, weights, b2:
        weighted + (output - down) * (1 - weights)[..., None]},
    "b2 is added once a token": {"output": lambda output, down, b2:
        down + (output - down) * (np.arange(down.shape[1]) == 0)[:, None]},
    "b2 is left out": {"b2": lambda b2: 0 * b2},
    "b1 is left out of the up rows": {"b1": only(lambda i, n: i < n // 2, 1)},
    "the first expert's b1 serves all": {"b1": moved(np.zeros_like, 0)},
    "gate and up rows are swapped": {"both": lambda both: np.roll(both, both.shape[2] // 2, 2)},
    "gate and up rows are read as interleaved":
        {"both": lambda both: np.concatenate([both[..., ::2], both[..., 1::2]], 2)},
    "limit is ignored": {"limit": lambda limit: None},
    "alpha is ignored": {"alpha": lambda: 1.0},
    "beta is ignored": {"beta": lambda: 0.0},
    "the limit is always 7": {"limit": lambda limit: 7.0},
    "up is not clamped": {"u": lambda up, limit: up},
    "b1 is added after the clamp": {"u": lambda up, projected, limit, b1:
        (own := projected[..., up.shape[2]:]).clip(-limit, limit) + up - own},
    "the sigmoid overflows as e / (1 + e)": {"share": lambda share, g: share + 0 * np.exp(g)},
    "the first product misses its last term": {"rows": only(lambda k, n: k < n - 1, 2)},
    "the second product misses the terms past a multiple of 64":
        {"operand": whole_tiles(64, 2)},
    "the first product's accumulator has x's type": {"projected":
        lambda value, rows, first, ids, dtype: _in_16_bits(rows, first, ids, value, dtype)},
    "the second product's accumulator has x's type": {"down":
        lambda value, operand, second, ids, dtype: _in_16_bits(operand, second, ids, value, dtype)},
    "x passes through bf16": {"rows": lambda rows: to_bf16(rows)},
    **{f"{name} overflows f16": {own: _overflowing}
        for name, own in (("x", "rows"), ("w1", "first"), ("w2", "second"))},
    "the activations pass through f16": {"hidden": lambda hidden: to_f16(hidden)},
    "the activations pass through bf16": {"hidden": lambda hidden: to_bf16(hidden)},
    "subnormal f16 weights are flushed": {"second": lambda second, dtype:
        without_f16_subnormals(second) if dtype == F16 else second},
    "the first expert's scales serve all": _scales(moved(np.zeros_like, 0)),
    "the gate's scales serve the up rows": _scales(
        lambda value: moved(lambda i: i % max(value.shape[1] // 2, 1), 1)(value), "w1_scale"),
    "w2_scale is read transposed": _scales(lambda value: value.mT.reshape(value.shape), "w2_scale"),
    "the last block of scales along K repeats the one before it": _scales(
        lambda value: moved(lambda i: i.clip(max=value.shape[2] - 2), 2)(value), "w1_scale"),
    "a dead expert's scale gives NaN": {"first": lambda first, w1_scale:
        np.where((first != 0) & (np.abs(first) < 1e-20), np.nan, first)},
    "mxfp4's even element is read from the high nibble":
        {"w2": lambda w2, format: w2 >> 4 | w2 << 4},
    "mxfp4's exponent has a bias of 128": {"w2_scale": lambda w2_scale, format: w2_scale - 1},
}  # fmt: skip
_WRONG_UNLESS_EAGER = {"the sum over the experts is kept in x's type": _running(np.argsort)}
_WRONG_UNLESS_FP8 = {
    "activations are quantized to e4m3": _in_fp8(partial(fp8.quantized, group=128))
}
_WRONG_IN_F32: dict[str, Any] = {
    "the activations are rounded to x's type": {"hidden": narrowed},
    "an expert's output is rounded to x's type": {"weighted": narrowed},
}
_WRONG_IN_FP8: dict[str, Any] = {
    "a group of zeros divides by zero":
        _in_fp8(lambda v: np.where(fp8.group_peaks(np.abs(v), 128) == 0, np.nan, v)),
    "activations are cast to e4m3 without a scale": _in_fp8(lambda v: v.clip(-448, 448)),
}  # fmt: skip


def _admit(x: Any, w1: Any, w2: Any, format: str | None = None, **more: Any) -> None:
    require(len(x), "x has no token")
    scales = more.get("w1_scale"), more.get("w2_scale")
    wanted = [U8, U8] if format else [x.dtype] if scales[0] is None else [E4M3, F32]
    k, n, packing = x.shape[1], w2.shape[2] * (2 if format else 1), 2 if format else 1
    for name, w, scale, rows, terms in ("w1", w1, scales[0], 2 * n, k), ("w2", w2, scales[1], k, n):
        advice = "x's type without scales, e4m3 with f32 scales, or both uint8 with a format"
        types = [one.dtype for one in (w, scale) if one is not None]
        require(types == wanted, f"w1 and w2 must have {advice}")
        require_shape(name, w, len(w1), rows, terms // packing)
        if scale is not None:
            blocks = -(-rows // fp8.BLOCK), -(-terms // fp8.BLOCK)
            own = (rows, terms // fp4.BLOCKS[format]) if format else blocks
            require_shape(f"{name}_scale", scale, len(w1), *own)


OPERATION = moe.using(
    profiles=["half", "f32", "eager", "fp8", *CUT],
    separable=["tokens", "experts", "projections", "projection_blocks", "columns", "column_blocks"],
    derives_models=False,
    input_types=dict.fromkeys(["w1", "w2", "w1_scale", "w2_scale"], ("e4m3", "u8", "f32")),
    admit=_admit,
    cases=drafts,
    at_shape=at_shape,
    variants=[
        *changed(moe, {"the formula in float32": {}}),
        *changed(moe, _CORRECT_IF_NARROW, *NARROW),
        *changed(moe, _CORRECT_IF_EAGER, "eager"),
        *changed(moe, _CORRECT_IF_FP8, "fp8"),
        *changed(moe, _CORRECT_IF_CUT, *CUT),
        *changed(moe, _CORRECT_IN_F16_SUMS, "f16_sums"),
    ],
    mistakes=[
        *changed(moe, _WRONG),
        *changed(moe, _WRONG_UNLESS_EAGER, "half", "f32", "fp8", *CUT),
        *changed(moe, _WRONG_UNLESS_FP8, "half", "f32", "eager", *CUT),
        *changed(moe, _CORRECT_IF_CUT, "half", "f32", "eager", "fp8"),
        *changed(moe, _CORRECT_IN_F16_SUMS, "tf32"),
        *changed(moe, _WRONG_IN_F32, "f32"),
        *changed(moe, _WRONG_IN_FP8, "fp8"),
    ],
)

"""What the operations' pages demand of a user's own arrays, beyond names, types and axes.

The generated cases meet these by construction. Each check takes the inputs and parameters by name.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgate.dtypes import E4M3, U8

from ..define.geometry import require
from ..formats import fp4
from ..ops.router.cases import RouterGeometry


def _has_shape(name: str, array: np.ndarray, *shape: int) -> None:
    require(
        array.shape == shape, f"{name} has shape {list(array.shape)}, but must be {list(shape)}"
    )


def _blocks(size: int) -> int:
    return -(-size // 128)


def _scaled_caches(
    k_cache: Any, v_cache: Any, k_scale: Any = None, v_scale: Any = None, **_: Any
) -> None:
    marks = {k_cache.dtype == E4M3, v_cache.dtype == E4M3, k_scale is not None, v_scale is not None}
    require(len(marks) == 1, "e4m3 caches come with k_scale and v_scale, and no others do")


def _scaled_gemm(a: Any, b: Any, a_scale: Any, b_scale: Any, granularity: str, **_: Any) -> None:
    if granularity == "block":
        _has_shape("a_scale", a_scale, len(a), _blocks(a.shape[1]))
        _has_shape("b_scale", b_scale, _blocks(len(b)), _blocks(a.shape[1]))


def _int4_gemm(x: Any, scales: Any, group: int, g_idx: Any = None, **_: Any) -> None:
    require(x.shape[1] % group == 0, f"groups of {group} do not divide K = {x.shape[1]}")
    _has_shape("scales", scales, x.shape[1] // group, scales.shape[1])
    is_within = g_idx is None or ((g_idx >= 0) & (g_idx < len(scales))).all()
    require(is_within, f"g_idx must lie from 0 to {len(scales) - 1}")


def _fp4_gemm(x: Any, w: Any, w_scale: Any, format: str, x_scale: Any = None, **_: Any) -> None:
    require((x.dtype == U8) == (x_scale is not None), "x_scale comes with a packed x, and only so")
    _has_shape("w_scale", w_scale, len(w), 2 * w.shape[1] // fp4.BLOCKS[format])


def _moe(x: Any, w1: Any, w2: Any, format: str | None = None, **more: Any) -> None:
    scales = {name: more.get(f"{name}_scale") for name in ("w1", "w2")}
    wanted = U8 if format else x.dtype if scales["w1"] is None else E4M3
    is_whole = {scale is None for scale in scales.values()} == {wanted == x.dtype}
    advice = "x's type without scales, e4m3 with both, or uint8 with both and a format"
    require(is_whole and w1.dtype == w2.dtype == wanted, f"w1 and w2 must have {advice}")
    k, n = x.shape[1], w2.shape[2] * (2 if format else 1)
    for name, w, rows, terms in ("w1", w1, 2 * n, k), ("w2", w2, k, n):
        _has_shape(name, w, len(w1), rows, terms // (2 if format else 1))
        if (scale := scales[name]) is not None:
            own = (rows, terms // fp4.BLOCKS[format]) if format else (_blocks(rows), _blocks(terms))
            _has_shape(f"{name}_scale", scale, len(w1), *own)


def _rope(q: Any, rotary_dim: int | None = None, **_: Any) -> None:
    turned = rotary_dim or q.shape[-1]
    require(turned % 2 == 0 and turned <= q.shape[-1], "rotary_dim must be even, and within a head")


def _rope_apply(cos: Any, sin: Any, **_: Any) -> None:
    half = cos.shape[1] // 2
    is_paired = all(np.array_equal(table[:, :half], table[:, half:]) for table in (cos, sin))
    require(is_paired, "columns i and i + D/2 of cos and sin must both hold pair i, in either mode")


def _router(logits: Any, bias: Any = None, **options: Any) -> None:
    RouterGeometry(*logits.shape, bias=bias is not None, **options)


def _sampling(temperature: Any, top_k: Any, top_p: Any, min_p: Any, **_: Any) -> None:
    require((np.isfinite(temperature) & (temperature >= 0)).all(), "temperature must be 0 or more")
    require((top_k >= 0).all(), "top_k must be 0 or more")
    for name, values in ("top_p", top_p), ("min_p", min_p):
        require(((values >= 0) & (values <= 1)).all(), f"{name} must lie from 0 to 1")


def _scaled_quant(x: Any, **_: Any) -> None:
    require(np.isfinite(x.astype(float)).all(), "x must be finite")


CONTRACTS: dict[str, Callable[..., None]] = {
    "paged_attention": _scaled_caches,
    "kv_append": _scaled_caches,
    "scaled_gemm": _scaled_gemm,
    "int4_gemm": _int4_gemm,
    "fp4_gemm": _fp4_gemm,
    "scaled_quant": _scaled_quant,
    "moe": _moe,
    "rope": _rope,
    "rope_apply": _rope_apply,
    "router": _router,
    "filter_logits": _sampling,
    "sample": _sampling,
}

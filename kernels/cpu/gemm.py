"""The products, each a float32 BLAS product of a slab of decoded weights; and their quantizer."""

import ml_dtypes
import numpy as np

import kernelgate

F32 = np.float32
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
_BYTES = np.arange(256, dtype=np.uint8)
_E4M3_VALUES = _BYTES.view(E4M3).astype(F32)
_E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], F32)
# Both values of a byte as one 8-byte item, which a look-up moves at once.
_E2M1_PAIRS = np.stack([_E2M1_VALUES[_BYTES & 15], _E2M1_VALUES[_BYTES >> 4]], 1).view("u8")[:, 0]
_FP4_SCALES = {"nvfp4": _E4M3_VALUES, "mxfp4": _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(F32)}
_NIBBLE_SHIFTS = {"gptq": range(0, 32, 4), "awq": (0, 16, 4, 20, 8, 24, 12, 28)}  # by place
_SLAB = 1 << 20  # weights that are decoded at a time, so that they stay in the cache


def widened(values: np.ndarray) -> np.ndarray:
    return _E4M3_VALUES[values.view(np.uint8)] if values.dtype == E4M3 else values.astype(F32)


def block_scaled(codes: np.ndarray, scales: np.ndarray, height: int = 128) -> np.ndarray:
    """Each block of `height` rows and 128 columns times its scale."""
    values = widened(codes)
    by_column = np.repeat(scales, 128, axis=1)[:, : codes.shape[1]]
    values *= np.repeat(by_column, height, axis=0)[: len(codes)]
    return values


def fp4_values(packed: np.ndarray, scales: np.ndarray, format: str) -> np.ndarray:
    blocks = _E2M1_PAIRS[packed].view(F32).reshape(*scales.shape, -1)
    blocks *= _FP4_SCALES[format][scales][..., None]
    return blocks.reshape(len(packed), -1)


def slabs(outputs: int, terms: int) -> list[slice]:
    """Of the outputs, in whole blocks of scales."""
    step = max(_SLAB // terms // 128, 1) * 128
    return [slice(start, start + step) for start in range(0, outputs, step)]


def _store(y: np.ndarray, part: slice, total: np.ndarray, bias: np.ndarray | None = None) -> None:
    y[:, part] = total if bias is None else total + bias[part].astype(F32)


@kernelgate.kernel("gemm")
def gemm(x: np.ndarray, w: np.ndarray, y: np.ndarray, bias: np.ndarray | None = None) -> None:
    rows = widened(x)
    for part in slabs(*w.shape):
        _store(y, part, rows @ widened(w[part]).T, bias)


@kernelgate.kernel("scaled_gemm")
def scaled_gemm(
    a: np.ndarray,
    b: np.ndarray,
    a_scale: np.ndarray,
    b_scale: np.ndarray,
    y: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    granularity: str,
) -> None:
    rows = block_scaled(a, a_scale, 1) if granularity == "block" else widened(a) * a_scale
    for part in slabs(*b.shape):
        if granularity == "block":
            total = rows @ block_scaled(b[part], b_scale[part.start // 128 : part.stop // 128]).T
        else:
            total = rows @ widened(b[part]).T * np.broadcast_to(b_scale, (len(b), 1))[part].T
        _store(y, part, total, bias)


def _nibbles(words: np.ndarray, packing: str, axis: int) -> np.ndarray:
    """Eight times as many along the axis."""
    each = [(words >> shift).astype(np.int8) & 15 for shift in _NIBBLE_SHIFTS[packing]]
    return np.stack(each, axis + 1).reshape((len(words), -1) if axis else (-1, words.shape[1]))


@kernelgate.kernel("int4_gemm")
def int4_gemm(
    x: np.ndarray,
    qweight: np.ndarray,
    qzeros: np.ndarray,
    scales: np.ndarray,
    y: np.ndarray,
    g_idx: np.ndarray | None = None,
    *,
    packing: str,
    group: int,
) -> None:
    rows, is_gptq = widened(x), packing == "gptq"
    groups = np.arange(x.shape[1]) // group if g_idx is None else g_idx
    zeros = _nibbles(qzeros, packing, 1) + is_gptq
    for part in slabs(y.shape[1], x.shape[1]):
        words = qweight[:, part if is_gptq else slice(part.start // 8, part.stop // 8)]
        codes = _nibbles(words, packing, 0 if is_gptq else 1) - zeros[:, part][groups]
        _store(y, part, rows @ (codes * widened(scales[:, part])[groups]))


@kernelgate.kernel("fp4_gemm")
def fp4_gemm(
    x: np.ndarray,
    w: np.ndarray,
    w_scale: np.ndarray,
    y: np.ndarray,
    x_scale: np.ndarray | None = None,
    alpha: np.ndarray | None = None,
    *,
    format: str,
) -> None:
    rows = widened(x) if x_scale is None else fp4_values(x, x_scale, format)
    for part in slabs(len(w), rows.shape[1]):
        total = rows @ fp4_values(w[part], w_scale[part], format).T
        _store(y, part, total if alpha is None else total * alpha)


_LARGEST_CODES = {"e4m3": 448, "int8": 127, "nvfp4": 6, "mxfp4": 6}


def _stored_scales(peak: np.ndarray, format: str, rule: str | None) -> np.ndarray:
    """In float32, though nvfp4's are values of e4m3."""
    scale = peak / F32(_LARGEST_CODES[format])
    if rule == "ceil":  # a carry out of the fraction's bits raises the exponent
        return (scale.view(np.int32) + 0x7FFFFF & 0x7F800000).view(F32)
    if format == "mxfp4":
        return (peak.view(np.int32) & 0x7F800000).view(F32) / 4
    return widened(np.minimum(scale, 448).astype(E4M3)) if format == "nvfp4" else scale


@kernelgate.kernel("scaled_quant")
def scaled_quant(
    x: np.ndarray,
    a: np.ndarray,
    scale: np.ndarray,
    global_scale: np.ndarray | None = None,
    *,
    format: str,
    group: int,
    rule: str | None = None,
) -> None:
    top = _LARGEST_CODES[format]
    for rows in slabs(*x.shape):
        groups = widened(x[rows]).reshape(*scale[rows].shape, group)
        groups *= 1 if global_scale is None else global_scale
        scales = _stored_scales(np.abs(groups).max(axis=2), format, rule)
        groups /= np.where(scales, scales, np.inf)[..., None]
        codes = groups.clip(-top, top).reshape(len(groups), -1)
        if format in _FP4_SCALES:
            nibbles = codes.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
            a[rows] = nibbles[:, ::2] | nibbles[:, 1::2] << 4
            is_e4m3 = format == "nvfp4"
            scale[rows] = scales.astype(E4M3).view(np.uint8) if is_e4m3 else scales.view("i4") >> 23
        else:
            a[rows], scale[rows] = np.rint(codes) if format == "int8" else codes, scales

"""How each tool stores a linear layer, and which product takes it. docs/models.md has the table."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kernelgate.dtypes import DTYPES, F32, I32, U8, cast

from ..define.geometry import checked
from ..define.operation import Arrays
from ..formats import fp4, int4
from ..formats.fp8 import BLOCK
from ..ops.gemm.fp4_gemm import Fp4Gemm
from ..ops.gemm.gemm import Gemm
from ..ops.gemm.int4_gemm import Int4Gemm
from ..ops.gemm.scaled_gemm import ScaledGemm
from .product_layers import ProductLayer, Weights
from .quantization import Quantization
from .safetensors_files import Stored, Unusable

FLOATS = "F16 BF16 F32"
# These bear on the activations or the cache, and not on the weights.
_OF_ACTIVATIONS = re.compile(r"(input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)")
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_fc|c_proj)$")  # GPT-2 stores these as [K, N]
_LOOKED_UP = re.compile(r"(wpe|(position|token_type)_embeddings?|embed_positions|attention_bias)$")


@dataclass
class _Parts:
    """A layer's tensors, by suffix. Of a stack of experts, they give the last."""

    name: str
    stored: Mapping[str, Stored]
    experts: tuple[int, ...] = ()
    used: set[str] = field(default_factory=set)

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.stored

    def matrix(self, suffix: str, dtypes: str, axes: int = 2) -> tuple[int, ...]:
        """The shape of the tensor that the others must fit."""
        shape = self.stored[suffix].shape
        self.experts = shape[:1] if len(shape) == axes + 1 else ()
        if len(shape) < axes or 0 in shape:
            raise Unusable(f"{suffix} is {self.stored[suffix]}")
        self.take(suffix, dtypes, shape[-axes:])
        return shape[-axes:]

    def shape(self, suffix: str) -> tuple[int, ...]:
        if suffix not in self:
            raise Unusable(f"it has no {suffix}")
        return self.stored[suffix].shape[len(self.experts) :]

    def take(self, suffix: str, dtypes: str, shape: tuple[int, ...]) -> None:
        """Axes of 1 make no difference."""
        self.shape(suffix)
        found, wanted = self.stored[suffix], (*self.experts, *shape)
        if [n for n in found.shape if n != 1] != [n for n in wanted if n != 1]:
            raise Unusable(f"{suffix} is {found}, not of shape {list(wanted)}")
        if found.dtype not in dtypes.split():
            raise Unusable(f"{suffix} is {found.dtype}, not {dtypes.replace(' ', ' or ')}")
        self.used.add(suffix)

    def read(self, suffix: str, *shape: int) -> np.ndarray:
        stack = self.stored[suffix].mapped().reshape(math.prod(self.experts), -1)
        return stack[-1].reshape(shape)

    def bias(self, n: int, dtype: str) -> Weights:
        if "bias" not in self:
            return lambda rows: {}
        self.take("bias", FLOATS, (n,))
        return lambda rows: {"bias": cast(self.read("bias", n)[rows], DTYPES[dtype])}

    def layer(self, layout: str, geometry: Any, weights: Weights, **fields: Any) -> ProductLayer:
        for suffix in sorted(self.stored.keys() - self.used - {"bias"}):
            if not _OF_ACTIVATIONS.fullmatch(suffix):
                raise Unusable(f"{layout} with a {suffix} is not known")
        return ProductLayer(layout, checked(geometry, m=1, **fields), sum(self.experts), weights)


def _plain(parts: _Parts, config: Quantization) -> ProductLayer:
    if len(parts.stored["weight"].shape) != 2:
        raise Unusable("more than two axes, of which the file does not say which is K")
    if _LOOKED_UP.search(parts.name):
        raise Unusable("a table that is only looked up")
    shape = parts.matrix("weight", FLOATS)
    is_turned = config.model_type in ("gpt2", "openai-gpt") and _CONV1D.search(parts.name)
    (n, k), dtype = shape[::-1] if is_turned else shape, parts.stored["weight"].dtype.lower()
    bias = parts.bias(n, dtype)
    parts.used |= {suffix for suffix in parts.stored if suffix.endswith("_bias")}  # a router's

    def weights(rows: np.ndarray) -> Arrays:
        w = parts.read("weight", *shape)
        return {"w": (w.T if is_turned else w)[rows], **bias(rows)}

    return parts.layer(dtype, Gemm, weights, n=n, k=k, dtype=dtype, bias="bias" in parts)


def _scaled(parts: _Parts, config: Quantization) -> ProductLayer:
    """Despite its name, weight_scale_inv multiplies."""
    n, k = parts.matrix("weight", "F8_E4M3 I8")
    names = "weight_scale_inv", *["scale"] * (config.method == "fp8"), "weight_scale"
    name = next((name for name in names if name in parts), names[-1])
    shapes = {"block": (-(-n // BLOCK), -(-k // BLOCK)), "row": (n, 1), "tensor": (1, 1)}
    size = math.prod(parts.shape(name))
    has_blocks = name != "weight_scale" or config.said("block_structure")
    order = shapes if has_blocks else reversed(shapes)
    granularity = next((one for one in order if math.prod(shapes[one]) == size), "block")
    parts.take(name, f"{FLOATS} F8_E8M0", shapes[granularity])
    if "weight_zero_point" in parts:  # older tools store a symmetric layer's too
        parts.take("weight_zero_point", "I8 F8_E4M3", shapes[granularity])
        if parts.read("weight_zero_point", -1).astype(F32).any():
            raise Unusable("8-bit weights with zero points, which scaled_gemm lacks")
    bias = parts.bias(n, config.dtype)

    def weights(rows: np.ndarray) -> Arrays:
        own = {"block": rows[::BLOCK] // BLOCK, "row": rows, "tensor": [0]}[granularity]
        scales = parts.read(name, *shapes[granularity])[own].astype(F32)
        return {"b": parts.read("weight", n, k)[rows], "b_scale": scales, **bias(rows)}

    dtype = "i8" if parts.stored["weight"].dtype == "I8" else "e4m3"
    options = {"granularity": granularity, "out_dtype": config.dtype, "bias": "bias" in parts}
    layout = f"{dtype}-{granularity}"
    return parts.layer(layout, ScaledGemm, weights, n=n, k=k, dtype=dtype, **options)


def _int4(
    parts: _Parts,
    config: Quantization,
    layout: str,
    packing: str,
    sizes: tuple[int, int, int],
    read: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]],
) -> ProductLayer:
    """`read` gives some outputs' codes [K, n], and their zeros and scales [groups, n]."""
    n, k, groups = sizes
    said = [
        size for size in config.said("group_size", "q_group_size") if isinstance(size, int | float)
    ]
    if k % groups or any(size > 0 and -(-k // size) == groups > 1 and k % size for size in said):
        raise Unusable(f"its {groups} groups do not divide K = {k} evenly")
    order: Arrays = {}
    for suffix in {"g_idx", "weight_g_idx"} & parts.stored.keys():
        parts.take(suffix, "I32 I64", (k,))
        g_idx, in_order = parts.read(suffix, k), np.arange(k) // (k // groups)
        if (np.sort(g_idx) != in_order).any():
            raise Unusable(f"{suffix} does not give each of its {groups} groups an equal share")
        order = {"g_idx": g_idx.astype(I32)} if (g_idx != in_order).any() else {}
    stored = parts.stored["scales" if "scales" in parts else "weight_scale"].dtype.lower()
    dtype = config.dtype if stored == "f32" else stored

    def weights(rows: np.ndarray) -> Arrays:
        codes, zeros, scales = read(rows)
        zeros = np.where((zeros == 0) & (packing == "gptq"), 16, zeros)  # both are stored as 15
        scales = np.ascontiguousarray(cast(scales, DTYPES[dtype]))
        return {**int4.pack(codes, zeros, packing), "scales": scales, **order}

    options = {"packing": packing, "group": k // groups, "g_idx": bool(order)}
    layer = parts.layer(layout, Int4Gemm, weights, n=n, k=k, dtype=dtype, **options)
    return replace(layer, remarks=[f"its f32 scales are rounded to {dtype}"] * (stored == "f32"))


def _four_bits(layout: str, words: int, values: int) -> None:
    if 8 * words != values:
        raise Unusable(f"{layout} of {32 * words / max(values, 1):.3g} bits; int4_gemm takes 4")


def _gptq_or_awq(parts: _Parts, config: Quantization) -> ProductLayer:
    down, across = parts.matrix("qweight", "I32")
    groups, n = (*parts.shape("scales"), 0, 0)[:2]
    packing = "gptq" if across == n else "awq"
    if config.method != packing and (config.method or packing == "gptq"):
        cause = f"quant_method is {config.method}" if config.method else "no config.json says so"
        raise Unusable(f"it has the shapes of {packing}, whose versions look alike, but {cause}")
    if not groups * n:
        raise Unusable(f"scales is {parts.stored['scales']}")
    _four_bits(packing, (0, *parts.shape("qzeros"))[-1], n)
    parts.take("scales", FLOATS, (groups, n))
    parts.take("qzeros", "I32", (groups, n // 8))
    parts.take("qweight", "I32", (down, n if packing == "gptq" else n // 8))
    is_v2 = "gptq_v2" in config.formats  # which stores the zero itself

    def read(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        words = rows[::8] // 8
        qweight = parts.read("qweight", down, across)[:, rows if packing == "gptq" else words]
        zeros = int4.zeros_of(parts.read("qzeros", groups, -1)[:, words], packing) - is_v2
        return int4.codes_of(qweight, packing), zeros, parts.read("scales", groups, n)[:, rows]

    k = 8 * down if packing == "gptq" else down
    return _int4(parts, config, "gptq_v2" if is_v2 else packing, packing, (n, k, groups), read)


def _pack_quantized(parts: _Parts, config: Quantization) -> ProductLayer:
    """Codes and zeros are signed and stored plus 8. A zero of 0 needs AWQ's packing."""
    n, words = parts.matrix("weight_packed", "I32")
    parts.take("weight_shape", "I32 I64", (2,))
    k, groups = int(parts.read("weight_shape", 2)[1]), max((1, *parts.shape("weight_scale"))[-1], 1)
    _four_bits("pack-quantized", words, k)
    parts.take("weight_scale", FLOATS, (n, groups))
    stored = parts.stored.get("weight_zero_point")
    is_packed = stored and stored.dtype != "I8"  # older versions leave the zeros signed bytes
    if stored:
        parts.take("weight_zero_point", "I32 I8", (n // 8 if is_packed else n, groups))

    def read(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        zeros = np.full((groups, len(rows)), 8)
        if is_packed:
            zeros = int4.nibbles(parts.read("weight_zero_point", -1, groups)[rows[::8] // 8].T)
        elif stored:
            zeros += parts.read("weight_zero_point", n, groups)[rows].T
            if (zeros // 16).any():
                raise Unusable("weight_zero_point holds values of over 4 bits")
        codes = int4.nibbles(parts.read("weight_packed", n, words)[rows]).T
        return codes, zeros, parts.read("weight_scale", n, groups)[rows].T

    packing = "awq" if stored else "gptq"
    return _int4(parts, config, "pack-quantized", packing, (n, k, groups), read)


def _fp4(parts: _Parts, config: Quantization) -> ProductLayer:
    """ModelOpt's weight_scale_2 multiplies, and compressed-tensors' weight_global_scale divides."""
    codes = next(suffix for suffix in ("blocks", "weight_packed", "weight") if suffix in parts)
    scales = "scales" if codes == "blocks" else "weight_scale"
    n, *row = parts.matrix(codes, "U8", 3 if codes == "blocks" else 2)
    whole = next((one for one in ("weight_scale_2", "weight_global_scale") if one in parts), None)
    format, k = "nvfp4" if whole else "mxfp4", 2 * math.prod(row)
    parts.take(scales, "F8_E4M3" if whole else "U8 F8_E8M0", (n, k // fp4.BLOCKS[format]))
    if whole:
        parts.take(whole, FLOATS, ())

    @np.errstate(all="ignore")
    def weights(rows: np.ndarray) -> Arrays:
        arrays = {"w": parts.read(codes, n, -1)[rows]}
        arrays["w_scale"] = parts.read(scales, n, -1)[rows].view(U8)
        if whole:
            alpha = parts.read(whole, 1).astype(F32)
            arrays["alpha"] = alpha if whole == "weight_scale_2" else 1 / alpha
        return arrays

    inputs = [one for one in config.said("input_activations") if isinstance(one, dict)]
    packs_x = {"input_scale", "input_global_scale"} & parts.stored.keys() if whole else set()
    more = ["e2m1"] if packs_x or any(one.get("num_bits") == 4 for one in inputs) else []
    options = {"format": format, "alpha": bool(whole)}
    layer = parts.layer(format, Fp4Gemm, weights, n=n, k=k, dtype=config.dtype, **options)
    return replace(layer, more_types=more)


_READERS = {
    ("qweight", "I32"): _gptq_or_awq,
    ("weight_packed", "I32"): _pack_quantized,
    **{(suffix, "U8"): _fp4 for suffix in ("weight_packed", "weight", "blocks")},
    **{("weight", dtype): _scaled for dtype in ("F8_E4M3", "I8")},
}


def is_quantized(stored: Mapping[str, Stored]) -> bool:
    """Whether it has a matrix of codes. Those of 64 bits are indices, and `bias` may be a mask."""
    return any(
        len(one.shape) > 1
        and math.prod(one.shape) > max(one.shape) * (suffix != "weight")
        and one.dtype not in f"{FLOATS} F64 I64 BOOL".split()
        for suffix, one in stored.items()
        if suffix != "bias"
    )


def product_layer(name: str, stored: Mapping[str, Stored], config: Quantization) -> ProductLayer:
    parts = _Parts(name, stored)
    if not is_quantized(stored):
        return _plain(parts, config)
    if config.unknown:
        raise Unusable(f"{config.unknown} is not known")
    for (suffix, dtype), reader in _READERS.items():
        if suffix in stored and stored[suffix].dtype == dtype:
            return reader(parts, config)
    listed = ", ".join(f"{suffix} {one.dtype}" for suffix, one in sorted(stored.items()))
    raise Unusable(f"a layout of {listed} is not known")

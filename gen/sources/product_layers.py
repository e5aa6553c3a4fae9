"""A checkpoint's linear layer, as cases of a product on some of its output channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelgate.dtypes import F32
from kernelgate.terminal import count

from ..build import check_sizes
from ..define.operation import Arrays, Draft
from ..formats import fp4, fp8, int4
from ..ops.gemm.cases import on_any_weights
from ..registry import operations
from .safetensors_files import Unusable
from .source import ranked, with_weights

Weights = Callable[[np.ndarray], Arrays]  # a product's inputs, for some runs of output channels
MOST_WEIGHTS = 1 << 22  # of a layer that are decoded, to choose channels from


@dataclass(frozen=True)
class ProductLayer:
    layout: str
    geometry: Any  # of a product, for one row
    experts: int
    weights: Weights
    more_types: Sequence[str] = ()  # of the activations
    remarks: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.layout:15}{self.geometry.n}x{self.geometry.k}"

    def drafts(self, name: str, rows: Sequence[int]) -> tuple[list[Draft], list[str]]:
        """Its cases at each count of rows, and remarks on them."""
        g = self.geometry
        drafts = [
            draft
            for dtype in (g.dtype, *self.more_types)
            for m in rows
            for draft in on_any_weights(replace(g, m=m, dtype=dtype))
        ]
        for draft in drafts:
            check_sizes(operations()[g.op], draft)
        channels, remarks = _choose(self)

        def real(random: Arrays) -> Arrays:
            return self.weights(channels)

        return [with_weights(draft, name, real) for draft in drafts], [*self.remarks, *remarks]


@np.errstate(all="ignore")
def _decoded(g: Any, t: Arrays) -> np.ndarray:
    """f32 [channels, K]. A weight is NaN if the contract leaves it, or its bias, open."""
    if g.op == "int4_gemm":
        groups = t.get("g_idx", np.arange(g.k) // g.group)
        zeros = int4.zeros_of(t["qzeros"], g.packing).astype(F32)
        zeros[zeros > 15] = np.nan  # kernels read GPTQ's 15 as 0 or as 16
        codes = int4.codes_of(t["qweight"], g.packing).astype(F32)
        return ((codes - zeros[groups]) * t["scales"].astype(F32)[groups]).T
    if g.op == "fp4_gemm":
        scales = fp4.scales_of(t["w_scale"], g.format)
        values = fp4.decode(t["w"], t["w_scale"], g.format) * t.get("alpha", 1)
        return np.where((scales < 0).any(axis=1, keepdims=True), np.nan, values).astype(F32)
    w = t["w" if g.op == "gemm" else "b"].astype(F32)
    if g.op == "scaled_gemm":
        w *= fp8.spread(t["b_scale"], w.shape) if g.granularity == "block" else t["b_scale"]
    return w + 0 * t["bias"].astype(F32)[:, None] if "bias" in t else w


def _choose(layer: ProductLayer) -> tuple[np.ndarray, list[str]]:
    """The channels to store. They come in runs that share a word of zeros or a block's scale."""
    g = layer.geometry
    has_blocks = getattr(g, "granularity", None) == "block"
    run, most = (fp8.BLOCK, 3) if has_blocks else (8, 7) if g.op == "int4_gemm" else (1, 61)
    fitting = MOST_WEIGHTS // g.k
    if has_blocks and g.n <= min(most * run, max(fitting, run)):
        run = g.n  # with its last, partial block
    total, width = g.n // run, min(run, fitting) if has_blocks else run  # of a run, that is kept
    surveyed = min(total, max(fitting // width, 1))
    runs = np.linspace(0, total - 1, surveyed).astype(int)

    def channels(of: np.ndarray) -> np.ndarray:
        return (run * of[:, None] + np.arange(width)).ravel()

    is_f16 = "f16" in (g.dtype, getattr(g, "out_dtype", None))
    limit = 2.0**12 / g.k**0.5 if is_f16 else 2.0**40  # so that y stays finite
    order, peak = ranked(_decoded(g, layer.weights(channels(runs))).reshape(surveyed, -1), limit)
    cause = "NaN, infinite or extreme values" + ", or a stored zero of 15" * (g.op == "int4_gemm")
    if not order.size:
        raise Unusable(f"each channel that was read has {cause}")
    remarks = ["every channel that was read is zeros"] * (not peak)
    if unusable := width * (surveyed - len(order)):
        remarks.append(f"{count(unusable, 'channel')} left out for {cause}")
    return channels(np.sort(runs[order[:most]])), remarks

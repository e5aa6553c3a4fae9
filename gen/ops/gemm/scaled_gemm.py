"""scaled_gemm: y [M, N] = (a · a_scale) @ (b · b_scale)ᵀ + bias, with a and b both e4m3 or int8.

    granularity   a_scale            b_scale
    tensor        [1, 1]             [1, 1]
    row           [M, 1]             [N, 1]
    block         [M, ⌈K / 128⌉]     [⌈N / 128⌉, ⌈K / 128⌉]

promoted: the short accumulator of fp8 tensor cores may sum 128 products; then float32 goes on.
fast:     it may sum all of K.
"""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import click
import numpy as np

from kernelgate.dtypes import DTYPES, E4M3, E5M2, F32, F64, U8, cast
from kernelgate.errors import Unsupported
from kernelgate.tiled import Shape

from ...define.accumulators import fp8_tensor_cores
from ...define.axes import tensor
from ...define.faults import changed
from ...define.geometry import Count, require_shape
from ...define.marks import product
from ...define.operation import Arrays, Stage, operation
from ...define.roundings import to_bf16, to_f16
from ...define.traced import may_round
from ...formats.fp8 import BLOCK, spread, without_subnormals
from ..crossing import BOTH, Choices, HalfType, Switch
from ..edits import moved, transposed
from . import models
from .cases import with_cases
from .values import Values, as_levels

_SCALE_AXES = {
    "tensor": ("1 1", "1 1"),
    "row": ("rows 1", "columns 1"),
    "block": ("rows term_blocks", "column_blocks term_blocks"),
}
_CHAINS = {"promoted": 128, "fast": math.inf}


@operation(
    a="rows terms",
    b="columns terms",
    a_scale=tensor(lambda granularity: _SCALE_AXES[granularity][0], "f32"),
    b_scale=tensor(lambda granularity: _SCALE_AXES[granularity][1], "f32"),
    bias=tensor("columns", "out_dtype"),
    y=tensor("rows columns", "out_dtype"),
)
def scaled_gemm(
    a: Any,
    b: Any,
    a_scale: Any,
    b_scale: Any,
    bias: Any = None,
    *,
    granularity: str,
    out_dtype: str,
) -> Any:
    is_block = granularity == "block"
    of_a = spread(a_scale, a.shape, 1) if is_block else a_scale
    of_b = spread(b_scale, b.shape) if is_block else b_scale
    rows, weight = a * of_a, (b * of_b).T
    chains = {} if a.dtype.kind == "i" else _CHAINS
    total = product(rows, weight, fp8_chain=chains, scales=(of_a, of_b.T))
    return total if bias is None else may_round(total) + bias


@dataclass(frozen=True)
class ScaledGemm:
    op: ClassVar = "scaled_gemm"
    multiples: ClassVar = (1, 1)
    m: Count
    n: Count
    k: Annotated[int, click.IntRange(1, (1 << 17) - 1)]  # int32 holds the sum of that many
    _: KW_ONLY
    dtype: Annotated[str | None, click.Choice(["e4m3", "i8"], case_sensitive=False)] = None
    granularity: Annotated[str | None, click.Choice(list(_SCALE_AXES))] = None
    out_dtype: HalfType = None
    bias: Switch = None

    def choices(self) -> tuple[Choices, Choices]:
        main = {"dtype": ("e4m3", "i8"), "granularity": _SCALE_AXES, "out_dtype": ("bf16", "f16")}
        return main, {"bias": BOTH}

    def params(self) -> dict[str, Any]:
        return {"granularity": self.granularity, "out_dtype": self.out_dtype}

    def shapes(self, m: int, n: int, period: int) -> dict[str, Shape]:
        blocks = -(-self.k // BLOCK)
        a_scale, b_scale = {
            "tensor": ((1, 1), (1, 1)),
            "row": ((m, 1), (n, 1)),
            "block": ((m, blocks), (-(-n // BLOCK), blocks)),
        }[str(self.granularity)]
        shapes = {"a": (m, self.k), "b": (n, period), "a_scale": a_scale, "b_scale": b_scale}
        return {**shapes, **({"bias": (n,)} if self.bias else {})}

    def columns(self, about: int) -> int:
        """A tile that is narrower than a block gives all the blocks along N one row of scales."""
        return 3 * BLOCK if self.granularity == "block" and about > 32 else about

    def inputs(self, v: Values) -> Arrays:
        dtype, result = DTYPES[str(self.dtype)], DTYPES[str(self.out_dtype)]
        shapes: Any = self.shapes(v.rows, v.columns, v.period)
        a, a_size = v.bytes(
            v.x() / 8 if v.kind.is_exact else as_levels(v.x()), dtype, v.kind.tilt > 0
        )
        b, b_size = v.bytes(v.levels(), dtype, v.kind.tilt < 0)
        b_top = v.tilted(F32, 2.0**-5, 0, 0) / b_size
        a_top = v.term_size(result) / (b_top * b_size * a_size) * (1 if v.kind.is_flat else 8)
        return {
            "a": a,
            "b": b,
            "a_scale": cast(a_top * v.row_scales(shapes["a_scale"]), F32),
            "b_scale": cast(b_top * v.scales(shapes["b_scale"]), F32),
            **({"bias": v.bias(result)} if self.bias else {}),
        }


def _scaled_after(multiply: Stage, chain: float, only: str = "") -> dict[str, Any]:
    """Sums of `chain` products of the codes, or of a block's, are scaled and added in float32."""

    def total(a: Any, b: Any, a_scale: Any, b_scale: Any, granularity: str) -> np.ndarray:
        if only and only != a.dtype.kind:
            raise Unsupported
        is_block, terms = granularity == "block", a.shape[1]
        length = int(min(chain, BLOCK if is_block else terms))
        columns = np.repeat(b_scale, BLOCK, axis=0)[: len(b)] if is_block else b_scale
        result = np.zeros((len(a), len(b)), F32)
        for k in range(0, terms, length):
            part = multiply(a[:, k : k + length].astype(F64), b[:, k : k + length].T.astype(F64))
            block = k // BLOCK * is_block
            result += part.astype(F32) * (a_scale[:, block, None] * columns[:, block])
        return result

    return {"total": total}


def _in_one_chain(rows: np.ndarray, weight: np.ndarray, a: np.ndarray) -> np.ndarray:
    """With block scales, the accumulator is rescaled between the blocks."""
    if a.dtype.kind == "i":
        raise Unsupported
    return fp8_tensor_cores(rows.astype(F64), weight.astype(F64))


def _scales(change: Stage) -> dict[str, Any]:
    return {"a_scale": change, "b_scale": change}


def _reread(dtype: np.dtype, factor: float = 1) -> Stage:
    def change(value: np.ndarray) -> np.ndarray:
        is_int8 = value.dtype.kind == "i"
        return value if is_int8 else value.astype(E4M3).view(dtype).astype(F32) * F32.type(factor)

    return change


_CORRECT = models.CORRECT | models.CORRECT_WITH_BIAS | {
    "exact sums of the codes, scaled last": _scaled_after(np.matmul, math.inf),
    "fp8 tensor cores, promoted every 128 products":
        _scaled_after(partial(fp8_tensor_cores, scale=1), 128, "f"),
}  # fmt: skip
_FAST = {"fp8 tensor cores, never promoted": {"total": _in_one_chain}}
_WRONG = models.WRONG | models.WRONG_WITH_BIAS | {
    "the scales divide": _scales(lambda value: 1 / value),
    "the scales lose their signs": _scales(lambda value: np.abs(value)),
    "the scales are cut to powers of two":
        _scales(lambda value: np.ldexp(np.sign(value), np.frexp(value)[1] - 1)),
    "the scales pass through bf16": _scales(lambda value: to_bf16(value).astype(F32)),
    "the scales pass through f16": _scales(lambda value: to_f16(value).astype(F32)),
    "a scale of 0 is taken for none":
        {"b_scale": lambda value: np.where(value == 0, F32.type(1), value)},
    "the first row's scale serves every row": {"a_scale": moved(np.zeros_like, 0)},
    "the first column's scale serves every column": {"b_scale": moved(np.zeros_like, 0)},
    "a_scale is applied again to the second wave of rows": {"total": lambda total, a_scale:
        total * np.where(np.arange(len(total))[:, None] < 8, 1, a_scale[:, :1])},
    "a_scale is read column-major": {"a_scale": transposed},
    "b_scale is read column-major": {"b_scale": transposed},
    "the first block's scales serve each four along K":
        _scales(moved(lambda block: block & -4, 1)),
    "b_scale comes one block late along K": {"b_scale": moved(lambda block: block - 1, 1)},
    "a short last block of K has the scales before it": {"a_scale": lambda a_scale, a:
        moved(lambda block: block.clip(max=a.shape[1] // BLOCK - 1), 1)(a_scale)},
    "a short last block of K is not scaled": {"rows": lambda rows, a, a_scale: np.where(
        (np.arange(a.shape[1]) < a.shape[1] & -BLOCK) | (a_scale.shape[1] == 1), rows, a)},
    "the stride of b_scale leaves out a short block": {"b_scale": lambda b_scale, b: b_scale.take(
        np.arange(len(b_scale))[:, None] * min(b.shape[1] // BLOCK or 1, b_scale.shape[1])
        + np.arange(b_scale.shape[1]), mode="clip")},
    "a short last block of N has the scales before it": {"b_scale": lambda b_scale, b:
        b_scale if len(b_scale) == len(b) else
        b_scale.take(np.arange(len(b_scale)).clip(max=len(b) // BLOCK - 1), 0, mode="clip")},
    "the bias is scaled too":
        {"y": lambda total, bias, a_scale: total + bias * a_scale[:, :1]},
    "the sum is narrowed to f16 before it is scaled":
        _scaled_after(lambda a, b: to_f16(a @ b), math.inf),
    "the sum is narrowed to bf16 before it is scaled":
        _scaled_after(lambda a, b: to_bf16(a @ b), math.inf),
    "e4m3 subnormals are flushed in a": {"a": lambda a: without_subnormals(a)},
    "e4m3 subnormals are flushed in b": {"b": lambda b: without_subnormals(b)},
    "e4m3 is read with the bias of e4m3fnuz": {"b": _reread(E4M3, 0.5)},
    "e4m3 is read as e5m2": {"b": _reread(E5M2)},
    "e4m3's top binade is read as infinity": {"b": lambda b: np.where(abs(b) > 240, b * np.inf, b)},
    "int8 is read as unsigned": {"b": lambda b: b.view(U8) if b.dtype.kind == "i" else b},
    "int8's -128 is read as -127": {"b": lambda b: b.clip(-127) if b.dtype.kind == "i" else b},
    "int8 sums wrap at 16 bits":
        _scaled_after(lambda a, b: (a @ b + 2**15) % 2**16 - 2**15, 32, "i"),
}  # fmt: skip
_WRONG_IF_PROMOTED = {"the short accumulator sums all of K": {"total": _in_one_chain}}


def _admit(a: Any, b: Any, a_scale: Any, b_scale: Any, granularity: str, **_: Any) -> None:
    if granularity == "block":
        columns, terms = (-(-size // BLOCK) for size in b.shape)
        require_shape("a_scale", a_scale, len(a), terms)
        require_shape("b_scale", b_scale, columns, terms)


_TIMED = [{"dtype": "e4m3", "granularity": g, "out_dtype": "bf16"} for g in ("row", "block")]
OPERATION = with_cases(scaled_gemm, ScaledGemm, _TIMED).using(
    profiles=list(_CHAINS),
    separable=["rows", "columns", "column_blocks"],
    input_types={"a": ["e4m3", "i8"]},
    admit=_admit,
    variants=changed(scaled_gemm, _CORRECT) + changed(scaled_gemm, _FAST, "fast"),
    mistakes=changed(scaled_gemm, _WRONG) + changed(scaled_gemm, _WRONG_IF_PROMOTED, "promoted"),
)

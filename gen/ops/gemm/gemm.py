"""gemm: y [M, N] = x [M, K] @ w [N, K]ᵀ + bias [N], all of one type.

f32:  a float32 sum, which tensor cores may truncate. It is rounded once, or once before the bias.
half: the parts of a split K may also be held in y's type.
tf32: as half, and float32 operands may be cut to TF32 or rounded to f16.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from kernelgate.dtypes import DTYPES, cast
from kernelgate.tiled import Shape

from ...define.accumulators import tensor_cores
from ...define.faults import changed, to_tf32
from ...define.geometry import Count, FloatType, Width
from ...define.marks import product
from ...define.operation import Arrays, Stage, operation
from ...define.roundings import to_bf16
from ...define.traced import may_round
from ..crossing import BOTH, Choices, Switch
from ..edits import Table, float32_in_f16, parts_of, stored_transposed
from . import models
from .cases import with_cases
from .values import SIZE, Values


@operation(x="rows terms", w="columns terms", bias="columns", y="rows columns")
def gemm(x: Any, w: Any, bias: Any = None) -> Any:
    rows, weight = x, w.T
    total = product(rows, weight, start=bias, split=["half", "tf32"], cut_in=["tf32"])
    return total if bias is None else may_round(total, "f32") + bias


@dataclass(frozen=True)
class Gemm:
    op: ClassVar = "gemm"
    multiples: ClassVar = (1, 1)
    m: Count
    n: Count
    k: Width
    _: KW_ONLY
    dtype: FloatType = None
    bias: Switch = None

    def choices(self) -> tuple[Choices, Choices]:
        return {"dtype": ("bf16", "f16", "f32"), "bias": BOTH}, {}

    def params(self) -> dict[str, Any]:
        return {}

    def shapes(self, m: int, n: int, period: int) -> dict[str, Shape]:
        return {"x": (m, self.k), "w": (n, period), **({"bias": (n,)} if self.bias else {})}

    def columns(self, about: int) -> int:
        return about

    def inputs(self, v: Values) -> Arrays:
        dtype = DTYPES[str(self.dtype)]
        size, levels = v.tilted(dtype, SIZE, 2.0**-14, 2.0**15), v.levels()
        levels = np.rint(8 * levels) / 8 if v.kind.is_exact else levels
        w = cast(size * levels * v.scales((v.columns, 1)), dtype)
        bias = {"bias": v.bias(dtype)} if self.bias else {}
        return {"x": v.activations(dtype, size), "w": w, **bias}


def _from_the_bias(rows: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    ones = np.pad(rows.astype(float), ((0, 0), (1, 0)), constant_values=1)
    return tensor_cores(lambda a: [a], 16, 1 << 30)(ones, np.vstack([bias, weight]).astype(float))


def _operands(change: Stage) -> dict[str, Any]:
    return dict.fromkeys(("rows", "weight"), lambda value: change(value))


_CORRECT = models.CORRECT | models.CORRECT_WITH_BIAS
_CORRECT["the accumulator starts at the bias"] = {"y": _from_the_bias}
_WRONG: Table = models.WRONG | models.WRONG_WITH_16_BIT_ROWS | models.WRONG_WITH_BIAS | {
    "w is read as [K, N]": {"weight": stored_transposed},
    "float32 operands are rounded to bf16": _operands(to_bf16),
}  # fmt: skip
_CORRECT_IN_TF32: Table = {
    "float32 operands are cut to TF32": _operands(to_tf32),
    "float32 operands are rounded to f16 where they fit": dict.fromkeys(
        ("rows", "weight"), float32_in_f16
    ),
    "float32 operands are split in two bf16 parts": _operands(
        lambda v: sum(parts_of(v, to_bf16, 2))
    ),
}

_TIMED = [{"dtype": "bf16", "bias": False}]
OPERATION = with_cases(gemm, Gemm, _TIMED, plain={"bias": False}).using(
    separable=["rows", "columns"],
    profiles=["f32", "half", "tf32"],
    variants=[
        *changed(gemm, _CORRECT),
        *changed(gemm, models.CORRECT_IN_HALF, "half", "tf32"),
        *changed(gemm, _CORRECT_IN_TF32, "tf32"),
    ],
    mistakes=[
        *changed(gemm, _WRONG),
        *changed(gemm, _CORRECT_IN_TF32, "f32", "half"),
        *changed(gemm, models.WRONG_IN_F32, "f32"),
    ],
)

"""int4_gemm: y [M, N] = x [M, K] @ weight, where weight[k, n] = (code - zero[g, n]) · scales[g, n].

g is k div `group`, or g_idx[k]. gen/formats/int4.py has the packings.

f32:  as gemm's. The zeros' term may be summed apart.
half: as gemm's, and a weight may be decoded and scaled in x's type.
"""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import click
import numpy as np

from kernelgate.dtypes import DTYPES, F16, F32, I32, cast, rounded
from kernelgate.tiled import Shape

from ...define.accumulators import serial
from ...define.axes import tensor
from ...define.faults import changed, narrowed
from ...define.geometry import COUNT, Count, Width, require, require_shape
from ...define.marks import decoded, product
from ...define.operation import Arrays, operation
from ...define.roundings import to_bf16, to_f16, without_f16_subnormals
from ...formats import int4
from ..crossing import BOTH, Choices, HalfType, Switch
from ..edits import Table, moved, transposed
from . import models
from .cases import with_cases
from .values import SIZE, Values, picked

_CODE_AXES = {"gptq": "terms/8 columns", "awq": "terms columns/8"}


@operation(
    x="rows terms",
    qweight=tensor(lambda packing: _CODE_AXES[packing], "i32"),
    qzeros=tensor("groups columns/8", "i32"),
    scales="groups columns",
    g_idx=tensor("terms", "i32"),
    y="rows columns",
)
def int4_gemm(
    x: Any, qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, packing: str, group: int
) -> Any:
    rows, groups = x, np.arange(x.shape[1]) // group if g_idx is None else g_idx
    codes = decoded(partial(int4.codes_of, packing=packing), qweight)
    zeros = decoded(partial(int4.zeros_of, packing=packing), qzeros)
    zero, scale = zeros[groups], scales[groups]
    weight = (codes - zero) * scale
    total = product(rows, weight, offset=16 * scale, split=["half"], decoded_in=["half"])
    return total


@dataclass(frozen=True)
class Int4Gemm:
    op: ClassVar = "int4_gemm"
    multiples: ClassVar = (8, 32)
    m: Count
    n: Count
    k: Width
    _: KW_ONLY
    dtype: HalfType = None
    packing: Annotated[str | None, click.Choice(list(int4.ORDERS))] = None
    group: Annotated[int | None, COUNT, (32, 64, 128, 256)] = None
    g_idx: Switch = None

    def __post_init__(self) -> None:
        require(self.n % 8 == 0, f"an int32 holds 8 zeros, so N cannot be {self.n}")
        require(self.k % 8 == 0, f"an int32 holds 8 codes, so K cannot be {self.k}")
        require(self.k % (self.group or 1) == 0, f"group {self.group} does not divide K")
        require(not self.g_idx or self.group != self.k, "g_idx needs more than one group")
        has_groups = self.group or (self.k % 32 == 0 and self.k > 32)
        require(not self.g_idx or has_groups, "no group of 32 to 256 divides K in parts for g_idx")

    def choices(self) -> tuple[Choices, Choices]:
        main: dict[str, Any] = {"dtype": ("f16", "bf16"), "packing": int4.ORDERS, "g_idx": BOTH}
        # One group for all of K is a path of its own. The other sizes take turns.
        return main | {"group": (None, self.k)}, {"group": (128, 32, 64, 256)}

    def params(self) -> dict[str, Any]:
        return {"packing": self.packing, "group": self.group}

    def shapes(self, m: int, n: int, period: int) -> dict[str, Shape]:
        groups = self.k // (self.group or 1)
        return {
            "x": (m, self.k),
            "qweight": (period // 8, n) if self.packing == "gptq" else (period, n // 8),
            "qzeros": (groups, n // 8),
            "scales": (groups, n),
            **({"g_idx": (self.k,)} if self.g_idx else {}),
        }

    def columns(self, about: int) -> int:
        return 56 if about > 32 else 24

    def inputs(self, v: Values) -> Arrays:
        dtype, groups = DTYPES[str(self.dtype)], self.k // (self.group or 1)
        # Under f16's largest scales a weight stays finite, but zero · scale does not.
        least = 8 if v.kind.tilt > 0 else 0
        codes = picked(np.arange(least, 16), v.levels())
        lowest = max(least, self.packing == "gptq")
        zeros = v.integers("zeros", (v.columns, 1 if v.kind.is_flat else groups), lowest, 15)
        top = v.tilted(dtype, SIZE / 16, 2.0**-15, 2.0**13)
        order = v.draw.shared(f"gemm/g_idx/{self.k}").permutation("g_idx", self.k)
        return {
            "x": v.activations(dtype, 16 * top),
            **int4.pack(codes.T, np.broadcast_to(zeros, (v.columns, groups)).T, str(self.packing)),
            "scales": cast(top * v.scales((v.columns, groups)).T, dtype).copy(),
            **({"g_idx": (order // self.group).astype(I32)} if self.g_idx else {}),
        }


def _centred(at: int, finite: bool) -> dict[str, Any]:
    """One multiply-add: (code - at) · scale, and a rounded (at - zero) · scale."""

    def weight(codes: Any, zero: Any, scale: Any, dtype: np.dtype) -> np.ndarray:
        term = rounded((at - zero) * scale, dtype)
        term = np.where(np.isinf(term) & finite, (at - zero) * scale, term)
        return rounded((codes - at) * scale + term, dtype)

    return {"weight": weight}


def _zeros_apart(rows: Any, codes: Any, zero: Any, scale: Any) -> np.ndarray:
    return serial(rows, codes * scale) - serial(rows, zero * scale)


def _sum_of_x_in(dtype: np.dtype) -> dict[str, Any]:
    def total(rows: Any, codes: Any, zero: Any, scale: Any, group: int) -> np.ndarray:
        sums = rounded(rows.reshape(len(rows), -1, group).sum(axis=2), dtype)
        is_in_order = (scale[::group].repeat(group, 0) == scale).all()
        apart = sums @ (zero * scale)[::group] if is_in_order else rows @ (zero * scale)
        return rows @ (codes * scale) - apart

    return {"total": total}


_OTHER = {"gptq": int4.ORDERS["awq"], "awq": int4.IN_ORDER}
_CORRECT = models.CORRECT | {"the zeros' term is summed apart": {"total": _zeros_apart}}
_CORRECT_IN_HALF = models.CORRECT_IN_HALF | {
    "weights are scaled in x's type": {"weight": narrowed},
    "code · scale - zero · scale in x's type, where that is finite": _centred(0, finite=True),
    "(code - 8) · scale + (8 - zero) · scale in x's type": _centred(8, finite=False),
}
_WRONG: Table = models.WRONG | models.WRONG_WITH_16_BIT_ROWS | {
    "the codes have the other packing's order of nibbles":
        {"codes": lambda qweight, packing: int4.codes_of(qweight, packing, _OTHER[packing])},
    "the zeros have the other packing's order of nibbles":
        {"zeros": lambda qzeros, packing: int4.zeros_of(qzeros, packing, _OTHER[packing])},
    "AWQ's order is applied in place of its inverse": {"codes": lambda qweight, packing:
        int4.codes_of(qweight, packing, tuple(np.argsort(int4.ORDERS[packing])))},
    "nibbles are read from the highest": {"codes": lambda qweight, packing:
        int4.codes_of(qweight, packing, int4.ORDERS[packing][::-1])},
    "the highest nibble keeps the int32's sign": {"codes": lambda codes, qweight, packing:
        codes - 2 * int4.codes_of(qweight & -(1 << 31), packing)},
    "codes are read as signed": {"codes": lambda codes: (codes + 8) % 16 - 8},
    "one bit of each word is lost": {"qweight": lambda qweight: qweight & ~(1 << 20)},
    "GPTQ's zeros lack their 1": {"zeros": lambda zeros, packing: zeros - (packing == "gptq")},
    "AWQ's zeros get GPTQ's 1": {"zeros": lambda zeros, packing: zeros + (packing == "awq")},
    "every zero is taken to be 8": {"zeros": lambda: 8},
    "a zero of 0 is taken for none": {"zeros": lambda zeros: np.where(zeros, zeros, 8)},
    "the first group's zeros serve each tile of 128":
        {"zero": moved(lambda k: k & -128, 0)},
    "the first group's scales serve each tile of 64": {"scale": moved(lambda k: k & -64, 0)},
    "each group has the zeros of the one before": {"zeros": moved(lambda g: g - 1, 0)},
    "a split K starts again at the first group": {"scale": moved(lambda k: k % 4096, 0)},
    "the group's number wraps at 256": {"scales": moved(lambda g: g % 256, 0)},
    "g_idx is ignored": {"g_idx": lambda g_idx: np.sort(g_idx)},
    "g_idx is ignored for the zeros": {"zero": lambda zeros, g_idx: zeros[np.sort(g_idx)]},
    "the weights are sorted by g_idx, and x is not":
        {"weight": lambda weight, g_idx: weight[np.argsort(g_idx, kind="stable")]},
    "scales is read as [N, K / group]": {"scales": transposed},
    "the scales keep a repacked order": {"scales": moved(lambda n: n ^ 2, 1)},
    "the scales lose their signs": {"scale": lambda scale: np.abs(scale)},
    "subnormal f16 scales are flushed":
        {"scale": lambda scale, dtype: without_f16_subnormals(scale) if dtype == F16 else scale},
    "the scales pass through bf16": {"scale": lambda scale: to_bf16(scale)},
    "zero · scale overflows f16": _centred(0, finite=False),
    "one scale for all of K is applied after the sum is narrowed":
        {"total": lambda total, rows, codes, zero, scales, dtype:
            rounded(rows @ (codes - zero), dtype) * scales if len(scales) == 1 else total},
    "a group's sum of x is kept in f16": _sum_of_x_in(F16),
    "codes keep the 1,024 of their conversion while they are scaled":
        {"weight": lambda codes, zero, scale:
            to_f16((codes + 1024) * scale - to_f16((zero + 1024) * scale)).astype(F32)},
}  # fmt: skip
del _WRONG["columns past the last whole 8 are left out"]  # there are none
_WRONG_IN_F32 = models.WRONG_IN_F32 | {"weights are rounded to x's type": {"weight": narrowed}}


def _admit(x: Any, scales: Any, group: int, g_idx: Any = None, **_: Any) -> None:
    require(x.shape[1] % group == 0, f"groups of {group} do not divide K = {x.shape[1]}")
    require_shape("scales", scales, x.shape[1] // group, scales.shape[1])
    is_within = g_idx is None or ((g_idx >= 0) & (g_idx < len(scales))).all()
    require(is_within, f"g_idx must lie from 0 to {len(scales) - 1}")


_TIMED = [{"dtype": "bf16", "packing": "gptq", "group": 128}]
OPERATION = with_cases(int4_gemm, Int4Gemm, _TIMED, plain={"group": 128, "g_idx": False}).using(
    separable=["rows", "columns", "columns/8"],
    input_types={"x": ["f16", "bf16"]},
    admit=_admit,
    variants=changed(int4_gemm, _CORRECT) + changed(int4_gemm, _CORRECT_IN_HALF, "half"),
    mistakes=changed(int4_gemm, _WRONG) + changed(int4_gemm, _WRONG_IN_F32, "f32"),
)

"""The correct variants and the known mistakes that the four products share.

Each formula has `rows` [M, K], `weight` [K, N] and their product `total`.
"""

from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, rounded

from ...define.accumulators import in_parts, serial, summed_in, tensor_cores
from ...define.operation import Stage
from ...define.roundings import to_bf16, to_f16, without_f16_subnormals
from ..edits import WRONG_Y, Table, moved, only, stored_transposed, whole_tiles


def summing(multiply: Stage) -> dict[str, Any]:
    return {"total": lambda rows, weight: multiply(rows.astype(F64), weight.astype(F64))}


def _split(parts: int, **options: bool) -> dict[str, Any]:
    return {"total": lambda rows, weight, dtype: in_parts(rows, weight, parts, dtype, **options)}


def _in_narrow_splits(rows: np.ndarray, weight: np.ndarray, dtype: np.dtype) -> Any:
    splits = np.arange(len(weight)) // 32 % 8
    parts = (splits == split for split in range(8))
    return sum(summed_in(dtype, 16)(rows[:, part], weight[part]) for part in parts)


CORRECT: Table = {
    "one BLAS product in float32": {},
    "one serial float32 sum": summing(serial),
    "tensor cores that truncate, over all of K": summing(tensor_cores(lambda a: [a], 16, 1 << 30)),
}
CORRECT_IN_HALF: Table = {
    "8 interleaved parts of K, each rounded": _split(8, interleaved=True),
    "32 parts of K, and a sum that is rounded as each joins": _split(32, running=True),
}
CORRECT_WITH_BIAS: Table = {
    "the product is rounded before the bias": {
        "y": lambda total, bias, dtype: rounded(total, dtype) + bias
    },
}

WRONG: Table = WRONG_Y | {
    "the last term is left out": {"rows": only(lambda k, n: k < n - 1, 1)},
    "terms past the last whole 64 are left out": {"rows": whole_tiles(64, 1)},
    "terms past the last whole 256 are left out of a long K":
        {"rows": only(lambda k, n: (k < n & -256) | (n < 2048), 1)},
    "the last tile of K overlaps the one before it":
        {"rows": only(lambda k, n: 1 + ((k >= n - 32) & (k < n & -32)), 1)},
    "a split K counts the term at each seam twice":
        {"rows": only(lambda k, n: 1 + (k % 1024 == 0) * (k > 0), 1)},
    "terms past 65,536 are left out": {"rows": only(lambda k, n: k < 1 << 16, 1)},
    "the pipeline's last stage is stale": {"weight": lambda weight:
        np.concatenate([weight[:-32], weight[-128:][:32]]) if len(weight) > 128 else weight},
    "rows past the last whole 8 are left out": {"total": whole_tiles(8, 0)},
    "columns past the last whole 8 are left out": {"total": whole_tiles(8, 1)},
    "every row gets the first one's result": {"total": moved(np.zeros_like, 0)},
    "the two halves of a fragment's rows are swapped": {"total": moved(lambda m: m ^ 8, 0)},
    "y is stored as [N, M]": {"y": stored_transposed},
    "the accumulator is not cleared between tiles":
        {"total": lambda total: total + np.pad(total, ((0, 0), (32, 0)))[:, :-32]},
    "the sum is kept in f16": summing(summed_in(F16, 16)),
    "the sum is kept in bf16": summing(summed_in(BF16, 16)),
    "y passes through f16": {"y": lambda y: to_f16(y)},
    "y passes through bf16": {"y": lambda y: to_bf16(y)},
    "f16 subnormals are flushed in y":
        {"y": lambda y, dtype: without_f16_subnormals(y) if dtype == F16 else y},
}  # fmt: skip
WRONG_WITH_16_BIT_ROWS: Table = {
    "each of 8 parts of K has an accumulator of y's type": {"total": _in_narrow_splits},
    "x passes through f16": {"rows": lambda rows: to_f16(rows)},
    "x passes through bf16": {"rows": lambda rows: to_bf16(rows)},
    "f16 subnormals are flushed in x":
        {"rows": lambda rows, dtype: without_f16_subnormals(rows) if dtype == F16 else rows},
    "f16 subnormals are flushed in the weights":
        {"weight": lambda value, dtype: without_f16_subnormals(value) if dtype == F16 else value},
    "the weights pass through f16": {"weight": lambda weight: to_f16(weight)},
}  # fmt: skip
WRONG_IN_F32: Table = {"the two parts of a split K are rounded": _split(2)}
WRONG_WITH_BIAS: Table = {
    "the bias is left out": {"bias": lambda bias: 0 * bias},
    "the bias is added by each part of a long K":
        {"y": lambda y, bias, rows: y + bias * (rows.shape[1] // 4096)},
    "the bias is left out for a single row": {"y": lambda y, bias: y - bias * (len(y) == 1)},
    "the bias is indexed by row":
        {"y": lambda total, bias: total + np.resize(bias, (len(total), 1))},
    "the bias is read within the tile": {"bias": moved(lambda n: n % 32, 0)},
    "the bias passes through bf16": {"bias": lambda bias: to_bf16(bias).astype(F32)},
}  # fmt: skip

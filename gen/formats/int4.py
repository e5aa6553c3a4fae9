"""4-bit weights as GPTQ and AWQ pack them: eight nibbles to an int32, from the lowest.

        qweight                                    qzeros [K / group, N / 8]
gptq    [K / 8, N]   k = 0 to 7                    n = 0 to 7; holds zero - 1
awq     [K, N / 8]   n = 0, 2, 4, 6, 1, 3, 5, 7    the same order; holds zero
"""

from collections.abc import Sequence

import numpy as np

from kernelgate.dtypes import I32, U32

IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
ORDERS = {"gptq": IN_ORDER, "awq": (0, 2, 4, 6, 1, 3, 5, 7)}  # the place that each nibble holds


def _shifts(order: Sequence[int]) -> np.ndarray:
    return 4 * np.argsort(order).astype(U32)


def nibbles(words: np.ndarray, order: Sequence[int] = IN_ORDER) -> np.ndarray:
    """[rows, n] words as [rows, 8 n] codes."""
    codes = words.astype(U32)[..., None] >> _shifts(order) & 15
    return codes.reshape(len(words), -1).astype(I32)


def words(codes: np.ndarray, order: Sequence[int] = IN_ORDER) -> np.ndarray:
    eights = codes.astype(U32).reshape(len(codes), -1, 8)
    return np.bitwise_or.reduce(eights << _shifts(order), axis=-1).view(I32)


def codes_of(qweight: np.ndarray, packing: str, order: Sequence[int] = ()) -> np.ndarray:
    """[K, N]"""
    order = order or ORDERS[packing]
    return nibbles(qweight.T, order).T if packing == "gptq" else nibbles(qweight, order)


def zeros_of(qzeros: np.ndarray, packing: str, order: Sequence[int] = ()) -> np.ndarray:
    """[K / group, N]"""
    return nibbles(qzeros, order or ORDERS[packing]) + (packing == "gptq")


def pack(codes: np.ndarray, zeros: np.ndarray, packing: str) -> dict[str, np.ndarray]:
    """Codes [K, N] from 0 to 15, and zeros [K / group, N], which GPTQ needs to be 1 or more."""
    if packing == "gptq":
        return {"qweight": np.ascontiguousarray(words(codes.T).T), "qzeros": words(zeros - 1)}
    return {"qweight": words(codes, ORDERS["awq"]), "qzeros": words(zeros, ORDERS["awq"])}

"""GGUF-quantized weights times n columns: decoded once, then a float32 BLAS product."""

from functools import lru_cache

import numpy as np

import kernelgate

from .dequantize import decode


@lru_cache(maxsize=1)  # a layer is usually run at several n in a row
def _decoded(packed: bytes, rows: int, qtype: str) -> np.ndarray:
    return decode(np.frombuffer(packed, np.uint8).reshape(rows, -1), qtype)


def decode_once(w: np.ndarray, *, qtype: str) -> dict[str, np.ndarray]:
    return {"w": _decoded(w.tobytes(), len(w), qtype)}


@kernelgate.kernel("matvec", prepare=decode_once)
@np.errstate(invalid="ignore")
def matvec(w: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    y[:] = (w @ x.T).T

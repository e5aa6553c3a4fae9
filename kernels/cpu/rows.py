"""RMSNorm and softmax."""

import numpy as np

import kernelgate

F32 = np.float32
_SLAB_ELEMENTS = 1 << 16


def _slabs(x: np.ndarray) -> list[slice]:
    """Groups of rows whose temporaries stay in the cache."""
    rows = max(_SLAB_ELEMENTS // x.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(x), rows)]


@kernelgate.kernel("rmsnorm")
@np.errstate(invalid="ignore")
def rmsnorm(
    x: np.ndarray,
    weight: np.ndarray,
    y: np.ndarray,
    residual: np.ndarray | None = None,
    residual_out: np.ndarray | None = None,
    *,
    eps: float,
    weight_offset: float = 0.0,
    weight_dtype: str | None = None,  # the tensors carry their types
    out_dtype: str | None = None,
) -> None:
    gain = weight.astype(F32) + F32(weight_offset)
    for rows in _slabs(x):
        values = x[rows].astype(F32)
        if residual is not None and residual_out is not None:
            values += residual[rows].astype(F32)
            residual_out[rows] = values
        values /= np.sqrt(np.square(values).mean(axis=1, keepdims=True) + F32(eps))
        y[rows] = values * gain


@kernelgate.kernel("softmax")
@np.errstate(invalid="ignore", over="ignore")
def softmax(
    x: np.ndarray, y: np.ndarray, *, scale: float = 1.0, out_dtype: str | None = None
) -> None:
    for rows in _slabs(x):
        logits = x[rows].astype(F32)
        terms = np.exp((logits - logits.max(axis=1, keepdims=True)) * F32(scale))
        y[rows] = terms / terms.sum(axis=1, keepdims=True)

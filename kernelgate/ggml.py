"""GGUF's block types, spelled as in ggml, and what their bytes decode to.

gguf is imported on demand: few runs need it, and it would slow the start of every worker.
"""

import numpy as np

from kernelgate.dtypes import F32

# gguf has no decoder for this type.
Q8_K = np.dtype([("d", "<f4"), ("qs", "i1", 256), ("bsums", "<i2", 16)])


def block_shape(qtype: str) -> tuple[int, int]:
    """The values and the bytes of one block."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[qtype.upper()]]


def decode(q: np.ndarray, qtype: str) -> np.ndarray:
    """uint8 [rows, bytes] to f32 [rows, values]."""
    import gguf

    q = np.ascontiguousarray(q)
    if qtype == "q8_K":
        blocks = q.view(Q8_K)
        return (blocks["d"][..., None] * blocks["qs"].astype(F32)).reshape(len(q), -1)
    return gguf.dequantize(q, gguf.GGMLQuantizationType[qtype.upper()])


def group_sums(blocks: np.ndarray) -> np.ndarray:
    """What the `bsums` of q8_K blocks must hold: the sum of each 16 codes."""
    return blocks["qs"].reshape(*blocks.shape, 16, 16).sum(axis=-1)

"""`dequantize` for the block formats of gguf.cuh."""

import cupy
import numpy as np

import kernelgate

from ...gguf_grids import GRID_TYPES, grid
from ..runtime.gpu import ceil_div
from ..runtime.launch import launch

FLOATS = {"f32": "float", "f16": "Half", "bf16": "BFloat16"}
BLOCK_WEIGHTS = {
    **dict.fromkeys(["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"], 32),
    "nvfp4": 64,
    **dict.fromkeys(["q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "q8_K", "iq4_xs"], 256),
    **dict.fromkeys(["tq1_0", "tq2_0", *GRID_TYPES], 256),
}
_THREADS = 128
_WEIGHTS_PER_THREAD = 32


def grid_ranks(qtype: str) -> cupy.ndarray | None:
    """A type's grid as gguf.cuh wants it, if it has one."""
    if qtype not in GRID_TYPES:
        return None
    return cupy.asarray(np.unique(grid(qtype), return_inverse=True)[1].astype(np.uint8))


@kernelgate.kernel("dequantize", arrays="cupy", prepare=lambda qtype: {"ranks": grid_ranks(qtype)})
def dequantize(
    q: cupy.ndarray, y: cupy.ndarray, ranks: cupy.ndarray | None = None, *, qtype: str
) -> None:
    if qtype in FLOATS:
        name, arguments = f"widen<{FLOATS[qtype]}>", [q, y, np.int64(y.size)]
    else:
        count = np.int64(y.size // BLOCK_WEIGHTS[qtype])
        name, arguments = f"dequantize<{qtype}>", [q, ranks, y, count]
    blocks = ceil_div(y.size, _THREADS * _WEIGHTS_PER_THREAD)
    launch("quant/dequantize.cu", name, blocks, _THREADS, *arguments)

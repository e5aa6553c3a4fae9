"""`dequantize` for the block formats of gguf.cuh."""

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import launch

BLOCK_WEIGHTS = {
    **dict.fromkeys(["q4_0", "q5_0", "q8_0", "iq4_nl", "mxfp4"], 32),
    **dict.fromkeys(["q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "q8_K", "iq4_xs"], 256),
}
_THREADS = 128
_WEIGHTS_PER_THREAD = 32


@kernelgate.kernel("dequantize", arrays="cupy")
def dequantize(q: cupy.ndarray, y: cupy.ndarray, *, qtype: str) -> None:
    if qtype == "f32":
        y.view(np.uint8)[:] = q
        return
    if qtype not in BLOCK_WEIGHTS:
        raise kernelgate.Unsupported("only the matvec types and q8_K")
    grid = ceil_div(y.size, _THREADS * _WEIGHTS_PER_THREAD)
    count = np.int64(y.size // BLOCK_WEIGHTS[qtype])
    launch("quant/dequantize.cu", f"dequantize<{qtype}>", grid, _THREADS, q, y, count, overlap=True)

"""filter_logits and sample. sampling.cu describes the method."""

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.rows_plan import largest_cluster
from ..runtime.type_names import type_name

_MOST_VOCABULARY = 1 << 23  # past this, a row's mass would overflow its fixed point
_MOST_LISTED = 8192
_LEAST_SLICE = 8192  # tokens, for which a block is worth its barriers


def _launch(
    logits: cupy.ndarray,
    settings: tuple[cupy.ndarray, ...],
    probs: cupy.ndarray | None = None,
    ids: cupy.ndarray | None = None,
    seed: int = 0,
) -> None:
    rows, vocabulary = logits.shape
    if vocabulary > _MOST_VOCABULARY:
        raise kernelgate.Unsupported(f"more than {_MOST_VOCABULARY:,} tokens")
    if not rows:
        return
    blocks = min(largest_cluster(gpu()), gpu().multiprocessors // rows, vocabulary // _LEAST_SLICE)
    blocks = 1 << max(blocks, 1).bit_length() - 1 if gpu().arch >= 90 else 1
    own = ceil_div(vocabulary, blocks)
    threads = min(32 * ceil_div(own, 32 * 16), 1024)
    capacity, vector = min(own, _MOST_LISTED), 1 if vocabulary % 4 else 4
    launch(
        "sampling/sampling.cu",
        f"filter_or_sample<{type_name(logits.dtype)}, {vector}>",
        (rows, blocks),
        threads,
        *(logits, *settings, probs, ids, vocabulary, capacity, np.uint64(seed % 2**64)),
        shared_bytes=4 * capacity * min(blocks, 2),
        cluster=(1, blocks, 1) if blocks > 1 else None,
    )


@kernelgate.kernel("filter_logits", arrays="cupy", profile="all_ties")
def filter_logits(
    logits: cupy.ndarray,
    temperature: cupy.ndarray,
    top_k: cupy.ndarray,
    top_p: cupy.ndarray,
    min_p: cupy.ndarray,
    probs: cupy.ndarray,
) -> None:
    _launch(logits, (temperature, top_k, top_p, min_p), probs=probs)


@kernelgate.kernel("sample", arrays="cupy", profile="all_ties")
def sample(
    logits: cupy.ndarray,
    temperature: cupy.ndarray,
    top_k: cupy.ndarray,
    top_p: cupy.ndarray,
    min_p: cupy.ndarray,
    ids: cupy.ndarray,
    *,
    seed: int,
) -> None:
    _launch(logits, (temperature, top_k, top_p, min_p), ids=ids, seed=seed)

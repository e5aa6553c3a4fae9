"""ggml_flash_attn_ext, called as llama.cpp calls it: f32 queries, padded keys and an f16 mask."""

import numpy as np

import kernelgate

from .._engine import require
from .._sequences import Run, runs_of
from .library import backend, new_graph

_KEY_PADDING = 256  # of llama.cpp's cache; most of the tuned paths need it
# The GPU kernels sum the values in f16, and so did the CPU's before ggml 1.0.
_PROFILE = (
    "flash" if backend().name == "cpu" and not backend().version.startswith("0.") else "f16_sums"
)


def _takes(q_offsets: np.ndarray, kv_offsets: np.ndarray, mask: np.ndarray | None) -> bool:
    runs_of(q_offsets, kv_offsets)
    with np.errstate(over="ignore"):
        return require(mask is None or (mask.astype(np.float16) == mask).all(), "its mask is f16")


def _padded(array: np.ndarray, axis: int, value: float) -> np.ndarray:
    """With at least one block of keys."""
    shape, keys = list(array.shape), array.shape[axis]
    shape[axis] = -keys % _KEY_PADDING if keys else _KEY_PADDING
    return np.concatenate([array, np.full(shape, value, array.dtype)], axis)


def _attend(
    run: Run,
    qkv: tuple[np.ndarray, ...],
    mask: np.ndarray,
    sinks: np.ndarray | None,
    scale: float,
    softcap: float,
) -> np.ndarray:
    q, k, v = run.split(*qkv)
    with new_graph() as graph:
        arrays = q.astype(np.float32), _padded(k, 2, 0), _padded(v, 2, 0), _padded(mask, 1, -np.inf)
        out = graph.op("flash_attn_ext", *map(graph.tensor, arrays), scale, 0.0, softcap)
        if sinks is not None:
            backend().call("ggml_flash_attn_ext_add_sinks", out, graph.tensor(sinks))
        graph.sum_in_float32(out, "ggml_flash_attn_ext_set_prec")
        return graph.compute(out, (run.count * run.queries, q.shape[1], v.shape[3]))


@kernelgate.kernel("attention", profile=_PROFILE, takes=_takes)
def flash_attn_ext(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    q_offsets: np.ndarray,
    kv_offsets: np.ndarray,
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
    mask: np.ndarray | None = None,
    sinks: np.ndarray | None = None,
) -> np.ndarray:
    outs = []
    for run in runs_of(q_offsets, kv_offsets):
        added = np.float16(0) if mask is None else mask.astype(np.float16)
        added = np.where(run.seen(causal, window), added, np.float16(-np.inf))
        outs.append(_attend(run, (q, k, v), added, sinks, float(scale), float(softcap or 0)))
    return np.concatenate(outs).astype(q.dtype)

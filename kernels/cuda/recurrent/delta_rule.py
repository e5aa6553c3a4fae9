"""The gated delta rule. Long sequences go in chunks (chunks.cuh), and short ones by_tokens.cu."""

import struct
from dataclasses import dataclass
from itertools import accumulate

import cupy

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.radix import radix
from ..runtime.type_names import type_name

_CHUNK = 64
_FEW = 16  # tokens, which take as long one at a time as a chunk does
_THREADS = 128  # of by_tokens
_MOST_SEQUENCES = 65535  # along a grid's second axis
_MANY_STEPS = 4  # tokens times heads, on each multiprocessor
_ALL = 2**31 - 1
_MOST_KEY_DIM = 256
_GATES_BYTES = 2 * 20 * 256 + 3 * 4 * _CHUNK
_LOWERS_BYTES = 2 * 4 * _CHUNK * (_CHUNK + 4)


@dataclass(frozen=True)
class _Chunks:
    most: int  # that any offsets give
    padded: int  # the keys' width

    @property
    def keys_bytes(self) -> int:
        return 2 * 2 * _CHUNK * self.padded

    def scan_bytes(self, stages: int, pairs: int) -> int:
        """The shared memory of scan_chunks, for so many pairs of warps."""
        # Keys, values, gates and a barrier, aligned for the swizzle.
        stage = 1024 * ceil_div(self.keys_bytes + 128 * _CHUNK + _GATES_BYTES + 8, 1024)
        return stages * stage + pairs * 32 * (self.padded + _CHUNK)

    def starts(self, key_heads: int, heads: int, sequences: int) -> list[int]:
        """Of the workspace's four parts, and its end."""
        each = key_heads * self.keys_bytes, heads * _GATES_BYTES, 8
        return [0, *accumulate([*(self.most * size for size in each), 4 * (sequences + 1)])]


def _chunks(k: cupy.ndarray, v: cupy.ndarray, sequences: int) -> _Chunks | None:
    """None where every sequence goes a token at a time."""
    tokens, _, key_dim = k.shape
    has_cores = k.dtype.name == "float16" or (k.itemsize == 2 and gpu().arch >= 80)
    if not has_cores or key_dim % 8 or v.shape[2] % 8 or tokens <= 4 * sequences + _FEW:
        return None
    most = tokens // _CHUNK + min(sequences, tokens // (_FEW + 1))
    chunks = _Chunks(most, 128 if key_dim <= 128 else 256)
    return chunks if chunks.scan_bytes(1, 2) <= gpu().shared_bytes else None


def _share(steps: int, key_dim: int, value_dim: int) -> tuple[int, int, int]:
    """Of by_tokens: a thread's rows and columns, and the threads that share a row."""
    rows = 8 if key_dim <= 128 else 16
    if key_dim % rows or value_dim % 4:
        return 16, 1, 8
    # Two lines of a row stream faster from memory than one, but keep fewer multiprocessors busy.
    is_crowded = steps > _MANY_STEPS * gpu().multiprocessors
    if is_crowded and rows == 8 and key_dim % 16 == 0 and value_dim % 64 == 0:
        return 16, 4, 16
    return rows, 4, 8


def _scratch_bytes(k: cupy.ndarray, v: cupy.ndarray, slots: cupy.ndarray) -> int:
    chunks = _chunks(k, v, slots.size)
    return chunks.starts(k.shape[1], v.shape[1], slots.size)[-1] if chunks else 0


@kernelgate.kernel("gated_delta_rule", arrays="cupy", scratch=_scratch_bytes)
def gated_delta_rule(
    q: cupy.ndarray,
    k: cupy.ndarray,
    v: cupy.ndarray,
    g: cupy.ndarray,
    beta: cupy.ndarray,
    offsets: cupy.ndarray,
    slots: cupy.ndarray,
    state: cupy.ndarray,
    out: cupy.ndarray,
    scratch: cupy.ndarray | None,
    *,
    scale: float,
    l2norm: bool = False,
) -> None:
    """Without scratch, every sequence goes a token at a time, which meets the profile f32."""
    (_, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
    if key_dim > _MOST_KEY_DIM:
        raise kernelgate.Unsupported(f"keys wider than {_MOST_KEY_DIM}")
    if not (v.size and slots.size):
        return
    chunks = None if scratch is None else _chunks(k, v, slots.size)
    pointers = (a.data.ptr for a in (q, k, v, g, beta, offsets, slots, state, out))
    sizes = slots.size, key_heads, heads, key_dim, value_dim, _FEW if chunks else _ALL
    arguments = struct.pack("9Q7if", *pointers, *sizes, l2norm, scale)
    element, states = type_name(v.dtype), slots.size * heads

    rows, columns, across = _share(len(v) * heads, key_dim, value_dim)
    slabs = ceil_div(value_dim, across * columns)
    name = f"by_tokens<{element}, {rows}, {columns}, {across}>"
    given = radix(slabs), radix(heads // key_heads), arguments
    for first in range(0, slots.size, _MOST_SEQUENCES):
        grid = heads * slabs, min(slots.size - first, _MOST_SEQUENCES)
        launch("recurrent/by_tokens.cu", name, grid, _THREADS, first, *given)
    if not chunks or scratch is None:
        return

    starts = chunks.starts(key_heads, heads, slots.size)[:4]
    both = arguments, struct.pack("4Q", *(scratch.data.ptr + start for start in starts))
    file, instance = "recurrent/prepare_chunks.cu", f"<{element}, {chunks.padded}>"
    launch(file, "list_chunks", 1, min(1024, 32 * ceil_div(slots.size, 32)), *both, overlap=True)
    name, shared = f"prepare_chunks{instance}", max(chunks.keys_bytes, _LOWERS_BYTES)
    launch(file, name, chunks.most * key_heads, 128, *both, shared_bytes=shared, overlap=True)
    # Few sequences spread their columns over all multiprocessors, but wgmma takes four warps.
    slabs = ceil_div(value_dim, 16)
    is_crowded = states * slabs > 2 * gpu().multiprocessors and slabs > 2
    wants_four = is_crowded or (gpu().arch == 90 and chunks.padded == 128)
    pairs = 4 if wants_four and chunks.scan_bytes(1, 4) <= gpu().shared_bytes else 2
    stages = next(n for n in (3, 2, 1) if chunks.scan_bytes(n, pairs) <= gpu().shared_bytes)
    name, blocks = f"scan_chunks{instance}", states * ceil_div(slabs, pairs)
    shared = chunks.scan_bytes(stages, pairs)
    file = "recurrent/scan_chunks.cu"
    launch(file, name, blocks, 64 * pairs, *both, stages, shared_bytes=shared, overlap=True)

"""`rotate_quant`, which is also the first kernel of `act`."""

import struct

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.schedule import excluding_more
from .plan import BLOCK

_EXCHANGE_BYTES = 4 * 37 * 16
_RESIDENT_WARPS = 16  # to a multiprocessor; more gain nothing
_SMALL_CODE_BYTES = 2 << 20
_CLEARED_BYTES = 8192  # by a warp
_LONG_ROW = 32  # chunks
_MOST_PARTS = 8


def _parts(rows: int, chunks: int) -> int:
    """How many blocks share a row. One alone would take a long row's bytes too slowly."""
    if gpu().arch != 90 or chunks <= _LONG_ROW:
        return 1
    parts = min(gpu().multiprocessors // rows, _MOST_PARTS)
    return parts if parts * 4 * 24 >= chunks else 1


def rotate(
    arrays: tuple[cupy.ndarray, ...],
    tile_tokens: int = 0,
    code: cupy.ndarray | None = None,
    decoding: tuple[str, cupy.ndarray] | None = None,
    sums: cupy.ndarray | None = None,
) -> None:
    """arrays: x, s_in, rin, a and scale. For `act`, also its tiles' height and its code.

    decoding: the trellis's template arguments, and where to put W, if it is to be decoded as well.
    sums: bytes to clear, if a is to be int8.
    """
    rows, chunks = len(arrays[0]), arrays[0].shape[1] // BLOCK
    pointers = (array.data.ptr for array in arrays)
    rotation = struct.pack("5P3i0P", *pointers, rows, chunks, tile_tokens.bit_length() - 1)
    early_bytes = code.nbytes if code is not None and code.nbytes <= _SMALL_CODE_BYTES else 0
    arguments = [rotation, code, early_bytes]

    # A warp takes four chunks a pass, and holding more passes leaves registers for fewer warps.
    parts = 1 if decoding else _parts(rows, chunks)
    held, most_warps = (1, 24) if chunks <= parts * 4 * 24 else (3, 12)
    warps = min(ceil_div(chunks, parts * 4 * held), most_warps)
    decoding_warps = decoding[1].size // (16 * BLOCK) if decoding else 0
    clearing_warps = 0 if sums is None else ceil_div(sums.nbytes, parts * _CLEARED_BYTES)
    wanted = rows + ceil_div(decoding_warps + clearing_warps, warps)
    each = ceil_div(wanted, gpu().multiprocessors)
    resident = min(ceil_div(_RESIDENT_WARPS, warps), most_warps // warps, each)
    blocks = min(wanted, resident * gpu().multiprocessors)
    helpers = blocks - rows if blocks == wanted else blocks

    if decoding:
        name = f"rotate_and_decode<{held}, {decoding[0]}>"
        arguments += decoding[1], decoding_warps // chunks, helpers
    elif sums is not None:
        name = f"rotate_and_clear<{held}, {parts > 1:d}>"
        arguments += sums, np.int64(sums.nbytes // 16), helpers
    else:
        name = f"rotate_quant<{held}, Form::{'tiled' if tile_tokens else 'plain'}, {parts > 1:d}>"
    launch(
        "act/rotate_quant.cu",
        name,
        (blocks, parts),
        32 * warps,
        *arguments,
        shared_bytes=max(warps * _EXCHANGE_BYTES, excluding_more(gpu(), resident) * (each > 1)),
        cluster=(1, parts, 1) if parts > 1 else None,
        overlap=True,
    )


@kernelgate.kernel("rotate_quant", arrays="cupy")
def rotate_quant(
    x: cupy.ndarray, s_in: cupy.ndarray, rin: cupy.ndarray, a: cupy.ndarray, scale: cupy.ndarray
) -> None:
    rotate((x, s_in, rin, a, scale))

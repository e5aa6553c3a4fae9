"""Launchers for planted.cu. `plant(NAME)` declares RMSNorm with one fault, there or here."""

import ctypes
import itertools
from functools import cache
from pathlib import Path

import cupy
import numpy as np

import kernelgate

SOURCE = Path(__file__).with_suffix(".cu").read_text()
SPLITS = 3
ON_SPLIT_ROWS = {
    "right_split_rows", "stores_spare_partial", "peeks_past_scratch", "adds_to_partials",
    "never_resets_counter", "counts_epochs", "shares_slots_past_8192", "trusts_zeroed_scratch",
    "clears_on_default_stream",
}  # fmt: skip
NARROW_BLOCKS = {
    "narrow_blocks_from_5_rows": lambda rows: 5 <= rows < 32,
    "narrow_blocks_at_1_row": lambda rows: rows == 1,
    "narrow_blocks_from_256_rows": lambda rows: rows >= 256,
}


@cache
def compiled(function, fault):
    name = f"{function}<Fault::{fault if f' {fault},' in SOURCE else 'none'}>"
    module = cupy.RawModule(code=SOURCE, options=("-std=c++17",), name_expressions=[name])
    return module.get_function(name)


@cache
def own_stream():
    return cupy.cuda.Stream(non_blocking=True)


def pack(x, weight, y, eps, partials=0, arrivals=0, epoch=0):
    pointers = x.data.ptr, weight.data.ptr, y.data.ptr, partials, arrivals
    numbers = *x.shape, x.strides[0] // 4, y.strides[0] // 4, epoch
    return np.array((pointers + numbers, eps), [("integers", "i8", 10), ("eps", "f8")])


def whole_rows(fault):
    first_x = {}

    def rmsnorm(x, weight, y, *, eps):
        rows, stream = len(x), cupy.cuda.get_current_stream()
        if fault == "host_segfault":
            ctypes.string_at(8)
        if fault == "right_but_waits":
            float(x[0, 0])
        if fault == "right_but_allocates":
            x = x.copy()
        if fault == "default_stream":
            stream = cupy.cuda.Stream.null
        if fault in ("own_stream", "never_joins", "right_on_own_stream"):
            stream = own_stream()
        if fault in ("never_joins", "right_on_own_stream"):
            stream.wait_event(cupy.cuda.get_current_stream().record())
        if fault == "stages_x_outside_graph":
            if not stream.is_capturing():
                first_x["copy"] = x.copy()
            x = first_x["copy"]
        threads = 32 if fault in NARROW_BLOCKS and NARROW_BLOCKS[fault](rows) else 256
        grid = (1, rows) if fault == "rows_in_grid_y" else (rows,)
        if fault == "grid_stops_at_65535":
            grid = (min(rows, 65535),)
        arguments = (pack(x, weight, y, eps),)
        compiled("whole_rows", fault)(grid, (threads,), arguments, stream=stream)
        if fault == "right_on_own_stream":
            cupy.cuda.get_current_stream().wait_event(stream.record())

    return rmsnorm


def split_rows(fault):
    own_counters, epochs = cupy.zeros(1 << 10, "u4"), itertools.count()

    def rmsnorm(x, weight, y, scratch, *, eps):
        rows, arrivals = len(x), scratch.data
        if fault in ("never_resets_counter", "counts_epochs"):
            if rows > len(own_counters):
                raise kernelgate.Unsupported("more rows than counters")
            arrivals = own_counters.data
        elif fault == "clears_on_default_stream":
            arrivals.memset_async(0, 4 * rows, cupy.cuda.Stream.null)
        elif fault != "trusts_zeroed_scratch":
            arrivals.memset_async(0, 4 * rows)
        partials = scratch.data.ptr + 4 * rows
        arguments = (pack(x, weight, y, eps, partials, arrivals.ptr, next(epochs)),)
        compiled("split_rows", fault)((rows, SPLITS), (128,), arguments)

    return rmsnorm


def plant(fault, **promises):
    function = (split_rows if fault in ON_SPLIT_ROWS else whole_rows)(fault)
    function.__name__ = fault
    scratch = (lambda x: 4 * len(x) * (1 + SPLITS)) if fault in ON_SPLIT_ROWS else None
    kernelgate.kernel("rmsnorm", arrays="cupy", scratch=scratch, **promises)(function)

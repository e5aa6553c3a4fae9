"""Launchers for planted_roles.cu, right ones and with faults, and two right PyTorch kernels."""

from contextlib import nullcontext
from pathlib import Path

import cupy
import numpy as np
import torch

import kernelgate

NAMES = [f"{op}<{bits}>" for op in ("scan", "append", "lookup") for bits in (30, 31, 64)]
MODULE = cupy.RawModule(code=Path(__file__).with_suffix(".cu").read_text(), name_expressions=NAMES)


def plant(op, fault=""):
    bits, last = {"with_byte_offsets": 30, "with_int_offsets": 31}.get(fault, 64), {}

    def launch(blocks, *arrays):
        with cupy.cuda.Stream.null if fault == "on_default_stream" else nullcontext():
            n = np.int64(arrays[0].shape[1])
            MODULE.get_function(f"{op}<{bits}>")((blocks,), (128,), (*arrays, n))

    def kept(index):
        """As a kernel does that plans on the host."""
        if fault.endswith("of_the_capture") and not cupy.cuda.get_current_stream().is_capturing():
            last["index"] = index.copy()
        return last.get("index", index)

    def scan(x, weight, offsets, slots, state, y):
        launch(len(slots), x, weight, kept(offsets), slots, state, y)

    def append(k, slots, cache):
        launch(len(k), k, kept(slots), cache)

    def lookup(q, table, cache, y):
        launch(len(q), q, kept(table), cache, y)

    function = {"scan": scan, "append": append, "lookup": lookup}[op]
    function.__name__ = f"{op}_{fault}".rstrip("_")
    kernelgate.kernel(op, arrays="cupy", batch_invariant=not fault)(function)


@kernelgate.kernel("append", arrays="torch", batch_invariant=True)
def torch_append(k, slots, cache):
    """A padding row stores what the largest slot gets anyway, so that nothing waits for the GPU."""
    rows, best = cache.view(-1, k.shape[1]), slots.argmax(0, keepdim=True)
    source = torch.where(slots < 0, best, torch.arange(len(k), device=k.device))
    places = slots[source].clamp(min=0)
    rows[places] = k[source] if len(k) > 1 else torch.where(slots[:, None] < 0, rows[places], k)


@kernelgate.kernel("lookup", arrays="torch", batch_invariant=True)
def torch_lookup(q, table, cache):
    return q + cache.sum(1)[table].sum(1)


for name in "scan", "append", "lookup":
    plant(name)
plant("scan", "on_default_stream")
plant("scan", "with_offsets_of_the_capture")
plant("append", "with_slots_of_the_capture")
plant("lookup", "with_table_of_the_capture")
plant("append", "with_byte_offsets")
plant("lookup", "with_byte_offsets")
plant("lookup", "with_int_offsets")

"""Launchers for planted_attention.cu: right ones, and ones with a fault that only a guard sees."""

from pathlib import Path

import cupy
import cupyx
import numpy as np

import kernelgate

NAMES = ["attend<long long>", "attend<int>"]
MODULE = cupy.RawModule(code=Path(__file__).with_suffix(".cu").read_text(), name_expressions=NAMES)


def takes(q, out):
    return q.dtype == np.float16 and q.shape == out.shape and q.shape[2] <= 256


def plant(op, quirk=""):
    kept = {}

    def as_the_host_has(name, array):
        """A copy that a graph's replay does not bring up to date."""
        if quirk == f"with_{name}_of_the_capture" and not is_capturing():
            kept[name] = array.copy()
        if quirk == f"with_{name}_of_the_first_call":
            return kept.setdefault(array.shape, array.copy())
        return kept.get(name, array)

    def longest(lengths):
        if quirk == "that_reads_lengths_on_the_host":
            return int(lengths.get().max())
        if quirk == "with_the_longest_of_the_capture":
            if is_capturing():
                return int(kept["pinned"].max())
            kept["pinned"] = cupyx.empty_pinned(lengths.shape, lengths.dtype)
            lengths.get(out=kept["pinned"], blocking=False)
        return 1 << 30

    def launch(q, k, v, q_offsets, lengths, table, out, lse, scale, most):
        rows, heads, d = q.shape
        page, entries = (k.shape[1], table.shape[1]) if table is not None else (0, 0)
        splits = max(1, 64 // len(q_offsets))  # as a split-KV kernel fills the GPU
        sizes = rows, len(q_offsets) - 1, heads, k.shape[-2], d, page, entries, splits, most
        tensors = q, k, v, q_offsets, lengths, np.intp(0) if table is None else table, out, lse
        arguments = *tensors, np.float32(scale), *map(np.int32, sizes)
        function = MODULE.get_function(NAMES[quirk == "with_int_offsets"])
        function((max(1, -(-rows * heads // 4)),), (128,), arguments)

    def attention(q, k, v, q_offsets, kv_offsets, out, lse, scale, causal):
        if not causal:
            raise kernelgate.Unsupported("causal only")
        kv_offsets = as_the_host_has("lengths", kv_offsets)
        launch(q, k, v, q_offsets, kv_offsets, None, out, lse, scale, 1 << 30)

    def paged_attention(q, k_cache, v_cache, q_offsets, kv_lens, page_table, out, lse, scale):
        lengths, table = as_the_host_has("lengths", kv_lens), as_the_host_has("table", page_table)
        launch(q, k_cache, v_cache, q_offsets, lengths, table, out, lse, scale, longest(kv_lens))

    function = {"attention": attention, "paged_attention": paged_attention}[op]
    function.__name__ = f"{op}_{quirk}".rstrip("_")
    is_invariant = quirk == "that_promises_batch_invariance"
    kernelgate.kernel(op, arrays="cupy", takes=takes, batch_invariant=is_invariant)(function)


def is_capturing():
    return cupy.cuda.get_current_stream().is_capturing()


for quirk in (
    "",
    "with_int_offsets",
    "with_lengths_of_the_capture",
    "that_promises_batch_invariance",
):
    plant("attention", quirk)
    plant("paged_attention", quirk)
plant("paged_attention", "that_reads_lengths_on_the_host")
plant("paged_attention", "with_table_of_the_capture")
plant("paged_attention", "with_the_longest_of_the_capture")
plant("paged_attention", "with_lengths_of_the_first_call")

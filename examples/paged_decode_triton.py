"""Paged decode in Triton, with one program for each sequence and query head.

gate run vectors/attention.h5 --impl examples/paged_decode_triton.py
"""

import triton
import triton.language as tl

import kernelgate


@triton.jit
def attend(q, k_cache, v_cache, kv_lens, page_table, out, scale, kv_heads, page, table_width,
           D: tl.constexpr, WIDE: tl.constexpr, KEYS: tl.constexpr):  # fmt: skip
    sequence, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    d = tl.arange(0, WIDE)
    row = (sequence * heads + head) * D + d
    query = tl.load(q + row, mask=d < D, other=0).to(tl.float32) * scale
    length = tl.load(kv_lens + sequence)
    peak, total, sums = -float("inf"), 0.0, tl.zeros([WIDE], tl.float32)
    for start in range(0, length, KEYS):
        j = start + tl.arange(0, KEYS)
        seen = j < length
        pages = tl.load(page_table + sequence * table_width + j // page, mask=seen, other=0)
        slots = pages.to(tl.int64) * page + j % page
        at = (slots[:, None] * kv_heads + head // (heads // kv_heads)) * D + d
        keys = tl.load(k_cache + at, mask=seen[:, None] & (d < D), other=0).to(tl.float32)
        values = tl.load(v_cache + at, mask=seen[:, None] & (d < D), other=0).to(tl.float32)
        scores = tl.where(seen, tl.sum(keys * query, 1), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        p, rescale = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(p)
        sums = sums * rescale + tl.sum(p[:, None] * values, 0)
        peak = new_peak
    tl.store(out + row, tl.where(length > 0, sums / total, 0), mask=d < D)


def is_decode(q_offsets, k_cache, v_cache):
    return (q_offsets.diff() == 1).all() and k_cache.shape == v_cache.shape


@kernelgate.kernel("paged_attention", arrays="torch", profile="f32", takes=is_decode)
def paged_decode(q, k_cache, v_cache, kv_lens, page_table, out, *, scale):
    sequences, heads, d = q.shape
    _, page, kv_heads, _ = k_cache.shape
    sizes = kv_heads, page, page_table.shape[1], d, triton.next_power_of_2(d)
    attend[sequences, heads](q, k_cache, v_cache, kv_lens, page_table, out, scale, *sizes, KEYS=32)

"""Launches `attention`, `paged_attention` and `mla`: one problem, with three ways to find a key."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.tensor_map import swizzled_rows_map
from ..runtime.type_names import type_name
from .merge import merge_splits
from .plan import PLAIN_COLUMNS, PLAIN_WARPS, Plan, Shape, choose, needs_counter, widened

_NO_WINDOW = 1 << 30
_WIDEN_WARPS = 4
Layout = tuple[tuple[int, ...], np.dtype]  # of a tensor in the scratch
_COUNTER: Layout = (1,), np.dtype(np.uint32)


@dataclass(frozen=True)
class Call:
    """k and v are [tokens, heads, width], or with a page table [pages, page, heads, width]. MLA's
    cache is both, and has no axis of heads."""

    q: cupy.ndarray
    k: cupy.ndarray
    v: cupy.ndarray
    q_offsets: cupy.ndarray
    out: cupy.ndarray
    scale: float
    lse: cupy.ndarray | None = None
    kv_offsets: cupy.ndarray | None = None
    kv_lens: cupy.ndarray | None = None
    page_table: cupy.ndarray | None = None
    sinks: cupy.ndarray | None = None
    mask: cupy.ndarray | None = None
    k_scale: cupy.ndarray | None = None
    v_scale: cupy.ndarray | None = None
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    is_latent: bool = False
    follows_widening: bool = False

    @property
    def rows(self) -> int:
        return math.prod(self.q.shape[:2])

    @property
    def pages(self) -> tuple[int, int]:
        """The keys in a page, and the pages in a row of the table."""
        return (0, 0) if self.page_table is None else (self.k.shape[1], self.page_table.shape[1])

    @cached_property
    def shape(self) -> Shape:
        (tokens, heads, dim), sequences = self.q.shape, len(self.q_offsets) - 1
        kv_heads = 1 if self.is_latent else self.k.shape[-2]
        if self.page_table is None:
            keys = ceil_div(len(self.k), sequences)
        else:
            keys = math.prod(self.pages)
        if max(self.rows, self.k.size // dim) >= 2**31 or keys >= _NO_WINDOW:
            raise kernelgate.Unsupported("2^31 heads in one tensor, or 2^30 keys in one sequence")
        return Shape(
            dtype=type_name(self.q.dtype),
            is_e4m3=self.k.itemsize == 1,
            is_latent=self.is_latent,
            has_mask=self.mask is not None,
            tokens=tokens,
            sequences=sequences,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            dim=dim,
            value_dim=self.out.shape[-1],
            keys=keys,
            page=self.pages[0],
            window=_NO_WINDOW if self.window is None else min(self.window, _NO_WINDOW),
        )

    @property
    def is_empty(self) -> bool:
        return self.out.size == 0 or len(self.q_offsets) < 2

    def scratch_bytes(self) -> int:
        if self.is_empty:
            return 0
        shape, copies = self.shape, []
        if wide := widened(shape, gpu()):
            shape, copies = wide, self._copies(wide)
        plan = choose(shape, gpu())
        counters = [_COUNTER] * needs_counter(shape, plan, gpu())
        return sum(map(_bytes, copies + self._parts(plan) + counters))

    def run(self, scratch: cupy.ndarray) -> None:
        if self.is_empty:
            return
        if wide := widened(self.shape, gpu()):
            (k, v, table), rest = _carved(scratch, self._copies(wide))
            problem = self._problem(choose(self.shape, gpu()), self.out, self.lse)
            grid, name = (wide.page // _WIDEN_WARPS, wide.sequences), f"widen<{wide.dtype}>"
            copy = problem, k, v, table, wide.page
            launch("attention/widen.cu", name, grid, 32 * _WIDEN_WARPS, *copy)
            replace(self, k=k, v=v, page_table=table, follows_widening=True).run(rest)
        elif (plan := choose(self.shape, gpu())).splits == 1:
            self._attend(plan, scratch, self.out, self.lse)
        else:
            (parts, part_lse), rest = _carved(scratch, self._parts(plan))
            self._attend(plan, rest, parts, part_lse)
            merge_splits(parts, part_lse, self.out, self.lse)

    def _copies(self, wide: Shape) -> list[Layout]:
        pool = wide.sequences, wide.page, wide.kv_heads
        caches = [((*pool, width), self.out.dtype) for width in (wide.dim, wide.value_dim)]
        return [*caches, ((wide.sequences, 1), np.dtype(np.int32))]

    def _parts(self, plan: Plan) -> list[Layout]:
        parts = (plan.splits, *self.out.shape), self.out.dtype
        return [parts, ((plan.splits, self.rows), np.dtype(np.float32))] if plan.splits > 1 else []

    def _problem(self, plan: Plan, out: cupy.ndarray, lse: cupy.ndarray | None) -> bytes:
        """work.cuh's Problem."""
        shape = self.shape
        kv_ends = _address(self.kv_lens) if shape.page else _address(self.kv_offsets) + 4
        inputs = self.q, self.k, self.v, self.mask, self.q_offsets, self.kv_offsets
        others = self.page_table, self.sinks, self.k_scale, self.v_scale, out, lse
        pointers = *map(_address, inputs), kv_ends, *map(_address, others)
        divisors = chain(*map(_divisor, (self.q.shape[1], shape.group, shape.page)))
        sizes = self.rows, *divisors, shape.sequences, shape.kv_heads, shape.dim, shape.value_dim
        layout = self.v.shape[-1], len(self.k) * shape.has_mask, self.pages[1]
        window = shape.window if shape.window < _NO_WINDOW else 2**31 - 1
        options = shape.is_e4m3, bool(self.causal), window
        likely = plan.tiles - plan.spare_tiles
        pieces = (tiles * shape.kv_heads * plan.splits for tiles in (likely, plan.tiles))
        planned = *chain(*map(_divisor, (likely, *plan[1:5]))), *pieces, *plan[5:-1]
        fields = *pointers, *sizes, *layout, *options, *planned, self.scale, self.softcap or 0
        return struct.pack("13P43I2f4x", *fields)

    def _tensor_map(self, tensor: cupy.ndarray, box_keys: int) -> bytes:
        if not box_keys:
            return bytes(128)
        pitch = self.shape.kv_heads * tensor.shape[-1] * tensor.itemsize
        return swizzled_rows_map(tensor.data.ptr, tensor.nbytes // pitch, pitch, pitch, box_keys)

    def _attend(
        self, plan: Plan, scratch: cupy.ndarray, out: cupy.ndarray, lse: cupy.ndarray | None
    ) -> None:
        kernel, pieces = plan.kernel, plan.tiles * self.shape.kv_heads * plan.splits
        arguments: list[Any] = [self._problem(plan, out, lse)]
        counter, overlap = None, self.follows_widening  # a call's first launch gains nothing by it
        grid: int | tuple[int, int] = pieces
        if kernel.file == "attention/hopper.cu":
            grid = min(pieces, gpu().multiprocessors)
            if needs_counter(self.shape, plan, gpu()):
                launch(kernel.file, "clear_counter", 1, 32, scratch, overlap=overlap)
                counter, overlap = scratch, True
            arguments += [counter, *(self._tensor_map(x, plan.box_keys) for x in (self.k, self.v))]
        elif kernel.file == "attention/plain.cu":
            grid = ceil_div(pieces, PLAIN_WARPS), ceil_div(self.shape.value_dim, PLAIN_COLUMNS)
        block = kernel.file, kernel.name, grid, kernel.threads
        launch(*block, *arguments, shared_bytes=kernel.shared_bytes, overlap=overlap)


def _address(tensor: cupy.ndarray | None) -> int:
    return 0 if tensor is None else tensor.data.ptr


def _bytes(layout: Layout) -> int:
    shape, dtype = layout
    return 256 * ceil_div(math.prod(shape) * dtype.itemsize, 256)


def _carved(
    scratch: cupy.ndarray, layouts: list[Layout]
) -> tuple[list[cupy.ndarray], cupy.ndarray]:
    """The tensors, and the rest of the scratch."""
    tensors = []
    for shape, dtype in layouts:
        tensors.append(scratch[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape))
        scratch = scratch[_bytes((shape, dtype)) :]
    return tensors, scratch


def _divisor(value: int) -> tuple[int, int, int]:
    """work.cuh's Divisor."""
    shift = 31 + (value - 1).bit_length()
    return value, value and ceil_div(1 << shift, value), shift


def _paged_call(k_cache: cupy.ndarray, v_cache: cupy.ndarray, **others: Any) -> Call:
    return Call(k=k_cache, v=v_cache, **others)


def _latent_call(cache: cupy.ndarray, value_dim: int, **others: Any) -> Call:
    return Call(k=cache, v=cache, is_latent=True, **others)  # out carries value_dim


def _scratch_for(call: Callable[..., Call]) -> Callable[..., int]:
    return lambda scratch=None, **named: call(**named).scratch_bytes()


@kernelgate.kernel("attention", arrays="cupy", scratch=_scratch_for(Call))
def attention(
    out: cupy.ndarray, scratch: cupy.ndarray, lse: cupy.ndarray | None = None, **inputs: Any
) -> None:
    Call(out=out, lse=lse, **inputs).run(scratch)


@kernelgate.kernel("paged_attention", arrays="cupy", scratch=_scratch_for(_paged_call))
def paged_attention(
    out: cupy.ndarray, scratch: cupy.ndarray, lse: cupy.ndarray | None = None, **inputs: Any
) -> None:
    _paged_call(out=out, lse=lse, **inputs).run(scratch)


@kernelgate.kernel("mla", arrays="cupy", scratch=_scratch_for(_latent_call))
def mla(
    out: cupy.ndarray, scratch: cupy.ndarray, lse: cupy.ndarray | None = None, **inputs: Any
) -> None:
    _latent_call(out=out, lse=lse, **inputs).run(scratch)

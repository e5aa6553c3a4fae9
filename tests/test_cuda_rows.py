"""The bundled CUDA RMSNorm and softmax, at widths and in types that no case has."""

import struct
from itertools import product

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from impls.gpus import GPUS

from kernelgate.dtypes import BF16, F16, F32, cast, ulp
from kernelgate.kernels.cuda.runtime.elementwise import vector_for
from kernelgate.kernels.cuda.runtime.radix import radix
from kernelgate.kernels.cuda.runtime.rows_plan import scratch_bytes, split_batch, split_row

# A part of a warp; no vectors; a block; a cluster; two launches.
WIDTHS = 24, 1001, 4096, 40_000, 600_000
VECTORS_IN_A_ROW = st.integers(0, 22).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


@settings(max_examples=500)
@given(VECTORS_IN_A_ROW, *map(st.sampled_from, ([1, 4, 8], [2, 4], [16, 32], [1, 8, 16])))
@example(16385, 1, 2, 16, 1)  # the narrowest row that takes two launches
@example(131072, 4, 4, 32, 16)  # the largest cluster of the largest blocks
def test_a_split_covers_its_row_within_the_limits(vectors, vector, held, most_held, cluster):
    width = vectors * vector
    split = split_row(width, vector, held, most_held, cluster)

    assert split.blocks * split.lanes * split.held >= vectors
    assert split.lanes <= 1024 and (split.lanes % 32 == 0 or 32 % split.lanes == 0)
    if split.exchanges == ("NONE",):
        assert split.blocks == 1
    else:
        assert split.lanes % 32 == 0
    if split.exchanges == ("CLUSTER",):
        assert 1 < split.blocks <= cluster
    if split.exchanges == ("PUBLISH", "COLLECT"):
        assert 12 * 3 * split.blocks <= scratch_bytes(3, width)


@settings(max_examples=500)
@given(VECTORS_IN_A_ROW, st.sampled_from([1, 4, 8]), st.integers(1, 200), st.booleans())
def test_a_batch_keeps_the_order_of_a_rows_sums(vectors, vector, rows, is_in_place):
    alone = split_row(vectors * vector, vector, 4, 16, 16)
    split = split_batch(alone, rows, is_in_place, 132)

    assert split.share("").split(", ")[:3] == alone.share("").split(", ")[:3]
    assert split.lanes * split.rows in range(32, 1025, 32)
    if split.rows > 1:
        assert split.lanes.bit_count() == 1 and split.exchanges == ("NONE",)
    if split.exchanges == ("REPEAT",):
        assert not is_in_place and alone.blocks == 1 and split.blocks.bit_count() == 1
    else:
        assert (split.exchanges, split.blocks) == (alone.exchanges, alone.blocks)


def test_a_larger_array_gets_wider_accesses():
    sizes = 14336, 64 * 14336, 8192 * 14336
    assert [vector_for(size, 2, GPUS[90]) for size in sizes] == [2, 4, 8]
    assert [vector_for(size, 4, GPUS[90]) for size in sizes] == [2, 4, 4]


@given(st.integers(1, 2**32 - 1), st.data())
def test_a_radix_divides_exactly_on_both_sides_of_a_multiple(size, data):
    reciprocal, value = struct.unpack("QI4x", radix(size))
    multiple = size * data.draw(st.integers(1, (2**64 - 2) // size**2))
    for n in multiple - 1, multiple:
        assert divmod(n, size) == (quotient := (n + 1) * reciprocal >> 64, n - quotient * value)


def launched(kernel, dtype, **inputs):
    import cupy

    x = inputs["x"]
    y, scratch = cupy.empty(x.shape, dtype), cupy.empty(scratch_bytes(*x.shape), np.uint8)
    arguments = {k: cupy.asarray(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
    kernel(**arguments, y=y, scratch=scratch)
    return y.get()


def assert_rounded_once(got, want):
    assert (np.abs(got.astype(float) - want) <= ulp(want, got.dtype) / 2 + 1e-5 * abs(want)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("own", [F32, F16, BF16], ids=str)
def test_every_pairing_of_types(own):
    from kernelgate.kernels.cuda.rmsnorm.rmsnorm import rmsnorm
    from kernelgate.kernels.cuda.softmax.softmax import softmax

    rng = np.random.default_rng(0)
    for width, out in product(WIDTHS, (F32, F16, BF16)):
        x = cast(rng.standard_normal((3, width)), own)
        exact = x.astype(float)
        terms = np.exp(exact)
        assert_rounded_once(launched(softmax, out, x=x), terms / terms.sum(1, keepdims=True))
        for of_weight in F32, F16, BF16:
            weight = cast(rng.standard_normal(width), of_weight)
            want = exact / np.sqrt((exact**2).mean(1, keepdims=True) + 0.1) * weight.astype(float)
            assert_rounded_once(launched(rmsnorm, out, x=x, weight=weight, eps=0.1), want)

"""The bundled CUDA attention: its plans, and what no case of the vectors can show."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from impls.gpus import GPUS

from kernelgate.kernels.cuda.attention.plan import Shape, choose, needs_counter, widened

# It lets the next kernel start, and only much later writes that kernel's indices.
LATE_WRITER = """extern "C" __global__ void write_late(int* to, const int* from) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (long long start = clock64(); clock64() - start < 20000000;) {}
  to[threadIdx.x] = from[threadIdx.x];
}"""


def shape_of(tokens, sequences, keys, **others):
    usual = {"dtype": "BFloat16", "is_e4m3": False, "is_latent": False, "has_mask": False}
    usual |= {
        "kv_heads": 8,
        "group": 4,
        "dim": 128,
        "value_dim": 128,
        "page": 16,
        "window": 1 << 30,
    }
    return Shape(tokens=tokens, sequences=sequences, keys=keys, **usual | others)


@settings(max_examples=100, derandomize=True)
@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=9).filter(any),
    st.integers(1, 130),
    st.sampled_from(list(GPUS.values())),
)
def test_every_sequence_has_numbers_for_its_tiles(queries, group, gpu):
    plan = choose(shape_of(sum(queries), len(queries), 4096, group=group), gpu)
    rows, offsets = plan.kernel.rows, accumulate(queries, initial=0)
    firsts = [(offset * group + b * plan.slack) // rows for b, offset in enumerate(offsets)]
    assert firsts[-1] == plan.tiles
    for count, (first, end) in zip(queries, pairwise(firsts), strict=True):
        assert (end - first) * rows >= count * group


@settings(max_examples=200, derandomize=True)
@given(st.integers(1, 70), st.integers(1, 300), st.integers(1, 20))
def test_likely_and_spare_tiles_have_every_number_once(sequences, tokens, group):
    plan = choose(shape_of(tokens, sequences, 4096, group=group), GPUS[90])
    rows = plan.kernel.rows  # as in find_item()
    likely = [n * plan.spacing // rows for n in range(plan.tiles - plan.spare_tiles)]
    spare = [
        n + min((n * rows + rows - 1) // (plan.spacing - rows) + 1, sequences)
        for n in range(plan.spare_tiles)
    ]
    assert sorted(likely + spare) == list(range(plan.tiles))


def test_splits_are_counted_without_the_spare_tiles():
    plan = choose(shape_of(20, 5, 10000), GPUS[90])
    assert (plan.tiles, plan.spare_tiles, plan.splits) == (8, 3, 3)


@pytest.mark.parametrize("queries, rows", [(1, 16), (4, 16), (8, 32), (16, 64), (17, 128)])
def test_a_few_queries_get_the_smallest_tile_that_holds_them(queries, rows):
    for sequences in 1, 100:
        assert choose(shape_of(queries * sequences, sequences, 4096), GPUS[90]).kernel.rows == rows


def test_one_prompt_among_decoding_sequences_goes_to_hoppers_kernel():
    assert "hopper" in choose(shape_of(99 + 500, 100, 4096), GPUS[90]).kernel.file


def test_many_heads_of_mla_take_tall_tiles_unless_there_are_few_keys():
    mla = {"is_latent": True, "kv_heads": 1, "group": 128, "dim": 576, "value_dim": 512}
    brief, long = (choose(shape_of(1, 1, keys, **mla), GPUS[90]) for keys in (1024, 8192))
    assert (brief.kernel.rows, long.kernel.rows) == (16, 64)


def test_only_keys_that_are_read_once_and_are_not_likely_in_l2_are_streamed():
    def streams(*sizes, page):
        return choose(shape_of(*sizes, page=page), GPUS[90]).streams

    assert streams(1, 1, 8192, page=16) and streams(1, 1, 131072, page=0)
    assert not streams(1, 1, 8192, page=0) and not streams(4096, 1, 4096, page=16)


def test_splits_fill_the_gpu_and_allow_for_one_long_sequence():
    gpu = GPUS[90]
    alone, full, uneven = (
        choose(shape_of(batch, batch, keys), gpu)
        for batch, keys in ((1, 131072), (64, 4096), (64, 131072))
    )
    assert 8 * alone.usual_splits >= 0.9 * gpu.multiprocessors
    assert full.splits == 1 and choose(shape_of(24, 24, 700), gpu).splits == 1
    assert uneven.splits >= 8 and uneven.splits > uneven.usual_splits


def test_tiles_are_folded_only_if_each_has_a_block_of_its_own():
    assert choose(shape_of(512, 1, 512), GPUS[90]).is_folded
    assert not choose(shape_of(1024, 1, 1024), GPUS[90]).is_folded
    assert not choose(shape_of(512, 1, 512, window=128), GPUS[90]).is_folded
    assert not choose(shape_of(512, 1, 512), GPUS[80]).is_folded


@pytest.mark.parametrize("sequences", [1, 2, 9])
def test_hopper_has_a_counter_for_more_than_two_rounds(sequences):
    gpu = GPUS[90]
    for tokens in range(100, 3000, 50):
        plan = choose(shape := shape_of(tokens, sequences, tokens), gpu)
        rounds = plan.tiles * shape.kv_heads * plan.splits / gpu.multiprocessors
        assert rounds > 1 if needs_counter(shape, plan, gpu) else rounds <= 2


def test_a_cache_is_widened_only_for_long_prompts_and_within_a_gibibyte():
    def is_widened(*sizes):
        return widened(shape_of(*sizes, is_e4m3=True), GPUS[90]) is not None

    assert is_widened(4096, 1, 4096)
    assert not is_widened(64, 64, 4096) and not is_widened(4096, 4, 131072)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [(1, 0, 2), (90, 7, 40)])
def test_indices_that_the_previous_kernel_writes_late_are_not_used_early(queries):
    import cupy

    from kernelgate.kernels.cuda.attention.attention import paged_attention

    rng, tokens = np.random.default_rng(0), sum(queries)
    q, k, v = (
        cupy.asarray(rng.standard_normal(shape).astype(np.float16))
        for shape in ((tokens, 4, 64), (60, 16, 1, 64), (60, 16, 1, 64))
    )
    fresh = [*accumulate(queries, initial=0), 300, 17, 129, *rng.permutation(60)]
    fresh, scratch = cupy.asarray(fresh, np.int32), cupy.empty(1 << 24, np.uint8)

    def attend(indices, out):
        batch = {"q_offsets": indices[:4], "kv_lens": indices[4:7]}
        batch["page_table"] = indices[7:].reshape(3, 20)
        paged_attention(out, scratch, q=q, k_cache=k, v_cache=v, scale=0.125, **batch)

    attend(fresh, want := cupy.zeros_like(q))
    other_lengths = fresh.copy()
    other_lengths[4:7] = 100
    for stale in other_lengths, cupy.asarray(rng.integers(-(2**31), 2**31, len(fresh), np.int32)):
        got = cupy.zeros_like(q)
        cupy.RawKernel(LATE_WRITER, "write_late")((1,), (len(fresh),), (stale, fresh))
        attend(stale, got)
        assert want.any() and (got == want).all()

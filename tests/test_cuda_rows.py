"""The splits of the bundled CUDA RMSNorm and softmax keep what rows.cuh assumes, at any width."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernelgate.kernels.cuda.runtime.rows_plan import scratch_bytes, split_row

VECTORS_IN_A_ROW = st.integers(0, 22).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


@settings(max_examples=500)
@given(VECTORS_IN_A_ROW, *map(st.sampled_from, ([1, 4, 8], [16, 32], [1, 8, 16])))
@example(16385, 1, 16, 1)  # the narrowest row that takes two launches
@example(131072, 4, 32, 16)  # the largest cluster of the largest blocks
def test_a_split_covers_its_row_within_the_limits(vectors, vector, most_held, largest_cluster):
    width = vectors * vector
    split = split_row(width, vector, most_held, largest_cluster)
    share = split.share

    assert split.blocks * split.lanes * share.held >= vectors
    assert split.lanes % share.group == 0
    assert split.block_threads % 32 == 0 and split.block_threads <= 1024
    if split.exchanges == ("NONE",):
        assert split.blocks == 1 and 32 % split.lanes == 0
    else:
        assert share.group == 32 and split.block_threads == split.lanes
    if split.exchanges == ("BLOCK",):
        assert split.blocks == 1
    if split.exchanges == ("CLUSTER",):
        assert 1 < split.blocks <= largest_cluster
    if split.exchanges == ("PUBLISH", "COLLECT"):
        assert 8 * 3 * split.blocks <= scratch_bytes(3, width)

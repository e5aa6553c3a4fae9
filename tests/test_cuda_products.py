"""The bundled CUDA products: what the host works out, and on a GPU each plan that it may choose."""

from itertools import product

import numpy as np
import pytest
from impls.gpus import GPUS
from test_cuda_compiles import compiled

from kernelgate.kernels.cuda.gemm import formats, plan
from kernelgate.kernels.cuda.runtime.source import source

WIDE = "float", "Half", "BFloat16"
FORMATS = [
    *(formats.Format(formats.ROWS, x) for x in (*WIDE, "E4m3", "FastE4m3", "Int8")),
    *(formats.Format(formats.int4_layout(x, group), x) for x in WIDE for group in (32, 128)),
    *(formats.Format(w, x) for w in (*formats.FP4.values(), formats.E4M3_WEIGHTS) for x in WIDE),
]
FEW_TILES = (5, 300, 7168), (13, 130, 7100), (40, 130, 300), (70, 251, 2040), (300, 256, 1024)


def test_the_host_and_the_kernels_agree_on_sizes():
    boxes = {"Inbox": plan.Plan(16, 0, 2, 0, 1, 1, 2)}
    boxes |= {f"Swap<{n}>": plan.Plan(n, 0, 2, 2, is_narrow=True) for n in (16, 80)}
    boxes |= {f"Outbox<{n}>": plan.Plan(n, 0, 1, 1) for n in (64, 160, 256)}
    claims = [
        f"sizeof({box}) == {plan._box_bytes(FORMATS[1], each)}" for box, each in boxes.items()
    ]
    for form, tokens in product((FORMATS[1], FORMATS[3]), (16, 32, 64, 80)):
        size = plan.stage_bytes(form, tokens, is_narrow=True)
        claims += [f"sizeof(Stage<Narrow<{form.x_type}>, {tokens}>) == {size}"]
    for form in FORMATS:
        claims += [f"sizeof({form.name}::Chunk) == {form.layout.size}"]
        claims += [f"sizeof({form.layout.name}) == {form.layout.size}"]
        claims += [f"{form.name}::UNIT == {form.unit}"]
        for tokens in 16, 64, 128, 160, 192, 256:
            claims += [f"sizeof(Stage<{form.name}, {tokens}>) == {plan.stage_bytes(form, tokens)}"]
    text = "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    compiled(source("gemm/boxes.cuh") + text, [], 90)


@pytest.mark.parametrize("seed", range(20))
def test_every_k_has_one_place_in_a_run_of_its_group(seed):
    random = np.random.default_rng(seed)
    group_of_k = random.integers(0, random.integers(1, 40), random.integers(1, 3000))
    order = formats.order_by_group(group_of_k)
    is_used = order.columns >= 0
    assert len(order.columns) % 128 == 0
    assert sorted(order.columns[is_used]) == list(range(len(group_of_k)))
    group_of_place = np.repeat(order.groups, order.run)
    assert np.array_equal(group_of_place[is_used], group_of_k[order.columns[is_used]])


@pytest.mark.parametrize(
    "depth, group, run, keeps",
    [(4096, 128, 128, True), (4096, 64, 32, True), (200, 200, 128, True), (96, 24, 32, False)],
)
def test_x_is_copied_only_for_groups_that_need_padding(depth, group, run, keeps):
    order = formats.order_by_group(np.arange(depth) // group)
    assert (order.run, order.keeps(depth)) == (run, keeps)


@pytest.mark.parametrize("arch", GPUS)
def test_every_plan_deals_out_every_chunk(arch):
    random = np.random.default_rng(arch)
    for form in FORMATS:
        rows, blocks, chunks = map(int, random.integers(1, [600, 150, 120]))
        plans = list(plan.candidates(GPUS[arch], form, rows, blocks, chunks))
        assert plans
        for each in plans:
            tiles = -(-rows // each.tokens) * blocks << each.is_narrow
            assert each.whole_tiles + each.split_tiles == tiles
            assert each.workers * each.share >= each.split_tiles * chunks
            assert each.cluster == 1 or each.is_paired or each.share * (each.cluster - 1) < chunks


def test_block_scales_meet_only_tiles_that_take_them():
    form = formats.Format(formats.ROWS, "E4m3", has_block_scales=True)
    for rows, blocks in (64, 16), (256, 16), (4096, 112):
        for each in plan.candidates(GPUS[90], form, rows, blocks, 56):
            assert each.tokens <= 128 or (each.tokens == 256 and not each.split_tiles)


def test_strips_cover_the_product_and_fit_their_kernel():
    random, form, taken = np.random.default_rng(0), FORMATS[-2], 0
    for rows, chunks, channels in (
        (2 ** random.uniform(0, [4, 10, 17], (2000, 3))).astype(int).tolist()
    ):
        if each := plan.in_strips(GPUS[90], form, rows, 128 * chunks, channels):
            taken += 1
            assert 0 <= 16 * each.count * each.workers - channels < 16 * each.count
            assert rows <= min(8, each.count * each.warps) and each.count * each.warps <= 28
            assert each.warps <= chunks <= 8 * each.warps << each.shift
        assert not plan.in_strips(GPUS[90], form, rows, 128 * chunks + 32, channels)
        assert not plan.in_strips(GPUS[89], form, rows, 128 * chunks, channels)
    assert taken > 400


@pytest.mark.gpu
@pytest.mark.parametrize("m, n, k", [*FEW_TILES, (2100, 2043, 256), (2100, 2040, 384)])
@pytest.mark.parametrize("granularity", ["tensor", "block"])
def test_every_plan_gives_the_exact_product(m, n, k, granularity, monkeypatch):
    import cupy

    from kernelgate.kernels.cuda.gemm import gemm

    random = np.random.default_rng(m)
    a, b, bias = (random.integers(-1, 2, shape) for shape in [(m, k), (n, k), n])
    want = 2 * a.astype(np.float32) @ b.T.astype(np.float32) + bias
    a, b, bias = (cupy.asarray(v) for v in (a.astype("i1"), b.astype("i1"), bias.astype("f2")))
    scales = [cupy.asarray(np.full((m, k // 128 + 1), scale, np.float32)) for scale in (4, 0.5)]
    w, form = gemm.repack(b), formats.Format(formats.ROWS, "Int8", granularity == "block")
    for each in set(plan.candidates(gemm.gpu(), form, m, w.blocks, w.chunks)):
        monkeypatch.setattr(gemm, "choose", lambda *_, each=each: each)
        y = cupy.asarray(np.full((m, n), np.nan, np.float16))
        scratch = cupy.empty(gemm._scratch_bytes(a, w, y, granularity), np.uint8)
        gemm.scaled_gemm(a, w, *scales, y, scratch, bias, granularity=granularity)
        assert np.array_equal(y.get(), want), each

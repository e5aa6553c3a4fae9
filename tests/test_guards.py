"""The guards that need no GPU. Most tests run the worker's side in this process."""

import importlib.util
import itertools
import math
from dataclasses import replace
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
from guarded import IMPLS, rmsnorm_case, told, write_case
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import kernelgate
from kernelgate.decorator import DECLARED
from kernelgate.dtypes import DTYPES
from kernelgate.roles import Role
from kernelgate.run.job import job_for
from kernelgate.run.worker.arrays import Unavailable, open_library
from kernelgate.run.worker.arrays import numpy as host
from kernelgate.run.worker.buffers import Buffer, Fault, Placement
from kernelgate.run.worker.compare import first_difference
from kernelgate.run.worker.execute import execute
from kernelgate.run.worker.guards import memory, relaunches
from kernelgate.run.worker.reserve import trim
from kernelgate.tiled import Layout, Tiled

CASE = rmsnorm_case(5, 33)
LARGE = rmsnorm_case(7, 256, 300)
ALWAYS = {"deadline", "input-unchanged", "output-poison", "canaries", "unmapped-page", "repeat"}
LAYOUTS = {"strided": True, "unaligned": True, "in_place": {"y": "x"}}


def norm(x, weight):
    wide = x.astype("f8")
    return (wide / np.sqrt((wide * wide).mean(1, keepdims=True) + 1e-5) * weight).astype("f4")


def right(x, weight, y):
    y[:] = norm(x, weight)


def then(fault):
    """A right kernel that goes on to do something else."""

    def kernel(x, weight, y):
        right(x, weight, y)
        fault(x, weight, y)

    return kernel


def nudge(y):
    """Other bits, which the rules accept."""
    y[-1, 0] = np.nextafter(y[-1, 0], np.float32(0))


def beyond(array, index):
    """One element at any index, with no check of bounds."""
    backwards = as_strided(array, (abs(index) + 1,), (array.itemsize * (1 if index > 0 else -1),))
    return backwards[-1:]


def run(function, case=CASE, *, stress=False, batch=None, **declared):
    kernelgate.kernel("rmsnorm", **declared)(function)
    job = replace(job_for(case), stress=stress)
    if batch is not None:
        kinds = {name: "weight" if name == "weight" else "activation" for name in case.roles}
        job = replace(job, roles={n: Role(kind, batch=batch.get(n)) for n, kind in kinds.items()})
    return execute(DECLARED.pop(), job)


def complaint(outcome, case=CASE):
    """How the first wrong output came about, else what a guard said. None for a pass."""
    for outputs, circumstances in zip(outcome.outputs, outcome.circumstances, strict=True):
        if not case.judge_tiled(outputs, "f32"):
            return " | ".join([f"wrong {circumstances or 'at once'}", *outcome.lines])
    assert outcome.verdict or outcome.outputs
    return f"{outcome.verdict}: {' | '.join(outcome.lines)}" if outcome.verdict else None


@pytest.mark.parametrize("case", [CASE, LARGE], ids=["small", "large"])
def test_a_right_kernel_passes_and_only_promises_are_tested(case):
    plain = run(right, case)
    assert (complaint(plain, case), set(plain.guards), plain.guards_not_run) == (None, ALWAYS, {})
    promising = run(right, case, batch_invariant=True, **LAYOUTS)
    assert complaint(promising, case) is None
    assert set(promising.guards) - ALWAYS == {
        "batch-invariance",
        "strided",
        "unaligned",
        "in-place",
    }


def test_stress_on_the_host_names_the_guards_that_it_loses():
    outcome = run(right, rmsnorm_case(5, 100), stress=True)
    assert set(outcome.guards) - ALWAYS == {"repeat-100", "past-8192-rows"}
    lost = ["late-inputs", "graph-replay", "past-2^31-elements"]
    assert outcome.guards_not_run == dict.fromkeys(lost, "it needs CuPy or PyTorch arrays on a GPU")


def test_without_a_batch_axis_its_guards_are_lost():
    outcome = run(right, stress=True, batch={}, batch_invariant=True)
    assert complaint(outcome) is None
    assert {
        "batch-invariance",
        "past-65535-rows",
        "past-2^31-elements",
    } <= outcome.guards_not_run.keys()


def test_a_device_without_unmapped_pages_still_repeats(monkeypatch):
    def refuse(self, length):
        raise Unavailable("no pages")

    monkeypatch.setattr(Buffer, "_borrow_pages", refuse)
    outcome = run(right)
    assert (complaint(outcome), outcome.guards_not_run) == (None, {"unmapped-page": "no pages"})
    assert set(outcome.guards) == ALWAYS - {"unmapped-page"}
    assert "second launch" in complaint(run(lambda x, weight, y: np.fmax(y, norm(x, weight), y)))


def test_unwritten_elements_are_counted():
    def skips(x, weight, y):
        y[:, :-1] = norm(x, weight)[:, :-1]

    assert "300 elements of y were never written" in complaint(run(skips, LARGE), LARGE)


def test_a_returned_output_finds_no_earlier_answer_in_the_pool():
    calls = itertools.count()

    def lazy(x, weight):
        y = np.empty_like(x)
        if next(calls) == 0:
            y[:] = norm(x, weight)
        return y

    outcome = run(lazy, case := rmsnorm_case(5, 2000))
    assert "second launch" in complaint(outcome, case)
    assert outcome.guards_not_run.keys() == {"output-poison", "canaries"}


@pytest.mark.parametrize("case", [CASE, LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x, w, y: beyond(y, y.size + 1).fill(0), "wrote 8 bytes past the end of y"),
        (lambda x, w, y: beyond(y, -1).fill(0), "wrote 4 bytes before the start of y"),
        (lambda x, w, y: beyond(x, x.size).fill(0), "wrote 4 bytes past the end of x"),
        (lambda x, w, y: np.copyto(beyond(y, y.size), beyond(x, x.size)), "past the end of y"),
        (lambda x, w, y: x[-1:, 3].fill(0), "modified its input: x["),
        (lambda x, w, y: np.negative(w, w), "modified its input: weight[0]"),
    ],
)
def test_stray_writes(case, fault, words):
    assert words in complaint(run(then(fault), case), case)


def test_a_read_of_the_slack_spoils_the_result():
    assert "wrong at once" in complaint(
        run(then(lambda x, w, y: np.add(y, 0 * beyond(x, x.size), y)))
    )


def test_a_read_past_the_end_names_its_buffer(gate, impl, tmp_path):
    mine = impl("""
        import ctypes
        def reading(name):
            def kernel(x, weight, y, eps):
                array = {"x": x, "weight": weight}.get(name)
                if array is not None:
                    ctypes.string_at(array.ctypes.data + array.nbytes, 4)
                elif np.isfinite(y).all():
                    ctypes.string_at(8)
                y[:] = x / np.sqrt((x * x).mean(1, keepdims=True) + np.float32(eps)) * weight
            return kernel
        for name in "x", "weight", "nothing":
            kernelgate.kernel("rmsnorm")(reading(name))
    """)
    x, weight, other = map(told, gate("run", write_case(tmp_path, 5, 32), "--impl", mine).cases)
    assert x.startswith("crash: read past the end of x | the process was killed")
    assert weight.startswith("crash: read past the end of weight")
    assert other.endswith("Segmentation fault | on the second launch")


def test_the_deadline_counts_for_each_launch_and_says_which_hung(gate, impl, tmp_path):
    mine = impl("""
        import time
        @kernelgate.kernel("rmsnorm", batch_invariant=True)
        def slow(x, weight, y, eps):
            time.sleep(60 if len(x) == 17 else 0.06)
            y[:] = x
    """)
    (record,) = gate("run", write_case(tmp_path, 5, 32), "--impl", mine, "--timeout", 1).cases
    assert record["verdict"] == "timeout"
    assert "in a batch of 17" in told(record)


@pytest.mark.parametrize(("launch", "words"), [(2, "second launch"), (100, "on launch 100")])
def test_other_bits_fail_unless_atomics_are_admitted(launch, words):
    def racy():
        calls = itertools.count(1)
        return then(lambda x, w, y: next(calls) == launch and nudge(y))

    assert "gave other bits: y[4,0]" in (said := complaint(run(racy(), stress=True)))
    assert words in said
    admitted = run(racy(), stress=True, deterministic=False)
    assert complaint(admitted) is None
    assert words in admitted.circumstances[1]


@pytest.mark.parametrize("round_bytes", [1, 200_000, 1 << 27], ids=["alone", "rounds", "one round"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda y, scratch: nudge(y), "gave other bits: y[4,0]"),
        (lambda y, scratch: beyond(y.reshape(-1), y.size).fill(0), "past the end of y"),
        (lambda y, scratch: beyond(scratch, -1).fill(0), "before the start of scratch"),
    ],
)
def test_one_bad_launch_of_a_hundred_is_found(monkeypatch, round_bytes, fault, words):
    monkeypatch.setattr(relaunches, "_ROUND_BYTES", round_bytes)
    calls, dirty = itertools.count(1), []

    def kernel(x, weight, y, scratch):
        assert (y.view("u1") == y.view("u1")[0, 0]).all(), "no poison"
        dirty.append(scratch[0] == 1)
        right(x, weight, y)
        scratch[:2] = 1, (call := next(calls))
        if call == 58:
            fault(y, scratch)

    said = complaint(run(kernel, stress=True, scratch=lambda: 64))
    assert words in said and "on launch 58" in said
    assert all(a != b for a, b in itertools.pairwise(dirty[3:]))


@pytest.mark.parametrize("error", [kernelgate.Unsupported, MemoryError])
def test_a_launch_that_declines_hides_no_wrong_one_before_it(error):
    calls = itertools.count(1)

    def fault(x, weight, y):
        y += (call := next(calls)) == 51
        if call == 56:
            raise error

    assert "wrong on launch 51" in complaint(run(then(fault), stress=True))


def test_outputs_too_large_to_keep_end_the_repeats_visibly(monkeypatch):
    monkeypatch.setattr(memory, "_MOST_KEPT_BYTES", 2000)
    calls = itertools.count()
    racy = then(lambda x, w, y: nudge(y[:, next(calls) % 33 :]))
    outcome = run(racy, stress=True, deterministic=False)
    assert complaint(outcome) is None
    assert "too large" in outcome.guards_not_run["repeat-100"]


@pytest.mark.parametrize("returns", [False, True])
def test_an_unspecified_row_may_stay_unwritten(returns, monkeypatch):
    pool = np.empty(CASE.outputs["y"].nbytes, "u1")
    empty = host.empty
    monkeypatch.setattr(host, "empty", lambda n: pool if n == pool.size else empty(n))

    def fills(x, weight, y):
        wanted = x[:, 0] != CASE.inputs["x"][2, 0]
        y[wanted] = norm(x, weight)[wanted]
        return y

    def allocates(x, weight):
        return fills(x, weight, pool.view("f4").reshape(x.shape))

    outcome = run(allocates) if returns else run(fills, stress=True, batch_invariant=True)
    assert (outcome.verdict, outcome.lines) == (None, ["33 elements of y were never written"])


@pytest.mark.parametrize(
    ("spoils", "words"),
    [
        (lambda scratch: scratch[0] != 0, "wrong at once"),
        (lambda scratch: scratch[0] == 1, "the scratch that the second left"),
        (lambda scratch: beyond(scratch, 12).fill(0), "wrote 3 bytes past the end of scratch"),
    ],
)
def test_scratch(spoils, words):
    def kernel(x, weight, y, scratch):
        assert scratch.ctypes.data % 256 == 0
        y[:] = 0 if spoils(scratch) else norm(x, weight)
        scratch[0] = 1

    assert words in complaint(run(kernel, scratch=lambda x: 2 * len(x)))


def test_prepare_may_repack_its_weights_in_place():
    def double(weight):
        weight *= 2
        return {}

    outcome = run(
        lambda x, weight, y: right(x, weight / 2, y), prepare=double, strided=["weight", "x"]
    )
    assert complaint(outcome) is None


@pytest.mark.parametrize("width", [1, 2, 8, 17, 31, 64, 255, 513])
def test_bits_that_depend_on_the_batch(width):
    kernel = then(lambda x, w, y: len(x) == width and nudge(y))
    assert complaint(run(kernel)) is None
    said = complaint(run(kernel, batch_invariant=True))
    assert "not batch-invariant" in said
    assert f"in a batch of {width} " in said


def test_a_returned_output_is_held_to_batch_invariance_too():
    def kernel(x, weight):
        then(lambda x, w, y: len(x) == 9 and nudge(y))(x, weight, y := np.empty_like(x))
        return y

    assert complaint(run(norm, batch_invariant=True)) is None
    assert "in a batch of 9 " in complaint(run(kernel, batch_invariant=True))


def test_a_fault_that_needs_the_scratch_of_another_width_fails():
    def kernel(x, weight, y, scratch):
        y[:] = 0 if (len(x), scratch[0]) == (9, 8) else norm(x, weight)
        scratch[0] = len(x) % 256

    said = complaint(run(kernel, scratch=lambda: 1, batch_invariant=True))
    assert "in a batch of 9 " in said


def test_a_write_past_the_end_at_another_width():
    kernel = then(lambda x, w, y: len(x) == 7 and beyond(y, y.size).fill(0))
    assert "past the end of y | in a batch of 7" in complaint(run(kernel, batch_invariant=True))


@pytest.mark.parametrize(("widths", "ran"), [(range(9), True), ([5], False)])
def test_a_kernel_need_not_take_every_width(widths, ran):
    def narrow(x, weight, y):
        if len(x) not in widths:
            raise kernelgate.Unsupported("too wide")
        right(x, weight, y)

    outcome = run(narrow, stress=True, batch_invariant=True)
    assert complaint(outcome) is None
    assert ("batch-invariance" in outcome.guards) == ran
    assert outcome.guards_not_run["past-8192-rows"] == "too wide"


def dense(array):
    return as_strided(array, strides=(array.shape[1] * 4, 4))


def aligned_down(array):
    start = beyond(array, -(array.ctypes.data % 16 // 4))
    return as_strided(start, array.shape, array.strides)


def parks_in_y(x, weight, y):
    y[:] = 0
    right(x, weight, y)


@pytest.mark.parametrize(
    ("promise", "kernel", "words"),
    [
        ("strided", lambda x, weight, y: right(dense(x), weight, y), "between the rows of x"),
        ("strided", lambda x, weight, y: right(x, weight, dense(y)), "wrote into the gaps"),
        ("unaligned", lambda x, weight, y: right(aligned_down(x), weight, y), "x one element"),
        ("unaligned", lambda x, weight, y: right(x, weight, aligned_down(y)), "start of y"),
        ("in_place", parks_in_y, "in place, with y in the buffer of x"),
    ],
)
@pytest.mark.parametrize("case", [CASE, LARGE], ids=["small", "large"])
def test_layouts_are_tested_only_when_promised(case, promise, kernel, words):
    assert complaint(run(kernel, case), case) is None
    assert words in complaint(run(kernel, case, **{promise: LAYOUTS[promise]}), case)


def test_a_layout_may_change_the_last_bits():
    assert complaint(run(then(lambda x, w, y: x.flags.c_contiguous or nudge(y)), **LAYOUTS)) is None


def test_a_promise_covers_only_the_tensors_that_it_names():
    assert complaint(run(lambda x, weight, y: right(x, weight, dense(y)), strided="x")) is None
    assert "strided" in run(right, strided=["residual"]).guards_not_run
    assert "in-place" in run(norm, in_place={"y": "x"}).guards_not_run
    assert "in-place" in run(right, in_place={"y": "weight"}).guards_not_run
    with pytest.raises(TypeError, match="pairs outputs with inputs"):
        kernelgate.kernel("rmsnorm", in_place=True)


@pytest.mark.parametrize("row", [5, 8193, 65536, 65999])
def test_one_wrong_row_of_a_huge_batch_is_found_among_harmless_differences(row):
    def kernel(x, weight, y):
        right(x, weight, y)
        if len(y) > row:
            y[5::5, 0] = np.nextafter(y[5::5, 0], np.float32(0))
            y[row] *= wrong

    case, wrong = rmsnorm_case(5, 8), 1
    assert complaint(run(kernel, case, stress=True), case) is None
    wrong = 2
    said = complaint(run(kernel, case, stress=True), case)
    assert f"from row {row // 5 * 5:,} on, in a batch of 66,000" in said


def test_batch_invariance_holds_in_huge_batches_too():
    kernel = then(lambda x, w, y: len(x) > 8192 and nudge(y))
    assert "not batch-invariant" in complaint(run(kernel, stress=True, batch_invariant=True))


def test_running_out_of_memory_loses_the_guard():
    outcome = run(then(lambda x, w, y: len(x) > 8192 and np.empty(1 << 60, "u1")), stress=True)
    assert (complaint(outcome), outcome.guards_not_run["past-8192-rows"]) == (None, "out of memory")


def test_a_batch_axis_need_not_be_the_first():
    tiles = {**CASE.tiles, "x": Tiled(np.stack([CASE.inputs["x"]] * 2), (2, 5, 33))}
    case = replace(CASE, tiles=tiles, outputs={"y": Layout(DTYPES["f32"], (2, 5, 33), (2, 5, 33))})

    def kernel(x, weight, y):
        y[:] = x * weight
        y[1, 8000:8001] = 0

    outcome = run(
        kernel, case, stress=True, batch={"x": 1, "y": 1}, batch_invariant=True, **LAYOUTS
    )
    assert "y[1,0,0] went from" in outcome.lines[0]
    assert outcome.lines[1].startswith("from row 8,000 on")


@pytest.mark.parametrize("arch", [75, 120])
def test_the_guards_own_kernels_and_the_planted_ones_compile(arch):
    from test_cuda_compiles import compiled

    own = files("kernelgate.run.worker.arrays").joinpath("cupy.cu").read_text()
    compiled(own, [], arch)
    compiled((IMPLS / "planted_roles.cu").read_text(), ["scan<64>", "lookup<30>"], arch)
    instances = ["whole_rows<Fault::none>", "split_rows<Fault::none>"]
    compiled((IMPLS / "planted.cu").read_text(), instances, arch)


@given(size=st.sampled_from([5, 1 << 14, 1 << 15]), place=st.floats(0, 1, exclude_max=True))
def test_bits_are_compared_alike_at_every_size(size, place):
    def difference(old, new):
        a, b = np.zeros((2, size, 2), np.float32)[..., 0]
        a[index], b[index] = old, new
        return first_difference("y", Tiled(a, a.shape), Tiled(b, b.shape))

    index = int(place * size)
    assert difference(1, 1) is difference(np.nan, -np.nan) is None
    assert difference(0.0, -0.0) == f"y[{index}] went from 0 to -0"


def test_pytorch_gets_the_same_guards():
    torch = pytest.importorskip("torch")

    def kernel(x, weight, y):
        y.copy_(torch.from_numpy(norm(x.cpu().numpy(), weight.cpu().numpy())))

    for case in CASE, LARGE:
        outcome = run(kernel, case, arrays="torch", batch_invariant=True, **LAYOUTS)
        assert (complaint(outcome, case), outcome.guards_not_run) == (None, {})
    assert "modified" in complaint(run(lambda x, weight: x.zero_(), arrays="torch"))


@pytest.mark.parametrize("arrays", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
@given(
    tile=st.lists(st.sampled_from([1, 2, 3, 4, 16]), min_size=1, max_size=4),
    more=st.sampled_from([0, 3, 140_000]),
    axis=st.integers(0, 3),
    dtype=st.sampled_from([DTYPES[name] for name in ("u8", "f16", "f32")]),
    fenced=st.booleans(),
    gap=st.sampled_from([0, 16, 20]),
    unaligned=st.booleans(),
)
def test_a_buffer_holds_its_tensor_in_any_placement(
    arrays, tile, more, axis, dtype, fenced, gap, unaligned
):
    library, shape = open_library(arrays), list(tile)
    shape[axis % len(tile)] += -(-more * tile[axis % len(tile)] // math.prod(tile))
    content = Tiled((np.arange(math.prod(tile)) % 199).reshape(tile).astype(dtype), tuple(shape))
    placement = Placement(fenced, gap, dtype.itemsize * unaligned)
    buffer = Buffer.holding(library, "x", content, placement)
    start = buffer.array.ctypes.data if arrays == "numpy" else buffer.array.data.ptr
    assert start % 16 == placement.offset
    assert not fenced or -(start + buffer.bytes.size) % 4096 < 16
    assert library.download(buffer.data).tobytes() == content.whole().tobytes()
    buffer.check_unchanged()
    library.fill(buffer.data[(-1,) * (len(tile) - 1)][-1:], 200)
    with pytest.raises(Fault, match="modified its input"):
        buffer.check_unchanged()


def test_pytorch_uses_whichever_accelerator_it_has(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    spec = importlib.util.find_spec("kernelgate.run.worker.arrays.torch")
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
    assert library.empty(4).device.type == "meta"
    assert library.device().startswith("META")
    with pytest.raises(Unavailable):
        library.fenced(4)


@pytest.mark.parametrize(("pooled", "is_freed"), [(1 << 20, False), (1 << 31, True)])
def test_a_pool_that_hoards_gives_its_memory_back(pooled, is_freed):
    freed = []
    trim(
        SimpleNamespace(
            ON_GPU=True, pooled_bytes=lambda: pooled, free_bytes=lambda: freed.append(1)
        )
    )
    assert bool(freed) == is_freed

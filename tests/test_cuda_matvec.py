"""The bundled CUDA matvec's plans, and what it promises beyond the bounds of profile f32."""

from itertools import product

import numpy as np
import pytest
from impls.gpus import GPUS

from kernelgate.gen.define.draws import Draws
from kernelgate.gen.ops.matvec.cases import KINDS, QTYPES
from kernelgate.gen.ops.matvec.matvec import weights
from kernelgate.kernels.cuda.matvec.f32_plan import float_tile
from kernelgate.kernels.cuda.matvec.plan import FORMATS, Matrix, candidates, choose_plan


def multiply(w, x, qtype):
    import cupy

    from kernelgate.kernels.cuda.matvec import matvec as cuda

    w, y = cupy.asarray(w), cupy.empty((len(x), len(w)), np.float32)
    w = cuda._repack(w, qtype).get("w", w)
    scratch = cupy.asarray(np.full(cuda._scratch_bytes(w, y, qtype), 0xFF, np.uint8))
    cuda.matvec(w, cupy.asarray(x), y, scratch, qtype=qtype)
    return y.get()


def hard_inputs(qtype, rows, cols):
    rng = np.random.default_rng(0)
    w = KINDS["batch"].weights(Draws(0, qtype), qtype, (rows, cols))
    x = rng.standard_normal((70, cols))
    x[::3] = np.ldexp(x[::3], rng.integers(-90, 90, x[::3].shape))
    # Only the small elements count in a row where the huge one meets a zero weight.
    x[1::3, np.argmax((weights(w, qtype).values == 0).sum(axis=0))] *= 2.0**70
    return w, x.astype(np.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("qtype", QTYPES)
def test_elements_of_very_different_sizes_keep_their_precision(qtype):
    w, x = hard_inputs(qtype, 67, 1024)
    decoded = weights(w, qtype)
    y = multiply(w, x, qtype)
    exact = x.astype(np.float64)
    squares = decoded.squares if decoded.unpacked.minimums.any() else decoded.values**2
    size = np.sqrt(exact**2 @ squares.T)
    assert (np.abs(y - exact @ decoded.values.T) <= 2.0**-19 * size).all()
    for start, width in (0, 1), (1, 1), (2, 1), (2, 9), (5, 17), (1, 33):
        columns = slice(start, start + width)
        assert multiply(w, x[columns], qtype).tobytes() == y[columns].tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("qtype", ["q8_0", "q5_1", "mxfp4", "nvfp4", "q2_K", "q4_K", "q6_K"])
def test_every_plan_gives_the_same_bits(qtype, monkeypatch):
    """The gate's cases meet only the plans that are fastest for them."""
    from kernelgate.kernels.cuda.matvec import matvec
    from kernelgate.kernels.cuda.runtime.launch import gpu

    w, x = hard_inputs(qtype, 4112, 1792)  # rows enough for narrow plans of eight columns
    form = FORMATS[qtype]
    matrix = Matrix(form, 4112, 1792 // form.chunk)
    wanted = {}
    for n in 70, 17, 7, 3, 1:
        plans = set(candidates(matrix, n, 512 // form.chunk, gpu()))
        assert len(plans) > 1
        for plan in plans:
            monkeypatch.setattr(matvec, "choose_plan", lambda *_, plan=plan: plan)
            for index, column in enumerate(multiply(w, x[:n], qtype)):
                assert column.tobytes() == wanted.setdefault(index, column.tobytes()), plan


@pytest.mark.gpu
@pytest.mark.parametrize("qtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("cols", [8, 1000, 1002])
def test_every_tile_of_float_weights_gives_the_same_bits(qtype, cols):
    w = KINDS["batch"].weights(Draws(0, qtype), qtype, (515, cols))
    x = np.random.default_rng(0).standard_normal((515, cols), np.float32)
    y = multiply(w, x, qtype)
    for n in 1, 3, 5, 17, 70:
        assert multiply(w, x[:n], qtype).tobytes() == y[:n].tobytes()


@pytest.mark.parametrize("arch", GPUS)
def test_a_tile_of_float_weights_fits_y(arch):
    for rows, n in product((1, 2, 7, 17, 33, 4096, 1 << 20), repeat=2):
        tile = float_tile(rows, 2048, n, 4, GPUS[arch])
        assert tile.rows <= rows and tile.columns <= n


def test_only_rows_of_whole_16_bytes_are_staged():
    assert float_tile(4096, 1000, 512, 2, GPUS[90]).stages
    assert not float_tile(4096, 1004, 512, 2, GPUS[90]).stages


def test_a_small_layer_takes_one_launch_for_a_few_columns():
    matrix = Matrix(FORMATS["q4_K"], 1536, 16)
    assert choose_plan(matrix, 1, GPUS[90]).is_narrow
    assert not choose_plan(matrix, 128, GPUS[90]).is_narrow

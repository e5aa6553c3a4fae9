"""Runs the bundled CUDA launchers without a GPU, under every plan, and prints what they ask for.

python tests/dry_launches.py ARCH MULTIPROCESSORS SHARED_BYTES NVRTC_VERSION

It is a process of its own, because it stands in for CuPy. The output is JSON: the notes for the
run's header, and for each file and instance the largest value of each resource in any launch.
"""

import ctypes
import importlib
import json
import math
import pkgutil
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import MagicMock

import ml_dtypes
import numpy as np

from kernelgate.decorator import DECLARED
from kernelgate.errors import Unsupported

BF16 = ml_dtypes.bfloat16
HUGE = (1 << 31) + (1 << 22)  # elements, as in the guard of huge batches
DEMANDS = defaultdict(lambda: defaultdict(dict))


class Tensor:
    def __init__(self, shape, dtype=np.float32):
        self.shape, self.dtype, self.data = shape, np.dtype(dtype), SimpleNamespace(ptr=0)
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), self.dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self.strides = [math.prod(shape[i + 1 :]) * self.itemsize for i in range(self.ndim)]

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, part):
        return Tensor((len(range(self.size)[part]),), self.dtype)

    def view(self, dtype):
        return Tensor((self.nbytes // dtype.itemsize,), dtype)

    def reshape(self, shape):
        assert math.prod(shape) == self.size
        return Tensor(shape, self.dtype)


def record(file, name, grid, threads, *arguments, shared_bytes=0, cluster=None, overlap=False):
    x, y, z = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1)[:3]
    assert min(x, y, z, threads) > 0 and z < 1 << 16 and threads % 32 == 0, (name, grid, threads)
    assert not cluster or x % cluster[0] == y % cluster[1] == 0, (name, grid, cluster)
    assert all(-(2**31) <= value < 2**31 for value in arguments if type(value) is int), name
    kinds = type(None), Tensor, bytes, int, float, np.number, MagicMock
    assert all(isinstance(value, kinds) for value in arguments), name
    asked = {"x": x, "y": y, "threads": threads, "shared_bytes": shared_bytes}
    demand = DEMANDS[file][name]
    for resource, amount in (asked | {"cluster": math.prod(cluster or [1])}).items():
        demand[resource] = max(amount, demand.get(resource, 0))


def load_kernels(arch, multiprocessors, shared_bytes, nvrtc):
    cupy = sys.modules["cupy"] = MagicMock(ndarray=Tensor, zeros=Tensor, uint8=np.uint8)
    sys.modules["cuda"] = sys.modules["cuda.bindings"] = MagicMock()
    cupy.cuda.nvrtc.getVersion = lambda: tuple(map(int, nvrtc.split(".")))
    cupy.cuda.runtime = SimpleNamespace(
        getDevice=lambda: 0,
        getDeviceProperties=lambda device: {
            "major": int(arch) // 10,
            "minor": int(arch) % 10,
            "multiProcessorCount": int(multiprocessors),
            "sharedMemPerBlockOptin": int(shared_bytes),
        },
    )
    driver = sys.modules["cuda.bindings"].driver
    tensor_map = ctypes.create_string_buffer(128)
    encoded = (
        driver.CUresult.CUDA_SUCCESS,
        SimpleNamespace(getPtr=lambda: ctypes.addressof(tensor_map)),
    )
    driver.cuTensorMapEncodeTiled = lambda *_: encoded
    bundled = importlib.import_module("kernelgate.kernels.cuda")
    launch = importlib.import_module(".runtime.launch", bundled.__name__)
    launch.launch, launch.gpu = record, cache(launch.gpu)
    for module in pkgutil.walk_packages(bundled.__path__, f"{bundled.__name__}."):
        importlib.import_module(module.name)
    return [(kernel.op, kernel.function) for kernel in DECLARED]


def act(kernel):
    from kernelgate.kernels.cuda.act import act, plan

    shapes = [(1, 128, 128), (64, 2048, 1024), (19, 8576, 128), (139, 1024, 128), (2, 53248, 128)]
    shapes += [(2048, 17408, 5120), (HUGE // 128, 128, 128), (3, 1 << 17, 1 << 17)]
    for (m, ic, oc), bits in product(shapes, range(1, 9)):
        x, y, any_tensor = Tensor((m, ic), BF16), Tensor((m, oc), BF16), Tensor((1,))
        code = Tensor((ic // 16, oc // 16, 16 * bits), np.int16)
        plans = plan.candidates(act.gpu(), m, ic // 128, oc // 128, bits)
        assert plans
        for each in plans:
            act.choose = lambda *_, each=each: each
            scratch = Tensor((act._scratch_bytes(x, y, bits),), np.uint8)
            kernel(x, code, *[any_tensor] * 4, y, scratch, bits=bits)


def act_int8(kernel):
    shapes = (1, 128, 1 << 17), (2, 53248, 128), (300, 14336, 4096), (HUGE // 128, 128, 128)
    for (m, ic, oc), bits in product(shapes, range(1, 9)):
        x, y, scratch = Tensor((m, ic), BF16), Tensor((m, oc), BF16), Tensor((1 << 50,), np.uint8)
        kernel(x, *[Tensor((1,))] * 5, y, scratch, bits=bits, codebook="mul1")


def rotate_quant(kernel):
    for m, ic in product((1, 5, 100, 70_000), (128, 4096, 12288, 12416, 28672, 1 << 17)):
        kernel(Tensor((m, ic), BF16), *[Tensor((1,))] * 4)


def trellis_decode(kernel):
    for bits in range(1, 9):
        kernel(Tensor((8192, 8192, 16 * bits), np.int16), None, bits=bits)


def cast_e4m3(kernel):
    kernel(Tensor((HUGE,)), None)


def matvec(kernel):
    from kernelgate.kernels.cuda.matvec import matvec, plan

    shapes = [(1, 256, HUGE // 256), (33, 768, 1), (33, 768, 13), (1 << 20, 256, 7)]
    shapes += [(4096, 14336, 1), (4096, 14336, 100), (16, 1 << 20, 3)]
    for (rows, cols, n), qtype in product(shapes, ["f32", *matvec.FORMATS]):
        x, y, scratch = Tensor((n, cols)), Tensor((n, rows)), Tensor((1 << 50,), np.uint8)
        if qtype == "f32":
            kernel(Tensor((rows, cols)), x, y, scratch, qtype=qtype)
            continue
        form, blocks = matvec.FORMATS[qtype], cols // matvec.BLOCK_WEIGHTS[qtype]
        w = matvec._repack(Tensor((rows, blocks * form.block_bytes), np.uint8), qtype)["w"]
        matrix = plan.Matrix(form, w.shape[1], w.shape[0])
        for slices in 1, 32 if cols > 14336 else 3:
            plans = list(plan.candidates(matrix, n, -(-matrix.chunks // slices), matvec.gpu()))
            assert plans
            for each in plans:
                matvec.choose_plan = lambda *_, each=each: each
                kernel(w, x, y, scratch, qtype=qtype)


def under_every_plan(kernel, layout, x_type, y_type, call=lambda *given: given, scaling=()):
    from kernelgate.kernels.cuda.gemm import gemm, plan
    from kernelgate.kernels.cuda.gemm.weights import Weights

    shapes = [(1, 1, 32), (8, 1 << 17, 4096), (16, 128, 6400), (300, 77, 1056)]
    shapes += [(64, 2048, 7168), (4096, 1 << 17, 1 << 17)]
    for m, n, k in [*shapes, (HUGE // 128, 128, 128)]:
        x, y = Tensor((m, k + (n == 77)), x_type), Tensor((m, n), y_type)
        w = Weights(layout, Tensor((1, -(-n // 128), -(-k // 128), layout.size)), n)
        gemm.choose = plan.choose
        form = gemm._plan(x, w, y, 0, *scaling)[1]
        for each in plan.candidates(gemm.gpu(), form, m, w.blocks, w.chunks):
            gemm.choose = lambda *_, each=each: each
            kernel(*call(x, w, y, Tensor((gemm._scratch_bytes(x, w, y, *scaling),), np.uint8)))


def gemm(kernel):
    from kernelgate.kernels.cuda.gemm import formats, weights

    weights.cupy.empty = Tensor
    for layout in formats.ROWS, formats.E4M3_WEIGHTS, *formats.FP4.values():
        weights.repack(Tensor((512, 1 << 14, 1 << 14), np.uint8), layout)
    for dtype in np.float32, np.float16, BF16:
        under_every_plan(kernel, formats.ROWS, dtype, dtype)


def scaled_gemm(kernel):
    from kernelgate.kernels.cuda.gemm.formats import ROWS

    is_fast = kernel.__name__.endswith("fast")
    kinds = [(np.uint8, "row")] if is_fast else product((np.uint8, np.int8), ("row", "block"))
    for dtype, granularity in kinds:
        scaled, scaling = partial(kernel, granularity=granularity), (granularity, is_fast)
        under_every_plan(scaled, ROWS, dtype, BF16, lambda a, b, *to: (a, b, a, a, *to), scaling)


def int4_gemm(kernel):
    from kernelgate.kernels.cuda.gemm.formats import int4_layout

    types = {"float": np.float32, "Half": np.float16, "BFloat16": BF16}
    for name, group in product(types, (32, 128)):
        under_every_plan(kernel, int4_layout(name, group), types[name], types[name])


def fp4_gemm(kernel):
    from kernelgate.kernels.cuda.gemm.formats import FP4

    for layout in FP4.values():
        for dtype in np.float32, np.float16, BF16:
            under_every_plan(kernel, layout, dtype, dtype)
        under_every_plan(kernel, layout, np.uint8, BF16, lambda x, *rest: (x, *rest, x))


def scaled_quant(kernel):
    for group, dtype in product((2, 16, 128, 1001, 1 << 20), (np.float32, np.float16, BF16)):
        for target in "e4m3", "nvfp4":
            kernel(Tensor((HUGE // group, group), dtype), None, None, format=target, group=group)
    for group in 128, 1024, 1040, 32768, 32784:
        kernel(Tensor((1, group), BF16), None, None, format="int8", group=group)


def glu(kernel):
    for kind, dtype in product(("silu", "gelu", "gelu_tanh"), (np.float32, np.float16, BF16)):
        kernel(None, None, Tensor((HUGE // 128, 128), dtype), kind=kind)


def moe(kernel):
    from kernelgate.kernels.cuda.gemm.formats import E4M3_WEIGHTS, FP4, ROWS
    from kernelgate.kernels.cuda.gemm.weights import Weights

    shapes = [(1, 8, 67), (256, 128, 2048), (4096, 512, 7168), (HUGE // 128, 8, 128)]
    for (tokens, experts, k), layout, dtype in product(
        shapes, (ROWS, E4M3_WEIGHTS, FP4["mxfp4"]), (np.float32, np.float16, BF16)
    ):
        x, ids = Tensor((tokens, k), dtype), Tensor((tokens, 8), np.int32)
        w = Weights(layout, Tensor((experts, 16, -(-k // 128), layout.size)), 2048)
        kernel(x, w, w, ids, ids, x, Tensor((1,)))


def dequantize(kernel):
    from kernelgate.kernels.cuda.quant.dequantize import BLOCK_WEIGHTS

    for qtype in BLOCK_WEIGHTS:
        kernel(None, Tensor((HUGE,)), qtype=qtype)


def quantize(kernel):
    for qtype in "q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "q8_K", "q8_0":
        kernel(Tensor((HUGE,)), None, qtype=qtype)


def rows():
    """x, and the type of the other tensors."""
    widths = [(1 << bits) + more for bits in (0, *range(4, 22), 24) for more in (0, 1, 8)]
    types = [(dtype, dtype) for dtype in (np.float32, np.float16, BF16)]
    for width, (own, other) in product(widths, [*types, (BF16, np.float32), (np.float32, BF16)]):
        yield Tensor((min(HUGE // width + 1, 1 << 25), width), own), other
        yield Tensor((1, width), own), other


def rmsnorm(kernel):
    for x, other in rows():
        kernel(x, Tensor(x.shape[1:], other), Tensor(x.shape, other), None, x, x, eps=1e-5)


def softmax(kernel):
    for x, other in rows():
        y = Tensor(x.shape, other)
        y.data.ptr = 1 << 40  # not in place
        kernel(x, y, None)


def heads():
    for width, dtype in product((2, 36, 72, 128), (np.float32, np.float16, BF16)):
        yield Tensor((1, HUGE // (32 * width), 32, width), dtype)
        yield Tensor((1, 3, 1, width), dtype)


def rope(kernel):
    for q in heads():
        kernel(q, q, None, q, q, theta=1e4)


def rope_apply(kernel):
    for q in heads():
        kernel(q, q, None, None, q, q)


def router(kernel):
    shapes = (1 << 25, 256), (1 << 25, 16), (3, 64), (3, 1024), (3, 1 << 20)
    for shape, dtype, groups in product(shapes, (np.float32, BF16), (1, 8)):
        kernel(Tensor(shape, dtype), None, None, k=2, groups=groups)
    for tokens, k in product((3, 1 << 20), (1, 10, 32, 33)):
        kernel(Tensor((tokens, 512)), None, None, k=k)


def _step(inputs, **params):
    """A small step's shapes."""
    return lambda kernel: kernel(*[Tensor((HUGE // 64, 64), BF16)] * inputs, **params)


layer_norm, gated_rmsnorm, delta_gates = _step(4, eps=1), _step(5, eps=1), _step(6)
sigmoid_gate = row_gate = _step(3)
activate, cap_logits, multiply = _step(2, kind="gelu"), _step(2, cap=1), _step(2, factor=1)


def _sampler_inputs():
    for (rows, n), dtype in product(
        ((1, 2), (1, 151936), (64, 151936), (3, 262143), (HUGE // 128, 128)), (np.float32, BF16)
    ):
        yield Tensor((rows, n), dtype), *[Tensor((rows,))] * 5


def filter_logits(kernel):
    for tensors in _sampler_inputs():
        kernel(*tensors)


def sample(kernel):
    for tensors in _sampler_inputs():
        kernel(*tensors, seed=-1)


def gated_delta_rule(kernel):
    widths = (128, 128), (256, 256), (7, 3)
    batches = (1, 4096), (64, 64), (66_000, HUGE // 4096)
    for (dk, dv), (n, t), dtype in product(widths, batches, (np.float32, np.float16, BF16)):
        k, v, other = Tensor((t, 16, dk), dtype), Tensor((t, 32, dv), dtype), Tensor((n,))
        kernel(k, k, v, *[other] * 5, v, other, scale=1.0)


def causal_conv1d(kernel):
    shapes = (1, 8192, 4), (4, 1 << 22, 4), (HUGE // 128, 128, 2), (HUGE // 1001, 1001, 16)
    for (tokens, channels, width), dtype in product(shapes, (np.float32, np.float16, BF16)):
        x, other = Tensor((tokens, channels), dtype), Tensor((1,))
        kernel(x, Tensor((channels, width), dtype), *[other] * 3, x, silu=True)


def attention_calls(widths):
    """The arguments that every attention kernel has, and the last two axes of k and of v."""
    batches = [(1, 1), (64, 64), (1, 4096), (3, 700), (HUGE // 2048, HUGE // 2048)]
    for (sequences, tokens), (dim, value_dim), dtype, (heads, kv_heads) in product(
        batches, widths, (np.float32, np.float16, BF16), [(32, 8), (5, 1), (128, 1)]
    ):
        q, out = Tensor((tokens, heads, dim), dtype), Tensor((tokens, heads, value_dim), dtype)
        common = {
            "q": q,
            "out": out,
            "q_offsets": Tensor((sequences + 1,)),
            "scratch": Tensor((1 << 50,), np.uint8),
        }
        yield common | {"scale": 0.1}, (kv_heads, dim), (kv_heads, value_dim)


HEAD_WIDTHS = [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256), (576, 512), (1001, 1001)]


def attention(kernel):
    for (given, key, value), keys in product(attention_calls(HEAD_WIDTHS), (0, 131072)):
        k, v = (Tensor((keys, *shape), given["q"].dtype) for shape in (key, value))
        for mask in None, k:
            kernel(**given, k=k, v=v, kv_offsets=given["q_offsets"], mask=mask, causal=True)


def paging(given):
    sequences = len(given["q_offsets"]) - 1
    return {"kv_lens": Tensor((sequences,)), "page_table": Tensor((sequences, 8192))}


def paged_attention(kernel):
    for (given, key, value), scale in product(attention_calls(HEAD_WIDTHS), (None, Tensor((1,)))):
        dtype = np.uint8 if scale else given["q"].dtype
        k, v = (Tensor((HUGE // 1024, 16, *shape), dtype) for shape in (key, value))
        kernel(**given, **paging(given), k_cache=k, v_cache=v, k_scale=scale, v_scale=scale)


def mla(kernel):
    for given, (_, dim), (_, value_dim) in attention_calls([(576, 512), (320, 256), (96, 64)]):
        cache = Tensor((HUGE // 1024, 64, dim), given["q"].dtype)
        kernel(**given, **paging(given), cache=cache, value_dim=value_dim)


def merge_attention(kernel):
    for count, width, dtype in product((2, 300), (7, 128), (np.float32, np.float16, BF16)):
        for tokens in 1, HUGE // width:
            parts = Tensor((count, tokens, 1, width), dtype)
            kernel(parts, None, Tensor(parts.shape[1:], dtype))


def kv_append(kernel):
    for width, dtype in product((7, 128), (np.float32, np.float16, BF16)):
        k = Tensor((HUGE // width, 1, width), dtype)
        for scale in None, k:
            kernel(k, k, None, None, None, scale, scale)
    with suppress(Unsupported):  # it may decline, but not ask for a grid that is too tall
        kernel(*[Tensor((1, 1, (1 << 23) + 1))] * 2, None, None, None)


if __name__ == "__main__":
    for op, kernel in load_kernels(*sys.argv[1:]):
        # So a new operation must bring its shapes.
        globals().get(kernel.__name__, globals()[op])(kernel)
    notes = sys.modules["kernelgate.kernels.cuda"].notes()
    json.dump({"notes": notes, "demands": DEMANDS}, sys.stdout)

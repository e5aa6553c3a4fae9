"""Without a GPU: every .cu file compiles for every architecture, and every plan fits it."""

import json
import os
import re
import subprocess
import sys
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

import pytest
from impls.gpus import GPUS

from kernelgate.kernels.cuda.runtime.source import OPTIONS, ROOT, source

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs the extra nvrtc")
SOURCES = sorted(str(path.relative_to(ROOT)) for path in ROOT.rglob("*.cu"))
FOR_HOPPER = {file for file in SOURCES if file.endswith("hopper.cu")}
REGISTERS_OF_A_QUARTER = 16384  # a block's warps are dealt out to four register files


def dry_run(gpu, nvrtc_version="13.0"):
    script = Path(__file__).with_name("dry_launches.py")
    words = [sys.executable, script, *map(str, astuple(gpu)), nvrtc_version]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # NumPy starts sooner
    return subprocess.run(words, env=env, capture_output=True, text=True)


@cache
def demands(gpu):
    done = dry_run(gpu)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["notes"] == []
    return found["demands"]


def fetched(program, what):
    data = b" " * getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1]
    getattr(nvrtc, f"nvrtcGet{what}")(program, data)
    return data


def compiled(text, names, arch):
    """Each instance's registers a thread, static shared memory and most threads."""
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    target = f"-arch=sm_{arch}" + "a" * (arch == 90)
    options = *OPTIONS, "-default-device", "-ftz=true", "--ptxas-options=-v", target
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
    log = fetched(program, "ProgramLog").decode()
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
    assert "wgmma.mma_async instructions are serialized" not in log, log
    assert b"__cuda_syscall" not in fetched(program, "CUBIN"), "it calls into the driver"
    ptx, resources = fetched(program, "PTX").decode(), {}
    for name in names:
        symbol = nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode()
        used = re.search(rf"entry function '{symbol}'.*?Used (\d+) reg(.*?)\n", log, re.DOTALL)
        shared = re.search(r"(\d+) bytes smem|$", used[2])[1] or 0
        threads = re.search(rf"\.entry {symbol}\([^{{]*?(?:\.maxntid (\d+)|{{)", ptx)[1] or 1024
        resources[name] = int(used[1]), int(shared), int(threads)
    return resources


def assert_fit(gpu, file, names):
    for name, (registers, shared_bytes, most_threads) in compiled(
        source(file), names, gpu.arch
    ).items():
        if demand := demands(gpu).get(file, {}).get(name):
            warps_a_quarter, of_a_warp = -(-demand["threads"] // 128), -(-registers // 8) * 256
            assert warps_a_quarter * of_a_warp <= REGISTERS_OF_A_QUARTER, name
            assert shared_bytes + demand["shared_bytes"] <= gpu.shared_bytes, name
            assert demand["threads"] <= most_threads, name


def assert_within_limits(gpu):
    unused = {"act/portable.cu"} if gpu.arch == 90 else FOR_HOPPER
    assert demands(gpu).keys() == set(SOURCES) - unused
    most = {"x": 2**31 - 1, "y": 65535, "threads": 1024, "shared_bytes": gpu.shared_bytes}
    most["cluster"] = 1 if gpu.arch < 90 else 16 if gpu == GPUS[90] else 8
    for instances in demands(gpu).values():
        for name, demand in instances.items():
            assert all(demand[resource] <= most[resource] for resource in most), (name, demand)


# The oldest, the tuned and the newest. The others are between them.
ARCHS = [pytest.param(a, marks=[pytest.mark.slow] * (a not in (75, 90, 120))) for a in GPUS]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_plan_is_within_the_limits(arch):
    assert_within_limits(GPUS[arch])


@pytest.mark.parametrize(
    "file, arch",
    [
        pytest.param(file, *arch.values, marks=arch.marks)
        for file in SOURCES
        for arch in ARCHS
        if 90 in arch.values or file not in FOR_HOPPER
    ],
)
def test_the_listed_instances_compile_and_fit(file, arch):
    names = re.findall(r"^// compile-check: (.+)$", source(file), re.MULTILINE)
    assert names, f"{file} lists no instance in a '// compile-check:' line"
    # To be quick, all but Hopper take one each, in turn. The slow test leaves none out.
    turn = list(GPUS).index(arch) % len(names)
    assert_fit(GPUS[arch], file, names if arch == 90 else [names[turn]])


@pytest.mark.slow
@pytest.mark.parametrize("arch", GPUS)
def test_every_instance_compiles_and_fits(arch):
    assert_within_limits(replace(GPUS[arch], multiprocessors=14))  # a small part, or a slice of one
    for file, instances in demands(GPUS[arch]).items():
        assert_fit(GPUS[arch], file, list(instances))


def test_a_gpu_before_turing_is_refused_while_the_kernels_load():
    *_, last = dry_run(replace(GPUS[75], arch=70)).stderr.splitlines()
    assert "GateError: the bundled CUDA kernels need sm_75" in last and "is sm_70" in last


def test_hopper_with_an_older_nvrtc_takes_the_portable_path_and_says_so():
    found = json.loads(dry_run(GPUS[90], "12.8").stdout)
    assert "act/portable.cu" in found["demands"] and "act/hopper.cu" not in found["demands"]
    (note,) = found["notes"]
    assert "portable path" in note and "NVRTC 12.9, not 12.8" in note


def test_an_error_inside_a_template_is_seen():
    with pytest.raises(AssertionError, match="error"):
        compiled("template <class T> __global__ void k(T* p) { p->missing(); }", ["k<int>"], 75)


def test_a_call_into_the_driver_is_seen():
    text = source("matvec/matvec.cu").replace("bulk.shared::cta", "bulk.shared::cluster")
    with pytest.raises(AssertionError, match="calls into the driver"):
        compiled(text, ["multiply<q8_0, 8>"], 120)


def test_resources_are_read_from_the_compiler():
    text = """__global__ void __launch_bounds__(96) k(int* p) {
      __shared__ int own[100];
      own[*p] = 1, __syncthreads(), *p = own[threadIdx.x];
    }"""
    registers, *others = compiled(text, ["k"], 80)["k"]
    assert 4 <= registers <= 32 and others == [400, 96]

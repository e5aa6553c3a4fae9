"""Every .cu file compiles for every architecture, with the instances that it lists."""

import re
from importlib.resources import files

import pytest

from kernelgate.kernels.cuda.source import OPTIONS, source

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs the extra nvrtc")
SOURCES = sorted(p.name for p in files("kernelgate.kernels.cuda").iterdir() if p.name[-3:] == ".cu")


def compile_errors(text, names, arch):
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    options = [option.encode() for option in (*OPTIONS, "-default-device", f"-arch=sm_{arch}")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    return log.decode() if status != nvrtc.nvrtcResult.NVRTC_SUCCESS else None


@pytest.mark.parametrize("arch", ["75", "80", "89", "90a", "120"])
@pytest.mark.parametrize("file", SOURCES)
def test_compiles(file, arch):
    names = re.findall(r"^// compile-check: (.+)$", source(file), re.MULTILINE)
    assert names, f"{file} lists no instance in a '// compile-check:' line"
    assert compile_errors(source(file), names, arch) is None


def test_an_error_inside_a_template_is_seen():
    text = "template <class T> __global__ void k(T* p) { p->missing(); }"
    assert "error" in compile_errors(text, ["k<int>"], "75")

"""A GPU of each architecture that the bundled CUDA kernels serve."""

from kernelgate.kernels.cuda.runtime.gpu import Gpu

GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu(75, 40, 64 << 10),  # T4
        Gpu(80, 108, 163 << 10),  # A100
        Gpu(86, 28, 99 << 10),  # RTX 3060
        Gpu(89, 58, 99 << 10),  # L4
        Gpu(90, 132, 227 << 10),  # H100
        Gpu(100, 148, 227 << 10),  # B200
        Gpu(120, 170, 99 << 10),  # RTX 5090
    )
}

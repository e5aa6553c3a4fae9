"""What a plan knows of a GPU. This needs no GPU package."""

from dataclasses import dataclass

import kernelgate

OLDEST_ARCH = 75
_NVRTC_FOR_WGMMA = (12, 9)


@dataclass(frozen=True)
class Gpu:
    arch: int  # whose path the kernels take: 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block can have


def path_for(arch: int, nvrtc: tuple[int, int]) -> tuple[int, str | None]:
    """The architecture whose path a GPU takes, and the reason if that is not its own."""
    if arch < OLDEST_ARCH:
        raise kernelgate.GateError(
            f"the bundled CUDA kernels need sm_{OLDEST_ARCH} (Turing) or later, and this GPU is "
            f"sm_{arch}; `--impl cpu` runs without one"
        )
    # An older NVRTC refuses the second -arch that launch.py needs for wgmma.
    if arch == 90 and nvrtc < _NVRTC_FOR_WGMMA:
        found, needed = (".".join(map(str, version)) for version in (nvrtc, _NVRTC_FOR_WGMMA))
        return (
            89,
            f"Hopper takes the slower portable path: its own needs NVRTC {needed}, not {found}",
        )
    return arch, None


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

"""exllamav3's linear layer, as `make peers` builds it, by each of the paths that it chooses among.

gate run vectors/act.h5 --impl peers/exllamav3_act.py

Its models keep their activations in f16, so the casts from and to the contract's bf16 are not its
work. y is cast when the gate reads it, and exllamav3_speed.py keeps x's cast out of the timing too.
"""

import sys
from collections import UserDict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kernelgate

sys.path.append(str(Path(__file__).parent.parent / "build/peers"))
try:
    import exllamav3_ext as ext
except ModuleNotFoundError as error:
    raise kernelgate.GateError("no exllamav3_ext; `make peers` builds it") from error

MCG = True, False  # the flags mcg and mul1
MOST_FUSED_ROWS = 256  # exllamav3 leaves that path at 144; at 512 it is over three times slower
casts_in_graphs = True


def as_checkpoint(
    code: Tensor,
    s_in: Tensor,
    rin: Tensor,
    rout: Tensor,
    s_out: Tensor,
    *,
    bits: int,
    codebook: str = "mcg",
) -> dict[str, Tensor]:
    """An EXL3 checkpoint has one f16 vector for each side."""
    if codebook != "mcg" or bits not in (2, 3):
        raise kernelgate.Unsupported("only mcg at 2 and 3 bits is built")
    suh, svh = (s_in * rin).half(), (rout * s_out).half()
    return {"trellis": code.view(torch.int16), "suh": suh, "svh": svh}


@lru_cache(maxsize=1)
def _f16_buffer(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.half, device=device)


class _CastWhenRead(UserDict[str, Tensor]):
    def __getitem__(self, name: str) -> Tensor:
        return super().__getitem__(name).bfloat16()


def path(multiply: Callable[..., None]) -> Callable[..., Any]:
    def layer(x: Tensor, trellis: Tensor, suh: Tensor, svh: Tensor, bits: int) -> _CastWhenRead:
        x_f16 = _f16_buffer(x.shape, x.device)
        if casts_in_graphs or not torch.cuda.is_current_stream_capturing():
            x_f16.copy_(x)
        y = x_f16.new_empty(len(x), len(svh))
        multiply(x_f16, y, trellis, suh, svh, bits)
        return _CastWhenRead(y=y)

    layer.__name__ = multiply.__name__
    return kernelgate.kernel("act", arrays="torch", profile="f16", prepare=as_checkpoint)(layer)


@path
def fused(x: Tensor, y: Tensor, trellis: Tensor, suh: Tensor, svh: Tensor, bits: int) -> None:
    """One launch, a GEMV or an autotuned GEMM."""
    if len(x) > MOST_FUSED_ROWS:
        raise kernelgate.Unsupported(f"the fused path is not for over {MOST_FUSED_ROWS} rows")
    ext.exl3_gemm(x, trellis, y, suh, torch.empty_like(x), svh, -1, *MCG, 0)


@path
def reconstruct(x: Tensor, y: Tensor, trellis: Tensor, suh: Tensor, svh: Tensor, bits: int) -> None:
    """Decodes W to f16, and calls cuBLAS between the two rotations."""
    rotated, w = torch.empty_like(x), x.new_empty(len(suh), len(svh))
    ext.had_r_128(x, rotated, suh, None, 1.0)
    ext.reconstruct(w, trellis, bits, *MCG)
    ext.hgemm_recon(rotated, w, y)
    ext.had_r_128(y, y, None, svh, 1.0)


@path
def rotated_w(x: Tensor, y: Tensor, trellis: Tensor, suh: Tensor, svh: Tensor, bits: int) -> None:
    """Decodes W with both rotations folded in, and calls cuBLAS."""
    w = x.new_empty(len(suh), len(svh))
    ext.reconstruct_had_slice(w, trellis, suh, svh, bits, *MCG, 0)
    ext.hgemm_recon(x, w, y)

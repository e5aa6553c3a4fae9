"""exllamav3's linear layer, by each of the paths that it chooses among: --impl exllamav3

Its models keep their activations in f16, so the casts from and to the contract's bf16 are not its
work. y is cast when the gate reads it, and peers/exllamav3_speed.py keeps x's cast out of the
timing too.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import kernelgate

from ._devices import need_gpu
from ._engine import Engine, OnReading, require

EXLLAMA = Engine("exllamav3_ext", "exllamav3==1.7.*", "install a compiled wheel of")
refuse_if_changed = EXLLAMA.refuse_if_changed
EXLLAMA.check_installed()
need_gpu()

import torch  # noqa: E402
from torch import Tensor  # noqa: E402

ext = EXLLAMA.find()  # after PyTorch, whose libraries it needs

FINDINGS = [
    (
        "reconstruct",
        "act/*/non-finite-rows/*",
        "",
        "had_r_128 lets a NaN into the neighbouring row",
    ),
]

MCG = True, False  # the flags mcg and mul1
MOST_FUSED_ROWS = 256  # exllamav3 leaves that path at 144; at 512 it is over three times slower


def _as_checkpoint(
    code: Tensor, s_in: Tensor, rin: Tensor, rout: Tensor, s_out: Tensor
) -> dict[str, Tensor]:
    """An EXL3 checkpoint has one f16 vector for each side."""
    suh, svh = (s_in * rin).half(), (rout * s_out).half()
    return {"trellis": code.view(torch.int16), "suh": suh, "svh": svh}


@lru_cache(maxsize=1)
def _f16_buffer(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.half, device=device)


def promises(multiply: Callable[..., None]) -> dict[str, Any]:
    def takes(x: Tensor, bits: int, codebook: str) -> bool:
        require(multiply != fused or len(x) <= MOST_FUSED_ROWS, "the fused path is for few rows")
        return require(codebook == "mcg" and bits in (2, 3), "it has run on mcg at 2 and 3 bits")

    return {"arrays": "torch", "profile": "f16", "takes": takes, "prepare": _as_checkpoint}


def layer(multiply: Callable[..., None], casts_in_graphs: bool = True) -> Callable[..., Any]:
    def act(x: Tensor, trellis: Tensor, suh: Tensor, svh: Tensor, bits: int) -> OnReading:
        x_f16 = _f16_buffer(x.shape, x.device)
        if casts_in_graphs or not torch.cuda.is_current_stream_capturing():
            x_f16.copy_(x)
        y = x_f16.new_empty(len(x), len(svh))
        multiply(x_f16, y, trellis, suh, svh, bits)
        return OnReading(y=y.bfloat16)

    act.__name__ = multiply.__name__
    return act


def fused(x: Tensor, y: Tensor, trellis: Tensor, suh: Tensor, svh: Tensor, bits: int) -> None:
    """One launch, a GEMV or an autotuned GEMM."""
    ext.exl3_gemm(x, trellis, y, suh, torch.empty_like(x), svh, -1, *MCG, 0)


def reconstruct(x: Tensor, y: Tensor, trellis: Tensor, suh: Tensor, svh: Tensor, bits: int) -> None:
    """Decodes W to f16, and calls cuBLAS between the two rotations."""
    rotated, w = torch.empty_like(x), x.new_empty(len(suh), len(svh))
    ext.had_r_128(x, rotated, suh, None, 1.0)
    ext.reconstruct(w, trellis, bits, *MCG)
    ext.hgemm_recon(rotated, w, y)
    ext.had_r_128(y, y, None, svh, 1.0)


def rotated_w(x: Tensor, y: Tensor, trellis: Tensor, suh: Tensor, svh: Tensor, bits: int) -> None:
    """Decodes W with both rotations folded in, and calls cuBLAS."""
    w = x.new_empty(len(suh), len(svh))
    ext.reconstruct_had_slice(w, trellis, suh, svh, bits, *MCG, 0)
    ext.hgemm_recon(x, w, y)


PATHS = fused, reconstruct, rotated_w
for _path in PATHS:
    kernelgate.kernel("act", **promises(_path))(layer(_path))

"""exllamav3's linear layer, by each of the paths that it chooses among: --impl exllamav3

Its models keep their activations in f16, so the casts from and to the contract's bf16 are not its
work, and are not timed.
"""

from collections.abc import Callable
from typing import NamedTuple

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

_FLAGS = {"mcg": (True, False), "mul1": (False, True)}
_MOST_FUSED_ROWS = 256  # exllamav3 leaves that path at 144; at 512 it is over three times slower


class _Layer(NamedTuple):
    trellis: Tensor
    suh: Tensor
    svh: Tensor
    bits: int
    flags: tuple[bool, bool]


def _has_run(bits: int, codebook: str) -> bool:
    return require(codebook in _FLAGS and 2 <= bits <= 4, "it has run on mcg and mul1, 2 to 4 bits")


@kernelgate.kernel("trellis_decode", arrays="torch", takes=_has_run)
def decode(code: Tensor, w: Tensor, bits: int, codebook: str = "mcg") -> None:
    ext.reconstruct(w, code.view(torch.int16), bits, *_FLAGS[codebook])


def _as_checkpoint(
    code: Tensor, s_in: Tensor, rin: Tensor, rout: Tensor, s_out: Tensor
) -> dict[str, Tensor]:
    """An EXL3 checkpoint has one f16 vector for each side."""
    suh, svh = (s_in * rin).half(), (rout * s_out).half()
    return {"trellis": code.view(torch.int16), "suh": suh, "svh": svh}


def fused(x: Tensor, y: Tensor, of: _Layer) -> None:
    """One launch, a GEMV or an autotuned GEMM."""
    ext.exl3_gemm(x, of.trellis, y, of.suh, torch.empty_like(x), of.svh, -1, *of.flags, 0)


def fused_int8(x: Tensor, y: Tensor, of: _Layer) -> None:
    """The same call, where it rounds the activations to int8 unless EXL3_INT8_GEMV is 0."""
    fused(x, y, of)


def reconstruct(x: Tensor, y: Tensor, of: _Layer) -> None:
    """Decodes W to f16, and calls cuBLAS between the two rotations."""
    rotated, w = torch.empty_like(x), x.new_empty(len(of.suh), len(of.svh))
    ext.had_r_128(x, rotated, of.suh, None, 1.0)
    ext.reconstruct(w, of.trellis, of.bits, *of.flags)
    ext.hgemm_recon(rotated, w, y)
    ext.had_r_128(y, y, None, of.svh, 1.0)


def rotated_w(x: Tensor, y: Tensor, of: _Layer) -> None:
    """Decodes W with both rotations folded in, and calls cuBLAS."""
    w = x.new_empty(len(of.suh), len(of.svh))
    ext.reconstruct_had_slice(w, of.trellis, of.suh, of.svh, of.bits, *of.flags, 0)
    ext.hgemm_recon(x, w, y)


def _declare(multiply: Callable[..., None], profile: str = "f16") -> None:
    def takes(x: Tensor, rout: Tensor, bits: int, codebook: str) -> bool:
        if multiply in (fused, fused_int8):
            require(len(x) <= _MOST_FUSED_ROWS, "the fused path is for few rows")
            in_int8 = codebook == "mul1" and len(x) <= 2 and len(rout) % 256 == 0
            require(in_int8 == (multiply == fused_int8), "int8 is for mul1, 2 rows and OC in 256s")
        return _has_run(bits, codebook)

    def act(
        x: Tensor, trellis: Tensor, suh: Tensor, svh: Tensor, bits: int, codebook: str = "mcg"
    ) -> OnReading:
        x_f16 = kernelgate.untimed(x.half)
        y = x_f16.new_empty(len(x), len(svh))
        multiply(x_f16, y, _Layer(trellis, suh, svh, bits, _FLAGS[codebook]))
        return OnReading(y=y.bfloat16)

    act.__name__ = multiply.__name__
    kernelgate.kernel("act", arrays="torch", profile=profile, takes=takes, prepare=_as_checkpoint)(
        act
    )


_declare(fused)
_declare(fused_int8, "int8")
_declare(reconstruct)
_declare(rotated_w)

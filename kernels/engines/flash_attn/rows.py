"""The Triton RMSNorm and LayerNorm."""

from functools import partial
from typing import Any

from torch import Tensor

import kernelgate

from .._domains import fits_64_kib
from .._engine import require
from . import FLASH_ATTN

_rms_norm = partial(FLASH_ATTN.call, "ops.triton.layer_norm:rms_norm_fn", bias=None)


def _takes(x: Tensor, weight_offset: float) -> bool:
    return require(weight_offset in (0, 1), "its offset is 0 or 1") and fits_64_kib(x)


@kernelgate.kernel("rmsnorm", arrays="torch", takes=_takes)
def rms_norm(
    x: Tensor,
    weight: Tensor,
    y: Tensor,
    eps: float,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    weight_dtype: str | None = None,
    out_dtype: str | None = None,
) -> dict[str, Any]:
    options = {"eps": eps, "zero_centered_weight": weight_offset == 1, "prenorm": True}
    _, total = _rms_norm(x, weight, residual=residual, out=y, **options)
    return {} if residual is None else {"residual_out": total}


def _takes_residual(x: Tensor, residual: Tensor | None, weight_offset: float) -> bool:
    return require(residual is not None, "it is for a residual") and _takes(x, weight_offset)


@kernelgate.kernel("rmsnorm", arrays="torch", takes=_takes_residual)
def rms_norm_into(
    x: Tensor,
    weight: Tensor,
    y: Tensor,
    eps: float,
    residual: Tensor | None = None,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    weight_dtype: str | None = None,
    out_dtype: str | None = None,
) -> None:
    """The caller supplies both outputs."""
    options = {"eps": eps, "zero_centered_weight": weight_offset == 1, "prenorm": True}
    _rms_norm(x, weight, residual=residual, out=y, residual_out=residual_out, **options)


@kernelgate.kernel("layer_norm", arrays="torch", takes=fits_64_kib)
def layer_norm(
    x: Tensor, weight: Tensor, y: Tensor, eps: float, bias: Tensor | None = None
) -> None:
    FLASH_ATTN.call("ops.triton.layer_norm:layer_norm_fn", x, weight, bias, eps=eps, out=y)

"""Domains that several engines share."""

from torch import Tensor

from ._engine import require


def has_16_bits(x: Tensor) -> bool:
    return require(x.itemsize == 2, "it takes 16 bits")


def fits_64_kib(x: Tensor) -> bool:
    """The norms of flash-attention, and the copies of them in other engines."""
    return require(x.shape[1] * x.itemsize <= 1 << 16, "a row has 64 KiB")


def is_plain(limit: float | None, alpha: float, beta: float) -> bool:
    """Of a gated MLP's activation."""
    return require((limit, alpha, beta) == (None, 1, 0), "its gate is plain")


def takes_swiglu(kind: str, limit: float | None, alpha: float, beta: float) -> bool:
    return require(kind == "silu", "it is SwiGLU") and is_plain(limit, alpha, beta)


def takes_relu2(kind: str) -> bool:
    return require(kind == "relu2", "it is squared ReLU")


def takes_heads(q: Tensor) -> bool:
    """The rotary kernel of flash-attention, and its copy in flash-linear-attention."""
    return require(q.shape[3] <= 256, "D is at most 256")


def takes_plain_experts(x: Tensor, w1: Tensor, ids: Tensor, *biases: Tensor | None) -> bool:
    require(w1.dtype == x.dtype, "its weights are not quantized")
    require(all(bias is None for bias in biases), "it has no bias")
    return require(ids.min() >= 0, "every id names an expert")

"""Unpacks the nibbles of GPTQ and AWQ, for engines that pack them in an order of their own."""

import torch
from torch import Tensor

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds column n


def _nibbles(words: Tensor, packing: str) -> Tensor:
    places = words.new_tensor(_AWQ_PLACES if packing == "awq" else range(8))
    return (words.unsqueeze(-1) >> 4 * places & 15).flatten(-2).to(torch.uint8)


def codes_of(qweight: Tensor, packing: str) -> Tensor:
    """[K, N]"""
    return _nibbles(qweight, packing) if packing == "awq" else _nibbles(qweight.T, packing).T


def zeros_of(qzeros: Tensor, packing: str) -> Tensor:
    """[K / group, N]"""
    return _nibbles(qzeros, packing) + (packing == "gptq")

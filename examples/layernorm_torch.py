"""PyTorch's LayerNorm, as a kernel for the operation in layernorm_op.py."""

import torch

import kernelgate


@kernelgate.kernel("layernorm", arrays="torch")
def layernorm(x, weight, bias, *, eps):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps)

"""A user's tensor as a NumPy array."""

from typing import Any

import numpy as np

from kernelgate.dtypes import DTYPES


def on_host(tensor: Any) -> np.ndarray:
    """PyTorch's may lie on a GPU, and have a type that it cannot hand to NumPy."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    import torch

    tensor, name = tensor.detach().cpu().contiguous(), str(tensor.dtype).removeprefix("torch.")
    dtype = next((one for one in DTYPES.values() if one.name == name), None)
    if dtype is None:
        return np.asarray(tensor)
    return np.asarray(tensor.reshape(-1).view(torch.uint8)).view(dtype).reshape(tensor.shape)

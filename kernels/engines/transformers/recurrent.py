"""Qwen3-Next's linear attention and convolution in plain PyTorch, a sequence at a time."""

import inspect
from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from .._sequences import has_few_sequences, with_slots
from . import TRANSFORMERS
from ._models import of_model


def _own(name: str) -> Any:
    """Its decorator would hand the call to another package, where that is installed."""
    function = of_model("qwen3_next", name)
    if isinstance(function, torch.nn.Module):  # made around it, for kernels from the hub
        function = inspect.getclosurevars(function.forward).nonlocals["func"]
    return inspect.unwrap(function)


def _declare_delta_rule(form: str, profile: str) -> None:
    def delta_rule(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        offsets: Tensor,
        slots: Tensor,
        state: Tensor,
        l2norm: bool = False,
    ) -> dict[str, Tensor]:
        out, group = torch.zeros_like(v), v.shape[1] // q.shape[1]
        for rows, slot in with_slots(offsets, slots):
            out[rows], state[slot] = TRANSFORMERS.call(
                _own(f"torch_{form}_gated_delta_rule"),
                *(x[None, rows].repeat_interleave(group, 2) for x in (q, k)),
                *(x[None, rows] for x in (v, g, beta)),
                initial_state=state[slot].clone(),
                output_final_state=True,
                use_qk_l2norm_in_kernel=l2norm,
            )
        return {"out": out}

    def takes(q: Tensor, slots: Tensor, scale: float) -> bool:
        is_usual = abs(scale * q.shape[2] ** 0.5 - 1) < 2**-23
        return require(is_usual, "its scale is 1 / √Dk") and has_few_sequences(slots)

    delta_rule.__name__ = f"{form}_delta_rule"
    kernelgate.kernel("gated_delta_rule", arrays="torch", profile=profile, takes=takes)(delta_rule)


_declare_delta_rule("chunk", "chunked")
_declare_delta_rule("recurrent", "f32")


@kernelgate.kernel("causal_conv1d", arrays="torch", profile="half", takes=has_few_sequences)
def conv1d_update(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    slots: Tensor,
    state: Tensor,
    silu: bool,
    bias: Tensor | None = None,
) -> dict[str, Tensor]:
    y, update = torch.zeros_like(x), _own("causal_conv1d_update")
    for rows, slot in with_slots(offsets, slots):
        arguments = x[None, rows].mT, state[slot], weight, bias, "silu" if silu else None
        y[rows] = TRANSFORMERS.call(update, *arguments).mT
    return {"y": y}

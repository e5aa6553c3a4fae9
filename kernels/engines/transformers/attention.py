"""Eager attention: Llama's, Gemma 2's with a softcap, and gpt-oss's with sinks."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from .._sequences import runs_of
from ..torch.attention import fits_in_memory, joined
from . import TRANSFORMERS
from ._models import of_model


def _takes(
    q: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    causal: bool,
    window: int | None,
    mask: Tensor | None,
    sinks: Tensor | None,
    softcap: float | None,
) -> bool:
    require(sinks is None or not softcap, "no model has both sinks and a softcap")
    fits_in_memory(q, runs := runs_of(q_offsets, kv_offsets))
    for run in runs if sinks is None else []:
        seen = run.seen(causal, window)
        if mask is not None:
            seen &= mask.isfinite().cpu().numpy()
        # Its masks hide by the lowest finite number, so such a row gets the mean of all values.
        require(not run.keys or seen.any(1).all(), "a row whose keys are all hidden is padding")
    return True


def _planned(
    q: Tensor, q_offsets: Tensor, kv_offsets: Tensor, causal: bool, window: int | None = None
) -> dict[str, Any]:
    runs = runs_of(q_offsets, kv_offsets)
    return {"runs": [(r, torch.from_numpy(r.seen(causal, window)).to(q.device)) for r in runs]}


@kernelgate.kernel("attention", arrays="torch", profile="half", takes=_takes, plan=_planned)
def eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    runs: Any,
    scale: float,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    model = "gemma2" if softcap else "llama" if sinks is None else "gpt_oss"
    forward = of_model(model, "eager_attention_forward")
    named = {"scaling": scale} | ({"softcap": softcap} if softcap else {})
    TRANSFORMERS.require_names(forward.__name__, inspect.signature(forward).parameters, named)
    layer = SimpleNamespace(
        num_key_value_groups=q.shape[1] // k.shape[1],
        sinks=None if sinks is None else sinks.to(q.dtype),
        training=False,
    )
    lowest, outs = torch.finfo(q.dtype).min, []
    for run, seen in runs:
        added = torch.where(seen, q.new_zeros(()) if mask is None else mask, lowest).clamp(lowest)
        arguments = layer, *run.split(q, k, v), added
        outs.append(forward(*arguments, **named)[0])
    return joined(outs)

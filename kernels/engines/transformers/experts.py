"""The experts of Qwen3-MoE and gpt-oss, as a loop and as a grouped product, and their gates."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from ..torch.experts import has_aligned_rows
from . import TRANSFORMERS
from ._models import holding, of_model
from .steps import activation


def _module(
    implementation: str,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    limit: float | None,
    alpha: float,
) -> Any:
    experts, hidden, inner = w2.shape
    config = SimpleNamespace(
        num_experts=experts, num_local_experts=experts, hidden_size=hidden, hidden_act="silu",
        intermediate_size=inner, moe_intermediate_size=inner, swiglu_limit=limit,
        swiglu_alpha=alpha, _experts_implementation=implementation,
    )  # fmt: skip
    kind, weights = ("qwen3_moe", "Qwen3MoeExperts"), {"gate_up_proj": w1, "down_proj": w2}
    if limit is not None:
        kind = "gpt_oss", "GptOssExperts"
        weights = {
            "gate_up_proj": _interleaved(w1).mT.contiguous(),
            "gate_up_proj_bias": w1.new_zeros(w1.shape[:2]) if b1 is None else _interleaved(b1),
            "down_proj": w2.mT.contiguous(),
            "down_proj_bias": w2.new_zeros(w2.shape[:2]) if b2 is None else b2,
        }
    with torch.device("meta"):
        module = TRANSFORMERS.call(of_model(*kind), config)
    return holding(module, **weights)


def _interleaved(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2, 1), 2).flatten(1, 2)


def _declare(implementation: str, profile: str) -> None:
    def takes(
        ids: Tensor,
        w1: Tensor,
        w2: Tensor,
        b1: Tensor | None,
        b2: Tensor | None,
        w1_scale: Tensor | None,
        limit: float | None,
        alpha: float,
        beta: float,
    ) -> bool:
        require(w1_scale is None, "its weights are not quantized")
        is_qwen = b1 is None and b2 is None and (limit, alpha, beta) == (None, 1, 0)
        is_gpt_oss = limit is not None and beta == 1
        require(is_qwen or is_gpt_oss, "the options are those of Qwen3 or of gpt-oss")
        require(ids.min() >= 0, "every id names an expert")
        return implementation == "eager" or has_aligned_rows(w1, w2)

    def prepare(
        w1: Tensor,
        w2: Tensor,
        b1: Tensor | None = None,
        b2: Tensor | None = None,
        limit: float | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> dict[str, Any]:
        return {"module": _module(implementation, w1, w2, b1, b2, limit, alpha)}

    def experts(x: Tensor, ids: Tensor, weights: Tensor, module: Any) -> Tensor:
        return module(x, ids.long(), weights)

    experts.__name__ = f"experts_{implementation}"
    kernelgate.kernel(
        "moe",
        arrays="torch",
        profile=profile,
        takes=takes,
        prepare=prepare,
        deterministic=implementation != "eager",  # index_add_ uses atomics
    )(experts)


_declare("eager", "eager")
_declare("grouped_mm", "half")


def _gate_takes(kind: str, limit: float | None, alpha: float, beta: float) -> bool:
    is_gpt_oss = kind == "silu" and limit is not None and beta == 1
    return require(is_gpt_oss or (limit, alpha, beta) == (None, 1, 0), "plain, or as in gpt-oss")


@kernelgate.kernel("glu", arrays="torch", profile="half", takes=_gate_takes)
def apply_gate(
    gate: Tensor,
    up: Tensor,
    kind: str,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Tensor:
    owner = SimpleNamespace(act_fn=activation(kind), limit=limit, alpha=alpha)
    halves = kernelgate.untimed(lambda: torch.cat([gate, up], 1))
    if limit is None:
        return TRANSFORMERS.call("integrations.moe:_default_apply_gate", owner, halves)
    return of_model("gpt_oss", "GptOssExperts")._apply_gate(owner, _interleaved(halves))

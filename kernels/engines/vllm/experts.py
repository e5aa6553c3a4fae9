"""vLLM's gated activations, and its Triton `fused_experts`."""

from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from . import VLLM

_FUSED_MOE = "model_executor.layers.fused_moe"


def _glu_takes(gate: Tensor, kind: str, limit: float | None, alpha: float, beta: float) -> bool:
    has_options = kind == "silu" and limit is not None
    return require(has_options or (limit, alpha, beta) == (None, 1, 0), "options need a limit")


@kernelgate.kernel("glu", arrays="torch", takes=_glu_takes)
def act_and_mul(
    gate: Tensor,
    up: Tensor,
    y: Tensor,
    kind: str,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> None:
    operators = VLLM.find("_custom_ops:torch.ops._C")
    halves = kernelgate.untimed(lambda: torch.cat([gate, up], 1))
    if limit is None:
        getattr(operators, f"{kind}_and_mul")(y, halves)
    else:
        operators.silu_and_mul_with_clamp(y, halves, limit, alpha, beta)


def _routing(ids: Tensor, w1: Tensor) -> dict[str, Any]:
    """An id of -1 becomes an expert of another rank."""
    if ids.min() >= 0:
        return {"routing": {"topk_ids": ids}}
    local = torch.tensor([*range(len(w1)), -1], dtype=ids.dtype, device=ids.device)
    chosen = ids.where(ids >= 0, len(w1))
    return {"routing": {"topk_ids": chosen, "global_num_experts": len(local), "expert_map": local}}


def _declare_experts(name: str, profile: str) -> None:
    def takes(
        x: Tensor, w1: Tensor, w2: Tensor, limit: float | None, alpha: float, beta: float
    ) -> bool:
        require((limit, alpha, beta) == (None, 1, 0), "its gate is plain")
        require(x.itemsize == 2, "in float32 its products are TF32")
        if profile == "fp8":
            require(w1.dtype == torch.float8_e4m3fn, "its weights are e4m3")
            return require(not any(n % 128 for n in w2.shape[1:]), "it quantizes whole groups")
        return require(w1.dtype == x.dtype, "its weights have 16 bits")

    def experts(
        x: Tensor,
        w1: Tensor,
        w2: Tensor,
        weights: Tensor,
        routing: Any,
        b1: Tensor | None = None,
        b2: Tensor | None = None,
        w1_scale: Tensor | None = None,
        w2_scale: Tensor | None = None,
    ) -> Tensor:
        kind, more = "biased_moe_quant_config", dict[str, Any]()
        if w1_scale is not None:
            kind = "fp8_w8a8_moe_quant_config"
            more = {"w1_scale": w1_scale, "w2_scale": w2_scale, "block_shape": [128, 128]}
        config = VLLM.call(f"{_FUSED_MOE}.config:{kind}", w1_bias=b1, w2_bias=b2, **more)
        entry = f"{_FUSED_MOE}.fused_moe:fused_experts"
        return VLLM.call(entry, x, w1, w2, weights, quant_config=config, **routing)

    experts.__name__ = name
    kernelgate.kernel("moe", arrays="torch", profile=profile, takes=takes, plan=_routing)(experts)


_declare_experts("fused_experts", "half")
_declare_experts("fused_experts_fp8", "fp8")

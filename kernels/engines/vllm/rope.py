"""vLLM's tables for RoPE, and its rotation in PyTorch, which it compiles by default."""

from functools import lru_cache
from math import ceil
from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from .._rope import by_pair, each_turned
from . import VLLM

_ROTARY = "model_executor.layers.rotary_embedding"


@kernelgate.kernel("rope_apply", arrays="torch", profile="half")
def native_apply(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mode: str = "half", layout: str = "BSND"
) -> dict[str, Tensor]:
    apply, tables = VLLM.find(f"{_ROTARY}.common:ApplyRotaryEmb.forward_static"), by_pair(cos, sin)
    return each_turned(lambda x: apply(x, *tables, is_neox_style=mode == "half"), q, k, layout)


@lru_cache(maxsize=1)
def _embedding(
    dtype: torch.dtype, width: int, context: int, is_neox: bool, **parameters: Any
) -> Any:
    VLLM.find(f"{_ROTARY}:_ROPE_DICT").clear()  # it would keep each case's tables
    config = VLLM.find("config")
    with config.set_current_vllm_config(
        config.VllmConfig(device_config=config.DeviceConfig("cpu"))
    ):
        return VLLM.call(f"{_ROTARY}:get_rope", width, context, is_neox, parameters, dtype)


def planned_embedding(
    q: Tensor,
    positions: Tensor,
    theta: float,
    mode: str = "half",
    rotary_dim: int | None = None,
    scaling: dict[str, Any] | None = None,
) -> dict[str, Any]:
    parameters = {"rope_theta": theta, "rope_dim": rotary_dim, **(scaling or {})}
    context = 1 << int(positions.max()).bit_length()
    if parameters.get("rope_type") == "linear":  # its tables are that much longer
        context = ceil(context / parameters["factor"])
    embedding = _embedding(q.dtype, q.shape[3], context, mode == "half", **parameters)
    return {"embedding": embedding.to(q.device), "indices": positions.long()}


def takes_positions(positions: Tensor, scaling: dict[str, Any] | None) -> bool:
    if not scaling or scaling["rope_type"] != "yarn":
        return True
    context = scaling["original_max_position_embeddings"] * scaling["factor"]
    return require(positions.max() < context, "YaRN's tables end with the stretched context")


@kernelgate.kernel(
    "rope", arrays="torch", profile="half", takes=takes_positions, plan=planned_embedding
)
def native(
    q: Tensor, k: Tensor, indices: Tensor, embedding: Any, layout: str = "BSND"
) -> dict[str, Tensor]:
    def turn(x: Tensor) -> Tensor:
        return embedding.forward_native(indices, x.contiguous())[0]

    return each_turned(turn, q, k, layout)

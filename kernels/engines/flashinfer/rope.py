"""FlashInfer's RoPE, from positions and from finished tables."""

from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._domains import has_16_bits
from .._engine import require
from .._rope import by_pair, laid_out
from . import call


def _named(outs: list[Tensor], layout: str) -> dict[str, Tensor]:
    q_out, k_out = (laid_out(x, "BSND", layout) for x in outs)
    return {"q_out": q_out, "k_out": k_out}


def _rope_takes(q: Tensor, scaling: dict[str, Any] | None) -> bool:
    require(not scaling or scaling["rope_type"] != "yarn", "YaRN needs finished tables")
    return require(q.shape[3] in (64, 128, 256, 512), "D is 64 to 512") and has_16_bits(q)


@kernelgate.kernel("rope", arrays="torch", profile="fast", takes=_rope_takes)
def rope_pos_ids(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    theta: float,
    mode: str = "half",
    layout: str = "BSND",
    rotary_dim: int | None = None,
    scaling: dict[str, Any] | None = None,
) -> dict[str, Tensor]:
    entry, more = "rope:apply_rope_pos_ids", {"rope_scale": scaling["factor"] if scaling else 1}
    if scaling and scaling["rope_type"] == "llama3":
        entry = "rope:apply_llama31_rope_pos_ids"
        more |= {name: scaling[name] for name in ("low_freq_factor", "high_freq_factor")}
        more["old_context_len"] = scaling["original_max_position_embeddings"]
    tokens = (laid_out(x, layout, "BSND").flatten(0, 1) for x in (q, k))
    outs = call(
        entry, *tokens, positions.flatten(), rotary_dim, mode != "half", rope_theta=theta, **more
    )
    return _named([x.unflatten(0, positions.shape) for x in outs], layout)


@kernelgate.kernel("rope_apply", arrays="torch", takes=lambda q: has_16_bits(q))
def cos_sin_cache(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mode: str = "half", layout: str = "BSND"
) -> dict[str, Tensor]:
    q, k = (laid_out(x, layout, "BSND") for x in (q, k))
    positions = kernelgate.untimed(lambda: torch.arange(len(cos), device=q.device).repeat(len(q)))
    tables = kernelgate.untimed(lambda: torch.cat(by_pair(cos, sin), 1).float())
    outs = call(
        "rope:apply_rope_with_cos_sin_cache",
        *(positions, *(x.flatten(2).flatten(0, 1).contiguous() for x in (q, k)), q.shape[3]),
        *(tables, mode == "half"),
    )
    return _named([out.view_as(x) for out, x in zip(outs, (q, k), strict=True)], layout)

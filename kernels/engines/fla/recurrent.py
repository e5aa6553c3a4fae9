"""The gated delta rule and the causal convolution.

It takes a state for each sequence, so the states are gathered from their slots and put back.
"""

from functools import partial

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from .._states import in_chunks, is_decode, states_by_sequence
from . import FLA

_planned = in_chunks(partial(FLA.call, "ops.utils:prepare_chunk_indices"))


def _declare_delta_rule(form: str, profile: str) -> None:
    def takes(q: Tensor, v: Tensor) -> bool:
        require(form != "chunk" or q.itemsize == 2, "in float32 its products are TF32")
        return require(len(q) and q.shape[2] <= 256, "it has a token, and Dk up to 256")

    def delta_rule(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor,
        cu_seqlens: Tensor,
        sources: Tensor,
        real: Tensor,
        targets: Tensor,
        chunk_indices: Tensor,
        scale: float,
        l2norm: bool = False,
    ) -> dict[str, Tensor]:
        out, last = FLA.call(
            f"ops.gated_delta_rule:{form}_gated_delta_rule",
            *(q[None], k[None], v[None]),
            g=g[None],
            beta=beta[None],
            scale=scale,
            initial_state=kernelgate.untimed(lambda: state[sources]),
            output_final_state=True,
            use_qk_l2norm_in_kernel=l2norm,
            cu_seqlens=cu_seqlens,
            **({"chunk_indices": chunk_indices} if form == "chunk" else {}),
        )
        kernelgate.untimed(lambda: state.index_copy_(0, targets, last[real]))
        return {"out": out[0]}

    delta_rule.__name__ = form
    kernelgate.kernel(
        "gated_delta_rule", arrays="torch", profile=profile, takes=takes, plan=_planned
    )(delta_rule)


_declare_delta_rule("chunk", "chunked")
_declare_delta_rule("fused_recurrent", "f32")


@kernelgate.kernel("causal_conv1d", arrays="torch", takes=lambda x: len(x) > 0, plan=_planned)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    sources: Tensor,
    real: Tensor,
    targets: Tensor,
    chunk_indices: Tensor,
    silu: bool,
    bias: Tensor | None = None,
) -> dict[str, Tensor]:
    """Its state has W inputs, of which the oldest is never read."""
    y, last = FLA.call(
        "modules.causal_conv1d:causal_conv1d",
        *(x[None], weight, bias),
        initial_state=kernelgate.untimed(lambda: torch.nn.functional.pad(state[sources], (1, 0))),
        output_final_state=True,
        activation="silu" if silu else None,
        cu_seqlens=cu_seqlens,
        chunk_indices=chunk_indices,
    )
    kernelgate.untimed(lambda: state.index_copy_(0, targets, last[real, :, 1:]))
    return {"y": y[0]}


@kernelgate.kernel("causal_conv1d", arrays="torch", takes=is_decode, plan=states_by_sequence)
def causal_conv1d_update(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    sources: Tensor,
    real: Tensor,
    targets: Tensor,
    silu: bool,
    bias: Tensor | None = None,
) -> dict[str, Tensor]:
    cache = kernelgate.untimed(lambda: torch.nn.functional.pad(state[sources], (1, 0)))
    entry = "modules.causal_conv1d.ops:causal_conv1d_update"
    y, last = FLA.call(entry, x, cache, None, weight, bias, "silu" if silu else None)
    kernelgate.untimed(lambda: state.index_copy_(0, targets, last[real, :, 1:]))
    return {"y": y}

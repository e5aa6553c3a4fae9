"""Each back end of `scaled_dot_product_attention`, and the flash kernel for ragged batches."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernelgate

from .._engine import require
from .._sequences import Run, runs_of

_MOST_SCORES = 1 << 30 if torch.cuda.is_available() else 1 << 27


def fits_in_memory(q: Tensor, runs: Sequence[Run]) -> bool:
    """For a kernel that stores its scores, and repeats the KV heads of a group."""
    repeated = max(run.count * run.keys for run in runs) * q.shape[1] * q.shape[2]
    require(not q.is_cpu or repeated <= _MOST_SCORES, "its copies of K and V would be too large")
    scores = max(run.count * run.queries * run.keys for run in runs) * q.shape[1]
    return require(scores <= _MOST_SCORES, f"it stores its scores, here over {_MOST_SCORES:,}")


def joined(outs: Sequence[Tensor]) -> Tensor:
    """Of each run's [count, queries, heads, Dv]. One run is not copied."""
    rows = [out.flatten(0, 1) for out in outs]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def _seen(run: Run, causal: bool, window: int | None, masked: bool, like: Tensor) -> Tensor | bool:
    """`is_causal` where that says it all: it aligns to the top left, and excludes a mask."""
    if not (masked or (window and window < run.keys)):
        if not causal or run.queries == 1:
            return False
        if run.queries == run.keys:
            return True
    return torch.from_numpy(run.seen(causal, window)).to(like.device)


def _planned(
    q: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    causal: bool,
    window: int | None = None,
    mask: Tensor | None = None,
) -> dict[str, Any]:
    runs = runs_of(q_offsets, kv_offsets)
    return {"runs": [(run, _seen(run, causal, window, mask is not None, q)) for run in runs]}


def _arguments(
    backend: SDPBackend, run: Run, seen: Tensor | bool, qkv: Sequence[Tensor], mask: Tensor | None
) -> dict[str, Any]:
    query, key, value = run.split(*qkv)
    group = query.shape[1] // key.shape[1]
    if backend == SDPBackend.EFFICIENT_ATTENTION and group > 1:  # it has no groups
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    tensors = {"query": query, "key": key, "value": value}
    tensors["enable_gqa"] = key.shape[1] != query.shape[1]
    if isinstance(seen, bool):
        return tensors | {"is_causal": seen}
    return tensors | {"attn_mask": seen if mask is None else mask.masked_fill(~seen, -torch.inf)}


def _declare(name: str, backend: SDPBackend, profile: str) -> None:
    def chosen(run: Run) -> Any:
        return sdpa_kernel(backend if run.keys else SDPBackend.MATH)  # no other takes zero keys

    def takes(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_offsets: Tensor,
        kv_offsets: Tensor,
        causal: bool,
        window: int | None,
        mask: Tensor | None,
        sinks: Tensor | None,
        softcap: float | None,
    ) -> bool:
        require(sinks is None and not softcap, "it has no sinks and no softcap")
        if backend == SDPBackend.MATH:
            return fits_in_memory(q, runs_of(q_offsets, kv_offsets))
        for run, seen in _planned(q, q_offsets, kv_offsets, causal, window, mask)["runs"]:
            with chosen(run), warnings.catch_warnings(action="ignore"):
                try:
                    torch._fused_sdp_choice(**_arguments(backend, run, seen, (q, k, v), mask))
                except RuntimeError as error:
                    raise kernelgate.Unsupported("PyTorch declines this back end") from error
        return True

    def attention(
        q: Tensor, k: Tensor, v: Tensor, runs: Any, scale: float, mask: Tensor | None = None
    ) -> Tensor:
        outs = []
        for run, seen in runs:
            arguments = _arguments(backend, run, seen, (q, k, v), mask)
            with chosen(run):
                out = torch.nn.functional.scaled_dot_product_attention(**arguments, scale=scale)
            outs.append(out.transpose(1, 2))
        return joined(outs)

    attention.__name__ = name
    kernelgate.kernel("attention", arrays="torch", profile=profile, takes=takes, plan=_planned)(
        attention
    )


def longest(offsets: Tensor) -> int:
    return int(offsets.diff().max())


def _varlen_takes(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, sinks: Any, softcap: float | None
) -> bool:
    require(sinks is None and mask is None and not softcap, "it has no sinks, mask or softcap")
    require(q.itemsize == 2 and q.shape[2] == v.shape[2] <= 256, "16 bits, and D = Dv up to 256")
    return require(len(q) and len(k), "a batch has a query and a key")


def flash_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    lengths: tuple[int, int],
    scale: float,
    causal: bool,
    window: int | None = None,
) -> dict[str, Tensor]:
    """The operator behind `torch.nn.attention.varlen` and nested tensors."""
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, q_offsets, kv_offsets, *lengths, 0.0, causal, False, scale=scale, **sides
    )
    return {"out": out, "lse": lse.T}


_declare("flash", SDPBackend.FLASH_ATTENTION, "flash")
_declare("math", SDPBackend.MATH, "f32")
if torch.cuda.is_available():
    _declare("cudnn", SDPBackend.CUDNN_ATTENTION, "flash")
    _declare("efficient", SDPBackend.EFFICIENT_ATTENTION, "flash")
    kernelgate.kernel(
        "attention",
        arrays="torch",
        takes=_varlen_takes,
        plan=lambda q_offsets, kv_offsets: {"lengths": (longest(q_offsets), longest(kv_offsets))},
    )(flash_varlen)

"""attention, paged_attention and mla: softmax(scale · q·k) · v, for a ragged batch of sequences.

A sequence's query i stands at p = i + kv_len - q_len. A row that sees no key has out 0, and its
lse is its sink, or else an infinity of either sign.

flash:    float32 scores and sums. Probabilities, split outputs, q · scale and a dequantized cache
          may have q's type, and tensor cores may truncate.
f32:      float32 throughout.
half:     every step may be rounded to q's type.
f16_sums: as flash, but the operands and the running sums of values are f16, whatever q's type.
"""

from functools import partial
from typing import Any

from ...define.axes import index, offsets, tensor
from ...define.operation import Operation, operation
from . import bounds, cases, models, shapes
from .append import CACHES
from .reference import attend

_QUERIES: dict[str, Any] = {
    "q": "queries heads channels",
    "q_offsets": offsets("sequences", of="queries"),
    "out": "queries heads value_channels",
    "lse": tensor("queries heads", "f32", optional=True),
}
_PAGES: dict[str, Any] = {
    "kv_lens": tensor("sequences", "i32"),
    "page_table": index("sequences entries", into="pages"),
}


@operation(
    **_QUERIES,
    k="keys kv_heads channels",
    v="keys kv_heads value_channels",
    kv_offsets=offsets("sequences", of="keys"),
    sinks=tensor("heads", "f32"),
    mask="queries keys",
)
def attention(
    q: Any, k: Any, v: Any, q_offsets: Any, kv_offsets: Any, sinks: Any = None, mask: Any = None,
    *, scale: float, causal: bool, window: int | None = None, softcap: float | None = None,
) -> Any:  # fmt: skip
    return attend(locals())


@operation(
    **_QUERIES,
    **_PAGES,
    k_cache="pages slots kv_heads channels",
    v_cache="pages slots kv_heads value_channels",
    sinks=tensor("heads", "f32"),
    k_scale=tensor("1", "f32"),
    v_scale=tensor("1", "f32"),
)
def paged_attention(
    q: Any, k_cache: Any, v_cache: Any, q_offsets: Any, kv_lens: Any, page_table: Any,
    sinks: Any = None, k_scale: Any = None, v_scale: Any = None,
    *, scale: float, window: int | None = None, softcap: float | None = None,
) -> Any:  # fmt: skip
    return attend(locals())


@operation(**_QUERIES, **_PAGES, cache="pages slots channels")
def mla(
    q: Any, cache: Any, q_offsets: Any, kv_lens: Any, page_table: Any,
    *, scale: float, value_dim: int,
) -> Any:  # fmt: skip
    return attend(locals())


def _whole(one: Operation, at_shape: Any) -> Operation:
    return one.using(
        family="attention",
        profiles=["flash", "f32", "half", "f16_sums"],
        expect_all=bounds.expect,
        cases=partial(cases.defaults, one.name),
        at_shape=at_shape,
        variants=models.variants(),
        mistakes=models.mistakes(one.name),
    )


OPERATIONS = [
    _whole(attention, shapes.ragged_at),
    _whole(paged_attention, shapes.paged_at).using(**CACHES),
    _whole(mla, shapes.latent_at),
]

"""FlashInfer, which compiles each kernel on first use: gate run vectors --impl flashinfer"""

from collections.abc import Callable
from typing import Any

import kernelgate

from .._devices import need_gpu
from .._engine import Engine

FLASHINFER = Engine("flashinfer", "flashinfer-python==0.7.*")
notes, refuse_if_changed = FLASHINFER.notes, FLASHINFER.refuse_if_changed
FLASHINFER.check_installed()
need_gpu()
FLASHINFER.find()

_WHOLE_VECTORS = "it turns whole vectors of 8, whatever rotary_dim is"
_FEW_CUT = "a token that is cut*\n[1-9] of *,??? elements out"
_ALL_CUT = "a token that is cut*everywhere\n*that repeats the case's"
_ALL_DROPPED = "must be kept*got 0;*a batch of 6?,??? that repeats the case's"
_MANY_ROWS = "past 65,535 rows top_p_renorm_probs gives zeros"
_ALL_HEADS = "it has all heads of a token in one block, of at most 1,024 threads"
FINDINGS = [
    ("renorm*", "*", "CUDA error: invalid argument", _MANY_ROWS),
    ("renorm", "*", "the output is all zeros", _MANY_ROWS),
    ("renorm", "*", _ALL_DROPPED, _MANY_ROWS),
    ("renorm_then_min_p", "*", _ALL_CUT, _MANY_ROWS),
    ("renorm_then_min_p", "*", _FEW_CUT, "at min_p 0 it may draw a probability of 0"),
    ("rope_pos_ids", "rope/*/rotary-62/*", "", _WHOLE_VECTORS),
    ("rope_pos_ids", "rope/*/rotary-2/*", "", _WHOLE_VECTORS),
    ("rope_pos_ids", "*", "misaligned address", _WHOLE_VECTORS),
    ("renorm*", "*", "needs more than 2^31", "top_p_renorm_probs finds a row by a 32-bit offset"),
    ("fused_topk_*", "*", "repeated id", "it repeats an id when fewer than k keys are finite"),
    ("fused_topk_*", "*", "wrong group", "it ignores the groups after the eighth"),
    ("fused_topk_*", "*/groups-6-of-8/*", "wrong choice", "it keeps at most 4 groups"),
    ("merge_states", "*", "MergeStates kernel launch failed: invalid", _ALL_HEADS),
    ("append", "*", "AppendPagedKVCache failed with error: invalid", _ALL_HEADS),
    ("fused_add_*", "*", "RMSNorm failed with error code invalid", "a row must fit shared memory"),
    ("layernorm", "*x24[345]??-*", "", "it is not launched for rows of just under 48 KiB"),
]

_REFUSED_PLAN = "mla._batch_mla._backends._capabilities:_BackendPlanUnsupportedError"


def call(entry: str | Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    try:
        return FLASHINFER.call(entry, *arguments, **named)
    except FLASHINFER.find("jit.core:MissingJITCacheError") as error:
        raise kernelgate.Unsupported("not compiled, and FLASHINFER_DISABLE_JIT is set") from error
    except FLASHINFER.find(_REFUSED_PLAN) as error:
        raise kernelgate.Unsupported("its planner refuses these lengths") from error
    except RuntimeError as error:
        if "Buffer overflow when allocating memory" in str(error):
            raise kernelgate.Unsupported("the plan does not fit its workspace") from error
        raise


from . import attention, cache, rope, router, rows, sampling  # noqa: E402, F401

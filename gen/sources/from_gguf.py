"""`gate gen --gguf`: matvec and dequantize on rows of one tensor of each type and shape, and the
model's other kernels from its metadata.
"""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from kernelgate import ggml
from kernelgate.dtypes import F32, U8
from kernelgate.errors import GateError
from kernelgate.fileformat import MAX_REPEATED_BYTES
from kernelgate.terminal import count, say

from ..define.geometry import require
from ..define.operation import Arrays, Draft
from ..formats import gguf
from ..ops.matvec import cases as matvec_cases
from ..ops.quant import dequantize
from .from_config import covered, table
from .gguf_config import config_of
from .gguf_header import Tensor, header_of
from .source import Source, and_others, labelled, ranked, reading, with_weights

SURVEYED = 1 << 24  # values of a tensor that are read, to choose rows from
RUNS = 32  # of neighbouring rows, which a disk reads quickly
WIDEST = 1 << 19  # so that each run has a row
_KINDS = (("model", 1), ("model", 8), ("model", 64), ("outliers", 3), ("one-hot", 11))
_QTYPES = {qtype.upper(): qtype for qtype in dequantize.QTYPES}


def _survey(t: Tensor, qtype: str) -> np.ndarray:
    """The bytes of all its rows, or of runs from the first row to the last expert's last."""
    rows, cols = math.prod(t.shape[:-1]), t.shape[-1]
    row_bytes = gguf.row_bytes(qtype, cols)
    runs, length = (1, rows) if rows * cols <= SURVEYED else (RUNS, SURVEYED // RUNS // cols)
    starts = [(rows - length) * run // (RUNS - 1) for run in range(runs)]
    with reading(t.path):
        read = [
            np.fromfile(t.path, U8, length * row_bytes, offset=t.offset + start * row_bytes)
            for start in starts
        ]
    return np.concatenate(read).reshape(-1, row_bytes)


def _drafts(t: Tensor) -> tuple[list[Draft], list[str]]:
    """A tensor's cases, and remarks on them."""
    qtype = _QTYPES[t.type_name]
    q = _survey(t, qtype)
    with np.errstate(all="ignore"):
        order, peak = ranked(ggml.decode(q, qtype), 2.0**60)
    remarks = []
    if unusable := len(q) - len(order):
        remarks.append(f"{count(unusable, 'row')} left out for NaN, infinite or extreme values")
    if not order.size:
        return [], remarks
    if not peak:
        remarks.append("every row that was read is zeros")
    cols = t.shape[-1]
    rows = min(t.shape[-2], MAX_REPEATED_BYTES // 4 // max(cols, 64))
    if rows < t.shape[-2]:
        remarks.append(f"cut to {rows:,} rows, the most that a case holds")
    most, _ = matvec_cases.stored(rows, cols, 1)
    ranks = np.argsort(order[:most])
    kept = q[order[:most][ranks]]  # in the tensor's order

    def first(number: int) -> np.ndarray:
        return np.resize(kept[ranks < number], (number, q.shape[1]))

    def as_w(random: Arrays) -> Arrays:
        chosen = first(len(random["w"]))
        return {"w": chosen.view(F32) if qtype == "f32" else chosen}

    whole = dequantize.draft(qtype, "model", rows, cols)
    drafts = [with_weights(whole, t.name, lambda _: {"q": first(most)})]
    if qtype not in matvec_cases.QTYPES:
        remarks.append(f"dequantize only: matvec takes no {qtype}")
    else:
        profiles = None if peak <= 65504 else ["f32"]
        for kind, n in _KINDS:
            draft = replace(matvec_cases.draft(kind, qtype, rows, cols, n), profiles=profiles)
            drafts.append(with_weights(draft, t.name, as_w))
    experts = f"-{t.shape[0]}-experts" if len(t.shape) == 3 else ""
    return labelled(drafts, f"gguf{experts}"), remarks


def _why_not(t: Tensor) -> str | None:
    if len(t.shape) not in (2, 3) or 0 in t.shape:
        return "neither a matrix nor a stack of them"
    if t.type_name not in _QTYPES:
        return f"no operation takes {t.type_name}"
    return f"rows of over {WIDEST:,} values" if t.shape[-1] > WIDEST else None


def read(path: Path) -> Source:
    tensors, metadata = header_of(path)
    say(f"{path}: {count(len(tensors), 'tensor')}")
    drafts, alike = [], defaultdict(list)
    for tensor in tensors:
        alike[tensor.type_name, tensor.shape].append(tensor)
    for tensor, *others in alike.values():
        names = and_others([one.name for one in (tensor, *others)])
        line = f"{tensor.type_name:8}{'x'.join(map(str, tensor.shape)):16} {names}"
        reason = _why_not(tensor)
        found, remarks = ([], [reason]) if reason else _drafts(tensor)
        say("; ".join([f"  {'read' if found else 'left out':10}{line}", *remarks]))
        drafts += found
    try:
        config = config_of(metadata, tensors)
        kernels = covered(config, with_projections=False)
        say(*table(config, kernels))
        drafts += [draft for one in kernels for draft in one.drafts]
    except GateError as error:
        say(f"  left out  the model's other kernels: {error}")
    require(drafts, f"{path}: nothing to test: it has no matrix that matvec or dequantize takes")
    return Source({"gguf": path.name}, drafts)

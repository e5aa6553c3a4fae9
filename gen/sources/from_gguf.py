"""`gate gen --gguf`: matvec and dequantize on rows of one tensor of each type and shape."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from kernelgate import ggml
from kernelgate.dtypes import F32, U8
from kernelgate.errors import GateError
from kernelgate.fileformat import MAX_REPEATED_BYTES
from kernelgate.gen import dequantize, matvec_cases
from kernelgate.gen.geometry import require
from kernelgate.gen.operation import Arrays, Draft
from kernelgate.gen.sources.source import Source, labelled, notable_first, reading, with_weights
from kernelgate.terminal import count, say

SURVEYED = 1 << 24  # values of a tensor that are read, to choose rows from
RUNS = 32  # of neighbouring rows, which a disk reads quickly
WIDEST = 1 << 19  # so that each run has a row
_KINDS = (("model", 1), ("model", 8), ("model", 64), ("outliers", 3), ("one-hot", 11))
_QTYPES = {qtype.upper(): qtype for qtype in dequantize.QTYPES}


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    name: str
    qtype: str
    shape: tuple[int, ...]  # [rows, cols], or [experts, rows, cols]


def _read_part(path: Path) -> tuple[list[Tensor], int]:
    """A file's tensors, and the number of files that its model is split into."""
    with reading(path) as head:
        require(head.startswith(b"GGUF"), "not a GGUF file")
        try:
            reader = gguf.GGUFReader(path)
            split = reader.get_field(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
            files = int(split.contents()) if split else 1
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            if "GGMLQuantizationType" in str(error):
                raise GateError(
                    f"a tensor's type is unknown to the gguf package: {error}"
                ) from error
            raise GateError(f"truncated or damaged: {error}") from error
        require(reader.endianess == gguf.GGUFEndian.LITTLE, "big-endian files are not supported")
    return [
        Tensor(
            path,
            t.data_offset,
            t.name,
            _QTYPES.get(t.tensor_type.name, t.tensor_type.name.lower()),
            tuple(reversed(t.shape.tolist())),
        )
        for t in reader.tensors
    ], files


def tensors_of(path: Path) -> list[Tensor]:
    """Any file of a split model stands for them all."""
    tensors, files = _read_part(path)
    if files <= 1:
        return tensors
    named = re.fullmatch(rf"(.*)-\d{{5}}-of-{files:05}\.gguf", path.name, re.DOTALL)
    if not named:
        raise GateError(
            f"{path}: one of {files} files, but not named like X-00001-of-{files:05}.gguf"
        )
    parts = [path.with_name(f"{named[1]}-{n + 1:05}-of-{files:05}.gguf") for n in range(files)]
    return [t for part in parts for t in (tensors if part == path else _read_part(part)[0])]


def _survey(t: Tensor) -> np.ndarray:
    """The bytes of all its rows, or of runs from the first row to the last expert's last."""
    rows, cols = math.prod(t.shape[:-1]), t.shape[-1]
    values, size = ggml.block_shape(t.qtype)
    row_bytes = cols // values * size
    runs, length = (1, rows) if rows * cols <= SURVEYED else (RUNS, SURVEYED // RUNS // cols)
    starts = [(rows - length) * run // (RUNS - 1) for run in range(runs)]
    with reading(t.path):
        read = [
            np.fromfile(t.path, U8, length * row_bytes, offset=t.offset + start * row_bytes)
            for start in starts
        ]
    return np.concatenate(read).reshape(-1, row_bytes)


@np.errstate(all="ignore")
def _rank(q: np.ndarray, qtype: str) -> tuple[np.ndarray, float]:
    """The rows that every right kernel can take, the most notable first, and their peak."""
    w = ggml.decode(q, qtype)
    sizes = np.abs(w)
    peak, least = sizes.max(axis=1), sizes.min(axis=1, initial=np.inf, where=sizes != 0)
    # Products stay normal float32 numbers, which no kernel flushes. A NaN fails both tests.
    usable = np.flatnonzero((peak < 2.0**60) & (least > 2.0**-100))
    if not usable.size:
        return usable, 0.0
    zeros, positive = np.count_nonzero(w == 0, axis=1), np.count_nonzero(w > 0, axis=1)
    one_sided = np.abs(2 * positive + zeros - w.shape[1])
    faintest = -np.where(peak == 0, np.inf, peak)
    scores = peak, faintest, -least, peak / least, zeros, one_sided
    return usable[notable_first([score[usable] for score in scores])], float(peak[usable].max())


def _drafts(t: Tensor) -> tuple[list[Draft], list[str]]:
    """A tensor's cases, and remarks on them."""
    q = _survey(t)
    order, peak = _rank(q, t.qtype)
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
        return {"w": chosen.view(F32) if t.qtype == "f32" else chosen}

    whole = dequantize.model_draft(t.qtype, rows, cols)
    drafts = [with_weights(whole, t.name, lambda _: {"q": first(most)})]
    if t.qtype not in matvec_cases.QTYPES:
        remarks.append(f"dequantize only: matvec takes no {t.qtype}")
    else:
        profiles = None if peak <= 65504 else ["f32"]
        for kind, n in _KINDS:
            draft = replace(matvec_cases.draft(kind, t.qtype, rows, cols, n), profiles=profiles)
            drafts.append(with_weights(draft, t.name, as_w))
    experts = f"-{t.shape[0]}-experts" if len(t.shape) == 3 else ""
    return labelled(drafts, f"gguf{experts}"), remarks


def _why_not(t: Tensor) -> str | None:
    if len(t.shape) not in (2, 3) or 0 in t.shape:
        return "neither a matrix nor a stack of them"
    if t.qtype not in dequantize.QTYPES:
        return f"no operation takes {t.qtype}"
    return f"rows of over {WIDEST:,} values" if t.shape[-1] > WIDEST else None


def _grouped(tensors: list[Tensor]) -> Iterator[tuple[Tensor, str]]:
    """The first tensor of each type and shape, and a line that describes it."""
    alike = Counter((t.qtype, t.shape) for t in tensors)
    for t in tensors:
        if number := alike.pop((t.qtype, t.shape), 0):
            others = f" and {number - 1:,} like it" if number > 1 else ""
            yield t, f"{t.qtype:8}{'x'.join(map(str, t.shape)):16} {t.name}{others}"


def read(path: Path) -> Source:
    tensors = tensors_of(path)
    say(f"{path}: {count(len(tensors), 'tensor')}")
    drafts = []
    for tensor, line in _grouped(tensors):
        reason = _why_not(tensor)
        found, remarks = ([], [reason]) if reason else _drafts(tensor)
        say("; ".join([f"  {'read' if found else 'left out':10}{line}", *remarks]))
        drafts += found
    require(drafts, f"{path}: nothing to test: it has no matrix that matvec or dequantize takes")
    return Source({"gguf": path.name}, drafts)

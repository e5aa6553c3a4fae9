"""act_vectors.bin, the file that existing HIP harnesses of the trellis layer read.

Little-endian: u32 magic, u32 case count; then for each case i32 bits, M, IC and OC, and the arrays
of `_arrays`. It knows only the codebook mcg, and profile e4m3.
"""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kernelgate.case import Case
from kernelgate.dtypes import BF16, F16, F32, U8, U32, bits_of
from kernelgate.entry import Entry
from kernelgate.errors import GateError
from kernelgate.fileformat import MAX_STORED_BYTES
from kernelgate.files import check_vector_target, replacing
from kernelgate.judge import worst_finding
from kernelgate.reader import VectorFile
from kernelgate.rules import Bounded
from kernelgate.terminal import count, progress, say
from kernelgate.tiled import Shape, Tiled, corner, repeats
from kernelgate.writer import write_vectors

from ..build import build_case
from ..define.geometry import checked, require
from ..define.operation import Arrays, Draft
from ..ops.act.act import OPERATION
from ..ops.act.rotate_quant import BLOCK
from ..ops.act.trellis_decode import LayerGeometry
from .source import reading

_MAGIC = 0xE5C7A003
_FILE_HEAD, _CASE_HEAD = struct.Struct("<II"), struct.Struct("<4i")
_PROFILE = "e4m3"
_LONGEST_PERIOD = 64  # in rows, or in blocks of columns
_MOST_WEIGHTS = 1 << 30  # that do not repeat. The bounds take some 20 bytes of memory for each

Sizes = tuple[int, int, int, int]  # bits, M, IC, OC


def _arrays(bits: int, m: int, ic: int, oc: int) -> dict[str, tuple[np.dtype, Shape]]:
    return {
        "code": (U32, (ic // 16, oc // 16, 8 * bits)),
        "x": (BF16, (m, ic)),
        "s_in": (F32, (ic,)),
        "rin": (F16, (ic,)),
        "rout": (F16, (oc,)),
        "s_out": (F32, (oc,)),
        "y": (F32, (m, oc)),
    }


def export_act_bin(selection: Sequence[tuple[VectorFile, Entry]], target: Path) -> None:
    left_out: Counter[str] = Counter()
    with replacing(target) as partial, partial.open("wb") as stream:
        stream.seek(_FILE_HEAD.size)
        with progress(str(target), len(selection)) as step:
            for vectors, entry in selection:
                case = vectors.read(entry)
                if reason := _why_not(case):
                    left_out[reason] += 1
                else:
                    _write_case(stream, case)
                step()
        reasons = ", ".join(f"{number} {reason}" for reason, number in left_out.items())
        if not (written := len(selection) - left_out.total()):
            raise GateError(f"{selection[0][0].path}: act-bin holds none of its cases: {reasons}")
        stream.seek(0)
        stream.write(_FILE_HEAD.pack(_MAGIC, written))
    say(f"{target}: {count(written, 'case')}, {target.stat().st_size / 1e6:.1f} MB")
    say(f"left out {count(left_out.total(), 'case')}" + f": {reasons}" * bool(reasons))


def _why_not(case: Case) -> str | None:
    if case.op != OPERATION.signature.name:
        return "of other operations"
    if case.params.get("codebook", "mcg") != "mcg":
        return "with another codebook than mcg"
    if case.params["bits"] not in (2, 3):
        return "with other than 2 or 3 bits"
    if _PROFILE not in case.rules:
        return f"not judged in profile {_PROFILE}"
    if not all(np.isfinite(tiled.tile).all() for tiled in _tensors(case).values()):
        return "with NaN or infinity"
    return None


def _tensors(case: Case) -> dict[str, Tiled]:
    (rule,) = case.rules[_PROFILE]
    assert isinstance(rule, Bounded)
    return {**case.tiles, "y": Tiled(rule.want.astype(F32), case.outputs["y"].shape)}


def _write_case(stream: BinaryIO, case: Case) -> None:
    tensors = _tensors(case)
    sizes = case.params["bits"], *tensors["x"].shape, tensors["y"].shape[1]
    stream.write(_CASE_HEAD.pack(*sizes))
    for name in _arrays(*sizes):
        stream.write(tensors[name].whole().view(U8).data)


def import_act_bin(source: Path, target: Path) -> int:
    """Return the exit status: 1 if a stored y disagrees with the reference."""
    check_vector_target(target, "gate import", [source])
    with reading(source), source.open("rb") as stream:
        index = _index(stream)
    disagreements = []

    def cases(step: Callable[[], None]) -> Iterator[Case]:
        for number, (offset, sizes) in enumerate(index):
            with reading(source), source.open("rb") as stream:
                stream.seek(offset)
                inputs = {name: _read(stream, *form) for name, form in _arrays(*sizes).items()}
                y = inputs.pop("y")
                case = _case(number, sizes, inputs)
            finding = worst_finding(case.rules[_PROFILE], case.outputs, {"y": Tiled(y, y.shape)})
            if not finding.passed:
                disagreements.append(f"{case.id}: the stored y disagrees: {finding}")
            yield case
            step()

    with progress(str(target), len(index)) as step:
        write_vectors(target, cases(step), {"imported from": source.name})
    summary = f"{len(disagreements)} with a stored y that disagrees with the reference"
    say(*disagreements, f"{target}: {count(len(index), 'case')}, {summary}")
    return 1 if disagreements else 0


def _index(stream: BinaryIO) -> list[tuple[int, Sizes]]:
    """Where each case's arrays start. Every size is checked before anything is allocated."""
    length = stream.seek(0, 2)

    def head(offset: int, form: struct.Struct, what: str) -> tuple[int, ...]:
        require(offset + form.size <= length, f"truncated: it ends at byte {length:,}, in {what}")
        stream.seek(offset)
        return form.unpack(stream.read(form.size))

    magic, cases = head(0, _FILE_HEAD, "its header")
    require(magic == _MAGIC, f"wrong magic number 0x{magic:08X}, want 0x{_MAGIC:08X}")
    most = length // _CASE_HEAD.size + 1
    require(0 < cases <= most, f"an absurd case count: {cases:,} in {length:,} bytes")
    index, offset = [], _FILE_HEAD.size
    for number in range(cases):
        bits, m, ic, oc = head(offset, _CASE_HEAD, f"the header of case {number} of {cases:,}")
        what = f"case {number} (bits {bits}, M {m}, IC {ic}, OC {oc})"
        nbytes = [math.prod(shape) * t.itemsize for t, shape in _arrays(bits, m, ic, oc).values()]
        try:
            checked(LayerGeometry, m=m, ic=ic, oc=oc, bits=bits)
            require(max(nbytes) <= MAX_STORED_BYTES, f"{max(nbytes):,} bytes an array")
        except GateError as error:
            raise GateError(f"{what} has an absurd size: {error}") from error
        index.append((offset + _CASE_HEAD.size, (bits, m, ic, oc)))
        offset += _CASE_HEAD.size + sum(nbytes)
        require(offset <= length, f"truncated: {what} ends at byte {offset:,} of {length:,}")
    require(offset == length, f"{count(length - offset, 'byte')} after its last case")
    return index


def _read(stream: BinaryIO, dtype: np.dtype, shape: Shape) -> np.ndarray:
    return np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def _case(number: int, sizes: Sizes, inputs: Arrays) -> Case:
    bits, m, ic, oc = sizes
    for name in "s_in", "rin", "rout", "s_out":
        require(np.isfinite(inputs[name]).all(), f"case {number} has NaN or infinity in {name}")
    tiles = _arrays(bits, *(tile := _tile(inputs)))
    require(ic * tile[2] <= _MOST_WEIGHTS, f"case {number} has over {_MOST_WEIGHTS:,} weights")
    draft = Draft(
        f"act/mcg-{bits}bit/imported/{number}-m{m}-{ic}x{oc}",
        "A case of an existing harness.",
        lambda _: {name: inputs[name][corner(tiles[name][1])].copy() for name in inputs},
        {"bits": bits},
        repeated={name: shape for name, (_, shape) in _arrays(*sizes).items()},
        profiles=[_PROFILE],
    )
    try:
        return build_case(OPERATION, draft, seed=0)
    except (GateError, AssertionError, MemoryError) as error:
        raise GateError(f"case {number} can be given no bounds: {error}") from error


def _tile(inputs: Arrays) -> tuple[int, int, int]:
    """M, IC and OC of the part that the rest repeats, as it does in an exported big case."""
    (m, ic), (oc,) = inputs["x"].shape, inputs["rout"].shape
    x, code, rout, s_out = (bits_of(inputs[name]) for name in ("x", "code", "rout", "s_out"))
    rows = (n for n in range(1, min(m, _LONGEST_PERIOD)) if repeats(x, (n, ic)))
    columns = (
        n
        for n in range(BLOCK, min(oc, _LONGEST_PERIOD * BLOCK), BLOCK)
        if repeats(rout, (n,)) and repeats(s_out, (n,)) and repeats(code, (len(code), n // 16))
    )
    return next(rows, m), ic, next(columns, oc)

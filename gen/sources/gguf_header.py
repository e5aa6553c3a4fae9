"""Lists the metadata and tensors of a GGUF model, whole or split, from its headers alone.

gguf's own reader maps the whole file, takes 15 s and 1 GB to unpack a large vocabulary, and refuses
a file for one tensor of a newer type.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from kernelgate.errors import GateError

from ..define.geometry import require
from .source import reading

_LONGEST_HEADER = 1 << 28
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by type id


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    name: str
    type_name: str  # as gguf spells it: Q4_K
    shape: tuple[int, ...]  # the last axis runs along a row


@dataclass
class _Cursor:
    data: mmap.mmap
    at: int = 0

    def take(self, form: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{form}", self.data, self.at)
        self.at += struct.calcsize(f"<{form}")
        return values

    def new_name(self, known: dict[str, Any]) -> str:
        (length,) = self.take("Q")
        require(length < 1 << 16, f"damaged: a name of {length:,} bytes")
        name: str = self.take(f"{length}s")[0].decode()
        require(name not in known, f"damaged: two entries are called {name!r}")
        return name

    def value(self, kind: int, count: int = 1) -> Any:
        """A single number or a short string. The rest are stepped over, and give None."""
        require(self.at + count <= len(self.data), "truncated or damaged in its header")
        if kind in _SCALARS and count == 1:
            return self.take(_SCALARS[kind])[0]
        if kind in _SCALARS:
            self.at += count * struct.calcsize(_SCALARS[kind])
        elif kind == _STRING and count == 1:
            (length,) = self.take("Q")
            self.at += length
            return (
                self.data[self.at - length : self.at].decode(errors="replace")
                if length <= 256
                else None
            )
        elif kind == _STRING:
            for _ in range(count):
                self.at += 8 + struct.unpack_from("<Q", self.data, self.at)[0]
        else:
            require(kind == _ARRAY, f"damaged: a value of unknown type {kind}")
            for _ in range(count):
                self.value(*self.take("IQ"))
        return None


def _parse(path: Path, header: _Cursor) -> tuple[list[Tensor], dict[str, Any]]:
    require(header.take("4s") == (b"GGUF",), "not a GGUF file")
    version, tensor_count, key_count = header.take("IQQ")
    require(version == 0 or version & 0xFFFF, "big-endian, which is unsupported")
    require(version in (2, 3), f"GGUF version {version}; only 2 and 3 are supported")
    numbers: dict[str, Any] = {}
    for _ in range(key_count):
        key = header.new_name(numbers)
        numbers[key] = header.value(*header.take("I"))
    listed: dict[str, tuple[int, ...]] = {}
    for _ in range(tensor_count):
        name, (rank,) = header.new_name(listed), header.take("I")
        require(rank <= 64, f"damaged: {name} has {rank:,} axes")
        listed[name] = header.take(f"{rank}QIQ")
    alignment = numbers.get("general.alignment", 32)
    require(alignment > 0 and alignment & alignment - 1 == 0, f"damaged: aligned to {alignment}")
    start, size, tensors = header.at + -header.at % alignment, path.stat().st_size, []
    for name, (*dims, type_id, offset) in listed.items():
        type_name = f"type {type_id}"
        if type_id in GGML_QUANT_SIZES:
            type_name, (values, each) = (
                GGMLQuantizationType(type_id).name,
                GGML_QUANT_SIZES[type_id],
            )
            require(not dims or dims[0] % values == 0, f"damaged: rows of {name} end mid-block")
            end = start + offset + math.prod(dims) // values * each
            require(end <= size, f"truncated: {name} ends at byte {end:,} of {size:,}")
        tensors.append(Tensor(path, start + offset, name, type_name, tuple(reversed(dims))))
    return tensors, numbers | {"split.count": int(numbers.get("split.count", 1))}


def _read_part(path: Path) -> tuple[list[Tensor], dict[str, Any]]:
    with reading(path), path.open("rb") as stream:
        length = min(path.stat().st_size, _LONGEST_HEADER)  # a whole model may exceed `ulimit -v`
        with mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(path, _Cursor(data))
            except (struct.error, ValueError, TypeError, OverflowError, RecursionError) as error:
                raise GateError(f"truncated or damaged in its header: {error}") from error


def header_of(path: Path) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors and the metadata. Any file of a split model stands for them all."""
    tensors, metadata = _read_part(path)
    if (files := metadata["split.count"]) <= 1:
        return tensors, metadata
    ending = f"-of-{files:05}.gguf"
    if not (named := re.fullmatch(rf"(.*)-\d{{5}}{re.escape(ending)}", path.name, re.DOTALL)):
        raise GateError(f"{path}: one of {files} files, but not named like MODEL-00001{ending}")
    parts = [_read_part(path.with_name(f"{named[1]}-{n + 1:05}{ending}")) for n in range(files)]
    return [tensor for own, _ in parts for tensor in own], parts[0][1]

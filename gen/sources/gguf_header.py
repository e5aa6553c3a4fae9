"""Lists the tensors of a GGUF model, whole or split, from its headers alone."""

import io
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

from kernelgate.errors import GateError

from ..define.geometry import require
from .source import reading

_LONGEST_HEADER = 1 << 28


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    name: str
    type_name: str  # as gguf spells it: Q4_K
    shape: tuple[int, ...]  # the last axis runs along a row


class _Head(io.FileIO):
    """NumPy maps a stream as far as `tell` reaches, and a whole model may exceed `ulimit -v`."""

    def tell(self) -> int:
        return min(super().tell(), _LONGEST_HEADER)


class _Header(gguf.GGUFReader):  # type: ignore[misc]
    def _get_field_parts(self, start: int, raw_type: int) -> tuple[int, Any, Any, Any]:
        """Steps over arrays: unpacking a large vocabulary takes 15 s and 1 GB."""
        if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(start, raw_type)
        item_type, length = struct.unpack_from("=IQ", self.data, start)
        end = start + 12
        if item_type == gguf.GGUFValueType.STRING:
            for _ in range(length):
                end += 8 + struct.unpack_from("=Q", self.data, end)[0]
        else:
            end += length * self.gguf_scalar_to_np[item_type]().itemsize
        return end - start, [], [], []

    def _build_tensors(self, start: int, fields: list[gguf.ReaderField]) -> None:
        """Their data is not mapped, and a type that gguf does not know is no fault of the file."""
        self.tensor_fields = fields


def _tensor(path: Path, start: int, field: gguf.ReaderField) -> Tensor:
    dims, (type_id,), (offset,) = (part.tolist() for part in field.parts[-3:])
    type_name = f"type {type_id}"
    if type_id in gguf.GGML_QUANT_SIZES:
        type_name = gguf.GGMLQuantizationType(type_id).name
        values, size = gguf.GGML_QUANT_SIZES[type_id]
        require(not dims or dims[0] % values == 0, f"damaged: rows of {field.name} end mid-block")
        end, found = start + offset + math.prod(dims) // values * size, path.stat().st_size
        require(end <= found, f"truncated: {field.name} ends at byte {end:,} of {found:,}")
    return Tensor(path, start + offset, field.name, type_name, tuple(reversed(dims)))


def _read_part(path: Path) -> tuple[list[Tensor], int]:
    """A file's tensors, and the number of files that its model is split into."""
    with reading(path), _Head(path) as stream:
        require(stream.read(4) == b"GGUF", "not a GGUF file")
        try:
            header = _Header(stream)
            require(header.endianess == gguf.GGUFEndian.LITTLE, "big-endian, which is unsupported")
            split = header.get_field(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
            tensors = [_tensor(path, int(header.data_offset), f) for f in header.tensor_fields]
            return tensors, int(split.contents()) if split else 1
        except (ValueError, LookupError, TypeError, OverflowError, struct.error) as error:
            raise GateError(f"truncated or damaged in its header: {error}") from error


def tensors_of(path: Path) -> list[Tensor]:
    """Any file of a split model stands for them all."""
    tensors, files = _read_part(path)
    if files <= 1:
        return tensors
    ending = f"-of-{files:05}.gguf"
    if not (named := re.fullmatch(rf"(.*)-\d{{5}}{re.escape(ending)}", path.name, re.DOTALL)):
        raise GateError(f"{path}: one of {files} files, but not named like MODEL-00001{ending}")
    parts = (path.with_name(f"{named[1]}-{n + 1:05}{ending}") for n in range(files))
    return [tensor for part in parts for tensor in _read_part(part)[0]]

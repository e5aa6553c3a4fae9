"""Finds the tensors of a safetensors checkpoint, and maps them on demand."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from kernelgate.dtypes import BF16, E4M3, E8M0
from kernelgate.errors import GateError

from ..define.geometry import require
from .source import json_object, reading

_TYPES = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"F16": "<f2", "F32": "<f4", "BF16": BF16, "F8_E4M3": E4M3, "F8_E8M0": E8M0},
}


class Unusable(Exception):
    """A layer that no operation can express. The message says why."""


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def mapped(self) -> np.ndarray:
        """Only the parts that are used get read. The library's own slices have no fp8 types."""
        with reading(self.path):
            dtype = np.dtype(_TYPES[self.dtype])  # type: ignore[call-overload]
            return np.asarray(np.memmap(self.path, dtype, "r", self.offset, self.shape))


def _shards(path: Path) -> list[Path]:
    """An index, a folder or any one shard stands for the whole checkpoint."""
    if path.is_dir():
        found = sorted(path.glob("[!.]*.safetensors.index.json")) or sorted(
            path.glob("[!.]*.safetensors")
        )
        require(found, f"{path}: no .safetensors files in this folder")
        return list(dict.fromkeys(shard for file in found for shard in _shards(file)))
    if path.suffix == ".json":
        with reading(path):
            listed = json_object(path).get("weight_map")
            if not isinstance(listed, dict):
                raise GateError("no index of safetensors files: it has no weight_map")
        return [path.parent / name for name in sorted(set(map(str, listed.values())))]
    if not (named := re.fullmatch(r"(.*)-(\d+)-of-(\d{1,6})\.safetensors", path.name, re.DOTALL)):
        return [path]
    stem, number, total = named.groups()
    if (index := path.with_name(f"{stem}.safetensors.index.json")).exists():
        return list(dict.fromkeys([*_shards(index), path]))
    require(int(total) < 10_000, f"{path}: named as one of {int(total):,} files, which is absurd")
    numbers = (f"{n + 1:0{len(number)}}" for n in range(int(total)))
    return [path.with_name(f"{stem}-{n}-of-{total}.safetensors") for n in numbers]


def _header(path: Path) -> dict[str, Stored]:
    with reading(path):
        try:
            with safe_open(path, "numpy") as file:  # which checks the header against the file
                names = file.offset_keys()
        except SafetensorError as error:
            raise GateError(f"truncated, or no safetensors file: {error}") from error
        except MemoryError as error:
            raise GateError("cannot map it; lift the limit on address space (ulimit -v)") from error
        with path.open("rb") as stream:
            entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
    return {
        name: Stored(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name in names
        for entry in [entries[name]]
    }


def contents_of(path: Path) -> dict[str, Stored]:
    contents: dict[str, Stored] = {}
    for shard in _shards(path):
        for name, stored in _header(shard).items():
            require(
                name not in contents, f"{shard}: {name} is in another file too; name one of them"
            )
            contents[name] = stored
    return contents

"""Writes a vector file, one case at a time."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from kernelgate import __version__, fileformat
from kernelgate.case import Case, Signature
from kernelgate.consistency import check_roles, check_values
from kernelgate.dtypes import TYPES, label
from kernelgate.entry import Entry
from kernelgate.errors import GateError
from kernelgate.files import replacing
from kernelgate.marks import Candidate, choose_marks, is_telling
from kernelgate.rules import Rule


def write_vectors(path: Path, cases: Iterable[Case], origin: Mapping[str, Any]) -> int:
    """Write the cases and return their count. `origin` records where they came from (the seed)."""
    with replacing(path) as partial:
        return write_in_place(partial, cases, origin)


def write_in_place(path: Path, cases: Iterable[Case], origin: Mapping[str, Any]) -> int:
    """For a temporary path, which the caller puts in its place."""
    # Through a Python file, a full disk is a plain OSError; HDF5's own driver fails to close.
    with (
        path.open("w+b") as stream,
        fileformat.with_small_cache(h5py.File(stream, "w", libver=("v108", "v108"))) as file,
    ):
        tensors = _Tensors(file.create_group("tensors"))
        signatures: dict[str, Signature] = {}
        entries: dict[str, dict[str, Any]] = {}
        candidates = []
        for case in cases:
            if signatures.setdefault(case.op, case.signature) != case.signature:
                raise GateError(f"two different operations are called {case.op}")
            record = _record(case, tensors)
            if case.id in entries:
                if entries[case.id] != record:
                    raise GateError(f"two different cases are called {case.id}")
                continue
            entries[case.id] = record
            entry = Entry.from_record(entries[case.id], tensors.index)
            try:
                check_roles(entry)
                check_values(entry, case.tiles)
            except ValueError as error:
                raise GateError(f"{path}: {error}") from error
            candidates.append(Candidate(entry, case.signature, is_telling(case)))
        for case_id, marks in choose_marks(candidates).items():
            entries[case_id]["marks"] = marks
        manifest = {
            "format_version": fileformat.VERSION,
            "generator": f"kernelgate {__version__}",
            "origin": origin,
            "operations": {op: asdict(signature) for op, signature in signatures.items()},
            "case_count": len(entries),
            "cases": list(entries.values()),
            "tensors": tensors.index,
        }
        text = np.frombuffer(json.dumps(manifest, allow_nan=False).encode(), np.uint8)
        file.create_dataset("manifest", data=text)
        file.attrs["format"] = np.bytes_(fileformat.FORMAT)
        file.attrs["format_version"] = np.int32(fileformat.VERSION)
        file.attrs["manifest_sha256"] = np.bytes_(fileformat.digest(text))
    return len(entries)


class _Tensors:
    """Stores each distinct tensor once."""

    def __init__(self, group: h5py.Group) -> None:
        self._group = group
        self._names: dict[tuple[Any, ...], str] = {}
        self.index: dict[str, dict[str, Any]] = {}

    def add(self, array: np.ndarray) -> str:
        if array.nbytes > fileformat.MAX_STORED_BYTES:
            raise GateError(f"a tensor of {array.nbytes:,} bytes is past the format's limit")
        dtype, sha256 = label(array.dtype), fileformat.digest(array)
        if dtype not in TYPES:
            raise GateError(f"a vector file holds no {dtype}; its types are {', '.join(TYPES)}")
        name = self._names.setdefault((dtype, array.shape, sha256), f"{len(self._names):06}")
        if name not in self.index:
            self._group.create_dataset(name, data=array.view(fileformat.storage_type(array.dtype)))
            self.index[name] = {"dtype": dtype, "shape": array.shape, "sha256": sha256}
        return name


def _record(case: Case, tensors: _Tensors) -> dict[str, Any]:
    return {
        "id": case.id,
        "op": case.op,
        "hazard": case.hazard,
        "notes": [*case.notes],
        "flops": case.flops,
        "moved": case.moved,
        "marks": [],
        "params": case.params,
        "inputs": {
            name: {"tensor": tensors.add(tiled.tile), "shape": tiled.shape}
            for name, tiled in case.tiles.items()
        },
        "outputs": {
            name: {
                "dtype": label(layout.dtype),
                "shape": layout.shape,
                "tile": layout.tile,
            }
            for name, layout in case.outputs.items()
        },
        "roles": {name: vars(role) for name, role in case.roles.items()},
        "rules": {
            profile: [_rule(rule, tensors) for rule in rules]
            for profile, rules in case.rules.items()
        },
    }


def _rule(rule: Rule, tensors: _Tensors) -> dict[str, Any]:
    stored: dict[str, Any] = {"kind": rule.kind}
    for field in fields(rule):
        value = getattr(rule, field.name)
        is_tensor = isinstance(value, np.ndarray)
        stored[field.name] = {"tensor": tensors.add(value)} if is_tensor else value
    return stored

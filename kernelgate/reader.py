"""Reads a vector file, trusting nothing in it that a digest does not cover."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from kernelgate import fileformat
from kernelgate.case import Case, Signature
from kernelgate.consistency import check_roles, check_values
from kernelgate.dtypes import DTYPES, U8
from kernelgate.entry import Entry
from kernelgate.errors import GateError
from kernelgate.files import placeholder
from kernelgate.forks import forked
from kernelgate.rules import RULES, Rule
from kernelgate.tiled import Shape, Tiled

_CORES_TO_FORK, _TENSORS_A_PART = 4, 4096
_FORMAT_1_OPTIONAL_INPUTS = {"rmsnorm": ["residual"], "router": ["bias"]}


class VectorFile:
    """An open vector file. Every fault in it is a GateError that names the file and the cause."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self._offsets: dict[str, int] = {}  # of the tensors whose digests have been checked
        with ExitStack() as stack, self._faults():
            self._stream = stack.enter_context(self.path.open("rb"))
            self._file = stack.enter_context(self._open())
            self.sha256, self.manifest = self._read_manifest()
            self._tensors = self._child(self._file.id, "tensors")
            self.signatures = {op: self._signature(op) for op in self.manifest["operations"]}
            self.ids: list[str] = [record["id"] for record in self.manifest["cases"]]
            if not 0 < len(set(self.ids)) == len(self.ids) == self.manifest["case_count"]:
                raise self._error("damaged: its cases are not the ones that it declares")
            self.close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def entries(self) -> list[Entry]:
        """On demand, since -k may want nothing of this file."""
        with self._faults():
            return [self._entry(record) for record in self.manifest["cases"]]

    @cached_property
    def inputs_sha256(self) -> str:
        """Equal on every machine, as it leaves out the expected values, whose last bits vary."""
        operations = {op: asdict(signature) for op, signature in self.signatures.items()}
        cases = {
            entry.id: [self.input_specs(entry), entry.params, entry.profiles]
            for entry in self.entries
        }
        return fileformat.json_digest([operations, cases])

    def input_specs(self, entry: Entry) -> dict[str, Mapping[str, Any]]:
        """Each input's type, shapes and digest, without its name in the file."""
        return {
            name: self.manifest["tensors"][entry.datasets[name]] | {"repeated": list(layout.shape)}
            for name, layout in entry.inputs.items()
        }

    def verify(self) -> None:
        """Check every entry, and every tensor against its digest."""
        _ = self.entries
        self._checked_offsets()

    def _checked_offsets(self, part: slice = slice(None)) -> dict[str, int]:
        with self._faults():
            for name in list(self.manifest["tensors"])[part]:
                self._tensor(name)
        return self._offsets

    def read(self, entry: Entry) -> Case:
        with self._faults():
            tiles = {
                name: Tiled(self._tensor(entry.datasets[name]), layout.shape)
                for name, layout in entry.inputs.items()
            }
            check_values(entry, tiles)
            return Case(
                id=entry.id,
                signature=self.signatures[entry.op],
                hazard=entry.hazard,
                params=entry.params,
                tiles=tiles,
                outputs=entry.outputs,
                roles=entry.roles,
                rules={profile: self._rules(entry, own) for profile, own in entry.rules.items()},
                notes=entry.notes,
                flops=entry.flops,
                moved=entry.moved,
                marks=entry.marks,
            )

    def _error(self, cause: str) -> GateError:
        return GateError(f"{self.path}: {cause}")

    @contextmanager
    def _faults(self) -> Iterator[None]:
        """h5py reports damage as any of these, and so does a manifest of the wrong form."""
        try:
            yield
        except FileNotFoundError as error:
            raise self._error("no such file; `gate gen` makes vector files") from error
        except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
            raise self._error(str(error.strerror).lower()) from error
        except MemoryError as error:
            raise self._error(f"not enough memory to read it: {error}") from error
        except (OSError, RuntimeError, LookupError, TypeError, ValueError, AttributeError) as error:
            cause = "truncated" if "truncated file" in str(error) else "damaged"
            raise self._error(f"{cause}: {' '.join(str(error).split())}") from error

    def _open(self) -> h5py.File:
        if cause := placeholder(self._stream):
            raise self._error(cause)
        if not h5py.is_hdf5(self.path):
            raise self._error("not a vector file: it lacks the HDF5 signature")
        return fileformat.with_small_cache(h5py.File(self.path, "r", locking=False))

    def _attribute(self, name: str) -> Any:
        """Only fixed-length scalars are read: damaged variable-length ones can crash HDF5."""
        attribute = self._file.attrs.get_id(name)
        if attribute.shape != () or attribute.dtype.kind not in "Siu":
            raise self._error(f"not a vector file: attribute {name} is no fixed-length scalar")
        return self._file.attrs[name]

    def _read_manifest(self) -> tuple[str, dict[str, Any]]:
        if "format" not in list(self._file.attrs) or self._attribute("format") != fileformat.FORMAT:
            raise self._error("not a vector file: HDF5, but without kernelgate's format attribute")
        self._check_version(int(self._attribute("format_version")))
        dataset = self._child(self._file.id, "manifest")
        self._check_size("its manifest", U8, dataset.shape, fileformat.MAX_MANIFEST_BYTES)
        text = self._bytes_at(self._offset(dataset), U8, dataset.shape)
        sha256 = fileformat.digest(text)
        if sha256.encode() != self._attribute("manifest_sha256"):
            raise self._error("damaged: the manifest does not match its SHA-256")
        manifest = json.loads(text.tobytes())
        self._check_version(manifest["format_version"])
        return sha256, manifest

    def _check_version(self, version: int) -> None:
        if version > fileformat.VERSION:
            known = f"this kernelgate reads up to {fileformat.VERSION}"
            raise self._error(f"format version {version} is newer ({known}); upgrade kernelgate")
        if version < 1:
            raise self._error(f"damaged: there is no format version {version}")

    def _child(self, group: h5py.h5g.GroupID, name: str) -> Any:
        """Links could make HDF5 read another file. h5py's low-level calls are the quicker."""
        if "/" in name or group.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
            raise self._error(f"refused: {name} is a link")
        return h5py.h5o.open(group, name.encode())

    def _offset(self, dataset: h5py.h5d.DatasetID) -> int:
        """Refuses data that lie in another file, or could unpack to more than this one holds."""
        if 0 in dataset.shape:  # HDF5 gives an empty dataset no place
            return 0
        if (offset := dataset.get_offset()) is None:
            remedy = "`h5repack -f NONE -l CONTI IN OUT` undoes compression and chunks"
            raise self._error(f"refused: its data are not stored plainly in the file; {remedy}")
        return int(offset)

    def _bytes_at(self, offset: int, dtype: np.dtype, shape: Shape) -> np.ndarray:
        data = np.empty(math.prod(shape) * dtype.itemsize, U8)
        rest = data
        while rest.size:  # by position, as a fork shares the stream's
            if not (size := os.preadv(self._stream.fileno(), [rest.data], offset)):
                raise self._error("truncated: a tensor runs past the end of the file")
            rest, offset = rest[size:], offset + size
        return data.view(dtype).reshape(shape)

    def _tensor(self, name: str) -> np.ndarray:
        spec = self.manifest["tensors"][name]
        dtype, shape = DTYPES[spec["dtype"]], tuple(spec["shape"])
        if name in self._offsets:
            return self._bytes_at(self._offsets[name], dtype, shape)
        self._check_size(f"tensor {name}", dtype, shape, fileformat.MAX_STORED_BYTES)
        dataset = self._child(self._tensors, name)
        offset = self._offset(dataset)
        if (dataset.shape, dataset.dtype) != (shape, fileformat.storage_type(dtype)):
            raise self._error(f"damaged: tensor {name} has not the declared type and shape")
        array = self._bytes_at(offset, dtype, shape)
        if fileformat.digest(array) != spec["sha256"]:
            raise self._error(f"damaged: tensor {name} does not match its SHA-256")
        self._offsets[name] = offset
        return array

    def _check_size(self, what: str, dtype: np.dtype, shape: Sequence[int], limit: int) -> None:
        if (size := math.prod(shape) * dtype.itemsize) > limit:
            raise self._error(f"{what} declares {size:,} bytes, past the limit of {limit:,}")

    def _signature(self, op: str) -> Signature:
        record = self.manifest["operations"][op]
        if "optional_inputs" not in record:  # format 1 does not say which options are tensors
            used = (case["inputs"] for case in self.manifest["cases"] if case["op"] == op)
            tensors = set(_FORMAT_1_OPTIONAL_INPUTS.get(op, ())).union(*used)
            record = record | {"optional_inputs": [n for n in record["options"] if n in tensors]}
        return Signature(**{"optional_outputs": [], **record})

    def _entry(self, record: Mapping[str, Any]) -> Entry:
        if self.manifest["format_version"] == 1:
            record = _from_format_1(record)
        entry = Entry.from_record(record, self.manifest["tensors"])
        if not entry.profiles or set(entry.profiles) - set(self.signatures[entry.op].profiles):
            raise self._error(f"damaged: {entry.id} has not the profiles of its operation")
        for name, layout in *entry.inputs.items(), *entry.outputs.items():
            what = f"{name} of {entry.id}"
            self._check_size(what, layout.dtype, layout.shape, fileformat.MAX_REPEATED_BYTES)
            sizes = zip(layout.tile, layout.shape, strict=True)
            if not all(0 < period <= size or period == size == 0 for period, size in sizes):
                raise self._error(f"damaged: {what} is smaller than its tile")
        check_roles(entry)
        return entry

    def _rules(self, entry: Entry, records: Sequence[Mapping[str, Any]]) -> list[Rule]:
        rules = []
        for record in records:
            values = {
                key: self._tensor(value["tensor"]) if isinstance(value, dict) else value
                for key, value in record.items()
            }
            if (kind := str(values.pop("kind"))) not in RULES:
                raise self._error(f"{entry.id} has a rule of a newer kind, {kind}")
            rules.append(RULES[kind](**values))
        # A rule is left out with any of its outputs, so an optional one stands alone.
        optional = set(self.signatures[entry.op].optional_outputs)
        whole = [rule for rule in rules if len(rule.outputs) == 1 or not optional & {*rule.outputs}]
        judged = {name for rule in whole for name in rule.outputs}
        if not judged or judged != entry.outputs.keys():
            raise self._error(f"damaged: {entry.id} has not a rule for each output")
        return rules


def verify_all(files: Sequence[VectorFile], cores: int) -> None:
    """Given cores to spare, forks check the tensors while this process decodes the entries."""
    if len(files) < 2 or cores < _CORES_TO_FORK:
        for vectors in files:
            vectors.verify()
        return

    def checked_offsets(part: tuple[int, slice]) -> dict[str, int]:
        return files[part[0]]._checked_offsets(part[1])

    parts = [
        (place, slice(start, start + _TENSORS_A_PART))
        for place, vectors in enumerate(files)
        for start in range(0, len(vectors.manifest["tensors"]), _TENSORS_A_PART)
    ]
    with forked(checked_offsets, min(cores - 1, len(parts))) as submit:
        futures = [submit([part]) for part in parts]
        for vectors in files:
            _ = vectors.entries
        for (place, _part), future in zip(parts, futures, strict=True):
            files[place]._offsets |= future.result()[0]


def _from_format_1(record: Mapping[str, Any]) -> dict[str, Any]:
    """It has batch axes in place of roles, and nouns only for the axes of outputs."""
    batch, outputs = record["batch"], record["outputs"]
    roles = {
        name: {
            "kind": "activation" if name in batch or name in outputs else "weight",
            "axes": spec.get("axes", ()),
            "batch": batch.get(name),
            "over": (),
        }
        for name, spec in (record["inputs"] | outputs).items()
    }
    return {**record, "roles": roles, "moved": None}

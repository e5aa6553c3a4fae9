"""A case as a folder, for programs and exports: a manifest and tensors. See docs/programs.md."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import safetensors.numpy

from kernelgate.dtypes import TYPES, U8, label, type_of
from kernelgate.entry import Entry
from kernelgate.errors import GateError
from kernelgate.judge import misfit
from kernelgate.terminal import count, printable
from kernelgate.tiled import Layout, Tiled

from ..job import Job
from ..protocol import Outputs
from ..worker.buffers import Fault

VERSION = 1
SAFETENSORS_INPUTS, SAFETENSORS_OUTPUTS = "inputs.safetensors", "outputs.safetensors"
_SAFETENSORS_LABELS = {one.safetensors: name for name, one in TYPES.items()}
_SAFETENSORS_HEADER_BYTES = 1 << 20


def relative_path(case_id: str) -> Path:
    """The id as a path that cannot leave its folder."""
    parts = (quote(part, safe="+=,@", errors="replace") for part in case_id.split("/"))
    return Path(*(re.sub(r"^\.|^$", "%2E", part) for part in parts))


def tensor_path(folder: Path, name: str, *, is_new_state: bool = False) -> Path:
    """State comes back in a file of its own, as an exported input may be another case's too."""
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise GateError(f"refused: a tensor is called {name!r}")
    return folder / f"{name}{'.new' * is_new_state}.bin"


def write_manifest(folder: Path, job: Job, poison: int, kernel: str = "") -> None:
    lines = [f"kernelgate {VERSION}", f"case {job.id}", f"op {job.op}"]
    lines += [f"kernel {kernel}"] * bool(kernel)
    lines += _param_lines({**job.defaults, **job.params})
    kinds = dict.fromkeys(job.inputs, "input") | {
        name: "state" if name in job.inputs else "optional" if name in job.optional else "output"
        for name in job.outputs
    }
    for name, layout in job.batch.tensors.items():
        sizes = " ".join(map(str, layout.shape))
        lines.append(f"{kinds[name]} {name} {label(layout.dtype)} {sizes}")
    lines.append(f"poison {poison}")
    (folder / "case.txt").write_text("".join(f"{printable(line)}\n" for line in lines), "utf-8")


def _param_lines(params: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in params.items():
        if isinstance(value, Mapping):
            yield from _param_lines(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"param {prefix}{name} {int(value) if isinstance(value, bool) else value}"


def output_paths(folder: Path, case: Job | Entry) -> list[Path]:
    """Every file that `read_outputs` may read."""
    return [folder / SAFETENSORS_OUTPUTS, *_raw_paths(folder, case).values()]


def _raw_paths(folder: Path, case: Job | Entry) -> dict[str, Path]:
    return {n: tensor_path(folder, n, is_new_state=n in case.inputs) for n in case.outputs}


def read_outputs(folder: Path, job: Job, may_lack: Collection[str] = ()) -> Outputs:
    """Raises Fault unless each output is there, with exactly its size."""
    packed, raw, layouts = folder / SAFETENSORS_OUTPUTS, _raw_paths(folder, job), job.outputs
    try:
        if not packed.exists():
            names = [name for name in raw if name not in may_lack or raw[name].exists()]
            data = {name: _read_raw(raw[name], layouts[name]) for name in names}
        elif both := [path.name for path in raw.values() if path.exists()]:
            raise Fault(f"there is both {both[0]} and {packed.name}; remove the older")
        else:
            data = _read_safetensors(packed, layouts, may_lack)
    except OSError as error:
        raise Fault(f"cannot read its outputs: {error.strerror}") from error
    return {
        name: Tiled(np.frombuffer(data[name], layout.dtype).reshape(layout.shape), layout.shape)
        for name, layout in layouts.items()
        if name in data
    }


def raw_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(U8).data


def write_safetensors(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    safetensors.numpy.save_file(
        {n: a.view(U8) if type_of(a.dtype).safetensors == "U8" else a for n, a in dense.items()},
        path,
    )


def _read_raw(path: Path, layout: Layout) -> bytes:
    if not path.is_file():
        raise Fault(f"{path.name} was not written")
    if (size := path.stat().st_size) != layout.nbytes:
        form = f"{label(layout.dtype)} {list(layout.shape)}"
        raise Fault(f"{path.name} has {count(size, 'byte')}, want {layout.nbytes:,} for {form}")
    return path.read_bytes()


def _read_safetensors(
    path: Path, layouts: Mapping[str, Layout], may_lack: Collection[str]
) -> dict[str, bytes]:
    # Room for outputs of any type, so that a wrong one can be named.
    most_bytes = _SAFETENSORS_HEADER_BYTES + 8 * sum(form.nbytes for form in layouts.values())
    if not path.is_file() or path.stat().st_size > most_bytes:
        raise Fault(f"{path.name} is no regular file, or far too large")
    try:
        tensors = dict(safetensors.deserialize(path.read_bytes()))
    except safetensors.SafetensorError as error:
        raise Fault(f"{path.name} is damaged: {error}") from error
    layouts = {n: layout for n, layout in layouts.items() if n in tensors or n not in may_lack}
    for name, layout in layouts.items():
        if name not in tensors:
            raise Fault(f"{path.name} has no {name}; it has {sorted(tensors)}")
        dtype, shape = tensors[name]["dtype"], tuple(tensors[name]["shape"])
        wanted = type_of(layout.dtype)
        own = wanted.label if dtype == wanted.safetensors else _SAFETENSORS_LABELS.get(dtype, dtype)
        if problem := misfit(name, own, shape, layout):
            raise Fault(problem)
    return {name: tensors[name]["data"] for name in layouts}

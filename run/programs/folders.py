"""A case as a folder, for programs and exports: a manifest and tensors. See docs/programs.md."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import safetensors

from kernelgate.dtypes import DTYPES, label
from kernelgate.errors import GateError
from kernelgate.judge import misfit
from kernelgate.terminal import count, printable
from kernelgate.tiled import Layout, Tiled

from ..job import Job
from ..protocol import Outputs
from ..worker.buffers import Fault

VERSION = 1
SAFETENSORS_INPUTS, SAFETENSORS_OUTPUTS = "inputs.safetensors", "outputs.safetensors"
_SAFETENSORS_LABELS = {name.upper(): name for name in DTYPES} | {"F8_E4M3": "e4m3"}
_SAFETENSORS_HEADER_BYTES = 1 << 20


def relative_path(case_id: str) -> Path:
    """The id as a path that cannot leave its folder."""
    parts = (quote(part, safe="+=,@", errors="replace") for part in case_id.split("/"))
    return Path(*(re.sub(r"^\.|^$", "%2E", part) for part in parts))


def tensor_path(folder: Path, name: str) -> Path:
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise GateError(f"refused: a tensor is called {name!r}")
    return folder / f"{name}.bin"


def write_manifest(folder: Path, job: Job, poison: int, kernel: str = "") -> None:
    lines = [f"kernelgate {VERSION}", f"case {job.id}", f"op {job.op}"]
    lines += [f"kernel {kernel}"] * bool(kernel)
    lines += _param_lines({**job.defaults, **job.params})
    inputs = (("input", name, tiled.tile.dtype, tiled.shape) for name, tiled in job.inputs.items())
    outputs = (("output", name, form.dtype, form.shape) for name, form in job.outputs.items())
    for kind, name, dtype, shape in *inputs, *outputs:
        lines.append(f"{kind} {name} {label(dtype)} {' '.join(map(str, shape))}")
    lines.append(f"poison {poison}")
    (folder / "case.txt").write_text("".join(f"{printable(line)}\n" for line in lines), "utf-8")


def _param_lines(params: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in params.items():
        if isinstance(value, Mapping):
            yield from _param_lines(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"param {prefix}{name} {int(value) if isinstance(value, bool) else value}"


def output_paths(folder: Path, names: Iterable[str]) -> list[Path]:
    """Every file that `read_outputs` may read."""
    return [folder / SAFETENSORS_OUTPUTS, *(tensor_path(folder, name) for name in names)]


def read_outputs(folder: Path, layouts: Mapping[str, Layout]) -> Outputs:
    """Raises Fault unless each output is there, with exactly its size."""
    packed = folder / SAFETENSORS_OUTPUTS
    raw = {name: tensor_path(folder, name) for name in layouts}
    try:
        if not packed.exists():
            data = {name: _read_raw(raw[name], layout) for name, layout in layouts.items()}
        elif both := [path.name for path in raw.values() if path.exists()]:
            raise Fault(f"there is both {both[0]} and {packed.name}; remove the older")
        else:
            data = _read_safetensors(packed, layouts)
    except OSError as error:
        raise Fault(f"cannot read its outputs: {error.strerror}") from error
    return {
        name: Tiled(np.frombuffer(data[name], layout.dtype).reshape(layout.shape), layout.shape)
        for name, layout in layouts.items()
    }


def _read_raw(path: Path, layout: Layout) -> bytes:
    if not path.is_file():
        raise Fault(f"{path.name} was not written")
    if (size := path.stat().st_size) != layout.nbytes:
        form = f"{label(layout.dtype)} {list(layout.shape)}"
        raise Fault(f"{path.name} has {count(size, 'byte')}, want {layout.nbytes:,} for {form}")
    return path.read_bytes()


def _read_safetensors(path: Path, layouts: Mapping[str, Layout]) -> dict[str, bytes]:
    # Room for outputs of any type, so that a wrong one can be named.
    most_bytes = _SAFETENSORS_HEADER_BYTES + 8 * sum(form.nbytes for form in layouts.values())
    if not path.is_file() or path.stat().st_size > most_bytes:
        raise Fault(f"{path.name} is no regular file, or far too large")
    try:
        tensors = dict(safetensors.deserialize(path.read_bytes()))
    except safetensors.SafetensorError as error:
        raise Fault(f"{path.name} is damaged: {error}") from error
    for name, layout in layouts.items():
        if name not in tensors:
            raise Fault(f"{path.name} has no {name}; it has {sorted(tensors)}")
        dtype, shape = tensors[name]["dtype"], tuple(tensors[name]["shape"])
        if problem := misfit(name, _SAFETENSORS_LABELS.get(dtype, dtype), shape, layout):
            raise Fault(problem)
    return {name: tensors[name]["data"] for name in layouts}

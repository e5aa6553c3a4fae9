"""`gate show` and `gate verify`: looking into vector files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

import numpy as np

from kernelgate.case import Case, Signature
from kernelgate.catalog import load_catalog
from kernelgate.dtypes import F64, label
from kernelgate.entry import matching
from kernelgate.errors import GateError
from kernelgate.files import vector_files
from kernelgate.reader import VectorFile
from kernelgate.terminal import count, say
from kernelgate.tiled import Layout


def verify(paths: Sequence[Path]) -> None:
    for path in vector_files(paths):
        with VectorFile(path) as vectors:
            vectors.verify()
            for entry in vectors.entries:
                vectors.read(entry)
            tensors = count(len(vectors.manifest["tensors"]), "tensor")
            say(f"{path}: whole, {count(len(vectors.entries), 'case')}, {tensors}")


def show(path: Path, pattern: str | None) -> None:
    with ExitStack() as stack:
        files = [stack.enter_context(VectorFile(file)) for file in vector_files([path])]
        if pattern is None:
            for vectors in files:
                vectors.verify()
                say(*[""] * (vectors is not files[0]), *_file_lines(vectors))
            return
        if not (ids := matching(pattern, [entry.id for one in files for entry in one.entries])):
            raise GateError(f"{path}: no case matches {pattern!r}; `gate show` lists them")
        for vectors in files:
            if entries := [entry for entry in vectors.entries if entry.id in ids]:
                vectors.verify()
            for entry in entries:
                say(*_case_lines(vectors.read(entry)))


def list_operations(ops: Sequence[Path]) -> None:
    for signature in load_catalog(ops).operations().values():
        say(_call(signature), f"  profiles: {', '.join(signature.profiles)}")


def _file_lines(vectors: VectorFile) -> Iterator[str]:
    manifest = vectors.manifest
    origin = ", ".join(f"{key} {value}" for key, value in manifest["origin"].items())
    yield f"{vectors.path}: format {manifest['format_version']}, {manifest['generator']}, {origin}"
    yield f"{count(len(vectors.entries), 'case')}, manifest SHA-256 {vectors.sha256}"
    for op, signature in vectors.signatures.items():
        entries = [entry for entry in vectors.entries if entry.op == op]
        cases = Counter(profile for entry in entries for profile in entry.profiles)
        profiles = ", ".join(
            f"{name} ({count(cases[name], 'case')})" for name in signature.profiles
        )
        yield from ("", _call(signature), f"revision {signature.revision}; profiles {profiles}")
        notes = dict.fromkeys(note for entry in entries for note in entry.notes)
        yield from (f"note: {note}" for note in notes)
        width = max((len(entry.id) for entry in entries), default=0)
        yield from (f"  {entry.id:{width}}  {entry.hazard}" for entry in entries)


def _call(signature: Signature) -> str:
    options = [f"{name}={default!r}" for name, default in signature.options.items()]
    needed = [n for n in (*signature.inputs, *signature.params) if n not in signature.options]
    outputs = [
        name + " (optional)" * (name in signature.optional_outputs) for name in signature.outputs
    ]
    return f"{signature.name}({', '.join([*needed, *options])}) -> {', '.join(outputs)}"


def _case_lines(case: Case) -> Iterator[str]:
    yield from (case.id, f"  hazard  {case.hazard}")
    yield from (f"  note    {note}" for note in case.notes)
    yield from (f"  param   {name} = {value!r}" for name, value in case.params.items())
    if case.marks:
        yield f"  marks   {', '.join(case.marks)}"
    for name, tiled in case.tiles.items():
        role = case.roles[name]
        over = f"; {role.kind} over {' and '.join(role.over)}" if role.over else ""
        word = "state" if role.kind == "state" else "input"
        yield f"  {word}   {name}: {_form(tiled.layout)}, {_range(tiled.tile)}{over}"
    for name, layout in case.outputs.items():
        if name not in case.tiles:
            optional = ", optional" * (name in case.signature.optional_outputs)
            yield f"  output  {name}: {_form(layout)}{optional}"
    for profile, rules in case.rules.items():
        for rule in rules:
            yield f"  rule    {rule.kind}, in profile {profile}"
            for field in fields(rule):
                if (value := getattr(rule, field.name)) is not None:
                    text = _range(value) if isinstance(value, np.ndarray) else value
                    yield f"            {field.name}: {text}"


def _form(layout: Layout) -> str:
    repeats = f" repeating {list(layout.tile)}" if layout.tile != layout.shape else ""
    return f"{label(layout.dtype)} {list(layout.shape)}{repeats}"


@np.errstate(invalid="ignore")
def _range(array: np.ndarray) -> str:
    if not array.size:
        return "empty"
    values = array.astype(F64)
    return f"{np.fmin.reduce(values, None):.4g} to {np.fmax.reduce(values, None):.4g}"

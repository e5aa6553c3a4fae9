"""Finds the operations, and turns their drafts into cases and files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelgate.case import Case
from kernelgate.errors import GateError
from kernelgate.fileformat import MAX_REPEATED_BYTES
from kernelgate.judge import worst_finding
from kernelgate.reader import VectorFile
from kernelgate.terminal import count, progress, say
from kernelgate.tiled import Layout, Tiled
from kernelgate.writer import write_vectors

from .define.draws import Draws
from .define.operation import Draft, Expected, Operation
from .registry import operations
from .sources.source import Source


def build_case(operation: Operation, draft: Draft, seed: int) -> Case:
    inputs = draft.inputs(Draws(seed, draft.id))
    try:
        expected: dict[str, Expected] = {
            profile: operation.expected({**inputs, **draft.params}, profile)
            for profile in draft.profiles or operation.signature.profiles
        }
    except GateError as error:
        raise GateError(f"{draft.id}: {error}") from error
    first = next(iter(expected.values()))
    layouts = {
        name: Layout(array.dtype, draft.repeated.get(name, array.shape), array.shape)
        for name, array in first.outputs.items()
    }
    tiles = {name: Tiled(a, draft.repeated.get(name, a.shape)) for name, a in inputs.items()}
    for name, tensor in (tiles | layouts).items():
        if tensor.nbytes > MAX_REPEATED_BYTES:
            limit = f"the limit of {MAX_REPEATED_BYTES:,}"
            raise GateError(f"{draft.id}: {name} would take {tensor.nbytes:,} bytes, past {limit}")
    for profile, demands in expected.items():
        outputs = {name: Tiled(a, layouts[name].shape) for name, a in demands.outputs.items()}
        if not (worst := worst_finding(demands.rules, layouts, outputs)).passed:
            raise AssertionError(f"{draft.id}: the reference fails profile {profile}: {worst}")
    return Case(
        id=draft.id,
        signature=operation.signature,
        hazard=draft.hazard,
        params=draft.params,
        tiles=tiles,
        outputs=layouts,
        roles={
            n: role for n, role in operation.roles(draft.params).items() if n in inputs | layouts
        },
        rules={profile: demands.rules for profile, demands in expected.items()},
        notes=first.notes,
        flops=draft.flops,
        moved=draft.moved,
    )


def members(families: Sequence[str]) -> dict[str, list[Operation]]:
    """The operations of each of these families, or of all."""
    known = sorted({operation.family for operation in operations().values()})
    if unknown := [family for family in families if family not in known]:
        raise GateError(f"no family is called {unknown[0]!r}; there are {', '.join(known)}")
    return {
        family: [operation for operation in operations().values() if operation.family == family]
        for family in families or known
    }


def generate(
    families: Sequence[str], folder: Path, seed: int, source: Source | None = None
) -> None:
    """Write the default cases, or a source's."""
    origin = {"seed": seed, **(source.origin if source else {})}
    files = {}
    for family, its_operations in members(families).items():
        drafts = [
            (operation, draft)
            for operation in its_operations
            for draft in (source.drafts_of(operation) if source else operation.drafts())
        ]
        if drafts:
            files[folder / f"{family}.h5"] = drafts
        elif families:
            raise GateError(f"the model has nothing to test in family {family}")
    earlier = {path: _origin_of(path) for path in files}
    for path, old in earlier.items():
        # The default cases catch far more, so a gate that lost them would pass wrong kernels.
        if source and old.keys() == {"seed"}:
            raise GateError(f"{path} holds the default cases; keep them, with -o ANOTHER_FOLDER")
    for path, drafts in files.items():
        with progress(str(path), len(drafts)) as step:
            written = write_vectors(path, _cases(drafts, seed, step), origin)
        say(f"{path}: {count(written, 'case')}, {path.stat().st_size / 1e6:.1f} MB")
        if lost := [f"{k} {v}" for k, v in earlier[path].items() if origin.get(k) != v]:
            say(f"  it replaces vectors of {', '.join(lost)}")


def _origin_of(path: Path) -> dict[str, Any]:
    """Empty if no readable vector file is there."""
    if path.is_file():
        with suppress(GateError), VectorFile(path) as vectors:
            return vectors.manifest["origin"]
    return {}


def _cases(
    drafts: Sequence[tuple[Operation, Draft]], seed: int, step: Callable[[], None]
) -> Iterator[Case]:
    for operation, draft in drafts:
        yield build_case(operation, draft, seed)
        step()

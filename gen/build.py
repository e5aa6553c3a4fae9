"""Finds the operations, and turns their drafts into cases and files."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import kernelgate.gen
from kernelgate.case import Case
from kernelgate.errors import GateError
from kernelgate.gen.draws import Draws
from kernelgate.gen.operation import Draft, Expected, Operation, call
from kernelgate.judge import worst_finding
from kernelgate.terminal import count, progress, say
from kernelgate.tiled import Layout, Tiled
from kernelgate.writer import write_vectors


@cache
def operations() -> dict[str, Operation]:
    """The `OPERATION` of each module in this package that has one."""
    found = pkgutil.iter_modules(kernelgate.gen.__path__, "kernelgate.gen.")
    modules = [importlib.import_module(info.name) for info in found]
    return {m.OPERATION.signature.name: m.OPERATION for m in modules if hasattr(m, "OPERATION")}


def build_case(operation: Operation, draft: Draft, seed: int) -> Case:
    inputs = draft.inputs(Draws(seed, draft.id))
    expected: dict[str, Expected] = {
        profile: call(operation.expect, {**inputs, **draft.params}, profile)
        for profile in draft.profiles or operation.signature.profiles
    }
    first = next(iter(expected.values()))
    layouts = {
        name: Layout(array.dtype, draft.repeated.get(name, array.shape), array.shape)
        for name, array in first.outputs.items()
    }
    for profile, demands in expected.items():
        outputs = {name: Tiled(a, layouts[name].shape) for name, a in demands.outputs.items()}
        if not (worst := worst_finding(demands.rules, layouts, outputs)).passed:
            raise AssertionError(f"{draft.id}: the reference fails profile {profile}: {worst}")
    return Case(
        id=draft.id,
        signature=operation.signature,
        hazard=draft.hazard,
        params=draft.params,
        tiles={name: Tiled(a, draft.repeated.get(name, a.shape)) for name, a in inputs.items()},
        outputs=layouts,
        axes=first.axes,
        batch={name: axis for name, axis in first.batch.items() if name in inputs | layouts},
        rules={profile: demands.rules for profile, demands in expected.items()},
        notes=first.notes,
        flops=draft.flops,
    )


def generate(families: Sequence[str], folder: Path, seed: int) -> None:
    known = sorted({operation.family for operation in operations().values()})
    if unknown := [family for family in families if family not in known]:
        raise GateError(f"no family is called {unknown[0]!r}; there are {', '.join(known)}")
    for family in dict.fromkeys(families or known):
        members = [operation for operation in operations().values() if operation.family == family]
        drafts = [(operation, draft) for operation in members for draft in operation.drafts()]
        path = folder / f"{family}.h5"
        with progress(str(path), len(drafts)) as step:
            written = write_vectors(path, _cases(drafts, seed, step), {"seed": seed})
        say(f"{path}: {count(written, 'case')}, {path.stat().st_size / 1e6:.1f} MB")


def _cases(
    drafts: Sequence[tuple[Operation, Draft]], seed: int, step: Callable[[], None]
) -> Iterator[Case]:
    for operation, draft in drafts:
        yield build_case(operation, draft, seed)
        step()

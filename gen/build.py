"""Turns operations' drafts into cases and files."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from kernelgate.case import Case
from kernelgate.dtypes import DTYPES, F32, cast, type_of
from kernelgate.errors import GateError
from kernelgate.fileformat import MAX_REPEATED_BYTES
from kernelgate.files import check_vector_target, is_same_file, replacing
from kernelgate.judge import worst_finding
from kernelgate.terminal import count, progress, say
from kernelgate.tiled import Layout, Tiled
from kernelgate.writer import write_in_place

from .cores import on_all_cores
from .define.derive import Unbounded, expected
from .define.draws import Draws
from .define.operation import Arrays, Draft, Expected, Operation, call
from .define.reading import blaming, read_for_bounds
from .define.replay import admitted
from .registry import operations
from .sources.source import Source

_Job = tuple[Operation, Draft]
_NO_ZERO = 2.0**-14  # a smaller value may underflow


def check_sizes(operation: Operation, draft: Draft) -> None:
    """Refuse a case whose tensors a device could not hold, before any is drawn."""
    usual = next((DTYPES[part] for part in draft.id.split("/") if part in DTYPES), F32)
    for name, shape in draft.repeated.items():
        dtype = operation.tensors[name].type(usual, operation.with_defaults(draft.params))
        if (size := math.prod(n or 1 for n in shape) * dtype.itemsize) > MAX_REPEATED_BYTES:
            limit = f"the limit of {MAX_REPEATED_BYTES:,}"
            raise GateError(f"{draft.id}: {name} would take {size:,} bytes, past {limit}")


def build_case(operation: Operation, draft: Draft, seed: int) -> Case:
    return next(build_cases(operation, draft, seed))


def build_cases(operation: Operation, draft: Draft, seed: int) -> Iterator[Case]:
    """One case; and a milder twin, if the first has no useful bound in some of the profiles."""
    check_sizes(operation, draft)
    wanted, judged, failures = set(draft.profiles or operation.profiles), set[str](), []
    folder, _, name = draft.id.rpartition("/")
    for inputs in draft.inputs, *draft.milder:
        own = replace(draft, id=f"{folder}/mild/{name}", flops=None) if judged else draft
        try:
            case = _case_of(operation, own, inputs(Draws(seed, own.id)))
        except Unbounded as error:
            failures.append(error)
            continue
        except GateError as error:
            raise GateError(f"{draft.id}: {error}") from error
        if not judged or case.rules.keys() == wanted:
            yield case
        if (judged := set(case.rules)) == wanted:
            return
    if not judged:
        raise Unbounded(f"{failures[0]}, in case {draft.id}")


def _case_of(operation: Operation, draft: Draft, inputs: Arrays) -> Case:
    tiles = {name: Tiled(a, draft.repeated.get(name, a.shape)) for name, a in inputs.items()}
    demands = _demands(operation, draft, tiles)
    first, layouts = next(iter(demands.values())), {}
    for name, array in first.outputs.items():
        sizes = zip(draft.repeated.get(name, array.shape), array.shape, strict=True)
        layouts[name] = Layout(
            array.dtype, tuple(size or tile for size, tile in sizes), array.shape
        )
    for profile, own in demands.items():
        outputs = {name: Tiled(a, layouts[name].shape) for name, a in own.outputs.items()}
        if not (worst := worst_finding(own.rules, layouts, outputs)).passed:
            raise AssertionError(f"{draft.id}: the reference fails profile {profile}: {worst}")
    roles = operation.roles(draft.params)
    case = Case(
        id=draft.id,
        signature=operation.signature,
        hazard=draft.hazard,
        params=draft.params,
        tiles=tiles,
        outputs=layouts,
        roles={name: role for name, role in roles.items() if name in inputs | layouts},
        rules={profile: own.rules for profile, own in demands.items()},
        notes=first.notes,
        flops=draft.flops,
        moved=draft.moved,
    )
    if draft.is_dispensable and _is_void(case, first.outputs):
        raise Unbounded("every row is NaN or padding, so any output would pass")
    if operation.finds_cases:
        _check_as_written(operation, case)
    return case


def _is_void(case: Case, outputs: Arrays) -> bool:
    """Whether some results are NaN or unspecified, and the others only zeros."""
    if case.outputs.keys() & case.tiles.keys():  # state must at least stay as it was
        return False
    masks, has_gaps = case.unspecified, False
    for name in outputs.keys() - case.signature.optional_outputs:
        values = outputs[name].astype(F32)
        gaps = np.isnan(values) | (masks[name].tile if name in masks else False)
        if ((values != 0) & ~gaps).any():
            return False
        has_gaps |= bool(gaps.any())
    return has_gaps


def _demands(operation: Operation, draft: Draft, tiles: Mapping[str, Tiled]) -> dict[str, Expected]:
    """A case that nobody chose is judged in a later profile only if it has a useful bound there."""
    arguments = {**operation.operands(tiles, draft.params), **draft.params}
    if operation.expect_all:
        return call(operation.expect_all, arguments, "")
    program = None if operation.expect else read_for_bounds(operation, arguments)
    demands: dict[str, Expected] = {}
    found: dict[Hashable, Expected] = {}  # profiles that admit the same here share their rules
    for profile in draft.profiles or operation.signature.profiles:
        key = admitted(program, profile, operation.case_type(arguments)) if program else profile
        with suppress(*[Unbounded] * bool(demands and (draft.milder or draft.is_dispensable))):
            blames = not (draft.milder and (demands or draft.is_dispensable))
            own = found.get(key) or expected(
                operation,
                tiles,
                draft.params,
                profile,
                picky=bool(draft.milder),
                blames=blames,
                program=program,
            )
            if draft.is_dispensable and not draft.milder and _admits_zeros(own):
                raise Unbounded(f"in profile {profile}, even an output of zeros is within bounds")
            demands[profile] = found[key] = own
    return demands


def _admits_zeros(demand: Expected) -> bool:
    floats = {n: a for n, a in demand.outputs.items() if type_of(a.dtype).is_float}
    if not any((np.abs(a.astype(F32)) > _NO_ZERO).any() for a in floats.values()):
        return False
    arrays = {**demand.outputs, **{name: np.zeros_like(a) for name, a in floats.items()}}
    outputs = {name: Tiled(a, a.shape) for name, a in arrays.items()}
    return worst_finding(demand.rules, {n: t.layout for n, t in outputs.items()}, outputs).passed


def _check_as_written(operation: Operation, case: Case) -> None:
    """The formula itself, on float32 arrays, is a kernel that must pass."""
    arrays = {
        name: array.astype(F32) if type_of(array.dtype).is_float else array.copy()
        for name, array in operation.operands(case.tiles, case.params).items()
    }
    with blaming(operation.place.file, operation.place.line):
        results = operation.named(call(operation.formula, {**arrays, **case.params}, ""))
        outputs = {
            n: Tiled(cast(v, case.outputs[n].dtype), case.outputs[n].shape)
            for n, v in results.items()
        }
    if not (judgement := case.judge_tiled(outputs, case.profiles[0])):
        cause = f"run in float32, it fails its own bounds ({judgement.lines[0]})"
        advice = "does it write through a view, or draw random numbers?"
        raise Unbounded(f"{operation.place}: {cause}; {advice}")


def members(
    names: Sequence[str], ops: Sequence[Path] = (), *, or_operations: bool = False
) -> dict[str, list[Operation]]:
    """The operations of each of these families, or of all. A name may also be an operation's."""
    every = operations(*ops)
    known = sorted({operation.family for operation in every.values()})
    found: dict[str, list[Operation]] = {}
    for name in names or known:
        if name in known:
            found[name] = [one for one in every.values() if one.family == name]
        elif name in every and or_operations:
            found.setdefault(every[name].family, []).append(every[name])
        elif name in every:
            raise GateError(f"{name} is part of the family {every[name].family}; give that name")
        else:
            raise GateError(f"no family is called {name!r}; there are {', '.join(known)}")
    return found


def generate(
    families: Sequence[str],
    folder: Path,
    seed: int,
    source: Source | None = None,
    ops: Sequence[Path] = (),
    reads: Sequence[Path] = (),
) -> None:
    """Write the default cases, or a source's: every file, or none. `reads` are the source's."""
    origin: dict[str, Any] = {"seed": seed, **(source.origin if source else {})}
    origin |= {"ops": ", ".join(path.name for path in ops)} if ops else {}
    files: dict[Path, list[_Job]] = {}
    for family, own in members(families, ops, or_operations=bool(source)).items():
        jobs = [
            (one, d) for one in own for d in (source.drafts_of(one) if source else one.drafts())
        ]
        if jobs:
            files[folder / f"{family}.h5"] = jobs
        elif families or (ops and not source):
            raise GateError(f"there is nothing to test in family {family}")
    earlier = _replaced(list(files), origin, [*ops, *reads])
    every = [job for jobs in files.values() for job in jobs]
    for job in every:
        check_sizes(*job)

    def build(job: _Job) -> list[Case]:
        with suppress(*[Unbounded] * job[1].is_dispensable):
            return list(build_cases(*job, seed))
        return []

    lines = []
    with ExitStack() as stack:
        results = stack.enter_context(on_all_cores(build, every))
        if not folder.exists():
            stack.push(lambda failure, *_: _remove_if_empty(folder) if failure else None)
        for path, jobs in files.items():
            staged = stack.enter_context(replacing(path))
            left_out: list[str] = []
            with progress(str(path), len(jobs)) as step:
                cases = _made(zip(jobs, results, strict=False), left_out, step)
                written = write_in_place(staged, cases, origin)
            lines.append(f"{path}: {count(written, 'case')}, {staged.stat().st_size / 1e6:.1f} MB")
            lines += dict.fromkeys(f"  {note}" for one, _ in jobs for note in one.notes)
            if kinds := Counter(left_out):
                listed = ", ".join(f"{number} {name}" for name, number in kinds.most_common())
                lines.append(f"  left out, as even milder values have no useful bound: {listed}")
            if lost := [f"{k} {v}" for k, v in earlier[path].items() if origin.get(k) != v]:
                lines.append(f"  it replaces vectors of {', '.join(lost)}")
    say(*lines)


def _replaced(
    paths: Sequence[Path], origin: Mapping[str, Any], reads: Sequence[Path]
) -> dict[Path, Any]:
    """The origin of each file that is there, if it may be replaced."""
    for one, other in combinations(paths, 2):
        if is_same_file(one, other):
            raise GateError(f"{one} and {other} are one file")
    earlier = {path: check_vector_target(path, "gate gen", reads) for path in paths}
    for path, old in earlier.items():
        # The default cases catch far more, so a gate that lost them would pass wrong kernels.
        if old and old.keys() <= {"seed", "ops"} and origin.keys() - old.keys():
            raise GateError(f"{path} holds the default cases; keep them, with -o ANOTHER_FOLDER")
    return earlier


def _made(
    results: Iterator[tuple[_Job, list[Case]]], left_out: list[str], step: Callable[[], None]
) -> Iterator[Case]:
    """Notes the kind of each draft that gave no case."""
    for (_, draft), cases in results:
        yield from cases
        left_out += [draft.id.split("/")[2]] * (not cases)
        step()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

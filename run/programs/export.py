"""`gate export` as raw or safetensors folders."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import safetensors

from kernelgate.errors import GateError
from kernelgate.fileformat import digest
from kernelgate.terminal import count, progress, say
from kernelgate.tiled import Tiled

from ..job import Job, job_for
from ..options import Options
from ..plan import selected
from ..worker.arrays import Unavailable
from ..worker.buffers import NAN_POISON
from ..worker.guards.batches import other_batches
from ..worker.regroup import Regrouping, batch_of
from . import folders


def exported_batches(job: Job) -> dict[str, Regrouping]:
    """The few batches that test batch invariance in an export, by the name of their folder."""
    batch = batch_of(job)
    alone = [(0, 1), (batch.period - 1, 1)] if batch.size > 1 else []
    return {
        f"rows-{'-'.join(map(str, islice(cycle(other.members), other.size)))}": other
        for other in other_batches(job, [*alone, (batch.period - 1, 3)])
    }


def _with_other_batches(job: Job, is_promised: bool) -> Iterator[tuple[Path, Job]]:
    yield (path := folders.relative_path(job.id)), job
    with suppress(Unavailable):
        for name, other in exported_batches(job).items() if is_promised else ():
            yield path / name, other.job


def export_folders(options: Options, target: Path, *, as_safetensors: bool) -> None:
    paths: list[Path] = []
    written: dict[object, Path] = {}
    with selected(options) as selection, progress(str(target), len(selection)) as step:
        try:
            target.mkdir(parents=True, exist_ok=True)
            if any(target.iterdir()):  # an earlier run's outputs could pass for the next one's
                raise GateError(f"{target}: the folder is not empty")
            for vectors, entry in selection:
                whole = job_for(vectors.read(entry))
                for path, job in _with_other_batches(whole, options.promised().batch_invariant):
                    (folder := target / path).mkdir(parents=True, exist_ok=True)
                    folders.write_manifest(folder, job, NAN_POISON)
                    if as_safetensors:
                        tensors = {name: tiled.whole() for name, tiled in job.inputs.items()}
                        folders.write_safetensors(folder / folders.SAFETENSORS_INPUTS, tensors)
                    else:
                        for name, tiled in job.inputs.items():
                            _write_raw(folders.tensor_path(folder, name), tiled, written)
                    paths.append(path)
                step()
            (target / "cases.txt").write_text("".join(f"{path.as_posix()}\n" for path in paths))
        except (OSError, safetensors.SafetensorError) as error:
            cause = getattr(error, "strerror", error)
            raise GateError(f"{target}: cannot write it: {cause}") from error
    check = ["gate", "check", *map(str, options.paths), str(target), *options.promise_words()]
    check += [word for pattern in options.patterns for word in ("-k", pattern)]
    say(
        f"{target}: {count(len(selection), 'case')}, in the folders that cases.txt lists",
        f"once their outputs are there: {shlex.join(check)}",
    )


def _write_raw(path: Path, tiled: Tiled, written: dict[object, Path]) -> None:
    """Cases share large weights, so a tensor that is there already becomes a hard link."""
    key = digest(tiled.tile), tiled.tile.itemsize, tiled.tile.shape, tiled.shape
    try:
        os.link(written[key], path)
    except (KeyError, OSError):
        path.write_bytes(folders.raw_bytes(tiled.whole()))
        written[key] = path

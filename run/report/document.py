"""The result document: all that a run found, and on what. docs/reports.md describes its keys."""

import json
import platform
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np

from kernelgate import __version__
from kernelgate.errors import GateError
from kernelgate.fileformat import json_digest
from kernelgate.reader import VectorFile

from ..options import Options
from ..plan import Task
from ..results import Result, counts
from ..worker.sources import IMPL_FILE


@dataclass(frozen=True)
class Document:
    kernelgate: str
    complete: bool  # every case of this shard has its verdict
    shard: Sequence[int]  # I and N
    time: str
    host: str
    devices: Sequence[str]  # each with its array library
    versions: Mapping[str, str]  # of the driver, and on the side that judges
    impl: str
    settings: Mapping[str, bool]
    vectors: Sequence[Mapping[str, str]]
    run: Mapping[str, str]  # digests of what the shards of one run have in common
    cases: Sequence[Result]
    notes: Sequence[str] = ()
    sources: Mapping[str, str] = field(default_factory=dict)  # digests of the kernels' files
    name: str = field(default="this run", compare=False)  # the file that it was read from

    def text(self, exit_status: int) -> str:
        record = {key: getattr(self, key) for key in _KEYS if key != "cases"}
        record["exit_status"] = exit_status
        record |= {"counts": counts(self.cases), "cases": [case.record() for case in self.cases]}
        record["sha256"] = _checksum(json.dumps(record))
        return json.dumps(record, indent=1, allow_nan=False) + "\n"


_KEYS = [key.name for key in fields(Document) if key.name != "name"]


@dataclass
class Findings:
    """What a run knows so far."""

    planned: Sequence[Task] = ()  # the tasks of all shards
    results: list[Result] = field(default_factory=list)
    notes: Sequence[str] = ()
    sources: dict[str, str] = field(default_factory=dict)
    complete: bool = False


def describe_run(options: Options, findings: Findings) -> Document:
    planned = findings.planned
    files = list(dict.fromkeys(task.vectors for task in planned))
    settings = {"stress": options.stress, "strict": options.strict}
    kernels = {(t.entry.op, t.kernel.name, t.profile, str(t.kernel.promises)) for t in planned}
    shared = {
        "version": __version__,
        "vectors": sorted((file.inputs_sha256, file.manifest["generator"]) for file in files),
        "kernels": [findings.sources.get(IMPL_FILE, options.impl), sorted(kernels)],
        "cases": Counter(task.entry.id for task in planned),
        "settings": settings,
    }
    return Document(
        kernelgate=__version__,
        complete=findings.complete,
        shard=options.shard,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        host=platform.node(),
        devices=sorted({task.kernel.device for task in planned}),
        versions=_versions(),
        impl=options.impl,
        settings=settings,
        vectors=[_describe_file(file) for file in files],
        run={key: json_digest(value) for key, value in shared.items()},
        cases=findings.results,
        notes=findings.notes,
        sources=findings.sources,
    )


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    versions |= {library.__name__: library.__version__ for library in (np, ml_dtypes, h5py)}
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):  # no GPU, or a broken one
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10)
        versions["NVIDIA driver"] = answer.stdout.split()[0]
    return versions


def _describe_file(vectors: VectorFile) -> dict[str, str]:
    return {
        "file": str(vectors.path),
        "generator": vectors.manifest["generator"],
        "manifest_sha256": vectors.sha256,
        "inputs_sha256": vectors.inputs_sha256,
    }


def read_document(path: Path) -> Document:
    try:
        record = json.loads(text := path.read_bytes())
    except OSError as error:
        raise GateError(f"{path}: cannot read it: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise GateError(f"{path}: damaged, or not JSON: {error}") from error
    if not isinstance(record, dict) or not {"kernelgate", "run", "sha256"} <= record.keys():
        raise GateError(f"{path}: not a result of `gate run --json`")
    if record["sha256"] != _checksum(text):
        raise GateError(f"{path}: damaged or edited: it does not match its SHA-256")
    try:
        record["cases"] = [Result(**case) for case in record["cases"]]
        return Document(**{key: record[key] for key in _KEYS if key in record}, name=str(path))
    except (KeyError, TypeError) as error:
        cause = f"kernelgate {__version__} cannot read a result of {record['kernelgate']}"
        raise GateError(f"{path}: {cause}") from error


def _checksum(text: str | bytes) -> str:
    """Of the values, so that a formatter may change white space, order, and 1.0 to 1."""
    values = json.loads(text, parse_int=float)
    values.pop("sha256", None)
    return json_digest(values)

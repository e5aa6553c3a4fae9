"""What the user asked of a run."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kernelgate.decorator import Promises
from kernelgate.errors import GateError

from .protocol import Load
from .shipped import BUNDLED, is_engine

DEFAULT_TIMEOUT_SECONDS = 60.0
ENGINE_TIMEOUT_SECONDS = 900.0  # any launch may compile, and some kernels take minutes
# NVIDIA's, which HIP reads too unless its own is set; HIP's; and Intel's.
_CUDA, _HIP, _XPU = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
_ROCR = "ROCR_VISIBLE_DEVICES"  # AMD's driver applies it first, so HIP counts within what it leaves


@dataclass(frozen=True)
class Options:
    paths: Sequence[Path]
    impl: str = "cuda"  # for a program or for delivered outputs, only their name
    patterns: Sequence[str] = ()
    stop_at_failure: bool = False
    json_path: Path | None = None
    junit_path: Path | None = None
    html_path: Path | None = None
    shard: tuple[int, int] = (1, 1)
    strict: bool = False
    stress: bool = False
    known_failures: Path | None = None
    baseline: Path | None = None
    device: int | Literal["cpu"] | None = None
    timeout: float | None = None  # None leaves it to `deadline`
    save_failures: Path | None = None
    in_process: bool = False
    workers: int | None = None  # None leaves it to the gate
    program: Sequence[str] = ()  # its command line
    delivered: Path | None = None  # the folder of outputs, for `gate check`
    again: bool = False  # judge them although they have been judged before
    profiles: Sequence[str] = ()  # each [OP=]NAME
    promises: Sequence[str] = ()
    ops: Sequence[Path] = ()  # files of operations, whose mistakes can then be named
    is_timed: bool = False  # by `gate bench`

    @property
    def is_bundled(self) -> bool:
        return self.impl in BUNDLED and not (self.program or self.delivered)

    @property
    def is_shipped(self) -> bool:
        """Bundled, or an engine's adapter."""
        return self.is_bundled or (is_engine(self.impl) and not (self.program or self.delivered))

    @property
    def deadline(self) -> float:
        """The seconds that one launch may take."""
        of_engine = self.is_shipped and not self.is_bundled
        return self.timeout or (ENGINE_TIMEOUT_SECONDS if of_engine else DEFAULT_TIMEOUT_SECONDS)

    @property
    def pace(self) -> float:
        """The deadline that guards fit their work to. Time for compiling is not theirs to spend."""
        return self.timeout or DEFAULT_TIMEOUT_SECONDS

    @property
    def needs_one_worker(self) -> bool:
        return self.stop_at_failure or self.in_process

    def inputs(self) -> Iterator[Path]:
        """The files that the run reads, which it must not write."""
        yield from (*self.paths, *self.ops, *filter(None, [self.known_failures, self.baseline]))
        for folder in self.paths:
            yield from folder.glob("*.h5")
        if self.program:
            yield from named_files(self.program).values()
        elif self.delivered:
            yield from exported_files(self.delivered)
        elif not self.is_shipped:
            yield Path(self.impl)

    def promised(self) -> Promises:
        return Promises(
            batch_invariant="batch_invariant" in self.promises,
            deterministic="nondeterministic" not in self.promises,
        )

    def to_load(self, folder: Path | None = None) -> Load:
        """What a worker must know. `folder` is for a program's cases."""
        return Load(self.impl, isinstance(self.device, int), self.program, self.promised(), folder)

    def promise_words(self) -> list[str]:
        """As on the command line."""
        flags = ("--profile", self.profiles), ("--promise", self.promises)
        return [word for flag, values in flags for value in values for word in (flag, value)]

    def device_environment(self) -> dict[str, str]:
        """Hiding the other GPUs selects one for every library alike."""
        if self.device is None:
            return {}
        if self.device == "cpu":
            hidden = {_CUDA: "", _HIP: "-1", "ONEAPI_DEVICE_SELECTOR": "*:cpu"}
            return hidden | {"JAX_PLATFORMS": "cpu", "KERNELGATE_ON_CPU": "1"}  # nothing hides MPS
        _visible_device(_ROCR, self.device)
        names = [_CUDA, _XPU, *[_HIP] * (_HIP in os.environ)]
        return {name: _visible_device(name, self.device) for name in names}


def _visible_device(variable: str, number: int) -> str:
    """--device counts among the GPUs that the environment leaves visible."""
    if (visible := os.environ.get(variable)) is None:
        return str(number)
    if number >= len(devices := visible.replace(",", " ").split()):
        raise GateError(f"no GPU {number}: {variable} is {visible!r}")
    return devices[number]


def named_files(words: Iterable[str]) -> dict[str, Path]:
    """Whatever in a command line may be a file: also in --flag=FILE, `sh -c '...'`, or on PATH."""
    files = {}
    for word in words:
        for name in word, word.rpartition("=")[2], *re.split(r"""[\s=;&|<>()'"]+""", word):
            files[name] = Path(name)
            if program := shutil.which(name):
                files[program] = Path(program)
    return files


def exported_files(folder: Path) -> Iterator[Path]:
    """The manifests and tensors in a folder from `gate export`."""
    return (path for path in folder.rglob("*") if path.suffix in (".txt", ".bin", ".safetensors"))

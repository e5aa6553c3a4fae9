"""What the user asked of a run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kernelgate.decorator import Promises
from kernelgate.errors import GateError

DEFAULT_TIMEOUT_SECONDS = 60.0
BUNDLED = {"cuda": "cupy", "cpu": "numpy"}  # each --impl that is no file, with its array library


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
    device: int | Literal["cpu"] | None = None
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    save_failures: Path | None = None
    in_process: bool = False
    workers: int | None = None  # None leaves it to the gate
    program: Sequence[str] = ()  # its command line
    delivered: Path | None = None  # the folder of outputs, for `gate check`
    profiles: Sequence[str] = ()  # each [OP=]NAME
    promises: Sequence[str] = ()
    ops: Sequence[Path] = ()  # files of operations, whose mistakes can then be named

    @property
    def is_bundled(self) -> bool:
        return self.impl in BUNDLED and not (self.program or self.delivered)

    @property
    def needs_one_worker(self) -> bool:
        return self.stop_at_failure or self.in_process

    def promised(self) -> Promises:
        return Promises(
            batch_invariant="batch_invariant" in self.promises,
            deterministic="nondeterministic" not in self.promises,
        )

    def promise_words(self) -> list[str]:
        """As on the command line."""
        flags = ("--profile", self.profiles), ("--promise", self.promises)
        return [word for flag, values in flags for value in values for word in (flag, value)]

    def device_environment(self) -> dict[str, str]:
        """Hiding the other GPUs selects one for every library alike."""
        if self.device is None:
            return {}
        if self.device == "cpu":
            return {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return {"CUDA_VISIBLE_DEVICES": str(self.device)}
        if self.device >= len(devices := visible.split(",")):
            raise GateError(f"no GPU {self.device}: CUDA_VISIBLE_DEVICES is {visible!r}")
        return {"CUDA_VISIBLE_DEVICES": devices[self.device]}

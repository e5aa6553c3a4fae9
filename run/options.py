"""What the user asked of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

DEFAULT_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class Options:
    paths: Sequence[Path]
    impl: str = "cuda"
    patterns: Sequence[str] = ()
    stop_at_failure: bool = False
    json_path: Path | None = None
    strict: bool = False
    stress: bool = False
    known_failures: Path | None = None
    device: int | None = None
    timeout: float = DEFAULT_TIMEOUT_SECONDS

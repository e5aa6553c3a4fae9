"""The `--known-failures` file: lines of `GLOB  reason`, blank lines and # comments."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from kernelgate.errors import GateError


def read_known_failures(path: Path | None) -> dict[str, str]:
    """Each glob's reason, in the file's order."""
    reasons: dict[str, str] = {}
    for number, line in enumerate(_text(path).splitlines() if path else [], 1):
        match line.strip().split(maxsplit=1):
            case [glob, *_] if glob.startswith("#"):
                pass
            case [glob]:
                raise GateError(f"{path}, line {number}: {glob} has no reason; write GLOB  reason")
            case [glob, reason]:
                reasons.setdefault(glob, reason)
    return reasons


def reason_for(case_id: str, reasons: Mapping[str, str]) -> str | None:
    return next((reason for glob, reason in reasons.items() if fnmatchcase(case_id, glob)), None)


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise GateError(f"{path}: cannot read it: {error.strerror}") from error
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise GateError(f"{path}, line {number}: not UTF-8 text; save it as UTF-8") from error

"""`gate check` notes which outputs it has judged, so that they cannot pass for a later run's.

Each case's folder has its own note, so shards can check one export side by side.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kernelgate.entry import Entry
from kernelgate.errors import GateError
from kernelgate.files import write_text
from kernelgate.terminal import count

from ..job import Job
from ..options import Options
from . import folders

_NOTE = "judged.txt"


def _stamps(folder: Path, case: Job | Entry) -> set[str]:
    """Writing a file changes its time, even if the bytes stay the same. Moving it does not."""
    stamps = set()
    for path in folders.output_paths(folder, case):
        with suppress(OSError):
            found = path.stat()
            stamps.add(f"{path.name} {found.st_size} {found.st_mtime_ns}")
    return stamps


def mark_judged(folder: Path, case: Job | Entry, *, must: bool) -> None:
    if stamps := _stamps(folder, case):
        try:
            write_text(folder / _NOTE, "".join(f"{stamp}\n" for stamp in sorted(stamps)))
        except GateError as error:
            if must:
                raise GateError(f"{error}; --again judges outputs without that note") from error


def _was_judged(folder: Path, case: Job | Entry) -> bool:
    try:
        noted = (folder / _NOTE).read_text("utf-8", errors="replace").splitlines()
    except OSError:
        return False
    return not _stamps(folder, case).isdisjoint(noted)


def refuse_judged(options: Options, delivered: Path, entries: Sequence[Entry]) -> None:
    stale = []
    for entry in entries:
        folder = delivered / folders.relative_path(entry.id)
        batches = folder.glob("rows-*") if options.promised().batch_invariant else ()
        if any(_was_judged(one, entry) for one in (folder, *batches)):
            stale.append(entry.id)
    if stale:
        raise GateError(
            f"{delivered}: the outputs of {count(len(stale), 'case')}, such as {stale[0]}, were "
            "judged before and not written since; run the program again, or give --again"
        )

"""`gate bench --baseline`: finds the cells that have become slower, or are no longer timed."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from kernelgate.errors import GateError

from ..baseline import listed
from ..report.summary import gpu_of
from .rates import Timed

_LEAST_MARGIN = 0.03  # runs differ by more than the samples within one do


@dataclass(frozen=True)
class Cell:
    id: str
    impl: str
    kernel: str
    device: str
    median_us: float
    spread: float

    def __post_init__(self) -> None:
        are_names = all(
            type(name) is str for name in (self.id, self.impl, self.kernel, self.device)
        )
        if not (are_names and 0 < self.median_us < math.inf and 0 <= self.spread < math.inf):
            raise ValueError(self)


class Baseline:
    def __init__(self, path: Path, impls: Sequence[str]) -> None:
        self._path, cells = path, _read_cells(path)
        old_impls = {cell.impl for cell in cells}
        # One implementation against one: the file or the program may have another name now.
        names = (
            dict(zip(old_impls, impls, strict=True)) if len(old_impls) == len(impls) == 1 else {}
        )
        self._cells: dict[tuple[str, str], list[Cell]] = {}
        for cell in cells:
            if (impl := names.get(cell.impl, cell.impl)) in impls:
                self._cells.setdefault((cell.id, impl), []).append(cell)
        if not self._cells:
            raise GateError(f"{path}: it times {', '.join(sorted(old_impls))}, and this run none")

    def leave_out(self, cells: Iterable[tuple[str, str]]) -> None:
        """Each is a case's id and an implementation that the user chose not to time."""
        for cell in cells:
            self._cells.pop(cell, None)

    def _before(self, one: Timed) -> Cell | None:
        cells = self._cells.get((one.result.id, one.result.impl), [])
        own = [cell for cell in cells if cell.kernel == one.result.kernel]
        return next(iter(own or (cells if len(cells) == 1 else ())), None)

    def _change(self, one: Timed) -> float | None:
        """The ratio of the times, if it lies beyond their spreads."""
        if not (old := self._before(one)):
            return None
        if (then := gpu_of(old.device)) != (now := gpu_of(one.result.device)):
            raise GateError(f"{self._path}: it was timed on {then}, and this run is on {now}")
        ratio = one.speed.median_us / old.median_us
        margin = max(old.spread + one.speed.spread, _LEAST_MARGIN)
        return ratio if max(ratio, 1 / ratio) > 1 + margin else None

    def is_slower(self, one: Timed) -> bool:
        return (self._change(one) or 1) > 1

    def untimed(self, selected: Sequence[str], timed: Sequence[Timed]) -> list[str]:
        rest = self._cells.keys() - {(one.result.id, one.result.impl) for one in timed}
        return [f"{case_id} with {impl}" for case_id, impl in sorted(rest) if case_id in selected]

    def lines(self, selected: Sequence[str], timed: Sequence[Timed]) -> Iterator[str]:
        changes = sorted(
            (ratio, f"{one.result.id} with {one.result.impl} takes {ratio:.2f} times as long")
            for one in timed
            if (ratio := self._change(one))
        )
        slower = [text for ratio, text in reversed(changes) if ratio > 1]
        faster = [text for ratio, text in changes if ratio < 1]
        yield from listed("slower", slower)
        yield from listed("faster", faster)
        yield from listed("no longer timed", untimed := self.untimed(selected, timed))
        new = sum(not self._before(one) for one in timed)
        yield (
            f"against {self._path}: {len(slower):,} slower, {len(faster):,} faster, "
            f"{len(untimed):,} no longer timed, {new:,} not in it"
        )


def _read_cells(path: Path) -> list[Cell]:
    try:
        records = json.loads(path.read_bytes())["cases"]
        cells = [
            Cell(**{key.name: one[key.name] for key in fields(Cell)})
            for one in records
            if "median_us" in one
        ]
    except OSError as error:
        raise GateError(f"{path}: cannot read it: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise GateError(f"{path}: damaged, or not a result of `gate bench --json`") from error
    if not cells:
        raise GateError(f"{path}: it holds no time; a baseline comes from `gate bench --json`")
    return cells

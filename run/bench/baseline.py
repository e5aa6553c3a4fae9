"""`gate bench --baseline`: finds the cells that have become slower, or are no longer timed."""

import json
import math
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path

from kernelgate.errors import GateError

from ..baseline import listed
from ..report.summary import gpu_of, grouped
from ..results import Result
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


Entered = tuple[str, str, str]  # a case's id, an implementation and its kernel


class Baseline:
    def __init__(self, path: Path, impls: Sequence[str]) -> None:
        self._path, cells = path, _read_cells(path)
        old_impls = {cell.impl for cell in cells}
        # A file may be given by another path now, and a lone one by another name.
        names = {
            old: new
            for old, new in product(old_impls - {*impls}, {*impls} - old_impls)
            if Path(old).name == Path(new).name or len(old_impls) == len(impls) == 1
        }
        renamed = (replace(cell, impl=names.get(cell.impl, cell.impl)) for cell in cells)
        self._cells = grouped((cell for cell in renamed if cell.impl in impls), _place)
        if not self._cells:
            raise GateError(f"{path}: it times {', '.join(sorted(old_impls))}, and this run none")

    def narrow(self, ids: Collection[str], offered: Set[Entered], chosen: Set[Entered]) -> None:
        """To the selected cases, and less the kernels that the user chose not to time."""
        left_out = offered - chosen
        unwanted = {one[:2] for one in left_out} - {one[:2] for one in chosen}
        kept = (
            cell
            for place, cells in self._cells.items()
            for cell in cells
            if cell.id in ids and place not in unwanted and (*place, cell.kernel) not in left_out
        )
        self._cells = grouped(kept, _place)
        if not self._cells:
            raise GateError(f"{self._path}: it times none of the selected cases and kernels")

    def _pairs(self, timed: Sequence[Timed]) -> Iterator[tuple[Cell, Timed]]:
        """By name. But the fastest kernel also answers for faster ones that are not timed now."""
        for place, own in grouped(timed, lambda one: _place(one.result)).items():
            fastest = min(own, key=lambda one: one.speed.median_us)
            others = {one.result.kernel for one in own if one is not fastest}
            for one in own:
                olds = (
                    old
                    for old in self._cells.get(place, ())
                    if old.kernel == one.result.kernel
                    or (one is fastest and old.kernel not in others)
                )
                if old := min(olds, key=lambda cell: cell.median_us, default=None):
                    yield old, one

    def _changes(self, timed: Sequence[Timed]) -> Iterator[tuple[float, Timed]]:
        """The ratios of the times that lie beyond their spreads."""
        for old, one in self._pairs(timed):
            if (then := gpu_of(old.device)) != (now := gpu_of(one.result.device)):
                raise GateError(f"{self._path}: it was timed on {then}, and this run is on {now}")
            ratio = one.speed.median_us / old.median_us
            if max(ratio, 1 / ratio) > 1 + max(old.spread + one.speed.spread, _LEAST_MARGIN):
                yield ratio, one

    def has_slower(self, timed: Sequence[Timed]) -> bool:
        return any(ratio > 1 for ratio, _ in self._changes(timed))

    def untimed(self, timed: Sequence[Timed]) -> list[str]:
        rest = self._cells.keys() - {_place(one.result) for one in timed}
        return [f"{case_id} with {impl}" for case_id, impl in sorted(rest)]

    def lines(self, timed: Sequence[Timed]) -> Iterator[str]:
        changes = sorted(
            (ratio, f"{one.result.id} with {one.result.impl} takes {ratio:.2f} times as long")
            for ratio, one in self._changes(timed)
        )
        slower = [text for ratio, text in reversed(changes) if ratio > 1]
        faster = [text for ratio, text in changes if ratio < 1]
        yield from listed("slower", slower)
        yield from listed("faster", faster)
        yield from listed("no longer timed", untimed := self.untimed(timed))
        new = len(timed) - len([*self._pairs(timed)])
        yield (
            f"against {self._path}: {len(slower):,} slower, {len(faster):,} faster, "
            f"{len(untimed):,} no longer timed, {new:,} not in it"
        )


def _place(one: Cell | Result) -> tuple[str, str]:
    return one.id, one.impl


def _read_cells(path: Path) -> list[Cell]:
    try:
        document = json.loads(path.read_bytes())
        cells = [
            Cell(**{key.name: one[key.name] for key in fields(Cell)})
            for one in document["cases"]
            if "median_us" in one
        ]
    except OSError as error:
        raise GateError(f"{path}: cannot read it: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise GateError(f"{path}: damaged, or not a result of `gate bench --json`") from error
    if not cells:
        raise GateError(f"{path}: it holds no time; a baseline comes from `gate bench --json`")
    if not document.get("complete"):
        raise GateError(f"{path}: that run did not finish, so it is no baseline")
    return cells

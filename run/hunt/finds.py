"""What a hunt has found in one kernel: which failures are new, their files, and their lines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count as counting
from os.path import lexists
from pathlib import Path
from tempfile import TemporaryDirectory

from kernelgate.errors import GateError
from kernelgate.reader import VectorFile
from kernelgate.terminal import count, say
from kernelgate.writer import write_vectors

from ..causes import with_names
from ..console import failure_lines, rerun_command
from ..pool.schedule import Pool
from ..results import Result
from ..symptoms import Symptom, symptom_of
from ..verdict import Finished
from .points import Point
from .quarry import Quarry
from .region import Region
from .shrink import Lead

_MOST_LEADS = 10  # for one kernel. After these, only a failure that looks new is followed
_MOST_PLACES = 3  # for one cause
_MOST_EVIDENCE = 48
_MARGINAL = 4  # times its limit. Such a failure comes and goes by chance, and so do its edges


@dataclass(frozen=True)
class _Place:
    point: Point
    region: Region
    symptom: Symptom
    result: Result


@dataclass
class _Cause:
    places: list[_Place]  # the first few have files
    cases: int = 0
    elsewhere: int = 0  # of those, the ones outside the regions that are shown

    def count(self, point: Point) -> None:
        self.cases += 1
        self.elsewhere += not any(place.region.holds(point) for place in _shown(self))


@dataclass
class Finds:
    quarry: Quarry
    folder: Path
    _causes: list[_Cause] = field(default_factory=list)
    _leads: int = 0
    _unsorted: int = 0

    @property
    def results(self) -> list[Result]:
        """One for each file."""
        return [
            replace(one, remarks=_remarks(cause), rerun=rerun_command(self.quarry.options, one))
            for cause in self._causes
            for one in (place.result for place in _shown(cause))
        ]

    def loses_worker(self, point: Point) -> bool:
        """Whether it is known to crash or hang there, which costs much and tells nothing new."""
        places = (place for cause in self._causes for place in cause.places)
        lost = (one for one in places if one.result.verdict in ("crash", "timeout"))
        return any(one.region.holds(point) for one in lost)

    def add(
        self, pool: Pool, point: Point, failure: Finished, cost: float, is_over: Callable[[], bool]
    ) -> None:
        symptom = symptom_of(failure)
        if cause := self._cause_at(point, symptom):
            cause.count(point)
            return
        places = (place for cause in self._causes for place in cause.places)
        is_spent = self._leads >= 2 * _MOST_LEADS or is_over()
        if (is_spent or self._leads >= _MOST_LEADS) and any(
            one.result.verdict == failure.result.verdict
            if is_spent
            else symptom.is_like(one.symptom)
            for one in places
        ):
            self._unsorted += 1
            return
        lead, name = Lead(self.quarry, point, failure, cost), None
        try:
            if not self._causes:
                say(f"failing: {failure.result.id}   {failure.result.lines[0]} (more at the end)")
            lead.follow(pool, lambda *seen: self._cause_at(*seen) is not None, is_over)
            if lead.repeats and not self._cause_at(lead.point, lead.symptom):
                name = self._name(lead)
        finally:  # an interrupted hunt keeps it, as small as it is by now
            self._file(lead, name, symptom).count(point)

    def _cause_at(self, point: Point, symptom: Symptom) -> _Cause | None:
        for cause in self._causes:
            for place in cause.places:
                if place.region.holds(point) and place.symptom.is_like(symptom):
                    return cause
        return None

    def _file(self, lead: Lead, name: str | None, first: Symptom) -> _Cause:
        if cause := self._cause_at(lead.point, lead.symptom):
            return cause
        self._leads += 1
        result = lead.failure.result
        result = replace(result, lines=[*result.lines, _where(lead)], looks_like=name)
        place = _Place(lead.point, lead.region, symptom_of(lead.failure), result)
        if cause := next((one for one in self._causes if _is_one(one.places[0], place)), None):
            cause.places.append(place)
        else:
            self._causes.append(cause := _Cause([place]))
        if _shown(cause)[-1] is place:
            cause.places[-1] = replace(place, result=replace(result, file=str(self._save(lead))))
        cause.places += [replace(cause.places[-1], symptom=one) for one in (first, lead.symptom)]
        return cause

    def _name(self, lead: Lead) -> str | None:
        """The probes that failed alike are the evidence for what the kernel does."""
        probes = lead.evidence.values()
        alike = [p for p in probes if p.wrong and lead.symptom.is_like(symptom_of(p))]
        passed = [one for one in probes if one.result.verdict == "pass"]
        evidence = [lead.failure, *_spread(alike), *_spread(passed)]
        named = with_names(self.quarry.together(evidence), self.quarry.options.ops)
        return named[0].result.looks_like

    def _save(self, lead: Lead) -> Path:
        """Each find has a file of its own, so that no earlier one is ever rewritten."""
        point, task, space = lead.point, lead.failure.task, self.quarry.points.space
        case = task.vectors.read(task.entry)
        offer = next(one for one in space.offers(point.values) if one.kind == point.kind)
        if (whole := offer.build(point.seed, None)) and whole.id == case.id:
            case = replace(whole, rules={**whole.rules, **case.rules})  # for any kernel's profile
        stem = f"{case.op}-{case.id.rpartition('-')[2]}"
        cases, origin = [*lead.before, case], {"hunt": _where(lead), **space.origin}
        with TemporaryDirectory() as folder:
            write_vectors(new := Path(folder, "find.h5"), cases, origin)
            content = _content(new)
        paths = (self.folder / f"{stem}{f'-{n}' * (n > 1)}.h5" for n in counting(1))
        path = next(p for p in paths if not lexists(p) or _content(p) == content)
        if not path.exists():
            write_vectors(path, cases, origin)
        return path

    def lines(self) -> Iterator[str]:
        for cause in self._causes:
            first, *others = (place.result for place in _shown(cause))
            also = [f"also {one.lines[-1]} ({one.file})" for one in others]
            yield from failure_lines(self.quarry.options, first, [*also, *_remarks(cause)])
        if self._unsorted:
            op = self.quarry.task.entry.op
            yield f"{op}: {count(self._unsorted, 'more failure')} not followed up; mend these first"


def _where(lead: Lead) -> str:
    if lead.before:
        return "it fails only after another case of its shape: run its whole file, without -k"
    if not lead.repeats:
        return "it passed when it ran again: it depends on earlier calls or on chance"
    return f"fails for: {lead.region}"


def _remarks(cause: _Cause) -> list[str]:
    some = f", {cause.elsewhere:,} of them elsewhere" * bool(cause.elsewhere)
    return [f"{count(cause.cases, 'case')} of the hunt failed like this{some}"]


def _shown(cause: _Cause) -> list[_Place]:
    distinct: dict[str, _Place] = {}
    for place in cause.places:
        distinct.setdefault(place.result.lines[-1], place)
    return list(distinct.values())[:_MOST_PLACES]


def _is_one(old: _Place, new: _Place) -> bool:
    """Without names, faults that look alike are two if one has a closed range of a size."""
    if old.result.looks_like and new.result.looks_like:
        return old.result.looks_like == new.result.looks_like
    if not old.symptom.is_like(new.symptom):
        return False
    return not any(
        a.region.shuts_out(b.point) and not 1 < (a.result.used or 0) < _MARGINAL
        for a, b in ((old, new), (new, old))
    )


def _spread(probes: Sequence[Finished]) -> Sequence[Finished]:
    return probes[:: 1 + len(probes) // _MOST_EVIDENCE]


def _content(path: Path) -> object:
    """The cases with their rules: the same inputs may have had another formula."""
    with suppress(GateError), VectorFile(path) as vectors:
        return [vectors.manifest[key] for key in ("operations", "cases", "tensors")]
    return None

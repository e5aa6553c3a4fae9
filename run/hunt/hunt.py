"""`gate hunt`: spare cores build rounds of cases, while the pool launches the round before."""

import math
import random
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path

from kernelgate.case import Case
from kernelgate.catalog import load_catalog
from kernelgate.errors import GateError
from kernelgate.forks import forked, usable_cores
from kernelgate.marks import Candidate, choose_marks, is_telling
from kernelgate.space import Space
from kernelgate.terminal import count, progress, say

from ..console import failure_lines, summary_lines
from ..decision import conclude
from ..known_failures import read_known_failures
from ..options import Options
from ..plan import Plan, Task, make_plan
from ..pool.runners import Runner
from ..pool.schedule import Pool
from ..pool.workers import Workers
from ..protocol import Loaded
from ..report.document import Findings
from ..report.write import write_results
from ..results import faults_at_exit
from ..spelling import near_miss
from ..unmet import unmet_lines
from ..verdict import Finished
from .finds import Finds
from .held import Held, entry_of
from .order import Order
from .points import Drawn, Points, Wish
from .quarry import Quarry
from .tally import MOST_LISTED, Coverage, Tally

_ROUND_COST = 48  # in small cases
_FIRST_ROUND_COSTS = (2, 4, 8, 16)
_ROUNDS_AHEAD = 3  # so a wish always knows the verdicts up to the same earlier round
_WISHES_A_JOB = 8
_COSTLY_GUARDS_EVERY = 48  # rounds of one kernel
_BARREN_ROUNDS = 64  # in a row, after which a kernel has no more turns
_GRACE_SECONDS = 15  # past the end, to shrink what has failed
_LOST_WORKER = ("crash", "timeout")


@dataclass(frozen=True)
class Terms:
    names: Sequence[str]  # of operations or none
    seconds: float
    cases: float
    seed: int
    folder: Path


@dataclass
class _Chase:
    """The state of the hunt for one kernel."""

    quarry: Quarry
    order: Order
    finds: Finds
    coverage: Coverage
    rounds: int = 0
    barren: int = 0
    unbuilt: Counter[str] = field(default_factory=Counter)


_Built = Drawn | str | None  # a string says why the generator failed
_Round = tuple[_Chase, list[Wish], list[Future[list[_Built]]]]


def run_hunt(options: Options, terms: Terms, runner: Runner) -> int:
    findings = Findings()
    write_results(options, findings)
    try:
        _Hunt(options, terms, findings).run(runner)
    finally:
        write_results(options, findings)
    return conclude(options, findings.results)


class _Hunt:
    def __init__(self, options: Options, terms: Terms, findings: Findings) -> None:
        self._options, self._terms, self._findings = options, terms, findings
        has_report = options.json_path or options.junit_path or options.html_path
        self._tally = Tally(MOST_LISTED if has_report else 0)
        self._chases: list[_Chase] = []

    def run(self, runner: Runner) -> None:
        options, terms, findings = self._options, self._terms, self._findings
        began = time.perf_counter()
        _check_folder(terms.folder)
        known = read_known_failures(options.known_failures)
        self._begin(runner)
        builders = min(usable_cores(), _ROUNDS_AHEAD * _ROUND_COST // _WISHES_A_JOB)
        self._start, faults = time.monotonic(), []
        try:
            with ExitStack() as stack:
                submit = stack.enter_context(forked(self._build, builders))
                endless = list(findings.planned) * 1000
                workers = stack.enter_context(Workers(options, runner))
                pool = stack.enter_context(workers.pool_for(endless, known))
                show = stack.enter_context(progress(*self._measure()[::2]))
                self._chase(pool, self._rounds(submit), show)
                endings = pool.finish()
            for ending in endings:
                findings.sources |= ending.sources
            if judged := self._tally.as_results()[-1:]:
                faults = faults_at_exit(endings, judged[0])
        finally:  # an interrupted hunt still says what it has found and covered
            self._report()
        findings.results += faults
        say(*(line for fault in faults for line in failure_lines(options, fault)))
        if idle := [one.quarry.task.entry.op for one in self._chases if not one.rounds]:
            advice = "give more --seconds or --cases, or name fewer operations"
            if not any(result.failed for result in findings.results):
                raise GateError(f"the hunt ended before a case of {', '.join(idle)}; {advice}")
        results = [*self._tally.as_results(), *faults]
        say(*unmet_lines(results))
        say(*summary_lines(options, results, self._tally.total, time.perf_counter() - began))
        findings.complete = True

    def _begin(self, runner: Runner) -> None:
        options, terms, findings = self._options, self._terms, self._findings
        spaces = _spaces(options, terms.names, runner)
        plan = _plan(options, spaces, terms.seed, loaded := runner.load())
        findings.planned, findings.notes = plan.tasks, plan.notes if terms.names else loaded.notes
        findings.sources |= loaded.sources
        for task in plan.tasks:
            space = spaces[task.entry.op]
            points = Points(space, task.profile, task.kernel.on_gpu)
            quarry = Quarry(options, task, points, terms.seed)
            order = Order(space, terms.seed, options.shard, quarry.unnamed())
            self._chases.append(_Chase(quarry, order, Finds(quarry, terms.folder), Coverage(order)))
        say(*dict.fromkeys(f"device: {task.kernel.device}" for task in plan.tasks))
        say(*(f"{_title(options, task)}, profile {task.profile}" for task in plan.tasks))
        say(*(f"note: {note}" for note in findings.notes))

    def _measure(self) -> tuple[str, int, int]:
        """What the progress counts, how far it is, and its end."""
        if math.isinf(seconds := self._terms.seconds) and not math.isinf(self._terms.cases):
            return "cases", self._tally.total, int(self._terms.cases)
        total = math.ceil(min(seconds, 1e9))
        return "seconds", min(int(time.monotonic() - self._start), total), total

    def _is_late(self, grace: float = 0) -> bool:
        return time.monotonic() > self._start + self._terms.seconds + grace

    def _is_done(self) -> bool:
        has_find = self._options.stop_at_failure and any(c.finds.results for c in self._chases)
        return has_find or self._tally.total >= self._terms.cases or self._is_late()

    def _build(self, job: tuple[int, Wish]) -> _Built:
        try:
            return self._chases[job[0]].quarry.points.draw(job[1])
        except Exception as error:  # one odd shape is not worth the hunt
            return f"{type(error).__name__}: {error} (near {dict(job[1].fixed)})"

    def _rounds(
        self, submit: Callable[[Sequence[tuple[int, Wish]]], Future[list[_Built]]]
    ) -> Iterator[_Round]:
        """The kernels take turns. The first rounds are short, as each case may compile."""
        budgets = chain(_FIRST_ROUND_COSTS, repeat(_ROUND_COST))
        for budget, place in ((one, i) for one in budgets for i in range(len(self._chases))):
            if all(one.barren >= _BARREN_ROUNDS for one in self._chases):
                return
            if (chase := self._chases[place]).barren < _BARREN_ROUNDS:
                wishes, costs, spent = [], chase.order.wishes(), 0.0
                while spent < budget:
                    wish, cost = next(costs)
                    wishes.append(wish)
                    spent += cost
                jobs = [(place, wish) for wish in wishes]
                starts = range(0, len(jobs), _WISHES_A_JOB)
                yield chase, wishes, [submit(jobs[i : i + _WISHES_A_JOB]) for i in starts]

    def _chase(self, pool: Pool, rounds: Iterator[_Round], show: Callable[..., None]) -> None:
        waiting: deque[_Round] = deque()
        shown = 0
        while not self._is_done():
            while len(waiting) <= _ROUNDS_AHEAD and (one := next(rounds, None)):
                waiting.append(one)
            if not waiting:
                return
            chase, wishes, futures = waiting.popleft()
            built = [one for future in futures for one in future.result()]
            self._play(pool, chase, list(zip(wishes, built, strict=True)))
            finds = sum(len(one.finds.results) for one in self._chases)
            for _ in range(shown, shown := self._measure()[1]):
                show(f"{self._tally.judged:,} judged, {count(finds, 'find')}")

    def _play(self, pool: Pool, chase: _Chase, built: Sequence[tuple[Wish, _Built]]) -> None:
        """Verdicts come in any order, but are taken in that of the round."""
        drawn: dict[str, tuple[Wish, Drawn]] = {}
        for wish, one in built:
            if isinstance(one, str) and len(chase.unbuilt) < 3:
                chase.unbuilt[one] += 1
            if not isinstance(one, Drawn) or chase.finds.loses_worker(one.point):
                chase.order.missed(wish)
            elif self._tally.total + len(drawn) < self._terms.cases:
                drawn[one.case.id] = wish, one
        cases = [one.case for _, one in drawn.values()]
        if chase.rounds % _COSTLY_GUARDS_EVERY == len(_FIRST_ROUND_COSTS) + 1:
            cases = _with_one_marked(cases, chase.rounds)
        finished: dict[str, Finished] = {}

        def is_over() -> bool:
            lost = (f.result.failed for f in finished.values() if f.result.verdict in _LOST_WORKER)
            return any(lost) or self._is_late()

        try:
            for answer in chase.quarry.run(pool, cases, is_over):
                finished[answer.result.id] = answer
        except BaseException:
            self._start = -math.inf  # nothing more is launched, but what has failed is kept
            raise
        finally:
            self._learn(pool, chase, [(*drawn[i], finished[i]) for i in drawn if i in finished])

    def _learn(
        self, pool: Pool, chase: _Chase, played: Sequence[tuple[Wish, Drawn, Finished]]
    ) -> None:
        chase.rounds += bool(played)
        chase.barren += 1
        for wish, one, answer in played:
            self._tally.add(answer.result)
            for note in (note for note in answer.notes if note not in self._findings.notes):
                self._findings.notes = [*self._findings.notes, note]
                say(f"note: {note}")
            is_taken = answer.result.verdict != "skip"
            chase.order.learn(wish, one.point, one.cost, one.kinds, is_taken)
            if is_taken:
                chase.coverage.add(wish, one.point)
                chase.barren = 0
        is_over = partial(self._is_late, _GRACE_SECONDS)
        for _, one, answer in sorted(played, key=lambda each: each[1].cost):
            if answer.result.failed and not (self._options.stop_at_failure and chase.finds.results):
                chase.finds.add(pool, one.point, answer, one.cost, is_over)

    def _report(self) -> None:
        findings, tally = self._findings, self._tally
        finds = [result for one in self._chases for result in one.finds.results]
        findings.results = [*tally.listed, *finds]
        if len(findings.results) != tally.total:
            listed = f"this lists its finds and {len(tally.listed):,} that did not fail"
            findings.notes = [*findings.notes, f"the hunt had {tally.total:,} cases; {listed}"]
        for one in self._chases:
            op = one.quarry.task.entry.op
            say(*(f"note: a case of {op} could not be built: {why}" for why in one.unbuilt))
            say(*one.finds.lines())
        for one in self._chases:
            say(*one.coverage.lines(_title(self._options, one.quarry.task, is_short=True)))


def _title(options: Options, task: Task, is_short: bool = False) -> str:
    op, name = task.entry.op, task.kernel.name
    if is_short:
        return op if name == op or options.program else f"{op} ({name})"
    return f"{op}: {options.impl}" + f":{name}" * (not options.program or "#" in name)


def _check_folder(folder: Path) -> None:
    """Before the hunt, and without making it: a hunt that finds nothing leaves nothing."""
    nearest = next(one for one in (folder, *folder.absolute().parents) if one.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise GateError(f"{folder}: cannot write finds there: {error.strerror}") from error


def _spaces(options: Options, names: Sequence[str], runner: Runner) -> dict[str, Space]:
    catalog = load_catalog(options.ops)
    known = catalog.operations()
    if unknown := [name for name in names if name not in known]:
        meant = near_miss(unknown[0], sorted(known))
        raise GateError(
            f"no operation is called {unknown[0]!r}"
            + (f": did you mean {meant!r}?" if meant else ".")
            + f" There are {', '.join(sorted(known))}; --ops makes one of your own known"
        )
    have = list(dict.fromkeys(kernel.op for kernel in runner.load().kernels))
    if lacking := [name for name in names if name not in have]:
        raise GateError(f"{options.impl} has no kernel for {lacking[0]}, only {', '.join(have)}")
    if not names and (foreign := [op for op in have if op not in known]):
        advice = "give its --ops FILE.py, or name the operations to hunt"
        raise GateError(f"{options.impl}: no operation is called {foreign[0]!r}; {advice}")
    return {name: catalog.space(name) for name in names or have}


def _plan(options: Options, spaces: dict[str, Space], seed: int, loaded: Loaded) -> Plan:
    """One task for each kernel, on a case without tensors that stands for the whole space."""
    selection = []
    for op, space in spaces.items():
        rules = dict.fromkeys(space.signature.profiles, ())
        held = Held(space, seed, [Case(f"{op}/hunt", space.signature, "", {}, {}, {}, {}, rules)])
        selection.append((held, held.entries[0]))
    return make_plan(options, list(selection), loaded)


def _with_one_marked(cases: list[Case], turn: int) -> list[Case]:
    """One case gets the costly guards, of those that a file would give them."""
    marks = choose_marks([Candidate(entry_of(c), c.signature, is_telling(c)) for c in cases])
    chosen = random.Random(turn).sample(sorted(marks), min(len(marks), 1))
    return [replace(case, marks=marks[case.id]) if case.id in chosen else case for case in cases]

"""Names the known mistake that a kernel's wrong outputs look like.

A wrong name is worse than none. So a mistake is named only if it predicts the errors themselves,
on nearly all the failing cases that it would break, and no other mistake does as well.
"""

import math
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgate.case import Case
from kernelgate.entry import Entry
from kernelgate.reader import VectorFile

from ..define.operation import Arrays, Model, Operation
from .resemblance import Fit, fit, variety
from .trials import findings, in_profile, judged_by, operation_of, outputs_of

# Work is counted, not timed, so that a loaded machine gives the same answer. A unit is an element
# that a model is run on, some 50 ns. A case that is not examined within the budget gets no name.
_FAILING_WORK, _PASSING_WORK = 40 << 20, 20 << 20
_CALL_WORK = 1 << 14
_SMALL = 1 << 15  # elements
_CLEARLY = 2  # times a limit: no kernel's own noise hides such an error
_ODDS = 4  # cases that a mistake must explain, for each one that it mispredicts
_VARIED = 8  # different values, which no fault gives by chance
_NO_FIT = Fit(close=False, left=1, matters=False, variety=0)

Fits = dict[str, Fit]  # on one case, by the name of each mistake that was tried


@dataclass
class _Guesser:
    """Runs mistakes on cases, while it has work left to spend."""

    operation: Operation
    profile: str
    work: int

    def outputs(self, mistake: Model, case: Case) -> Arrays | None:
        operands = self.operation.operands(case.tiles, case.params).values()
        tiles = [array.shape for array in operands] + [one.tile for one in case.outputs.values()]
        self.work -= _CALL_WORK + sum(map(math.prod, tiles))
        return outputs_of(mistake, case, self.profile, self.operation)


def diagnose(
    vectors: VectorFile,
    profile: str,
    wrong: Mapping[str, Arrays],
    passed: Collection[str],
    ops: Sequence[Path] = (),
    among: Collection[str] = (),
) -> dict[str, str | None]:
    """A mistake's name, or None, for each case that could be examined.

    `wrong` holds one kernel's outputs, one tile of each, by case id. `among` limits the mistakes.
    """
    op = next(entry.op for entry in vectors.entries if entry.id in wrong)
    if not (operation := operation_of(vectors, op, ops)):
        return {}
    mistakes = {model.name: model for model in in_profile(operation.mistakes, profile)}
    mistakes = {name: mistakes[name] for name in among or mistakes}
    table = dict(_examine(vectors, _Guesser(operation, profile, _FAILING_WORK), wrong, mistakes))
    names: dict[str, str | None] = dict.fromkeys(table)
    unclaimed, guesser = dict(table), _Guesser(operation, profile, _PASSING_WORK)
    witnesses = [entry for entry in _in_order(vectors, passed) if not entry.is_tiled]
    while suspects := _likeliest(unclaimed.values()):
        claimed = [i for i, fits in unclaimed.items() if fits.get(suspects[0], _NO_FIT).agrees]
        unclaimed = {i: fits for i, fits in unclaimed.items() if i not in claimed}
        explained = [fits[suspects[0]] for fits in table.values() if suspects[0] in _best(fits)]
        # Many faults give the same few values, such as 0 or NaN. Then all else must agree too.
        is_thin = sum(one.variety - 1 for one in explained) < _VARIED
        if is_thin:
            is_varied = any(variety(got) > _VARIED for i in claimed for got in wrong[i].values())
            holds = len(claimed) == len(table) and (bool(witnesses) or is_varied)
        else:
            others = [fits for i, fits in table.items() if i not in claimed]
            holds = len(explained) > _doubts(suspects[0], others)
        models = [mistakes[name] for name in suspects if holds]
        if is_thin or len(models) > 1:
            models = _passing(models, map(vectors.read, witnesses), guesser)
        if len(models) == 1:
            names |= dict.fromkeys(claimed, models[0].name)
    return names


def _in_order(vectors: VectorFile, ids: Collection[str]) -> list[Entry]:
    """Cheap cases first, but shuffled: on the very smallest, many mistakes are alike."""
    return sorted(
        (entry for entry in vectors.entries if entry.id in ids),
        key=lambda entry: (
            entry.is_tiled,
            max(entry.stored_elements, _SMALL),
            zlib.crc32(entry.id.encode()),
        ),
    )


def _examine(
    vectors: VectorFile,
    guesser: _Guesser,
    wrong: Mapping[str, Arrays],
    mistakes: Mapping[str, Model],
) -> Iterator[tuple[str, Fits]]:
    """Try the mistakes that did best on earlier cases, and the rest only if none of them does.

    A kernel sees the whole of a tiled case, and a model only a tile, with other edges. So such a
    case may confirm a mistake, but it cannot speak against one.
    """
    profile, leaders = guesser.profile, set[str]()
    for entry in _in_order(vectors, wrong):
        case, fits = vectors.read(entry), Fits()
        rules = judged_by(case.rules[profile], wrong[case.id])
        for name in sorted(mistakes, key=lambda name: name not in leaders):
            if leaders and fits.keys() == leaders and (_best(fits) or entry.is_tiled):
                break
            if guesser.work < 0:
                return
            guess = guesser.outputs(mistakes[name], case)
            fits[name] = fit(rules, wrong[case.id], guess) if guess else _NO_FIT
        leaders.update(_best(fits))
        if _best(fits) or not entry.is_tiled:
            yield case.id, fits


def _best(fits: Fits) -> list[str]:
    """The mistakes that explain a case, but for those that do so clearly worse than another."""
    left = {name: one.left for name, one in fits.items() if one.explains}
    return [name for name in left if left[name] <= 2 * min(left.values()) + 1e-3]


def _likeliest(cases: Collection[Fits]) -> list[str]:
    """The mistake that is best on most cases, then the others that none of those rules out."""
    winners = [(fits, _best(fits)) for fits in cases]
    wins = [name for _, best in winners for name in best]
    return [
        name
        for top in sorted(wins, key=wins.count)[-1:]
        for name in dict.fromkeys([top, *wins])
        if all(name in best or name not in fits for fits, best in winners if top in best)
    ]


def _passing(suspects: Sequence[Model], cases: Iterable[Case], guesser: _Guesser) -> list[Model]:
    """The suspects that would pass the cases which the kernel passed."""
    for case in cases:
        if not suspects or guesser.work < 0:
            break
        suspects = [
            model
            for model in suspects
            if not (guess := guesser.outputs(model, case))
            or max(finding.used for finding in findings(case.rules[guesser.profile], guess))
            <= _CLEARLY
        ]
    return list(suspects)


def _doubts(name: str, cases: Iterable[Fits]) -> int:
    """The weight of failing cases that a mistake does not explain.

    Where another mistake does, the kernel may just take another path.
    """
    return sum(_ODDS if fits[name].matters else 1 for fits in cases if not _best(fits))

"""Says what a kernel does where no known mistake fits, by fitting the formula to its outputs.

A wrong description is worse than none, and among hundreds of guesses one may fit a case by chance.
So a guess is made on one case, and must then predict the errors on others.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from kernelgate.entry import Entry
from kernelgate.reader import VectorFile

from ..define.operation import Arrays
from .guesses import guesses
from .resemblance import Fit, variety
from .suspect import Budget, Guess, Suspect
from .trials import in_profile, operation_of

_SEARCH_WORK, _CLAIM_WORK = 60 << 20, 20 << 20  # as in diagnose.py
_HANDY, _LARGEST = 1 << 12, 1 << 19  # stored elements of a case
_WITNESSES = 16
_SEEDS = 3
_MOST_RIVALS, _MOST_TIES = 48, 3
_MISSES = 4  # on which guesses are told apart
_STRAY = 8  # explained cases for each other one, which then is no reason for doubt
_VARIED = 12  # different wrong values, which no guess predicts by chance
_LEFT, _LEFT_ALONE = 0.25, 0.05  # of the error; the second for a guess with little else to show

_Suspects = Callable[[Budget], Iterator[Suspect]]
_Tried = tuple[list[Suspect], list[Suspect]]


@dataclass
class _Rival:
    guess: Guess
    is_local: bool
    fits: dict[str, Fit] = field(default_factory=dict)  # on the cases that it explains
    losses: list[float] = field(default_factory=list)  # these also tell 1/1000 from 1/1024

    def explains(self, suspect: Suspect) -> bool:
        if (outputs := suspect.outputs(self.guess)) is not None:
            one = suspect.fit(outputs, self.is_local)
            if one.close and one.left <= (_LEFT / 2 if self.is_local else _LEFT):
                self.fits[suspect.case.id] = one
                self.losses.append(suspect.loss(outputs))
        return suspect.case.id in self.fits

    def differs(self, other: "_Rival", suspect: Suspect) -> bool:
        ours, theirs = (suspect.outputs(one.guess) for one in (self, other))
        return bool(ours and theirs and not suspect.are_close(ours, theirs))

    @property
    def left(self) -> float:
        return float(np.mean([one.left for one in self.fits.values()]))


@np.errstate(all="ignore")
def describe(
    vectors: VectorFile,
    profile: str,
    wrong: Mapping[str, Arrays],
    ops: Sequence[Path] = (),
    faults: int = _SEEDS,
) -> dict[str, str | None]:
    """As `diagnose`. It answers only if it can describe some cases, by at most so many faults."""
    entries = sorted((entry for entry in vectors.entries if entry.id in wrong), key=_order)
    operation = operation_of(vectors, entries[0].op, ops)
    if not (operation and in_profile(operation.variants, profile)):
        return {}
    budget, names, tried = Budget(_SEARCH_WORK), dict[str, str | None](), set[str]()

    def suspects(budget: Budget) -> Iterator[Suspect]:
        """A fault that lies past the first tile leaves nothing to fit."""
        left = (e for e in entries if not names.get(e.id) and e.stored_elements <= _LARGEST)
        each = (Suspect(operation, profile, vectors.read(e), wrong[e.id], budget) for e in left)
        return (one for one in each if one.wrong)

    for _ in range(faults):
        witnesses = list(islice(suspects(budget), _WITNESSES))
        if names:  # what is left of the tiled cases may just be that fault, past their first tile
            witnesses = [one for one in witnesses if not _is_tiled(one)]
        fresh = [one for one in witnesses if one.case.id not in tried and _variety(one) > 2]
        if not fresh or budget.work < 0:
            break
        tried.add((seed := min(fresh, key=_as_seed)).case.id)
        if ties := _best(seed, witnesses, budget):
            names |= _claimed(ties, suspects)
    return names


def _claimed(
    ties: Sequence[_Rival], suspects: _Suspects, tried: _Tried | None = None
) -> dict[str, str | None]:
    """The cases that the first of these describes, or another that does better on all of them.

    Where an axis has one or two places, many changes are alike: the next row is the one before.
    So cases that are left over cast doubt on a guess, unless the others single it out.
    """
    leader, *others = ties
    hits, misses = tried or _tried(leader, suspects)
    some = misses[:: 1 + len(misses) // _MISSES]
    distinct = (one for one in others if any(one.differs(leader, miss) for miss in some))
    trials = ((_tried(one, suspects), one) for one in islice(distinct, _MOST_TIES))
    its, best = max(trials, key=lambda pair: len(pair[0][0]), default=(([], []), leader))
    if (score := len(its[0])) > len(hits):
        return _claimed([best, *(one for one in others if one is not best)], suspects, its)
    if _STRAY * len(misses) > len(hits) and (score == len(hits) or _is_corner(hits, misses)):
        return {}
    words = "where it is wrong: " * leader.is_local + leader.guess.words
    unnamed = dict.fromkeys(one.case.id for one in misses if not _is_tiled(one))
    return unnamed | {one.case.id: words for one in hits}


def _tried(rival: _Rival, suspects: _Suspects) -> _Tried:
    """The cases that it comes close on and the others, as far as the work lasts."""
    budget, hits, misses = Budget(_CLAIM_WORK), list[Suspect](), list[Suspect]()
    for one in suspects(budget):
        if (outputs := one.outputs(rival.guess)) is None and budget.work < 0:
            break
        (hits if outputs and one.fit(outputs, rival.is_local).close else misses).append(one)
    budget.work = _CLAIM_WORK  # for further questions to these cases
    return hits, misses


def _is_corner(hits: Sequence[Suspect], misses: Sequence[Suspect]) -> bool:
    """Whether some axis stores one or two places in nearly all hits, and more in most misses."""

    def tiny(cases: Sequence[Suspect]) -> Counter[tuple[str, int]]:
        shapes = ((n, t.tile.shape) for one in cases for n, t in one.case.tiles.items())
        return Counter((n, i) for n, shape in shapes for i, size in enumerate(shape) if size <= 2)

    ours, theirs = tiny(hits), tiny(misses)
    return any(5 * ours[axis] >= 4 * len(hits) and 2 * theirs[axis] < len(misses) for axis in ours)


def _order(entry: Entry) -> tuple[float, ...]:
    """Cheap cases first, but shuffled: on the very smallest, many guesses are alike."""
    octaves = math.log2(max(entry.stored_elements / _HANDY, 1))
    return entry.is_tiled, math.ceil(octaves / 2), zlib.crc32(entry.id.encode())


def _is_tiled(suspect: Suspect) -> bool:
    return any(one.tile != one.shape for one in suspect.case.outputs.values())


def _variety(suspect: Suspect) -> int:
    return max(variety(suspect.got[name][mask]) for name, mask in suspect.wrong.items())


def _as_seed(suspect: Suspect) -> tuple[float, ...]:
    """Varied wrong values in several rows, far above the noise, in a case that is cheap to run."""
    rows = max(int(m.reshape(len(m), -1).any(axis=1).sum()) for m in suspect.wrong.values())
    is_finite = all(np.isfinite(got.astype(float)).all() for got in suspect.got.values())
    return (
        -min(_variety(suspect), _VARIED),
        suspect.size > 8 * _HANDY,
        not is_finite,
        -min(rows, 3),
        -min(suspect.error, 10),
        suspect.size,
    )


def _best(seed: Suspect, witnesses: Collection[Suspect], budget: Budget) -> list[_Rival]:
    """Those that explain as many cases as any, and about as closely. The plainest is first."""
    rivals: dict[str, _Rival] = {}
    reserve, budget.work = budget.work // 3, budget.work - budget.work // 3
    for guess in guesses(seed):
        if budget.work < 0 or len(rivals) >= _MOST_RIVALS:
            break
        if guess.words not in rivals and seed.is_promising(seed.outputs(guess)):
            for rival in _Rival(guess, is_local=False), _Rival(guess, is_local=True):
                if rival.explains(seed):
                    rivals[guess.words] = rival
                    break
    budget.work = max(budget.work, 0) + reserve
    alive, asked = list(rivals.values()), [seed]
    for witness in (one for one in witnesses if one is not seed):
        before = [replace(one, fits=dict(one.fits), losses=list(one.losses)) for one in alive]
        for rival in alive:
            rival.explains(witness)
        if budget.work < 0:  # not all of them were tried on it
            alive = before
            break
        asked.append(witness)
        most = max((len(rival.fits) for rival in alive), default=0)
        alive = [rival for rival in alive if len(rival.fits) >= most - 2]
    most = max((len(rival.fits) for rival in alive), default=0)
    best = [rival for rival in alive if len(rival.fits) == most]
    best = [one for one in best if one.left <= 1.5 * min(r.left for r in best) + 0.003]
    losses = [np.mean(rival.losses) for rival in best]
    near = [one for one, loss in zip(best, losses, strict=True) if loss <= min(losses) + 0.75]
    near.sort(key=lambda rival: rival.is_local)
    is_few = len(asked) < min(len(witnesses), 4)
    return near if near and not is_few and _is_proved(near[0], asked) else []


def _is_proved(rival: _Rival, asked: Sequence[Suspect]) -> bool:
    """It must explain most cases. The others may be a second fault's, if it fits many shapes."""
    explained = [one for one in asked if one.case.id in rival.fits]
    if sum(one.variety - 1 for one in rival.fits.values()) < _VARIED:
        return False
    if len(explained) < 3:
        return len(explained) == len(asked) and rival.left <= _LEFT_ALONE
    widths = {max(t.shape[-1] for t in one.case.tiles.values()) for one in explained}
    is_general = len(widths) >= 3 and max(widths) >= 1.5 * min(widths)
    is_exact = rival.left <= _LEFT_ALONE and is_general and 4 * len(explained) >= len(asked)
    return is_exact or 3 * len(explained) >= 2 * len(asked)

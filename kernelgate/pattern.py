"""Says where in an output the wrong elements lie, and what their values have in common."""

from collections.abc import Iterator, Sequence

import numpy as np

from kernelgate.dtypes import F64
from kernelgate.terminal import plural
from kernelgate.tiled import Tiled, corner

_MOST_RUNS = 4
_FEWEST_VALUES = 8  # any few values have some gain
_MOST_VALUES = 1 << 16
_TILE_SIDES = (8, 16, 32, 64, 128, 256)


def describe(
    got: np.ndarray, want: np.ndarray | None, wrong: np.ndarray | None, axes: Sequence[str]
) -> Iterator[str]:
    """Lines on the pattern of a failure. `got` and `want` may be tiles that repeat over `wrong`."""
    is_blank = got.size > 1 and not got.any()
    if wrong is not None and wrong.size > 1 and wrong.any():
        every = range(wrong.ndim)
        hits = [np.asarray(wrong.any(tuple(a for a in every if a != axis))) for axis in every]
        places = [_place(hit, name) for hit, name in zip(hits, axes, strict=False) if not hit.all()]
        scattered = "everywhere" if wrong.mean() > 0.5 else "scattered throughout"
        where = ("; ".join(places) or scattered) + _tile(hits)
        yield f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements out of bounds: {where}"
        if want is not None and not is_blank:
            at_fault = wrong[corner(got.shape)]
            yield from _values(got[at_fault], Tiled(want, got.shape).whole()[at_fault])
    if is_blank:
        yield "the output is all zeros"


def _place(hit: np.ndarray, name: str) -> str:
    runs, spared = _runs(hit), _runs(~hit)
    if len(runs) > 2 and (period := _period(hit, runs)):
        first = _runs(_folded(hit, period))
        return f"{_listed(first, name)} of every {period}"
    if len(runs) == 1 and hit[-1] and len(runs[0]) <= hit.size / 2:
        return f"the last {_listed(runs, name, ',')}"
    if len(spared) <= _MOST_RUNS and np.count_nonzero(hit) > hit.size / 2:
        return f"every {name} but {_numbers(spared)}"
    if len(runs) > _MOST_RUNS:
        return f"{np.count_nonzero(hit):,} of {hit.size:,} {plural(name)}, from {runs[0].start} on"
    return _listed(runs, name)


def _runs(hit: np.ndarray) -> list[range]:
    edges = np.flatnonzero(np.diff(hit, prepend=False, append=False)).reshape(-1, 2)
    return [range(start, end) for start, end in edges]


def _numbers(runs: Sequence[range]) -> str:
    return ", ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)


def _listed(runs: Sequence[range], name: str, comma: str = "") -> str:
    return f"{plural(name) if sum(map(len, runs)) > 1 else name}{comma} {_numbers(runs)}"


def _folded(hit: np.ndarray, period: int) -> np.ndarray:
    return np.bincount(np.flatnonzero(hit) % period, minlength=period) > 0


def _period(hit: np.ndarray, runs: Sequence[range]) -> int | None:
    """The shortest period that predicts the hits. A few wrong values may be in bounds by chance."""
    commonest_gap = int(np.bincount(np.diff([run.start for run in runs])).argmax())
    for period in sorted({commonest_gap, *(1 << power for power in range(1, 13))}):
        folded = _folded(hit, period)
        is_plain = 2 * period < hit.size and len(_runs(folded)) <= _MOST_RUNS and not folded.all()
        if is_plain and hit.sum() >= 0.9 * np.resize(folded, hit.size).sum():
            return period
    return None


def _tile(hits: Sequence[np.ndarray]) -> str:
    """Words for wrong elements that make up one aligned tile of the last two axes."""
    sides = [
        len(runs[0])
        for runs in (_runs(hit) for hit in hits[-2:] if not hit.all())
        if len(runs) == 1 and len(runs[0]) in _TILE_SIDES and runs[0].start % len(runs[0]) == 0
    ]
    return f" (one {sides[0]}x{sides[1]} tile)" if len(sides) == 2 else ""


def _values(got: np.ndarray, want: np.ndarray) -> Iterator[str]:
    if got.size < 2:
        return
    step = 1 + got.size // _MOST_VALUES
    if not got.any():
        yield "they are all zeros"
    elif np.isnan(got).all():
        yield "they are all NaN"
    elif np.isinf(got).all():
        yield "they are all infinite"
    elif gain := _gain(got[::step].astype(F64), want[::step].astype(F64)):
        digits = 3 + max(0, -int(np.log10(abs(gain - 1))))
        yield f"a constant gain: they are {gain:.{digits}g} times the expected values"


@np.errstate(all="ignore")
def _gain(got: np.ndarray, want: np.ndarray) -> float | None:
    """By element, so that large values cannot speak for the small ones."""
    ratios = np.nan_to_num(got / want, nan=np.inf, posinf=np.inf)
    gain = float(np.median(ratios))
    fits = np.abs(ratios - gain) < min(abs(gain - 1) / 2, abs(gain) / 16)
    return gain if len(np.unique(want)) >= _FEWEST_VALUES and fits.mean() > 0.9 else None

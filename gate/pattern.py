"""Says where in an output the wrong elements lie."""

from collections.abc import Iterator, Sequence

import numpy as np

_MOST_RUNS = 4


def describe(got: np.ndarray, wrong: np.ndarray | None, axes: Sequence[str]) -> Iterator[str]:
    """Lines on the pattern of a failure. `got` is the output, or the tile that it repeats."""
    if wrong is not None and wrong.any():
        places = [_place(wrong, axis, name) for axis, name in enumerate(axes)]
        where = "; ".join(filter(None, places)) or "everywhere"
        yield f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements out of bounds: {where}"
    if got.size > 1 and not got.any():
        yield "the output is all zeros"


def _place(wrong: np.ndarray, axis: int, name: str) -> str | None:
    hit = np.asarray(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
    if hit.all():
        return None
    listed, spared = _runs(hit), _runs(~hit)
    if len(spared) <= _MOST_RUNS and np.count_nonzero(hit) > hit.size / 2:
        return f"every {name} but {', '.join(spared)}"
    if len(listed) > _MOST_RUNS:
        return f"{np.count_nonzero(hit):,} of {hit.size:,} {name}s, from {listed[0]} on"
    return f"{name}{'s' * (int(hit.sum()) > 1)} {', '.join(listed)}"


def _runs(hit: np.ndarray) -> list[str]:
    edges = np.flatnonzero(np.diff(hit, prepend=False, append=False)).reshape(-1, 2)
    return [f"{start}" if end == start + 1 else f"{start} to {end - 1}" for start, end in edges]

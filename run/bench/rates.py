"""What `gate bench` makes of its timings: rates, ratios, and the lines that it prints."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgate.entry import Entry
from kernelgate.terminal import count

from ..plan import Task
from ..protocol import Timing
from ..results import Result
from .limits import Limits


@dataclass(frozen=True)
class Speed:
    median_us: float  # of a call that follows an unrelated kernel, as all below but `chain_us`
    chain_us: float  # of a call that follows its like
    spread: float  # between the quartiles, over the median
    limit_us: float | None
    limit_share: float | None
    gb_per_s: float  # of each input and output, once
    tflop_per_s: float
    copy_share: float | None
    method: str
    samples: int
    weight_copies: int
    in_cache: bool
    untimed_steps: bool
    batch: int | None
    batching_gain: float | None = None  # the time of `batch` calls with one row, over this
    ratio: float | None = None  # this time over the first implementation's best


@dataclass(frozen=True)
class Timed:
    task: Task
    result: Result
    speed: Speed


@dataclass(frozen=True)
class Comparison:
    """A rival's time over the first implementation's, each with its fastest kernel for a case."""

    op: str
    first: str
    first_profiles: Sequence[str]
    rival: str
    rival_profiles: Sequence[str]
    cases: int
    geometric_mean: float
    lowest: float
    lowest_case: str
    highest: float
    with_untimed_steps: Sequence[str]  # of the two sides

    def line(self) -> str:
        first, rival = ("/".join(side) for side in (self.first_profiles, self.rival_profiles))
        return (
            f"{self.op}: {self.first} ({first}) is {self.geometric_mean:.2f} times as fast as "
            f"{self.rival} ({rival}), as a geometric mean of {count(self.cases, 'case')}; "
            f"at best {self.highest:.2f}, at worst {self.lowest:.2f} in {self.lowest_case}"
        ) + "".join(f"; {impl} has untimed steps" for impl in self.with_untimed_steps)


def rows_in_batch(entry: Entry) -> int | None:
    inputs, axes = entry.inputs, entry.batch
    return next((inputs[name].shape[axes[name]] for name in inputs if name in axes), None)


def apart_from_batch(entry: Entry) -> str:
    """Equal for the cases that differ only in their values and the size of their batch."""
    shapes = {
        name: [size for axis, size in enumerate(layout.shape) if axis != entry.roles[name].batch]
        for name, layout in {**entry.inputs, **entry.outputs}.items()
    }
    types = [str(layout.dtype) for layout in entry.outputs.values()]
    return json.dumps([entry.op, entry.params, shapes, types], sort_keys=True)


def related(heat: Sequence[Timed], earlier: Sequence[Sequence[Timed]], first: str) -> list[Timed]:
    """Adds the ratios and the batching gains to the speeds of one case."""
    best = _fastest(heat).get(first)

    def completed(one: Timed) -> Speed:
        ratio = one.speed.median_us / best.speed.median_us if best else None
        return replace(one.speed, ratio=ratio, batching_gain=_batching_gain(one, earlier))

    return [replace(one, speed=completed(one)) for one in heat]


def spread_of(timing: Timing) -> float:
    low, median, high = statistics.quantiles(timing.seconds, method="inclusive")
    return (high - low) / median


def measure(task: Task, result: Result, timing: Timing, limits: Limits) -> Timed:
    median, limit_us = statistics.median(timing.seconds), limits.least_us(task.entry, timing.moved)
    gb_per_s = timing.moved / median / 1e9
    found = Speed(
        median_us=median * 1e6,
        chain_us=statistics.median(timing.chained or timing.seconds) * 1e6,
        spread=spread_of(timing),
        limit_us=limit_us,
        limit_share=limit_us / (median * 1e6) if limit_us else None,
        gb_per_s=gb_per_s,
        tflop_per_s=(task.entry.flops or 0) / median / 1e12,
        copy_share=gb_per_s / limits.copy_gb_per_s if limits.copy_gb_per_s else None,
        method=timing.method,
        samples=len(timing.seconds),
        weight_copies=timing.copies,
        in_cache=timing.in_cache,
        untimed_steps=timing.has_untimed_steps,
        batch=rows_in_batch(task.entry),
    )
    return Timed(task, result, found)


def _fastest(heat: Sequence[Timed]) -> dict[str, Timed]:
    """Each implementation's."""
    slowest_first = sorted(heat, key=lambda one: -one.speed.median_us)
    return {one.result.impl: one for one in slowest_first}


def _batching_gain(one: Timed, earlier: Sequence[Sequence[Timed]]) -> float | None:
    """Against the same implementation's best with one row. Only weights can be shared."""
    entry, batch = one.task.entry, one.speed.batch
    if not batch or batch == 1 or entry.inputs.keys() <= entry.batch.keys():
        return None
    kind = apart_from_batch(entry)
    for heat in reversed(earlier):
        single = _fastest(heat).get(one.result.impl)
        if single and single.speed.batch == 1 and apart_from_batch(single.task.entry) == kind:
            return batch * single.speed.median_us / one.speed.median_us
    return None


def compare(heats: Sequence[Sequence[Timed]], first: str) -> list[Comparison]:
    pairs: dict[tuple[str, str], list[tuple[Timed, Timed]]] = {}
    for heat in heats:
        best = _fastest(heat)
        if ours := best.pop(first, None):
            for rival, theirs in best.items():
                pairs.setdefault((ours.result.op, rival), []).append((ours, theirs))
    return [_comparison(some) for some in pairs.values()]


def _comparison(pairs: Sequence[tuple[Timed, Timed]]) -> Comparison:
    ratios = [theirs.speed.median_us / ours.speed.median_us for ours, theirs in pairs]
    ours, theirs = (one.result for one in pairs[ratios.index(min(ratios))])
    return Comparison(
        op=ours.op,
        first=ours.impl,
        first_profiles=sorted({one.result.profile for one, _ in pairs}),
        rival=theirs.impl,
        rival_profiles=sorted({one.result.profile for _, one in pairs}),
        cases=len(pairs),
        geometric_mean=statistics.geometric_mean(ratios),
        lowest=min(ratios),
        lowest_case=ours.id,
        highest=max(ratios),
        with_untimed_steps=sorted(
            {one.result.impl for pair in pairs for one in pair if one.speed.untimed_steps}
        ),
    )


# Each column's title, field and format.
_COLUMNS = (
    ("µs", "median_us", ".2f"),
    ("spread", "spread", ".1%"),
    ("chain µs", "chain_us", ".2f"),
    ("limit µs", "limit_us", ".2f"),
    ("of limit", "limit_share", ".0%"),
    ("GB/s", "gb_per_s", ".1f"),
    ("of copy", "copy_share", ".0%"),
    ("TFLOP/s", "tflop_per_s", ".2f"),
    ("batching", "batching_gain", ".2f"),
    ("ratio", "ratio", ".2f"),
)


def heading(width: int) -> str:
    return "case".ljust(width) + "".join(f" {title:>8}" for title, _, _ in _COLUMNS)


def row(one: Timed, width: int) -> str:
    values = ((getattr(one.speed, field), spec) for _, field, spec in _COLUMNS)
    cells = "".join(f" {'' if value is None else format(value, spec):>8}" for value, spec in values)
    result = one.result
    kernel = f"{result.impl}:{result.kernel}, profile {result.profile}, {one.speed.method}"
    marks = ", in cache" * one.speed.in_cache + ", untimed steps" * one.speed.untimed_steps
    return f"{result.id:{width}}{cells}  {kernel}{marks}"

"""Applies a profile's rules to whole outputs, one repeat of the tile at a time."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kernelgate.dtypes import bits_of, label
from kernelgate.error_map import ErrorMap
from kernelgate.rules import Finding, Rule
from kernelgate.tiled import Layout, Shape, Tiled, corner, repeats


@dataclass(frozen=True)
class Judgement:
    """True if the outputs pass. `used` is the largest share of any limit that they took."""

    used: float
    lines: tuple[str, ...] = ()  # what is wrong, the headline first
    error_map: ErrorMap | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return self.used <= 1

    def __str__(self) -> str:
        return "\n".join(self.lines) or f"pass, at {self.used:.2f} of its limits"


def misfit(name: str, dtype: str, shape: Shape, layout: Layout) -> str | None:
    """What is wrong with an output's type or shape."""
    if dtype != label(layout.dtype):
        return f"{name} has type {dtype}, want {label(layout.dtype)}"
    if shape != layout.shape:
        return f"{name} has shape {list(shape)}, want {list(layout.shape)}"
    return None


def worst_finding(
    rules: Sequence[Rule], layouts: Mapping[str, Layout], outputs: Mapping[str, Tiled]
) -> Finding:
    """The finding that uses most of its limit. Its index and mask refer to the whole output."""
    with np.errstate(all="ignore"):
        findings = [_judge_repeats(rule, layouts, outputs) for rule in rules]
    return max(findings, key=lambda finding: (not finding.passed, finding.used))


def _judge_repeats(
    rule: Rule, layouts: Mapping[str, Layout], outputs: Mapping[str, Tiled]
) -> Finding:
    if not any(outputs[name].tile.size for name in rule.outputs):
        return Finding(rule.outputs[0])
    first = {name: outputs[name].tile[corner(layouts[name].tile)] for name in rule.outputs}
    worst = at_first = rule.judge(first)
    if all(repeats(bits_of(outputs[name].tile), layouts[name].tile) for name in rule.outputs):
        if worst.passed or worst.wrong is None:
            return worst
        return replace(worst, wrong=Tiled(worst.wrong, layouts[worst.output].shape).whole())

    whole = {name: outputs[name].whole() for name in rule.outputs}
    wrong = {name: np.zeros(array.shape, bool) for name, array in whole.items()}
    for windows in zip(*(_windows(layouts[name]) for name in rule.outputs), strict=True):
        window = dict(zip(rule.outputs, windows, strict=True))
        tiles = {name: _padded(whole[name][window[name]], first[name]) for name in first}
        unchanged = all(tiles[name].tobytes() == first[name].tobytes() for name in first)
        finding = at_first if unchanged else rule.judge(tiles)
        if finding.wrong is not None:
            target = wrong[finding.output][window[finding.output]]
            target |= finding.wrong[corner(target.shape)]
        if not finding.used <= worst.used:
            origin = (axis.start for axis in window[finding.output])
            index = tuple(i + start for i, start in zip(finding.index, origin, strict=False))
            worst = replace(finding, index=index)
    return replace(worst, wrong=wrong[worst.output])


def _windows(layout: Layout) -> list[tuple[slice, ...]]:
    axes = (
        [slice(start, start + period) for start in range(0, size, period)]
        for size, period in zip(layout.shape, layout.tile, strict=True)
    )
    return list(itertools.product(*axes))


def _padded(part: np.ndarray, first: np.ndarray) -> np.ndarray:
    """A repeat cut short by the edge is completed from the first, so that its limits apply."""
    tile = first.copy()
    tile[corner(part.shape)] = part
    return tile

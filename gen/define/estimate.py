"""A value with the error that a correct kernel may have in it, and how errors pass through steps.

    |error| <= min(7 · noise, cap) + drift + Σ |shared|

docs/rules.md has the derivation. A part that is absent is the number 0, not an array.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .bounds import SIGMAS

_MOST_SHARED = 12  # a loop would add one a turn


@dataclass(frozen=True)
class Shared:
    """`slope` times unknown numbers in [-1, 1]: one for all the elements that have the same label.

    It keeps its sign, so it cancels where the true error does: a wrong mean leaves a variance
    alone, and a wrong row scale stays a scale through a product.
    """

    slope: Any
    label: Any = 0
    is_noise: bool = False  # an element's noise covers it, but that of a sum does not

    @property
    def size(self) -> Any:
        return 0.0 if self.is_noise else np.abs(self.slope)


@dataclass(frozen=True)
class Estimate:
    value: np.ndarray
    drift: Any = 0.0  # the worst case of errors that may all point one way
    noise: Any = 0.0  # the standard deviation of errors that differ from element to element
    cap: Any = 0.0  # their worst case
    sources: frozenset[Hashable] = frozenset()  # of the noise; common ones are not independent
    shared: Mapping[Hashable, Shared] = field(default_factory=dict)
    ends: tuple[Any, Any] | None = None  # of its range, which may be too lopsided for a radius

    @cached_property
    def spread(self) -> Any:
        return np.minimum(SIGMAS * self.noise, self.cap) if self.sources else 0.0

    @cached_property
    def radius(self) -> Any:
        return sum((one.size for one in self.shared.values()), self.spread + self.drift)

    @cached_property
    def least(self) -> Any:
        low = self.value - self.radius
        return np.fmax(low, self.ends[0]) if self.ends else low

    @cached_property
    def most(self) -> Any:
        high = self.value + self.radius
        return np.fmin(high, self.ends[1]) if self.ends else high

    def erring(self, absolute: Any, relative: Any = 0.0) -> "Estimate":
        """With the error of one more step."""
        drift = self.drift + absolute
        if np.ndim(relative) or relative:
            drift = drift + relative * np.abs(self.value)
        return replace(self, drift=drift, ends=self._wider(absolute, relative))

    def noisy(self, source: Hashable, noise: Any, cap: Any, ends: Any = None) -> "Estimate":
        noise, sources = np.sqrt(self.noise**2 + noise**2), self.sources | {source}
        ends = self._wider(*ends or (cap, 0.0))
        return replace(self, noise=noise, cap=self.cap + cap, sources=sources, ends=ends)

    def _wider(self, absolute: Any, relative: Any) -> tuple[Any, Any] | None:
        if not self.ends:
            return None
        low, high = self.ends
        return low - absolute - relative * np.abs(low), high + absolute + relative * np.abs(high)

    def for_copies(self, source: Hashable) -> "Estimate":
        """Ready to be repeated: every copy of an element has that element's error."""
        if not np.any(own := self.spread + self.drift):
            return self
        label = np.arange(1, self.value.size + 1).reshape(self.value.shape)
        shared = {**self.shared, source: Shared(own, label)}
        return Estimate(self.value, shared=shared, ends=self.ends)

    def keeping(self, keep: Callable[[Hashable, Shared], bool]) -> "Estimate":
        """With the other shared errors as drift."""
        kept = {key: one for key, one in self.shared.items() if keep(key, one)}
        lost = (one.size for key, one in self.shared.items() if key not in kept)
        return replace(self, drift=sum(lost, self.drift), shared=kept)

    def for_a_sum(self, axis: int) -> "Estimate":
        """With only those shared errors that are one number along the axis, and whole arrays."""

        def first(label: Any) -> Any:
            is_spread = np.ndim(label) >= -axis and label.shape[axis]
            return label.take([0], axis) if is_spread else label

        kept = self.keeping(lambda _, one: bool(np.all(one.label == first(one.label))))
        shared = {
            k: replace(s, slope=self.whole(s.slope), label=first(s.label))
            for k, s in kept.shared.items()
        }
        return replace(kept, shared=shared)

    def whole(self, part: Any) -> np.ndarray:
        return np.broadcast_to(part, self.value.shape)

    def settled(self) -> "Estimate":
        """An infinity or a NaN has no error."""
        return self if (finite := np.isfinite(self.value)).all() else self.only(finite)

    def only(self, mask: np.ndarray) -> "Estimate":
        """With no error outside the mask."""
        return self._each(lambda part: np.where(mask, part, 0.0))

    def times(self, slope: Any) -> "Estimate":
        """The errors, after a step with this derivative. No error stays none, at any slope."""
        if isinstance(slope, int) and slope == 1:
            return self
        if np.isfinite(np.sum(slope)):
            return self._each(lambda part, by: part * by, slope)
        return self._each(lambda part, by: np.where(part == 0, 0.0, part * by), slope)

    def _each(self, change: Callable[..., Any], *slope: Any) -> "Estimate":
        size = [np.abs(one) for one in slope]
        drift, noise, cap = (
            change(part, *size) if np.ndim(part) or part else 0.0
            for part in (self.drift, self.noise, self.cap)
        )
        shared = {k: replace(s, slope=change(s.slope, *slope)) for k, s in self.shared.items()}
        return replace(self, drift=drift, noise=noise, cap=cap, shared=shared)


def combined(value: np.ndarray, *parts: Estimate) -> Estimate:
    """A value whose error is the sum of the parts' errors."""
    drift, noise, cap, sources = 0.0, 0.0, 0.0, frozenset[Hashable]()
    shared: dict[Hashable, Shared] = {}
    for part in parts:
        drift = drift + part.drift
        if part.sources:
            is_related = not sources or sources & part.sources
            noise = noise + part.noise if is_related else np.sqrt(noise**2 + part.noise**2)
            cap, sources = cap + part.cap, sources | part.sources
        for key, one in part.shared.items():
            if key not in shared:
                shared[key] = one
            elif one.label is shared[key].label or np.all(one.label == shared[key].label):
                shared[key] = replace(one, slope=shared[key].slope + one.slope)
            else:
                drift = drift + one.size
    total, latest = Estimate(value, drift, noise, cap, sources, shared), [*shared][-_MOST_SHARED:]
    return total.keeping(lambda key, _: key in latest) if len(latest) < len(shared) else total


def rearranged(function: Callable[..., np.ndarray], sources: Sequence[Estimate]) -> Estimate:
    """Errors go where their elements go."""

    def move(parts: Sequence[Any]) -> Any:
        if not any(np.ndim(part) or part for part in parts):
            return 0.0
        return function(*(source.whole(part) for source, part in zip(sources, parts, strict=True)))

    shared = {}
    for key in {key: None for source in sources for key in source.shared}:
        each = [source.shared.get(key, Shared(0.0)) for source in sources]
        slope, label = move([one.slope for one in each]), move([one.label for one in each])
        shared[key] = Shared(slope, label, any(one.is_noise for one in each))
    return Estimate(
        np.asarray(function(*(source.value for source in sources))),
        move([source.drift for source in sources]),
        move([source.noise for source in sources]),
        move([source.cap for source in sources]),
        sources=frozenset().union(*(source.sources for source in sources)),
        shared=shared,
        ends=sources[0].ends
        and (move([s.least for s in sources]), move([s.most for s in sources])),
    )

"""The rule for a top-k choice and its weights. docs/router.md specifies the stored fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from kernelgate.rules.rule import Finding, worst_index

_FLUSHED = 2.0**-126


def slacks_of(
    score: np.ndarray, key: np.ndarray, slack: float, score_slack: float, key_slack: float
) -> np.ndarray:
    slacks = slack + score_slack * score
    return slacks + key_slack * np.abs(key) if key_slack else slacks


def margin_of(key: np.ndarray, key_error: np.ndarray, slacks: np.ndarray) -> np.ndarray:
    return key_error + np.where(np.isinf(key), 0, slacks)


@dataclass(frozen=True)
class TopK:
    """Each row's ids are a legitimate choice of k, and each weight is that of the id beside it.

    One candidate outranks another if its key is larger by more than both errors, or if they are
    twins and its index is smaller. Candidates that neither outranks may swap.
    """

    kind: ClassVar[str] = "top_k"
    ids: str
    weights: str
    specified: np.ndarray  # [rows]: False where ids need only be distinct and in range
    key: np.ndarray  # [rows, candidates]
    key_error: np.ndarray
    twin: np.ndarray | None  # equal numbers mark exact ties; None admits any order and any tie
    group_outranks: np.ndarray  # [rows, groups, groups]: whether the first outranks the second
    top_groups: int
    score: np.ndarray  # [rows, candidates]
    score_error: np.ndarray  # relative
    row_error: np.ndarray  # [rows]: relative, added for each weight
    scale: float
    floor: float | None  # weights are divided by max(their sum, floor); None leaves them
    free_below: float  # where the chosen scores sum to less, weights need only be finite
    # A further absolute error of each score and key, and the shares of their sizes that add to it.
    slack: float = 0.0
    score_slack: float = 0.0
    key_slack: float = 0.0

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.ids, self.weights)

    @cached_property
    def _slacks(self) -> np.ndarray:
        return slacks_of(self.score, self.key, self.slack, self.score_slack, self.key_slack)

    @cached_property
    def key_margin(self) -> np.ndarray:
        return margin_of(self.key, self.key_error, self._slacks)

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        ids = outputs[self.ids]
        return (
            self._invalid(ids)
            or self._wrong_choice(ids)
            or self._wrong_order(ids)
            or self._judge_weights(ids, outputs[self.weights])
        )

    def _fault(self, what: str, wrong: np.ndarray, detail: str) -> Finding:
        return Finding(self.ids, np.inf, what, worst_index(wrong), detail, wrong)

    def _invalid(self, ids: np.ndarray) -> Finding | None:
        count = self.key.shape[1]
        if (outside := (ids < 0) | (ids >= count)).any():
            detail = f"got {ids[outside][0]}, want 0 to {count - 1}"
            return self._fault("id out of range", outside, detail)
        if (repeated := np.tril(ids[:, :, None] == ids[:, None], -1).any(axis=2)).any():
            return self._fault("repeated id", repeated, f"{ids[repeated][0]} is chosen twice")
        return None

    def _outranks(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[row, i, j]: whether candidate first[row, i] outranks second[row, j]."""
        rows = np.arange(len(self.key))[:, None, None]
        a, b = (rows, first[:, :, None]), (rows, second[:, None])
        ahead = self.key[a] - self.key_margin[a] > self.key[b] + self.key_margin[b]
        if self.twin is not None:
            ahead |= (self.twin[a] == self.twin[b]) & (a[1] < b[1])
        return ahead & self.specified[rows]

    def _comparison(self, row: int, got: int, better: int) -> str:
        lower, higher = self.key[row, [got, better]]
        if lower == higher:
            return f"got {got}, but {better} ties with it and the smallest index wins"
        return f"got {got}, but {better} has a larger key ({higher:.8g} against {lower:.8g})"

    def _wrong_choice(self, ids: np.ndarray) -> Finding | None:
        """Some set of top groups must hold the ids, and no candidate that outranks one of them."""
        rows, count = self.key.shape
        groups, each_row = self.group_outranks.shape[1], np.arange(rows)[:, None]
        group_of = ids // (count // groups)
        covers = self.group_outranks | np.eye(groups, dtype=bool)
        # To keep a group is to keep every group that outranks it.
        needs = np.logical_or.accumulate(covers[each_row, :, group_of], axis=1)
        if (beyond := (needs.sum(axis=2) > self.top_groups) & self.specified[:, None]).any():
            place = f"group {group_of[beyond][0]} is not among the best {self.top_groups}"
            return self._fault("wrong group", beyond, f"got {ids[beyond][0]}, whose {place}")

        passed_over = self._outranks(np.arange(count)[None], ids)
        passed_over[each_row, ids] = False
        spoiled = passed_over.reshape(rows, groups, -1).any(axis=2)
        barred = (covers & np.expand_dims(spoiled, 2)).any(axis=1)
        impossible = (barred & needs[:, -1]).any(axis=1) | ((~barred).sum(axis=1) < self.top_groups)
        if not impossible.any():
            return None
        keepable = np.repeat(covers.sum(axis=1) <= self.top_groups, count // groups, axis=1)
        passed_over &= (keepable & impossible[:, None])[:, :, None]
        wrong = np.asarray(passed_over.any(axis=1))
        row, slot = worst_index(wrong)
        better = int(np.argmax(np.where(passed_over[row, :, slot], self.key[row], -np.inf)))
        return self._fault("wrong choice", wrong, self._comparison(row, ids[row, slot], better))

    def _wrong_order(self, ids: np.ndarray) -> Finding | None:
        if self.twin is None:
            return None
        overtaken = np.tril(self._outranks(ids, ids), -1)
        if not overtaken.any():
            return None
        wrong = np.asarray(overtaken.any(axis=1))
        row, slot = worst_index(wrong)
        better = ids[row, np.argmax(overtaken[row, :, slot])]
        return self._fault("wrong order", wrong, self._comparison(row, ids[row, slot], better))

    def weight_bounds(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights that belong to these ids, and their bounds. NaN admits even a NaN."""
        score, error, slack = (
            np.take_along_axis(a, ids, 1) for a in (self.score, self.score_error, self._slacks)
        )
        total, factor = score.sum(axis=1, keepdims=True), np.float64(self.scale)
        is_void, lost = np.isinf(slack), np.zeros_like(total)  # lost: the share of the sum
        if self.floor is not None:
            divisor = np.maximum(total, self.floor)
            error = error + (score * error).sum(axis=1, keepdims=True) / divisor
            factor = factor / divisor
            lost = slack.sum(axis=1, keepdims=True) / np.maximum(total, _FLUSHED)
            is_void = lost >= 0.5
            slack = slack * (1 - 2 * score / divisor)  # its own share of the sum cancels
        want, row_error = score * factor, self.row_error[:, None]
        moved = (slack * np.abs(factor) + np.abs(want) * lost) / (1 - lost) * (1 + row_error)
        bound = np.abs(want) * (error + row_error) + moved + _FLUSHED * (1 + np.abs(factor))
        return want, np.where(is_void, np.nan, np.where(total < self.free_below, np.inf, bound))

    def _judge_weights(self, ids: np.ndarray, got: np.ndarray) -> Finding:
        want, bound = self.weight_bounds(ids)
        used = np.where(np.isfinite(got), np.abs(got - want) / bound, np.inf)
        used[np.isnan(bound)] = 0
        used[~self.specified] = 0
        index = worst_index(used)
        limit = "its bound" if np.isfinite(used[index]) else "wrong value"
        wanted = f"{want[index]:.8g}" if np.isfinite(bound[index]) else "any finite weight"
        detail = f"got {got[index]:.8g}, want {wanted} for id {ids[index]}"
        return Finding(self.weights, float(used[index]), limit, index, detail, used > 1)

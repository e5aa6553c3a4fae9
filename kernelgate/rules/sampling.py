"""The rules for a sampler's probabilities and its draws. docs/sampling.md has their fields."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kernelgate.dtypes import F32, F64
from kernelgate.rules.rule import Finding, worst_index

_FLUSHED = 2.0**-126
_EVEN_ENOUGH = 0.9  # a coin that shows one side more often says little about another coin


def _grain(tokens: int) -> float:
    """What a uniform of 24 bits and a float32 running sum may add to any probability."""
    return 2.0**-24 * (4 + tokens)


def _divergence(share: np.ndarray, due: np.ndarray) -> np.ndarray:
    """Chernoff: n draws stray so far with a chance of at most exp(-n times this)."""
    sides = (share, due), (1 - share, 1 - due)
    return np.asarray(sum(a * np.log(np.maximum(a, 1e-300) / b) for a, b in sides))


@dataclass(frozen=True)
class _Cuts:
    """Which tokens each row must keep, and which it may. Rows repeat, and so do those of `logits`.

    A token is inside a cut if its logit is above the level, or equal with an index up to the last.
    """

    output: str
    logits: np.ndarray
    temperature: np.ndarray  # [rows]: positive
    specified: np.ndarray  # [rows]
    levels: np.ndarray  # [rows, 2]: of the tokens that must be kept, and of those that may
    lasts: np.ndarray  # [rows, 2]
    errors: np.ndarray  # [rows, 2]: a and b, where a probability may be off by exp(a + b |power|)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,)

    def _values(self) -> np.ndarray:
        return self.logits.astype(F32)[np.arange(len(self.levels)) % len(self.logits)]

    def _inside(self, cut: int, row: np.ndarray, token: np.ndarray, x: np.ndarray) -> np.ndarray:
        level = self.levels[row, cut]
        return np.asarray((x > level) | (x == level) & (token <= self.lasts[row, cut]))

    def _about(self, x: np.ndarray, row: int, token: int) -> str:
        """Words for a token of a row whose logits are x."""
        if x[token] == -np.inf:
            return f"token {token} is masked"
        index = np.arange(len(x))
        rank = np.count_nonzero((x > x[token]) | (x == x[token]) & (index <= token))
        least, most = (self._inside(cut, np.array(row), index, x).sum() for cut in (0, 1))
        kept = f"the first {least:,} stay" + f", and up to {most:,} may" * bool(most > least)
        ties = np.count_nonzero(x == x[token]) - 1
        tied = f", ties with {ties:,} more" * bool(ties)
        return f"token {token} (logit {x[token]:.8g}{tied}) has rank {rank:,}; {kept}"


@dataclass(frozen=True)
class Filtered(_Cuts):
    """The tokens with a probability are a legitimate choice, and share it out as a softmax does."""

    kind: ClassVar[str] = "filtered"
    counts: np.ndarray  # [rows, 2]: the fewest and the most tokens that are kept

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        got, x = outputs[self.output], self._values()
        judged, (required, allowed) = self.specified[:, None], self._masks(x)
        kept = (got != 0) & judged
        for what, wrong in (
            ("wrong value", ~np.isfinite(got) & judged),
            ("kept, but must be 0", kept & ~allowed),
            ("dropped, but must be kept", judged & ~kept & required),
        ):
            if wrong.any():
                row, token = index = worst_index(wrong)
                detail = f"got {got[index]:.4g}; {self._about(x[row], row, token)}"
                return Finding(self.output, np.inf, what, index, detail, wrong)
        count, (least, most) = np.count_nonzero(kept, axis=1), self.counts.T
        if (wrong := self.specified & ((count < least) | (count > most))).any():
            (row,) = worst_index(wrong)
            detail = f"{count[row]:,} are kept, want {least[row]:,} to {most[row]:,}"
            wrong = np.broadcast_to(wrong[:, None], x.shape)
            return Finding(self.output, np.inf, "wrong number of tokens", (row, 0), detail, wrong)
        if not kept.any():
            return Finding(self.output)
        want, bound = self._wanted(kept)
        used = np.abs(got[kept] - want) / bound
        wrong = kept.copy()
        wrong[kept] = used > 1
        at = int(np.argmax(used))
        row, token = divmod(int(np.flatnonzero(kept)[at]), x.shape[1])
        detail = f"got {got[row, token]:.8g}, want {want[at]:.8g} among the {count[row]:,} kept"
        return Finding(self.output, float(used[at]), "its bound", (row, token), detail, wrong)

    def nearest(self, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The right probabilities that are most like these, and their bounds."""
        x, judged = self._values(), self.specified[:, None]
        required, allowed = self._masks(x)
        kept = judged & (required | allowed & (got != 0))
        want, bound = np.zeros(x.shape), np.where(judged, np.zeros(x.shape), np.inf)
        if kept.any():
            want[kept], bound[kept] = self._wanted(kept)
        return want, bound

    def _masks(self, x: np.ndarray) -> list[np.ndarray]:
        row, token = np.arange(len(x))[:, None], np.arange(x.shape[1])
        return [self._inside(cut, row, token, x) for cut in (0, 1)]

    def _wanted(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities of the tokens in this mask, and their bounds."""
        x, count = self._values(), np.count_nonzero(kept, axis=1)
        rows = x.max(axis=1), self.temperature, *self.errors.T
        peak, temperature, own, by_power = (np.repeat(a.astype(F64), count) for a in rows)
        power = np.maximum((x[kept] - peak) / temperature, -200)
        terms, starts = np.exp(power), (np.cumsum(count) - count)[count > 0]
        want = terms / np.repeat(np.add.reduceat(terms, starts), count[count > 0])
        return want, want * np.expm1(own - by_power * power) + _FLUSHED


@dataclass(frozen=True)
class Drawn(_Cuts):
    """Each id may be kept, and the draws are as frequent and as independent as they should be.

    Tokens that may go either way have only an upper limit, so an open cut does not matter.
    """

    kind: ClassVar[str] = "drawn"
    chance: float  # at most, that a correct sampler fails any test on one output

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        ids, x = outputs[self.output], self._values()
        if (wrong := (ids < 0) | (ids >= x.shape[1])).any():
            detail = f"got {ids[wrong][0]}, want 0 to {x.shape[1] - 1}"
            return Finding(
                self.output, np.inf, "id out of range", worst_index(wrong), detail, wrong
            )
        rows = np.arange(len(ids)) % len(x)
        if (wrong := self.specified[rows] & ~self._inside(1, rows, ids, x[rows, ids])).any():
            (first,) = index = worst_index(wrong)
            detail = self._about(x[rows[first]], rows[first], ids[first])
            return Finding(self.output, np.inf, "a token that is cut", index, detail, wrong)
        findings = [Finding(self.output), *self._statistics(ids, x)]
        return max(findings, key=lambda finding: finding.used)

    def _statistics(self, ids: np.ndarray, x: np.ndarray) -> Iterator[Finding]:
        period, every = len(x), np.arange(x.shape[1])
        # The chance is shared among the rows' tests and that of the lags.
        surprise = np.log((2 * period + 1) / self.chance)
        coins, sizes, error = np.zeros(len(ids)), 0.0, 0.0
        for row in map(int, np.flatnonzero(self.specified)):
            is_required = self._inside(0, np.array(row), every, x[row])
            own = ids[row::period]
            if is_required.any() and not is_required[own].all():
                yield self._excess(row, x[row], is_required, own, surprise)
            if len(tokens := np.flatnonzero(is_required)) < 2 or len(own) < 2:
                continue
            power = (x[row, tokens].astype(F64) - x[row].max()) / self.temperature[row]
            p = np.exp(power)
            p /= p.sum()
            errors = p * np.expm1(self.errors[row, 0] - self.errors[row, 1] * power)
            slack = errors.sum() + _grain(len(p))
            if (counts := np.bincount(own, minlength=len(every))[tokens]).any():
                yield self._frequencies(row, tokens, counts, p, errors, surprise)
                yield self._variety(row, counts, p, slack, surprise)
            sums = np.cumsum(p)
            middle = np.argmin(np.abs(sums - 0.5))
            if (size := max(sums[middle], 1 - sums[middle])) <= _EVEN_ENOUGH:
                coins[row::period] = ((own <= tokens[middle]) - sums[middle]) * is_required[own]
                sizes, error = sizes + len(own) * size**2, error + len(own) * slack
        if sizes:
            yield self._repetition(coins, sizes, error, surprise)

    def _excess(
        self, row: int, x: np.ndarray, is_required: np.ndarray, own: np.ndarray, surprise: float
    ) -> Finding:
        """Chernoff's bound on the tokens that may be dropped, as if none of them were.

        It has the chance that `_frequencies` sets aside for the prefix of all tokens.
        """
        tokens = np.flatnonzero(self._inside(1, np.array(row), np.arange(len(x)), x))
        power = np.maximum((x[tokens].astype(F64) - x.max()) / self.temperature[row], -200)
        error, is_open = self.errors[row, 0] - self.errors[row, 1] * power, ~is_required[tokens]
        terms, drawn = np.exp(power + np.where(is_open, error, -error)), own[~is_required[own]]
        due, share = terms[is_open].sum() / terms.sum(), np.array(len(drawn) / len(own))
        if share <= (most := due + _grain(len(tokens))):
            return Finding(self.output)
        limit = surprise + np.log(6 * is_required.sum())
        used = np.sqrt(max(len(own) * float(_divergence(share, most)), 0) / limit)
        detail = f"tokens that may be cut got {len(drawn):,} of {len(own):,} draws from this "
        detail += f"row's copies, want at most about {due * len(own):.4g}; "
        detail += self._about(x, row, drawn[0])
        return Finding(self.output, float(used), "its frequency limit", (row,), detail)

    def _frequencies(
        self, row: int, tokens: np.ndarray, counts: np.ndarray, p: np.ndarray, errors: np.ndarray,
        surprise: float,
    ) -> Finding:  # fmt: skip
        """Chernoff's bound, on each token and on prefixes by index and by rank."""
        n, order = counts.sum(), np.argsort(-p, kind="stable")
        seen, due, slack = (
            np.array([a, np.cumsum(a), np.cumsum(a[order])]) for a in (counts / n, p, errors)
        )
        slack += _grain(len(p))
        if not len(off := np.flatnonzero(np.abs(seen - due) > slack)):
            return Finding(self.output)
        share = seen.ravel()[off].clip(max=1)
        near = due.ravel()[off] + slack.ravel()[off] * np.sign(share - due.ravel()[off])
        divergence = _divergence(share, near)
        way, at = divmod(int(off[np.argmax(divergence)]), len(p))
        used = np.sqrt(max(n * divergence.max(), 0) / (surprise + np.log(2 * seen.size)))
        what = f"token {tokens[at]}", f"tokens up to {tokens[at]}", f"the {at + 1:,} likeliest"
        detail = f"{what[way]} got {seen[way, at] * n:,.0f} of {n:,} draws from this row's copies"
        detail += f", want about {due[way, at] * n:.4g}"
        return Finding(self.output, float(used), "its frequency limit", (row,), detail)

    def _variety(
        self, row: int, counts: np.ndarray, p: np.ndarray, slack: float, surprise: float
    ) -> Finding:
        """McDiarmid's bound: one draw changes the number of different tokens by at most 1."""
        n, seen = counts.sum(), np.count_nonzero(counts)
        due = np.sum(1 - (1 - p) ** n)
        used = max(due - seen, 0) / (np.sqrt(n * surprise / 2) + n * slack)
        detail = f"{n:,} draws from this row's copies gave {seen:,} different tokens, want about "
        detail += f"{due:,.0f}; has the uniform few bits, or does it repeat?"
        return Finding(self.output, float(used), "its variety limit", (row,), detail)

    def _repetition(
        self, coins: np.ndarray, sizes: float, error: float, surprise: float
    ) -> Finding:
        """Azuma's bound, on the sum of products of the draws' centred coins at each lag."""
        length = 2 << len(coins).bit_length()
        sums = np.fft.irfft(np.abs(np.fft.rfft(coins, length)) ** 2)[1 : len(coins)]
        limit = np.sqrt(sizes * (surprise + np.log(2 * len(coins))) / 2) + error
        lag = 1 + int(np.argmax(np.abs(sums)))
        correlation = sums[lag - 1] / max(coins[lag:] @ coins[lag:], 1e-300)
        detail = f"the draws of rows {lag:,} apart have a correlation of {correlation:.2f}"
        used = abs(sums[lag - 1]) / limit
        return Finding(self.output, float(used), "its independence limit", (lag,), detail)

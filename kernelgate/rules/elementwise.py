"""Rules that compare each element with its expected value."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kernelgate.dtypes import F64, I64
from kernelgate.rules.rule import Finding, worst_index


def _same(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    return (got == want) | (np.isnan(got) & np.isnan(want))


def _got_want(got: float, want: float) -> str:
    """Both values, with enough digits to tell them apart."""
    digits = next((n for n in range(4, 10) if f"{got:.{n}g}" != f"{want:.{n}g}"), 10)
    return f"got {got:.{digits}g}, want {want:.{digits}g}"


@dataclass(frozen=True)
class Exact:
    """Equal values: ±0 are alike, and so are all NaNs."""

    kind: ClassVar[str] = "exact"
    output: str
    want: np.ndarray

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,)

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        got = outputs[self.output]
        if got.tobytes() == self.want.tobytes() and got.dtype == self.want.dtype:
            return Finding(self.output)
        common = I64 if got.dtype == self.want.dtype == I64 else F64  # float64 has only 53 bits
        got, want = got.astype(common), self.want.astype(common)
        wrong = ~_same(got, want)
        if not wrong.any():
            return Finding(self.output)
        index = worst_index(wrong)
        detail = _got_want(got[index], want[index])
        return Finding(self.output, np.inf, index=index, detail=detail, wrong=wrong)


def per_bound(values: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """Values in units of their bounds; 0 where the bound is 0."""
    return np.divide(values, bound, out=np.zeros(bound.shape), where=bound > 0)


def row_rms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])


def row_slope(errors: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Each row's least-squares slope of error against expected value: its gain, less 1."""
    return per_bound(np.einsum("ij,ij->i", errors, signal), np.einsum("ij,ij->i", signal, signal))


@dataclass(frozen=True)
class Bounded:
    """A bound for each element, and limits on the error and gain of each row and of the whole.

    A row is `span` consecutive elements. The statistics weigh each element by 1 / bound, and see
    the small systematic faults that stay inside the bounds. A bound of 0 demands equality.
    """

    kind: ClassVar[str] = "bounded"
    output: str
    want: np.ndarray
    bound: np.ndarray
    span: int
    row_limits: np.ndarray  # [rows, 2]: the largest RMS of error / bound, and the largest |slope|
    gain_limit: float
    specified: np.ndarray | None = None  # False where any value passes
    any_infinity: bool = False  # where `want` is infinite, either sign passes

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,)

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        got, want = outputs[self.output].astype(F64), self.want.astype(F64)
        if not want.size:
            return Finding(self.output)
        if self.any_infinity:
            got = np.where(np.isinf(got) & np.isinf(want), want, got)
        graded = (self.bound > 0) & np.isfinite(want)
        if self.specified is not None:
            graded &= self.specified
        bound = np.where(graded, self.bound, 0)
        errors = per_bound(got - want, bound)
        used = np.abs(errors)
        used[np.isnan(used)] = np.inf
        if not graded.all():
            demanded = ~graded if self.specified is None else ~graded & self.specified
            used[demanded & ~_same(got, want)] = np.inf

        index = worst_index(used)
        limit = "its bound" if np.isfinite(used[index]) else "wrong value"
        detail = _got_want(got[index], want[index])
        element = Finding(self.output, float(used[index]), limit, index, detail, used > 1)
        if not element.passed:
            return element
        statistics = self._statistics(errors, per_bound(want, bound))
        findings = [element, *statistics]
        # The widest failing statistic says most: a gain fault also breaks row limits.
        return next((f for f in findings if not f.passed), max(findings, key=lambda f: f.used))

    def _statistics(self, errors: np.ndarray, signal: np.ndarray) -> Iterator[Finding]:
        gain = float(row_slope(errors.reshape(1, -1), signal.reshape(1, -1))[0])
        detail = f"{gain:+.3%} overall, limit {self.gain_limit:.3%}"
        yield Finding(self.output, abs(gain) / self.gain_limit, "its gain limit", detail=detail)

        rows = errors.reshape(-1, self.span)
        slopes = row_slope(rows, signal.reshape(rows.shape))
        for limit, values, limits, words in (
            ("its row gain limit", slopes, self.row_limits[:, 1], "{:+.3%}, limit {:.3%}"),
            ("its row error limit", row_rms(rows), self.row_limits[:, 0], "RMS {:.3f} of the "
             "elements' bounds, limit {:.3f}"),
        ):  # fmt: skip
            used = np.abs(values) / limits
            row = int(np.argmax(used))
            index = tuple(int(i) for i in np.unravel_index(row * self.span, errors.shape))
            detail = f"{words.format(values[row], limits[row])}, over {self.span} elements"
            wrong = np.repeat(used > 1, self.span).reshape(errors.shape) if used[row] > 1 else None
            yield Finding(self.output, float(used[row]), limit, index, detail, wrong)

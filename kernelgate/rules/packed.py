"""The rule for quantized outputs, which are judged by what they decode to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kernelgate import ggml
from kernelgate.dtypes import F64
from kernelgate.rules.elementwise import per_bound, row_rms
from kernelgate.rules.rule import Finding


def overall_error(errors: np.ndarray, rms_limits: np.ndarray) -> float:
    """The RMS, over the blocks that may err at all, of each one's RMS error over its limit."""
    shares = per_bound(row_rms(errors), rms_limits)
    return float(np.sqrt((shares**2).sum() / max(np.count_nonzero(rms_limits), 1)))


@dataclass(frozen=True)
class Packed:
    """Limits on each block's error, and on that of the whole. A limit of 0 demands equality."""

    kind: ClassVar[str] = "packed"
    output: str
    qtype: str
    want: np.ndarray  # the values that were to be packed
    block_limits: np.ndarray  # [blocks, 2]: the largest RMS error, and the largest |error|
    overall_limit: float

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,)

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        findings = list(self._findings(np.ascontiguousarray(outputs[self.output])))
        return next((f for f in findings if not f.passed), max(findings, key=lambda f: f.used))

    def _findings(self, q: np.ndarray) -> Iterator[Finding]:
        want = self.want.astype(F64).reshape(len(self.block_limits), -1)
        got = ggml.decode(q, self.qtype).reshape(want.shape)
        errors = np.where(np.isfinite(got), np.abs(got - want), np.inf)
        rms_limits, peak_limits = self.block_limits.T

        used = _shares(errors.max(axis=1), peak_limits)
        block = np.argmax(used)
        at = np.argmax(errors[block])
        detail = f"value {at} of the block decodes to {got[block, at]:.6g}, "
        detail += f"want {want[block, at]:.6g} ± {peak_limits[block]:.3g}"
        yield self._worst_block(q, used, "its limit on the largest error", detail)

        rms = row_rms(errors)
        used = _shares(rms, rms_limits)
        block = np.argmax(used)
        detail = f"the block's RMS error is {rms[block]:.3g}, limit {rms_limits[block]:.3g}"
        yield self._worst_block(q, used, "its block error limit", detail)

        overall = overall_error(errors, rms_limits)
        detail = f"RMS {overall:.3f} of the blocks' limits, limit {self.overall_limit:.3f}"
        share = overall / self.overall_limit
        yield Finding(self.output, share, "its overall error limit", detail=detail)

        if self.qtype == "q8_K":
            blocks = q.view(ggml.Q8_K).ravel()
            stored, sums = blocks["bsums"], ggml.group_sums(blocks)
            block, at = np.unravel_index(np.argmax(stored != sums), sums.shape)
            detail = f"bsums[{at}] is {stored[block, at]}, but its codes sum to {sums[block, at]}"
            yield self._worst_block(q, np.where((stored != sums).any(1), np.inf, 0), "", detail)

    def _worst_block(self, q: np.ndarray, used: np.ndarray, limit: str, detail: str) -> Finding:
        """Points at the block's first byte."""
        block, size = int(np.argmax(used)), q.size // len(used)
        wrong = np.repeat(used > 1, size).reshape(q.shape)
        limit = limit if np.isfinite(used[block]) else "wrong block"
        index = divmod(block * size, q.shape[1])
        return Finding(self.output, float(used[block]), limit, index, detail, wrong)


def _shares(errors: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.where((limits == 0) & (errors > 0), np.inf, per_bound(errors, limits))

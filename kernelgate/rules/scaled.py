"""The rule for codes and their scales. The codes are judged under the scales that were stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kernelgate.dtypes import E2M1, E4M3, E8M0, F64, I8, rounded
from kernelgate.rules.rule import Finding, worst_index

NEAR_TIE = 2.0**-21  # of a midpoint, relatively: either neighbour passes
LEAST_PEAK = 1e-4
_SCALE_TYPES = {"nvfp4": E4M3, "mxfp4": E8M0}  # of the formats whose codes are packed E2M1


def nearest_codes(values: np.ndarray, format: str) -> np.ndarray:
    if format == "int8":
        return rounded(values, I8).clip(-127)
    return rounded(values, E2M1 if format in _SCALE_TYPES else E4M3)


@dataclass(frozen=True)
class Scaled:
    kind: ClassVar[str] = "scaled"
    output: str
    scale: str
    format: str
    want: np.ndarray  # the values that were to be quantized
    gain: float  # a code stands for code · scale / gain
    scale_limits: np.ndarray  # [2, rows, groups]: the least and the greatest. NaN where any passes

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.output, self.scale

    def ranges(self, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """For each output: its values, and the least and the greatest that pass."""
        codes, scales = outputs[self.output], outputs[self.scale]
        if self.format in _SCALE_TYPES:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).view(E2M1)
            scales = scales.view(_SCALE_TYPES[self.format])
        codes, scales = codes.astype(F64).reshape(*scales.shape, -1), scales.astype(F64)
        want, is_free = self.want.astype(F64).reshape(codes.shape), np.isnan(self.scale_limits[0])
        ideal = want * self.gain / scales[..., None]
        limits = np.sort(
            [nearest_codes(ideal * (1 + s * NEAR_TIE), self.format) for s in (-1, 1)], 0
        )
        # Under a free scale, it is the decoded value that has limits.
        reach = np.abs(want).max(axis=-1, keepdims=True) + LEAST_PEAK
        decoded = [codes * scales[..., None] / self.gain, want - reach, want + reach]
        of_codes = np.where(is_free[..., None], decoded, [codes, *limits])
        return {
            self.scale: np.where(is_free, 0, [scales, *self.scale_limits]),
            self.output: of_codes.reshape(3, *self.want.shape),
        }

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        for name, (got, least, most) in self.ranges(outputs).items():
            if (wrong := ~((least <= got) & (got <= most))).any():
                at = worst_index(wrong)
                want = " to ".join(dict.fromkeys(f"{end[at]:.8g}" for end in (least, most)))
                detail = f"got {got[at]:.8g}, want {want}"
                if name == self.output:
                    detail += f", for value {at[1]} of the row, which is {float(self.want[at]):.8g}"
                wrong = wrong.reshape(*outputs[name].shape, -1).any(axis=-1)
                return Finding(name, np.inf, index=worst_index(wrong), detail=detail, wrong=wrong)
        return Finding(self.output)

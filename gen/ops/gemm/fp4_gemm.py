"""fp4_gemm: y [M, N] = alpha · x [M, K] @ Wᵀ, with W [N, K] packed as gen/formats/fp4.py says.

With `x_scale`, x is packed in the same way, and y is bf16.

f32:  as gemm's.
half: as gemm's, and a weight may be decoded and scaled in y's type, by alpha too.
"""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import click
import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, U8, cast, rounded
from kernelgate.tiled import Shape

from ...define.axes import tensor
from ...define.faults import changed, narrowed
from ...define.geometry import Count, Width, require, require_shape
from ...define.marks import decoded, product
from ...define.operation import Arrays, operation
from ...define.roundings import to_bf16, to_f16
from ...formats import fp4, fp8
from ..crossing import BOTH, Choices, Switch
from ..edits import Table, moved, transposed
from . import models
from .cases import with_cases
from .values import Values, as_levels, fp4_weights


@operation(
    x="rows terms",
    w=tensor("columns bytes", "u8"),
    w_scale=tensor("columns blocks", "u8"),
    x_scale=tensor("rows blocks", "u8"),
    alpha=tensor("1", "f32"),
    y="rows columns",
)
def fp4_gemm(
    x: Any, w: Any, w_scale: Any, x_scale: Any = None, alpha: Any = None, *, format: str
) -> Any:
    rows = x if x_scale is None else decoded(partial(fp4.decode, format=format), x, x_scale)
    codes = decoded(fp4.values_of, w)
    scales = decoded(partial(fp4.scales_of, format=format), w_scale)
    unscaled = (codes * np.repeat(scales, fp4.BLOCKS[format], axis=1)).T
    weight = unscaled if alpha is None else unscaled * alpha
    total = product(rows, weight, split=["half"], decoded_in=["half"])
    return total


@dataclass(frozen=True)
class Fp4Gemm:
    op: ClassVar = "fp4_gemm"
    multiples: ClassVar = (1, 32)
    m: Count
    n: Count
    k: Width
    _: KW_ONLY
    dtype: Annotated[str | None, click.Choice(["f16", "bf16", "e2m1"], case_sensitive=False)] = None
    format: Annotated[str | None, click.Choice(list(fp4.BLOCKS))] = None
    alpha: Switch = None

    def __post_init__(self) -> None:
        block = fp4.BLOCKS[self.format or "nvfp4"]
        require(self.k % block == 0, f"a block has {block} values, so K cannot be {self.k}")

    def choices(self) -> tuple[Choices, Choices]:
        return {"dtype": ("bf16", "f16", "e2m1"), "format": fp4.BLOCKS, "alpha": BOTH}, {}

    def params(self) -> dict[str, Any]:
        return {"format": self.format}

    def shapes(self, m: int, n: int, period: int) -> dict[str, Shape]:
        blocks = self.k // fp4.BLOCKS[str(self.format)]
        shapes: dict[str, Shape] = {"x": (m, self.k), "w": (n, period // 2), "w_scale": (n, blocks)}
        if self.dtype == "e2m1":
            shapes |= {"x": (m, self.k // 2), "x_scale": (m, blocks)}
        return shapes | ({"alpha": (1,)} if self.alpha else {})

    def columns(self, about: int) -> int:
        return about

    def inputs(self, v: Values) -> Arrays:
        """With alpha, as in a checkpoint, the scales fill their range and it takes that back."""
        format, dtype = str(self.format), F16 if self.dtype == "f16" else BF16
        gain = 2.0**-13 if self.alpha and not (v.kind.tilt or v.kind.has_every_code) else 1.0
        usual = 256.0 if self.alpha else 1 / 4 if format == "nvfp4" else 2.0**-7
        w, w_scale, size = fp4_weights(v, format, dtype, usual)
        arrays = {"x": v.activations(dtype, size * gain), "w": w, "w_scale": w_scale}
        if self.dtype == "e2m1":
            arrays |= self._packed_rows(v, v.term_size(dtype) / (size * gain))
        if self.alpha:
            is_sharp = v.kind.is_exact or v.kind.has_every_code  # no profile may round its weights
            arrays["alpha"] = cast([gain * (0.5 if is_sharp else 0.6863)], F32)
        return arrays

    def _packed_rows(self, v: Values, size: float) -> Arrays:
        format = str(self.format)
        if format == "nvfp4":
            size = (1.0, fp8.SMALLEST_NORMAL, fp8.LARGEST)[v.kind.tilt]
        x = v.x() if v.kind.is_exact else fp4.LARGEST * np.cbrt(as_levels(v.x()))
        scales = size * np.abs(v.row_scales((v.rows, self.k // fp4.BLOCKS[format])))
        return {"x": fp4.pack(x), "x_scale": fp4.pack_scales(scales, format)}


def _folded(codes: Any, scales: Any, alpha: Any, format: str, dtype: np.dtype) -> np.ndarray:
    """alpha joins the scales, which keep 2^7 in hand against f16's subnormals."""
    own = np.repeat(scales.astype(F64) * alpha, fp4.BLOCKS[format], axis=1)
    fraction, exponent = np.frexp(own)
    return rounded(codes * np.ldexp(rounded(fraction, dtype), exponent), dtype).T


def _swizzled(value: np.ndarray) -> np.ndarray:
    """Read as tiles of 128 rows and 4 scales."""
    r, c = np.indices(value.shape)
    tile = r // 128 * -(-value.shape[1] // 4) + c // 4
    return value.take(tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4, mode="wrap")


def _scales_in(own: str, change: Any) -> dict[str, Any]:
    return {"scales": lambda scales, format: change(scales) if format == own else scales}


_in_nvfp4, _in_mxfp4 = partial(_scales_in, "nvfp4"), partial(_scales_in, "mxfp4")
_CORRECT = models.CORRECT | {
    "alpha multiplies the float32 sum": {
        "total": lambda rows, unscaled, alpha: rows @ unscaled * alpha
    }
}
_CORRECT_IN_HALF: Table = models.CORRECT_IN_HALF | {
    "weights are scaled in y's type": {"weight": narrowed},
    "alpha joins the scales in y's type": {"weight": _folded},
}
_WRONG: Table = models.WRONG | models.WRONG_WITH_16_BIT_ROWS | {
    "the even element is read from the high nibble": {"codes": moved(lambda k: k ^ 1, 1)},
    "a byte pairs element j with j + 16, as in ggml":
        {"codes": moved(lambda k: k & -32 | k % 16 * 2 | k >> 4 & 1, 1)},
    "the code of 0.5 decodes to 0": {"codes": lambda codes: codes * (abs(codes) > 0.5)},
    "the code of 0.5 decodes as a normal number":
        {"codes": lambda codes: np.where(abs(codes) == 0.5, 1.5 * codes, codes)},
    "the code of 6 decodes to 5": {"codes": lambda codes: codes.clip(-5, 5)},
    "the code of -0 decodes to -8":
        {"codes": lambda codes: codes - 8 * (np.signbit(codes) & (codes == 0))},
    "codes are doubled, as ggml's table holds them": {"codes": lambda codes: 2 * codes},
    "the sign is lost in the high nibble": {"w": lambda w: w & 127},
    "w_scale is read as swizzled": {"w_scale": _swizzled},
    "x_scale is read as swizzled": {"x_scale": _swizzled},
    "w_scale is read column-major": {"w_scale": transposed},
    "one scale serves two blocks": {"scales": moved(lambda block: block & -2, 1)},
    "a row of scales is padded to a multiple of 4": {"w_scale": lambda value: value.take(
        np.arange(len(value))[:, None] * (value.shape[1] + 3 & -4) + np.arange(value.shape[1]),
        mode="wrap")},
    "subnormal e4m3 scales are flushed": _in_nvfp4(fp8.without_subnormals),
    "subnormal e4m3 scales decode as normal numbers":
        _in_nvfp4(lambda s: np.where(s < 2**-6, 2**-7 + s / 2, s)),
    "e4m3 scales stop at 240": _in_nvfp4(lambda s: s.clip(max=240)),
    "e4m3 scales lose their lowest bit":
        {"w_scale": lambda w_scale, format: w_scale & (255 - (format == "nvfp4"))},
    "the exponent's bias is 128": _in_mxfp4(lambda s: s / 2),
    "exponents under f16's normal range are flushed": _in_mxfp4(lambda s: s * (s >= 2**-14)),
    "the exponent keeps only f16's five bits": _in_mxfp4(lambda s: s.clip(2**-24, 2**15)),
    "x's subnormal scales are flushed": {"x_scale": lambda x_scale: x_scale * (x_scale > 7)},
    "the first row's x_scale serves every row": {"x_scale": moved(np.zeros_like, 0)},
    "x's even element is read from the high nibble":
        {"rows": lambda rows, x_scale: moved(lambda k: k ^ 1, 1)(rows)},
    "alpha is left out": {"alpha": lambda alpha: np.ones_like(alpha)},
    "alpha divides": {"alpha": lambda alpha: 1 / alpha},
    "alpha is applied again as the parts of a long K meet":
        {"total": lambda total, alpha, rows: total * alpha ** (rows.shape[1] >= 4096)},
    "alpha is applied after the sum is narrowed to f16":
        {"total": lambda rows, unscaled, alpha: to_f16(rows @ unscaled) * alpha},
}  # fmt: skip
_WRONG_IN_F32: Table = models.WRONG_IN_F32 | {
    "weights times alpha are rounded to y's type": {"weight": narrowed},
    "alpha passes through bf16": {"alpha": lambda alpha: to_bf16(alpha).astype(F32)},
}


def _admit(x: Any, w: Any, w_scale: Any, format: str, x_scale: Any = None, **_: Any) -> None:
    require((x.dtype == U8) == (x_scale is not None), "x_scale comes with a packed x, and only so")
    require_shape("w_scale", w_scale, len(w), 2 * w.shape[1] // fp4.BLOCKS[format])


_TIMED: Any = [
    {"dtype": "bf16", "format": "nvfp4", "alpha": True},
    {"dtype": "bf16", "format": "mxfp4"},
]
OPERATION = with_cases(fp4_gemm, Fp4Gemm, _TIMED, plain={"alpha": False}).using(
    separable=["rows", "columns"],
    input_types={"x": ["f16", "bf16", "u8"]},
    admit=_admit,
    variants=changed(fp4_gemm, _CORRECT) + changed(fp4_gemm, _CORRECT_IN_HALF, "half"),
    mistakes=changed(fp4_gemm, _WRONG) + changed(fp4_gemm, _WRONG_IN_F32, "f32"),
)

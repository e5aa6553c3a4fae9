"""rmsnorm: y = x / √(mean(x²) + eps) · (weight_offset + weight), along each row.

With `residual`, residual_out = x + residual rounded once, and either it or the unrounded sum takes
x's place. A row that holds NaN or infinity is unspecified, and changes no other row.

f32:  float32 arithmetic; the normalised x may be rounded to x's type before its weight.
half: so may the squares, their mean, each step to rstd, the gain and the products, but not the sum.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from typing import Annotated, Any

import click
import numpy as np

from kernelgate.dtypes import BF16, F16, F32, label, rounded, ulp

from ..define.axes import tensor
from ..define.faults import changed, narrowed
from ..define.kinds import Kind, Values, as_drawn, kind, probes
from ..define.operation import Draft, operation
from ..define.popular import WIDTHS
from ..define.primitives import CHAIN
from ..define.roundings import ties_away, to_f16, truncated
from ..define.sizes import TYPES, Size, on_each_path, row_sizes, rows_at, rows_draft
from ..define.traced import either, may_round


@operation(
    x="rows n",
    weight=tensor("n", "weight_dtype"),
    residual="rows n",
    y=tensor("rows n", "out_dtype"),
    residual_out=tensor("rows n", exact=True),
)
def rmsnorm(
    x: Any, weight: Any, residual: Any = None, *,
    eps: Annotated[float, click.FloatRange(1e-30, 1), (1e-6, 1e-12, 0.3)],
    weight_offset: Annotated[float, click.FloatRange(-2, 2), (1.0, -0.3)] = 0.0,
    weight_dtype: str | None = None, out_dtype: str | None = None,
) -> Any:  # fmt: skip
    def half(value: Any) -> Any:
        return may_round(value, "half")

    total = None if residual is None else x + residual
    h = x if residual is None else may_round(total)
    gain = half(weight_offset + weight)
    squares = half(h * h)
    mean = half(squares.mean(axis=-1, keepdims=True))
    rstd = half(1 / half(np.sqrt(half(mean + half(eps)))))
    return either(may_round(h * rstd) * gain, half(h * gain) * rstd, h * half(rstd * gain)), total


def _rows(
    hazard: str,
    params: dict[str, float],
    *sizes: int,
    f16: tuple[int, ...] = (),
    fused: bool = False,
) -> Kind:
    """Rows of these sizes, as powers of two. Those that f16 has its own of may leave its range."""
    edits = dict.fromkeys(["x", "residual"][: 1 + fused], lambda v: v.scaled(*sizes, f16=f16))
    return Kind(hazard, edits, params, ["f32"] if f16 else None)


def _near_zero(v: Values) -> np.ndarray:
    """Even columns' are just under half an ulp of 1, and one column's cancels the offset."""
    fine = (np.abs(v.x / 4) / 4 + 0.35) * ulp(1, F16 if v.dtype == F16 else BF16)
    return np.where(v.column == 1, -1, np.where(v.column % 2, v.x / 4, fine))


def _odd_weights(v: Values) -> np.ndarray:
    return np.where(v.column % 5, np.ldexp(v.x, v.draw.integers("exponent", v.n, -20, 10)), 0)


_GEMMA, _UNEVEN = {"eps": 1e-6, "weight_offset": 1.0}, (0, 4, -4, 2, -7)
_minute = partial(_rows, f16=(-12, -15, -18))
_MINUTE, _HUGE = (-12, -20, -24, -32, -45), (8, 17, 30, 50)
_ENDS = kind(
    "The ends of a row hold much of its sum.",
    x=lambda v: probes(v, (v.n**0.5 / 4, -(v.n**0.5) / 4)),
)
_FINE = kind(
    "1 + weight is lost in 16 bits.",
    _GEMMA,
    weight=lambda v: 0.49 * ulp(1, F16 if v.dtype == F16 else BF16),
)
_KINDS = {
    "tiny": _rows("The mean square is near eps, so its place matters.", {}, -7, -8, -9, -10, -13),
    "eps-1e-12": _minute("eps is not one's own.", {"eps": 1e-12}, *_MINUTE),
    "eps-0": _minute("No hidden floor; f16 subnormals.", {"eps": 0.0}, *_MINUTE),
    "eps-large": _rows("eps keeps float32's precision.", {"eps": 0.3}, *_UNEVEN),
    "zero-rows": kind("A row of zeros gives zeros.", x=lambda v: v.by_row(0, v.x)),
    "non-finite-rows": kind("A NaN or infinite row changes no other.", x=lambda v: v.by_row(
        v.x, np.where(v.column, v.x, np.nan), v.x, np.where(v.column == v.last, np.inf, v.x))),
    "large-sum": kind("The sum of squares passes 65,504; no one square does.",
        x=lambda v: np.sign(v.x) * v.draw.uniform("large", v.x.shape, 100, 250)),
    "huge": _rows("Squares past f16's range.", {}, *_HUGE, f16=(8, 11, 13)),
    "outliers": kind("One massive activation holds nearly all of the sum.",
        x=lambda v: np.where(v.anywhere("outlier"), -240, v.x / 64)),
    "same-sign": kind("Constant rows and large means: errors do not average out.",
        x=lambda v: 3 + v.x[:, :1] / 2 + v.x * v.by_row(0, 1 / 8), weight=lambda v: v.x[0]),
    "odd-weights": Kind("Zero, subnormal and large weights.",
        {"x": lambda v: 64 * v.x, "weight": _odd_weights}, profiles_in_f16=["f32"]),
    "offset": kind("Gemma's weights lie near 0, and 1 is added.", _GEMMA, weight=_near_zero),
    "offset-fine": _FINE,
    "offset-other": kind("The offset is a number, not a flag.", {"weight_offset": -0.3}),
    "residual": _rows("The sum is normalised, and rounded once.", {}, *_UNEVEN, fused=True),
    "residual-cancels": kind("The sum is far smaller than x.",
        residual=lambda v: v.x * v.by_row(2.0**-6, 0, 2.0**-9) - v.inputs["x"]),
    "residual-huge": _rows("Sums past f16's squares.", {}, *_HUGE, f16=(8, 11, 13), fused=True),
    "residual-offset": kind("Both options at once.", _GEMMA, weight=_near_zero, residual=as_drawn),
}  # fmt: skip
_both_ends = partial(_rows, "A row near eps and a huge one.", {"eps": 3e-6}, -9, 30, f16=(-9, 10))
_ON_EACH_PATH = {
    "paths": _both_ends(),
    "residual-paths": _both_ends(fused=True),
    "offset-paths": _FINE,
}
_draft = partial(rows_draft, rmsnorm.using(typical={"eps": 1e-5}))


def _cases() -> Iterator[Draft]:
    yield from (_draft("basic", kind("Ordinary values."), Size(t, 4, 32)) for t in TYPES)
    for name, hazard, size in row_sizes():
        yield _draft(name, replace(_ENDS, hazard=hazard), size)
    for (name, one), dtype in product(_KINDS.items(), TYPES):
        # Narrow rows show the most, but wide ones take other paths. Range matters most in f16.
        wide = F16 if name in ("large-sum", "huge", "outliers") else BF16
        yield _draft(name, one, Size(dtype, 5, 2048 if dtype == wide else 33))
    for (name, one), size in product(_KINDS.items(), on_each_path(4, 16384, tile=251)):
        yield _draft(name, one, size)
    for (name, one), size in product(_ON_EACH_PATH.items(), on_each_path(2, 16400)):
        yield _draft(name, one, size)
    fused = _ENDS.plus(residual=as_drawn)
    yield from (
        _draft("residual-widths", fused, Size(t, 2, n, tile=251)) for t in TYPES for n in WIDTHS
    )
    shapes = (3, 1), (3, 128), (7, 769), (3, 3584), (3, 4096), (2, 8193), (2, 16392), (2, 33001)
    for dtype, shape in zip(cycle((F16, BF16, F32)), shapes):
        yield _draft("residual-tails", fused, Size(dtype, *shape))
    yield _draft("residual-tails", fused, Size(BF16, 513, 2560, period=5))
    for size in Size(F32, 3, 2304), Size(F16, 2, 16392):
        yield _draft("offset-tails", _ENDS.plus(_GEMMA), size)
    for size, weight, out in product(on_each_path(2, 16400, tile=251), TYPES, TYPES):
        own = {
            n: label(t)
            for n, t in (("weight_dtype", weight), ("out_dtype", out))
            if t != size.dtype
        }
        one = fused.plus(_GEMMA) if size.n in (256, 1001) else _ENDS
        if own:
            yield _draft(f"weight-{label(weight)}-out-{label(out)}", one.plus(own), size)
    for size in Size(BF16, 1, 4096), Size(BF16, 8192, 4096, period=7):
        yield _draft("model", kind("A model's shape, in decoding and in prefill."), size, flops=4)


def _at_shape(g: Any) -> Iterator[Draft]:
    kinds = {
        "model": kind("Ordinary values."),
        "tails": _ENDS,
        "residual-tails": _ENDS.plus(residual=as_drawn),
    }
    kinds["minute"] = _minute("Values so small that eps alone counts.", {}, *_MINUTE)
    kinds |= {
        n: k for n, k in _KINDS.items() if not k.params or (k.params == _GEMMA and g.weight_offset)
    }
    params = {n: v for n in OPERATION.usual if (v := getattr(g, n))}
    for size, (name, one) in product(rows_at(g), kinds.items()):
        if g.n <= CHAIN or name != "same-sign":  # so many equal terms would outlaw a serial sum
            one = replace(
                one,
                params=params,
                profiles_in_f16=["f32"] if g.eps < 2.0**-24 else one.profiles_in_f16,
            )
            yield _draft(name, one, size, flops=4 * (name == "model"))


def _mean(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=-1, keepdims=True)


_WRONG: dict[str, Any] = {
    "eps is a floor, not an addend": {"rstd": lambda mean, eps: mean.clip(eps) ** -0.5},
    "eps is left out": {"eps": lambda: 0.0},
    "eps is fixed at 1e-6": {"eps": lambda: 1e-6},
    "eps is fixed at 1e-5": {"eps": lambda: 1e-5},
    "an eps of 0 is taken for unset": {"eps": lambda eps: eps or 1e-6},
    "eps is rounded to f16": {"eps": lambda eps: float(to_f16(eps))},
    "eps is added to the sum, not the mean": {"eps": lambda eps, x: eps / x.shape[1]},
    "the variance stands for the mean square": {"mean": lambda h: _mean((h - _mean(h)) ** 2)},
    "the mean of |x| stands for the RMS": {"mean": lambda h: _mean(np.abs(h)) ** 2},
    "the weight is applied before the norm": {"mean": lambda h, gain: _mean((h * gain) ** 2)},
    "the mean is subtracted, as in LayerNorm": {"h": lambda h: h - _mean(h)},
    "the weight is ignored": {"gain": lambda: 1},
    "1 is always added to the weight": {"weight_offset": lambda: 1.0},
    "any weight_offset counts as 1": {"weight_offset": lambda weight_offset: weight_offset != 0},
    "the weight passes through x's type": {"weight": lambda weight, dtype: rounded(weight, dtype)},
    "y is truncated, not rounded": {"y": lambda y, dtype: truncated(y, dtype)},
    "x is normalised without its residual": {"h": lambda x: x},
    "the residual is added twice": {"h": lambda x, residual: x + 2 * residual},
    "the residual is added after the norm":
        {"h": lambda x: x, "y": lambda y, residual: y + residual},
    "residual_out is the old residual": {"residual_out": lambda residual: residual},
    "residual_out is truncated": {"residual_out": lambda total, dtype: truncated(total, dtype)},
    "residual_out rounds ties away": {"residual_out": lambda total, dtype: ties_away(total, dtype)},
}  # fmt: skip
_WRONG_IN_F32: dict[str, Any] = {
    "the squares are rounded to the tensors' type": {"squares": narrowed},
    "rstd is rounded to the tensors' type": {"rstd": narrowed},
    "weight_offset is added in the tensors' type": {"gain": narrowed},
    "x · weight is rounded to the tensors' type": {
        "y": lambda h, gain, rstd, dtype: rounded(h * gain, dtype) * rstd
    },
}

OPERATION = rmsnorm.using(
    typical={"eps": 1e-5},
    cases=_cases,
    at_shape=_at_shape,
    mistakes=changed(rmsnorm, _WRONG) + changed(rmsnorm, _WRONG_IN_F32, "f32"),
)

"""softmax: y = exp(z - max z) / Σ exp(z - max z) along each row, where z = x · scale.

The scale is positive. -inf masks an element, whose y is exactly 0. A row that is all masked, or
holds NaN or +inf, is unspecified, and changes no other row.

f32:  float32 arithmetic.
half: scale, z, z - max z, the terms, their float32 sum and its reciprocal may have x's type.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Annotated, Any

import click
import numpy as np

from kernelgate.dtypes import BF16, F16, F32, label, rounded, type_of

from ..define.axes import tensor
from ..define.faults import LOG2_E, changed, narrowed
from ..define.kinds import Kind, Values, kind
from ..define.operation import Draft, Stage, operation
from ..define.popular import VOCABULARIES
from ..define.primitives import CHAIN
from ..define.roundings import in_lanes, to_bf16, to_f16, truncated
from ..define.sizes import TYPES, Size, on_each_path, row_sizes, rows_at, rows_draft
from ..define.traced import may_round


@operation(x="rows n", y=tensor("rows n", "out_dtype"))
def softmax(
    x: Any,
    *,
    scale: Annotated[float, click.FloatRange(2.0**-8, 2.0**8), (128**-0.5, 1 / 0.7, 50.0)] = 1.0,
    out_dtype: str | None = None,
) -> Any:
    # A kernel may scale before it subtracts or after, so those roundings come at any scale.
    z = x if scale == 1 else may_round(x * may_round(scale, "half"), "half", scaled=True)
    peak = z.max(axis=-1, keepdims=True)
    power = may_round(z - peak, "half", scaled=True)
    terms = may_round(np.exp(power), "half")
    total = may_round(terms.sum(axis=-1, keepdims=True), "half")
    return terms * may_round(1 / total, "half")


def _logits(hazard: str, edit: Stage = lambda v: v.x, scale: float | None = None) -> Kind:
    """The edit gets normal logits of deviation 2."""
    return kind(hazard, {"scale": scale} if scale else {}, x=lambda v: edit(replace(v, x=2 * v.x)))


def _masked(hazard: str, mask: Stage) -> Kind:
    return _logits(hazard, lambda v: np.where(mask(v), -np.inf, v.x))


def _scaled(hazard: str, scale: float) -> Kind:
    """z reaches ±110, where a peak that is scaled twice or not at all overflows."""

    def edit(v: Values) -> np.ndarray:
        x = (v.x + v.by_row(0, 110, 0, -110, 0)) / scale
        return np.where((v.row % 5 == 2) & (v.column % 3 == 1), -np.inf, x)

    return _logits(hazard, edit, scale)


def _probes(v: Values) -> np.ndarray:
    """In row 0 the two ends hold much of the sum. Row 1 is sparse, so its bounds are tight."""
    height = v.n.bit_length()
    return np.where(v.by_row(True, v.few(), True), v.ends(0.55 * height, 0.65 * height), -np.inf)


def _far_below(v: Values) -> np.ndarray:
    """Each row's peak is a huge negative power of two, and the rest lie far under it."""
    top = replace(v, x=np.array(-1.0)).scaled(31, 70, 100, 126, f16=(10, 14, 15))
    return np.where(v.anywhere("peak"), top, 1.5 * top)


def _uniform(v: Values) -> np.ndarray:
    """Odd rows are masked from some column on, so that each has another sum."""
    kept = v.draw.integers("kept", len(v.x) // 2 or 1, v.n // 2, v.n).take(v.row // 2, mode="clip")
    return np.where(v.by_row(False, v.column >= kept), -np.inf, v.x[:, :1])


_KINDS = {
    "masked-slices": _masked("A thread, warp or block sees nothing but -inf.", lambda v: v.by_row(
        v.column < v.n - 3, v.column >= v.n // 4, v.column % 32 != 5, v.column // 8 % 2 == 0,
        v.column < v.n // 2)),
    "causal": _masked("Rows with one live element, or a few.", lambda v: v.column > v.row**2),
    "finite-masks": _logits("Masks of -10,000 and of the type's lowest value.", lambda v: np.where(
        v.column < v.n // 2, v.by_row(type_of(v.dtype).limits[0], -1e4, -6e4), v.x)),
    "degenerate-rows": _logits("A masked, NaN or infinite row changes no other.", lambda v:
        np.select([v.row == 1, (v.row == 3) & (v.column == 0), (v.row == 5) & (v.column == v.last)],
            [-np.inf, np.nan, np.inf], v.x)),
    "high": _logits("exp overflows unless the peak goes first.",
        lambda v: v.x + v.by_row(12, 0, 90, 700, 3e4)),
    "low": _logits("The peak is negative.",
        lambda v: v.x + v.by_row(-20, 0, -110, -12e3, -6e4 if v.dtype == F16 else -1e5)),
    "far-below": _logits("No finite number may stand for -inf.", _far_below),
    "lone-peak": _logits("The peak may be anywhere, and to miss it overflows.", lambda v: np.where(
        v.column == np.linspace(v.last, 0, len(v.x)).astype(int)[:, None], 120, v.x)),
    "uniform": _logits("Equal logits share one error.", _uniform),
    "long-tail": _logits("Many small terms that a narrow sum or a cut-off would lose.",
        lambda v: np.where(v.column, -v.by_row(6, 8, 10, 13, 17), 0)),
    "spread": _logits("Small probabilities keep their relative accuracy.",
        lambda v: v.draw.uniform("spread", v.x.shape) * v.by_row(10, 20, 40, 60)),
    "ramps": _logits("An online softmax rescales at every step, or never.",
        lambda v: v.column / v.n * v.by_row(8, -8, 1, 150, -150)),
    "scale-attention": _scaled("The scale of heads of 128.", 0.08838834764831845),
    "scale-temperature": _scaled("A temperature of 0.7.", 1 / 0.7),
    "scale-sharp": _scaled("A temperature near 0.", 50.0),
}  # fmt: skip
_ENDS = _logits("The ends of a row hold much of its sum.", _probes)
_LEADING = _masked("A kernel's first blocks see nothing but -inf, however large they are.",
    lambda v: v.column < v.by_row(v.n - 1, 1 << v.n.bit_length() >> 2))  # fmt: skip
_draft = partial(rows_draft, softmax)


def _cases() -> Iterator[Draft]:
    for dtype in TYPES:
        yield _draft("basic", _logits("One row, positive and summing to 1."), Size(dtype, 1, 32))
    for name, hazard, size in row_sizes():
        yield _draft(name, replace(_ENDS, hazard=hazard), size)
    for dtype, n in product(TYPES, VOCABULARIES):
        yield _draft(
            "vocabulary",
            _logits(_ENDS.hazard, lambda v: v.ends(15, 16)),
            Size(dtype, 1, n, tile=1021),
        )
    for dtype, n in (
        *((t, 151936) for t in TYPES),
        *zip(TYPES, (4100, 40000, 262147), strict=True),
    ):
        yield _draft("leading-mask", _LEADING, Size(dtype, 2, n))
    narrow = Size(F32, 7, 1100), Size(F16, 7, 72), Size(BF16, 7, 255)
    for (name, one), size in product(_KINDS.items(), [*narrow, *on_each_path(6, 16384, tile=251)]):
        if not (size.tile and name == "far-below"):  # a tie at such a peak outlaws a log-sum-exp
            yield _draft(name, one, size)
    # Narrow rows have the tightest bounds. Long ones test how blocks' partial results meet.
    for name, *shape in (
        ("low", F32, 5, 33), ("spread", F32, 5, 33), ("uniform", F16, 9, 7),
        ("uniform", BF16, 3, 12000), ("long-tail", F16, 5, 4096), ("ramps", F32, 4, 16388),
        ("masked-slices", F32, 3, 33000), ("lone-peak", BF16, 3, 20001),
        ("lone-peak", F16, 5, 4100), ("far-below", BF16, 2, 16392),
        ("scale-temperature", F16, 2, 32000),
    ):  # fmt: skip
        yield _draft(name, _KINDS[name], Size(*shape))  # type: ignore[arg-type]
    scaled = _scaled("The scale, and peaks far above and below 0, on each path.", 1 / 0.6)
    yield from (_draft("scale-paths", scaled, size) for size in on_each_path(4, 40000))
    for size, out in product(on_each_path(3, 40000, tile=251), TYPES):
        if out != size.dtype:
            one = (scaled if size.n in (256, 1001) else _ENDS).plus({"out_dtype": label(out)})
            yield _draft(f"out-{label(out)}", one, size)
    one = _logits("The sum passes 65,504, and every y is an f16 subnormal.", _uniform)
    yield _draft("large-sum", replace(one, profiles_in_f16=["f32"]), Size(F16, 1, 66000))
    for size in Size(F32, 1, 151936), Size(F32, 8192, 4096, period=7):
        yield _draft("model", _logits("A vocabulary, and rows of attention scores."), size, flops=5)


def _at_shape(g: Any) -> Iterator[Draft]:
    """Long rows fill a file fast, and their equal terms would outlaw a serial sum."""
    for_long_rows = "masked-slices", "lone-peak", "ramps", "scale-temperature"
    kinds = {"model": _logits("Ordinary logits."), "tails": _ENDS, "leading-mask": _LEADING}
    kinds |= {name: one for name, one in _KINDS.items() if g.n <= CHAIN or name in for_long_rows}
    if g.scale != 1:  # each kind's logits become z, but for those at a type's limits
        kinds = {
            name: one.plus({"scale": g.scale}, x=lambda v, one=one: one.edits["x"](v) / g.scale)  # type: ignore[misc]
            for name, one in kinds.items()
            if not one.params and name not in ("finite-masks", "high", "low", "far-below")
        } | {"scale": _scaled("A peak that is scaled twice, or never, overflows.", g.scale)}
    for size, (name, one) in product(rows_at(g), kinds.items()):
        one = replace(one, profiles_in_f16=["f32"] if g.n > 64000 else None)  # the sum may reach n
        yield _draft(
            name,
            one.plus({"out_dtype": g.out_dtype} if g.out_dtype else {}),
            size,
            flops=5 * (name == "model"),
        )


def _base_two(x: np.ndarray, scale: float, fused: bool) -> np.ndarray:
    """log2 e is folded into the scale, as in FlashAttention."""
    power = x.astype(float) * (np.float32(scale) * np.float32(LOG2_E))
    terms = np.exp2(
        rounded(
            (power if fused else rounded(power, F32)) - rounded(power.max(1, keepdims=True), F32),
            F32,
        )
    )
    return terms * rounded(1 / in_lanes(terms, 32), F32)


def _online(
    z: np.ndarray, lowest: float = -3.4e38, rescale: Stage = np.exp, merge: Stage = np.exp
) -> Any:
    """Lanes keep a running peak and sum, and merge them at the end."""
    lanes = 32 if z.shape[1] <= 4096 else 1024
    padded = np.pad(z, ((0, 0), (0, -z.shape[1] % lanes)), constant_values=-np.inf)
    top, sums = np.full((len(z), lanes), lowest, F32), np.zeros((len(z), lanes), F32)
    for step in np.split(padded, padded.shape[1] // lanes, axis=1):
        previous, top = top, np.maximum(top, step)
        sums = sums * rescale(previous - top) + np.exp(step - top)
    peak = top.max(axis=1, keepdims=True)
    return np.exp(z - peak) / (sums * merge(top - peak)).sum(axis=1, keepdims=True)


_CORRECT: dict[str, Any] = {
    "exp2 of x · c - peak · c": {"y": lambda x, scale: _base_two(x, scale, fused=False)},
    "exp2 of a fused multiply-add": {"y": lambda x, scale: _base_two(x, scale, fused=True)},
    "online, in lanes": {"y": lambda z: _online(z)},
    "exp(z - log Σ exp z)": {"y": lambda z, peak, total: np.exp(z - (peak + np.log(total)))},
}
_WRONG: dict[str, Any] = {
    "x is divided by scale, as by a temperature": {"scale": lambda scale: 1 / scale},
    "scale is applied twice": {"scale": lambda scale: scale**2},
    "scale is rounded to bf16": {"scale": lambda scale: float(to_bf16(scale))},
    "x passes through f16": {"x": lambda x: to_f16(x)},
    "x is clamped to ±65,504": {"x": lambda x: x.clip(-65504, 65504)},
    "masked elements count as 0": {"x": lambda x: np.where(x == -np.inf, 0, x)},
    "the peak starts at -10,000": {"peak": lambda peak: peak.clip(-1e4)},
    "the peak starts at -1e20": {"peak": lambda peak: peak.clip(-1e20)},
    "the peak is taken before scaling": {"peak": lambda peak, scale: peak / scale},
    "terms under exp(-20) are dropped": {"terms": lambda terms, power: terms * (power > -20)},
    "the power is clamped at -80, so masks leak": {"power": lambda power: power.clip(-80)},
    "an epsilon of 1e-5 is added to the sum": {"total": lambda total: total + 1e-5},
    "the sum starts at 1": {"total": lambda total: total + 1},
    "padding to a warp counts as logits of 0":
        {"total": lambda total, peak, x: total + sum([np.exp(-peak)] * (-x.shape[1] % 32))},
    "the terms are not divided by their sum": {"total": lambda: 1},
    "each column is normalised": {"y": lambda z: softmax(z.T).T},
    "y is the logarithm of the softmax": {"y": lambda y: np.log(y)},
    "y is all zeros": {"y": lambda y: np.zeros_like(y)},
    "y is truncated, not rounded": {"y": lambda y, dtype: truncated(y, dtype)},
    "an online sum gives NaN on a slice of -inf": {"y": lambda z: _online(z, lowest=-np.inf)},
    "an online sum gives NaN if its first 65,536 logits are -inf":
        {"total": lambda total, z: total + 0 * z[:, :65536].max(axis=1, keepdims=True)},
    "an online sum is not rescaled at a new peak":
        {"y": lambda z: _online(z, rescale=np.ones_like)},
    "lanes' sums are merged without rescaling": {"y": lambda z: _online(z, merge=np.ones_like)},
}  # fmt: skip
_WRONG_IN_F32: dict[str, Any] = {
    "x · scale is rounded to the tensors' type": {"z": narrowed},
    "x - peak is rounded to the tensors' type": {"power": narrowed},
    "the exponentials are rounded to the tensors' type": {"terms": narrowed},
    "the sum is rounded to the tensors' type": {"total": narrowed},
}

OPERATION = softmax.using(
    cases=_cases,
    at_shape=_at_shape,
    variants=changed(softmax, _CORRECT),
    mistakes=changed(softmax, _WRONG) + changed(softmax, _WRONG_IN_F32, "f32"),
)

"""quantize: x f32 [rows, values] -> q uint8 [rows, bytes] in GGUF's block layout.

Quantizers may differ, so q is decoded and its error is held to limits.

Profile minmax: the error of a plain quantizer, which spreads each group's range over the codes
Profile search: about the error of libggml, which searches for each group's scale

A block of zeros must decode to zeros, and q8_K's sums must be exact. x is finite.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kernelgate import ggml
from kernelgate.dtypes import F64, U8
from kernelgate.rules import Packed
from kernelgate.rules.elementwise import per_bound
from kernelgate.rules.packed import overall_error

from ...define.axes import tensor
from ...define.bounds import FLUSHED, SIGMAS, U16, U32
from ...define.operation import Expected, Model, Stage, operation
from ...define.roundings import to_f16, without_f16_subnormals
from ...formats.gguf import FORMATS, WITH_MINS, Field, Format, completed, write_scale
from ...formats.gguf_mistakes import MISREADINGS, misreading_models, only_for
from .cases import QTYPES, at_shape, drafts

Fit = tuple[np.ndarray, np.ndarray]  # each group's step and minimum: value = step · code - minimum


def _over(a: np.ndarray, b: np.ndarray | float) -> np.ndarray:
    return a * np.where(b == 0, 0, np.reciprocal(np.asarray(b, F64)))


def _peak(values: np.ndarray, axis: int) -> np.ndarray:
    """The value of the largest magnitude, with its sign."""
    return np.take_along_axis(values, np.abs(values).argmax(axis, keepdims=True), axis)


def _groups(x: np.ndarray, layout: Format) -> np.ndarray:
    """[block, group, value within the group]"""
    groups = len(layout.scales.bits)
    return x.astype(F64).reshape(-1, groups, len(layout.codes.bits) // groups)


def min_max(groups: np.ndarray, layout: Format) -> Fit:
    """The range, with zero in it, over all the codes; or the peak at the largest positive code."""
    top = layout.codes.levels.max()
    if layout.mins.width:
        minimums = np.maximum(-groups.min(axis=2, keepdims=True), 0)
        return (groups.max(axis=2, keepdims=True) + minimums) / top, minimums
    steps = np.abs(groups).max(axis=2, keepdims=True) / top
    return steps, np.zeros(steps.shape)


def _nearest(groups: np.ndarray, fit: Fit, codes: Field, to_integer: Stage = np.rint) -> np.ndarray:
    levels = codes.levels
    return to_integer(_over(groups + fit[1], fit[0])).clip(levels.min(), levels.max())


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Without BLAS, whose last bits would break the search's ties differently on each machine."""
    return (a * b).sum(axis=-1, keepdims=True)


def _least_squares(groups: np.ndarray, codes: np.ndarray, weights: np.ndarray, mins: bool) -> Fit:
    weighted = weights * codes
    cc, cx = _dot(weighted, codes), _dot(weighted, groups)
    if not mins:
        return _over(cx, cc), np.zeros(cc.shape)
    w, c, x = weights.sum(axis=2, keepdims=True), _dot(weights, codes), _dot(weights, groups)
    spread = w * cc - c**2
    # Equal codes fit no line, and a NaN never wins the search.
    minimums = np.where(spread > 1e-9 * w * cc, _over(c * cx - cc * x, spread), np.nan).clip(0)
    return _over(cx + minimums * c, cc), minimums


def importance(groups: np.ndarray, layout: Format) -> tuple[np.ndarray, int]:
    """The weight and power of each error. libggml favours large values, at a cost in plain RMS."""
    if not layout.mins.width:
        return groups**2, 2
    if layout.codes.width == 2:
        return np.abs(groups), 1
    return np.abs(groups) + np.sqrt(_dot(groups, groups) / groups.shape[2]), 2


def search(
    groups: np.ndarray, layout: Format, importance: Stage = importance, tries: int = 7
) -> Fit:
    """Let the range end up to a step short or over, refit, and keep the least weighted error."""
    best = start = min_max(groups, layout)
    if not layout.scales.width:  # libggml does not search in the 8-bit types
        return best
    has_mins, (weights, power) = bool(layout.mins.width), importance(groups, layout)
    end = _peak(layout.codes.levels, 0)
    extent = start[0] * end if has_mins else _peak(groups, 2)
    least = np.full(extent.shape, np.inf)
    for stretch in np.linspace(-1, 1, tries) * (0.3 if layout.codes.width == 3 else 0.9):
        codes = _nearest(groups, (extent / (end + stretch), start[1]), layout.codes)
        fit = _least_squares(groups, codes, weights, has_mins)
        error = _dot(weights, np.abs(fit[0] * codes - fit[1] - groups) ** power)
        best = np.where(error < least, fit[0], best[0]), np.where(error < least, fit[1], best[1])
        least = np.minimum(error, least)
    return best


def _store(
    values: np.ndarray, d: Field, scales: Field, blocks: np.ndarray, to_integer: Stage
) -> np.ndarray:
    """Write each group's value as a multiple of its block's d. Returns what that decodes to."""
    levels = scales.levels
    unit = _over(_peak(values[..., 0], 1), _peak(levels, 0))
    write_scale(d, blocks, unit)
    multiples = to_integer(_over(values[..., 0], unit)).clip(levels.min(), levels.max())
    scales.write(blocks, multiples + scales.zero)
    return (d.read(blocks) * multiples)[..., None]


def reference(
    x: np.ndarray,
    *,
    qtype: str,
    fit: Stage = min_max,
    round_scales: Stage = np.rint,
    round_codes: Stage = np.rint,
    requantize: bool = True,  # whether codes are chosen for the scales as stored
    on_codes: Stage = np.asarray,
    layout: Format | None = None,
) -> np.ndarray:
    layout = layout or FORMATS[qtype]
    groups = _groups(x, layout)
    blocks = np.zeros((len(groups), ggml.block_shape(qtype)[1]), U8)
    ideal = fit(groups, layout)
    stored = (
        _store(ideal[0], layout.d, layout.scales, blocks, round_scales),
        _store(ideal[1], layout.dmin, layout.mins, blocks, round_scales),
    )
    codes = on_codes(_nearest(groups, stored if requantize else ideal, layout.codes, round_codes))
    layout.codes.write(blocks, codes.reshape(len(blocks), -1) + layout.codes.zero)
    return completed(blocks, qtype).reshape(len(x), -1)


def yardstick(x: np.ndarray, qtype: str, profile: str) -> np.ndarray:
    """The quantizer whose error, on the case's own values, sets the profile's overall limit."""
    if profile == "search" and FORMATS[qtype].scales.width:
        return reference(x, qtype=qtype, fit=search)
    return reference(x, qtype=qtype, requantize=False)


# The most, over the cases' distributions, by which the error of ggml 0.12.0 was measured to exceed
# the search yardstick's. In the other types it does not. docs/quant.md has every figure.
LIBGGML = {"q2_K": 1.016, "q3_K": 1.069, "q5_K": 1.004}
# Plain quantizers differ more among themselves: in rounding scales, and in the codes they use.
MARGINS = {"search": 1.03, "minmax": 1.15}
CLIPPING = 2  # a value may lose a whole step, as when the peak takes the most negative code


def _error_model(groups: np.ndarray, layout: Format) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A plain quantizer's step in each group, and the most that rounding adds to its error there:
    of the group's own scale and min, and of the d and dmin that its block shares."""
    steps, minimums = (values[..., 0] for values in min_max(groups, layout))
    precision, least = (U16, 2.0**-25) if layout.d.width == 16 else (4 * U32, FLUSHED)
    own, shared = np.zeros(steps.shape), np.zeros(steps.shape)
    for sizes, scales, times in (
        (steps, layout.scales, layout.codes.levels.max()),
        (minimums, layout.mins, 1),
    ):
        top, largest = scales.levels.max(), sizes.max(axis=1, keepdims=True)
        if scales.width:
            own += times * _over(largest, top) / 2
        shared += times * np.maximum(precision * sizes, least * top * (largest > 0))
    return steps, own, shared


def _block_limits(groups: np.ndarray, layout: Format) -> tuple[np.ndarray, float]:
    """Each block's RMS and peak limits, and by how much chance moves the overall mean square."""
    steps, own, shared = _error_model(groups, layout)
    size = groups[0].size
    # Rounding a code is uniform over a step: its square has mean step² / 12, variance 0.8 mean².
    square = steps**2 / 12
    luck = np.sqrt(0.8 * (square**2).mean(axis=1) / size)
    rms = np.sqrt(square.mean(axis=1) + SIGMAS * luck + ((own + shared) ** 2).mean(axis=1))
    peak = CLIPPING * (steps / 2 + own + shared).max(axis=1)

    # Two quantizers draw their errors apart, hence the 2. A rounded scale is one sample for its
    # whole group, with a mean square of a ninth of the worst case; a rounded d one for its block.
    scales = ((own**2 / 9) ** 2).mean(axis=1) / own.shape[1] + (shared**2 / 9).mean(axis=1) ** 2
    variance = per_bound(2 * (luck**2 + scales), rms**4).sum()
    chance = SIGMAS * np.sqrt(variance) / max(np.count_nonzero(rms), 1)
    return np.stack([rms, peak], axis=1), float(chance)


def expect(x: np.ndarray, *, qtype: str, profile: str) -> Expected:
    limits, chance = _block_limits(_groups(x, FORMATS[qtype]), FORMATS[qtype])
    q = yardstick(x, qtype, profile)
    errors = (ggml.decode(q, qtype) - x.astype(F64)).reshape(len(limits), -1)
    allowed = overall_error(errors, limits[:, 0]) * MARGINS[profile]
    if profile == "search":
        allowed *= LIBGGML.get(qtype, 1)
    overall = float(np.sqrt(allowed**2 + chance)) or 1.0  # x may be all zeros
    return Expected({"q": q}, [Packed("q", qtype, x, limits, overall)])


def _fit_to(edit: Stage) -> Stage:
    return lambda groups, layout: search(edit(groups), layout)


def _refit(edit: Stage) -> Stage:
    return lambda groups, layout: edit(*search(groups, layout))


def _signed_peak(groups: np.ndarray, layout: Format) -> Fit:
    """The peak, of either sign, takes the most negative code."""
    steps, minimums = min_max(groups, layout)
    return steps if layout.mins.width else _peak(groups, 2) / layout.codes.levels.min(), minimums


def _unsigned_least(groups: np.ndarray, layout: Format) -> Fit:
    steps, minimums = search(groups, layout)
    return steps, np.maximum(minimums, groups.min(axis=2, keepdims=True))


def _away_from_zero(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.ceil(np.abs(values) - 1e-9), values)


def _model(name: str, qtypes: Sequence[str] = QTYPES, only: str = "", **stages: Any) -> Model:
    stages.setdefault("fit", search)
    return Model(name, only_for(qtypes, partial(reference, **stages)), [only] if only else None)


def _edited(name: str, edit: Stage, qtypes: Sequence[str] = QTYPES) -> Model:
    """A searching quantizer, whose blocks are then edited in place."""

    def compute(x: np.ndarray, *, qtype: str) -> np.ndarray:
        q = reference(x, qtype=qtype, fit=search)
        values, size = ggml.block_shape(qtype)
        edit(q.reshape(-1, size), FORMATS[qtype], x.reshape(-1, values))
        return q

    return Model(name, only_for(qtypes, compute))


def _nan_where(is_hit: Stage) -> Stage:
    def edit(blocks: np.ndarray, layout: Format, x: np.ndarray) -> None:
        d = layout.d.read(blocks)
        write_scale(layout.d, blocks, np.where(is_hit(np.abs(x).max(axis=1)), np.nan, d[:, 0]))

    return edit


def _on_d(change: Stage) -> Stage:
    return lambda blocks, layout, x: write_scale(layout.d, blocks, change(layout.d.read(blocks)))


def _on_sums(change: Stage) -> Stage:
    def edit(blocks: np.ndarray, layout: Format, x: np.ndarray) -> None:
        blocks.view(ggml.Q8_K)["bsums"] = change(blocks.view(ggml.Q8_K)["bsums"])

    return edit


_SIGNED = ("q3_K", "q6_K", "q8_K", "q8_0")
_SEARCHED = (*WITH_MINS, "q3_K", "q6_K")
# Bits are written where a known mistake of decoding would look for them.
_MISPACKINGS = {
    "neighbours share a byte": MISREADINGS["the nibbles of a byte are taken as neighbours"],
    "low and high nibbles are swapped": MISREADINGS["low and high nibbles are swapped"],
    "scales and mins are swapped": MISREADINGS["scales and mins are swapped"],
}

VARIANTS = (
    _model("min/max", only="minmax", fit=min_max),
    _model(
        "min/max, with codes for the unrounded scales", only="minmax", fit=min_max, requantize=False
    ),
    _model(
        "min/max, with scales rounded up", only="minmax", fit=min_max, round_scales=_away_from_zero
    ),
    _model("the signed peak takes the most negative code", only="minmax", fit=_signed_peak),
    _model("a weighted search"),
    _model("a finer weighted search", fit=partial(search, tries=19)),
    _model(
        "a search for the least RMS", fit=partial(search, importance=lambda g, _: (1 + 0 * g, 2))
    ),
)

MISTAKES = (
    _edited("nothing is packed: the bytes are zeros", lambda blocks, *_: blocks.fill(0)),
    _edited("the last block is left as zeros", lambda blocks, *_: blocks[-1].fill(0)),
    _model("only half of the codes' range is used", fit=_refit(lambda step, low: (2 * step, low))),
    _model("the lowest bit of each code is lost", on_codes=lambda c: c // 2 * 2),
    _model("codes are rounded down", round_codes=np.floor),
    _model(
        "negative codes are rounded by truncating code + 0.5",
        _SIGNED,
        round_codes=lambda c: np.trunc(c + 0.5),
    ),
    _model("groups' scales are truncated", _SEARCHED, "search", round_scales=np.trunc),
    _model("scales are not searched for", _SEARCHED, "search", fit=min_max),
    _model("the peak ignores negative values", fit=_fit_to(lambda g: g.clip(0))),
    _model("the peak misses a group's last value", fit=_fit_to(lambda g: g[..., :-1])),
    _model("x is clamped to f16's range", fit=_fit_to(lambda g: g.clip(-65504, 65504))),
    _model("an epsilon is added to the step", fit=_refit(lambda step, low: (step + 1e-4, low))),
    _model("a positive least value is subtracted", WITH_MINS, fit=_unsigned_least),
    _edited("a block of zeros divides by zero", _nan_where(lambda peak: peak == 0)),
    _edited(
        "the reciprocal of a tiny scale overflows",
        _nan_where(lambda peak: (peak > 0) & (peak < 2.0**-121)),
    ),
    _edited("a subnormal d is flushed to zero", _on_d(without_f16_subnormals)),
    _edited("d is stored without its sign", _on_d(np.abs), ("q3_K", "q6_K")),
    _edited("d passes through f16", _on_d(to_f16), ("q8_K",)),
    _edited("the sums are left as zeros", _on_sums(np.zeros_like), ("q8_K",)),
    _edited("the sums wrap at 8 bits", _on_sums(lambda sums: sums.astype(np.int8)), ("q8_K",)),
    *misreading_models(partial(reference, fit=search), _MISPACKINGS),
)

OPERATION = operation(x=tensor("rows columns", "f32"), q=tensor("rows bytes", "u8"))(
    reference
).using(
    name="quantize",
    family="quant",
    profiles=["minmax", "search"],
    expect=expect,  # by hand: many different outputs are right
    cases=drafts,
    at_shape=at_shape,
    variants=VARIANTS,
    mistakes=MISTAKES,
)

"""Known ways to misread a GGUF block, which matvec, dequantize and quantize share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from kernelgate.dtypes import F64
from kernelgate.errors import Unsupported

from ..define.operation import Model, Stage
from ..define.roundings import to_bf16, to_f16, without_f16_subnormals
from .gguf import FORMATS, WITH_MINS, WITH_SIGNS, Field, Format, plane

Misreading = Callable[[Format], Format]
Misreadings = dict[str, tuple[Sequence[str], Misreading]]  # with the types that each applies to


def only_for(qtypes: Sequence[str], compute: Stage) -> Stage:
    """A model that does not apply to the other types."""

    def restricted(*, qtype: str, **inputs: np.ndarray) -> np.ndarray:
        if qtype not in qtypes:
            raise Unsupported(f"does not apply to {qtype}")
        return compute(**inputs, qtype=qtype)

    return restricted


def misreading_models(decode: Stage, table: Misreadings, *profiles: str) -> list[Model]:
    """`decode` takes a case's inputs and parameters, and the `layout` to read its blocks by."""

    def compute(misread: Misreading, qtype: str, **inputs: np.ndarray) -> np.ndarray:
        return decode(**inputs, qtype=qtype, layout=misread(FORMATS[qtype]))

    return [
        Model(name, only_for(qtypes, partial(compute, misread)), profiles or None)
        for name, (qtypes, misread) in table.items()
    ]


def _changed(name: str, change: Callable[[Field], Field]) -> Misreading:
    return lambda layout: replace(layout, **{name: change(getattr(layout, name))})


def _moved(name: str, move: Stage) -> Misreading:
    return _changed(name, lambda field: replace(field, bits=move(field.bits)))


def _altered(name: str, alter: Stage) -> Misreading:
    return _changed(name, lambda f: replace(f, meaning=lambda v: alter(f.meaning(v).astype(F64))))


def _low_plane(move: Stage) -> Misreading:
    return _moved("codes", lambda bits: np.hstack([move(bits[:, :4]), bits[:, 4:]]))


_FIVE_BITS, _OFFSET = ("q5_0", "q5_1", "q5_K"), ("q4_1", "q5_1")
_NIBBLES = ("q4_0", "q4_1", *_FIVE_BITS, "q4_K", "q6_K", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4")
_IQ1, _TERNARY = ("iq1_s", "iq1_m"), ("tq1_0", "tq2_0")
_POWERS = 3 ** np.arange(5)
_F16_SCALES = tuple(qtype for qtype, layout in FORMATS.items() if layout.d.width == 16)

MISREADINGS: Misreadings = {
    "the nibbles of a byte are taken as neighbours": (
        _NIBBLES,
        _low_plane(lambda bits: np.sort(bits, axis=0)),
    ),
    "low and high nibbles are swapped": (_NIBBLES, _low_plane(lambda bits: bits ^ 4)),
    "the fifth bit is ignored": (_FIVE_BITS, _moved("codes", lambda bits: bits[:, :4])),
    "fifth bits are read from the top of each byte down": (
        _FIVE_BITS,
        _moved("codes", lambda bits: bits ^ [0, 0, 0, 0, 7]),
    ),
    "the high bit is inverted": (("q3_K",), _altered("codes", lambda code: (code + 4) % 8)),
    "2-bit codes are read in byte order": (
        ("q2_K", "tq2_0"),
        _moved("codes", lambda bits: np.sort(bits, axis=0)),
    ),
    "the codes' offset is one too small": (
        ("q4_0", "q5_0", "q3_K", "q6_K", *_TERNARY, *_IQ1),
        _altered("codes", lambda code: code + 1),
    ),
    "int8 codes are read as unsigned": (("q8_0", "q8_K"), _altered("codes", lambda c: c % 256)),
    "code -128 becomes -127": (("q8_0", "q8_K"), _altered("codes", lambda c: c.clip(-127))),
    "the last entry of the code table is off by one": (
        ("iq4_nl", "iq4_xs"),
        _altered("codes", lambda code: code.clip(max=112)),
    ),
    "int8 scales are read as unsigned": (("q6_K",), _altered("scales", lambda s: s % 256)),
    "6-bit scales lose their top two bits": (
        ("q3_K", "q4_K", "q5_K", "iq4_xs"),
        _moved("scales", lambda bits: bits[:, :4]),
    ),
    "6-bit scales lack their offset of 32": (
        ("q3_K", "iq4_xs"),
        _altered("scales", lambda scale: scale + 32),
    ),
    "one scale serves two groups of 16": (
        ("q2_K", "q3_K", "q6_K", "iq2_xs", "iq2_s", "iq1_m"),
        _moved("scales", lambda bits: np.repeat(bits[::2], 2, axis=0)),
    ),
    "scales and mins are swapped": (WITH_MINS, lambda f: replace(f, scales=f.mins, mins=f.scales)),
    "the minimum is added": (WITH_MINS, _altered("dmin", np.negative)),
    "m is subtracted": (_OFFSET, _altered("dmin", np.negative)),
    "d and m are swapped": (_OFFSET, lambda f: replace(f, d=f.dmin, dmin=f.d)),
    "the minimum is ignored": (WITH_MINS + _OFFSET, _altered("dmin", np.zeros_like)),
    "d scales the mins too": (WITH_MINS + _OFFSET, lambda layout: replace(layout, dmin=layout.d)),
    "a subnormal dmin is flushed to zero": (
        WITH_MINS + _OFFSET,
        _altered("dmin", without_f16_subnormals),
    ),
    "a subnormal d is flushed to zero": (_F16_SCALES, _altered("d", without_f16_subnormals)),
    "the sign of d is lost": (_F16_SCALES, _altered("d", np.abs)),
    "e2m1 values are doubled, but their scale is not halved": (
        ("mxfp4", "nvfp4"),
        _altered("d", lambda d: 2 * d),
    ),
    "the exponent byte itself is used as the scale": (
        ("mxfp4",),
        _altered("d", lambda d: (np.frexp(d)[1] + 127) / 2),
    ),
    "a subnormal e4m3 scale is flushed to zero": (
        ("nvfp4",),
        _altered("d", lambda d: d * (d >= 2.0**-7)),
    ),
    "e4m3 scales stop at 240, as if the top exponent were infinity's": (
        ("nvfp4",),
        _altered("d", lambda d: d.clip(max=120)),
    ),
    "one e4m3 scale serves 32 values": (("nvfp4",), _moved("d", lambda bits: bits[[0, 0, 2, 2]])),
    "nibbles lie in runs of 16 bytes, as in mxfp4": (
        ("nvfp4",),
        _moved("codes", lambda _: plane(4, 64, 4, 16)),
    ),
    "digits in base 3 are taken as the byte's remainders": (
        ("tq1_0",),
        _changed("codes", lambda f: replace(f, meaning=lambda v: v[..., None] // _POWERS % 3)),
    ),
    "the five digits of a byte are taken as neighbours": (
        ("tq1_0",),
        _changed("codes", lambda f: replace(f, order=slice(256))),
    ),
    "a grid's index loses its top bit": (
        (*WITH_SIGNS, *_IQ1),
        _moved("codes", lambda bits: bits[:, :-1]),
    ),
    "a grid's entry is read backwards": (
        (*WITH_SIGNS, *_IQ1),
        _altered("codes", lambda entry: entry[..., ::-1]),
    ),
    "the grid's largest level is 60, not 62": (
        ("iq3_xxs",),
        _altered("codes", lambda code: code.clip(max=60)),
    ),
    "odd scales lack their 1": (
        (*WITH_SIGNS, *_IQ1),
        _changed("scales", lambda f: replace(f, meaning=lambda v: f.meaning(v) - f.levels[0])),
    ),
    "the eighth sign is always plus": (
        WITH_SIGNS,
        _altered("signs", lambda signs: np.maximum(signs, [-1] * 7 + [1])),
    ),
    "signs are read from the top of each byte down": (
        WITH_SIGNS,
        _altered("signs", lambda signs: signs[..., ::-1]),
    ),
    "the delta of 1/8 is ignored": (_IQ1, _altered("deltas", np.zeros_like)),
    "the delta's sign is inverted": (_IQ1, _altered("deltas", np.negative)),
    "one delta serves two groups of 8": (
        ("iq1_m",),
        _moved("deltas", lambda bits: np.repeat(bits[::2], 2, axis=0)),
    ),
    "the nibbles of d are joined in the wrong order": (
        ("iq1_m",),
        _moved("d", lambda bits: bits.reshape(4, 4)[::-1].reshape(1, 16)),
    ),
}
# These are mistakes only where float32's range and precision are promised.
NARROWINGS: Misreadings = {
    "d is rounded to bf16": (_F16_SCALES, _altered("d", to_bf16)),
    "a scale wider than f16 passes through f16": (("mxfp4", "q8_K"), _altered("d", to_f16)),
}

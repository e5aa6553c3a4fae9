"""Known ways to misread a GGUF block, which matvec, dequantize and quantize share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from kernelgate.dtypes import F64
from kernelgate.errors import Unsupported

from ..define.operation import Model, Stage
from ..define.roundings import to_bf16, to_f16, without_f16_subnormals
from .gguf import FORMATS, WITH_MINS, Field, Format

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


_NIBBLES = ("q4_0", "q5_0", "q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs", "mxfp4")
_F16_SCALES = tuple(qtype for qtype, layout in FORMATS.items() if layout.d.width == 16)

MISREADINGS: Misreadings = {
    "the nibbles of a byte are taken as neighbours": (
        _NIBBLES,
        _low_plane(lambda bits: np.sort(bits, axis=0)),
    ),
    "low and high nibbles are swapped": (_NIBBLES, _low_plane(lambda bits: bits ^ 4)),
    "the fifth bit is ignored": (("q5_0", "q5_K"), _moved("codes", lambda bits: bits[:, :4])),
    "fifth bits are read from the top of each byte down": (
        ("q5_0", "q5_K"),
        _moved("codes", lambda bits: bits ^ [0, 0, 0, 0, 7]),
    ),
    "the high bit is inverted": (("q3_K",), _altered("codes", lambda code: (code + 4) % 8)),
    "2-bit codes are read in byte order": (
        ("q2_K",),
        _moved("codes", lambda bits: np.sort(bits, axis=0)),
    ),
    "the codes' offset is one too small": (
        ("q4_0", "q5_0", "q3_K", "q6_K"),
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
        ("q2_K", "q3_K", "q6_K"),
        _moved("scales", lambda bits: np.repeat(bits[::2], 2, axis=0)),
    ),
    "scales and mins are swapped": (WITH_MINS, lambda f: replace(f, scales=f.mins, mins=f.scales)),
    "the minimum is added": (WITH_MINS, _altered("dmin", np.negative)),
    "the minimum is ignored": (WITH_MINS, _altered("dmin", np.zeros_like)),
    "d scales the mins too": (WITH_MINS, lambda layout: replace(layout, dmin=layout.d)),
    "a subnormal dmin is flushed to zero": (WITH_MINS, _altered("dmin", without_f16_subnormals)),
    "a subnormal d is flushed to zero": (_F16_SCALES, _altered("d", without_f16_subnormals)),
    "the sign of d is lost": (_F16_SCALES, _altered("d", np.abs)),
    "e2m1 values are doubled, but their scale is not halved": (
        ("mxfp4",),
        _altered("d", lambda d: 2 * d),
    ),
    "the exponent byte itself is used as the scale": (
        ("mxfp4",),
        _altered("d", lambda d: (np.frexp(d)[1] + 127) / 2),
    ),
}
# These are mistakes only where float32's range and precision are promised.
NARROWINGS: Misreadings = {
    "d is rounded to bf16": (_F16_SCALES, _altered("d", to_bf16)),
    "a scale wider than f16 passes through f16": (("mxfp4", "q8_K"), _altered("d", to_f16)),
}

"""The Escha and EXL3 layers of a checkpoint, as cases of act."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelgate.dtypes import F16, F32, F64, U8, U32

from ..build import check_sizes
from ..define.geometry import checked
from ..define.operation import Arrays, Draft
from ..ops.act import cases as act_cases
from ..ops.act.act import OPERATION
from ..ops.act.rotate_quant import BLOCK
from ..ops.act.trellis_decode import LayerGeometry
from .safetensors_files import Stored, Unusable
from .source import notable_first, with_weights

# By the suffix of a layer's code, those of its scales. EXL3 has no s_in or s_out.
SCALES = {
    "escha_code": {name: f"escha_{name}" for name in ("s_in", "rin", "rout", "s_out")},
    "trellis": {"rin": "suh", "rout": "svh"},
}
_ESCHA_CODEBOOKS = {0: "3inst", 1: "mcg", 2: "mul1"}


@dataclass(frozen=True)
class TrellisLayer:
    geometry: LayerGeometry
    code: Stored
    scales: Mapping[str, Stored]

    @property
    def experts(self) -> int:
        return self.code.shape[0] if len(self.code.shape) == 4 else 0

    def __str__(self) -> str:
        g = self.geometry
        return f"{f'{g.codebook}-{g.width}bit':15}{g.ic}x{g.oc}"

    def drafts(self, name: str, rows: Sequence[int]) -> tuple[list[Draft], list[str]]:
        """Its cases at each count of rows, and remarks on them."""
        g = self.geometry
        check_sizes(OPERATION, act_cases.draft("model", g.width, max(rows), g.ic, g.oc))
        scales = _read_scales(self)
        gains = np.abs(scales["rout"] * scales["s_out"]).reshape(-1, BLOCK)
        order = notable_first([gains.max(axis=1), -gains.min(axis=1)])

        def real(random: Arrays) -> Arrays:
            blocks = sorted(order[: len(random["rout"]) // BLOCK].tolist())
            whole = self.code.mapped()[-1 if self.experts else ...]
            code = np.concatenate([whole[:, 8 * b : 8 * b + 8] for b in blocks], axis=1)
            outer = {n: scales[n].reshape(-1, BLOCK)[blocks].ravel() for n in ("rout", "s_out")}
            return {**scales, **outer, "code": code.view(U32)}

        fits_f16 = _fits_f16(scales)
        drafts = [
            with_weights(draft if fits_f16 else replace(draft, profiles=["e4m3"]), name, real)
            for m in rows
            for draft in act_cases.on_any_weights(replace(g, m=m))
        ]
        return drafts, [] if fits_f16 else ["not in profile f16, for its scales' range"]


def _escha_codebook(config: Stored, bits: int) -> str:
    numbers = config.mapped().reshape(-1, config.shape[-1])[-1, :4].tolist()
    if numbers[:3] != [16, bits, 2] or numbers[3] not in _ESCHA_CODEBOOKS:
        raise Unusable(f"escha_config starts with {numbers}, not [16, {bits}, 2, 0 to 2]")
    return _ESCHA_CODEBOOKS[numbers[3]]


def trellis_layer(parts: Mapping[str, Stored]) -> TrellisLayer:
    """`parts` are the layer's tensors, by suffix."""

    def part(suffix: str, dtypes: str, sizes: range) -> Stored:
        """It may have the code's axis of experts."""
        if not (found := parts.get(suffix)):
            raise Unusable(f"it has no {suffix}")
        fits = found.shape and found.shape[-1] in sizes and found.shape[:-1] in ((), tuple(experts))
        if not fits or found.dtype not in dtypes.split():
            raise Unusable(f"{suffix} is {found}")
        return found

    kind = next(suffix for suffix in SCALES if suffix in parts)
    code = parts[kind]
    if code.dtype not in ("I16", "U16") or len(code.shape) not in (3, 4) or 0 in code.shape:
        raise Unusable(f"{kind} is {code}, not 16-bit tiles")
    *experts, tiles_in, tiles_out, words = code.shape
    if words % 8:
        raise Unusable(f"{kind} has {words / 16:g} bits to a weight")
    bits, half_bit = words // 16, words % 16 == 8
    if kind == "trellis":
        codebook = next((mark for mark in ("mcg", "mul1") if mark in parts), "3inst")
    else:
        config = part("escha_config", "I64 I32 I16 I8 U8 U16 U32 F32", range(4, 1024))
        codebook = _escha_codebook(config, bits)
    sizes = {"m": 1, "ic": 16 * tiles_in, "oc": 16 * tiles_out}
    g = checked(LayerGeometry, **sizes, bits=bits, half_bit=half_bit, codebook=codebook)
    scales = {}
    for scale, suffix in SCALES[kind].items():
        size = g.ic if scale.endswith("in") else g.oc
        if kind == "trellis" and suffix not in parts and (signs := suffix[:2]) in parts:
            scales[scale] = part(signs, "I16", range(size // 16, size // 16 + 1))
        else:
            scales[scale] = part(suffix, "F16 BF16 F32", range(size, size + 1))
    return TrellisLayer(g, code, scales)


@np.errstate(all="ignore")
def _read_scales(layer: TrellisLayer) -> Arrays:
    """Of the last expert, if the layer has several."""
    g = layer.geometry
    scales: Arrays = {"s_in": np.ones(g.ic, F32), "s_out": np.ones(g.oc, F32)}
    for name, stored in layer.scales.items():
        values = stored.mapped()[-1 if len(stored.shape) == 2 else ...]
        if stored.dtype == "I16":  # an old checkpoint's su or sv: a set bit is -1
            values = 1.0 - 2 * np.unpackbits(values.view(U8), bitorder="little")
        scales[name] = values.astype(F32 if name.startswith("s_") else F16)
        if not (np.abs(scales[name].astype(F32)) < 2.0**40).all():
            raise Unusable(f"{name} holds NaN, infinite or extreme values")
        if (scales[name] != values.astype(F32)).any():
            raise Unusable(f"{name} holds values that f16 does not")
    return scales


def _fits_f16(scales: Arrays) -> bool:
    """Whether, for x of size 1, no stage overflows f16 or loses bits that a later one magnifies."""
    s_in, rin, rout, s_out = (
        np.abs(scales[n].astype(F64)) for n in ("s_in", "rin", "rout", "s_out")
    )
    c = np.linalg.norm(s_in * rin)  # about the RMS of c, since W's is near 1
    largest = max(s_in.max(), s_out.max(), c, c * rout.max(), c * (rout * s_out).max())
    precise = ((s_out == 0) | (s_out >= 2.0**-14)) & ((s_out <= 2) | (c * rout >= 2.0**-8))
    return bool(64 * largest < 65504 and np.median(s_in) >= 2.0**-8 and precise.all())

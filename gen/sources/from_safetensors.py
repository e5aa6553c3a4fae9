"""`gate gen --safetensors`: act on one Escha or EXL3 layer of each shape, width and codebook."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from kernelgate.dtypes import F16, F32, F64, U32
from kernelgate.errors import GateError
from kernelgate.terminal import count, say

from ..build import check_sizes
from ..define.geometry import checked, require
from ..define.operation import Arrays, Draft
from ..ops.act import cases as act_cases
from ..ops.act.act import OPERATION
from ..ops.act.rotate_quant import BLOCK
from ..ops.act.trellis_decode import LayerGeometry
from .source import Source, json_object, labelled, notable_first, reading, with_weights

ROWS = (1, 13, 65, 512)  # of x: decoding, a batch, and both sides of prefill's tiles

# By the suffix of a layer's code, those of its scales. EXL3 has no s_in or s_out.
_SCALES = {
    "escha_code": {name: f"escha_{name}" for name in ("s_in", "rin", "rout", "s_out")},
    "trellis": {"rin": "suh", "rout": "svh"},
}
_ESCHA_CODEBOOKS = {0: "3inst", 1: "mcg", 2: "mul1"}


class Unusable(Exception):
    """A layer that act cannot express. The message says why."""


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def read(self, *indices: Any) -> list[np.ndarray]:
        with _opened(self.path) as file:
            return [file.get_slice(self.name)[index] for index in indices]


@dataclass(frozen=True)
class Layer:
    name: str
    geometry: LayerGeometry
    code: Stored
    scales: Mapping[str, Stored]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with reading(path):
        try:
            with safe_open(path, "numpy") as file:
                yield file
        except SafetensorError as error:
            raise GateError(f"truncated, or no safetensors file: {error}") from error
        except MemoryError as error:
            raise GateError("cannot map it; lift the limit on address space (ulimit -v)") from error


def _shards(path: Path) -> list[Path]:
    """An index, a folder or any one shard stands for the whole checkpoint."""
    if path.is_dir():
        found = sorted(path.glob("[!.]*.safetensors.index.json")) or sorted(
            path.glob("[!.]*.safetensors")
        )
        require(found, f"{path}: no .safetensors files in this folder")
        return list(dict.fromkeys(shard for file in found for shard in _shards(file)))
    if path.suffix == ".json":
        with reading(path):
            listed = json_object(path).get("weight_map")
            if not isinstance(listed, dict):
                raise GateError("no index of safetensors files: it has no weight_map")
        return [path.parent / name for name in sorted(set(map(str, listed.values())))]
    if not (named := re.fullmatch(r"(.*)-(\d+)-of-(\d{1,6})\.safetensors", path.name, re.DOTALL)):
        return [path]
    stem, number, total = named.groups()
    if (index := path.with_name(f"{stem}.safetensors.index.json")).exists():
        return list(dict.fromkeys([*_shards(index), path]))
    require(int(total) < 10_000, f"{path}: named as one of {int(total):,} files, which is absurd")
    numbers = (f"{n + 1:0{len(number)}}" for n in range(int(total)))
    return [path.with_name(f"{stem}-{n}-of-{total}.safetensors") for n in numbers]


def _contents(path: Path) -> dict[str, Stored]:
    contents = {}
    for shard in _shards(path):
        with _opened(shard) as file:
            for name in file.offset_keys():
                require(name not in contents, f"{name} is in another file too; name one of them")
                view = file.get_slice(name)
                contents[name] = Stored(shard, name, view.get_dtype(), tuple(view.get_shape()))
    return contents


def _escha_codebook(config: Stored, bits: int) -> str:
    numbers = config.read(...)[0].reshape(-1, config.shape[-1])[-1, :4].tolist()
    if numbers[:3] != [16, bits, 2] or numbers[3] not in _ESCHA_CODEBOOKS:
        raise Unusable(f"escha_config starts with {numbers}, not [16, {bits}, 2, 0 to 2]")
    return _ESCHA_CODEBOOKS[numbers[3]]


def _layer(name: str, kind: str, contents: Mapping[str, Stored]) -> Layer:
    def part(suffix: str, dtypes: str, sizes: range) -> Stored:
        """It may have the code's axis of experts."""
        if not (found := contents.get(f"{name}.{suffix}")):
            raise Unusable(f"it has no {suffix}")
        fits = found.shape and found.shape[-1] in sizes and found.shape[:-1] in ((), tuple(experts))
        if not fits or found.dtype not in dtypes.split():
            raise Unusable(f"{suffix} is {found.dtype} {list(found.shape)}")
        return found

    code = contents[f"{name}.{kind}"]
    if code.dtype not in ("I16", "U16") or len(code.shape) not in (3, 4) or 0 in code.shape:
        raise Unusable(f"{kind} is {code.dtype} {list(code.shape)}, not 16-bit tiles")
    *experts, tiles_in, tiles_out, words = code.shape
    bits = words // 16 if words % 16 == 0 else words / 16
    try:
        g = checked(LayerGeometry, m=1, ic=16 * tiles_in, oc=16 * tiles_out, bits=bits)
        check_sizes(OPERATION, act_cases.draft("model", g.bits, max(ROWS), g.ic, g.oc))
    except GateError as error:
        raise Unusable(str(error)) from error
    if kind == "trellis":
        codebook = next((mark for mark in ("mcg", "mul1") if f"{name}.{mark}" in contents), "3inst")
    else:
        config = part("escha_config", "I64 I32 I16 I8 U8 U16 U32 F32", range(4, 1024))
        codebook = _escha_codebook(config, g.bits)
    scales = {}
    for scale, suffix in _SCALES[kind].items():
        size = g.ic if scale.endswith("in") else g.oc
        scales[scale] = part(suffix, "F16 BF16 F32", range(size, size + 1))
    return Layer(name, replace(g, codebook=codebook), code, scales)


@np.errstate(all="ignore")
def _read_scales(layer: Layer) -> Arrays:
    """Of the last expert, if the layer has several."""
    g = layer.geometry
    scales: Arrays = {"s_in": np.ones(g.ic, F32), "s_out": np.ones(g.oc, F32)}
    for name, stored in layer.scales.items():
        (values,) = stored.read(stored.shape[0] - 1 if len(stored.shape) == 2 else ...)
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


def _drafts(layer: Layer) -> tuple[list[Draft], bool]:
    """A layer's cases, and whether profile f16 is among their profiles."""
    scales = _read_scales(layer)
    gains = np.abs(scales["rout"] * scales["s_out"]).reshape(-1, BLOCK)
    order = notable_first([gains.max(axis=1), -gains.min(axis=1)])
    expert = [size - 1 for size in layer.code.shape[:-3]]

    def real(random: Arrays) -> Arrays:
        blocks = sorted(order[: len(random["rout"]) // BLOCK].tolist())
        code = layer.code.read(*((*expert, slice(None), slice(8 * b, 8 * b + 8)) for b in blocks))
        outer = {n: scales[n].reshape(-1, BLOCK)[blocks].ravel() for n in ("rout", "s_out")}
        return {**scales, **outer, "code": np.concatenate(code, axis=1).view(U32)}

    fits_f16 = _fits_f16(scales)
    drafts = [
        with_weights(replace(draft, profiles=None if fits_f16 else ["e4m3"]), layer.name, real)
        for m in ROWS
        for draft in act_cases.on_any_weights(replace(layer.geometry, m=m))
    ]
    experts = f"-{layer.code.shape[0]}-experts" if expert else ""
    return labelled(drafts, f"checkpoint{experts}"), fits_f16


def _and_others(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} like it" if names[1:] else "")


def read(path: Path) -> Source:
    contents = _contents(path)
    say(f"{path}: {count(len(contents), 'tensor')}")
    drafts: list[Draft] = []
    taken: dict[tuple[Any, ...], tuple[str, list[str]]] = {}
    left_out = defaultdict(list)
    for name, _, kind in (key.rpartition(".") for key in sorted(contents)):
        if kind not in _SCALES:
            continue
        try:
            layer = _layer(name, kind, contents)
            if (key := (layer.geometry, layer.code.shape)) not in taken:
                found, fits_f16 = _drafts(layer)
                drafts += found
                taken[key] = "" if fits_f16 else "; not in profile f16, for its scales' range", []
            taken[key][1].append(name)
        except Unusable as reason:
            left_out[str(reason)].append(name)
        if f"{name}.bias" in contents:
            left_out["the bias, since act has none"].append(name)
    for (g, _), (remark, names) in taken.items():
        form = f"{g.codebook}-{g.bits}bit"
        say(f"  read      {form:11}{f'{g.ic}x{g.oc}':13} {_and_others(names)}{remark}")
    lines = [f"{_and_others(names)}: {reason}" for reason, names in left_out.items()]
    cause = "; ".join(lines) or "it has no Escha or EXL3 layer (no .escha_code or .trellis tensor)"
    require(drafts, f"{path}: nothing to test: {cause}")
    for line in lines:
        say(f"  left out  {line}")
    return Source({"safetensors": path.resolve().name if path.is_dir() else path.name}, drafts)

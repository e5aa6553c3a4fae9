"""`gate gen --safetensors`: cases on the weights of one linear layer of each shape and layout."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelgate.errors import GateError
from kernelgate.terminal import count, say

from ..define.geometry import require
from ..define.operation import Draft
from .layouts import is_quantized, product_layer
from .product_layers import ProductLayer
from .quantization import quantization_in
from .safetensors_files import Stored, Unusable, contents_of
from .source import Source, and_others, labelled
from .trellis_layers import SCALES, TrellisLayer, trellis_layer

ROWS = (1, 13, 65, 512)  # of x: decoding, a batch, and both sides of prefill's tiles


def _modules(contents: Mapping[str, Stored]) -> dict[str, dict[str, Stored]]:
    """The tensors of each, by suffix. A stack of experts is a parameter with no module of its own:
    gpt-oss's `proj_blocks` counts as `proj.blocks`, and a bare `proj` as `proj.weight`."""
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key, stored in sorted(contents.items()):
        name, _, suffix = key.rpartition(".")
        if stack := re.fullmatch(
            r"(.*proj)(?:_(blocks|scales|bias)|(_scale_inv))?", key, re.DOTALL
        ):
            name, suffix = stack[1], stack[2] or f"weight{stack[3] or ''}"
        modules[name][suffix] = stored
    return modules


def read(path: Path) -> Source:
    contents = contents_of(path)
    say(f"{path}: {count(len(contents), 'tensor')}")
    modules = _modules(contents)
    has_trellis = any(parts.keys() & SCALES for parts in modules.values())
    config = None if has_trellis else quantization_in(path if path.is_dir() else path.parent)
    drafts: list[Draft] = []
    taken: dict[tuple[Any, int], tuple[str, list[str], list[str]]] = {}
    left_out, quantized = defaultdict(list), {}
    for name, parts in modules.items():
        layer: TrellisLayer | ProductLayer
        is_matrix = "weight" in parts and len(parts["weight"].shape) > 1
        if not (is_matrix or is_quantized(parts) if config else parts.keys() & SCALES):
            continue
        try:
            layer = product_layer(name, parts, config) if config else trellis_layer(parts)
            if (key := (layer.geometry, layer.experts)) not in taken:
                found, remarks = layer.drafts(name, ROWS)
                experts = f"-{layer.experts}-experts" if layer.experts else ""
                drafts += labelled(found, f"checkpoint{experts}")
                taken[key] = str(layer), [], remarks
            taken[key][1].append(name)
            if "bias" in parts and not getattr(layer.geometry, "bias", False):
                left_out["the bias, since the operation has none"].append(name)
        except (Unusable, GateError) as reason:
            left_out[str(reason)].append(name)
        quantized[name] = is_quantized(parts)

    lines = [f"{and_others(names)}: {reason}" for reason, names in left_out.items()]
    # A quantized model's few plain layers are no test of it.
    wanted = {name for name in quantized if quantized[name]} or quantized.keys()
    is_read = any(name in wanted for _, names, _ in taken.values() for name in names)
    cause = "; ".join(lines[:8]) + "; and more" * (len(lines) > 8) or "it has no linear layer"
    require(is_read, f"{path}: nothing to test: {cause}")
    for form, names, remarks in taken.values():
        say("; ".join([f"  read      {form:28} {and_others(names)}", *remarks]))
    for line in lines:
        say(f"  left out  {line}")
    return Source({"safetensors": path.resolve().name if path.is_dir() else path.name}, drafts)

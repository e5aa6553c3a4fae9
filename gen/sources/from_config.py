"""`gate gen --hf-config`: every kernel of the pass that a config.json implies."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgate.errors import GateError
from kernelgate.terminal import say

from ..build import check_sizes
from ..define.geometry import checked, require
from ..define.operation import Draft
from ..registry import operations
from .from_shape import drafts_at, spec_of
from .layer_parts import layer_parts
from .mixing_parts import mixing_parts
from .model_config import Config, Part, text_config
from .source import NEVER_COVERED, Source, json_object, labelled, reading

_BEYOND = {
    "per_layer_config": "sizes of single layers, other than Gemma 4's global heads",
    "rope_interleaved": "a pairing that transformers ignores; the vectors follow transformers",
    "use_bidirectional_attention": "the vectors are causal",
    "clip_qkv": "the clamp of q, k and v",
    "alibi": "the slopes that are added to attention's scores",
    "scale_attn_by_inverse_layer_idx": "attention has the first layer's scale",
    "moe_latent_size": "the projections around the experts",
}


@dataclass(frozen=True)
class Covered:
    part: Part
    geometry: Any
    drafts: list[Draft]


def _drafts(part: Part, geometry: Any) -> list[Draft]:
    operation = operations()[part.op]

    def at(g: Any) -> list[Draft]:
        own = drafts_at(g)  # which has rope_apply with rope
        return [d for d in own if d.id.partition("/")[0] in (part.op, f"{part.op}_apply")]

    drafts = [d for d in at(geometry) if not part.kinds or d.id.split("/")[2] in part.kinds]
    for sizes in part.timed:
        drafts += [
            d for d in at(checked(operation.geometry, **{**part.values, **sizes})) if d.flops
        ]
    for draft in drafts:
        check_sizes(operations()[draft.id.partition("/")[0]], draft)
    return labelled({draft.id: draft for draft in drafts}.values(), part.label)


def covered(c: Config, with_projections: bool = True) -> list[Covered]:
    """A part that repeats another has no drafts. What cannot be made is noted in `c.left_out`."""
    found: list[Covered] = []
    for part in *layer_parts(c, with_projections), *mixing_parts(c):
        try:
            geometry = checked(operations()[part.op].geometry, **part.values)
            twins = (one for one in found if (one.part.op, one.geometry) == (part.op, geometry))
            is_twin = any(twins) and part.op not in ("rmsnorm", "rope")  # those cost little
            found.append(Covered(part, geometry, [] if is_twin else _drafts(part, geometry)))
        except GateError as error:
            c.left_out.append(f"{part.op} ({part.label}): {error}")
    c.left_out.extend(f"{key}: {what}" for key, what in _BEYOND.items() if c.get(key, None))
    c.left_out.extend(filter(None, [c.architecture.beyond]))
    return found


def table(c: Config, found: list[Covered]) -> list[str]:
    """The keys that were read, and then each kernel of the model."""
    return [
        *(f"  read      {key} = {value}" for key, value in c.read.items()),
        *(
            f"  covered   {one.part.op:17}{one.part.label:23} {spec_of(one.geometry)}"
            for one in found
        ),
        *(f"  left out  {what}" for what in dict.fromkeys(c.left_out)),
        f"  left out  {NEVER_COVERED}",
    ]


def _located(path: Path) -> Path:
    """OWNER/MODEL is a name on the Hugging Face hub, unless OWNER is a folder here."""
    if path.is_dir():
        return path / "config.json"
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name := path.as_posix(), re.ASCII)
    if not is_name or path.parent.exists() or path.suffix == ".json":
        return path
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        advice = "a name on the hub needs `pip install huggingface_hub`"
        raise GateError(f"{name}: no such file, and {advice}") from error
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # of the hub, or of whichever HTTP library it uses
        cause = " ".join(str(error).split())
        raise GateError(
            f"{name}: no such file, and the hub gives no config.json: {cause}"
        ) from error


def read(path: Path) -> Source:
    path = _located(path)
    with reading(path):
        config = text_config(json_object(path))
        found = covered(config)
        require(found, f"nothing to test: {'; '.join(config.left_out)}")
    say(f"{path}: a {config.model_type} model", *table(config, found))
    keys = ", ".join(f"{key} = {value}" for key, value in config.read.items())
    drafts = [draft for one in found for draft in one.drafts]
    return Source({"hf-config": f"{config.model_type} ({keys})"}, drafts)

"""What a config.json, or another JSON file beside a checkpoint, says about its layout.

Names, types and shapes of tensors tell most layouts apart. The rest look alike in the tensors, so
whatever these files name must be a layout that is known.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .source import json_object, reading

# Each method's formats, under whichever key its tool gives them.
_FORMATS = {
    "gptq": {"gptq", "gptq_v2"},
    "awq": {"gemm"},
    "compressed-tensors": {
        *("dense", "mixed-precision", "pack-quantized", "nvfp4-pack-quantized"),
        *("mxfp4-pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    },
    "fp8": {"e4m3", "fp8"},
    "modelopt": {
        *("mixed_precision", "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "w8a16"),
        *("nvfp4", "w4a16_nvfp4", "w4a8_mxfp4_fp8"),
    },
    "mxfp4": set(),
}
# Older tools write a file of their own, whose name stands for the method.
_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# By what shares a scale in the weights, and in the activations. Engines spread one over the rows.
_GRANULARITIES = {
    ("tensor", "tensor"): "tensor", ("tensor", "token"): "row", ("channel", "tensor"): "row",
    ("channel", "token"): "row", ("block", "group"): "block",
}  # fmt: skip


@dataclass(frozen=True)
class Quantization:
    model_type: str
    dtype: str  # of the activations, where no tensor says it
    method: str  # empty, if no file names one
    formats: frozenset[str]
    tops: list[dict[str, Any]]  # the JSON objects that describe it
    groups: list[dict[str, Any]]  # and those within them that describe some of the layers

    def said(self, *keys: str) -> list[Any]:
        weights = _objects(*(group.get("weights") for group in self.groups))
        settings = *self.tops, *self.groups, *weights
        return [one[key] for one in settings for key in keys if one.get(key) is not None]

    def first(self, *keys: str) -> Any:
        return next(iter(self.said(*keys)), None)

    @property
    def unknown(self) -> str | None:
        """The name of what no reader knows."""
        if self.method and self.method not in _FORMATS:
            return f"quant_method {self.method}"
        others = self.formats - _FORMATS.get(self.method, set())
        if others or {"gptq", "gptq_v2"} <= self.formats:
            return f"{self.method} in format {' and '.join(sorted(others or self.formats))}"
        blocks = self.said("weight_block_size", "block_structure")
        return next((f"scales in blocks of {b}" for b in blocks if b != [128, 128]), None)

    @property
    def cache(self) -> str | None:
        """The type of the KV cache, if it has one of its own."""
        kind = self.first("kv_cache_scheme", "kv_cache_quant_algo")
        if isinstance(kind, dict):
            kind = f"{'fp' if kind.get('type') == 'float' else 'int'}{kind.get('num_bits', 8)}"
        kind = "fp8" if (self.method, kind) == ("fp8", "static") else kind  # as AutoFP8 writes it
        return str(kind).lower() if kind and kind != "none" else None

    def _overrides(self) -> dict[str, Any]:
        """GPTQModel's, by a pattern of layers' names. Those after `-:` are not quantized."""
        return {
            k: v
            for top in self.tops
            for one in _objects(top.get("dynamic"))
            for k, v in one.items()
        }

    def schemes(self) -> list["Quantization"]:
        """One for each set of layers that has settings of its own."""
        grouped = [replace(self, groups=[group]) for group in self.groups] or [self]
        others = _objects(*(v for k, v in self._overrides().items() if not k.startswith("-:")))
        return grouped + [replace(self, tops=[own, *self.tops]) for own in others]

    def product(self) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """That of the linear layers, its options, and those of their inputs' quantizer, if any."""
        first, is_fp8 = self.first, self.method == "fp8"
        bits, inputs = 8 if is_fp8 else first("bits", "num_bits"), first("input_activations")
        is_float = is_fp8 or first("type") == "float"
        of_inputs, of_weights = next(iter(_objects(inputs)), {}), first("strategy")
        own = {"num_bits": bits, "type": first("type")}
        is_mixed = any(of_inputs.get(key, value) != value for key, value in own.items())
        if self.unknown or not self.method or is_mixed or of_inputs.get("symmetric") is False:
            return "gemm", {}, {}
        if bits == 4 and is_float and first("group_size") in (16, 32):
            is_nv = first("group_size") == 16
            format = {"format": "nvfp4" if is_nv else "mxfp4"}
            options = format | {"alpha": is_nv, "dtype": "e2m1" if inputs else self.dtype}
            return "fp4_gemm", options, format | {"global_scale": is_nv} if inputs else {}
        if bits == 4 and not (inputs or is_float or of_weights == "block"):
            packing = "awq" if self.method == "awq" or first("symmetric") is False else "gptq"
            options = {"group": first("group_size") or (-1 if of_weights else 128)}
            is_reordered = first("desc_act") or first("actorder") in ("group", "dynamic", True)
            options["g_idx"] = bool(is_reordered)
            return "int4_gemm", options | {"packing": packing, "dtype": self.dtype}, {}
        has_blocks = first("weight_block_size", "block_structure")
        weights = "block" if has_blocks else of_weights or "tensor"
        usual = {"block": "group", "channel": "token"}.get(str(weights), "tensor")
        pair = str(weights), str(of_inputs.get("strategy") or usual)
        is_odd = first("symmetric") is False or of_inputs.get("group_size") not in (None, -1, 128)
        if not (is_fp8 or (bits == 8 and inputs)) or is_odd or pair not in _GRANULARITIES:
            return "gemm", {}, {}
        options = {"dtype": "e4m3" if is_float else "i8", "out_dtype": self.dtype}
        options["granularity"] = _GRANULARITIES[pair]
        if pair[1] == "tensor":
            return "scaled_gemm", options, {}
        quantizer = {"format": "e4m3" if is_float else "int8", "group": 128 if has_blocks else -1}
        return "scaled_gemm", options, quantizer | {"ceil": first("scale_fmt") == "ue8m0"}

    def _names(self, *keys: str) -> list[str]:
        """Of layers, or patterns for them, each alternative apart."""
        names = (name for one in self.said(*keys) if isinstance(one, list) for name in one)
        return [part for name in names for part in str(name).split("|")]

    def exempt(self) -> list[str]:
        keys = "modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"
        return self._names(*keys) + [one for one in self._overrides() if one.startswith("-:")]

    def exempts_layers(self) -> bool:
        """Besides those that every tool leaves as they are."""
        usual = r"lm_head|embed|norm|gate\W*$|router|vis|multi_modal|conv1d"
        chosen = self._names("targets", "modules_in_block_to_quantize")
        is_choosy = bool(chosen) and "Linear" not in chosen
        return is_choosy or any(not re.search(usual, name) for name in self.exempt())

    def beyond(self) -> Iterator[str]:
        """What no operation expresses, besides the layers' products."""
        targets = self._names("targets")
        has_head = "Linear" in targets and "lm_head" not in str(self.exempt())
        if has_head or "lm_head" in str(targets) or self.first("lm_head") is True:
            yield "the quantized product of the logits: gemm is made in its place"
        if self.first("transform_config"):
            yield "transform_config: the rotations around the products"
        for sparsity in _objects(self.first("sparsity_config")):
            if sparsity.get("format", "dense") != "dense":
                yield "sparsity_config: the products are made with dense weights"
        for cache in _objects(self.first("kv_cache_scheme")):
            if (strategy := cache.get("strategy") or "tensor") != "tensor":
                yield f"the cache's scales by {strategy}: it is made with one for all"


def _json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with reading(path):
        return json_object(path)


def _objects(*values: Any) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict) and value]


def quantization_in(folder: Path) -> Quantization:
    own = {method: found for name, method in _OWN_FILES.items() if (found := _json(folder / name))}
    return quantization_of(_json(folder / "config.json"), own)


def quantization_of(config: Mapping[str, Any], own: Mapping[str, Any]) -> Quantization:
    """`own` holds the older tools' files, by method."""
    configs = _objects(config, config.get("text_config"))
    keys = "quantization_config", "compression_config"
    tops = _objects(*(one.get(key) for one in configs for key in keys))
    tops += _objects(*own.values(), *(top.get("quantization") for top in own.values()))
    named = [top[key] for top in tops for key in ("quant_method", "method") if top.get(key)]
    method = str([*named, *own, ""][0]).lower().replace("_tensors", "-tensors")

    groups = _objects(
        *(g for top in tops for all_ in _objects(top.get("config_groups")) for g in all_.values())
    )
    spellings = ["format", "checkpoint_format", "fmt", "quant_algo"] + ["version"] * (
        method == "awq"
    )
    formats = {str(one[key]).lower() for one in tops + groups for key in spellings if one.get(key)}
    formats |= {"marlin" for top in tops if top.get("is_marlin_format")}
    formats |= {"llm-awq" for top in tops if top.get("backend") == "llm-awq"}
    is_f16 = any(one.get(key) == "float16" for one in configs for key in ("dtype", "torch_dtype"))
    return Quantization(
        str(config.get("model_type")),
        "f16" if is_f16 else "bf16",
        method,
        frozenset(formats if method else ()),
        tops,
        groups,
    )

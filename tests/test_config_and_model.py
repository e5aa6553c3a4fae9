"""`--hf-config` against what transformers' own model of each type does when it runs."""

import json
import re

import pytest

from kernelgate.gen.define.axes import bound_sizes
from kernelgate.gen.define.draws import Draws
from kernelgate.gen.registry import operations
from kernelgate.gen.sources import from_config, from_model
from kernelgate.gen.sources.architectures import ARCHITECTURES

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tiny_models import tiny_model  # noqa: E402

# transformers has no causal model of these. test_hf_config.py compares their modules.
TYPES = [name for name in ARCHITECTURES if not re.search("_vl|4v|kimi", name)]
QUICK = "gpt2", "granitemoeshared"
# Where a model does what the config's table must name, and a word of that line.
NAMED = {
    "llama4_text": ("feed_forward(.router|.experts)?$", "routing weights"),
    "ministral3": ("self_attn$", "llama_4_scaling_beta"),
    "gemma3n_text": (r"altup|laurel|per_layer|^model(.layers.\w+(.mlp)?)?$", "AltUp"),
    "gemma4_text": (r"per_layer|^model(.layers.\w+(.self_attn)?)?$", "per-layer inputs"),
    "phimoe": ("router$", "sparsemixer"),
    "apertus": ("mlp(.act_fn)?$", "xielu"),
    "nemotron_h": (r"layers.(0|N).mixer|experts", "Mamba"),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], ("indexer|N.self_attn$", "indexer")),
    **dict.fromkeys(["jamba", "bamba", "granitemoehybrid"], ("mamba", "Mamba")),
    **dict.fromkeys(["lfm2", "lfm2_moe"], ("N.conv$", "gate its convolutions")),
}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 4.0}
BIASES = {"attention_bias": True, "mlp_bias": True}
OTHER_OPTIONS = [
    *((name, MULTIPLIERS | {"attention_multiplier": 0.3}) for name in ("granite", "hyperclovax")),
    *((name, BIASES) for name in ("nemotron", "exaone", "minicpm3", "bamba", "internlm3")),
    *((name, {"attention_bias": True}) for name in ("solar_open", "youtu", "phimoe")),
    ("granitemoehybrid", {"position_embedding_type": "rope", "num_local_experts": 0}),
    ("hunyuan_v1_moe", {"moe_topk": [3, 3], "num_experts_per_tok": [3, 3]}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("falcon", {"multi_query": False, "num_key_value_heads": 4}),
    ("gpt2", {"scale_attn_weights": False, "n_inner": None}),
    ("gpt_bigcode", {"multi_query": False}),
    ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500, "attention_bias": False}),
    ("lfm2", {"block_ff_dim": 100, "block_multiple_of": 32, "conv_bias": True}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.0}),
    ("gemma", {"hidden_act": "gelu"}),
    ("dots1", {"max_window_layers": 1, "layer_types": None}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
]
# Sizes that a run chooses, or that a case of real activations cuts.
FREE = r"rows|tokens|queries|keys|sequences|pages|slots|entries|choices"
CUT = {"moe": "experts", "gated_delta_rule": ".*heads", "filter_logits": "", "sample": "seed"}


def kernel_of(draft):
    """The operation, with its sizes, its options and the names of its inputs."""
    op, arrays = draft.id.partition("/")[0], draft.inputs(Draws(0, draft.id))
    operation = operations()[op]
    shapes = {name: draft.repeated.get(name, array.shape) for name, array in arrays.items()}
    known = bound_sizes(operation.tensors, shapes, operation.with_defaults(draft.params))
    kept = {k: v for k, v in known.items() if not re.fullmatch(f"{FREE}|{CUT.get(op)}", k)}
    if op == "rope":  # some models turn q and k apart, or pass only the part that turns
        kept["rotary_dim"] = kept["rotary_dim"] or kept["columns"]
        kept |= dict.fromkeys(["heads", "kv_heads", "columns"])
    shown = {key: f"{v:.5g}" if isinstance(v, float) else v for key, v in kept.items()}
    return op, json.dumps(shown | dict.fromkeys(arrays, True), sort_keys=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(name, options, marks=[pytest.mark.slow] * (name not in QUICK), id=name)
        for name, options in [*((name, {}) for name in TYPES), *OTHER_OPTIONS]
    ],
)
def test_each_kernel_of_the_pass_is_covered_or_named(name, options):
    model = tiny_model(name, torch.float32, **options)
    config = from_config.text_config(json.loads(model.config.to_json_string(use_diff=False)))
    drafts = (draft for one in from_config.covered(config) for draft in one.drafts)
    covered = {kernel_of(draft) for draft in drafts if draft.flops or "/model" in draft.id}
    where, word = NAMED.get(name, ("^$", ""))
    assert word in " ".join(config.left_out)

    recorder, run = from_model.record(name, model, list(range(3, 33))), set()
    for seen in recorder.kept.values():
        if seen.stage == "prefill" and not re.search(where, seen.module):
            found, lacks = from_model.understood(seen, [])
            recorder.leave_out(seen.module, lacks)
            for kernel in map(kernel_of, found):
                assert kernel in covered, (seen.module, [k for k in covered if k[0] == kernel[0]])
                run.add(kernel[0])
    assert not {site: why for site, why in recorder.left_out.items() if not re.search(where, site)}
    of_engines = {"merge_attention", "rope_apply", "kv_append", *["glu"] * ("moe" in run)}
    assert word or {op for op, _ in covered} - of_engines <= run

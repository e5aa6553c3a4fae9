"""`gate gen --safetensors` on the layouts that the products take.

data/checkpoints.npz holds one layer of random weights in each layout, as `NAME/FILE`. AutoGPTQ
0.7.1, AutoAWQ 0.2.9, compressed-tensors 0.8.1 and 0.21.0, ModelOpt 0.49.0 and transformers 5.27.1
packed them. `NAME/y` is `probe(K)` times the weights that the same library decodes.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from sources import assert_no_variant_fails, cases_of

from kernelgate import GateError
from kernelgate.dtypes import BF16, E4M3, F16, F32, F64
from kernelgate.gen.define.draws import Draws
from kernelgate.gen.formats import int4
from kernelgate.gen.registry import operations
from kernelgate.gen.sources import from_safetensors, product_layers

KNOWN = np.load(Path(__file__).parent / "data" / "checkpoints.npz")
FIRST_IDS = {
    "gptq": "int4_gemm/f16/model/1x32x128-gptq-group32",
    "gptq-act-order": "int4_gemm/f16/model/1x32x128-gptq-group32-g_idx",
    "gptq-channel": "int4_gemm/f16/model/1x32x128-gptq-group128",
    "awq": "int4_gemm/f16/model/1x32x128-awq-group32",
    "ct-w4a16": "int4_gemm/bf16/model/1x16x256-gptq-group128",
    "ct-w4a16_asym": "int4_gemm/bf16/model/1x16x256-awq-group128",
    "ct-0.8-act-order": "int4_gemm/f16/model/1x16x128-awq-group32-g_idx",
    "ct-w8a8": "scaled_gemm/i8/model/1x16x256-row-bf16",
    "ct-fp8": "scaled_gemm/e4m3/model/1x16x256-tensor-bf16-bias",
    "ct-fp8_dynamic": "scaled_gemm/e4m3/model/1x16x256-row-bf16",
    "ct-fp8_block": "scaled_gemm/e4m3/model/1x136x256-block-bf16",
    "ct-nvfp4": "fp4_gemm/bf16/model/1x16x256-nvfp4-alpha",
    "ct-mxfp4": "fp4_gemm/bf16/model/1x16x256-mxfp4",
    "fp8-block": "scaled_gemm/e4m3/model/1x256x256-block-bf16",
    "fp8-ue8m0-experts": "scaled_gemm/e4m3/model/1x128x256-block-bf16",
    "gpt-oss": "fp4_gemm/bf16/model/1x16x128-mxfp4",
    "modelopt-fp8": "scaled_gemm/e4m3/model/1x16x256-tensor-bf16",
    "modelopt-fp8-block": "scaled_gemm/e4m3/model/1x128x256-block-bf16",
    "modelopt-nvfp4": "fp4_gemm/bf16/model/1x16x256-nvfp4-alpha",
    "modelopt-mxfp4": "fp4_gemm/bf16/model/1x16x256-mxfp4",
}


def probe(k):
    return np.sin(np.arange(2 * k) ** 2.0).reshape(2, k)


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.05, shape).astype(F32)


def written(folder, name, change=None, **settings):
    """`change` edits the tensors, and `settings` go into quantization_config."""
    for key in KNOWN:
        if key.startswith(f"{name}/") and key != f"{name}/y":
            (folder / key.partition("/")[2]).write_bytes(KNOWN[key].tobytes())
    if settings:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= settings
        (folder / "config.json").write_text(json.dumps(config))
    if change:
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
    return folder


def inputs_of(draft):
    return draft.inputs(Draws(0, draft.id))


def assert_decodes_as(name, source):
    draft = source.drafts[0]
    op, inputs = draft.id.partition("/")[0], inputs_of(draft)
    inputs.pop("bias", None)
    if op == "scaled_gemm":
        a_scale = np.ones((2, inputs["a_scale"].shape[1]))
        inputs |= {"a": probe(inputs["a"].shape[1]), "a_scale": a_scale}
        inputs["b"] = inputs["b"].astype(F64)
    else:
        inputs["x"] = probe(inputs["x"].shape[1])
    ours, theirs = operations()[op].formula(**inputs, **draft.params), KNOWN[f"{name}/y"]
    # Some of the libraries decode to bf16.
    assert np.abs(ours - theirs).max() < 2.0**-7 * np.abs(theirs).max()


@pytest.mark.parametrize("name", FIRST_IDS)
def test_a_layout_decodes_as_in_its_own_library(tmp_path, name):
    source = from_safetensors.read(written(tmp_path, name))
    assert source.drafts[0].id.startswith(f"{FIRST_IDS[name]}/checkpoint")
    assert_decodes_as(name, source)
    packs_x = any("/e2m1/" in draft.id for draft in source.drafts)
    assert packs_x == (name in ("ct-nvfp4", "ct-mxfp4", "modelopt-nvfp4"))


@pytest.mark.parametrize("name", ["gptq-act-order", "ct-fp8_block", "modelopt-nvfp4"])
def test_the_bundled_kernels_pass_a_checkpoints_cases(gate, tmp_path, name):
    assert gate("gen", "--safetensors", written(tmp_path, name), "-o", "v").status == 0
    assert set(gate("run", "v", "--impl", "cpu", "-k", "*/13x*").verdicts) == {"pass"}


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_IDS)
def test_no_correct_variant_fails_a_checkpoints_cases(tmp_path, name):
    assert_no_variant_fails(from_safetensors.read(written(tmp_path, name)))


def test_gptq_v2_stores_the_zeros_themselves(tmp_path):
    def to_v2(tensors):
        tensors["a.proj.qzeros"] = tensors["a.proj.qzeros"] + 0x11111111  # as GPTQModel does

    written(tmp_path, "gptq", to_v2, checkpoint_format="gptq_v2", format="gptq_v2")
    assert_decodes_as("gptq", from_safetensors.read(tmp_path))


@pytest.mark.parametrize(("name", "file"), [("gptq", "quantize_config"), ("awq", "quant_config")])
def test_an_older_tools_own_file_names_the_method(tmp_path, name, file):
    (written(tmp_path, name) / "config.json").unlink()
    (tmp_path / f"{file}.json").write_text('{"group_size": 32, "version": "GEMM"}')
    assert_decodes_as(name, from_safetensors.read(tmp_path / "model.safetensors"))


def test_channels_whose_gptq_zero_is_ambiguous_are_left_out(tmp_path, capsys):
    def spoil(tensors):
        tensors["a.proj.qzeros"] = tensors["a.proj.qzeros"] | np.int32([0, 15, 0, 0])

    inputs = inputs_of(from_safetensors.read(written(tmp_path, "gptq", spoil)).drafts[0])
    assert inputs["scales"].shape == (4, 24) and int4.nibbles(inputs["qzeros"]).max() < 15
    assert "8 channels left out" in capsys.readouterr().out


def _set(name, value):
    return lambda tensors: tensors.update({f"a.proj.{name}": value})


@pytest.mark.parametrize(
    ("name", "change", "settings", "cause"),
    [
        ("x-gptq-8bit", None, {}, "gptq of 8 bits"),
        ("x-awq-gemv", None, {}, "awq in format gemv is not known"),
        ("x-ct-w8a16", None, {}, "pack-quantized of 8 bits"),
        ("x-ct-mxfp8", None, {}, "format mxfp8-quantized is not known"),
        ("x-modelopt-awq", None, {}, "modelopt in format w4a16_awq is not known"),
        ("gptq", None, {"quant_method": "auto-round"}, "quant_method auto-round is not known"),
        ("gptq", None, {"checkpoint_format": "marlin"}, "gptq in format marlin"),
        ("gptq", None, {"checkpoint_format": "gptq_v2"}, "format gptq and gptq_v2"),
        ("gptq", None, {"quant_method": None}, "shapes of gptq.* no config.json says so"),
        ("gptq", _set("g_idx", np.zeros(128, np.int32)), {}, "an equal share"),
        ("awq", None, {"quant_method": "gptq"}, "shapes of awq.* quant_method is gptq"),
        ("awq", None, {"group_size": 40}, "4 groups do not divide K = 128"),
        ("awq", lambda t: t.pop("a.proj.qzeros"), {}, "it has no qzeros"),
        ("awq", _set("pre_quant_scale", normal(128)), {}, "awq with a pre_quant_scale"),
        ("awq", _set("scales", np.full((4, 32), np.inf, F16)), {}, "NaN, infinite or extreme"),
        ("fp8-block", None, {"weight_block_size": [128, 192]}, r"blocks of \[128, 192\]"),
    ],
)
def test_an_unknown_layout_is_refused_by_name(tmp_path, name, change, settings, cause):
    save_file({"lm_head.weight": normal(8, 8)}, tmp_path / "head.safetensors")
    with pytest.raises(GateError, match=f"nothing to test: .*{cause}"):
        from_safetensors.read(written(tmp_path, name, change, **settings))


def test_tensors_of_no_known_tool_are_named(gate, tmp_path):
    save_file({"a.W_q": np.ones((8, 8), np.uint8), "a.zero": normal(8)}, tmp_path / "a.safetensors")
    assert gate("gen", "--safetensors", ".").refused("a layout of W_q U8, zero F32 is not known")
    assert not (tmp_path / "vectors").exists()


def test_a_plain_checkpoint_keeps_its_odd_channels_and_their_bias(tmp_path, capsys):
    w, bias = normal(999, 40).astype(BF16), normal(999)
    w[500] *= 64
    w[7, 3] = np.nan
    tensors = {"up.weight": w, "up.bias": bias, "norm.weight": bias, "conv.weight": normal(4, 1, 4)}
    save_file(tensors | {"same.weight": w, "same.bias": bias}, tmp_path / "a.safetensors")
    source = from_safetensors.read(tmp_path)
    assert source.drafts[0].id == "gemm/bf16/model/1x999x40-bias/checkpoint"
    inputs = inputs_of(source.drafts[0])
    rows = np.nonzero((inputs["w"][:, None] == w).all(axis=2))[1]
    assert len(rows) == 61 and {0, 500, 998} <= set(rows) and 7 not in rows
    assert (inputs["bias"] == bias[rows].astype(BF16)).all()
    out = capsys.readouterr().out
    assert "same and 1 like it; 1 channel left out" in out and "conv: more than two axes" in out


def test_gpt2s_layers_are_turned(tmp_path):
    save_file({"h.0.attn.c_attn.weight": (w := normal(8, 24))}, tmp_path / "a.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert (inputs_of(from_safetensors.read(tmp_path).drafts[0])["w"] == w.T).all()


def test_a_wide_block_fp8_layer_keeps_whole_blocks_with_their_scales(tmp_path):
    b, scales = (2000 * normal(1000, 200)).clip(-448, 448).astype(E4M3), 1e-3 + normal(8, 2) ** 2
    scales[5, 1] = 0.1
    save_file({"a.weight": b, "a.weight_scale_inv": scales}, tmp_path / "a.safetensors")
    inputs = inputs_of(from_safetensors.read(tmp_path).drafts[0])
    blocks = np.nonzero((inputs["b_scale"][:, None] == scales).all(axis=2))[1]
    assert len(blocks) == 3 and 5 in blocks
    assert inputs["b"].tobytes() == b[:896].reshape(7, -1)[blocks].tobytes()


def test_of_very_long_rows_a_part_of_one_block_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(product_layers, "MOST_WEIGHTS", 50 * 256)
    source = from_safetensors.read(written(tmp_path, "fp8-block"))
    (case,) = cases_of(replace(source, drafts=source.drafts[:1]), "scaled_gemm")
    assert case.tiles["b"].tile.shape == (50, 256) and case.inputs["b_scale"].shape == (2, 2)
    a, b, a_scale, b_scale = (case.inputs[n].astype(F64) for n in ("a", "b", "a_scale", "b_scale"))
    y = (a * a_scale.repeat(128, 1)) @ (b * np.kron(b_scale, np.ones((128, 128)))).T
    case.check(y=y.astype(BF16))


def test_f32_scales_of_int4_take_the_models_type_and_say_so(tmp_path, capsys):
    def widen(tensors):
        tensors["a.proj.scales"] = tensors["a.proj.scales"].astype(F32)

    assert_decodes_as("gptq", from_safetensors.read(written(tmp_path, "gptq", widen)))
    assert "its f32 scales are rounded to f16" in capsys.readouterr().out

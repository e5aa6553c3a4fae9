"""`gate gen --gguf` and `--safetensors`, on files made here."""

import json
import math
import os
import resource
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import GATE
from safetensors.numpy import save_file
from sources import LFS_POINTER, assert_no_variant_fails, cases_of

import kernelgate
from kernelgate import GateError, ggml
from kernelgate.dtypes import BF16, F16, F32
from kernelgate.gen import build
from kernelgate.gen.formats.gguf import row_bytes
from kernelgate.gen.ops.act import act
from kernelgate.gen.sources import from_gguf, from_safetensors
from kernelgate.gen.sources.gguf_header import header_of
from kernelgate.gen.sources.safetensors_files import Stored

TYPES = gguf.GGMLQuantizationType
NASTY = "a b*[\x1b[2J\n$(x)/ü"


def tensors_of(path):
    return header_of(path)[0]


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.05, shape).astype(F32)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path, tensors, **options):
    """`tensors` holds values and the type to quantize them to. Returns the stored arrays."""
    writer, stored = gguf.GGUFWriter(path, "llama", **options), {}
    for name, (values, qtype) in tensors.items():
        stored[name] = gguf.quantize(values, TYPES[qtype]) if values.dtype == F32 else values
        writer.add_tensor(name, stored[name], raw_dtype=TYPES[qtype])
    finish(writer)
    return stored


MODEL = {
    "norm": (normal(64), "F32"),
    NASTY: (normal(33, 64), "Q4_0"),
    "twin": (2 * normal(33, 64), "Q4_0"),
    "experts": (normal(5, 33, 64), "Q4_0"),
    "router": (normal(5, 64), "F32"),
    "embedding": (normal(9, 64), "BF16"),
    "ids": (np.zeros((4, 4), np.int32), "I32"),
}


def test_one_tensor_of_each_type_and_shape_from_any_part_of_a_split_file(gate, tmp_path):
    stored = write_gguf(tmp_path / "my model.gguf", MODEL, split_max_tensors=3)
    ran = gate("gen", "--gguf", "my model-00002-of-00003.gguf", "-o", ".")
    assert "no operation takes I32" in ran.out
    assert r"a b*[\x1b[2J\n$(x)/ü and 1 like it" in ran.out and "\x1b" not in ran.out
    q = {case.id: case.inputs["q"] for case in kernelgate.load(tmp_path / "quant.h5")}
    assert list(q) == [
        "dequantize/q4_0/model/33x64/gguf",
        "dequantize/q4_0/model/33x64/gguf-5-experts",
        "dequantize/f32/model/5x64/gguf",
        "dequantize/bf16/model/9x64/gguf",
    ]
    plain, experts, router, _ = q.values()
    assert (plain == stored[NASTY]).all() and (router.view(F32) == stored["router"]).all()
    rows, expert, _ = np.nonzero((experts[:, None, None] == stored["experts"]).all(axis=-1))
    assert rows.tolist() == list(range(33)) and set(expert) == set(range(5))
    first = next(iter(kernelgate.load(tmp_path / "matvec.h5")))
    assert (first.inputs["w"] == stored[NASTY]).all() and NASTY in first.hazard
    assert gate("run", ".", "--impl", "cpu").verdicts == ["pass"] * 24

    (tmp_path / "my model-00003-of-00003.gguf").unlink()
    assert gate("gen", "--gguf", "my model-00001-of-00003.gguf").refused("00003-of", "no such file")


@pytest.mark.parametrize("qtype", ["F32", "Q8_0", "Q5_0", "MXFP4"])
def test_a_large_tensors_odd_rows_are_kept_and_fail_no_right_kernel(tmp_path, qtype):
    w = normal(1100, 256)
    odd = [101, 333, 502, 777]
    w[101, 7], w[333], w[502], w[777] = 300, 0, w[502] * 2.0**-14, np.abs(w[777]) + 0.3
    stored = write_gguf(tmp_path / "a.gguf", {"w": (w, qtype)})["w"]
    source = from_gguf.read(tmp_path / "a.gguf")
    for case in cases_of(source, "matvec"):
        tile = case.tiles["w"].tile
        assert case.tiles["w"].shape == stored.shape and len(tile) == 37
        assert all((tile == stored[row]).all(axis=1).any() for row in [0, *odd, 1099])
    assert_no_variant_fails(source)


def test_the_survey_reaches_the_last_expert(tmp_path, monkeypatch):
    monkeypatch.setattr(from_gguf, "SURVEYED", 2 * from_gguf.RUNS * 32)
    w = normal(40, 9, 32)
    write_gguf(tmp_path / "a.gguf", {"w": (w, "F32")})
    (case,) = cases_of(from_gguf.read(tmp_path / "a.gguf"), "dequantize")
    _, found = np.nonzero((case.inputs["q"].view(F32)[:, None] == w.reshape(-1, 32)).all(axis=2))
    assert len(set(found)) == 9 and (found[0], found[-1]) == (0, 359)


def test_rows_outside_the_contract_are_left_out(tmp_path, capsys):
    w = normal(6, 32)
    w[1, 0], w[2, 3], w[3, 5], w[4, 0] = np.nan, np.inf, 1e-40, 1e5
    write_gguf(tmp_path / "a.gguf", {"w": (w, "F32")})
    case = cases_of(from_gguf.read(tmp_path / "a.gguf"), "matvec")[0]
    assert "3 rows left out" in capsys.readouterr().out
    assert (case.inputs["w"] == w[[0, 4, 5, 0, 4, 5]]).all() and case.profiles == ["f32"]


def trellis(ic, oc, bits, *experts):
    words = np.random.default_rng(int(bits)).integers(
        0, 1 << 16, (*experts, ic // 16, oc // 16, int(16 * bits))
    )
    return words.astype(np.uint16).view(np.int16)


def exl3(name, ic, oc, bits, marker=None):
    tensors = {"trellis": trellis(ic, oc, bits), "suh": normal(ic), "svh": 20 * normal(oc)}
    tensors |= {marker: np.array(1, np.int32)} if marker else {}
    return {f"{name}.{k}": v.astype(F16) if v.dtype == F32 else v for k, v in tensors.items()}


def escha(name, ic, oc, bits, codebook, *experts, **changes):
    tensors = {
        "code": trellis(ic, oc, bits, *experts),
        "rin": normal(*experts, ic).astype(F16),
        "rout": (20 * normal(*experts, oc)).astype(F16),
        "s_in": 1 + normal(*experts, ic),
        "s_out": (1 - normal(*experts, oc)).astype(BF16),
        "config": np.array([16, bits, 2, codebook, ic, oc], np.int32),
    }
    return {f"{name}.escha_{k}": v for k, v in (tensors | changes).items() if v is not None}


def first_cases(source):
    return {c.id: c for c in cases_of(source, "act") if "/m1-" in c.id}


def test_exl3_layers(tmp_path, capsys):
    tensors = exl3(NASTY, 128, 256, 3) | exl3("b", 128, 256, 3) | exl3("c", 128, 256, 3, "mcg")
    tensors |= exl3("d", 256, 128, 4, "mul1") | {"d.bias": normal(128)}
    save_file(tensors, tmp_path / "model.safetensors")
    source = from_safetensors.read(tmp_path)
    cases = first_cases(source)
    assert list(cases) == [
        "act/3inst-3bit/model/m1-128x256/checkpoint",
        "act/mcg-3bit/model/m1-128x256/checkpoint",
        "act/mul1-4bit/model/m1-256x128/checkpoint",
    ]
    inputs = cases["act/mul1-4bit/model/m1-256x128/checkpoint"].inputs
    assert inputs["code"].tobytes() == tensors["d.trellis"].tobytes()
    assert (inputs["rin"] == tensors["d.suh"]).all() and (inputs["rout"] == tensors["d.svh"]).all()
    assert (inputs["s_in"] == 1).all() and (inputs["s_out"] == 1).all()
    out = capsys.readouterr().out
    assert "d: the bias" in out and "\x1b" not in out
    assert_no_variant_fails(source)


def test_half_bits_and_an_old_checkpoints_packed_signs(tmp_path):
    tensors = exl3("a", 128, 128, 2.5, "mul1")
    del tensors["a.suh"]
    signs = np.int16([1, -32768, 0, 0, 0, 0, 0, 0x102])
    save_file(tensors | {"a.su": signs, "a.sv": signs}, tmp_path / "a.safetensors")
    (case,) = first_cases(from_safetensors.read(tmp_path)).values()
    assert case.params == {"bits": 2, "codebook": "mul1", "half_bit": True}
    assert case.inputs["code"].tobytes() == tensors["a.trellis"].tobytes()
    assert case.inputs["rin"].tolist() == [-1 if i in (0, 31, 113, 120) else 1 for i in range(128)]
    assert (case.inputs["rout"] == tensors["a.svh"]).all()  # as in exllamav3, it goes before sv


def test_an_exl3_layer_gives_exllamav3s_own_answer(tmp_path):
    known = np.load(Path(__file__).parent / "data" / "exl3_known_answers.npz")
    code, rin, rout, x, y = (known[f"layer_3_{n}"] for n in ("code", "rin", "rout", "x", "y"))
    tensors = {"a.trellis": code.view(np.int16), "a.suh": rin, "a.svh": rout, "a.mcg": np.ones(1)}
    save_file(tensors, tmp_path / "a.safetensors")
    (case,) = first_cases(from_safetensors.read(tmp_path / "a.safetensors")).values()
    ours = act.reference(**case.inputs | {"x": x}, **case.params, profile="f16")
    assert np.linalg.norm(ours - y) < 1e-3 * np.linalg.norm(ours)


def test_a_sharded_escha_checkpoint_with_experts(gate, tmp_path):
    tensors = escha("dense", 128, 128, 2, 1) | escha("moe", 512, 2176, 3, 2, 3)
    tensors["moe.escha_rout"][-1, 11 * 128 + 5] = 40
    shards = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({k: v for k, v in tensors.items() if shards[k] == shard}, tmp_path / shard)
    without_index = from_safetensors.read(tmp_path / "model-00002-of-00002.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert gate("gen", "--safetensors", "model.safetensors.index.json", "-o", ".").status == 0
    assert gate("run", "act.h5", "--impl", "cpu", "--strict").status == 0

    case = first_cases(without_index)["act/mul1-3bit/model/m1-512x2176/checkpoint-3-experts"]
    stored = {name: tiled.tile for name, tiled in case.tiles.items()}
    real = {name: tensors[f"moe.escha_{name}"][-1] for name in stored.keys() - {"x"}}
    same = stored["rout"].reshape(-1, 1, 128) == real["rout"].reshape(-1, 128)
    blocks = np.nonzero(same.all(axis=2))[1]
    assert len(blocks) == 7 and {0, 11, 16} <= set(blocks)
    assert stored["code"].tobytes() == real["code"].reshape(32, 17, -1)[:, blocks].tobytes()
    assert (stored["s_out"] == real["s_out"].reshape(-1, 128)[blocks].ravel()).all()
    assert (stored["s_in"] == real["s_in"]).all() and case.profiles == ["e4m3", "f16", "int8"]
    assert {(*d.profiles,) for d in without_index.drafts if "/mcg" in d.id} == {("e4m3", "f16")}

    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert gate("gen", "--safetensors", ".").refused("00002-of", "no such file")


@pytest.mark.parametrize(("name", "size"), [("s_in", 1e5), ("s_in", 1e-7), ("s_out", 1e-6)])
def test_scales_that_f16_cannot_hold_are_judged_in_e4m3_alone(tmp_path, name, size):
    scale = {name: size * (1 + normal(128))}
    save_file(escha("a", 128, 128, 2, 1, **scale), tmp_path / "a.safetensors")
    source = from_safetensors.read(tmp_path)
    assert [case.profiles for case in first_cases(source).values()] == [["e4m3"]]
    assert_no_variant_fails(source)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"a.weight": normal(4)}, "no linear layer"),
        (exl3("a", 128, 128, 2.5), "a half bit needs 1 to 3 bits and codebook mul1"),
        (exl3("a", 128, 128, 2.25, "mul1"), "trellis has 2.25 bits"),
        (escha("a", 128, 128, 2, 1, rin=None), "a: it has no escha_rin"),
        (escha("a", 128, 128, 2, 7), r"escha_config starts with \[16, 2, 2, 7\]"),
        (escha("a", 128, 128, 2, 1, s_out=normal(64)), r"escha_s_out is F32 \[64\]"),
        (escha("a", 128, 128, 2, 1, rin=normal(128)), "rin holds values that f16 does not"),
        (escha("a", 128, 128, 2, 1, s_in=np.full(128, np.nan, F32)), "s_in holds NaN"),
        (exl3("a", 128, 144, 2), "multiples of 128"),
        (exl3("a", 128, 128, 9), "bits: 9"),
    ],
)
def test_a_checkpoint_with_nothing_to_test_says_why(tmp_path, tensors, cause):
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(GateError, match=f"nothing to test: .*{cause}"):
        from_safetensors.read(tmp_path)


@pytest.mark.parametrize("source", [from_gguf, from_safetensors])
def test_every_cut_download_is_refused(tmp_path, source):
    path = tmp_path / "model"
    if source is from_gguf:
        write_gguf(path, {"a": (normal(2, 32), "Q8_0"), "last": (normal(8), "F32")})
    else:
        save_file(exl3("a", 128, 128, 1), path)
    whole = path.read_bytes()
    for size in [*range(4, 300), len(whole) - 1]:
        path.write_bytes(whole[: min(size, len(whole) - 1)])
        with pytest.raises(GateError, match="model: truncated"):
            source.read(path)
    for content, cause in (LFS_POINTER, "Git LFS"), (b"", "empty"), (b"<html>" * 9, "no.* file"):
        path.write_bytes(content)
        with pytest.raises(GateError, match=cause):
            source.read(path)


def test_a_gguf_without_matrices_has_nothing_to_test(gate, tmp_path):
    write_gguf(tmp_path / "vocab.gguf", {"norm": MODEL["norm"]})
    assert gate("gen", "--gguf", "vocab.gguf").refused("vocab.gguf", "nothing to test")
    assert not (tmp_path / "vectors").exists()


def test_a_vocabulary_is_stepped_over_and_an_unknown_type_is_named(tmp_path, capsys):
    path = tmp_path / "a.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "ü b", "cde"])
    writer.add_token_scores([1.0, 2.0, 3.0])
    writer.add_tensor("new", normal(2, 8))
    writer.add_tensor("old", normal(3, 8))
    finish(writer)
    data = bytearray(path.read_bytes())
    data[data.index(b"new") + 3 + 4 + 2 * 8] = 199  # past its name, rank and sizes
    path.write_bytes(data)
    (case,) = cases_of(from_gguf.read(path), "dequantize")
    assert (case.inputs["q"].view(F32) == normal(3, 8)).all()
    assert "new; no operation takes type 199" in capsys.readouterr().out


def sparse_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    shape = 256, 2048, 7168 // 256 * ggml.block_shape("q4_K")[1]
    for layer in range(48):
        writer.add_tensor_info(f"blk.{layer}", shape, np.uint8, int(np.prod(shape)), TYPES.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return 32 + 48 * int(np.prod(shape))


EXL3_STACK = ("trellis", "I16", [256, 64, 448, 64]), ("suh", "F16", [1024]), ("svh", "F16", [7168])
FP8_LAYER = ("weight", "F8_E4M3", [163840, 7168]), ("weight_scale_inv", "F16", [1280, 56])


def sparse_safetensors(layers, parts, path):
    header, end = {}, 0
    for layer in range(layers):
        for suffix, dtype, shape in parts:
            start, end = end, end + (2 if "16" in dtype else 1) * int(np.prod(shape))
            entry = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            header[f"{layer}.{suffix}"] = entry
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return end


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "write", "cap"),
    [
        ("--gguf", sparse_gguf, resource.RLIMIT_AS),
        # The library maps the file.
        ("--safetensors", partial(sparse_safetensors, 107, EXL3_STACK), resource.RLIMIT_DATA),
        ("--safetensors", partial(sparse_safetensors, 86, FP8_LAYER), resource.RLIMIT_DATA),
    ],
)
def test_a_100_gb_file_takes_under_1_gb(tmp_path, option, write, cap):
    path = tmp_path / "huge"
    size = write(path)
    os.truncate(path, path.stat().st_size + size)
    assert size > 100e9
    # RLIMIT_DATA does not count mapped pages of the file; the peak resident size does. A child's
    # peak starts at its parent's size, so a small process stands between.
    peak_of = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-c", peak_of, *GATE, "gen", option, path, "-o", tmp_path],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(cap, (1 << 30, 1 << 30)),
        capture_output=True,
    )
    path.unlink()
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) * 1024 < 1e9


@pytest.fixture(scope="module")
def varied_gguf(tmp_path_factory):
    """Metadata of every type, and an alignment of its own."""
    path = tmp_path_factory.mktemp("gguf") / "a.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(256)
    for kind in gguf.GGUFReader.gguf_scalar_to_np:
        writer.add_key_value(kind.name, 1, kind)
    for number, items in enumerate([["a", "", "ü b"], [7], [1.0, 2.0], [[1, 2], [3]], [["x"]]]):
        writer.add_array(f"array{number}", items)
    for name, (values, qtype) in MODEL.items():
        stored = gguf.quantize(values, TYPES[qtype]) if values.dtype == F32 else values
        writer.add_tensor(name, stored, raw_dtype=TYPES[qtype])
    finish(writer)
    return path


def test_the_header_is_read_as_gguf_reads_it(varied_gguf):
    assert [(t.name, t.type_name, t.shape, t.offset) for t in tensors_of(varied_gguf)] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset)
        for t in gguf.GGUFReader(varied_gguf).tensors
    ]


def test_any_damage_to_a_header_is_refused_or_stays_inside_the_file(varied_gguf, tmp_path):
    whole, path, refused = varied_gguf.read_bytes(), tmp_path / "a.gguf", 0
    path.touch()
    for place in range(tensors_of(varied_gguf)[0].offset):
        for junk in b"\0", b"\x09", b"\xff" * 8:
            with path.open("r+b") as stream:
                stream.write(whole[:place] + junk + whole[place + len(junk) :])
            try:
                for t in tensors_of(path):
                    if t.type_name in TYPES.__members__:
                        size = row_bytes(t.type_name, math.prod(t.shape))
                        assert t.offset + size <= len(whole)
            except GateError:
                refused += 1
    assert refused > 1000


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (struct.pack(">IQQ", 3, 1, 1), "big-endian"),
        (struct.pack("<IQQ", 1, 1, 1), "GGUF version 1"),
        (struct.pack("<IQQ", 3, 1 << 60, 0), "two entries are called ''"),
        (struct.pack("<IQQQ", 3, 0, 1, 1 << 27), "a name of 134,217,728 bytes"),
        (struct.pack("<IQQQI", 3, 1, 0, 0, 1 << 24), "16,777,216 axes"),
        (struct.pack("<IQQQI", 3, 0, 1, 0, 13), "unknown type 13"),
        (struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 1 << 60), "truncated or damaged"),
    ],
)
def test_absurd_counts_before_a_gigabyte_of_zeros_are_refused(tmp_path, header, cause):
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + header)
    os.truncate(tmp_path / "a.gguf", 1 << 30)
    with pytest.raises(GateError, match=cause):
        tensors_of(tmp_path / "a.gguf")


def test_an_absurd_count_of_shards_is_refused(tmp_path):
    with pytest.raises(GateError, match="one of 999,999 files"):
        from_safetensors.read(tmp_path / "a-00001-of-999999.safetensors")


def test_a_layer_past_the_limit_is_left_out_before_it_is_read(tmp_path, monkeypatch):
    save_file(exl3("a", 128, 256, 2), tmp_path / "a.safetensors")
    monkeypatch.setattr(build, "MAX_REPEATED_BYTES", 512 * 256 * 2 - 1)
    monkeypatch.delattr(Stored, "mapped")
    with pytest.raises(GateError, match=r"nothing to test: a: .* y would take 262,144 bytes"):
        from_safetensors.read(tmp_path)

"""act_vectors.bin: `gate export --format act-bin` and `gate import`."""

import struct
import subprocess

import numpy as np
import pytest
from conftest import GATE, cases
from hypothesis import given
from hypothesis import strategies as st

import kernelgate
from kernelgate import GateError
from kernelgate.gen.sources import act_bin
from kernelgate.gen.sources.act_bin import import_act_bin

KEPT = (
    "act/mcg-2bit/tails/m1-128x128",
    "act/mcg-2bit/banded/m49-2048x1024",  # stored as a tile
    "act/mcg-3bit/tails/m5-128x384",
)
LEFT_OUT = "act/*/non-finite*/m6-*", "act/mul1-2bit/*/m3-*", "act/mcg-4bit/*/m3-*", "cast*/1x255"


def read_by_the_layout(data):
    magic, count = struct.unpack_from("<II", data)
    assert magic == 0xE5C7A003
    offset = 8
    for _ in range(count):
        bits, m, ic, oc = struct.unpack_from("<iiii", data, offset)
        offset += 16
        arrays = {}
        for name, dtype, shape in (
            ("code", "<u4", (ic // 16, oc // 16, 8 * bits)),
            ("x", "<u2", (m, ic)),
            ("s_in", "<f4", (ic,)),
            ("rin", "<f2", (ic,)),
            ("rout", "<f2", (oc,)),
            ("s_out", "<f4", (oc,)),
            ("y", "<f4", (m, oc)),
        ):
            arrays[name] = np.frombuffer(data, dtype, np.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes
        yield bits, arrays
    assert offset == len(data)


@pytest.fixture(scope="module")
def smallest(vectors, tmp_path_factory):
    path = tmp_path_factory.mktemp("act-bin") / "act_vectors.bin"
    export = [*GATE, "export", vectors(KEPT[0]), "--format", "act-bin", "-o", path]
    subprocess.run(export, check=True)
    return path.read_bytes()


def test_the_export_has_the_layout_and_survives_an_import(gate, vectors, tmp_path):
    ran = gate("export", vectors(*KEPT, *LEFT_OUT), "--format", "act-bin", "-o", "first.bin")
    assert "3 cases" in ran.out
    assert "left out 4 cases" in ran.out
    first = (tmp_path / "first.bin").read_bytes()
    for case, (bits, arrays) in zip(cases(*KEPT), read_by_the_layout(first), strict=True):
        assert bits == case.params["bits"]
        case.check(y=arrays.pop("y").astype(case.outputs["y"].dtype))
        assert all(arrays[name].tobytes() == case.inputs[name].tobytes() for name in arrays)

    assert gate("import", "first.bin", "-o", "imported.h5").status == 0
    assert gate("export", "imported.h5", "--format", "act-bin", "-o", "second.bin").status == 0
    assert (tmp_path / "second.bin").read_bytes() == first
    assert (13, 896) in [c.outputs["y"].tile for c in kernelgate.load(tmp_path / "imported.h5")]


def test_a_stored_y_that_disagrees_is_reported_and_not_used(gate, smallest, tmp_path):
    wrong = np.frombuffer(smallest[-512:], "f4") * np.float32(1.015)  # the harnesses would pass it
    (tmp_path / "in.bin").write_bytes(smallest[:-512] + wrong.tobytes())
    ran = gate("import", "in.bin", "-o", "out.h5")
    assert ran.status == 1
    assert "act/mcg-2bit/imported/0-m1-128x128: the stored y disagrees" in ran.out
    assert gate("run", "out.h5", "--impl", "cpu").verdicts == ["pass"]


def patched(offset, value):
    return lambda data: data[:offset] + struct.pack("<i", value) + data[offset + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:-1], "truncated: case 0"),
        (lambda data: data + b"x", "1 byte after its last case"),
        (patched(0, 1), "wrong magic number 0x00000001"),
        (patched(4, 0), "absurd case count"),
        (patched(4, -1), "absurd case count"),
        (patched(4, 2), "truncated: .* the header of case 1"),
        (patched(8, 9), "absurd size"),
        (patched(12, -1), "absurd size"),
        (patched(12, 1 << 30), "absurd size"),
        (patched(16, 129), "absurd size"),
        (patched(16, 1 << 20), "absurd size: ic"),
        (patched(24 + 4096 + 256, -1), "NaN or infinity in s_in"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(smallest, tmp_path, damage, cause):
    (tmp_path / "in.bin").write_bytes(damage(smallest))
    with pytest.raises(GateError, match=cause):
        import_act_bin(tmp_path / "in.bin", tmp_path / "out.h5")
    assert not (tmp_path / "out.h5").exists()


def test_the_commands_refuse_with_exit_2(gate, vectors):
    other = vectors("cast*/1x255")
    assert gate("import", other, "-o", "out.h5").refused("wrong magic number")
    assert gate("import", "missing.bin", "-o", "out.h5").refused("missing.bin: no such file")
    assert gate("export", other, "--format", "act-bin", "-o", "a.bin").refused("none of its cases")
    assert gate("export", other, "--format", "act-bin", "-o", other).refused("overwrite")


def test_an_import_replaces_only_an_import(smallest, vectors, tmp_path):
    source, target = tmp_path / "in.bin", tmp_path / "out.h5"
    source.write_bytes(smallest)
    for content in vectors(KEPT[0]).read_bytes(), b"somebody's notes":
        target.write_bytes(content)
        with pytest.raises(GateError, match="would overwrite"):
            import_act_bin(source, target)
        assert target.read_bytes() == content
    target.unlink()
    assert [import_act_bin(source, target) for _ in range(2)] == [0, 0]


def test_a_layer_too_large_for_its_bounds_is_refused(smallest, tmp_path, monkeypatch):
    monkeypatch.setattr(act_bin, "_MOST_WEIGHTS", 128 * 128 - 1)
    (tmp_path / "in.bin").write_bytes(smallest)
    with pytest.raises(GateError, match="case 0 has over 16,383 weights"):
        import_act_bin(tmp_path / "in.bin", tmp_path / "out.h5")


def test_any_bytes_are_imported_or_refused(smallest, tmp_path):
    outcomes = set()

    @given(
        place=st.integers(0, 24) | st.integers(4120, len(smallest)),
        junk=st.binary(min_size=1, max_size=4),
        times=st.sampled_from([1, 128]),
    )
    def attempt(place, junk, times):
        junk *= times
        (tmp_path / "in.bin").write_bytes(smallest[:place] + junk + smallest[place + len(junk) :])
        try:
            import_act_bin(tmp_path / "in.bin", tmp_path / "out.h5")
        except GateError:
            outcomes.add("refused")
        else:
            outcomes.add(len(list(kernelgate.load(tmp_path / "out.h5"))))

    attempt()
    assert outcomes == {"refused", 1}

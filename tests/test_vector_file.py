import hashlib
import json
import resource
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import h5py
import numpy as np
import pytest
from conftest import GATE, cases

import kernelgate
from kernelgate.gen.define.draws import Draws
from kernelgate.writer import write_vectors

SOME = ("act/mcg-2bit/tails/m1-128x128", "cast_e4m3/ties/*", "rotate_quant/non-finite*/m6-*")


@pytest.fixture
def path(vectors, tmp_path):
    return shutil.copy(vectors(*SOME), tmp_path / "my vectors.h5")


def edit_manifest(path, edit):
    """As another writer would: with a right digest."""
    with h5py.File(path, "r+") as file:
        manifest = json.loads(file["manifest"][()].tobytes())
        edit(manifest)
        text = json.dumps(manifest).encode()
        del file["manifest"]
        file["manifest"] = np.frombuffer(text, np.uint8)
        file.attrs["manifest_sha256"] = np.bytes_(hashlib.sha256(text).hexdigest())


def contents(found):
    def plain(value):
        return (value.dtype, value.shape, value.tobytes()) if hasattr(value, "shape") else value

    return [
        (
            (case.id, case.hazard, case.params, case.outputs, case.batch),
            {name: plain(array) for name, array in case.inputs.items()},
            {p: [list(map(plain, vars(r).values())) for r in rs] for p, rs in case.rules.items()},
        )
        for case in found
    ]


def test_a_file_holds_what_was_written(path):
    assert contents(kernelgate.load(path)) == contents(cases(*SOME))


def test_writing_twice_gives_the_same_bytes(path, tmp_path):
    time.sleep(1.1)  # HDF5 can stamp objects with the second
    write_vectors(tmp_path / "again.h5", cases(*SOME), {"seed": 0})
    assert (tmp_path / "again.h5").read_bytes() == path.read_bytes()


def test_draws_are_fixed_for_ever():
    draw = Draws(0, "case")
    drawn = [draw.words("a", 99), draw.normal("b", 99), draw.uniform("c", 99)]
    assert (
        hashlib.sha256(b"".join(a.tobytes() for a in drawn)).hexdigest()[:16] == "4e0eee8288a368ce"
    )
    assert (Draws(1, "case").words("a", 99) != drawn[0]).all()


def test_the_documented_format_is_enough_to_read_a_file(path):
    types = {"f32": "<f4", "f64": "<f8", "f16": "<f2", "bf16": "<u2", "u32": "<u4", "bool": "u1"}
    with h5py.File(path) as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == (b"kernelgate", 2)
        manifest = json.loads(file["manifest"][()].tobytes())
        assert len(manifest["cases"]) == manifest["case_count"] == len(cases(*SOME))
        for name, spec in manifest["tensors"].items():
            data = file["tensors"][name][()]
            assert (data.dtype, list(data.shape)) == (types.get(spec["dtype"], "u1"), spec["shape"])
            assert hashlib.sha256(data.tobytes()).hexdigest() == spec["sha256"]


def flip(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def flip_a_tensor_that_the_run_would_not_read(path):
    with h5py.File(path) as file:
        manifest = json.loads(file["manifest"][()].tobytes())
        name = manifest["cases"][0]["rules"]["f16"][0]["want"]["tensor"]
        offset = file["tensors"][name].id.get_offset()
    flip(path, offset)


def newer(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = np.int32(3)


DAMAGE = {
    "no such file": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "does not match its SHA-256": flip_a_tensor_that_the_run_would_not_read,
    "lacks the HDF5 signature": lambda path: path.write_text("bits,M\n2,1\n"),
    "without kernelgate's format": lambda path: h5py.File(path, "w").close(),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "format version 3 is newer": newer,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_gets_exit_2_and_its_cause(gate, path, cause):
    DAMAGE[cause](path)
    assert gate("run", path, "--impl", "cpu").refused(path, cause)
    assert gate("verify", path).refused(path, cause)
    with pytest.raises(kernelgate.GateError, match=cause):
        next(kernelgate.load(path))


def test_no_flipped_bit_goes_unseen(vectors, tmp_path):
    whole, path = vectors("cast_e4m3/ties/*"), tmp_path / "flipped.h5"
    rng = np.random.default_rng(0)
    for offset in rng.choice(whole.stat().st_size, 400, replace=False):
        shutil.copy(whole, path)
        flip(path, offset, int(rng.integers(8)))
        with pytest.raises(kernelgate.GateError, match="flipped"):
            list(kernelgate.load(path))


def test_a_flipped_bit_in_hdf5s_own_structures_is_seen_or_cannot_matter(vectors, tmp_path):
    path = shutil.copy(vectors("rope*/widths/*-d2*"), tmp_path / "flipped.h5")
    is_structure = np.ones(path.stat().st_size, bool)
    with h5py.File(path) as file:
        assert len(file["tensors"]) > 100  # enough for a B-tree of two levels, and a heap
        for dataset in file["manifest"], *file["tensors"].values():
            is_structure[dataset.id.get_offset() :][: dataset.nbytes] = False
    whole, rng = contents(kernelgate.load(path)), np.random.default_rng(0)
    for offset in rng.choice(np.flatnonzero(is_structure), 200):
        flip(path, offset, bit := int(rng.integers(8)))
        with suppress(kernelgate.GateError):
            assert contents(kernelgate.load(path)) == whole
        flip(path, offset, bit)


@pytest.mark.skipif(not shutil.which("h5repack"), reason="needs h5repack, from hdf5-tools")
def test_a_repacked_file_is_the_same_or_says_how_to_undo_it(path):
    def repacked(source, options):
        target = source.with_name(f"re{source.name}")
        subprocess.run(["h5repack", *options.split(), source, target], check=True)
        return target

    whole = contents(kernelgate.load(path))
    assert contents(kernelgate.load(repacked(path, ""))) == whole
    compressed = repacked(path, "-f GZIP=4")
    with pytest.raises(kernelgate.GateError, match="h5repack -f NONE -l CONTI"):
        list(kernelgate.load(compressed))
    assert contents(kernelgate.load(repacked(compressed, "-f NONE -l CONTI"))) == whole


def test_every_truncation_is_seen(path):
    data = path.read_bytes()
    for size in range(1, len(data), len(data) // 100):
        path.write_bytes(data[:size])
        with pytest.raises(kernelgate.GateError):
            list(kernelgate.load(path))


def virtual(file, name, other):
    layout = h5py.VirtualLayout((1, 128), "<u2")
    layout[:] = h5py.VirtualSource(other, name, (1, 128))
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    "stand_in",
    [
        lambda file, name, other: file.update({name: h5py.ExternalLink(other, name)}),
        lambda file, name, other: file.create_dataset(name, (1, 128), "<u2", external=other),
        virtual,
    ],
)
def test_other_files_are_never_read(path, vectors, stand_in):
    with h5py.File(path, "r+") as file:
        del file["tensors/000000"]
        stand_in(file, "tensors/000000", str(vectors(*SOME)))
    with pytest.raises(kernelgate.GateError, match="refused"):
        list(kernelgate.load(path))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m["cases"].pop(), "not the ones that it declares"),
        (lambda m: m["cases"][0]["rules"].update(e4m3=[]), "a rule for each output"),
        (lambda m: m["cases"][0]["inputs"]["x"].update(shape=[2**33, 128]), "past the limit"),
        (lambda m: m["tensors"].update(big={"dtype": "u8", "shape": [2**40]}), "past the limit"),
        (lambda m: m["cases"][0]["rules"]["e4m3"][0].update(kind="fuzzy"), "newer kind"),
        (lambda m: m["cases"][0].pop("inputs"), "damaged"),
    ],
)
def test_a_manifest_that_does_not_hold_up(path, edit, cause):
    edit_manifest(path, edit)
    with pytest.raises(kernelgate.GateError, match=cause):
        list(kernelgate.load(path))


def test_show_and_verify(gate, path):
    edit_manifest(path, lambda m: m["cases"][0].update(hazard="\x1b[2J[red]\nforged"))
    listing = gate("show", path).out
    assert "act(x, code, s_in, rin, rout, s_out, bits, codebook='mcg', half_bit=False)" in listing
    assert r"\x1b[2J[red]\nforged" in listing
    assert "input   code: u32 [8, 8, 16]" in gate("show", path, SOME[0]).out
    assert gate("show", path, "nothing").refused(path, "nothing")
    assert f"whole, {len(cases(*SOME))} cases" in gate("verify", path.parent).out


@pytest.fixture
def old(tmp_path, vectors):
    (tmp_path / "act.h5").write_bytes(data := vectors("cast_e4m3/ties/*").read_bytes())
    assert len(data) < 1e5
    yield tmp_path
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("act.h5", data)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_gen_leaves_the_old_file(old, number):
    with subprocess.Popen(
        [*GATE, "gen", "act", "-o", old],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and sum(p.stat().st_size for p in old.iterdir()) < 1e5:
            time.sleep(0.02)
        process.send_signal(number)
    assert process.returncode == 128 + number


def test_a_gen_that_cannot_write_leaves_the_old_file(gate, old):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))

    ran = gate("gen", "act", "-o", old, preexec_fn=small_disk, timeout=60)
    assert ran.refused("act.h5", "cannot write")


def test_an_unknown_family_is_told_the_known_ones(gate):
    assert gate("gen", "mamba").refused("mamba", "act")

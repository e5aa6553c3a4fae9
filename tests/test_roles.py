"""State, optional outputs, empty tensors and every type, through the file and the rules."""

from dataclasses import replace

import numpy as np
import pytest
from stateful import append_case, copy_case, scan_case, wanted
from test_vector_file import contents, edit_manifest

import kernelgate
from kernelgate.diff import diff
from kernelgate.dtypes import DTYPES, I64, cast
from kernelgate.show import show
from kernelgate.tiled import Tiled
from kernelgate.writer import write_vectors

SCAN = scan_case()


def test_every_type_role_and_empty_tensor_goes_through_the_file(tmp_path, capsys):
    shapes = (3, 5), (0, 5), (3, 0)
    cases = [copy_case(cast(np.ones(s), dtype)) for dtype in DTYPES.values() for s in shapes]
    cases += [SCAN, scan_case((0, 0), (1, 2)), scan_case((), ()), append_case(), append_case(())]
    write_vectors(path := tmp_path / "all.h5", cases, {})
    assert contents(kernelgate.load(path)) == contents(cases)
    for case in kernelgate.load(path):
        assert case.check(**wanted(case)).used == 0
    assert diff(path, path) == 0
    show(path, "*")
    show(path, None)
    shown = capsys.readouterr().out
    assert "input   x: e2m1 [0, 5], empty" in shown
    assert "state   cache: f32 [5, 4, 8]" in shown
    assert "-1 to 14; index over page and slot" in shown
    assert "-> y, state, total (optional)" in shown


def test_an_empty_output_must_still_have_its_shape():
    assert "has shape" in str(copy_case(np.ones((0, 5), "f4")).judge(y=np.ones((0, 4), "f4")))


def test_int64_is_compared_in_all_its_bits():
    case = copy_case(x := np.full((1, 2), 1 << 60, I64))
    assert not case.judge(y=x + 1)


def test_an_optional_output_is_judged_only_if_it_is_given():
    right = wanted(SCAN)
    total = right.pop("total")
    assert SCAN.judge(**right) and SCAN.judge(**right, total=None)
    assert "at total[0]" in str(SCAN.judge(**right, total=total + 1))
    assert "got outputs" in str(SCAN.judge(y=right["y"], total=total))


@pytest.mark.parametrize(("slot", "bits"), [(2, 0), (3, 0x7FC0_0000), (5, 0x7FFF_FFFF), (1, 7)])
def test_state_that_is_not_written_keeps_its_bits(slot, bits):
    got = wanted(SCAN)
    got["state"].view("u4")[slot, 0] = bits
    assert str(SCAN.judge(**got)).startswith(f"changed state at state[{slot},0]")


def test_a_zero_that_is_written_over_a_zero_may_have_either_sign():
    case = append_case()
    got = wanted(case)
    for array in case.tiles["cache"].tile, case.rules["exact"][0].want, got["cache"]:
        array[[2, 4], 1] = 0
    got["cache"][2, 1] = -0.0  # slot 9
    assert case.judge(**got)
    got["cache"][4, 1] = -0.0
    assert not case.judge(**got)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("x", {"kind": "cache"}, "unknown role"),
        ("x", {"batch": 2}, "no axis 2"),
        ("x", {"batch": -1}, "no axis -1"),
        ("x", {"axes": ["token"]}, "a noun for each axis"),
        ("x", {"kind": "state"}, "both an input and an output"),
        ("x", {"kind": "index", "over": ["slot"]}, "must hold integers"),
        ("state", {"kind": "activation"}, "both an input and an output"),
        ("state", {"batch": 0}, "unequal lengths"),
        ("y", {"kind": "weight"}, "is no output"),
        ("slots", {"over": []}, "must be over some axis"),
        ("slots", {"over": ["page"]}, "no single size"),
        ("total", {"kind": "offsets", "over": ["slot"]}, "must hold integers"),
        ("slots", {"kind": "offsets"}, "unequal lengths"),
        ("offsets", {"over": ["token", "channel"]}, "divides one other"),
    ],
)
def test_a_role_that_does_not_hold_up_is_refused(tmp_path, name, change, cause):
    write_vectors(path := tmp_path / "scan.h5", [SCAN], {})
    edit_manifest(path, lambda m: m["cases"][0]["roles"][name].update(change))
    with pytest.raises(kernelgate.GateError, match=f"damaged: .*{cause}"):
        list(kernelgate.load(path))


def test_offsets_that_descend_are_not_written(tmp_path):
    offsets = Tiled(SCAN.inputs["offsets"][::-1], (6,))
    with pytest.raises(kernelgate.GateError, match="does not ascend"):
        write_vectors(
            tmp_path / "a.h5", [replace(SCAN, tiles=SCAN.tiles | {"offsets": offsets})], {}
        )
    assert not list(tmp_path.iterdir())


def test_an_index_past_its_pool_is_refused(tmp_path):
    def fewer_slots(manifest):
        manifest["cases"][0]["roles"]["slots"]["over"] = ["page"]

    write_vectors(path := tmp_path / "append.h5", [append_case()], {})
    edit_manifest(path, fewer_slots)
    with pytest.raises(kernelgate.GateError, match="points past the last of 5 places"):
        list(kernelgate.load(path))

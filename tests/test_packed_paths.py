"""act, matvec and quant: a kernel that errs at one width, in late rows or on one path fails."""

from fnmatch import fnmatchcase
from functools import cache

import numpy as np
import pytest
from conftest import cases

from kernelgate import GateError
from kernelgate.gen.audit.trials import findings, outputs_of
from kernelgate.gen.build import build_case, check_sizes, generate
from kernelgate.gen.define.derive import expected
from kernelgate.gen.define.draws import Draws
from kernelgate.gen.define.operation import varied
from kernelgate.gen.define.popular import FFN_WIDTHS, MANY_ROWS, WIDTHS
from kernelgate.gen.ops.act import act
from kernelgate.gen.ops.matvec import matvec
from kernelgate.gen.ops.matvec.cases import QTYPES, draft
from kernelgate.gen.registry import operations
from kernelgate.gen.sources import from_shape
from kernelgate.tiled import Tiled

built = cache(cases)


def sizes(op, tensor, axis):
    return {d.repeated[tensor][axis] for d in operations()[op].drafts() if tensor in d.repeated}


def is_caught(mistake, case, profile=None):
    profile = profile or case.profiles[0]
    outputs = outputs_of(mistake, case, profile)
    return not all(finding.passed for finding in findings(case.rules[profile], outputs))


def listed(op, name):
    (mistake,) = (model for model in operations()[op].mistakes if model.name == name)
    return mistake


@pytest.mark.parametrize(
    ("op", "tensor", "widths", "multiple"),
    [
        ("act", "x", WIDTHS + FFN_WIDTHS, 128),
        ("act", "y", WIDTHS, 128),
        ("rotate_quant", "x", WIDTHS, 128),
        ("matvec", "x", WIDTHS + FFN_WIDTHS, 1),
        ("matvec", "y", WIDTHS, 1),
        ("quantize", "x", WIDTHS, 1),
        ("dequantize", "y", WIDTHS, 1),
    ],
)
def test_every_popular_width_has_a_case(op, tensor, widths, multiple):
    assert sizes(op, tensor, 1) >= {width for width in widths if width % multiple == 0}


def test_every_popular_width_is_a_side_of_a_decoded_trellis():
    sides = sizes("trellis_decode", "w", 0) | sizes("trellis_decode", "w", 1)
    assert sides >= {width for width in WIDTHS if width % 128 == 0}


@pytest.mark.parametrize("width", [896, 6144, 29568, 53248])
def test_a_product_that_loses_its_last_block_at_one_width_fails_every_profile(width):
    for module, pattern, block in (act, f"m?-{width}x*", 128), (matvec, f"*x{width}-*", 32):
        (case,) = built(f"{module.OPERATION.name}/*/popular/{pattern}")
        right = varied(module.reference, "right")
        short = varied(module.reference, "short", product=lambda a, b, k=block: a[:, :-k] @ b[:-k])
        for profile in case.profiles:
            assert is_caught(short, case, profile), (case.id, profile)
            assert not is_caught(right, case, profile)


@pytest.mark.parametrize(
    ("op", "output", "axis"),
    [
        ("act", "y", 0),
        ("rotate_quant", "a", 0),
        ("rotate_quant", "scale", 0),
        ("cast_e4m3", "a", 0),
        ("matvec", "y", 0),
        ("matvec", "y", 1),
        ("quantize", "q", 0),
        ("dequantize", "y", 0),
    ],
)
def test_a_row_index_that_wraps_at_16_bits_fails(op, output, axis):
    operation, count = operations()[op], (1 << 16) + 1
    assert len(sizes(op, output, axis) & set(MANY_ROWS)) >= 3
    tall = (d for d in operation.drafts() if fnmatchcase(d.id, "*/many-rows/*"))
    case = build_case(operation, next(d for d in tall if d.repeated[output][axis] == count), 0)
    tiles = expected(operation, case.tiles, case.params, case.profiles[0]).outputs
    outputs = {name: Tiled(tile, case.outputs[name].shape).whole() for name, tile in tiles.items()}
    assert case.judge(**outputs)
    outputs[output] = outputs[output].take(np.arange(count) & 0xFFFF, axis)
    assert not case.judge(**outputs)


@pytest.mark.parametrize(
    ("op", "paths"), [("act", ["m1030-*", "m4-4224x*"]), ("rotate_quant", ["m257-12416"])]
)
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("zero-rows", "a row of zeros divides by zero"),
        ("tiny", "an epsilon is added to the peak"),
        ("huge", "h is rounded to f16 before quantizing"),
        ("peak-moves", "the peak ignores negative values"),
    ],
)
def test_a_quantizers_mistake_in_prefill_or_on_long_rows_alone(op, paths, kind, name):
    for path in paths:
        (case,) = built(f"{op}/*{kind}/{path}")
        assert is_caught(listed(op, name), case), case.id


@pytest.mark.parametrize("path", ["9x768-n1", "*-n515", "*x8448-*"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("zeros", "a block of zeros in x divides by zero"),
        ("wide-range", "x is split in f16 parts unscaled"),
        ("subnormal-scales", "a subnormal d is flushed to zero"),
        ("extreme-scales", "y passes through f16"),
    ],
)
def test_a_matvec_mistake_in_decoding_prefill_or_on_long_rows_alone(path, kind, name):
    (case,) = built(f"matvec/*/{kind}/{path}")
    assert is_caught(listed("matvec", name), case)


@pytest.mark.parametrize("qtype", QTYPES)
def test_a_nan_that_spreads_in_one_type_alone(qtype):
    mistake = listed("matvec", "a NaN column spoils the others")
    assert is_caught(mistake, built(f"matvec/{qtype}/non-finite/*")[0])


def test_a_cast_whose_scalar_tail_alone_does_not_saturate():
    (case,) = built("cast_e4m3/scalar-overflow/1x3")
    assert is_caught(listed("cast_e4m3", "values past the last whole 4 overflow to NaN"), case)


@pytest.mark.parametrize(
    ("family", "spec", "tensor"),
    [
        ("matvec", "2000000000x1048576", "w"),
        ("matvec", "4097x1048576,qtype=f32", "w"),  # its count of elements alone would fit
        ("matvec", "1x1048576,n=4097", "x"),
        ("matvec", "70000x256,n=70000", "y"),
        ("quant", "4097x1048576,qtype=q2_K", "y"),
        ("act", "1x65536x131200", "w"),  # only trellis_decode has it
        ("act", "131073x65536x128", "x"),
    ],
)
def test_a_shape_past_the_limit_is_refused_before_anything_is_drawn(
    tmp_path, monkeypatch, family, spec, tensor
):
    monkeypatch.delattr(Draws, "_raw")
    with pytest.raises(GateError, match=f": {tensor} would take"):
        generate([family], tmp_path, 0, from_shape.read([family], [spec]))


def test_packed_weights_count_as_bytes_against_the_limit():
    check_sizes(matvec.OPERATION, draft("model", "q8_0", 15000, 1 << 20, 1))
    with pytest.raises(GateError, match="w would take"):
        check_sizes(matvec.OPERATION, draft("model", "q8_0", 16000, 1 << 20, 1))

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.dtypes import BF16, F16, F32, cast
from kernelgate.gen.define.bounds import bounded
from kernelgate.judge import worst_finding
from kernelgate.rules import Exact
from kernelgate.tiled import Layout, Tiled, repeats

seeds = st.integers(0, 2**32)
WANT = np.random.default_rng(0).standard_normal((8, 512))


def judge(rule, got, tile=None):
    layout = Layout(got.dtype, got.shape, tile or got.shape)
    return worst_finding([rule], {"y": layout}, {"y": Tiled(got, got.shape)})


@given(seeds, st.sampled_from([F32, F16, BF16]), st.integers(1, 300), st.integers(-30, -4))
def test_outputs_that_follow_the_error_model_pass(seed, dtype, width, size):
    rng = np.random.default_rng(seed)
    want, noise = rng.standard_normal((5, width)), 2.0**size
    rule = bounded("y", want, dtype, noise=noise, drift=noise * np.abs(want))
    assert judge(rule, cast(want * (1 + noise) + rng.normal(0, noise, want.shape), dtype)).passed


@given(st.integers(1, 5000))
def test_equal_values_count_as_one_sample(width):
    want = np.full((3, width), 1 / width)
    assert judge(bounded("y", want, BF16), cast(want, BF16)).passed


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda noise: WANT * 1.002, "its gain limit in y"),
        (lambda noise: WANT * np.array([1.003, 0.997, 1, 1, 1, 1, 1, 1])[:, None], "row gain"),
        (lambda noise: WANT + 3.5 * noise * (-1) ** np.arange(512), "its row error limit"),
    ],
)
def test_statistics_see_what_stays_inside_every_bound(spoil, words):
    noise = 2e-3
    rule = bounded("y", WANT, BF16, noise=noise)
    got = cast(spoil(noise), BF16)
    assert (np.abs(got.astype(float) - WANT) <= rule.bound).all()
    finding = judge(rule, got)
    assert not finding.passed
    assert words in str(finding)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_stand_exactly_where_expected(bad):
    want = np.array([[1.0, bad, 0.0]])
    for rule in bounded("y", want, F32, drift=1e-3), Exact("y", cast(want, F32)):
        assert judge(rule, cast([[1, bad, -0.0]], F32)).passed
        for got in [1, 1, 0], [bad, bad, 0], [1, bad, bad], [1, np.inf if bad != np.inf else 0, 0]:
            assert not judge(rule, cast([got], F32)).passed


def test_only_unspecified_elements_are_free():
    rule = bounded("y", np.array([[1.0, np.nan]]), F32, specified=np.array([[True, False]]))
    assert judge(rule, cast([[1, 7]], F32)).passed
    assert not judge(rule, cast([[1.0000001, 7]], F32)).passed


@given(st.data(), st.integers(3, 11), st.integers(5, 17))
def test_one_wrong_element_is_found_in_any_repeat(data, rows, columns):
    tile = WANT[:3, :5]
    got = Tiled(cast(tile, F32), (rows, columns)).whole().copy()
    np.testing.assert_array_equal(got, np.tile(cast(tile, F32), (4, 4))[:rows, :columns])
    rule = bounded("y", tile, F32, noise=1e-7)
    assert repeats(got.view(np.uint32), tile.shape)
    assert judge(rule, got, tile.shape).passed
    index = data.draw(st.tuples(st.integers(0, rows - 1), st.integers(0, columns - 1)))
    got[index] += 1e-3
    finding = judge(rule, got, tile.shape)
    assert (finding.passed, finding.index) == (False, index)
    assert np.argwhere(finding.wrong).tolist() == [list(index)]


def test_repeats_may_differ_within_their_bounds():
    rule, rng = bounded("y", WANT, F32, noise=1e-4), np.random.default_rng(1)
    got = Tiled(WANT, (19, 1100)).whole() + rng.normal(0, 1e-4, (19, 1100))
    assert judge(rule, cast(got, F32), WANT.shape).passed

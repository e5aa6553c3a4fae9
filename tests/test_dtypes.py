import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.dtypes import BF16, E4M3, F16, F32, F64, cast, rounded, ulp


def finite_values(dtype):
    every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = every.astype(F64)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("dtype", [E4M3, F16, BF16])
def test_every_value_and_tie(dtype):
    values = finite_values(dtype)
    low, high = values[:-1], values[1:]
    ties = (low + high) / 2
    assert (rounded(values, dtype) == values).all()
    assert (ulp(ties, dtype) == high - low).all()
    assert (cast(np.nextafter(ties, np.inf), dtype).astype(F64) == high).all()
    assert (cast(np.nextafter(ties, -np.inf), dtype).astype(F64) == low).all()
    assert not (cast(ties, dtype).view(f"u{dtype.itemsize}") & 1).any()


@given(st.floats(allow_nan=False), st.sampled_from([F16, F32]))
def test_rounding_agrees_with_numpy(value, dtype):
    with np.errstate(over="ignore"):
        assert rounded(value, dtype) == np.float64(value).astype(dtype)


def test_e4m3_saturates_and_keeps_nan():
    got = cast([465, -np.inf, np.nan], E4M3).astype(F64)
    np.testing.assert_array_equal(got, [448, -448, np.nan])

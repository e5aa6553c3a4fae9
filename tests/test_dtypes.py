import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, F64, I8, cast, rounded, ulp


def finite_values(dtype):
    every = (
        np.arange(16 if dtype == E2M1 else 256**dtype.itemsize)
        .astype(f"u{dtype.itemsize}")
        .view(dtype)
    )
    with np.errstate(invalid="ignore"):
        values = every.astype(F64)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("dtype", [E2M1, E4M3, E5M2, F16, BF16])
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


@pytest.mark.parametrize(
    ("dtype", "values", "want"),
    [
        (E4M3, [465, -np.inf, np.nan], [448, -448, np.nan]),
        (E5M2, [61439, 61440, np.nan], [57344, np.inf, np.nan]),
        (E2M1, [7, -np.inf, np.nan], [6, -6, 6]),
        (E8M0, [0, 1.4, 3.1, 1e300, np.nan], [2.0**-127, 1, 4, 2.0**127, np.nan]),
        (I8, [2.5, -3.5, 200, -np.inf, np.nan], [2, -4, 127, -128, 0]),
    ],
)
def test_overflow_and_nan(dtype, values, want):
    np.testing.assert_array_equal(cast(values, dtype).astype(F64), want)

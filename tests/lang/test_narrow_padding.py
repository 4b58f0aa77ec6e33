"""The values of paddings and constants in floats of eight bits, whose conversions saturate."""

import math

import ml_dtypes
import numpy as np
import pytest
from gpu.running import run

import tilewright as ct

PLACES = ["interp sm_90", "cpu sm_90", "sim sm_90", pytest.param("cuda sm_90", marks=pytest.mark.gpu)]
MODES = ct.PaddingMode.NEG_INF, ct.PaddingMode.POS_INF, ct.PaddingMode.NAN, ct.PaddingMode.NEG_ZERO


@ct.kernel
def special_values(x, out):
    for row, mode in ct.static_iter(enumerate(MODES)):
        ct.store(out, row, ct.load(x, 1, 2, padding_mode=mode).astype(ct.float32))
    ct.store(out, 4, ct.gather(x, ct.arange(2, dtype=ct.int32) + 2, padding_value=-math.inf).astype(ct.float32))
    ct.store(out, 5, ct.full(2, math.inf, x.dtype).astype(ct.float32))
    ct.store(out, 6, ct.full(2, 1e9, x.dtype).astype(ct.float32))
    ct.store(out, 7, ct.full(2, math.inf, ct.float32).astype(x.dtype).astype(ct.float32))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("dtype", "infinity"), [(ml_dtypes.float8_e5m2, math.inf), (ml_dtypes.float8_e4m3fn, 448)])
def test_infinities_are_kept_where_the_type_has_them(place, dtype, infinity):
    out, largest = np.ones(16, np.float32), float(ml_dtypes.finfo(dtype).max)
    run(place, special_values, (1,), (np.ones(3, dtype), out))
    expected = np.array([-infinity, infinity, math.nan, -0.0, -infinity, infinity, largest, largest], np.float32)
    np.testing.assert_array_equal(out[1::2], expected)
    assert np.signbit(out[7])

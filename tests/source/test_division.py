"""Quotients that share one test for extreme operands must still be IEEE's, to the bit."""

import re
import shutil

import numpy as np
import pytest
from gpu.running import empty, run
from source import host, sweeps

import tilewright as ct
from tilewright.backends.cuda import source
from tilewright.core.dtypes import float32

f32 = np.float32
EXTREMES = f32(
    [0, np.inf, np.nan, 1e-45, 7e-39, 2.0**-126, 2.0**-104, 2.0**-61, 2.0**-60, 3, 2.0**60, 2.0**127, 3.4e38]
)


def operands(count):
    """One pair in each eight is awkward, so that nothing else makes its group take the plain way."""
    rng = np.random.default_rng(count)
    pairs = (rng.uniform(1, 2, (2, count)) * rng.choice([-1, 1], (2, count))).astype(f32)
    awkward = pairs[:, 3::8]
    with np.errstate(over="ignore"):
        awkward *= np.where(rng.random(awkward.shape) < 0.5, 2.0 ** rng.integers(-149, 128, awkward.shape), 1)
    is_extreme = rng.random(awkward.shape) < 0.4
    awkward[...] = np.where(is_extreme, np.copysign(rng.choice(EXTREMES, awkward.shape), awkward), awkward)
    with np.errstate(all="ignore"):
        return *pairs, pairs[0] / pairs[1]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_on_the_host(tmp_path):
    sweep, (a, b, expected) = sweeps.Sweep("quotients", 90), operands(1 << 17)
    places = sweep.place(a), sweep.place(b), sweep.reserve("a / b", expected, [a, b])

    def divide(offset):
        left, right, out = (sweep.b.apply("add", offset, place) for place in places)
        sweep.store(out, sweep.b.apply("div", sweep.load(left, float32, 8), sweep.load(right, float32, 8)))

    sweep.b.for_(*(sweep.b.constant(number, ct.uint64) for number in (0, a.nbytes, 32)), (), divide)
    text = source.emit(kernel := sweep.kernel())
    assert "QuickDivision divide" in text
    assert sweep.faults(host.run(text, source.symbol(kernel), sweep.memory, tmp_path)) == []


@ct.kernel
def divide(a, b, out):
    ct.store(out, ct.bid(0), ct.load(a, ct.bid(0), 4096) / ct.load(b, ct.bid(0), 4096))


def test_eight_quotients_share_a_branch():
    cuda = ct.explain(divide, (*(empty(4096, dtype=f32) for _ in range(3)),), "sm_90").cuda
    assert re.search(r"UNROLLED\(group, 4\) \{\s+(#line.*\s+)?QuickDivision divide;", cuda)


@pytest.mark.gpu
def test_on_the_device():
    """The second half of the divisors are all the fractions that there are."""
    a, b, _ = operands(1 << 24)
    b[1 << 23 :] = np.arange(1 << 23, dtype=np.uint32).view(f32) * f32(2.0**126) + 1
    with np.errstate(all="ignore"):
        expected, out = a / b, np.empty_like(a)
    run("cuda sm_90", divide, (len(a) // 4096,), (a, b, out))
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(np.signbit(out) | np.isnan(out), np.signbit(expected) | np.isnan(out))

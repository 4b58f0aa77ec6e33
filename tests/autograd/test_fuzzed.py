import pytest

import tilewright as ct

gradients = pytest.importorskip("fuzz.gradients")


@pytest.mark.parametrize("seed", range(16))
def test_gradients_agree_with_finite_differences(seed):
    assert gradients.check(gradients.Case.of(seed))


def test_the_fuzzer_sees_a_wrong_derivative(monkeypatch):
    from tilewright.autograd.reverse.functions import DERIVATIVES

    monkeypatch.setitem(DERIVATIVES, "mul", lambda g, out, x, y: (g * y, g * x * 1.001))
    with pytest.raises(AssertionError, match="and not"):
        for seed in range(16):
            gradients.check(gradients.Case.of(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_on_the_gpu(seed):
    with ct.backend("cuda"):
        assert gradients.check(gradients.Case.of(seed), "cuda")

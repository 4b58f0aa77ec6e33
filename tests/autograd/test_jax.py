import numpy as np
import pytest
from autograd.checking import ZERO

import tilewright as ct
from tilewright.jax import InputOutput, OutputPlaceholder, cutile_call

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """XLA runs a kernel on a thread of its own, where only the environment says which back end."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@ct.kernel
def decayed(x, decay, ids, out, state):
    """A recurrence along the rows that `ids` picks, which continues from `state` and leaves its last value there."""
    carried = ct.load(state, (ct.bid(0), 0), (1, 4))
    for step in range(ids.shape[0]):
        row = ct.load(x, (ct.load(ids, step, ()), ct.bid(0)), (1, 4), padding_mode=ZERO)
        carried = ct.tanh(carried * ct.load(decay, 0, 4) + row)
        ct.store(out, (step, ct.bid(0)), carried)
    ct.store(state, (ct.bid(0), 0), carried)


def loss(x, decay, ids, state):
    out, last = cutile_call((2,), decayed, (x, decay, ids, OutputPlaceholder((3, 8), x.dtype), InputOutput(state)))
    return jnp.sum(out**2) + jnp.sum(jnp.sin(last))


def loss_by_jax(x, decay, ids, state):
    total = 0
    for row in x[ids]:
        state = jnp.tanh(state * decay + row.reshape(2, 4))
        total += jnp.sum(state**2)
    return total + jnp.sum(jnp.sin(state))


def arguments(*batch):
    normal = np.random.default_rng(0).standard_normal
    return normal((*batch, 5, 8), np.float32), normal(4, np.float32), np.int32([4, 1, 4]), normal((2, 4), np.float32)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_grad(wrap):
    got, want = (jax.grad(wrap(f), (0, 1, 3))(*map(jnp.asarray, arguments())) for f in (loss, loss_by_jax))
    for ours, theirs in zip(got, want):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_grad_of_one_argument_under_vmap():
    batched = (jax.jit(jax.vmap(jax.grad(f), (0, None, None, None))) for f in (loss, loss_by_jax))
    np.testing.assert_allclose(*(f(*arguments(2)) for f in batched), atol=1e-5)


def test_nothing_is_derived_until_a_gradient_is_asked_for():
    @ct.kernel
    def ticket(x, counter, out):
        ct.store(out, ct.atomic_add(counter, 0, 1), ct.load(x, ct.bid(0), ()))

    def total(x):
        counter = InputOutput(jnp.zeros(1, jnp.int32))
        return cutile_call((4,), ticket, (x, counter, OutputPlaceholder(x.shape, x.dtype)))[1].sum()

    assert jax.jit(total)(jnp.arange(4.0)) == 6
    with pytest.raises(ct.autograd.NotDifferentiableError, match="result of an atomic"):
        jax.grad(total)(jnp.arange(4.0))


def test_an_output_that_is_not_used_may_have_an_infinite_slope():
    @ct.kernel
    def square_and_root(x, square, root):
        ct.store(square, 0, ct.load(x, 0, 4) ** 2)
        ct.store(root, 0, ct.sqrt(ct.load(x, 0, 4)))

    def total(x):
        return cutile_call((1,), square_and_root, (x, *(OutputPlaceholder(x.shape, x.dtype) for _ in "ab")))[0].sum()

    assert jax.grad(total)(jnp.arange(4.0)).tolist() == [0, 2, 4, 6]

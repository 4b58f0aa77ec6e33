import dataclasses
import enum
from typing import NamedTuple

import numpy as np
import pytest

import tilewright as ct
from tilewright.jax import InputOutput, OutputPlaceholder, cutile_call

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    yield torch
    torch.compiler.reset()


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


@ct.kernel
def scale(x, out, factor, TILE: ct.Constant[int]):
    ct.store(out, ct.bid(0), (ct.load(x, ct.bid(0), TILE) * factor).astype(out.dtype))


class Side(enum.Enum):
    LEFT = 0
    RIGHT = 1


@dataclasses.dataclass(frozen=True)
class Options:
    side: ct.Constant[Side]
    dtype: ct.Constant
    notes: ct.Constant = (None, "text", True, 0.5)


@ct.kernel
def fill_one(pair, options):
    ct.store(pair[0] if options.side == Side.LEFT else pair[1], 0, ct.ones(4, options.dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_torch_compile_with_changing_shapes(torch, device):
    def model(x, factor):
        out, stream = torch.empty_like(x), torch.cuda.current_stream() if x.is_cuda else None
        hinted = scale.replace_hints(occupancy=ct.ByTarget(sm_90=2))
        ct.launch(stream, (ct.cdiv(x.shape[0], 16),), hinted, (x.sin(), out, factor, 16))
        return out + 1

    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for size, factor in ((40, 2), (50, 3), (70, 5)):
        x = torch.randn(size, device=device)
        torch.testing.assert_close(compiled(x, factor), x.sin() * factor + 1)


def test_torch_compile_mutates_only_what_the_kernel_stores_to(torch):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(left, right, side):
        ct.launch(None, (1,), fill_one, ((left, right), Options(side, ct.float32)))

    left, right = torch.zeros(4, requires_grad=True), torch.zeros(4)
    model(left, right, Side.RIGHT)
    assert right.all() and not left.any() and left._version == 0


def test_named_tuples_pass_through_both_frameworks(torch, jax):
    class Operands(NamedTuple):
        x: object
        out: object
        tile: ct.Constant[int]

    @ct.kernel
    def negate(operands):
        ct.store(operands.out, 0, -ct.load(operands.x, 0, operands.tile))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(x):
        out = torch.empty_like(x)
        ct.launch(None, (1,), negate, (Operands(x, out, 4),))
        return out

    traced = jax.jit(lambda x: cutile_call((1,), negate, (Operands(x, OutputPlaceholder(x.shape, x.dtype), 4),)))
    assert model(torch.ones(4)).tolist() == traced(jax.numpy.ones(4)).tolist() == [-1] * 4


@pytest.mark.parametrize("device", DEVICES)
def test_torch_compile_of_an_autotuned_kernel_and_in_cuda_graphs(torch, device):
    configs = [{"TILE": 3}, {"TILE": 16}, {"TILE": 64, "occupancy": 2}]
    tuned = ct.tune.autotune(configs, grid=lambda x, TILE: (ct.cdiv(len(x), TILE),))(scale)

    @torch.compile(fullgraph=True, backend="cudagraphs" if device == "cuda" else "aot_eager")
    def model(x):
        out = torch.empty_like(x)
        tuned.launch(None, (x + 1, out, 3.0))
        return out

    for _ in range(4):
        x = torch.randn(100, device=device)
        torch.testing.assert_close(model(x), 3 * (x + 1))


def test_torch_compile_through_an_autograd_function(torch):
    def tripled(x):
        out = torch.empty_like(x)
        ct.launch(None, (2,), scale, (x, out, 3.0, 4))
        return out

    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda context, x: tripled(x))
        backward = staticmethod(lambda context, grad: tripled(grad.contiguous()))

    x = torch.randn(8, requires_grad=True)
    torch.compile(lambda x: Triple.apply(x).square().sum(), fullgraph=True, backend="aot_eager")(x).backward()
    torch.testing.assert_close(x.grad, 18 * x.detach())


@pytest.mark.parametrize("device", DEVICES)
def test_jax(jax, device):
    @jax.jit
    def model(x):
        y = cutile_call((3,), scale, (x + 1, OutputPlaceholder(x.shape, jax.numpy.bfloat16), 2, 4))
        kept, filled = cutile_call((1,), fill_one, ((InputOutput(x), InputOutput(x)), Options(Side.RIGHT, ct.float32)))
        return y, kept, filled

    x = jax.device_put(np.arange(10, dtype=np.float32), jax.devices(device)[0])
    y, kept, filled = model(x)
    assert y.tolist() == list(range(2, 22, 2)) and y.devices() == x.devices()
    assert kept.tolist() == x.tolist() == list(range(10)) and filled.tolist() == [1] * 4 + list(range(4, 10))


def test_jax_refuses_a_store_to_an_input_while_tracing(jax):
    x = jax.numpy.ones(4)
    with pytest.raises(ct.TileValueError, match="read-only"):
        jax.jit(lambda x: cutile_call((1,), scale, (OutputPlaceholder((4,), x.dtype), x, 2, 4))).trace(x)


@pytest.mark.parametrize("device", DEVICES)
def test_jax_without_jit_and_under_vmap_and_scan(jax, device):
    def double(x):
        return cutile_call((1,), scale, (x, OutputPlaceholder(x.shape, x.dtype), 2, 4))

    x = jax.device_put(np.arange(12, dtype=np.float32).reshape(3, 4), jax.devices(device)[0])
    assert double(x[1]).tolist() == [8, 10, 12, 14] and (jax.vmap(double)(x) == 2 * x).all()
    assert (jax.lax.fori_loop(0, 3, lambda _, row: double(row), x[0]) == 8 * x[0]).all()

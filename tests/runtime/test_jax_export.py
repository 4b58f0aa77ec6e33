"""`cutile_call` as a custom call that JAX can export."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tilewright as ct
from tilewright.jax import InputOutput, OutputPlaceholder, cutile_call
from tilewright.runtime.xla import handler

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pytest.importorskip("jax.export")
    return pytest.importorskip("jax")


@ct.kernel
def accumulate(parts, total, count, TILE: ct.Constant[int] = 4, bias=None):
    tile = ct.load(parts[0], ct.bid(0), TILE) + ct.load(parts[1], ct.bid(0), TILE)
    ct.store(total, ct.bid(0), ct.load(total, ct.bid(0), TILE) + tile + count)


def model(x):
    (size,) = x.shape
    return cutile_call((ct.cdiv(size, 4),), accumulate, {"parts": [x, 2 * x], "total": InputOutput(x), "count": size})


@pytest.mark.parametrize("device", DEVICES)
def test_an_export_of_any_size_runs_here_and_in_another_process(jax, device, tmp_path):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(model), platforms=["cpu", "cuda"])(like)
    for size in 3, 21:
        x = jax.device_put(np.arange(size, dtype=np.float32), jax.devices(device)[0])
        assert exported.call(x).tolist() == (4 * x + size).tolist()
    pytest.importorskip("flatbuffers")
    (tmp_path / "model").write_bytes(exported.serialize())
    code = f"""
import tilewright, jax.export
x = jax.device_put(jax.numpy.ones(9), jax.devices("{device}")[0])
assert jax.export.deserialize(bytearray(open("model", "rb").read())).call(x).tolist() == [13] * 9
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


def test_a_symbolic_size_cannot_be_a_constant(jax):
    def tiled(x):
        return cutile_call((1,), accumulate, ([x, x], InputOutput(x), 0, x.shape[0]))

    with pytest.raises(TypeError, match="the size n is symbolic"):
        jax.export.export(jax.jit(tiled))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))


def test_a_failure_at_run_time_becomes_jaxs_error(jax):
    @ct.kernel
    def positive(x, out):
        ct.assert_(ct.load(x, 0, ()) > 0, "not positive")

    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(jax.errors.JaxRuntimeError, match="not positive"):
        cutile_call((1,), positive, (np.zeros(1), OutputPlaceholder((1,), np.float32))).block_until_ready()


def test_a_kernel_without_outputs_runs(jax, capfd):
    @ct.kernel
    def show(x):
        print("saw", ct.load(x, 0, ()))

    with jax.default_device(jax.devices("cpu")[0]):
        assert jax.jit(lambda x: cutile_call((1,), show, (x,)))(np.full(1, 7, np.int32)) == ()
    jax.effects_barrier()
    assert "saw 7" in capfd.readouterr().out


@pytest.mark.gpu
def test_only_a_sites_first_call_runs_python(jax, monkeypatch):
    from driver.launch_kernels import matmul

    def both(x, a):
        return model(x), cutile_call((2, 2), matmul, (a, a + 1, OutputPlaceholder(a.shape, np.float32)))

    calls, prepare, compiled = [], handler.prepare, jax.jit(both)
    monkeypatch.setattr(handler, "prepare", lambda *args: calls.append(args) or prepare(*args))
    inputs = [(jax.numpy.full(10, n, np.float32), jax.numpy.full((256, 256), n, np.float16)) for n in range(6)]
    for n, (vector, matrix) in enumerate([compiled(*each) for each in inputs]):
        assert (vector == 4 * n + 10).all() and (matrix == 256 * n * (n + 1)).all()
    assert len(calls) == 2


def test_a_program_ends_after_the_calls_that_it_has_left_pending(jax, tmp_path):
    (tmp_path / "script.py").write_text("""
import jax, tilewright as ct
@ct.kernel
def show(x, out):
    print("ran")
out = ct.jax.OutputPlaceholder((1,), "float32")
slow = jax.jit(lambda x: ct.jax.cutile_call((1,), show, (x @ x @ x, out)))
x = jax.numpy.ones((1200, 1200))
slow(x), slow(x)
""")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, timeout=100)
    assert (done.returncode, done.stdout.split()) == (0, [b"ran", b"ran"])

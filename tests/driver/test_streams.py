"""On a real GPU: the checks of warm launches, the order between streams, and the eviction of code."""

import gc
import os
import subprocess
import sys
from dataclasses import replace

import pytest

import tilewright as ct
from tilewright.backends.cuda import driver, modules
from tilewright.runtime import residency

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


@ct.kernel
def copy(x, out):
    ct.store(out, 0, ct.load(x, 0, 64))


@ct.kernel
def fill(out, VALUE: ct.Constant[int]):
    ct.store(out, 0, ct.full(64, VALUE, out.dtype))


class Foreign:
    def __init__(self, tensor, stream):
        self.__cuda_array_interface__ = {**tensor.__cuda_array_interface__, "version": 3, "stream": stream.cuda_stream}


def zeros():
    return torch.zeros(64, device="cuda")


def test_the_table_of_arguments():
    from driver.argument_table import rows

    function = ct.kernel(lambda x: None)
    with ct.backend("cuda"):
        for ordinary, tried, error in rows("cuda").values():
            for _ in range(2):
                ct.launch(None, (1,), function, (ordinary,))
            if error:
                with pytest.raises(error):
                    ct.launch(None, (1,), function, (tried,))
            else:
                ct.launch(None, (1,), function, (tried,))


@pytest.mark.parametrize("disabled", ["", "fastpath"])
def test_the_producer_of_an_array_interface_waits_for_the_kernel(monkeypatch, disabled):
    monkeypatch.setenv("TILEWRIGHT_DISABLE", disabled)
    x, out, producer, consumer = zeros().fill_(1), zeros(), torch.cuda.Stream(), torch.cuda.Stream()
    for cycles in 1, 200_000_000:
        x.fill_(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(consumer):
            torch.cuda._sleep(cycles)
        ct.launch(consumer, (1,), copy, (Foreign(x, producer), out))
        with torch.cuda.stream(producer):
            x.fill_(2)
        torch.cuda.synchronize()
        assert out[0] == 1


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_foreign_array_is_captured_without_naming_the_stream(is_captured):
    x, out = zeros().bfloat16().fill_(1), zeros().bfloat16()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    foreign = Foreign(x, stream if is_captured else torch.cuda.Stream())
    with torch.cuda.graph(graph, stream=stream):
        ct.launch(None, (1,), copy, (foreign, out))
    graph.replay()
    assert out[0] == 1


def test_stream_0_is_pytorchs_default_even_if_the_bindings_have_their_own(tmp_path):
    (tmp_path / "script.py").write_text("""
import cuda.bindings.driver, tilewright as ct
from tilewright.backends.cuda import driver
from tilewright.runtime.launch import prepare
with ct.backend("cuda"):
    launch = prepare(0, (1,), ct.kernel(lambda: None), ())
with driver.using(0):
    assert int(driver.call("cuStreamGetId", launch.stream)) == int(driver.call("cuStreamGetId", 1))
    assert int(driver.call("cuStreamGetId", 0)) != int(driver.call("cuStreamGetId", 1))
""")
    environment = os.environ | {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    subprocess.run([sys.executable, tmp_path / "script.py"], env=environment, check=True)


def test_lists_without_memory_pools(monkeypatch):
    from driver.launch_kernels import sum_list

    described = driver.device(0)
    monkeypatch.setattr(driver, "_describe", lambda ordinal: replace(described, has_memory_pools=False))
    function, xs, outs = ct.kernel(sum_list.__wrapped__), [zeros() + n for n in range(9)], [zeros() for _ in range(9)]
    for x, out in zip(xs, outs):
        ct.launch(None, (1,), function, ([x, x], out))
        torch.cuda._sleep(2_000_000)
    assert [out[0].item() for out in outs] == list(range(0, 18, 2))


def test_eviction_spares_graphs_and_queued_kernels(monkeypatch):
    monkeypatch.setattr(residency, "CAPACITY", 2)
    monkeypatch.setattr(modules, "UNLOAD_BATCH", 1)
    captured, outs, graph = zeros(), [zeros() for _ in range(6)], torch.cuda.CUDAGraph()
    ct.launch(None, (1,), fill, (captured, -1))
    with torch.cuda.graph(graph):
        ct.launch(None, (1,), fill, (captured, -1))
    for _ in range(2):  # The second time, the code comes from the disk, and is evicted while it waits its turn.
        for value, out in enumerate(outs):
            torch.cuda._sleep(100_000_000)
            ct.launch(None, (1,), fill, (out.zero_(), value))
    captured.zero_()
    graph.replay()
    assert [out[0].item() for out in (captured, *outs)] == list(range(-1, 6))


def test_the_driver_waits_for_a_kernel_before_it_unloads_it():
    function, out, done = ct.kernel(fill.__wrapped__), zeros(), torch.cuda.Event()
    ct.launch(None, (1,), function, (out, 3))
    torch.cuda._sleep(1_000_000_000)
    ct.launch(None, (1,), function, (out.zero_(), 3))
    done.record()
    del function
    gc.collect()
    unused = modules._unused[driver.context_id()]
    assert unused and not done.query()
    modules._unload(unused)
    assert done.query() and out[0] == 3


def test_code_is_unloaded_during_a_capture_without_spoiling_it(monkeypatch):
    out, graph = zeros(), torch.cuda.CUDAGraph()
    ct.launch(None, (1,), ct.kernel(fill.__wrapped__), (out, 3))
    gc.collect()
    monkeypatch.setattr(modules, "UNLOAD_BATCH", 1)
    with torch.cuda.graph(graph):
        ct.launch(None, (1,), ct.kernel(fill.__wrapped__), (out.add_(1), 4))
    graph.replay()
    assert out[0] == 4 and not modules._unused[driver.context_id()]

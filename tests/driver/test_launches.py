"""Launches on a real GPU."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from driver.launch_kernels import add, matmul, number_blocks, sum_list

import tilewright as ct
from tilewright.backends import interp
from tilewright.core.target import Target
from tilewright.runtime import fastpath, pipeline
from tilewright.runtime.arguments import bind
from tilewright.tile.flatten import flatten_grid


def test_a_flattened_grid_numbers_its_blocks_alike():
    out = np.zeros((4, 3, 2), np.int32)
    binding = bind(number_blocks, (out,))
    flat = flatten_grid(pipeline.translate(number_blocks, binding.specs, Target(90)))
    interp.build(flat, Target(90)).launch((24, 1, 1), (*binding.arguments[0].value.slots, 2, 3, 4))
    assert out.ravel().tolist() == list(range(24))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def integers(torch, *shape):
    return torch.randint(-2, 3, shape, device="cuda").half()


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"TILEWRIGHT_DISABLE": "fastpath"}, {"TILEWRIGHT_ARCH": "sm_80"}], ids=str)
@pytest.mark.parametrize("ctas", [None, 2])
def test_products_with_ordinary_and_odd_arrays(torch, monkeypatch, settings, ctas):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    kernel, b = matmul.replace_hints(num_ctas=ctas), integers(torch, 256, 384)
    ordinary = [integers(torch, 384, 256) for _ in range(3)]
    for a in *ordinary, ordinary[0][:, :0], ordinary[0][:1].expand(384, 256):
        out = integers(torch, 384, 384)
        ct.launch(torch.cuda.current_stream(), (3, 3), kernel, (a, b[: a.shape[1]], out))
        assert torch.equal(out.float(), a.float() @ b[: a.shape[1]].float()), (a.shape, a.stride())


@pytest.mark.gpu
def test_a_tall_grid(torch):
    out = torch.zeros(2, 70000, 2, dtype=torch.int32, device="cuda")
    ct.launch(None, (2, 70000, 2), number_blocks, (out,))
    assert out.view(-1).tolist() == list(range(out.numel()))


@pytest.mark.gpu
def test_graph_capture_with_a_first_launch_a_list_and_the_current_stream(torch):
    x, y, middle, out = (torch.ones(64, device="cuda") for _ in range(4))
    ct.launch(None, (1,), add, (x, y, middle, 64))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert fastpath.launch(None, (1,), add, (x, y, middle, 64), False)
        ct.launch(torch.cuda.current_stream(), (1,), sum_list, ([x, y, middle], out))
    for value in 2, 5:
        x.fill_(value)
        graph.replay()
        assert out.tolist() == [2 * value + 2] * 64
    for count in range(1, 50):
        ct.launch(None, (1,), sum_list, ([y] * count, out))
    assert out.tolist() == [49] * 64
    ct.launch(None, (1,), sum_list, ([x, y], out))
    assert fastpath.launch(None, (1,), sum_list, ([x, middle], out), False) and out.tolist() == [11] * 64


@pytest.mark.gpu
def test_new_threads_dependent_launch_and_cupy(torch):
    cupy = pytest.importorskip("cupy")
    x, outs, stream = cupy.ones(64), [cupy.zeros(64) for _ in range(8)], cupy.cuda.Stream()
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda out: ct.launch(stream, (1,), add, (x, x, out, 64), programmatic_dependent_launch=True), outs
            )
        )
    stream.synchronize()
    assert [out.tolist() for out in outs] == [[2] * 64] * 8


@pytest.mark.gpu
def test_warm_launches_stay_in_c(torch):
    stream, x = torch.cuda.current_stream(), [integers(torch, 128, 128) for _ in range(3)]
    for kernel, args in (add, (*(each[0] for each in x), 128)), (matmul, tuple(x)):
        batches = []
        for _ in range(11):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                ct.launch(stream, (1,), kernel, args)
            batches.append((time.perf_counter() - start) / 200)
        print(f"{kernel.__name__}: {1e6 * statistics.median(batches):.2f} µs a launch")
        assert fastpath.launch(stream, (1,), kernel, args, False)

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as ct
from tilewright.cli import main

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@ct.kernel
def add_one(x, out, TILE: ct.Constant[int]):
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), TILE) + 1)


class Interface:
    def __init__(self, tensor, **extra):
        self.tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | extra


class Exported:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("backend", ["cuda", "interp", "cpu"])
@pytest.mark.parametrize("kind", ["torch", "cupy", "interface", "dlpack"])
def test_kinds_of_device_array(torch, kind, backend):
    wrap = {"torch": lambda x: x, "interface": Interface, "dlpack": Exported}.get(kind)
    wrap = wrap or pytest.importorskip("cupy").asarray
    x, parent = torch.arange(200.0, device="cuda"), torch.zeros(100, 2, device="cuda")
    with ct.backend(backend):
        ct.launch(torch.cuda.current_stream(), (2,), add_one, (wrap(x[1::2]), wrap(parent[:, 1]), 64))
    assert torch.equal(parent[:, 1], x[1::2] + 1) and not parent[:, 0].any()


@pytest.mark.parametrize("backend", ["cuda", "interp"])
def test_overlapping_arrays_in_a_list(torch, backend):
    @ct.kernel
    def chain(parts):
        for number in range(len(parts) - 1):
            ct.store(parts[number + 1], 0, ct.load(parts[number], 0, 4) + 1)

    x = torch.zeros(8, device="cuda")
    with ct.backend(backend):
        ct.launch(None, (1,), chain, ([x[:4], x[2:6], x[4:]],))
    assert x.tolist() == [0, 0, 1, 1, 2, 2, 2, 2]


def test_work_follows_the_producers_stream_and_none_follows_torch(torch):
    x, out, side = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda"), torch.cuda.Stream()
    ct.launch(None, (1,), add_one, (x, out, 64))
    for value in (5, 7):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            x.fill_(value)
            if value == 5:
                ct.launch(None, (1,), add_one, (x, out, 64))
        if value == 7:
            ct.launch(0, (1,), add_one, (Interface(x, version=3, stream=side.cuda_stream), out, 64))
        torch.cuda.synchronize()
        assert out[0] == value + 1


def test_none_follows_cupy_for_its_arrays():
    cupy = pytest.importorskip("cupy")
    x = cupy.zeros(64, cupy.float32)
    ct.launch(None, (1,), add_one, (x, x, 64))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        ct.launch(None, (1,), add_one, (x, x, 64))
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        assert x.get()[0] == 3


def test_many_threads_on_many_streams(torch):
    def count(row):
        stream = torch.cuda.Stream()
        for _ in range(500):
            ct.launch(stream, (2,), kernel, (row, row, 128))
        stream.synchronize()

    kernel, x = ct.kernel(add_one._pyfunc), torch.zeros(8, 256, device="cuda")
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(count, x))
    assert (x == 500).all()


def test_pytorchs_stream_for_any_device(torch):
    x = torch.zeros(64, device="cuda")
    ct.launch(torch.accelerator.current_stream(), (1,), add_one, (x, x, 64))
    assert x.all()


def test_offsets_past_32_bits(torch):
    x = torch.zeros(2**32 + 5, dtype=torch.int8, device="cuda")
    ct.launch(None, (ct.cdiv(len(x), 4096),), add_one, (x, x, 4096))
    assert [each.item() for each in torch.aminmax(x)] == [1, 1]


def test_a_rebound_name_reaches_warm_launches(torch):
    @ct.kernel
    def add_step(x):
        ct.store(x, 0, ct.load(x, 0, 4) + step)

    x = torch.zeros(4, device="cuda")
    for step in (1, 1, 1, 10, 10):  # noqa: B007
        ct.launch(0, (1,), add_step, (x,))
    assert (x == 23).all()


def test_mixed_devices(torch):
    with pytest.raises(ValueError, match="`x` is on cpu, `out` is on cuda:0"):
        ct.launch(0, (1,), add_one, (np.zeros(4), torch.zeros(4, device="cuda"), 4))


def test_compiling_in_another_process(torch):
    x = torch.zeros(16, device="cuda", dtype=torch.int16)
    with ct.compiler_timeout(60):
        ct.launch(0, (1,), add_one, (x, x, 16))
    assert x.all()


def test_search(torch):
    x = torch.zeros(1 << 24, device="cuda")
    grid = lambda tile: (x.numel() // (2 * tile if tile == 512 else tile),)  # noqa: E731
    result = ct.tune.exhaustive_search([4, 512, 1024, 2048], 0, grid, add_one, lambda tile: (x, x, tile))
    assert [config for config, *_ in result.failures] == [512] and not x.any()
    assert result.best.config in (1024, 2048) and 5 < result.best.mean_us < 2000


def test_search_survives_a_fault(torch):
    @ct.kernel
    def poke(x, index: int):
        ct.scatter(x, index, 1.0, check_bounds=False)

    x = torch.zeros(16, device="cuda")
    result = ct.tune.exhaustive_search(
        [2**31 - 1, 3], 0, lambda _: (1,), poke, lambda index: (x, index), single_run_timeout_sec=10
    )
    assert [each.config for each in result.successes] == [3] and not x.any()


@pytest.mark.parametrize("command", ["doctor", "demo"])
def test_commands(command):
    assert main([command]) == 0

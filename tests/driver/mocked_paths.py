"""What both launch paths owe: the same checks, the same streams, the thread's device, and code that stays loaded."""

import gc
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from argument_table import rows
from mock_driver import Foreign

import tilewright as ct
from tilewright.backends.cuda import driver, modules
from tilewright.runtime import devices, fastpath, residency

LEGACY = driver.LEGACY_STREAM


def vector(number=1, **options):
    return Foreign(number << 32, (64,), (4,), **options)


def warm(function, stream, *args):
    ct.launch(stream, (1,), function, args)
    assert fastpath.launch(stream, (1,), function, args, False)


@pytest.fixture(params=["native", "python"])
def path(request, monkeypatch, runtime):
    """Of any two launches alike, the second is served by this path."""
    if request.param == "python":
        monkeypatch.setenv("TILEWRIGHT_DISABLE", "fastpath")

    def launch_twice(stream, function, *args):
        ct.launch(stream, (1,), function, args)
        before = runtime.slow
        ct.launch(stream, (1,), function, args)
        assert runtime.slow - before == (request.param == "python")

    return launch_twice


@pytest.mark.parametrize("name", rows("cpu"))
def test_a_warm_launch_treats_an_argument_as_a_first_one_does(mock, runtime, name):
    ordinary, tried, error = rows("cpu")[name]
    cold, warmed = ct.kernel(lambda x: None), ct.kernel(lambda x: None)
    warm(warmed, 5, ordinary)
    mock.launches.clear()
    if error is None:
        for function in cold, warmed, warmed:
            ct.launch(5, (1,), function, (tried,))
        assert len({tuple(each.parameters) for each in mock.launches}) == 1 and len(mock.launches) == 3
        return
    for function in cold, warmed:
        with pytest.raises(error):
            ct.launch(5, (1,), function, (tried,))
    assert not mock.launches


def test_a_warm_launch_refuses_stores_that_a_first_one_does(mock, runtime):
    runtime.stores = {0: None}
    function, read_only = ct.kernel(lambda x: None), vector()
    read_only.__cuda_array_interface__["data"] = 1 << 32, True
    for ordinary, tried in (vector(), read_only), (torch.zeros(1).expand(1), torch.zeros(1).expand(3)):
        warm(function, 5, ordinary)
        with pytest.raises(ct.TileValueError, match="the kernel stores to `x`"):
            ct.launch(5, (1,), function, (tried,))


@pytest.mark.parametrize(
    ("stream", "handle"),
    [(0, LEGACY), (SimpleNamespace(cuda_stream=0), LEGACY), (None, LEGACY), (torch.cpu.Stream(), LEGACY), (2, 2)],
    ids=["zero", "object", "none", "cpu", "per-thread"],
)
def test_stream_0_is_named_so_that_no_setting_of_the_bindings_changes_it(mock, path, stream, handle):
    path(stream, ct.kernel(lambda x: None), torch.zeros(16))
    assert mock.queued == [handle, handle]


def test_the_producer_and_the_kernel_wait_for_each_other(mock, path):
    path(5, ct.kernel(lambda x, y, z: None), vector(1, stream=7), vector(2, stream=5), vector(3))
    assert mock.queued[:3] == mock.queued[-3:] == [(5, 7), 5, (7, 5)]


def test_nothing_is_ordered_across_the_border_of_a_capture(mock, path):
    mock.set(capturing=5)
    path(5, ct.kernel(lambda x, y: None), vector(1, stream=7), vector(2, stream=LEGACY))
    assert mock.queued == [5, 5]


def test_no_stream_leaves_the_legacy_one_alone(mock, runtime, monkeypatch):
    asked = []

    class Exported:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream=None, **options):
            asked.append(stream)
            return torch.zeros(4).__dlpack__(**options)

    monkeypatch.setattr(devices, "current_stream", lambda device, array=None: 5)
    function = ct.kernel(lambda x, y, T: None)
    tuned = ct.tune.autotune([{"T": 1}], grid=lambda: (1,))(function)
    monkeypatch.setattr(tuned, "_recall_or_search", lambda *request: 0)
    ct.launch(None, (1,), function, (vector(stream=5), Exported(), 1))
    tuned.launch(None, (vector(stream=5), Exported()))
    assert mock.queued == [5, 5] and set(asked) == {5}


@pytest.mark.parametrize("has_context", [False, True])
def test_a_launch_on_another_device_leaves_the_current_one_alone(mock, path, has_context):
    def launch_on_the_second():
        if has_context:
            driver.context_id()
        before = int(driver.call("cuCtxGetCurrent"))
        path(5, ct.kernel(lambda x: None), vector())
        return int(driver.call("cuCtxGetCurrent")) == before

    mock.set(pointer_device=1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch_on_the_second).result()
    assert [each.device for each in mock.launches] == [1, 1]


def test_lists_without_memory_pools(mock, runtime, request):
    def table_of_a_launch(number):
        ct.launch(5, (1,), function, ([vector(number)],))
        (address,) = struct.unpack("Q", mock.launches[-1].parameters[0])
        assert struct.unpack("3q", mock.read(address, 24)) == (number << 32, 64, 1)
        return address

    request.addfinalizer(driver._describe.cache_clear)
    request.addfinalizer(lambda: mock.set(has_pools=1))
    driver._describe.cache_clear()
    mock.set(has_pools=0, is_busy=1)
    function = ct.kernel(lambda xs: None)
    in_use = {table_of_a_launch(number) for number in (1, 2, 3)}
    mock.set(is_busy=0)
    assert len(in_use) == 3 and {table_of_a_launch(number) for number in range(4, 20)} == in_use


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(residency, "CAPACITY", 8)
    monkeypatch.setattr(modules, "UNLOAD_BATCH", 2)


def test_evicted_code_is_unloaded_unless_a_graph_holds_it(mock, path, little_room):
    @ct.kernel
    def function(x, n: ct.Constant[int]): ...

    path(5, function, vector(), -1)
    mock.set(capturing=5)
    ct.launch(5, (1,), function, (vector(), -1))
    for n in range(40):
        path(6, function, vector(), n)
    captured, *others = dict.fromkeys(each.image for each in mock.launches)
    assert captured not in mock.unloaded and len(set(others) - set(mock.unloaded)) <= 8 + 2
    path(6, function, vector(), 0)


def test_the_code_of_a_kernel_that_has_gone_is_unloaded(mock, path, little_room):
    for _ in range(4):
        path(5, ct.kernel(lambda x: None), vector())
        gc.collect()
    assert mock.launches[0].image in mock.unloaded


def test_a_kernel_in_use_outlasts_many_that_are_not(mock, runtime, little_room):
    @ct.kernel
    def changing(x, n: ct.Constant[int]): ...

    steady = ct.kernel(lambda x: None)
    for n in range(100):
        ct.launch(5, (1,), steady, (vector(),))
        ct.launch(5, (1,), changing, (vector(), n))
    assert sum(len(specs) == 1 for specs in runtime.built) <= 2


def test_wide_floats_absent_arrays_names_and_defaults(mock, runtime):
    @ct.kernel
    def function(x, bias=None, step: ct.ScalarFloat64 = 0.1, *, count=3): ...

    def parameters_of_three(args):
        ct.launch(5, (1,), function, args)
        before = runtime.slow
        for _ in range(2):
            ct.launch(5, (1,), function, args)
        assert runtime.slow == before and mock.launches[-1] == mock.launches[-3]
        return struct.unpack("<di", b"".join(mock.launches[-1].parameters[3:]))

    assert parameters_of_three((vector(),)) == (0.1, 3)
    assert parameters_of_three({"count": 5, "x": vector(), "step": 2}) == (2.0, 5)
    assert parameters_of_three((vector(), {"step": 1e300})) == (1e300, 3)


def test_a_new_lambda_stays_native_while_it_means_the_same(mock, runtime):
    @ct.kernel
    def function(x, epilogue: ct.Constant): ...

    def scaling(factor):
        return lambda tile: tile * factor

    for factor in 2, 3, 2.0, 2, 3, 2.0:
        ct.launch(5, (1,), function, (vector(), scaling(factor)))
    images = [each.image for each in mock.launches]
    assert runtime.slow == len(set(images)) == 3 and images[:3] == images[3:]


@pytest.mark.parametrize("knows_the_bit", [True, False])
def test_a_negated_view_is_refused_with_or_without_its_bit(mock, runtime, monkeypatch, request, knows_the_bit):
    assert fastpath.find_negation_bit(torch)
    if not knows_the_bit:
        monkeypatch.setattr(fastpath, "find_negation_bit", lambda torch: None)
    fastpath._accept_tensors.cache_clear()
    request.addfinalizer(fastpath._accept_tensors.cache_clear)
    function, x = ct.kernel(lambda x: None), torch.zeros(16)
    warm(function, 5, x)
    with pytest.raises(ValueError, match="lazily negated"):
        ct.launch(5, (1,), function, (torch._neg_view(x),))

"""The C launch path against the Python one. Tensors in host memory pose as being on the first GPU."""

import ctypes
import enum
import gc
import itertools
import os
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import CellType, SimpleNamespace
from typing import Annotated, NamedTuple

import numpy as np
import pytest
from mock_driver import Foreign

from tilewright.backends.cuda import driver, tensor_maps
from tilewright.core import dtypes
from tilewright.frontend.places import Access, Capture
from tilewright.lang.annotations import ArrayAnnotation, Constant, ScalarInt64
from tilewright.runtime import fastpath
from tilewright.runtime.choice import backend
from tilewright.runtime.fastpath import loader
from tilewright.runtime.kernel import kernel
from tilewright.runtime.launch import launch, prepare

torch = pytest.importorskip("torch")

STREAM = SimpleNamespace(cuda_stream=0x51)
Static = Annotated[object, ArrayAnnotation(static_shape_dims=(-1,), static_stride_dims=(0,))]
Mode = enum.Enum("Mode", "A B")


pytestmark = pytest.mark.usefixtures("runtime")


def agrees(mock, stream, grid, function, args, dependent=False):
    launch(stream, grid, function, args, programmatic_dependent_launch=dependent)
    prepare(stream, grid, function, args).run(dependent)
    return mock.launches[-2] == mock.launches[-1]


def random_view(rng, storage, rank):
    shape = [rng.choice((0, 1, 2, 4, 5, 8, 16, 16, 16, 48)) for _ in range(rank)]
    strides = [rng.choice((0, 1, 3, 4, 8, 16, 48, 64)) for _ in range(rank)]
    if rank and rng.random() < 0.6:
        strides[-1] = 1
    return storage.as_strided(shape, strides, rng.choice((0, 0, 1, 4, 8, 16)))


def test_keys_are_neither_coarser_nor_much_finer_than_the_specialisation(mock, runtime):
    rng = random.Random(0)
    storages = [torch.zeros(1 << 14, dtype=t) for t in (torch.uint8, torch.half, torch.bfloat16, torch.double)]
    plain = kernel(lambda x: None)

    @kernel
    def static(x: Static): ...

    count = 4000
    for _ in range(count):
        function, rank = rng.choice([(plain, 0), (plain, 1), (plain, 2), (plain, 2), (plain, 3), (static, 1)])
        assert agrees(mock, STREAM, (1,), function, (random_view(rng, rng.choice(storages), rank),))
    assert sum(len(each._fastpath.entries) for each in (plain, static)) < 1.15 * len(runtime.built)
    assert runtime.slow - count < 0.7 * count


@pytest.mark.parametrize("traits", [{}, {"persistent": True}, {"persistent": True, "cluster": 4}])
def test_random_launches(mock, runtime, traits):
    runtime.traits = traits

    @kernel
    def mixed(x, pair: tuple[object, Constant], n: ScalarInt64, *rest): ...

    rng, storage = random.Random(1), torch.zeros(64, 64)
    constants = [1, 1.0, True, 0.0, -0.0, None, Mode.A, dtypes.int8, torch.half, (1, 2), (1, (2,)), "ab"]
    count = 1500
    for _ in range(count):
        x, y = (storage[(row := rng.randrange(0, 48, 8)) : row + 16] for _ in "xy")
        rest = rng.choice([(), (rng.random() < 0.5,), (rng.uniform(-1e39, 1e39), np.float64(2))])
        args = x, (y, rng.choice(constants)), rng.choice((16, -32, 7, 2**40 + 1)), *rest
        grid = [rng.randint(1, 200) for _ in range(rng.randint(0, 3))]
        stream = rng.choice([STREAM, None, 9, SimpleNamespace(ptr=11)])
        assert agrees(mock, stream, grid, mixed, rng.choice((tuple, list))(args), rng.random() < 0.5)
    assert runtime.slow - count < 0.25 * count


def test_huge_and_reversed_arrays_of_other_libraries(mock, runtime):
    function = kernel(lambda x, y: None)
    shapes = [(16, 16), (1 << 27, 16), ((1 << 27) - 16, 16), (1 << 31, 16), (0, 16)]
    strides = [(64, 4), (-64, 4), (64, -4), (1 << 33, 4), (1 << 41, 4), (0, 4)]
    for shape, stride, gap in itertools.product(shapes, strides, (-1024, -1008, 1008, 1024)):
        args = Foreign(1 << 52, shape, stride), Foreign((1 << 52) + gap, (256,), (4,))
        assert agrees(mock, STREAM, (1,), function, args)
    assert runtime.slow < 240


def test_without_the_exchange_table(mock, runtime):
    function, x = kernel(lambda x: None), torch.zeros(16, 16)
    launch(STREAM, (1,), function, (x,))
    try:
        assert not fastpath._native.accept_tensors(None, torch.Tensor, torch.nn.Parameter)
        for _ in range(5):
            launch(STREAM, (1,), function, (x,))
    finally:
        fastpath._accept_tensors.cache_clear()
    assert runtime.slow == 2 and mock.launches[-1] == mock.launches[0]


def test_equal_strings_share_an_entry_and_tensor_maps_are_reused(mock, runtime):
    @kernel
    def named(x, name: Constant[str]): ...

    x = torch.nn.Parameter(torch.zeros(32, 32))
    before = mock.get("encodes")
    for _ in range(10):
        launch(STREAM, (1,), named, (x, "".join(["re", "lu"])))
    assert runtime.slow == 1 and mock.get("encodes") - before <= 2


def test_arrays_that_tma_cannot_address_stay_in_c_too(mock, runtime):
    function, whole = kernel(lambda x: None), torch.zeros(16, 16)
    for x in [whole, whole[:0], whole[:1].expand(16, 16)] * 3:
        launch(STREAM, (1,), function, (x,))
    assert runtime.slow == 3
    assert [len(each.parameters) for each in mock.launches] == [6, 5, 6] * 3


def test_errors_are_those_of_the_python_path(mock, runtime):
    runtime.traits = {"cooperative": True}
    function, x = kernel(lambda x, n: None), torch.zeros(16)
    launch(STREAM, (1,), function, (x, 16))
    for error, grid, args in [
        (OverflowError, (1,), (x, 1 << 31)),
        (TypeError, (1,), (x,)),
        (TypeError, (1,), (x, "n")),
        (TypeError, (1.0,), (x, 16)),
        (ValueError, (-1,), (x, 16)),
        (ValueError, (1,), (torch._neg_view(x), 16)),
        (TypeError, (1,), (x.to_sparse(), 16)),
    ]:
        with pytest.raises(error):
            launch(STREAM, grid, function, args)
    with pytest.raises(Exception, match="holds at most 132"):
        launch(STREAM, (133,), function, (x, 16))
    with pytest.raises(TypeError, match="decorate the function"):
        launch(STREAM, (1,), print, (x, 16))
    launch(STREAM, (0,), function, (x, 16))
    mock.set(launch_status=719)
    with pytest.raises(driver.DriverError, match="LAUNCH_FAILED"):
        launch(STREAM, (1,), function, (x, 16))
    assert len(mock.launches) == 1


def test_named_tuples(mock, runtime):
    class Operand(NamedTuple):
        data: Static
        tile: Constant[int]

    @kernel
    def configured(operand): ...

    for size, tile in 3 * [(16, 8), (32, 8), (16, 16)]:
        assert agrees(mock, STREAM, (1,), configured, (Operand(torch.zeros(size), tile),))
    assert runtime.slow - 9 == len(runtime.built) == 3


def test_dataclasses(mock, runtime):
    @dataclass(frozen=True)
    class Options:
        tile: Constant[int]
        scale: float

    @dataclass(frozen=True)
    class Twin(Options): ...

    @dataclass(frozen=True)
    class Operand:
        data: Static
        options: Options

    @kernel
    def configured(operand, fixed: Constant): ...

    rng, count = random.Random(2), 600
    for _ in range(count):
        options, fixed = (rng.choice((Options, Twin))(rng.choice((8, 16)), rng.choice((0.5, 2.0))) for _ in "ab")
        assert agrees(mock, STREAM, (1,), configured, (Operand(torch.zeros(rng.choice((16, 32))), options), fixed))
    assert runtime.slow - count == len(runtime.built) == 64


def test_lists(mock, runtime):
    function, tables = kernel(lambda xs, n, ys: None), []

    def on_launch(*args):
        mock.on_launch(*args)
        xs, x_count, _, ys, y_count = (int.from_bytes(each, "little") for each in mock.launches[-1].parameters)
        tables.append((mock.read(xs, 24 * x_count), mock.read(ys, 40 * y_count)))

    hook = type(mock.hooks["on_launch"])(on_launch)
    mock.set(on_launch=ctypes.cast(hook, ctypes.c_void_p).value)
    rng, count, allocated = random.Random(3), 200, mock.get("live_allocations")
    for _ in range(count):
        xs = [torch.zeros(rng.choice((16, 48, 5))) for _ in range(rng.randint(1, 3))]
        args = xs, 7, [torch.zeros(rng.choice((16, 32)), 16), Foreign(1 << 40, (16, 16), (64, 4))]
        launch(STREAM, (1,), function, args)
        prepare(STREAM, (1,), function, args).run()
        assert tables[-2] == tables[-1] and mock.launches[-2].image == mock.launches[-1].image
    assert runtime.slow - count <= 14 and mock.get("live_allocations") == allocated
    mock.set(capturing=STREAM.cuda_stream)
    assert not fastpath.launch(STREAM, (1,), function, args, False)


def test_a_list_has_a_tensor_map_if_its_arrays_share_their_strides(mock, runtime):
    function, others = kernel(lambda others, xs: None), [torch.zeros(16)]
    for widths in [(16, 16, 16), (32, 32, 32), (16, 16, 32), (32, 16, 16)] * 2:
        args = others, [torch.zeros(2, 16, width) for width in widths]
        launch(STREAM, (1,), function, args)
        prepare(STREAM, (1,), function, args).run()
        in_c, in_python = (each.parameters[4:] for each in mock.launches[-2:])
        assert in_c == in_python and len(in_c) == (len(set(widths)) == 1)
    assert runtime.slow - 8 == 2
    for _ in range(2):
        launch(STREAM, (1,), function, (others, [torch.zeros(2, 16, 16)[:0], torch.zeros(2, 16, 16)]))
        assert len(mock.launches[-1].parameters) == 4  # a window must not start from an empty array


def derived_class():
    return type("Derived", (type("Base", (), {"a": 1}),), {})


@pytest.mark.parametrize(("access", "holder", "key", "change"), [
    (Access.ITEM, {"a": 1}, "a", lambda it: it.update(a=2)),
    (Access.ITEM, {"a": 1}, "a", dict.clear),
    (Access.ITEM, {}, "a", lambda it: it.update(a=2)),
    (Access.CELL, CellType(1), None, lambda it: setattr(it, "cell_contents", 2)),
    (Access.CODE, lambda: 1, None, lambda it: setattr(it, "__code__", derived_class.__code__)),
    (Access.MEMBER, derived_class(), "a", lambda it: setattr(it.__base__, "a", 2)),
    (Access.ATTRIBUTE, SimpleNamespace(a=1), "a", lambda it: delattr(it, "a")),
    (Access.INDEX, [1, 2], -1, list.pop),
    (Access.INDEX, [1, 2], 1, list.pop),
    (Access.CONTENTS, [1, 2], None, list.reverse),
    (Access.CONTENTS, [], None, lambda it: it.append(1)),
    (Access.CONTENTS, {1}, None, lambda it: it.add(2)),
    (Access.CONTENTS, {"a": 1, "b": 2}, None, lambda it: it.update(b=3)),
])  # fmt: skip
def test_a_change_to_what_was_read_misses(mock, runtime, access, holder, key, change):
    function, args = kernel(lambda x: None), (torch.zeros(16),)
    function._captures = (capture := Capture.of(access, holder, key),)
    launch(9, (1,), function, args)
    assert capture.is_current and fastpath.launch(9, (1,), function, args, False)
    change(holder)
    assert not capture.is_current and not fastpath.launch(9, (1,), function, args, False)


def test_our_numbers_for_the_drivers_enumerations():
    cu, source = driver.api(), Path(loader.__file__).with_name("_native.c").read_text()
    for name in "COOPERATIVE", "CLUSTER_DIMENSION", "PROGRAMMATIC_STREAM_SERIALIZATION":
        assert f"{name} = {getattr(cu.CUlaunchAttributeID, f'CU_LAUNCH_ATTRIBUTE_{name}').value}" in source
    for dtype, name in (dtypes.int8, "UINT8"), (dtypes.uint16, "UINT16"), (dtypes.float64, "UINT64"):
        assert cu.CUtensorMapDataType(tensor_maps.data_type(dtype)).name.endswith(name)
    for dtype in dtypes.int32, dtypes.int64, dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.tfloat32:
        assert cu.CUtensorMapDataType(tensor_maps.data_type(dtype)).name.endswith(f"_{dtype.name.upper()}")
    for width, number in tensor_maps.SWIZZLES.items():
        assert cu.CUtensorMapSwizzle(number).name.endswith(f"_{width}B" if width else "_NONE")


def test_settings_take_effect_at_once(mock, runtime, monkeypatch):
    function, args = kernel(lambda x: None), (torch.zeros(16),)

    def slow_launches_of_two():
        before = runtime.slow
        launch(STREAM, (1,), function, args), launch(STREAM, (1,), function, args)
        return runtime.slow - before

    assert slow_launches_of_two() == 1
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_80")
    assert slow_launches_of_two() == 1 and mock.launches[-1].image != mock.launches[0].image
    with backend("cuda"):
        assert slow_launches_of_two() == 1
    monkeypatch.setenv("TILEWRIGHT_DISABLE", "fastpath")
    assert slow_launches_of_two() == 2


def test_another_context_misses(mock, runtime):
    function, args = kernel(lambda x: None), (torch.zeros(16),)
    launch(STREAM, (1,), function, args)
    with driver.using(1):
        launch(STREAM, (1,), function, args)
    mock.set(contexts=7)  # the first device is reset
    launch(STREAM, (1,), function, args)
    mock.set(contexts=1)
    first = mock.launches[0].image
    assert [(each.device, each.image - first) for each in mock.launches] == [(0, 0), (0, 0), (0, 1)]


def test_threads(mock, runtime):
    function = kernel(lambda x, n: None)

    def work(number):
        x = torch.zeros(16 * (number + 1), 16)
        for _ in range(200):
            launch(number + 2, (number + 1,), function, (x, 2 * number + 1))
        prepare(number + 2, (number + 1,), function, (x, 2 * number + 1)).run()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    for number in range(6):
        own = [each for each in mock.launches if each.stream == number + 2]
        assert own == own[-1:] * 201
    assert runtime.slow < 100


def test_fork(mock, runtime):
    function, args = kernel(lambda x: None), (torch.zeros(16),)
    launch(STREAM, (1,), function, args)
    if not (child := os.fork()):
        mock.set(launch_status=3)  # as the driver answers in a forked process
        try:
            launch(STREAM, (1,), function, args)
        except driver.DriverError as error:
            os._exit("spawn" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_nothing_leaks(mock, runtime):
    @kernel
    def function(x, y, name: Constant, n): ...

    mock.set(on_launch=0)
    args = [torch.zeros(16, 16), Foreign(1 << 40, (16,), (4,)), Mode.B, 1000]
    stream = SimpleNamespace(ptr=1 << 40)

    def hits_and_misses(count):
        for _ in range(count):
            assert fastpath.launch(stream, (1,), function, args, False)
            assert not fastpath.launch(stream, (1,), function, [*args, object()], False)
        gc.collect()
        watched = *args, args, stream, stream.ptr, function, function._fastpath
        return tracemalloc.get_traced_memory()[0], [sys.getrefcount(each) for each in watched]

    launch(stream, (1,), function, args)
    tracemalloc.start()
    (bytes_before, before), (bytes_after, after) = hits_and_misses(10), hits_and_misses(2000)
    tracemalloc.stop()
    assert after == before and bytes_after - bytes_before < 10_000


def test_no_compiler_means_no_extension(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tilewright.runtime.fastpath._native", None)
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    assert loader.load(tmp_path) is None

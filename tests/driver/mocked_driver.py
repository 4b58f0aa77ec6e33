"""Contexts, memory and launches of hand-made binaries, through the real bindings and the mock driver."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from mock_driver import CLUSTER, COOPERATIVE, DEPENDENT, tensor_map

from tilewright.backends.cuda import driver, memory, tensor_maps
from tilewright.backends.cuda.binary import Binary
from tilewright.backends.cuda.executable import Executable
from tilewright.core import dtypes
from tilewright.core.errors import TileUnsupportedFeatureError, TileValueError
from tilewright.core.target import Target
from tilewright.thread.kernel import Slot, TensorMap

MAP = TensorMap(dtypes.bfloat16, Slot(0), (Slot(2), Slot(1)), (Slot(3),), (64, 128), 128)


def executable(arguments="", maps=(), **changes):
    arguments = tuple(map(dtypes.named, arguments.split()))
    sizes = [dtype.bytes for dtype in arguments] + [128] * len(maps)
    image = (".entry k(" + ", ".join(f".param .b8 k_param_0[{size}]" for size in sizes) + ")").encode()
    binary = Binary("k", "k", Target(90), (13, 0), frozenset(), image, image, arguments, maps, 128, 0, 1, False, False)
    return Executable(replace(binary, **changes), None)


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_devices(mock):
    assert driver.available() and driver.version() == (13, 0)
    assert driver.device(1) == driver.Device(1, "Mock H100", Target(90), 132)
    assert driver.device().code_path("sm_80") == Target(80)
    with pytest.raises(TileUnsupportedFeatureError, match="Mock H100 is sm_90 and cannot run"):
        driver.device().code_path("sm_130")
    with pytest.raises(driver.DriverError, match=r"cuDeviceGet failed.*CUDA_ERROR_INVALID_DEVICE"):
        driver.device(2)
    assert (driver.device_of(4096), driver.device_of(0)) == (0, None)


def test_using_leaves_the_threads_device_alone(mock):
    def switch():
        with driver.using(1):
            with driver.using(0):
                inner = driver.device().ordinal
            outer = driver.device().ordinal
        return inner, outer, int(driver.call("cuCtxGetCurrent"))

    assert in_a_new_thread(switch) == (0, 1, 0)


def test_parameters_of_every_type(mock):
    kernel = executable("u64 i32 i64 bool f32 f32 f64 f16 bf16 i8", shared_bytes=200_000)
    kernel.launch((3, 2, 1), (2**63, -5, -(2**40), True, 1.5, 1e300, 0.1, 2.0, -2.0, -1), stream=77)
    (launch,) = mock.launches
    expected = struct.pack("<Qiq?ffdeHb", 2**63, -5, -(2**40), True, 1.5, float("inf"), 0.1, 2.0, 0xC000, -1)
    assert b"".join(launch.parameters) == expected
    assert launch[2:7] == ((3, 2, 1), (128, 1, 1), 200_000, 77, {})


def test_loads_once_in_each_context(mock):
    kernel = executable()
    for ordinal in (0, 1, 0):
        with driver.using(ordinal):
            kernel.launch((1, 1, 1), ())
    in_a_new_thread(lambda: kernel.launch((1, 1, 1), ()))
    first = mock.launches[0].image
    assert [(each.device, each.image - first) for each in mock.launches] == [(0, 0), (1, 1), (0, 0), (0, 0)]


@pytest.mark.parametrize(
    ("grid", "cluster", "blocks"),
    [
        ((5, 1, 1), 1, 5),
        ((5, 1, 1), 2, 6),
        ((32, 16, 1), 1, 128),
        ((133, 1, 1), 2, 68),
        ((1, 70000, 1), 4, 120),
    ],
)
def test_persistent_grids(mock, grid, cluster, blocks):
    executable("i32 i32 i32 i32", persistent=True, cluster=cluster).launch(grid, (9,))
    (launch,) = mock.launches
    assert launch.grid == (blocks, 1, 1)
    assert b"".join(launch.parameters) == struct.pack("4i", 9, *grid)
    assert launch.attributes == ({CLUSTER: [cluster, 1, 1]} if cluster > 1 else {})


def test_too_many_blocks(mock):
    with pytest.raises(TileValueError, match="more than 2"):
        executable("i32 i32 i32", persistent=True).launch((2**16, 2**15, 1), ())


def test_cooperative_launch(mock):
    mock.set(blocks_per_sm=2)
    kernel = executable(cooperative=True)
    kernel.launch((132, 2, 1), ())
    assert mock.launches[0].attributes == {COOPERATIVE: [1]}
    with pytest.raises(TileValueError, match="the grid has 265 and Mock H100 holds at most 264"):
        kernel.launch((265, 1, 1), ())


def test_only_code_that_can_wait_starts_early(mock):
    for capability in (90, 80):
        executable(target=Target(capability)).launch((1, 1, 1), (), dependent=True)
    assert [launch.attributes for launch in mock.launches] == [{DEPENDENT: [1]}, {}]


def test_tensor_maps_follow_the_arguments_and_are_cached(mock):
    kernel, before = (
        executable("u64 i32 i32 i32", (MAP, replace(MAP, box=(32, 8), swizzle=64))),
        mock.get("encodes"),
    )
    for _ in range(3):
        kernel.launch((1, 1, 1), (0x7000, 300, 523, 528))
    assert mock.get("encodes") == before + 2
    assert [tensor_map(encoded) for encoded in mock.launches[-1].parameters[4:]] == [
        (0x7000, [523, 300], [1056], [64, 128], 3),
        (0x7000, [523, 300], [1056], [32, 8], 2),
    ]


def test_odd_tensor_maps(mock):
    assert tensor_map(tensor_maps.encode(MAP, (16, 1, 64, -3)))[2] == [16]
    vector = TensorMap(dtypes.float64, Slot(0), (1000,), (), (16,), 0)
    assert tensor_map(tensor_maps.encode(vector, (32,))) == (32, [1000], [], [16], 0)
    rounding = tensor_maps.encode(replace(vector, dtype=dtypes.tfloat32), (32,))
    assert rounding[8] == driver.api().CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
    assert tensor_maps.encode(replace(vector, box=(512,)), (32,)) is None


def test_a_driver_older_than_nvrtc(mock):
    executable(toolkit=(13, 2)).launch((1, 1, 1), ())
    for changes in {"toolkit": (14, 0)}, {"toolkit": (13, 2), "target": Target(80)}:
        with pytest.raises(driver.DriverError, match=r"newer than the NVIDIA driver.*nvrtc==13\.0\.\*"):
            executable(**changes).launch((1, 1, 1), ())


def test_a_fault_is_explained(mock):
    mock.set(launch_status=700)
    with pytest.raises(driver.DriverError, match=r"ILLEGAL_ADDRESS.*TILEWRIGHT_BACKEND=check"):
        executable().launch((1, 1, 1), ())


def test_tables_are_freed_unless_a_graph_holds_them(mock):
    before = mock.get("live_allocations")
    with driver.using(0):
        with memory.table(b"12345678", 5) as address:
            assert ctypes.string_at(address, 8) == b"12345678"
        assert mock.get("live_allocations") == before
        mock.set(capturing=5)
        for _ in range(2):
            with memory.table(b"abcdefgh", 5) as address:
                executable().launch((1, 1, 1), (), 5)
    assert ctypes.string_at(address, 8) == b"abcdefgh"
    assert mock.get("live_allocations") == before + 1


def test_copies_and_stream_order(mock):
    source, device, back = (ctypes.create_string_buffer(text, 4) for text in (b"tile", b"", b""))
    with driver.using(0):
        memory.copy_to_device(ctypes.addressof(device), ctypes.addressof(source), 4)
        driver.wait_for(3, 4)
        memory.copy_to_host(ctypes.addressof(back), ctypes.addressof(device), 4, 4)
    assert back.raw == b"tile"
    assert driver.stream_handle(driver.api().CUstream(12)) == 12

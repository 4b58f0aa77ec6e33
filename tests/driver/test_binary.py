"""What the CUDA back end does before it needs a driver."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tilewright.backends.cuda import driver, tensor_maps
from tilewright.backends.cuda.binary import Binary
from tilewright.backends.cuda.launcher import persistent_grid
from tilewright.core import dtypes
from tilewright.core.target import Target
from tilewright.thread.kernel import ListColumn, Slot, TensorMap

MAP = TensorMap(dtypes.bfloat16, Slot(0), (Slot(2), Slot(1), 1), (Slot(3), 0), (64, 128, 1), 128)
BINARY = Binary(
    "k", "k_kernel", Target(90), (13, 0), frozenset({"tma", "cse"}), b"\x7fELF\0", b".entry",
    (dtypes.uint64, dtypes.int32), (MAP,), 384, 1024, 2, True, False,
)  # fmt: skip
VERSION_1 = (
    b"TWCU\x01\x00\x00\x00\xa2t{\xa1"
    b'{"name": "k", "symbol": "k_kernel", "target": {"capability": 90}, "toolkit": [13, 0], "disabled": ["'
    b'cse", "tma"], "arguments": ["uint64", "int32"], "tensor_maps": [{"dtype": "bfloat16", "base": {"inde'
    b'x": 0}, "extents": [{"index": 2}, {"index": 1}, 1], "strides": [{"index": 3}, 0], "box": [64, 128, 1'
    b'], "swizzle": 128}], "threads": 384, "shared_bytes": 1024, "cluster": 2, "persistent": true, "cooper'
    b'ative": false, "parts": 1, "cubin": 5}\n\x7fELF\x00.entry'
)


def test_the_stored_form_round_trips():
    assert Binary.from_bytes(BINARY.to_bytes()) == BINARY


def test_a_map_of_a_list_round_trips():
    binary = replace(
        BINARY,
        tensor_maps=(
            replace(
                MAP,
                base=ListColumn(0, 0, 5, True),
                base_extents=(ListColumn(0, 1, 5, True),),
                strides=(ListColumn(0, 3, 5), 8),
            ),
        ),
    )
    assert Binary.from_bytes(binary.to_bytes()) == binary


def test_a_window_cannot_start_from_an_empty_array():
    window = replace(MAP, extents=(64, 128, 1), base_extents=(Slot(1), Slot(2)))
    assert tensor_maps.geometry(window, (16, 4, 64, 64)) and not tensor_maps.geometry(window, (16, 0, 64, 64))


def test_version_1_still_opens():
    assert Binary.from_bytes(VERSION_1) == BINARY


def test_any_damage_to_the_stored_form_is_noticed():
    data = BINARY.to_bytes()
    for position in range(len(data)):
        for damaged in data[:position], data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]:
            with pytest.raises(ValueError, match="stored CUDA kernel"):
                Binary.from_bytes(damaged)


@pytest.mark.parametrize(
    "slots",
    [(8, 4, 64, 64), (0, 0, 64, 64), (0, 4, 0, 64), (0, 4, 64, -64), (0, 4, 64, 2**39),
     (0, 4, 64, 68), (0, 2**31, 64, 64)],
)  # fmt: skip
def test_arrays_that_tma_cannot_address(slots):
    assert tensor_maps.geometry(MAP, (0, 4, 64, 64)) == (0, (64, 4, 1), (128, 16))
    assert tensor_maps.geometry(MAP, (0, 4, 64, 0)) == (0, (64, 4, 1), (0, 16))
    assert tensor_maps.geometry(MAP, slots) is None


@pytest.mark.parametrize(("resident", "cluster"), [(132, 1), (132, 2), (120, 8), (2, 2)])
def test_a_persistent_grid_is_the_least_that_adds_no_wave(resident, cluster):
    for blocks in range(1, 700):
        grid, waves = persistent_grid(blocks, resident, cluster), -(-blocks // resident)
        assert grid % cluster == 0 and grid <= resident
        assert (grid - cluster) * waves < blocks <= grid * waves


def test_stream_handles():
    streams = [
        7,
        np.int64(7),
        SimpleNamespace(cuda_stream=7),
        SimpleNamespace(ptr=7),
        SimpleNamespace(handle=7),
    ]
    streams += [SimpleNamespace(__cuda_stream__=(0, 7)), SimpleNamespace(__cuda_stream__=lambda: (0, 7))]
    assert {driver.stream_handle(stream) for stream in streams} == {7}
    for wrong in "default", True, (1,), 1.0:
        with pytest.raises(TypeError, match="must be a CUDA stream"):
            driver.stream_handle(wrong)
    with pytest.raises(ValueError, match="not the handle"):
        driver.stream_handle(-1)


def test_code_paths():
    blackwell = driver.Device(0, "B200", Target(100), 148)
    assert (blackwell.code_path(None), blackwell.code_path("sm_80")) == (Target(100), Target(80))
    with pytest.raises(Exception, match="cannot run that code"):
        blackwell.code_path("sm_90")
    hopper = replace(blackwell, target=Target(90))
    assert hopper.code_path("sm_120") == Target(90, imitated=120)
    assert hopper.code_path("sm_120").architecture == Target(120).architecture
    with pytest.raises(Exception, match="cannot run that code"):
        replace(blackwell, target=Target(89)).code_path("sm_120")
    with pytest.raises(Exception, match="needs sm_75"):
        replace(blackwell, target=Target(70)).code_path(None)

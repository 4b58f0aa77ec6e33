"""The way to a GPU, with stand-ins for Triton's driver and for what it compiles."""

from types import SimpleNamespace

import numpy as np
import pytest
from triton.runtime.errors import OutOfResources

import tilewright as ct
from tilewright.backends import triton as backend
from tilewright.backends.triton import executable
from tilewright.core.target import Target
from tilewright.runtime.launch import prepare


@ct.kernel
def number(out):
    ct.store(out, (ct.bid(1),), ct.bid(1))


@pytest.fixture
def built():
    return backend.build(prepare(None, (1,), number, (np.zeros(4, np.int32),)).compiled.ir, Target(80))


@pytest.fixture
def gpu(monkeypatch):
    state = SimpleNamespace(room=3, device=0, compiled=[], launches=[])

    class Kernel:
        def __init__(self, source, target, num_stages):
            self.stages = num_stages
            state.compiled.append(num_stages)

        def __getitem__(self, grid):
            if self.stages > state.room:
                raise OutOfResources(self.stages, state.room, "shared memory")
            return lambda *slots, stream: state.launches.append((grid, slots, stream))

    driver = SimpleNamespace(get_current_device=lambda: state.device, get_current_target=lambda: None)
    monkeypatch.setattr(executable, "_driver", lambda: driver)
    monkeypatch.setattr(executable, "compile_for", Kernel)
    return state


def test_it_compiles_once_for_each_device(built, gpu):
    for gpu.device in (0, 1, 0):
        built.launch((2, 3, 1), [4096, 4, 1], 7)
    assert gpu.compiled == [3, 3] and gpu.launches == [((2, 3, 1), (4096, 4, 1), 7)] * 3


def test_a_pipeline_that_does_not_fit_is_shortened(built, gpu):
    gpu.room = 0
    with pytest.raises(ct.TileUnsupportedFeatureError, match="they need 1 of shared memory, and the device has 0"):
        built.launch((1, 1, 1), [4096, 4, 1])
    gpu.room, gpu.compiled = 2, []
    built.launch((1, 1, 1), [4096, 4, 1])
    assert gpu.compiled == [3, 2] and len(gpu.launches) == 1


def test_a_tall_grid_is_flattened_and_a_vast_one_refused(built, gpu):
    built.launch((2, 70_000, 1), [4096, 4, 1])
    assert gpu.launches == [((140_000, 1, 1), (4096, 4, 1, 2, 70_000, 1), 0)]
    with pytest.raises(ct.TileUnsupportedFeatureError, match="a grid of more than"):
        built.launch((1 << 20, 1 << 12, 1), [4096, 4, 1])

"""Exported C launchers must ask of the driver what `ct.launch` does. `test_export` runs these under the mock."""

import ctypes

import pytest
from compilation.kernels import PRODUCT, matmul, scale, scaling
from compilation.launchers import library, slots
from mock_driver import Foreign

import tilewright as ct
from tilewright.backends.cuda import driver

STREAM, INVALID_VALUE = ctypes.c_void_p(5), 1


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    return library(matmul, [PRODUCT], tmp_path_factory.mktemp("product"), "sm_90").product


def matrices(m, n, k, stride=None):
    return (1 << 32, (m, k), (stride or k, 1)), (2 << 32, (k, n), (n, 1)), (3 << 32, (m, n), (n, 1))


def call(product, grid, arrays, device=0):
    with driver.using(device):
        return product(STREAM, *grid, *(slot for array in arrays for slot in slots(*array)))


@pytest.mark.parametrize(("m", "n", "k"), [(4096, 2064, 512), (16, 16, 16), (256, 256, 0)])
def test_the_launch_is_the_jits(mock, product, m, n, k):
    arrays, grid = matrices(m, n, k, stride=1024), (ct.cdiv(m, 128), ct.cdiv(n, 128), 1)
    sized = zip(arrays, (2, 2, 4))
    examples = [Foreign(at, shape, [size * s for s in strides], f"<f{size}") for (at, shape, strides), size in sized]
    ct.launch(5, grid, matmul, examples)
    assert call(product, grid, arrays) == 0
    jit, ours = mock.launches
    assert ours._replace(image=jit.image) == jit
    assert any(len(parameter) == 128 for parameter in ours.parameters) == (k > 0)


def test_each_context_loads_the_kernel_once(mock, product):
    assert [call(product, (1, 1, 1), matrices(16, 16, 16), device) for device in (0, 1, 0, 1)] == [0] * 4
    first, second, *again = (launch.image for launch in mock.launches)
    assert first != second and again == [first, second]


def test_broken_promises_launch_nothing(mock, product):
    a, b, out = matrices(16, 16, 16)
    for broken in (a[0] + 2, *a[1:]), (a[0], (17, 16), a[2]), (*a[:2], (16, 2)), (*a[:2], (1 << 30, 1)):
        assert call(product, (1, 1, 1), (broken, b, out)) == INVALID_VALUE
    assert call(product, (0, 1, 1), (a, b, out)) == 0 and not mock.launches


def test_several_signatures_and_graph_capture(mock, tmp_path):
    scales = library(scale, [scaling(64), scaling(1024)], tmp_path, "sm_90")
    mock.set(capturing=5)
    with driver.using(0):
        for launcher in scales.scale_64, scales.scale_1024:
            assert launcher(STREAM, 7, 1, 1, *slots(64, [9], [1]), *slots(128, [9], [1]), ctypes.c_float(2)) == 0
    small, large = mock.launches
    assert small.image != large.image and small.grid == (7, 1, 1) and small.parameters[-1] == bytes(ctypes.c_float(2))

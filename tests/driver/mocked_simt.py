"""SIMT kernels' launches, as the driver sees them."""

import struct

import pytest
from mock_driver import CLUSTER, COOPERATIVE, Foreign, tensor_map

import tilewright as ct
import tilewright.simt as cl
from tilewright.backends.cuda import nvrtc

VECTOR = Foreign(1 << 32, (1000,), (4,))


@cl.kernel
def number(x):
    x[cl.thread_index(1)] = cl.block_index(1)


def test_blocks_and_clusters_lie_along_x(mock):
    for _ in range(2):
        cl.launch(5, (4, 6, 3), (8, 4, 2), number, (VECTOR,), block_in_cluster_count=(2, 2))
    cl.launch(5, [3], [32], number, [VECTOR], cooperative=True)
    slow, fast, together = mock.launches
    assert slow == fast and (slow.grid, slow.block, slow.stream) == ((8, 3, 3), (64, 1, 1), 5)
    assert slow.attributes[CLUSTER][:3] == [4, 1, 1]
    assert b"".join(slow.parameters) == struct.pack("<Qii", 1 << 32, 1000, 1)
    assert together.block == (32, 1, 1) and together.attributes.keys() == {COOPERATIVE}


def test_shared_memory_follows_the_arguments(mock):
    @cl.kernel
    def kernel(x, n):
        cl.shared_array(100, cl.int8)[0] = cl.shared_array((n, cl.thread_count(0)), cl.float32, dynamic=True)[0, 0]

    for n in (1, 3, 401, 1):
        cl.launch(5, (1,), (32,), kernel, (VECTOR, n))
    assert [launch.shared for launch in mock.launches] == [1024, 1024, 51 * 1024, 1024]


def test_tensor_maps_are_made_for_each_launch(mock):
    @cl.kernel
    def kernel(x):
        cl.prefetch_tensor_map(cl.tensor_map_tiled(x, (8, 16)))

    for address in (1 << 32, 2 << 32):
        cl.launch(5, (1,), (1,), kernel, (Foreign(address, (64, 32), (128, 4)),))
        assert tensor_map(mock.launches[-1].parameters[-1])[0] == address
    with pytest.raises(ct.TileValueError, match="multiples of 16 bytes"):
        cl.launch(5, (1,), (1,), kernel, (Foreign(1 << 32, (64, 31), (124, 4)),))


def test_machine_code_comes_from_the_disk_cache(mock, monkeypatch):
    cl.launch(5, (1,), (7,), number, (VECTOR,))
    monkeypatch.delattr(nvrtc, "compile")
    cl.launch(5, (1,), (7,), number.replace_hints(), (VECTOR,))
    assert len(mock.launches) == 2


def test_a_time_limit_moves_the_compiler_to_a_worker(mock):
    with ct.compiler_timeout(60):
        cl.launch(5, (1,), (9,), number, (VECTOR,))
    assert mock.launches[0].block == (9, 1, 1)

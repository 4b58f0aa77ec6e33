"""Real kernels, compiled by NVRTC, whose launches the mock driver reads by the cubin's own parameter table."""

import ctypes
import struct

import pytest
from launch_kernels import add, matmul, number_blocks, sum_list
from mock_driver import Foreign, tensor_map

import tilewright as ct
from tilewright.backends.cuda import compiler, nvrtc
from tilewright.core import settings
from tilewright.core.errors import TileCompilerExecutionError
from tilewright.gpu.ir.probes import END, HEAD_RECORDS
from tilewright.runtime import fastpath


def matrix(number, rows, columns, stride=None):
    return Foreign(number << 32, (rows, columns), (2 * (columns if stride is None else stride), 2), "<f2")


def maps(launch):
    return [tensor_map(each) for each in launch.parameters if len(each) == 128]


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_parameters_reach_the_kernel(mock, monkeypatch, arch):
    monkeypatch.setenv("TILEWRIGHT_ARCH", arch)
    for _ in range(2):
        ct.launch(5, (4,), add, (*(Foreign(n << 32, (1000,), (4,)) for n in (1, 2, 3)), 256))
    slow, fast = mock.launches
    assert slow == fast and mock.images[slow.image].is_ptx == (arch == "sm_80")
    assert b"".join(slow.parameters[:9]) == b"".join(struct.pack("<Qii", n << 32, 1000, 1) for n in (1, 2, 3))


def test_arrays_that_tma_cannot_take_get_code_without_it(mock):
    b, out = matrix(2, 512, 256), matrix(3, 256, 256)
    for a in matrix(1, 256, 512), matrix(1, 256, 512), matrix(1, 256, 0, stride=512), matrix(1, 256, 512):
        ct.launch(5, (2, 2), matmul, (a, b, out))
    slow, fast, plain, again = mock.launches
    assert slow == fast == again and {1 << 32, 2 << 32} <= {address for address, *_ in maps(slow)}
    assert plain.image != slow.image and not maps(plain)


def test_a_tall_grid_runs_along_x(mock):
    ct.launch(5, (2, 70000, 3), number_blocks, (Foreign(1 << 32, (3, 70000, 2), None, "<i4"),))
    (launch,) = mock.launches
    assert launch.grid == (420000, 1, 1) and b"".join(launch.parameters[-3:]) == struct.pack("3i", 2, 70000, 3)


def test_a_list_under_graph_capture(mock):
    mock.set(capturing=5)
    ct.launch(5, (1,), sum_list, ([Foreign(n << 32, (64,), (4,)) for n in (1, 2)], Foreign(3 << 32, (64,), (4,))))
    table, length = struct.unpack("<Qi", b"".join(mock.launches[0].parameters[:2]))
    assert struct.unpack("6q", mock.read(table, 24 * length)) == (1 << 32, 64, 1, 2 << 32, 64, 1)


def test_plainer_code_replaces_what_ptxas_refuses(mock, monkeypatch):
    def picky(source, target):
        if "wgmma" in source:
            raise TileCompilerExecutionError("NVRTC could not compile the kernel:\nptxas fatal : no registers")
        return real(source, target)

    real = nvrtc.compile
    monkeypatch.setattr(compiler.nvrtc, "compile", picky)
    with pytest.warns(RuntimeWarning, match="without wgmma.*no registers"):
        report = ct.explain(matmul, [matrix(n, 256, 256) for n in (1, 2, 3)])
    assert "mma.sync" in report.ptx and "no registers" in str(report)


def write_log(launch):
    """As block 0 of a kernel without loops might: stretches of 6,000 and 2,000 cycles, in 8 us of the launch's 20."""
    address, count = struct.unpack("<Qi", b"".join(launch.parameters[-5:-3]))
    log, start = (ctypes.c_uint64 * count).from_address(address), (1 << 32) - 1000
    log[0] = 520_000
    column = [500_000, start, 1 << 32 | 5000, END << 32 | 7000, 508_000]
    for row, record in enumerate(column):
        log[HEAD_RECORDS + row * 128] = record


def test_a_profile_leaves_the_kernels_own_code_its_warm_path_and_the_disk_cache_alone(mock):
    args, allocations = (*(Foreign(n << 32, (1024,), (4,)) for n in (1, 2, 3)), 256), mock.get("live_allocations")
    ct.launch(5, (4,), add, args)
    stored = set(settings.current().cache_dir.rglob("*"))
    with ct.profile() as result:
        for _ in range(2):
            ct.launch(5, (4,), add, args, programmatic_dependent_launch=True)
        write_log(mock.launches[-1])
        mock.set(capturing=5)
        ct.launch(5, (4,), add, args)
        mock.set(capturing=0)
    assert fastpath.launch(5, (4,), add, args, False) and mock.get("live_allocations") == allocations
    assert stored and set(settings.current().cache_dir.rglob("*")) == stored
    before, first, second, captured, after = mock.launches
    assert before == captured == after and first == second and first.image != before.image and not first.attributes

    (kernel,) = result.kernels
    assert (kernel.launches, kernel.microseconds, kernel._megahertz) == (2, 20, 1000)
    assert [(line.activity, line.share) for line in kernel.lines] == [("load", 0.75), ("store", 0.25)]
    assert kernel.work.bytes == 3 * 4096 and kernel.share_of_peak_bytes == pytest.approx(12288 / 20e-6 / 3.247e12, 1e-3)
    assert "20.0 us on the" in str(result) and "add ran once without a profile: it is being captured" in str(result)


def test_a_profile_takes_the_variant_that_a_launch_would(mock):
    with pytest.raises(ZeroDivisionError), ct.profile():
        for a in matrix(1, 256, 512), matrix(1, 256, 0, stride=512):
            ct.launch(5, (2, 2), matmul, (a, matrix(2, 512, 256), matrix(3, 256, 256)))
        ct.launch(5, (2, 70000, 3), number_blocks, (Foreign(1 << 32, (3, 70000, 2), None, "<i4"),))
        raise ZeroDivisionError
    with_tma, without, tall = mock.launches
    assert maps(with_tma) and not maps(without)
    assert tall.grid == (420000, 1, 1) and b"".join(tall.parameters[-8:-5]) == struct.pack("3i", 2, 70000, 3)

"""Where the probes go, on the text of the GPU IR."""

import numpy as np
from gpu.ir_text import HOPPER, Result, tile_ir
from profiler import planted

import tilewright as ct
from tilewright.gpu.compile import lower
from tilewright.gpu.ir.text import parse_module
from tilewright.gpu.options import Context
from tilewright.gpu.passes.insert_probes import Manner, insert_probes
from tilewright.gpu.verify import verify


def probed(kernel, *args, **manner):
    """The module, and for each stretch its causes as (activity, line within the kernel)."""
    module = lower(tile_ir(kernel, args), HOPPER).module
    probes, first = insert_probes(module, Manner(**manner)), kernel.__wrapped__.__code__.co_firstlineno + 1
    result = Result(module, Context(HOPPER))
    verify(parse_module(result.text))
    return result, [{(str(activity), loc.line - first) for loc, activity in each} for each in probes.stretches]


def vectors(count):
    return np.zeros((count, 8192), np.float32)


def test_a_matmul_loop_has_a_probe_for_its_wait_and_one_for_its_wgmma():
    result, _ = probed(planted.matmul_with_a_heavy_epilogue, *np.zeros((3, 256, 256), np.float16))
    lines = [line.split(" = ")[-1].split()[0] for line in result.text.splitlines() if " g." in line]
    start = lines.index("g.wait") - 1
    loop = [each for each in lines[start : lines.index("g.release") + 1] if each != "g.slot"]
    assert loop == ["g.probe", "g.wait", "g.probe", "g.wgmma", "g.wgmma_wait", "g.release"]
    assert result.count("g.start_recording") == result.count("g.stop_recording") == 2


def test_loads_that_are_issued_together_are_not_parted():
    @ct.kernel
    def kernel(x, y, out):
        first = ct.load(x, 0, 1024) + 2
        second = ct.load(y, 0, 1024)
        ct.store(out, 0, first + second)

    result, stretches = probed(kernel, *vectors(3))
    assert stretches == [{("load", 1), ("arithmetic", 1), ("load", 2)}, {("store", 3)}]
    assert result.has_in_order("g.start_recording\ng.load\ng.load\ng.await_load\ng.await_load\ng.probe\ng.store")


def test_a_load_that_needs_another_is_timed_by_itself():
    @ct.kernel
    def kernel(x, indices, out):
        at = ct.load(indices, 0, 128)
        found = ct.gather(x, at)
        ct.store(out, 0, found)

    x, out = vectors(2)
    assert probed(kernel, x, np.zeros(128, np.int32), out)[1] == [{("load", 1)}, {("load", 2)}, {("store", 3)}]


def test_a_load_is_awaited_at_its_first_use_and_a_short_loop_is_timed_from_outside():
    @ct.kernel
    def kernel(x, out, n):
        tile, value = ct.load(x, 0, 128), 1.0
        for _ in range(n):
            value = value * 0.5 + 1
        ct.store(out, 0, tile * value)

    result, stretches = probed(kernel, *vectors(2), 5)
    assert stretches == [{("load", 1)}, {("arithmetic", 2), ("arithmetic", 3)}, {("load", 1)}, {("store", 4)}]
    assert result.has_in_order("g.load\ng.probe\nfor \nyield\ng.probe\ng.await_load\ng.probe\ng.store")


def test_arithmetic_is_cut_between_long_lines_only():
    @ct.kernel
    def kernel(x, out):
        tile = ct.sin(ct.load(x, 0, 4096))
        tile = tile + 1
        tile = ct.log(tile)
        ct.store(out, 0, tile)

    assert probed(kernel, *vectors(2))[1][1:3] == [{("arithmetic", 1), ("arithmetic", 2)}, {("arithmetic", 3)}]
    result, (only,) = probed(kernel, *vectors(2), is_coarse=True, has_plain_copy=False)
    assert {("load", 1), ("arithmetic", 3), ("store", 4)} < only
    assert result.count("g.await_load") == result.count("g.sampled") == 0


def test_tiles_that_are_loaded_ahead_are_awaited_after_the_work_beside_them():
    @ct.kernel
    def kernel(x, out):
        h = ct.zeros(128, ct.float32)
        for t in range(x.shape[0] // 128):
            h = h * 0.5 + ct.load(x, t, 128)
            ct.store(out, t, h)

    result, stretches = probed(kernel, *vectors(2))
    assert result.has_in_order("for \nif \ng.load\nif \ng.store\ng.await_load\nfor ")
    assert "g.await_load" not in result.text[: result.text.index("g.store")] and {("load", 3)} in stretches

"""The passes that say who does what and where each tile lies, each alone on the text that the ones before it leave."""

import re
from itertools import permutations

import numpy as np
import pytest
from gpu import test_optimisations as cases
from gpu import test_workloads as workloads
from gpu.ir_text import run_pass, text_before
from gpu.running import empty

import tilewright as ct
from tilewright.core.target import Target
from tilewright.gpu.config import Schedule
from tilewright.gpu.passes.assign_layouts import assign_layouts
from tilewright.gpu.passes.budget import budget
from tilewright.gpu.passes.check_absent_warps import NeedsFourthWarpgroup, check_absent_warps
from tilewright.gpu.passes.choose_schedule import choose_schedule
from tilewright.gpu.passes.configure import configure
from tilewright.gpu.passes.defer_reductions import defer_reductions
from tilewright.gpu.passes.partition_warps import partition_warps
from tilewright.gpu.passes.pipeline_loads import pipeline_loads
from tilewright.gpu.passes.prefetch import prefetch
from tilewright.gpu.passes.read_in_place import read_in_place
from tilewright.gpu.passes.report_hints import report_hints
from tilewright.gpu.passes.schedule_blocks import schedule_blocks
from tilewright.gpu.passes.select_mma import select_mma
from tilewright.gpu.passes.select_stores import select_stores
from tilewright.gpu.passes.widen_atomics import widen_atomics
from tilewright.layout import linear
from tilewright.layout.shared import SharedLayout, cycles

f32, f64 = np.float32, np.float64


def alone(a_pass, workload, arch=90, **more):
    kernel, _, args, *_ = workload
    return run_pass(a_pass, text_before(a_pass, kernel, args, Target(arch)), **more)


def matmul(tm=128, tn=256, **more):
    return workloads.matmul(tm, tn, **more)


def attention(causal=False, d=128, tm=128, tn=128):
    return workloads.attention(d, tm, tn, causal, length=128)


@pytest.mark.parametrize(
    ("workload", "arch", "chosen"),
    [
        (matmul, 90, {"warps": 8, "wgmma": True, "pipelined": True}),
        (lambda: matmul(64, 64), 90, {"warps": 4, "wgmma": True, "pipelined": True}),
        (lambda: matmul(64, 64), 80, {"warps": 4, "wgmma": False, "pipelined": True}),
        (lambda: matmul(64, 64, dtype=np.float16), 75, {"warps": 4, "wgmma": False, "pipelined": False}),
        (workloads.add, 90, {"warps": 4, "pipelined": False, "tile_blocks": 1}),
        (lambda: workloads.softmax(131000, 1, 131072, rows=1), 90, {"tile_blocks": 8}),
    ],
)
def test_configure(workload, arch, chosen):
    config = alone(configure, workload(), arch).module.config
    assert {name: getattr(config, name) for name in chosen} == chosen


@pytest.mark.parametrize(
    ("workload", "schedule", "paired", "reason"),
    [
        (attention, Schedule.PERSISTENT, False, "persistent"),
        (lambda: matmul(k=200), Schedule.PERSISTENT, True, "multicast"),
        (lambda: matmul(32, 32, k=200), Schedule.PERSISTENT, False, "no multicast: threads read a stage"),
        (lambda: attention(causal=True), Schedule.LONGEST_FIRST, False, "more iterations start first"),
        (workloads.add, Schedule.HARDWARE, False, ""),
    ],
)
def test_choose_schedule(workload, schedule, paired, reason):
    result = alone(choose_schedule, workload())
    assert (result.module.config.schedule, result.module.config.paired) == (schedule, paired)
    assert reason in result.report


@ct.kernel
def scale_rows(x, out):
    for i in range(ct.bid(0), x.shape[0], ct.num_blocks(0)):
        ct.store(out, (i, 0), 2 * ct.load(x, (i, 0), (1, 4096)))


def test_prefetch_asks_for_the_next_iterations_tile_if_there_is_one():
    result = alone(prefetch, (scale_rows, None, (empty(8, 4096), empty(8, 4096))))
    assert result.has_in_order("g.load\nmap add [%i,\nmap lt\nif\ng.tile_at\ng.prefetch")


@pytest.mark.parametrize(
    ("workload", "instruction", "reason"),
    [
        (matmul, "wgmma shape=[1, 128, 256, 64] instruction=[64, 256, 16]", ""),
        (lambda: matmul(64, 64, dtype=f64), "instruction=[16, 8, 8]", "no wgmma: it does not take float64"),
    ],
)
def test_select_mma(workload, instruction, reason):
    result = alone(select_mma, workload())
    assert instruction in result.text and reason in result.report


@pytest.mark.parametrize(
    ("arch", "k", "fill"), [(90, 208, "g.tma_load"), (80, 208, "g.async_copy"), (90, 201, "g.shared_store")]
)
def test_pipeline_loads_takes_the_fastest_route_that_the_rows_allow(arch, k, fill):
    result = alone(pipeline_loads, matmul(64, 64, k=k), arch)
    assert result.has_in_order(f"g.pipeline\nfor\ng.acquire\n{fill}\ng.commit\ng.wait\ng.shared_load\n= mma")


def test_operands_that_are_needed_at_different_times_get_their_own_pipelines():
    assert alone(pipeline_loads, attention()).count("g.pipeline") == 3


def test_the_odd_block_of_a_pair_stores_nothing():
    result = alone(schedule_blocks, matmul(k=200))
    assert result.has_in_order("g.for_each_block persistent\ng.has_own_block\ng.store … when=")


def test_the_producer_keeps_only_what_its_loads_need():
    consumer, producer = alone(partition_warps, attention()).module.partitions
    kept = [{op.mnemonic for op in partition.walk()} for partition in (consumer, producer)]
    assert producer.threads == 1 and {"g.acquire", "g.tma_load", "g.commit", "for"} <= kept[1]
    assert kept[1].isdisjoint({"g.wait", "g.mma", "g.reduce", "g.store"}) and "g.tma_load" not in kept[0]


def test_a_transposed_operand_is_read_in_place():
    result = alone(read_in_place, attention())
    assert result.count("g.shared_load") == 0 and result.count("permute") == 0


def test_a_transposition_is_one_conversion_and_weights_stay_in_registers():
    assert "$layout" in alone(assign_layouts, workloads.transpose()).text
    chained = alone(assign_layouts, attention())
    assert chained.count("g.to_shared") == 0 and chained.has_in_order("g.mma\ng.reduce\ng.mma")


@pytest.mark.parametrize(
    ("workload", "stages", "occupancy", "registers"),
    [(matmul, [4], 1, [232, 40]), (lambda: matmul(64, 64), [3], 3, [136, 24]), (attention, [2, 2, 2], 1, [232, 40])],
)
def test_budget(workload, stages, occupancy, registers):
    module = alone(budget, workload()).module
    assert [pipeline.stages for pipeline in module.pipelines] == stages and module.config.occupancy == occupancy
    assert [partition.registers for partition in module.partitions] == registers


def test_budget_says_what_it_gives_up_and_blames_nobody():
    report = alone(budget, attention(True, 128, 64, 128)).report
    assert "a second block fits" in report and "switched off" not in report


def test_float64_takes_two_k_tiles_at_a_time_and_loads_its_fragments_without_bank_conflicts():
    module = alone(select_mma, matmul(128, 128, dtype=f64)).module
    deep, rest = (op for op in module.body.walk() if op.mnemonic == "g.mma")
    assert (deep.a.shape[-1], rest.a.shape[-1]) == (32, 16)
    for name, tile in (("a", deep.a), ("b", deep.b)):
        layout = deep.tiling.layout(name, whole=False)
        for inner, outer in permutations(linear.axis_bits(tile.shape)):
            assert cycles(layout, SharedLayout.panels(inner, outer, 8), matrices=True) == 3 * layout.count


def test_select_stores():
    assert alone(select_stores, matmul()).has_in_order("g.tma_store\ng.drain_stores")
    kernel, grid, (a, b, out, *tiles), *_ = matmul()
    ragged = alone(select_stores, (kernel, grid, (a, b, out[:, :-1], *tiles)))
    assert ragged.has_in_order("g.convert_layout\ng.store") and "past the end of a row" in ragged.report


@pytest.mark.parametrize(
    ("hints", "reason"),
    [
        ({"occupancy": 4}, "occupancy=4 is not followed: threads, registers and shared memory leave room for 1"),
        ({"num_ctas": 8}, "num_ctas=8 is not followed: the kernel runs in clusters of 2"),
        ({"opt_level": 1}, "opt_level=1 is not followed"),
    ],
)
def test_a_hint_that_is_not_followed_is_reported(hints, reason):
    assert reason in alone(report_hints, matmul(**hints)).report


def test_a_hint_of_one_block_gives_a_lone_warpgroup_all_the_stages():
    module = alone(budget, matmul(64, 64, occupancy=1)).module
    assert module.config.occupancy == 1 and module.pipelines[0].stages == 8


def test_hints_that_are_followed_are_not_reported():
    assert alone(report_hints, matmul(occupancy=1, num_ctas=2, num_worker_warps=8)).report == ""


def test_widen_atomics():
    tiled = alone(widen_atomics, cases.split_matmul())
    assert tiled.count("g.elements_at") == 0 and tiled.count("g.atomic") == 1
    assert alone(widen_atomics, cases.added_rows()).has_in_order("g.atomic…vector=[1, 2]")


def test_defer_reductions():
    assert alone(defer_reductions, cases.column_sums()).has_in_order("""
        f32[8x64] … = for
        f32[8x64] … = map add [%partial
        yield
        f32[1x64] … = g.reduce
        g.store
    """)


def test_check_absent_warps():
    kernel, _, args, *_ = matmul(192, 64)
    text = text_before(check_absent_warps, kernel, args)
    assert run_pass(check_absent_warps, text).text == text
    with pytest.raises(NeedsFourthWarpgroup):
        run_pass(check_absent_warps, re.sub(r" sides=\[192, 64\]", "", text))

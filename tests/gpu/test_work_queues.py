"""A block that takes its tiles from a counter keeps its pipeline. The producer makes the atomic, if that may move."""

import numpy as np
import pytest
from gpu.ir_text import HOPPER as TARGET
from gpu.ir_text import tile_ir
from gpu.running import PLACES, empty, normal, run

import tilewright as ct
from tilewright.gpu.compile import lower, texts_after_each_pass

RELAXED = ct.MemoryOrder.RELAXED


@ct.kernel
def queue(a, b, out, counter, order: ct.Constant, then: ct.Constant):
    tile = ct.atomic_add(counter, 0, 1, memory_order=order)
    while tile < a.shape[0] // 64:
        acc = ct.zeros((64, 64), ct.float32)
        for k in range(a.shape[1] // 64):
            acc = ct.mma(ct.load(a, (tile, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), acc)
        ct.store(out, (tile, 0), acc)
        if then == "release":
            ct.atomic_add(out, (0, 0), 0.0, memory_order=ct.MemoryOrder.RELEASE)
        if then == "count":
            ct.atomic_add(counter, 1, 1, memory_order=RELAXED)
        step = ct.min(ct.abs(acc) * 0 + 1).astype(ct.int32) if then == "compute" else 1
        tile = ct.atomic_add(counter, 0, step, memory_order=order)


def arguments(order=RELAXED, then=""):
    return normal(320, 128), normal(128, 64), empty(320, 64, dtype=np.float32), np.zeros(2, np.int32), order, then


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("then", ["", "compute"])
def test_each_tile_is_taken_once(place, then):
    a, b, out, counter, *_ = args = arguments(then=then)
    run(place, queue, (2,), args)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)
    assert counter[0] == 5 + 2


def test_the_producer_alone_makes_the_atomics():
    *_, last = texts_after_each_pass(tile_ir(queue, arguments()), TARGET).values()
    consumer, producer = last.split("g.partition producer")
    assert (consumer.count("g.atomic"), producer.count("g.atomic"), producer.count("g.tma_load")) == (0, 2, 2)


@pytest.mark.parametrize(
    ("order", "then", "reason"),
    [
        (ct.MemoryOrder.ACQ_REL, "", "it is not RELAXED"),
        (RELAXED, "release", "the kernel acquires or releases"),
        (RELAXED, "count", "other accesses to the same memory"),
        (RELAXED, "compute", "the producer waits for this"),
    ],
)
def test_an_atomic_that_cannot_move_says_why(order, then, reason):
    lowered = lower(tile_ir(queue, arguments(order, then)), TARGET)
    consumer, producer = ({op.mnemonic for op in each.walk()} for each in lowered.module.partitions)
    assert {"g.atomic", "g.send"} <= consumer and "g.atomic" not in producer
    assert any(reason in decision.text for decision in lowered.kernel.decisions)


@ct.kernel
def meet_after_each_tile(a, b, out, counter, arrived):
    while (tile := ct.atomic_add(counter, 0, 1, memory_order=RELAXED)) < 2:
        acc = ct.mma(ct.load(a, (tile, 0), (64, 64)), ct.load(b, (0, 0), (64, 64)), ct.zeros((64, 64), ct.float32))
        ct.store(out, (tile, 0), acc)
        ct.atomic_add(arrived, 0, 1, memory_order=RELAXED)
        while ct.atomic_add(arrived, 0, 0, memory_order=RELAXED) < 2:
            pass


def test_a_block_that_waits_takes_no_tile_that_it_may_be_waiting_for():
    a, b, out, counters = normal(128, 64), normal(64, 64), empty(128, 64, dtype=np.float32), np.zeros((2, 1), np.int32)
    run("sim sm_90", meet_after_each_tile, (2,), (a, b, out, *counters))
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)

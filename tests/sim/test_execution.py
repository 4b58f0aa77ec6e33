"""Registers, control flow, memory and the order of blocks."""

import numpy as np
import pytest
from sim.threads import GLOBAL, SHARED, Threads, reported

from tilewright.backends.sim.outside import c_format
from tilewright.backends.sim.program import rules
from tilewright.core.dtypes import bool_, float32, float64, int32, uint8, uint32
from tilewright.core.errors import TileAssertionError, TileUnsupportedFeatureError
from tilewright.core.modes import MemoryOrder, MemoryScope
from tilewright.ir import arith, control
from tilewright.ir.nodes import OPERATIONS
from tilewright.ir.types import Handle
from tilewright.thread import ops, simt

LANES = np.arange(32)


def zeros(*shape):
    return np.zeros(shape, np.int32)


def test_every_operation_has_a_rule():
    modules = {module.__name__ for module in (ops, simt, arith, control)}
    assert {cls for cls in OPERATIONS.values() if cls.__module__ in modules} - {control.Yield} == set(rules.table)


def test_masked_vector_loads_and_stores_over_a_grid():
    x, out = np.arange(300, dtype=np.float32), np.zeros(384, np.float32)
    k = Threads(x, out, threads=48)
    index = k.sum((k.special("ctaid.x"), 192), (k.tid, 4))
    values = k.load(k.element(0, index), float32, 4, when=k.apply("lt", index, 300), fill=k.constant(-1, float32))
    k.store(k.element(1, index), k.apply("mul", values, 2), 4)
    k.run(2)
    assert out.tolist() == [*(2 * x), *[-2] * 84]


def test_registers_are_renamed_and_reinterpreted():
    out = np.zeros((32, 2), np.uint32)
    k = Threads(out)
    row = k.cast(k.sum(k.tid, k.iota(4, 64)), uint8)
    joined = k.value(
        ops.Concat((k.value(ops.Pick(row, 3, (2, 1)), uint8, (4,)), k.constant(7, uint8, (4,)))), uint8, (8,)
    )
    k.give(0, k.bitcast(joined, uint32))
    k.run()
    assert out.view(np.uint8).tolist() == [[lane + 192, lane + 64, lane + 128, lane, 7, 7, 7, 7] for lane in LANES]


def test_lanes_diverge_in_branches_and_loops():
    out = zeros(32)
    k = Threads(out)

    def collatz(n, steps):
        odd = k.equals(k.bits(n, 0, 1), 1)
        (n,) = k.if_(odd, lambda: [k.sum((n, 3), 1)], lambda: [k.apply("shr", n, 1)])
        return k.apply("ne", n, 1), n, k.sum(steps, 1)

    _, steps = k.loop([k.sum(k.tid, 2), k.int(0)], collatz)
    (total,) = k.for_(k.tid, k.int(20), k.int(3), [steps], lambda i, total: [k.sum(total, (i, 1000))])
    k.give(0, total)
    k.run()

    def count(n):
        return 0 if n == 1 else 1 + count(3 * n + 1 if n % 2 else n // 2)

    assert out.tolist() == [count(lane + 2) + 1000 * sum(range(lane, 20, 3)) for lane in range(32)]


def test_variables_are_indexed_by_lane_and_start_poisoned():
    out = zeros(32, 4)
    k = Threads(out)
    (variable,) = k.emit(ops.Variable(), Handle(int32, (4,)))
    k.emit(ops.Set(variable, k.tid, k.bits(k.tid, 0, 1)))
    own = k.value(ops.Get(variable, k.bits(k.tid, 0, 1)), int32)
    k.when(k.apply("lt", k.tid, 8), lambda: k.emit(ops.Set(variable, own, k.int(2))))
    k.give(0, k.value(ops.Get(variable), int32, (4,)))
    k.run()
    assert out[[4, 9]].tolist() == [[4, -1, 4, -1], [-1, 9, -1, -1]]


def test_an_index_outside_a_variable_is_reported():
    k = Threads()
    (variable,) = k.emit(ops.Variable(), Handle(int32, (4,)))
    k.value(ops.Get(variable, k.tid), int32)
    with reported("element 31 of a variable that has 4", "ops.Get"):
        k.run()


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("bfly", LANES ^ 5),
        ("idx", LANES * 0 + 5),
        ("up", np.where(LANES < 5, LANES, LANES - 5)),
        ("down", np.where(LANES > 26, LANES, LANES + 5)),
    ],
)
def test_shuffles(mode, expected):
    out = zeros(32)
    k = Threads(out)
    k.give(0, k.value(ops.Shuffle(mode, k.tid, k.int(5)), int32))
    k.run()
    assert (out == expected).all()


def test_each_element_may_be_shuffled_from_its_own_lane():
    out = zeros(32, 2)
    k = Threads(out)
    k.give(0, k.value(ops.Shuffle("bfly", k.tid, k.iota(2, 4)), int32, (2,)))
    k.run()
    assert (out == LANES[:, None] ^ [0, 4]).all()


@pytest.mark.parametrize("space", [GLOBAL, SHARED])
def test_atomics_on_one_address_take_turns(space):
    counts, tickets = zeros(4), zeros(64)
    k = Threads(counts, tickets, threads=64)
    bucket = k.bits(k.tid, 0, 2)
    address = k.element(0, bucket) if space is GLOBAL else k.shared((bucket, 4))
    k.store(address, k.int(0))
    k.barrier()
    k.give(1, k.value(ops.Atomic("add", space, address, k.int(1)), int32))
    k.barrier()
    k.store(k.element(0, bucket), k.load(address), when=k.equals(k.int(space is SHARED), 1))
    k.run()
    assert counts.tolist() == [16] * 4
    assert (np.sort(tickets.reshape(16, 4), 0) == np.arange(16)[:, None]).all()


def test_compare_and_swap_gives_expected_where_it_is_masked_off():
    cell, olds = zeros(1), zeros(32)
    k = Threads(cell, olds)
    swap = ops.Atomic("cas", GLOBAL, k.element(0), k.sum(k.tid, 100), k.bits(k.tid, 1, 4), k.apply("lt", k.tid, 3))
    k.give(1, k.value(swap, int32))
    k.run()
    assert (cell[0], olds[:5].tolist()) == (100, [0, 100, 100, 1, 2])


def chain(waits_for):
    """Each block but the last waits for a flag, then raises its own."""
    flags = zeros(9)
    flags[8] = 1
    k = Threads(flags, threads=64)
    block, scope = k.special("ctaid.x"), MemoryScope.DEVICE

    def poll():
        flag = k.load(k.element(0, block, waits_for), order=MemoryOrder.ACQUIRE, scope=scope)
        return [k.equals(flag, 0)]

    k.loop([], poll)
    k.store(k.element(0, block), k.int(1), order=MemoryOrder.RELEASE, scope=scope)
    k.run(8)
    return flags


def test_blocks_that_wait_for_later_blocks_finish():
    assert chain(waits_for=1).all()


def test_a_spin_that_nothing_can_end_is_a_deadlock():
    with reported(r"(?s)deadlock.*warps \[0, 1\] of block \(7, 0, 0\) are repeating a loop", "k.loop"):
        chain(waits_for=0)


def test_a_grid_barrier_orders_blocks():
    values, out = zeros(5), zeros(5)
    k = Threads(values, out, threads=64, cooperative=True)
    block = k.special("ctaid.x")
    k.store(k.element(0, block), k.sum(block, 1))
    k.emit(ops.GridSync())
    k.store(k.element(1, block), k.load(k.element(0, 4, (block, -1))))
    k.run(5)
    assert out.tolist() == [5, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("offset", "pattern"),
    [(1024, "out of bounds: 8 bytes at shared offset 1024"), (-8, "shared offset -8"), (4, "misaligned")],
)
def test_bad_shared_addresses(offset, pattern):
    k = Threads()
    k.load(k.shared(offset), width=2)
    with reported(rf"(?s){pattern}.*warp 0 of block \(0, 0, 0\), at: %\d+: i32\[2\] = t.load", "k.load"):
        k.run()


def test_bad_global_addresses_do_not_crash_the_process():
    k = Threads(zeros(1))
    k.load(k.apply("and", k.element(0), 0xFF0))
    with reported("out of bounds: 4 bytes at global address", "k.load"):
        k.run()
    k = Threads(zeros(8))
    k.load(k.element(0, 1), width=2)
    with reported("misaligned access: global", "k.load"):
        k.run()


def test_a_load_of_some_bytes_reads_and_checks_only_those():
    def load(needed):
        out = zeros(32)
        k = Threads(np.full(1, 0x04030201, np.int32), out)
        words = k.load(k.element(0), width=2, needed=k.int(needed))
        k.give(1, k.value(ops.Pick(words, 0, ()), int32))
        k.run()
        return int(out[0])

    assert load(0b0110) & 0xFFFFFFFF == 0xFF0302FF
    with reported("needs none of its bytes"):
        load(0)


def test_shared_memory_starts_poisoned():
    out = np.zeros(32, np.float32)
    k = Threads(out)
    k.give(0, k.load(k.shared((k.tid, 4)), float32))
    k.run()
    assert np.isnan(out).all()


def test_printing_and_failing(capsys):
    k = Threads()
    message = ops.Printf("%d: %5.2f%%\n", (k.tid, k.cast(k.tid, float64)))
    k.when(k.apply("lt", k.tid, 2), lambda: k.emit(message))
    k.when(k.equals(k.tid, 40), lambda: k.emit(ops.Fail("unreachable")))
    k.when(k.value(ops.Elect(), bool_), lambda: k.emit(ops.Fail("too small")))
    with pytest.raises(TileAssertionError, match="too small"):
        k.run()
    assert capsys.readouterr().out == "0:  0.00%\n1:  1.00%\n"


def test_printf_wraps_integers_as_c_does():
    assert c_format("%u %llx %lld %+04i %a", [-1, -1, 2**64 - 2, 7, 1.5]) == f"4294967295 {'f' * 16} -2 +007 0x1.8p+0"


@pytest.mark.parametrize(
    ("arch", "op"),
    [
        (75, ops.AsyncCommit()),
        (80, ops.WgmmaCommit()),
        (89, ops.ClusterSync()),
        (120, ops.WgmmaCommit()),
        (90, ops.Fence("proxy.sync")),
    ],
)
def test_what_a_target_lacks_is_refused(arch, op):
    k = Threads(arch=arch)
    k.emit(op)
    with pytest.raises(TileUnsupportedFeatureError, match=f"sm_{arch} has no"):
        k.run()

"""What the simulator knows when it is given a tile kernel: its arguments' memory, and its scatters."""

import numpy as np
import pytest
from gpu import test_workloads as workloads
from sim.threads import reported

import tilewright as ct
from tilewright.backends.cuda import compiler
from tilewright.gpu import compile as lowering
from tilewright.runtime.launch import prepare


def launch(kernel, *args, blocks=1):
    with ct.backend("sim"):
        ct.launch(None, (blocks,), kernel, args)


@ct.kernel
def unchecked_gather(x, out, shift: int):
    ct.store(out, (0,), ct.gather(x, ct.arange(64, dtype=ct.int32) + shift, check_bounds=False))


def test_accesses_are_held_to_the_arguments():
    parent, out = np.arange(256, dtype=np.float32), np.zeros(64, np.float32)
    launch(unchecked_gather, parent[64:129], out, 1)
    assert (out == parent[65:129]).all()
    with reported(r"out of bounds: .*byte 260 of `x`, which spans 260", "ct.gather"):
        launch(unchecked_gather, parent[64:129], out, 2)
    with reported("byte -4 of `x`", "ct.gather"):
        launch(unchecked_gather, parent[64:129], out, -1)


@ct.kernel
def add_all(arrays, out):
    total = ct.zeros((64,), ct.float32)
    for number in range(len(arrays)):
        total += ct.load(arrays[number], (0,), (64,))
    ct.store(out, (0,), total)


def test_the_arrays_of_a_list_are_arguments_too():
    arrays, out = [np.full(64, number, np.float32) for number in (1, 2, 3)], np.zeros(64, np.float32)
    launch(add_all, arrays, out)
    assert (out == 6).all()


@ct.kernel
def collide(out):
    index = ct.arange(1024, dtype=ct.int32)
    ct.scatter(out, index % 3, index)


def test_any_write_of_a_scatter_may_win():
    out = np.full(3, -1, np.int32)
    launch(collide, out)
    assert (out >= 0).all() and (out % 3 == [0, 1, 2]).all()


@ct.kernel
def count_down(turn, order):
    """The last block goes first."""
    place = ct.num_blocks(0) - 1 - ct.bid(0)
    while ct.atomic_add(turn, 0, 0) != place:
        pass
    ct.scatter(order, place, ct.bid(0))
    ct.atomic_add(turn, 0, 1)


def test_blocks_that_wait_for_later_ones_finish():
    turn, order = np.zeros(1, np.int32), np.zeros(6, np.int32)
    launch(count_down, turn, order, blocks=6)
    assert order.tolist() == [5, 4, 3, 2, 1, 0]
    with reported("(?s)deadlock.*repeating a loop", "while"):
        launch(count_down, turn, order, blocks=6)


@ct.kernel
def matmul(a, b, out):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(ct.num_tiles(a, 1, (64, 64))):
        left = ct.load(a, (ct.bid(0), k), (64, 64), padding_mode=ct.PaddingMode.ZERO)
        acc = ct.mma(left, ct.load(b, (k, 0), (64, 64), padding_mode=ct.PaddingMode.ZERO), acc)
    ct.store(out, (ct.bid(0), 0), acc)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("rows", ["dense", "reversed"])
def test_a_pipelined_matmul_runs_clean_on_several_schedules(arch, rows, monkeypatch):
    """TMA cannot step backwards, so reversed rows take the plain path."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((304, 336), (336, 64)))
    a = a[::-1] if rows == "reversed" else a
    monkeypatch.setenv("TILEWRIGHT_ARCH", arch)
    for seed in "01":
        monkeypatch.setenv("TILEWRIGHT_SIM_SEED", seed)
        launch(matmul, a, b, out := np.zeros((304, 64), np.float32), blocks=5)
        assert (out == a.astype(np.float32) @ b.astype(np.float32)).all()


@pytest.mark.parametrize("spills", [False, True])
def test_it_runs_the_lowering_that_is_chosen_after_a_spill(spills, monkeypatch):
    def is_halved(kernel):
        return any("runs in 2 parts" in decision.text for decision in kernel.decisions)

    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_90")
    monkeypatch.setattr(lowering, "NEAR_THE_LIMIT", 0)
    monkeypatch.setattr(compiler, "spilled", lambda stages: 1000 * (spills and not is_halved(stages.kernel)))
    kernel, grid, args, *_ = workloads.matmul(128, 128, k=64)
    with ct.backend("sim"):
        prepared = prepare(None, grid, ct.kernel(kernel._pyfunc), args)  # a new kernel has no code yet
    assert is_halved(prepared.compiled.executable.simulation.kernel) == spills

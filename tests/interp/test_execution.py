"""What the conformance cases leave open: waiting, printing, and errors at run time."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as ct
from tilewright.backends.interp.execution import control
from tilewright.backends.interp.operations import rules
from tilewright.ir.nodes import OPERATIONS


@pytest.fixture(autouse=True)
def interpreter():
    with ct.backend("interp"):
        yield


def test_every_operation_has_a_rule():
    packages = ("tilewright.ir.", "tilewright.tile.")
    declared = {name for name, cls in OPERATIONS.items() if cls.__module__.startswith(packages)}
    refused = ("per_element", "per_block")
    assert declared - {cls.mnemonic for cls in rules.table | control.table} == {"constant", "yield", *refused}


def test_each_block_waits_for_the_next():
    @ct.kernel
    def kernel(chain):
        while (after := ct.atomic_add(chain, ct.bid(0) + 1, 0)) == 0:
            pass
        ct.atomic_xchg(chain, ct.bid(0), after + 1)

    chain = np.array([0] * 20 + [1], np.int32)
    ct.launch(None, (20,), kernel, (chain,))
    assert chain.tolist() == list(range(21, 0, -1))


def test_a_wait_that_keeps_writing_lets_others_run():
    @ct.kernel
    def kernel(state):
        ct.atomic_add(state, 0, 1)
        while ct.atomic_add(state, 0, 0) < ct.num_blocks(0):
            ct.atomic_add(state, 1, 1)

    state = np.zeros(2, np.int32)
    ct.launch(None, (4,), kernel, (state,))
    assert state[0] == 4 and state[1] > 0


def test_grid_barriers_in_a_loop():
    @ct.kernel
    def kernel(x, rounds):
        for _ in range(rounds):
            value = ct.load(x, (ct.bid(0) + 1) % 5, ())
            ct.grid_barrier()
            ct.store(x, ct.bid(0), value)
            ct.grid_barrier()

    x = np.arange(5)
    ct.launch(None, (5,), kernel, (x, 3))
    assert x.tolist() == [3, 4, 0, 1, 2]


def test_repeated_atomics_each_see_another_old_value():
    @ct.kernel
    def kernel(counts, out):
        ct.store(out, 0, ct.atomic_add(counts, ct.arange(8, dtype=ct.int32) % 3, 1))

    counts, out = np.zeros(2, np.int32), np.zeros(8, np.int32)
    ct.launch(None, (1,), kernel, (counts, out))
    assert counts.tolist() == [3, 3] and sorted(out[0::3]) == sorted(out[1::3]) == [0, 1, 2]


def test_a_long_sum_keeps_its_precision():
    @ct.kernel
    def kernel(x):
        ct.store(x, 0, ct.sum(ct.load(x, 0, 4096)))

    x = np.ones(4096, ml_dtypes.bfloat16)
    ct.launch(None, (1,), kernel, (x,))
    assert x[0] == 4096


def test_printing(capsys):
    @ct.kernel
    def kernel(x):
        tile = ct.load(x, (0, 0), (2, 2))
        print(f"{tile:.1f} 100% {tile.astype(ct.int32)}")
        ct.printf("%x %5d|\n", ct.bid(0) - 1, ct.num_blocks(0))

    ct.launch(None, (1,), kernel, (np.array([[1, 2.5], [-3, 4]], ml_dtypes.bfloat16),))
    assert capsys.readouterr().out == "[[1.0, 2.5], [-3.0, 4.0]] 100% [[1, 2], [-3, 4]]\nffffffff     1|\n"


def test_a_failed_assertion_names_the_block_the_element_and_the_line():
    @ct.kernel
    def kernel(x):
        ct.assert_(ct.load(x, ct.bid(0), 4) < 6, "too large")

    with pytest.raises(ct.TileAssertionError, match=r"(?s)block \(1, 0, 0\).*\[2\]: too large.*ct.assert_"):
        ct.launch(None, (2,), kernel, (np.arange(8),))


def test_an_unchecked_access_cannot_crash_the_process():
    @ct.kernel
    def kernel(x):
        ct.scatter(x, ct.int64(2**40), 1, check_bounds=False)

    with pytest.raises(ct.TileCheckError, match="outside the memory of x"):
        ct.launch(None, (1,), kernel, (np.arange(8),))

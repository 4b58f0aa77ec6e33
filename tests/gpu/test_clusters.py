"""Rows that are spread over a cluster."""

from functools import partial

import pytest
from gpu.ir_text import run_pass, text_before
from gpu.running import HOPPER
from gpu.test_workloads import check, softmax

from tilewright.gpu.passes.insert_barriers import insert_barriers

long_rows = partial(softmax, 65000, 1, 65536, rows=3)


def test_a_whole_barrier_frees_the_scratch_of_a_rows_reductions():
    """Those within the reductions order only the writes to it."""
    kernel, _, args, *_ = long_rows()
    result = run_pass(insert_barriers, text_before(insert_barriers, kernel, args))
    assert result.count("g.barrier") == 1 and result.count("g.reduce") == 2
    assert (result.module.config.warps, result.module.config.occupancy) == (4, 5)


@pytest.mark.parametrize("place", HOPPER)
def test_a_cluster_takes_several_rows(place):
    check(place, long_rows)

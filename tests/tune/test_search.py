import math
import threading

import numpy as np
import pytest

import tilewright as ct
from tilewright.jobs import workers
from tilewright.runtime import pipeline
from tilewright.tune import Measurement, TuningResult, exhaustive_search, isolation

SIZE = 512


@ct.kernel
def step(x, out, TILE: ct.Constant[int], shift: float):
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), TILE) + shift)


def search(configs, x, out, **options):
    """A configuration is a tile size, a number of blocks and the number that is added."""
    return exhaustive_search(
        configs, None, lambda c: (c[1],), step, lambda c: (x, out, c[0], c[2]), quiet=True, **options
    )


def failed(result):
    return {config: kind for config, kind, _ in result.failures}


def test_the_fastest_wins_and_slow_ones_stop_early():
    with ct.backend("interp"):
        result = search([(512, 1, 1.0), (1, 512, 1.0)], np.zeros(SIZE), np.zeros(SIZE))
    fast, slow = result.successes
    assert result.best is fast and fast.num_samples > slow.num_samples == 1


def test_arrays_that_are_updated_in_place_are_restored():
    x = np.arange(SIZE, dtype=np.float32)
    result = search([(512, 1, 1.0), (256, 2, 1.0)], x, x)
    assert not result.failures and (x == np.arange(SIZE)).all()


def test_invalid_and_disagreeing_configurations_fail():
    x, out = np.zeros(SIZE, np.float32), np.ones(SIZE, np.float32)  # already the right result
    right = [(512, 1, 1.0), (256, 2, 1.0), (256, 2, 1.0001)]
    invalid, wrong, partial = (0, 1, 1.0), (512, 1, 1.5), (256, 1, 1.0)
    result = search([wrong, partial, invalid, *right], x, out)
    assert failed(result) == {invalid: ct.TileTypeError, wrong: ct.TileCheckError, partial: ct.TileCheckError}
    assert [each.config for each in result.successes] == right and (out == 1).all()


def test_without_a_majority_there_is_a_warning():
    with pytest.warns(UserWarning, match="disagree on `out`"):
        result = search([(512, 1, 1.0), (512, 1, 2.0)], np.zeros(SIZE), np.zeros(SIZE))
    assert len(result.successes) == 2


@pytest.mark.filterwarnings("error")
def test_outputs_may_be_allowed_to_differ():
    configs = [(512, 1, 1.0), (256, 2, 1.0), (512, 1, 2.0)]
    assert not search(configs, np.zeros(SIZE), np.zeros(SIZE), compare_outputs=False).failures


def test_candidates_compile_side_by_side_under_a_progress_bar(monkeypatch, capsys):
    build, meeting, x = pipeline.build, threading.Barrier(2, timeout=30), np.zeros(8, np.int16)
    monkeypatch.setattr(pipeline, "build", lambda *args: (meeting.wait(), build(*args))[1])
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")

    @ct.kernel
    def clear(x):
        ct.store(x, 0, ct.zeros(8, x.dtype))

    exhaustive_search([1, 2], None, lambda _: (1,), lambda _: clear, lambda _: (x.copy(),), lambda n: {"occupancy": n})
    printed = capsys.readouterr()
    assert "2 succeeded, 0 failed" in printed.out and "Compiling" in printed.err


def test_nothing_to_choose_from():
    with pytest.raises(ValueError, match="empty"):
        search([], None, None)
    with pytest.raises(ValueError, match=r"(?s)none of the 1 .*TileTypeError"):
        search([(0, 1, 1.0)], np.zeros(4), np.zeros(4))


def test_what_may_stand_for_the_kernel():
    def run(kernel):
        x = np.zeros(4)
        return exhaustive_search([4], None, lambda _: (1,), kernel, lambda c: (x, x, c, 1.0), quiet=True)

    assert run({4: step}.__getitem__).best.config == 4
    for wrong in step._pyfunc, ct.tune.autotune([{"TILE": 4}], grid=lambda: (1,))(step):
        with pytest.raises(TypeError, match=r"expected a @ct\.kernel"):
            run(wrong)
    with pytest.raises(TypeError, match="maps names to values"):
        ct.tune.autotune([4, 8], grid=lambda: (1,))
    with pytest.raises(TypeError, match="`grid` must be a function"):
        ct.tune.autotune([{"TILE": 4}], grid=(1,))


def test_hanging_and_failing_runs_are_isolated():
    @ct.kernel
    def wait(flag, wanted: int):
        ct.assert_(wanted >= 0, "negative")
        while ct.atomic_add(flag, 0, 1) % 2 != wanted:
            pass

    flag = np.zeros(1, np.int32)
    with ct.backend("cpu"):
        result = exhaustive_search(
            [2, -1, 1], None, lambda _: (1,), wait, lambda c: (flag, c), quiet=True, single_run_timeout_sec=3
        )
    assert failed(result) == {2: TimeoutError, -1: ct.TileAssertionError}
    assert result.best.config == 1 and not flag.any()


@ct.kernel
def poke(x, index: ct.ScalarInt64):
    while ct.atomic_add(x, 0, 0) != 0 or index < 0:
        pass
    ct.scatter(x, index, 1, check_bounds=False)


def search_poke(indices, **options):
    x = np.zeros(4, np.int32)
    return exhaustive_search(indices, None, lambda _: (1,), poke, lambda c: (x, c), quiet=True, **options)


def test_a_hang_and_a_crash_are_isolated_unasked(monkeypatch):
    monkeypatch.setattr(isolation, "DEFAULT_SECONDS", 2)
    with ct.backend("cpu"):
        result = search_poke([-1, 1 << 50, 3])
    assert failed(result) == {-1: TimeoutError, 1 << 50: ChildProcessError} and result.best.config == 3


def test_no_process_starts_for_a_safe_kernel_large_arrays_or_no_limit(monkeypatch):
    monkeypatch.setattr(workers, "borrowed", lambda: pytest.fail("a process was started"))
    with ct.backend("cpu"):
        assert not search([(512, 1, 1.0)], np.zeros(SIZE), np.zeros(SIZE)).failures
        assert not search_poke([3], single_run_timeout_sec=math.inf).failures
        monkeypatch.setattr(isolation, "MOST_BYTES", 15)
        assert not search_poke([3]).failures


def test_a_process_that_cannot_be_set_up_matters_only_if_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(isolation, "_set_up", abs)
    with ct.backend("cpu"):
        assert not search_poke([3]).failures
        with pytest.raises(ValueError, match="none of the 1"):
            search_poke([3], single_run_timeout_sec=5)
    with pytest.raises(ValueError, match="must be positive"):
        search_poke([3], single_run_timeout_sec=0)


def test_summary():
    times = [Measurement(config=n, mean_us=n + 0.5, num_samples=9, error_margin_us=0.1) for n in range(4)]
    result = TuningResult(best=times[0], successes=times[::-1], failures=[(7, ValueError, "bad\nmore")])
    assert result.summary(top_k=1, bottom_k=1).splitlines() == [
        "4 succeeded, 1 failed",
        "* 0: 0.5±0.1 us (9 samples)",
        "  ... and 2 more",
        "  3: 3.5±0.1 us (9 samples)",
        "! 7: ValueError: bad",
    ]

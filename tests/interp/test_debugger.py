"""Sessions at the debugger's prompt."""

import bdb
import io
from dataclasses import dataclass

import numpy as np
import pytest

import tilewright as ct


@dataclass(frozen=True)
class Pair:
    low: object
    high: object


def scaled(tile, factor):
    product = tile * factor
    return product + 1


def accumulate(x, out):
    total = ct.zeros(2, ct.int32)
    breakpoint()
    for step in range(3):
        tile = ct.load(x, step, 2)
        total += scaled(tile, ct.bid(0))
    pair = Pair(ct.min(total), (total, "text"))
    ct.store(out, ct.bid(0), pair.high[0])


LOAD = accumulate.__code__.co_firstlineno + 4
RESULT = [3, 3, 9, 12, 15, 21]


@pytest.fixture
def session(monkeypatch, capsys):
    """Types commands, and gives the answer to each: for one that runs, the block and the line that it stops at."""

    def run(*commands, backend="interp"):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{command}\n" for command in commands)))
        run.out = np.zeros(6, np.int32)
        with ct.backend(backend):
            ct.launch(None, (3,), ct.kernel(accumulate), (np.arange(6, dtype=np.int32), run.out))
        answers = capsys.readouterr().out.split("(block ")
        return [
            f"{following[0]}: {answer.split('-> ')[1].strip()}"
            if "\n-> " in answer
            else answer.split(") ", 1)[1].strip()
            for answer, following in zip(answers[1:], [*answers[2:], ""])
        ][: len(commands)]

    return run


def test_next_follows_a_loop_and_an_empty_line_repeats_it(session):
    assert session("n", "", "", "", "p step, total.tolist()") == [
        "0: for step in range(3):",
        "0: tile = ct.load(x, step, 2)",
        "0: total += scaled(tile, ct.bid(0))",
        "0: tile = ct.load(x, step, 2)",
        "(1, [1, 1])",
    ]
    assert session.out.tolist() == RESULT


def test_step_enters_a_helper_and_return_leaves_it(session):
    answers = session("block 2", "n", "n", "n", "s", "s", "product", "up", "p step", "down", "r")
    assert answers[4:7] == ["2: product = tile * factor", "2: return product + 1", "array([0, 2], dtype=int32)"]
    assert answers[8] == "0"
    assert answers[10] == "2: tile = ct.load(x, step, 2)"


def test_continue_stops_in_each_block(session):
    assert session("c", "c", "c") == ["1: breakpoint()", "2: breakpoint()", ""]
    assert session.out.tolist() == RESULT


def test_a_conditional_breakpoint(session):
    answers = session("clear", f"b {LOAD + 1}, (tile == 5) & (total > 2)", "c", "p step, total.tolist()")
    assert answers[2:] == ["1: total += scaled(tile, ct.bid(0))", "(2, [4, 6])"]


def test_tiles_show_inside_tuples_and_dataclasses(session):
    assert session(f"until {LOAD + 3}", "pair")[1] == "Pair(low=3, high=(array([3, 3], dtype=int32), 'text'))"


def test_an_array_is_the_memory_itself(session):
    session("!x.fill(0)")
    assert session.out.tolist() == [3] * 6


def test_mistakes_leave_the_prompt_open(session):
    assert session("block 3", "b 1", "block 1", "block 0", "p 1 +", "block")[:4] == [
        "*** ValueError: there is no block 3 in a grid of (3, 1, 1)",
        "*** ValueError: no statement of this kernel starts at line 1",
        "1: breakpoint()",
        "*** ValueError: block (0, 0, 0) has already finished",
    ]
    assert session.out.tolist() == RESULT


def test_quit_abandons_the_launch(session):
    with pytest.raises(bdb.BdbQuit) as raised:
        session("c", "q")
    assert raised.traceback[-1].name == "launch"
    assert session.out.tolist() == [3, 3, 0, 0, 0, 0]


@pytest.mark.parametrize("backend", ["cpu", "sim", "check"])
def test_a_breakpoint_stops_any_back_end(session, backend):
    assert session("c", backend=backend) == ["1: breakpoint()"]
    assert session.out.tolist() == RESULT


def test_breakpoints_can_be_switched_off(session, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert session("q") == []
    assert session.out.tolist() == RESULT

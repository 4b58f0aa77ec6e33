"""Every pass keeps the IR valid, and its meaning."""

import numpy as np
import pytest
from passes.programs import function_of, random_function, run

from tilewright.ir.control import For, If
from tilewright.tile.passes import PASSES, optimize
from tilewright.tile.text import format_function
from tilewright.tile.verifier import verify

ARGUMENTS = [(0, 7), (2, 5), (-3, 1)]


def check_each_pass(function):
    verify(function)
    expected = [run(function, *arguments) for arguments in ARGUMENTS]
    for name, step in PASSES:
        step(function.body)
        verify(function)
        for arguments, wanted in zip(ARGUMENTS, expected):
            assert np.array_equal(run(function, *arguments), wanted), f"{name}:\n{format_function(function)}"


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    check_each_pass(random_function(seed))


@pytest.mark.parametrize("name", sorted({name for name, _ in PASSES}))
def test_any_pass_can_be_disabled(name):
    for seed in range(100, 108):
        function = random_function(seed)
        before = format_function(function)
        optimized = optimize(function, frozenset([name]))
        verify(optimized)
        assert np.array_equal(run(optimized, 1, 6), run(function, 1, 6))
        assert format_function(function) == before


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("test", ["lt [%i, %b]", "le [%i, %b]", "lt [%b, %i]", "le [%b, %i]"])
def test_a_split_loop_is_right_at_the_ends_of_the_index_range(test, step):
    function = function_of(f"""
        %view: &i32[0] = view %data [%size] [%stride]
        %zero: i32 = constant 0
        %step: i32 = constant {step}
        %seven: i32 = constant 7
        %stop: i32 = map add [%a, %seven]
        %ones: i8[2x2] = constant 1
        %init: i32[2x2] = constant 1
        %sum: i32[2x2] = for %a %stop %step [%init] (%i: i32, %acc: i32[2x2]) {{
          %next: i32[2x2] = mma %ones %ones %acc
          %test: bool = map {test}
          %chosen: i32[2x2] = if %test {{
            %index: i32[2x2] = broadcast %i
            %scaled: i32[2x2] = map mul [%next, %index]
            yield [%scaled]
          }} else {{
            yield [%next]
          }}
          yield [%chosen]
        }}
        %flat: i32[4] = reshape %sum
        store %view [%zero] steps=[4] %flat
    """)
    split = optimize(function)
    assert [type(op) for op in split.body.walk() if isinstance(op, For | If)] == [For, For]
    low, high = -(2**31), 2**31 - 1
    for start in (low, -2, high - 7, high - 3):
        for bound in (low, low + 4, -1, 0, 2, high - 4, high - 1, high):
            assert np.array_equal(run(split, start, bound), run(function, start, bound))

"""The parts of the native launch path that differ between systems and builds. These need no PyTorch."""

import dataclasses

import pytest
from mock_driver import Foreign

import tilewright as ct
from tilewright.runtime import pipeline

X = Foreign(1 << 32, (64,), (4,))


@pytest.fixture
def is_native(mock, monkeypatch):
    """Launches, and tells whether that went without the Python path."""
    requests, real = [], pipeline.compiled
    monkeypatch.setattr(pipeline, "compiled", lambda *request: requests.append(request) or real(*request))

    def launch(kernel, *args, grid=(1,)):
        requests.clear()
        ct.launch(5, grid, kernel, args)
        return not requests

    return launch


@ct.kernel
def apply(x, function: ct.Constant, offset):
    ct.store(x, 0, function(ct.load(x, 0, 64)) + offset)


def test_arguments_grids_and_settings(mock, is_native, monkeypatch):
    def launch(factor=2, grid=(1,)):
        return is_native(apply, X, lambda tile, power=1: tile * factor**power, 0.5, grid=grid)

    assert [launch(), launch(), launch(grid=[3, 2]), launch(factor=3)] == [False, True, True, False]
    assert mock.launches[0] == mock.launches[1] and mock.launches[2].grid == (3, 2, 1)
    monkeypatch.setenv("TILEWRIGHT_WATCHDOG", "0")
    assert [launch(), launch()] == [False, True]
    with ct.backend("cuda"):
        assert [launch(), launch()] == [False, True]


def test_a_change_to_a_cell_a_function_a_class_or_a_list_is_seen(is_native):
    class Base:
        def value(self):
            return 1

    @dataclasses.dataclass(frozen=True)
    class Derived(Base): ...

    def helper():
        return 1

    def other(self=None):
        return 2

    scalar, instance, table = 1, Derived(), [1]

    @ct.kernel
    def fill(x):
        ct.store(x, 0, scalar + helper() + instance.value() + sum(table))

    def settles_after_one_launch():
        return [is_native(fill, X), is_native(fill, X)] == [False, True]

    assert settles_after_one_launch()
    scalar = 2
    assert settles_after_one_launch()
    helper.__code__ = (lambda: 2).__code__
    assert settles_after_one_launch()
    Base.value = other
    assert settles_after_one_launch()
    Derived.value = lambda self: 3
    assert settles_after_one_launch()
    table[0] = 2
    assert settles_after_one_launch()

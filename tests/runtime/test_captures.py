import types

import numpy as np

import tilewright as ct

FACTOR = 2
config = types.ModuleType("config")
config.OFFSET = 0


def times(x):
    return x * FACTOR


@ct.function
def helper(x):
    return (lambda: times(x) + config.OFFSET)()


def result_of(kernel):
    out = np.zeros((), np.float32)
    with ct.backend("interp"):
        ct.launch(None, (1,), kernel, (out,))
    return float(out)


def test_rebound_names_take_effect(monkeypatch):
    start = 1

    @ct.kernel
    def fill(out):
        ct.store(out, (), ct.float32(helper(start)))

    results = [result_of(fill)]
    start = 5
    results.append(result_of(fill))
    for holder, name, value in ((globals(), "FACTOR", 3), (vars(config), "OFFSET", 1), (globals(), "helper", times)):
        monkeypatch.setitem(holder, name, value)
        results.append(result_of(fill))
    assert results == [2, 10, 15, 16, 15]


def test_equal_values_and_unrelated_names_compile_nothing(monkeypatch, translations):
    scale = 0.5

    @ct.kernel
    def fill(out):
        FACTOR = scale
        ct.store(out, (), ct.float32((lambda: FACTOR)()))

    result_of(fill)
    scale = float("0.5")
    monkeypatch.setitem(globals(), "FACTOR", 7)
    assert (result_of(fill), len(translations)) == (0.5, 1)
    scale = -0.5
    assert (result_of(fill), len(translations)) == (-0.5, 2)

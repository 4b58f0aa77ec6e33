import gc
import weakref

import numpy as np
import pytest

import tilewright as ct
from tilewright.runtime import residency
from tilewright.runtime.launch import prepare


@pytest.mark.parametrize("backend", ["cpu", "interp", "sim"])
def test_old_specialisations_are_freed_and_come_back(monkeypatch, backend):
    @ct.kernel
    def fill(out, VALUE: ct.Constant[int]):
        ct.store(out, 0, VALUE)

    monkeypatch.setattr(residency, "CAPACITY", 3)
    out, executables = np.zeros(1, np.int32), weakref.WeakSet()
    with ct.backend(backend):
        held = prepare(None, (1,), fill, (out, -1))
        for value in [*range(8), 0]:
            launch = prepare(None, (1,), fill, (out, value))
            launch.run()
            executables.add(launch.compiled.executable)
            assert out[0] == value
    gc.collect()
    held.run()
    assert len(executables) == 3 and out[0] == -1


def test_functions_that_were_constants_are_let_go_too(monkeypatch):
    @ct.kernel
    def fill(out, VALUE: ct.Constant):
        ct.store(out, 0, VALUE())

    def returning(value):
        return lambda: value

    monkeypatch.setattr(residency, "CAPACITY", 8)
    with ct.backend("interp"):
        for value in range(60):
            ct.launch(None, (1,), fill, (out := np.zeros(1, np.int32), returning(value)))
            assert out[0] == value
    assert len(fill._captures) < 40

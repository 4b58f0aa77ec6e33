import os
import select
import subprocess
import time

import numpy as np
import pytest

import tilewright as ct
from tilewright.core import settings
from tilewright.runtime import workers
from tilewright.runtime.deadline import Deadline


def test_a_late_front_end_is_stopped():
    ticks = []

    def forever():
        while True:
            ticks.append(time.sleep(0.005))

    @ct.kernel
    def stuck():
        ct.static_eval(forever())

    with ct.compiler_timeout(0.5), pytest.raises(ct.TileCompilerTimeoutError, match=r"stuck .* 0\.5 s"):
        ct.launch(None, (1,), stuck, ())
    time.sleep(0.2)
    count = len(ticks)
    time.sleep(0.1)
    assert 0 < count == len(ticks)


def test_late_native_code_is_killed(monkeypatch):
    monkeypatch.setenv("CUDA_TILE_COMPILER_TIMEOUT_SEC", "0.1")
    with workers.borrowed() as worker, pytest.raises(ct.TileCompilerTimeoutError):
        assert worker.call(os.getpid) != os.getpid()
        Deadline("slow", settings.current()).run_in(worker, time.sleep, 1000)
    assert not worker.is_alive


def test_a_late_compilers_own_programs_are_killed_too(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader, workers.borrowed() as worker:
        worker.call(os.getpid)
        with pytest.raises(TimeoutError):
            worker.call(subprocess.run, ["sh", "-c", 'exec >"$0"; echo started; exec sleep 60', pipe], timeout=1)
        assert reader.read(99) == b"started\n"
        assert select.select([reader], [], [], 10)[0] and reader.read(99) == b""


def test_a_crash_of_the_compiler_is_an_error():
    crashed = pytest.raises(ct.TileCompilerExecutionError, match="status 7")
    with ct.compiler_timeout(60), workers.borrowed() as worker, crashed:
        Deadline("fragile", settings.current()).run_in(worker, os._exit, 7)


def test_a_generous_limit_changes_nothing():
    @ct.kernel
    def fill(out, TILE: ct.Constant[int]):
        ct.store(out, 0, ct.arange(TILE, dtype=ct.int32))

    out = np.zeros(4, np.int32)
    with ct.backend("cpu"), ct.compiler_timeout(600):
        ct.launch(None, (1,), fill, (out, 4))
        with pytest.raises(ct.TileTypeError, match=r"test_deadline\.py"):
            ct.launch(None, (1,), fill, (out, 3))
    assert out.tolist() == [0, 1, 2, 3]

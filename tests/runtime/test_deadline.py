import io
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import pytest

import tilewright as ct
import tilewright.simt as cl
from tilewright.backends.cuda import nvrtc
from tilewright.compilation import CallingConvention, KernelSignature, export_kernel
from tilewright.core import settings
from tilewright.jobs import tasks, workers
from tilewright.jobs.deadline import Deadline

needs_nvrtc = pytest.mark.skipif(not find_spec("cuda"), reason="needs NVRTC")


def test_a_late_front_end_is_stopped():
    ticks = []

    def forever():
        while True:
            ticks.append(time.sleep(0.005))

    @ct.kernel
    def stuck():
        ct.static_eval(forever())

    with ct.backend("interp"):  # so that the front end has been imported
        ct.launch(None, (1,), clear_tiles, ARGS)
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


def test_a_late_compilers_own_programs_are_killed_too():
    """The program connects to this test, and its end closes the connection."""
    with socket.create_server(("127.0.0.1", 0)) as server, workers.borrowed() as worker:
        program = f"import socket, time; held = socket.create_connection({server.getsockname()}); time.sleep(60)"
        connections = []
        accepted = tasks.Task(lambda: connections.append(server.accept()[0]))
        with pytest.raises(TimeoutError):
            worker.call(subprocess.run, [sys.executable, "-S", "-c", program], is_late=lambda: bool(connections))
        accepted.result()
        with connections[0] as connection, suppress(ConnectionResetError):
            connection.settimeout(10)
            assert connection.recv(1) == b""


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
        with pytest.raises(ct.TileError, match=r"test_deadline\.py"):
            ct.launch(None, (1,), fill, (out, 0))
    assert out.tolist() == [0, 1, 2, 3]


def spin():
    while True:
        time.sleep(0.005)


@ct.kernel
def stuck_tiles(x):
    ct.static_eval(spin())


@cl.kernel
def stuck_threads(x):
    cl.static_eval(spin())


@ct.kernel
def clear_tiles(x):
    ct.store(x, 0, ct.zeros(4, x.dtype))


@cl.kernel
def clear_threads(x):
    x[0] = 0.0


ARGS = (np.ones(4, np.float32),)


def export(kernel, format):
    signature = KernelSignature.from_kernel_args(kernel, ARGS, CallingConvention.cutile_python_v1())
    export_kernel(kernel, [signature], io.BytesIO(), gpu_code="sm_80", output_format=format)


WAYS_TO_COMPILE = {
    "explain": lambda tiles, threads: ct.explain(tiles, ARGS),
    "explain_simt": lambda tiles, threads: ct.explain(threads, ARGS),
    "export_cubin": lambda tiles, threads: export(tiles, "cubin"),
    "export_c": lambda tiles, threads: export(tiles, "c"),
    "compile_simt": lambda tiles, threads: cl.compile_simt(threads, [ARGS]),
}


@pytest.mark.parametrize("way", WAYS_TO_COMPILE)
def test_the_limit_holds_for_every_way_to_compile(way):
    with ct.compiler_timeout(0.1), pytest.raises(ct.TileCompilerTimeoutError, match="stuck"):
        WAYS_TO_COMPILE[way](stuck_tiles, stuck_threads)


@needs_nvrtc
@pytest.mark.parametrize("way", WAYS_TO_COMPILE)
def test_under_a_limit_nvrtc_runs_where_it_can_be_killed(way, monkeypatch):
    monkeypatch.setattr(nvrtc, "_output", lambda *args: pytest.fail("NVRTC ran in this process"))
    with ct.compiler_timeout(600):
        WAYS_TO_COMPILE[way](clear_tiles, clear_threads)


ENDLESS_NVRTC = """
import numpy as np, tilewright as ct
from tilewright.backends.cuda import nvrtc

SLOW = "__global__ void k(float* x) { float t = *x;" + "t = tanf(t) + x[int(t)];" * 20000 + "*x = t; }"

def slow(source, flags, run=nvrtc._run):
    print("compiling", flush=True)
    return run(SLOW, flags)

@ct.kernel
def clear(x):
    ct.store(x, 0, ct.zeros(4, x.dtype))

def stuck(config):
    @ct.kernel
    def kernel(x):
        ct.static_eval(ct.explain(clear, args) and 0)
    return kernel

nvrtc._run, args = slow, (np.ones(4),)
try:
    {call}
except KeyboardInterrupt:
    print("interrupted")
"""


@needs_nvrtc
@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
@pytest.mark.parametrize(
    "call",
    ["ct.explain(clear, args)", "ct.tune.exhaustive_search([1], None, lambda c: (1,), stuck(1), lambda c: args)"],
)
def test_ctrl_c_neither_waits_for_nvrtc_nor_crashes_the_exit(call, tmp_path):
    (script := tmp_path / "script.py").write_text(ENDLESS_NVRTC.replace("{call}", call))
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "compiling\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=10)[0] == "interrupted\n"
            assert process.returncode == 0
        finally:
            process.kill()

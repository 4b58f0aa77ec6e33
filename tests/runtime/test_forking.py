"""A child that is forked while other threads compile can compile too."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

HEADER = """
import os, signal, threading, time, numpy as np, tilewright as ct
from tilewright.jobs import forking, workers
os.environ["TILEWRIGHT_CACHE_DIR"] = "off"

def status_of_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    return os.waitpid(child, 0)[1]

def in_background(work):
    threading.Thread(target=work, daemon=True).start()
"""


def output_of(program, folder):
    (script := folder / "script.py").write_text(HEADER + program + "\nos._exit(0)")
    return subprocess.run([sys.executable, "-u", script], stdout=subprocess.PIPE, text=True, timeout=200).stdout


@pytest.mark.parametrize(
    "compile",
    [
        "ct.launch(None, (2048,), add, (np.zeros(1 << 21, np.int32), c))",
        "ct.explain(add, (np.zeros(1024, np.int32), c))",
        "with ct.backend('sim'): ct.launch(None, (1,), add, (np.zeros(1024, np.int32), c))",
    ],
    ids=["cpu", "cuda", "sim"],
)
def test_a_fork_at_any_moment_from_the_first_import_on(compile, tmp_path):
    if "explain" in compile:
        pytest.importorskip("cuda.bindings")
    program = f"""
@ct.kernel
def add(x, c: ct.Constant[int]):
    ct.store(x, ct.bid(0), ct.load(x, ct.bid(0), 1024) + c)

def run(c):
    {compile}

in_background(lambda: [run(c) for c in range(1, 10**6)])
for _ in range(3):
    time.sleep(0.03)
    print(status_of_child(lambda: run(-1)), end="")
"""
    assert output_of(program, tmp_path) == "000"


def test_a_fork_does_not_wait_for_ever_for_a_users_code(tmp_path):
    program = """
parent, entered = os.getpid(), threading.Event()
forking.compilation._patience = 0.1

def hold():
    if os.getpid() == parent:
        entered.set()
        time.sleep(1000)

@ct.kernel
def kernel(x):
    ct.static_eval(hold())

run = lambda: ct.launch(None, (1,), kernel, (np.zeros(1),))
in_background(run)
entered.wait()
print(status_of_child(run), end="")
"""
    assert output_of(program, tmp_path) == "0"


def test_a_fork_waits_for_an_import_that_is_half_done(tmp_path):
    (tmp_path / "slow.py").write_text("import __main__, time; __main__.entered.set(); time.sleep(0.3); whole = True")
    program = """
entered = threading.Event()
in_background(lambda: workers.load("slow"))
entered.wait()
status_of_child(lambda: print(__import__("slow").whole, end=""))
"""
    assert output_of(program, tmp_path) == "True"


def test_locks_are_free_in_the_child(tmp_path):
    program = """
import llvmlite.binding as llvm
from tilewright.backends.cpu import machine

lock, held = forking.Lock(), threading.Event()

def use(then=lambda: None):
    with lock, llvm.ffi.lib._lock, getattr(machine.Machine.is_arm, "lock", threading.Lock()):
        then()

in_background(lambda: use(lambda: (held.set(), time.sleep(1000))))
held.wait()
print(status_of_child(use), end="")
"""
    assert output_of(program, tmp_path) == "0"


def test_a_child_leaves_its_parents_workers_alone(tmp_path):
    program = """
def own_worker():
    with workers.borrowed() as worker:
        return worker.call(os.getpid)

def child():
    print(own_worker() != first, end=" ")
    workers._retire(*workers._idle)

first = own_worker()
status_of_child(child)
print(own_worker() == first, end=" ")

# While a child lives, closing the parent's end of the pipe must still end the worker.
if not (lingering := os.fork()):
    time.sleep(30)
    os._exit(0)
with workers.borrowed() as worker:
    worker._process.stdin.close()
    try:
        print(worker._process.wait(10) != 0, end="")
    finally:
        os.kill(lingering, signal.SIGKILL)
"""
    assert output_of(program, tmp_path) == "True True True"

"""Random kernels, and the shrunk ones that once failed, against the interpreter."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sampling import IS_THOROUGH, sample

from fuzz import harness
from fuzz.harness import examine
from fuzz.moves import generate
from fuzz.shrinking import shrink
from fuzz.worker import Worker
from tilewright.ir.arith import Elementwise

ROOT = Path(__file__).parents[2]
SEEDS = {
    ("check", ""): range(20),
    ("passes", ""): range(20, 50),
    ("strips", ""): range(126, 134),
    ("cpu", ""): range(50, 70),
    ("sim", "sm_90"): range(70, 100),
    ("sim", "sm_80"): range(100, 112),
    ("sim", "sm_75"): range(112, 120),
    ("nvrtc", "sm_90"): range(120, 126),
}
GPU = pytest.param("cuda", "", marks=pytest.mark.gpu)


def agree(text, subject, arch, monkeypatch):
    if subject == "nvrtc":
        pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TILEWRIGHT_ARCH", arch)
    failure = examine(text, subject)
    assert failure is None, f"{failure.kind}\n{failure.detail}\n{text}"


@pytest.mark.parametrize(
    ("subject", "arch", "seed"),
    [
        *((*subject, seed) for subject, seeds in SEEDS.items() for seed in sample(seeds, 2)),
        *(pytest.param("cuda", "", seed, marks=pytest.mark.gpu) for seed in range(30)),
    ],
)
def test_random_kernel(subject, arch, seed, monkeypatch):
    agree(str(generate(seed)), subject, arch, monkeypatch)


@pytest.mark.parametrize(
    ("subject", "arch", "seed"),
    [
        *(("check", "", seed) for seed in range(6)),
        *(("sim", "sm_90", seed) for seed in range(6, 18)),
        *(("sim", "sm_80", seed) for seed in range(18, 21)),
    ],
)
def test_random_messages(subject, arch, seed, monkeypatch):
    agree(str(generate(seed, messages=True)), subject, arch, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_full_grids_many_times_on_a_busy_gpu(seed):
    assert examine(str(generate(seed, full=True, messages=seed % 2)), "cuda", runs=100) is None


def test_a_result_that_is_wrong_in_one_run_of_many_is_found(monkeypatch):
    pytest.importorskip("torch")
    launch, launches = harness.Case.launch, iter(range(100))

    def flaky(case, view):
        launch(case, view)
        if next(launches) == 4:
            view(case.arrays[0])[...] += 1

    text = str(generate(5, messages=True))
    monkeypatch.setattr(harness.Case, "launch", flaky)
    assert examine(text, "cpu", runs=5).kind == "wrong result from cpu, in a later run"


@pytest.mark.parametrize(("subject", "arch"), [*SEEDS, GPU])
@pytest.mark.parametrize("path", sorted(ROOT.glob("fuzz/regressions/*.py")), ids=lambda path: path.stem)
def test_regression(path, subject, arch, monkeypatch):
    if "wgmma" in path.stem and subject != "cuda" and (subject, arch) != ("sim", "sm_90") and not IS_THOROUGH:
        pytest.skip("large, and about what only Hopper runs")
    agree(path.read_text(), subject, arch, monkeypatch)


def test_a_wrong_pass_is_found_and_shrunk(monkeypatch):
    def swap_operands(block):
        for op in block.walk():
            if isinstance(op, Elementwise) and op.function == "sub" and op.result.shape:
                op.args = op.args[::-1]

    def fails(program):
        failure = examine(str(program), "passes")
        return failure is not None and failure.kind == "wrong result from swap_operands"

    monkeypatch.setattr(harness, "PASSES", [("swap_operands", swap_operands)])
    programs = map(generate, range(100))
    program = next(each for each in programs if 12 < len(each.statements()) < 25 and fails(each))
    small = shrink(program, fails)
    assert fails(small) and len(small.statements()) <= 5, str(small)


def test_a_missing_barrier_in_the_lowering_is_found(monkeypatch):
    monkeypatch.setattr("tilewright.gpu.emit.emitter.Emitter.barrier", lambda emitter: None)
    failures = filter(None, (examine(str(generate(seed)), "sim") for seed in range(30)))
    assert any("race" in failure.kind for failure in failures)


def test_a_worker_outlives_a_crash_and_a_hang(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    worker = Worker("check", patience=60)
    crash = worker.examine("import os, signal\nos.kill(os.getpid(), signal.SIGKILL)")
    assert (crash.kind, crash.detail) == ("crash", f"the process ended with status {-signal.SIGKILL}")
    assert worker.examine(str(generate(0))) is None
    worker.patience = 0.2
    assert worker.examine("import time\ntime.sleep(60)").kind == "hang"
    assert worker.process is None


def test_the_command_gives_one_kernel_for_one_seed():
    def run(*options):
        environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTHONHASHSEED": "1"}
        command = [sys.executable, "-m", "fuzz", *options]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)

    assert run("--seed", "7", "--show").stdout == str(generate(7))
    assert run("--backend", "passes", "--count", "2").stdout == "2 passed, 0 failed\n"

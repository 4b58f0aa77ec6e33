"""Kernels with recorded results: all on the interpreter and a GPU, and a sample on the slower back ends."""

import os
import random
from contextlib import ExitStack

import pytest

import tilewright as ct
from tilewright.backends.cuda import driver
from tilewright.cli.doctor import conformance
from tilewright.runtime.buffers import Device
from tilewright.tune.rig import GpuRig

CASES = conformance.cases()


def sample(seed, per_family):
    """Some valid cases of each family. CONFORMANCE, a number or `all`, overrides how many."""
    asked = os.environ.get("CONFORMANCE") or per_family
    count = len(CASES) if asked == "all" else int(asked)
    choose = random.Random(seed).sample
    return [case for family in conformance.families() for case in choose(family, min(count, len(family)))]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def check(case, backend):
    print(case["source"])
    with ExitStack() as stack:
        home = conformance.Host()
        if backend in ("cuda", "tileir"):
            stack.enter_context(driver.using(0))
            home = stack.enter_context(conformance.OnDevice(Device("cuda", 0), GpuRig(0)))
        if "raises" in case:
            stack.enter_context(pytest.raises(getattr(ct, case["raises"])))
        with ct.backend(backend):
            conformance.launch(case, home)
        if "raises" not in case:
            conformance.compare(home.results(), case)


@pytest.fixture
def replay(case, monkeypatch):
    def on(backend, arch=""):
        monkeypatch.setenv("TILEWRIGHT_ARCH", arch)
        # What cuTile refuses may be an extension, and what it accepts must not be taken for one.
        monkeypatch.setenv("TILEWRIGHT_STRICT", str(int("raises" in case or backend == "interp")))
        check(case, backend)

    return on


@each(CASES)
def test_interp(replay):
    replay("interp")


@each(sample(seed=1, per_family=12))
def test_cpu(replay):
    replay("cpu")


@each(sample(seed=2, per_family=16))
def test_sim_sm_90(replay):
    replay("sim", "sm_90")


@each(sample(seed=3, per_family=12))
def test_sim_sm_80(replay):
    replay("sim", "sm_80")


@each(sample(seed=4, per_family=8))
def test_sim_sm_75(replay):
    replay("sim", "sm_75")


@each([case for case in sample(seed=5, per_family=8) if not case["name"].startswith("rounding/")])
def test_triton(replay):
    """In Triton's interpreter. Triton has no arithmetic with directed rounding."""
    pytest.importorskip("triton")
    replay("triton")


@pytest.mark.gpu
@each(CASES)
def test_cuda(replay):
    replay("cuda")

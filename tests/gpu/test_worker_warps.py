"""The hint `num_worker_warps`, in kernels with matmuls."""

from functools import partial

import numpy as np
import pytest
from gpu.ir_text import run_pass, text_before, tile_ir
from gpu.running import HOPPER
from gpu.test_workloads import attention, check, matmul

from tilewright.backends.cuda import compiler
from tilewright.core.target import Target
from tilewright.gpu.passes.configure import configure


def hinted(warps, workload, *args, **more):
    kernel, *rest = workload(*args, **more)
    return kernel.replace_hints(num_worker_warps=warps), *rest


def configured(workload, arch):
    kernel, _, args, *_ = workload
    return run_pass(configure, text_before(configure, kernel, args, Target(arch)))


FOLLOWED = {
    "one warpgroup for 128 x 128": (partial(hinted, 4, matmul, 128, 128, k=64), 90),
    "two for 64 x 256": (partial(hinted, 8, matmul, 64, 256, k=64), 90),
    "one for attention of 128 x 64": (partial(hinted, 4, attention, 64, 128, 64, False, length=128), 90),
    "sixteen warps for mma.sync": (partial(hinted, 16, matmul, 64, 64, k=64), 80),
    "two without a pipeline": (partial(hinted, 2, matmul, 32, 32, np.float16, k=64, resident=2), 75),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_it_chooses_the_warps(name):
    workload, arch = FOLLOWED[name]
    result = configured(workload(), arch)
    config = result.module.config
    assert config.has_hinted_warps and config.warps == result.module.hints.num_worker_warps
    assert (config.wgmma, config.pipelined) == (arch == 90, arch >= 80) and "not followed" not in result.report


@pytest.mark.parametrize("place", HOPPER)
@pytest.mark.parametrize("name", FOLLOWED)
def test_the_result_is_right(name, place):
    workload, arch = FOLLOWED[name]
    check(place.replace("90", str(arch)), workload)


@pytest.mark.parametrize(
    ("workload", "arch", "reason"),
    [
        (partial(hinted, 4, matmul, 128, 256), 90, "would spill"),
        (partial(hinted, 2, matmul, 64, 64), 90, "whole warpgroups"),
        (partial(hinted, 16, matmul, 128, 128), 90, "one or two warpgroups"),
        (partial(hinted, 8, matmul, 192, 128), 90, "three warpgroups"),
        (partial(hinted, 32, matmul, 64, 64), 80, "over 1024 threads"),
        (partial(hinted, 8, matmul, 64, 64), 90, "repeat the work"),
        (partial(hinted, 8, attention, 64, 64, 128, False, length=128), 90, "share rows"),
    ],
)
def test_where_it_cannot_the_report_says_why(workload, arch, reason):
    result = configured(workload(), arch)
    assert result.module.config.warps != result.module.hints.num_worker_warps
    assert any("is not followed" in line and reason in line for line in result.report.splitlines())


def test_it_is_dropped_if_ptxas_spills_all_the_same(monkeypatch):
    monkeypatch.setattr(compiler, "spilled", lambda stages: 1024 * (stages.module.config.warps == 4))
    kernel, _, args, *_ = hinted(4, attention, 64, 128, 64, False, length=128)
    stages = compiler.compile_stages(tile_ir(kernel, args), Target(90))
    assert stages.module.config.warps == 8
    assert any("would spill" in decision.text for decision in stages.kernel.decisions)

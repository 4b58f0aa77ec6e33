import dataclasses

import numpy as np
import pytest

import tilewright as ct
from tilewright.cli.examples.matmul import matmul_kernel

pytest.importorskip("cuda.bindings")


@pytest.fixture(scope="module")
def explanation():
    a, b, out = np.zeros((3, 256, 256), np.float16)
    return ct.explain(matmul_kernel, (a, b, out, 64, 64, 32), gpu_code="sm_90")


def test_four_stages(explanation):
    assert "mma" in explanation.tile_ir and "matmul_kernel" in explanation.thread_ir
    assert "__global__" in explanation.cuda and ".target sm_90" in explanation.ptx


def test_the_report_puts_decisions_under_their_lines(explanation):
    report = str(explanation)
    assert f"{explanation.registers} a thread" in report and explanation.registers > 0
    lines = report.splitlines()
    at = next(number for number, line in enumerate(lines) if line.endswith("| total = ct.mma(left, right, total)"))
    assert lines[at + 1].lstrip().startswith("- ")


@pytest.mark.parametrize(
    ("gpu_code", "threads", "registers", "shared_bytes", "blocks", "limit"),
    [
        ("sm_90", 128, 32, 0, 16, "threads"),
        ("sm_90", 32, 16, 0, 32, "blocks"),
        ("sm_90", 384, 168, 1000, 1, "registers"),
        ("sm_90", 128, 64, 114 * 1024, 1, "shared memory"),
        ("sm_75", 128, 64, 32 * 1024, 2, "shared memory"),
    ],
)
def test_occupancy(explanation, gpu_code, threads, registers, shared_bytes, blocks, limit):
    changed = dataclasses.replace(
        explanation, gpu_code=gpu_code, threads=threads, registers=registers, shared_bytes=shared_bytes
    )
    assert changed.blocks_per_multiprocessor == blocks and f"limited by {limit}" in str(changed)

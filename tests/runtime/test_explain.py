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


def test_the_report_says_what_is_wrong_with_an_array():
    a, b = np.zeros((64, 500), np.float16), np.zeros((501, 64), np.float16)
    report = str(ct.explain(matmul_kernel, (a, b.reshape(-1)[1:-63].reshape(500, 64), b[:64], 64, 64, 32), "sm_90"))
    assert "  a    float16[64, 500]; rows are 1000 bytes apart, not a multiple of 16\n" in report
    assert "  b    float16[500, 64]; starts 2 bytes past a multiple of 16; overlaps out\n" in report
    assert "padding_mode=ZERO)\n      - no TMA: " in report


def test_a_helpers_decisions_stand_under_each_call():
    def fetch(array):
        return ct.load(array, 0, 1024)

    @ct.kernel
    def add(x, y):
        first = fetch(x)
        ct.store(y, 0, first + fetch(y))

    lines = str(ct.explain(add, (np.ones(4096, np.float32)[::2], np.ones(2048, np.float32)))).splitlines()
    calls = [number for number, line in enumerate(lines) if line.endswith("| return ct.load(array, 0, 1024)")]
    assert len(calls) == 2 and lines[calls[0] - 1].endswith("| first = fetch(x)")
    assert "16-byte accesses" not in lines[calls[0] + 1] and "16-byte accesses" in lines[calls[1] + 1]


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

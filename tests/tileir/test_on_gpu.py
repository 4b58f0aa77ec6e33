"""Launches through `tileiras`."""

import pytest
from conformance.test_cases import check, each
from sampling import sample
from tileir.cases import VALID

import tilewright as ct
from tilewright.backends.tileir import assembler

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not assembler.find(), reason="needs tileiras")]


@each(sample([case for case in VALID if "cutile_fails" not in case and not case["name"].startswith("program/")], 60))
def test_conformance(case):
    check(case, "tileir")


@ct.kernel
def number_blocks(out):
    ct.store(out, (ct.bid(1), ct.bid(0)), ct.bid(1) * ct.num_blocks(0) + ct.bid(0))


def test_a_tall_grid():
    torch = pytest.importorskip("torch")
    out = torch.zeros((70000, 2), dtype=torch.int32, device="cuda")
    with ct.backend("tileir"):
        ct.launch(None, (2, 70000), number_blocks, (out,))
    assert out.flatten().tolist() == list(range(140000))


@ct.kernel
def windows(x, out, STEP: ct.Constant[int]):
    view = x.tiled_view((16,), padding_mode=ct.PaddingMode.ZERO, traversal_steps=(STEP,))
    ct.store(out, (ct.bid(0), 0), view.load(ct.bid(0) - 3).reshape((1, 16)))


@pytest.mark.parametrize("step", [4, 16])
def test_tiles_beyond_either_end_are_padding(step):
    torch = pytest.importorskip("torch")
    x = torch.arange(1.0, 257.0, device="cuda")[64:104]
    got, expected = (torch.full((16, 16), -1.0, device="cuda") for _ in range(2))
    for backend, out in ("tileir", got), ("interp", expected):
        with ct.backend(backend):
            ct.launch(None, (16,), windows, (x, out, step))
    assert got.tolist() == expected.tolist()

"""Blackwell has Hopper's TMA, clusters and stmatrix, but not its wgmma."""

from functools import partial

import pytest
from simt import test_cooperation as cooperation
from simt import test_hardware as hardware
from simt.machines import Simulator

import tilewright as ct


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
@pytest.mark.parametrize(
    "test",
    [
        partial(hardware.test_tma_multicasts, constant=True),
        hardware.test_store_matrix_transposes,
        cooperation.test_a_block_mails_its_neighbour,
    ],
    ids=["tma", "stmatrix", "clusters"],
)
def test_what_it_shares_with_hopper(monkeypatch, arch, test):
    monkeypatch.setenv("TILEWRIGHT_ARCH", arch)
    test(Simulator())


def test_wgmma_is_refused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_120")
    with pytest.raises(ct.TileUnsupportedFeatureError, match=r"wgmma needs sm_90, .* sm_120"):
        hardware.test_wgmma_takes_a_fragment_and_an_unswizzled_matrix(Simulator())

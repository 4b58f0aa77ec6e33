"""Without any one of a kernel's fences, barriers and waits, the simulator objects, or there is a reason here."""

import pytest
from sampling import IS_THOROUGH

from fuzz.mutants import KERNELS, verdicts

INIT_FENCE = "t.fence mbarrier_init.release.cluster"  # the barrier after it releases the initialisations anyway
WARP_SYNC = "t.warp_sync"  # before the release of a stage that only wgmma has read, or twice in a row
LAST_COPIES = "t.async_commit", "t.async_wait"  # at the producer's exit, which the PTX ISA does not ask for
BARRIER = "t.barrier"  # next to another, or between a load and a store by the same threads

NOT_NEEDED = {
    ("sm_90", "small_matmul"): {INIT_FENCE},
    ("sm_90", "cluster_matmul"): {WARP_SYNC},
    ("sm_90", "attention"): {INIT_FENCE, WARP_SYNC},
    ("sm_90", "reduction"): set(),
    ("sm_90", "lock"): {BARRIER},
    ("sm_80", "small_matmul"): {*LAST_COPIES},
    ("sm_80", "attention"): {*LAST_COPIES},
}
SLOW = {("sm_90", "attention"), ("sm_80", "attention")}


@pytest.mark.parametrize(("arch", "name"), [key for key in NOT_NEEDED if IS_THOROUGH or key not in SLOW])
def test_every_instruction_that_is_needed_is_missed(arch, name, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ARCH", arch)
    found = list(verdicts(*KERNELS[name]()))
    unexplained = [each.where for each in found if not each.report and each.change not in NOT_NEEDED[arch, name]]
    assert not unexplained, f"`python -m fuzz.mutants {name} --arch {arch}` lists them all"
    assert sum(bool(each.report) for each in found) >= 2


def test_a_handshake_needs_its_fence_and_every_wait_but_that_for_room_for_the_first_message(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_90")
    survivors = [each.change for each in verdicts(*KERNELS["handshakes"]()) if not each.report]
    assert [change for change in survivors if change not in (INIT_FENCE, WARP_SYNC, BARRIER)] == ["t.mbarrier_wait"]

"""The GPU IR's verifier. What it holds a module to depends on the module's `Phase`."""

from tilewright.gpu.ir.module import Module, Phase
from tilewright.gpu.verify.memory import check_allocation, check_barriers, check_proxies
from tilewright.gpu.verify.protocol import check_in_step, check_stages
from tilewright.gpu.verify.types import GpuVerifier

CHECKS = {
    Phase.PARTITIONED: check_in_step,
    Phase.RELEASED: check_stages,
    Phase.FENCED: check_proxies,
    Phase.ALLOCATED: check_allocation,
    Phase.SYNCHRONISED: check_barriers,
}


def verify(module: Module) -> None:
    """Raises TileInternalError at the first operation that breaks a rule."""
    GpuVerifier(module).verify()
    verify_synchronisation(module)


def verify_synchronisation(module: Module) -> None:
    """The checks whose faults would be races. These run in every compilation."""
    for phase, check in CHECKS.items():
        if module.has_reached(phase):
            check(module)

"""Runs the thread IR on the CPU as a GPU would, and reports what a GPU would let pass by luck.

It models the hardware and shares no layout formula with the compiler. See docs/simulator.md.
"""

from tilewright.backends.base import Executable
from tilewright.backends.sim import (  # noqa: F401 (each adds its rules)
    accesses,
    barriers,
    control,
    copies,
    fences,
    mbarriers,
    outside,
    registers,
    simt,
    tensor_cores,
)
from tilewright.backends.sim.executable import LoweredFunction, Simulation
from tilewright.core import settings
from tilewright.core.target import Target
from tilewright.gpu.options import Options
from tilewright.thread.kernel import Kernel
from tilewright.tile.function import Function

__all__ = ["build", "simulate"]


def build(function: Function, target: Target) -> Executable:
    """Lowers a tile kernel as for that GPU, to be simulated."""
    return LoweredFunction(function, target, Options(settings.current().disabled))


def simulate(kernel: Kernel, *, seed: int | None = None, clusters: int | None = None) -> Executable:
    """A thread IR kernel whose slots hold host addresses.

    `seed` picks the schedule in place of TILEWRIGHT_SIM_SEED. A persistent kernel is launched on
    at most `clusters` clusters: by default three single blocks, or two larger clusters.
    """
    return Simulation(kernel, seed, clusters)

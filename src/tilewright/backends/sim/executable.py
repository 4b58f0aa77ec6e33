"""Launching simulated kernels."""

import functools
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tilewright.backends.base import Grid, Slots
from tilewright.backends.sim import arguments, dependents
from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.memory import AddressSpace
from tilewright.backends.sim.program import Program
from tilewright.backends.sim.ptx import without_foreign_code
from tilewright.backends.sim.scheduler import Scheduler
from tilewright.backends.sim.tensor_maps import Tensor, check_box
from tilewright.core import settings
from tilewright.core.errors import TileCheckError
from tilewright.core.location import Location
from tilewright.core.target import Feature, Target
from tilewright.gpu.options import Options
from tilewright.ir import numerics
from tilewright.thread.kernel import Kernel
from tilewright.thread.verifier import verify
from tilewright.tile.function import Function
from tilewright.tile.ops import Scatter

MOST_CLUSTER = 8


class TensorMapError(TileCheckError):
    """A launch's arrays do not fit the kernel's tensor maps."""


class Simulation:
    """A thread IR kernel, ready to run on host memory."""

    def __init__(
        self,
        kernel: Kernel,
        seed: int | None,
        clusters: int | None,
        scatters: Collection[Location | None] = (),
    ) -> None:
        verify(kernel)
        kernel = without_foreign_code(kernel)
        _check_resources(kernel)
        self.kernel, self.seed = kernel, seed
        self.clusters = clusters or (3 if kernel.cluster == 1 else 2)
        self.program = Program(kernel, scatters)

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        self.run(grid, slots, arguments.whole_process(), dependent)

    def run(self, grid: Grid, slots: Slots, space: AddressSpace, dependent: bool = False) -> None:
        kernel = self.kernel
        if kernel.persistent:
            needed = -(-math.prod(grid) * kernel.parts // kernel.cluster)
            clusters = needed if kernel.cooperative else min(needed, self.clusters)
            slots, grid = (*slots, *grid), (clusters * kernel.cluster, 1, 1)
        tensors = []
        for number, tensor_map in enumerate(kernel.tensor_maps):
            try:
                tensors.append(Tensor(tensor_map, slots))
            except Fault as fault:
                raise TensorMapError(f"tensor map {number} of {kernel.name} cannot be encoded: {fault}") from None
        pairs = zip(slots, kernel.body.args, strict=True)
        values = [numerics.constant(slot, argument.dtype).reshape(1, 1) for slot, argument in pairs]
        seed = settings.current().sim_seed if self.seed is None else self.seed
        launch = self.program.launch(grid, values, space, tensors)
        spans = [(region.start, region.stop) for region in space.regions if space.exact]
        primary = dependents.latest.primary
        if dependent and kernel.target.capability >= 90 and primary and primary.is_untouched(spans):
            launch.overlap(primary)
        dependents.latest.primary = None
        with np.errstate(all="ignore"):
            Scheduler(self.program, launch, seed).run()
        if launch.has_dependents:
            flags = launch.mailboxes.addresses()
            dependents.latest.primary = dependents.Primary(kernel.name, launch.ledger.accesses, flags, spans)
        launch.ledger.accesses.clear()  # They are large, and the launch is in reference cycles.


def _check_resources(kernel: Kernel) -> None:
    target = kernel.target
    if kernel.shared_bytes > target.shared_bytes:
        raise TileCheckError(
            f"{kernel.name} needs {kernel.shared_bytes} bytes of shared memory, "
            f"and {target.name} has {target.shared_bytes}"
        )
    if not 1 <= kernel.cluster <= (MOST_CLUSTER if target.has(Feature.CLUSTERS) else 1):
        raise TileCheckError(f"{kernel.name} has clusters of {kernel.cluster} blocks, which {target.name} has not")
    for number, tensor_map in enumerate(kernel.tensor_maps):
        try:
            check_box(tensor_map)
        except Fault as fault:
            raise TileCheckError(f"tensor map {number} of {kernel.name} is illegal: {fault}") from None


class BoundedSimulation(Simulation):
    """The thread IR of a tile kernel, whose accesses are held to its arguments' memory."""

    def __init__(self, kernel: Kernel, function: Function) -> None:
        super().__init__(kernel, None, None, [op.loc for op in function.body.walk() if isinstance(op, Scatter)])
        self.function, self.reaches_anywhere = function, arguments.has_foreign_pointers(function)

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        space = arguments.whole_process() if self.reaches_anywhere else arguments.argument_space(self.function, slots)
        self.run(grid, slots, space, dependent)


class LoweredFunction:
    """A tile kernel, lowered as for a GPU."""

    def __init__(self, function: Function, target: Target, options: Options) -> None:
        from tilewright.backends.cuda.compiler import shipping

        self.function, self.target, self.options = function, target, options
        self.simulation = BoundedSimulation(shipping(function, target, options).kernel, function)

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        try:
            self.simulation.launch(grid, slots, stream, dependent)
        except TensorMapError:  # As on a GPU, arrays that TMA cannot address take the plain path.
            if not self.options.arrays_suit_tma:
                raise
            self._without_tma.launch(grid, slots, stream, dependent)

    @functools.cached_property
    def _without_tma(self) -> "LoweredFunction":
        if any(each.is_of_list for each in self.simulation.kernel.tensor_maps):
            return LoweredFunction(self.function, self.target, replace(self.options, lists_suit_tma=False))
        return LoweredFunction(self.function, self.target, replace(self.options, arrays_suit_tma=False))

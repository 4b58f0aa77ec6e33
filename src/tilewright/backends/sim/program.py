"""A kernel, compiled to closures.

A rule turns an operation into a *step*, a function of a warp. A step that can block is a generator.
Values that depend only on the arguments and the thread's index are computed once for all blocks.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilewright.backends.base import Grid
from tilewright.backends.sim.clocks import LANES, Agents
from tilewright.backends.sim.faults import Fault, Listing
from tilewright.backends.sim.inflight import Accumulators
from tilewright.backends.sim.machine import Coroutine, Launch, Step, Warp
from tilewright.backends.sim.memory import AddressSpace
from tilewright.backends.sim.records import Sites, Trait
from tilewright.backends.sim.tensor_maps import Tensor
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.location import Location
from tilewright.ir import arith
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.numerics import Array
from tilewright.ir.rules import Rules
from tilewright.thread import ops
from tilewright.thread.kernel import Kernel

Steps = list[tuple[Op, Step]]

rules = Rules("the simulator")
"""Each takes the Program and an operation, and gives its Step."""

MOST_MBARRIERS = 256
REGISTER_FILE = 65536

_PURE = (
    *(arith.Constant, arith.Elementwise, arith.Select, arith.Cast, arith.Bitcast),
    *(ops.Linear, ops.Pick, ops.Concat, ops.PermuteBytes, ops.FunnelShift, ops.Lop3),
)
_SAME_IN_EVERY_BLOCK = ("tid", "ntid", "nctaid", "laneid", "warpid")


def run(steps: Steps, warp: Warp) -> Coroutine:
    for op, step in steps:
        try:
            if (waits := step(warp)) is not None:
                yield from waits
        except Fault as fault:
            raise warp.error(op, fault) from None


def _counting(op: Op) -> Step:
    """The simulator's time passes by instructions. An operation is one for each element or address, or else one."""
    if isinstance(op, ops.Pick | ops.Concat | arith.Bitcast | arith.Constant) or op.region_fields:
        count = 0
    elif isinstance(op, ops.Load | ops.Store | ops.Atomic):
        count = op.addresses.size
    else:
        count = op.results[0].size if isinstance(op, (*_PURE, ops.Shuffle)) else 1

    def step(warp: Warp) -> None:
        warp.instructions += count

    return step


class Program:
    """`scatters` are the source lines whose stores may overwrite each other in any order."""

    def __init__(self, kernel: Kernel, scatters: Collection[Location | None] = ()) -> None:
        self.kernel, self.target = kernel, kernel.target
        self.listing, self.sites = Listing(kernel), Sites()
        self.scatter_sites: dict[Location | None, int | None] = dict.fromkeys(scatters)
        self.granule = 16  # the smallest access to shared memory
        self.mbarriers = 0
        self.registers = min(REGISTER_FILE // (-(-kernel.threads // 32) * 32 * (kernel.min_blocks or 1)), 255) & -8
        self.slots: dict[Value | None, int] = {None: 0}
        self.arguments = self.slots_of(kernel.body.args)
        self.invariant: set[Value] = set(kernel.body.args)
        self.accumulators = Accumulators(kernel.body)
        self.prologue: Steps = []
        self.is_timed = any(isinstance(op, ops.Time) for op in kernel.body.walk())
        self.body = self.compile(kernel.body)

    # ---- For rules

    def slot(self, value: Value | None) -> int:
        """Where a warp keeps the value. An operand that is absent reads as None."""
        return self.slots.setdefault(value, len(self.slots))

    def slots_of(self, values: Sequence[Value | None]) -> list[int]:
        return [self.slot(value) for value in values]

    def reader(self, *values: Value | None) -> Callable[[list[Any]], Any]:
        """A function from a warp's values to these, of which there are at least two."""
        return operator.itemgetter(*self.slots_of(values))

    def site(self, op: Op, traits: int = 0, shared_size: int = 16) -> int:
        self.granule = min(self.granule, shared_size)
        if isinstance(op, ops.Store) and op.space is ops.Space.GLOBAL and op.loc in self.scatter_sites:
            site = self.scatter_sites[op.loc] or self.sites.add(op, traits | Trait.SCATTER)
            self.scatter_sites[op.loc] = site
            return site
        return self.sites.add(op, traits)

    def require(self, available: object, op: Op, what: str = "") -> None:
        if not available:
            raise TileUnsupportedFeatureError(f"{self.target.name} has no {what or f'`{op.mnemonic}`'}", op.loc)

    def compile(self, block: Block) -> Steps:
        """The steps of a block, without its Yield."""
        steps: Steps = []
        for op in block.ops[:-1]:
            step = rules[op](self, op)
            if self._is_invariant(op):
                self.invariant.update(op.results)
                self.prologue.append((op, step))
            else:
                steps += [(op, each) for each in self.accumulators.guarded(op, step, self.slot)]
                steps += [(op, _counting(op))] if self.is_timed else []
        return steps

    def _is_invariant(self, op: Op) -> bool:
        if isinstance(op, ops.Special):
            return op.name.startswith(_SAME_IN_EVERY_BLOCK)
        if isinstance(op, ops.SharedBase):
            return self.kernel.cluster == 1
        return isinstance(op, _PURE) and self.invariant.issuperset(op.operands())

    # ---- For launches

    def launch(self, grid: Grid, arguments: list[Array], space: AddressSpace, tensors: list[Tensor]) -> Launch:
        kernel = self.kernel
        agents = Agents(kernel.cluster, -(-kernel.threads // LANES), self.mbarriers)
        return Launch(
            kernel, self.listing, self.sites, agents, self.granule, self.registers, grid, arguments, space, tensors
        )

    def start(self, warp: Warp) -> Coroutine:
        launch = warp.block.launch
        if warp.index not in launch.invariants:
            warp.values = launch.invariants[warp.index] = [None] * len(self.slots)
            for slot, argument in zip(self.arguments, launch.arguments, strict=True):
                warp.values[slot] = argument
            yield from run(self.prologue, warp)
        warp.values = list(launch.invariants[warp.index])
        yield from run(self.body, warp)

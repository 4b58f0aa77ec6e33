"""A kernel in the GPU IR."""

import enum
from dataclasses import dataclass, field

from tilewright.core.target import Target
from tilewright.gpu.config import Config
from tilewright.gpu.ir.ops import Partition, Pipeline
from tilewright.tile.function import Function


class Phase(enum.Enum):
    """How far the lowering has come. From each phase on, the verifier holds the module to one more promise."""

    TILES = "tiles"
    PARTITIONED = "partitioned"  # all work lies in partitions, and both ends of each pipeline keep in step
    DISTRIBUTED = "distributed"  # every tile has a layout, which is the one that its users need
    RELEASED = "released"  # every stage is released once, after its last reader has finished
    FENCED = "fenced"  # every change of proxy has its fence
    ALLOCATED = "allocated"  # all shared memory has its place, and only temporaries overlap
    SYNCHRONISED = "synchronised"  # a barrier lies between any two accesses that conflict


@dataclass(eq=False, kw_only=True)
class Module(Function):
    target: Target
    config: Config = field(default_factory=Config)
    phase: Phase = Phase.TILES
    shared_bytes: int = 0

    def has_reached(self, phase: Phase) -> bool:
        phases = list(Phase)
        return phases.index(self.phase) >= phases.index(phase)

    @property
    def partitions(self) -> list[Partition]:
        """The one that computes comes first."""
        return [op for op in self.body.ops if isinstance(op, Partition)]

    @property
    def pipelines(self) -> list[Pipeline]:
        return [op for op in self.body.ops if isinstance(op, Pipeline)]

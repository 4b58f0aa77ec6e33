"""Sharing out a multiprocessor: how many blocks, how many registers for each team, how deep each ring."""

from dataclasses import dataclass

from tilewright.core.target import Target
from tilewright.gpu.pipeline import BARRIER_BYTES, PRODUCER_THREADS, Buffers
from tilewright.gpu.plan import REGISTER_FILE, Crew, Plan
from tilewright.gpu.survey import Survey
from tilewright.gpu.tiling import Unit

DEEPEST_RING = 8
RESERVED_BYTES = 1024  # the driver's share of shared memory, for each block


@dataclass(frozen=True)
class Registers:
    """Per thread: what a block is launched with, and what the teams have once they have traded."""

    launch: int
    producer: int
    consumer: int

    @staticmethod
    def share(crew: Crew, target: Target, blocks: int, scalar_producer: bool) -> "Registers":
        threads = crew.threads + PRODUCER_THREADS
        launch = min(REGISTER_FILE // (threads * blocks), 255) // 8 * 8
        producer = 40 if scalar_producer else 88
        if scalar_producer and (blocks > 1 or crew.registers > 216):
            producer = 24
        if not target.has_hopper or launch > 232 or launch <= producer:
            return Registers(launch, launch, launch)
        return Registers(
            launch, producer, min((launch * threads - producer * PRODUCER_THREADS) // crew.threads // 8 * 8, 240)
        )

    def suffice(self, crew: Crew) -> bool:
        """Each wgmma must fit the launch's allocation, whatever its team is granted later."""
        widest = max(
            (tiling.instruction[1] // 2 for tiling in crew.tilings.values() if tiling.unit is Unit.WGMMA), default=0
        )
        return self.consumer >= crew.registers and self.launch >= widest + 32


def deepen(survey: Survey, rings: list[Buffers], plan: Plan, used: int, blocks: int, persistent: bool) -> bool:
    """Sets the depth of each ring from the room left. False if the least that works does not fit."""
    room = (plan.target.shared_bytes + RESERVED_BYTES) // blocks - RESERVED_BYTES - -(-used // 1024) * 1024
    loops = {buffers: survey.loop_depth(buffers.rings[0].first) for buffers in rings}
    innermost = [buffers for buffers in rings if loops[buffers] == max(loops.values()) and loops[buffers]]
    for buffers in rings:  # A wgmma in flight holds one stage while the next trip waits for another.
        buffers.depth = 2 if loops[buffers] and plan.allows("in_flight") else 1

    def fits() -> bool:
        return sum(each.depth * (each.stage_bytes + 2 * BARRIER_BYTES) for each in rings) <= room

    def grow(chosen: list[Buffers], limit: int) -> None:
        while chosen and chosen[0].depth < limit and fits():
            for buffers in chosen:
                buffers.depth += 1
            if not fits():
                for buffers in chosen:
                    buffers.depth -= 1
                return

    hints = [stream.op.latency or 0 for buffers in innermost for ring in buffers.rings for stream in ring.streams]
    grow(innermost, 3)
    for buffers in sorted(innermost, key=lambda buffers: buffers.stage_bytes):
        grow([buffers], 2)
    grow([buffers for buffers in rings if not loops[buffers]], 2 if persistent else 1)
    grow(innermost, max([4, *hints]) if all(hints) else DEEPEST_RING)
    return fits()

"""The tracks that the page and the trace draw, with their stretches placed in time."""

from dataclasses import dataclass

import numpy as np

from tilewright.gpu.analysis.stretches import Cause
from tilewright.profiler.reading import Track
from tilewright.profiler.results import KernelProfile


@dataclass(frozen=True)
class Lane:
    """Times are microseconds from the launch's start, or on the simulator instructions from the warp's."""

    track: Track
    name: str
    start: float
    per_cycle: float
    stretches: np.ndarray
    cycles: np.ndarray

    @property
    def edges(self) -> np.ndarray:
        """The time at which each stretch starts, and then that at which the last ends."""
        return self.start + self.per_cycle * np.concatenate(([0], np.cumsum(self.cycles)))


def lanes_of(kernel: KernelProfile, most_blocks: int, most_stretches: int) -> list[Lane]:
    """Of blocks that are spread over the grid, each with its producer first."""
    blocks = sorted({track.block for track in kernel._tracks})
    chosen = {blocks[i] for i in np.linspace(0, len(blocks) - 1, most_blocks).round().astype(int)}
    tracks = [track for track in kernel._tracks if track.block in chosen]
    tracks.sort(key=lambda track: (track.block, track.role != "producer", track.warpgroup))
    origin, lanes = min(track.started for track in kernel._tracks), []
    for track in tracks:
        is_alone = sum((other.block, other.role) == (track.block, track.role) for other in tracks) == 1
        name = track.role if is_alone else f"{track.role} {track.warpgroup}"
        start, per_cycle = ((track.started - origin) / 1000, 1 / kernel._megahertz) if kernel._megahertz else (0, 1)
        start += track.skipped_cycles * per_cycle
        shown = slice(most_stretches)
        lanes.append(Lane(track, name, start, per_cycle, track.stretches[shown], track.cycles[shown]))
    return lanes


def chief_cause(causes: dict[Cause, float]) -> Cause:
    return max(causes, key=causes.__getitem__)

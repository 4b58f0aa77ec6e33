"""Running a grid: blocks go in order, and take turns only when one waits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.backends.interp.execution import Pause, Program, Run
from tilewright.backends.interp.state import Frame, Launch
from tilewright.core.errors import TileCheckError
from tilewright.tile.ops import GridBarrier


@dataclass(eq=False)
class _Task:
    frame: Frame
    run: Run
    pause: Pause | None = None

    @property
    def at_barrier(self) -> bool:
        return self.pause is not None and isinstance(self.pause.op, GridBarrier)

    @property
    def waits(self) -> bool:
        return self.at_barrier or (self.pause is not None and self.pause.stuck_at == self.frame.launch.changes)

    def finishes(self) -> bool:
        """Takes a turn, if that can lead anywhere."""
        if not self.waits:
            self.pause = next(self.run, None)
        if self.pause is None:
            for observer in self.frame.launch.observers:
                observer.retire(self.frame)
        return self.pause is None


def _tasks(program: Program, launch: Launch) -> Iterator[_Task]:
    given = program.constants | launch.slots
    width, height, _ = launch.grid
    for number in range(math.prod(launch.grid)):
        frame = Frame(launch, (number % width, number // width % height, number // (width * height)), given)
        yield _Task(frame, program.run(program.function.body, frame))


def run_grid(program: Program, launch: Launch) -> None:
    """Runs every block to its end, with as few alive at once as their waits allow."""
    unstarted = _tasks(program, launch)
    alive = [next(unstarted)]
    with np.errstate(all="ignore"):
        while alive:
            left = [task for task in alive if not task.finishes()]
            all_wait = all(task.waits for task in left)
            wanted = max(len(left), 1) if all_wait else int(len(left) == len(alive))
            alive = left + list(itertools.islice(unstarted, wanted))
            if left and all_wait and len(alive) == len(left):
                _pass_barrier(alive, launch)
        for observer in launch.observers:
            observer.finish()


def _pass_barrier(alive: list[_Task], launch: Launch) -> None:
    """Lets blocks that all wait go on, if they are the whole grid and all at a barrier."""
    total = math.prod(launch.grid)
    if sum(task.at_barrier for task in alive) < total:
        raise _deadlock(alive, total)
    for observer in launch.observers:
        observer.barrier()
    for task in alive:
        task.pause = None


def _deadlock(alive: list[_Task], total: int) -> TileCheckError:
    culprit = min(alive, key=lambda task: task.at_barrier)
    assert culprit.pause is not None
    awaited = "at a grid barrier that not every block reaches" if culprit.at_barrier else "in a loop that cannot end"
    message = f"Deadlock: {culprit.frame} waits {awaited}"
    if total > 1:
        message += f"; of the {total} blocks, {len(alive)} wait and {total - len(alive)} have finished"
    return TileCheckError(message, culprit.pause.op.loc)

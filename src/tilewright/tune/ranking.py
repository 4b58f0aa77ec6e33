"""Orders configurations by the estimate of their time, which takes neither a GPU nor NVRTC."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.core.errors import TileError
from tilewright.jobs.deadline import Deadline
from tilewright.runtime import estimating, pipeline
from tilewright.runtime.arguments import bind
from tilewright.runtime.prepared import checked_grid
from tilewright.runtime.tracing import Call


@dataclass(frozen=True)
class Ranked:
    """A configuration that cannot be lowered has an `error`, and takes for ever."""

    position: int  # among the calls
    microseconds: float
    error: Exception | None = None
    is_repeat: bool = False  # of an earlier one's code and grid, as when a hint changes nothing


def ranked(calls: Sequence[Call], grids: Sequence[Sequence[int]], stream: int | None) -> list[Ranked]:
    """The most promising first. Repeats come after all that differ, since timing them would tell nothing new."""
    from tilewright.gpu.estimate.report import estimate

    found, seen = [], set()
    for position, (call, grid) in enumerate(zip(calls, grids)):
        if not isinstance(pipeline.compiler_of(call.function), pipeline.TileCompiler):
            raise TypeError(f"`measure` needs a tile kernel, and {call.function.__name__} is not one")
        try:
            blocks, binding = checked_grid(grid), bind(call.function, call.args, stream)
            target = estimating.target_for(binding, None)
            _, lowered = Deadline(call.function.__name__).run(estimating.lowered, call.function, binding, target)
        except (TileError, TypeError, ValueError) as error:
            found.append(Ranked(position, math.inf, error))
            continue
        microseconds = estimate(lowered.module, estimating.launch_of(binding, blocks, target)).microseconds
        code = binding.specs, blocks, lowered.module.config, microseconds
        found.append(Ranked(position, microseconds, is_repeat=code in seen))
        seen.add(code)
    return sorted(found, key=lambda each: (each.error is not None, each.is_repeat, each.microseconds))

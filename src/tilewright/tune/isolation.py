"""Tries a launch in another process, on copies of its arrays, where a hang or a fault harms nothing."""

import dataclasses
import math
from contextlib import ExitStack

import numpy as np

from tilewright.backends.base import Grid
from tilewright.core import settings
from tilewright.core.modes import MemoryScope
from tilewright.core.settings import Settings
from tilewright.ir.control import Loop
from tilewright.ir.nodes import Op
from tilewright.jobs import tasks, workers
from tilewright.jobs.deadline import Deadline
from tilewright.runtime import pipeline, staging
from tilewright.runtime.arguments import Argument, Binding
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.choice import Choice
from tilewright.runtime.launch import Launch
from tilewright.runtime.usage import usage_of
from tilewright.tile import ops
from tilewright.tile.aliasing import FOREIGN, Aliasing
from tilewright.tile.foreign import PerBlock, PerElement
from tilewright.tile.text import format_function, parse_function
from tilewright.tune.rig import Rig, rig_for

DEFAULT_SECONDS = 30.0
MOST_BYTES = 256 << 20  # that are copied unasked
_NATIVE = ("cpu", "cuda", "tileir")
_HAZARDS = Loop, ops.GridBarrier, ops.Assert, ops.Assume, ops.Advance, ops.ListItem, PerBlock, PerElement


def try_isolated(launch: Launch, rig: Rig, seconds: float | None) -> None:
    """Raises TimeoutError if the run takes longer than `seconds`, or else what the run raises.

    With None, the launch is tried only if it needs that and it can be done. With infinity, it never is.
    """
    is_asked, seconds = seconds is not None, DEFAULT_SECONDS if seconds is None else seconds
    if seconds == math.inf or not (is_asked or _is_worth_isolating(launch)):
        return
    arguments = staging.mapped(
        launch.binding.arguments, lambda each: dataclasses.replace(each, owner=None, producer=None)
    )
    images = {span: rig.read(*span) for span in staging.joined_bounds(arguments)}
    text = format_function(launch.compiled.ir, locations=True)
    with workers.borrowed() as worker:
        try:
            worker.call(_set_up, text, launch.grid, launch.choice, settings.current(), arguments, images)
        except Exception:  # as when the GPU has no room for a second process
            worker.close()
            if is_asked:
                raise
            return
        try:
            worker.call(_run, is_late=tasks.after(seconds))
        except TimeoutError:
            raise TimeoutError(f"one run took longer than {seconds:g} s; see single_run_timeout_sec") from None
        except Exception:
            worker.close()  # after a fault, its CUDA context is of no more use
            raise


def _is_worth_isolating(launch: Launch) -> bool:
    """Whether it could hang or fault, would do the same on copies of its arrays, and those are quick to make."""
    ir = launch.compiled.ir
    if launch.choice.backend.name not in _NATIVE or not any(map(_is_hazard, ir.body.walk())):
        return False
    aliasing, accesses = Aliasing(ir), [op for op in ir.body.walk() if isinstance(op, ops.Access)]
    if any(op.scope is MemoryScope.SYS or op.array.multicast or FOREIGN in aliasing.origins(op) for op in accesses):
        return False
    return sum(stop - start for start, stop in staging.joined_bounds(launch.binding.arguments)) <= MOST_BYTES


def _is_hazard(op: Op) -> bool:
    return isinstance(op, _HAZARDS) or not getattr(op, "checked", True)


_pending: list[tuple[Launch, Rig, ExitStack]] = []
"""In the worker, the launch that is set up. Compiling and copying do not count against the time limit."""


def _set_up(
    text: str,
    grid: Grid,
    choice: Choice,
    current: Settings,
    arguments: list[Argument],
    images: dict[tuple[int, int], np.ndarray],
) -> None:
    ir = parse_function(text)
    current = dataclasses.replace(current, compiler_timeout=None, log_ir=False)
    executable = pipeline.build(ir, choice.backend, choice.target, current, Deadline(ir.name, current))
    stack = ExitStack()
    rig = stack.enter_context(rig_for(choice, 0))
    shifts = {}
    for (start, stop), data in images.items():
        room = stack.enter_context(rig.scratch(data.size + staging.ALIGNMENT))
        shifts[start, stop] = shift = staging.aligned_shift(start, room)
        rig.put(start + shift, data)

    def moved(buffer: Buffer) -> Buffer:
        return dataclasses.replace(buffer, address=staging.shifted(buffer, shifts))

    binding = Binding((), staging.mapped(arguments, moved), choice.device)
    _pending.append((Launch(grid, 0, binding, choice, pipeline.Compiled(executable, usage_of(ir), ir)), rig, stack))


def _run() -> None:
    launch, rig, stack = _pending.pop()
    with stack:
        launch.run()
        rig.wait()

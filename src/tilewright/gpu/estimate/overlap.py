"""How the times of things that run side by side add up."""

from typing import TypeAlias

import numpy as np

from tilewright.gpu.estimate.cards import Card
from tilewright.ir.numerics import Array

Cycles: TypeAlias = Array | float

SHARPNESS = 4
"""Overlap is never perfect: times combine as this norm, so two equal ones take 19% longer than either alone."""
CONTENDING = 2
"""The norm for the tensor cores and the other pipes, which also compete for the schedulers and the registers."""
BUFFERED = 8
"""The norm for a pipeline and its consumer, between which the stages even out most of the jitter."""


def together(*times: Cycles, sharpness: int = SHARPNESS) -> Cycles:
    """The time of things that use different resources at once.

    >>> [round(together(100, other)) for other in (0, 50, 100)]
    [100, 102, 119]
    """
    return sum(np.float64(time) ** sharpness for time in times) ** (1 / sharpness)


def interleaved(count: float, alone: Cycles, busy: Cycles) -> Cycles:
    """The time of `count` equal jobs that fill each other's pauses.

    Each takes `alone` by itself, and for `busy` of that keeps the resource that all need most.

    >>> [round(interleaved(count, alone=100, busy=25)) for count in (1, 2, 4, 8)]
    [100, 101, 119, 203]
    """
    crowding = (count * busy) ** SHARPNESS - busy**SHARPNESS
    return (np.maximum(alone, busy) ** SHARPNESS + crowding) ** (1 / SHARPNESS)


def stage_interval(card: Card, stages: int, stage_bytes: int, held: Cycles, in_l2: Cycles = 0) -> Cycles:
    """The least cycles between two stages of a pipeline, whose consumer has `held` each.

    A stage goes round: it is asked for, its bytes arrive, it is read, and it is released. `in_l2` is the time that a
    busy L2 takes to serve it.
    """
    arriving = np.maximum(stage_bytes / card.port_bytes, in_l2)
    return (card.memory_latency + card.queueing + arriving + held) / stages

"""The operations that the profiler adds to a finished module, and the log that they write."""

from dataclasses import dataclass

from tilewright.ir.nodes import Block, Effect, Op, Value, operation

RECORD_BYTES = 8
END = (1 << 32) - 1
"""In place of a stretch's number, in a track's last probe."""
SKIPPED = END - 1
"""Likewise, where a persistent block begins work that it does not record."""
PORTIONS = 4
"""A persistent block records in only one of so many portions of its work, so the probes slow it by that much less."""
END_SLOTS = 32
END_SLOT_RECORDS = 16
"""Every block reports when it ends, at one of so many places. They lie a line of L2 apart, lest the blocks queue."""
HEAD_RECORDS = END_SLOTS * END_SLOT_RECORDS
CLOSING_ROWS = 2
"""Kept free for the last probe and the time of the end, however many probes came before."""


@dataclass(frozen=True)
class Log:
    """An array of 64-bit records: the slots for the blocks' ends, and then `rows` with a column for each track.

    A track is what one thread records for its warpgroup. Its column has the nanosecond of its start, a record for
    each probe that it passed, and after the probe `END` the nanosecond of its end. A probe's record has the cycle in
    its low half, and the number of the stretch that begins there in its high one.

    With tracks side by side, all end at the same address. So one register holds a thread's whole state: the offset
    of its next record, which lies beyond that address if the log is full or if the thread records nothing.
    """

    blocks: int  # that record
    tracks_per_block: int
    rows: int

    @property
    def tracks(self) -> int:
        return self.blocks * self.tracks_per_block

    @property
    def records(self) -> int:
        return HEAD_RECORDS + self.rows * self.tracks


@operation("g.start_recording", Effect.OTHER)
class StartRecording(Op):
    """Gives a partition's cursor in the log at `base`. Its warpgroups have a block's tracks from `first_track` on.

    The hardware's block n takes the place `n * multiplier & mask` among the log's blocks, if there is such a place.
    This is also the probe for the partition's first `stretch`.
    """

    base: Value
    multiplier: Value
    mask: Value
    log: Log
    first_track: int
    stretch: int


class Recording(Op):
    cursor: Value

    @property
    def start(self) -> StartRecording:
        assert isinstance(self.cursor.op, StartRecording)
        return self.cursor.op


@operation("g.sampled", Effect.OTHER)
class Sampled(Recording):
    """Runs the body as it is in a block that records, and in all others a copy without the profiler's operations."""

    cursor: Value
    body: Block


@operation("g.sampled_loop", Effect.OTHER)
class SampledLoop(Recording):
    """A persistent ForEachBlock. Outside the portion that this block records, it runs such a copy of its body."""

    cursor: Value
    body: Block


@operation("g.probe", Effect.OTHER)
class Probe(Recording):
    """Records that a stretch begins now, and so that the one before has ended."""

    cursor: Value
    stretch: int


@operation("g.await_load", Effect.OTHER)
class AwaitLoad(Recording):
    """Waits until a tile that was loaded has arrived, which otherwise the first instruction that uses it would."""

    cursor: Value
    tile: Value


@operation("g.stop_recording", Effect.OTHER)
class StopRecording(Recording):
    cursor: Value

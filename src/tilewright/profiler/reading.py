"""From a log's records to tracks, and from those to the time of each line."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.location import Location
from tilewright.gpu.analysis.stretches import Cause
from tilewright.gpu.ir.probes import CLOSING_ROWS, END, HEAD_RECORDS, SKIPPED
from tilewright.gpu.passes.insert_probes import Probes

WRAP = 1 << 32
"""Of the probes' cycles, which takes about two seconds."""
LEAST_NANOSECONDS = 5000
"""Of a track from which the clock's rate is found. The card's timer has steps of 32 ns, or before Hopper of 1,024."""
ALONE = 0.9
"""A line that should take this share of a stretch counts as having been timed by itself."""


@dataclass(frozen=True, eq=False)
class Track:
    """What one warpgroup of one block did: a row of stretches, each by its number and its cycles."""

    block: int
    role: str
    warpgroup: int  # among the block's
    started: int  # the card's nanosecond
    ended: int
    skipped_cycles: int
    """From its start to its first stretch. A persistent block records only a portion of its work."""
    stretches: np.ndarray
    cycles: np.ndarray
    is_cut: bool
    """Whether its log was full before its end."""
    whole_cycles: int
    """From its first probe to its last, modulo `WRAP`."""


@dataclass(frozen=True)
class Line:
    """The time that warps of one role spend on one activity at one line."""

    loc: Location | None
    role: str
    activity: str
    share: float
    """Of all the time of such warps."""
    is_apportioned: bool
    """Whether most of it was timed together with other lines, and divided among them by their estimated costs."""


def tracks_in(records: np.ndarray, probes: Probes, blocks: Sequence[int]) -> Iterator[Track]:
    log = probes.log
    columns = records[HEAD_RECORDS : log.records].reshape(log.rows, log.tracks).T
    for number, column in enumerate(columns):
        numbers, clocks = (column[1:] >> 32).astype(np.int64), (column[1:] % WRAP).astype(np.int64)
        ends = np.flatnonzero(numbers == END)
        if not ends.size:  # The grid has no block for this place.
            continue
        last = int(ends[0])
        is_cut = last + 1 + CLOSING_ROWS == log.rows
        count = last - is_cut  # In a full log, the last stretch has no end.
        cycles = np.diff(clocks[: count + 1]) % WRAP
        if (portion := _recorded_portion(numbers[:count], probes)) is None:
            continue
        place, warpgroup = divmod(number, log.tracks_per_block)
        yield Track(
            block=blocks[place],
            role=probes.roles[warpgroup],
            warpgroup=warpgroup,
            started=int(column[0]),
            ended=int(column[last + 2]),
            skipped_cycles=int(cycles[: portion.start].sum()),
            stretches=numbers[portion].astype(np.int32),
            cycles=cycles[portion],
            is_cut=bool(is_cut and portion.stop == count),
            whole_cycles=int(clocks[last] - clocks[0]) % WRAP,
        )


def _recorded_portion(numbers: np.ndarray, probes: Probes) -> slice | None:
    """The stretches between those that were skipped. A block's start and end count only if they adjoin its portion."""
    openings, skips = np.flatnonzero(np.isin(numbers, list(probes.openings))), np.flatnonzero(numbers == SKIPPED)
    if not openings.size:
        return None
    return slice(skips[skips < openings[0]].max(initial=-1) + 1, skips[skips > openings[0]].min(initial=numbers.size))


def nanoseconds_of(records: np.ndarray, tracks: Sequence[Track]) -> int:
    """From the start of the first block, which is always among those that record, to the end of the last."""
    ended = max(int(records[:HEAD_RECORDS].max()), *(track.ended for track in tracks))
    return ended - min(track.started for track in tracks)


def megahertz_of(tracks: Sequence[Track], nominal: float) -> float:
    """The multiprocessors' real clock, if the tracks are long enough for the card's timer to tell."""
    unwrapped = [track for track in tracks if (track.ended - track.started) * nominal / 1000 < WRAP / 2]
    nanoseconds = sum(track.ended - track.started for track in unwrapped)
    if nanoseconds < LEAST_NANOSECONDS * max(len(unwrapped), 1):
        return nominal
    return 1000 * sum(track.whole_cycles for track in unwrapped) / nanoseconds


def lines_of(tracks: Sequence[Track], probes: Probes) -> Iterator[Line]:
    """For each role in turn, the largest share first."""
    for role in dict.fromkeys(probes.roles):
        own = [track for track in tracks if track.role == role]
        totals = np.sum([np.bincount(track.stretches, track.cycles, len(probes.stretches)) for track in own], axis=0)
        shares: dict[Cause, float] = defaultdict(float)
        apportioned: dict[Cause, float] = defaultdict(float)
        for share, causes in zip(totals / max(np.sum(totals), 1), probes.stretches):
            for cause, part in causes.items():
                shares[cause] += float(share * part)
                apportioned[cause] += float(share * part) * (part < ALONE)
        for cause, share in sorted(shares.items(), key=lambda pair: -pair[1]):
            if share:
                yield Line(cause.loc, role, str(cause.activity), share, apportioned[cause] > share / 2)

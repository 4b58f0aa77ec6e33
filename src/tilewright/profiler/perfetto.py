"""A profile in Chrome's trace event format, which Perfetto opens: a process for each block, a thread for each lane."""

from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import Any

from tilewright.profiler import findings
from tilewright.profiler.results import KernelProfile
from tilewright.profiler.timeline import Lane, chief_cause, lanes_of

VERSION = 1
# An event takes about 150 bytes, so these keep a kernel's trace below 15 MB.
MOST_BLOCKS = 4
MOST_STRETCHES = 8000


def trace_of(kernels: Sequence[KernelProfile]) -> dict[str, Any]:
    """Each kernel starts at time 0. The simulator's instructions are shown as microseconds."""
    events: list[dict[str, Any]] = []
    processes, threads = count(1), count(1000)
    for kernel in kernels:
        for block, lanes in groupby(lanes_of(kernel, MOST_BLOCKS, MOST_STRETCHES), lambda lane: lane.track.block):
            pid = next(processes)
            name = f"{findings.heading(kernel)}: block {block}"
            events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
            for lane in lanes:
                where = {"pid": pid, "tid": next(threads)}
                events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": lane.name}})
                events += [event | where for event in _events(kernel, lane)]
    return {
        "traceEvents": events,
        "displayTimeUnit": "ns",
        "otherData": {"format": "tilewright profile", "version": VERSION},
    }


def _events(kernel: KernelProfile, lane: Lane) -> Iterator[dict[str, Any]]:
    """Edges are rounded to nanoseconds before they are subtracted, since Perfetto drops slices that overlap."""
    source = {(row.file, row.line): row.text.strip() for row in kernel._listing}
    labels = []
    for loc, activity in map(chief_cause, kernel._stretches):
        text = source.get((loc.file, loc.line), "") if loc else ""
        labels.append({"name": f"{activity}, line {findings.place(loc)}", "cat": activity, "args": {"source": text}})
    edges = (lane.edges * 1000).round().tolist()
    for stretch, start, end in zip(lane.stretches.tolist(), edges, edges[1:]):
        if end > start:
            yield {"ph": "X", "ts": start / 1000, "dur": (end - start) / 1000, **labels[stretch]}

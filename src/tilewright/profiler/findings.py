"""What a profile means, in the words that the printed report and the page share."""

import os

from tilewright.core.location import Location
from tilewright.gpu.analysis.stretches import Activity
from tilewright.profiler.reading import Line
from tilewright.profiler.results import KernelProfile

NEAR_THE_PEAK = 0.75
"""From this share on, the work itself is named and no line. Starting and ending a launch take much of the rest."""
WORTH_NAMING = 0.15
"""The least share of the computing warps' time that a finding is about."""
MOST_NAMED = 3
NEARLY_ALL = 0.9

MEANINGS = {
    Activity.ARITHMETIC: "computing. Try approximate functions, narrower types, or doing less of it in the loop",
    Activity.MATMUL: "multiplying, or waiting for the tensor cores to finish",
    Activity.EXCHANGE: "trading elements through shared memory, and waiting for the slowest warp there",
    Activity.LOAD: "waiting for a load of their own, which nothing fetches ahead",
    Activity.STORE: "storing",
    Activity.ATOMIC: "in atomics. Reduce within the block first, so as to make fewer",
    Activity.COPY: "issuing asynchronous loads",
    Activity.FULL_STAGE: "waiting for the producer's tiles. Larger tiles do more work for each byte",
    Activity.EMPTY_STAGE: "waiting for the consumers to free a stage",
    Activity.TURN: "waiting while another warpgroup has the tensor cores",
    Activity.BARRIER: "waiting for each other, or for another kernel",
    Activity.FENCE: "ordering memory. `memory_order=ct.MemoryOrder.RELAXED` needs no fence, and suits sums and counts",
    Activity.DRAIN: "waiting for TMA to finish their stores",
    Activity.FOREIGN: "in per-thread code, or printing",
}


def heading(kernel: KernelProfile) -> str:
    x, y, z = kernel.grid
    sides = (x, y, z) if z > 1 else (x, y) if y > 1 else (x,)
    return f"{kernel.name}, grid {' x '.join(map(str, sides))}"


def rate(count: float, unit: str) -> str:
    """
    >>> rate(7.503e14, "FLOP/s"), rate(2.5e9, "B/s")
    ('750 TFLOP/s', '2.5 GB/s')
    """
    for power, prefix in (15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k"):
        if count >= 0.9995 * 10**power:
            return f"{count / 10**power:.3g} {prefix}{unit}"
    return f"{count:.3g} {unit}"


def place(loc: Location | None) -> str:
    """A line's number, after its file's name unless that is the kernel's. A helper's says where the kernel calls it."""
    if loc is None:
        return "?"
    call, *_ = loc.chain()
    own = str(loc.line) if loc.file == call.file else f"{os.path.basename(loc.file)}:{loc.line}"
    return f"{own} from {call.line}" if loc.caller else own


def findings(kernel: KernelProfile) -> list[str]:
    """What to look at first. Where warps wait matters only if the card is idle meanwhile."""
    if kernel.microseconds is not None:
        if (kernel.share_of_peak_bytes or 0) >= NEAR_THE_PEAK:
            return ["Memory is near its peak. To go faster, the kernel has to move fewer bytes."]
        if (kernel.share_of_peak_flops or 0) >= NEAR_THE_PEAK:
            return ["The card computes near its peak. To go faster, the kernel needs less work or narrower operands."]
    by_place: dict[str, list[Line]] = {}
    for line in kernel.lines:
        if line.role == kernel.lines[0].role:
            by_place.setdefault(place(line.loc), []).append(line)
    ranked = sorted(by_place.values(), key=_share, reverse=True)
    named = ranked[:1] + [lines for lines in ranked[1:MOST_NAMED] if _share(lines) >= WORTH_NAMING]
    general = [f"The estimate adds: {each.text}." for each in kernel.estimate.advice if each.loc is None]
    return [_finding(kernel, lines) for lines in named] + general[:1]


def _share(lines: list[Line]) -> float:
    return sum(line.share for line in lines)


def _finding(kernel: KernelProfile, lines: list[Line]) -> str:
    """For the activities at one place, the largest first."""
    chief = lines[0]
    text = f"Line {place(chief.loc)} takes {_share(lines):.0%} of the {chief.role} warps' "
    if kernel.microseconds is None:
        text += "instructions."
    else:
        mostly = "" if chief.share >= NEARLY_ALL * _share(lines) else "above all "
        text += f"time, {mostly}{MEANINGS[Activity(chief.activity)]}."
    advice = [each.text for each in kernel.estimate.advice if _is_same_line(each.loc, chief.loc)]
    return f"{text} The estimate adds: {advice[0]}." if advice else text


def _is_same_line(one: Location | None, other: Location | None) -> bool:
    return one is not None and other is not None and (one.file, one.line) == (other.file, other.line)

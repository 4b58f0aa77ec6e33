"""One HTML file that holds profiles and the script that draws them."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources
from typing import Any

from tilewright.core.location import Location
from tilewright.profiler import findings
from tilewright.profiler.results import KernelProfile
from tilewright.profiler.timeline import lanes_of

VERSION = 1
# A stretch takes about 7 bytes, so these keep a kernel's part of the page below 1 MB.
MOST_BLOCKS = 6
MOST_STRETCHES = 6000


def render(kernels: Sequence[KernelProfile], remarks: Sequence[str]) -> str:
    """Names and source reach the page as JSON without a `<`, and its script shows them only as text."""
    data = {"version": VERSION, "kernels": list(map(_kernel, kernels)), "remarks": list(remarks)}
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return resources.files(__package__).joinpath("page.html").read_text("utf-8").replace("{{profile}}", text)


def _kernel(kernel: KernelProfile) -> dict[str, Any]:
    numbers = {(row.file, row.line): number for number, row in enumerate(kernel._listing)}

    def rows(loc: Location | None) -> list[int]:
        """In the listing: the line itself, and then those that call it."""
        places = [(place.file, place.line) for place in (loc.chain() if loc else ())]
        return [numbers[place] for place in reversed(places) if place in numbers]

    estimate = kernel.estimate
    return {
        "name": kernel.name,
        "heading": findings.heading(kernel),
        "arrays": kernel._arrays,
        "launches": kernel.launches,
        "microseconds": kernel.microseconds,
        "megahertz": kernel._megahertz,
        "work": asdict(kernel.work),
        "estimate": {"card": estimate.card, "microseconds": estimate.microseconds, "bound": estimate.bound},
        "findings": findings.findings(kernel),
        "notes": kernel.notes,
        "listing": [row._asdict() for row in kernel._listing],
        "decisions": [{"rows": rows(each.loc), "text": each.text} for each in kernel._decisions],
        "lines": [
            {
                "rows": rows(line.loc),
                "role": line.role,
                "activity": line.activity,
                "share": line.share,
                "isApportioned": line.is_apportioned,
            }
            for line in kernel.lines
        ],
        "stretches": [
            [{"rows": rows(loc), "activity": activity, "part": part} for (loc, activity), part in causes.items()]
            for causes in kernel._stretches
        ],
        "lanes": [
            {
                "block": lane.track.block,
                "name": lane.name,
                "start": lane.start,
                "perCycle": lane.per_cycle,
                "stretches": lane.stretches.tolist(),
                "cycles": lane.cycles.tolist(),
                "isCut": lane.track.is_cut or lane.cycles.size < lane.track.cycles.size,
            }
            for lane in lanes_of(kernel, MOST_BLOCKS, MOST_STRETCHES)
        ],
    }

"""One HTML file that holds a trace and the script that draws it."""

import json
from importlib import resources
from typing import Any

from tilewright.backends.interp.trace.recorder import Recorder, Trace, drawing_order
from tilewright.core.location import listing
from tilewright.ir.nodes import Effect


def render(trace: Trace, title: str) -> str:
    """Names and source reach the page as JSON without a `<`, and its script shows them only as text."""
    launches = [_launch(recorder) for recorder in trace.launches]
    data = {"version": 1, "title": title, "launches": launches, "leftOut": trace.left_out}
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return resources.files(__package__).joinpath("page.html").read_text("utf-8").replace("{{trace}}", text)


def _launch(recorder: Recorder) -> dict[str, Any]:
    function = recorder.function
    source = listing(function.loc, *(op.loc for op in function.body.walk()))
    row_of = {(row.file, row.line): number for number, row in enumerate(source)}
    sites = {op: number for number, op in enumerate(dict.fromkeys(touch.op for touch in recorder.touches))}
    width, height, _ = recorder.grid
    touches: dict[Any, list[Any]] = {array: [] for array in recorder.arrays}
    for touch in recorder.touches:
        x, y, z = touch.block
        touches[touch.array].append([x + width * (y + height * z), sites[touch.op], touch.rectangles])
    return {
        "kernel": function.name,
        "grid": recorder.grid,
        "cut": recorder.room <= 0,
        "listing": [row._asdict() for row in source],
        "sites": [
            {
                "what": op.mnemonic,
                "writes": Effect.WRITE in op.effect,
                "rows": [row_of[place.file, place.line] for place in (op.loc.chain() if op.loc else ())],
            }
            for op in sites
        ],
        "arrays": [
            {
                "name": array.name,
                "dtype": array.window.dtype.name,
                "shape": array.window.extents,
                "order": drawing_order(array.window.extents),
                "touches": found,
            }
            for array, found in touches.items()
        ],
    }

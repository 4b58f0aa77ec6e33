"""What a trace records, and what its page shows in a browser."""

import html
import json
import re

import numpy as np
import pytest
from browser import visit

import tilewright as ct
from tilewright.backends.interp import trace
from tilewright.backends.interp.trace import recorder
from tilewright.cli import main


@ct.kernel
def overlapping(x, out):
    tile = ct.load(x, (ct.bid(0), 0), (2, 4))  # </script><img src=x onerror="document.title='broken'"> {{trace}}
    ct.store(out.slice(0, ct.bid(0), ct.bid(0) + 2), (0, 0), tile)


def traced(kernel, blocks, *args, launches=1):
    with trace.recording() as recorded, ct.backend("interp"):
        for _ in range(launches):
            ct.launch(None, (blocks,), kernel, args)
    return recorded


def rectangles(recorded):
    return [(touch.array.name, touch.block[0], touch.rectangles) for touch in recorded.launches[0].touches]


def test_tiles_are_clipped_and_placed_in_the_argument_whatever_its_strides():
    x, out = np.zeros((3, 3), np.int32).T[::-1], np.zeros((4, 8), np.int32)[:, ::2]
    assert rectangles(traced(overlapping, 2, x, out)) == [
        ("x", 0, [[0, 0, 2, 3]]),
        ("out", 0, [[0, 0, 2, 4]]),
        ("x", 1, [[2, 0, 1, 3]]),
        ("out", 1, [[1, 0, 2, 4]]),
    ]


def test_scattered_elements_are_covered_exactly():
    @ct.kernel
    def scatter(out, chosen):
        at = ct.arange(128, dtype=ct.int32)
        ct.scatter(out, (at // 64, at // 8 % 8, at % 8), 1, mask=ct.load(chosen, 0, 128))

    out, drawn = np.zeros((2, 5, 7), np.int32), np.zeros((10, 7), np.int32)
    recorded = traced(scatter, 1, out, np.random.default_rng(0).random(128) < 0.7)
    for row, column, height, width in rectangles(recorded)[-1][2]:
        drawn[row : row + height, column : column + width] += 1
    assert out.any() and (drawn == out.reshape(10, 7)).all()


def test_the_limits_are_told(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_LAUNCHES", 2)
    monkeypatch.setattr(recorder, "MOST_RECTANGLES", 3)
    page = trace.render(traced(overlapping, 2, *np.zeros((2, 4, 4), np.int32), launches=5), "")
    data = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    assert data["leftOut"] == 3 and [launch["cut"] for launch in data["launches"]] == [True, True]


def test_the_command_refuses_to_overwrite_a_program(tmp_path, capsys):
    (program := tmp_path / "program.py").write_text("kept")
    assert main(["trace", "-o", str(program), "other.py"]) == 2
    assert "no name for a page" in capsys.readouterr().err and program.read_text() == "kept"


VISIT = """
const canvas = () => document.querySelectorAll("canvas")[1];
const colours = () => [0, 1, 2, 3].map((row) =>
  [...canvas().getContext("2d").getImageData(16, row * 32 + 16, 1, 1).data].join());
const point = (type, row) => {
  const {left, top} = canvas().getBoundingClientRect();
  canvas().dispatchEvent(new MouseEvent(type, {clientX: left + 48, clientY: top + row * 32 + 16}));
};
const texts = (selector) => [...document.querySelectorAll(selector)].map((each) => each.textContent);
const seen = {title: document.title, images: document.images.length, lines: texts(".line"), all: colours()};
point("mousemove", 1);
Object.assign(seen, {detail: texts("#detail")[0], lit: texts(".lit")});
point("click", 2);
seen.oneBlock = colours();
document.querySelector("button.line").click();
seen.oneLine = colours();
document.body.textContent = JSON.stringify(seen);
"""


def test_the_page_in_a_browser(tmp_path):
    page = trace.render(traced(overlapping, 2, *np.zeros((2, 4, 4), np.int32)), "<b>é</b>.py")
    seen = visit(page, VISIT, tmp_path)
    assert seen["title"] == "Trace of <b>é</b>.py" and seen["images"] == 0
    assert seen["lines"][1].endswith("""</script><img src=x onerror="document.title='broken'"> {{trace}}""")
    first, both, second, nobody = seen["all"]
    assert (both, nobody) == ("225,29,72,255", "0,0,0,0") and len({first, both, second, nobody}) == 4
    line = overlapping.__wrapped__.__code__.co_firstlineno + 3
    assert seen["detail"].split("\n  ") == ["out[1, 1]", *(f"block ({x}, 0, 0): store on line {line}" for x in (0, 1))]
    assert seen["lit"] == seen["lines"][2:]
    assert seen["oneBlock"] == [nobody, second, second, nobody]
    assert seen["oneLine"] == [nobody] * 4


POINT_AT_A_PLANE = """
const canvas = document.querySelectorAll("canvas")[1], {left, bottom} = canvas.getBoundingClientRect();
canvas.dispatchEvent(new MouseEvent("mousemove", {clientX: left + 2, clientY: bottom - 2}));
const labels = [...document.querySelectorAll(".plane")].map((each) => each.textContent);
document.body.textContent = JSON.stringify([labels, document.getElementById("detail").textContent]);
"""


def test_three_axes_are_drawn_as_planes(tmp_path):
    @ct.kernel
    def heads(out):
        ct.store(out, (0, ct.bid(0), 0), ct.ones((8, 1, 4), out.dtype))

    with ct.trace() as page:
        ct.launch(None, (3,), heads, (np.zeros((8, 3, 4)),))
    labels, detail = visit(page.html, POINT_AT_A_PLANE, tmp_path)
    assert labels == ["[:, 0, :]", "[:, 1, :]", "[:, 2, :]"]
    assert detail.startswith("out[7, 1, 0]\n  block (1, 0, 0): store")


def test_python_writes_the_page_even_if_a_launch_fails(tmp_path):
    with pytest.raises(ct.TileCheckError, match="Race"), ct.backend("check"), ct.trace(tmp_path / "race.html") as page:
        ct.launch(None, (2,), overlapping, (*np.zeros((2, 4, 4), np.int32),))
    assert (tmp_path / "race.html").read_text("utf-8") == page.html and '"title":"overlapping"' in page.html
    assert html.unescape(re.search('srcdoc="([^"]*)"', page._repr_html_())[1]) == page.html
    with pytest.raises(ValueError, match="no name for a page"), ct.trace(tmp_path / "program.py"):
        pass

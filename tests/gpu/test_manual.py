"""docs/compiler.md shows what the compiler really does. With REGENERATE=1, these tests rewrite its listings."""

import os
import re
import runpy
from pathlib import Path

import pytest
from gpu.pictures import layouts_picture

from tilewright.gpu.compile import GPU_PASSES, TILE_PASSES
from tilewright.gpu.options import OPTIMISATIONS

DOCS = Path(__file__).parents[2] / "docs"
PAGE = DOCS / "compiler.md"
LISTING = re.compile(r"(?s)(<!-- listing: (\w+) (\w+) ?(\w*) -->\n```text\n).*?(```)")
SHOWN = re.compile(r"\bg\.|\bmma |\bfor |\bif |\byield |\}")


def listing(text, role):
    """The body's structure and its GPU operations, with no body for a reduction."""
    body = text[text.index("\nbody") :].strip().partition("\n")[2].removesuffix("}")
    if role:
        body = re.search(rf"(?ms)^  g.partition {role}.*?^  \}}", body)[0]
    body = re.sub(r"(?ms)^( *)([^\n]*g\.reduce [^\n]*?) identities.*?^\1\}", r"\1\2", body)
    lines = (re.sub(r" (footprint|tiling|box)=\S+", "", line[2:]) for line in body.splitlines() if SHOWN.search(line))
    return "".join(f"{line}\n" for line in lines)


def is_current(path, fresh):
    if os.environ.get("REGENERATE"):
        path.write_text(fresh)
    return path.read_text() == fresh


def test_the_code_runs_and_the_listings_are_current(tmp_path):
    pytest.importorskip("cuda.bindings")
    page = PAGE.read_text()
    (script := tmp_path / "page.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)))
    texts = runpy.run_path(str(script))["TEXTS"]
    fresh, count = LISTING.subn(lambda m: m[1] + listing(texts[m[2]][m[3]], m[4]) + m[5], page)
    assert count > 0 and is_current(PAGE, fresh), "run this test with REGENERATE=1"


def test_the_picture_is_current():
    assert is_current(DOCS / "layouts.svg", layouts_picture()), "run this test with REGENERATE=1"


def test_every_pass_has_its_row_in_order():
    names = [each.__name__ for each in (*TILE_PASSES, *GPU_PASSES)]
    assert [name for name in re.findall(r"(?m)^\| `(\w+)` \|", PAGE.read_text()) if name in names] == names


def test_every_optimisation_has_its_row():
    page = (DOCS / "performance.md").read_text()
    assert [name for name in OPTIMISATIONS if f"| `{name}`" not in page] == []

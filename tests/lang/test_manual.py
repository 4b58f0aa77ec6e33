"""Runs the code in the pages on the language, and checks their tables against the package."""

import re
import runpy
from pathlib import Path

import pytest

from tilewright import lang
from tilewright.core.extensions import Extension
from tilewright.frontend import session
from tilewright.lang import strict, tiles

PAGES = {name: (Path(__file__).parents[2] / "docs" / f"{name}.md").read_text() for name in ("language", "from-cutile")}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(page, tmp_path):
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGES[page]))
    assert "assert" in code
    (tmp_path / "page.py").write_text(code)
    runpy.run_path(str(tmp_path / "page.py"))


def named_in(page):
    return {*re.findall(r"`(\w+)`", PAGES[page]), "Scalar"}


def test_every_name_is_listed():
    assert not {name for name in lang.__all__ if "multicast" not in name.lower()} - named_in("language")


def test_every_extension_is_listed():
    cutile = set(re.findall(r"(?m)^\w+", Path(__file__).with_name("api.txt").read_text()))
    extensions = set(lang.__all__) - cutile
    assert extensions == set(strict.FUNCTIONS) - {"per_block", "per_element"}
    assert not set(strict.FUNCTIONS) - named_in("from-cutile")
    assert [each for each in Extension if each.value.lower() not in PAGES["from-cutile"].lower()] == []


def test_the_stated_limits_are_the_real_ones():
    stated = re.findall(r"(?m)\| ([\d,]+) \|$", PAGES["language"])
    real = tiles.MAX_ELEMENTS, tiles.MAX_RANK, session.MAX_UNROLLED, session.MAX_STEPS, session.MAX_CALL_DEPTH
    assert stated == [f"{limit:,}" for limit in (*real, session.MAX_NESTING)]

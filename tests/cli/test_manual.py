"""Runs the code in the pages on running and tuning, and checks that their tables are complete."""

import re
import runpy
from pathlib import Path

import pytest

from tilewright import cli
from tilewright.core import settings
from tilewright.runtime.choice import BACKENDS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "needs"), [("running", ["torch", "jax", "cuda.bindings"]), ("tuning", [])])
def test_the_code_runs(page, needs, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for module in needs:
        pytest.importorskip(module)
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", (DOCS / f"{page}.md").read_text()))
    assert "assert" in code
    (tmp_path / "page.py").write_text(code)
    runpy.run_path(str(tmp_path / "page.py"))


def test_every_setting_back_end_and_command_is_in_a_table():
    variables = set(re.findall(r'"((?:TILEWRIGHT|CUDA_TILE)_\w+)"', Path(settings.__file__).read_text()))
    first_cells = " ".join(re.findall(r"(?m)^\| ([^|]*)", (DOCS / "running.md").read_text()))
    assert variables and not {*variables, *BACKENDS, *cli.COMMANDS} - set(re.findall(r"\w+", first_cells))

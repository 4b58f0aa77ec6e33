"""Runs the manual's code, follows its links, and checks that its tables are complete.

The pages that are not run here have tests beside those of their subject.
"""

import functools
import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import tilewright as ct
from tilewright import cli
from tilewright.core import settings
from tilewright.runtime.choice import BACKENDS, Backend

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
NEEDS = {
    "../README": [],
    "benchmarking": [],
    "cpu": [],
    "frameworks": ["torch", "jax"],
    "from-triton": [],
    "gradients": ["torch", "jax"],
    "memory": [],
    "models": ["transformers"],
    "ops": ["torch"],
    "profiling": ["torch"],
    "running": ["cuda.bindings"],
    "sizes": [],
    "tuning": [],
    "tutorial": ["torch"],
}


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / f"{page}.md").read_text())


def saved(page, folder):
    (path := folder / f"{Path(page).name}.py").write_text("\n".join(blocks(page, "python")))
    return str(path)


@pytest.mark.parametrize("page", NEEDS)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for module in NEEDS[page]:
        pytest.importorskip(module)
    assert any("assert" in block for block in blocks(page, "python"))
    runpy.run_path(saved(page, tmp_path))


def test_the_tutorials_command(tmp_path, monkeypatch, capsys):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    saved("tutorial", tmp_path)
    (command,) = blocks("tutorial", "sh")
    assert cli.main(shlex.split(command)[1:]) == 0 and "wgmma" in capsys.readouterr().out


def test_the_page_on_many_gpus_with_one_rank(tmp_path, monkeypatch, capsys):
    dist = pytest.importorskip("torch.distributed")
    alone = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", alone)
    page = runpy.run_path(saved("distributed", tmp_path))
    assert "[64, 256]" in capsys.readouterr().out
    x, (inbox, out), counter = np.arange(1024.0), np.zeros((2, 1024)), np.zeros(1, np.int32)
    ct.launch(None, (1,), page["pass_on"], (x, inbox, counter, inbox, counter, out))
    assert (out == x).all()


def test_the_small_back_end(tmp_path, monkeypatch):
    page = types.ModuleType("scalar")
    vars(page).update(runpy.run_path(saved("extending", tmp_path)))
    monkeypatch.setitem(sys.modules, "tilewright.backends.scalar", page)
    monkeypatch.setitem(BACKENDS, "scalar", Backend("scalar", "scalar", on_host=True))

    @ct.kernel
    def squares(out, offset):
        ct.store(out, ct.bid(0), ct.bid(0) * ct.bid(0) + offset)

    @ct.kernel
    def copy(out):
        ct.store(out, 0, ct.load(out, 1, ()))

    with ct.backend("scalar"):
        ct.launch(None, (4,), squares, (out := np.zeros(4, np.int32), 16))
        with pytest.raises(ct.TileUnsupportedFeatureError, match="the scalar back end cannot run `load`"):
            ct.launch(None, (1,), copy, (out,))
    assert out.tolist() == [16, 17, 20, 25]


def test_links_lead_somewhere_and_the_readme_names_every_page():
    def prose(page):
        return re.sub(r"(?s)```.*?```", "", page.read_text())

    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", prose(page))
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    pages, dead = sorted(DOCS.glob("*.md")), []
    for page in ROOT / "README.md", *pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {path}#{anchor}")
    assert not dead
    assert not [page.name for page in pages if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()]


def test_every_setting_back_end_and_command_is_in_a_table():
    variables = set(re.findall(r'"((?:TILEWRIGHT|CUDA_TILE)_\w+)"', Path(settings.__file__).read_text()))
    first_cells = " ".join(re.findall(r"(?m)^\| ([^|]*)", (DOCS / "running.md").read_text()))
    assert variables and not {*variables, *BACKENDS, *cli.COMMANDS} - set(re.findall(r"\w+", first_cells))

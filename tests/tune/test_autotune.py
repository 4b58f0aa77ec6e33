import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tilewright as ct
from tilewright.cli import main
from tilewright.runtime.parameters import Declaration
from tilewright.tune import autotune, autotuning, exhaustive_search
from tilewright.tune.store import class_of, spelled

CONFIGS = [{"TILE": 3}, {"TILE": 512, "occupancy": ct.ByTarget(sm_90=2)}, {"TILE": 2}]
STEP = 1


def advance(tile):
    return tile + STEP


@ct.kernel
def step(x, TILE: ct.Constant[int], scale: float):
    ct.store(x, ct.bid(0), advance(ct.load(x, ct.bid(0), TILE)) * scale)


def start(**options):
    """The kernel as a new process would have it."""
    return autotune(CONFIGS, grid=lambda x, TILE: (ct.cdiv(len(x), TILE),), **options)(step)


@pytest.fixture(autouse=True)
def searches(monkeypatch, tmp_path):
    found = []

    def counted(*args, **options):
        found.append(args)
        return exhaustive_search(*args, **options)

    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "interp")
    monkeypatch.setattr(autotuning, "exhaustive_search", counted)
    return found


def test_one_search_for_each_shape_class_across_starts(searches):
    for size, expected in ((301, 1), (501, 1), (601, 2)):
        tuned, x = start(), np.zeros(size)
        tuned.launch(None, (x, 1.0))
        assert (x == 1).all() and len(searches) == expected
        assert tuned.best(None, (x, 2.0)) == CONFIGS[1]


def test_other_code_or_another_device_is_tuned_anew(searches, monkeypatch):
    def count():
        start().best(None, (np.zeros(8), 1.0))
        return len(searches)

    assert (count(), count()) == (1, 1)
    monkeypatch.setitem(globals(), "STEP", 2)
    assert count() == 2
    monkeypatch.setitem(globals(), "advance", lambda tile: tile)
    assert count() == 3
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "check")
    assert count() == 4


def test_results_of_format_1_are_found(searches, monkeypatch, tmp_path):
    """The stored file names a digest of `step` and `advance`, so their text must stay as it is."""
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "kept")
    assert start(directory=tmp_path / "kept").best(None, (np.zeros(300), 1.0)) == CONFIGS[1]
    assert not searches


@pytest.mark.parametrize("text", ["", '{"format": 1', "[]", '{"format": 1, "winner": {"TILE": 7}}', "[" * 10**5])
def test_a_damaged_result_is_replaced(searches, tmp_path, text):
    start().best(None, (np.zeros(8), 1.0))
    (path,) = (tmp_path / "tuning").iterdir()
    path.write_text(text)
    start().best(None, (np.zeros(8), 1.0))
    assert len(searches) == 2 and json.loads(path.read_text())["arguments"] == {"x": "float64[8:1]", "scale": "float"}


def test_a_result_that_cannot_be_saved_is_still_used(searches, tmp_path):
    (tmp_path / "file").write_text("")
    tuned, x = start(directory=tmp_path / "file"), np.zeros(8)
    with pytest.warns(UserWarning, match="not saved"):
        tuned.launch(None, (x, 1.0))
    tuned.launch(None, (x, 1.0))
    assert (x == 2).all() and len(searches) == 1


def test_results_outlast_the_cache_unless_they_are_named(capsys):
    start().best(None, (np.zeros(8), 1.0))
    for words, text in (("clear", "Removed 0"), ("log --tuning", "step-"), ("clear --tuning", "Removed 1 tuning")):
        assert main(["cache", *words.split()]) == 0 and text in capsys.readouterr().out
    assert main(["cache", "--tuning"]) == 0 and capsys.readouterr().out.startswith("0 tuning results")


@dataclasses.dataclass(frozen=True)
class Problem:
    length: int
    heads: ct.Constant[int]
    dtype: ct.Constant


def test_classes_of_arguments():
    x = np.zeros((6, 24), np.float16)
    values = (x, x.T, x[:, 1:], [x[0]], 0, 33, True, 0.5, Problem(3, 3, np.float32))
    assert spelled(class_of(values, Declaration(), 0)) == [
        "float16[8,32:1]",
        "float16[32:1,8]",
        "float16[8,32:1] unaligned",
        ["float16[32:1]"],
        *(0, 64, True, "float"),
        [4, 3, "float32"],
    ]


def test_refusals():
    with pytest.raises(TypeError, match="`TIEL` is not a parameter"):
        autotune([{"TIEL": 4}], grid=lambda: (1,))(step)
    with pytest.raises(ValueError, match="must set TILE"):
        autotune([{"TILE": 4}, {}], grid=lambda: (1,))(step)
    with pytest.raises(TypeError, match=r"step\(x, scale\) takes 2 arguments, but was given 3"):
        start().launch(None, (np.zeros(8), 4, 1.0))
    with pytest.raises(TypeError, match="its own launch"):
        ct.launch(None, (1,), start(), (np.zeros(8), 1.0))

"""`tilewright bench`: its checks and its reports."""

import json
from xml.etree import ElementTree

import pytest

from tilewright.cli import main

torch = pytest.importorskip("torch")

from tilewright.bench import cpu_rows  # noqa: E402
from tilewright.bench.row import Config, Row  # noqa: E402


def row(unit, rates, faults=None):
    return {"unit": unit, "rate": rates, "config": dict.fromkeys(rates, "cuBLAS"), "faults": faults or {}}


STORED = {
    "format": 1,
    "device": "A <card>",
    "rows": {
        "matmul": row("TFLOP/s", {"tilewright": 800.0, "cuda.tile": 400.0, "library": 1000.0}),
        "norm": row("calls/s", {"tilewright": 5000.0, "cuda.tile": 10000.0}),
        "scan": row("GB/s", {"tilewright": 12.34}, {"cuda.tile": ["scan 4: it crashed"]}),
    },
    "host": {"tilewright": {"launch_add_us": 4.5}, "cuda.tile": {"launch_add_us": 6.0}},
    "versions": {"Tilewright": "0.1.0"},
}

MARKDOWN = """\
A <card>, Tilewright 0.1.0

| Workload | Unit | Tilewright | cuTile | Library | vs cuTile | vs best |
| --- | --- | ---: | ---: | ---: | ---: | ---: |
| matmul | TFLOP/s | 800 | 400 | 1000 (cuBLAS) | 2.00 | 0.80 |
| norm | µs | 200 | 100 |  | 0.50 | 0.50 |
| scan | GB/s | 12.3 | failed |  |  |  |
| geometric mean |  |  |  |  | 1.00 | 0.63 |

| On the host | Unit | Tilewright | cuTile |
| --- | --- | ---: | ---: |
| launch add | µs | 4.5 | 6.0 |
"""


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stored.json").write_text(json.dumps(STORED))
    return tmp_path


def test_stored_results_become_a_table_and_a_chart(stored, capsys):
    assert main(["bench", "--load", "stored.json", "--markdown", "t.md", "--svg", "c.svg"]) == 0
    assert (stored / "t.md").read_text(encoding="utf-8") == MARKDOWN
    assert "scan, cuTile: 1 failed; first, scan 4: it crashed" in capsys.readouterr().out
    _, twice, half = ElementTree.parse(stored / "c.svg").iterfind("{*}rect")
    assert float(twice.get("width")) == 4 * float(half.get("width"))
    assert twice.get("fill") != half.get("fill")


def test_prefixes_pick_stored_rows(stored):
    assert main(["bench", "--load", "stored.json", "--json", "part.json", "mat"]) == 0
    assert json.loads((stored / "part.json").read_text()) == STORED | {
        "rows": {"matmul": STORED["rows"]["matmul"]},
        "host": {},
    }


@pytest.mark.parametrize(
    ("text", "arguments", "complaint"),
    [
        ("[1]", [], "does not hold results"),
        ('{"format": 2}', [], "its format is 2"),
        ('{"device": "d", "rows": {"x": {}}}', [], "does not hold results"),
        (json.dumps(STORED), ["mat", "nothing"], "no row starts with nothing"),
        (json.dumps(STORED), ["scan", "--svg", "c.svg"], "nothing to chart"),
        (json.dumps(STORED), ["--svg", "missing/c.svg"], "cannot write to missing"),
    ],
)
def test_bad_input(stored, capsys, text, arguments, complaint):
    (stored / "stored.json").write_text(text)
    assert main(["bench", "--load", "stored.json", *arguments]) == 2
    assert complaint in capsys.readouterr().err


def test_a_wrong_configuration_is_reported_and_not_timed(stored, monkeypatch):
    def add():
        x, y, out = (torch.randn(256) for _ in range(3))
        whole, half = (Config("add", (blocks,), (x, y, out), (tile,)) for blocks, tile in ((2, 128), (2, 64)))
        return Row(out, x + y, 0, "GB/s", 1, [whole, half], {"torch": lambda: x + y})

    monkeypatch.setattr(cpu_rows, "ROWS", {"add": add})
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert main(["bench", "--suite", "cpu", "--json", "run.json"]) == 1
    result = json.loads((stored / "run.json").read_text())["rows"]["add"]
    assert result["config"] == {"tilewright": "add 128", "library": "torch"}
    (fault,) = result["faults"]["tilewright"]
    assert fault.startswith("add 64: ArithmeticError: wrong result")


@pytest.mark.gpu
def test_the_gpu_suite(stored):
    assert main(["bench", "host", "transpose", "--json", "run.json"]) == 0
    report = json.loads((stored / "run.json").read_text())
    costs = report["host"]["tilewright"]
    assert costs["reload_matmul_ms"] < costs["compile_matmul_ms"] / 2
    assert {"tilewright", "library"} <= report["rows"]["transpose"]["rate"].keys()

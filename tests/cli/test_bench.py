"""`tilewright bench`: its checks and its reports."""

import itertools
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import tilewright as ct
from tilewright.cli import main

torch = pytest.importorskip("torch")

from tilewright.bench import cpu_rows, soak  # noqa: E402
from tilewright.bench.inputs import miniature  # noqa: E402
from tilewright.bench.row import Config, Row  # noqa: E402
from tilewright.bench.running import Kernels, check, results  # noqa: E402
from tilewright.bench.suites import SUITES  # noqa: E402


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
        (json.dumps(STORED), ["--soak"], "--soak times nothing"),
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


def adding(blocks=2, work=1):
    x, y, out = (torch.randn(256) for _ in range(3))
    return Row(out, lambda: x + y, 0, "GB/s", work, [Config("add", (blocks,), (x, y, out), (128,))], {})


def test_the_precision_of_a_suite_does_not_outlast_it(stored, monkeypatch):
    seen = []
    monkeypatch.setattr(
        cpu_rows, "ROWS", {"add": lambda: seen.append(torch.backends.cuda.matmul.allow_tf32) or adding()}
    )
    monkeypatch.setitem(SUITES, "cpu", replace(SUITES["cpu"], in_tfloat32=True))
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert main(["bench", "--suite", "cpu"]) == 0
    assert seen == [True]
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("twin_is_right", [True, False])
def test_a_twin_is_checked_and_is_the_baseline(stored, monkeypatch, twin_is_right):
    pair = adding()
    pair.twin = adding(2 if twin_is_right else 1, work=1e6)
    monkeypatch.setattr(cpu_rows, "ROWS", {"add": lambda: pair})
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert main(["bench", "--suite", "cpu", "--json", "run.json", "--markdown", "t.md"]) == (not twin_is_right)
    rates = json.loads((stored / "run.json").read_text())["rows"]["add"]["rate"]
    assert "vs Twin" in (stored / "t.md").read_text(encoding="utf-8")
    assert rates["twin"] > 1000 * rates["tilewright"] if twin_is_right else "twin" not in rates


@pytest.fixture(scope="module")
def kernels():
    return Kernels("tilewright")


_IN_MINIATURE = [(suite, name) for suite in ("field", "pairs") for name in SUITES[suite].rows]


@pytest.mark.parametrize(("suite", "name"), [*_IN_MINIATURE, ("exact", "exact_int8_128"), ("simt", "histogram")])
def test_a_row_is_right_in_miniature(suite, name, kernels):
    torch.manual_seed(0)
    with miniature(), ct.backend("interp"):
        row = SUITES[suite].rows[name]()
        for each in filter(None, (row, row.twin)):
            _, call = kernels.candidates(each)[0]
            check(each, results(each, call))


@pytest.mark.parametrize(
    ("errors", "sums_atomically", "fault"),
    [
        ({}, False, None),
        ({3: 1e-6, 7: 1e-6}, False, "2 of 10 runs differ from the first"),
        ({3: 1e-6}, True, None),
        ({3: 0.1}, True, "1 of 10 runs differ from the first"),
        ({3: None}, True, "1 of 10 runs differ from the first"),
        ({0: 0.1}, False, "ArithmeticError: wrong result, with a relative error of 0.1"),
    ],
)
def test_the_soak_sees_a_run_that_differs_or_writes_nothing(errors, sums_atomically, fault):
    out, runs = torch.empty(8), itertools.count()
    row = Row(out, torch.ones(8), 1e-3, "GB/s", 1, [], {}, sums_atomically=sums_atomically)

    def call():
        if (error := errors.get(next(runs), 0)) is not None:
            out.fill_(1 + error)

    assert soak.repeat(row, "label", call, seconds=0).fault == fault


def test_the_soak_reports_a_row_that_cannot_be_run():
    ((suite, name, (outcome,)),) = soak.soak([("cpu", "missing")], seconds=0, jobs=2)
    assert (suite, name, outcome.fault) == ("cpu", "missing", "KeyError: 'missing'")


def test_benchmark_leaves_out_the_first_call_and_takes_the_median(monkeypatch):
    now, durations = [0.0], itertools.chain([100.0, 50.0], itertools.repeat(0.002))
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    def call():
        now[0] += next(durations)

    assert ct.tune.benchmark(call, device="cpu") == pytest.approx(2000)
    with pytest.raises(TypeError, match="a function of no arguments"):
        ct.tune.benchmark(call())
    with pytest.raises(ValueError, match="not 'gpu'"):
        ct.tune.benchmark(call, device="gpu")


@pytest.mark.gpu
def test_benchmark_on_a_gpu_grows_with_the_work():
    small, large = (ct.tune.benchmark(torch.ones(n, device="cuda").neg_) for n in (1 << 25, 1 << 27))
    assert 2 < large / small < 5


@pytest.mark.gpu
def test_the_soak_of_small_tiles(capsys):
    assert main(["bench", "--soak", "exact_bf16_32", "--seconds", "0.1"]) == 0
    assert "0 faults in 6 configurations" in capsys.readouterr().out


@pytest.mark.gpu
def test_the_gpu_suite(stored):
    assert main(["bench", "host", "transpose", "--json", "run.json"]) == 0
    report = json.loads((stored / "run.json").read_text())
    costs = report["host"]["tilewright"]
    assert costs["reload_matmul_ms"] < costs["compile_matmul_ms"] / 2
    assert {"tilewright", "library"} <= report["rows"]["transpose"]["rate"].keys()

"""`ct.profile` and `tilewright profile`, on the simulator, whose clock counts instructions."""

import json
import threading
from itertools import pairwise

import numpy as np
import pytest
from browser import visit
from driver import launch_kernels
from profiler import planted

import tilewright as ct
from tilewright import cli
from tilewright.gpu.passes import insert_probes


@ct.kernel
def double(x):
    tile = ct.load(x, ct.bid(0), 32)  # </script><img src=x onerror="document.title='broken'"> {{profile}}
    ct.store(x, ct.bid(0), tile * 2)


@pytest.fixture(autouse=True)
def simulator(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")


@pytest.fixture(scope="module")
def matmul():
    """The profile of a pipelined kernel, and its results with and without probes."""
    a, b = np.random.default_rng(0).normal(size=(2, 128, 128)).astype(np.float16)
    plain, probed = np.zeros((2, 128, 128), np.float16)
    with ct.backend("sim"):
        result = ct.profile(None, (1, 1), planted.matmul_with_a_heavy_epilogue, (a, b, probed))
        ct.launch(None, (1, 1), planted.matmul_with_a_heavy_epilogue, (a, b, plain))
    return result, plain, probed


def test_it_names_the_line_and_keeps_the_bits(matmul):
    result, plain, probed = matmul
    assert plain.any() and plain.tobytes() == probed.tobytes()
    top, line = result.lines[0], planted.planted_line(planted.matmul_with_a_heavy_epilogue)
    assert (top.role, top.activity, top.loc.line, top.is_apportioned) == ("consumer", "arithmetic", line, False)
    assert f"Line {line} takes {top.share:.0%} of the consumer warps' instructions." in str(result)
    for role, wait in ("consumer", "wait for data"), ("producer", "wait for room"):
        own = [each for each in result.lines if each.role == role]
        assert sum(each.share for each in own) == pytest.approx(1) and wait in [each.activity for each in own]
    assert (result.work.flops, result.work.bytes) == (2 * 128**3, 3 * 2 * 128**2)
    assert result.microseconds is result.share_of_peak_flops is None


def test_the_trace_has_a_thread_for_each_warpgroup(matmul, tmp_path):
    matmul[0].save(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert trace["otherData"] == {"format": "tilewright profile", "version": 1}
    threads = {event["args"]["name"]: event["tid"] for event in trace["traceEvents"] if event["name"] == "thread_name"}
    assert list(threads) == ["producer", "consumer 0", "consumer 1"]
    slices = [event for event in trace["traceEvents"] if event["ph"] == "X" and event["tid"] == threads["consumer 1"]]
    assert "wait for data, matmul" in ", ".join(event["cat"] for event in slices)
    assert all(one["ts"] + one["dur"] == pytest.approx(other["ts"]) for one, other in pairwise(slices))


def test_a_statement_covers_all_threads_and_tells_kinds_apart():
    tuned = ct.tune.autotune([{"occupancy": 1}, {"occupancy": 2}], grid=lambda: (1,))(double)
    x, y, z = np.ones(32, np.float32), np.ones(1600, np.float32), np.ones(32, np.float32)
    with ct.profile() as result:
        for _ in range(2):
            ct.launch(None, (1,), double, (x,))
        (thread := threading.Thread(target=ct.launch, args=(None, (50,), double, (y,)))).start()
        thread.join()
        tuned.launch(None, (z,))  # whose search is not profiled
        ct.launch(None, (0,), double, (x,))
        with pytest.raises(RuntimeError, match="only after"):
            _ = result.kernels
    assert [(each.grid[0], each.launches) for each in result.kernels] == [(1, 2), (50, 1), (1, 1)]
    assert [track.block for track in result.kernels[1]._tracks] == list(range(50))
    assert (x[0], y[-1], z[0]) == (4, 2, 2) and "ran once without a profile: its grid is empty" in str(result)
    assert ct.profile(None, None, tuned, (z,)).launches == 1 and z[0] == 4


def test_a_large_grid_is_sampled_evenly_and_a_full_log_is_noted(monkeypatch):
    @ct.kernel
    def count(x, n):
        for i in range(n):
            ct.store(x, (ct.bid(0), i), ct.load(x, (ct.bid(0), i), ()) + 1)

    monkeypatch.setattr(insert_probes, "LOOPING_BLOCKS", 4)
    monkeypatch.setattr(insert_probes, "MOST_RECORDS", 4 * 8)
    x = np.zeros((16, 6), np.int32)
    result = ct.profile(None, (16,), count.replace_hints(num_worker_warps=1), (x, 6))
    assert (x == 1).all() and [track.block for track in result._tracks] == [0, 2, 9, 11]
    assert result.notes == ("the log was full, so a warp's shares are those of its first 4 stretches",)


def test_a_persistent_block_records_a_quarter_of_its_work():
    a, b, out = np.ones((1536, 64), np.float16), np.ones((64, 128), np.float16), np.zeros((1536, 128), np.float16)
    result = ct.profile(None, (12, 1), launch_kernels.matmul, (a, b, out))
    assert (out == 64).all()
    # The simulator's three blocks run four of the grid's each, and record their first, second and third.
    consumers = [track for track in result._tracks if track.warpgroup == 0]
    stores = [
        sum("store" in [cause.activity for cause in result._stretches[n]] for n in t.stretches) for t in consumers
    ]
    assert stores == [1, 1, 1] and 0 == consumers[0].skipped_cycles < consumers[1].skipped_cycles
    assert consumers[2].skipped_cycles > 1.5 * consumers[1].skipped_cycles


def test_a_helpers_line_is_told_apart_by_its_callers():
    def fetch(x, at):
        return ct.gather(x, at)

    @ct.kernel
    def twice(x):
        at = fetch(x, ct.arange(32, dtype=ct.int32))
        ct.store(x, 0, fetch(x, at))

    line = fetch.__code__.co_firstlineno + 1
    report = str(ct.profile(None, (1,), twice, (np.zeros(32, np.int32),)))
    assert all(f"{line} from {line + step}  return ct.gather(x, at)" in report for step in (4, 5))


def test_what_cannot_be_profiled_says_why(tmp_path):
    x = np.ones(32, np.float32)
    with ct.backend("interp"):
        with pytest.raises(ct.TileUnsupportedFeatureError, match=r"double cannot be profiled: .* interp back end"):
            ct.profile(None, (1,), double, (x,))
        assert x[0] == 1
        with pytest.raises(ct.TileUnsupportedFeatureError, match=r"nothing was profiled.*sim"), ct.profile():
            ct.launch(None, (1,), double, (x,))
        assert x[0] == 2
    with pytest.raises(TypeError, match=r"ct.profile\(stream, grid, kernel, args\)"):
        ct.profile(double, (x,))
    with pytest.raises(ValueError, match=r"a page ends in \.html"), ct.profile(tmp_path / "program.py"):
        pass


PROGRAM = """
import sys, numpy as np, tilewright as ct
@ct.kernel
def clear(x):
    ct.store(x, 0, ct.zeros(32, x.dtype))
ct.launch(None, (1,), clear, (np.ones(32),))
sys.exit(int(sys.argv[1]))
"""


def test_the_command_reports_even_if_the_program_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr("tilewright.interop.alias.install", lambda: None)
    (tmp_path / "program.py").write_text(PROGRAM)
    assert cli.main(["profile", "program.py", "3"]) == 3
    assert "store          5  ct.store(x, 0" in capsys.readouterr().out
    assert {file.name for file in tmp_path.iterdir()} == {"program.py", "program.profile.html", "program.profile.json"}
    assert cli.main(["profile", "-o", "program.py", "program.py", "0"]) == 2
    assert (tmp_path / "program.py").read_text() == PROGRAM


VISIT = """
const texts = (selector) => [...document.querySelectorAll(selector)].map((each) => each.textContent);
const seen = {roles: texts(".role"), roofline: texts("#roofline text")};
const canvas = document.getElementById("detail"), {left, y, width} = canvas.getBoundingClientRect();
const pixel = () => canvas.getContext("2d").getImageData(width * 0.6, 36, 1, 1).data.join();
canvas.dispatchEvent(new PointerEvent("pointermove", {clientX: left + width * 0.6, clientY: y + 40}));
Object.assign(seen, {pointed: texts("#pointed")[0], lit: texts(".lit .code"), colour: pixel()});
[...document.querySelectorAll("button.row")].find((row) => row.textContent.includes("ct.mma")).click();
Object.assign(seen, {about: texts(".about")[0], dimmed: pixel()});
document.querySelectorAll("nav button")[1].click();
Object.assign(seen, {title: document.title, source: texts(".code"), images: document.images.length});
document.body.textContent = JSON.stringify(seen);
"""


def test_the_page_in_a_browser(matmul, tmp_path):
    from tilewright.profiler.page import render

    seen = visit(render([matmul[0], ct.profile(None, (1,), double, (np.ones(32),))], []), VISIT, tmp_path)
    assert [role[:8] for role in seen["roles"]] == ["consumer", "producer"] and "943 TFLOP/s" in seen["roofline"]
    assert seen["pointed"].startswith("consumer 0: ") and seen["pointed"].endswith("# planted")
    assert len(seen["lit"]) == 1 and seen["lit"][0].endswith("# planted")
    assert seen["colour"] == "76,199,154,255" != seen["dimmed"] and "loaded ahead by TMA" in seen["about"]
    assert seen["title"] == "Profile of double" and seen["images"] == 0
    assert seen["source"][1].endswith("""</script><img src=x onerror="document.title='broken'"> {{profile}}""")

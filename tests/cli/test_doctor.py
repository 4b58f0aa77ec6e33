import os
import re
import time

import pytest

from tilewright.cli import main
from tilewright.cli.doctor import conformance, trial


@pytest.fixture(autouse=True)
def one_worker_on_the_cpu(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "cpu")
    monkeypatch.setattr(trial, "_MOST_WORKERS", 1)


def test_a_sound_machine_passes(capsys):
    assert main(["doctor", "--test", "--seconds", "0", "--seed", "5"]) == 0
    assert re.search(r"ok +conformance +1 of 1 cases are right, drawn from \d+ with --seed 5", capsys.readouterr().out)


def test_a_wrong_result_is_reported_by_name(monkeypatch, capsys):
    right = next(case for case in conformance.shuffled(0) if case["name"].startswith("binary/"))
    *inputs, output = right["after"]
    wrong = right | {"name": "planted", "after": [*inputs, {"values": [not value for value in output["values"]]}]}
    monkeypatch.setattr(conformance, "shuffled", lambda seed: [wrong, right])
    assert main(["doctor", "--test"]) == 1
    report = capsys.readouterr().out
    assert re.search(r"FAULT +conformance +1 of 2 cases", report)
    assert re.search(r"FAULT +planted +wrong result", report)


def test_a_crash_and_a_hang_cost_one_result_each(monkeypatch):
    tally = trial._run_all([("crash", os._exit, (3,)), ("fine", time.sleep, (0,))], seconds=600)
    assert (tally.passed, tally.faults) == (1, {"crash": "crashed: the process ended with status 3"})
    monkeypatch.setattr(trial, "_HANG_SECONDS", 0.2)
    assert trial._run_all([("hang", time.sleep, (99,))], 0).faults == {"hang": "no answer within 0.2 s"}


def test_what_still_runs_at_the_deadline_is_stopped_and_named(monkeypatch):
    monkeypatch.setattr(trial, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(trial, "_FIRST_RESULT_SECONDS", 0)
    tally = trial._run_all([("slow", time.sleep, (99,)), ("later", time.sleep, (0,))], seconds=0.1)
    assert tally.state == "-" and not tally.passed
    assert [(finding.state, finding.subject.strip()) for finding in trial._details(tally)] == [("-", "slow")]


def test_the_soak_tells_faults_from_what_a_small_card_cannot_run(monkeypatch):
    torch = pytest.importorskip("torch")
    from tilewright.bench import soak

    def soak_row(suite, name, seconds, choose):
        assert len(choose(list(range(9)))) == 2 and choose([0]) == [0]
        if name == "exact_fp8_16":
            raise torch.OutOfMemoryError
        faults = {"exact_fp8_32": "TileUnsupportedFeatureError: no", "exact_bf16_16": "3 of 10 runs differ"}
        return [soak.Outcome("tiles", 10, faults.get(name))]

    monkeypatch.setattr(soak, "soak_row", soak_row)
    monkeypatch.setattr(trial, "_SOAKED_SUITES", ["exact"])
    monkeypatch.setattr(trial, "_fault_of", lambda worker, function, args, deadline: function(*args))
    summary, fault = trial.soak_findings(seconds=600, seed=0)
    assert summary.state == "FAULT" and re.match("9 of 10 workloads .*; 2 more are too large", summary.text)
    assert fault == ("FAULT", "  exact_bf16_16", "tiles: 3 of 10 runs differ")


@pytest.mark.gpu
def test_on_a_gpu(monkeypatch, capsys):
    monkeypatch.delenv("TILEWRIGHT_BACKEND")
    assert main(["doctor", "--test", "--seconds", "0"]) == 0
    assert re.search(r"(?s)cuda back end on .*ok +conformance .* soak ", capsys.readouterr().out)


def test_every_family_is_tried_before_any_is_tried_again():
    first = conformance.shuffled(1)[: len(conformance.families())]
    assert len({case["name"].split("/")[0] for case in first}) == len(first)


@pytest.mark.parametrize("options", [["--seed", "1"], ["--test", "--seconds", "-1"], ["--test", "--seconds", "nan"]])
def test_bad_options(options, capsys):
    assert main(["doctor", *options]) == 2
    assert "--se" in capsys.readouterr().err

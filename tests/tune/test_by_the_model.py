"""`autotune` with `measure`, `prune`, `key`, values for the grid alone, and `space`."""

import json
import pickle
import traceback

import numpy as np
import pytest

import tilewright as ct
from tilewright.tune import autotuning

SIZE = 1 << 16


@ct.kernel
def double(x, out, TILE: ct.Constant[int]):
    for i in range(ct.bid(0), ct.cdiv(x.shape[0], TILE), ct.num_blocks(0)):
        ct.store(out, i, ct.load(x, i, TILE) * 2)


def by_tiles(x, TILE):
    return (ct.cdiv(len(x), TILE),)


@pytest.fixture(autouse=True)
def interpreted():
    with ct.backend("interp"):
        yield


@pytest.fixture
def searched(monkeypatch):
    """The configurations that each search was given."""
    calls, real = [], autotuning.exhaustive_search

    def spy(space, *args, **options):
        calls.append([each.config for each in space])
        return real(space, *args, **options)

    monkeypatch.setattr(autotuning, "exhaustive_search", spy)
    return calls


def arrays(size=SIZE, dtype=np.float32):
    return np.ones(size, dtype), np.zeros(size, dtype)


def test_space():
    assert ct.tune.space(A=[1, 2], b=range(1)) == [{"A": 1, "b": 0}, {"A": 2, "b": 0}]
    with pytest.raises(TypeError, match=r"`A` needs a list of values, such as \[64\]"):
        ct.tune.space(A=64)
    with pytest.raises(ValueError, match="`A` has no values"):
        ct.tune.space(A=[])


def test_explain_shows_the_estimates_first_choice(tmp_path):
    tuned = ct.tune.autotune(ct.tune.space(TILE=[2, 1024]), grid=by_tiles, measure=0, directory=tmp_path)(double)
    assert "{'TILE': 1024}, the estimate's first choice" in str(ct.explain(tuned, arrays()))


def test_only_the_most_promising_are_timed(searched, tmp_path):
    configs = ct.tune.space(TILE=[2, 1 << 30, 1024, 8, 2048])
    tuned = ct.tune.autotune(configs, grid=by_tiles, measure=2, directory=tmp_path)(double)
    x, out = arrays()
    tuned.launch(None, (x, out))
    assert (out == 2).all() and [sorted(each["TILE"] for each in call) for call in searched] == [[1024, 2048]]


def test_none_is_run_at_zero_and_meta_tensors_will_do(searched, tmp_path):
    torch = pytest.importorskip("torch")
    tuned = ct.tune.autotune(ct.tune.space(TILE=[4, 2048]), grid=by_tiles, measure=0, directory=tmp_path)(double)
    args = tuple(torch.empty(1 << 28, device="meta") for _ in range(2))
    assert tuned.best(None, args) == {"TILE": 2048} and not searched
    assert ct.explain(tuned, args).estimate.blocks == 1 << 17


def test_the_next_have_their_turn_if_the_first_fail(searched, tmp_path):
    @ct.kernel
    def fussy(x, out, TILE: ct.Constant[int]):
        ct.assert_(ct.bid(0) % 2 + TILE < 2048)
        ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), TILE))

    tuned = ct.tune.autotune(ct.tune.space(TILE=[2, 2048]), grid=by_tiles, measure=1, directory=tmp_path)(fussy)
    assert tuned.best(None, arrays(1 << 12)) == {"TILE": 2} and searched == [[{"TILE": 2048}], [{"TILE": 2}]]


def test_a_full_search_answers_a_short_one_but_not_the_reverse(searched, tmp_path):
    def best(measure):
        configs = ct.tune.space(TILE=[1024, 2048])
        return ct.tune.autotune(configs, grid=by_tiles, measure=measure, directory=tmp_path)(double).best(
            None, arrays()
        )

    assert best(1) == best(1) and len(searched) == 1
    assert best(None) == best(0) and len(searched) == 2
    assert {json.loads(path.read_text())["format"] for path in tmp_path.iterdir()} == {1}


def test_a_winner_that_is_pruned_for_other_arguments_of_its_class_is_not_used(tmp_path):
    configs = ct.tune.space(TILE=[1024, 768])
    tuned = ct.tune.autotune(configs, grid=by_tiles, prune=lambda x, TILE: len(x) % TILE, directory=tmp_path)(double)
    assert "TILE=768" in str(ct.explain(tuned, arrays(1536)))
    assert [tuned.best(None, arrays(size))["TILE"] for size in (2048, 1536, 2048)] == [1024, 768, 1024]
    with pytest.raises(ValueError, match="`prune` leaves none of the 2 configurations of double"):
        tuned.best(None, arrays(2000))


def test_a_key_replaces_the_sizes_but_not_the_dtypes(searched, tmp_path):
    configs = ct.tune.space(TILE=[256, 512])
    tuned = ct.tune.autotune(configs, grid=by_tiles, key=lambda x: len(x) > 3000, directory=tmp_path)(double)
    counts = []
    for args in arrays(600), arrays(3000), arrays(3001), arrays(3001, np.float64):
        tuned.launch(None, args)
        counts.append(len(searched))
    assert counts == [1, 1, 2, 3]


def test_a_key_that_differs_from_itself_is_asked_for_once(tmp_path):
    keys = iter([float("nan")])
    tuned = ct.tune.autotune([{"TILE": 8}], grid=by_tiles, key=lambda: next(keys), directory=tmp_path)(double)
    assert tuned.best(None, arrays(8)) == {"TILE": 8}


class Tensor:
    """Hashed by identity, as PyTorch's are."""

    def __dlpack__(self): ...


@pytest.mark.parametrize(("value", "name"), [([1], "list"), (np.ones(1), "ndarray"), ((1, Tensor()), "Tensor")])
def test_a_key_must_be_plain_values(value, name):
    tuned = ct.tune.autotune([{"TILE": 8}], grid=by_tiles, key=lambda: value)(double)
    with pytest.raises(TypeError, match=f"`key` must give numbers, strings or tuples of them, not {name}"):
        tuned.launch(None, arrays(8))


@pytest.mark.parametrize("measure", [None, 0, 2])
@pytest.mark.parametrize("method", ["launch", "best"])
def test_a_fault_in_every_configuration_shows_the_kernels_line_and_none_of_ours(measure, method, tmp_path):
    @ct.kernel
    def faulty(x, out, TILE: ct.Constant[int]):
        ct.store(out, 0, ct.load(x, 0, TILE) + ct.load(x, 0, 2 * TILE))

    tuned = ct.tune.autotune(ct.tune.space(TILE=[2, 4, 8]), grid=by_tiles, measure=measure, directory=tmp_path)(faulty)
    with pytest.raises((ValueError, ct.TileTypeError), match=r"in faulty\n +ct.store\(out") as caught:
        getattr(tuned, method)(None, arrays(8))
    assert measure == 0 or "none of the 3 configurations" in str(caught.value)
    assert {frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)} == {__file__}


def blocks_of(blocks, occupancy):
    return (blocks * (occupancy or 1),)


def test_values_and_hints_for_the_grid(tmp_path):
    configs = [{"TILE": 512, "blocks": 1}, {"TILE": 512, "blocks": 32, "occupancy": 2}]
    tuned = ct.tune.autotune(configs, grid=blocks_of, measure=0, directory=tmp_path)(double)
    x, out = arrays()
    pickle.loads(pickle.dumps(tuned)).launch(None, (x, out))
    assert (out == 2).all() and ct.explain(tuned, (x, out)).estimate.blocks == 64


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"measure": -1}, ValueError, "must not be negative"),
        ({"measure": 1.5}, TypeError, "`measure` must be a number"),
        ({"prune": True}, TypeError, "`prune` must be a function"),
        ({"prune": lambda size: 0}, TypeError, "`size` is not a parameter"),
        ({"key": lambda TILE: 0}, TypeError, "`key` cannot depend on `TILE`"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ct.tune.autotune([{"TILE": 8}], grid=by_tiles, **options)(double)

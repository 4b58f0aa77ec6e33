"""Operations on tiles of any shape mean what they mean in NumPy, before and after the padding."""

import math

import numpy as np
from frontend.snippets import kernel_of
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from sampling import IS_THOROUGH
from sizes.running import INTERPRETED, check, launch, numbers

SIDES = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 17, 24])
SHAPES = st.lists(SIDES, min_size=1, max_size=3).map(tuple)


def for_any(test):
    return settings(max_examples=100 if IS_THOROUGH else 12, deadline=None, derandomize=True, database=None)(
        given(st.data())(test)
    )


def holds(expression, expected, **inputs):
    for way in INTERPRETED:
        check(way, expression, expected, **inputs)


def tile_and_axis(data):
    x = numbers(data.draw(SHAPES))
    return x, data.draw(st.integers(0, x.ndim - 1))


def resized(x, axis, side):
    return numbers((*x.shape[:axis], side, *x.shape[axis + 1 :])) + 20


@for_any
def test_reductions(data):
    x, axis = tile_and_axis(data)
    name = data.draw(st.sampled_from(["sum", "prod", "max", "min", "argmax", "argmin"]))
    axis, x = data.draw(st.sampled_from([axis, None])), x * 2 + data.draw(st.sampled_from([-41, 1, 41]))
    holds(f"ct.{name}(x, {axis})", getattr(np, name)(x, axis).astype(np.int32), x=x)


@for_any
def test_scans(data):
    x, axis = tile_and_axis(data)
    holds(f"ct.cumsum(x + 1, {axis})", np.cumsum(x + 1, axis, np.int32), x=x)
    backwards = np.flip(np.cumsum(np.flip(x + 1, axis), axis, np.int32), axis)
    holds(f"ct.cumsum(x + 1, {axis}, reverse=True)", backwards, x=x)


@for_any
def test_reshape(data):
    factors = data.draw(st.lists(st.sampled_from([1, 2, 2, 3, 4, 5]), min_size=1, max_size=6))

    def regrouped(factors):
        cuts = sorted(data.draw(st.sets(st.integers(1, len(factors)), max_size=3)))
        return tuple(math.prod(factors[start:stop]) for start, stop in zip([0, *cuts], [*cuts, None]))

    old, new = regrouped(factors), regrouped(data.draw(st.just(factors) | st.permutations(factors)))
    x = np.arange(math.prod(old), dtype=np.int32).reshape(old)
    holds(f"x.reshape({new})", x.reshape(new), x=x)


@for_any
def test_cat(data):
    x, axis = tile_and_axis(data)
    y = resized(x, axis, data.draw(SIDES))
    names = data.draw(st.sampled_from(["xy", "xy", "xyx", "yxxyx"]))
    expected = np.concatenate([{"x": x, "y": y}[name] for name in names], axis)
    holds(f"ct.cat(({', '.join(names)}), {axis})", expected, x=x, y=y)


@for_any
def test_extract_and_insert(data):
    x = numbers(data.draw(SHAPES))
    part = numbers([data.draw(st.integers(1, side)) for side in x.shape]) + 20
    index = [data.draw(st.integers(0, whole // side - 1)) for whole, side in zip(x.shape, part.shape)]
    text = "".join(f"{at}{data.draw(st.sampled_from(['', ' + z']))}, " for at in index)
    place = tuple(slice(at * side, (at + 1) * side) for at, side in zip(index, part.shape))
    holds(f"x.extract(({text}), {part.shape})", x[place], x=x)
    changed = x.copy()
    changed[place] = part
    holds(f"x.insert(({text}), part)", changed, x=x, part=part)


@for_any
def test_subscripts_of_tiles(data):
    x = numbers(data.draw(SHAPES))
    key = data.draw(arrays.basic_indices(x.shape, allow_newaxis=True).filter(lambda key: x[key].size))
    holds(f"x[{spelt(key)}]", x[key], x=x)


def spelt(key, suffix=""):
    """A subscript as source. `suffix` goes after each position."""

    def position(number):
        return "" if number is None else f"{number}{suffix}"

    def item(each):
        if isinstance(each, slice):
            return f"{position(each.start)}:{position(each.stop)}:{each.step or ''}"
        return "..." if each is ... else "None" if each is None else position(each)

    return "".join(f"{item(each)}, " for each in (key if isinstance(key, tuple) else (key,))) or "()"


@for_any
def test_subscripts_of_arrays(data):
    x = numbers(data.draw(SHAPES))
    bounds = st.none() | st.integers(-30, 30) | st.sampled_from([-(2**40), 2**40])
    slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 2, 3]))
    key = [data.draw(slices | st.integers(-side, side - 1)) for side in x.shape]
    key.insert(data.draw(st.integers(0, len(key))), None)
    view, text = x[tuple(key)], spelt(tuple(key), data.draw(st.sampled_from(["", " + ct.int64(z)"])))
    shape = tuple(side + 1 for side in view.shape)
    expression = f"ct.load(x_array[{text}], {(0,) * view.ndim}, {shape}, padding_mode=ct.PaddingMode.ZERO)"
    check("check", expression, np.pad(view, (0, 1)), x=x)


@for_any
def test_moves_along_an_axis(data):
    x, axis = tile_and_axis(data)
    shift = data.draw(st.integers(-50, 50) | st.sampled_from([-(2**31), 2**40 + 1]))
    moved = np.flip(np.roll(x, shift % x.shape[axis], axis), axis)
    holds(f"ct.flip(ct.roll(x, {shift} + ct.int64(z), {axis}), {axis})", moved, x=x)
    at = resized(x, axis, data.draw(SIDES)).astype(np.int64) * data.draw(st.sampled_from([1, -1, 2**33 + 1]))
    holds(f"ct.take_along_axis(x, at, {axis})", np.take_along_axis(x, at % x.shape[axis], axis), x=x, at=at)


@for_any
def test_ordering(data):
    x, axis = tile_and_axis(data)
    x = np.where(x > 6, np.iinfo(np.int32).max, x)  # which ties with what fills the sorting network
    k, bins = data.draw(st.integers(1, x.shape[axis])), data.draw(SIDES)
    expression, expected = data.draw(
        st.sampled_from(
            [
                (f"ct.sort(x, {axis})", np.sort(x, axis)),
                (f"ct.argsort(x, {axis})", np.argsort(x, axis, stable=True)),
                (f"ct.topk(x, {k}, {axis})[1]", np.argsort(-x, axis, stable=True).take(range(k), axis)),
                (f"ct.histogram(x, {bins})", np.bincount(x[(x >= 0) & (x < bins)], minlength=bins)),
            ]
        )
    )
    holds(expression, expected.astype(np.int32), x=x)


@for_any
def test_matmul(data):
    *batch, m, n, k = data.draw(st.lists(st.integers(1, 12), min_size=3, max_size=5))
    x, y = numbers((*batch, m, k), np.float32), numbers((k, n), np.float32)
    holds("x @ y + 0.5", x @ y + 0.5, x=x, y=y)


@for_any
def test_tile_i_starts_at_i_times_the_side(data):
    x, shape = numbers((20, 31)), (data.draw(SIDES), data.draw(SIDES))
    source, target = (tuple(data.draw(st.integers(-1, 30 // side)) for side in shape) for _ in range(2))
    kernel = kernel_of(
        f"ct.store(out, {target}, ct.load(x, {source}, {shape}, padding_mode=ct.PaddingMode.ZERO) + 100)", "x, out"
    )

    def place(index):
        return tuple(slice(60 + at * side, 60 + (at + 1) * side) for at, side in zip(index, shape))

    expected = np.pad(np.zeros_like(x), 60)
    expected[place(target)] = np.pad(x, 60)[place(source)] + 100
    for way in INTERPRETED:
        launch(way, kernel, x, out := np.zeros_like(x))
        np.testing.assert_array_equal(out, expected[60:-60, 60:-60])

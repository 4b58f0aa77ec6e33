"""The padding never shows, on any back end."""

import numpy as np
import pytest
from frontend.snippets import kernel_of
from sizes.running import COMPILED, INTERPRETED, ON_GPU, check, launch, numbers, translated

import tilewright as ct
from tilewright.compilation import ir
from tilewright.tile import ops
from tilewright.tile.passes import optimize
from tilewright.tile.passes.padding import pad_sides, remove_sides

everywhere = pytest.mark.parametrize("way", INTERPRETED + COMPILED)
X = numbers((3, 5), np.float32)
NANS = np.full((3, 5), np.nan, np.float32)
RAMP = np.arange(96, dtype=np.int32).reshape(2, 48)
A, B = numbers((24, 40), np.float16), numbers((40, 48), np.float16)
MEAN = "lambda n, a, m, b: (n + m, (n * a + m * b) / (n + m))"  # of two identities, it is 0 / 0

CASES = {
    "negative zeros": ("ct.sum(x, 1)", np.full(3, -0.0, np.float32), {"x": -np.zeros_like(X)}),
    "only NaNs": ("ct.max(x, 1)", NANS[:, 0], {"x": NANS}),
    "first of only NaNs": ("ct.argmax(x, 1)", np.zeros(3, np.int32), {"x": NANS}),
    "NaNs that count": ("ct.min(x, 0, propagate_nan=True)", X.min(0), {"x": X}),
    "a running mean": (
        f"ct.reduce((ct.ones((3, 5), ct.float32), x), 1, {MEAN}, (0, 0))[1]",
        np.full(3, 2, np.float32),
        {"x": np.full_like(X, 2)},
    ),
    "a scan from the far end": (
        "ct.scan(x, 1, lambda a, b: ct.where(a > b, a, b), -99, reverse=True)",
        np.maximum.accumulate(X[:, ::-1], 1)[:, ::-1],
        {"x": X},
    ),
    "infinite padding in a matmul": (
        "ct.mma(a / (a != 0).astype(ct.float16), b / (b != 0).astype(ct.float16), ct.zeros((24, 48), ct.float32))",
        (A + 10).astype(np.float32) @ (B + 10).astype(np.float32),
        {"a": A + 10, "b": B + 10},
    ),
    "halves swapped": ("ct.cat((x[:, 24:], x[:, :24]), 1)", np.roll(RAMP, 24, 1), {"x": RAMP}),
    "a reshape that moves": ("x.reshape((5, 3))", X.reshape(5, 3), {"x": X}),
    "bytes": ("ct.pack_to_bytes(x)", X.view(np.uint8).ravel(), {"x": X}),
    "a literal": ("ct.astile(((1, 2, 3), (4, 5, z)), dtype=ct.int32)", np.int32([[1, 2, 3], [4, 5, 0]]), {}),
    "a column of an array": ("ct.load(x_array[::2, -2], 0, 2) + x_array[-1, z]", X[::2, -2] + X[-1, 0], {"x": X}),
}


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_results(name, way):
    if (name, way) == ("negative zeros", "triton"):
        pytest.skip("Triton's interpreter starts every sum from 0.0, whatever the side")
    expression, expected, inputs = CASES[name]
    check(way, expression, expected, **inputs)


@everywhere
def test_memory_beside_the_tile_is_left_alone(way):
    kernel = kernel_of(
        """
        at = ct.arange(5, dtype=ct.int32)
        ct.store(x, (0, 1), ct.load(x, (0, 0), (1, 3), check_bounds=False), check_bounds=False)
        ct.scatter(x, (1, at), ct.gather(x, (0, at), check_bounds=False))
        ct.atomic_add(x, (2, at), 100)
        ct.store(x, (3, 1431655766), ct.zeros((1, 3), ct.int32))  # in 32 bits, it would start at 2
        """,
        "x",
    )
    x = np.arange(32, dtype=np.int32).reshape(4, 8)
    expected = x.copy()
    expected[0, 3:6] = expected[0, :3]
    expected[1, :5] = expected[0, :5]
    expected[2, :5] += 100
    launch(way, kernel, x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("way", [*INTERPRETED, "cpu", "sim", "bytecode", ON_GPU])
@pytest.mark.parametrize("shape", [(3,), (2, 3), (3, 35)])
def test_print(shape, way, capfd):
    x = numbers(shape)
    launch(way, kernel_of(f"print('<', ct.load(x, {(0,) * x.ndim}, {shape}), x.shape[0], '>')", "x"), x)
    assert capfd.readouterr().out == f"< {x.tolist()} {len(x)} >\n"


@pytest.mark.parametrize("way", [*INTERPRETED, "cpu", "sim"])
def test_an_assertion_is_about_real_elements(way):
    kernel = kernel_of("ct.assert_(ct.arange(5, dtype=ct.int32) < x[0])", "x")
    launch(way, kernel, np.int32([5]))
    with pytest.raises(ct.TileAssertionError):
        launch(way, kernel, np.int32([4]))


@pytest.mark.parametrize("way", ["sim", ON_GPU])
def test_per_thread_code(way, capfd):
    kernel = kernel_of(
        """
        import tilewright.simt as cl

        def spoken(number):
            print(number)
            return number + 1

        def mark(tile):
            if cl.thread_index(0) == 0:
                tile[2, 1] = tile[1, 2] * 10
        ---
        ct.store(x, (0, 0), cl.per_block(mark, cl.per_element(spoken, ct.load(x, (0, 0), (3, 3)))))
        """,
        "x",
    )
    launch(way, kernel, x := np.arange(1, 10, dtype=np.int32).reshape(3, 3))
    assert x.tolist() == [[2, 3, 4], [5, 6, 7], [8, 70, 10]]
    assert set(capfd.readouterr().out.split()) == set("123456789")


def test_the_sanitizer_sees_the_real_tile():
    kernel = kernel_of("ct.store(out, 0, ct.sum(ct.load(x, 0, 6)))", "x, out")
    out = np.zeros(1, np.int32)
    for each in (kernel, ir.kernel_of(optimize(translated(kernel, np.ones(6, np.int32), out)))):
        launch("check", each, np.ones(6, np.int32), out)
        assert out[0] == 6
        with pytest.raises(ct.TileCheckError, match="Undetermined padding"):
            launch("check", each, np.ones(5, np.int32), out)


def function_of(expression, shape):
    kernel = kernel_of(f"t = ct.load(x, (0, 0), {shape})\nct.store(x, (0, 0), {expression})", "x")
    return translated(kernel, X)


def test_powers_of_two_are_left_as_they_are():
    function = function_of("ct.cat((t[:, 1:5], ct.sort(t @ t)[:, ::2]), 1).reshape((4, 16))", (8, 8))
    before = ir.format_function(function)
    pad_sides(function.body)
    assert ir.format_function(function) == before
    assert remove_sides(function) is function


def test_padding_cannot_be_disabled_and_keeps_the_real_sides():
    function = optimize(function_of("t + t.transpose() @ t @ t.transpose() @ t[:, :4] @ t[:4]", (5, 5)), {"pad_sides"})
    assert {op.sides for op in function.body.walk() if isinstance(op, ops.Load | ops.Store)} == {(5, 5)}
    sides = [op.sides for op in function.body.walk() if isinstance(op, ops.Mma)]
    assert sides == [(5, 5, 5), (5, 5, 5), (5, 4, 5), (5, 5, 4)]


@pytest.mark.parametrize(
    "expression",
    [
        "t[None, :, None].reshape((6, 96))",
        "t.reshape((3, 2, 3, 32)).reshape((6, 96))",
        "t[:, 64:]",
        "t[:5, :80]",
        "t[:, 1::2]",
        "ct.cat((t[:, 48:], t[:, :48]), 1)",
        "ct.cat((t[:, :64], t[:, :16]), 1)",
        "ct.sum(t)",
    ],
)
def test_common_moves_need_no_take(expression):
    function = optimize(function_of(expression, (6, 96)))
    assert not any(isinstance(op, ops.Take) for op in function.body.walk())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ct.zeros(0, ct.int32)", "must be positive"),
        ("t[2:2]", "cannot be empty"),
        ("t.reshape((4, -1))", "cannot be reshaped"),
        ("ct.cat((t, t[:, :3]), 0)", "differ only along axis 0"),
        ("t.extract((0, 2), (3, 2))", "a side of 5 has 2 parts of 2"),
        ("ct.unpack_from_bytes(ct.zeros(6, ct.uint8), ct.int32)", "do not divide"),
        ("ct.zeros((4097, 2049), ct.int8)", r"held as \(8192, 4096\)"),
        ("x[0, 0, 0]", "too many indices for an array of rank 2"),
        ("x[::-1]", "must be positive"),
        ("x[t]", "see gather"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(ct.TileError, match=message) as caught:
        translated(kernel_of(f"t = ct.load(x, (0, 0), (3, 5))\n{line}", "x"), X)
    assert line in str(caught.value)


def test_sides_must_be_a_corner():
    text = ir.format_function(optimize(function_of("t", (3, 4))))
    with pytest.raises(ct.TileTypeError, match=r"`sides` must be a corner of \[4, 4\]"):
        ir.parse_function(text.replace("sides=[3, 4]", "sides=[3, 5]"))

"""Kernels past a limit are refused soon, and long ones below it translate."""

import time

import numpy as np
import pytest
from frontend.snippets import kernel_of, printed, translate

import tilewright as ct
from tilewright.core.signature import ArraySpec, Size
from tilewright.frontend.session import MAX_CALL_DEPTH, MAX_NESTING, MAX_UNROLLED
from tilewright.tile.passes import optimize

START = "z = ct.bid(0)\nt = ct.arange(64, dtype=ct.int32)\n"
MILLION_TIMES = "for i in ct.static_iter(range(1000)):\n  for j in ct.static_iter(range(1000)):\n    "


def elifs(count):
    return "if z == -1: n = -1\n" + "".join(f"elif z == {n}: n = {n}\n" for n in range(count - 1)) + "else: n = 7"


PAST_A_LIMIT = {
    "tile_size": ("ct.zeros((4096, 8192), ct.int8)", "16,777,216 elements"),
    "broadcast_size": ("u = ct.zeros(8192, ct.int8)\nu[:, None] + u", "16,777,216 elements"),
    "rank": ("ct.zeros((1,) * 33, ct.int8)", "32 axes"),
    "unrolling": (f"for i in ct.static_iter(range({MAX_UNROLLED + 1})): pass", "cannot be unrolled"),
    "endless_iterator": ("for i in ct.static_iter(iter(int, 1)): pass", "cannot be unrolled"),
    "comprehension": ("tuple(i for i in range(10**12))", "cannot be unrolled"),
    "nested_unrolling": (MILLION_TIMES + "t = t + t", "steps"),
    "costly_calls": (MILLION_TIMES + "t = ct.random_bits(z, t)", "steps"),
    "long_folds": (MILLION_TIMES + "sum(range(4000))", "steps"),
    "large_static_values": (MILLION_TIMES + "ct.static_eval(tuple(range(4000)))", "steps"),
    "branching_recursion": ("def f(n): return n if n < 2 else f(n - 1) + f(n - 2)\nf(40)", "steps"),
    "endless_recursion": ("def f(n): return f(n + 1)\nf(0)", f"{MAX_CALL_DEPTH} deep"),
    "nesting": (elifs(MAX_NESTING + 1), f"{MAX_NESTING} deep"),
    "power": ("10**10**10", "too large"),
    "squaring": ("n = 3\nfor i in ct.static_iter(range(99)): n = n * n", "too large"),
    "doubling": ("u = (z,)\nfor i in ct.static_iter(range(99)): u = u + u", "too large"),
    "repetition": ("10**12 * 'x'", "too large"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_refused_within_seconds(name):
    source, cause = PAST_A_LIMIT[name]
    kernel, start = kernel_of(START + source), time.process_time()
    with pytest.raises(ct.TileError, match=cause) as caught:
        translate(kernel)
    assert time.process_time() - start < 6  # the slowest takes about 2 s
    assert caught.value.loc.line > 4


def test_each_limit_can_be_reached():
    source = f"""
        def depth(n): return 0 if n == 1 else 1 + depth(n - 1)
        total = depth({MAX_CALL_DEPTH - 1})
        for i in ct.static_iter(range({MAX_UNROLLED})): total += 1
        print(total, ct.zeros((4096, 4096), ct.int8).ndim, ct.zeros((1,) * 32, ct.int8).ndim)"""
    assert printed(kernel_of(source)) == f"{MAX_CALL_DEPTH - 2 + MAX_UNROLLED} 2 32\n"


@pytest.mark.parametrize("backend", ["interp", "check", "cpu", "sim"])
def test_back_ends_take_the_deepest_nest(backend):
    branches = "".join(f"elif z == {n}: ct.store(out, z, {n * n})\n" for n in range(1, MAX_NESTING))
    out = np.full(MAX_NESTING, -1, np.int32)
    with ct.backend(backend):
        ct.launch(None, (MAX_NESTING,), kernel_of(f"z = ct.bid(0)\nif z == 0: pass\n{branches}", "out"), (out,))
    assert out.tolist() == [-1, *(n * n for n in range(1, MAX_NESTING))]


LONG = {
    "statements": lambda n: "".join(f"v{i} = t + {i}\n" for i in range(n)),
    "branches": lambda n: "".join(f"v{i} = t + {i}\nif z > {i}: t = v{i}\n" for i in range(n)),
    "guards": lambda n: "".join(f"t = t + {i}\nif z == {i}: return\n" for i in range(n)),
    "loops": lambda n: "".join(f"for i in range(z): t = t + {i}\n" for i in range(n)),
    "terms": lambda n: "t" + " + t * t" * n,
    "conjuncts": lambda n: "z > 0" + " and z > 1" * n,
    "unrolled": lambda n: f"for i in ct.static_iter(range({n})): t = t + i * ct.sum(t)",
}


@pytest.mark.parametrize("name", LONG)
def test_time_grows_about_linearly(name):
    def seconds(size):
        kernel, start = kernel_of(START + LONG[name](size)), time.process_time()
        assert sum(1 for _ in translate(kernel).body.walk()) > size
        return time.process_time() - start

    assert min(seconds(600) for _ in range(2)) < 30 * seconds(60)  # quadratic growth would make it 100


NESTS = {
    "retyping": "def nest(depth):\n  v = 0\n  for i in range(z):\n    v = (i,)\n    if depth: nest(depth - 1)\n"
    "    ct.store(out, i, i)\nnest(24)",
    "invariants": "def nest(depth, a):\n  for i in range(z):\n    a = a * 1\n    if depth: a = nest(depth - 1, a)\n"
    "  return a\nct.store(out, 0, nest(24, z))",
    "splitting": "m = ct.ones((16, 16), ct.float32)\ndef nest(depth, acc):\n  for i in range(out.shape[0]):\n"
    "    if i < z: acc = ct.mma(m, m, acc)\n    if depth: acc = nest(depth - 1, acc)\n  return acc\n"
    "ct.store(out, 0, ct.sum(nest(24, m)).astype(ct.int32))",
    "squared_step": "n = ct.num_blocks(0)\nfor i in (0,) * 60: n = n * n\nfor i in range(0, z, n): pass",
}


@pytest.mark.parametrize("name", NESTS)
def test_deep_nests_do_not_take_exponential_time(name):
    start = time.process_time()
    function = optimize(translate(kernel_of(START + NESTS[name], "out"), ArraySpec(ct.int32, (Size(),), (Size(),))))
    assert time.process_time() - start < 5
    assert sum(1 for _ in function.body.walk()) < 5000

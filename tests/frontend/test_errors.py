"""What a kernel may not do gets an error of the right class, which names the cause and the line."""

import linecache
import traceback
from pathlib import Path

import numpy as np
import pytest
from frontend.snippets import kernel_of, printed

import tilewright as ct

SYNTAX, TYPE, VALUE = ct.TileSyntaxError, ct.TileTypeError, ct.TileValueError
RECORD = "@dataclasses.dataclass(frozen=True)\nclass R:\n"
REFUSED = [
    (SYNTAX, "`assert` statements; use assert_", "assert n  #!"),
    (SYNTAX, "`import` statements", "from math import pi  #!"),
    (SYNTAX, "`nonlocal` statements", "def f():\n  nonlocal n  #!\nf()"),
    (SYNTAX, "cannot catch", "try:  #!\n  pass\nexcept Exception: pass"),
    (SYNTAX, "`else` after a loop", "while n:  #!\n  pass\nelse: pass"),
    (SYNTAX, "in an unrolled loop", "for i in ct.static_iter((1, 2)):\n  break  #!"),
    (SYNTAX, "static_exception", "raise ValueError()  #!"),
    (SYNTAX, "`nowhere` is not defined", "m = 1\nnowhere  #!"),
    (SYNTAX, "`:=` cannot stand", "n and (m := 1)  #!"),
    (SYNTAX, "directly after the `in`", "ct.static_iter((1,))  #!"),
    (SYNTAX, "did not yield", "@contextlib.contextmanager\ndef f():\n  if False: yield\n---\nwith f(): pass  #!"),
    *((error, cause, source) for errors, cause, source in [
        ((SYNTAX, TYPE), "`m` is used before", "print(m)  #!\nm = 1"),
        ((SYNTAX, TYPE), "only arithmetic", "ct.reduce(ct.load(x, 0, 4), 0, lambda a, b: ct.load(x, a, ()), 0)  #!"),
        ((SYNTAX, TYPE), "in place", "x.size = 1  #!"),
        ((TYPE, VALUE), "cannot be zero", "for i in range(0, n, 0):  #!\n  pass"),
        ((TYPE, VALUE), "must be positive", "x.tiled_view(4, traversal_steps=0)  #!"),
        ((SYNTAX, ct.TileStaticEvalError), "cannot assign", "ct.static_eval(m := 1)  #!"),
        ((TYPE, ct.StaticException), "cannot iterate", "for i in ct.static_iter(5):  #!\n  pass"),
    ] for error in errors),
    (TYPE, "`m` is not assigned on every path", "if n: m = 1\nprint(m)  #!"),
    (TYPE, "`i` is not assigned on every path", "for i in range(n): pass\nprint(i)  #!"),
    (TYPE, "`m` differs between the branches", "m = 1\nif n: m = 1.5\nprint(m)  #!"),
    (TYPE, "`m` differs from one iteration", "m = 0\nfor i in range(n):\n  m = m + 0.5  #!"),
    (TYPE, r"the result of f\(\) differs", "def f():\n  if n: return 1\nf()  #!"),
    (TYPE, r"f\(\): missing a required argument: 'y'", "def f(x, y): pass\nf(1)  #!"),
    (TYPE, "must be a scalar", "if ct.load(x, 0, 4):  #!\n  pass"),
    (TYPE, "index of a tuple must be a constant", "(1, 2)[n]  #!"),
    (TYPE, "cannot be changed in place", "x[0] = 1  #!"),
    (TYPE, "cannot return a value", "return n  #!"),
    (TYPE, r"sorted\(\) cannot be called in a kernel", "sorted((2, 1))  #!"),
    (TYPE, "declared as a host function", "@ct.function(host=True, tile=False)\ndef f(): pass\n---\nf()  #!"),
    (TYPE, "annotate the parameter", "ct.load(x, 0, n)  #!"),
    (TYPE, "must be positive", "ct.load(\n  x, 0, 4) + ct.zeros(0, ct.int32)  #!"),
    (VALUE, "division", "1 // 0  #!"),
    (VALUE, "3 values cannot be unpacked into 2", "p, q = 1, 2, 3  #!"),
    (VALUE, "300 is out of range for int8", "ct.int8(n) + 300  #!"),
    (VALUE, "e8m0fnu has no sign", "ct.full(2, -4.0, ct.float8_e8m0fnu)  #!"),
    (VALUE, "e5m3fnu has no sign", "ct.float32(-1).astype(ct.float8_e5m3fnu)  #!"),
    (VALUE, "has no NaN", "ct.float4_e2m1fn(math.nan)  #!"),
    (TYPE, "its own `__new__`", f"{RECORD}  def __new__(cls): return 1\n---\nR()  #!"),
    (TYPE, "a metaclass", "class M(type):\n  def __call__(cls): return 1\n"
     + RECORD.replace("R:", "R(metaclass=M):") + "  pass\n---\nR()  #!"),
    (ct.TileStaticAssertionError, "failed: rank 1", "ct.static_assert(x.ndim == 2, f'rank {x.ndim}')  #!"),
    (ct.TileStaticEvalError, "happens at run time", "ct.static_eval(ct.gather(x, 0))  #!"),
    (ct.StaticException, "KeyError", "raise ct.static_exception(KeyError(1))  #!"),
]  # fmt: skip


@pytest.mark.parametrize(("error", "cause", "source"), REFUSED, ids=[cause for _, cause, _ in REFUSED])
def test_refused(error, cause, source):
    with pytest.raises(error, match=cause) as caught:
        printed(kernel_of(source, "x, n"), np.zeros(4, np.int32), 3)
    assert linecache.getline(caught.value.loc.file, caught.value.loc.line).endswith("#!\n")


def test_error_in_a_helper_shows_each_call():
    with pytest.raises(ct.TileTypeError) as caught:
        printed(kernel_of("def inner(n): return n.missing\ndef outer(n): return inner(n)\n---\nouter(ct.bid(0))"))
    assert [(at.function, at.line) for at in caught.value.loc.chain()] == [("kernel", 5), ("outer", 2), ("inner", 1)]


def test_variable_may_change_its_type_where_nothing_reads_it():
    assert printed(kernel_of("m = 1\nif n: m = 1.5\nfor i in range(n): m = (i,)\nm = 2\nprint(m)", "n"), 3) == "2\n"


def test_operations_refuse_to_run_on_the_host():
    with pytest.raises(ct.TileError, match="only inside a kernel"):
        ct.bid(0)


def files_in(error):
    return [Path(frame.filename).name for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize("start", [lambda kernel: ct.launch(None, (1,), kernel, ()), lambda it: ct.explain(it, ())])
def test_a_traceback_has_only_the_user_s_frames(start, monkeypatch):
    kernel = kernel_of("def size(): return {}[1]\ndef inner(): return ct.static_eval(size())\n---\ninner()")
    with pytest.raises(ct.StaticException) as caught:
        start(kernel)
    assert files_in(caught.value) == ["test_errors.py"] * 2
    assert [name[:5] for name in files_in(caught.value.__cause__)] == ["<cell"] * 2
    monkeypatch.setenv("TILEWRIGHT_TRACEBACK", "full")
    with pytest.raises(ct.StaticException) as caught:
        start(kernel)
    assert "expressions.py" in files_in(caught.value)

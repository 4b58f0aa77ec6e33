"""Kernel source as people save it, and as notebooks hold it."""

import importlib.util
import itertools
import sys

import numpy as np
import pytest
from frontend.snippets import define, printed

import tilewright as ct

PLAIN = """\
import tilewright as ct
def helper(n, BAD):
    if BAD:
        return n.missing  # here
    return n + 1
@ct.kernel
def kernel(n, BAD: ct.Constant[bool]):
    print(helper(n, BAD))
"""
NESTED = '''\
from __future__ import annotations
import tilewright as ct
class Outer:
    class Inner:
        @staticmethod
        def make(step):
            Flag = ct.Constant[bool]
            @ct.kernel(
                occupancy=2,
            )
            def kernel(n: int, BAD: Flag) -> None:
                """A docstring
at column 0.
def kernel(): pass
"""
# a comment at column 0
                if BAD: n.missing  # here
                print(n + \\
step)
            return kernel
kernel = Outer.Inner.make(1)
'''
LAMBDAS = """\
import tilewright as ct
wrong, (twice, half) = lambda n: -n, (lambda n: n * 2, (lambda: lambda n: n // 2)())
kernel = ct.kernel(lambda n, BAD: None)
@ct.kernel
def kernel(n, BAD: ct.Constant[bool]):
    print(n.missing if BAD else half(twice(n + 1)))  # here
"""
SAVED = {
    "plain": PLAIN.encode(),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "tabs": PLAIN.replace("    ", "\t").encode(),
    "byte_order_mark": PLAIN.encode("utf-8-sig"),
    "latin_1": ("# coding: latin-1\n" + PLAIN.replace("helper", "größe")).encode("latin-1"),
    "non_ascii": PLAIN.replace("helper", "補助").replace("return n.", "µ = 'é\u2028'; return n.").encode(),
    "form_feed": PLAIN.replace("def helper", "\f\ndef helper").encode(),
    "no_final_newline": PLAIN.rstrip().encode(),
    "nested": NESTED.encode(),
    "lambdas": LAMBDAS.encode(),
}
_serials = itertools.count()


def imported(path, content):
    path.write_bytes(content)
    spec = importlib.util.spec_from_file_location(f"saved{next(_serials)}", path)
    module = importlib.util.module_from_spec(spec)
    exec(spec.loader.source_to_code(content, str(path)), vars(module))
    return module


@pytest.mark.parametrize("name", SAVED)
def test_compiles_and_errors_point_at_the_right_place(name, tmp_path):
    kernel = imported(tmp_path / "a b'é.py", SAVED[name]).kernel
    assert printed(kernel, 4, False) == "5\n"
    with pytest.raises(ct.TileTypeError) as caught:
        printed(kernel, 4, True)
    number = next(n for n, line in enumerate(SAVED[name].splitlines(), 1) if b"# here" in line)
    *_, place, text, carets = str(caught.value).split("\n")
    assert f"a b'é.py:{number}," in place
    assert text[carets.index("^") : len(carets)] == "n.missing"


def test_each_import_of_an_edited_file_keeps_its_own_text(tmp_path):
    path = tmp_path / "edited.py"
    old = imported(path, PLAIN.encode())
    new = imported(path, PLAIN.replace("n + 1", "n + 100").encode())
    path.unlink()
    assert (printed(new.kernel, 4, False), printed(old.kernel, 4, False)) == ("104\n", "5\n")


def test_helper_that_was_edited_after_its_import_is_refused(tmp_path):
    path = tmp_path / "helpers.py"
    helper = imported(path, b"def helper(n):\n    return n + 1\n").helper
    path.write_text("def helper(n):\n    return n - 1\n")

    @ct.kernel
    def kernel(n):
        print(helper(n))

    with pytest.raises(ct.TileSyntaxError, match=r"helpers.py has changed since helper\(\) was defined"):
        printed(kernel, 4)


def test_missing_source_is_explained():
    scope = {}
    exec(PLAIN, scope)
    with pytest.raises(ct.TileSyntaxError, match=r"source of kernel\(\) cannot be found.*file or a notebook cell"):
        printed(scope["kernel"], 4, False)


def test_notebook_cells(tmp_path, monkeypatch):
    shells = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell, out = shells.InteractiveShell(), np.zeros(1, np.int32)
    shell.user_ns["out"] = out
    define = "%xmode plain\n@ct.kernel\ndef k(out):\n    ct.store(out, 0, helper(3))"
    launch = "with ct.backend('interp'): ct.launch(None, (1,), k, (out,))"
    for body, result in (("n * 2", 6), ("n * n", 9)):
        for cell in ("import tilewright as ct", f"def helper(n): return {body}", define, launch):
            shell.run_cell(cell, store_history=True).raise_error()
        assert out[0] == result


def test_lambdas_on_one_line_are_refused_where_columns_are_lost():
    module = define("double, negate = lambda n: n * 2, lambda n: -n\n@ct.kernel\ndef kernel(): print(double(3))\n")
    module.double.__code__ = module.double.__code__.replace(co_linetable=b"")
    with pytest.raises(ct.TileSyntaxError, match="several lambdas"):
        printed(module.kernel)

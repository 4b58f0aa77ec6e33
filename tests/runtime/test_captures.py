import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
from frontend.snippets import define

import tilewright as ct
from tilewright.frontend.bytecode import Key, paths

FACTOR = 2
config = types.ModuleType("config")
config.OFFSET = 0


def times(x):
    return x * FACTOR


@ct.function
def helper(x):
    return (lambda: times(x) + config.OFFSET)()


def result_of(kernel):
    out = np.zeros((), np.float32)
    with ct.backend("interp"):
        ct.launch(None, (1,), kernel, (out,))
    return float(out)


def test_rebound_names_take_effect(monkeypatch):
    start = 1

    @ct.kernel
    def fill(out):
        ct.store(out, (), ct.float32(helper(start)))

    results = [result_of(fill)]
    start = 5
    results.append(result_of(fill))
    for holder, name, value in ((globals(), "FACTOR", 3), (vars(config), "OFFSET", 1), (globals(), "helper", times)):
        monkeypatch.setitem(holder, name, value)
        results.append(result_of(fill))
    assert results == [2, 10, 15, 16, 15]


def test_equal_values_and_unrelated_names_compile_nothing(monkeypatch, translations):
    scale = 0.5

    @ct.kernel
    def fill(out):
        FACTOR = scale
        ct.store(out, (), ct.float32((lambda: FACTOR)()))

    result_of(fill)
    scale = float("0.5")
    monkeypatch.setitem(globals(), "FACTOR", 7)
    assert (result_of(fill), len(translations)) == (0.5, 1)
    scale = -0.5
    assert (result_of(fill), len(translations)) == (-0.5, 2)


PROGRAM = """
SCALE = 2

def scale(factor=1):
    return factor * SCALE

def three(*ignored):
    return 3

def wrapper(function):
    return functools.wraps(function)(lambda: function() + 0 * SHIFT)

@dataclasses.dataclass(frozen=True)
class Record:
    LIMIT = 2
    def method(self): return SCALE
    @property
    def value(self): return SCALE
    @staticmethod
    def static(): return SCALE
    def __neg__(self): return SCALE

@dataclasses.dataclass(frozen=True)
class Derived(Record):
    def method(self): return super().method()

class Plain:
    LIMIT = 2
    def __init__(self): self.size, self.steps = 2, 0
    def method(self): return self.size
    @property
    def value(self): return self.size * SCALE // 2
    def __getitem__(self, key): return SCALE

@contextlib.contextmanager
def scaled():
    yield SCALE

def by_default(function=scale): return function()
def by_keyword(*, factor=2): return factor
def pick(table): return table["size"]

SHIFT, RECORD, PLAIN, PARTIAL, WRAPPED = 0, Record(), Plain(), functools.partial(scale, 1), wrapper(scale)
TABLE, SIZES, MODES = {"f": scale, "size": 2, "steps": 0}, [2, 0], {2}
QUEUE, CHAIN, OWN = collections.deque([2, 0]), collections.ChainMap(TABLE), collections.UserDict(size=2)
READ_ONLY = type(vars(Plain))(TABLE)
"""
ROUTES = [
    *((route, "SCALE = 3") for route in (
        "RECORD.method()", "RECORD.value", "Record.static()", "-RECORD", "Derived().method()", "PLAIN.value",
        "PLAIN[0]", "PARTIAL()", "WRAPPED()", "by_default()", "TABLE['f']()",
    )),
    ("scale()", "scale.__code__ = three.__code__"),
    ("scale()", "scale = three"),
    ("by_default()", "by_default.__defaults__ = (three,)"),
    ("by_keyword()", "by_keyword.__kwdefaults__['factor'] = 3"),
    ("RECORD.method()", "Record.method = three"),
    ("Derived().method()", "Record.method = three"),
    ("RECORD.LIMIT", "Record.LIMIT = 3"),
    ("PLAIN.LIMIT", "PLAIN.LIMIT = 3"),
    ("PLAIN.size", "PLAIN.size = 3"),
    ("PLAIN.method()", "PLAIN.size = 3"),
    ("PLAIN.method()", "PLAIN.method = three"),
    ("PLAIN.value", "PLAIN.size = 3"),
    ("getattr(PLAIN, 'more', 2)", "PLAIN.more = 3"),
    ("TABLE['f']()", "TABLE['f'] = three"),
    ("pick(TABLE)", "TABLE['size'] = 3"),
    ("TABLE.get('more', 2)", "TABLE['more'] = 3"),
    ("2 + ('more' in TABLE)", "TABLE['more'] = 3"),
    ("SIZES[0]", "SIZES[0] = 3"),
    ("len(SIZES)", "SIZES.append(0)"),
    ("sum(size for size in SIZES)", "SIZES[1] = 1"),
    ("2 + (3 in MODES)", "MODES.add(3)"),
    ("QUEUE[0]", "QUEUE[0] = 3"),
    ("len(QUEUE)", "QUEUE.append(0)"),
    ("CHAIN['size']", "TABLE['size'] = 3"),
    ("OWN['size']", "OWN['size'] = 3"),
    ("READ_ONLY['size']", "TABLE['size'] = 3"),
    ("2 + (SIZES == [2, 1])", "SIZES[1] = 1"),
    ("2 + ([2, 0] != SIZES)", "SIZES[1] = 1"),
    ("abs(2)", "abs = three"),
]  # fmt: skip


def program_with(body):
    return define(f"{PROGRAM}\n@ct.kernel\ndef fill(out):\n{textwrap.indent(body, '    ')}\n")


@pytest.mark.parametrize("form", ["{}", "ct.static_eval({})"])
@pytest.mark.parametrize(("route", "change"), ROUTES)
def test_a_change_is_seen_by_whatever_route_it_was_read(route, change, form):
    program = program_with(f"ct.store(out, (), {form.format(route)})")
    assert result_of(program.fill) == 2
    exec(change, vars(program))
    assert result_of(program.fill) == 3


@pytest.mark.parametrize("change", ["SCALE = 3", "generic.register(int, three)"])
def test_a_generic_function_is_watched(change):
    program = program_with("ct.store(out, (), ct.static_eval(generic(1)))")
    exec("generic = functools.singledispatch(scale)", vars(program))
    assert result_of(program.fill) == 2
    exec(change, vars(program))
    assert result_of(program.fill) == 3


def test_a_context_manager_is_watched():
    program = program_with("with scaled() as value: ct.store(out, (), value)")
    assert result_of(program.fill) == 2
    program.SCALE = 3
    assert result_of(program.fill) == 3


def test_what_was_not_read_may_change(translations):
    program = program_with(
        "ct.store(out, (), pick(TABLE) + PLAIN.size + SIZES[0] + ct.static_eval(TABLE['size'] + PLAIN.method()))\n"
        "if SHIFT: ct.store(out, (), MODES)"
    )
    assert result_of(program.fill) == 10
    exec("TABLE['steps'] = PLAIN.steps = SIZES[1] = MODES = 7", vars(program))
    assert (result_of(program.fill), len(translations)) == (10, 1)


def test_every_python_s_bytecode_gives_the_same_paths():
    code = compile("a[0] + b['key'].name + c[1:] + d[300] + (e + 1)", "<test>", "eval")
    expected = ("a", Key(0)), ("b", Key("key"), "name"), ("c",), ("d", Key(300)), ("e",)
    assert paths(code) == expected


def test_each_specialisation_adds_its_own_reads():
    program = program_with("ct.store(out, (0,) * out.ndim, SHIFT if out.ndim else SCALE)")
    assert result_of(program.fill) == 2
    with ct.backend("interp"):
        ct.launch(None, (1,), program.fill, (np.zeros(1, np.float32),))
    program.SCALE = 3
    assert result_of(program.fill) == 3


def test_a_log_that_translations_keep_does_not_make_them_stale():
    log = []

    def fill(out):
        ct.static_eval(log.append(out.ndim))

    first, second = ct.kernel(fill), ct.kernel(fill)
    for kernel in (first, second, first, second):
        result_of(kernel)
    assert log == [0, 0]


LIBRARY = """
import dataclasses, tilewright as ct
def plain(): return {0}
@ct.function
def declared(): return {0}
@dataclasses.dataclass(frozen=True)
class Record:
    def method(self): return {0}
@ct.kernel
def last(out): ct.store(out, 3, {0})
"""
NOTEBOOK = """
import os, sys
from IPython.core.interactiveshell import InteractiveShell
sys.dont_write_bytecode = True
shell = InteractiveShell.instance(xmode="Minimal", colors="nocolor")
shell.run_cell("%load_ext autoreload")
shell.run_cell("%autoreload 2")
shell.run_cell('''
import numpy as np, tilewright as ct
import library
from library import Record, declared, plain
record, out = Record(), np.zeros(4, np.int32)
@ct.kernel
def fill(out):
    for at, value in enumerate((plain(), declared(), record.method())): ct.store(out, at, value)
def show():
    with ct.backend("interp"): [ct.launch(None, (1,), kernel, (out,)) for kernel in (fill, library.last)]
    print(out)
''')
for number in (1, 2, 3):
    shell.run_cell("show()")
    os.replace(f"next{number}", "library.py")
    os.utime("library.py", (os.stat("library.py").st_mtime + number,) * 2)
"""


def test_autoreload_takes_effect(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    (tmp_path / "library.py").write_text(LIBRARY.format(1))
    (tmp_path / "next1").write_text(LIBRARY.format(2))  # IPython patches the functions
    (tmp_path / "next2").write_text("EXTRA = 0\n" + LIBRARY.format(3))  # it imports the module again
    (tmp_path / "next3").write_text("")
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[1 1 1 1]\n[2 2 2 2]\n[3 3 3 3]\n", done.stderr

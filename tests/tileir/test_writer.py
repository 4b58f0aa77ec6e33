"""What we write: read back, and given to `tileiras` where that is installed."""

from dataclasses import replace

import numpy as np
import pytest
from conformance.test_cases import each
from sampling import sample
from tileir.cases import HOPPER, VALID, check, function_of

import tilewright as ct
from fuzz.harness import Case
from fuzz.moves import generate
from tilewright.backends import tileir
from tilewright.backends.tileir import assembler
from tilewright.backends.tileir.bytecode import decode
from tilewright.backends.tileir.bytecode.tables import VERSIONS
from tilewright.backends.tileir.executable import backward_parameters
from tilewright.backends.tileir.reader import read
from tilewright.backends.tileir.scans import without_scans
from tilewright.backends.tileir.writer import write
from tilewright.backends.tileir.writer.legalise import _Legaliser
from tilewright.backends.tileir.writer.rules import rules
from tilewright.compilation import ir
from tilewright.ir.nodes import OPERATIONS
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import bind
from tilewright.tile.text import format_function, parse_function

needs_tileiras = pytest.mark.skipif(not assembler.find(), reason="needs tileiras")


def written(function, version=VERSIONS[-1]):
    return write([function], version, HOPPER, backward={function.name: backward_parameters(function)})


def translated(kernel, *arguments):
    return pipeline.translate(kernel, bind(kernel, arguments).specs, HOPPER)


@each(sample(VALID, 7))
def test_what_we_write_reads_back_with_the_same_results(case):
    function = function_of(case)
    try:
        bytecode = written(function, VERSIONS[VALID.index(case) % len(VERSIONS)])
    except ct.TileUnsupportedFeatureError as error:
        assert "needs Tile IR 13." in error.message
        bytecode = written(function)
    check(case, bytecode)


@each(sample([case for case in VALID if "ct.cum" in case["source"] or "ct.scan" in case["source"]], 8))
def test_unrolled_scans(case):
    function = without_scans(function_of(case))
    assert "scan" not in {op.mnemonic for op in function.body.walk()}
    check(case, written(function))


@pytest.mark.parametrize("form", ["bytecode", "text"])
@pytest.mark.parametrize("seed", sample(range(500), 63))
def test_random_kernels_survive_the_round_trip(seed, form, monkeypatch):
    def there_and_back(kernel, specs, target, checked):
        function = translate(kernel, specs, target)
        if form == "text":
            return parse_function(format_function(function, locations=True))
        (again,) = read(written(function))
        return translate(ir.kernel_of(again), specs, target)

    text, translate = str(generate(seed)), pipeline.translate
    if form == "bytecode" and "grid_barrier" in text:
        pytest.skip("Tile IR has no barrier over the grid")
    expected = Case(text).run("interp")
    monkeypatch.setattr(pipeline, "translate", there_and_back)
    assert Case(text).difference(Case(text).run("interp"), expected) is None, text


def test_every_operation_is_written_or_rewritten():
    public = {cls for cls in OPERATIONS.values() if cls.__name__ in ir.__all__ and getattr(ir, cls.__name__) is cls} - {
        ir.Yield
    }
    assert {cls for cls in public - rules.table.keys() if not hasattr(_Legaliser, f"rewrite_{cls.__name__}")} == set()


@ct.kernel
def shift(x, y, out):
    ct.store(x, 0, ct.load(x, 1, 4))
    ct.store(out, 0, ct.load(x, 0, 4) + ct.load(y, 0, 4))


def accesses(function):
    """Each access, with the accesses that its token comes after."""
    nodes, after = decode(written(function)).entries[0].body.nodes, {}
    found = [node for node in nodes if node.name.endswith("_tko")]
    for node in nodes:
        tokens = node["values"] if node.name == "join_tokens" else [node["token"]]
        before = set().union(*(after.get(token, ()) for token in tokens))
        after |= {result: before | ({found.index(node)} if node in found else set()) for result in node.results}
    return [(node.name, after[node.results[-1]] - {number}) for number, node in enumerate(found)]


def test_tokens_order_the_accesses_that_may_overlap_and_no_others():
    x, y, out = (np.zeros(8, np.float32) for _ in range(3))
    assert [before for _, before in accesses(translated(shift, x, y, out))] == [set(), {0}, {0, 1}, set(), set()]
    assert [before for _, before in accesses(translated(shift, x, y, y))][-1] == {3}


def test_an_array_that_may_run_backwards_is_reached_by_pointers():
    x, y, out = (np.zeros(8, np.float32) for _ in range(3))
    names = [name for name, _ in accesses(translated(shift, x, y[::-1], out))]
    assert names[2:] == ["load_view_tko", "load_ptr_tko", "store_view_tko"]


@pytest.mark.parametrize(("offset", "name"), [(3, "load_view_tko"), (-3, "load_ptr_tko")])
def test_overlapping_tiles_that_may_start_before_the_array_are_reached_by_pointers(offset, name):
    @ct.kernel
    def windows(x, out):
        ct.store(out, 0, x.tiled_view((16,), traversal_steps=(4,)).load(ct.bid(0) + offset))

    assert accesses(translated(windows, np.zeros(64), np.zeros(16)))[0][0] == name


def test_a_multicast_address_is_refused_even_by_way_of_pointers():
    function = translated(shift, *(np.zeros(8, np.float32)[::-1] for _ in range(3)))
    next(op for op in function.body.walk() if isinstance(op, ir.View)).multicast = True
    with pytest.raises(ct.TileUnsupportedFeatureError, match="multicast"):
        written(function)


@needs_tileiras
@pytest.mark.parametrize("family", ["binary", "unary", "cast", "reduce", "memory", "atomic", "language"])
def test_tileiras_accepts_it(family):
    cases = sample([case for case in VALID if case["name"].startswith(family) and "cutile_fails" not in case], 25)
    functions = [replace(function_of(case), name=f"case{number}") for number, case in enumerate(cases)]
    cubin = assembler.assemble(write(functions, assembler.bytecode_version()), HOPPER)
    assert all(f".text.{function.name}\0".encode() in cubin for function in functions)


@needs_tileiras
def test_the_back_end_ignores_another_toolkit_and_stores_its_code(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    function = translated(shift, *(np.zeros(8, np.float32) for _ in range(3)))
    executable = tileir.build(replace(function, name="2 é"), HOPPER)
    assert executable.binary.symbol.encode() in executable.binary.cubin
    assert tileir.from_bytes(executable.to_bytes(), lambda: function).binary == executable.binary


def test_a_missing_tileiras_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setattr(assembler, "find", lambda: None)
    with pytest.raises(ct.TileUnsupportedFeatureError, match=r"pip install 'tilewright\[tileir\]'"):
        tileir.fingerprint()

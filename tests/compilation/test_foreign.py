"""Kernels that arrive as IR, the command that compiles them, and the pages that describe both."""

import doctest
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from compilation.kernels import exported, scale, scaling

import tilewright as ct
from tilewright.cli import main
from tilewright.compilation import ir, load_kernels
from tilewright.ir.arith import FUNCTIONS
from tilewright.ir.nodes import Op

ROOT = Path(__file__).parents[2]
FILL = """\
tilewright tile 1
name fill
parameters [Parameter(out spec=ScalarSpec(*i32)), Parameter(count spec=ScalarSpec(i16 divisor=4))]
body (%out: *i32, %count: i16) {
  %zero: i32 = constant 0
  %one: i32 = constant 1
  %length: i32 = cast %count
  %view: &i32[0] = view %out [%length] [%one]
  %tile: i32[16] = iota
  store %view [%zero] steps=[16] %tile
}
"""


@pytest.fixture
def fill():
    return load_kernels(FILL.encode())["fill"]


@pytest.mark.parametrize("backend", ["interp", "cpu", "sim"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_an_array_stands_for_its_address(fill, dtype, backend):
    out = np.zeros(10, dtype)
    with ct.backend(backend):
        ct.launch(None, (1,), fill, (out, 8))
    assert out.tolist() == [*range(8), 0, 0]


@pytest.mark.parametrize(
    ("dtype", "rest", "error", "message"),
    [
        (np.int32, (), ct.TileTypeError, "fill takes (*i32, i16), but the arguments make (*i32, i32, i32)"),
        (np.float32, (8,), ct.TileTypeError, "from `out`, must be *int32, not *float32"),
        (np.int32, (8.0,), ct.TileTypeError, "from `count`, must be int16, not float32"),
        (np.int32, (6,), ct.TileAssertionError, "must be divisible by 4"),
        (np.int32, (65540,), ct.TileAssertionError, "does not fit in 16 bits"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_is_written(fill, dtype, rest, error, message):
    out = np.zeros(16, dtype)
    with pytest.raises(error, match=re.escape(message)):
        ct.launch(None, (1,), fill, (out, *rest))
    assert not out.any()


def test_a_constant_that_was_compiled_in_is_checked():
    kernel = load_kernels(exported(scale, [scaling(stride_constant=1)], "tile_ir"))["scale_256"]
    x = np.ones(8, np.float32)
    with pytest.raises(ct.TileAssertionError, match="from `x`, must be 1"):
        ct.launch(None, (1,), kernel, (x[::2], np.ones(4, np.float32), 2.0))


def test_the_sanitizer_names_the_line_of_the_text(tmp_path):
    (path := tmp_path / "fill.tile").write_text(
        FILL.replace("iota", "broadcast %id").replace("%zero:", "%id: i32 = block_id 0\n%zero:")
    )
    with ct.backend("check"), pytest.raises(ct.TileCheckError, match=r"fill\.tile:11"):
        ct.launch(None, (2,), load_kernels(path)["fill"], (np.zeros(16, np.int32), 16))


@pytest.mark.parametrize(
    ("view", "offset"),
    [
        ("%view: &i32[0] = view %out [%length] [%one]", 10),
        ("%far: i32 = constant 100000000\n%view: &i32[0] = view %out [%length] [%far]", 100000000),
        ("%back: i64 = constant -64\n%at: *i32 = advance %out %back\n%view: &i32[0] = view %at [%one] [%one]", -64),
    ],
)
def test_the_sanitizer_stops_a_view_that_overruns_its_array(view, offset):
    kernel = load_kernels(re.sub(r"%view: .*", view, FILL).encode())["fill"]
    memory = np.zeros(128, np.int32)
    with ct.backend("check"), pytest.raises(ct.TileCheckError, match=rf"offset {offset} of out, whose shape is \(10,"):
        ct.launch(None, (1,), kernel, (memory[64:74], 12))
    assert not memory.any()


def test_hints_can_be_replaced():
    kernel = load_kernels(FILL.replace("body", "hints Hints(occupancy=2 num_ctas=2)\nbody").encode())["fill"]
    convention = ct.compilation.CallingConvention.cutile_python_v1()
    signature = ct.compilation.KernelSignature.from_kernel_args(kernel, (np.zeros(4, np.int32), 4), convention)
    assert b"Hints(num_ctas=2 occupancy=4)" in exported(kernel.replace_hints(occupancy=4), [signature], "tile_ir")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("divisor=4", "divisor=0", "`count` has a divisor that is not positive"),
        ("body", "hints Hints(num_ctas=3)\nbody", "num_ctas must be a power of two"),
        ("i32[16]", f"i32[{1 << 36}]", "over the limit"),
    ],
)
def test_impossible_functions_are_refused(old, new, message):
    with pytest.raises(ct.TileError, match=message):
        load_kernels(FILL.replace(old, new).encode())


def test_the_deepest_text_runs():
    nested = "%yes: bool = constant true\n" + "if %yes {\n" * 98 + "store %view [%zero] steps=[16] %tile\n"
    text = FILL[: FILL.index("  store")] + nested + "} else {}\n" * 98 + "}"
    out = np.zeros(4, np.int32)
    ct.launch(None, (1,), load_kernels(text.encode())["fill"], (out, 4))
    assert out.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("data", [b"", b"\xff\xfe", b"\x7fELF", b"def kernel(): ..."])
def test_other_files_are_refused(data):
    with pytest.raises((ct.TileSyntaxError, ct.TileValueError), match=r"must start with|Tile IR bytecode"):
        load_kernels(data)


def test_the_command_takes_python_bytecode_and_text(tmp_path, capsys):
    bytecode, text = tmp_path / "scale.tileirbc", tmp_path / "scale.tile"
    python = [f"{Path(__file__).with_name('kernels.py')}:scale", "float32[64]", "float32[64]", "0.5", "32"]
    assert main(["compile", "-o", str(bytecode), *python]) == 0
    assert list(load_kernels(bytecode)) == ["scale_Kt3_A1f32_1i16t1_p16_A1f32_1i16t1_p16_Sf32_I32"]
    assert main(["compile", "-o", str(text), "--symbol", "halve", str(bytecode)]) == 0
    x, out = np.ones(64, np.float32), np.zeros(64, np.float32)
    ct.launch(None, (2,), load_kernels(text)["halve"], (x, out, 0.5))
    assert (out == 0.5).all()
    assert main(["compile", "--format", "cuda", "--symbol", "again", str(text), *python[1:4]]) == 0
    assert "\nagain(" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fill.tile"], "give --format"),
        (["fill.tile", "-o", "out.h"], "put -o before the name of the file"),
        (["-o", "out.h", str(Path(__file__).with_name("kernels.py"))], "kernels.py:KERNEL; it has scale, matmul"),
        (["-o", "out.h", "absent.tile"], "No such file"),
        (["-o", "out.h", "fill.tile:other"], "it has fill"),
        (["-o", "out.h", "cut.tileirbc"], "damaged at byte"),
    ],
)
def test_the_command_refuses_without_a_traceback(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("fill.tile").write_text(FILL)
    Path("cut.tileirbc").write_bytes(exported(scale, [scaling()], "tileir_bytecode")[:100])
    assert main(["compile", *arguments]) and message in capsys.readouterr().err
    assert not Path("out.h").exists()


@pytest.mark.parametrize(
    ("output_format", "subject"), [("tile_ir", "k.tile"), ("tileir_bytecode", "k.tileirbc:scale_256")]
)
def test_the_command_explains_ir(output_format, subject, tmp_path, monkeypatch, capsys):
    pytest.importorskip("cuda.bindings")
    monkeypatch.chdir(tmp_path)
    Path(subject.partition(":")[0]).write_bytes(exported(scale, [scaling()], output_format))
    assert main(["explain", "--arch", "sm_80", subject, "float32[512]", "float32[512]", "-0.5"]) == 0
    report = capsys.readouterr().out
    assert report.startswith("scale_256, for sm_80") and "| ct.store(out, ct.bid(0)" in report


def test_the_example_language(capsys):
    translate = runpy.run_path(str(ROOT / "examples/dsl/stencils.py"), run_name="__main__")["translate"]
    assert "It agrees" in capsys.readouterr().out
    x, out = np.arange(300, dtype=np.float32), np.zeros(300, np.float32)
    with ct.backend("sim"):
        ct.launch(None, (2,), ir.kernel_of(translate("max(abs(x[2] - x[0]), -x[-1])")), (x, out))
    assert out.tolist() == [2] * 298 + [298, 299]


@pytest.mark.parametrize("page", ["ir.md", "export.md"])
def test_the_pages_code_runs(page, tmp_path, monkeypatch):
    if page == "export.md":
        pytest.importorskip("cuda.bindings")
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / page).read_text()
    Path("page.py").write_text("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    names = runpy.run_path("page.py")
    if page == "export.md":
        assert re.search(r"```c\n(.*?)```", text, re.DOTALL)[1] in Path("scale.h").read_text()
        assert f"`{names['signature'].with_mangled_symbol('scale').symbol}`" in text


def test_the_page_lists_every_operation_and_function():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/ir.md").read_text()))
    public = [cls for name in ir.__all__ if isinstance(cls := getattr(ir, name), type) and issubclass(cls, Op)]
    assert {*FUNCTIONS, *(cls.mnemonic for cls in public), *(cls.__name__ for cls in public)} <= listed
    assert {cls for cls in Op.__subclasses__() if cls.__module__ == ir.Load.__module__} - {*public} == {
        ir.Load.__base__
    }


@pytest.mark.parametrize(
    "name",
    [
        "CallingConvention",
        "KernelSignature",
        "demangle_kernel_name",
        "export_kernel",
        "load_kernels",
        "mangle_kernel_name",
    ],
)
def test_docstring_examples(name, tmp_path):
    examples = doctest.DocTestParser().get_examples(getattr(ct.compilation, name).__doc__)
    lines = [
        f"assert repr(({each.source.strip()})) == {each.want.strip()!r}\n" if each.want else each.source
        for each in examples
    ]
    assert any(each.want for each in examples)
    (path := tmp_path / "example.py").write_text("".join(lines))
    runpy.run_path(str(path), {"ct": ct, "np": np})

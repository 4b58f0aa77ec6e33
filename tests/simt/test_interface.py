"""The names of `cuda.lang`, and compiling without a launch."""

import inspect
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest
from simt.machines import zeros

import tilewright as ct
import tilewright.simt as cl
from tilewright.compilation import CallingConvention, KernelSignature

API = [line.partition("(") for line in Path(__file__).with_name("api.txt").read_text().splitlines()[1:]]
# These take some of their keywords as `**options`, or are called only inside kernels.
LOOSER = ("compile_simt", "kernel.__init__", "Vector.__init__", "mbarrier_wait", "mbarrier_wait_parity")


def find(path):
    owner, _, last = path.rpartition(".")
    holder = reduce(getattr, filter(None, owner.split(".")), cl)
    return getattr(holder, "__dataclass_fields__", {}).get(last) or getattr(holder, last)


def test_every_name_is_there_with_its_parameters_and_defaults():
    names = {**{name: getattr(cl, name) for name in cl.__all__}, "FULL_MASK": 0xFFFFFFFF}
    for path, _, listed in API:
        found = find(path)
        if not listed or path in LOOSER:
            continue
        wanted = inspect.signature(eval(f"lambda {listed[:-1]}: None", names)).parameters.values()
        ours = inspect.signature(found).parameters
        for theirs, own in zip(wanted, ours.values()):
            own = ours[theirs.name] if theirs.kind is theirs.KEYWORD_ONLY else own
            assert (own.kind, own.default) == (theirs.kind, theirs.default), path
            assert own.name == theirs.name or own.kind is own.POSITIONAL_ONLY, path
        assert len(ours) >= len(wanted), path


def test_the_manual_names_everything_that_is_an_extension():
    theirs = {path for path, _, _ in API}
    manual = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs" / "simt.md").read_text()))
    assert set(cl.__all__) - theirs <= manual


def test_the_manuals_programs_run(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "simt.md").read_text()
    programs = re.findall(r"(?s)```python\n(.*?)```", manual)
    (script := tmp_path / "manual.py").write_text("\n".join(programs))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert len(programs) > 1 and done.returncode == 0, done.stderr


def test_the_alias_gives_this_package():
    code = "import tilewright as ct; ct.install(); import cuda.lang as cl; assert cl.launch is ct.simt.launch"
    subprocess.run([sys.executable, "-c", code], check=True)


@cl.kernel
def scale(x, factor: cl.Constant[int]):
    x[cl.thread_index(1) + cl.cluster_index(0)] *= factor * cl.warp_count()
    cl.syncthreads()


@pytest.mark.parametrize("gpu", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_a_signature_compiles_for_any_block(gpu):
    convention = CallingConvention.cutile_python_v1()
    signature = KernelSignature.from_kernel_args(scale, (zeros(8), 3), convention, symbol="triple")
    compiled = cl.compile_simt(scale, [signature], gpu, keep_ptx=True)
    assert compiled.cubin.startswith(b"\x7fELF") and compiled.symbol == "triple"
    assert all(text in compiled.ptx for text in (f".target {gpu}", ".entry triple(", "%tid.y", "%ntid.z"))


def test_a_rebound_global_compiles_the_kernel_again():
    @cl.kernel
    def kernel(x):
        x[0] += step

    x = zeros(1)
    for step in (1, 10):  # noqa: B007
        cl.launch(None, (1,), (1,), kernel, (x,))
    assert x[0] == 11


def test_any_back_end_of_the_host_stands_for_the_simulator():
    with ct.backend("interp"):
        cl.launch(None, (1,), (1, 2), scale, (x := zeros(2) + 1, 3))
    assert x.tolist() == [3, 3]


def test_explain_shows_the_code():
    report = ct.explain(scale, (zeros(8), 3), gpu_code="sm_80")
    assert "t.barrier" in report.thread_ir and "bar.sync" in report.ptx and "scale" in str(report)


def test_torch_compile_keeps_a_launch_in_its_graph():
    torch = pytest.importorskip("torch")

    @cl.kernel
    def kernel(x, out):
        i, own = cl.thread_index(0), cl.shared_array(cl.thread_count(0), x.dtype)
        own[i] = x[i]
        out[cl.block_index(1), i] = own[i] + cl.block_in_cluster_index(1)

    def function(x):
        out = x.new_empty(2, 4)
        cl.launch(None, (1, 2), (4,), kernel, (x, out), block_in_cluster_count=(1, 2))
        return 2 * out

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert compiled(torch.arange(4.0)).tolist() == [[0, 2, 4, 6], [2, 4, 6, 8]]

"""Names and strings from a kernel stay text on the way to every back end."""

import ctypes
import itertools

import numpy as np
import pytest
from frontend.snippets import define

import tilewright as ct
from tilewright.tile.text import format_function, parse_function

TEXT = "\"q\" 'a' \\n \\ %d %s %n {x} */ /* // ??/ #define é 漢 🙂 \t$0 \\"
NAMES = ["template", "main", "threadIdx", "größe", "变量", "asm", "__global__", "float", "_", "v0"]


def kernel_named(name):
    others = [other for other in NAMES if other != name]
    steps = "".join(f"    {new} = {old} + 1\n" for old, new in itertools.pairwise(others[1:]))
    source = f"""\
@ct.kernel
def {name}({others[0]}, {others[1]}):
{steps}    ct.assert_({others[-1]} > 0, {TEXT!r})  # */ "\\
    print({TEXT!r}, {others[-1]})
    ct.store({others[0]}, 0, {others[-1]})
"""
    return getattr(define(source), name)


@pytest.mark.parametrize("backend", ["interp", "cpu", "sim"])
@pytest.mark.parametrize("name", ["template", "变量"])
def test_host_back_ends(name, backend, capfd):
    out = np.zeros(1, np.int32)
    with ct.backend(backend):
        ct.launch(None, (1,), kernel_named(name), (out, 1))
    assert (out[0], capfd.readouterr().out) == (8, f"{TEXT} 8\n")


@pytest.mark.parametrize("name", ["template", "main", "threadIdx", "größe"])
def test_ir_text_and_cuda_source(name):
    pytest.importorskip("cuda.bindings")
    report = ct.explain(kernel_named(name), (np.zeros(1, np.int32), 1), gpu_code="sm_90")
    assert format_function(parse_function(report.tile_ir)) == report.tile_ir
    assert ", ".join(map(str, b"*/ /* // ??/")) in report.ptx  # the bytes of the strings, not a trigraph


@pytest.mark.gpu
def test_gpu(capfd):
    torch = pytest.importorskip("torch")
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    ct.launch(torch.cuda.current_stream(), (1,), kernel_named("变量"), (out, 1))
    torch.cuda.synchronize()
    ctypes.CDLL(None).fflush(None)
    assert (out.item(), capfd.readouterr().out) == (8, f"{TEXT} 8\n")

"""Running a snippet on NumPy arrays, by every way that a kernel can take."""

import importlib.util
from dataclasses import replace

import numpy as np
import pytest
from frontend.snippets import kernel_of

import tilewright as ct
from tilewright.backends.tileir.writer import write
from tilewright.compilation import ir
from tilewright.core.target import Target
from tilewright.runtime import pipeline
from tilewright.runtime.arguments import bind
from tilewright.tile.passes import optimize
from tilewright.tile.passes.padding import remove_sides

NEEDS_TRITON = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
INTERPRETED = ["interp", "padded", "without_sides"]
COMPILED = ["cpu", "sim", "bytecode", pytest.param("triton", marks=NEEDS_TRITON), ON_GPU]


def translated(kernel, *arrays):
    return pipeline.translate(kernel, bind(kernel, arrays).specs, Target(90))


def launch(way, kernel, *arrays, blocks=1):
    """`way` is a back end, or a form of the optimised IR that the interpreter then runs."""
    if way == "cuda":
        torch = pytest.importorskip("torch")
        copies = [torch.from_numpy(array).cuda() for array in arrays]
        ct.launch(torch.cuda.current_stream(), (blocks,), kernel, tuple(copies))
        for array, copy in zip(arrays, copies):
            array[...] = copy.cpu().numpy()
        return
    if way in ("padded", "without_sides", "bytecode"):
        kernel, way = _rebuilt(way, optimize(translated(kernel, *arrays))), "interp"
    with ct.backend(way):
        ct.launch(None, (blocks,), kernel, arrays)


def _rebuilt(way, function):
    if way == "bytecode":
        return ct.compilation.load_kernels(write([replace(function, name="kernel")]))["kernel"]
    function = function if way == "padded" else remove_sides(function)
    return ir.kernel_of(ir.parse_function(ir.format_function(function)))


def check(way, expression, expected, **inputs):
    """`expression` sees each input as a tile of the whole array, and a run-time zero as `z`.

    The output is larger than the result, so that padding which is stored shows.
    """
    expected = np.asarray(expected)
    lines = [f"{name} = ct.load({name}_array, {(0,) * x.ndim}, {x.shape})" for name, x in inputs.items()]
    lines += ["z = ct.bid(0)", f"result = {expression}", f"ct.static_assert(result.shape == {expected.shape})"]
    lines += ["ct.store(out, (0,) * out.ndim, result)"]
    kernel = kernel_of("\n".join(lines), ", ".join([*(f"{name}_array" for name in inputs), "out"]))

    expected = np.atleast_1d(expected)
    out = np.full([side + 1 for side in expected.shape], 77, expected.dtype)
    wanted = np.pad(expected, (0, 1), constant_values=77)
    launch(way, kernel, *inputs.values(), out)
    np.testing.assert_array_equal(out, wanted, f"{expression} by {way}")
    if expected.dtype.kind == "f":
        assert (np.signbit(out) == np.signbit(wanted))[wanted == 0].all(), f"{expression} by {way} has a wrong zero"


def numbers(shape, dtype=np.int32):
    return np.random.default_rng(sum(shape)).integers(-9, 10, shape).astype(dtype)

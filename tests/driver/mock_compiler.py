"""Stands in for the compiler: each specialisation gets a binary of its own that only declares its parameters."""

from types import SimpleNamespace

import pytest

from tilewright.backends.cuda.binary import Binary
from tilewright.backends.cuda.executable import Executable
from tilewright.core import dtypes
from tilewright.core.signature import ArraySpec, ConstantSpec, ListSpec, TupleSpec
from tilewright.runtime import arrays, pipeline
from tilewright.runtime.buffers import Device
from tilewright.runtime.usage import Usage
from tilewright.thread.kernel import ListColumn, Slot, TensorMap


def leaves(specs):
    for spec in specs:
        if isinstance(spec, TupleSpec):
            yield from leaves(spec.items)
        elif not isinstance(spec, ConstantSpec):
            yield spec


def declare(specs, target, traits, tma=True):
    """A binary with the parameters of `specs`, and a tensor map for each array that has contiguous rows.

    A list of arrays of three axes has one too.
    """
    arguments, maps = [], []
    for spec in leaves(specs):
        if tma and isinstance(spec, ArraySpec) and spec.ndim == 2 and spec.strides[1].constant == 1:
            base, rows, columns, stride = (Slot(len(arguments) + n) for n in range(4))
            maps.append(TensorMap(spec.dtype, base, (columns, rows), (stride,), (16, 8), 0))
        if tma and isinstance(spec, ListSpec) and spec.element.ndim == 3:
            base, *extents = (ListColumn(len(arguments), column, 7, first=True) for column in range(4))
            strides = (ListColumn(len(arguments), 5, 7),)
            maps.append(TensorMap(spec.element.dtype, base, (16, 8), strides, (16, 8), 0, tuple(extents)))
        arguments += spec.slots
    traits = {"cluster": 1, "persistent": False, "cooperative": False} | traits
    arguments += [dtypes.int32] * 3 * traits["persistent"]
    sizes = [dtype.bytes for dtype in arguments] + [128] * len(maps)
    image = (".entry k(" + ", ".join(f".param .b8 k_param_0[{size}]" for size in sizes) + ")").encode()
    binary = Binary("k", "k", target, (13, 0), frozenset(), image, image, arguments, maps, 64, 96, **traits)
    executable = Executable(binary, None)
    if tma:
        executable._without_tma = declare(specs, target, traits, tma=False)
    return executable


@pytest.fixture
def runtime(monkeypatch, mock):
    """Tensors in host memory pose as being on the first GPU.

    `slow` counts the launches that take the Python path, and `built` lists what has been compiled. New binaries have
    `traits`, and store to the parameters in `stores`.
    """
    state, real = SimpleNamespace(slow=0, traits={}, stores={}, built=[]), pipeline.compiled

    def compiled(*request):
        state.slow += 1
        return real(*request)

    def compile(compiler, specs, backend, target, settings):
        state.built.append(specs)
        usage = Usage(frozenset(), frozenset(state.stores), state.stores)
        return pipeline.Compiled(declare(specs, target, state.traits), usage, None)

    monkeypatch.setattr(pipeline, "compiled", compiled)
    monkeypatch.setattr(pipeline.TileCompiler, "compile", compile)
    monkeypatch.setattr(arrays, "HOST", Device("cuda", 0))
    return state

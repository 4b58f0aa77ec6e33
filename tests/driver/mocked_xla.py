"""The native handler for XLA against the Python one, on call frames that are made here as XLA makes them."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilewright as ct
from tilewright.backends.cuda import driver
from tilewright.runtime import fastpath, recipes
from tilewright.runtime.recipes import Operand, Recipe
from tilewright.runtime.xla import ffi
from tilewright.runtime.xla.handler import Handler

STREAM, FLOAT32, EXECUTE = 0x51, 11, 3
errors = []


@ffi.Function
def get_stream(request):
    ffi.StreamRequest.from_address(request).stream = STREAM


@ffi.Function
def create_error(request):
    errors.append(ffi.ErrorRequest.from_address(request).message.decode())
    return 1


API = ffi.Api(get_stream=get_stream, create_error=create_error, get_device_ordinal=ffi.Function(lambda request: None))
PYTHON = ffi.Function(Handler("cuda", 1))


def pointers(kind, items):
    return (ctypes.POINTER(kind) * len(items))(*map(ctypes.pointer, items))


def call(handler, recipe, *arrays):
    """Each array is an address and a shape. The last is the output."""
    buffers = [
        ffi.Buffer(dtype=FLOAT32, data=address, rank=len(shape), extents=(ctypes.c_int64 * len(shape))(*shape))
        for address, shape in arrays
    ]
    text = ctypes.create_string_buffer(recipe.encode())
    frame = ffi.Frame(api=ctypes.pointer(API), stage=EXECUTE)
    frame.inputs = ffi.Buffers(count=len(arrays) - 1, items=pointers(ffi.Buffer, buffers[:-1]))
    frame.outputs = ffi.Buffers(count=1, items=pointers(ffi.Buffer, buffers[-1:]))
    values = pointers(ffi.String, [ffi.String(ctypes.addressof(text), len(recipe))])
    frame.attributes = ffi.Attributes(count=1, types=(ctypes.c_int * 1)(ffi.STRING_ATTRIBUTE), values=values)
    with driver.using(0):
        return handler(ctypes.addressof(frame))


@pytest.fixture
def native():
    return ffi.Function(fastpath.extension().xla_handler(ctypes.cast(PYTHON, ctypes.c_void_p).value))


def recipe_of(function, grid, *args):
    function = ct.kernel(function)
    return recipes.file(function._token, Recipe(function, grid, args, False), None)


@pytest.mark.parametrize("traits", [{}, {"persistent": True}])
def test_native_calls_are_those_of_python(mock, runtime, native, traits):
    runtime.traits = traits
    recipe = recipe_of(lambda x, y, n, f, out: None, (3, 2), Operand(0), Operand(1), -7, 0.5, Operand(2))
    kinds = [(0, 4096, 16), (0, 0, 16), (4, 4096, 16), (0, 4096, 5), (0, 4096, 0)]
    for base in range(1 << 32, 5 << 32, 1 << 32):
        for x, y, rows in kinds:
            for handler in native, PYTHON:
                assert not call(handler, recipe, (base + x, (rows, 16)), (base + y, (16,)), (base + 8192, ()))
            assert mock.launches[-2] == mock.launches[-1] and mock.launches[-1].stream == STREAM
    assert runtime.slow == (4 + 1) * len(kinds)


def test_lists(mock, runtime, native):
    def on_launch(*args):
        mock.on_launch(*args)
        address, count = struct.unpack("<Qi", b"".join(mock.launches[-1].parameters[3:]))
        tables.append(struct.unpack("6q", mock.read(address, 24 * count)))

    tables, hook = [], type(mock.hooks["on_launch"])(on_launch)
    mock.set(on_launch=ctypes.cast(hook, ctypes.c_void_p).value)
    recipe = recipe_of(lambda out, xs: None, (1,), Operand(2), [Operand(1), Operand(0)])
    for base in 1 << 32, 2 << 32:
        assert not call(native, recipe, (base, (8,)), (base + 256, (9,)), (base + 512, (8,)))
        assert tables[-1] == (base + 256, 9, 1, base, 8, 1)
    assert runtime.slow == 1


def test_more_sites_than_the_cache_holds_from_many_threads(mock, runtime, native):
    recipe = recipe_of(lambda out: None, (1,), Operand(0))
    sizes = sorted([*range(1, 4200), *range(1, 4200, 8)])
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda size: call(native, recipe, (size << 32, (size,))), sizes))
    assert sorted(struct.unpack("<Qi", b"".join(each.parameters[:2])) for each in mock.launches) == [
        (size << 32, size) for size in sizes
    ]


def test_errors_come_from_python(mock, runtime, native):
    recipe = recipe_of(lambda out: None, (1,), Operand(0))
    assert not call(native, recipe, (1 << 32, (8,)))
    mock.set(launch_status=700)
    assert call(native, recipe, (1 << 32, (8,))) and "CUDA_ERROR_ILLEGAL_ADDRESS" in errors[-1]

"""The tests' side of mock_libcuda.c: its switches, and a record of what was loaded and launched."""

import ctypes
import functools
import os
import re
import struct
from ctypes import POINTER, c_int, c_uint, c_void_p
from typing import NamedTuple

import pytest

LIBRARY = ctypes.CDLL(os.environ["MOCK_DRIVER"])  # once it is loaded, its name finds it
CLUSTER, COOPERATIVE, DEPENDENT = 4, 2, 6


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(Attribute)),
        ("count", c_uint),
    )


class Launch(NamedTuple):
    image: int
    device: int
    grid: tuple
    block: tuple
    shared: int
    stream: int
    attributes: dict
    parameters: list


class Image(NamedTuple):
    is_ptx: bool
    parameter_sizes: list


def cubin_parameter_sizes(address):
    """Reads the EIATTR_KPARAM_INFO records, from which the driver too learns what to copy."""

    def read(layout, offset):
        return struct.unpack(layout, ctypes.string_at(address + offset, struct.calcsize(layout)))

    (sections,), (stride, count) = read("<Q", 0x28), read("<HH", 0x3A)
    sizes = {}
    for section in range(count):
        kind, _, _, at, length = read("<IQQQQ", sections + section * stride + 4)
        end = at + length
        while kind == 0x70000000 and at < end:
            form, attribute, size = read("<BBH", at)
            if attribute == 0x17:
                _, ordinal, _, flags = read("<IHHI", at + 4)
                sizes[ordinal] = flags >> 18
            at += 4 + (size if form == 4 else 0)
    return [sizes[ordinal] for ordinal in range(len(sizes))]


def ptx_parameter_sizes(text):
    header = re.search(r"\.entry[^)]*", text)[0]
    found = re.findall(r"\.param .*?\.[usbf](\d+) .*?\w+_param_\d+(?:\[(\d+)\])?", header)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def tensor_map(encoded):
    """(address, extents, strides in bytes, box, swizzle) of one of the mock's descriptors."""
    address, _, rank, _, swizzle, *rest = struct.unpack_from("<Q4B4x10Q5H", encoded)
    return address, rest[:rank], rest[6 : 5 + rank], rest[10 : 10 + rank], swizzle


class Foreign:
    """An array of any geometry, through the CUDA Array Interface. It has no memory."""

    def __init__(self, address, shape, strides, typestr="<f4", stream=None):
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
            "stream": stream,
        }


class Mock:
    read = staticmethod(ctypes.string_at)

    def __init__(self):
        self.library = LIBRARY
        self.images, self.launches, self.unloaded = [], [], []
        self.queued = []  # (waiter, awaited) for each wait between streams, and the stream of each launch
        self.hooks = {
            "on_load": ctypes.CFUNCTYPE(c_int, c_void_p)(self.on_load),
            "on_launch": ctypes.CFUNCTYPE(None, POINTER(Config), c_int, c_int, POINTER(c_void_p))(self.on_launch),
            "on_wait": ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(lambda *streams: self.queued.append(streams)),
            "on_unload": ctypes.CFUNCTYPE(None, c_int)(self.unloaded.append),
        }

    def reset(self):
        self.launches.clear()
        self.queued.clear()
        self.set(version=13000, blocks_per_sm=1, launch_status=0, capturing=0, is_busy=0, pointer_device=0)
        self.set(**{name: ctypes.cast(hook, c_void_p).value for name, hook in self.hooks.items()})

    def variable(self, name):
        wide = name in (*self.hooks, "capturing", "launches", "encodes", "contexts")
        return (ctypes.c_uint64 if wide else c_int).in_dll(self.library, f"mock_{name}")

    def get(self, name):
        return self.variable(name).value

    def set(self, **values):
        for name, value in values.items():
            self.variable(name).value = value

    def on_load(self, address):
        if ctypes.string_at(address, 4) == b"\x7fELF":
            self.images.append(Image(False, cubin_parameter_sizes(address)))
        else:
            self.images.append(Image(True, ptx_parameter_sizes(ctypes.string_at(address).decode())))
        return len(self.images) - 1

    def on_launch(self, config, image, device, parameters):
        config = config.contents
        attributes = {a.id: a.value[: 3 if a.id == CLUSTER else 1] for a in config.attributes[: config.count]}
        sizes = self.images[image].parameter_sizes
        values = [ctypes.string_at(parameters[i], size) for i, size in enumerate(sizes)]
        shape = tuple(config.grid), tuple(config.block), config.shared
        self.launches.append(Launch(image, device, *shape, config.stream or 0, attributes, values))
        self.queued.append(config.stream)


@functools.cache
def instance():
    return Mock()


@pytest.fixture
def mock():
    instance().reset()
    return instance()

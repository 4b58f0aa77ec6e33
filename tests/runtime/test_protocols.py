"""DLPack and the CUDA Array Interface, as their specifications have them."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as ct
from tilewright.backends.cuda import driver
from tilewright.runtime import arrays, dlpack
from tilewright.runtime.arguments import bind
from tilewright.runtime.buffers import HOST, Device

needs_versioned_capsules = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy stands in for the producer, and 2.0 lacks DLPack 1"
)


class Exported:
    """An array that claims to be on `device`, and notes what it is asked."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device, self.asked = array, device, None

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        self.asked = dict(options)
        options.pop("stream", None)
        return self.array.__dlpack__(**options)


class Legacy(Exported):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Altered(Exported):
    def __init__(self, array, change):
        super().__init__(array)
        self.change = change

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        self.change(dlpack._VersionedTensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor_versioned")))
        return capsule


@pytest.mark.parametrize("wrap", [Exported, Legacy])
def test_dlpack_describes_the_same_memory(wrap):
    view = np.zeros((6, 8), np.int16)[::-2, 1:].T
    direct, exported = arrays.describe(view), arrays.describe(wrap(view))
    assert (exported.slots, exported.dtype, exported.read_only) == (direct.slots, ct.int16, False)


@pytest.mark.parametrize("wrap", [Exported, Legacy])
def test_dlpack_holds_the_array_for_as_long_as_it_is_described(wrap):
    array = np.zeros(4)
    reference, buffer = weakref.ref(array), arrays.describe(wrap(array))
    del array
    gc.collect()
    assert reference() is not None
    del buffer
    assert reference() is None


@pytest.mark.parametrize(
    ("device_type", "stream", "device", "asked"),
    [
        (1, 0x50, HOST, {}),
        (3, 0x50, HOST, {}),
        (2, 0x50, Device("cuda", 1), {"stream": 0x50}),
        (2, 0, Device("cuda", 1), {"stream": 1}),
        (13, 2, Device("cuda", 1), {"stream": 2}),
        (10, 0, Device("rocm", 1), {"stream": 0}),
        (14, 0x50, Device("xpu", 1), {}),
    ],
)
@needs_versioned_capsules
def test_dlpack_is_told_the_stream_and_never_to_copy(device_type, stream, device, asked):
    exported = Exported(np.zeros(4), (device_type, 1))
    assert arrays.describe(exported, stream).device == device
    assert exported.asked == {"max_version": (1, 1), "copy": False, **asked}


@needs_versioned_capsules
def test_dlpack_keeps_the_read_only_flag_and_a_copy_counts_as_read_only():
    array = np.zeros(4)
    assert arrays.describe(Altered(array, lambda managed: setattr(managed, "flags", 2))).read_only
    array.flags.writeable = False
    assert arrays.describe(Exported(array)).read_only


@needs_versioned_capsules
def test_dlpack_offsets_and_missing_strides():
    def change(managed):
        managed.tensor.data -= 256
        managed.tensor.byte_offset, managed.tensor.strides = 256, ctypes.POINTER(ctypes.c_int64)()

    array = np.zeros((3, 5))
    assert arrays.describe(Altered(array, change)).slots == (array.ctypes.data, 3, 5, 5, 1)


@pytest.mark.parametrize(
    ("exported", "text"),
    [
        (Altered(np.zeros(4), lambda managed: setattr(managed, "major", 2)), "version 2"),
        (Altered(np.zeros(4), lambda managed: setattr(managed.tensor, "lanes", 4)), "4 x 64 bits"),
        (Exported(np.zeros(4, np.complex64)), "complex64"),
        (Exported(np.zeros(4), (8, 0)), "device type 8"),
    ],
)
@needs_versioned_capsules
def test_dlpack_refusals(exported, text):
    with pytest.raises(TypeError, match=text):
        arrays.describe(exported)


@pytest.fixture
def two_gpus(monkeypatch):
    """Stands in for the driver: every address is on the second GPU, and the first is current."""
    monkeypatch.setattr(driver, "device_of", lambda address: 1)
    monkeypatch.setattr(driver, "device", lambda: SimpleNamespace(ordinal=0))


def interface(**fields):
    plain = {"version": 3, "shape": (3, 5), "typestr": "<f4", "data": (0x1000, False)}
    return SimpleNamespace(__cuda_array_interface__=plain | fields)


def test_the_array_interface_and_its_optional_entries(two_gpus):
    dense = arrays.describe(interface(strides=None, mask=None, stream=None), 0x50)
    assert (dense.slots, dense.device, dense.read_only, dense.producer) == (
        (0x1000, 3, 5, 5, 1),
        ("cuda", 1),
        False,
        None,
    )
    strided = arrays.describe(interface(strides=(4, -12), data=(0x1000, True), stream=0x60), 0x50)
    assert (strided.strides, strided.read_only, strided.producer) == ((1, -3), True, 0x60)
    assert arrays.describe(interface(typestr="<V2")).dtype is ct.bfloat16


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stream": 0}, "forbids stream 0"),
        ({"mask": object()}, "masked"),
        ({"typestr": ">f4"}, "byte order"),
        ({"strides": (20, 2)}, "not multiples"),
        ({"data": (0, False)}, "no memory"),
    ],
)
def test_array_interface_refusals(two_gpus, fields, text):
    with pytest.raises((TypeError, ValueError), match=text):
        arrays.describe(interface(**fields))


def test_an_empty_array_goes_with_arrays_on_any_device(two_gpus):
    empty = interface(shape=(0, 5), data=(0, False))
    assert bind(ct.kernel(lambda x, y: None), (empty, interface())).device == ("cuda", 1)


def test_tensors_without_memory_are_refused():
    torch = pytest.importorskip("torch")
    view = torch.ones(8)[4:]
    view.untyped_storage().resize_(0)
    for tensor in (view, torch.ones(4, device="meta"), torch.ones(4).to_sparse()):
        with pytest.raises(TypeError, match=r"no memory|hold data"):
            arrays.describe(tensor)


@pytest.mark.parametrize(("start", "added", "multicast"), [(0, 0, 8), (64, 0, 72), (64, 64, 72), (2 << 20, 0, None)])
def test_symmetric_memory_that_starts_inside_its_allocation(monkeypatch, start, added, multicast):
    torch = pytest.importorskip("torch")
    allocations = [np.full(start // 4 + 8, rank, np.float32) for rank in range(2)]
    allocations[1][start // 4 :] = np.arange(8)
    handle = SimpleNamespace(rank=0, world_size=2, offset=start, buffer_ptrs=[1 << 30], multicast_ptr=(1 << 40) + added)
    handle.get_buffer = lambda rank, sizes, dtype, first=0: torch.from_numpy(allocations[rank][first:][: sizes[0]])
    monkeypatch.setattr("torch.distributed._symmetric_memory.rendezvous", lambda tensor, group: handle)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    array = ct.multicast_array_from_torch_symmetric_memory(handle.get_buffer(0, (8,), None, start // 4)[2:], "0")
    assert array._copies[1].tolist() == [2, 3, 4, 5, 6, 7]
    assert [each.address - (1 << 40) for each in array._switched] == ([multicast] if multicast else [])

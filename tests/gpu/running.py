"""Running a kernel on NumPy arrays wherever a test asks, and looking at what it compiles to."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as ct

bf16 = ml_dtypes.bfloat16
ARCHES = ("sm_75", "sm_80", "sm_90")
PLACES = [*(f"sim {arch}" for arch in ARCHES), *(pytest.param(f"cuda {a}", marks=pytest.mark.gpu) for a in ARCHES)]
HOPPER = ["sim sm_90", pytest.param("cuda sm_90", marks=pytest.mark.gpu)]


def empty(*shape, dtype=bf16):
    """Aligned as a device's allocator aligns."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + 256, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size].view(dtype).reshape(shape)


def normal(*shape, dtype=bf16, seed=0):
    array = empty(*shape, dtype=dtype)
    array[...] = np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
    return array


def run(place, kernel, grid, args):
    backend, _, arch = place.partition(" ")
    with pytest.MonkeyPatch.context() as patch, ct.backend(backend):
        patch.setenv("TILEWRIGHT_ARCH", arch)
        patch.setenv("TILEWRIGHT_WATCHDOG", "1")
        if backend != "cuda":
            ct.launch(None, grid, kernel, args)
            return
        import torch

        copies = [to_device(arg) if isinstance(arg, np.ndarray | list) else arg for arg in args]
        ct.launch(torch.cuda.current_stream(), grid, kernel, tuple(copies))
        for arg, copy in zip(flattened(args), flattened(copies)):
            if isinstance(arg, np.ndarray) and arg.flags.writeable:
                arg.view(f"i{arg.itemsize}")[...] = copy.view(getattr(torch, f"int{8 * arg.itemsize}")).cpu().numpy()


def flattened(args):
    return [each for arg in args for each in (arg if isinstance(arg, list) else [arg])]


def to_device(array):
    import torch

    if isinstance(array, list):
        return list(map(to_device, array))
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)].copy(order="K")
    bits = torch.from_numpy(distinct.view(f"i{array.itemsize}")).cuda()
    return bits.view(getattr(torch, array.dtype.name)).expand(array.shape)


def distance(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)

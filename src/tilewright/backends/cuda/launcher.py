"""A binary that is loaded into one context, and its launches."""

import array
import ctypes
import math
from collections.abc import Sequence
from typing import Any

from tilewright.backends.base import Grid, Slots
from tilewright.backends.cuda import driver, tensor_maps
from tilewright.backends.cuda.binary import Binary
from tilewright.backends.cuda.driver import call
from tilewright.backends.cuda.modules import Module
from tilewright.core import dtypes
from tilewright.core.dtypes import DType
from tilewright.core.errors import TileUnsupportedFeatureError, TileValueError

MOST_BLOCKS = (1 << 31) - 1
MOST_BLOCKS_YZ = 65535
_PORTABLE_CLUSTER = 8


class Launcher:
    """Loads `binary` into the current context, where it stays for at least as long as this object lives."""

    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        self.device = driver.device()
        self.module = Module(_image(binary, self.device))
        with driver.outside_capture():
            self.function = call("cuModuleGetFunction", self.module.handle, binary.symbol.encode())
            self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", binary.shared_bytes)
            if binary.cluster > _PORTABLE_CLUSTER:
                self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
            self.resident = self._count_resident() if binary.persistent or binary.cooperative else 0

    def launch(self, grid: Grid, slots: Slots, maps: Sequence[bytes], stream: int, dependent: bool) -> None:
        binary = self.binary
        if binary.cooperative and math.prod(grid) > self.resident:
            raise TileValueError(
                f"{binary.name} has a grid-wide barrier, so all its blocks must run at once; the grid has "
                f"{math.prod(grid)} and {self.device.name} holds at most {self.resident}"
            )
        if binary.persistent:
            slots, grid = (
                (*slots, *grid),
                (persistent_grid(math.prod(grid) * binary.parts, self.resident, binary.cluster), 1, 1),
            )
        cells = array.array("Q", (parameter_bits(*pair) for pair in zip(slots, binary.arguments, strict=True)))
        first_map = 8 * len(cells)
        cells.frombytes(b"".join(maps))
        offsets = (*range(0, first_map, 8), *range(first_map, 8 * len(cells), tensor_maps.SIZE))
        pointers = array.array("Q", (cells.buffer_info()[0] + offset for offset in offsets))
        config = self._config(grid, stream, binary.cooperative, dependent and self.may_start_early)
        if driver.is_capturing(stream):
            self.module.is_captured.value = True
        call("cuLaunchKernelEx", config, self.function, pointers.buffer_info()[0], 0)

    @property
    def may_start_early(self) -> bool:
        """Code for an older path cannot wait for the kernel before it, so it must not start early."""
        return self.binary.target.capability >= 90 and not self.binary.cooperative

    def _set(self, attribute: str, value: int) -> None:
        name = getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
        call("cuFuncSetAttribute", self.function, name, value)

    def _count_resident(self) -> int:
        """How many blocks, in whole clusters, the device runs at once."""
        binary = self.binary
        if binary.cluster > 1:
            config = self._config((binary.cluster, 1, 1))
            count = binary.cluster * call("cuOccupancyMaxActiveClusters", self.function, config)
        else:
            count = self.device.multiprocessors * call(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor",
                self.function,
                binary.threads,
                binary.shared_bytes,
            )
        if not count:
            raise TileUnsupportedFeatureError(
                f"{binary.name} does not fit {self.device.name}: it needs {binary.cluster} block(s) "
                f"together, each with {binary.threads} threads and {binary.shared_bytes} bytes of shared memory"
            )
        return count

    def _config(self, grid: Grid, stream: int = 0, cooperative: bool = False, dependent: bool = False) -> Any:
        cu = driver.api()
        attributes = []

        def attribute(name: str) -> Any:
            attributes.append(added := cu.CUlaunchAttribute())
            added.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return added.value

        if self.binary.cluster > 1:
            shape = attribute("CLUSTER_DIMENSION").clusterDim
            shape.x, shape.y, shape.z = self.binary.cluster, 1, 1
        if cooperative:
            attribute("COOPERATIVE").cooperative = 1
        if dependent:
            attribute("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.binary.threads, 1, 1
        config.sharedMemBytes, config.hStream = self.binary.shared_bytes, stream
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config


def persistent_grid(blocks: int, resident: int, cluster: int) -> int:
    """The fewest whole clusters' blocks that finish `blocks` in as few waves as `resident` would."""
    clusters = _cdiv(blocks, cluster)
    waves = _cdiv(clusters, resident // cluster)
    return _cdiv(clusters, waves) * cluster


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def parameter_bits(value: bool | int | float, dtype: DType) -> int:
    """A parameter in the low bytes of 64 bits."""
    if not dtype.is_float:
        return int(value) & ((1 << 64) - 1)
    if dtype.bitwidth >= 32:
        number = ctypes.c_double(value) if dtype is dtypes.float64 else ctypes.c_float(value)
        return int.from_bytes(number, "little")
    import ml_dtypes
    import numpy as np

    return int.from_bytes(np.array(value, getattr(ml_dtypes, dtype.name, np.float16)).tobytes(), "little")


def _image(binary: Binary, device: driver.Device) -> bytes:
    """The cubin if the device runs it, and for an older code path the PTX, which the driver compiles."""
    if binary.shared_bytes > device.target.shared_bytes:
        raise TileUnsupportedFeatureError(
            f"{binary.name} was compiled for {binary.target.name} and needs {binary.shared_bytes} bytes of "
            f"shared memory; {device.name} has {device.target.shared_bytes}"
        )
    native = binary.target.capability // 10 == device.target.capability // 10
    # A driver loads cubins from any toolkit of its major version, but no PTX that is newer than itself.
    if (binary.toolkit[0], 0 if native else binary.toolkit[1]) > driver.version():
        toolkit, supported = ("{}.{}".format(*version) for version in (binary.toolkit, driver.version()))
        package = "nvidia-cuda-nvrtc-cu12" if driver.version() < (13, 0) else "nvidia-cuda-nvrtc"
        raise driver.DriverError(
            f"NVRTC {toolkit} is newer than the NVIDIA driver, which supports CUDA {supported}. Update the "
            f"driver, or: pip install 'tilewright[cu{driver.version()[0]}]' '{package}=={supported}.*'"
        )
    return binary.cubin if native else binary.ptx + b"\0"

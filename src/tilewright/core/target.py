"""GPU architectures, as a table of what the compiler may use on each and of its limits."""

import enum
import re
from dataclasses import dataclass

from tilewright.core.errors import TileValueError

WARP_THREADS = 32
WARPGROUP_THREADS = 128
MOST_THREADS = 1024  # in a block
REGISTER_FILE = 65536  # 32-bit registers on a multiprocessor
MOST_REGISTERS = 255  # of one thread
REGISTER_GRANULE = 8  # a thread's registers are granted in multiples of this
MOST_CLUSTER_BLOCKS = 8  # that every GPU with clusters can run


class Feature(enum.Flag):
    NONE = 0
    ASYNC_COPY = enum.auto()  # cp.async and mbarriers, and mma.sync for bfloat16, tfloat32 and float64
    FP8 = enum.auto()  # mma.sync and conversions for 8-bit floats
    TMA = enum.auto()  # bulk copies, the asynchronous proxy, and mbarriers that count bytes
    STMATRIX = enum.auto()
    CLUSTERS = enum.auto()  # and their distributed shared memory
    MULTICAST = enum.auto()  # one TMA load that reaches several blocks of a cluster
    WGMMA = enum.auto()
    WIDE_FP64_MMA = enum.auto()  # mma.sync of 16 rows for float64
    REGISTER_REALLOCATION = enum.auto()  # setmaxnreg
    VECTOR_ATOMICS = enum.auto()  # one atom or red that adds up to 16 bytes of floats
    BLOCK_SCALING = enum.auto()  # mma.sync that applies a scale to each run of 4- or 8-bit floats


@dataclass(frozen=True)
class Architecture:
    features: Feature
    shared_kib: int  # the most that one block can have
    resident_warps: int  # on one multiprocessor
    resident_blocks: int
    reserved_bytes: int = 1024  # the driver's share of shared memory, for each block


_AMPERE = Feature.ASYNC_COPY
_ADA = _AMPERE | Feature.FP8
_HOPPER = ~Feature.BLOCK_SCALING
_BLACKWELL = _HOPPER & ~(Feature.WGMMA | Feature.WIDE_FP64_MMA)
_CONSUMER_BLACKWELL = _BLACKWELL & ~Feature.MULTICAST | Feature.BLOCK_SCALING

ARCHITECTURE_SPECIFIC = Feature.WGMMA | Feature.REGISTER_REALLOCATION | Feature.BLOCK_SCALING
"""Code that has one of these runs on the architecture that it was compiled for, and on no later one."""
_LEFT_OUT_OF_IMITATIONS = Feature.BLOCK_SCALING
"""A GPU that lacks these can still run all the rest of a path that has them."""

ARCHITECTURES = {
    75: Architecture(Feature.NONE, 64, 32, 16, reserved_bytes=0),
    80: Architecture(_AMPERE, 163, 64, 32),
    86: Architecture(_AMPERE, 99, 48, 16),
    87: Architecture(_AMPERE, 163, 48, 16),
    89: Architecture(_ADA, 99, 48, 24),
    90: Architecture(_HOPPER, 227, 64, 32),
    100: Architecture(_BLACKWELL, 227, 64, 32),
    103: Architecture(_BLACKWELL, 227, 64, 32),
    110: Architecture(_BLACKWELL, 227, 48, 24),
    120: Architecture(_CONSUMER_BLACKWELL, 99, 48, 24),
    121: Architecture(_CONSUMER_BLACKWELL, 99, 48, 24),
}
"""By compute capability. A GPU that is not listed is taken for the least of its generation or of the one before."""


@dataclass(frozen=True)
class Target:
    """A code path, named by its compute capability: 90 is sm_90."""

    capability: int
    imitated: int = 0
    """Another architecture, to whose features and limits the code keeps. That is how an H100 runs the sm_120 path."""

    @staticmethod
    def parse(name: str) -> "Target":
        match = re.fullmatch(r"sm_(\d{2,3})[af]?", name)
        if not match or int(match[1]) < 75:
            raise TileValueError(f"{name!r} is not a supported GPU architecture; use sm_75 or later, such as sm_90")
        return Target(int(match[1]))

    @property
    def name(self) -> str:
        return f"sm_{self.imitated or self.capability}"

    @property
    def architecture(self) -> Architecture:
        nearest = max(known for known in (75, 86, 89) if known <= max(self.capability, 75))
        return ARCHITECTURES.get(self.imitated or self.capability, ARCHITECTURES[nearest])

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return self.architecture.shared_kib * 1024

    def has(self, feature: Feature) -> bool:
        if self.imitated and not Target(self.capability).has(feature & _LEFT_OUT_OF_IMITATIONS):
            return False
        return feature in self.architecture.features

    @property
    def has_async_copy(self) -> bool:
        return self.has(Feature.ASYNC_COPY)

    @property
    def has_fp8(self) -> bool:
        return self.has(Feature.FP8)

    @property
    def is_architecture_specific(self) -> bool:
        return bool(self.architecture.features & ARCHITECTURE_SPECIFIC)

    def can_imitate(self, other: "Target") -> bool:
        """Whether this GPU has all that the other's code path uses."""
        known = ARCHITECTURES.get(other.capability)
        if known is None:
            return False
        return self.has(known.features & ~_LEFT_OUT_OF_IMITATIONS) and self.shared_bytes >= other.shared_bytes

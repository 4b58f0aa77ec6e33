"""The enumerations that per-thread code passes to operations."""

import enum
from enum import auto


class MemoryOrder(enum.Enum):
    """Tile code's orders, which are accepted too, and sequential consistency."""

    WEAK = "weak"
    RELAXED = "relaxed"
    ACQUIRE = "acquire"
    RELEASE = "release"
    ACQ_REL = "acq_rel"
    SEQ_CST = "seq_cst"


class MemorySpace(enum.Enum):
    """What a pointer can point into. The values are NVVM's numbers."""

    GENERIC = 0
    GLOBAL = 1
    SHARED = 3
    CONSTANT = 4
    LOCAL = 5
    TENSOR = 6
    SHARED_CLUSTER = 7


class BarrierReductionKind(enum.Enum):
    POP_COUNT = auto()
    AND = auto()
    OR = auto()


class CachePolicy(enum.Enum):
    L2_EVICT_LAST = "L2::evict_last"
    L2_EVICT_NORMAL = "L2::evict_normal"
    L2_EVICT_FIRST = "L2::evict_first"
    L2_EVICT_UNCHANGED = "L2::evict_unchanged"


class FenceProxy(enum.Enum):
    """A way of reaching memory: by ordinary instructions (GENERIC), by TMA and wgmma (ASYNC)..."""

    ALIAS = "alias"
    ASYNC = "async"
    TENSORMAP = "tensormap"
    GENERIC = "generic"
    FABRIC = "fabric"


class MatrixLoadShape(enum.Enum):
    M8N8 = auto()
    M8N16 = auto()
    M16N16 = auto()


class MatrixLoadSourceFormat(enum.Enum):
    B6X16_P32 = auto()
    B4X16_P64 = auto()


class MatrixStoreShape(enum.Enum):
    M8N8 = auto()
    M16N8 = auto()


class MbarrierScope(enum.Enum):
    BLOCK = "block"
    CLUSTER = "cluster"


class PrefetchLevel(enum.Enum):
    L1 = auto()
    L2 = auto()


class SaturationMode(enum.Enum):
    NONE = auto()
    SATFINITE = auto()
    SAT = auto()


class SwizzleMode(enum.Enum):
    """How the 16-byte pieces of each row of a box are permuted in shared memory."""

    SWIZZLE_NONE = 0
    SWIZZLE_32B = 1
    SWIZZLE_64B = 2
    SWIZZLE_128B = 3
    SWIZZLE_128B_ATOM_32B = 4
    SWIZZLE_128B_ATOM_32B_FLIP_8B = 5
    SWIZZLE_128B_ATOM_64B = 6


class TMALoadMode(enum.Enum):
    TILE = auto()
    IM2COL = auto()
    IM2COL_W = auto()
    IM2COL_W_128 = auto()
    TILE_GATHER4 = auto()


class TMAStoreMode(enum.Enum):
    TILE = auto()
    IM2COL = auto()
    TILE_SCATTER4 = auto()


class TensorMapL2Promotion(enum.Enum):
    NONE = 0
    L2_64B = 1
    L2_128B = 2
    L2_256B = 3


class VectorReduction(enum.Enum):
    """How `Vector.reduce` combines elements. Each can be written in either case."""

    ADD = add = "add"
    MUL = mul = "mul"
    MIN = min = "minimum"
    MAX = max = "maximum"
    AND = bitwise_and = "bitwise_and"
    OR = bitwise_or = "bitwise_or"
    XOR = bitwise_xor = "bitwise_xor"

"""A kernel in the thread IR, and what its launch needs."""

from dataclasses import dataclass, field

from tilewright.core.dtypes import DType
from tilewright.core.location import Location
from tilewright.core.target import Target
from tilewright.ir.nodes import Block


@dataclass(frozen=True)
class Slot:
    """The number that a launch passes in one of the kernel's slots."""

    index: int


@dataclass(frozen=True)
class ListColumn:
    """The number that every array of a list has in one of its `columns` slots. `table` is the list's first slot.

    If the arrays differ in it, or there are none, the launch has no such number. With `first`, only the first
    array counts.
    """

    table: int
    column: int
    columns: int
    first: bool = False


AtLaunch = Slot | ListColumn | int


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor that the host builds from the slots. Axes run from the innermost outwards.

    Data is copied unchanged, except that a tfloat32 map rounds the float32 that it loads to nearest
    even. Padding is zero bits. If an extent is 0 at launch, the map must make loads give padding
    and stores touch no user memory.
    """

    dtype: DType
    base: Slot | ListColumn
    extents: tuple[Slot | int, ...]
    strides: tuple[AtLaunch, ...]  # in elements, for every axis but the innermost
    box: tuple[int, ...]
    swizzle: int  # the width in bytes: 0, 32, 64 or 128
    base_extents: tuple[AtLaunch, ...] = ()
    """Of the array at `base`, if `extents` are not. It must not be empty, since TMA may touch `base` for padding."""

    @property
    def is_of_list(self) -> bool:
        return isinstance(self.base, ListColumn)


@dataclass(frozen=True)
class Decision:
    """A choice that the compiler made at a source line, with its reason, for `explain`."""

    loc: Location | None
    text: str


@dataclass(eq=False)
class Kernel:
    """The body's arguments are the slots, with addresses as uint64.

    A `persistent` kernel has three more int32 arguments, the user's grid, and loops over those
    blocks itself, each of which it does in so many `parts`. It is launched on a 1-D grid of whole
    clusters that are all resident at once.
    On the device, the tensor maps follow the arguments.
    """

    name: str
    target: Target
    body: Block
    threads: int
    shared_bytes: int = 0
    min_blocks: int = 0  # per multiprocessor; it caps the registers of a thread. At 0, ptxas chooses.
    cluster: int = 1  # blocks, along x
    persistent: bool = False
    parts: int = 1
    cooperative: bool = False
    handwritten: bool = False  # whether its loops are a user's, which NVVM unrolls as it would in C++
    tensor_maps: list[TensorMap] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)

"""The tile IR's own operations. It also has those of `ir.arith` and `ir.control`.

Within a block, operations on memory take effect in the order in which they stand.
"""

from tilewright.core.modes import MemoryOrder, MemoryScope, PaddingMode
from tilewright.ir.nodes import Block, Effect, Op, Value, Values, operation
from tilewright.ir.types import Shape

# ---- The grid


@operation("block_id")
class BlockId(Op):
    axis: int


@operation("num_blocks")
class NumBlocks(Op):
    axis: int


@operation("grid_barrier", Effect.READ | Effect.WRITE | Effect.OTHER)
class GridBarrier(Op):
    """Waits for every block of the grid, and orders all memory."""


@operation("await_grid", Effect.READ | Effect.WRITE | Effect.OTHER)
class AwaitGrid(Op):
    """Under a dependent launch, waits until the kernel before has finished."""


@operation("launch_dependents", Effect.OTHER)
class LaunchDependents(Op):
    """Lets the next kernel of a dependent launch start."""


# ---- Shapes. The result's type gives the new shape.


@operation("iota")
class Iota(Op):
    """0, 1, 2, ... as a 1-D tile of integers."""


@operation("assume")
class Assume(Op):
    """An integer scalar or a pointer (in bytes), with the promise that `divisor` divides it."""

    source: Value
    divisor: int


@operation("reshape")
class Reshape(Op):
    source: Value


@operation("broadcast")
class Broadcast(Op):
    """Repeats a scalar, or the sides of length 1 of a tile of the result's rank."""

    source: Value


@operation("permute")
class Permute(Op):
    """The result's axis i is the source's axis `axes[i]`."""

    source: Value
    axes: tuple[int, ...]


@operation("cat")
class Cat(Op):
    """Joins two tiles whose shapes differ at most along `axis`."""

    first: Value
    second: Value
    axis: int


@operation("extract")
class Extract(Op):
    """One of the equal parts that fit side by side in `source`. The int32 scalars count them, modulo their number."""

    source: Value
    index: Values


@operation("insert")
class Insert(Op):
    """`source` with the part that Extract would give replaced."""

    source: Value
    index: Values
    part: Value


@operation("take")
class Take(Op):
    """NumPy's take_along_axis. The int32 `indices` have the result's shape, and count modulo the side."""

    source: Value
    indices: Value
    axis: int


# ---- Combining elements


@operation("reduce")
class Reduce(Op):
    """Folds tiles of one shape along `axis`, which stays, with length 1.

    `body(*earlier, *later)` is an associative function on scalars, made of `ir.arith` operations
    only. It may use scalars from outside. It need not be commutative.
    """

    sources: Values
    axis: int
    identities: tuple[bool | int | float, ...]
    body: Block


@operation("scan")
class Scan(Op):
    """The inclusive running fold, with a body like Reduce's. In `reverse`, higher indices are earlier."""

    sources: Values
    axis: int
    identities: tuple[bool | int | float, ...]
    body: Block
    reverse: bool = False


@operation("mma")
class Mma(Op):
    """`a @ b + acc`, for [M, K], [K, N] and [M, N], or all three with one leading batch side.

    `a` and `b` have one dtype, except that 8-bit integers may differ in sign and fp8 in format.
    `sides` is (M, N, K) or (batch, M, N, K). With it, only that leading corner of the operands is
    multiplied, and the rest of the result is undefined.
    """

    a: Value
    b: Value
    acc: Value
    fast: bool = False  # fp8 products may be summed with less than the accumulator's precision
    sides: Shape | None = None

    @property
    def multiplied(self) -> Shape:
        """The real (M, N, K) or (batch, M, N, K)."""
        return self.sides or (*self.acc.shape, self.a.shape[-1])


# ---- Memory


@operation("advance")
class Advance(Op):
    """A scalar pointer, moved by an int64 number of elements."""

    pointer: Value
    offset: Value


@operation("list_item")
class ListItem(Op):
    """The slots of one array in a list parameter, whose table and length are the first operands."""

    table: Value
    length: Value
    index: Value


@operation("view")
class View(Op):
    """A strided array. Extents and strides (in elements) are scalars of one type, int32 or int64.

    The result is a Handle, so an access always finds the View that it goes through. A `multicast`
    one lies at an NVLink multicast address, and takes only stores and atomics whose results are unused.
    """

    base: Value
    extents: Values
    strides: Values
    multicast: bool = False


class Access(Op):
    """An operation on the elements of a View."""

    view: Value
    order: MemoryOrder
    scope: MemoryScope

    @property
    def array(self) -> View:
        assert isinstance(self.view.op, View)
        return self.view.op

    @property
    def effect(self) -> Effect:
        return self.declared_effect | (Effect.NONE if self.order is MemoryOrder.WEAK else Effect.OTHER)


@operation("load", Effect.READ)
class Load(Access):
    """The tile, of the view's rank, that starts at `index * steps`. The index has the view's integer type.

    Elements outside the view, on either side, are padding. Unless `checked`, the kernel promises
    that there are none. With `sides`, only that leading corner of the tile is read, and the rest of
    the result is undefined.
    """

    view: Value
    index: Values
    steps: tuple[int, ...]
    padding: PaddingMode = PaddingMode.UNDETERMINED
    checked: bool = True
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE
    latency: int | None = None
    allow_tma: bool = True
    sides: Shape | None = None

    @property
    def accessed(self) -> Shape:
        return self.sides or self.result.shape


@operation("store", Effect.WRITE)
class Store(Access):
    """Writes a tile where Load would read it. Elements outside the view, or outside `sides`, are dropped."""

    view: Value
    index: Values
    steps: tuple[int, ...]
    tile: Value
    checked: bool = True
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE
    latency: int | None = None
    allow_tma: bool = True
    sides: Shape | None = None

    @property
    def accessed(self) -> Shape:
        return self.sides or self.tile.shape


@operation("gather", Effect.READ)
class Gather(Access):
    """Reads an element for each position of the result.

    There is an int32 or int64 index for each axis of the view; the indices, `mask` and `fill` have
    the result's shape. `fill` stands in where the mask is false, or if `checked`, where an index
    is negative or too large. Raw memory is a 1-D view with extent 0 that is not checked.
    """

    view: Value
    indices: Values
    mask: Value | None
    fill: Value
    checked: bool = True
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE
    latency: int | None = None


@operation("scatter", Effect.WRITE)
class Scatter(Access):
    """Writes where Gather would read. Of several writes to one element, any may win."""

    view: Value
    indices: Values
    mask: Value | None
    tile: Value
    checked: bool = True
    order: MemoryOrder = MemoryOrder.WEAK
    scope: MemoryScope = MemoryScope.NONE
    latency: int | None = None


@operation("atomic", Effect.READ | Effect.WRITE)
class Atomic(Access):
    """Updates each element that Gather would read, in any order, and gives the old values.

    `function` is add, min, max, and, or, xor, xchg, or cas, which stores `update` where the bits
    equal `expected`'s. Where nothing is accessed the result is `expected` for cas, and else zero.
    """

    function: str
    view: Value
    indices: Values
    mask: Value | None
    update: Value
    expected: Value | None = None
    checked: bool = True
    order: MemoryOrder = MemoryOrder.ACQ_REL
    scope: MemoryScope = MemoryScope.DEVICE


# ---- Talking to the user


@operation("print", Effect.OTHER)
class Print(Op):
    """Prints `texts[0]`, `args[0]`, `texts[1]`, ... and the last text.

    Each argument has a C conversion without a length, such as `%d` or `%.3f`. A tile prints as
    nested lists: `[[1, 2], [3, 4]]`. `sides` has, for each argument, the leading corner that is shown.
    """

    texts: tuple[str, ...]
    conversions: tuple[str, ...]
    args: Values
    sides: tuple[Shape, ...] | None = None

    @property
    def shown(self) -> tuple[Shape, ...]:
        return self.sides or tuple(arg.shape for arg in self.args)


@operation("assert", Effect.OTHER)
class Assert(Op):
    """Stops the kernel unless every element is true."""

    condition: Value
    message: str = ""

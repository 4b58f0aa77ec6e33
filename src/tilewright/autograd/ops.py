"""The operations that differentiation adds to the tile IR.

A program here has no pointers and no arguments: it refers to arrays and scalars by name. Any slice of it can
therefore be copied into a new kernel, whose parameters are whatever it mentions. No back end sees these
operations, since the kernels are printed as tile Python and compiled from that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import dataclass_transform

from tilewright.core.dtypes import DType, float32, float64, int32
from tilewright.ir.nodes import OPERATIONS, AnyOp, Block, Effect, Op, Value, Values, operation
from tilewright.tile.ops import Access, Atomic, Gather, Load, Scatter, Store


@dataclass_transform(eq_default=False)
def _private(mnemonic: str, effect: Effect = Effect.NONE) -> Callable[[type[AnyOp]], type[AnyOp]]:
    """Declares an operation that IR text does not have."""

    def declare(cls: type[AnyOp]) -> type[AnyOp]:
        operation(f"autograd.{mnemonic}", effect)(cls)
        del OPERATIONS[cls.mnemonic]
        return cls

    return declare


@dataclass(frozen=True, eq=False)
class Array:
    """An array, or a list of arrays: one of the kernel's own, or one that differentiation brings."""

    name: str
    dtype: DType
    ndim: int
    is_list: bool = False
    index_dtype: DType = int32


# ---- Parameters


@_private("scalar")
class Scalar(Op):
    """A number that the launch passes."""

    name: str


@_private("size")
class Size(Op):
    """An entry of an array's `shape` or `strides`, or a list's `length`."""

    array: Array
    item: Value | None
    attribute: str
    axis: int = 0

    @property
    def name(self) -> str:
        """What it is called when it is passed as a scalar."""
        return f"{self.array.name}_{self.attribute}{self.axis}"


@_private("view")
class ArrayView(Op):
    """An array, cut to `starts` and `stops` along the `sliced` axes, and then seen with its axes in `order`.

    A `raw` view is the memory from the first element on, and has one axis.
    """

    array: Array
    item: Value | None
    sliced: tuple[int, ...]
    starts: Values
    stops: Values
    order: tuple[int, ...]
    raw: bool = False


# ---- Memory


@_private("read")
class Read(Load):
    """A Load from memory that does not change, which may therefore be merged with its equal or hoisted."""


@_private("add_tile", Effect.WRITE)
class AddTile(Store):
    """Adds to the gradient of the tile that a Load read. The schedule decides how."""


@_private("add_elements", Effect.WRITE)
class AddElements(Scatter):
    """Adds to the gradient of the elements that a Gather read."""


Contribution = AddTile | AddElements
TileAccess = Load | Store
ElementAccess = Gather | Scatter | Atomic


# ---- Steering the derivative


@_private("stop_gradient")
class StopGradient(Op):
    """The source's value, through which no gradient flows."""

    source: Value


@_private("known")
class Known(Op):
    """The source, whose value need not be computed as `value` has it already. The gradient goes to the source."""

    source: Value
    value: Value


@_private("custom")
class Custom(Op):
    """The `outputs` of a helper, with a derivative of the user's own.

    `rule` takes a cotangent for each output, and yields one for each input.
    """

    inputs: Values
    outputs: Values
    rule: Block


@_private("guard", Effect.OTHER)
class Guard(Op):
    """In the slice of an owners' kernel: this instance happened only if the condition holds."""

    condition: Value


def view_of(access: Access) -> ArrayView:
    assert isinstance(access.view.op, ArrayView)
    return access.view.op


def array_of(access: Access) -> Array:
    return view_of(access).array


def is_extremum(op: Op) -> bool:
    """Whether it is an atomic minimum or maximum of floats."""
    return isinstance(op, Atomic) and op.function in ("min", "max") and op.update.dtype.is_float


def written_tile(access: Access) -> Value:
    """What a store, a scatter or an atomic operation writes."""
    assert isinstance(access, Store | Scatter | Atomic)
    return access.update if isinstance(access, Atomic) else access.tile


def cotangent_dtype(dtype: DType) -> DType:
    """Gradients are computed and summed in 32 bits at least."""
    return float64 if dtype is float64 else float32

"""Checks that a function keeps the rules that `tile.ops` states."""

import re

from tilewright.core.dtypes import bool_, int32, int64, uint32
from tilewright.core.errors import TileTypeError, located
from tilewright.core.signature import HINT_VALUES, ArraySpec, ListSpec, ScalarSpec
from tilewright.ir import arith
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Op, Value, Values, types_of
from tilewright.ir.types import Handle, Shape, Type, with_side
from tilewright.ir.verifier import Verifier, require, result_of
from tilewright.tile import foreign, ops
from tilewright.tile.contraction import Contract
from tilewright.tile.function import Function

INT32 = Type(int32)
ATOMICS = ("add", "min", "max", "and", "or", "xor", "xchg", "cas")
_CONVERSION = re.compile(r"%[-+ #0]*\d*(\.\d*)?[diuoxXeEfFgGaAcp]")


def verify(function: Function) -> None:
    """Raises TileTypeError at the first operation that breaks a rule."""
    with located(function.loc):
        for parameter in function.parameters:
            if complaint := _fault_of(parameter.spec):
                raise TileTypeError(f"the parameter `{parameter.name}` {complaint}")
        for name, hint in vars(function.hints).items():
            allowed, wording = HINT_VALUES[name]
            if hint is not None and hint not in allowed:
                raise TileTypeError(f"the hint {name} must be {wording}, not {hint}")
        slots = tuple(Type(dtype) for parameter in function.parameters for dtype in parameter.spec.slots)
        if types_of(function.body.args) != slots:
            wanted = ", ".join(map(str, slots))
            raise TileTypeError(f"the body's arguments must be the parameters' slots: ({wanted})")
        TileVerifier().run(function.body)


def _fault_of(spec: ScalarSpec | ArraySpec | ListSpec) -> str | None:
    if isinstance(spec, ListSpec):
        return _fault_of(spec.element)
    if isinstance(spec, ScalarSpec):
        divisors = [spec.divisor]
    elif len(spec.extents) != len(spec.strides):
        return "must have as many strides as extents"
    elif spec.index_dtype not in (int32, uint32, int64):
        return "must have int32, uint32 or int64 as its index_dtype"
    else:
        divisors = [spec.alignment, *(size.divisor for size in spec.extents + spec.strides)]
    return "has a divisor that is not positive" if min(divisors) < 1 else None


def _with_side(shape: Shape, axis: int, side: int) -> Shape:
    require(0 <= axis < len(shape), f"there is no axis {axis}")
    return with_side(shape, axis, side)


def _check_corner(sides: Shape | None, shape: Shape) -> None:
    if sides is not None:
        inside = len(sides) == len(shape) and all(0 < side <= whole for side, whole in zip(sides, shape))
        require(inside, f"`sides` must be a corner of {list(shape)}")


class TileVerifier(Verifier):
    dialect = "tile"
    handle_fields = ("view",)
    handle_maker = ops.View

    def check_type(self, type: Type) -> None:
        require(all(side > 0 for side in type.shape), f"{type} has a side that is not positive")

    def gives(self, op: Op, *types: Type) -> None:
        self.expect_all(op.results, types, "the results")

    def check_nothing_given(self, op: Op) -> None:
        self.gives(op)

    check_GridBarrier = check_AwaitGrid = check_LaunchDependents = check_nothing_given

    def check_BlockId(self, op: ops.BlockId | ops.NumBlocks) -> None:
        require(op.axis in range(3), "the axis must be 0, 1 or 2")
        self.gives(op, INT32)

    check_NumBlocks = check_BlockId

    # ---- Shapes

    def check_Iota(self, op: ops.Iota) -> None:
        require(result_of(op).dtype.is_integer and len(op.result.shape) == 1, "it gives integers in 1-D")

    def check_Assume(self, op: ops.Assume) -> None:
        dtype = op.source.dtype
        require(dtype.is_integer or dtype.is_pointer, "it takes an integer or a pointer")
        require(op.divisor > 0, "the divisor must be positive")
        self.expect(op.source, Type(dtype), "the source")
        self.gives(op, op.source.type)

    def check_Reshape(self, op: ops.Reshape) -> None:
        require(result_of(op).size == op.source.size, "it must keep the number of elements")
        self.gives(op, Type(op.source.dtype, op.result.shape))

    def check_Broadcast(self, op: ops.Broadcast) -> None:
        old, new = op.source.shape, result_of(op).shape
        require(len(old) in (0, len(new)), "the source must be a scalar or have the result's rank")
        require(all(a in (1, b) for a, b in zip(old, new)), "only sides of length 1 repeat")
        self.gives(op, Type(op.source.dtype, new))

    def check_Permute(self, op: ops.Permute) -> None:
        shape = op.source.shape
        require(sorted(op.axes) == list(range(len(shape))), "it must name each axis once")
        self.gives(op, Type(op.source.dtype, tuple(shape[axis] for axis in op.axes)))

    def check_Cat(self, op: ops.Cat) -> None:
        dtype, first, second = op.first.dtype, op.first.shape, op.second.shape
        require(op.second.dtype is dtype, "the tiles must have one dtype")
        alike = _with_side(first, op.axis, 1) == _with_side(second, op.axis, 1)
        require(alike, "the tiles may differ only along the axis")
        self.gives(op, Type(dtype, _with_side(first, op.axis, first[op.axis] + second[op.axis])))

    def check_part(self, whole: Value, index: Values, part: Value) -> None:
        require(part.dtype is whole.dtype, "the part must have the source's dtype")
        inside = len(part.shape) == len(whole.shape) and all(a <= b for a, b in zip(part.shape, whole.shape))
        require(inside, "the part must have the source's rank, and fit in it")
        self.expect_all(index, [INT32] * len(whole.shape), "the index")

    def check_Extract(self, op: ops.Extract) -> None:
        self.check_part(op.source, op.index, result_of(op))

    def check_Insert(self, op: ops.Insert) -> None:
        self.check_part(op.source, op.index, op.part)
        self.gives(op, op.source.type)

    def check_Take(self, op: ops.Take) -> None:
        shape = op.indices.shape
        self.expect(op.indices, Type(int32, shape), "the indices")
        alike = _with_side(shape, op.axis, 1) == _with_side(op.source.shape, op.axis, 1)
        require(alike, "the indices and the source may differ only along the axis")
        self.gives(op, Type(op.source.dtype, shape))

    # ---- Combining elements

    def check_fold(self, op: ops.Reduce | ops.Scan) -> None:
        require(op.sources and len(op.identities) == len(op.sources), "it needs an identity for each source")
        scalars = [Type(source.dtype) for source in op.sources]
        for source, identity in zip(op.sources, op.identities):
            require(source.shape == op.sources[0].shape, "the sources must have one shape")
            self.check_number(identity, source.dtype)
        self.check_scalar_body(op.body, scalars * 2, scalars)

    def check_scalar_body(self, body: Block, takes: list[Type], yields: list[Type]) -> None:
        self.expect_all(body.args, takes, "the body's arguments")
        self.expect_all(body.yielded, yields, "what the body yields")
        for inner in body.ops:
            plain = type(inner).__module__ == arith.__name__ or isinstance(inner, Yield)
            require(plain, f"`{inner.mnemonic}` cannot stand in the body")
            require(not any(v.shape for v in (*inner.operands(), *inner.results)), "the body works on scalars")

    def check_Reduce(self, op: ops.Reduce) -> None:
        self.check_fold(op)
        self.gives(op, *(Type(source.dtype, _with_side(source.shape, op.axis, 1)) for source in op.sources))

    def check_Scan(self, op: ops.Scan) -> None:
        self.check_fold(op)
        require(0 <= op.axis < len(op.sources[0].shape), f"there is no axis {op.axis}")
        self.gives(op, *types_of(op.sources))

    def check_Mma(self, op: ops.Mma) -> None:
        a, b, acc = op.a, op.b, op.acc
        require(len(a.shape) == len(b.shape) == len(acc.shape) in (2, 3), "the operands must all be 2-D or 3-D")
        *batch, m, n = acc.shape
        k = a.shape[-1]
        require((a.shape, b.shape) == ((*batch, m, k), (*batch, k, n)), "the shapes do not multiply")
        narrow = a.dtype.bitwidth == b.dtype.bitwidth == 8 and a.dtype.is_float == b.dtype.is_float
        require(a.dtype is b.dtype or narrow, "`a` and `b` must have one dtype")
        numbers = all(v.dtype.is_float for v in (a, b, acc)) or all(v.dtype.is_integer for v in (a, b, acc))
        require(numbers, "the operands must be all floats or all integers")
        _check_corner(op.sides, (*acc.shape, k))
        self.gives(op, acc.type)

    def check_Contract(self, op: Contract) -> None:
        *batch, m, n, k = *op.acc.shape, op.a.shape[-1]
        require(len(batch) <= 1, "it takes at most one batch axis")
        _check_corner(op.sides, (*batch, m, n, k))
        require((op.a.shape, op.b.shape) == ((*batch, m, k), (*batch, k, n)), "the shapes do not multiply")
        require(op.a.dtype is op.b.dtype, "`a` and `b` must have one dtype")
        self.check_scalar_body(op.body, [Type(tile.dtype) for tile in (op.acc, op.a, op.b)], [Type(op.acc.dtype)])
        self.gives(op, op.acc.type)

    # ---- Memory

    def check_pointer(self, value: Value) -> None:
        require(value.dtype.is_pointer and not value.shape, f"{value} must be a scalar pointer")

    def check_Advance(self, op: ops.Advance) -> None:
        self.check_pointer(op.pointer)
        self.expect(op.offset, Type(int64), "the offset")
        self.gives(op, op.pointer.type)

    def check_ListItem(self, op: ops.ListItem) -> None:
        self.check_pointer(op.table)
        require(all(v.dtype.is_integer and not v.shape for v in (op.length, op.index)), "it takes integer scalars")
        require(len(op.results) % 2, "it gives an address, extents and strides")
        self.check_pointer(op.results[0])
        self.check_sizes(op.results[1:])

    def check_sizes(self, sizes: Values) -> None:
        found = set(types_of(sizes))
        require(found <= {INT32} or found == {Type(int64)}, "extents and strides must be all int32 or all int64")

    def check_View(self, op: ops.View) -> None:
        self.check_pointer(op.base)
        require(len(op.extents) == len(op.strides), "it needs a stride for each extent")
        self.check_sizes(op.extents + op.strides)
        assert op.base.dtype.pointee
        self.gives(op, Handle(op.base.dtype.pointee, (0,) * len(op.extents)))

    def check_tiled(self, op: ops.Load | ops.Store, tile: Value) -> None:
        self.expect_all(op.index, types_of(op.array.extents), "the index")
        require(len(tile.shape) == len(op.steps) == len(op.index), "tile and steps must have the view's rank")
        require(all(step > 0 for step in op.steps), "the steps must be positive")
        self.expect(tile, Type(op.view.dtype, tile.shape), "the tile")
        _check_corner(op.sides, tile.shape)

    def check_Load(self, op: ops.Load) -> None:
        self.check_tiled(op, result_of(op))

    def check_Store(self, op: ops.Store) -> None:
        self.check_tiled(op, op.tile)
        self.gives(op)

    def check_indexed(self, op: ops.Gather | ops.Scatter | ops.Atomic, tile: Value) -> None:
        require(len(op.indices) == len(op.view.shape), "it needs an index for each axis of the view")
        for index in op.indices:
            self.expect(index, Type(int64 if index.dtype is int64 else int32, tile.shape), "an index")
        self.expect(op.mask, Type(bool_, tile.shape), "the mask")
        self.expect(tile, Type(op.view.dtype, tile.shape), "the elements")

    def check_Gather(self, op: ops.Gather) -> None:
        self.check_indexed(op, op.fill)
        self.gives(op, op.fill.type)

    def check_Scatter(self, op: ops.Scatter) -> None:
        self.check_indexed(op, op.tile)
        self.gives(op)

    def check_Atomic(self, op: ops.Atomic) -> None:
        require(op.function in ATOMICS, f"the function must be one of {', '.join(ATOMICS)}")
        require((op.expected is not None) == (op.function == "cas"), "cas, and only cas, has `expected`")
        self.check_indexed(op, op.update)
        self.expect(op.expected, op.update.type, "`expected`")
        self.gives(op, op.update.type)

    # ---- Per-thread code

    def check_PerElement(self, op: foreign.PerElement) -> None:
        shapes = {value.shape for value in (*op.args, *op.results)}
        require(op.results and len(shapes) == 1, "it needs results, of the shape that every operand has")

    def check_PerBlock(self, op: foreign.PerBlock) -> None:
        require(op.threads in (32, 64, 128, 256, 512, 1024), "the threads must be a power of two from 32 to 1024")
        self.gives(op, *(arg.type for arg in op.args if arg.shape))

    # ---- Talking to the user

    def check_Print(self, op: ops.Print) -> None:
        counts = len(op.texts) - 1 == len(op.conversions) == len(op.args)
        require(counts, "it needs a text and a conversion for each argument, and one more text")
        for conversion in op.conversions:
            require(_CONVERSION.fullmatch(conversion), f"{conversion!r} is not a conversion of a number")
        require(op.sides is None or len(op.sides) == len(op.args), "`sides` needs a shape for each argument")
        for sides, arg in zip(op.shown, op.args):
            _check_corner(sides, arg.shape)
        self.gives(op)

    def check_Assert(self, op: ops.Assert) -> None:
        self.expect(op.condition, Type(bool_, op.condition.shape), "the condition")
        self.gives(op)

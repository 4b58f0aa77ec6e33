"""From a kernel's tile IR, which addresses memory by pointers, to a program on named arrays.

Whatever cannot be differentiated, whichever arrays need a gradient, is refused here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.autograd.emitter import Emitter, accessed_shape
from tilewright.autograd.ops import Array, ArrayView, ElementAccess, Scalar, Size, TileAccess, view_of
from tilewright.autograd.structure import Names, applies, refusal
from tilewright.core.modes import MemoryOrder
from tilewright.core.signature import ArraySpec, ListSpec
from tilewright.ir.arith import Cast, constant_of
from tilewright.ir.nodes import Block, Op, Value, Values, users
from tilewright.ir.passes import remove_dead
from tilewright.ir.types import Handle
from tilewright.tile.foreign import first_foreign
from tilewright.tile.function import Function
from tilewright.tile.notes import Breakpoint, Statement
from tilewright.tile.ops import Access, Advance, Atomic, Gather, GridBarrier, ListItem, Scatter, Store, View

_BY_HAND = "or write its backward kernel by hand, in a torch.autograd.Function"


@dataclass
class Program:
    """What one block does. `parameters` has an array, or a scalar's name, for each of the launch's arguments."""

    name: str
    body: Block
    parameters: list[Array | str]
    names: Names


def lift(function: Function, same_as: Sequence[int]) -> Program:
    """`same_as` gives, for each parameter, the first one that is the very same array."""
    remove_dead(function.body)
    _refuse_communication(function)
    lifter = _Lifter()
    parameters: list[Array | str] = []
    for number, (parameter, slots) in enumerate(function.slots()):
        twin = parameters[same_as[number]] if same_as[number] < number else None
        spec = parameter.spec.element if isinstance(parameter.spec, ListSpec) else parameter.spec
        if isinstance(spec, ArraySpec):
            is_list = isinstance(parameter.spec, ListSpec)
            array = twin or Array(lifter.names.fresh(parameter.name), spec.dtype, spec.ndim, is_list, spec.index_dtype)
            assert isinstance(array, Array)
            lifter.specs[array] = spec
            if is_list:
                lifter.bind_list(array, slots)
            else:
                lifter.bind_array(array, None, slots)
            parameters.append(array)
        else:
            parameters.append(name := lifter.names.fresh(parameter.name))
            lifter.replaced[slots[0]] = lifter.value(Scalar(name), spec.dtype)
    lifter.copy(function.body.ops)
    remove_dead(lifter.block)
    for op in lifter.block.walk():
        if any(value.dtype.is_pointer for value in (*op.operands(), *op.results)):
            raise _unnamed_memory(op)
    return Program(function.name, lifter.block, parameters, lifter.names)


def _refuse_communication(function: Function) -> None:
    """The backward kernels run the blocks in another order, so nothing may depend on the forward's."""
    if foreign := first_foreign(function):
        raise refusal("foreign or per-thread code", f"write it with tile operations, {_BY_HAND}", foreign.loc)
    uses = users(function.body)
    for op in function.body.walk():
        if isinstance(op, GridBarrier):
            raise refusal("a kernel whose blocks pass data across a barrier", "make it two launches", op.loc)
        if isinstance(op, Atomic):
            if op.function == "cas" or op.result in uses:
                cause = "a kernel that uses the result of an atomic operation, as a lock or a queue of work does"
                raise refusal(cause, "give out the work by ct.bid, and combine with ct.atomic_add alone", op.loc)
        elif isinstance(op, Access) and op.order is not MemoryOrder.WEAK:
            raise refusal("an ordered access, which passes data between blocks", "make it two launches", op.loc)


def _unnamed_memory(op: Op) -> Exception:
    cause = "an access through a pointer, or to an array that a branch or a loop chooses"
    return refusal(cause, "pass the array as an argument, and load or store inside the branch", op.loc)


def _uncast(value: Value) -> Value:
    return value.op.source if isinstance(value.op, Cast) else value


@dataclass(frozen=True)
class _Place:
    """What a pointer points at: an array's element at `starts`, which are zero along the axes left out."""

    array: Array
    item: Value | None
    starts: dict[int, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class _Axis:
    """An axis of a view: every `step`-th element of the array's axis `number`, from `start`.

    A new axis has no number, and one that a subscript dropped has no extent.
    """

    number: int | None
    start: Value
    extent: Value | None
    step: int
    is_cut: bool


def _only_drops_axes(axes: list[_Axis]) -> bool:
    kept = [axis for axis in axes if axis.extent]
    numbers = [axis.number for axis in kept if axis.number is not None and axis.step == 1]
    return len(numbers) == len(kept) and numbers == sorted(numbers)


class _Lifter(Emitter):
    def __init__(self) -> None:
        super().__init__(Block())
        self.names = Names()
        self.replaced: dict[Value, Value] = {}
        self.specs: dict[Array, ArraySpec] = {}
        self.places: dict[Value, _Place] = {}
        self.views: dict[Value, tuple[Value, list[_Axis] | None]] = {}

    def bind_array(self, array: Array, item: Value | None, slots: Values) -> None:
        self.places[slots[0]] = _Place(array, item)
        sizes = [(attribute, axis) for attribute in ("shape", "strides") for axis in range(array.ndim)]
        for slot, (attribute, axis) in zip(slots[1:], sizes):
            self.replaced[slot] = self.value(Size(array, item, attribute, axis), slot.dtype)

    def bind_list(self, array: Array, slots: Values) -> None:
        self.places[slots[0]] = _Place(array, None)
        self.replaced[slots[1]] = self.value(Size(array, None, "length"), slots[1].dtype)

    def copy(self, ops: Sequence[Op]) -> None:
        for op in ops:
            op.substitute(self.replaced)
            self.loc = op.loc
            if isinstance(op, ListItem) and op.table in self.places:
                self.bind_array(self.places[op.table].array, op.index, op.results)
            elif isinstance(op, Advance):
                self.places[op.result] = self.advanced(op)
            elif isinstance(op, View):
                self.views[op.result] = self.named_view(op)
            elif isinstance(op, Access):
                self.access(op, *self.views[op.view])
            elif not isinstance(op, Statement | Breakpoint):
                for region in op.regions():
                    pending, region.ops = region.ops, []
                    with self.inside(region):
                        self.copy(pending)
                self.append(op)

    def advanced(self, op: Advance) -> _Place:
        """A slice moves the pointer by its start times a stride."""
        factors = applies(op.offset, "mul")
        if op.pointer not in self.places or not factors:
            raise _unnamed_memory(op)
        place = self.places[op.pointer]
        axis = self.axis_of(factors[1], place, op)
        start = self.cast(_uncast(factors[0]), place.array.index_dtype)
        if axis in place.starts:
            start = self.apply("add", place.starts[axis], start)
        return replace(place, starts=place.starts | {axis: start})

    def axis_of(self, stride: Value, place: _Place, user: Op) -> int:
        size = _uncast(stride).op
        if not (isinstance(size, Size) and size.attribute == "strides" and size.array is place.array):
            raise _unnamed_memory(user)
        return size.axis

    def named_view(self, op: View) -> tuple[Value, list[_Axis] | None]:
        """A view of the array's own rank. If subscripts made `op` another shape, also how their axes correspond."""
        if op.base not in self.places or op.multicast:
            raise _unnamed_memory(op)
        place = self.places[op.base]
        array, handle = place.array, Handle(place.array.dtype, (0,) * place.array.ndim)
        if [*map(constant_of, op.extents + op.strides)] == [0, 1]:
            starts = tuple(place.starts.values())
            raw = ArrayView(array, place.item, tuple(place.starts), starts, starts, (0,), raw=True)
            return self.emit(raw, op.result.type)[0], None
        axes = [self.view_axis(extent, stride, place, op) for extent, stride in zip(op.extents, op.strides)]
        order = tuple(axis.number for axis in axes if axis.number is not None)
        if len(set(order)) < len(order):
            raise _unnamed_memory(op)
        cuts = {axis.number: axis for axis in axes if axis.number is not None and axis.step == 1 and axis.is_cut}
        cuts = dict(sorted(cuts.items()))
        starts, stops = tuple(axis.start for axis in cuts.values()), tuple(map(self.stop_of, cuts.values()))
        is_plain = len(order) == len(axes) == array.ndim and all(axis.step == 1 for axis in axes)
        if not is_plain:
            zero = self.constant(0, array.index_dtype)
            dropped = [number for number in range(array.ndim) if number not in order]
            axes += [_Axis(number, place.starts.get(number, zero), None, 1, False) for number in dropped]
            order = tuple(range(array.ndim))
        view = self.emit(ArrayView(array, place.item, tuple(cuts), starts, stops, order), handle)[0]
        return view, None if is_plain else axes

    def view_axis(self, extent: Value, stride: Value, place: _Place, view: View) -> _Axis:
        zero = self.constant(0, extent.dtype)
        if constant_of(extent) == 1 and constant_of(stride) == 1:
            return _Axis(None, zero, extent, 1, False)
        step = 1
        while (factors := applies(_uncast(stride), "mul")) and (factor := constant_of(factors[1])):
            stride, step = factors[0], step * int(factor)
        number = self.axis_of(stride, place, view)
        is_cut = number in place.starts or not self.is_whole(extent, place, number)
        return _Axis(number, place.starts.get(number, zero), extent, step, is_cut)

    def is_whole(self, extent: Value, place: _Place, axis: int) -> bool:
        if (known := constant_of(extent)) is not None:
            return known == self.specs[place.array].extents[axis].constant
        size = _uncast(extent).op
        is_own = isinstance(size, Size) and size.array is place.array and size.item is place.item
        return is_own and isinstance(size, Size) and (size.attribute, size.axis) == ("shape", axis)

    def stop_of(self, axis: _Axis) -> Value:
        assert axis.extent is not None
        difference = applies(axis.extent, "sub")
        if difference and difference[1] is axis.start:
            return difference[0]
        return self.apply("add", axis.start, self.cast(axis.extent, axis.start.dtype))

    def access(self, op: Access, view: Value, axes: list[_Axis] | None) -> None:
        op.view = view
        if axes is None:
            self.append(op)
        elif isinstance(op, TileAccess) and _only_drops_axes(axes):
            self.tile_in_full_rank(op, axes)
        else:
            self.elements_in_full_rank(op, axes)

    def tile_in_full_rank(self, op: TileAccess, axes: list[_Axis]) -> None:
        """An axis that a subscript dropped comes back, with a side of 1."""
        shape = accessed_shape(op)
        rows = [(axis.number, *entry) for axis, entry in zip(axes, zip(op.index, op.steps, shape))]
        rows += [(axis.number, axis.start, 1, 1) for axis in axes[len(shape) :]]
        _, op.index, op.steps, full = zip(*sorted(rows, key=lambda row: row[0] or 0))
        if isinstance(op, Store):
            op.tile = self.reshape(op.tile, full)
            self.append(op)
        else:
            result = op.result
            self.replaced[result] = self.reshape(self.value(op, result.dtype, full), shape)
            self.replaced[result].name = result.name

    def elements_in_full_rank(self, op: Access, axes: list[_Axis]) -> None:
        """Steps and new axes have no tiles in the array itself, so the access becomes one by elements."""
        shape = accessed_shape(op)
        elements = op
        if isinstance(op, TileAccess):
            indices = tuple(self.along(op, axis, shape) for axis in range(len(shape)))
            if isinstance(op, Store):
                elements = Scatter(op.view, indices, None, op.tile)
            else:
                elements = Gather(op.view, indices, None, self.constant(op.padding.fill, op.result.dtype, shape))
            elements.loc, elements.results = op.loc, op.results
            for result in op.results:
                result.op = elements
        assert isinstance(elements, ElementAccess)
        by_axis = {axis.number: self.broadcast(axis.start, shape) for axis in axes if axis.extent is None}
        for axis, index in zip(axes, elements.indices):
            if axis.number is None or axis.step > 1:
                assert axis.extent is not None
                extent, start = (
                    self.broadcast(self.cast(each, index.dtype), shape) for each in (axis.extent, axis.start)
                )
                is_inside = self.apply("and", self.apply("le", 0, index), self.apply("lt", index, extent))
                elements.mask = self.apply("and", elements.mask, is_inside) if elements.mask else is_inside
                index = self.apply("add", start, self.apply("mul", index, axis.step))
            by_axis[axis.number] = index
        elements.indices = tuple(by_axis[number] for number in range(view_of(op).array.ndim))
        self.append(elements)

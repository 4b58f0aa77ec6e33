"""From a SIMT kernel's Python function to the thread IR."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilewright.backends.base import Slots
from tilewright.core.dtypes import int32, int64, uint64
from tilewright.core.errors import TileUnsupportedFeatureError, located
from tilewright.core.signature import ArraySpec, ConstantSpec, ListSpec, Parameter, Spec, TupleSpec, field_names
from tilewright.core.target import Target
from tilewright.frontend.entry import enter, parameter_names
from tilewright.frontend.session import CountingBuilder
from tilewright.frontend.source import source_of
from tilewright.frontend.values import Fixed, assemble, map_leaves
from tilewright.ir import arith
from tilewright.ir.builder import Builder
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Value
from tilewright.ir.passes import fold
from tilewright.ir.types import Type
from tilewright.lang.operands import as_integer, convert
from tilewright.simt.context import Context
from tilewright.simt.enums import MemorySpace
from tilewright.simt.finish import finish
from tilewright.simt.geometry import Geometry
from tilewright.simt.language import THREAD_LANGUAGE
from tilewright.simt.pointers import Array, Pointer, pointer_at, pointer_type
from tilewright.simt.values import adopt, check_index, wrap
from tilewright.thread.kernel import Kernel
from tilewright.thread.ops import Space
from tilewright.tile.function import Function

_ARITHMETIC = (arith.Constant, arith.Elementwise, arith.Select, arith.Cast, arith.Bitcast)


@dataclass(frozen=True)
class Translation:
    kernel: Kernel
    signature: Function
    """The name, the place and the parameters; it has no operations."""
    dynamic_bytes: Block | None
    """From the slots, to the shared memory that a launch needs beyond `kernel.shared_bytes`."""

    def shared_bytes(self, slots: Slots) -> int:
        if self.dynamic_bytes is None:
            return self.kernel.shared_bytes
        b = Builder(Block())
        known = {arg: b.constant(slot, arg.dtype) for arg, slot in zip(self.dynamic_bytes.args, slots)}
        b.block.ops += [op.clone(known) for op in self.dynamic_bytes.ops]
        fold(b.block)
        if (size := arith.constant_of(b.block.yielded[0])) is None:
            raise ValueError(f"the size of {self.kernel.name}'s shared memory is undefined for these arguments")
        return self.check_fits(self.kernel.shared_bytes + int(size))

    def check_fits(self, size: int) -> int:
        name, target = self.kernel.name, self.kernel.target
        if size > target.shared_bytes:
            message = (
                f"{name} needs {size} bytes of shared memory, and a block on {target.name} has {target.shared_bytes}"
            )
            raise TileUnsupportedFeatureError(message, self.signature.loc)
        return size


def translate(
    pyfunc: FunctionType, specs: Sequence[Spec], geometry: Geometry, target: Target, checked: bool, exact: bool = True
) -> Translation:
    """The kernel for arguments of these specs. If it is `checked`, it tells the simulator of every index.

    The specs of a launch are `exact`: they state each stride that is 1. A signature need not.
    """
    source, body = source_of(pyfunc), Block()
    signature = Function(pyfunc.__name__, (), Block(ops=[Yield()]), loc=source.locate(source.node, None))
    names = parameter_names(source)
    context = Context(THREAD_LANGUAGE, CountingBuilder(body), checked, geometry=geometry, target=target)
    context.knows_unit_strides = exact
    with context.active(), located(signature.loc):
        args = [_argument(signature, body, name, spec) for name, spec in zip(names, specs, strict=True)]
        context.slots = body.args
        enter(pyfunc, args)
        context.builder.emit(Yield())
    dynamic_bytes = context.dynamic and _formula(context.dynamic[1], body)
    shared_bytes = finish(body, context.allocations)
    kernel = Kernel(signature.name, target, body, geometry.threads, shared_bytes, handwritten=True)
    kernel.cluster, kernel.cooperative = geometry.cluster_size, geometry.cooperative
    kernel.tensor_maps = context.tensor_maps
    translation = Translation(kernel, signature, dynamic_bytes)
    translation.check_fits(shared_bytes)
    return translation


def _formula(result: Value, body: Block) -> Block:
    """The arithmetic that leads from the body's arguments to `result`, in a block of its own."""
    needed, kept = {result}, []
    for op in reversed(body.ops):
        if not needed.isdisjoint(op.results):
            if not isinstance(op, _ARITHMETIC):
                raise TileUnsupportedFeatureError(
                    "A shared array's shape is worked out before the launch, so it cannot depend on this; "
                    "only on arithmetic with constants, arguments and thread_count()",
                    op.loc,
                )
            needed.update(op.operands())
            kept.append(op)
    return Block(body.args, [*reversed(kept), Yield((result,))]).clone({})


def _argument(signature: Function, body: Block, name: str, spec: Spec) -> Any:
    """What the kernel gets for a spec. Its run-time parts become parameters."""
    if isinstance(spec, ConstantSpec):
        return map_leaves(adopt, spec.value)
    if isinstance(spec, TupleSpec):
        if spec.cls is None:
            return tuple(_argument(signature, body, f"{name}[{at}]", item) for at, item in enumerate(spec.items))
        fields = zip(field_names(spec.cls), spec.items, strict=True)
        return assemble(spec.cls, {key: _argument(signature, body, f"{name}.{key}", item) for key, item in fields})
    slots = tuple(Value(Type(uint64 if dtype.is_pointer else dtype), name=name) for dtype in spec.slots)
    signature.parameters += (Parameter(name, spec),)
    body.args += slots
    numbers = list(map(wrap, slots))
    if isinstance(spec, ListSpec):
        return ArrayList(numbers[0], numbers[1], Fixed(spec.element))
    return _array(spec, numbers) if isinstance(spec, ArraySpec) else numbers[0]


def _array(spec: ArraySpec, slots: Sequence[Any]) -> Array:
    facts = (*spec.extents, *spec.strides)
    sizes = tuple(slot if fact.constant is None else fact.constant for slot, fact in zip(slots[1:], facts))
    base = Pointer(slots[0], pointer_type(spec.dtype, MemorySpace.GENERIC), Space.GLOBAL)
    return Array(base, sizes[: spec.ndim], sizes[spec.ndim :])


@dataclass(frozen=True)
class ArrayList:
    """A list of arrays, whose table has a row of int64 slots for each."""

    _table: Any
    _length: Any
    _element: Fixed[ArraySpec]

    def __len__(self) -> Any:
        return self._length

    def __getitem__(self, key: Any) -> Array:
        spec, index = self._element.value, convert(as_integer(key, "A list's index"), int32)
        check_index(index, self._length)
        row = pointer_at(self._table, int64, MemorySpace.GLOBAL) + index * len(spec.slots)
        return _array(spec, [row[at].astype(spec.index_dtype if at else uint64) for at in range(len(spec.slots))])

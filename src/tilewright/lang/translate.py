"""From a kernel's Python function to the tile IR."""

import builtins
import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from tilewright.core import dtypes
from tilewright.core.errors import TileTypeError, located
from tilewright.core.signature import ArraySpec, ConstantSpec, Hints, ListSpec, Parameter, Spec, TupleSpec, field_names
from tilewright.core.target import Target
from tilewright.frontend.entry import enter, parameter_names
from tilewright.frontend.protocols import items_of
from tilewright.frontend.session import CountingBuilder, Language, Session
from tilewright.frontend.source import source_of
from tilewright.frontend.values import Fixed, assemble, computed, map_leaves
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Type
from tilewright.lang import arithmetic, creation, debugging, notes, operands, strict
from tilewright.lang.arrays import ArrayList, from_slots
from tilewright.lang.tiles import Tile
from tilewright.tile.function import Function
from tilewright.tile.notes import has_breakpoint
from tilewright.tile.ops import NumBlocks


def to_ir(pyfunc: FunctionType, specs: Sequence[Spec], hints: Hints, target: Target, checked: bool = False) -> Function:
    """The kernel for arguments of these specs: one for each parameter, and a TupleSpec for `*args`.

    The IR is the same for every target. If it is `checked`, or has a breakpoint, it has `tile.notes`
    and is for the interpreter alone.
    """
    function = translate(TILE_LANGUAGE, pyfunc, specs, hints, checked)
    return translate(TILE_LANGUAGE, pyfunc, specs, hints, checked, True) if has_breakpoint(function) else function


def translate(
    language: Language,
    pyfunc: FunctionType,
    specs: Sequence[Spec],
    hints: Hints,
    checked: bool = False,
    stepped: bool = False,
) -> Function:
    """`language` is the tile language, or one that substitutes some of its functions."""
    source = source_of(pyfunc)
    function = Function(pyfunc.__name__, (), Block(), hints, source.locate(source.node, None))
    builder, names = CountingBuilder(function.body), parameter_names(source)
    session = Session(language, builder, checked, notes.mark_statement if stepped else None)
    with session.active(), located(function.loc):
        if len(specs) != len(names):
            raise TileTypeError(f"{function.name}() takes {len(names)} arguments, not {len(specs)}")
        enter(pyfunc, [_argument(function, name, spec) for name, spec in zip(names, specs)])
        builder.emit(Yield())
    return function


def _argument(function: Function, name: str, spec: Spec) -> Any:
    """What the kernel gets for a spec. Its run-time parts are added to the function's parameters."""
    if isinstance(spec, ConstantSpec):
        return map_leaves(operands.adopt, spec.value)
    if isinstance(spec, TupleSpec):
        if spec.cls is None:
            return tuple(_argument(function, f"{name}[{at}]", item) for at, item in enumerate(spec.items))
        fields = zip(field_names(spec.cls), spec.items, strict=True)
        return assemble(spec.cls, {key: _argument(function, f"{name}.{key}", item) for key, item in fields})
    slots = tuple(Value(Type(dtype), name=name) for dtype in spec.slots)
    function.parameters += (Parameter(name, spec),)
    function.body.args += slots
    if isinstance(spec, ArraySpec):
        return from_slots(spec, slots, name)
    if isinstance(spec, ListSpec):
        return ArrayList(operands.wrap(slots[0]), operands.wrap(slots[1]), Fixed(spec.element))
    return operands.wrap(slots[0])


def _folding(pairwise: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda first, *rest: functools.reduce(pairwise, (first, *rest) if rest else items_of(first))


def _converting(cls: type, dtype: dtypes.DType) -> Callable[..., Any]:
    """`int` or `float`. A run-time scalar of the right kind is left as it is."""

    def conversion(value: Any = 0, /) -> Any:
        if not computed(value):
            return cls(value)
        is_right = value.dtype.is_float if cls is float else value.dtype.is_integer
        return creation.scalar(value.dtype if is_right else dtype, value)

    return conversion


def _range_bounds(*bounds: Any) -> tuple[Tile, ...]:
    return operands.unify(*(operands.as_index(operands.as_tile(bound)) for bound in bounds))


def _is_positive(value: Value) -> bool:
    return all(isinstance(each.op, NumBlocks) or (constant_of(each) or 0) > 0 for each in factors_of(value))


def factors_of(value: Value) -> set[Value]:
    """The values of which this one is a product, however often each occurs."""
    seen, pending = set[Value](), [value]
    factors = set[Value]()
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        if isinstance(each.op, Elementwise) and each.op.function == "mul":
            pending += each.op.args
        else:
            factors.add(each)
    return factors


TILE_LANGUAGE = Language(
    package=__package__,
    symbol=Tile,
    adopt=operands.adopt,
    substitutes={
        **{dtype: functools.partial(creation.scalar, dtype) for dtype in dtypes.ALL},
        builtins.breakpoint: notes.breakpoint_,
        builtins.float: _converting(float, dtypes.float32),
        builtins.int: _converting(int, dtypes.int32),
        builtins.max: _folding(arithmetic.maximum),
        builtins.min: _folding(arithmetic.minimum),
        builtins.print: debugging.print,
    },
    unify=_range_bounds,
    is_positive=_is_positive,
    check_strictly=strict.check,
    number_methods={"astype": creation.astype},
)

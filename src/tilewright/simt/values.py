"""A thread's numbers: scalars and vectors, whose arithmetic and promotion are those of tiles."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

from tilewright import lang
from tilewright.core.dtypes import DType, bool_, int32, uint32
from tilewright.core.errors import TileTypeError, TileValueError
from tilewright.frontend.session import builder, session
from tilewright.frontend.values import ir, is_numeric, known, map_leaves
from tilewright.ir.builder import Number
from tilewright.ir.nodes import Op, Value
from tilewright.ir.types import Handle, Shape, Type
from tilewright.lang import operands
from tilewright.lang.operands import as_dtype, as_integer, as_member, constant_flag, constant_int, convert, expected
from tilewright.lang.tiles import Tile
from tilewright.simt.context import Context, context
from tilewright.simt.enums import VectorReduction
from tilewright.thread import ops, simt

P = ParamSpec("P")
T = TypeVar("T")


def adopt(value: Any) -> Any:
    """What a host object, or a tile that `lang` has computed, is in per-thread code."""
    value = operands.adopt(value)
    return Register(value._type, value._computed, value._constant) if type(value) is Tile else value


def anywhere(function: Callable[P, T]) -> Callable[P, T]:
    """Declares a function that emits IR when either language calls it."""

    @functools.wraps(function)
    def emitting(*args: P.args, **kwargs: P.kwargs) -> T:
        result = function(*args, **kwargs)
        return map_leaves(adopt, result) if isinstance(session(), Context) else result

    vars(emitting)["_emits_ir"] = True
    return emitting


def intrinsic(function: Callable[P, T]) -> Callable[P, T]:
    """Declares a function of the per-thread language."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        context(f"{function.__name__}()")
        return function(*args, **kwargs)

    return anywhere(checked)


def emit(op: Op, dtype: DType, shape: Shape = ()) -> Any:
    return wrap(builder().value(op, dtype, shape))


def wrap(value: Value) -> Any:
    return Register(value.type, value)


def integer(value: Any, what: str, dtype: DType = int32) -> Value:
    """An operand that is an integer scalar of any type."""
    return ir(convert(as_integer(value, what), dtype))


def flag(value: Any, what: str) -> Value:
    return ir(convert(operands.as_scalar(value, what), bool_))


def check_index(index: Tile, extent: Any, axis: int = 0) -> None:
    """Refuses a constant index that is out of range, and has the simulator watch any other."""
    number, limit = known(index), known(extent)
    if number is not None and (number < 0 or (limit is not None and number >= limit)):
        bound = "indices start at 0" if number < 0 else f"its extent is {limit}"
        raise TileValueError(f"The index {number} is out of range for axis {axis}: {bound}")
    if session().is_checked and None in (number, limit):
        builder().emit(simt.CheckIndex(ir(index), ir(convert(extent, index.dtype)), axis))


class Register(Tile):
    """A Scalar or a Vector, as its type says."""

    __slots__ = ()

    def __new__(cls, type: Type, computed: Value | None = None, constant: Number | None = None) -> Any:
        return object.__new__(Vector if type.shape else Scalar)

    def astype(self, dtype: Any, *, rounding_mode: Any = None) -> Any:
        """The same numbers in another type."""
        return adopt(lang.astype(self, dtype, rounding_mode=rounding_mode))

    def __matmul__(self, other: Any) -> NoReturn:
        raise TileTypeError("Per-thread code has no `@`; see mma_sync() and wgmma()")

    def bitcast(self, dtype: Any) -> Any:
        """The same bits as another type of the same width."""
        return adopt(lang.bitcast(self, dtype))


def _absent(self: Register) -> NoReturn:
    raise AttributeError


for _name in ("T", "extract", "insert", "item", "permute", "reshape", "transpose"):
    setattr(Register, _name, property(_absent))
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "xor", "lshift", "rshift")
_OTHERS = ("lt", "gt", "le", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "round")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Register, f"__{_name}__", anywhere(getattr(Tile, f"__{_name}__")))


def _on_masks(name: str) -> Callable[[Register, Any], Any]:
    """An operator for which signs do not matter. A uint32 may meet an int32 there, as in `ballot & (1 << lane)`."""
    method = getattr(Tile, f"__{name}__")

    def on_masks(self: Register, other: Any) -> Any:
        if type(other) is int and self.dtype is uint32 and int32.limits[0] <= other < 0 and "shift" not in name:
            other = uint32.wrap(other)
        elif isinstance(other, Tile) and {self.dtype, other.dtype} == {int32, uint32}:
            dtype = self.dtype if "shift" in name else uint32
            return method(convert(self, dtype), convert(other, dtype))
        return method(self, other)

    return anywhere(on_masks)


for _name in ("and", "or", "xor", "rand", "ror", "rxor", "lshift", "rshift", "eq", "ne"):
    setattr(Register, f"__{_name}__", _on_masks(_name))


class Scalar(Register):
    """A typed number in a register of one thread. Calling a dtype makes one."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        raise TileTypeError(f"{self!r} is a scalar, and cannot be indexed")

    def __repr__(self) -> str:
        return f"<{self.dtype}{'' if self._constant is None else f' = {self._constant}'}>"


class Vector(Register):
    """A constant number of elements in one thread's registers. Operators work element by element.

    In a kernel, `Vector(*elements, dtype=None)` makes one. It is immutable, and can be indexed,
    sliced by constants, unpacked and looped over.
    """

    __slots__ = ()

    @property
    def element_count(self) -> int:
        return self.shape[0]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self._at(index) for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return join([self._at(index) for index in range(len(self))[key]])
        index = self._index(key)
        if (number := known(index)) is not None:
            return self._at(int(number))
        return emit(ops.Get(self._variable(), ir(index)), self.dtype)

    def with_item(self, index: Any, value: Any) -> "Vector":
        """A copy in which one element is replaced."""
        index, value = self._index(index), operands.fitted(operands.as_scalar(value, "The element"), self.dtype)
        if (number := known(index)) is not None:
            return join([value if at == number else self._at(at) for at in range(len(self))])
        variable = self._variable()
        builder().emit(ops.Set(variable, ir(value), ir(index)))
        return emit(ops.Get(variable), self.dtype, self.shape)

    def reinterpret_as_scalar(self, dtype: Any) -> Scalar:
        """All the bits as one number, the first element lowest."""
        return reinterpret(self, as_dtype(dtype), ())

    def reinterpret_as_vector(self, dtype: Any, length: Any) -> "Vector":
        """All the bits as `length` elements of another type."""
        return reinterpret(self, as_dtype(dtype), (constant_int(length, "The length"),))

    def reduce(self, op: VectorReduction, /, *, propagate_nan: bool = False, reassociate: bool = False) -> Scalar:
        """The elements combined from first to last, or with `reassociate`, as a tree."""
        name = as_member(op, VectorReduction, "The reduction").value
        options = {"propagate_nan": propagate_nan} if name in ("minimum", "maximum") else {}
        combine, items = functools.partial(getattr(lang, name), **options), list(self)
        while constant_flag(reassociate, "`reassociate`") and len(items) > 2:
            items = [functools.reduce(combine, items[at : at + 2]) for at in range(0, len(items), 2)]
        return adopt(functools.reduce(combine, items))

    def _index(self, key: Any) -> Tile:
        index = convert(as_integer(key + len(self) if type(key) is int and key < 0 else key, "The index"), int32)
        check_index(index, len(self))
        return index

    def _at(self, index: int) -> Any:
        if self._constant is not None:
            return Register(Type(self.dtype), constant=self._constant)
        return emit(ops.Pick(ir(self), index, ()), self.dtype)

    def _variable(self) -> Value:
        (variable,) = builder().emit(ops.Variable(), Handle(self.dtype, self.shape))
        builder().emit(ops.Set(variable, ir(self)))
        return variable

    def __repr__(self) -> str:
        return f"<vector[{self.dtype}, {len(self)}]>"


def join(parts: Sequence[Tile]) -> Any:
    """Scalars and vectors of one dtype, as one vector."""
    if not parts:
        raise TileValueError("A vector needs at least one element")
    values = tuple(map(ir, parts))
    return emit(ops.Concat(values), parts[0].dtype, (sum(value.size for value in values),))


def make_vector(*elements: Any, dtype: Any = None) -> Vector:
    """What calling `Vector` gives."""
    scalars = [operands.as_scalar(element, "Each element of a vector") for element in elements]
    common = as_dtype(dtype) if dtype is not None or not scalars else operands.common_dtype(*scalars)
    return join([operands.fitted(scalar, common) for scalar in scalars])


@intrinsic
def full_vector(count: Any, value: Any, dtype: Any) -> Vector:
    """A vector with `value` in each of its `count` elements. An extension."""
    if (length := constant_int(count, "The count")) < 1:
        raise expected("The count", "positive", count)
    return adopt(operands.broadcast(convert(operands.as_scalar(value, "The value"), as_dtype(dtype)), (length,)))


def reinterpret(value: Any, dtype: DType, shape: Shape) -> Any:
    if not is_numeric(value):
        raise expected("The value", "a scalar or a vector", value)
    source, wanted = ir(operands.as_tile(value)), Type(dtype, shape)
    if bool_ in (source.dtype, dtype) or source.size * source.dtype.bitwidth != wanted.size * dtype.bitwidth:
        raise TileTypeError(f"The bits of {value!r} do not make {wanted.size} of {dtype}")
    result = builder().bitcast(source, dtype)
    if result.shape == shape:
        return wrap(result)
    return emit(ops.Concat((result,)) if shape else ops.Pick(result, 0, ()), dtype, shape)

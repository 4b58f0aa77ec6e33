"""What an exported kernel may assume about each of its arguments."""

import dataclasses
import enum
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.dtypes import DType, int32, int64, uint32
from tilewright.core.signature import ConstantSpec

ConstantValue = bool | int | float | str | None | enum.Enum | DType
PerAxis = Sequence[int | None] | int | None


@dataclass(frozen=True)
class ScalarConstraint:
    """A number of type `dtype` that is passed at launch."""

    dtype: DType

    def __post_init__(self) -> None:
        _require(self.dtype, DType, "dtype")


@dataclass(frozen=True, init=False)
class ArrayConstraint:
    """An array of `ndim` axes, passed as its address, its extents, then its strides in elements.

    An argument that is per axis may also be one value for all axes; None in it says nothing.

    - `index_dtype`: int32, uint32 or int64, the type of the extents and strides. With int32, the
      offset of every element must fit in one too.
    - `stride_lower_bound_incl`: per axis, the least stride. Give 0 unless the array may run backwards.
    - `alias_groups`: names. Two parameters may overlap only if they have one in common.
    - `may_alias_internally`: whether two elements may share memory, as under a stride of 0.
    - `stride_constant`, `shape_constant`: per axis, the value. It is passed all the same.
    - `stride_divisible_by`, `shape_divisible_by`: per axis, a divisor, in elements.
    - `base_addr_divisible_by`: a divisor of the address, in bytes.
    """

    dtype: DType
    ndim: int
    index_dtype: DType
    stride_lower_bound_incl: tuple[int | None, ...]
    alias_groups: tuple[str, ...]
    may_alias_internally: bool
    stride_constant: tuple[int | None, ...]
    shape_constant: tuple[int | None, ...]
    stride_divisible_by: tuple[int, ...]
    shape_divisible_by: tuple[int, ...]
    base_addr_divisible_by: int

    def __init__(
        self,
        dtype: DType,
        ndim: int,
        *,
        index_dtype: DType,
        stride_lower_bound_incl: PerAxis,
        alias_groups: Sequence[str],
        may_alias_internally: bool,
        stride_constant: PerAxis = None,
        shape_constant: PerAxis = None,
        stride_divisible_by: Sequence[int] | int = 1,
        shape_divisible_by: Sequence[int] | int = 1,
        base_addr_divisible_by: int = 1,
    ) -> None:
        if index_dtype not in (int32, uint32, int64):
            raise ValueError(f"index_dtype must be int32, uint32 or int64, not {index_dtype}")
        ndim = _at_least(0, ndim, "ndim")
        strides = _per_axis(stride_constant, ndim, "stride_constant")
        extents = _per_axis(shape_constant, ndim, "shape_constant", least=0)
        bounds = _per_axis(stride_lower_bound_incl, ndim, "stride_lower_bound_incl")
        for axis, (stride, bound) in enumerate(zip(strides, bounds)):
            if stride is not None and bound is not None and stride < bound:
                raise ValueError(f"stride_constant[{axis}] is {stride}, which is below its lower bound {bound}")
        for size in strides + extents:
            if size is not None and index_dtype.wrap(size) != size:
                raise ValueError(f"the constant {size} does not fit in the index_dtype, {index_dtype}")
        vars(self).update(
            dtype=_require(dtype, DType, "dtype"),
            ndim=ndim,
            index_dtype=index_dtype,
            stride_lower_bound_incl=tuple(b if stride is None else None for stride, b in zip(strides, bounds)),
            alias_groups=_groups(alias_groups),
            may_alias_internally=bool(may_alias_internally),
            stride_constant=strides,
            shape_constant=extents,
            stride_divisible_by=_divisors(stride_divisible_by, strides, "stride"),
            shape_divisible_by=_divisors(shape_divisible_by, extents, "shape"),
            base_addr_divisible_by=_at_least(1, base_addr_divisible_by, "base_addr_divisible_by"),
        )


@dataclass(frozen=True)
class MulticastArrayConstraint:
    """An array in NVLink multicast memory. It is passed as an array is, with its multicast address."""

    array: ArrayConstraint

    def __post_init__(self) -> None:
        _require(self.array, ArrayConstraint, "array")


@dataclass(frozen=True, init=False)
class ListConstraint:
    """A list of arrays like `element`, passed as the address of a table of int64, then the int32 length.

    `alias_groups` is about the table, and `element.alias_groups` about the arrays.
    `elements_may_alias` says whether the arrays may overlap each other.
    """

    element: ArrayConstraint
    alias_groups: tuple[str, ...]
    elements_may_alias: bool

    def __init__(self, element: ArrayConstraint, *, alias_groups: Sequence[str], elements_may_alias: bool) -> None:
        vars(self).update(
            element=_require(element, ArrayConstraint, "element"),
            alias_groups=_groups(alias_groups),
            elements_may_alias=bool(elements_may_alias),
        )


@dataclass(frozen=True, init=False)
class TupleConstraint:
    """A tuple, whose items are passed in turn."""

    items: tuple["ParameterConstraint", ...]

    def __init__(self, items: Iterable[Any]) -> None:
        vars(self).update(items=constraints_of(items))


@dataclass(frozen=True, init=False)
class DataclassConstraint:
    """An instance of the frozen dataclass `cls`, whose fields are passed in the order of their declaration."""

    cls: type
    fields: tuple["ParameterConstraint", ...]

    def __init__(self, cls: type, fields: Iterable[Any]) -> None:
        names, given = _field_names(cls), constraints_of(fields)
        if len(given) != len(names):
            raise TypeError(f"{cls.__name__} has {len(names)} fields, but {len(given)} constraints were given")
        vars(self).update(cls=cls, fields=given)

    @staticmethod
    def create(cls: type, /, **fields: Any) -> "DataclassConstraint":
        """With each field's constraint under its name."""
        names = _field_names(cls)
        if fields.keys() != set(names):
            raise TypeError(f"the fields of {cls.__name__} are {', '.join(names)}, not {', '.join(fields)}")
        return DataclassConstraint(cls, [fields[name] for name in names])


@dataclass(frozen=True, eq=False)
class ConstantConstraint:
    """A value that is compiled in, and not passed. 1, 1.0 and True differ."""

    value: ConstantValue

    def __post_init__(self) -> None:
        if not isinstance(self.value, ConstantValue):
            raise TypeError(f"a constant is a number, a string, None, an enum or a dtype, not {self.value!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantConstraint) and ConstantSpec(self.value) == ConstantSpec(other.value)

    def __hash__(self) -> int:
        return hash(ConstantSpec(self.value))


ParameterConstraint = (
    ScalarConstraint
    | ArrayConstraint
    | MulticastArrayConstraint
    | ListConstraint
    | TupleConstraint
    | DataclassConstraint
    | ConstantConstraint
)


def constraints_of(items: Iterable[Any]) -> tuple[ParameterConstraint, ...]:
    """A plain value stands for a ConstantConstraint, and a tuple or a dataclass for the constraint of its items."""

    def convert(item: Any) -> ParameterConstraint:
        if isinstance(item, ParameterConstraint):
            return item
        if dataclasses.is_dataclass(item) and not isinstance(item, type | ConstantValue):
            return DataclassConstraint(type(item), [getattr(item, field.name) for field in dataclasses.fields(item)])
        return TupleConstraint(item) if isinstance(item, tuple) else ConstantConstraint(item)

    return tuple(map(convert, items))


def walk(constraints: Iterable[ParameterConstraint]) -> Iterator[ParameterConstraint]:
    """Each constraint, before those inside it."""
    for constraint in constraints:
        yield constraint
        match constraint:
            case TupleConstraint(items=inner) | DataclassConstraint(fields=inner):
                yield from walk(inner)
            case ListConstraint(element=array) | MulticastArrayConstraint(array=array):
                yield array


def _require(value: Any, cls: type, name: str) -> Any:
    if not isinstance(value, cls):
        raise TypeError(f"{name} must be of the class {cls.__name__}, not {value!r}")
    return value


def _at_least(least: int | None, value: Any, name: str) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} takes integers, not {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def _per_axis(given: PerAxis, ndim: int, name: str, least: int | None = None) -> tuple[int | None, ...]:
    values = tuple(given) if isinstance(given, Iterable) else (given,) * ndim
    if len(values) != ndim:
        raise ValueError(f"{name} has {len(values)} entries, but ndim is {ndim}")
    return tuple(None if value is None else _at_least(least, value, name) for value in values)


def _divisors(given: PerAxis, constants: Sequence[int | None], subject: str) -> tuple[int, ...]:
    """That of a constant says nothing new, and becomes 1."""
    divisors = [each or 1 for each in _per_axis(given, len(constants), f"{subject}_divisible_by", least=1)]
    for axis, (constant, divisor) in enumerate(zip(constants, divisors)):
        if constant is not None and constant % divisor:
            raise ValueError(f"{subject}_constant[{axis}] is {constant}, which is not divisible by {divisor}")
    return tuple(divisor if constant is None else 1 for constant, divisor in zip(constants, divisors))


def _groups(given: Sequence[str]) -> tuple[str, ...]:
    groups = tuple(given)
    if isinstance(given, str) or not all(isinstance(group, str) for group in groups):
        raise TypeError(f"alias_groups must be a sequence of strings, not {given!r}")
    if len(set(groups)) < len(groups):
        raise ValueError(f"alias_groups names a group twice: {given!r}")
    return groups


def _field_names(cls: Any) -> list[str]:
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen):  # type: ignore[attr-defined]
        raise TypeError(f"{cls!r} is not a class declared with @dataclass(frozen=True)")
    return [field.name for field in dataclasses.fields(cls)]

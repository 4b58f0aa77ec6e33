"""A signature's constraints as the specs that the compiler works from."""

from collections.abc import Sequence

from tilewright.compilation._constraints import (
    ArrayConstraint,
    ConstantConstraint,
    DataclassConstraint,
    ListConstraint,
    ParameterConstraint,
    ScalarConstraint,
    TupleConstraint,
    walk,
)
from tilewright.core.dtypes import int64
from tilewright.core.signature import ArraySpec, ConstantSpec, ListSpec, ScalarSpec, Size, Spec, TupleSpec
from tilewright.lang.multicast import MulticastArray
from tilewright.runtime.kernel import kernel
from tilewright.runtime.parameters import Declaration, fields_of


class Specs:
    """`specs` has one for each Python parameter. `backward` says of each array, in order, if it may run backwards."""

    def __init__(self, function: kernel, constraints: Sequence[ParameterConstraint]) -> None:
        self.function = function
        self.backward: list[bool] = []
        self.arrays = [each for each in walk(constraints) if isinstance(each, ArrayConstraint)]
        declared = function._parameters
        fixed = len(declared.names) - declared.variadic
        if len(constraints) < fixed or (len(constraints) > fixed and not declared.variadic):
            raise ValueError(
                f"kernel {function.__name__}({', '.join(declared.names)}) takes {'at least ' * declared.variadic}"
                f"{fixed} arguments, but the signature has {len(constraints)}"
            )
        if declared.variadic:
            constraints = (*constraints[:fixed], TupleConstraint(constraints[fixed:]))
        self.specs = tuple(map(self.spec, declared.names, constraints, declared.declarations))

    def spec(self, name: str, constraint: ParameterConstraint, declared: Declaration) -> Spec:
        match constraint:
            case ConstantConstraint(value):
                return ConstantSpec(value)
            case TupleConstraint(items):
                names = [f"{name}[{number}]" for number in range(len(items))]
                return TupleSpec(tuple(map(self.spec, names, items, declared.of_items(len(items)))))
            case DataclassConstraint(cls, items):
                fields = fields_of(cls, declared)
                return TupleSpec(tuple(map(self.spec, [f"{name}.{n}" for n in fields], items, fields.values())), cls)
            case _ if declared.constant:
                raise self.mismatch(name, "a constant")
            case ScalarConstraint(dtype):
                return ScalarSpec(dtype)
            case ArrayConstraint():
                return self.array(name, constraint, declared)
            case ListConstraint(element, _, may_alias):
                return ListSpec(self.array(name, element, declared, may_alias))
        switched = TupleSpec((self.array(name, constraint.array, declared),))
        return TupleSpec((TupleSpec(()), switched), MulticastArray)  # only an address, with no copies

    def mismatch(self, name: str, annotated: str) -> TypeError:
        return TypeError(
            f"`{name}` of kernel {self.function.__name__} is annotated as {annotated}, unlike its constraint"
        )

    def array(self, name: str, array: ArrayConstraint, declared: Declaration, shared: bool = False) -> ArraySpec:
        static = (
            (declared.array.static_shape_dims, array.shape_constant, "extent"),
            (declared.array.static_stride_dims, array.stride_constant, "stride"),
        )
        for axes, constants, kind in static:
            for axis in axes:
                if not -array.ndim <= axis < array.ndim or constants[axis] is None:
                    raise self.mismatch(name, f"having a constant {kind} on axis {axis}")
        if declared.array.index_dtype is int64 and array.index_dtype is not int64:
            raise self.mismatch(name, "indexed with int64")
        least = (
            bound if fixed is None else fixed
            for fixed, bound in zip(array.stride_constant, array.stride_lower_bound_incl)
        )
        forward = [stride is not None and stride >= 0 for stride in least]
        number = len(self.backward)
        self.backward.append(not all(forward))
        return ArraySpec(
            array.dtype,
            tuple(map(_size, array.shape_constant, array.shape_divisible_by)),
            # The compiler takes a stride with a divisor to be one that is not negative.
            tuple(
                _size(n, d if f else 1) for n, d, f in zip(array.stride_constant, array.stride_divisible_by, forward)
            ),
            array.index_dtype,
            alignment=max(_power_of_two(array.base_addr_divisible_by), array.dtype.bytes),
            alias_group=self.first_alias(array) if array.alias_groups else number if shared else None,
            overlaps_itself=array.may_alias_internally,
        )

    def first_alias(self, array: ArrayConstraint) -> int:
        """The number of the first array that a chain of common groups joins this one to."""
        groups = set(array.alias_groups)
        for _ in self.arrays:
            groups = groups.union(*(each.alias_groups for each in self.arrays if groups & set(each.alias_groups)))
        return next(number for number, each in enumerate(self.arrays) if groups & set(each.alias_groups))


def _power_of_two(divisor: int) -> int:
    return divisor & -divisor


def _size(constant: int | None, divisor: int) -> Size:
    return Size(constant, _power_of_two(divisor))

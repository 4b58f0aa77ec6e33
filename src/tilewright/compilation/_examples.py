"""The constraints that example arguments suggest. The classes of facts are cuTile's, so that the symbols are too."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tilewright.compilation._constraints import (
    ArrayConstraint,
    DataclassConstraint,
    ListConstraint,
    ParameterConstraint,
    ScalarConstraint,
    constraints_of,
)
from tilewright.core.signature import ArraySpec, ConstantSpec, ListSpec, ScalarSpec, Spec, TupleSpec
from tilewright.runtime.arguments import Argument, bind
from tilewright.runtime.arrays import with_examples
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specialise import ROUND_COUNT, VECTOR_BYTES, alias_groups


def constraints_for(function: kernel, args: Sequence[Any], static_ones: bool) -> tuple[ParameterConstraint, ...]:
    """With `static_ones`, an extent of 1 is a constant."""
    binding = bind(function, with_examples(args))
    parameters = constraints_of(map(_Describer(binding.arguments, static_ones).describe, binding.specs))
    if function._parameters.variadic:
        return (*parameters[:-1], *parameters[-1].items)  # type: ignore[union-attr]
    return parameters


class _Describer:
    def __init__(self, arguments: Sequence[Argument], static_ones: bool) -> None:
        self.remaining = iter(arguments)
        self.members = Counter(alias_groups([argument.buffers for argument in arguments]))
        self.static_ones = static_ones

    def describe(self, spec: Spec) -> Any:
        match spec:
            case ConstantSpec(value):
                return value
            case TupleSpec(items, None):
                return tuple(map(self.describe, items))
            case TupleSpec(items, type() as cls):
                return DataclassConstraint(cls, map(self.describe, items))
        buffers = next(self.remaining).buffers
        if isinstance(spec, ListSpec):
            return ListConstraint(self.array(spec.element, buffers), alias_groups=(), elements_may_alias=True)
        if isinstance(spec, ArraySpec):
            return self.array(spec, buffers)
        assert isinstance(spec, ScalarSpec)
        return ScalarConstraint(spec.dtype)

    def array(self, spec: ArraySpec, buffers: Sequence[Buffer]) -> ArrayConstraint:
        extents, strides = [*zip(*(each.shape for each in buffers))], [*zip(*(each.strides for each in buffers))]
        is_shared = spec.alias_group is not None and self.members[spec.alias_group] > 1
        vector = VECTOR_BYTES // spec.dtype.bytes
        return ArrayConstraint(
            spec.dtype,
            spec.ndim,
            index_dtype=spec.index_dtype,
            stride_lower_bound_incl=[0 if min(seen) >= 0 else None for seen in strides],
            alias_groups=[f"group{spec.alias_group}"] if is_shared else [],
            may_alias_internally=spec.overlaps_itself,
            stride_constant=[size.constant for size in spec.strides],
            shape_constant=[
                1 if self.static_ones and set(seen) == {1} else size.constant
                for size, seen in zip(spec.extents, extents)
            ],
            stride_divisible_by=[_divisor(seen, vector) for seen in strides],
            shape_divisible_by=[_divisor(seen, ROUND_COUNT) for seen in extents],
            base_addr_divisible_by=_divisor([each.address for each in buffers], VECTOR_BYTES),
        )


def _divisor(values: Sequence[int], candidate: int) -> int:
    return 1 if any(value % candidate for value in values) else candidate

"""The memory that a tile kernel's arguments give it."""

import ctypes
from collections.abc import Iterator, Sequence

from tilewright.backends.base import Slots
from tilewright.backends.sim.memory import AddressSpace, Region, process_regions
from tilewright.core.signature import ArraySpec, ListSpec, ScalarSpec
from tilewright.ir.arith import Bitcast, Cast, Constant
from tilewright.tile.function import Function


def whole_process() -> AddressSpace:
    return AddressSpace(process_regions(), exact=False)


def has_foreign_pointers(function: Function) -> bool:
    """Whether the kernel can reach memory that is not one of its arrays."""
    specs = (parameter.spec for parameter in function.parameters)
    given = (spec.dtype for spec in specs if isinstance(spec, ScalarSpec))
    made = (op.result.dtype for op in function.body.walk() if isinstance(op, Bitcast | Cast | Constant))
    return any(dtype.is_pointer for dtype in (*given, *made))


def argument_space(function: Function, slots: Slots) -> AddressSpace:
    regions: list[Region] = []
    rest = [*slots]
    for parameter in function.parameters:
        spec, name = parameter.spec, parameter.name
        own, rest = rest[: len(spec.slots)], rest[len(spec.slots) :]
        if isinstance(spec, ArraySpec):
            regions += _array(name, spec, own)
        elif isinstance(spec, ListSpec):
            regions += _list(name, spec, *map(int, own))
    return AddressSpace(regions, exact=True)


def _array(name: str, spec: ArraySpec, slots: Sequence[float]) -> Iterator[Region]:
    base, *sizes = map(int, slots)
    extents, strides = sizes[: spec.ndim], sizes[spec.ndim :]
    if all(extents):
        reaches = [(extent - 1) * stride for extent, stride in zip(extents, strides)]
        lowest, highest = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        yield Region(base + lowest * spec.dtype.bytes, base + (highest + 1) * spec.dtype.bytes, f"`{name}`")


def _list(name: str, spec: ListSpec, table: int, length: int) -> Iterator[Region]:
    if length:
        rows = (ctypes.c_int64 * len(spec.element.slots) * length).from_address(table)
        yield Region(table, table + ctypes.sizeof(rows), f"the table of `{name}`")
        for number, row in enumerate(rows):
            yield from _array(f"{name}[{number}]", spec.element, row)

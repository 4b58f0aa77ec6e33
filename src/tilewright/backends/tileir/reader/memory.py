"""Tile IR's pointers, views and accesses."""

from typing import Any, NamedTuple

from tilewright.backends.tileir.addressing import positions, run_from, spread
from tilewright.backends.tileir.bytecode.model import DYNAMIC, Bits, GatherView, Node, StridedView
from tilewright.backends.tileir.reader.lifter import Lifter, Pointers, RuleTable, type_of
from tilewright.core.dtypes import DType, int32, int64, pointer_to, unsigned
from tilewright.core.modes import MemoryOrder, MemoryScope, PaddingMode
from tilewright.ir.nodes import Value, Values
from tilewright.ir.types import Handle, Shape
from tilewright.tile import ops

rules = RuleTable()


class Tensor(NamedTuple):
    """Every kind of view. Its type in the bytecode says how it is tiled."""

    base: Value
    extents: Values
    strides: Values

    def view(self, lift: Lifter, dtype: DType | None = None) -> Value:
        """With `dtype`, the same memory as elements of that type."""
        base = lift.bitcast(self.base, pointer_to(dtype)) if dtype else self.base
        assert base.dtype.pointee
        return lift.emit(
            ops.View(base, self.extents, self.strides), Handle(base.dtype.pointee, (0,) * len(self.extents))
        )[0]


def _raw(lift: Lifter, base: Value) -> Tensor:
    return Tensor(base, (lift.constant(0, int64),), (lift.constant(1, int64),))


# ---- Pointers


@rules("offset")
def _offset(lift: Lifter, node: Node) -> Pointers:
    base, offsets = lift[node["a"]]
    return Pointers(base, lift.apply("add", offsets, lift.cast(lift.tile(node["b"]), int64)))


@rules("ptr_to_int")
def _address(lift: Lifter, node: Node) -> Value:
    return lift.addresses(lift[node["a"]])


@rules("int_to_ptr", "ptr_to_ptr")
def _pointer(lift: Lifter, node: Node) -> Pointers:
    held, type = lift[node["a"]], type_of(node.results[0])
    if not type.shape:
        return lift.pointers(lift.bitcast(lift.pointer(held) if isinstance(held, Pointers) else held, type.dtype))
    if isinstance(held, Pointers):
        return lift.relative(lift.addresses(held), lift.bitcast(held.base, type.dtype))
    return lift.relative(held, lift.bitcast(lift.constant(0, int64), type.dtype))


# ---- Views


@rules("make_tensor_view")
def _tensor(lift: Lifter, node: Node) -> Tensor:
    type, given = node.results[0].type, [lift.tile(ssa) for ssa in node["shape"] + node["strides"]]
    numbers = type.shape + type.strides
    narrow = all(size.dtype is not int64 for size in given) and max(numbers, default=0) < 2**31
    dtype = int32 if narrow else int64
    sizes = tuple(lift.cast(given.pop(0), dtype) if n == DYNAMIC else lift.constant(n, dtype) for n in numbers)
    return Tensor(lift.pointer(lift[node["base"]]), sizes[: len(type.shape)], sizes[len(type.shape) :])


@rules("make_partition_view", "make_strided_view", "make_gather_scatter_view")
def _tiling(lift: Lifter, node: Node) -> Tensor:
    return lift[node["a"]]


def _steps(tiling: Any) -> Shape:
    return tiling.steps if isinstance(tiling, StridedView) else tiling.tile


@rules("get_tensor_shape", "get_index_space_shape")
def _shape(lift: Lifter, node: Node) -> list[Value]:
    extents, tiling = lift[node["a"]].extents, node["a"].type
    if node.name == "get_index_space_shape" and not isinstance(tiling, GatherView):
        extents = [lift.apply("cdiv", extents[axis], step) for axis, step in zip(tiling.order, _steps(tiling))]
    return [lift.cast(extent, type_of(result).dtype) for extent, result in zip(extents, node.results, strict=True)]


class Place(NamedTuple):
    """A tile of a partition or strided view, with its axes in the tensor's order."""

    number: Values
    steps: Shape
    shape: Shape
    axes: tuple[int, ...]  # of the Permute from the view's order to the tensor's

    def permuted(self, lift: Lifter, tile: Value) -> Value:
        return lift.value(ops.Permute(tile, self.axes), tile.dtype, self.shape)


def _place(lift: Lifter, node: Node) -> Place:
    tiling, extents = node["view"].type, lift[node["view"]].extents
    axes = tuple(map(tiling.order.index, range(len(extents))))
    index = tuple(lift.cast(lift.tile(node["index"][axis]), extents[0].dtype) for axis in axes)
    return Place(index, tuple(_steps(tiling)[a] for a in axes), tuple(tiling.tile[a] for a in axes), axes)


def _sparse_positions(lift: Lifter, node: Node) -> Values:
    tiling, extents = node["view"].type, lift[node["view"]].extents
    index = [lift.cast(lift.tile(ssa), extents[0].dtype) for ssa in node["index"]]
    return tuple(
        (spread if axis == tiling.axis else run_from)(lift, start, tiling.tile, axis)
        for axis, start in enumerate(index)
    )


# ---- Accesses


def _ordering(node: Node) -> dict[str, Any]:
    return {"order": MemoryOrder(node["order"]), "scope": MemoryScope(node["scope"] or "none")}


def _hint(node: Node, name: str) -> Any:
    return next((hints[name] for hints in (node["hints"] or {}).values() if name in hints), None)


def _options(node: Node) -> dict[str, Any]:
    latency = _hint(node, "latency")
    return {**_ordering(node), "latency": latency.bits if isinstance(latency, Bits) else None}


def _tile_options(node: Node) -> dict[str, Any]:
    checked = not (node["inbounds"] and all(node["inbounds"]))
    return {**_options(node), "checked": checked, "allow_tma": _hint(node, "allow_tma") is not False}


@rules("load_view_tko")
def _load(lift: Lifter, node: Node) -> Value:
    tiling, type, view = node["view"].type, type_of(node.results[0]), lift[node["view"]].view(lift)
    padding = PaddingMode(tiling.padding or "undetermined")
    if isinstance(tiling, GatherView):
        fill = lift.constant(padding.fill, type.dtype, type.shape)
        return lift.emit(ops.Gather(view, _sparse_positions(lift, node), None, fill, **_options(node)), type)[0]
    place = _place(lift, node)
    tile = lift.value(
        ops.Load(view, place.number, place.steps, padding, **_tile_options(node)), type.dtype, place.shape
    )
    return lift.emit(ops.Permute(tile, tiling.order), type)[0]


@rules("store_view_tko")
def _store(lift: Lifter, node: Node) -> None:
    tile, view = lift.tile(node["tile"]), lift[node["view"]].view(lift)
    if isinstance(node["view"].type, GatherView):
        lift.emit(ops.Scatter(view, _sparse_positions(lift, node), None, tile, **_options(node)))
    else:
        place = _place(lift, node)
        lift.emit(ops.Store(view, place.number, place.steps, place.permuted(lift, tile), **_tile_options(node)))


def _mask(lift: Lifter, node: Node) -> Value | None:
    return node["mask"] and lift.tile(node["mask"])


@rules("load_ptr_tko")
def _gather(lift: Lifter, node: Node) -> Value:
    (base, offsets), type = lift[node["pointers"]], type_of(node.results[0])
    fill = lift.tile(node["fill"]) if node["fill"] else lift.constant(0, type.dtype, type.shape)
    gather = ops.Gather(_raw(lift, base).view(lift), (offsets,), _mask(lift, node), fill, False, **_options(node))
    return lift.emit(gather, type)[0]


@rules("store_ptr_tko")
def _scatter(lift: Lifter, node: Node) -> None:
    (base, offsets), tile = lift[node["pointers"]], lift.tile(node["tile"])
    lift.emit(ops.Scatter(_raw(lift, base).view(lift), (offsets,), _mask(lift, node), tile, False, **_options(node)))


@rules("atomic_rmw_tko", "atomic_cas_tko", "atomic_red_view_tko")
def _atomic(lift: Lifter, node: Node) -> Value | None:
    tile, mode = lift.tile(node["tile"]), node["mode"] or "cas"
    update = lift.cast(tile, unsigned(tile.dtype.bitwidth)) if mode in ("umin", "umax") else tile
    if node["view"]:
        tensor, place = lift[node["view"]], _place(lift, node)
        indices, update = positions(lift, place.number, place.steps, place.shape), place.permuted(lift, update)
    else:
        base, offsets = lift[node["pointers"]]
        tensor, indices = _raw(lift, base), (offsets,)
    atomic = ops.Atomic(
        mode.removeprefix("u").removesuffix("f"),
        tensor.view(lift, update.dtype),
        indices,
        _mask(lift, node),
        update,
        node["expected"] and lift.tile(node["expected"]),
        checked=bool(node["view"]),
        **_ordering(node),
    )
    return lift.cast(lift.emit(atomic, update.type)[0], tile.dtype)


@rules("make_token", "join_tokens", "memory_fence_alias_tko")
def _token(lift: Lifter, node: Node) -> None:
    """Program order says as much."""


@rules("gdc_wait_tko", "gdc_launch_dependents_tko")
def _dependency(lift: Lifter, node: Node) -> None:
    lift.emit(ops.AwaitGrid() if node.name == "gdc_wait_tko" else ops.LaunchDependents())

"""Tensor maps that a block makes for itself, in a kernel that is launched without our host code.

TMA reads a map from global memory, so the module has a pool of sets of maps. A block claims a free set, builds its
maps in shared memory and copies them there. Each warp gives up its share of the claim when its copies are complete.
The claim acquires what those released, and the fences of the tensormap proxy order the rest.
"""

from collections.abc import Iterator

from tilewright.backends.cuda.source.syntax import Register, asm
from tilewright.backends.cuda.source.writer import Writer
from tilewright.core.dtypes import bfloat16, float16, float32, int32, int64, tfloat32
from tilewright.core.signature import ArraySpec, ListSpec
from tilewright.core.target import WARP_THREADS
from tilewright.thread import ops
from tilewright.thread.kernel import AtLaunch, Kernel, Slot, TensorMap
from tilewright.tile.function import Function

MAP_BYTES = 128
SETS = 2048
"""More than the blocks with a producer warpgroup that any card holds at once, so a block always finds a free one."""

# The PTX ISA's numbers for an unsigned element of so many bytes, for the types that TMA computes with, and for
# a swizzle of so many. They are not all the driver's.
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_TYPES = {int32: 3, int64: 5, float16: 6, float32: 7, bfloat16: 10, tfloat32: 11}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


def can_describe_arrays(function: Function) -> bool:
    """Whether no launch can have arrays that a map cannot describe. There is no other variant to fall back on."""
    specs = [parameter.spec for parameter in function.parameters]
    arrays = [spec for spec in specs if isinstance(spec, ArraySpec)]
    runs_backwards = any((stride.constant or 0) < 0 for array in arrays for stride in array.strides)
    has_lists = any(isinstance(spec, ListSpec) for spec in specs)
    return all(array.index_dtype is int32 for array in arrays) and not runs_backwards and not has_lists


def scratch_bytes(kernel: Kernel) -> int:
    """Of shared memory, before the kernel's own use of it: the maps, and the number of their set."""
    return len(kernel.tensor_maps) * MAP_BYTES + 4


def make_maps(out: Writer) -> None:
    """Defines `map0`, `map1`, ... The first warps build one each, while the last claims a set."""
    kernel = out.kernel
    stored = _separate_stores(kernel)
    count, warps = len(kernel.tensor_maps), kernel.threads // WARP_THREADS
    out.helpers["map_sets"] = f"__device__ TensorMap map_sets[{SETS}][{count}];\n__device__ u32 map_users[{SETS}];"
    out.line("TensorMap* const drafts = (TensorMap*)shared_memory;")
    out.line(f"u32& claimed = *(u32*)(drafts + {count});")
    out.line(f"if (threadIdx.x == {kernel.threads - 1}) claimed = claim_set(map_users, {SETS}, {warps});")
    for n, tensor_map in enumerate(kernel.tensor_maps):
        with out.nested(f"if (threadIdx.x == {n % warps * WARP_THREADS})"):
            for statement in _draft(out, n, tensor_map, is_stored=n in stored):
                out.line(statement)
    out.line("__syncthreads();")
    out.line("const u32 map_set = __shfl_sync(~0u, claimed, 0);")
    for n in range(count):
        out.line(f"TensorMap& map{n} = map_sets[map_set][{n}];")
        out.line(f"if (threadIdx.x / {WARP_THREADS} == {n % warps}) publish_map(map{n}, drafts[{n}]);")
    out.line(asm("fence.proxy.async.shared::cta"))  # TMA will write where the drafts were
    out.line("__syncthreads();")


def release_maps(out: Writer) -> None:
    """A producer may end before its loads do, but the consumers have waited for those."""
    out.line("leave_set(map_users[map_set]);")


def _separate_stores(kernel: Kernel) -> set[int]:
    """Gives stores other maps than loads, and returns their numbers. For an empty array the two differ."""
    loaded = {op.map for op in kernel.body.walk() if isinstance(op, ops.TensorLoad)}
    stores = [op for op in kernel.body.walk() if isinstance(op, ops.TensorStore)]
    for number in sorted(loaded.intersection(op.map for op in stores)):
        kernel.tensor_maps.append(kernel.tensor_maps[number])
        for op in stores:
            op.map = len(kernel.tensor_maps) - 1 if op.map == number else op.map
    return {op.map for op in stores}


def _draft(out: Writer, number: int, tensor_map: TensorMap, is_stored: bool) -> Iterator[str]:
    """An extent cannot be 0, so an empty array's map shows one element of the module's: a zero, or one to overwrite."""

    def known(value: AtLaunch) -> str:
        assert isinstance(value, Slot | int)
        return out.scalar(out.kernel.body.args[value.index]) if isinstance(value, Slot) else str(value)

    def field(name: str, value: Register | int, axis: int | None = None) -> str:
        opcode = f"tensormap.replace.tile.{name}.shared::cta.b1024.b{64 if name in wide else 32} [$0]"
        place = "" if axis is None else f", {axis}"
        if isinstance(value, int):
            return asm(f"{opcode}{place}, {value}", draft)
        return asm(f"{opcode}{place}, $1", draft, value)

    draft, wide = Register("u32", "draft"), ("global_address", "global_stride")
    dtype, extents = tensor_map.dtype, [known(extent) for extent in tensor_map.extents]
    lengths = dict.fromkeys([*map(known, tensor_map.base_extents), *extents])  # a slice may be empty by itself
    address = f"is_empty ? (u64)&stand_ins[{int(is_stored)}] : {known(tensor_map.base)}"
    yield f"const bool is_empty = {' || '.join(f'{length} == 0' for length in lengths)};"
    yield f"const u32 draft = __cvta_generic_to_shared(&(drafts[{number}] = {{}}));"
    yield field("global_address", Register("u64", address))
    yield field("rank", len(extents) - 1)
    yield field("elemtype", _TYPES.get(dtype, _UNSIGNED[dtype.bytes]))
    yield field("swizzle_mode", _SWIZZLES[tensor_map.swizzle])
    yield field("interleave_layout", 0)
    yield field("fill_mode", 0)
    for axis, (extent, side) in enumerate(zip(extents, tensor_map.box)):
        yield field("global_dim", Register("u32", f"is_empty ? 1 : (u32){extent}"), axis)
        yield field("box_dim", side, axis)
        yield field("element_stride", 1, axis)
    for axis, (extent, stride) in enumerate(zip(extents[1:], tensor_map.strides)):
        in_bytes = (
            f"is_empty || {extent} == 1 ? 16 : (u64){known(stride)} * {dtype.bytes}"  # if never taken, any will do
        )
        yield field("global_stride", Register("u64", in_bytes), axis)

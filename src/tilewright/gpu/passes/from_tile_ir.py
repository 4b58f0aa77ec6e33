"""Makes a module of a function in the tile IR.

Each access becomes two operations: one that says where its elements lie, with their footprint, and one that moves them.
Passes can then treat loads and gathers alike, and swap the second operation for an asynchronous one.
"""

from tilewright.core.dtypes import int32
from tilewright.gpu.analysis.contiguity import Indexed, Tiled, footprint_of, tile_of
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.config import Config
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.attributes import Footprint
from tilewright.gpu.ir.editing import before, instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import Addresses
from tilewright.gpu.options import Context
from tilewright.gpu.tiling.strip_mine import PART
from tilewright.ir.arith import constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Op, Value
from tilewright.ir.passes import remove_dead
from tilewright.tile import foreign, ops
from tilewright.tile.function import Function

WITH_SCRATCH: dict[type[Op], type[Op]] = {
    ops.Reduce: g.Reduce,
    ops.Scan: g.Scan,
    ops.Extract: g.Extract,
    ops.Take: g.Take,
    ops.Print: g.Print,
    foreign.PerBlock: g.PerBlock,
}


def from_tile_ir(function: Function, context: Context) -> Module:
    """Takes over the function's body."""
    program = Program(function)
    footprints = {op: footprint_of(op, program.facts) for op in program.ops if isinstance(op, Tiled | Indexed)}
    used = set(program.users)
    for op in program.ops:
        if isinstance(op, Tiled | Indexed):
            with instead_of(program.blocks[op], op) as b:
                tile = tile_of(op)
                (at,) = b.emit(_locate(program, op, footprints[op]), Addresses(tile.dtype, tile.shape))
                b.block.ops.append(_access(b, op, at, used))
        elif type(op) in WITH_SCRATCH:
            with instead_of(program.blocks[op], op) as b:
                b.block.ops.append(g.promoted(op, WITH_SCRATCH[type(op)]))

    module = Module(
        function.name, function.parameters, function.body, function.hints, function.loc, target=context.target
    )
    _take_part_from_schedule(module)
    remove_dead(module.body)
    return module


def _locate(program: Program, op: Tiled | Indexed, footprint: Footprint) -> g.Locate:
    if isinstance(op, Tiled):
        return g.TileAt(op.view, op.index, op.steps, footprint, op.checked, op.latency, op.allow_tma, op.sides)
    latency = None if isinstance(op, ops.Atomic) else op.latency
    return g.ElementsAt(op.view, op.indices, op.mask, footprint, op.checked, latency, _narrow_axes(program, op.array))


def _narrow_axes(program: Program, view: ops.View) -> tuple[int, ...]:
    """Where several strides are not known, offsets in 32 bits take a fifth of the instructions.

    Indices that are in bounds along those axes give the offset of an element, which fits a parameter's index type. The
    other axes are left out: along them, registers share an address that may itself lie outside the array.
    """
    axes = tuple(axis for axis, stride in enumerate(view.strides) if constant_of(stride) is None)
    array = program.whole_array(view)
    return axes if len(axes) > 1 and array and array.index_dtype is int32 else ()


def _access(b: Builder, op: Tiled | Indexed, at: Value, used: set[Value]) -> g.Access:
    if isinstance(op, ops.Store | ops.Scatter):
        return g.in_place_of(op, g.Store(at, op.tile, order=op.order, scope=op.scope))
    if isinstance(op, ops.Atomic):
        atomic = g.in_place_of(op, g.Atomic(op.function, at, op.update, op.expected, op.order, op.scope))
        if op.result not in used and not op.order.acquires:  # `red` does not count as an acquire's read
            atomic.results = ()
        return atomic
    fill = op.fill if isinstance(op, ops.Gather) else b.constant(op.padding.fill, at.dtype, at.shape)
    return g.in_place_of(op, g.Load(at, None if _has_no_bits_set(fill) else fill, op.order, op.scope))


def _has_no_bits_set(tile: Value) -> bool:
    """Unlike -0.0."""
    return repr(constant_of(tile)) in ("0", "0.0", "False")


def _take_part_from_schedule(module: Module) -> None:
    """The parameters that `split_blocks` added become the bits of the number of a block's part."""
    count = sum(parameter.name.startswith(PART) for parameter in module.parameters)
    if not count:
        return
    body, halves = module.body, module.body.args[-count:]
    module.parameters, body.args = module.parameters[:-count], body.args[:-count]
    module.config = Config(parts=1 << count)
    with before(body, body.ops[0]) as b:
        part = b.value(g.Part(), int32)
        bits = [b.apply("and", b.apply("shr", part, bit), 1) for bit in range(count)]
    for op in body.walk():
        op.substitute(dict(zip(halves, bits)))

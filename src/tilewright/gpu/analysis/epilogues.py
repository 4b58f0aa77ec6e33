"""The tiles that an epilogue loads: residuals, gates, or the old values of `C += A @ B`.

Threads would load those in the accumulator's layout, 4 bytes at a time, while the tensor cores wait. TMA brings them
during the loop instead, into a stage of their own, from which ldmatrix reads them. Rows, such as biases, go along.
"""

from tilewright.gpu.analysis import tma
from tilewright.gpu.analysis.handshakes import LARGEST_INDEX_TILE, Producer
from tilewright.gpu.analysis.matmuls import major_matmuls
from tilewright.gpu.analysis.program import Program, origin
from tilewright.gpu.ir import ops as g
from tilewright.gpu.options import Context
from tilewright.ir.nodes import Value


def epilogue_loads(program: Program, context: Context, producer: Producer, landed: set[Value]) -> list[g.Load]:
    """Those that the producer can make, beside the tiles that have `landed`, in the order in which they are needed."""
    matmuls = major_matmuls(program)
    loop = program.loop_around(matmuls[-1]) if matmuls else None
    if loop is None or any(origin(op.b) not in landed for op in matmuls):  # Other operands need the room themselves.
        return []
    block, end = program.blocks[loop], program.ops.index(loop.body.ops[-1])
    if any(tile.op in program.ops[end:] for tile in landed):
        return []

    def first_reader(op: g.Load) -> int:
        return min((program.position(reader, block) for reader in program.readers(op.result)), default=0)

    beside = (op for op in block.ops if isinstance(op, g.Load) and op.result not in landed)
    found = []
    for op in sorted((op for op in beside if first_reader(op) > block.ops.index(loop)), key=first_reader):
        is_tile = op.result.size > LARGEST_INDEX_TILE
        if reason := _obstacle(program, context, producer, op):
            if is_tile:
                context.explain(op, f"not loaded ahead of the epilogue: {reason}")
        elif is_tile or (op.result.dtype.is_float and not _may_steer_producer(program, producer, op)):
            found.append(op)
    return found


def _may_steer_producer(program: Program, producer: Producer, op: g.Load) -> bool:
    """Whether a number or an address comes of it, for which the producer may need the tile in its own registers."""
    later = program.downstream([op.result], stopping_at=producer.unknown)
    return any(value.size == 1 or isinstance(value.op, g.Locate) for value in later)


def _obstacle(program: Program, context: Context, producer: Producer, op: g.Load) -> str | None:
    if reason := tma.obstacle(program, context, op, swizzled=False):
        return f"no TMA: {reason}"
    if op.fill is not None:
        return "TMA pads only with zeros"
    needed = producer.handshakes(op)
    if needed is None or needed.places:
        return "the producer would have to wait for the block's own work, and so start late on the next tile"
    return None

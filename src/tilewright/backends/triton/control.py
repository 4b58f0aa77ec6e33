"""Rules for control flow, the grid, and talking to the user."""

from tilewright.backends.triton.writer import Writer, cast, constant, refusal, regroups, rules
from tilewright.core.dtypes import bool_, int32, int64
from tilewright.ir.arith import Constant, constant_of
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Op
from tilewright.tile import ops


@rules(If)
def _if(op: If, w: Writer) -> list[str]:
    names = [w.fresh(result.name) for result in op.results]
    for heading, block in (f"if {w[op.condition]}:", op.then), ("else:", op.otherwise):
        if block is op.then or names or len(block.ops) > 1:
            with w.indented(heading):
                w.run(block)
                w.assign(names, [w[value] for value in block.yielded])
    return names


def _carry(op: For | Loop, w: Writer) -> list[str]:
    names = [w.fresh(value.name) for value in op.carried]
    shared = [value for value in op.initial if not isinstance(value.op, Constant)]
    for name, value in zip(names, op.initial):
        may_be_twin = value in shared and sum(other.size == value.size for other in shared) > 1
        w.assign([name], [f"distinct({w[value]})" if may_be_twin else w[value]])
    w.texts.update(zip(op.carried, names))
    return names


def _rearranges(op: Op) -> bool:
    if isinstance(op, ops.Reshape) and len(op.source.shape) == len(op.result.shape):
        return True
    return regroups(op) or isinstance(op, ops.Permute)


def _rearranges_its_state(loop: For) -> bool:
    """Triton 3.6 never finishes choosing layouts for such a `for`, as in `x = x.T - y`. It does for a `while`."""
    derived = {value for value in loop.carried if value.size > 1}
    for op in loop.body.walk():
        if not derived.isdisjoint(op.operands()):
            if _rearranges(op):
                return True
            derived.update(op.results, *(region.args for region in op.regions()))
    return False


@rules(For)
def _for(op: For, w: Writer) -> list[str]:
    names, dtype = _carry(op, w), op.index.dtype
    index = w.texts[op.index] = w.fresh(op.index.name or "i")
    as_while = _rearranges_its_state(op)
    if constant_of(op.step) == 1 and dtype in (int32, int64) and not as_while:
        first = "" if constant_of(op.start) == 0 else f"{w[op.start]}, "
        heading, position = f"for {index} in range({first}{w[op.stop]}):", index
    else:  # Counting trips keeps the index from wrapping around.
        start, stop, step = (w.named(value) for value in (op.start, op.stop, op.step))
        count = w.let("count", f"trips({start}, {stop}, {step})")
        trip = w.let("trip", constant(0, int64)) if as_while else w.fresh("trip")
        heading = f"while {trip} < {count}:" if as_while else f"for {trip} in range({count}):"
        position = f"{start} + {cast(trip, dtype)} * {step}"
    with w.indented(heading):
        w.assign([index], [position])
        w.run(op.body)
        w.assign(names, [w[value] for value in op.updated])
        if as_while:
            w.line(f"{trip} += 1")
    return names


@rules(Loop)
def _loop(op: Loop, w: Writer) -> list[str]:
    names, again = _carry(op, w), w.let("again", constant(True, bool_))
    with w.indented(f"while {again}:"):
        w.run(op.body)
        w.assign([again, *names], [w[value] for value in op.body.yielded])
    return names


@rules(ops.BlockId, ops.NumBlocks)
def _grid(op: ops.BlockId | ops.NumBlocks, w: Writer) -> str:
    text = f"tl.{'program_id' if isinstance(op, ops.BlockId) else 'num_programs'}({op.axis})"
    return text if op.result.dtype is int32 else cast(text, op.result.dtype)


@rules(ops.AwaitGrid, ops.LaunchDependents)
def _order_launches(op: Op, w: Writer) -> None:
    """These launches never overlap."""


@rules(ops.GridBarrier)
def _grid_barrier(op: ops.GridBarrier, w: Writer) -> None:
    raise refusal("a barrier over the grid")


@rules(ops.Print)
def _print(op: ops.Print, w: Writer) -> None:
    raise refusal("`print`: its own has a fixed format, with a line for each element")


@rules(ops.Assert)
def _assert(op: ops.Assert, w: Writer) -> None:
    w.line(f"tl.device_assert({w[op.condition]}, {f'{op.loc}: {op.message}' if op.loc else op.message!a})")

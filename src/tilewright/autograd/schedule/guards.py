"""Owners for contributions that happen only if the data says so, though at addresses that are known.

A kernel may return early for a short sequence, or loop over as many keys as a length in memory says. The inspector
then lists every instance that could happen, and the owner evaluates the forward kernel's tests again to skip those
that did not. The tests stay markers while the loop is optimised as straight code, and become a branch last.
"""

from tilewright.autograd.analysis.inspector import MOST_INSTANCES, Inspector, Instances
from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.ops import AddTile, ArrayView, Contribution, Guard, array_of, view_of
from tilewright.autograd.structure import Path, ancestry, defined_in, remove_ops
from tilewright.ir.arith import constant_of
from tilewright.ir.control import For, If, Yield
from tilewright.ir.nodes import Block, Op, Value, types_of
from tilewright.tile.ops import Gather


def possible_instances(site: Contribution, path: Path, inspector: Inspector) -> tuple[Instances, Path] | None:
    """Every instance of a site that can touch its array, and the steps of the path that the data decides."""
    instances, undecided = inspector.instances(()), []
    for op, region in path:
        inner = instances.entering(op, region)
        if not inner.is_exact:
            undecided.append((op, region))
            if isinstance(op, If):
                inner.is_exact = True
            elif (
                isinstance(op, For)
                and 0 < (count := _tiles_along(op, site, inspector)) * len(instances) <= MOST_INSTANCES
            ):
                inner = instances.counting(op.index, count)
            else:
                return None
        instances = inner
    return instances, tuple(undecided)


def _tiles_along(loop: For, site: Contribution, inspector: Inspector) -> int:
    """How many iterations can matter, if the loop's index counts the tiles of the site's array; else 0."""
    if not (isinstance(site, AddTile) and loop.index in site.index and constant_of(loop.step) == 1):
        return 0
    axis = site.index.index(loop.index)
    if site.steps[axis] < site.tile.shape[axis]:  # a window before the first would reach into the array
        return 0
    return -(-inspector.shape_of(array_of(site))[view_of(site).order[axis]] // site.steps[axis])


def tested_values(undecided: Path) -> list[Value]:
    return [value for op, _ in undecided for value in ((op.start, op.stop) if isinstance(op, For) else op.operands())]


def is_harmless(op: Op | None) -> bool:
    """Whether an operation may run for an instance that did not happen, on whatever its operands then hold."""
    if isinstance(op, ArrayView):
        return not op.sliced and op.item is None
    return not isinstance(op, For) and (not isinstance(op, Gather) or op.checked)


def emit_guards(emitter: Emitter, undecided: Path, twins: dict[Value, Value]) -> None:
    for op, region in undecided:
        tested = [twins.get(value, value) for value in tested_values(((op, region),))]
        if isinstance(op, For):
            emitter.emit(Guard(emitter.apply("le", tested[0], op.index)))
            emitter.emit(Guard(emitter.apply("lt", op.index, tested[1])))
        else:
            emitter.emit(Guard(tested[0] if region is op.regions()[0] else emitter.apply("not", tested[0])))


def branch_on_guards(body: Block) -> None:
    """A test that is the same for a whole list empties the loop. Any other skips one iteration."""
    loop = next((op for op in body.ops if isinstance(op, For) and any(isinstance(g, Guard) for g in op.body.ops)), None)
    conditions = [op.condition for op in loop.body.ops if isinstance(op, Guard)] if loop else []
    remove_ops(body, lambda op: isinstance(op, Guard))
    if loop is None:
        return
    inside = defined_in(loop.body)
    with inserting(body, body.ops.index(loop)) as emitter:
        for condition in conditions:
            if condition not in inside:
                loop.stop = emitter.select(condition, loop.stop, loop.start)
    if not (varying := [condition for condition in conditions if condition in inside]):
        return
    needed = ancestry(loop.body, varying)
    tests = [op for op in loop.body.ops if needed.intersection(op.results)]
    work = Block((), [op for op in loop.body.ops if op not in tests])
    emitter = Emitter(Block(loop.body.args, tests))
    happened = varying[0]
    for condition in varying[1:]:
        happened = emitter.apply("and", happened, condition)
    results = emitter.emit(If(happened, work, Block((), [Yield(loop.carried)])), *types_of(loop.carried))
    emitter.emit(Yield(results))
    loop.body = emitter.block

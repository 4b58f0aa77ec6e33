"""The order of a backward loop's body, for the fewest live tiles and the most overlap on the tensor cores.

1. The matmuls of loaded operands, which then run one behind the other.
2. Whatever needs none of their results, such as the loads of rows and the indices of a mask.
3. The arithmetic on their results that does not wait for a branch.
4. The rest.
"""

from collections.abc import Iterable

from tilewright.autograd.emitter import inserting
from tilewright.autograd.ops import Read
from tilewright.autograd.structure import ancestry, applies, free_in, has_side_effect
from tilewright.ir.arith import Elementwise, constant_of
from tilewright.ir.control import If
from tilewright.ir.nodes import Block, Op, Value, users
from tilewright.tile.ops import Access, Mma


def order_iteration(block: Block) -> None:
    matmuls = [op for op in block.ops if isinstance(op, Mma)]
    computed = _downstream(block, matmuls)
    products = [op for op in matmuls if constant_of(op.acc) == 0 and computed.isdisjoint(op.operands())]
    uses = users(block)
    reads = [op for op in block.walk() if isinstance(op, Access) and any(result in uses for result in op.results)]
    is_pinned = any(op.regions() and any(map(has_side_effect, op.walk())) for op in block.ops)
    if not products or is_pinned or not all(isinstance(op, Read) for op in reads):
        return
    branches = [op for op in block.ops if isinstance(op, If) and computed.intersection(op.results)]
    _multiply_before_branches(block, branches)
    needed = ancestry(block, [op.result for op in products])
    computed, waiting = _downstream(block, matmuls), _downstream(block, branches)
    sums = _downstream(block, [op for op in matmuls if op not in products])

    def rank(op: Op) -> int:
        if has_side_effect(op) or not op.results or (waiting | sums).intersection(op.results):
            return 4
        if needed.intersection(op.results):
            return 1
        return 3 if computed.intersection(op.results) else 2

    block.ops.sort(key=rank)


def _downstream(block: Block, ops: Iterable[Op]) -> set[Value]:
    """The results of these operations, and of the block's later ones that are computed from them."""
    reached = {result for op in ops for result in op.results}
    for op in block.ops:
        if not reached.isdisjoint((*op.operands(), *free_in(*op.regions()))):
            reached.update(op.results)
    return reached


def _multiply_before_branches(block: Block, branches: list[If]) -> None:
    """Turns `(a * late) * b` into `(a * b) * late`, so that one tile lives across the branch and not two.

    With a soft cap, `a` is the weights' gradient, `b` the slope of the tanh, and `late` the masked weights.
    """
    for op in [op for op in block.ops if isinstance(op, Elementwise) and op.function == "mul" and branches]:
        late, uses = _downstream(block, branches), users(block)
        for inner, b in (op.args, op.args[::-1]):
            pair = sorted(applies(inner, "mul"), key=late.__contains__)
            if b not in late and [each in late for each in pair] == [False, True] and len(uses[inner]) == 1:
                with inserting(block, block.ops.index(op)) as emitter:
                    op.args = emitter.apply("mul", pair[0], b), pair[1]
                break

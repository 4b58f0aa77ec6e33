"""Computing each value once."""

from collections.abc import Container, Hashable

from tilewright.ir.arith import FUNCTIONS, Constant, Elementwise
from tilewright.ir.nodes import Block, Effect, Op, Value, Values


def merge_common(block: Block, constant_reads: Container[Op] = ()) -> None:
    """Replaces each effect-free operation without regions by an equal one that dominates it.

    The `constant_reads` are of memory that does not change, and so count as free of effects.
    """
    known: dict[Hashable, Values] = {}
    replaced: dict[Value, Value] = {}

    def visit(block: Block) -> None:
        outer, kept = len(known), []
        for op in block.ops:
            op.substitute(replaced)
            if op.region_fields:
                for region in op.regions():
                    visit(region)
            elif op.results and (op.effect is Effect.NONE or op in constant_reads):
                earlier = known.setdefault(_identity(op), op.results)
                if earlier is not op.results:
                    replaced.update(zip(op.results, earlier))
                    continue
            kept.append(op)
        block.ops = kept
        while len(known) > outer:
            known.popitem()

    visit(block)


def _identity(op: Op) -> Hashable:
    type_ = op.results[0].type
    if isinstance(op, Constant):
        return type_, repr(op.value)  # 0.0 and -0.0 differ, and a NaN equals itself
    if isinstance(op, Elementwise) and FUNCTIONS[op.function].commutative:
        return type_, op.function, frozenset(op.args), op.rounding, op.flush
    return type_, type(op), *[getattr(op, name) for name in op.operand_fields + op.attribute_fields]

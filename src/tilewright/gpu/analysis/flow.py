"""A forward data-flow analysis over structured control flow."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from tilewright.gpu.config import Schedule
from tilewright.gpu.ir import ops as g
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Block, Op

Fact = TypeVar("Fact", bound=Hashable)


class ForwardFlow(Generic[Fact]):
    """Finds the facts that may hold before each operation. Where paths meet, it takes the union.

    A subclass says in `step` what an operation does to them. That runs at least once for each operation, and in the
    end with all the facts that can reach it.
    """

    def __init__(self) -> None:
        # An inner loop resumes from the facts of its last visit, which keeps the work polynomial in the depth.
        self._at_head: dict[Op, frozenset[Fact]] = {}

    def step(self, op: Op, facts: frozenset[Fact]) -> frozenset[Fact]:
        raise NotImplementedError

    def outlives_block(self, fact: Fact) -> bool:
        """Whether a fact matters to the next of the grid's blocks that a persistent one runs."""
        return True

    def run(self, block: Block, facts: frozenset[Fact] = frozenset()) -> frozenset[Fact]:
        """The facts at the end of `block`. `step` may insert operations before the one that it is given."""
        for op in list(block.ops):
            if isinstance(op, If):
                facts = self.run(op.then, facts) | self.run(op.otherwise, facts)
            elif isinstance(op, g.ForEachBlock) and op.schedule is not Schedule.PERSISTENT:
                facts = self.run(op.body, facts)
            elif isinstance(op, For | Loop | g.ForEachBlock):
                facts = self._iterate(op, facts)
            else:
                facts = self.step(op, facts)
        return facts

    def _iterate(self, loop: For | Loop | g.ForEachBlock, entering: frozenset[Fact]) -> frozenset[Fact]:
        head = entering | self._at_head.get(loop, frozenset())
        while True:
            leaving = self.run(loop.body, head)
            if isinstance(loop, g.ForEachBlock):
                leaving = frozenset(filter(self.outlives_block, leaving))
            if leaving <= head:
                self._at_head[loop] = head
                return leaving if isinstance(loop, Loop) else head
            head |= leaving

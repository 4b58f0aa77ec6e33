"""Inserting operations into a block that is already built."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Op


@contextmanager
def _splicing(block: Block, op: Op, start: int, stop: int) -> Iterator[Builder]:
    b = Builder(Block())
    b.loc = op.loc
    yield b
    position = block.ops.index(op)
    block.ops[position + start : position + stop] = b.block.ops


def before(block: Block, op: Op) -> AbstractContextManager[Builder]:
    """A builder whose operations go before `op`, and have its location."""
    return _splicing(block, op, 0, 0)


def after(block: Block, op: Op) -> AbstractContextManager[Builder]:
    return _splicing(block, op, 1, 1)


def instead_of(block: Block, op: Op) -> AbstractContextManager[Builder]:
    return _splicing(block, op, 0, 1)

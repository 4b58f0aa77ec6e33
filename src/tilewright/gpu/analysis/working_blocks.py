"""The working block of a loop: its body, or the one branch in it that does all of the work.

`while`, `break`, `continue` and `if` put a loop's matmuls under branches, whose other arms only hand its tiles on:

    loop (%k, %acc) {
      %again = %k < %steps
      %next = if %again {
        ...                       # the working block
        yield [%sum]
      } else {
        yield [%acc]
      }
      yield [%again, ..., %next]
    }

If all else in the loop is about numbers, then whatever one run of the working block leaves under way, such as a wgmma
or a turn at the tensor cores, can pass to the next run untouched.
"""

from dataclasses import dataclass

from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.types import is_tile
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Effect, Op, Value


@dataclass(frozen=True)
class WorkingBlock:
    loop: For | Loop
    branches: tuple[tuple[If, Block], ...]
    """From the outermost, each with its arm that leads to the work."""

    @property
    def block(self) -> Block:
        return self.branches[-1][1] if self.branches else self.loop.body

    @property
    def rest(self) -> list[Op]:
        """The loop's operations outside the working block."""
        inside = set(self.block.walk())
        return [op for op in self.loop.body.walk() if op not in inside]

    def update_of(self, carried: Value) -> Value | None:
        """What the working block yields for `carried`, if an iteration that skips the block leaves that as it is."""
        value, block = self.loop.updated[self.loop.carried.index(carried)], self.loop.body
        for branch, arm in self.branches:
            if value not in branch.results or block.yielded.count(value) > 1:
                return None
            position = branch.results.index(value)
            if other_arm(branch, arm).yielded[position] is not carried:
                return None
            value, block = arm.yielded[position], arm
        copies = sum(op.values.count(carried) for op in self.rest if isinstance(op, Yield))
        return value if copies == len(self.branches) else None


def working_block(loop: For | Loop) -> WorkingBlock:
    branches: list[tuple[If, Block]] = []
    block = loop.body
    while len(work := list(filter(works, block.ops))) == 1 and isinstance(branch := work[0], If):
        arms = [arm for arm in branch.regions() if any(map(works, arm.ops))]
        if len(arms) != 1:
            break
        branches.append((branch, block := arms[0]))
    return WorkingBlock(loop, tuple(branches))


def other_arm(branch: If, arm: Block) -> Block:
    return branch.otherwise if arm is branch.then else branch.then


def works(op: Op) -> bool:
    """Whether it does more than compute and load numbers, with the barriers that this takes, or hand values on."""

    def is_about_numbers(inner: Op) -> bool:
        if isinstance(inner, If | Yield | g.Barrier):
            return inner is op or not any(map(is_tile, inner.operands()))
        is_quiet = inner.effect is Effect.NONE or (isinstance(inner, g.Load) and not inner.order.acquires)
        is_solitary = not isinstance(inner, g.UsesScratch | For)
        return is_quiet and is_solitary and not any(map(is_tile, (*inner.operands(), *inner.results)))

    return not all(map(is_about_numbers, op.walk()))

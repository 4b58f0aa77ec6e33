"""Puts the operations of a block into levels, so that the consumers of one level can share a loop over strips.

The short operations of level n run first, in their old order; then comes loop n. Each operation gets the lowest level
that three rules allow:

- It follows what it uses. A reduction's result exists only after its loop.
- Effects keep their order. Two writes share a loop only if they are in step.
- Whatever may change the memory that a long tile was loaded from waits for the last reload.

The last rule holds the store of `x += y; x / sum(x)` back until the second loop. Where the rules form a cycle, as
when a row is overwritten by its own reverse, there are no levels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, product

from tilewright.gpu.analysis.program import acquires, inputs, releases
from tilewright.gpu.analysis.strips import NoStrips, Strips, reads
from tilewright.ir.control import If
from tilewright.ir.nodes import Op
from tilewright.tile import ops
from tilewright.tile.aliasing import writes

Rule = tuple[Op, Op, bool]
"""The second operation's level is at least the first one's, and if the flag is set, higher."""


@dataclass
class Level:
    short: list[Op] = field(default_factory=list)
    """What runs before the loop. The producers among them are left for `remove_dead`."""
    consumers: list[Op] = field(default_factory=list)


def levels(strips: Strips, operations: list[Op]) -> list[Level]:
    rules = [*_uses(strips, operations), *_effects(strips, operations), *_reloads(strips, operations)]
    numbers = dict.fromkeys(operations, 0)
    highest = sum(is_higher for *_, is_higher in rules)
    while broken := [rule for rule in rules if numbers[rule[1]] < numbers[rule[0]] + rule[2]]:
        for earlier, later, is_higher in broken:
            numbers[later] = max(numbers[later], numbers[earlier] + is_higher)
        if max(numbers.values()) > highest:
            raise NoStrips("memory that a long tile comes from may change before its last strip is loaded again")
    found = [Level() for _ in range(max(numbers.values()) + 1)]
    for op, number in numbers.items():
        (found[number].consumers if strips.consumes(op) else found[number].short).append(op)
    return found


def overwritten(strips: Strips, consumers: list[Op]) -> list[tuple[ops.Load, ops.Store]]:
    """The loads of a loop that a store of the same loop may overtake, unless it runs in the right direction."""
    loads = [load for op in strips.producers(consumers) for load in reads(op) if isinstance(load, ops.Load)]
    stores = [op for op in consumers if isinstance(op, ops.Store)]
    pairs = (pair for pair in product(loads, stores) if strips.aliasing.may_overlap(*pair))
    return [pair for pair in pairs if not strips.are_in_step(*pair)]


def _uses(strips: Strips, operations: list[Op]) -> Iterator[Rule]:
    here = set(operations)
    for op in operations:
        yield from ((value.op, op, strips.consumes(value.op)) for value in inputs(op) if value.op and value.op in here)


def _effects(strips: Strips, operations: list[Op]) -> Iterator[Rule]:
    acts = {op: inner for op in operations if (inner := [each for each in op.walk() if each.effect])}
    for earlier, later in combinations(acts, 2):
        if any(strips.aliasing.must_follow(*pair) for pair in product(acts[later], acts[earlier])):
            may_share_loop = strips.consumes(later) and strips.are_in_step(earlier, later)
            yield earlier, later, strips.consumes(earlier) and not may_share_loop


def _reloads(strips: Strips, operations: list[Op]) -> Iterator[Rule]:
    """A reader is a consumer, or control flow that holds one. Within a branch, its own levels see to its writes."""
    position = {op: number for number, op in enumerate(operations)}
    for reader in (op for op in operations if any(map(strips.consumes, op.walk()))):
        for producer in strips.producers([reader]):
            for load, writer in product(reads(producer), operations[position[producer] + 1 :]):
                if not any(_may_change(strips, each, load) for each in writer.walk()):
                    continue
                if strips.consumes(reader):
                    is_safe = strips.are_in_step(load, writer) or (load is producer and strips.are_runs(load, writer))
                    yield reader, writer, not (is_safe and strips.consumes(writer))
                elif not (writer is reader and isinstance(reader, If)):
                    yield reader, writer, not strips.consumes(writer) and position[writer] <= position[reader]


def _may_change(strips: Strips, op: Op, load: ops.Access) -> bool:
    """By writing, or by synchronising with another block that then may."""
    if not isinstance(op, ops.Access):
        return writes(op)
    return acquires(op) or releases(op) or (writes(op) and strips.aliasing.may_overlap(op, load))

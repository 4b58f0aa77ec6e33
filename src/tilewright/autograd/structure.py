"""Questions about the nesting of a program, and small edits to it."""

import keyword
import re
from collections.abc import Callable, Iterable, Iterator

from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.location import Location
from tilewright.ir.arith import Elementwise
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.flow import deciders, joins
from tilewright.ir.nodes import Block, Effect, Op, Value, Values

Path = tuple[tuple[Op, Block], ...]
"""The operations around a place, outermost first, each with the region that leads there."""


class NotDifferentiableError(TileUnsupportedFeatureError):
    """No gradient can be derived for this line of the kernel. The message says what to write instead."""


def refusal(cause: str, way_out: str, loc: Location | None) -> NotDifferentiableError:
    return NotDifferentiableError(f"Cannot differentiate {cause}; {way_out}", loc)


class Names:
    """Hands out Python identifiers, each only once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {"ct", "ZERO", "device", "math", "torch", "range", "len", "min", "max", *taken}

    def fresh(self, wish: str) -> str:
        stem = re.sub(r"\W+", "_", wish).strip("_") or "value"
        name, count = stem, 1
        while name in self.taken or keyword.iskeyword(name):
            count += 1
            name = f"{stem}_{count}"
        self.taken.add(name)
        return name


def blocks_of(block: Block) -> Iterator[Block]:
    """A block, and every region inside it."""
    yield block
    for op in block.walk():
        yield from op.regions()


def paths_in(block: Block, around: Path = ()) -> dict[Op, Path]:
    """The path of every operation, in program order."""
    paths: dict[Op, Path] = {}
    for op in block.ops:
        paths[op] = around
        for region in op.regions():
            paths |= paths_in(region, (*around, (op, region)))
    return paths


def homes_in(block: Block) -> dict[Op, Block]:
    """The block that holds each operation."""
    return {op: inner for inner in blocks_of(block) for op in inner.ops}


def loops_on(path: Path) -> list[For | Loop]:
    return [op for op, _ in path if isinstance(op, For | Loop)]


def defined_in(block: Block) -> set[Value]:
    arguments = {argument for inner in blocks_of(block) for argument in inner.args}
    return arguments | {result for op in block.walk() for result in op.results}


def free_in(*blocks: Block) -> list[Value]:
    """The values that these blocks use but do not define, in order of use."""
    defined = set().union(*map(defined_in, blocks))
    used = (operand for block in blocks for op in block.walk() for operand in op.operands())
    return list(dict.fromkeys(value for value in used if value not in defined))


def ancestry(block: Block, values: Iterable[Value], stops_at: type[Op] | tuple[()] = ()) -> set[Value]:
    """These values and all that they are computed from, through control flow too, but not through `stops_at`."""
    sources: dict[Value, Values] = {}
    for op in block.walk():
        if isinstance(op, If | For | Loop):
            sources |= {joined: (*parts, *deciders(op)) for joined, parts in joins(op)}
            if isinstance(op, For):
                sources[op.index] = (op.start, op.step)
        elif not isinstance(op, stops_at):
            sources |= dict.fromkeys(op.results, (*op.operands(), *free_in(*op.regions())))
    return closure(values, lambda value: sources.get(value, ()))


def closure(seeds: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    """All that can be reached from the seeds."""
    reached: set[Value] = set()
    pending = list(seeds)
    while pending:
        value = pending.pop()
        if value not in reached:
            reached.add(value)
            pending += neighbours(value)
    return reached


def applies(value: Value, *functions: str) -> Values:
    """The operands, if `value` is the result of one of these elementwise functions; else none."""
    return value.op.args if isinstance(value.op, Elementwise) and value.op.function in functions else ()


def has_side_effect(op: Op) -> bool:
    return not op.region_fields and bool(op.effect & (Effect.WRITE | Effect.OTHER))


def remove_ops(block: Block, unwanted: Callable[[Op], bool]) -> None:
    for inner in list(blocks_of(block)):
        inner.ops = [op for op in inner.ops if not unwanted(op)]


def substitute(ops: Iterable[Op], mapping: dict[Value, Value]) -> None:
    """Replaces operands in these operations and in their regions."""
    for op in ops:
        for inner in op.walk():
            inner.substitute(mapping)


def set_yielded(block: Block, values: Iterable[Value]) -> None:
    last = block.ops[-1]
    assert isinstance(last, Yield)
    last.values = tuple(values)

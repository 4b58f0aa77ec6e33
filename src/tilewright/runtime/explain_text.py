"""The sections of the report that an `Explanation` prints as."""

import linecache
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tilewright.core.location import Location
from tilewright.core.signature import ConstantSpec, Spec, TupleSpec
from tilewright.runtime import specialise
from tilewright.runtime.arguments import Binding
from tilewright.runtime.buffers import Buffer
from tilewright.runtime.specialise import VECTOR_BYTES
from tilewright.thread.kernel import Decision

if TYPE_CHECKING:
    from tilewright.gpu.estimate.advice import Advice
    from tilewright.gpu.estimate.report import Contents, Estimate
    from tilewright.gpu.estimate.residency import Occupant

_INDENT = " " * 6
_NOTABLE = 0.05
"""A line's cost is shown if it is at least this share of the launch's time."""
_MOST_LISTED = 5


def section(heading: str, lines: Sequence[str]) -> list[str]:
    return [f"\n{heading}", *(f"  {line}" for line in lines)] if lines else []


# ---- The arguments


def arrays(binding: Binding) -> Iterator[str]:
    """The arrays, with the facts about them that can stand in the way of wide accesses and of TMA."""
    width = max((len(argument.name) for argument in binding.arguments if argument.buffers), default=0)
    groups = specialise.alias_groups([argument.buffers for argument in binding.arguments])
    for argument, group in zip(binding.arguments, groups):
        if argument.buffers:
            first = argument.buffers[0]
            count = f"{len(argument.buffers)} arrays such as " * isinstance(argument.value, list)
            facts = dict.fromkeys(fact for buffer in argument.buffers for fact in _hindrances(buffer))
            others = [each.name for each, g in zip(binding.arguments, groups) if g == group and each is not argument]
            overlaps = [f"overlaps {', '.join(others) or 'itself'}"] * (group is not None)
            heading = f"{argument.name:{width}}  {count}{first.dtype}{list(first.shape)}"
            yield "; ".join([heading, *facts, *overlaps])


def _hindrances(array: Buffer) -> Iterator[str]:
    if offset := array.address % VECTOR_BYTES:
        yield f"starts {offset} bytes past a multiple of {VECTOR_BYTES}"
    if array.strides and 1 not in array.strides:
        yield "no axis is contiguous"
        return
    for axis, stride in enumerate(array.strides):
        if stride != 1 and (distance := stride * array.dtype.bytes) % VECTOR_BYTES:
            what = "rows" if axis == len(array.shape) - 2 else f"steps along axis {axis}"
            yield f"{what} are {distance} bytes apart, not a multiple of {VECTOR_BYTES}"
    if specialise.is_huge(array):
        yield "needs 64-bit offsets"


def constants(names: Sequence[str], specs: Sequence[Spec]) -> Iterator[str]:
    """The arguments that are compiled in."""
    for name, spec in zip(names, specs):
        if isinstance(spec, ConstantSpec):
            yield f"{name}={getattr(spec.value, '__name__', None) or repr(spec.value)}"
        elif isinstance(spec, TupleSpec):
            yield from constants([f"{name}[{number}]" for number in range(len(spec.items))], spec.items)


# ---- Resources


def contents(held: "Contents", spilling: Mapping[tuple[str, int], int]) -> list[str]:
    def listed(occupants: Sequence["Occupant"]) -> list[str]:
        return [f"{each.size:>7,}  {each.what}{_at(each.loc, ', from ')}" for each in occupants[:_MOST_LISTED]]

    registers = listed(held.registers)
    for (file, line), count in sorted(spilling.items(), key=lambda item: -item[1])[:_MOST_LISTED]:
        registers.append(f"line {line} spills, in {count} instructions: {linecache.getline(file, line).strip()}")
    return [
        *section(f"A thread's registers, where they are fullest{_at(held.fullest_at, ': ')}", registers),
        *section("Shared memory, in bytes", listed(held.shared)),
    ]


def _at(loc: Location | None, before: str = "") -> str:
    """The kernel's own line, and that of the helper within it."""
    if loc is None:
        return ""
    outermost = next(loc.chain())
    inner = "" if loc is outermost else f" (in {loc.function or os.path.basename(loc.file)}, line {loc.line})"
    return f"{before}line {outermost.line}{inner}"


# ---- The estimate


def costs(estimate: "Estimate") -> list[Decision]:
    """What the dearer lines keep busy, to stand among the decisions."""
    found = []
    for line in estimate.lines:
        notable = [name for name, time in line.busy.items() if time >= _NOTABLE * estimate.microseconds]
        if notable:
            times = (f"{name} {line.busy[name]:.1f} us" for name in sorted(notable, key=lambda name: -line.busy[name]))
            found.append(Decision(line.loc, f"costs: {', '.join(times)}"))
    return found


def times(estimate: "Estimate") -> list[str]:
    """A table with a column for each loop, and a row for each resource."""
    loops = sorted(estimate.loops, key=lambda loop: -max(loop.busy.values()))[: _MOST_LISTED - 1]
    columns = [["microseconds", *estimate.busy, "iterations", "bound"]]
    columns += [["in all", *(f"{time:.1f}" for time in estimate.busy.values()), "", estimate.bound]]
    for loop in loops if len(loops) > 1 else ():
        heading = f"loop at {loop.loc.line}" if loop.loc else "outside loops"
        iterations = f"{loop.iterations:.4g}" if loop.loc else ""
        columns += [[heading, *(f"{time:.1f}" for time in loop.busy.values()), iterations, loop.bound]]
    widths = [max(map(len, column)) for column in columns]
    rows = [
        "   ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in zip(*columns)
        if any(cells)
    ]
    waves = (
        f"{estimate.blocks:,} blocks, {estimate.blocks_per_multiprocessor} at a time on each of "
        f"{estimate.multiprocessors} multiprocessors: {estimate.waves:.2f} waves"
    )
    heading = f"Estimate for the {estimate.card}: {estimate.microseconds:.1f} us, bound by {estimate.bound}"
    return section(heading, [waves, *rows, *(f"assumed: {line}" for line in remarks(estimate.assumptions))])


def remarks(found: Sequence["Advice"]) -> list[str]:
    return [f"{_at(each.loc)}: {each.text}" if each.loc else each.text for each in found]


# ---- The compiler's decisions


def by_line(decisions: Sequence[Decision]) -> Iterator[str]:
    """The decisions under their source lines, and a helper's lines under the line that calls it."""
    texts: dict[tuple[tuple[str, int], ...], dict[str, None]] = {}
    for decision in decisions:
        chain = tuple((place.file, place.line) for place in decision.loc.chain()) if decision.loc else ()
        texts.setdefault(chain, {})[decision.text] = None
    shown: set[tuple] = set()
    for chain, found in sorted(texts.items()):
        if (heading := (chain[0][0] if chain else "The whole kernel",)) not in shown:
            shown.add(heading)
            yield f"\n{heading[0]}"
        for depth, (file, line) in enumerate(chain):
            if chain[: depth + 1] not in shown:
                shown.add(chain[: depth + 1])
                place = str(line) if file == chain[0][0] else f"{os.path.basename(file)}:{line}"
                yield f"{_INDENT * depth}{place:>5} | {linecache.getline(file, line).strip()}"
        yield from (f"{_INDENT * max(len(chain), 1)}- {text}" for text in found)

"""Making a failing kernel small, by edits that keep it valid and exact."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzz.arrays import Array
from fuzz.program import Body, Program, Statement, names_in


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    """Applies each edit after which the kernel still fails, until none is left."""
    tried, start = {str(program)}, 0
    while True:
        candidates = list(_simpler(program))
        for number in [*range(start, len(candidates)), *range(min(start, len(candidates)))]:
            if (text := str(candidates[number])) not in tried:
                tried.add(text)
                if fails(candidates[number]):
                    program, start = candidates[number], number
                    break
        else:
            return program


def _simpler(program: Program) -> Iterator[Program]:
    statements = program.statements()

    def edited(target: Statement, *replacement: Statement) -> Program:
        return replace(program, body=_without_orphans(_replaced(program.body, target, replacement), program))

    for position, statement in enumerate(program.body[:-1]):
        probe = (Statement(statement.probe),) if statement.probe else ()
        yield replace(program, body=program.body[: position + 1] + probe)
    for statement in reversed(statements):
        yield edited(statement)
    for statement in statements:
        if statement.body or statement.otherwise:
            index = re.match(r"for (\w+)|(\w+) = 0\n", statement.text)
            binding = (Statement(f"{(name := index[1] or index[2])} = ct.int32(0)", name),) if index else ()
            yield edited(statement, *binding, *statement.body)
            yield edited(statement, *statement.otherwise)
        if len(names_in(statement.text) & {each.defines for each in statements}) > 1:
            yield from (edited(statement, replace(statement, text=text, simpler=())) for text in statement.simpler)
        if (copy := re.fullmatch(r"(v\d+) = (v\d+)", statement.text)) and not _reassigns(statements, {*copy.groups()}):
            yield replace(program, body=_renamed(_replaced(program.body, statement, ()), copy[1], copy[2]))
        if (plain := re.sub(r", (latency=\d+|allow_tma=False)", "", statement.text)) != statement.text:
            yield edited(statement, replace(statement, text=plain))

    yield replace(program, hints="")
    yield replace(program, annotations={})
    yield replace(program, launches=1, dependent=False, waits=False)
    yield replace(program, dependent=False, waits=False)
    yield replace(program, grid=(1,))
    if program.blocks:
        yield replace(program, grid=(program.blocks,), blocks=None)
    arrays = {name: it for name, it in program.used_arguments().items() if isinstance(it, Array)}
    for name, array in arrays.items():
        if sum(other.buffer == array.buffer for other in arrays.values()) == 1:
            dense = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(len(array.shape)))
            yield replace(program, arguments=program.arguments | {name: replace(array, strides=dense, offset=0)})


def _reassigns(statements: list[Statement], names: set[str]) -> bool:
    assigned = (re.findall(r"(?m)^ *([\w, ]+) \+?= ", it.text) for it in statements if it.defines not in names)
    return any(names_in(" ".join(targets)) & names for targets in assigned)


def _renamed(body: Body, old: str, new: str) -> Body:
    def line(text: str) -> str:
        return re.sub(rf"\b{old}\b", new, text)

    def within(it: Statement) -> Statement:
        suites = _renamed(it.body, old, new), _renamed(it.otherwise, old, new)
        return Statement(line(it.text), it.defines, *suites, tuple(map(line, it.simpler)), line(it.probe))

    return tuple(map(within, body))


def _replaced(body: Body, target: Statement, replacement: Body) -> Body:
    def within(it: Statement) -> Statement:
        return replace(
            it,
            body=_replaced(it.body, target, replacement),
            otherwise=_replaced(it.otherwise, target, replacement),
        )

    return tuple(new for it in body for new in (replacement if it is target else [within(it)]))


def _without_orphans(body: Body, original: Program) -> Body:
    """`body` less the statements that use a variable which it no longer defines."""
    lost = {it.defines for it in original.statements()} - {inner.defines for it in body for inner in it.walk()}

    def kept(body: Body) -> Iterator[Statement]:
        for it in body:
            if names_in(it.text) & lost:
                lost.update(inner.defines for inner in it.walk())
            else:
                yield replace(it, body=tuple(kept(it.body)), otherwise=tuple(kept(it.otherwise)))

    return tuple(kept(body))

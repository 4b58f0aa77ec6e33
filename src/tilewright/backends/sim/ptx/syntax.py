"""Reading PTX: instructions in their scopes, basic blocks, and a module's functions and data."""

import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*\.(?:loc|file)\b[^\n]*", re.S | re.M)
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$%]+)\s*:(?!:)|(?P<text>[^;]*);)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s][^,]*")
_FUNCTION = re.compile(r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?[^{;]*\{")
_DECLARATION = re.compile(
    r"(?P<extern>\.extern\s+)?\.(?P<space>reg|param|local|shared|global|const)\s*(?:\.align\s+(?P<alignment>\d+)\s*)?"
    r"\.(?P<type>\w+)\s+(?P<names>[^=;]+?)\s*(?:=(?P<values>[^;]*))?$"
)


class Unsupported(Exception):
    """PTX that the simulator does not model."""


@dataclass(eq=False)
class Declared:
    """A register, a family of them such as `%r<9>`, a parameter, or memory."""

    space: str
    type: str
    count: int | None = 1
    alignment: int = 1
    values: tuple[str, ...] = ()

    @property
    def bits(self) -> int:
        digits = re.fullmatch(r"[a-z]+(\d+)(x2)?", self.type)
        return int(digits[1]) * (2 if digits[2] else 1) if digits else 1


Scope = ChainMap[str, Any]
"""What each name stands for: something Declared, or the number of the basic block that a label starts."""


@dataclass
class Instruction:
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def modifiers(self) -> list[str]:
        return self.opcode.split(".")[1:]


@dataclass
class Function:
    parameters: list[Declared]
    """Those that are returned come first."""
    blocks: list[list[Instruction]] = field(default_factory=lambda: [[]])

    def successors(self, number: int) -> list[int]:
        """Where a jump goes, then where the block falls through to. Past the last block, the function is over."""
        last = self.blocks[number][-1] if self.blocks[number] else None
        if last is None or last.name not in ("bra", "ret"):
            return [number + 1]
        target = len(self.blocks) if last.name == "ret" else last.scope.get(last.operands[0])
        if not isinstance(target, int):
            raise Unsupported(f"there is no label {last.operands[0]}")
        return [target, number + 1] if last.guard else [target]


def items(group: str) -> list[str]:
    """The operands in braces or parentheses."""
    return [item.strip() for item in group.strip()[1:-1].split(",") if item.strip()]


def declare(text: str, scope: Scope) -> Iterator[Declared]:
    if match := _DECLARATION.search(text):
        values = tuple(re.findall(r"[^{},\s]+", match["values"] or ""))
        for item in match["names"].split(","):
            name, is_array, length = item.strip().rstrip("]").partition("[")
            count = None if match["extern"] else int(length) if is_array and length.isdigit() else 1
            declared = Declared(match["space"], match["type"], count, int(match["alignment"] or 1), values)
            scope[re.sub(r"<\d+>", "<>", name)] = declared
            yield declared


def parse_body(text: str, scope: Scope, parameters: list[Declared], start: int = 0) -> Function:
    """The statements from `start`, up to the brace that closes them or the end of the text."""
    function, depth = Function(parameters), 0
    while depth >= 0 and (match := _STATEMENT.match(text, start)):
        start, statement = match.end(), (match["text"] or "").strip()
        if match["brace"]:
            scope, depth = (scope.new_child(), depth + 1) if match["brace"] == "{" else (scope.parents, depth - 1)
        elif match["label"]:
            scope[match["label"]] = len(function.blocks)
            function.blocks.append([])
        elif statement.startswith("."):
            list(declare(statement, scope))
        elif parts := _INSTRUCTION.fullmatch(statement):
            operands = [re.sub(r"\s+", "", operand) for operand in _OPERAND.findall(parts[3])]
            function.blocks[-1].append(Instruction(parts[1] and parts[1].replace(" ", ""), parts[2], operands, scope))
            if function.blocks[-1][-1].name in ("bra", "ret"):
                function.blocks.append([])
    if depth >= 0 and (rest := text[start:].strip()):
        raise Unsupported(f"`{rest}` lacks its semicolon")
    return function


def without_comments(text: str) -> str:
    return _COMMENT.sub("", text)


def parse_module(text: str) -> dict[str, Function]:
    text, outermost, functions = without_comments(text), Scope(), {}
    for line in re.findall(r"(?m)^(?:\.\w+\s+)?\.(?:global|const|shared)\b[^;]*", text):
        list(declare(line, outermost))
    for match in _FUNCTION.finditer(text):
        scope, listed = outermost.new_child(), f"{match[1] or ''},{match[3] or ''}".split(",")
        parameters = [declared for each in listed for declared in declare(each.strip(), scope)]
        functions[match[2]] = parse_body(text, scope, parameters, match.end())
    return functions

"""The text form of both IRs, derived from the declarations of their operations. See docs/ir.md."""

import dataclasses
import enum
import functools
import json
import re
from typing import Any

from tilewright.core.dtypes import DType
from tilewright.core.location import Location
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Op, Value, Values

VERSION = 1
KEYWORDS = {"none": None, "true": True, "false": False}
_BARE = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")


@functools.cache
def defaults(cls: type) -> dict[str, Any]:
    """The default of each field of a dataclass that has one."""
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(cls)
        if field.default is not dataclasses.MISSING or callable(field.default_factory)
    }


@functools.cache
def unlabelled(cls: type) -> tuple[str, ...]:
    """The fields that are written without their name: the first if it has no default, and operands."""
    names = [field.name for field in dataclasses.fields(cls) if field.type is not Block]
    operands = getattr(cls, "operand_fields", ())
    return tuple(
        name
        for name in names
        if (name in operands and name not in defaults(cls))
        or (name == names[0] and (name in operands or name not in defaults(cls)))
    )


def stated(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    cls: type = type(record)
    usual = defaults(cls)
    held = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {name: value for name, value in held.items() if name not in usual or value != usual[name]}


class Printer:
    """Names each value when it first meets it, so it prints invalid IR too."""

    def __init__(self, locations: bool = False) -> None:
        self.locations = locations
        self.lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._counts: dict[str, int] = {}

    def name(self, value: Value) -> str:
        if value not in self._names:
            hint = "_".join(re.findall(r"[A-Za-z0-9_]+", value.name)).lstrip("0123456789")
            count = self._counts[hint] = self._counts.get(hint, -1) + 1
            self._names[value] = f"%{hint}.{count}" if hint and count else f"%{hint or count}"
        return self._names[value]

    def literal(self, held: Any) -> str:
        match held:
            case Value():
                return self.name(held)
            case None | bool():
                return str(held).lower()
            case str():
                return held if _BARE.fullmatch(held) and held not in KEYWORDS else json.dumps(held)
            case enum.Enum():
                return self.literal(held.value)
            case DType():
                return held.short
            case tuple() | list():
                return f"[{', '.join(map(self.literal, held))}]"
            case _ if dataclasses.is_dataclass(held):
                return f"{type(held).__name__}({' '.join(self.fields(held))})"
        return str(held)

    def fields(self, record: Any) -> list[str]:
        cls: type = type(record)
        bare = unlabelled(cls)
        return [
            self.literal(held) if name in bare else f"{name}={self.literal(held)}"
            for name, held in stated(record).items()
            if not isinstance(held, Block)
        ]

    def definitions(self, values: Values) -> str:
        return ", ".join(f"{self.name(value)}: {value.type}" for value in values)

    def place(self, loc: Location | None) -> list[str]:
        """The location, then each of its callers."""
        if loc is None or not self.locations:
            return []
        span = f"@{json.dumps(loc.file)}:{loc.line}:{loc.column}:{loc.end_column}"
        return [span + (f":{self.literal(loc.function)}" if loc.function else ""), *self.place(loc.caller)]

    def heading(self, op: Op) -> str:
        """An operation without its regions."""
        results = [self.definitions(op.results), "="] if op.results else []
        return " ".join([*results, op.mnemonic, *self.fields(op), *self.place(op.loc)])

    def op(self, op: Op, indent: str = "") -> None:
        self.lines.append(indent + self.heading(op))
        for position, region in enumerate(op.regions()):
            if position:
                self.lines[-1] += " else"
            self.region(region, indent)

    def region(self, block: Block, indent: str = "") -> None:
        """Continues the last line. A final yield of nothing is left out."""
        self.lines[-1] += f" ({self.definitions(block.args)}) {{" if block.args else " {"
        for op in block.ops:
            if not (op is block.ops[-1] and isinstance(op, Yield) and not op.values):
                self.op(op, indent + "  ")
        self.lines.append(indent + "}")


def format_unit(dialect: str, unit: Any, locations: bool = False) -> str:
    """A dataclass with a `body`: the header, a line for each other field, then the body."""
    printer = Printer(locations)
    lines = printer.lines
    lines.append(f"tilewright {dialect} {VERSION}")
    for name, held in stated(unit).items():
        if isinstance(held, tuple | list) and held:
            lines += [f"{name} [", *(f"  {printer.literal(item)}," for item in held), "]"]
        elif not isinstance(held, Block) and (locations or not isinstance(held, Location)):
            lines.append(f"{name} {printer.literal(held)}")
    lines.append("body")
    printer.region(unit.body)
    return "\n".join(lines) + "\n"


def format_block(block: Block, locations: bool = False) -> str:
    printer = Printer(locations)
    printer.lines.append("")
    printer.region(block)
    return "\n".join(printer.lines).lstrip()

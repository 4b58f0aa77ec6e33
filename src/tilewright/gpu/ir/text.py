"""The GPU IR as text: the tile IR's form, with more types, and with long records named once at the top.

    $mma0 = Layout([1, 2048, 8] threads=[2, 4, 256, 512, 1024])
    %acc: f32[16x256] $mma0 = ...

The form follows the compiler, and may change in any release.
"""

from collections import Counter
from typing import Any

from tilewright.core.location import Location
from tilewright.gpu.ir.attributes import Box, Footprint
from tilewright.gpu.ir.module import Module
from tilewright.gpu.ir.types import PIPE, STAGE, Addresses, Distributed, InFlight, Memory, Shared
from tilewright.ir.nodes import Block, Values
from tilewright.ir.parser import Parser, annotations_of
from tilewright.ir.printer import Printer, stated
from tilewright.ir.types import Type
from tilewright.layout.mma import MmaTiling
from tilewright.layout.registers import Layout
from tilewright.layout.shared import SharedLayout

HEADER = ("tilewright", "gpu", "1")
NAMED = {Layout: "layout", SharedLayout: "shared", MmaTiling: "tiling", Footprint: "footprint", Box: "box"}
TOKENS = {"pipe": PIPE, "stage": STAGE}
QUALIFIERS: dict[str, type[Type]] = {"in_flight": InFlight, "shared": Shared, "addresses": Addresses, "memory": Memory}


class GpuPrinter(Printer):
    def __init__(self, locations: bool = False) -> None:
        super().__init__(locations)
        self.named: dict[Any, str] = {}
        self._kinds: Counter[str] = Counter()

    def literal(self, held: Any) -> str:
        if (kind := NAMED.get(type(held))) is None:
            return super().literal(held)
        if held not in self.named:
            self.named[held] = f"${kind}{self._kinds[kind]}"
            self._kinds[kind] += 1
        return self.named[held]

    def spelled_out(self, record: Any) -> str:
        return super().literal(record)

    def definitions(self, values: Values) -> str:
        return ", ".join(f"{self.name(value)}: {self.type(value.type)}" for value in values)

    def type(self, type: Type) -> str:
        if type in TOKENS.values():
            return next(name for name, token in TOKENS.items() if token == type)
        words = [name for name, kind in QUALIFIERS.items() if isinstance(type, kind)]
        if isinstance(type, InFlight) and type.parts > 1:
            words.append(str(type.parts))
        if isinstance(type, InFlight) and type.lengths:
            words.append(self.literal(type.lengths))
        words.append(str(type))
        if layout := getattr(type, "layout", None):
            words.append(self.literal(layout))
        return " ".join(words)


def format_module(module: Module, locations: bool = False) -> str:
    printer = GpuPrinter(locations)
    printer.lines.append("body")
    printer.region(module.body)
    lines = [" ".join(HEADER)]
    for name, held in stated(module).items():
        if name == "parameters":
            lines += ["parameters [", *(f"  {printer.literal(each)}," for each in held), "]"]
        elif not isinstance(held, Block) and (locations or not isinstance(held, Location)):
            lines.append(f"{name} {printer.literal(held)}")
    lines += [f"{name} = {printer.spelled_out(record)}" for record, name in printer.named.items()]
    return "\n".join(lines + printer.lines) + "\n"


class GpuParser(Parser):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.named: dict[str, Any] = {}

    def literal(self, annotation: Any) -> Any:
        if not self.accept("$"):
            return super().literal(annotation)
        name = self.take()
        return self.named.get(name.text) or self.fail(f"${name.text} is not defined", name)

    def name_a_record(self) -> None:
        """`name = Record(...)`, after the `$`."""
        name = self.take()
        self.expect("=")
        self.named[name.text] = self.literal(Layout | SharedLayout | MmaTiling | Footprint | Box)

    def type(self) -> Type:
        if token := TOKENS.get(self.peek().text):
            self.take()
            return token
        first = self.peek()
        kind = QUALIFIERS.get(first.text)
        more: dict[str, Any] = {}
        if kind:
            self.take()
        if kind is InFlight and self.peek().kind == "number":
            more["parts"] = self.literal(int)
        if kind is InFlight and self.peek().text == "[":
            more["lengths"] = self.literal(tuple[int, ...])
        plain = super().type()
        if self.peek().text == "$":
            more["layout"] = self.literal(Any)
        elif kind is None:
            return plain
        try:
            return (kind or Distributed)(plain.dtype, plain.shape, **more)
        except TypeError:
            self.fail("this type has a layout too many or too few", first)


def parse_module(text: str, file: str = "<text>") -> Module:
    """The reverse of `format_module`. It does not verify. The name and the parameters may be left out."""
    parser = GpuParser(text, file)
    parser.skip_blank_lines()
    first = parser.peek()
    for word in HEADER:
        parser.expect(word)
    fields: dict[str, Any] = {}
    parser.skip_blank_lines()
    while not parser.accept("body"):
        if parser.accept("$"):
            parser.name_a_record()
        else:
            name = parser.field_name(Module, fields)
            fields[name] = parser.literal(annotations_of(Module)[name])
        parser.skip_blank_lines()
    fields["body"] = parser.region()
    parser.finish()
    module: Module = parser.construct(Module, {"name": "unnamed", "parameters": ()} | fields, first)
    return module

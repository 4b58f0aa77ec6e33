"""Reads what `ir.printer` writes. The annotation of each field says what may stand in it."""

import dataclasses
import enum
import functools
import json
import re
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

from tilewright.core import dtypes
from tilewright.core.errors import TileSyntaxError
from tilewright.core.location import Location
from tilewright.ir import arith  # noqa: F401 (declares operations)
from tilewright.ir.control import Yield
from tilewright.ir.nodes import OPERATIONS, Block, Op, Value
from tilewright.ir.printer import KEYWORDS, VERSION, defaults, unlabelled
from tilewright.ir.types import Handle, Type

T = TypeVar("T")

_TOKEN = re.compile(
    r"""[ \t\r]*(?:\#.*)?(?:
        (?P<value>%[\w.]+)
      | (?P<string>"(?:[^"\\\n]|\\.)*")
      | (?P<number>-?\d{1,400}(?:\.\d*)?(?:e[-+]?\d+)?|-inf)
      | (?P<word>&?\*{0,4}[A-Za-z_][\w.]*(?:\[\d{1,12}(?:x\d{1,12})*\])?)
      | (?P<mark>.|\n|\Z)
    )""",
    re.VERBOSE | re.ASCII,
)
_DEEPEST = 100
_LINE_ENDS = ("\n", "")


class Token(NamedTuple):
    kind: str
    text: str
    line: int
    column: int

    def __str__(self) -> str:
        return {"\n": "the end of the line", "": "the end of the text"}.get(self.text, f"`{self.text}`")


def _tokens(text: str) -> Iterator[Token]:
    """Lines do not end inside brackets. The last token is empty."""
    line, line_start, depth = 1, 0, 0
    for match in _TOKEN.finditer(text):
        kind = match.lastgroup or "mark"
        spelling = match[kind]
        depth += (spelling in ("(", "[")) - (spelling in (")", "]"))
        if spelling != "\n" or depth <= 0:
            yield Token(kind, spelling, line, match.start(kind) - line_start)
        if spelling == "\n":
            line, line_start = line + 1, match.end()


@functools.cache
def annotations_of(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def _describe(annotation: Any) -> str:
    if typing.get_origin(annotation):
        return "a list in brackets"
    if issubclass(annotation, enum.Enum):
        return " or ".join(member.value for member in annotation)
    return "none" if annotation is type(None) else annotation.__name__


class Parser:
    """An operation that states no location gets its own place in `file`."""

    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.tokens = list(_tokens(text))
        self.position = 0
        self.visible: dict[str, Value] = {}
        self.depth = 0

    # ---- Tokens

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[min(self.position + ahead, len(self.tokens) - 1)]

    def take(self) -> Token:
        self.position += 1
        return self.peek(-1)

    def accept(self, text: str) -> bool:
        found = self.peek().text == text
        self.position += found
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.fail(f"expected {Token('', text, 0, 0)}, found {self.peek()}")

    def skip_blank_lines(self) -> None:
        while self.accept("\n"):
            pass

    def locate(self, token: Token) -> Location:
        return Location(self.file, token.line, token.column, token.column + len(token.text))

    def fail(self, message: str, token: Token | None = None) -> NoReturn:
        raise TileSyntaxError(message, self.locate(token or self.peek()))

    def nested(self, parse: Callable[[], T]) -> T:
        self.depth += 1
        if self.depth > _DEEPEST:
            self.fail(f"the text nests more than {_DEEPEST} deep")
        parsed = parse()
        self.depth -= 1
        return parsed

    def separated(self, parse: Callable[[], T], closer: str) -> list[T]:
        items = []
        while not self.accept(closer):
            items.append(parse())
            if self.peek().text != closer:
                self.expect(",")
        return items

    # ---- Literals

    def literal(self, annotation: Any) -> Any:
        token, options = self.take(), _alternatives(annotation)
        if token.kind == "word" and token.text in KEYWORDS and type(KEYWORDS[token.text]) in options:
            return KEYWORDS[token.text]
        for option in options:
            if (parsed := self.attempt(option, token)) is not None:
                return parsed
        self.fail(f"expected {' or '.join(map(_describe, options))}, found {token}", token)

    def attempt(self, option: Any, token: Token) -> Any:
        """The literal of type `option` that starts with `token`, or None if none does."""
        if typing.get_origin(option):
            return self.sequence(option, token) if token.text == "[" else None
        if option is Value and token.kind == "value":
            return self.visible.get(token.text) or self.fail(f"{token.text} is not defined here", token)
        if option is int and re.fullmatch(r"-?[0-9]+", token.text):
            return int(token.text)
        if option is float and (token.kind == "number" or token.text in ("inf", "nan")):
            return float(token.text)
        if token.kind not in ("word", "string"):
            return None
        if option is str:
            return self.string(token)
        if option is dtypes.DType:
            return self.dtype(token.text, token)
        if issubclass(option, enum.Enum):
            return next((member for member in option if member.value == self.string(token)), None)
        if dataclasses.is_dataclass(option) and token.text == option.__name__:  # type: ignore[union-attr]
            self.expect("(")
            fields = self.nested(lambda: self.fields(option, (")",)))
            self.expect(")")
            return self.construct(option, fields, token)
        return None

    def sequence(self, annotation: Any, opener: Token) -> Any:
        items = typing.get_args(annotation)
        parsed = self.separated(lambda: self.literal(items[0]), "]")
        if len(items) > 1 and items[-1] is not ... and len(parsed) != len(items):
            self.fail(f"expected {len(items)} items, found {len(parsed)}", opener)
        return typing.get_origin(annotation)(parsed)

    def string(self, token: Token) -> str:
        try:
            return json.loads(token.text) if token.kind == "string" else token.text
        except ValueError:
            self.fail(f"{token} is not a valid string", token)

    def dtype(self, name: str, token: Token) -> dtypes.DType:
        try:
            return dtypes.named(name)
        except KeyError:
            self.fail(f"expected a type, found {token}", token)

    def fields(self, cls: Any, closers: tuple[str, ...]) -> dict[str, Any]:
        annotations = annotations_of(cls)
        found: dict[str, Any] = {}
        while (token := self.peek()).text not in (*closers, *_LINE_ENDS):
            if self.peek(1).text == "=":
                name = self.field_name(cls, found)
                self.expect("=")
            elif not (name := next((name for name in unlabelled(cls) if name not in found), "")):
                self.fail(f"expected `field=`, found {token}")
            found[name] = self.literal(annotations[name])
        return found

    def field_name(self, cls: Any, found: dict[str, Any]) -> str:
        token = self.take()
        names = [name for name, annotation in annotations_of(cls).items() if annotation is not Block]
        if token.text not in names:
            self.fail(f"expected a field of {cls.__name__} ({', '.join(names)}), found {token}", token)
        if token.text in found:
            self.fail(f"{token} is given twice", token)
        return token.text

    def construct(self, cls: Any, fields: dict[str, Any], token: Token) -> Any:
        for name in annotations_of(cls):
            if name not in fields and name not in defaults(cls):
                self.fail(f"{token} needs `{name}`", token)
        return cls(**fields)

    # ---- Operations

    def definition(self) -> tuple[Token, Value]:
        """`%name: type`"""
        label = self.take()
        if label.kind != "value":
            self.fail(f"expected a name such as %x, found {label}", label)
        self.expect(":")
        hint = label.text[1:].partition(".")[0]
        return label, Value(self.type(), name="" if hint.isdigit() else hint)

    def type(self) -> Type:
        token = self.take()
        element, _, sides = token.text.removeprefix("&").partition("[")
        kind = Handle if token.text.startswith("&") else Type
        return kind(self.dtype(element, token), tuple(map(int, re.findall(r"\d+", sides))))

    def declare(self, definitions: list[tuple[Token, Value]]) -> tuple[Value, ...]:
        for label, value in definitions:
            if self.visible.setdefault(label.text, value) is not value:
                self.fail(f"{label.text} is defined twice", label)
        return tuple(value for _, value in definitions)

    def location(self) -> Location | None:
        if not self.accept("@"):
            return None
        file, span = self.literal(str), []
        for _ in range(3):
            self.expect(":")
            span.append(self.literal(int))
        function = self.literal(str) if self.accept(":") else ""
        return Location(file, span[0], span[1], span[2], function, self.nested(self.location))

    def op(self) -> Op:
        results = self.separated(self.definition, "=") if self.peek().kind == "value" else []
        token = self.take()
        cls = OPERATIONS.get(token.text) or self.fail(f"expected an operation, found {token}", token)
        fields = self.fields(cls, ("@", "(", "{", "}"))
        loc = self.location() or self.locate(token)
        for position, name in enumerate(cls.region_fields):
            if position:
                self.expect("else")
            fields[name] = self.nested(self.region)
        op: Op = self.construct(cls, fields, token)
        op.loc, op.results = loc, self.declare(results)
        for result in op.results:
            result.op = op
        return op

    def region(self) -> Block:
        outer = len(self.visible)
        block = Block(self.declare(self.separated(self.definition, ")") if self.accept("(") else []))
        self.expect("{")
        self.skip_blank_lines()
        while not self.accept("}"):
            block.ops.append(self.op())
            if self.peek().text != "}":
                self.expect("\n")
            self.skip_blank_lines()
        if not block.ops or not isinstance(block.ops[-1], Yield):
            block.ops.append(Yield())
        while len(self.visible) > outer:
            self.visible.popitem()
        return block

    def finish(self) -> None:
        self.skip_blank_lines()
        self.expect("")


def parse_unit(dialect: str, cls: type[T], text: str, file: str) -> T:
    """The reverse of `printer.format_unit`."""
    parser = Parser(text, file)
    parser.skip_blank_lines()
    first = parser.peek()
    if not (parser.accept("tilewright") and parser.accept(dialect)):
        parser.fail(f"the text must start with `tilewright {dialect} {VERSION}`", first)
    if (version := parser.literal(int)) != VERSION:
        parser.fail(f"the text has version {version}, and this Tilewright reads version {VERSION}", first)
    fields: dict[str, Any] = {}
    parser.skip_blank_lines()
    while not parser.accept("body"):
        name = parser.field_name(cls, fields)
        fields[name] = parser.literal(annotations_of(cls)[name])  # type: ignore[arg-type]
        parser.skip_blank_lines()
    fields["body"] = parser.region()
    parser.finish()
    return parser.construct(cls, fields, first)


def parse_block(text: str, file: str = "<text>") -> Block:
    """The reverse of `printer.format_block`."""
    parser = Parser(text, file)
    parser.skip_blank_lines()
    block = parser.region()
    parser.finish()
    return block

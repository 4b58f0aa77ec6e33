"""Reading bytecode. Every count and index is checked, so that the work is bounded by the file's size."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, NoReturn, TypeVar

from tilewright.backends.tileir.bytecode import model, tables
from tilewright.backends.tileir.bytecode.model import Bits, Entry, Module, Node, Region, Ssa, Version
from tilewright.backends.tileir.bytecode.tables import Debug, Field, Section, Tag
from tilewright.core.errors import TileUnsupportedFeatureError, TileValueError
from tilewright.core.location import Location

T = TypeVar("T")
_DEEPEST = 60


def decode(data: bytes) -> Module:
    """Raises TileValueError if the data is damaged, and TileUnsupportedFeatureError if it is too new."""
    if not data.startswith(tables.MAGIC):
        raise TileValueError("this is not Tile IR bytecode: it does not start with the magic number")
    file = _Cursor(data, len(tables.MAGIC), len(data))
    major, minor, _ = struct.unpack("<BBH", file.take(4))
    if (major, minor) not in tables.VERSIONS:
        newest = "{}.{}".format(*tables.VERSIONS[-1])
        raise TileUnsupportedFeatureError(f"the bytecode is Tile IR {major}.{minor}; Tilewright reads 13.1 to {newest}")
    sections: dict[int, _Cursor] = {}
    while (kind := file.take(1)[0]) != Section.END:
        size = file.varint()
        if kind & tables.ALIGNED:
            file.align(file.varint())
        if sections.setdefault(kind & ~tables.ALIGNED, section := file.part(size)) is not section:
            file.fail("a section appears twice")
    if Section.FUNCTIONS not in sections:
        file.fail("there is no section of functions")
    return Module((major, minor), _Decoder((major, minor), sections).entries())


class _Cursor:
    def __init__(self, data: bytes, position: int, end: int) -> None:
        self.data, self.position, self.end = data, position, end

    def fail(self, complaint: str) -> NoReturn:
        raise TileValueError(f"the Tile IR bytecode is damaged at byte {self.position}: {complaint}")

    def part(self, size: int) -> "_Cursor":
        if size > self.end - self.position:
            self.fail("it ends too early")
        self.position += size
        return _Cursor(self.data, self.position - size, self.position)

    def take(self, size: int) -> bytes:
        return self.data[self.part(size).position : self.position]

    def rest(self) -> bytes:
        return self.data[self.position : self.end]

    def varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            (byte,) = self.take(1)
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        self.fail("a number is too long")

    def align(self, alignment: int) -> None:
        self.part(-self.position % max(alignment, 1))

    def array(self, code: str, aligned: bool = False) -> tuple[int, ...]:
        count, width = self.varint(), struct.calcsize(code)
        self.align(width if aligned else 1)
        data = self.take(count * width)
        return struct.unpack(f"<{count}{code}", data)

    def table(self, code: str) -> list["_Cursor"]:
        offsets = self.array(code, aligned=True)
        edges = [*(self.position + offset for offset in offsets), self.end]
        if edges != sorted(edges):
            self.fail("a table's offsets are out of order")
        return [_Cursor(self.data, start, end) for start, end in pairwise(edges)]


class _Decoder:
    """Each kind of field in `tables` is a method here."""

    def __init__(self, version: Version, sections: dict[int, _Cursor]) -> None:
        def table(section: Section, code: str) -> list[_Cursor]:
            return sections[section].table(code) if section in sections else []

        self.version = version
        self.at = sections[Section.FUNCTIONS]
        self.depth = 0
        self.visible: list[Ssa] = []
        self.strings = [item.rest().decode(errors="replace") for item in table(Section.STRINGS, "I")]
        self.constants = [item.take(item.varint()) for item in table(Section.CONSTANTS, "Q")]
        self.types = table(Section.TYPES, "I")
        self.first_places: Sequence[int] = ()
        self.places: Sequence[int] = ()
        if debug := sections.get(Section.DEBUG):
            self.first_places, self.places = debug.array("I", aligned=True), debug.array("Q", aligned=True)
        self.notes = table(Section.DEBUG, "I")
        self.next_place: int | None = None
        self.decoded: dict[_Cursor, Any] = {}

    @contextmanager
    def reading(self, cursor: _Cursor) -> Iterator[None]:
        if self.depth == _DEEPEST:
            self.at.fail(f"it nests more than {_DEEPEST} deep")
        outer, self.at = self.at, cursor
        self.depth += 1
        yield
        self.at, self.depth = outer, self.depth - 1

    def pick(self, items: Sequence[T], what: str, index: int | None = None) -> T:
        index = self.at.varint() if index is None else index
        if not 0 <= index < len(items):
            self.at.fail(f"there is no {what} {index}")
        return items[index]

    def shared(self, item: _Cursor, read: Callable[[], T]) -> T:
        """An entry of a table, which is decoded once."""
        if item not in self.decoded:
            with self.reading(_Cursor(item.data, item.position, item.end)):
                self.decoded[item] = read()
        return self.decoded[item]

    def counted(self, get: Callable[[], T]) -> list[T]:
        return [get() for _ in range(self.at.varint())]

    def record(self, layout: tuple[Field, ...]) -> dict[str, Any]:
        fields, optional = tables.present(layout, self.version)
        flags = self.at.varint() if optional else 0
        if flags >> len(optional):
            self.at.fail("an unknown flag is set")
        held: dict[str, Any] = {}
        for name, kind, is_optional, _ in fields:
            if not is_optional or flags >> optional.index(name) & 1:
                choices = tables.CHOICES.get(kind)
                held[name] = self.pick(choices, kind) if choices else getattr(self, "get_" + kind)()
        return held

    # ---- Kinds

    def get_flag(self) -> bool:
        return True

    def get_number(self) -> int:
        return self.at.varint()

    def get_bool(self) -> bool:
        return self.pick((False, True), "truth value")

    def get_signed(self) -> int:
        half, negative = divmod(self.at.varint(), 2)
        return ~half if negative else half

    def get_bools(self) -> list[bool]:
        return self.counted(self.get_bool)

    def get_int32s(self) -> tuple[int, ...]:
        return self.at.array("i")

    def get_int64s(self) -> tuple[int, ...]:
        return self.at.array("q")

    def get_string(self) -> str:
        return self.pick(self.strings, "string")

    def get_constant(self) -> bytes:
        return self.pick(self.constants, "constant")

    def get_value(self) -> Ssa:
        return self.pick(self.visible, "value")

    def get_values(self) -> list[Ssa]:
        return self.counted(self.get_value)

    def get_type(self) -> Any:
        return self.shared(self.pick(self.types, "type"), self.type)

    def get_types(self) -> tuple[Any, ...]:
        return tuple(self.counted(self.get_type))

    def type(self) -> Any:
        row = tables.TYPE_CODES.get(code := self.at.varint()) or self.at.fail(f"there is no kind of type {code}")
        if isinstance(row.name, str):
            return row.name
        held = self.record(row.fields)
        if row.name is model.PartitionView and self.version < (13, 3):
            held |= self.record(tables.OLD_PADDING)
        for name, inner in held.items():
            if not _may_hold(row.name, name, inner):
                self.at.fail(f"a {row.name.__name__} has an impossible {name}")
        return row.name(**held)

    def get_array(self) -> list[Any]:
        return self.counted(self.get_attribute)

    def get_hints(self) -> dict[str, Any]:
        return dict(self.counted(lambda: (self.get_string(), self.get_attribute())))

    def get_attribute(self) -> Any:
        with self.reading(self.at):
            tag = self.at.varint()
            if tag == Tag.BOOL:
                return self.get_bool()
            if tag == Tag.ARRAY:
                return self.get_array()
            if tag in (Tag.DICTIONARY, Tag.HINTS):
                return self.get_hints()
            if tag in (Tag.INTEGER, Tag.FLOAT):
                width = tables.WIDTHS.get(element := self.get_type()) or self.at.fail("a number has no width")
                if tag == Tag.INTEGER:
                    return Bits(element, self.at.varint() % 2**width)
                return Bits(element, (self.at.take(1)[0] if width <= 8 else self.get_signed()) % 2**width)
            row = tables.FACT_CODES.get(tag) or self.at.fail(f"there is no kind of attribute {tag}")
            divisor = [self.at.varint()] if tag == Tag.DIVISIBLE else []
            return row.name(*divisor, **self.record(row.fields))

    def get_regions(self) -> list[Region]:
        return self.counted(self.region)

    # ---- Operations

    def region(self) -> Region:
        if self.at.varint() != 1:
            self.at.fail("a region must have one block")
        outer, args = len(self.visible), [Ssa(type) for type in self.get_types()]
        self.visible += args
        with self.reading(self.at):
            nodes = self.counted(self.node)
        del self.visible[outer:]
        return Region(args, nodes)

    def node(self) -> Node:
        code, loc = self.at.varint(), self.take_place()
        if code in tables.UNSUPPORTED:
            raise TileUnsupportedFeatureError(f"Tilewright cannot read Tile IR's `{tables.UNSUPPORTED[code]}`", loc)
        row = tables.OPCODES.get(code) or self.at.fail(f"there is no operation {code:#x}")
        types = self.get_types() if row.results is None else [self.get_type() for _ in range(row.results)]
        node = Node(row.name, [Ssa(type) for type in types], self.record(row.fields), loc)
        self.visible += node.results
        return node

    def entries(self) -> list[Entry]:
        return self.counted(self.entry)

    def entry(self) -> Entry:
        name, signature, (flags,) = self.get_string(), self.get_type(), self.at.take(1)
        if not isinstance(signature, model.FunctionType):
            self.at.fail(f"`{name}` has no function type")
        if not flags & tables.IS_KERNEL:
            raise TileUnsupportedFeatureError(f"`{name}` is a device function; Tilewright reads only kernels")
        number = self.at.varint()
        self.next_place = self.first_places[number - 1] if 0 < number <= len(self.first_places) else None
        recent = self.version >= tables.ALWAYS_HINTED
        hints = self.get_attribute() if recent or flags & tables.HAS_HINTS else {}
        if recent:
            self.get_attribute()
        entry = Entry(name, Region([Ssa(type) for type in signature.parameters]), hints, self.take_place())
        self.visible = list(entry.body.args)
        with self.reading(self.at.part(self.at.varint())):
            while self.at.position < self.at.end:
                entry.body.nodes.append(self.node())
        return entry

    # ---- Source locations

    def take_place(self) -> Location | None:
        if self.next_place is None:
            return None
        self.next_place += 1
        return self.noted(self.pick(self.places, "source location", self.next_place - 1))

    def noted(self, number: int) -> Location | None:
        return self.shared(self.pick(self.notes, "debug entry", number - 1), self.note) if number else None

    def note(self) -> Location | None:
        """A scope is decoded as a location that has only a function."""
        kind = self.at.varint()
        if kind == Debug.SUBPROGRAM:
            _file, _line, name = self.at.varint(), self.at.varint(), self.get_string()
            return Location("", 0, function=name)
        if kind not in (Debug.BLOCK, Debug.PLACE, Debug.CALL):
            return None
        inner = self.noted(self.at.varint())
        if kind == Debug.PLACE:
            file, line, column = self.get_string(), self.at.varint(), self.at.varint()
            return Location(file, line, column, column, inner.function if inner else "")
        if kind == Debug.CALL and inner:
            caller = self.noted(self.at.varint())
            return replace(inner, caller=caller if caller and len([*caller.chain()]) < _DEEPEST else None)
        return inner


def _may_hold(cls: type, name: str, inner: Any) -> bool:
    """Types nest in a few fixed ways only."""
    if name == "tensor":
        return isinstance(inner, model.TensorView)
    if name in ("element", "pointee"):
        return (isinstance(inner, str) and inner != model.TOKEN) or (
            cls is model.Tile and isinstance(inner, model.Pointer)
        )
    return cls is not model.FunctionType or not any(isinstance(item, model.FunctionType) for item in inner)

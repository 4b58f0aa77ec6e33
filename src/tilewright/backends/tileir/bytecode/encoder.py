"""Writing bytecode."""

import os.path
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.backends.tileir.bytecode import model, tables
from tilewright.backends.tileir.bytecode.model import Bits, Entry, Module, Node, Region, Ssa, Version
from tilewright.backends.tileir.bytecode.tables import Debug, Field, Row, Section, Tag
from tilewright.core.errors import TileUnsupportedFeatureError, located
from tilewright.core.location import Location


def encode(module: Module) -> bytes:
    encoder = _Encoder(module.version)
    functions = encoder.counted(encoder.entry, module.entries)
    out = bytearray(tables.MAGIC + struct.pack("<BBH", *module.version, 0))
    for section, alignment, content in (
        (Section.FUNCTIONS, 8, functions),
        (Section.CONSTANTS, 8, encoder.constants.table("Q")),
        (Section.DEBUG, 8, encoder.debug_section()),
        (Section.TYPES, 4, encoder.types.table("I")),
        (Section.STRINGS, 4, encoder.strings.table("I")),
    ):
        out += bytes([section | tables.ALIGNED]) + varint(len(content)) + varint(alignment)
        out = _padded(out, alignment) + content
    return bytes(out + bytes([Section.END]))


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def _padded(data: bytearray, alignment: int) -> bytearray:
    return data + tables.PADDING_BYTE * (-len(data) % alignment)


def _append_array(out: bytearray, code: str, numbers: Sequence[int]) -> bytearray:
    return _padded(out + varint(len(numbers)), struct.calcsize(code)) + struct.pack(f"<{len(numbers)}{code}", *numbers)


def _offsets(items: Iterable[Sequence[Any]]) -> list[int]:
    offsets = [0]
    for item in items:
        offsets.append(offsets[-1] + len(item))
    return offsets[:-1]


class _Pool(dict[bytes, int]):
    def add(self, item: bytes) -> int:
        return self.setdefault(item, len(self))

    def table(self, code: str, before: bytes | bytearray = b"") -> bytearray:
        return _append_array(bytearray(before), code, _offsets(self)) + b"".join(self)


class _Encoder:
    """Each kind of field in `tables` is a method here."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.strings, self.types, self.constants, self.debug = _Pool(), _Pool(), _Pool(), _Pool()
        self.numbers: dict[Ssa, int] = {}
        self.places: list[list[int]] = []  # for each entry, its own and its operations'
        self.current: Entry
        self.known_places: dict[Location, int] = {}

    def require(self, row: Row) -> bytes:
        if row.since > self.version:
            name = getattr(row.name, "__name__", row.name)
            needed, have = ("{}.{}".format(*version) for version in (row.since, self.version))
            raise TileUnsupportedFeatureError(f"`{name}` needs Tile IR {needed}, but the bytecode is for {have}")
        return varint(row.code)

    def record(self, layout: tuple[Field, ...], held: Mapping[str, Any]) -> bytes:
        fields, optional = tables.present(layout, self.version)
        given = {name for name in optional if held.get(name) is not None and held[name] is not False}
        out = varint(sum(1 << bit for bit, name in enumerate(optional) if name in given)) if optional else b""
        for field in fields:
            if field.kind != "flag" and (field.name in given or not field.optional):
                choices = tables.CHOICES.get(field.kind)
                value = held[field.name]
                out += varint(choices.index(value)) if choices else getattr(self, "put_" + field.kind)(value)
        return out

    def counted(self, put: Callable[[Any], bytes], items: Sequence[Any]) -> bytes:
        return varint(len(items)) + b"".join(map(put, items))

    # ---- Kinds

    def put_number(self, number: int) -> bytes:
        return varint(number)

    put_bool = put_number

    def put_signed(self, number: int) -> bytes:
        return varint(2 * number if number >= 0 else -2 * number - 1)

    def put_bools(self, flags: Sequence[bool]) -> bytes:
        return self.counted(varint, flags)

    def put_int32s(self, numbers: Sequence[int]) -> bytes:
        return self.counted(struct.Struct("<i").pack, numbers)

    def put_int64s(self, numbers: Sequence[int]) -> bytes:
        return self.counted(struct.Struct("<q").pack, numbers)

    def put_string(self, text: str) -> bytes:
        return varint(self.strings.add(text.encode(errors="replace")))

    def put_constant(self, data: bytes) -> bytes:
        return varint(self.constants.add(varint(len(data)) + data))

    def put_value(self, value: Ssa) -> bytes:
        return varint(self.numbers[value])

    def put_values(self, values: Sequence[Ssa]) -> bytes:
        return self.counted(self.put_value, values)

    def put_type(self, held: Any) -> bytes:
        row = tables.TYPES[held if isinstance(held, str) else type(held)]
        data = self.require(row) + self.record(row.fields, vars(held) if row.fields else {})
        if isinstance(held, model.PartitionView) and self.version < (13, 3):
            data += self.record(tables.OLD_PADDING, vars(held))
        return varint(self.types.add(data))

    def put_types(self, types: Sequence[Any]) -> bytes:
        return self.counted(self.put_type, types)

    def put_array(self, attributes: Sequence[Any]) -> bytes:
        return self.counted(self.put_attribute, attributes)

    def put_hints(self, hints: Mapping[str, Any]) -> bytes:
        return self.counted(lambda key: self.put_string(key) + self.put_attribute(hints[key]), sorted(hints))

    def put_attribute(self, held: Any) -> bytes:
        match held:
            case bool():
                return bytes([Tag.BOOL, held])
            case dict():
                return bytes([Tag.DICTIONARY]) + self.put_hints(held)
            case Bits(element, bits) if element.startswith("i"):
                return bytes([Tag.INTEGER]) + self.put_type(element) + varint(bits)
            case Bits(element, bits):
                signed = bits - (bits >> 63 << 64)
                payload = bytes([bits]) if tables.WIDTHS[element] <= 8 else self.put_signed(signed)
                return bytes([Tag.FLOAT]) + self.put_type(element) + payload
        row = tables.FACTS[type(held)]
        divisor = varint(held.divisor) if isinstance(held, model.DivisibleBy) else b""
        return varint(row.code) + divisor + self.record(row.fields, vars(held))

    def put_regions(self, regions: Sequence[Region]) -> bytes:
        return self.counted(self.region, regions)

    # ---- Operations

    def define(self, values: Sequence[Ssa]) -> None:
        for value in values:
            self.numbers[value] = len(self.numbers)

    def region(self, region: Region) -> bytes:
        outer = len(self.numbers)
        self.define(region.args)
        out = varint(1) + self.put_types([arg.type for arg in region.args]) + self.counted(self.node, region.nodes)
        while len(self.numbers) > outer:
            self.numbers.popitem()
        return out

    def node(self, node: Node) -> bytes:
        self.places[-1].append(self.place(node.loc))
        row, types = tables.OPERATIONS[node.name], [result.type for result in node.results]
        with located(node.loc):
            out = self.require(row)
            out += self.put_types(types) if row.results is None else b"".join(map(self.put_type, types))
            out += self.record(row.fields, node.fields)
        self.define(node.results)
        return out

    def entry(self, entry: Entry) -> bytes:
        self.current, self.numbers, self.known_places = entry, {}, {}
        self.places.append([self.place(entry.loc)])
        self.define(entry.body.args)
        out = self.put_string(entry.name)
        out += self.put_type(model.FunctionType(tuple(arg.type for arg in entry.body.args)))
        recent = self.version >= tables.ALWAYS_HINTED
        out += bytes([tables.IS_KERNEL | (0 if recent else tables.HAS_HINTS)]) + varint(len(self.places))
        out += bytes([Tag.HINTS]) + self.put_hints(entry.hints)
        if recent:
            out += bytes([Tag.ARRAY]) + self.put_array([])
        body = b"".join(map(self.node, entry.body.nodes))
        return out + varint(len(body)) + body

    # ---- Source locations

    def note(self, kind: Debug, *items: int | str) -> int:
        parts = [self.put_string(item) if isinstance(item, str) else varint(max(item, 0)) for item in items]
        return 1 + self.debug.add(bytes([kind]) + b"".join(parts))

    def file(self, path: str) -> int:
        return self.note(Debug.FILE, *os.path.split(path)[::-1])

    def place(self, loc: Location | None) -> int:
        """The outermost place of each chain must lie in the entry's own subprogram."""
        home = self.current.loc
        if loc is None or home is None:
            return Debug.UNKNOWN
        if loc not in self.known_places:
            owner = loc if loc.caller else home
            name = owner.function or self.current.name
            symbol, line = (f"{name}@{self.file(loc.file)}", 0) if loc.caller else (self.current.name, home.line)
            unit = self.note(Debug.UNIT, self.file(home.file))
            flags = [0] if self.version >= (13, 5) else []
            scope = self.note(Debug.SUBPROGRAM, self.file(owner.file), line, name, symbol, unit, line, *flags)
            place = self.note(Debug.PLACE, scope, loc.file, loc.line, loc.column)
            self.known_places[loc] = self.note(Debug.CALL, place, self.place(loc.caller)) if loc.caller else place
        return self.known_places[loc]

    def debug_section(self) -> bytearray:
        if not self.debug:
            self.note(Debug.UNKNOWN)  # NVIDIA's reader refuses an empty table
        out = _append_array(bytearray(), "I", _offsets(self.places))
        out = _append_array(out, "Q", [place for places in self.places for place in places])
        return self.debug.table("I", out)

"""The numbers and layouts of the format. The encoder and the decoder both follow them.

A layout lists fields in their order in the file, each as `name:kind`; the kind is `value` if it is
left out. `?` marks an optional field, whose presence is a bit of a leading varint. `@3` marks a
field, an operation or a type that version 13.3 introduced.
"""

import enum
import functools
import re
from typing import Any, NamedTuple

from tilewright.backends.tileir.bytecode import model
from tilewright.backends.tileir.bytecode.model import Version

MAGIC = b"\x7fTileIR\0"
VERSIONS = [(13, minor) for minor in range(1, 6)]
PADDING_BYTE = b"\xcb"
ALIGNED = 0x80
IS_KERNEL, HAS_HINTS = 2, 4
ALWAYS_HINTED = (13, 5)
"""From this version, every kernel has hints without the flag, and then an array of attributes."""


class Section(enum.IntEnum):
    END = 0
    STRINGS = 1
    FUNCTIONS = 2
    DEBUG = 3
    CONSTANTS = 4
    TYPES = 5
    GLOBALS = 6


class Debug(enum.IntEnum):
    UNKNOWN = 0
    UNIT = 1  # file
    FILE = 2  # name, directory
    BLOCK = 3  # scope, file, line, column
    PLACE = 4  # scope, file name, line, column
    SUBPROGRAM = 5  # file, line, name, linkage name, unit, line, and from 13.5 flags
    CALL = 6  # callee, caller


class Tag(enum.IntEnum):
    INTEGER = 1
    FLOAT = 2
    BOOL = 3
    ARRAY = 6
    DIVISIBLE = 8
    SAME = 9
    DICTIONARY = 10
    HINTS = 11
    BOUNDED = 12


class Field(NamedTuple):
    name: str
    kind: str
    optional: bool
    since: Version


class Row(NamedTuple):
    code: int
    name: Any
    since: Version
    results: int | None  # None if the file gives their number
    fields: tuple[Field, ...]


ENUMS = {
    "rounding": "nearest_even zero negative_inf positive_inf approx full nearest_int_to_zero nearest_away",
    "overflow": "none signed unsigned both",
    "sign": "unsigned signed",
    "predicate": "eq ne lt le gt ge",
    "ordering": "unordered ordered",
    "order": "weak relaxed acquire release acq_rel",
    "scope": "block device sys",
    "mode": "and or xor add addf max min umax umin xchg",
    "padding": "zero neg_zero nan pos_inf neg_inf",
}
CHOICES = {kind: names.split() for kind, names in ENUMS.items()}


def _since(minor: str | None) -> Version:
    return 13, int(minor or 1)


def _layout(text: str) -> tuple[Field, ...]:
    """A field that is named after an enumeration is of that kind."""
    found = re.findall(r"(\w+)(?::(\w+))?(\?)?(?:@(\d))?", text)
    return tuple(
        Field(name, kind or (name if name in CHOICES else "value"), bool(optional), _since(minor))
        for name, kind, optional, minor in found
    )


@functools.cache
def present(fields: tuple[Field, ...], version: Version) -> tuple[list[Field], list[str]]:
    """The fields that a version has, and the names of the optional ones in the order of their bits."""
    known = [field for field in fields if field.since <= version]
    return known, [field.name for field in sorted(known, key=lambda field: field.since) if field.optional]


def _rows(results: int | None, layout: str, names: str) -> list[Row]:
    found = re.findall(r"(\w+)=(\w+)(?:@(\d))?", names)
    return [Row(int(code, 16), name, _since(minor), results, _layout(layout)) for name, code, minor in found]


_FLUSH = "flush:flag?"
_ACCESS = "order scope? hints:hints?"
_VIEW = "view index:values token?"
_OPERATIONS = [
    *_rows(1, "", "iota=3a make_token=44"),
    *_rows(3, "", "get_num_tile_blocks=2e get_tile_block_id=30"),
    *_rows(1, "a", "absf=0 absi=1 ceil=d cos=12 cosh=13 floor=27 log=3f log2=40 negf=4f"),
    *_rows(1, "a", "sin=62 sinh=63 tan=69 bitcast=9 broadcast=b reshape=5b pack=6f@3 unpack=70@3"),
    *_rows(1, "a", "int_to_ptr=33 ptr_to_int=56 ptr_to_ptr=57"),
    *_rows(1, "a", "make_partition_view=42 make_gather_scatter_view=73@3 make_strided_view=74@3"),
    *_rows(1, "a b", "andi=4 ori=52 xori=6c mulhii=4d offset=51 remf=59 fpowf=54 atan2=6e@2 fpowi=79@4"),
    *_rows(1, "a b c", "select=5f"),
    *_rows(1, f"{_FLUSH} rounding a b", "addf=2 divf=14 mulf=4c subf=67"),
    *_rows(1, f"{_FLUSH} rounding a b c", "fma=28"),
    *_rows(1, f"{_FLUSH} rounding a", "sqrt=64"),
    *_rows(1, f"{_FLUSH} a", "exp2=18 rsqrt=5d"),
    *_rows(1, f"nan:flag? {_FLUSH} a b", "maxf=45 minf=47"),
    *_rows(1, "rounding@3 a", "exp=17"),
    *_rows(1, "rounding@2 a", "tanh=6a"),
    *_rows(1, "rounding a", "ftof=2a"),
    *_rows(1, "saturate:flag?@4 sign rounding a", "ftoi=2b"),
    *_rows(1, "sign rounding a", "itof=3b"),
    *_rows(1, "sign a", "exti=25"),
    *_rows(1, "overflow a", "trunci=6b"),
    *_rows(1, "overflow@2 a", "negi=50"),
    *_rows(1, "overflow a b", "addi=3 muli=4e shli=60 subi=68"),
    *_rows(1, "sign a b", "maxi=46 mini=48 remi=5a shri=61"),
    *_rows(1, "sign rounding a b", "divi=15"),
    *_rows(1, "predicate ordering a b", "cmpf=e"),
    *_rows(1, "predicate sign a b", "cmpi=f"),
    *_rows(1, "data:constant", "constant=10"),
    *_rows(1, "fact:attribute a", "assume=6"),
    *_rows(1, "axis:number a b", "cat=c"),
    *_rows(1, "axes:int32s a", "permute=53"),
    *_rows(1, "fast:flag?@3 a b c", "mmaf=49"),
    *_rows(1, "a_sign:sign b_sign:sign a b c", "mmai=4a"),
    *_rows(1, "a b c a_scale b_scale", "mmaf_scaled=72@3"),
    *_rows(None, "values:values", "break=a continue=11 return=5c yield=6d"),
    *_rows(None, "values:values", "extract=26 insert=76@4 join_tokens=3c"),
    *_rows(None, "unsigned:flag?@2 values:values regions:regions", "for=29"),
    *_rows(None, "values:values regions:regions", "loop=41"),
    *_rows(None, "a regions:regions", "if=32"),
    *_rows(None, "axis:number identities:array values:values regions:regions", "reduce=58"),
    *_rows(None, "axis:number reverse:bool identities:array values:values regions:regions", "scan=5e"),
    *_rows(None, "a", "get_index_space_shape=2d get_tensor_shape=2f"),
    *_rows(None, "base shape:values strides:values", "make_tensor_view=43"),
    *_rows(2, f"{_ACCESS} pointers mask? fill? token?", "load_ptr_tko=3d"),
    *_rows(1, f"{_ACCESS} pointers tile mask? token?", "store_ptr_tko=65"),
    *_rows(None, f"{_ACCESS} inbounds:bools@4 {_VIEW}", "load_view_tko=3e"),
    *_rows(None, f"{_ACCESS} inbounds:bools@4 tile {_VIEW}", "store_view_tko=66"),
    *_rows(2, "order scope pointers expected tile mask? token?", "atomic_cas_tko=7"),
    *_rows(2, "order scope mode pointers tile mask? token?", "atomic_rmw_tko=8"),
    *_rows(None, "order scope mode inbounds:bools@5 view index:values tile token?", "atomic_red_view_tko=75@3"),
    *_rows(1, "token?", "gdc_launch_dependents_tko=77@4 gdc_wait_tko=78@4"),
    *_rows(1, "token", "memory_fence_alias_tko=7a@4"),
    *_rows(0, "message:string a", "assert=5"),
    *_rows(None, "format:string values:values token?@2", "print_tko=55"),
]
OPERATIONS = {row.name: row for row in _OPERATIONS}
OPCODES = {row.code: row for row in _OPERATIONS}
UNSUPPORTED = {
    0x2C: "get_global",
    0x71: "alloca",
    **dict.fromkeys(range(0x7B, 0x7E), "multimem"),
    0x4002: "call",
}


def _record(code: int, cls: type, layout: str, minor: str = "") -> Row:
    return Row(code, cls, _since(minor), 0, _layout(layout))


_TYPES = [
    *_rows(0, "", "i1=0 i8=1 i16=2 i32=3 i64=4 f16=5 bf16=6 f32=7 tf32=8 f64=9 e4m3=a e5m2=b token=11"),
    *_rows(0, "", "ue8m0=12@2 e2m1=13@3 i4=16@3 ue5m3=82@4"),
    _record(12, model.Pointer, "pointee:type space:number?@4"),
    _record(13, model.Tile, "element:type shape:int64s"),
    _record(14, model.TensorView, "element:type shape:int64s strides:int64s space:number?@4"),
    _record(15, model.PartitionView, "tile:int32s tensor:type order:int32s padding?@3"),
    _record(16, model.FunctionType, "parameters:types results:types"),
    _record(20, model.GatherView, "tile:int32s tensor:type axis:number padding?", "3"),
    _record(21, model.StridedView, "tile:int32s steps:int32s tensor:type order:int32s padding?", "3"),
]
TYPES = {row.name: row for row in _TYPES}
TYPE_CODES = {row.code: row for row in _TYPES}
OLD_PADDING = _layout("padding?")
"""Before 13.3, a partition view ends with this instead."""

_FACTS = [
    _record(Tag.DIVISIBLE, model.DivisibleBy, "every:signed? along:signed?"),
    _record(Tag.SAME, model.SameElements, "counts:int64s"),
    _record(Tag.BOUNDED, model.Bounded, "low:signed? high:signed?"),
]
FACTS = {row.name: row for row in _FACTS}
FACT_CODES = {row.code: row for row in _FACTS}

WIDTHS = {
    **{name: int(name.lstrip("bfi")) for name in "i1 i4 i8 i16 i32 i64 f16 bf16 f32 f64".split()},  # noqa: SIM905
    **{"tf32": 19, "e4m3": 8, "e5m2": 8, "ue8m0": 8, "ue5m3": 8, "e2m1": 4},
}

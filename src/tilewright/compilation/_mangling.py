"""Constraints as the letters of a symbol, and back. docs/export.md has the grammar, which is cuTile's."""

import dataclasses
import enum
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from tilewright.compilation._constraints import (
    ArrayConstraint,
    ConstantConstraint,
    ConstantValue,
    DataclassConstraint,
    ListConstraint,
    MulticastArrayConstraint,
    ParameterConstraint,
    ScalarConstraint,
    TupleConstraint,
)
from tilewright.core import dtypes
from tilewright.core.dtypes import DType

_CODES = {dtype: dtype.short for dtype in dtypes.ALL} | {
    dtypes.bool_: "b8",
    dtypes.float8_e4m3fn: "f8m3fn",
    dtypes.float8_e5m2: "f8m2",
    dtypes.float8_e5m3fnu: "f8m3fnu",
    dtypes.float8_e8m0fnu: "f8m0fnu",
    dtypes.float4_e2m1fn: "f4m1fn",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_ANY_DTYPE = "|".join(sorted(_DTYPES, key=len, reverse=True))
_AXIS_FACTS = {  # in the order in which they are written, each with the value that is not
    "s": ("shape_constant", None),
    "i": ("shape_divisible_by", 1),
    "t": ("stride_constant", None),
    "v": ("stride_divisible_by", 1),
    "l": ("stride_lower_bound_incl", None),
}
_ESCAPE = r"__|_k|_[0-9a-f]{2}|_u[0-9a-f]{4}|_w00(?:0[0-9a-f]|10)[0-9a-f]{4}"
_LETTERS = {"__": "_", "_k": "K"}
_DEEPEST = 100


def mangle(parameters: Sequence[ParameterConstraint]) -> str:
    mangler = _Mangler()
    return "".join("_" + mangler.constraint(each) for each in parameters)


def demangle(symbol: str, start: int, classes: Iterable[type], enums: Iterable[type]) -> list[ParameterConstraint]:
    """Undoes `mangle` for `symbol[start:]`. It finds classes only among those given, and imports nothing."""
    reader = _Demangler(symbol, start, classes, enums)
    parameters = []
    while reader.position < len(symbol):
        reader.take("_", "`_`")
        parameters.append(reader.constraint(0))
    return parameters


def _integer(number: int) -> str:
    return str(int(number)).replace("-", "_")


def _string(text: str) -> str:
    """It has no K, so the last one in a symbol always ends the function's name."""

    def escape(match: re.Match) -> str:
        code = ord(match[0])
        if match[0] in "_K":
            return "_" + match[0].lower()
        return f"_{code:02x}" if code < 1 << 8 else f"_u{code:04x}" if code < 1 << 16 else f"_w{code:08x}"

    return re.sub(r"[^A-JL-Za-z0-9]", escape, text) + "_z"


def _class(cls: type) -> str:
    return _string(cls.__module__) + _string(cls.__qualname__)


def _constant(value: ConstantValue) -> str:
    match value:
        case enum.Enum():
            return f"Ce_{_class(type(value))}{_string(value.name)}"
        case bool():
            return f"B{value:d}"
        case int():
            return f"I{_integer(value)}"
        case float():
            return f"F{struct.pack('>d', value).hex()}"
        case str():
            return f"Cs_{_string(value)}"
        case DType():
            return f"Cd_{_CODES[value]}"
    return "Cn_"


class _Mangler:
    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def constraint(self, constraint: ParameterConstraint) -> str:
        match constraint:
            case ScalarConstraint(dtype):
                return f"S{_CODES[dtype]}"
            case ArrayConstraint():
                return f"A{self.array(constraint)}"
            case MulticastArrayConstraint(array):
                return f"Am{self.array(array)}"
            case ListConstraint(element, groups, may_alias):
                return f"L{self.groups(groups)}{'i' * may_alias}A{self.array(element)}"
            case TupleConstraint(items):
                return f"T{self.several(items)}"
            case DataclassConstraint(cls, fields):
                return f"D{_class(cls)}{self.several(fields)}"
        return _constant(constraint.value)

    def several(self, items: Sequence[ParameterConstraint]) -> str:
        return str(len(items)) + "".join(map(self.constraint, items))

    def groups(self, names: Sequence[str]) -> str:
        numbers = [self.numbers.setdefault(name, len(self.numbers)) for name in names]
        return "".join(f"g{number:x}" for number in sorted(numbers))

    def array(self, array: ArrayConstraint) -> str:
        facts: dict[int, str] = defaultdict(str)  # by the mask of the axes that they hold for
        for letter, (name, nothing) in _AXIS_FACTS.items():
            values = getattr(array, name)
            for value in set(values) - {nothing}:
                facts[sum(1 << axis for axis, each in enumerate(values) if each == value)] += letter + _integer(value)
        whole = f"p{array.base_addr_divisible_by}" if array.base_addr_divisible_by > 1 else ""
        whole += self.groups(array.alias_groups) + "i" * array.may_alias_internally
        whole += {dtypes.int64: "w", dtypes.uint32: "u"}.get(array.index_dtype, "")
        parts = [f"{array.ndim}{_CODES[array.dtype]}", *(f"{mask:x}{facts[mask]}" for mask in sorted(facts)), whole]
        return "_".join(filter(None, parts))


class _Demangler:
    def __init__(self, symbol: str, position: int, classes: Iterable[type], enums: Iterable[type]) -> None:
        self.symbol, self.position = symbol, position
        self.allowed = {"allowed_dataclasses": list(classes), "allowed_enums": list(enums)}

    def fail(self, complaint: str) -> NoReturn:
        raise ValueError(f"cannot demangle {self.symbol!r}: at character {self.position}, {complaint}")

    def accept(self, pattern: str) -> str:
        match = re.compile(pattern).match(self.symbol, self.position)
        self.position = match.end() if match else self.position
        return match[0] if match else ""

    def take(self, pattern: str, what: str) -> str:
        return self.accept(pattern) or self.fail(f"expected {what}")

    def integer(self) -> int:
        return int(self.take("_?[0-9]+", "a number").replace("_", "-"))

    def dtype(self) -> DType:
        return _DTYPES[self.take(_ANY_DTYPE, "a dtype")]

    def string(self) -> str:
        text = self.take(f"(?:[A-Za-z0-9]|{_ESCAPE})*_z", "a string")[:-2]
        return re.sub(_ESCAPE, lambda match: _LETTERS.get(match[0]) or chr(int(match[0].lstrip("_uw"), 16)), text)

    def cls(self, listing: str) -> Any:
        module, name = self.string(), self.string()
        found = (cls for cls in self.allowed[listing] if (cls.__module__, cls.__qualname__) == (module, name))
        return next(found, None) or self.fail(f"{module}.{name} is not among the {listing}")

    def groups(self) -> list[str]:
        return [f"group{int(digits, 16)}" for digits in self.accept("(?:g[0-9a-f]+)+").split("g")[1:]]

    def several(self, depth: int) -> list[ParameterConstraint]:
        if depth > _DEEPEST:
            self.fail(f"it nests more than {_DEEPEST} deep")
        return [self.constraint(depth + 1) for _ in range(self.integer())]

    def constraint(self, depth: int) -> ParameterConstraint:
        match code := self.take("Am|C[nsde]_|[SALTDBIF]", "a constraint"):
            case "S":
                return ScalarConstraint(self.dtype())
            case "A":
                return self.array()
            case "Am":
                return MulticastArrayConstraint(self.array())
            case "L":
                groups, may_alias, _ = self.groups(), bool(self.accept("i")), self.take("A", "an array")
                return ListConstraint(self.array(), alias_groups=groups, elements_may_alias=may_alias)
            case "T":
                return TupleConstraint(self.several(depth))
            case "D":
                cls, fields = self.cls("allowed_dataclasses"), self.several(depth)
                if len(fields) != len(dataclasses.fields(cls)):
                    self.fail(f"{cls.__name__} does not have {len(fields)} fields")
                return DataclassConstraint(cls, fields)
        return ConstantConstraint(self.constant(code))

    def constant(self, code: str) -> ConstantValue:
        match code:
            case "B":
                return self.take("[01]", "0 or 1") == "1"
            case "I":
                return self.integer()
            case "F":
                return struct.unpack(">d", bytes.fromhex(self.take("[0-9a-f]{16}", "16 hexadecimal digits")))[0]
            case "Cs_":
                return self.string()
            case "Cd_":
                return self.dtype()
            case "Ce_":
                members, name = self.cls("allowed_enums").__members__, self.string()
                return members[name] if name in members else self.fail(f"the enum has no member {name}")
        return None

    def array(self) -> ArrayConstraint:
        ndim, dtype = int(self.take("[0-9]{1,3}", "a rank")), self.dtype()
        facts: dict[str, Any] = {name: [nothing] * ndim for name, nothing in _AXIS_FACTS.values()}
        while digits := self.accept("_[0-9a-f]+"):
            axes = [axis for axis in range(ndim) if int(digits[1:], 16) >> axis & 1]
            while letter := self.accept("[sitvl]"):
                value = self.integer()
                for axis in axes:
                    facts[_AXIS_FACTS[letter][0]][axis] = value
        self.accept("_(?=[pgiwu])")
        return ArrayConstraint(
            dtype,
            ndim,
            base_addr_divisible_by=self.integer() if self.accept("p") else 1,
            alias_groups=self.groups(),
            may_alias_internally=bool(self.accept("i")),
            index_dtype=dtypes.int64 if self.accept("w") else dtypes.uint32 if self.accept("u") else dtypes.int32,
            **facts,
        )

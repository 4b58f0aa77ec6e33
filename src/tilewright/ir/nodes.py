"""Values, operations and blocks.

An operation is declared once, as a dataclass. A field's annotation says what it is: `Value`,
`Value | None` and `Values` are operands, `Block` is a region, anything else is an attribute.
Traversal, cloning, printing and parsing all follow from that.
"""

import copy
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from tilewright.core.dtypes import DType
from tilewright.core.location import Location
from tilewright.ir.types import Shape, Type


class Value:
    """An SSA value: the result of `op`, or a block's argument if `op` is None."""

    __slots__ = ("name", "op", "type")

    def __init__(self, type: Type, op: "Op | None" = None, name: str = "") -> None:
        self.type = type
        self.op = op
        self.name = name  # a hint for readers, such as the Python variable; not unique

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def size(self) -> int:
        return self.type.size

    def __repr__(self) -> str:
        return f"<{self.name or (self.op.mnemonic if self.op else 'argument')}: {self.type}>"


Values = tuple[Value, ...]


class Effect(enum.Flag):
    """What an operation does besides computing its results, not counting its regions."""

    NONE = 0
    READ = enum.auto()  # may be dropped if unused, but not moved across a write
    WRITE = enum.auto()
    OTHER = enum.auto()  # printing, trapping, synchronising: never dropped or moved


@dataclass(eq=False)
class Block:
    """Operations in program order. The last one is a Yield."""

    args: Values = ()
    ops: list["Op"] = field(default_factory=list)

    @property
    def yielded(self) -> Values:
        return tuple(self.ops[-1].operands())

    def walk(self) -> Iterator["Op"]:
        """Every operation, each before those in its regions."""
        for op in self.ops:
            yield op
            for name in op.region_fields:
                yield from getattr(op, name).walk()

    def clone(self, mapping: dict[Value, Value]) -> "Block":
        """A deep copy that uses `mapping` for operands, and adds the values that it defines to it."""
        args = tuple(Value(arg.type, name=arg.name) for arg in self.args)
        mapping.update(zip(self.args, args))
        return Block(args, [op.clone(mapping) for op in self.ops])


class Op:
    """The base of all operations. See `operation`."""

    mnemonic: ClassVar[str]
    declared_effect: ClassVar[Effect]
    operand_fields: ClassVar[tuple[str, ...]]
    region_fields: ClassVar[tuple[str, ...]]
    attribute_fields: ClassVar[tuple[str, ...]]

    results: Values = ()
    loc: Location | None = None

    @property
    def effect(self) -> Effect:
        return self.declared_effect

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def define(self, *types: Type) -> Self:
        """Gives the operation fresh results of these types."""
        self.results = tuple(Value(type, self) for type in types)
        return self

    def operands(self) -> Iterator[Value]:
        for name in self.operand_fields:
            held = getattr(self, name)
            if isinstance(held, tuple):
                yield from held
            elif held is not None:
                yield held

    def regions(self) -> list[Block]:
        return [getattr(self, name) for name in self.region_fields]

    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.attribute_fields}

    def walk(self) -> Iterator["Op"]:
        yield self
        for name in self.region_fields:
            yield from getattr(self, name).walk()

    def substitute(self, mapping: dict[Value, Value]) -> None:
        """Replaces this operation's own operands in place."""
        for name in self.operand_fields:
            held = getattr(self, name)
            if isinstance(held, tuple):
                setattr(self, name, tuple(mapping.get(value, value) for value in held))
            elif held in mapping:
                setattr(self, name, mapping[held])

    def clone(self, mapping: dict[Value, Value]) -> Self:
        """A deep copy, as in `Block.clone`."""
        twin = copy.copy(self)
        twin.substitute(mapping)
        for name in self.region_fields:
            setattr(twin, name, getattr(self, name).clone(mapping))
        twin.results = tuple(Value(result.type, twin, result.name) for result in self.results)
        mapping.update(zip(self.results, twin.results))
        return twin


OPERATIONS: dict[str, type[Op]] = {}
"""Every declared operation, by mnemonic."""

AnyOp = TypeVar("AnyOp", bound=Op)


@dataclass_transform(eq_default=False)
def operation(mnemonic: str, effect: Effect = Effect.NONE) -> Callable[[type[AnyOp]], type[AnyOp]]:
    """Declares an operation."""

    def declare(cls: type[AnyOp]) -> type[AnyOp]:
        assert mnemonic not in OPERATIONS, f"{mnemonic} is declared twice"
        declared = fields(dataclass(eq=False)(cls))  # type: ignore[arg-type]
        cls.mnemonic, cls.declared_effect = mnemonic, effect
        cls.operand_fields = tuple(f.name for f in declared if f.type in (Value, Value | None, Values))
        cls.region_fields = tuple(f.name for f in declared if f.type is Block)
        structural = cls.operand_fields + cls.region_fields
        cls.attribute_fields = tuple(f.name for f in declared if f.name not in structural)
        OPERATIONS[mnemonic] = cls
        return cls

    return declare


def types_of(values: Sequence[Value]) -> tuple[Type, ...]:
    return tuple(value.type for value in values)


def users(block: Block) -> dict[Value, list[Op]]:
    """For each value that is used, the operations that use it, in program order and once per use."""
    found: dict[Value, list[Op]] = {}
    for op in block.walk():
        for operand in op.operands():
            found.setdefault(operand, []).append(op)
    return found

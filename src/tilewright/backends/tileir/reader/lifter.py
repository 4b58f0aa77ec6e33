"""The state of one kernel's translation, and its control flow."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.backends.tileir.addressing import spread
from tilewright.backends.tileir.bytecode.model import TOKEN, Entry, Node, Pointer, Ssa, Tile
from tilewright.backends.tileir.elements import dtype_of
from tilewright.backends.tileir.reader.returns import lift_returns
from tilewright.core.dtypes import DType, bool_, int64, unsigned
from tilewright.core.errors import TileUnsupportedFeatureError, TileValueError, located
from tilewright.ir.arith import constant_of
from tilewright.ir.builder import Builder
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Value, Values
from tilewright.ir.types import Type
from tilewright.tile.ops import Advance

_MOST_REPEATED = 50_000
_DEEPEST = 60
_EXITS = ("break", "continue", "return")


class Pointers(NamedTuple):
    """A tile of pointers, as one scalar pointer and int64 offsets in elements. That keeps its provenance."""

    base: Value
    offsets: Value


Rule = Callable[["Lifter", Node], Any]
Exit = Callable[[Node], Sequence[Value]]


class RuleTable(dict[str, Rule]):
    def __call__(self, *names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return register


def type_of(ssa: Ssa) -> Type:
    return Type(dtype_of(ssa.type.element), ssa.type.shape)


def _leaves(node: Node) -> bool:
    """Whether control can pass from inside this node to the end of the enclosing loop or kernel."""
    if node.name == "if":
        return any(_leaves(inner) for region in node["regions"] for inner in region.nodes)
    return node.name in _EXITS


class Lifter(Builder):
    """Tokens are dropped, since program order is one of the orders that they allow."""

    def __init__(self, rules: dict[str, Rule]) -> None:
        super().__init__(Block())
        self.rules = {**rules, "if": Lifter.branch, "for": Lifter.counted, "loop": Lifter.repeated}
        self.rules["placeholder"] = lambda lift, node: lift.bind(node.results, lift.placeholders(node.results))
        self.held: dict[Ssa, Any] = {}
        self.seen: set[Node] = set()
        self.repeats = self.depth = 0

    def kernel(self, entry: Entry) -> Block:
        self.loc = entry.loc
        try:
            self.block.args = tuple(Value(type_of(ssa), name=f"arg{n}") for n, ssa in enumerate(entry.body.args))
            for ssa, arg in zip(entry.body.args, self.block.args):
                self.held[ssa] = self.pointers(arg) if arg.dtype.is_pointer else arg
            lift_returns(entry.body)
            self.sequence(entry.body.nodes, {"return": lambda node: ()})
        except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            complaint = "an operation's operands or attributes do not fit it"
            raise TileValueError(f"the Tile IR bytecode is not a valid program: {complaint}", self.loc) from error
        self.emit(Yield())
        return self.block

    # ---- Values

    def __getitem__(self, ssa: Ssa) -> Any:
        return self.held[ssa]

    def tile(self, ssa: Ssa) -> Value:
        if not isinstance(value := self.held[ssa], Value):
            raise TypeError(f"{ssa.type} is not a tile of numbers")
        return value

    def signed_as(self, value: Value, sign: str | None) -> Value:
        """Integers are held as signed ones. The bit of an i1 is its sign."""
        if value.dtype is bool_:
            wide = self.cast(value, dtype_of("i8"))
            return self.apply("neg", wide) if sign == "signed" else wide
        return self.cast(value, unsigned(value.dtype.bitwidth)) if sign == "unsigned" else value

    def truncated(self, value: Value, dtype: DType) -> Value:
        return self.cast(self.apply("and", value, 1) if dtype is bool_ else value, dtype)

    def pointers(self, base: Value) -> Pointers:
        return Pointers(base, self.constant(0, int64))

    def pointer(self, pointers: Pointers) -> Value:
        """The scalar."""
        base, offset = pointers
        return base if constant_of(offset) == 0 else self.value(Advance(base, offset), base.dtype)

    def addresses(self, pointers: Pointers) -> Value:
        base, offsets = pointers
        assert base.dtype.pointee
        start = spread(self, self.bitcast(base, int64), offsets.shape)
        return self.apply("add", start, self.apply("mul", offsets, base.dtype.pointee.bytes))

    def relative(self, addresses: Value, base: Value) -> Pointers:
        assert base.dtype.pointee
        distances = self.apply("sub", addresses, spread(self, self.bitcast(base, int64), addresses.shape))
        return Pointers(base, self.apply("floordiv", distances, base.dtype.pointee.bytes))

    def flatten(self, values: Sequence[Ssa]) -> list[Value]:
        """What carries these values across control flow."""
        flat: list[Value] = []
        for ssa in values:
            if isinstance(held := self.held[ssa], Pointers):
                flat += held if held.offsets.shape else [self.pointer(held)]
            elif ssa.type != TOKEN:
                flat.append(self.tile(ssa))
        return flat

    def bind(self, values: Sequence[Ssa], flat: Sequence[Value]) -> None:
        """The reverse of `flatten`."""
        rest = iter(flat)
        for ssa in values:
            held: Any = None if ssa.type == TOKEN else _next(rest)
            if held and held.dtype.is_pointer:
                held = Pointers(held, _next(rest)) if ssa.type.shape else self.pointers(held)
            self.held[ssa] = held

    def placeholders(self, values: Sequence[Ssa]) -> list[Value]:
        flat = []
        for ssa in values:
            if isinstance(ssa.type, Tile) and isinstance(ssa.type.element, Pointer):
                flat.append(self.bitcast(self.constant(0, int64), type_of(ssa).dtype))
                flat += [self.constant(0, int64, ssa.type.shape)] if ssa.type.shape else []
            elif ssa.type != TOKEN:
                flat.append(self.constant(0, type_of(ssa).dtype, ssa.type.shape))
        return flat

    # ---- Control flow

    def sequence(self, nodes: Sequence[Node], exits: dict[str, Exit]) -> Sequence[Value]:
        """Translates nodes up to their terminator, and returns what its entry in `exits` makes of that."""
        self.depth += 1
        try:
            for position, node in enumerate(nodes):
                self.loc = node.loc or self.loc
                self.repeats += node in self.seen
                self.seen.add(node)
                if self.repeats > _MOST_REPEATED or self.depth > _DEEPEST:
                    raise TileUnsupportedFeatureError("the kernel has too many early exits in a row", self.loc)
                if node.name in exits:
                    return exits[node.name](node)
                if node.name == "return":
                    raise TileUnsupportedFeatureError("Tilewright cannot read a `return` inside a `for`", self.loc)
                if node.name == "if" and _leaves(node):
                    return self.fork(node, nodes[position + 1 :], exits)
                with located(self.loc):
                    made = self.rules[node.name](self, node)
                if made is not None:
                    self.held.update(zip(node.results, made if isinstance(made, list) else [made]))
                self.held.update((ssa, None) for ssa in node.results if ssa.type == TOKEN)
            raise ValueError("the region has no terminator")
        finally:
            self.depth -= 1

    def sides(self, node: Node, exits: dict[str, Exit]) -> Values:
        """An absent else yields nothing."""
        nothing = [Node("yield", [], {"values": []})]
        then, otherwise = (region.nodes or nothing for region in node["regions"])
        return self.if_(
            self.tile(node["a"]), lambda: self.sequence(then, exits), lambda: self.sequence(otherwise, exits)
        )

    def fork(self, node: Node, rest: Sequence[Node], exits: dict[str, Exit]) -> Values:
        """Our regions have no early exits, so what follows the `if` moves into each side that reaches it."""

        def carry_on(end: Node) -> Sequence[Value]:
            self.held.update(zip(node.results, [self.held[ssa] for ssa in end["values"]], strict=True))
            return self.sequence(rest, exits)

        return self.sides(node, {**exits, "yield": carry_on})

    def handed(self, end: Node) -> list[Value]:
        return self.flatten(end["values"])

    def branch(self, node: Node) -> None:
        self.bind(node.results, self.sides(node, {"yield": self.handed}))

    def counted(self, node: Node) -> None:
        (body,), sign = node["regions"], "unsigned" if node["unsigned"] else "signed"
        start, stop, step = (self.signed_as(self.tile(ssa), sign) for ssa in node["values"][:3])

        def trip(index: Value, *carried: Value) -> Sequence[Value]:
            self.bind(body.args, [self.cast(index, type_of(body.args[0]).dtype), *carried])
            return self.sequence(body.nodes, {"continue": self.handed})

        self.bind(node.results, self.for_(start, stop, step, self.flatten(node["values"][3:]), trip))

    def repeated(self, node: Node) -> None:
        """If what `break` hands on has other types than what `continue` does, the loop carries both."""
        (body,), initial = node["regions"], self.flatten(node["values"])
        apart = [ssa.type for ssa in node.results] != [ssa.type for ssa in body.args]
        skipped = len(initial) if apart else 0

        def trip(*carried: Value) -> Sequence[Value]:
            self.bind(body.args, carried)
            exits: dict[str, Exit] = {
                "continue": lambda end: [self.constant(True, bool_), *self.handed(end), *carried[len(initial) :]],
                "break": lambda end: [self.constant(False, bool_), *carried[:skipped], *self.handed(end)],
            }
            return self.sequence(body.nodes, exits)

        results = self.loop(initial + (self.placeholders(node.results) if apart else []), trip)
        self.bind(node.results, results[skipped:])


def _next(values: Iterator[Value]) -> Value:
    if (value := next(values, None)) is None:
        raise ValueError("too few values are handed on")
    return value

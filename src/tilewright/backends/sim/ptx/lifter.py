"""Turning a PTX function into thread IR: its registers become variables, and its jumps a program counter."""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilewright.backends.sim.ptx.syntax import Declared, Function, Instruction, Unsupported, items
from tilewright.core import dtypes
from tilewright.core.dtypes import DType, bool_, int32, uint8, uint32, uint64
from tilewright.ir.arith import FUNCTIONS
from tilewright.ir.builder import Builder, Number
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Handle
from tilewright.thread import ops, simt
from tilewright.thread.kernel import Kernel

# Generic addresses tell their memory by their top byte, which is 0 for global memory.
WINDOW_SHIFT = 56
SHARED_WINDOW, LOCAL_WINDOW, TABLE_WINDOW = 1, 2, 3
MOST_CALL_DEPTH = 16

Rule = Callable[["Lifter", Instruction], None]
RULES: dict[str, Rule] = {}

_LANE_MASKS = {"eq": (1, 0), "lt": (1, -1), "le": (2, -1), "ge": (-1, 0), "gt": (-2, 0)}
"""Each is `(first << lane) + second`."""
_SPECIAL = re.compile(r"%(n?(?:tid|ctaid|clusterid)\.[xyz]|cluster_n?cta(?:id\.[xyz]|rank)|laneid|warpid)")


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def number_of(text: str) -> int | float | None:
    if hexadecimal := re.fullmatch(r"(-?)0([fFdD])([0-9a-fA-F]{8}|[0-9a-fA-F]{16})", text):
        (number,) = struct.unpack(f">{hexadecimal[2].lower()}", bytes.fromhex(hexadecimal[3]))
        return -number if hexadecimal[1] else number
    if integer := re.fullmatch(r"(-?)(0[xX][0-9a-fA-F]+|0[bB][01]+|0[0-7]*|[1-9]\d*)U?", text):
        return int(integer[1] + integer[2], 8 if re.fullmatch(r"0\d+", integer[2]) else 0)
    return float(text) if re.fullmatch(r"-?\d+\.\d*(?:[eE][-+]?\d+)?", text) else 32 if text == "WARP_SZ" else None


@dataclass
class Private:
    """Bytes that each thread has a copy of: its local memory, or the module's data, which it may only read."""

    variable: Value
    offsets: dict[Declared, int] = field(default_factory=dict)
    image: bytearray = field(default_factory=bytearray)

    def place(self, declared: Declared) -> int:
        if declared not in self.offsets:
            self.offsets[declared] = len(self.image)
            for number in map(number_of, declared.values):
                if number is None:
                    raise Unsupported("data that holds addresses")
                self.image += bits_of(number, declared.bits).to_bytes(declared.bits // 8, "little")
            self.image += bytes(((declared.count or 0) - len(declared.values)) * declared.bits // 8)
            self.image += bytes(-len(self.image) % 16)
            self.variable.type = Handle(uint8, (len(self.image),))
        return self.offsets[declared]


def bits_of(number: int | float, width: int) -> int:
    if isinstance(number, float):
        return int.from_bytes(struct.pack({16: "<e", 32: "<f", 64: "<d"}[width], number), "little")
    return number % (1 << width)


class Lifter(Builder):
    """Lifts one piece of foreign code into `block`. `shared` holds the offsets of the kernel's `__shared__` data."""

    def __init__(self, kernel: Kernel, functions: dict[str, Function], shared: dict[Declared, int]) -> None:
        super().__init__(Block())
        self.kernel, self.functions, self.shared = kernel, functions, shared
        self.declarations = Block()
        self.cells: dict[tuple[Declared, object], Value] = {}
        self.bound: dict[Declared, Declared] = {}
        """For each parameter of a function that is being called, the caller's."""
        self.depth = 0
        self.private = {window: Private(self.variable(uint8)) for window in (LOCAL_WINDOW, TABLE_WINDOW)}

    def finish(self) -> Block:
        tables = self.private[TABLE_WINDOW]
        with self.inside(self.declarations):
            if tables.image:
                octets = tuple(self.constant(octet, uint8) for octet in tables.image)
                self.emit(ops.Set(tables.variable, self.value(ops.Concat(octets), uint8, (len(octets),))))
        return Block(ops=self.declarations.ops + self.block.ops)

    def apply(self, function: str, *args: Value | Number, **modes: Any) -> Value:
        """No assembler has seen inline PTX yet, so its operands may not suit its instruction."""
        row, dtype = FUNCTIONS[function], next(arg.dtype for arg in args if isinstance(arg, Value))
        if len(args) != row.arity or dtype.kind.value not in row.kinds or dtype.is_storage_only:
            raise Unsupported
        return super().apply(function, *args, **modes)

    # ---- Registers

    def variable(self, dtype: DType) -> Value:
        with self.inside(self.declarations):
            return self.emit(ops.Variable(), Handle(dtype))[0]

    def get(self, variable: Value) -> Value:
        return self.value(ops.Get(variable), variable.dtype)

    def cell(self, declared: Declared, key: object) -> Value:
        """The variable for a register by its name, or for a part of a parameter by its offset."""
        declared = self.bound.get(declared, declared)
        if (declared, key) not in self.cells:
            width = 64 if declared.space == "param" else declared.bits
            if width not in (1, 8, 16, 32, 64):
                raise Unsupported(f"registers of {width} bits")
            self.cells[declared, key] = self.variable(bool_ if width == 1 else dtypes.unsigned(width))
        return self.cells[declared, key]

    def lookup(self, at: Instruction, name: str) -> Declared:
        found = at.scope.get(name) or at.scope.get(re.sub(r"\d+$", "<>", name))
        if not isinstance(found, Declared):
            raise Unsupported(f"the operand {name}")
        return found

    def as_type(self, bits: Value, dtype: DType, count: int = 1) -> Value:
        """The low bits of a register, as `count` elements."""
        if dtype is bool_:
            return self.cast(bits, bool_)
        return self.bitcast(self.cast(bits, dtypes.unsigned(dtype.bitwidth * count)), dtype)

    def put(self, variable: Value, value: Value) -> None:
        """A narrower integer is extended as its sign says."""
        if value.dtype.is_float or value.shape:
            value = self.bitcast(value, dtypes.unsigned(value.dtype.bitwidth * value.size))
        self.emit(ops.Set(variable, self.cast(value, variable.dtype)))

    def read(self, at: Instruction, text: str, dtype: DType, count: int = 1) -> Value:
        if text.startswith("!"):
            return self.apply("not", self.read(at, text[1:], bool_))
        if (number := number_of(text)) is not None:
            bits = self.constant(bits_of(number, dtype.bitwidth * count), uint64)
        elif text.startswith("{"):
            part = dtypes.unsigned(dtype.bitwidth * count // len(items(text)))
            parts = tuple(self.read(at, item, part) for item in items(text))
            bits = self.bitcast(self.value(ops.Concat(parts), part, (len(parts),)), dtypes.unsigned(dtype.bitwidth))
            bits = self.value(ops.Pick(bits, 0, ()), bits.dtype)
        else:
            name, _, offset = text.partition("+")
            bits = self._named(at, name)
            if offset:
                bits = self.apply("add", bits, self.read(at, offset, bits.dtype))
        return self.as_type(bits, dtype, count)

    def _named(self, at: Instruction, name: str) -> Value:
        if special := _SPECIAL.fullmatch(name):
            return self.special(special[1])
        if name.startswith("%lanemask_") and name[-2:] in _LANE_MASKS:
            first, second = _LANE_MASKS[name[-2:]]
            return self.apply("add", self.apply("shl", first, self.special("laneid")), second)
        if name in ("%clock", "%clock64", "%globaltimer"):
            return self.value(simt.Clock(), uint64)
        declared = self.lookup(at, name)
        if declared.space == "reg":
            return self.get(self.cell(declared, name))
        if declared.count is None or declared.space == "param":
            raise Unsupported(f"the address of {name}")
        if declared.space == "shared":
            return self.apply("add", self.value(ops.SharedBase(), int32), self._shared_offset(declared))
        window = LOCAL_WINDOW if declared.space == "local" else TABLE_WINDOW
        return self.constant(window << WINDOW_SHIFT | self.private[window].place(declared), uint64)

    def _shared_offset(self, declared: Declared) -> int:
        if declared not in self.shared:
            alignment = max(declared.alignment, declared.bits // 8)
            self.shared[declared] = -(-self.kernel.shared_bytes // alignment) * alignment
            self.kernel.shared_bytes = self.shared[declared] + (declared.count or 0) * declared.bits // 8
        return self.shared[declared]

    def special(self, name: str) -> Value:
        return self.value(ops.Special(name), int32)

    def write(self, at: Instruction, text: str, value: Value) -> None:
        if text.startswith("{"):
            names = items(text)
            parts = self.bitcast(value, dtypes.unsigned(value.dtype.bitwidth // len(names)))
            for number, name in enumerate(names):
                self.write(at, name, self.value(ops.Pick(parts, number, ()), parts.dtype))
        elif text != "_":
            self.put(self.cell(self.lookup(at, text), text), value)

    # ---- Control flow

    def run(self, function: Function) -> None:
        counter, order = self.variable(int32), _nest(function, range(len(function.blocks)), 0)
        ranks = {number: rank for rank, number in enumerate(_flattened(order))}

        def jump(number: int) -> None:
            self.emit(ops.Set(counter, self.constant(ranks.get(number, -1), int32)))

        def basic_block(number: int) -> None:
            for instruction in function.blocks[number]:
                self.guarded(instruction, partial(self.lift, instruction))
            taken, *other = function.successors(number)
            jump(other[0] if other else taken)
            if other:
                self.guarded(function.blocks[number][-1], partial(jump, taken))

        def sequence(parts: Nest) -> None:
            for part in parts:
                if isinstance(part, int):
                    self.if_(self.apply("eq", self.get(counter), ranks[part]), partial(basic_block, part))
                else:
                    self.loop((), partial(iteration, part))

        def iteration(parts: Nest) -> Sequence[Value]:
            sequence(parts)
            inside = [ranks[number] for number in _flattened(parts)]
            past_first = self.cast(self.apply("sub", self.get(counter), inside[0]), uint32)
            return [self.apply("lt", past_first, len(inside))]

        jump(0)
        sequence(order)

    def guarded(self, instruction: Instruction, body: Callable[[], None]) -> None:
        if instruction.guard:
            self.if_(self.read(instruction, instruction.guard, bool_), body)
        else:
            body()

    def lift(self, instruction: Instruction) -> None:
        """What cannot be lifted stays as PTX, and stops the simulation only if a thread comes to it."""
        try:
            with self.inside(Block()) as lifted:
                if instruction.name not in RULES:
                    raise Unsupported
                RULES[instruction.name](self, instruction)
            self.block.ops += lifted.ops
        except (Unsupported, LookupError, TypeError, ValueError):
            self.emit(simt.Ptx(f"{instruction.opcode} {', '.join(instruction.operands)}".strip()))


@rule("bra ret")
def _jump(lifter: Lifter, at: Instruction) -> None:
    """The end of the basic block sees to it."""


@rule("trap")
def _trap(lifter: Lifter, at: Instruction) -> None:
    lifter.emit(ops.Fail("foreign code has trapped"))


@rule("call")
def _call(lifter: Lifter, at: Instruction) -> None:
    (name,) = (operand for operand in at.operands if not operand.startswith("("))
    if name == "__assertfail":
        lifter.emit(ops.Fail("in CUDA C++"))
        return
    callee = lifter.functions[name]
    given = [lifter.lookup(at, item) for operand in at.operands if operand != name for item in items(operand)]
    if lifter.depth == MOST_CALL_DEPTH or not lifter.bound.keys().isdisjoint(callee.parameters):
        raise Unsupported("recursion")
    outer, lifter.bound = lifter.bound, lifter.bound | dict(zip(callee.parameters, given, strict=True))
    lifter.depth += 1
    lifter.run(callee)
    lifter.bound, lifter.depth = outer, lifter.depth - 1


Nest = list["int | Nest"]
"""Basic blocks by number, and loops, in an order in which only the jumps back to a loop's start go backwards."""


def _nest(function: Function, members: Sequence[int], head: int, is_loop: bool = False) -> Nest:
    """Lanes that part at a branch thus meet again as early as they can, as they do on the hardware."""
    targets = set(members) - ({head} if is_loop else set())
    successors = {number: targets.intersection(function.successors(number)) for number in members}

    def beyond(number: int) -> set[int]:
        found, pending = set[int](), [number]
        while pending:
            pending += (fresh := successors[pending.pop()] - found)
            found |= fresh
        return found

    reach = {number: beyond(number) for number in members}
    left, nest = sorted(reach[head] | {head}, key=lambda number: (-len(reach[number] | {number}), number)), Nest()
    while left:
        cycle = [number for number in left if number in reach[left[0]] and left[0] in reach[number]]
        if cycle:
            entered = {to for number in members if number not in cycle for to in successors[number]}
            nest.append(_nest(function, cycle, min(entered.intersection(cycle) or cycle), is_loop=True))
        else:
            nest.append(left[0])
        left = [number for number in left[1:] if number not in cycle]
    return nest


def _flattened(nest: Nest) -> Iterator[int]:
    for part in nest:
        yield from [part] if isinstance(part, int) else _flattened(part)

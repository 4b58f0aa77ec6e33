"""Messages between blocks, and between launches.

No block waits for one that may not have started, so these finish on any grid. Each protocol is a
single statement, which shrinking keeps whole or not at all.
"""

import textwrap
from dataclasses import dataclass, replace

from fuzz.arrays import Alternating
from fuzz.moves.memory import ZERO
from fuzz.values import Tile
from fuzz.writer import Memory, Writer
from tilewright.core import dtypes as dt

_REACH = 3  # of the numbers in a message
_LET_DEPENDENTS_START = "ct.grid_dependency_control_launch_dependents()\n"
_SIDES = (16, 32, 64, 64, 128)


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")


@dataclass(frozen=True)
class _Flag:
    """A counter in global memory that starts at 0. A wide one is a tile, whose elements count together."""

    w: Writer
    array: Memory
    scope: str

    @staticmethod
    def new(w: Writer, width: int = 1) -> "_Flag":
        return _Flag(w, w.memory(w.layout(dt.int32, (width,), (0, 0))), w.mostly("DEVICE", "SYS"))

    def _options(self, *orders: str) -> str:
        return f"memory_order=ct.MemoryOrder.{self.w.choice(orders)}, memory_scope=ct.MemoryScope.{self.scope}"

    def _atomic(self, function: str, operand: str, *orders: str) -> str:
        (width,) = self.array.shape
        where = f"ct.arange({width}, dtype=ct.int32)" if width > 1 else "0"
        return f"ct.atomic_{function}({self.array}, {where}, {operand}, {self._options(*orders)})"

    def _load(self, order: str) -> str:
        return f"ct.load({self.array}, 0, {self.array.shape[0]}, {self._options(order)})"

    def _acquire(self) -> str:
        return self.w.choice([self._load("ACQUIRE"), self._atomic("or", "0", "ACQUIRE", "ACQ_REL")])

    def wait_for(self, value: str) -> str:
        """It acquires on every poll, or once afterwards with a read whose value is not used."""
        if self.w.chance(0.5):
            return f"while ct.min({self._acquire()}) < {value}:\n    pass"
        return f"while ct.min({self._load('RELAXED')}) < {value}:\n    pass\n{self._acquire()}"

    def raise_to(self, value: str) -> str:
        """A release, from one less than `value`."""
        tile = f"ct.full({self.array.shape}, {value}, ct.int32)"
        stored = f"ct.store({self.array}, 0, {tile}, {self._options('RELEASE')})"
        function, operand = self.w.choice([("add", "1"), ("max", value), ("xchg", value)])
        return self.w.choice([stored, self._atomic(function, operand, "RELEASE", "ACQ_REL")])

    def count_one(self) -> str:
        return self._atomic("add", "1", "RELEASE", "ACQ_REL")

    def if_last(self, count: int, body: str) -> str:
        """Every block releases. The last of each `count` acquires, and runs `body`."""
        if self.w.chance(0.5):
            return f"if {self._atomic('add', '1', 'ACQ_REL')} % {count} == {count - 1}:\n{_indented(body)}"
        acquiring = f"{self._acquire()}\n{body}"
        return f"if {self._atomic('add', '1', 'RELEASE')} % {count} == {count - 1}:\n{_indented(acquiring)}"


def _slots(w: Writer, count: int, side: int) -> Memory:
    """Room for so many square messages, one under the other."""
    dtype = w.choice([dt.float16, dt.bfloat16, dt.float16, dt.int8, dt.float32, dt.int32])
    return w.memory(w.layout(dtype, (count * side, side), (-_REACH, _REACH)))


def _count(w: Writer, number: int) -> str:
    """A number that is an argument, that the producer of a pipeline loads for itself, or that it must be sent."""
    counts = w.input(dt.int32, (2048,), (number, number))
    ordered = "memory_order=ct.MemoryOrder.RELAXED, memory_scope=ct.MemoryScope.DEVICE"
    loaded = [f"ct.load({counts}, 0, (){options})" for options in ("", f", {ordered}")]
    loaded.append(f"ct.max(ct.load({counts}, 0, 2048))")
    return w.choice([w.argument("n", number), w.choice(loaded)])


def _received(w: Writer, slots: Memory, slot: str) -> tuple[str, Tile]:
    """Lines that read a message, and what they make of it. Mostly other threads read an element than wrote it."""
    side, name = slots.shape[1], w.name("got")
    shape = (side, side)
    if slots.dtype.bitwidth <= 16 and w.chance(0.6):  # as the operand of a loop that back ends pipeline
        step, total = w.choice([16, side]), dt.int32 if slots.dtype is dt.int8 else dt.float32
        weights, k = w.input(slots.dtype, shape, (-1, 1)), w.name("k")
        left = f"ct.load({slots}, ({slot}, {k}), {(side, step)}, {ZERO})"
        right = f"ct.load({weights}, ({k}, 0), {(step, side)}, {ZERO})"
        lines = f"{name} = ct.zeros({shape}, ct.{total})\n"
        lines += f"for {k} in range({_count(w, side // step)}):\n    {name} = ct.mma({left}, {right}, {name})"
        return lines, Tile(name, total, shape, -side * _REACH, side * _REACH)
    ramp = f"ct.arange({side}, dtype=ct.int32)"
    forms = [
        f"ct.load({slots}, ({slot}, 0), {shape})",
        f"ct.load({slots}, (0, {slot}), {shape}, order='F')",
        f"ct.gather({slots}, ((({slot}) * {side} + ({ramp} ^ 5))[:, None], {ramp}[None, :]))",
    ]
    return f"{name} = {w.choice(forms)}", Tile(name, slots.dtype, shape, -_REACH, _REACH)


def _sent(slots: Memory, slot: str, tile: Tile, salt: str) -> str:
    """A line that stores a message which depends on every element of `tile`, and on the scalar `salt`."""
    mixed = f"(({tile.to(dt.int32)} + {salt}) % {2 * _REACH + 1} - {_REACH})"
    return f"ct.store({slots}, ({slot}, 0), {mixed}.astype(ct.{slots.dtype}))"


def _side(w: Writer) -> int:
    return w.choice(_SIDES)


def _every_block_arrives_once(w: Writer) -> bool:
    return not w.depth and not any("return" in statement.text for statement in w.statements)


def relay(w: Writer) -> None:
    """Blocks draw tickets, and in that order each makes the next message from the last one."""
    slots, ticket = _slots(w, 2, _side(w)), w.name("ticket")
    tickets, turn = w.memory(w.layout(dt.int32, (1,), (0, 0))), _Flag.new(w, w.mostly(1, 4, 64))
    reading, message = _received(w, slots, f"{ticket} % 2")
    lines = [
        f"{ticket} = ct.atomic_add({tickets}, 0, 1, memory_order=ct.MemoryOrder.RELAXED)",
        turn.wait_for(ticket),
        reading,
        _sent(slots, f"({ticket} + 1) % 2", message, ticket),
        turn.raise_to(f"{ticket} + 1"),
    ]
    w.write("\n".join(lines))


def gather_in_last_block(w: Writer) -> None:
    """Every block leaves a message, and the last to finish adds them all up, as in a split matmul."""
    if not _every_block_arrives_once(w):
        return
    side = min(_side(w), 64)
    slots, total, slot = _slots(w, w.blocks, side), w.name("total"), w.name("slot")
    reading, message = _received(w, slots, slot)
    adding = _indented(f"{reading}\n{total} += {message.to(dt.int32)}")
    finish = f"{total} = ct.zeros({message.shape}, ct.int32)\nfor {slot} in range({w.blocks}):\n{adding}\n"
    finish += f"ct.store({w.output(dt.int32, message.shape)}, (0, 0), {total})"
    own = w.partner(message.shape, dt.int32).within(-99, 99)
    w.write(f"{_sent(slots, 'b', own, 'b')}\n{_Flag.new(w).if_last(w.blocks, finish)}")


def overwrite_in_last_block(w: Writer) -> None:
    """Every block reads a message and says so before it uses it. The last one overwrites the message."""
    if not _every_block_arrives_once(w):
        return
    slots = _slots(w, 1, min(_side(w), 64))
    reading, message = _received(w, slots, "0")
    overwriting = _Flag.new(w).if_last(w.blocks, _sent(slots, "0", message, "1"))
    w.write(f"{reading}\n{overwriting}\n{w.storing(message)}")


def to_itself(w: Writer) -> None:
    """A block makes each message from its last one, and keeps them in a slot of its own."""
    slots, turn = _slots(w, w.blocks, min(_side(w), 64)), w.name("turn")
    reading, message = _received(w, slots, "b")
    sending = _sent(slots, "b", message, turn)
    sending = w.mostly(sending, f"if {w.mostly(f'{turn} != 1', w.condition())}:\n{_indented(sending)}")
    w.write(f"for {turn} in range({_count(w, 3)}):\n{_indented(reading)}\n{_indented(sending)}")


def _alternating(w: Writer, even: Memory, odd: Memory) -> Memory:
    """An argument that is one array, and in the next launch another of the same layout."""
    return replace(even, text=w.argument("a", Alternating(w.arguments[even.text], w.arguments[odd.text])))


def _another(w: Writer, like: Memory, **changes: tuple[int, int]) -> Memory:
    return w.memory(replace(w.arguments[like.text], buffer=w.name("m"), **changes))


def _from_another_block(w: Writer, slots: Memory) -> tuple[str, Tile]:
    return _received(w, slots, f"(b + {w.randrange(w.blocks)}) % {w.blocks}")


def from_the_last_launch(w: Writer) -> None:
    """Each block reads what another stored in the launch before. The two arrays change places at each launch."""
    w.launches = w.repeats = w.randint(2, 4)
    w.dependent = w.waits = w.chance(0.7)
    one = _slots(w, w.blocks, min(_side(w), 64))
    other = _another(w, one)
    reading, message = _from_another_block(w, _alternating(w, one, other))
    early = _LET_DEPENDENTS_START * w.chance(0.7)
    w.write(f"{early}{reading}\n{_sent(_alternating(w, other, one), 'b', message, 'b')}")


def between_running_launches(w: Writer) -> None:
    """The second of two launches starts early, and waits for a flag alone. Nothing else may be in the kernel.

    It reads what the first has stored, or overwrites what the first has read. Either way, the kernel only
    reads one array and only writes another, and so its compiler sees nothing that the flag orders.
    """
    w.launches, w.dependent = 2, True
    shared = _slots(w, w.blocks, min(_side(w), 64))
    unread, unwritten = _another(w, shared), _another(w, shared)
    done, at_once = _Flag.new(w), w.input(dt.int32, (1,), (0, 0))
    due = _alternating(w, at_once, _another(w, at_once, values=(w.blocks, w.blocks)))
    waiting = done.wait_for(f"ct.load({due}, 0, ())")
    overwrites = w.chance(0.5)
    source, target = ((shared, unwritten), (unread, shared)) if overwrites else ((unwritten, shared), (shared, unread))
    reading, message = _from_another_block(w, _alternating(w, *source))
    storing = _sent(_alternating(w, *target), "b", message, "b")
    steps = [reading, done.count_one(), storing] if overwrites else [reading, storing, done.count_one()]
    w.write(_LET_DEPENDENTS_START + "\n".join([waiting, *steps]))


def pass_messages(w: Writer) -> None:
    """Writes a kernel's body around one or two protocols."""
    if w.chance(0.2):
        between_running_launches(w)
        return
    if w.chance(0.3):
        from_the_last_launch(w)
    for _ in range(w.mostly(1, 2) - (w.launches > 1)):
        w.go_on(w.mostly(0, 1, 2))
        w.choice([relay, gather_in_last_block, overwrite_in_last_block, to_itself])(w)
    w.go_on(w.mostly(0, 1, 2))

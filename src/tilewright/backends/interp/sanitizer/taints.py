"""Elements that are harmless until they are used: undetermined padding, a quotient by zero.

Tile code computes on whole tiles and discards what it does not need, so making such an element is
no fault. Each one is followed instead, and reported if it reaches memory, an index or a branch.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from tilewright.backends.base import Grid
from tilewright.backends.interp.accesses import Indexed, Tiled, covered, footprint
from tilewright.backends.interp.operations import mma_corners, rules
from tilewright.backends.interp.state import Frame, Observer, at_position, excerpt, first_position
from tilewright.core.dtypes import float64
from tilewright.core.errors import TileCheckError
from tilewright.core.modes import PaddingMode
from tilewright.ir import numerics
from tilewright.ir.arith import Bitcast, Cast, Elementwise, Select
from tilewright.ir.nodes import Op, Value, Values
from tilewright.ir.numerics import Array
from tilewright.tile import notes, ops

_MOVES = (ops.Reshape, ops.Broadcast, ops.Permute, ops.Cat, ops.Extract, ops.Insert)


@dataclass
class _Marks:
    """One block's tainted values. An element's mark is its origin's position, counted from 1, or 0."""

    of: dict[Value, Array] = field(default_factory=dict)
    origins: list[tuple[Op, str]] = field(default_factory=list)

    def __getitem__(self, value: Value) -> Array:
        return self.of[value] if value in self.of else np.zeros(value.shape, np.int32)

    def set(self, value: Value, marks: Array | None) -> None:
        if marks is not None and marks.any():
            self.of[value] = np.broadcast_to(marks, value.shape)
        else:
            self.of.pop(value, None)


class Taint(Observer):
    """Follows one kind of element. A subclass says where it arises."""

    subject: ClassVar[str]
    matters_in: ClassVar[frozenset[str]] = frozenset({"memory", "an index", "a branch"})

    def __init__(self) -> None:
        self.blocks: dict[Grid, _Marks] = defaultdict(_Marks)

    def arises(self, frame: Frame, op: Op) -> tuple[Array, str] | None:
        """Which elements of the result `op` taints, if it may, and words that introduce its source line."""
        raise NotImplementedError

    def survives(self, frame: Frame, op: Op, result: Value) -> Array | bool:
        """Which elements of the result stay tainted if they are made from tainted ones."""
        return True

    def after(self, frame: Frame, op: Op) -> None:
        marks = self.blocks[frame.block]
        if marks.of:
            inherits = any(value in marks.of for inner in op.walk() for value in inner.operands())
            spread = _spread(frame, op, marks) if inherits else None
            for result in op.results:
                marks.set(result, None if spread is None else spread * self.survives(frame, op, result))
        if (fresh := self.arises(frame, op)) and fresh[0].any():
            marks.origins.append((op, fresh[1]))
            inherited = marks[op.results[0]]
            marks.set(op.results[0], np.where(fresh[0] & (inherited == 0), len(marks.origins), inherited))

    def copy(self, frame: Frame, targets: Values, sources: Values) -> None:
        marks = self.blocks[frame.block]
        for target, found in zip(targets, [marks.of.get(source) for source in sources]):
            marks.set(target, found)

    def retire(self, frame: Frame) -> None:
        self.blocks.pop(frame.block, None)

    def branch(self, frame: Frame, op: Op, deciders: Values) -> None:
        self._forbid(frame, op, "a branch", deciders)

    def before(self, frame: Frame, op: Op) -> None:
        marks = self.blocks[frame.block]
        if not marks.of or not any(value in marks.of for value in op.operands()):
            return
        if isinstance(op, Tiled | ops.Extract | ops.Insert):
            self._forbid(frame, op, "an index", op.index)
        elif isinstance(op, Indexed):
            used = _maybe_used(frame, op, marks)
            self._forbid(frame, op, "an index", (*op.indices, op.mask) if op.mask else op.indices, used)
        elif isinstance(op, ops.View | ops.Advance | ops.ListItem):
            self._forbid(frame, op, "an index", tuple(op.operands()))
        elif isinstance(op, ops.Assert):
            self._forbid(frame, op, "a branch", (op.condition,))

        if isinstance(op, ops.Store | ops.Scatter):
            self._forbid(frame, op, "memory", (op.tile,), footprint(op, frame)[0])
        elif isinstance(op, ops.Atomic):
            written = (op.update, op.expected) if op.expected else (op.update,)
            self._forbid(frame, op, "memory", written, footprint(op, frame)[0])

    def _forbid(self, frame: Frame, op: Op, use: str, values: Values, used: Array | bool = True) -> None:
        marks = self.blocks[frame.block]
        for value in values:
            if use not in self.matters_in or value not in marks.of or not (found := marks[value] * used).any():
                continue
            position = first_position(found)
            origin, introduction = marks.origins[found[position] - 1]
            if use == "memory" and isinstance(op, Tiled | Indexed):
                active, addresses = footprint(op, frame)
                use = frame.launch.element_name(int(addresses[found[active] > 0][0]), frame[op.view])
            raise TileCheckError(
                f"{self.subject} reaches {use} in {frame}{at_position(position)}.\n"
                f"{introduction}:{excerpt(origin)}\nIt is used here:",
                op.loc,
            )


def _maybe_used(frame: Frame, op: Indexed, marks: _Marks) -> Array:
    """The positions that neither a sound mask nor a sound index switches off."""
    used = frame[op.mask] | (marks[op.mask] > 0) if op.mask else np.array(True)
    for index, extent in zip(op.indices if op.checked else (), frame[op.view].extents):
        used = used & ((frame[index] >= 0) & (frame[index] < extent) | (marks[index] > 0))
    return used


def _greatest(*marks: Array) -> Array:
    return functools.reduce(np.maximum, marks)


def _spread(frame: Frame, op: Op, marks: _Marks) -> Array | None:
    """The marks of the results, from those of the operands."""
    match op:
        case Select(condition, if_true, if_false):
            return _greatest(marks[condition], np.where(frame[condition], marks[if_true], marks[if_false]))
        case Elementwise("and" | "or" | "mul" as function, args) if not op.result.dtype.is_float:
            # A sound operand that decides the result hides the other: false in `and`, for one.
            hides = [(marks[it] == 0) & ((~frame[it] if function == "or" else frame[it]) == 0) for it in args]
            return _greatest(*map(marks.__getitem__, args)) * ~(hides[0] | hides[1])
        case Bitcast(source) if source.size != op.result.size:
            pieces = np.repeat(marks[source], max(op.result.size // source.size, 1))
            return pieces.reshape(*op.result.shape, -1).max(axis=-1)
        case Elementwise() | Cast() | Bitcast() | ops.Assume():
            return _greatest(*map(marks.__getitem__, op.operands()))
        case ops.Take(source, indices, axis):
            taken = np.take_along_axis(marks[source], frame[indices] % source.shape[axis], axis)
            return _greatest(taken, marks[indices])
        case ops.Reduce() | ops.Scan():
            inputs = _greatest(*(marks[value] for inner in op.walk() for value in inner.operands()))
            if isinstance(op, ops.Reduce):
                return inputs.max(op.axis, keepdims=True)
            flipped = (op.axis,) if op.reverse else ()
            return np.flip(np.maximum.accumulate(np.flip(inputs, flipped), op.axis), flipped)
        case ops.Mma(a, b, acc):
            left, right, total = mma_corners(op)
            rows, columns = marks[a][left].max(-1, keepdims=True), marks[b][right].max(-2, keepdims=True)
            spread = np.array(marks[acc])
            spread[total] = _greatest(rows, columns, spread[total])
            return spread
        case ops.Gather(fill=fill):
            return marks[fill] * ~footprint(op, frame)[0]
    if not isinstance(op, _MOVES):
        return None
    shadow = Frame(frame.launch, frame.block, {value: marks[value] for value in op.operands()})
    if isinstance(op, ops.Extract | ops.Insert):
        shadow.update((index, frame[index]) for index in op.index)
    return rules[op](op, shadow)


class Padding(Taint):
    subject = "Undetermined padding"

    def arises(self, frame: Frame, op: Op) -> tuple[Array, str] | None:
        if isinstance(op, ops.Gather) and isinstance(op.fill.op, notes.Undetermined):
            if not (outside := ~footprint(op, frame)[0]).any():
                return None
            index = [int(frame[each][first_position(outside)]) for each in op.indices]
            where = f"Element {index}, which is outside {frame.launch.describe(frame[op.view])},"
            return outside, f"{where} is loaded without a padding_mode"
        if not isinstance(op, ops.Load) or op.padding is not PaddingMode.UNDETERMINED:
            return None
        if covered(op, frame)[0].extents == op.result.shape:
            return None
        tile = f"Tile {tuple(frame.integers(op.index))} of {frame.launch.describe(frame[op.view])},"
        return ~footprint(op, frame)[0], f"{tile} is loaded without a padding_mode"


class DivisionByZero(Taint):
    subject = "The result of an integer division by zero"

    def arises(self, frame: Frame, op: Op) -> tuple[Array, str] | None:
        match op:
            case Elementwise("div" | "floordiv" | "cdiv" | "rem" | "mod", (_, by)) if by.dtype.is_integer:
                return frame[by] == 0, "The divisor is zero here"
        return None


class Overflow(Taint):
    """Wrapping is how hashes work, so it only matters in an index, and not once the bits are mixed or cut."""

    subject = "The result of a signed overflow"
    matters_in = frozenset({"an index"})
    _UNWRAPPED: ClassVar[dict[str, Callable[..., Array]]] = {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "neg": np.negative,
        "shl": lambda x, amount: x * np.exp2(amount.clip(0, 64)),
    }

    def arises(self, frame: Frame, op: Op) -> tuple[Array, str] | None:
        match op:
            case Elementwise(function, args) if function in self._UNWRAPPED and args[0].dtype.is_signed:
                exact = self._UNWRAPPED[function](*[frame[arg].astype(np.float64) for arg in args])
            case Cast(source) if source.dtype.is_signed and op.result.dtype.is_signed:
                exact = frame[source].astype(np.float64)
            case _:
                return None
        dtype = op.result.dtype
        return np.abs(exact - frame[op.result]) > dtype.limits[1], f"This does not fit in {dtype.name}"

    def survives(self, frame: Frame, op: Op, result: Value) -> bool:
        if isinstance(op, Elementwise) and op.function in ("and", "xor", "shr", "mod", "rem"):
            return not result.dtype.is_integer
        return not isinstance(op, Bitcast)


class NewNans(Taint):
    subject = "A NaN"
    matters_in = frozenset({"memory"})

    def arises(self, frame: Frame, op: Op) -> tuple[Array, str] | None:
        if not isinstance(op, Elementwise | ops.Reduce | ops.Scan | ops.Mma) or not op.results[0].dtype.is_float:
            return None
        if not (made := _is_nan(frame, op.results[0])).any():
            return None
        given = {value: _is_nan(frame, value).astype(np.int32) for value in op.operands()}
        inherited = _spread(frame, op, _Marks(given))
        what = op.function if isinstance(op, Elementwise) else op.mnemonic
        return made & (inherited == 0), f"This `{what}` makes it, from operands that are not NaN"

    def survives(self, frame: Frame, op: Op, result: Value) -> Array:
        return _is_nan(frame, result)


class NewInfinities(Taint):
    """It is followed even where it turns finite again: a norm whose sum has overflowed gives zeros."""

    subject = "The result of an overflow to infinity"
    matters_in = frozenset({"memory"})

    def arises(self, frame: Frame, op: Op) -> tuple[Array, str] | None:
        may_overflow = isinstance(op, Elementwise | Cast | ops.Reduce | ops.Scan | ops.Mma)
        if not may_overflow or not (dtype := op.results[0].dtype).is_float:
            return None
        if not (made := np.isinf(_as_float64(frame, op.results[0]))).any():
            return None
        given = {value: (~np.isfinite(_as_float64(frame, value))).astype(np.int32) for value in op.operands()}
        made = made & (_spread(frame, op, _Marks(given)) == 0) & ~_is_pole(frame, op)
        what = op.function if isinstance(op, Elementwise) else op.mnemonic
        return made, f"This `{what}` overflows {dtype.name}, from finite operands"


def _is_pole(frame: Frame, op: Op) -> Array:
    """Where an infinity is the exact result."""
    match op:
        case Elementwise("div", (_, zero)) | Elementwise("log" | "log2" | "rsqrt" | "pow", (zero, *_)):
            return np.asarray(frame[zero] == 0)
        case Elementwise("log1p", (x,)):
            return np.asarray(frame[x] == -1)
    return np.array(False)


def _as_float64(frame: Frame, value: Value) -> Array:
    return numerics.cast(frame[value], value.dtype, float64)


def _is_nan(frame: Frame, value: Value) -> Array:
    return np.asarray(frame[value] != frame[value])

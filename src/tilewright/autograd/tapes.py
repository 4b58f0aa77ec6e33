"""Passing values from one kernel to a later one, through arrays with a slot for each block and iteration."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.autograd.analysis.activity import combining_function
from tilewright.autograd.emitter import Emitter, inserting
from tilewright.autograd.ops import Array
from tilewright.autograd.structure import Names, Path, blocks_of, loops_on, paths_in, substitute
from tilewright.core.dtypes import DType, float32, int32
from tilewright.ir.arith import Cast
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Shape
from tilewright.tile.ops import BlockId, Permute, Reduce, Reshape


def iteration_of(emitter: Emitter, loop: For | Loop, mapping: Mapping[Value, Value] = {}) -> Value:
    """How many iterations came before this one. A `while` loop has been given a counter as its last carried value."""
    if isinstance(loop, Loop):
        return loop.carried[-1]
    index, start, step = (mapping.get(value, value) for value in (loop.index, loop.start, loop.step))
    return emitter.cast(emitter.apply("floordiv", emitter.apply("sub", index, start), step), int32)


def _name_of(value: Value) -> str:
    if value.name:
        return value.name
    if isinstance(value.op, Reduce):
        return {"add": "sum"}.get(function := combining_function(value.op) or "reduced", function)
    return _name_of(value.op.source) if isinstance(value.op, Cast | Reshape | Permute) else "tile"


@dataclass(frozen=True, eq=False)
class Tape:
    """Its array has an axis for each long axis of the grid, for each loop on the path, and for each long side."""

    array: Array
    value: Value
    path: Path
    """The place where the value is defined."""

    @property
    def sides(self) -> Shape:
        return tuple(side for side in self.value.shape if side > 1)


class Tapes:
    """The values of one program that later kernels may ask for. Only those that are really read get recorded."""

    def __init__(
        self, body: Block, grid: Sequence[int], names: Names, prefix: str, agreed: Mapping[int, str] = {}
    ) -> None:
        """`agreed` has the `positions` of another derivation of this program, whose tapes keep their names."""
        self.body, self.names, self.prefix = body, names, prefix
        self.axes = [axis for axis in reversed(range(len(grid))) if grid[axis] > 1]
        self.blocks: Shape = tuple(grid[axis] for axis in self.axes)
        self._tapes: dict[Value, Tape] = {}
        self.paths: dict[Value, Path] = {}
        for op, path in paths_in(body).items():
            self.paths |= dict.fromkeys(op.results, path)
            for region in op.regions():
                self.paths |= dict.fromkeys(region.args, (*path, (op, region)))
        self._agreed = {value: agreed[position] for position, value in enumerate(self.paths) if position in agreed}
        names.taken.update(agreed.values())

    def positions(self) -> dict[int, str]:
        """The name of each tape, by the position of its value in the program."""
        return {at: self._tapes[value].array.name for at, value in enumerate(self.paths) if value in self._tapes}

    def tape(self, value: Value, dtype: DType | None = None) -> Tape:
        """With a `dtype`, the value is rounded to that."""
        if value not in self._tapes:
            path = self.paths[value]
            rank = len(self.axes) + len(loops_on(path)) + sum(side > 1 for side in value.shape)
            dtype = dtype or (float32 if value.dtype.is_storage_only else value.dtype)
            name = self._agreed.get(value) or self.names.fresh(f"{self.prefix}_{_name_of(value)}")
            array = Array(name, dtype, rank)
            self._tapes[value] = Tape(array, value, path)
        return self._tapes[value]

    def load(self, emitter: Emitter, value: Value, iterations: Sequence[Value], dtype: DType | None = None) -> Value:
        """What `value` was in this block, in these iterations of the loops around it."""
        tape = self.tape(value, dtype)
        tile = emitter.read(tape.array, *self._window(emitter, tape, iterations))
        return emitter.cast(emitter.reshape(tile, value.shape), value.dtype)

    def _window(self, emitter: Emitter, tape: Tape, iterations: Sequence[Value]) -> tuple[list[Value | int], Shape]:
        slot = [*(emitter.value(BlockId(axis), int32) for axis in self.axes), *iterations]
        return [*slot, *[0] * len(tape.sides)], (1,) * len(slot) + tape.sides

    def named(self, names: Container[str]) -> list[Tape]:
        """The tapes among a kernel's parameters."""
        return [tape for tape in self._tapes.values() if tape.array.name in names]

    def record(self, tapes: Sequence[Tape]) -> None:
        """Makes the program store to these tapes."""
        for tape in tapes:
            with self._after_definition(tape) as (emitter, iterations):
                index, shape = self._window(emitter, tape, iterations)
                emitter.write(tape.array, index, emitter.reshape(emitter.cast(tape.value, tape.array.dtype), shape))

    def play_back(self, tapes: Sequence[Tape]) -> None:
        """Makes the program load these values, which an earlier kernel has recorded."""
        loaded = {}
        for tape in tapes:
            with self._after_definition(tape) as (emitter, iterations):
                loaded[tape.value] = self.load(emitter, tape.value, iterations)
            loaded[tape.value].name = tape.value.name
        substitute(self.body.ops, loaded)

    @contextmanager
    def _after_definition(self, tape: Tape) -> Iterator[tuple[Emitter, list[Value]]]:
        value = tape.value
        home = next(block for block in blocks_of(self.body) if value in block.args or value.op in block.ops)
        with inserting(home, home.ops.index(value.op) + 1 if value.op else 0) as emitter:
            yield emitter, [iteration_of(emitter, loop) for loop in loops_on(tape.path)]

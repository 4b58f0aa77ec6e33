"""Running per-thread code inside a tile kernel. Both functions are extensions."""

import re
from collections.abc import Callable
from typing import Any

from tilewright.core.dtypes import bool_, int32
from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError, TileValueError
from tilewright.frontend.calls import call
from tilewright.frontend.session import CountingBuilder, builder, session
from tilewright.frontend.values import describe, ir, is_numeric, leaves, map_leaves
from tilewright.ir import arith
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Op, Value, Values, types_of
from tilewright.ir.printer import format_block
from tilewright.ir.types import Shape, Type, padded
from tilewright.lang import operands
from tilewright.lang.tiles import Tile
from tilewright.simt.context import Context
from tilewright.simt.enums import MemorySpace
from tilewright.simt.finish import finish
from tilewright.simt.geometry import MOST_THREADS, WARP, Geometry
from tilewright.simt.language import THREAD_LANGUAGE
from tilewright.simt.pointers import dense, pointer_at
from tilewright.simt.values import adopt, anywhere, wrap
from tilewright.thread import ops as t
from tilewright.thread import simt
from tilewright.tile import foreign, ops

_ARITHMETIC = (arith.Constant, arith.Elementwise, arith.Select, arith.Cast, arith.Bitcast, If, Yield)
_PRIVATE = (For, Loop, t.Pick, t.Concat, t.Variable, t.Get, t.Set, t.Printf, t.Fail, simt.Ptx, simt.Call)
"""What else a thread can do without knowing where it is."""
_ASYNC_PROXY = re.compile(r"\bwgmma\.mma_async|\bcp\.(reduce\.)?async\.bulk")


class _Routine:
    """Per-thread code in a block of its own. Its arguments stand for the values `given` by tile code."""

    def __init__(self, caller: str, geometry: Geometry) -> None:
        if isinstance(outer := session(), Context):
            raise TileTypeError(f"{caller}() is for tile code; per-thread code can just call the function")
        self.body, self.given = Block(), list[Value]()
        self.context = Context(THREAD_LANGUAGE, CountingBuilder(self.body), geometry=geometry, steps=outer.steps)
        self.context.builder.loc = outer.builder.loc
        self.shared_bytes = 0

    def parameter(self, given: Value, type: Type) -> Value:
        self.given.append(given)
        self.body.args += (Value(type, name=given.name),)
        return self.body.args[-1]

    def translate(self, run: Callable[[], Values]) -> None:
        with self.context.active():
            self.context.builder.emit(Yield(run()))
        self._capture()
        self.shared_bytes = finish(self.body, self.context.allocations)

    def _capture(self) -> None:
        """Makes arguments of the scalars that a closure has taken from tile code."""
        inside = list(self.body.walk())
        own = {*self.body.args, *(v for op in inside for v in op.results)}
        own |= {arg for op in inside for region in op.regions() for arg in region.args}
        captured: dict[Value, Value] = {}
        for op in inside:
            for operand in (operand for operand in op.operands() if operand not in own and operand not in captured):
                if operand.shape or operand.dtype.is_pointer:
                    raise TileTypeError("Per-thread code can take only scalars from tile code around it", op.loc)
                captured[operand] = self.parameter(operand, operand.type)
            op.substitute(captured)


def _check_argument(leaf: Any) -> None:
    if isinstance(leaf, Tile) and leaf.dtype.is_pointer:
        raise TileTypeError("Per-thread code in a tile kernel takes tiles and constants, not arrays or pointers")


@anywhere
def per_element(function: Callable[..., Any], /, *args: Any) -> Any:
    """Applies a per-thread function to each element of tiles, which are broadcast together.

    It gets a scalar for each tile, and other arguments as they are. It returns a number, or a tuple
    of them, which become tiles. It may branch, loop and call foreign code, but it cannot tell which
    thread it is in, and may run more than once for an element.
    """
    routine, args = _Routine("per_element", Geometry()), map_leaves(operands.adopt, args)
    shape = operands.common_shape(*(leaf.shape for leaf in leaves(args) if isinstance(leaf, Tile)))

    def scalar(leaf: Any) -> Any:
        _check_argument(leaf)
        return wrap(routine.parameter(ir(leaf), Type(leaf.dtype))) if isinstance(leaf, Tile) else leaf

    scalars, returned = map_leaves(scalar, args), None

    def run() -> Values:
        nonlocal returned
        returned = call(function, *scalars)
        if not all(is_numeric(leaf) and not operands.as_tile(leaf).shape for leaf in leaves(returned)):
            raise TileTypeError(f"A function for each element must return scalars, not {describe(returned)}")
        return tuple(ir(operands.as_tile(leaf)) for leaf in leaves(returned))

    routine.translate(run)
    body, tiles = routine.body, tuple(ir(operands.broadcast(operands.wrap(each), shape)) for each in routine.given)
    for op in body.walk():
        if not isinstance(op, _ARITHMETIC + _PRIVATE):
            message = "A function for each element has no position, memory or neighbours; use per_block()"
            raise TileUnsupportedFeatureError(message, op.loc)
    if all(map(_is_scalar_arithmetic, body.walk())):
        results = iter(_on_tiles(body, dict(zip(body.args, tiles)), shape))
    else:
        speaks = any(isinstance(op, Loop | t.Printf | t.Fail) for op in body.walk())
        if shape != padded(shape):
            body, tiles = _guarded(body), (*tiles, builder().constant(True, bool_, shape))
        mapped = foreign.PerElement(format_block(body, locations=True), tiles, pure=not speaks)
        results = iter(builder().emit(mapped, *(Type(value.dtype, shape) for value in body.yielded)))
    return map_leaves(lambda leaf: operands.wrap(next(results)), returned)


def _guarded(routine: Block) -> Block:
    """The routine with one more argument, a bool. If that is False it does nothing, and gives zeros."""
    guard = Value(Type(bool_), name="guard")
    b = Builder(Block((*routine.args, guard)))
    b.loc = builder().loc
    zeros = b.region(lambda: [b.constant(0, value.dtype) for value in routine.yielded])
    b.emit(Yield(b.emit(If(guard, Block((), routine.ops), zeros), *types_of(routine.yielded))))
    return b.block


def _is_scalar_arithmetic(op: Op) -> bool:
    return isinstance(op, _ARITHMETIC) and not any(value.shape for value in (*op.operands(), *op.results))


def _on_tiles(block: Block, tiles: dict[Value, Value], shape: Shape) -> Values:
    """Repeats scalar arithmetic as tile code, which every back end has. Both sides of a branch are computed."""
    b = builder()
    for op in block.ops[:-1]:
        if isinstance(op, If):
            sides = zip(_on_tiles(op.then, tiles, shape), _on_tiles(op.otherwise, tiles, shape))
            tiles.update(zip(op.results, [b.select(tiles[op.condition], *pair) for pair in sides]))
        else:
            twin = op.clone(tiles)
            twin.result.type = Type(op.result.dtype, shape)
            b.block.ops.append(twin)
    return tuple(tiles[value] for value in block.yielded)


@anywhere
def per_block(function: Callable[..., Any], /, *args: Any, threads: Any = 128) -> Any:
    """Runs a per-thread function in all the threads of the block, on tiles in shared memory.

    It gets a dense shared array for each tile, which it may change, and other arguments as they
    are. The result is the tiles as it leaves them: one, or a tuple. The kernel's blocks then have
    exactly `threads` threads, a power of two from 32 to 1024.
    """
    if (count := operands.constant_int(threads, "`threads`")).bit_count() != 1 or not WARP <= count <= MOST_THREADS:
        raise TileValueError(f"`threads` must be a power of two from {WARP} to {MOST_THREADS}, not {count}")
    routine, b = _Routine("per_block", Geometry((count, 1, 1))), builder()

    def argument(leaf: Any) -> Any:
        _check_argument(leaf := operands.adopt(leaf))
        if not isinstance(leaf, Tile):
            return leaf
        if not leaf.shape:
            return wrap(routine.parameter(ir(leaf), Type(leaf.dtype)))
        return dense(
            pointer_at(wrap(routine.parameter(ir(leaf), Type(int32))), leaf.dtype, MemorySpace.SHARED), leaf.shape
        )

    def run() -> Values:
        if (returned := call(function, *map_leaves(adopt, arguments))) is not None:
            raise TileTypeError(f"A function for a block must not return {describe(returned)}; it writes to its arrays")
        return ()

    arguments = map_leaves(argument, args)
    routine.translate(run)
    for op in routine.body.walk():  # The hardware's block need not be the grid's, so tile code says which it is.
        if isinstance(op, t.Special) and "ctaid" in op.name:
            asking = ops.NumBlocks if op.name.startswith("n") else ops.BlockId
            answer = routine.parameter(b.value(asking("xyz".index(op.name[-1])), int32), op.result.type)
            for user in routine.body.walk():
                user.substitute({op.result: answer})

    if any(map(_uses_async_proxy, routine.body.walk())):
        _fence_entry(routine.body, count)

    alignment = max([16, *(allocation.alignment for allocation in routine.context.allocations.values())])
    text, given = format_block(routine.body, locations=True), tuple(routine.given)
    op = foreign.PerBlock(text, given, count, routine.shared_bytes, alignment)
    results = tuple(map(operands.wrap, b.emit(op, *(value.type for value in given if value.shape))))
    return results[0] if len(results) == 1 else results or None


def _uses_async_proxy(op: Op) -> bool:
    if isinstance(op, simt.Ptx | simt.Call):
        texts = (getattr(op, name) for name in op.attribute_fields)
        return any(_ASYNC_PROXY.search(text) for text in texts if isinstance(text, str))
    return isinstance(op, t.Wgmma)


def _fence_entry(routine: Block, threads: int) -> None:
    """Orders a routine's wgmma and TMA after the ordinary accesses that tile code has made to its memory.

    The way back needs nothing: the routine waits for its operations, and their completion implies a fence.
    """
    b = Builder(Block())
    b.emit(t.Fence("proxy.async.shared::cta"))
    b.emit(t.Barrier(b.constant(0, int32), threads, True))
    routine.ops[:0] = b.block.ops

"""Software pipelining for loops without a producer: each thread loads its share of later tiles into registers.

A loop that is sequential, and has too few blocks to hide its latency, waits for memory in every iteration. Here its
iterations run in batches, each beside the loads of the next batch. With batches of two:

    for i in range(n):            for i in 0, 2, ..., n - n % 2:
        work(load(i))                 following = load(i), load(i + 1)        except in the last round
                                      work(a), work(b)                        except in the first
                                      a, b = following
                                  if n % 2:
                                      work(load(n - 1))

So the same tiles are loaded, each once. Handing tiles down a queue of registers, one iteration at a time, would save
the unrolling. But a move waits for the load of its register, so that is never more than one ahead.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from tilewright.core.dtypes import int64, unsigned
from tilewright.gpu.analysis.batching import added_registers, choose_batch
from tilewright.gpu.analysis.lookahead import Lookahead, lookahead
from tilewright.gpu.analysis.matmuls import major_matmuls
from tilewright.gpu.analysis.program import Program
from tilewright.gpu.ir import ops as g
from tilewright.gpu.ir.editing import instead_of
from tilewright.gpu.ir.module import Module
from tilewright.gpu.options import Context
from tilewright.gpu.passes.prefetch import PREFETCHED
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, If, Loop
from tilewright.ir.nodes import Op, Value, Values
from tilewright.ir.passes import remove_dead


def pipeline_in_registers(module: Module, context: Context) -> None:
    program = Program(module, module.partitions[0])
    if major_matmuls(program):
        return
    most_added = 0
    for loop in filter(_is_plain, program.all(For)):
        ahead, obstacles = lookahead(program, loop)
        for op, reason in obstacles.items():
            context.explain(op, f"not loaded ahead: {reason}")
        if not ahead.loads:
            continue
        size = choose_batch(module, program, loop, ahead)
        if isinstance(size, str):
            context.explain(loop, f"its loads are not made ahead: {size}")
        elif context.allows("register_pipeline", loop):
            with instead_of(program.blocks[loop], loop) as b:
                results = dict(zip(loop.results, Batches(b, loop, ahead, size).emit()))
            for user in program.body.walk():
                user.substitute(results)
            for op in ahead.loads:
                context.retract(op, PREFETCHED)
                context.explain(op, f"loaded {size} iterations ahead, into registers")
            most_added = max(most_added, added_registers(module, ahead, size))
            program = Program(module, module.partitions[0])
    if most_added:
        module.config = replace(module.config, registers=module.config.registers + most_added)
        remove_dead(module.body)


def _is_plain(loop: For) -> bool:
    """Whether it loads, and holds no other loop and no matmul."""
    inside = list(loop.body.walk())
    return any(isinstance(op, g.Load) for op in inside) and not any(isinstance(op, For | Loop | g.Mma) for op in inside)


class Batches:
    """Rebuilds `loop` as one over batches of `size` iterations, and one over the rest. Iterations count from zero."""

    def __init__(self, b: Builder, loop: For, ahead: Lookahead, size: int) -> None:
        self.b, self.loop, self.ahead, self.size = b, loop, ahead, size

    def emit(self) -> Values:
        """Gives the loop's results."""
        b = self.b
        count = _iterations(b, self.loop)
        rest = b.apply("rem", count, self.size)
        batched = b.apply("sub", count, rest)
        return self._rest(batched, rest, self._whole_batches(batched))

    def _whole_batches(self, count: Value) -> Values:
        """Each round loads a batch, and works on the one before. It hands on the tiles, and the loads' counters."""
        b, loop = self.b, self.loop
        end = b.cast(count, int64)  # so that there is room for one more round

        def body(index: Value, *values: Value) -> Values:
            carried, fetched = values[: len(loop.carried)], values[len(loop.carried) :]
            counters, tiles = self._split(fetched)
            first = b.cast(index, count.dtype)
            earlier = b.apply("sub", first, self.size)
            has_loads, has_work = b.apply("lt", index, end), b.apply("lt", 0, index)
            following = b.if_(has_loads, lambda: self._load(first, range(self.size), counters), lambda: fetched)
            return (*b.if_(has_work, lambda: self._work(earlier, carried, tiles), lambda: carried), *following)

        initial = (*loop.initial, *self._counters_among(loop.initial), *self._blanks(self.size))
        stop = b.apply("add", end, b.apply("min", end, 1))  # no round at all, if there is no batch
        return b.for_(b.constant(0, int64), stop, b.constant(self.size, int64), initial, body)[: len(loop.carried)]

    def _rest(self, first: Value, count: Value, carried: Values) -> Values:
        """Fewer iterations than a batch has. Their tiles are loaded together too, and move up a queue."""
        b, each = self.b, len(self.ahead.loads)
        counters = self._counters_among(carried)
        queue: list[Value] = []
        for position in range(self.size - 1):
            load = partial(self._load, first, [position], counters)
            fetched = b.if_(b.apply("lt", position, count), load, partial(tuple, (*counters, *self._blanks(1))))
            counters, tiles = self._split(fetched)
            queue += tiles

        def body(position: Value, *values: Value) -> Values:
            own, waiting = values[: len(carried)], values[len(carried) :]
            done = self._iteration(b.apply("add", first, position), own, waiting[:each])
            return (*done, *waiting[each:], *waiting[-each:])

        bounds = b.constant(0, count.dtype), count, b.constant(1, count.dtype)
        return b.for_(*bounds, (*carried, *queue), body)[: len(carried)]

    def _load(self, first: Value, positions: Iterable[int], counters: Values) -> Values:
        """The counters after some iterations of the batch that starts with `first`, and then their tiles."""
        b, loop, ahead = self.b, self.loop, self.ahead
        tiles: list[Value] = []
        for position in positions:
            mapping = {loop.index: self._index(b.apply("add", first, position)), **dict(zip(ahead.counters, counters))}
            b.block.ops += [step.clone(mapping) for step in ahead.steps]
            counters = tuple(mapping.get(update, update) for update in self._counters_among(loop.updated))
            tiles += [mapping[op.result] for op in ahead.loads]
        return (*counters, *tiles)

    def _work(self, first: Value, carried: Values, tiles: Values) -> Values:
        """The batch that starts with the iteration `first`, whose `tiles` have arrived."""
        each = len(self.ahead.loads)
        for position in range(self.size):
            loaded = tiles[position * each : (position + 1) * each]
            carried = self._iteration(self.b.apply("add", first, position), carried, loaded)
        return carried

    def _iteration(self, iteration: Value, carried: Values, tiles: Values) -> Values:
        """A copy of the loop's body, with `tiles` in place of the loads that are made ahead."""
        loop, loads = self.loop, self.ahead.loads
        mapping = {loop.index: self._index(iteration), **dict(zip(loop.carried, carried))}
        mapping.update((op.result, tile) for op, tile in zip(loads, tiles))
        rest = (op for op in loop.body.ops[:-1] if op not in loads and not _prefetches(op, loads))
        self.b.block.ops += [op.clone(mapping) for op in rest]
        return tuple(mapping.get(update, update) for update in loop.updated)

    def _index(self, iteration: Value) -> Value:
        b, loop = self.b, self.loop
        return b.apply("add", loop.start, b.apply("mul", b.cast(iteration, loop.index.dtype), loop.step))

    def _counters_among(self, carried: Values) -> Values:
        return tuple(carried[self.loop.carried.index(counter)] for counter in self.ahead.counters)

    def _split(self, fetched: Values) -> tuple[Values, Values]:
        """What `_load` gives, as counters and tiles."""
        return fetched[: len(self.ahead.counters)], fetched[len(self.ahead.counters) :]

    def _blanks(self, iterations: int) -> list[Value]:
        """Stand-ins for tiles that are not loaded, and never read."""
        return [_zeros_like(self.b, op.result) for op in self.ahead.loads * iterations]


def _prefetches(op: Op, loads: list[g.Load]) -> bool:
    """Whether `op` is the branch in which `prefetch` asks for the next tile of one of the `loads`."""
    asking = (each for each in op.then.ops if isinstance(each, g.Prefetch)) if isinstance(op, If) else ()
    return any(each.loc == load.loc for each in asking for load in loads)


def _iterations(b: Builder, loop: For) -> Value:
    """As an unsigned number, which holds the distance between any two bounds."""
    natural = unsigned(loop.index.dtype.bitwidth)
    span = b.cast(b.apply("sub", loop.stop, loop.start), natural)
    count = b.apply("add", b.apply("div", b.apply("sub", span, 1), b.cast(loop.step, natural)), 1)
    return b.select(b.apply("lt", loop.start, loop.stop), count, b.constant(0, natural))


def _zeros_like(b: Builder, tile: Value) -> Value:
    zeros = b.constant(0, tile.dtype, tile.shape)
    zeros.type = tile.type
    return zeros

"""Fetching the next tiles from memory while the present ones are computed.

A block that loads, then computes, then stores leaves the memory idle for much of its time, and a
processor does not follow an access from one row or page to the next. So each load and store notes
how far it has moved since it last ran. Once it has moved as far twice, the heaviest loop beside it
prefetches the place where it will be next. A wrong guess costs only time.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.backends.cpu.code import ADDRESS, Code
from tilewright.backends.cpu.fusion import Plan
from tilewright.backends.cpu.scratch import LINE
from tilewright.backends.cpu.tiles import At, Formula, Tile, lanes_of, log2, weigh
from tilewright.backends.cpu.transcendental import FUNCTIONS as TRANSCENDENTAL
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import int32, int64, uint8
from tilewright.ir.arith import Elementwise
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile import ops

_BYTES = range(512, (128 << 10) + 1)  # Smaller tiles are not worth the notes; larger ones crowd the cache.
_TO_SECOND_LEVEL = 2


@dataclass
class _Track:
    """What one access has noted, on the stack. Addresses and distances are in bytes."""

    item_bytes: int
    last: Vec
    move: Vec
    next: Vec
    row_stride: Vec
    row_bits: Vec


class Prefetcher:
    def __init__(self, code: Code, body: Block, plan: Plan) -> None:
        self._code, self._plan = code, plan
        self._tracks: dict[Op, _Track] = {}
        self._carried: dict[Op, list[_Track]] = {}
        for block in (body, *(region for op in body.walk() for region in op.regions())):
            if not any(isinstance(op, ops.Mma) for op in block.ops):  # A product hides its loads well enough.
                self._choose(block)

    def note(self, access: Op, corner: Vec, row_length: int, row_stride: Vec) -> None:
        """`access` is now at `corner`."""
        if track := self._tracks.get(access):
            code, here = self._code, corner.view(int64)
            move = here - code.load(track.last, int64)
            code.store(track.next, move.eq(code.load(track.move, int64)).where(here + move, here))
            code.store(track.last, here)
            code.store(track.move, move)
            code.store(track.row_stride, row_stride * track.item_bytes)
            code.store(track.row_bits, code.int64(log2(row_length)))

    def carried_by(self, op: Op, tile: Tile) -> Tile:
        """The tile that `op` is about to evaluate, made to prefetch as it is read."""
        code, tracks = self._code, self._carried.get(op)
        if not tracks or tile.is_crooked:
            return tile
        places = [[code.load(slot, int64) for slot in (t.next, t.row_stride, t.row_bits)] for t in tracks]

        def read(at: At) -> Vec:
            position = code.int64(weigh(at, [(1, 1 << place) for place in range(len(at))]))
            for track, (start, row_stride, row_bits) in zip(tracks, places):
                row = position >> row_bits
                line = (start + row * row_stride + (position - (row << row_bits)) * track.item_bytes).view(ADDRESS)
                for offset in range(0, lanes_of(at) * track.item_bytes, LINE):
                    terms = (code.constant(term, int32) for term in (0, _TO_SECOND_LEVEL, 1))
                    code.do(code.call_text("void", "llvm.prefetch.p0", line.offset(offset, uint8), *terms))
            return tile.read(at)

        return Formula(code, tile.dtype, tile.bits, read, tile.grain, tile.light)

    def _choose(self, block: Block) -> None:
        heaviest: dict[int, Op] = {}  # of the loops over tiles of each size
        for loop, made in sorted(self._loops(block), key=lambda pair: -self._weight(pair[1])):
            heaviest.setdefault(made.size, loop)
        for op in block.ops:
            if isinstance(op, ops.Load | ops.Store):
                tile = op.result if isinstance(op, ops.Load) else op.tile
                carrier = heaviest.get(tile.size)
                if carrier and tile.size * tile.dtype.bytes in _BYTES and sum(side > 1 for side in tile.shape) <= 2:
                    self._tracks[op] = _Track(tile.dtype.bytes, *[self._code.variable(0) for _ in range(5)])
                    self._carried.setdefault(carrier, []).append(self._tracks[op])

    def _loops(self, block: Block) -> Iterator[tuple[Op, Value]]:
        """The operations at which a chain of arithmetic is evaluated, with its last tile."""
        for op in block.ops:
            if isinstance(op, ops.Store):
                yield op, op.tile
            elif isinstance(op, Elementwise) and op.result not in self._plan.fused:
                yield op, op.result

    def _weight(self, last: Value) -> int:
        chain, pending = set(), [last]
        while pending:
            if (op := pending.pop().op) and op not in chain:
                chain.add(op)
                pending += [value for value in op.operands() if value in self._plan.fused]
        return sum(16 if isinstance(op, Elementwise) and op.function in TRANSCENDENTAL else 1 for op in chain)

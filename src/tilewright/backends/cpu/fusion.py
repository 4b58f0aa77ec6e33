"""Which tiles are computed inside the loops that use them, and which are kept in memory."""

from collections import defaultdict

from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.control import For, Loop
from tilewright.ir.nodes import Block, Op, Value
from tilewright.tile import ops

_POINTWISE = (Elementwise, Select, Cast, Bitcast, ops.Gather)
_VIEWS = (ops.Reshape, ops.Permute, ops.Broadcast, ops.Extract)
_DEFERRABLE = (*_POINTWISE, *_VIEWS, ops.Cat, ops.Insert, ops.Take, ops.Iota, Constant)
_CHEAP = {"add", "sub", "mul", "and", "or", "xor", "not", "shl", "shr", "min", "max", "eq", "ne", "lt", "le"}
_CHEAP_LIMIT = 8  # operations on indices that may be repeated for each user
_CHAIN_LIMIT = 48  # operations in a fused chain, which Python walks recursively

Use = tuple[Op | None, Op] | None
"""The innermost loop and the operation in which a tile is evaluated. None if it is evaluated repeatedly."""


def _keeps_positions(op: Op) -> bool:
    return isinstance(op, (*_POINTWISE, ops.Reshape)) and all(v.size == op.result.size for v in _tiles(op))


def _tiles(op: Op) -> list[Value]:
    return [value for value in op.operands() if value.size > 1]


class Plan:
    """A tile is fused into its users if that computes no element twice, or if it costs next to nothing."""

    def __init__(self, body: Block, pinned: set[Op]) -> None:
        """The `pinned` operations have to run where they stand."""
        self.fused: set[Value] = set()
        self.homes: dict[Value, Value] = {}
        """Tiles that may overwrite the loop-carried value that they are the next value of."""
        self._reads: dict[Value, dict[Value, bool]] = {}
        """The stored tiles behind each fused one, and whether they are read at the same position only."""

        order: list[Op] = [op for op in body.walk() if isinstance(op, _DEFERRABLE) and op.result.size > 1]
        self._deferrable = {op for op in order if op not in pinned}
        self._costs: dict[Value, int] = {}
        for op in order:
            self._price(op)
        self._uses: dict[Value, Use] = {}
        self._chains: dict[Value, int] = defaultdict(int)
        for op in body.walk():
            if isinstance(op, For | Loop):  # These go to memory anyway, and if stored at once, maybe in place.
                self._uses.update(dict.fromkeys(op.updated))
        self._decide(body, None)
        for op in order:
            if op.result in self.fused:
                self._reads[op.result] = self._behind(_tiles(op), _keeps_positions(op))
        for op in body.walk():
            if isinstance(op, For | Loop):
                self._find_homes(op)

    def stored_behind(self, value: Value) -> dict[Value, bool]:
        return self._reads.get(value, {value: True})

    def _price(self, op: Op) -> None:
        """Notes the cost of tiles that are made from scalars and `iota` by a little integer arithmetic."""
        integral = not any(value.dtype.is_float for value in (op.result, *op.operands()))
        cheap = op.function in _CHEAP if isinstance(op, Elementwise) else isinstance(op, Select | Cast)
        if isinstance(op, (*_VIEWS, ops.Iota, Constant)) or (cheap and integral):
            cost = cheap + sum(self._costs.get(value, _CHEAP_LIMIT + 1) for value in _tiles(op))
            if cost <= _CHEAP_LIMIT:
                self._costs[op.result] = cost

    def _decide(self, block: Block, loop: Op | None) -> None:
        """Walks backwards, so that all of a tile's uses are known when it is reached."""
        for op in reversed(block.ops):
            for region in reversed(op.regions()):
                self._decide(region, op if isinstance(op, For | Loop) else loop)
            use: Use = (loop, op)
            chain = 0
            if op in self._deferrable and self._fuses(op, loop):
                self.fused.add(op.result)
                use, chain = self._uses.get(op.result, use), self._chains[op.result] + 1
                if use and not _keeps_positions(op):
                    use = (use[0], op) if isinstance(op, ops.Permute | ops.Extract) else None
            for value in _tiles(op):
                self._uses[value] = use if self._uses.get(value, use) == use else None
                self._chains[value] = max(self._chains[value], chain)

    def _fuses(self, op: Op, loop: Op | None) -> bool:
        if isinstance(op, _VIEWS) or op.result in self._costs:
            return True
        use = self._uses.get(op.result, (loop, op))
        return use is not None and use[0] is loop and self._chains[op.result] < _CHAIN_LIMIT

    def _behind(self, values: list[Value], aligned: bool) -> dict[Value, bool]:
        found: dict[Value, bool] = {}
        for value in values:
            for stored, same in self.stored_behind(value).items():
                found[stored] = found.get(stored, aligned) and same
        return found

    def _find_homes(self, loop: For | Loop) -> None:
        for carried, updated in zip(loop.carried, loop.updated):
            op = updated.op
            if updated.size == 1 or updated in self.homes or updated in self.fused or op not in loop.body.ops:
                continue
            assert op is not None
            later = [inner for outer in loop.body.ops[loop.body.ops.index(op) + 1 :] for inner in outer.walk()]
            if isinstance(op, ops.Mma):
                aligned, others = [op.acc], [op.a, op.b]
            elif isinstance(op, _POINTWISE) and _keeps_positions(op):
                aligned, others = _tiles(op), []
            else:
                continue
            others += [value for user in later for value in _tiles(user)]
            if self._behind(aligned, True).get(carried, True) and carried not in self._behind(others, False):
                self.homes[updated] = carried

"""The state of one function's translation: its values, its regions and its tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.backends.tileir.bytecode import model
from tilewright.backends.tileir.bytecode.model import TOKEN, Bits, Node, Region, Ssa, Tile, Version
from tilewright.backends.tileir.elements import element_of, tile_of
from tilewright.backends.tileir.writer.tokens import Chain, Ordering
from tilewright.core.errors import located
from tilewright.core.modes import MemoryOrder, MemoryScope, PaddingMode
from tilewright.ir import arith
from tilewright.ir.nodes import Block, Op, Value, users
from tilewright.ir.rules import Rules
from tilewright.tile import ops
from tilewright.tile.facts import Facts
from tilewright.tile.function import Function

_HINTS = {"num_ctas": "num_cta_in_cga", "occupancy": "occupancy", "num_worker_warps": "num_worker_warps_per_cta"}
_LARGEST_DIVISOR = 128


class Translator:
    """`audience` is the key under which hints are written, if they are."""

    def __init__(self, function: Function, rules: Rules, version: Version, audience: str | None) -> None:
        self.function, self.rules, self.version, self.audience = function, rules, version, audience
        self.ordering, self.facts, self.users = Ordering(function), Facts(function), users(function.body)
        self.values: dict[Value, Ssa] = {arg: Ssa(tile_of(arg.type)) for arg in function.body.args}
        self.region = Region(list(self.values.values()))
        self.loc = function.loc
        self.tokens: dict[Chain, Ssa] = {}
        self.root = self.add("make_token", TOKEN)

    def entry(self) -> model.Entry:
        function = self.function
        for arg in function.body.args:
            if arg in self.users:
                self.values[arg] = self.promised(arg)
        self.translate(function.body)
        self.node("return", [], values=[])
        hints = {name: getattr(function.hints, ours) for ours, name in _HINTS.items()}
        if self.version < (13, 3):
            del hints[_HINTS["num_worker_warps"]]
        return model.Entry(function.name, self.region, self.hints(**hints) or {}, function.loc)

    # ---- Building

    def __getitem__(self, value: Value) -> Ssa:
        return self.values[value]

    def all(self, values: Sequence[Value]) -> list[Ssa]:
        return [self.values[value] for value in values]

    def node(self, name: str, types: Sequence[Any], **fields: Any) -> list[Ssa]:
        results = [Ssa(type) for type in types]
        self.region.nodes.append(Node(name, results, fields, self.loc))
        return results

    def add(self, name: str, type: Any, *operands: Ssa, **fields: Any) -> Ssa:
        return self.node(name, [type], **dict(zip("abc", operands)), **fields)[0]

    def like(self, op: Op, name: str, *operands: Value, **fields: Any) -> Ssa:
        return self.add(name, tile_of(op.result.type), *self.all(operands), **fields)

    def reshape(self, tile: Ssa, shape: tuple[int, ...]) -> Ssa:
        return tile if tile.type.shape == shape else self.add("reshape", Tile(tile.type.element, shape), tile)

    def broadcast(self, tile: Ssa, shape: tuple[int, ...]) -> Ssa:
        tile = self.reshape(tile, tile.type.shape or (1,) * len(shape))
        return tile if tile.type.shape == shape else self.add("broadcast", Tile(tile.type.element, shape), tile)

    def promised(self, value: Value, natural: bool = False) -> Ssa:
        """The value with its divisor stated, and with `natural`, that it is not negative."""
        ssa = self[value]
        if natural:
            ssa = self.add("assume", ssa.type, ssa, fact=model.Bounded(0))
        divisible = value.dtype.is_pointer or (value.dtype.is_integer and value.dtype.bitwidth >= 32)
        if divisible and (divisor := min(self.facts.divisor(value), _LARGEST_DIVISOR)) > 1:
            ssa = self.add("assume", ssa.type, ssa, fact=model.DivisibleBy(divisor))
        return ssa

    def hints(self, **hints: bool | int | None) -> model.Hints | None:
        given = {k: v if isinstance(v, bool) else Bits("i32", v) for k, v in hints.items() if v is not None}
        return {self.audience: given} if given and self.audience else None

    def translate(self, block: Block) -> list[Ssa]:
        for op in block.ops[:-1]:
            self.loc = op.loc or self.loc
            with located(op.loc):
                results = self.rules[op](self, op)
            self.values.update(zip(op.results, [results] if isinstance(results, Ssa) else results or ()))
        return self.all(block.yielded)

    def nested(self, block: Block, args: Sequence[Value], chains: list[Chain], end: Callable[..., Any]) -> Region:
        """`args` are the block's arguments in Tile IR's order; a token follows for each of `chains`."""
        outer, tokens, loc = self.region, self.tokens, self.loc
        self.region = inner = Region([Ssa(tile_of(arg.type)) for arg in args] + [Ssa(TOKEN) for _ in chains])
        self.values.update(zip(args, inner.args))
        self.tokens = tokens | dict(zip(chains, inner.args[len(args) :]))
        end(self.translate(block))
        self.region, self.tokens, self.loc = outer, tokens, loc
        return inner

    # ---- Tokens

    def heads(self, chains: Sequence[Chain]) -> list[Ssa]:
        return [self.tokens.get(chain, self.root) for chain in chains]

    def join(self, tokens: Sequence[Ssa]) -> Ssa:
        distinct = [token for token in dict.fromkeys(tokens) if token is not self.root] or [self.root]
        return distinct[0] if len(distinct) == 1 else self.add("join_tokens", TOKEN, values=distinct)

    def ordered(self, op: Op, name: str, types: Sequence[Tile] = (), **fields: Any) -> list[Ssa]:
        """An operation that takes a token and gives one after its other results."""
        awaited = self.heads(self.ordering.awaits(op))
        *results, token = self.node(name, [*types, TOKEN], token=self.join(awaited), **fields)
        chains = self.ordering.extends(op)
        for chain, head in zip(chains, self.heads(chains)):
            self.tokens[chain] = token if head in awaited else self.join([head, token])
        return results

    def control(self, op: Op, name: str, chains: list[Chain], **fields: Any) -> list[Ssa]:
        results = self.node(name, [tile_of(value.type) for value in op.results] + [TOKEN] * len(chains), **fields)
        self.tokens.update(zip(chains, results[len(op.results) :]))
        return results

    # ---- Memory

    def access(self, op: Any, name: str, types: Sequence[Tile], **fields: Any) -> list[Ssa]:
        if op.order is not MemoryOrder.WEAK:
            fields["scope"] = "device" if op.scope in (MemoryScope.CLUSTER, MemoryScope.NONE) else op.scope.value
        allow_tma = None if getattr(op, "allow_tma", True) else False
        hints = self.hints(latency=getattr(op, "latency", None), allow_tma=allow_tma)
        return self.ordered(op, name, types, order=op.order.value, hints=hints, **fields)

    def tensor(self, array: ops.View) -> Ssa:
        static = {
            size: number
            for size in array.extents + array.strides
            if isinstance(number := arith.constant_of(size), int) and number > 0
        }
        extents, strides = (
            tuple(static.get(size, model.DYNAMIC) for size in sizes) for sizes in (array.extents, array.strides)
        )
        return self.add(
            "make_tensor_view",
            model.TensorView(element_of(array.result.dtype), extents, strides),
            base=self.promised(array.base),
            shape=[self.promised(size, natural=True) for size in array.extents if size not in static],
            strides=[self.promised(size, natural=True) for size in array.strides if size not in static],
        )

    def tiled(self, op: ops.Load | ops.Store, shape: tuple[int, ...], order: tuple[int, ...]) -> dict[str, Any]:
        """The operands for a tile of `shape`, whose axis i is the array's axis `order[i]`."""
        tensor = self[op.view]
        mode = op.padding if isinstance(op, ops.Load) else PaddingMode.UNDETERMINED
        padding = None if mode is PaddingMode.UNDETERMINED else mode.value
        steps = tuple(op.steps[axis] for axis in order)
        if steps == shape:
            view = self.add("make_partition_view", model.PartitionView(shape, tensor.type, order, padding), tensor)
        else:
            view = self.add("make_strided_view", model.StridedView(shape, steps, tensor.type, order, padding), tensor)
        index = [self[op.index[axis]] for axis in order]
        return {"view": view, "index": index, "inbounds": [not op.checked] * len(order)}

    def pointed(self, op: ops.Gather | ops.Scatter | ops.Atomic) -> dict[str, Any]:
        (offsets,) = op.indices
        bases = self.broadcast(self.promised(op.array.base), offsets.shape)
        return {"pointers": self.add("offset", bases.type, bases, self[offsets]), "mask": op.mask and self[op.mask]}

    def merged_permute(self, value: Value) -> ops.Permute | None:
        """The Permute that a Load does at once, because nothing else uses the loaded tile."""
        first, *others = self.users.get(value, [None])
        return first if isinstance(value.op, ops.Load) and isinstance(first, ops.Permute) and not others else None

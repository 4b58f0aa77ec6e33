"""Tile IR's operations that make, rearrange, fold and print tiles."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.backends.tileir.bytecode.model import DivisibleBy, Node, Ssa
from tilewright.backends.tileir.elements import from_bits, from_data
from tilewright.backends.tileir.reader.lifter import Lifter, Pointers, RuleTable, type_of
from tilewright.core.dtypes import int32
from tilewright.ir.arith import Select
from tilewright.ir.nodes import Op, Value
from tilewright.ir.types import Type
from tilewright.tile import ops

rules = RuleTable()

_CONVERSION = re.compile(r"%%|(%[-+ #0]*\d*(?:\.\d*)?)(?:hh?|ll?)?([diuoxXeEfFgGaAcp])|%")


@rules("constant")
def _constant(lift: Lifter, node: Node) -> Value:
    type = type_of(node.results[0])

    def run(numbers: Sequence[Any]) -> Value:
        if len(set(map(repr, numbers))) == 1:
            return lift.constant(numbers[0], type.dtype, (len(numbers),))
        half = len(numbers) // 2
        return lift.value(ops.Cat(run(numbers[:half]), run(numbers[half:]), 0), type.dtype, (len(numbers),))

    first, *others = from_data(node["data"], type)
    if others:
        return lift.emit(ops.Reshape(run([first, *others])), type)[0]
    return lift.constant(first, type.dtype, type.shape)


@rules("iota")
def _iota(lift: Lifter, node: Node) -> Value:
    return lift.emit(ops.Iota(), type_of(node.results[0]))[0]


@rules("get_tile_block_id", "get_num_tile_blocks")
def _grid(lift: Lifter, node: Node) -> list[Value]:
    kind = ops.BlockId if node.name == "get_tile_block_id" else ops.NumBlocks
    return [lift.value(kind(axis), int32) for axis in range(3)]


@rules("assume")
def _assume(lift: Lifter, node: Node) -> Any:
    """Only the divisor of a scalar is kept."""
    held, fact = lift[node["a"]], node["fact"]
    if not isinstance(fact, DivisibleBy) or not isinstance(held, Value | Pointers) or node["a"].type.shape:
        return held
    source = held if isinstance(held, Value) else lift.pointer(held)
    promised = lift.value(ops.Assume(source, fact.divisor), source.dtype)
    return promised if isinstance(held, Value) else lift.pointers(promised)


def _moving(lift: Lifter, node: Node, sources: Sequence[Ssa], make: Callable[..., Op]) -> Value | Pointers:
    """An operation that only moves elements, which may be pointers."""
    shape, first = node.results[0].type.shape, lift[sources[0]]
    if not isinstance(first, Pointers):
        return lift.value(make(*map(lift.tile, sources)), first.dtype, shape)
    held = [lift[source] for source in sources]
    rebased = [each if each.base is first.base else lift.relative(lift.addresses(each), first.base) for each in held]
    # Offsets from another array's base can reach that array, so the base must lose its provenance.
    base = (
        first.base if rebased == held else lift.bitcast(lift.bitcast(first.base, first.offsets.dtype), first.base.dtype)
    )
    return Pointers(base, lift.value(make(*(each.offsets for each in rebased)), first.offsets.dtype, shape))


@rules("reshape", "broadcast")
def _reshape(lift: Lifter, node: Node) -> Value | Pointers:
    return _moving(lift, node, [node["a"]], ops.Reshape if node.name == "reshape" else ops.Broadcast)


@rules("permute")
def _permute(lift: Lifter, node: Node) -> Value | Pointers:
    return _moving(lift, node, [node["a"]], lambda source: ops.Permute(source, node["axes"]))


@rules("cat")
def _cat(lift: Lifter, node: Node) -> Value | Pointers:
    return _moving(lift, node, [node["a"], node["b"]], lambda a, b: ops.Cat(a, b, node["axis"]))


@rules("select")
def _select(lift: Lifter, node: Node) -> Value | Pointers:
    return _moving(lift, node, [node["b"], node["c"]], lambda b, c: Select(lift.tile(node["a"]), b, c))


@rules("extract")
def _extract(lift: Lifter, node: Node) -> Value | Pointers:
    index = tuple(map(lift.tile, node["values"][1:]))
    return _moving(lift, node, node["values"][:1], lambda source: ops.Extract(source, index))


@rules("insert")
def _insert(lift: Lifter, node: Node) -> Value | Pointers:
    index = tuple(map(lift.tile, node["values"][2:]))
    return _moving(lift, node, node["values"][:2], lambda part, source: ops.Insert(source, index, part))


@rules("reduce", "scan")
def _fold(lift: Lifter, node: Node) -> list[Value]:
    (region,), sources, axis = node["regions"], tuple(map(lift.tile, node["values"])), node["axis"]
    args = region.args[0::2] + region.args[1::2]

    def combine(*values: Value) -> Sequence[Value]:
        lift.bind(args, values)
        return lift.sequence(region.nodes, {"yield": lift.handed})

    body = lift.region(combine, *map(type_of, args))
    identities = tuple(from_bits(each.bits, source.dtype) for each, source in zip(node["identities"], sources))
    if node.name == "scan":
        return [*lift.emit(ops.Scan(sources, axis, identities, body, node["reverse"]), *map(type_of, node.results))]
    shape = (*sources[0].shape[:axis], 1, *sources[0].shape[axis + 1 :])
    kept = lift.emit(ops.Reduce(sources, axis, identities, body), *(Type(source.dtype, shape) for source in sources))
    return [lift.emit(ops.Reshape(tile), type_of(result))[0] for tile, result in zip(kept, node.results)]


@rules("assert")
def _assert(lift: Lifter, node: Node) -> None:
    lift.emit(ops.Assert(lift.tile(node["a"]), node["message"]))


@rules("print_tko")
def _print(lift: Lifter, node: Node) -> None:
    """A bare `%` stands for the usual conversion of its argument."""
    args: list[Value] = []
    texts, conversions, position = [""], [], 0
    for match in _CONVERSION.finditer(node["format"]):
        texts[-1] += node["format"][position : match.start()]
        position = match.end()
        if match[0] == "%%":
            texts[-1] += "%"
            continue
        held = lift[node["values"][len(args)]]
        arg = lift.addresses(held) if isinstance(held, Pointers) else held
        letter = match[2] or ("f" if arg.dtype.is_float else "d")
        args.append(lift.signed_as(arg, "unsigned") if letter in "uoxXp" else arg)
        conversions.append((match[1] or "%") + letter.replace("p", "x"))
        texts.append("")
    texts[-1] += node["format"][position:]
    lift.emit(ops.Print(tuple(texts), tuple(conversions), tuple(args)))

"""Each legal operation of our tile IR as operations of Tile IR."""

from tilewright.backends.tileir.bytecode import model
from tilewright.backends.tileir.bytecode.model import Bits, Node, Region, Ssa, Tile
from tilewright.backends.tileir.elements import element_of, tile_of, to_bits, to_data
from tilewright.backends.tileir.writer.translator import Translator
from tilewright.core.dtypes import DType, float32
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.modes import RoundingMode
from tilewright.ir import arith, control
from tilewright.ir.nodes import Op
from tilewright.ir.rules import Rules
from tilewright.tile import ops

rules = Rules("the Tile IR writer")

_FLOAT_NAMES = {
    **{name: f"{name}f" for name in ("add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max")},
    **{"nan_min": "minf", "nan_max": "maxf", "pow": "fpowf"},
}
_INTEGER_NAMES = {"floordiv": "divi", "cdiv": "divi"}


def _sign(dtype: DType) -> str:
    return "signed" if dtype.is_signed else "unsigned"


# ---- Arithmetic


@rules(arith.Constant)
def _constant(out: Translator, op: arith.Constant) -> Ssa:
    return out.like(op, "constant", data=to_data(op.value, op.result.dtype))


@rules(arith.Elementwise)
def _elementwise(out: Translator, op: arith.Elementwise) -> Ssa:
    function, dtype = op.function, op.args[0].dtype
    if arith.FUNCTIONS[function].predicate:
        ordering = "unordered" if function == "ne" else "ordered"
        name = "cmpf" if dtype.is_float else "cmpi"
        return out.like(op, name, *op.args, predicate=function, ordering=ordering, sign=_sign(dtype))
    if not dtype.is_float:
        floors = function == "floordiv" and dtype.is_signed
        rounding = "positive_inf" if function == "cdiv" else "negative_inf" if floors else "zero"
        name = _INTEGER_NAMES.get(function, function + "i")
        return out.like(op, name, *op.args, sign=_sign(dtype), rounding=rounding, overflow="none")
    loose = op.rounding in (RoundingMode.APPROX, RoundingMode.FULL)
    usual = "full" if function in ("exp", "tanh") else "nearest_even"
    is_usual = op.rounding is RoundingMode.RN or (loose and dtype is not float32)
    return out.like(
        op,
        _FLOAT_NAMES.get(function, function),
        *op.args,
        rounding=usual if is_usual or not op.rounding else op.rounding.value,
        flush=op.flush and dtype is float32,
        nan=function.startswith("nan_"),
    )


@rules(arith.Select)
def _select(out: Translator, op: arith.Select) -> Ssa:
    return out.like(op, "select", op.condition, op.if_true, op.if_false)


@rules(arith.Cast)
def _cast(out: Translator, op: arith.Cast) -> Ssa:
    old, new = op.source.dtype, op.result.dtype
    if element_of(old) == element_of(new):
        return out[op.source]
    if new.is_float:
        rounding = (op.rounding or RoundingMode.RN).value
        return out.like(op, "ftof" if old.is_float else "itof", op.source, rounding=rounding, sign=_sign(old))
    if old.is_float:
        if op.rounding not in (None, RoundingMode.RZ, RoundingMode.RZI):
            raise TileUnsupportedFeatureError("Tile IR cannot round a float to the nearest integer")
        return out.like(op, "ftoi", op.source, rounding="nearest_int_to_zero", sign=_sign(new), saturate=True)
    name = "trunci" if new.bitwidth < old.bitwidth else "exti"
    return out.like(op, name, op.source, sign=_sign(old), overflow="none")


@rules(arith.Bitcast)
def _bitcast(out: Translator, op: arith.Bitcast) -> Ssa:
    old, new, tile = op.source.dtype, op.result.dtype, out[op.source]
    if tile.type == tile_of(op.result.type):
        return tile
    if old.is_pointer or new.is_pointer:
        return out.like(op, "_to_".join("ptr" if dtype.is_pointer else "int" for dtype in (old, new)), op.source)
    if old.bitwidth == new.bitwidth:
        return out.like(op, "bitcast", op.source)
    octets = Tile("i8", (op.source.size * old.bitwidth // 8,))
    if tile.type.element != "i8":
        tile = out.add("bitcast" if old.bitwidth == 8 else "pack", octets, out.reshape(tile, (op.source.size,)))
    if element_of(new) != "i8":
        tile = out.add("bitcast" if new.bitwidth == 8 else "unpack", Tile(element_of(new), (op.result.size,)), tile)
    return out.reshape(tile, op.result.shape)


# ---- Control flow


@rules(control.If)
def _if(out: Translator, op: control.If) -> list[Ssa]:
    chains = out.ordering.extends(op)

    def end(yielded: list[Ssa]) -> None:
        out.node("yield", [], values=yielded + out.heads(chains))

    regions = [out.nested(branch, (), [], end) for branch in op.regions()]
    return out.control(op, "if", chains, a=out[op.condition], regions=regions)


@rules(control.For)
def _for(out: Translator, op: control.For) -> list[Ssa]:
    chains = out.ordering.extends(op)

    def end(yielded: list[Ssa]) -> None:
        out.node("continue", [], values=yielded + out.heads(chains))

    values = out.all([*op.operands()]) + out.heads(chains)
    body = out.nested(op.body, op.body.args, chains, end)
    return out.control(op, "for", chains, values=values, regions=[body], unsigned=not op.index.dtype.is_signed)


@rules(control.Loop)
def _loop(out: Translator, op: control.Loop) -> list[Ssa]:
    chains = out.ordering.extends(op)

    def end(yielded: list[Ssa]) -> None:
        again, *updated = yielded + out.heads(chains)
        stay, leave = Node("yield", [], {"values": []}, op.loc), Node("break", [], {"values": updated}, op.loc)
        out.node("if", [], a=again, regions=[Region([], [stay]), Region([], [leave])])
        out.node("continue", [], values=updated)

    values = out.all(op.initial) + out.heads(chains)
    return out.control(op, "loop", chains, values=values, regions=[out.nested(op.body, op.carried, chains, end)])


# ---- Tiles


@rules(ops.BlockId, ops.NumBlocks)
def _grid(out: Translator, op: ops.BlockId | ops.NumBlocks) -> Ssa:
    name = "get_tile_block_id" if isinstance(op, ops.BlockId) else "get_num_tile_blocks"
    return out.node(name, [Tile("i32")] * 3)[op.axis]


@rules(ops.Iota)
def _iota(out: Translator, op: ops.Iota) -> Ssa:
    return out.like(op, "iota")


@rules(ops.Assume)
def _assume(out: Translator, op: ops.Assume) -> Ssa:
    return out.like(op, "assume", op.source, fact=model.DivisibleBy(op.divisor & -op.divisor))


@rules(ops.Reshape)
def _reshape(out: Translator, op: ops.Reshape) -> Ssa:
    return out.reshape(out[op.source], op.result.shape)


@rules(ops.Broadcast)
def _broadcast(out: Translator, op: ops.Broadcast) -> Ssa:
    return out.broadcast(out[op.source], op.result.shape)


@rules(ops.Permute)
def _permute(out: Translator, op: ops.Permute) -> Ssa:
    return out[op.source] if out.merged_permute(op.source) else out.like(op, "permute", op.source, axes=op.axes)


@rules(ops.Cat)
def _cat(out: Translator, op: ops.Cat) -> Ssa:
    return out.like(op, "cat", op.first, op.second, axis=op.axis)


@rules(ops.Extract)
def _extract(out: Translator, op: ops.Extract) -> Ssa:
    return out.like(op, "extract", values=out.all([op.source, *op.index]))


@rules(ops.Insert)
def _insert(out: Translator, op: ops.Insert) -> Ssa:
    return out.like(op, "insert", values=out.all([op.part, op.source, *op.index]))


@rules(ops.Reduce, ops.Scan)
def _fold(out: Translator, op: ops.Reduce | ops.Scan) -> list[Ssa]:
    count, shape = len(op.sources), op.sources[0].shape
    args = [arg for pair in zip(op.body.args[:count], op.body.args[count:]) for arg in pair]
    if isinstance(op, ops.Reduce):
        shape = shape[: op.axis] + shape[op.axis + 1 :]
    results = out.node(
        op.mnemonic,
        [Tile(element_of(source.dtype), shape) for source in op.sources],
        axis=op.axis,
        reverse=isinstance(op, ops.Scan) and op.reverse,
        identities=[Bits(element_of(s.dtype), to_bits(n, s.dtype)) for s, n in zip(op.sources, op.identities)],
        values=out.all(op.sources),
        regions=[out.nested(op.body, args, [], lambda yielded: out.node("yield", [], values=yielded))],
    )
    return [out.reshape(tile, result.shape) for tile, result in zip(results, op.results)]


@rules(ops.Mma)
def _mma(out: Translator, op: ops.Mma) -> Ssa:
    name = "mmaf" if op.acc.dtype.is_float else "mmai"
    return out.like(op, name, op.a, op.b, op.acc, fast=op.fast, a_sign=_sign(op.a.dtype), b_sign=_sign(op.b.dtype))


# ---- Memory


@rules(ops.Advance)
def _advance(out: Translator, op: ops.Advance) -> Ssa:
    return out.like(op, "offset", op.pointer, op.offset)


@rules(ops.View)
def _view(out: Translator, op: ops.View) -> Ssa | None:
    """Other accesses than tiled ones go by pointers."""
    return out.tensor(op) if any(isinstance(user, ops.Load | ops.Store) for user in out.users[op.result]) else None


@rules(ops.Load)
def _load(out: Translator, op: ops.Load) -> list[Ssa]:
    permute = out.merged_permute(op.result)
    tile, order = (permute.result, permute.axes) if permute else (op.result, tuple(range(len(op.index))))
    return out.access(op, "load_view_tko", [tile_of(tile.type)], **out.tiled(op, tile.shape, order))


@rules(ops.Store)
def _store(out: Translator, op: ops.Store) -> None:
    tile, order = op.tile, tuple(range(len(op.index)))
    if isinstance(permute := tile.op, ops.Permute) and not out.merged_permute(permute.source):
        tile, order = permute.source, tuple(map(permute.axes.index, order))
    out.access(op, "store_view_tko", [], tile=out[tile], **out.tiled(op, tile.shape, order))


@rules(ops.Gather)
def _gather(out: Translator, op: ops.Gather) -> list[Ssa]:
    return out.access(op, "load_ptr_tko", [out[op.fill].type], fill=op.mask and out[op.fill], **out.pointed(op))


@rules(ops.Scatter)
def _scatter(out: Translator, op: ops.Scatter) -> None:
    out.access(op, "store_ptr_tko", [], tile=out[op.tile], **out.pointed(op))


@rules(ops.Atomic)
def _atomic(out: Translator, op: ops.Atomic) -> list[Ssa]:
    tile, dtype, mode = out[op.update], op.update.dtype, op.function
    if op.expected:
        return out.access(op, "atomic_cas_tko", [tile.type], tile=tile, expected=out[op.expected], **out.pointed(op))
    if dtype.is_float and mode == "add":
        mode = "addf"
    elif mode in ("min", "max") and not dtype.is_signed:
        mode = "u" + mode
    return out.access(op, "atomic_rmw_tko", [tile.type], tile=tile, mode=mode, **out.pointed(op))


@rules(ops.AwaitGrid, ops.LaunchDependents)
def _dependency(out: Translator, op: Op) -> None:
    out.ordered(op, "gdc_wait_tko" if isinstance(op, ops.AwaitGrid) else "gdc_launch_dependents_tko")


@rules(ops.Print)
def _print(out: Translator, op: ops.Print) -> None:
    texts = [text.replace("%", "%%") for text in op.texts]
    for number, (conversion, arg) in enumerate(zip(op.conversions, op.args)):
        length = "" if arg.dtype.bitwidth < 64 else "l" if arg.dtype.is_float else "ll"
        texts[number] += conversion[:-1] + length + conversion[-1]
    if out.version >= (13, 2):
        out.ordered(op, "print_tko", format="".join(texts), values=out.all(op.args))
    else:
        out.node("print_tko", [], format="".join(texts), values=out.all(op.args))


@rules(ops.Assert)
def _assert(out: Translator, op: ops.Assert) -> None:
    out.node("assert", [], message=op.message, a=out[op.condition])

"""Rules for changing a tile's shape, and for combining its elements."""

from tilewright.backends.triton.arithmetic import converted
from tilewright.backends.triton.writer import (
    REDUCTIONS,
    Writer,
    bitcast,
    cast,
    counting,
    least_depth,
    operand,
    reshape,
    rules,
    sole_function,
    type_name,
)
from tilewright.core import dtypes
from tilewright.core.dtypes import DType, bool_, float16, float32, float64, int8, int32, tfloat32, uint8
from tilewright.ir.arith import Constant
from tilewright.ir.nodes import Value
from tilewright.ir.types import Shape
from tilewright.tile import ops

_SCANS = {"add": "tl.cumsum", "mul": "tl.cumprod"}
_FEW_PRODUCTS = 1 << 14
_FP8 = {dtypes.float8_e4m3fn: "tl.float8e4nv", dtypes.float8_e5m2: "tl.float8e5"}


def _with(shape: Shape, axis: int, *sides: int) -> Shape:
    return (*shape[:axis], *sides, *shape[axis + 1 :])


def _as_bits(text: str, dtype: DType) -> str:
    word = dtypes.unsigned(8 * dtype.bytes)
    return cast(text, word) if dtype is bool_ or dtype.is_pointer else bitcast(text, word)


def _from_bits(text: str, dtype: DType) -> str:
    text = cast(text, dtypes.unsigned(8 * dtype.bytes))
    return cast(text, dtype) if dtype is bool_ or dtype.is_pointer else bitcast(text, dtype)


@rules(ops.Iota)
def _iota(op: ops.Iota, w: Writer) -> str:
    return converted(counting(op.result.shape, 0), int32, op.result.dtype)


@rules(ops.Assume)
def _assume(op: ops.Assume, w: Writer) -> str:
    return w[op.source]


@rules(ops.Reshape)
def _reshape(op: ops.Reshape, w: Writer) -> str:
    source, target = op.source.shape, op.result.shape
    # Indexing keeps what Triton knows of addresses. On floats it can make a sum of products run in tfloat32.
    if len(source) == 1 and source[0] > 1 and source[0] in target and not op.result.dtype.is_float:
        return f"{operand(w[op.source])}[{', '.join(':' if side > 1 else 'None' for side in target)}]"
    return reshape(w[op.source], source, target)


@rules(ops.Broadcast)
def _broadcast(op: ops.Broadcast, w: Writer) -> str:
    """It is written where it is used, and often left to an operator there."""
    if not isinstance(op.source.op, Constant | ops.Broadcast):
        w.texts[op.source] = w.named(op.source)
    return f"tl.broadcast_to({w[op.source]}, {op.result.shape})" if op.result.shape else w[op.source]


@rules(ops.Permute)
def _permute(op: ops.Permute, w: Writer) -> str:
    return f"tl.permute({w[op.source]}, {op.axes})" if op.axes else w[op.source]


def _joined(first: str, second: str, shape: Shape, axis: int) -> str:
    order = (*range(axis), len(shape), *range(axis, len(shape)))
    return f"tl.reshape(tl.permute(tl.join({first}, {second}), {order}), {_with(shape, axis, 2 * shape[axis])})"


@rules(ops.Cat)
def _cat(op: ops.Cat, w: Writer) -> str:
    return _joined(w[op.first], w[op.second], op.first.shape, op.axis)


@rules(ops.Extract)
def _extract(op: ops.Extract, w: Writer) -> str:
    """Triton has no slices: the other parts' bits are zeroed, and all parts added up."""
    shape, text = op.source.shape, _as_bits(w[op.source], op.result.dtype)
    for axis, (index, side) in enumerate(zip(op.index, op.result.shape)):
        if (count := shape[axis] // side) > 1:
            parts = _with(shape, axis, count, side)
            chosen = f"{counting(parts, axis)} == ({operand(w[index])} & {count - 1})"
            kept = w.let("parts", f"tl.where({chosen}, tl.reshape({text}, {parts}), 0)")
            text = w.let("part", f"tl.sum({w.reducible(kept, axis)}, {axis})")
            shape = _with(shape, axis, side)
    return _from_bits(text, op.result.dtype)


@rules(ops.Insert)
def _insert(op: ops.Insert, w: Writer) -> str:
    whole, shape, text, tests = op.source.shape, op.part.shape, w[op.part], []
    for axis, (index, side) in enumerate(zip(op.index, op.part.shape)):
        if (count := whole[axis] // side) > 1:
            single = f"tl.reshape({text}, {_with(shape, axis, 1, side)})"
            copies = f"tl.broadcast_to({single}, {_with(shape, axis, count, side)})"
            shape = _with(shape, axis, whole[axis])
            text = w.let("copies", f"tl.reshape({copies}, {shape})")
            tests.append(f"({counting(whole, axis)} // {side} == ({operand(w[index])} & {count - 1}))")
    return f"tl.where({' & '.join(tests)}, {text}, {w[op.source]})" if tests else text


def _taken(source: str, dtype: DType, indices: str, axis: int) -> str:
    if dtype is bool_ or dtype.is_pointer:
        return _from_bits(f"tl.gather({_as_bits(source, dtype)}, {indices}, {axis})", dtype)
    return f"tl.gather({source}, {indices}, {axis})"


@rules(ops.Take)
def _take(op: ops.Take, w: Writer) -> str:
    side = op.source.shape[op.axis]
    source = f"tl.broadcast_to({w[op.source]}, {_with(op.result.shape, op.axis, side)})"
    return _taken(source, op.result.dtype, f"{operand(w[op.indices])} & {side - 1}", op.axis)


# ---- Folds. Triton's own may swap the operands, so they serve only for functions that commute.


def _widened(dtype: DType) -> DType:
    return dtype if dtype.bitwidth >= 32 else float32 if dtype.is_float else int32


def _combiner(op: ops.Reduce | ops.Scan, w: Writer) -> str:
    """Writes the body as a function, and gives a template for calling it."""
    inside = {*op.body.args, *(result for inner in op.body.ops for result in inner.results)}
    used = dict.fromkeys(value for inner in op.body.ops for value in inner.operands())
    captured: list[Value] = [v for v in used if v not in inside and not isinstance(v.op, Constant)]
    outer = {value: w.named(value) for value in captured}
    w.texts.update((value, w.fresh(value.name or "x")) for value in (*op.body.args, *captured))
    name = w.fresh("combine")
    with w.function(name, [w[value] for value in (*op.body.args, *captured)]):
        w.run(op.body)
        results = (f"tl.broadcast_to({w[value]}, {w[op.body.args[0]]}.shape)" for value in op.body.yielded)
        w.line(f"return {', '.join(results)}")
    w.texts.update(outer)
    return f"{name}({', '.join(['{}'] * len(op.body.args) + list(outer.values()))})"


@rules(ops.Reduce)
def _reduce(op: ops.Reduce, w: Writer) -> str | list[str]:
    shape, dtype, axis = op.sources[0].shape, op.sources[0].dtype, op.axis
    if called := REDUCTIONS.get(sole_function(op) or ""):
        tile = w.reducible(converted(w[op.sources[0]], dtype, _widened(dtype)), axis)
        return converted(f"{called}({tile}, {axis}, keep_dims=True)", _widened(dtype), dtype)
    call, tiles = _combiner(op, w), [w[source] for source in op.sources]
    order = (*range(axis + 1), *range(axis + 2, len(shape) + 1), axis + 1)
    for step in range(1, shape[axis].bit_length()):
        evens, odds = ([w.fresh(hint) for _ in tiles] for hint in ("even", "odd"))
        for tile, even, odd in zip(tiles, evens, odds):
            pairs = f"tl.reshape({tile}, {_with(shape, axis, shape[axis] >> step, 2)})"
            w.line(f"{even}, {odd} = tl.split(tl.permute({pairs}, {order}))")
        tiles = [w.fresh("folded") for _ in tiles]
        w.line(f"{', '.join(tiles)} = {call.format(*evens, *odds)}")
    return tiles


@rules(ops.Scan)
def _scan(op: ops.Scan, w: Writer) -> str | list[str]:
    shape, axis = op.sources[0].shape, op.axis
    if shape[axis] == 1:
        return [w[source] for source in op.sources]
    if not op.reverse and (called := _SCANS.get(sole_function(op) or "")):
        dtype, wide = op.sources[0].dtype, _widened(op.sources[0].dtype)
        return converted(f"{called}({converted(w[op.sources[0]], dtype, wide)}, {axis})", wide, dtype)
    call, tiles = _combiner(op, w), [w.named(source) for source in op.sources]
    place = w.let("place", f"tl.broadcast_to({counting(shape, axis)}, {shape})")
    for step in range(shape[axis].bit_length() - 1):
        other = w.let("other", f"{place} {'+' if op.reverse else '-'} {1 << step}")
        wrapped = f"{other} & {shape[axis] - 1}"
        earlier = [w.let("earlier", _taken(tile, it.dtype, wrapped, axis)) for tile, it in zip(tiles, op.sources)]
        folded = [w.fresh("folded") for _ in tiles]
        w.line(f"{', '.join(folded)} = {call.format(*earlier, *tiles)}")
        exists = f"{other} < {shape[axis]}" if op.reverse else f"{other} >= 0"
        tiles = [w.let("scanned", f"tl.where({exists}, {new}, {old})") for new, old in zip(folded, tiles)]
    return tiles


# ---- Matrix products


@rules(ops.Mma)
def _mma(op: ops.Mma, w: Writer) -> str:
    *batch, m, k = op.a.shape
    n, dtype = op.b.shape[-1], op.acc.dtype
    wide = dtype if dtype is float64 or dtype.is_integer else float32
    acc, axis = converted(w[op.acc], dtype, wide), len(batch) + 1

    least_k = least_depth(op)
    if (k < least_k or min(m, n) < 16) and op.acc.size * k <= _FEW_PRODUCTS:
        a, b = (converted(w[value], value.dtype, wide) for value in (op.a, op.b))
        products = f"tl.reshape({a}, {(*batch, m, k, 1)}) * tl.reshape({b}, {(*batch, 1, k, n)})"
        return converted(f"{operand(acc)} + tl.sum({w.reducible(products, axis)}, {axis})", wide, dtype)

    a, b, options = w.named(op.a), w.named(op.b), ""
    while k < least_k:  # Zeros lengthen a product that is too short for tl.dot.
        a, b = (
            w.let("padded", _joined(x, f"tl.zeros_like({x})", shape, along))
            for x, shape, along in ((a, (*batch, m, k), axis), (b, (*batch, k, n), axis - 1))
        )
        k *= 2
    if dtype.is_integer:  # Only signed bytes multiply, so an unsigned one counts as 128 more than one of those.
        a, b = (
            w.let("signed", bitcast(f"{x} ^ 0x80", int8)) if it.dtype is uint8 else x
            for x, it in ((a, op.a), (b, op.b))
        )
        for x, other, along in (a, op.b, axis), (b, op.a, axis - 1):
            if other.dtype is uint8:
                sums = f"tl.sum({w.reducible(cast(x, int32), along)}, {along}, keep_dims=True)"
                acc = w.let("acc", f"{operand(acc)} + 128 * {sums}")
        if op.a.dtype is op.b.dtype is uint8:
            acc = f"{acc} + {128 * 128 * k}"
    elif op.fast and w.target.has_fp8 and op.a.dtype is op.b.dtype and op.a.dtype in _FP8:
        a, b = (f"{x}.to({_FP8[op.a.dtype]}, bitcast=True)" for x in (a, b))
    elif op.a.dtype.bytes == 1:
        a, b = converted(a, op.a.dtype, float16), converted(b, op.b.dtype, float16)
    elif op.a.dtype.bytes >= 4:
        options = ', input_precision="tf32"' if op.a.dtype is tfloat32 else ', input_precision="ieee"'
    options += "" if wide is float32 else f", out_dtype={type_name(wide)}"
    return converted(f"tl.dot({a}, {b}, {acc}{options})", wide, dtype)

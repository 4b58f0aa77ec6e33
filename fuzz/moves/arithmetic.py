"""Elementwise operations."""

import math
from dataclasses import replace

from fuzz.values import FLOATS, FP8, INTEGERS, Tile, exact_range, small_range
from fuzz.writer import Writer, move
from tilewright.core import dtypes as dt


def combined(w: Writer, a: Tile, b: Tile) -> Tile:
    """A function of two tiles of one numeric type; `b` broadcasts to `a`."""
    limit, symbol = exact_range(a.dtype)[1], w.choice(["+", "+", "-", "*", "minimum", "maximum"])
    if symbol == "*":
        a, b = a.bounded(math.isqrt(limit)), b.bounded(math.isqrt(limit))
        return a.computed(f"({a} * {b})", *(x * y for x in (a.low, a.high) for y in (b.low, b.high)))
    a, b = a.bounded(limit // 2), b.bounded(limit // 2)
    if symbol == "+":
        return a.computed(f"({a} + {b})", a.low + b.low, a.high + b.high)
    if symbol == "-":
        return a.computed(f"({a} - {b})", a.low - b.high, a.high - b.low)
    return a.computed(f"ct.{symbol}({a}, {b})", a.low, a.high, b.low, b.high)


@move(10)
def binary(w: Writer) -> Tile:
    a = w.tile().numeric()
    number = w.randint(*small_range(a.dtype))
    constant = Tile(str(number), a.dtype, (), number, number)
    return combined(w, a, constant if w.chance(0.2) else w.partner(a.shape, a.dtype, broadcasts=True))


@move(3)
def scalar_arithmetic(w: Writer) -> Tile:
    a, divisor = w.scalar(), w.choice([2, 3, 4, 7])
    text = w.choice([f"({a} // {divisor})", f"ct.cdiv({a}, {divisor})", f"({a} if {w.condition()} else {a} // 2)"])
    return combined(w, a.computed(text, a.low, a.high, 0), w.scalar())


@move(4)
def bits(w: Writer) -> Tile:
    a = w.tile()
    a = a if a.dtype.is_integer else a.to(w.choice(INTEGERS))
    b, width = w.partner(a.shape, a.dtype, broadcasts=True), a.dtype.bitwidth
    twin = w.choice([dtype for dtype in INTEGERS if dtype.bitwidth == width])
    odd = f"({b.within(0, 7)} * 2 {'- 7' if a.dtype.is_signed and w.chance(0.5) else '+ 1'})"
    texts = [f"({a} {symbol} {b})" for symbol in "&|^"] + [f"(~{a})", f"({a} * {b} * 113)"]
    texts += [f"({a} {symbol} ({b} & {width - 1}))" for symbol in ("<<", ">>")]
    texts += [f"({a.within(-99, 99)} {symbol} {odd})" for symbol in ("//", "%")]
    texts += [f"({a} {symbol} {w.choice([2, 3, 8, 10])})" for symbol in ("//", "%")]
    text = w.choice(texts)
    return Tile(text if twin is a.dtype else f"ct.bitcast({text}, ct.{twin})", twin, a.shape, *twin.limits)


@move(4)
def expression(w: Writer) -> Tile:
    """A tree of the small operations that an assembler fuses into single instructions."""
    first = w.tile().to(w.mostly(dt.int32, *INTEGERS, *FLOATS)).numeric()
    leaves = [first, *(w.partner(first.shape, first.dtype, broadcasts=True) for _ in range(2))]

    def tree(depth: int, leaf: Tile) -> Tile:
        a = tree(depth - 1, leaf) if depth else leaf
        if depth:
            b = tree(w.randrange(depth), w.choice(leaves))
            a = _chosen(w, a, b, w.choice(leaves)) if w.chance(0.2) else combined(w, a, b)
        return _signed(w, a) if w.chance(0.35) else a

    return tree(w.randint(2, 3), first)


def _chosen(w: Writer, a: Tile, b: Tile, other: Tile) -> Tile:
    test = f"{w.choice([a, b])} {w.choice(['<', '>=', '=='])} {w.choice([other, 0])}"
    return a.computed(f"ct.where({test}, {a}, {b})", a.low, a.high, b.low, b.high)


def _signed(w: Writer, a: Tile) -> Tile:
    if a.dtype.kind is dt.Kind.UNSIGNED or w.chance(0.4):
        return a.computed(f"ct.abs({a})", 0, a.reach)
    return a.computed(f"(-{a})", -a.low, -a.high)


@move(2)
def unary(w: Writer) -> Tile:
    a = w.tile().numeric()
    if a.dtype.is_float and w.chance(0.4):
        return a.computed(f"ct.{w.choice(['floor', 'ceil'])}({a} * 0.25)", a.low, a.high, 0)
    return _signed(w, a)


@move(4)
def cast(w: Writer) -> Tile:
    return w.tile().to(w.dtype())


@move(2)
def comparison(w: Writer) -> Tile:
    a = w.tile().numeric()
    text = f"({a} {w.choice(['<', '<=', '==', '!=', '>'])} {w.partner(a.shape, a.dtype, broadcasts=True)})"
    return Tile(w.mostly(text, f"({text} {w.choice('&|^')} {w.mask(a.shape)})"), dt.bool_, a.shape, 0, 1)


@move(4)
def where(w: Writer) -> Tile:
    a = w.tile()
    b = w.partner(a.shape, a.dtype, broadcasts=True)
    return a.computed(f"ct.where({w.mask(a.shape)}, {a}, {b})", a.low, a.high, b.low, b.high)


@move(1)
def repack(w: Writer) -> Tile | None:
    a, dtype = w.tile(), w.choice(INTEGERS)
    count, rest = divmod(a.size * a.dtype.bytes, dtype.bytes)
    if not a.dtype.is_integer or rest or not 0 < count <= w.largest:
        return None
    return Tile(f"ct.unpack_from_bytes(ct.pack_to_bytes({a}), ct.{dtype})", dtype, (count,), *dtype.limits)


# ---- Results that are not whole numbers are stored at once.


@move(2)
def transcendental(w: Writer) -> None:
    a = w.tile().to(w.choice(FLOATS)).within(-7, 7)
    anywhere, positive = (
        ["exp", "exp2", "sin", "cos", "sinh", "cosh", "tanh"],
        ["log", "log2", "sqrt", "rsqrt"],
    )
    function = w.choice(anywhere + positive)
    argument = f"{a} * 0.375" if function in anywhere else f"ct.abs({a}) + 0.75"
    tolerance = {dt.bfloat16: 2**-7, dt.float16: 2**-9, dt.float32: 2**-19, dt.float64: 2**-48}[a.dtype]
    w.write(w.storing(replace(a, text=f"ct.{function}({argument})"), tolerance))


@move(2)
def awkward_values(w: Writer) -> None:
    """One exactly specified operation on NaNs, infinities, subnormals and wide integers."""
    source, shape = w.choice([*FLOATS, *FLOATS, *FP8, *INTEGERS]), w.shape()
    a, b = (f"ct.load({w.memory(w.layout(source, shape, None))}, {(0,) * len(shape)}, {shape})" for _ in "ab")
    dtype = source
    if source not in FLOATS or w.chance(0.4):
        dtype = w.choice([*FLOATS, *FP8, *INTEGERS, dt.bool_])
        narrows = source is dt.float32 and dtype in (dt.float16, dt.bfloat16)
        text = f"{a}.astype(ct.{dtype}{', rounding_mode=ct.RoundingMode.RZ' * (narrows and w.chance(0.5))})"
    elif w.chance(0.3):
        text = f"ct.{w.choice(['minimum', 'maximum'])}({a}, {b}, propagate_nan={w.chance(0.5)})"
    elif w.chance(0.25):
        function, axis = w.choice(["min", "max", "argmin", "argmax"]), w.randrange(len(shape))
        text = f"ct.{function}({a}, {axis}, keepdims=True, propagate_nan={w.chance(0.5)})"
        dtype, shape = dt.int32 if "arg" in function else dtype, (*shape[:axis], 1, *shape[axis + 1 :])
    elif w.chance(0.3):
        tests = [f"{a} {relation} {b}" for relation in ("<", "<=", "==", "!=", ">=")] + [f"ct.isnan({a})"]
        values = [f"ct.{function}({a})" for function in ("floor", "ceil", "abs", "negative")]
        text = f"ct.where({w.mostly('', '~')}({w.choice(tests)}), {w.choice(values)}, {w.choice([b, 0, f'{b} * 0'])})"
    else:
        function = w.choice(["add", "sub", "mul", "truediv", "sqrt"])
        mode = f", rounding_mode=ct.RoundingMode.{w.choice(['RN', 'RZ', 'RM', 'RP'])}" * (source.bitwidth > 16)
        mode += ", flush_to_zero=True" * (source is dt.float32 and w.chance(0.3))
        text = f"ct.{function}({a}{f', {b}' * (function != 'sqrt')}{mode})"
    w.write(w.storing(Tile(text, dtype, shape, 0, 0)))

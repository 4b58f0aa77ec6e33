"""Kernels of one thread that apply many operations to awkward numbers, with what they must give."""

import itertools
from dataclasses import dataclass

import numpy as np

from tilewright.core import dtypes
from tilewright.core.dtypes import bool_, float32, float64, int32, uint64
from tilewright.core.modes import RoundingMode
from tilewright.core.target import Target
from tilewright.ir import numerics
from tilewright.ir.arith import FUNCTIONS
from tilewright.ir.builder import Builder
from tilewright.ir.control import Yield
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Handle, Type
from tilewright.thread import ops
from tilewright.thread.kernel import Kernel
from tilewright.thread.verifier import verify

COUNT = 512
GLOBAL = ops.Space.GLOBAL
RN, RZ, RM, RP, RA = (RoundingMode[name] for name in ("RN", "RZ", "RM", "RP", "RA"))
EXACT = {"add", "sub", "mul", "div", "fma", "sqrt", "neg", "abs", "rem", "mod", "floor", "ceil"}
EXACT |= {"min", "max", "nan_min", "nan_max", "eq", "ne", "lt", "le"}


def samples(dtype, seed=0):
    """Special values, ties and near ties of every narrower format, and random bits."""
    rng, host = np.random.default_rng(seed), numerics.host_dtype(dtype)
    if dtype is bool_:
        return rng.random(COUNT) < 0.5
    noise = rng.integers(0, 256, COUNT * dtype.bytes, np.uint8)
    if dtype.bitwidth <= 8:
        return rng.permutation(np.arange(COUNT) % 2**dtype.bitwidth).astype(np.uint8).view(host)
    if dtype.is_integer:
        edges = [0, 1, -1, 2, 3, -3, 7, 8, 31, 32, 33, 63, 64, *dtype.limits]
        ties = [sign * ((1 << dtype.bitwidth - 2) + (1 << dtype.bitwidth - 2 >> bits) + nudge)
                for sign in (1, -1) for bits in (1, 8, 11, 24, 53) for nudge in (-1, 0, 1)]  # fmt: skip
        chosen = np.array([dtype.wrap(value) for value in edges * 12 + ties], host)
    else:
        edges = [0, np.inf, np.nan, 0.5, 1, 2.5, 6, 127.5, 464, 61440, 65520, 2.0**31, 2.0**32, 2.0**63]
        edges += [2.0**64, 3.4e38, 1e-40, 7e-39, 1e-38, 2.0**-10, 2.0**-17, 2.0**-25, 1e-7]
        ties = [(1 + odd * 2.0**-bits) * (1 + nudge) for bits in (1, 2, 3, 4, 8, 11, 24) for odd in (1, 3)
                for nudge in (0, 2.0**-23, 2.0**-50, -(2.0**-50))]  # fmt: skip
        plain = np.array([*edges * 3, *ties, *rng.random(40) * 10.0 ** rng.integers(-3, 3, 40)])
        chosen = numerics.cast(np.concatenate([plain, -plain]), float64, dtype)
    values = np.concatenate([chosen, noise.view(host)])[:COUNT]
    return rng.permutation(numerics.cast(values, float32, dtype) if dtype is dtypes.tfloat32 else values)


@dataclass
class Check:
    label: str
    offset: int
    expected: np.ndarray
    inputs: list
    ulps: int = 0
    signed_zeros: bool = True


class Sweep:
    """A kernel whose one argument is the address of `memory`."""

    def __init__(self, name, capability):
        self.name, self.target = name, Target(capability)
        self.base = Value(Type(uint64), name="memory")
        self.b = Builder(Block((self.base,)))
        self.memory, self.checks = bytearray(), []

    def place(self, array):
        offset = len(self.memory)
        self.memory += array.tobytes() + bytes(-array.nbytes % 16)
        return offset

    def reserve(self, label, expected, inputs=(), initial=None, **tolerance):
        offset = self.place(np.full(expected.nbytes, 0x55, np.uint8) if initial is None else initial)
        self.checks.append(Check(label, offset, expected, list(inputs), **tolerance))
        return offset

    def addresses(self, start, stride, count):
        """`start` is a number or a uint64 scalar."""
        b, first = self.b, self.b.apply("add", self.base, start)
        steps = b.value(ops.Linear(tuple(1 << k for k in range(count.bit_length() - 1))), int32, (count,))
        return b.apply("add", first, b.apply("mul", b.cast(steps, uint64), stride))

    def load(self, start, dtype, size, width=0, **options):
        width = width or min(size, 16 // dtype.bytes)
        addresses = self.addresses(start, width * dtype.bytes, size // width)
        return self.b.value(ops.Load(GLOBAL, addresses, width, **options), dtype, (size,))

    def store(self, start, values, width=0, when=None):
        width = width or min(values.size, 16 // values.dtype.bytes)
        addresses = self.addresses(start, width * values.dtype.bytes, values.size // width)
        self.b.emit(ops.Store(GLOBAL, addresses, values, width, when))

    def given(self, array, dtype, **options):
        return self.load(self.place(array), dtype, array.size, **options)

    def expect(self, label, values, expected):
        self.store(self.reserve(label, np.asarray(expected).ravel()), values)

    def each(self, size, body):
        """Runs `body(at)` for each `size` of COUNT elements; `at(offset, dtype)` is where they start."""
        b = self.b
        bounds = (b.constant(number, uint64) for number in (0, COUNT, size))
        b.for_(*bounds, (), lambda i: body(lambda at, dtype: b.apply("add", b.apply("mul", i, dtype.bytes), at)))

    def kernel(self):
        kernel = Kernel(self.name, self.target, Block(self.b.block.args, [*self.b.block.ops, Yield()]), 1)
        verify(kernel)
        return kernel

    def faults(self, memory):
        return [fault for check in self.checks if (fault := _fault(check, memory))]


def _fault(check, memory):
    want = check.expected
    if want.dtype == numerics.host_dtype(dtypes.float8_e5m3fnu):  # opaque, and it has one code for each value
        want = numerics.bits_of(want)
    got = np.frombuffer(memory, want.dtype, want.size, check.offset)
    same = numerics.bits_of(got) == numerics.bits_of(want)
    if want.dtype.kind not in "biu":
        with np.errstate(all="ignore"):
            a, b = got.astype(np.float64), want.astype(np.float64)
        same |= (np.isnan(a) & np.isnan(b)) | ((a == b) & (not check.signed_zeros))
        if check.ulps:
            apart = numerics.bits_of(got).astype(np.int64) - numerics.bits_of(want).astype(np.int64)
            same |= np.abs(apart) <= check.ulps
    if same.all():
        return None
    at = int(np.argmin(same))
    inputs = ", ".join(repr(each[at]) for each in check.inputs)
    return f"{check.label}({inputs}) at {at} is {got[at]!r}, not {want[at]!r}; {(~same).sum()} differ"


def casts(source, capability):
    sweep, data = Sweep(f"cast_{source.name}", capability), samples(source)
    start = sweep.place(data)

    def convert(at, size):
        values = sweep.load(at(start, source), source, size)
        for target in (dtype for dtype in dtypes.ALL if dtype is not source):
            rounds = target is not bool_ and (target.is_float or source.is_float)
            for mode in (None, RN if target.is_integer else RZ, RM, RP, RA) if rounds and size == 1 else (None,):
                label = f"{source} -> {target} {mode} x{size}"
                offset = sweep.reserve(label, numerics.cast(data, source, target, mode), [data])
                sweep.store(at(offset, target), sweep.b.cast(values, target, mode))

    for size in (1, 4):
        sweep.each(size, lambda at, size=size: convert(at, size))
    return sweep


def _variants(function, dtype, size):
    """The (rounding, flush) pairs to try."""
    yield None, False
    if dtype.is_float and function in ("add", "sub", "mul", "div", "fma", "sqrt"):
        yield from ((mode, False) for mode in ((RN, RZ, RM, RP) if size == 1 else (RN,)))
    if dtype is float32 and size == 1 and function in EXACT | {"exp2"}:
        yield None, True


def functions(dtype, capability):
    sweep, data = Sweep(f"map_{dtype.name}", capability), [samples(dtype, seed) for seed in range(3)]
    starts = [sweep.place(each) for each in data]
    if dtype.is_integer:  # Quotients by zero, and those that overflow, are not defined.
        divisors = np.where((data[1] == 0) | (data[1] == numerics.constant(-1, dtype)), 5, data[1])
        data.append(divisors.astype(data[1].dtype))
        starts.append(sweep.place(data[3]))

    def apply(at, size):
        values = [sweep.load(at(start, dtype), dtype, size) for start in starts]

        def check(function, chosen, mode=None, flush=False, constant=()):
            args = [data[k] for k in chosen] + [np.full(COUNT, numerics.constant(c, dtype)) for c in constant]
            result = sweep.b.apply(function, *(values[k] for k in chosen), *constant, rounding=mode, flush=flush)
            inexact = dtype.is_float and function not in EXACT
            offset = sweep.reserve(
                f"{function} {dtype} {mode} {flush} x{size}",
                numerics.elementwise(function, args, dtype, mode, flush),
                args,
                ulps=(1 if dtype.bitwidth == 16 else 8) * inexact,
            )
            sweep.store(at(offset, result.dtype), result)

        for function, row in FUNCTIONS.items():
            if dtype.kind.value not in row.kinds or (size > 1 and dtype.is_float and function not in EXACT):
                continue
            divides = dtype.is_integer and function in ("div", "rem", "mod", "floordiv", "cdiv")
            for mode, flush in _variants(function, dtype, size):
                check(function, (0, 3) if divides else range(row.arity), mode, flush)
            if divides or function in ("shl", "shr"):
                for constant in (1, 4, 7, 64):
                    check(function, (0,), constant=(constant,))

    for size in (1, 4) if dtype.bytes < 4 else (1,):
        sweep.each(size, lambda at, size=size: apply(at, size))
    return sweep


def atomics(dtype, capability):
    sweep, (old, update) = (
        Sweep(f"atomic_{dtype.name}", capability),
        (samples(dtype, seed) for seed in (0, 1)),
    )
    if dtype is float32:  # The hardware's atomic sum flushes subnormals.
        old, update = (np.where(np.abs(each) < 1e-30, np.float32(0), each) for each in (old, update))
    mask = samples(bool_)
    expected = np.where(samples(bool_, 1), old, update[::-1])
    starts = [sweep.place(each) for each in (update, expected, mask)]

    def apply(at):
        b = sweep.b
        new, wanted, when = (sweep.load(at(s, t), t, 4) for s, t in zip(starts, (dtype, dtype, bool_)))
        names = ["add", "min", "max", "xchg", "cas"] + ["and", "or", "xor"] * dtype.is_integer
        for function, returns in itertools.product(names, (True, False)):
            if function == "cas":
                after = np.where(numerics.bits_of(old) == numerics.bits_of(expected), update, old)
            else:
                after = update if function == "xchg" else numerics.elementwise(function, (old, update), dtype)
            label = f"atomic {function} {dtype}"
            cells = sweep.reserve(label, np.where(mask, after, old), [old, update, mask], initial=old)
            addresses = sweep.addresses(at(cells, dtype), dtype.bytes, 4)
            op = ops.Atomic(function, GLOBAL, addresses, new, wanted if function == "cas" else None, when)
            for result in b.emit(op, *[new.type] * returns):
                skipped = expected if function == "cas" else np.zeros_like(old)
                sweep.store(at(sweep.reserve(f"{label} old", np.where(mask, old, skipped)), dtype), result)

    sweep.each(4, apply)
    return sweep


def _indices(start, bases):
    indices = [start]
    for base in bases:
        indices += [index ^ base for index in indices]
    return indices


def movement(dtype, capability, size=16):
    """Accesses of every width, renamings, bitcasts and control flow."""
    sweep, rng = Sweep(f"move_{dtype.name}", capability), np.random.default_rng(dtype.bitwidth)
    b = sweep.b
    x, y = (samples(dtype, seed)[:size] for seed in (0, 1))
    first, second = sweep.given(x, dtype), sweep.given(y, dtype)
    for width in (w for w in (1, 2, 4, 8, 16) if w * dtype.bytes <= 16):
        mask = samples(bool_, width)[: size // width]
        when, chosen = sweep.given(mask, bool_), np.repeat(mask, width)
        one = b.value(ops.Pick(second, 3, ()), dtype)
        for fill, filled in (
            (second, y),
            (one, y[3]),
            (None, np.zeros(size, f"u{x.itemsize}").view(x.dtype)),
        ):
            loaded = sweep.given(x, dtype, width=width, when=when, fill=fill, read_only=True)
            sweep.expect(f"load {width} of {size}", loaded, np.where(chosen, x, filled))
        cells = sweep.reserve(f"store {width} of {size}", np.where(chosen, x, y), initial=y)
        sweep.store(cells, first, width, when)

    values, held = first, x
    for kept in (0, 1, 2, 0):
        bases = (
            *(1, 2)[:kept],
            *(int(v) >> kept << kept for v in rng.integers(0, size, size.bit_length() - 1 - kept)),
        )
        start = int(rng.integers(size)) >> kept << kept
        values = b.value(ops.Pick(values, start, bases), dtype, (size,))
        sweep.expect(f"pick {bases}", values, held := held[_indices(start, bases)])
        for other in (dtypes.float4_e2m1fn, dtypes.uint8, dtypes.float16, float32, uint64) * (dtype is not bool_):
            there = b.bitcast(values, other)
            sweep.expect(f"bitcast to {other}", there, numerics.bitcast(held, dtype, other))
            sweep.expect(f"bitcast from {other}", b.bitcast(there, dtype), held)
        values, held = (
            b.select(sweep.given(x != x[0], bool_), values, second),
            np.where(x != x[0], held, y),
        )

    pair = b.value(ops.Pick(first, 4, (1,)), dtype, (2,))
    joined = b.value(ops.Concat((one, pair, one, pair, pair)), dtype, (8,))
    sweep.expect("concat", joined, np.concatenate([y[3:4], x[4:6], y[3:4], x[4:6], x[4:6]]))

    def rotate(index, p, q):
        turned = b.value(ops.Pick(p, 1, tuple(1 << k for k in range(size.bit_length() - 1))), dtype, (size,))
        return b.if_(b.apply("ne", index, 2**31 - 4), lambda: (q, turned), lambda: (p, q))

    bounds = (sweep.given(np.int32([bound]), int32) for bound in (2**31 - 10, 2**31 - 1, 3))
    p, q = b.for_(*bounds, (first, second), rotate)
    sweep.expect("for", p, x[np.arange(size) ^ 1])
    sweep.expect("for", q, y[np.arange(size) ^ 1])

    (variable,) = b.emit(ops.Variable(), Handle(dtype, (size,)))
    b.emit(ops.Set(variable, first))

    def shift(k):
        following = b.apply("add", k, 1)
        b.emit(ops.Set(variable, b.value(ops.Get(variable, following), dtype), k))
        return b.apply("lt", following, size - 1), following

    b.loop((b.constant(0, int32),), shift)
    sweep.expect("variable", b.value(ops.Get(variable), dtype, (size,)), np.concatenate([x[1:], x[-1:]]))
    return sweep


def long_movement(dtype, capability):
    return movement(dtype, capability, COUNT)


ARITHMETIC = [dtype for dtype in dtypes.ALL if not dtype.is_storage_only]
MOVED = [bool_, dtypes.float4_e2m1fn, dtypes.int8, dtypes.bfloat16, float32, dtypes.int64]
ALL = [
    *((casts, dtype) for dtype in dtypes.ALL),
    *((functions, dtype) for dtype in ARITHMETIC),
    *((atomics, dtype) for dtype in ARITHMETIC if dtype is not bool_),
    *((movement, dtype) for dtype in MOVED),
]

"""Tile IR for the tests: written as text, or drawn at random."""

import random
import textwrap

import numpy as np

from tilewright.backends import interp
from tilewright.core.dtypes import bool_, float16, float32, int8, int32, int64, uint32
from tilewright.core.modes import PaddingMode
from tilewright.core.signature import ArraySpec, Parameter, ScalarSpec, Size
from tilewright.core.target import Target
from tilewright.ir.arith import FUNCTIONS
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Handle, Type
from tilewright.tile import ops
from tilewright.tile.function import Function
from tilewright.tile.text import parse_function

HEADER = """tilewright tile 1
name test
parameters [
  Parameter(data spec=ArraySpec(i32 extents=[Size()] strides=[Size()])),
  Parameter(a spec=ScalarSpec(i32)),
  Parameter(b spec=ScalarSpec(i32)),
]
body (%data: *i32, %size: i32, %stride: i32, %a: i32, %b: i32) {
"""


def function_of(body):
    """A function of an int32 vector and two int32 scalars."""
    return parse_function(HEADER + textwrap.dedent(body) + "}")


def run(function, a, b, backend=interp):
    """The vector after one block has run."""
    data = np.random.default_rng(0).integers(-9, 9, 512, dtype=np.int32)
    backend.build(function, Target(90)).launch((1, 1, 1), [data.ctypes.data, data.size, 1, a, b])
    return data


def random_function(seed):
    """A function for `run` whose results are exact, and rich in what the passes look for."""
    parameters = (
        Parameter("data", ArraySpec(int32, (Size(),), (Size(),))),
        Parameter("a", ScalarSpec(int32)),
        Parameter("b", ScalarSpec(int32)),
    )
    body = Builder(Block()).region(None, *(Type(slot) for p in parameters for slot in p.spec.slots))
    last = body.ops.pop()
    Generator(body, random.Random(seed)).program()
    body.ops.append(last)
    return Function("random", parameters, body)


class Generator(Builder):
    DTYPES = (int32, int32, int32, uint32, int8, int64, bool_, float32, float16)
    SHAPES = ((), (), (4,), (1, 1), (1, 4), (2, 1), (2, 4), (4, 2), (2, 1, 4))
    EXACT = "add sub mul neg abs min max and or xor not shl shr eq ne lt le floordiv mod cdiv div rem"

    def __init__(self, body, rng):
        super().__init__(body)
        self.rng, self.depth, self.stores = rng, 0, 0
        base, size, stride, *self.pool = body.args
        (self.view,) = self.emit(ops.View(base, (size,), (stride,)), Handle(int32, (0,)))

    def program(self):
        self.steps(14)
        for value in self.pool[-8:]:
            self.store(value)

    def steps(self, count):
        moves = [self.arithmetic] * 4 + [self.reshaping] * 3 + [self.choice, self.conversion, self.memory]
        moves += [self.fold, self.branch, self.counted, self.repeat, self.product] * (self.depth < 2)
        for _ in range(count):
            made = self.rng.choice(moves)()
            self.pool += [made] if isinstance(made, Value) else made

    def scoped(self, fill):
        def body(*args):
            outer = list(self.pool)
            self.pool += args
            self.depth += 1
            self.steps(self.rng.randrange(4))
            yielded = fill(*args)
            self.pool = outer
            self.depth -= 1
            return yielded

        return body

    def some(self):
        return self.rng.choice(self.pool[-5:] if self.rng.random() < 0.7 else self.pool)

    def like(self, dtype, shape=()):
        if self.rng.random() < 0.25:
            return self.constant(self.rng.choice([0, 0, 1, 1, -1, 2, 5, -0.0]), dtype, shape)
        fitting = [v for v in self.pool if v.shape in ((), shape) or self.stretches(v.shape, shape)]
        value = self.rng.choice(fitting[-6:])
        if dtype is bool_ and value.dtype is not bool_:
            value = self.apply("lt", value, 2)
        value = self.convert(value, dtype)
        return value if value.shape == shape else self.value(ops.Broadcast(value), dtype, shape)

    def convert(self, value, dtype):
        """Floats only ever hold small whole numbers, so no back end can round them differently."""
        if dtype.is_float and value.dtype.is_integer:
            value = self.apply("and", value, 7)
        if value.dtype.is_float and dtype.is_integer:
            value = self.cast(value, int32)
        return self.cast(value, dtype)

    @staticmethod
    def stretches(old, new):
        return len(old) == len(new) and all(a in (1, b) for a, b in zip(old, new))

    def arithmetic(self):
        first = self.some()
        names = ["min", "max", "neg", "abs", "lt", "eq"] if first.dtype.is_float else self.EXACT.split()
        name = self.rng.choice([n for n in names if first.dtype.kind.value in FUNCTIONS[n].kinds])
        shape = self.rng.choice(
            [s for s in self.SHAPES if not first.shape or self.stretches(first.shape, s)] or [first.shape]
        )
        first = first if shape == first.shape else self.value(ops.Broadcast(first), first.dtype, shape)
        args = [first, self.like(first.dtype, shape)][: FUNCTIONS[name].arity]
        if name in ("floordiv", "mod", "cdiv", "div", "rem", "shl", "shr"):
            args[1] = self.apply("add", self.apply("and", args[1], 3), int(name[:2] != "sh"))
        else:
            self.rng.shuffle(args)
        return self.apply(name, *args)

    def reshaping(self):
        value = self.some()
        kind = self.rng.randrange(3)
        if kind == 0:
            axes = tuple(self.rng.sample(range(len(value.shape)), len(value.shape)))
            return self.value(ops.Permute(value, axes), value.dtype, tuple(value.shape[a] for a in axes))
        if kind == 1:
            shapes = [s for s in self.SHAPES if np.prod(s) == value.size] + [(value.size,)]
            return self.value(ops.Reshape(value), value.dtype, self.rng.choice(shapes))
        return self.like(value.dtype, self.rng.choice(self.SHAPES))

    def choice(self):
        value = self.some()
        return self.select(self.like(bool_, value.shape), value, self.like(value.dtype, value.shape))

    def conversion(self):
        value = self.some()
        if value.dtype in (int32, uint32) and self.rng.random() < 0.4:
            return self.bitcast(value, int32 if value.dtype is uint32 else uint32)
        return self.convert(value, self.rng.choice(self.DTYPES))

    def memory(self):
        if self.rng.random() < 0.3:
            self.store(self.some())
        index = (self.apply("and", self.like(int32), 7),)
        return self.value(ops.Load(self.view, index, (4,), PaddingMode.ZERO), int32, (4,))

    def store(self, value):
        self.stores += 1
        tile = self.value(ops.Reshape(self.convert(value, int32)), int32, (value.size,))
        index = self.constant(self.stores * 16 // value.size, int32)
        self.emit(ops.Store(self.view, (index,), tile.shape, tile))

    def fold(self):
        source = self.like(int32, (2, 4))
        body = self.region(lambda x, y: [self.apply("add", x, y)], Type(int32), Type(int32))
        if self.rng.random() < 0.5:
            return self.value(ops.Scan((source,), 1, (0,), body), int32, (2, 4))
        return self.value(ops.Reduce((source,), 1, (0,), body), int32, (2, 1))

    def likes(self, models):
        return [m if self.rng.random() < 0.3 else self.like(m.dtype, m.shape) for m in models]

    def branch(self):
        models = [self.some() for _ in range(self.rng.randrange(3))]
        side = self.scoped(lambda: self.likes(models))
        return self.if_(self.like(bool_), side, side)

    def bounds(self):
        start, stop = (self.apply("and", self.like(int32), mask) for mask in (3, 7))
        return start, stop, self.constant(self.rng.choice([1, 1, 2, 3]), int32)

    def counted(self):
        initial = [self.some() for _ in range(self.rng.randrange(4))]
        return self.for_(*self.bounds(), initial, self.scoped(lambda index, *carried: self.likes(carried)))

    def repeat(self):
        def body(count, *carried):
            again = self.apply("and", self.apply("lt", count, 2), self.like(bool_))
            return again, self.apply("add", count, 1), *self.likes(carried)

        return self.loop([self.constant(0, int32), self.some()], self.scoped(body))

    def product(self):
        start, stop, step = self.bounds()
        bound = self.rng.choice([start, self.apply("sub", stop, 1), self.like(int32), self.like(int32)])
        flag = self.like(bool_)

        def body(index, acc):
            test = self.apply(self.rng.choice(["lt", "le", "eq", "ne"]), *self.rng.sample([index, bound], 2))
            for name in self.rng.sample(["and", "or", "not"], self.rng.randrange(3)):
                test = self.apply(name, *[test, flag][: FUNCTIONS[name].arity])
            zeros = self.constant(0, int32, (2, 2))
            term = self.value(ops.Mma(self.like(int8, (2, 4)), self.like(int8, (4, 2)), zeros), int32, (2, 2))
            total = self.apply("add", acc, term)
            marked = self.apply("add", self.apply("mul", total, 3), self.value(ops.Broadcast(index), int32, (2, 2)))
            return self.if_(test, lambda: [marked], lambda: [self.apply("not", total)])

        return self.for_(start, stop, step, [self.like(int32, (2, 2))], self.scoped(body))

"""Random programs in the tile IR give what the interpreter gives."""

import math
import os
import random

import numpy as np
import pytest

from tilewright.backends import cpu, interp
from tilewright.backends.cpu import machine
from tilewright.core.dtypes import bool_, float32, int8, int16, int32, int64
from tilewright.core.signature import ArraySpec, Parameter, Size
from tilewright.core.target import Target
from tilewright.ir.arith import Bitcast
from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Handle, Type
from tilewright.tile import ops
from tilewright.tile.function import Function

TARGET = Target(90)
HOST = machine.host()
PROGRAMS = int(os.environ.get("CPU_PROGRAMS", 40))


def is_column_major(seed, number):
    return seed >> number & 1


class Program(Builder):
    """Chains operations on int32 matrices, from the arrays `x` and `y` to `y` and `out`."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        spec = ArraySpec(int32, (Size(),) * 2, (Size(),) * 2)
        parameters = tuple(Parameter(name, spec) for name in ("x", "y", "out"))
        super().__init__(Block())
        self.function = Function("program", parameters, self.region(self.body, *map(Type, spec.slots * 3)))

    def body(self, *slots):
        self.x, self.y, out = (self.view(n, *slots[5 * n : 5 * n + 5]) for n in range(3))
        self.live = [self.load()]
        self.steps(8)
        for place, tile in enumerate(self.live[-4:]):
            self.emit(ops.Store(out, (self.int(place), self.int(0)), (256, 256), tile))

    def view(self, number, base, rows, columns, *strides):
        if self.random.random() < 0.7:
            strides = (self.int(1), strides[1]) if is_column_major(self.seed, number) else (strides[0], self.int(1))
        return self.emit(ops.View(base, (rows, columns), strides), Handle(int32, (0, 0)))[0]

    def int(self, value):
        return self.constant(value, int32)

    def unknown(self, value):
        return self.apply("add", self.value(ops.BlockId(0), int32), value)

    def shape(self):
        return tuple(2 ** self.random.randint(0, 6) for _ in range(2))

    def index(self):
        return tuple(self.unknown(self.random.choice([0, 0, 0, 1, 1, -1, 3])) for _ in range(2))

    def load(self, shape=None):
        shape = shape or self.shape()
        steps = shape if self.random.random() < 0.8 else (3, 5)
        return self.value(ops.Load(self.random.choice([self.x, self.y]), self.index(), steps), int32, shape)

    def like(self, model):
        tiles = [tile for tile in self.live if tile.size == model.size]
        if not tiles or self.random.random() < 0.2:
            return self.load(model.shape)
        return self.reshape(self.random.choice(tiles), model.shape)

    def reshape(self, tile, shape):
        return self.value(ops.Reshape(tile), tile.dtype, shape)

    def steps(self, count):
        names = [name for name in vars(Program) if name.startswith("do_")]
        for _ in range(count):
            tile = getattr(self, self.random.choice(names))(self.random.choice(self.live[-3:]))
            if max(tile.shape) <= 256 and tile.size <= 8192:
                self.live.append(tile)

    def nested(self, *tiles):
        outer, self.live = self.live, [*self.live, *tiles]
        self.steps(2)
        results = [self.like(tile) for tile in tiles]
        self.live = outer
        return results

    def do_arithmetic(self, tile):
        return self.apply(self.random.choice(["add", "sub", "mul", "xor"]), tile, self.like(tile))

    def do_select(self, tile):
        return self.select(self.apply("lt", tile, self.like(tile)), tile, self.like(tile))

    def do_cast(self, tile):
        return self.cast(self.cast(tile, self.random.choice([bool_, int8, int64])), int32)

    def do_bitcast(self, tile):
        halves = self.value(Bitcast(self.reshape(tile, (tile.size,))), int16, (2 * tile.size,))
        return self.reshape(self.value(Bitcast(self.apply("neg", halves)), int32, (tile.size,)), tile.shape)

    def do_transpose(self, tile):
        return self.value(ops.Permute(tile, (1, 0)), int32, tile.shape[::-1])

    def do_permute(self, tile):
        sides = [1] * 4
        while math.prod(sides) < tile.size:
            sides[self.random.randrange(4)] *= 2
        axes = tuple(self.random.sample(range(4), 4))
        source = self.reshape(tile, tuple(sides))
        return self.reshape(self.value(ops.Permute(source, axes), int32, tuple(sides[a] for a in axes)), tile.shape)

    def do_broadcast(self, tile):
        shape = tuple(side if side > 1 else other for side, other in zip(tile.shape, self.shape()))
        return self.value(ops.Broadcast(tile), int32, shape)

    def do_cat(self, tile):
        axis = self.random.randrange(2)
        shape = tuple(side << (number == axis) for number, side in enumerate(tile.shape))
        return self.value(ops.Cat(tile, self.like(tile), axis), int32, shape)

    def do_extract(self, tile):
        return self.value(ops.Extract(tile, self.index()), int32, tuple(map(min, tile.shape, self.shape())))

    def do_insert(self, tile):
        return self.value(ops.Insert(tile, self.index(), self.do_extract(self.like(tile))), int32, tile.shape)

    def do_take(self, tile):
        return self.value(ops.Take(tile, self.like(tile), self.random.randrange(2)), int32, tile.shape)

    def do_fold(self, tile):
        axis = self.random.randrange(2)
        if self.random.random() < 0.5:
            sources, identities, combine = (tile,), (0,), lambda a, b: [self.apply("add", a, b)]
        else:  # Composing x -> a x + b does not commute.
            sources, identities = (tile, self.apply("or", self.like(tile), 1)), (0, 1)

            def combine(b, a, d, c):
                return self.apply("add", self.apply("mul", b, c), d), self.apply("mul", a, c)

        body = self.region(combine, *[Type(int32)] * 2 * len(sources))
        if self.random.random() < 0.5:
            scan = ops.Scan(sources, axis, identities, body, self.random.random() < 0.5)
            return self.emit(scan, *[tile.type] * len(sources))[0]
        shape = tuple(1 if number == axis else side for number, side in enumerate(tile.shape))
        return self.emit(ops.Reduce(sources, axis, identities, body), *[Type(int32, shape)] * len(sources))[0]

    def do_mma(self, acc):
        (m, n), k = acc.shape, self.random.choice([1, 4, *acc.shape])
        a, b = (self.like(Value(Type(int32, shape))) for shape in ((m, k), (k, n)))
        if self.random.random() < 0.5:
            return self.value(ops.Mma(self.cast(a, int8), self.cast(b, int8), acc), int32, acc.shape)
        small = [self.cast(self.apply("and", tile, 15), float32) for tile in (a, b, acc)]
        return self.cast(self.value(ops.Mma(*small), float32, acc.shape), int32)

    def coordinates(self, tile):
        steps = self.reshape(self.value(ops.Iota(), int32, (tile.size,)), tile.shape)
        return self.apply("shr", steps, 5), self.apply("sub", self.apply("and", steps, 31), self.random.randint(0, 1))

    def do_gather(self, tile):
        indices = self.random.choice([self.coordinates(tile), (self.apply("and", tile, 127),) * 2])
        mask = self.random.choice([None, self.apply("lt", tile, 900)])
        return self.value(ops.Gather(self.random.choice([self.x, self.y]), indices, mask, tile), int32, tile.shape)

    def do_scatter(self, tile):
        self.emit(ops.Scatter(self.y, self.coordinates(tile), self.apply("lt", tile, 900), tile))
        return self.load()

    def do_atomic(self, tile):
        function = self.random.choice(["add", "max", "xor", "xchg"])
        return self.value(ops.Atomic(function, self.y, self.coordinates(tile), None, tile), int32, tile.shape)

    def do_store(self, tile):
        self.emit(ops.Store(self.y, self.index(), tile.shape, tile))
        return self.load()

    def do_for(self, tile):
        bounds = self.int(0), self.unknown(self.random.choice([0, 2, 3])), self.int(1)
        return self.apply("sub", *self.for_(*bounds, [tile, self.like(tile)], lambda _, *it: self.nested(*it)))

    def do_if(self, tile):
        condition = self.apply("lt", self.unknown(self.random.randint(0, 1)), 1)
        return self.if_(condition, lambda: self.nested(tile), lambda: self.nested(tile))[0]


def outcome(executable, seed):
    generator = np.random.default_rng(seed)
    arrays = [generator.integers(0, 1000, shape, np.int32) for shape in ((150, 131), (70, 90), (1024, 256))]
    arrays = [np.asfortranarray(array) if is_column_major(seed, n) else array for n, array in enumerate(arrays)]
    slots = [slot for a in arrays for slot in (a.ctypes.data, *a.shape, *(s // 4 for s in a.strides))]
    executable.launch((1, 1, 1), slots)
    return arrays


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(seed):
    function = Program(seed).function
    executable = cpu.build(function, TARGET, HOST if seed % 3 else machine.Machine(HOST.triple, "generic"))
    for got, expected in zip(outcome(executable, seed), outcome(interp.build(function, TARGET), seed)):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("seed", range(6))
def test_the_quick_code_generator_of_very_long_kernels(seed, monkeypatch):
    function = Program(seed).function
    optimised = cpu.build(function, TARGET)
    monkeypatch.setattr(machine, "MOST_OPTIMISED_LINES", 0)
    quick = cpu.build(function, TARGET)
    assert quick.to_bytes() != optimised.to_bytes()
    for got, expected in zip(outcome(quick, seed), outcome(optimised, seed)):
        np.testing.assert_array_equal(got, expected)

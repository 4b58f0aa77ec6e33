"""Rules for operations on registers alone."""

import functools
from collections.abc import Callable

import numpy as np

from tilewright.backends.sim.clocks import LANES
from tilewright.backends.sim.faults import Fault
from tilewright.backends.sim.machine import LANE_IDS, Step, Warp, spread, widened
from tilewright.backends.sim.program import Program, rules
from tilewright.backends.sim.shadow import POISON
from tilewright.core.dtypes import bool_
from tilewright.core.target import Feature
from tilewright.ir import arith, numerics
from tilewright.ir.nodes import Op
from tilewright.ir.numerics import Array, host_dtype
from tilewright.thread import ops


def computing(program: Program, op: Op, function: Callable[..., Array]) -> Step:
    """The step that gives `function` of the operands."""
    out = program.slot(op.result)
    match program.slots_of(list(op.operands())):
        case [a]:

            def step(warp: Warp) -> None:
                values = warp.values
                values[out] = function(values[a])

        case [a, b]:

            def step(warp: Warp) -> None:
                values = warp.values
                values[out] = function(values[a], values[b])

        case slots:

            def step(warp: Warp) -> None:
                values = warp.values
                values[out] = function(*[values[slot] for slot in slots])

    return step


def _reading(program: Program, op: Op, function: Callable[[Warp], Array]) -> Step:
    """The step that gives `function` of the warp."""
    out = program.slot(op.result)

    def step(warp: Warp) -> None:
        warp.values[out] = function(warp)

    return step


# ---- Arithmetic


@rules(arith.Constant)
def constant(program: Program, op: arith.Constant) -> Step:
    value = numerics.constant(op.value, op.result.dtype).reshape(1, 1)
    return computing(program, op, lambda: value)


@rules(arith.Elementwise)
def elementwise(program: Program, op: arith.Elementwise) -> Step:
    return computing(program, op, numerics.implementation(op.function, op.args[0].dtype, op.rounding, op.flush))


@rules(arith.Select)
def select(program: Program, op: arith.Select) -> Step:
    return computing(program, op, np.where)


@rules(arith.Cast)
def cast(program: Program, op: arith.Cast) -> Step:
    source, target, rounding = op.source.dtype, op.result.dtype, op.rounding
    return computing(program, op, lambda value: numerics.cast(value, source, target, rounding))


@rules(arith.Bitcast)
def bitcast(program: Program, op: arith.Bitcast) -> Step:
    source, target, count = op.source.dtype, op.result.dtype, op.source.size
    return computing(program, op, lambda value: numerics.bitcast(widened(value, count), source, target))


@rules(ops.PermuteBytes)
def permute_bytes(program: Program, op: ops.PermuteBytes) -> Step:
    def permuted(low: Array, high: Array, selector: Array) -> Array:
        both = low.astype(np.uint64) | high.astype(np.uint64) << 32
        picked = ((both >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i for i in range(4))
        return functools.reduce(np.bitwise_or, picked).astype(np.uint32)

    return computing(program, op, permuted)


@rules(ops.FunnelShift)
def funnel_shift(program: Program, op: ops.FunnelShift) -> Step:
    def shifted(low: Array, high: Array, amount: Array) -> Array:
        both = low.astype(np.uint64) | high.astype(np.uint64) << 32
        return (both >> (np.minimum(amount, 32) if op.clamped else amount & 31)).astype(np.uint32)

    return computing(program, op, shifted)


@rules(ops.Lop3)
def lop3(program: Program, op: ops.Lop3) -> Step:
    rows = [row for row in range(8) if op.table >> row & 1]

    def looked_up(a: Array, b: Array, c: Array) -> Array:
        terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
        return functools.reduce(np.bitwise_or, terms, np.zeros_like(a & b & c))

    return computing(program, op, looked_up)


# ---- Renaming


@functools.cache
def _span(bases: tuple[int, ...]) -> Array:
    elements = [0]
    for base in bases:
        elements += [element ^ base for element in elements]
    return np.array(elements)


@rules(ops.Linear)
def linear(program: Program, op: ops.Linear) -> Step:
    value = _span(op.bases).astype(np.int32)[None]
    return computing(program, op, lambda: value)


@rules(ops.Pick)
def pick(program: Program, op: ops.Pick) -> Step:
    index = op.start ^ _span(op.bases)
    return computing(program, op, lambda value: value if value.shape[1] == 1 else value.take(index, 1))


@rules(ops.Concat)
def concat(program: Program, op: ops.Concat) -> Step:
    sizes = [part.size for part in op.parts]

    def join(*parts: Array) -> Array:
        fill = widened if all(len(part) == 1 for part in parts) else spread
        return np.concatenate([fill(part, size) for part, size in zip(parts, sizes)], 1)

    return computing(program, op, join)


# ---- Variables


@rules(ops.Variable)
def variable(program: Program, op: ops.Variable) -> Step:
    dtype, size = op.result.dtype, op.result.size
    poison = np.full((LANES, size * dtype.bytes), 1 if dtype is bool_ else POISON, np.uint8)
    return computing(program, op, poison.view(host_dtype(dtype)).copy)


def _element(warp: Warp, variable: Array, index: Array) -> slice | Array:
    """A slice of the variable's columns if the lanes agree, and else each lane's column."""
    size = variable.shape[1]
    numbers = [index.item()] if len(index) == 1 else warp.each(index)
    low, high = min(numbers), max(numbers)
    if low < 0 or high >= size:
        raise Fault(f"out of bounds: element {low if low < 0 else high} of a variable that has {size}")
    return slice(low, low + 1) if low == high else np.where(warp.mask, index[:, 0], 0)


@rules(ops.Get)
def get(program: Program, op: ops.Get) -> Step:
    operands = program.reader(op.variable, op.index)

    def fetch(warp: Warp) -> Array:
        variable, index = operands(warp.values)
        columns = slice(None) if index is None else _element(warp, variable, index)
        return variable[:, columns].copy() if isinstance(columns, slice) else variable[LANE_IDS, columns, None]

    return _reading(program, op, fetch)


@rules(ops.Set)
def set_(program: Program, op: ops.Set) -> Step:
    operands = program.reader(op.variable, op.value, op.index)

    def step(warp: Warp) -> None:
        variable, value, index = operands(warp.values)
        columns = slice(None) if index is None else _element(warp, variable, index)
        if isinstance(columns, slice):
            np.copyto(variable[:, columns], value, where=warp.mask[:, None])
        else:
            variable[warp.mask, columns[warp.mask]] = spread(value)[warp.mask, 0]
        warp.block.launch.version += 1

    return step


# ---- The thread's place, and its neighbours


def _special_registers(name: str) -> Callable[[Warp], Array | int] | None:
    stem, _, suffix = name.partition(".")
    if suffix not in ("", "x", "y", "z"):
        return None
    axis = "xyz".index(suffix)
    scalars: dict[str, Callable[[Warp], Array | int]] = {
        "laneid": lambda warp: LANE_IDS,
        "warpid": lambda warp: warp.index,
        "cluster_ctarank": lambda warp: warp.block.rank,
        "cluster_nctarank": lambda warp: len(warp.block.cluster.blocks),
    }

    def cluster_side(warp: Warp) -> int:
        return 1 if axis else len(warp.block.cluster.blocks)

    vectors: dict[str, Callable[[Warp], Array | int]] = {
        "tid": lambda warp: 0 if axis else LANE_IDS + warp.index * LANES,
        "ntid": lambda warp: 1 if axis else warp.block.launch.kernel.threads,
        "ctaid": lambda warp: warp.block.position[axis],
        "nctaid": lambda warp: warp.block.launch.grid[axis],
        "cluster_ctaid": lambda warp: 0 if axis else warp.block.rank,
        "cluster_nctaid": cluster_side,
        "clusterid": lambda warp: warp.block.position[axis] // cluster_side(warp),
        "nclusterid": lambda warp: warp.block.launch.grid[axis] // cluster_side(warp),
    }
    return (vectors if suffix else scalars).get(stem)


@rules(ops.Special)
def special(program: Program, op: ops.Special) -> Step:
    read = _special_registers(op.name)
    program.require(read and ("cluster" not in op.name or program.target.has(Feature.CLUSTERS)), op, f"%{op.name}")
    assert read is not None
    return _reading(program, op, lambda warp: np.array(read(warp), np.int32).reshape(-1, 1))


@rules(ops.SharedBase)
def shared_base(program: Program, op: ops.SharedBase) -> Step:
    return _reading(program, op, lambda warp: np.array([[warp.block.shared.base]], np.int32))


@rules(ops.Elect)
def elect(program: Program, op: ops.Elect) -> Step:
    elected = (LANE_IDS == 0)[:, None]

    def choose(warp: Warp) -> Array:
        warp.require_converged()
        return elected

    return _reading(program, op, choose)


_OWN = LANE_IDS[:, None]
_SOURCE_LANES: dict[str, Callable[[Array], Array]] = {
    "bfly": lambda operand: _OWN ^ operand,
    "idx": lambda operand: operand,
    "up": lambda operand: np.where(operand <= _OWN, _OWN - operand, _OWN),
    "down": lambda operand: np.where(_OWN + operand < LANES, _OWN + operand, _OWN),
}


@rules(ops.Shuffle)
def shuffle(program: Program, op: ops.Shuffle) -> Step:
    operands, source_lanes = program.reader(op.source, op.lane), _SOURCE_LANES[op.mode]

    def exchange(warp: Warp) -> Array:
        warp.require_converged()
        source, operand = operands(warp.values)
        if len(source) == 1:
            return source
        lanes = source_lanes(operand & (LANES - 1))
        if lanes.shape[1] == 1:
            return source.take(lanes[:, 0], 0)
        return np.take_along_axis(widened(source, lanes.shape[1]), lanes, 0)

    return _reading(program, op, exchange)

"""Rules for mma.sync, wgmma and setmaxnreg."""

import numpy as np

from tilewright.backends.sim import fragments
from tilewright.backends.sim.clocks import Role
from tilewright.backends.sim.faults import Fault, Wait
from tilewright.backends.sim.inflight import InFlight
from tilewright.backends.sim.machine import Coroutine, Step, Warp, spread
from tilewright.backends.sim.memory import RANK_SHIFT
from tilewright.backends.sim.program import Program, rules
from tilewright.backends.sim.records import Trait
from tilewright.backends.sim.tensor_maps import CHUNK
from tilewright.core import dtypes
from tilewright.core.dtypes import DType
from tilewright.core.target import Feature
from tilewright.ir.numerics import Array, bitcast, bits_of, host_dtype
from tilewright.thread import ops

# The types within a family may be mixed between A and B.
_FAMILIES = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.tfloat32: "tf32",
    dtypes.float64: "f64",
    dtypes.int8: "i8",
    dtypes.uint8: "i8",
    dtypes.float8_e4m3fn: "f8",
    dtypes.float8_e5m2: "f8",
}
_ACCUMULATORS = {
    "f16": (dtypes.float16, dtypes.float32),
    "bf16": (dtypes.float32,),
    "tf32": (dtypes.float32,),
    "f64": (dtypes.float64,),
    "i8": (dtypes.int32,),
    "f8": (dtypes.float16, dtypes.float32),
}
# For each shape of mma.sync, the first architecture that has it.
_MMA_SHAPES = {
    "f16": {(16, 8, 8): 75, (16, 8, 16): 80},
    "bf16": {(16, 8, 8): 80, (16, 8, 16): 80},
    "tf32": {(16, 8, 4): 80, (16, 8, 8): 80},
    "f64": {(8, 8, 4): 80, (16, 8, 4): 90, (16, 8, 8): 90, (16, 8, 16): 90},
    "i8": {(8, 8, 16): 75, (16, 8, 16): 80, (16, 8, 32): 80},
    "f8": {(16, 8, 16): 89, (16, 8, 32): 89},
}

# With block scaling: the types of the elements and of the scales, and how many scales a row has.
_SCALED_FORMS = {
    (dtypes.float8_e4m3fn, dtypes.float8_e8m0fnu, 1),
    (dtypes.float8_e5m2, dtypes.float8_e8m0fnu, 1),
    (dtypes.float4_e2m1fn, dtypes.float8_e8m0fnu, 2),
    (dtypes.float4_e2m1fn, dtypes.float8_e4m3fn, 4),
}

FP8_FRACTION_BITS = 13  # that wgmma keeps below the largest term of a sum
WGMMA_OVERHEAD = 26  # registers that ptxas needs besides the accumulator


def _family(program: Program, op: ops.Mma | ops.Wgmma, a: DType, b: DType) -> str:
    family = _FAMILIES.get(a, "")
    exists = family == _FAMILIES.get(b) and op.acc.dtype in _ACCUMULATORS[family]
    program.require(exists, op, f"`{op.mnemonic}` of {a} and {b} into {op.acc.dtype}")
    return family


def _exact(elements: Array, dtype: DType) -> Array:
    """The numbers that tensor cores see, as float64."""
    if dtype is dtypes.tfloat32:
        elements = (bits_of(elements) & 0xFFFFE000).view(np.float32)
    return elements.astype(np.float64)


def _rounded(sums: Array, dtype: DType) -> Array:
    return (sums.astype(np.int64) if dtype.is_integer else sums).astype(host_dtype(dtype))


def _lossy_product(a: Array, b: Array, acc: Array) -> Array:
    """`a @ b + acc`, with each term cut off as wgmma does for 8-bit floats."""
    terms = np.concatenate([a.T[:, :, None] * b[:, None, :], acc[None]])
    quantum = np.ldexp(1.0, np.frexp(np.abs(terms).max(0))[1] - 1 - FP8_FRACTION_BITS)
    return np.trunc(terms / quantum).sum(0) * quantum


@rules(ops.Mma)
def mma(program: Program, op: ops.Mma) -> Step:
    (m, n, k), a_dtype, b_dtype, dtype = op.shape, op.a.dtype, op.b.dtype, op.acc.dtype
    since = _MMA_SHAPES[_family(program, op, a_dtype, b_dtype)].get((m, n, k))
    program.require(since and since <= program.target.capability, op, f"mma.m{m}n{n}k{k} of {a_dtype}")
    left, right = fragments.left_operand(m, k, a_dtype.bytes), fragments.right_operand(k, b_dtype.bytes)
    operands, out, result = (
        program.reader(op.a, op.b, op.acc),
        program.slot(op.result),
        fragments.accumulator(m, n),
    )

    def step(warp: Warp) -> None:
        warp.require_whole()
        a, b, acc = operands(warp.values)
        product = _exact(left.gather(a), a_dtype).dot(_exact(right.gather(b), b_dtype))
        warp.values[out] = _rounded(result.deal(product) + acc, dtype)

    return step


@rules(ops.ScaledMma)
def scaled_mma(program: Program, op: ops.ScaledMma) -> Step:
    """D = (A * scale_A) * (B * scale_B) + C."""
    exists = program.target.has(Feature.BLOCK_SCALING) and (op.dtype, op.scale_dtype, op.count) in _SCALED_FORMS
    program.require(exists, op, f"block-scaled mma of {op.dtype} with {op.count} scales of {op.scale_dtype}")
    if op.dtype is dtypes.float4_e2m1fn:
        left, right = fragments.four_bit_operands()
    else:
        left, right = fragments.left_operand(16, 32, 1), fragments.right_operand(32, 1)
    operands = program.reader(op.a, op.b, op.acc, op.a_scale, op.b_scale)
    out, result = program.slot(op.result), fragments.accumulator(16, 8)

    def matrix(fragment: fragments.Fragment, words: Array, count: int) -> Array:
        return _exact(fragment.gather(bitcast(spread(words, count), dtypes.uint32, op.dtype)), op.dtype)

    def scales(words: Array, lanes: Array) -> Array:
        """For each row of A or column of B, the scale of each of its elements."""
        chosen = bitcast(spread(words)[lanes], dtypes.uint32, op.scale_dtype)[:, : op.count]
        if op.scale_dtype is dtypes.float8_e4m3fn and (bits_of(chosen) >> 7).any():
            raise Fault("a scale of type ue4m3 has its top bit set")
        return _exact(chosen, op.scale_dtype).repeat(left.shape[1] // op.count, axis=1)

    def step(warp: Warp) -> None:
        warp.require_whole()
        a, b, acc, a_scale, b_scale = operands(warp.values)
        scaled_a = matrix(left, a, 4) * scales(a_scale, fragments.ROW_SCALE_LANES)
        scaled_b = matrix(right, b, 2) * scales(b_scale, fragments.COLUMN_SCALE_LANES).T
        warp.values[out] = _rounded(result.deal(scaled_a.dot(scaled_b)) + acc, dtypes.float32)

    return step


# ---- wgmma


def _shared_operand(warp: Warp, site: int, bits: int, rows: range, dtype: DType, transposed: bool) -> Array:
    """Those rows of M or N, by K."""
    shared = warp.block.shared
    addresses = fragments.operand_addresses(bits, rows.start, len(rows), transposed)
    units = shared.units(addresses + (warp.block.rank << RANK_SHIFT), CHUNK)
    chunks = shared.read(warp.request(site, CHUNK, units, None, warp.warpgroup.agent, warp.wgmmas))
    elements = _exact(chunks.view(host_dtype(dtype)), dtype)
    return elements.reshape(-1, len(rows)).T if transposed else elements.reshape(len(rows), -1)


def _require_fenced(warp: Warp, value: Array | InFlight, what: str) -> None:
    if warp.unfenced is None:
        raise Fault("missing wgmma.fence: a warp needs one before its first wgmma")
    if id(value) in warp.unfenced:
        raise Fault(f"missing wgmma.fence: {what} has been written since the last one")


def _take_left_operand(warp: Warp, op: ops.Wgmma, registers: Array) -> None:
    """An instruction reads the same registers each time it runs, so they may change only after a wait for it."""
    number, earlier = warp.left_operands.get(op, (0, registers))
    if number > warp.retired_wgmmas and not np.array_equal(earlier, registers):
        raise Fault("in-flight operand: the registers of A were written while this wgmma's last run could read them")
    warp.left_operands[op] = warp.wgmmas, registers


def _accumulator_registers(op: ops.Wgmma) -> int:
    return op.result.size * op.result.dtype.bytes // 4


def _check_wgmma(program: Program, op: ops.Wgmma, family: str) -> None:
    n, in_registers = 2 * op.result.size, op.a.dtype is not dtypes.uint64
    program.require(program.target.has(Feature.WGMMA) and family != "f64", op, f"wgmma of {op.a_dtype}")
    program.require(n % (16 if family == "i8" and n > 32 else 8) == 0 and n <= 256, op, f"such wgmma with N = {n}")
    if op.a_transposed or op.b_transposed:
        program.require(op.a_dtype.bytes == 2, op, f"wgmma with a transposed operand of {op.a_dtype}")
    program.require(not (op.a_transposed and in_registers), op, "wgmma with a transposed operand in registers")
    program.require(
        _accumulator_registers(op) + WGMMA_OVERHEAD <= program.registers,
        op,
        f"wgmma with N = {n} for a kernel that is launched with {program.registers} registers a thread",
    )


@rules(ops.Wgmma)
def wgmma(program: Program, op: ops.Wgmma) -> Step:
    family = _family(program, op, op.a_dtype, op.b_dtype)
    _check_wgmma(program, op, family)
    n, in_registers, dtype = 2 * op.result.size, op.a.dtype is not dtypes.uint64, op.result.dtype
    left, result = (
        fragments.left_operand(16, 32 // op.a_dtype.bytes, op.a_dtype.bytes),
        fragments.accumulator(16, n),
    )
    operands, out = program.reader(op.a, op.b, op.acc, op.accumulate), program.slot(op.result)
    site = program.site(op, Trait.ASYNC)

    def step(warp: Warp) -> None:
        a, b, acc, accumulate = operands(warp.values)
        a_bits = 0 if in_registers else warp.uniform(a, "the descriptor of A")
        b_bits, adds = warp.uniform(b, "the descriptor of B"), warp.uniform(accumulate, "`accumulate`")
        warp.follow_script(op, a_bits, b_bits, adds)
        if _accumulator_registers(op) > warp.registers:
            raise Fault(f"the accumulator does not fit in the {warp.registers} registers that setmaxnreg left")
        _require_fenced(warp, acc, "the accumulator")
        if isinstance(acc, InFlight):
            if acc.continued:
                raise acc.misuse()
            acc.continued, acc = True, acc.value
        warp.wgmmas += 1
        warp.wgmma_times.append(warp.timeline.tick())

        if in_registers:
            _require_fenced(warp, a, "A")
            _take_left_operand(warp, op, a)
            a = _exact(left.gather(np.ascontiguousarray(spread(a, 4)).view(host_dtype(op.a_dtype))), op.a_dtype)
        else:
            top = warp.index % 4 * 16
            a = _shared_operand(warp, site, a_bits, range(top, top + 16), op.a_dtype, op.a_transposed)
        b = _shared_operand(warp, site, b_bits, range(n), op.b_dtype, op.b_transposed).T
        acc = acc if adds else np.zeros((1, 1))
        sums = result.deal(_lossy_product(a, b, result.gather(acc))) if family == "f8" else result.deal(a @ b) + acc
        warp.values[out] = InFlight(op, warp.wgmmas, _rounded(sums, dtype))

    return step


@rules(ops.WgmmaFence)
def wgmma_fence(program: Program, op: ops.WgmmaFence) -> Step:
    program.require(program.target.has(Feature.WGMMA), op)
    pairs = list(zip(program.slots_of(op.values), program.slots_of(op.results)))

    def step(warp: Warp) -> None:
        warp.follow_script(op)
        warp.unfenced = {}
        for source, out in pairs:
            warp.values[out] = warp.values[source]

    return step


@rules(ops.WgmmaCommit)
def wgmma_commit(program: Program, op: ops.WgmmaCommit) -> Step:
    program.require(program.target.has(Feature.WGMMA), op)

    def step(warp: Warp) -> None:
        warp.follow_script(op)
        warp.wgmma_groups.append(warp.wgmmas)

    return step


def _retire(warp: Warp, count: int) -> None:
    """The warp learns that so many wgmmas have read their operands, and so that all four warps came to the last."""
    if count:
        group = warp.warpgroup
        agents = [group.agent, *(other.agent + Role.PROGRESS for other in group.warps)]
        times = [count, *(other.wgmma_times[count - 1] for other in group.warps)]
        warp.timeline.advance(np.array(agents), np.array(times), warp.mask)


@rules(ops.WgmmaWait)
def wgmma_wait(program: Program, op: ops.WgmmaWait) -> Step:
    """A wgmma is the work of four warps, so it retires for all at once, when all have issued it."""
    program.require(program.target.has(Feature.WGMMA), op)
    pairs = list(zip(program.slots_of(op.values), program.slots_of(op.results)))

    def step(warp: Warp) -> Coroutine:
        warp.follow_script(op)
        if (finished := len(warp.wgmma_groups) - op.pending) > 0:
            retired = warp.retired_wgmmas = warp.wgmma_groups[finished - 1]
            del warp.wgmma_groups[:finished]

            def behind() -> list[int]:
                return [other.index for other in warp.warpgroup.warps if other.wgmmas < retired]

            yield Wait(op, lambda: not behind(), lambda: f"warps {behind()} to issue the same wgmma")
            _retire(warp, retired)
        for source, out in pairs:
            value = warp.values[source]
            if isinstance(value, InFlight) and value.number <= warp.retired_wgmmas and not value.continued:
                value = value.value
            warp.values[out] = value

    return step


@rules(ops.SetRegisters)
def set_registers(program: Program, op: ops.SetRegisters) -> Step:
    program.require(program.target.has(Feature.REGISTER_REALLOCATION), op)
    program.require(op.count in range(24, 257, 8), op, f"setmaxnreg to {op.count} registers")

    def step(warp: Warp) -> Coroutine:
        warp.follow_script(op)
        block, wanted = warp.block, op.count - warp.registers
        if wanted < 0 if op.increase else wanted > 0:
            verb = "raise" if op.increase else "lower"
            raise Fault(f"setmaxnreg cannot {verb} {warp.registers} registers to {op.count}")
        yield Wait(
            op,
            lambda: block.spare_registers >= wanted,
            lambda: f"{wanted} more registers a thread; the block was launched with {program.registers}",
        )
        block.spare_registers -= wanted
        warp.registers = op.count

    return step

"""Pairs: a kernel in a spelling that is easy to lose a fast path on, beside its twin in the spelling that keeps it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import or_

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench.field.attention import exact_attention, exact_gradients, log2_sum_exp, query_tiles
from tilewright.bench.field.matmuls import Shape, matmul_int4, tiles
from tilewright.bench.inputs import device, integers, multiprocessors, random, sides, size
from tilewright.bench.row import Row, Trial, flops, moved, workload

F32, INT8 = torch.float32, torch.int8
SHAPES = (128, 256, 64), (128, 128, 64)


def spelled(how: object, trials: list[Trial]) -> list[Trial]:
    return [trial._replace(constants=(how, *trial.constants)) for trial in trials]


def _single_blocks(out: Tensor, *shapes: Shape) -> list[Trial]:
    return [trial for trial in tiles(out, *shapes) if not trial.hints]


def _matmul(kernel: str, arguments: tuple, trials: list[Trial], a: Tensor, b: Tensor, out: Tensor) -> Row:
    """A row that must give `a @ b`, whatever its kernel's arguments are."""
    work = flops(2 * out.numel() * a.shape[-1])
    return workload(f"spellings.{kernel}", arguments, trials, out, lambda: a.float() @ b.float(), work)


def _operands(m: int = 4096, n: int = 8192, k: int = 4096) -> tuple[Tensor, Tensor, Tensor]:
    m, n, k = sides(m, n, k)
    return random(m, k), random(k, n), random(m, n)


def loop(how: str, shapes: tuple[Shape, ...] = SHAPES) -> Row:
    a, b, out = _operands()
    trials = _single_blocks(out, *shapes)
    if how == "int64":
        return _matmul("loop_in_int64", (a, b, out), trials, a, b, out)
    return _matmul("loop", (a, b, out, 1 << 20), spelled(how, trials), a, b, out)


def accumulate(how: str) -> Row:
    """Both spellings clear the output first, so that they differ only in the kernel."""
    row = loop(how)
    return replace(row, zeroed=row.out)


def persistent(how: str) -> Row:
    a, b, out = _operands()
    trials = [Trial((multiprocessors(),), (how, *shape)) for shape in SHAPES]
    return _matmul("persistent", (a, b, out, integers(0, 1, out.numel() // 128**2)), trials, a, b, out)


def stream_k(how: str) -> Row:
    """On an H100's 132 multiprocessors, the larger tiles make two waves and a fifth."""
    (a, b, out), blocks = _operands(2304, 4096, 8192), multiprocessors()
    trials, flags = [Trial((blocks,), shape, {"occupancy": 1}) for shape in SHAPES], integers(0, 1, blocks)
    if how == "plain":
        return _matmul("persistent", (a, b, out, flags), spelled(how, trials), a, b, out)
    partials = random(blocks * SHAPES[0][0], SHAPES[0][1], dtype=F32)
    return _matmul("stream_k", (a, b, out, partials, flags), trials, a, b, out)


def operand(how: str) -> Row:
    a, b, out = _operands()
    given = b.view(torch.uint8) if how == "unpack" else b
    return _matmul("operand", (a, given, out), spelled(how, _single_blocks(out, *SHAPES)), a, b, out)


def int8_operand(how: str) -> Row:
    m, n, k = sides(4096, 8192, 4096)
    a, b, out = integers(-8, 8, m, k, dtype=INT8), integers(-128, 128, n, k, dtype=INT8).T, random(m, n)
    trials = spelled(how, _single_blocks(out, (128, 256, 128), (256, 128, 128), (128, 128, 128)))
    return _matmul("operand", (a, b, out), trials, a, b >> 4 if how == "shift" else b, out)


def weights(dtype: torch.dtype) -> Row:
    a, b, out = _operands()
    b = integers(-8, 8, *b.shape, dtype=dtype)
    return _matmul("operand", (a, b, out), spelled("plain", _single_blocks(out, *SHAPES)), a, b, out)


def int4_weights(how: str) -> Row:
    """Decoding. The twin is the field's, whose bytes hold two halves of K and which has no zero points."""
    shapes = (16, 128), (16, 256)
    if how == "bytes":
        return matmul_int4(16, *shapes)
    m, n, k = sides(16, 28672, 8192)
    codes, zeros = integers(0, 16, k, n, dtype=torch.uint8), integers(0, 16, k // 128, n, dtype=torch.uint8)
    a, scales, out = random(m, k), random(k // 128, n), random(m, n)
    order = range(8) if how == "gptq" else (0, 4, 1, 5, 2, 6, 3, 7)

    def in_words(numbers: Tensor) -> Tensor:
        return reduce(or_, (numbers[:, column::8].int() << 4 * nibble for column, nibble in enumerate(order)))

    def expected() -> Tensor:
        weight = (codes.bfloat16().view(-1, 128, n) - zeros[:, None]) * scales[:, None]
        return a.float() @ weight.view(k, n).float()

    packed = in_words(codes.T).T.contiguous() if how == "gptq" else in_words(codes)
    arguments, trials = (a, packed, in_words(zeros), scales, out), spelled(how, tiles(out, *shapes))
    return workload("spellings.int4_in_words", arguments, trials, out, expected, moved(packed, scales))


def append(how: str) -> Row:
    a, b, out = _operands()
    cache = F.pad(b, (0, 0, 0, SHAPES[0][2]))
    return _matmul("append", (a, cache, cache.clone(), out), spelled(how, _single_blocks(out, *SHAPES)), a, b, out)


def low_rank(how: str) -> Row:
    a, b, out = _operands()
    arguments = a, b, random(len(b), 16), out, random(len(a), b.shape[1] // 8)
    return _matmul("low_rank", arguments, spelled(how, _single_blocks(out, *SHAPES)), a, b, out)


def few_rows(how: str) -> Row:
    a, b, out = _operands()
    return _matmul("few_rows", (a, b, out), spelled(how, tiles(out, (32, 256, 64), (32, 128, 64))), a, b, out)


def batched(how: str) -> Row:
    batch, side = size(64, 2), size(1024, 128)
    a, b, out = (random(batch, side, side) for _ in range(3))
    depth = batch // 2 if how == "axis" else batch
    trials = [Trial((side // tn, side // tm, depth), (how, tm, tn, 64)) for tm, tn in ((128, 128), (64, 128))]
    return _matmul("batched", (a, b, out), trials, a, b, out)


def chain(how: str) -> Row:
    batch, rows, d = size(256, 1), size(2048, 128), 128
    x, factors, out = random(batch, rows, d), random(batch, 4 * d, d) * d**-0.5, random(batch, rows, d)

    def expected() -> Tensor:
        result = x
        for factor in factors.split(d, 1):
            result = (result.float() @ factor.float()).bfloat16()
        return result

    trials = [Trial((rows // tm, batch), (how, tm, d)) for tm in (128, 64)]
    return workload("spellings.chain", (x, factors, out), trials, out, expected, flops(8 * x.numel() * d))


def broadcast(how: str) -> Row:
    """The work counts instructions twice, so min and plus count for as much as two FMAs."""
    m, n, k = (size(2048, 64),) * 3
    a, b, out = random(m, k, dtype=F32), random(k, n, dtype=F32), random(m, n, dtype=F32)
    shapes = ((128, 128, 16), (128, 64, 32)) if how == "mma" else ((128, 128, 4), (64, 64, 8), (32, 64, 16))
    row = _matmul("broadcast", (a, b, out), spelled(how, tiles(out, *shapes)), a, b, out)
    if how == "min_plus":
        row.expected = lambda: torch.cat([(rows[:, :, None] + b).amin(1) for rows in a.split(32)])
        row.work *= 2
    return row


def attention(how: str) -> Row:
    heads, length, d = size(32, 1), size(4096, 256), 128
    q, k, v, out = (random(heads, length, d) for _ in range(4))
    kernel, trials, causal = "attention", query_tiles(length, heads, d), how.startswith("causal")
    if how == "transposed":
        kernel = "attention_transposed"
    elif how == "causal_on_second_axis":
        kernel, trials = "causal_attention", [trial._replace(grid=trial.grid[::-1]) for trial in spelled(1, trials)]
    elif causal:
        kernel, trials = "causal_attention", spelled(0, trials)
    else:
        trials = spelled(how, trials)
    return workload(
        f"spellings.{kernel}",
        (q, k, v, out, d**-0.5),
        trials,
        out,
        lambda: exact_attention(q[None], k[None], v[None], is_causal=causal)[0],
        flops((2 if causal else 4) * heads * length**2 * d),
    )


def latent_attention(how: str) -> Row:
    batch, heads, length = size(132, 1), size(128, 64), size(4096, 128)
    q, cache, out, scale = random(batch, heads, 576), random(batch, length, 576), random(batch, heads, 512), 576**-0.5

    def expected() -> Tensor:
        return (q.float() @ cache.float().mT * scale).softmax(2) @ cache[..., :512].float()

    trials = [Trial((heads // 64, batch), (how, 64, tn), extended=True) for tn in (64, 32)]
    work = flops(2 * batch * heads * length * (576 + 512))
    return workload("spellings.latent_attention", (q, cache, out, scale), trials, out, expected, work)


def key_gradients(how: str) -> Row:
    heads, length, d = size(32, 1), size(4096, 256), 128
    q, k, v, dout = (random(heads, length, d) for _ in range(4))
    grads, readers = random(2, heads, length, d), torch.arange(length // 64, device=device()).int()
    delta = (exact_attention(q[None], k[None], v[None])[0] * dout).sum(2)
    return workload(
        "spellings.key_gradients",
        (q, k, v, dout, log2_sum_exp(q, k), delta, readers, *grads, d**-0.5),
        [Trial((length // tn, heads), (how, d, tm, tn)) for tm, tn in ((128, 128), (64, 128))],
        grads,
        lambda: exact_gradients(q, k, v, dout)[1:],
        flops(8 * heads * length**2 * d),
    )


def mix_and_gate(how: str) -> Row:
    x, out = (random(size(65536, 32), size(2048, 512)) for _ in range(2))
    mixing = random(16, 16) / 4

    def expected() -> Tensor:
        groups = x.float().unflatten(0, (-1, 16))
        return F.silu(mixing.float() @ groups if how == "mma" else groups).flatten(0, 1)

    trials = [Trial((len(x) // 16,), (how, 16, tn)) for tn in (128, 256)]
    return workload("spellings.mix_and_gate", (x, mixing, out), trials, out, expected, moved(x, out))


def flat_copy(how: str) -> Row:
    x, out = (random(size(2**17, 8), 2**10) for _ in range(2))
    trials = [Trial((x.numel() // tile,), (how, 10, tile)) for tile in (2048, 4096)]
    return workload("spellings.flat_copy", (x, out), trials, out, lambda: x, moved(x, out), tolerance=0)


def double_rows(width: int) -> Row:
    x, out = (random(size(2**17, 8), width) for _ in range(2))
    trials = [Trial((len(x) // tm,), (tm, 1024)) for tm in (2, 4)]
    return workload("spellings.double_rows", (x, out), trials, out, lambda: 2 * x, moved(x, out), tolerance=0)


def delay(how: str) -> Row:
    x, out = (integers(-128, 128, size(2**28, 2**13), dtype=INT8) for _ in range(2))
    shift = 35 if how == "samples" else 32
    trials = [Trial((len(x) // tile,), (how, tile)) for tile in (2048, 4096)]
    return workload(
        "spellings.delay",
        (x, out, shift),
        trials,
        out,
        lambda: F.pad(x[:-shift], (shift, 0)),
        moved(x, out),
        tolerance=0,
    )


def _pair(build: Callable[..., Row], spelling: object, twin: object) -> Callable[[], Row]:
    return lambda: replace(build(spelling), twin=build(twin))


ROWS: dict[str, Callable[[], Row]] = {
    "lock_in_epilogue": _pair(persistent, "lock", "plain"),
    "acquire_in_epilogue": _pair(persistent, "acquire", "plain"),
    "stream_k": _pair(stream_k, "stream_k", "plain"),
    "operand_cat": _pair(operand, "cat", "plain"),
    "operand_extract": _pair(operand, "extract", "plain"),
    "operand_unpack": _pair(operand, "unpack", "plain"),
    "operand_shift": _pair(int8_operand, "shift", "plain"),
    "operand_int8_weights": _pair(weights, INT8, torch.bfloat16),
    "int4_gptq": _pair(int4_weights, "gptq", "bytes"),
    "int4_awq": _pair(int4_weights, "awq", "bytes"),
    "append_to_cache": _pair(append, "cache", "apart"),
    "loop_while": _pair(loop, "while", "for"),
    "loop_break": _pair(loop, "break", "for"),
    "loop_if": _pair(loop, "if", "for"),
    "loop_int64": _pair(loop, "int64", "for"),
    "assert_in_256x256": _pair(partial(loop, shapes=((256, 256, 64),)), "assert", "for"),
    "accumulate_in_place": _pair(accumulate, "accumulate", "for"),
    "second_accumulator": _pair(low_rank, "both", "one"),
    "few_rows": _pair(few_rows, "plain", "swapped"),
    "batch_axis": _pair(batched, "axis", "grid"),
    "unrolled_chain": _pair(chain, "unrolled", "loop"),
    "broadcast_sum": _pair(broadcast, "sum", "mma"),
    "broadcast_min_plus": _pair(broadcast, "min_plus", "mma"),
    "attention_transposed": _pair(attention, "transposed", "plain"),
    "attention_textbook": _pair(attention, "textbook", "plain"),
    "attention_second_axis": _pair(attention, "causal_on_second_axis", "causal"),
    "attention_derived_keys": _pair(key_gradients, "derived", "by_hand"),
    "attention_latent_576": _pair(latent_attention, "whole", "split"),
    "small_mma": _pair(mix_and_gate, "mma", "plain"),
    "index_by_bits": _pair(flat_copy, "bits", "division"),
    "stride_1000": _pair(double_rows, 1000, 1024),
    "stride_1023": _pair(double_rows, 1023, 1024),
    "shift_at_run_time": _pair(delay, "samples", "vectors"),
}

"""Work on rows, columns and grids. Memory limits the speed of all but `gravity`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench.inputs import integers, multiprocessors, random, size
from tilewright.bench.row import Row, Trial, cdiv, flops, moved, workload

F32, FP8 = torch.float32, torch.float8_e4m3fn


def in_torch(function: Callable, *arguments: Tensor) -> dict[str, Callable[[], Any]]:
    compiled: list[Callable] = []

    def run_compiled() -> Any:
        """Only a benchmark pays for loading the compiler, and a soak does not."""
        if not compiled:
            compiled.append(torch.compile(function, dynamic=False))
        return compiled[0](*arguments)

    return {"eager": partial(function, *arguments), "torch.compile": run_compiled}


def _row_tiles(x: Tensor, *shapes: tuple[int, int]) -> list[Trial]:
    """A block for each tile of a matrix, along its rows first."""
    return [Trial((x.shape[1] // tn, len(x) // tm), (tm, tn)) for tm, tn in shapes]


def softmax_128k() -> Row:
    x, out = (random(size(1024, 2), size(128256, 1000)) for _ in range(2))
    whole_row = Trial((len(x),), (size(131072, 1024),))
    return workload(
        "field_memory.softmax",
        (x, out),
        [whole_row, whole_row._replace(hints={"num_ctas": 4})],
        out,
        lambda: x.float().softmax(1),
        moved(x, out),
        in_torch(lambda x: x.softmax(1), x),
    )


def cross_entropy(vocabulary: int) -> Row:
    logits = random(size(4096, 4), size(vocabulary, 3000 + vocabulary % 8))
    targets, loss = integers(0, logits.shape[1], len(logits)), random(len(logits), dtype=F32)

    def reference(logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), targets, reduction="none")

    return workload(
        "field_memory.cross_entropy",
        (logits, targets, loss),
        [Trial((len(loss),), (tn,)) for tn in (2048, 4096, 16384)],
        loss,
        partial(reference, logits, targets.long()),
        moved(logits),
        in_torch(reference, logits, targets.long()),
        tolerance=1e-4,
    )


def rms_norm_backward() -> Row:
    x, dout, dx = (random(size(32768, 8), size(5120, 320)) for _ in range(3))
    width, resident = x.shape[1], multiprocessors()
    gain, dgain = random(width), random(4 * resident, width, dtype=F32)

    def backward(dtype: torch.dtype) -> Callable[[], Any]:
        inputs = [each.detach().to(dtype).requires_grad_() for each in (x, gain)]
        normed = F.rms_norm(inputs[0], gain.shape, inputs[1], 1e-5)
        return partial(torch.autograd.grad, normed, inputs, dout.to(dtype), retain_graph=True)

    padded = [Trial((resident * n,), (size(8192, 512),), {"occupancy": n}) for n in (1, 2, 4)]
    return workload(
        "field_memory.rms_norm_backward",
        (x, gain, dout, dx, dgain),
        padded + [trial._replace(constants=(width,), extended=True) for trial in padded],
        dx,
        lambda: backward(F32)()[0],
        moved(x, dout, dx),
        {"eager": backward(torch.bfloat16)},
    )


def column_sum() -> Row:
    x = random(size(65536, 256), size(4096, 256))
    out = random(x.shape[1], dtype=F32)
    tried = (32, 256, 66), (64, 128, 33), (128, 64, 16)
    return workload(
        "field_memory.column_sum",
        (x, out),
        [Trial((x.shape[1] // tn, size(parts, 2)), (tm, tn)) for tm, tn, parts in tried],
        out,
        lambda: x.float().sum(0),
        moved(x),
        in_torch(lambda x: x.sum(0, dtype=F32), x),
        tolerance=1e-4,
        zeroed=out,
        sums_atomically=True,
    )


def quantise() -> Row:
    groups = 56
    x = random(size(32768, 32), 128 * groups)
    out, scales = x.to(FP8), random(len(x), groups, dtype=F32)

    def reference(x: Tensor) -> tuple[Tensor, Tensor]:
        v = x.float().unflatten(1, (groups, 128))
        scale = v.abs().amax(2, keepdim=True).clamp(min=1e-6) / 448
        return (v / scale).to(FP8).flatten(1), scale

    return workload(
        "field_memory.quantise",
        (x, out, scales),
        [Trial((groups // count, len(x) // tm), (tm, count)) for tm, count in ((4, 8), (32, 1), (1, 8))],
        out,
        lambda: reference(x)[0],
        moved(x, out, scales),
        in_torch(reference, x),
    )


def rotary_pairs() -> Row:
    x, out = (random(size(32768, 4), 32, 128) for _ in range(2))
    cos, sin = (random(len(x), 64, dtype=F32) for _ in range(2))

    def reference(x: Tensor, c: Tensor, s: Tensor) -> Tensor:
        a, b = x[..., ::2], x[..., 1::2]
        return torch.stack([a * c - b * s, a * s + b * c], 3).flatten(2).to(x.dtype)

    inputs = x, cos[:, None], sin[:, None]
    return workload(
        "field_memory.rotary_pairs",
        (x, cos, sin, out),
        [Trial((len(x), 32 // heads), (heads, 128)) for heads in (32, 16)],
        out,
        partial(reference, *inputs),
        moved(x, out),
        in_torch(reference, *inputs),
    )


def stencil() -> Row:
    x, out = (random(size(8192, 32), size(8192, 512), dtype=F32) for _ in range(2))

    def reference(x: Tensor) -> Tensor:
        padded = F.pad(x, (1, 1, 1, 1))
        return 0.25 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]) - x

    return workload(
        "field_memory.stencil",
        (x, out),
        _row_tiles(x, (4, 256), (16, 128), (1, 512)),
        out,
        partial(reference, x),
        moved(x, out),
        in_torch(reference, x),
        tolerance=1e-5,
    )


def causal_convolution() -> Row:
    x, out = (random(size(32768, 16), size(4096, 2048)) for _ in range(2))
    w = random(len(x), 4)

    def reference(x: Tensor, w: Tensor) -> Tensor:
        padded = F.pad(x, (3, 0)).float()
        first, *rest = (padded[:, tap : tap + x.shape[1]] * w[:, tap, None] for tap in range(4))
        return F.silu(sum(rest, first)).to(x.dtype)

    return workload(
        "field_memory.causal_convolution",
        (x, w, out),
        _row_tiles(x, (1, 2048), (1, 1024), (8, 256)),
        out,
        partial(reference, x, w),
        moved(x, out),
        in_torch(reference, x, w),
    )


def recurrence() -> Row:
    x, out = (random(size(16384, 8), size(4096, 2048)) for _ in range(2))
    gate = random(*x.shape).sigmoid()

    def expected() -> Tensor:
        state, gates = x.float().T.contiguous(), gate.float().T.contiguous()
        for t in range(1, len(state)):
            state[t].addcmul_(gates[t], state[t - 1])
        return state.T

    trials = [Trial((len(x) // tm,), (tm, length)) for tm, length in ((1, 2048), (4, 512), (8, 256))]
    return workload("field_memory.recurrence", (gate, x, out), trials, out, expected, moved(gate, x, out))


def add_rows() -> Row:
    table, rows = random(size(2048, 8), 2048, dtype=F32), random(size(32768, 16), 2048)
    ids, wide = integers(0, len(table), len(rows)), rows.float()
    return workload(
        "field_memory.add_rows",
        (table, ids, rows),
        _row_tiles(rows, (1, 2048), (4, 512), (16, 128)),
        table,
        lambda: torch.zeros_like(table).index_add_(0, ids, wide),
        moved(rows),
        {"eager": lambda: table.zero_().index_add_(0, ids, wide)},
        tolerance=1e-4,
        zeroed=table,
        sums_atomically=True,
    )


def total() -> Row:
    x, out = random(size(2**27, 2**15), dtype=F32).abs(), random(1, dtype=F32)
    return workload(
        "field_memory.total",
        (x, out),
        [Trial((len(x) // tile,), (tile,)) for tile in (4096, 16384)],
        out,
        lambda: x.double().sum()[None],
        moved(x),
        {"eager": x.sum},
        tolerance=1e-4,
        zeroed=out,
        sums_atomically=True,
    )


def route() -> Row:
    experts, chosen = 256, 8
    logits = random(size(262144, 32), experts, dtype=F32)
    out = integers(0, 1, len(logits), chosen)
    return workload(
        "field_memory.route",
        (logits, out),
        [Trial((len(out) // tm,), (tm, experts, chosen)) for tm in (4, 16, 32)],
        out,
        lambda: logits.topk(chosen).indices,
        moved(logits),
        {"eager": partial(logits.topk, chosen)},
    )


def pull(position: Tensor, mass: Tensor | float, softening: float) -> Tensor:
    """The acceleration of each body by all. Like the result, `position` has a row for each axis."""
    parts = []
    for some in position.split(1024, 1):
        apart = position[:, None] - some[:, :, None]
        parts.append((apart * (mass * (apart.square().sum(0) + softening) ** -1.5)).sum(2))
    return torch.cat(parts, 1)


def gravity() -> Row:
    count = size(33792, 256)
    position, out = (random(3, count, dtype=F32) for _ in range(2))
    return workload(
        "field_memory.gravity",
        (position, out),
        [Trial((count // tm,), (tm, tn)) for tm, tn in ((32, 128), (64, 32), (128, 16))],
        out,
        partial(pull, position, 1.0, 0.01),
        flops(20 * count**2),
        tolerance=1e-4,
    )


def adam() -> Row:
    n = size(2**26, 4096)
    weight, first, second = (random(n, dtype=F32) for _ in range(3))
    inputs, out = (weight, random(n), first, second.abs()), random(3, n, dtype=F32)

    def reference(w: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        m, v = 0.9 * m + 0.1 * g.float(), 0.99 * v + 0.01 * g.float() ** 2
        return w - 1e-3 * m / (v.sqrt() + 1e-8), m, v

    return workload(
        "field_memory.adam",
        (*inputs, out),
        [Trial((n // tile,), (tile,)) for tile in (1024, 2048)],
        out,
        lambda: torch.stack(reference(*inputs)),
        moved(*inputs, out),
        in_torch(reference, *inputs),
        tolerance=1e-5,
    )


def channels_last() -> Row:
    images, channels, pixels = size(256, 1), 256, size(35 * 35, 99)
    x, out = random(images, channels, pixels), random(images, pixels, channels)
    tried = (64, 64), (128, 32), (32, 128)
    return workload(
        "field_memory.channels_last",
        (x, out),
        [Trial((cdiv(pixels, tp), channels // tc, images), (tc, tp)) for tc, tp in tried],
        out,
        lambda: x.mT,
        moved(x, out),
        in_torch(lambda x: x.mT.contiguous(), x),
        tolerance=0,
    )


ROWS: dict[str, Callable[[], Row]] = {
    "softmax_128k": softmax_128k,
    "cross_entropy": partial(cross_entropy, 128256),
    "cross_entropy_odd": partial(cross_entropy, 50257),
    "rms_norm_backward": rms_norm_backward,
    "column_sum": column_sum,
    "quantise": quantise,
    "rotary_pairs": rotary_pairs,
    "stencil": stencil,
    "causal_convolution": causal_convolution,
    "recurrence": recurrence,
    "add_rows": add_rows,
    "total": total,
    "route": route,
    "gravity": gravity,
    "adam": adam,
    "channels_last": channels_last,
}

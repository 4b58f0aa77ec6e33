"""A mixture of experts.

The tokens' choices are sorted by expert into *slots*, with each expert's run padded to whole tiles.
Each tile of slots is then an ordinary product with one expert's weights.
"""

import torch
from torch import Tensor

import tilewright as ct
from tilewright.ops._activations import activate
from tilewright.ops._host import as_rows, cdiv, check, machine, needs_gradient, run, run_derived, side, wrong_shapes
from tilewright.ops._tiles import Int, Shape, grouped, positions, read, read_matrix, write, write_matrix
from tilewright.ops._torch import autocast

_NAME = "mixture_of_experts"


@ct.kernel
def take_places(choices, counts, places, TILE: Int):
    """Counts each expert's choices, and so gives each choice a place in its expert's run."""
    at = positions(ct.bid(0), TILE)
    expert = ct.gather(choices, at)
    ct.assert_((expert >= 0) & (expert < counts.shape[0]), "a choice is not the number of an expert")
    expert = ct.where(at < choices.shape[0], expert.astype(ct.int32), -1)
    ct.scatter(places, at, ct.atomic_add(counts, expert, 1, memory_order=ct.MemoryOrder.RELAXED))


@ct.kernel
def dispatch(x, slots, spread, WIDTH: Int):
    """Copies each token to the slots of its choices."""
    token, j = ct.bid(0), ct.bid(1)
    row = ct.load(x, (token, j), (1, WIDTH))
    for choice in range(slots.shape[1]):
        ct.store(spread, (ct.load(slots, (token, choice), ()), j), row)


@ct.kernel
def expert_product(x, weights, experts, out, TILE: Shape):
    """Multiplies by `weights[0]`, or with two of them, gates the second product by the first."""
    TM, TN, TK = TILE
    i, j = grouped(ct.bid(0), experts.shape[0], ct.cdiv(out.shape[1], TN))
    expert = ct.load(experts, (i,), ())
    if expert >= weights[0].shape[0]:
        return
    first, second = ct.zeros((TM, TN), ct.float32), ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(x.shape[1], TK)):
        rows = read_matrix(x, (i, k), (TM, TK))
        first = ct.mma(rows, ct.transpose(read_matrix(weights[0], (expert, j, k), (TN, TK))), first)
        if len(weights) == 2:
            second = ct.mma(rows, ct.transpose(read_matrix(weights[1], (expert, j, k), (TN, TK))), second)
    write_matrix(out, (i, j), activate(first, "silu") * second if len(weights) == 2 else first)


@ct.kernel
def combine(results, slots, shares, out, WIDTH: Int):
    token, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((1, WIDTH), ct.float32)
    for choice in range(slots.shape[1]):
        slot = ct.load(slots, (token, choice), ())
        acc += read(shares, (token, choice), ()) * read(results, (slot, j), (1, WIDTH))
    write(out, (token, j), acc)


def _route(choices: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor]:
    """The slot of each choice, and the expert of each tile; for a spare tile, `experts`."""
    flat = choices.reshape(-1)
    counts, places = flat.new_zeros(experts, dtype=torch.int32), flat.new_empty(len(flat), dtype=torch.int32)
    run(take_places, (cdiv(len(flat), 256),), flat, counts, places, 256)
    tiles = (counts + (height - 1)) // height
    ends = tiles.cumsum(0, dtype=torch.int32)
    numbers = torch.arange(cdiv(len(flat), height) + min(experts, len(flat)), dtype=torch.int32, device=flat.device)
    slots = places + (height * (ends - tiles))[flat]
    return slots.view(choices.shape), torch.searchsorted(ends, numbers, right=True, out_int32=True)


def _tile(tokens: int, x: Tensor, is_trained: bool) -> tuple[int, int, int]:
    """For an expert with so many tokens. Without wgmma, the backward kernels hold their operands in registers too."""
    target = machine(x)
    tallest, columns = 128, 256
    if is_trained and target.is_gpu and not target.has_wgmma:
        tallest, columns = 64, 128 if target.capability >= 80 else 64
    return side(tokens, tallest, 64 if target.is_gpu else 8), columns, 128 // x.element_size()


def mixture_of_experts(
    input: Tensor, gate: Tensor, up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """For each token, the weighted sum over its chosen experts of `down(silu(gate(x)) * up(x))`.

    `input` is `[..., H]`; `gate` and `up` are `[expert, I, H]`, and `down` is `[expert, H, I]`. The
    numbers of the chosen experts and their weights are `[..., k]`.

    >>> ones = torch.ones(2, 1, 1)
    >>> down = torch.tensor([[[1.0]], [[10.0]]])
    >>> ops.mixture_of_experts(torch.ones(1), ones, ones, down, torch.tensor([1]), torch.ones(1))
    tensor([7.3106])
    """
    input, gate, up, down = autocast(input, gate, up, down)
    check(_NAME, input=input, gate=gate, up=up, down=down)
    check(_NAME, (torch.int64, torch.int32), topk_ids=topk_ids)
    check(_NAME, topk_weights=topk_weights)
    if not (
        gate.ndim == down.ndim == 3 and gate.shape == up.shape == down.mT.shape and input.shape[-1:] == gate.shape[2:]
    ):
        rule = "the shapes must be [..., H], [E, I, H], [E, I, H] and [E, H, I]"
        raise wrong_shapes(_NAME, rule, input=input, gate=gate, up=up, down=down)
    if topk_ids.shape != topk_weights.shape or topk_ids.shape[:-1] != input.shape[:-1]:
        rule = "each token must have as many weights as choices"
        raise wrong_shapes(_NAME, rule, input=input, topk_ids=topk_ids, topk_weights=topk_weights)
    x, (experts, hidden, width) = as_rows(input), gate.shape
    is_trained = needs_gradient(x, gate, up, down, topk_weights)
    tm, tn, tk = _tile(topk_ids.numel() // max(experts, 1), x, is_trained)
    slots, owners = _route(as_rows(topk_ids), experts, tm)
    tiles, chunk = len(owners), side(width, 2048)
    spread, activations, out = x.new_zeros(tiles * tm, width), x.new_empty(tiles * tm, hidden), x.new_empty(x.shape)
    by_token = len(x), cdiv(width, chunk)
    launch, results = (run_derived, torch.empty_like(spread)) if is_trained else (run, spread)
    launch(dispatch, by_token, x, slots, spread, chunk)
    launch(expert_product, (tiles * cdiv(hidden, tn // 2),), spread, (gate, up), owners, activations, (tm, tn // 2, tk))
    launch(expert_product, (tiles * cdiv(width, tn),), activations, (down,), owners, results, (tm, tn, tk))
    launch(combine, by_token, results, slots, as_rows(topk_weights), out, chunk)
    return out.view(input.shape)

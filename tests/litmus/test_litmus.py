"""Each pair of memory order and scope: in the PTX, on the simulator, and many times over on a busy GPU.

Every spin is bounded, so a fault shows as a count and never as a hang.
"""

import itertools
import re

import numpy as np
import pytest

import tilewright as ct
from tilewright.core.errors import TileCheckError

RELAXED, ACQUIRE, RELEASE, ACQ_REL = (ct.MemoryOrder[name] for name in ("RELAXED", "ACQUIRE", "RELEASE", "ACQ_REL"))
BLOCK, CLUSTER, DEVICE, SYS = SCOPES = [ct.MemoryScope[name] for name in ("BLOCK", "CLUSTER", "DEVICE", "SYS")]
WRITES = [("store", RELEASE), ("atomic", RELEASE), ("atomic", ACQ_REL)]
READS = [("load", ACQUIRE), ("atomic", ACQUIRE), ("atomic", ACQ_REL)]
UNORDERED = [("store", RELAXED), ("load", RELAXED), ("atomic", RELAXED)]
TILE = 2048  # elements of a message: some for every thread
LINE = 64  # elements between two flags, and in a flag that is a tile
MOST_POLLS = 2_000_000
STALE, TIMED_OUT = range(2)


def label(value):
    return "-".join(map(label, value)) if isinstance(value, tuple) else getattr(value, "name", str(value)).lower()


def access(how, scope, width):
    """One strong access to flag number `at`, of `width` elements. It gives the least of those that it reads."""
    operation, order = how
    options = {"memory_order": order, "memory_scope": scope}

    def function(flags, at, value):
        if operation == "store":
            ct.store(flags, at * (LINE // width), ct.full((width,), value, ct.int32), **options)
            return value
        if operation == "load":
            return ct.min(ct.load(flags, at * (LINE // width), width, **options))
        return ct.min(ct.atomic_max(flags, at * LINE + ct.arange(width, dtype=ct.int32), value, **options))

    return function


def waiting(poll):
    """A function that waits for a flag to reach a value, and gives whether it timed out."""

    def wait(flags, at, value):
        polls = 0
        while poll(flags, at, 0) < value and polls < MOST_POLLS:
            polls += 1
        return polls == MOST_POLLS

    return wait


# ---- The PTX

_PTX_SCOPES = ["cta", "cluster", "gpu", "sys"]
_INSTRUCTION = re.compile(r"\b(?:(?:ld|st|atom|red)\.[\w.]*global[\w.]*|fence\.[\w.]+|bar(?:rier)?\.sync)")


@pytest.mark.parametrize("width", [1, LINE])
@pytest.mark.parametrize("scope", SCOPES, ids=label)
@pytest.mark.parametrize("how", list(dict.fromkeys(WRITES + READS + UNORDERED)), ids=label)
def test_the_ptx_has_the_order_and_the_scope_even_if_the_value_is_unused(how, scope, width):
    pytest.importorskip("cuda.bindings")
    strong, order = access(how, scope, width), how[1]

    @ct.kernel
    def kernel(before, flags, after, out):
        earlier = ct.load(before, 0, TILE)
        strong(flags, 0, 1)
        ct.store(out, 0, earlier + ct.load(after, 0, TILE))

    ptx = ct.explain(kernel, [np.zeros(TILE, np.int32) for _ in range(4)], "sm_90").ptx
    code = [set(instruction.split(".")) for instruction in _INSTRUCTION.findall(ptx)]
    wide_enough = set(_PTX_SCOPES[SCOPES.index(scope) if scope is not CLUSTER else 0 :])  # a cluster runs one block
    (at,) = (n for n, words in enumerate(code) if "global" in words and words & set(_PTX_SCOPES))
    assert code[at] & wide_enough

    def orders(side, semantics):
        """Going away from the access: its own order or a fence, then a barrier, and only then other accesses."""
        between = list(itertools.takewhile(lambda words: "global" not in words, side))
        barriers = [n for n, words in enumerate(between) if "sync" in words]
        carriers = [code[at], *between[: barriers[-1]]] if barriers else []
        has_order = any(words & {semantics, "acq_rel", "sc"} and words & wide_enough for words in carriers)
        return has_order and len(between) < len(side) and not any("nc" in words for words in side)

    if order.releases:
        assert orders(code[:at][::-1], "release"), code
    if order.acquires:
        assert orders(code[at + 1 :], "acquire") and "red" not in code[at], code
    if order is RELAXED:
        assert "relaxed" in code[at] and not any("fence" in words for words in code), code


# ---- Running


def run(place, kernel, blocks, arrays, *scalars):
    """Gives the arrays as the kernel leaves them."""
    if place == "sim":
        with ct.backend("sim"):
            ct.launch(None, (blocks,), kernel, (*arrays, *scalars))
        return arrays
    torch = pytest.importorskip("torch")
    from tilewright.bench.neighbour import Neighbour

    tensors = [torch.from_numpy(array).cuda() for array in arrays]
    Neighbour().disturb(bursts=200)
    ct.launch(None, (blocks,), kernel, (*tensors, *scalars))
    return [tensor.cpu().numpy() for tensor in tensors]


def scale(place):
    """How many blocks, which are all resident at once, and how many rounds."""
    if place == "sim":
        return 2, 2
    torch = pytest.importorskip("torch")
    return torch.cuda.get_device_properties(0).multi_processor_count // 2 * 2, 2000


PLACES = ["sim", pytest.param("cuda", marks=pytest.mark.gpu)]


def pass_messages(place, write, read, scope, width):
    """In each round one block overwrites a tile and raises a flag, and another reads the tile and raises a second.

    The first flag orders stores before loads, and the second loads before stores. Under a scope that
    covers only one block, each block plays both parts. Gives the counts of stale elements and of timeouts.
    """
    send, wait = access(write, scope, width), waiting(access(read, scope, width))
    alone = scope in (BLOCK, CLUSTER)

    @ct.kernel
    def kernel(data, flags, faults, rounds):
        me = ct.bid(0)
        pair = me if alone else me // 2
        stale, timed_out = ct.zeros((TILE // LINE, LINE), ct.int32), False
        for round in range(1, rounds + 1):
            if alone or me % 2 == 0:
                timed_out = timed_out or wait(flags, 2 * pair + 1, round - 1)
                ct.store(data, (pair, 0), ct.full((LINE, TILE // LINE), round, ct.int32))
                send(flags, 2 * pair, round)
            if alone or me % 2 == 1:
                timed_out = timed_out or wait(flags, 2 * pair, round)
                message = ct.load(data, (0, pair), (TILE // LINE, LINE), order="F")
                send(flags, 2 * pair + 1, round)
                stale += (message != round).astype(ct.int32)
        ct.store(faults, (me, STALE), ct.sum(stale))
        ct.store(faults, (me, TIMED_OUT), ct.int32(timed_out))

    blocks, rounds = scale(place)
    shapes = (blocks * LINE, TILE // LINE), (2 * blocks * LINE,), (blocks, 2)
    _, flags, faults = run(place, kernel, blocks, [np.zeros(shape, np.int32) for shape in shapes], rounds)
    assert faults[:, TIMED_OUT].any() or flags[LINE] == rounds
    return faults.sum(0).tolist()


def _pairings():
    """Every release with every acquire across a device; under the other scopes, each of them once."""
    for scope in SCOPES:
        pairs = itertools.product(WRITES, READS) if scope is DEVICE else zip(WRITES, READS)
        yield from ((write, read, scope) for write, read in pairs)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("width", [1, LINE])
@pytest.mark.parametrize(("write", "read", "scope"), list(_pairings()), ids=label)
def test_a_release_and_an_acquire_pass_a_message(write, read, scope, width, place):
    assert pass_messages(place, write, read, scope, width) == [0, 0]


@pytest.mark.parametrize("width", [1, LINE])
@pytest.mark.parametrize(
    ("write", "read"),
    [(("store", RELAXED), READS[0]), (WRITES[0], ("load", RELAXED)), (READS[1], WRITES[1])],
    ids=label,
)
def test_the_simulator_reports_a_message_that_lacks_either(write, read, width):
    with pytest.raises(TileCheckError, match="race"):
        pass_messages("sim", write, read, DEVICE, width)


@pytest.mark.gpu
@pytest.mark.parametrize("scope", [DEVICE, SYS], ids=label)
@pytest.mark.parametrize(("write", "read"), list(zip(WRITES, READS)), ids=label)
def test_kernels_on_two_streams_pass_messages(write, read, scope):
    """The reader never writes the message, so only its flags keep it from loading ahead, late or from a stale cache."""
    torch = pytest.importorskip("torch")
    send, wait = access(write, scope, 1), waiting(access(read, scope, 1))

    @ct.kernel
    def writer(data, flags, faults, rounds):
        pair, timed_out = ct.bid(0), False
        for round in range(1, rounds + 1):
            timed_out = timed_out or wait(flags, 2 * pair + 1, round - 1)
            ct.store(data, (pair, 0), ct.full((64, 256), round, ct.float16))
            send(flags, 2 * pair, round)
        ct.atomic_add(faults, TIMED_OUT, ct.int32(timed_out))

    @ct.kernel
    def reader(data, ones, flags, faults, rounds):
        pair, stale, timed_out = ct.bid(0), 0, False
        for round in range(1, rounds + 1):
            timed_out = timed_out or wait(flags, 2 * pair, round)
            sums = ct.zeros((64, 64), ct.float32)
            for k in range(data.shape[1] // 64):
                sums = ct.mma(ct.load(data, (pair, k), (64, 64)), ct.load(ones, (k, 0), (64, 64)), sums)
            message = ct.load(data, (pair, 0), (64, 64))
            send(flags, 2 * pair + 1, round)
            stale += ct.sum(((sums != 256 * round) | (message != round)).astype(ct.int32))
        ct.atomic_add(faults, STALE, stale)
        ct.atomic_add(faults, TIMED_OUT, ct.int32(timed_out))

    blocks, rounds = scale("cuda")
    pairs, streams = blocks // 2, (torch.cuda.Stream(), torch.cuda.Stream())
    data, ones = (torch.ones(shape, dtype=torch.float16, device="cuda") for shape in ((64 * pairs, 256), (256, 64)))
    flags, faults = (torch.zeros(count, dtype=torch.int32, device="cuda") for count in (blocks * LINE, 2))
    for count in (0, rounds):  # Loading a kernel may wait for the other one, so both are first launched idle.
        torch.cuda.synchronize()
        ct.launch(streams[0], (pairs,), writer, (data, flags, faults, count))
        ct.launch(streams[1], (pairs,), reader, (data, ones, flags, faults, count))
    torch.cuda.synchronize()
    assert faults.tolist() == [0, 0] and flags[LINE] == rounds


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("scope", SCOPES, ids=label)
def test_relaxed_accesses_are_whole_and_coherent(scope, place):
    """Both halves of a 64-bit cell always agree, a reader never sees it go back, and no atomic's update is lost."""
    options, alone = {"memory_order": RELAXED, "memory_scope": scope}, scope in (BLOCK, CLUSTER)

    @ct.kernel
    def kernel(cells, counts, faults, rounds):
        me = ct.bid(0)
        latest, wrong = ct.zeros((LINE,), ct.int64), ct.zeros((LINE,), ct.int32)
        for round in range(1, rounds + 1):
            ct.store(cells, me, ct.full((LINE,), ct.int64(round) << 32 | round, ct.int64), **options)
            seen = ct.load(cells, me if alone else me ^ 1, LINE, **options)
            wrong += ((seen >> 32 != seen & 0xFFFF_FFFF) | (seen < latest)).astype(ct.int32)
            latest = seen
            ct.atomic_add(counts, ct.full((LINE,), me if alone else 0, ct.int32), 1, **options)
        ct.store(faults, me, ct.sum(wrong))

    blocks, rounds = scale(place)
    arrays = [np.zeros(blocks * LINE, np.int64), np.zeros(blocks, np.int32), np.zeros(blocks, np.int32)]
    _, counts, faults = run(place, kernel, blocks, arrays, rounds)
    assert not faults.any()
    assert counts.sum() == blocks * rounds * LINE

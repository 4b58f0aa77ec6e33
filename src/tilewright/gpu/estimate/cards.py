"""What a card can do in a cycle, and how long it keeps a thread waiting.

The H100's figures are those of `python -m tilewright.bench.card`. Other cards take the rates of
their data sheets, and the H100's latencies.
"""

from dataclasses import dataclass, replace

from tilewright.core.target import Target

SCHEDULERS = 4  # on a multiprocessor. Each issues one warp's instruction a cycle.
BANK_BYTES = 128  # that shared memory and L1, together, move in a cycle
IN_LARGE_CLUSTERS = 120 / 132  # the share of an H100's multiprocessors that clusters larger than pairs can fill


@dataclass(frozen=True)
class Card:
    name: str
    multiprocessors: int
    megahertz: float
    throttled_megahertz: float  # to which the limit on power brings the clock while wgmmas run

    # For one multiprocessor and cycle. Tensor cores are rated on 16-bit operands.
    wgmma_flops: float
    mma_flops: float
    float64_mma_flops: float
    float64_lanes: int
    port_bytes: float  # from L2

    # For the whole card and one cycle.
    memory_bytes: float
    memory_store_bytes: float  # in a copy, beyond the time of its reads
    l2_bytes: float  # if all multiprocessors read different lines
    l2_common_bytes: float  # if neighbours read the same
    l2_store_bytes: float
    l2_partial_stores: float  # sectors of which only a part is written, so that the rest has to be fetched
    l2_atomic_bytes: float  # counted in whole sectors

    l2_capacity: int  # the bytes that stay in L2 when all multiprocessors read them

    # In cycles.
    memory_latency: float = 715
    l2_latency: float = 315
    queueing: float = 355  # what a load from memory takes besides, while all multiprocessors load
    wgmma_latency: float = 97
    shuffle_latency: float = 29
    exchange_latency: float = 62  # a store to shared memory, a barrier and a load
    same_address_atomic: float = 3.5
    block_start: float = 159  # the least time between the starts of two blocks on a multiprocessor
    block_turnover: float = 323  # from the end of one block to the start of the next in its place

    launch_microseconds: float = 3.1

    def usable(self, cluster: int) -> int:
        """The multiprocessors that clusters of this size can fill. Larger ones than pairs leave a tenth idle."""
        share = 1 if cluster <= 2 else IN_LARGE_CLUSTERS
        return max(int(self.multiprocessors * share + 0.5) // cluster, 1) * cluster


H100 = Card(
    name="H100",
    multiprocessors=132,
    megahertz=1980,
    throttled_megahertz=1745,  # at which wgmma's 4,096 flops a cycle make the measured rate
    wgmma_flops=4096,
    mma_flops=2415,
    float64_mma_flops=256,
    float64_lanes=64,
    port_bytes=106,
    memory_bytes=1640,
    memory_store_bytes=1430,
    l2_bytes=3900,
    l2_common_bytes=9900,
    l2_store_bytes=2060,
    l2_partial_stores=33,
    l2_atomic_bytes=1670,
    l2_capacity=32 << 20,
)
H100_GIGABYTES = 3350  # a second, on its data sheet


def _with_memory(card: Card, gigabytes: int) -> Card:
    """Memory reaches the same share of its rating as the H100's does."""
    scale = gigabytes / H100_GIGABYTES * H100.megahertz / card.megahertz
    return replace(card, memory_bytes=H100.memory_bytes * scale, memory_store_bytes=H100.memory_store_bytes * scale)


H200 = _with_memory(replace(H100, name="H200"), 4800)


def _from_data_sheet(
    name: str, multiprocessors: int, megahertz: int, mma_flops: int, float64_lanes: int, gigabytes: int, l2_mib: int
) -> Card:
    """L2 has the H100's rate for each multiprocessor."""
    scale = multiprocessors / H100.multiprocessors
    card = replace(
        H100,
        name=name,
        multiprocessors=multiprocessors,
        megahertz=megahertz,
        throttled_megahertz=megahertz,
        mma_flops=mma_flops,
        float64_mma_flops=4 * float64_lanes,
        float64_lanes=float64_lanes,
        l2_bytes=H100.l2_bytes * scale,
        l2_common_bytes=H100.l2_bytes * scale,
        l2_store_bytes=H100.l2_store_bytes * scale,
        l2_partial_stores=H100.l2_partial_stores * scale,
        l2_atomic_bytes=H100.l2_atomic_bytes * scale,
        l2_capacity=(l2_mib << 20) // 2,
    )
    return _with_memory(card, gigabytes)


TYPICAL = {
    75: _from_data_sheet("T4", 40, 1590, 1024, 2, 320, 4),
    80: _from_data_sheet("A100", 108, 1410, 2048, 32, 2039, 40),
    86: _from_data_sheet("A10", 72, 1695, 1024, 2, 600, 6),
    89: _from_data_sheet("L40S", 142, 2520, 1024, 2, 864, 96),
    90: H100,
    100: _from_data_sheet("B200", 148, 1965, 2048, 64, 8000, 126),
    120: _from_data_sheet("RTX 5090", 170, 2407, 512, 2, 1792, 96),
}
"""By compute capability."""


def card_for(target: Target, name: str = "", multiprocessors: int | None = None) -> Card:
    """The card that stands for `target`, or for a GPU of that architecture with this `name` and size."""
    card = H200 if "H200" in name else TYPICAL[max(known for known in TYPICAL if known <= target.capability)]
    if multiprocessors in (None, card.multiprocessors):
        return card
    return replace(card, name=name, multiprocessors=multiprocessors or 1)

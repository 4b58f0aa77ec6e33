"""Moving a tile from one layout to another: by renaming, by shuffles, or through shared memory."""

from tilewright.gpu.team import SharedTile, Team
from tilewright.ir.nodes import Value
from tilewright.layout import linear, shared
from tilewright.layout.linear import without
from tilewright.layout.registers import Layout


def convert(team: Team, value: Value, source: Layout, target: Layout) -> Value:
    """`value`, which is laid out as `source`, in the layout `target`."""
    b = team.b
    if source.threads == target.threads:
        return b.arrange(value, source.registers, target.registers)

    # Within a warp, each thread fetches every register that it may want, and then chooses.
    choices = tuple(bit for bit in source.registers if bit in target.threads)
    fetched = target.registers + choices
    stays = [bit in (0, wanted) for bit, wanted in zip(source.threads, target.threads)]
    few = len(fetched) <= 4 or (len(choices) <= 1 and len(fetched) <= 7 and value.dtype.bytes >= 4)
    if not all(stays[len(source.lanes) :]) or not (all(stays) or few):
        return exchange(team, value, source, target)

    value = b.arrange(value, source.registers, fetched)
    if not all(stays):
        own = team.position(linear.positions(source.lanes, target.threads))
        value = b.shuffle("idx", value, b.add(own, b.linear(linear.positions(source.lanes, fetched))))
    for bit in reversed(choices):
        value = b.choose(value, fetched, bit, b.test(team.thread, 1 << target.threads.index(bit)))
        fetched = fetched[:-1]
    return value


def exchange(team: Team, value: Value, source: Layout, target: Layout, owner: Value | None = None) -> Value:
    """Converts through shared memory. Only one replica is read: the first, or the `owner`.

    A tile that is larger than the scratch area goes in rounds, which count the bits that both
    layouts keep in registers. If those are too few, it goes by way of a layout in between.
    """
    b, element = team.b, value.dtype.bytes
    room = linear.log2(team.scratch_limit // element)
    common = tuple(bit for bit in source.registers if bit in target.registers)
    excess = max(len(source.bits) - room, 0)
    if excess > len(common):
        arriving = iter(without(target.threads, source.threads)[: room - team.bits])
        threads = tuple(bit if bit and bit in target.threads else next(arriving, bit) for bit in source.threads)
        halfway = Layout.around(threads, source.bits)
        return exchange(team, exchange(team, value, source, halfway, owner), halfway, target)

    rounds = common[len(common) - excess :]
    written, read = source.without(rounds), target.without(rounds)
    _, layout = shared.between(written, read, element, team.target.has_hopper)
    parts = []
    for at in linear.span(rounds):
        tile = SharedTile(team.scratch(layout.bytes), layout, value.dtype)
        team.write(tile, b.arrange(value, source.registers, written.registers, at), written, owner)
        team.sync()
        parts.append(team.read(tile, read))
    return b.arrange(b.concat(parts), read.registers + rounds, target.registers)

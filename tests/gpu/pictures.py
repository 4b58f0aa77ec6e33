"""Draws the manual's picture of layouts from the layouts themselves."""

from tilewright.layout import linear
from tilewright.layout.mma import ACCUMULATOR_LANES, MmaTiling, Unit
from tilewright.layout.registers import Layout
from tilewright.layout.shared import BANK_ROW, CHUNK, SharedLayout

WIDTH, HEIGHT, TOP = 32, 18, 52
COLOURS = ("#fde2e2", "#fdebd0", "#fcf6c8", "#dcf2d7", "#d3f0ee", "#d9e6fb", "#e6dcf7", "#f7dcee")


def text(x, y, words, size=10, anchor="middle"):
    return f'<text x="{x}" y="{y}" font-size="{size}" text-anchor="{anchor}">{words}</text>'


def panel(left, title, legend, cells):
    """`cells` has a label and a colour's number for each row and column."""
    yield text(left, 18, title, 13, "start")
    yield text(left, 38, legend, 11, "start")
    for (row, column), (label, colour) in sorted(cells.items()):
        x, y = left + column * WIDTH, TOP + row * HEIGHT
        yield f'<rect x="{x}" y="{y}" width="{WIDTH}" height="{HEIGHT}" fill="{COLOURS[colour]}" stroke="#888"/>'
        yield text(x + WIDTH // 2, y + 13, label)


def in_registers(layout, columns):
    return {
        divmod(own ^ step, columns): (f"{thread}.{register}", thread % len(COLOURS))
        for thread, own in enumerate(linear.span(layout.threads))
        for register, step in enumerate(linear.span(layout.registers))
    }


def in_shared_memory(layout):
    """A cell for each chunk, where it lies, labelled with its place in the tile."""
    per_chunk, per_row = CHUNK // layout.element, BANK_ROW // CHUNK
    offsets = linear.span(layout.offsets)[::per_chunk]
    return {divmod(offset // CHUNK, per_row): (f"c{i % per_row}", i % per_row) for i, offset in enumerate(offsets)}


def layouts_picture():
    blocked = Layout.blocked(linear.index_bits((16, 8)), vector=2, thread_bits=5)
    accumulator = MmaTiling(Unit.MMA, (1, 16, 8, 16), (16, 8, 16), 2, ACCUMULATOR_LANES).layout("acc")
    rows, columns = linear.axis_bits((16, 64))
    swizzled = SharedLayout.panels(columns, rows, element=2)
    parts = [
        *panel(10, "Coalesced: 16 x 8 of float32", "thread.register", in_registers(blocked, 8)),
        *panel(296, "An mma accumulator: 16 x 8", "thread.register", in_registers(accumulator, 8)),
        *panel(
            582, "Shared memory: 16 x 64 of bfloat16", "where each row's 16-byte chunks lie", in_shared_memory(swizzled)
        ),
    ]
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 850 350" font-family="sans-serif">'
    return "\n".join([opening, '<rect width="850" height="350" fill="white"/>', *parts, "</svg>\n"])

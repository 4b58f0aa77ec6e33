"""The ways in which a generated kernel goes on."""

from fuzz.moves import alignment, arithmetic, control, epilogues, indexing, long_rows, memory, products, shapes
from fuzz.moves.messages import pass_messages
from fuzz.program import Program
from fuzz.writer import Writer

__all__ = ["arithmetic", "control", "epilogues", "generate", "indexing", "memory", "products", "shapes"]

_HINTS = {
    "num_ctas": [1, 2, 2, 4],
    "occupancy": [1, 2, 4, 16],
    "num_worker_warps": [1, 2, 4, 8, 16],
    "opt_level": [0, 2],
}


def generate(seed: int, full: bool = False, messages: bool = False) -> Program:
    """A kernel that is free of races and of undefined behaviour.

    A `full` one has a grid that fills a GPU. With `messages`, its blocks or its launches pass data to each other.
    """
    w = Writer(seed, full)
    if messages:
        w.is_tidy = w.chance(0.7)
        pass_messages(w)
    elif w.chance(0.6 if full else 0.25):
        # Little but matmuls, since most other things keep a kernel off the fastest paths.
        w.is_tidy = w.chance(0.8)
        for _ in range(w.mostly(1, 2)):
            w.go_on(w.mostly(0, 1))
            w.choice([*[products.product_loop, products.chained_products] * 2, epilogues.matmul_with_epilogue])(w)
        w.go_on(w.mostly(0, 1, 2))
    elif w.chance(0.04) and not full:  # a tile that overflows the registers
        w.largest = w.choice([1 << 15, 1 << 16, 1 << 17])
        w.define(w.mostly(w.fresh(shape := w.shape(w.largest), w.dtype()), shapes.counted(shape)))
        w.go_on(w.randint(1, 3))
    elif w.chance(0.02) and not full:
        long_rows.centre_long_row(w)
    elif w.chance(0.08) and not full:
        alignment.move_ragged_rows(w)
    else:
        w.go_on(w.randint(2, 12))
    w.store_unused()
    hints = ", ".join(f"{name}={w.choice(values)}" for name, values in _HINTS.items() if w.chance(0.15))
    blocks = w.blocks if w.strides_the_grid else None
    body = tuple(w.statements)
    return Program(w.grid, hints, w.arguments, w.annotations, body, blocks, w.launches, w.dependent, w.waits)

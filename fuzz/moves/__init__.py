"""The ways in which a generated kernel goes on."""

from fuzz.moves import arithmetic, control, memory, products, shapes
from fuzz.program import Program
from fuzz.writer import Writer

__all__ = ["arithmetic", "control", "generate", "memory", "products", "shapes"]

_HINTS = {
    "num_ctas": [1, 2, 4],
    "occupancy": [1, 2, 4, 16],
    "num_worker_warps": [1, 2, 4, 8, 16],
    "opt_level": [0, 2],
}


def generate(seed: int) -> Program:
    """A kernel that is free of races and of undefined behaviour."""
    w = Writer(seed)
    w.go_on(w.randint(2, 12))
    w.store_unused()
    hints = ", ".join(f"{name}={w.choice(values)}" for name, values in _HINTS.items() if w.chance(0.12))
    return Program(w.grid, hints, w.arguments, w.annotations, tuple(w.statements))

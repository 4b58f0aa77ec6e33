"""Long rows of narrow elements that start at any address, and that edges and masks cut anywhere."""

from fuzz.values import FP8, Shape, Tile, small_range
from fuzz.writer import Writer
from tilewright.core import dtypes as dt
from tilewright.core.dtypes import DType


def move_ragged_rows(w: Writer) -> None:
    """Little else, since most other things keep a kernel's accesses from being realigned."""
    w.is_tidy = False
    shape = w.power_of_two(8), w.near(w.choice([512, 1024, 2048, 4096]))
    dtype = w.choice([dt.int8, dt.uint8, *FP8, dt.int16, dt.float16, dt.bfloat16, dt.float32])
    for _ in range(w.mostly(1, 2)):
        _write(w, w.define(_read(w, shape, dtype)))
    w.go_on(w.mostly(0, 1))


def _shift(w: Writer, shape: Shape) -> str:
    """A scalar, or a number for each row."""
    by_row = f"ct.arange({shape[0]}, dtype=ct.int32)[:, None] * {w.randint(-9, 9)}"
    return f"({w.scalar()} * {w.randint(-3, 3)} + {w.mostly(str(w.randint(-40, 40)), by_row)})"


def _masking(w: Writer, shape: Shape, ramps: list[str]) -> str:
    """Comparisons of the ramps with limits, and conditions on whole rows."""

    def condition() -> str:
        if w.chance(0.2):
            return f"(ct.arange({shape[0]}, dtype=ct.int32)[:, None] != {w.index(shape[0])})"
        relation = w.choice(["<", "<=", ">", ">="])
        usual = shape[1] - w.randint(0, 60) if "<" in relation else w.randint(0, 60)
        ramp = w.mostly(w.choice(ramps), f"{ramps[0]} + {w.scalar()}", f"{ramps[0]} + {2**31 - 1 - shape[1] // 3}")
        return f"({ramp} {relation} {_shift(w, shape)} + {w.mostly(usual, w.randrange(shape[1]))})"

    conditions = [condition() for _ in range(w.randint(0, 3))]
    return f", mask={' & '.join(conditions)}" if conditions else ""


def _columns(w: Writer, shape: Shape) -> tuple[str, str]:
    """A ramp along the rows, and the name of a shifted one."""
    ramp, shifted = f"ct.arange({shape[1]}, dtype=ct.{w.mostly('int32', 'int64')})[None, :]", w.name("at")
    w.write(f"{shifted} = {ramp} + {_shift(w, shape)}", defines=shifted)
    return ramp, shifted


def _read(w: Writer, shape: Shape, dtype: DType) -> Tile:
    width = shape[1] + w.randint(-70, 70)
    array = w.input(dtype, (w.extent(shape[0], 1), width), small_range(dtype, 99))
    ramp, shifted = _columns(w, shape)
    options = _masking(w, shape, [ramp, shifted]) + ", padding_value=1" * w.chance(0.5)
    text = f"ct.gather({array}, (ct.arange({shape[0]}, dtype=ct.int32)[:, None], {shifted}){options})"
    if w.chance(0.4):
        view = f"{array}.slice(1, {w.index(20)}, {width})"
        text = f"ct.load({view}, (0, 0), {shape}, padding_mode=ct.PaddingMode.ZERO)"
    return Tile(text, dtype, shape, array.low, array.high)


def _write(w: Writer, tile: Tile) -> None:
    shape, dtype = tile.shape, tile.dtype
    width = shape[1] + w.randint(-70, 70)
    array = w.output(dtype, (w.extent(shape[0], w.blocks), width))
    if w.chance(0.4):
        w.write(f"ct.store({array}.slice(1, {w.index(20)}, {width}), (b, 0), {tile})")
        return
    ramp, shifted = _columns(w, shape)
    rows = f"b * {shape[0]} + ct.arange({shape[0]}, dtype=ct.int32)[:, None]"
    w.write(f"ct.scatter({array}, ({rows}, {shifted}), {tile}{_masking(w, shape, [ramp, shifted])})")

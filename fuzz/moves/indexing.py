"""Indices and masks that are formulas. Compilers reason about these to widen accesses, and must not reason wrongly."""

import math
from dataclasses import replace

from fuzz.values import Shape, Tile, small_range, tuple_text
from fuzz.writer import Writer, move
from tilewright.core import dtypes as dt


def _offset(w: Writer) -> str:
    """A scalar that is often a known multiple of something."""
    scalar, factor = w.scalar(), w.choice([1, 2, 4, 8, 16, 24])
    assumed = f"ct.assume_divisible_by({scalar} * {factor}, {factor & -factor})"
    return w.choice([str(factor), str(w.randint(0, 3) * factor), f"({scalar} * {factor})", assumed])


def _ramp(w: Writer, shape: Shape) -> str:
    size, axis = math.prod(shape), w.mostly(len(shape) - 1, w.randrange(len(shape)))
    if w.chance(0.3):
        axes = w.mostly(tuple(range(len(shape))), w.permutation(len(shape)))
        before = tuple(shape[axes.index(at)] for at in range(len(shape)))
        return f"ct.arange({size}, dtype=ct.int32).reshape({before}).permute({axes})"
    sides = tuple(side if at == axis else 1 for at, side in enumerate(shape))
    options = w.mostly("", f", start={w.randint(0, 8)}", f", step={w.choice([2, -1])}")
    return f"ct.broadcast_to(ct.arange({shape[axis]}, dtype=ct.int32{options}).reshape({sides}), {shape})"


def _formula(w: Writer, shape: Shape, depth: int) -> str:
    if not depth:
        return _ramp(w, shape)
    inner, number = _formula(w, shape, depth - 1), w.choice([1, 2, 3, 4, 6, 8, 12, 16, 32, 64])
    axis = w.randrange(len(shape))
    match w.choice(["shift"] * 4 + ["rows"] * 2 + ["constant"] * 4 + ["clamp", "choose", "wrap", "flip", "roll"]):
        case "shift":
            return w.mostly(f"({inner} + {_offset(w)})", f"({inner} - {_offset(w)})", f"({_offset(w)} - {inner})")
        case "rows":
            return f"({inner} + {_ramp(w, shape)} * {number})"
        case "constant":
            operation = w.choice(["* {0}", "// {0}", "% {0}", "& {0} - 1", "& -{0}", "| {0}", "^ {0}", "<< 1", ">> 1"])
            return f"({inner} {operation.format(number)})"
        case "clamp":
            return f"ct.{w.choice(['minimum', 'maximum'])}({inner}, {_offset(w)})"
        case "choose":
            return f"ct.where({_edge(w, shape)}, {inner}, {w.mostly(_offset(w), _ramp(w, shape))})"
        case "wrap":
            return f"({inner} + {w.choice([0, 248, 250])}).astype(ct.uint8).astype(ct.int32)"
        case "flip":
            return f"ct.flip({inner}, {axis})"
    return f"ct.roll({inner}, {w.randrange(shape[axis])}, {axis})"


def _edge(w: Writer, shape: Shape) -> str:
    sides = w.sample([_formula(w, shape, w.choice([0, 0, 1])), w.mostly(_offset(w), _ramp(w, shape))], 2)
    return f"({sides[0]} {w.choice(['<', '<', '<=', '>', '>=', '==', '!='])} {sides[1]})"


def _masking(w: Writer, shape: Shape) -> str:
    return w.choice(["", f", mask={_edge(w, shape)}", f", mask={_edge(w, shape)} {w.choice('&|^')} {_edge(w, shape)}"])


def _wide_shape(w: Writer) -> Shape:
    """Large enough that a thread holds several elements."""
    return tuple(map(w.near, w.shape(w.choice([256, 1024, 2048]), w.choice([1, 2, 2, 3]))))


@move(4)
def gather_by_formula(w: Writer) -> Tile:
    shape, dtype = _wide_shape(w), w.dtype()
    extents = tuple(w.extent(side, 2) for side in w.choice([(512,), (8, 64)]))
    array = w.input(dtype, extents, small_range(dtype, 99))
    width = w.mostly("", "", ".astype(ct.int64)")
    indices = [f"{_formula(w, shape, w.randint(0, 3))}{width}" for _ in extents]
    text = f"ct.gather({array}, {tuple_text(indices)}{_masking(w, shape)})"
    return Tile(text, dtype, shape, array.low, array.high)


@move(2)
def scatter_by_formula(w: Writer) -> None:
    """A value that depends only on its index may be written any number of times."""
    shape, dtype, at = _wide_shape(w), w.dtype(), w.name("at")
    w.write(f"{at} = {_formula(w, shape, w.randint(0, 3))}", defines=at)
    value = Tile(f"({at} % 101)", dt.int32, shape, 0, 100).to(dtype)
    w.write(f"ct.scatter({w.output(dtype, (w.blocks, w.extent(512, 2)))}, (b, {at}), {value}{_masking(w, shape)})")


@move(2)
def moving_window(w: Writer) -> Tile:
    """A loop carries the indices, or the start of a slice, whose alignment may not survive a trip."""
    shape, dtype, at = _wide_shape(w), w.favourite, w.name("at")
    array = w.input(dtype, (w.extent(512, 2),), small_range(dtype, 99))
    start, step = _formula(w, shape, w.randint(0, 1)), w.mostly(_offset(w), _ramp(w, shape))
    read = f"ct.gather({array}, {at})"
    if w.chance(0.4):
        start, step = f"ct.int32({w.choice([0, 4, 16])})", str(w.choice([1, 2, 8, 16]))
        view = f"{array}.slice(0, {at}, {array.shape[0]})"
        read = f"ct.load({view}, 0, {math.prod(shape)}, padding_mode=ct.PaddingMode.ZERO).reshape({shape})"
    latest = w.define(replace(w.fresh(shape, dtype), low=array.low, high=array.high))
    w.write(f"{at} = {start}\nfor _ in range({w.index(4)}):\n    {latest} = {read}\n    {at} += {step}")
    return latest

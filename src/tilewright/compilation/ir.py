"""The tile IR as a target for other languages: its text form, its builder and its operations. See docs/ir.md."""

from tilewright.compilation._foreign import kernel_of
from tilewright.core.dtypes import pointer_to
from tilewright.core.location import Location
from tilewright.core.signature import ArraySpec, Hints, ListSpec, Parameter, ScalarSpec, Size
from tilewright.ir.arith import Bitcast, Cast, Constant, Elementwise, Select
from tilewright.ir.builder import Builder
from tilewright.ir.control import For, If, Loop, Yield
from tilewright.ir.nodes import Block, Value
from tilewright.ir.types import Handle, Type
from tilewright.tile.function import Function
from tilewright.tile.ops import (
    Advance,
    Assert,
    Assume,
    Atomic,
    AwaitGrid,
    BlockId,
    Broadcast,
    Cat,
    Extract,
    Gather,
    GridBarrier,
    Insert,
    Iota,
    LaunchDependents,
    ListItem,
    Load,
    Mma,
    NumBlocks,
    Permute,
    Print,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Store,
    Take,
    View,
)  # fmt: skip
from tilewright.tile.text import format_function, parse_function
from tilewright.tile.verifier import verify

__all__ = [  # noqa: RUF022 (in groups)
    "kernel_of", "format_function", "parse_function", "verify",
    "Function", "Parameter", "ScalarSpec", "ArraySpec", "ListSpec", "Size", "Hints", "Location",
    "Builder", "Block", "Value", "Type", "Handle", "pointer_to",
    "Constant", "Elementwise", "Select", "Cast", "Bitcast", "If", "For", "Loop", "Yield",
    "BlockId", "NumBlocks", "GridBarrier", "AwaitGrid", "LaunchDependents",
    "Iota", "Assume", "Reshape", "Broadcast", "Permute", "Cat", "Extract", "Insert", "Take", "Reduce", "Scan", "Mma",
    "Advance", "ListItem", "View", "Load", "Store", "Gather", "Scatter", "Atomic", "Print", "Assert",
]  # fmt: skip

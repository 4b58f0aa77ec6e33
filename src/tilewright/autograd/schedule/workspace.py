"""What the steps of a derivation share: the launch's facts, and the plan that is being filled in."""

import math
from dataclasses import dataclass

import numpy as np

from tilewright.autograd.analysis.inspector import Inspector
from tilewright.autograd.analysis.memory import Memory
from tilewright.autograd.ops import Array
from tilewright.autograd.plan import Allocation, Launch, Plan
from tilewright.autograd.printer import print_kernel
from tilewright.autograd.scope import Given
from tilewright.autograd.structure import Names
from tilewright.core.dtypes import DType, int32
from tilewright.ir.nodes import Block


@dataclass(frozen=True)
class Machine:
    processors: int
    """How many blocks run at once, if each needs a multiprocessor or a core of its own."""
    has_float64: bool = True
    is_deterministic: bool = False
    """Whether even a gather by data is to pay for reproducible atomics."""


@dataclass
class Workspace:
    name: str
    """The forward kernel's."""
    names: Names
    inspector: Inspector
    memory: Memory
    machine: Machine
    plan: Plan

    @property
    def grid(self) -> tuple[int, ...]:
        return self.inspector.grid

    @property
    def budget(self) -> int:
        """The bytes that one optional buffer may take. It grows as the arguments do, so nothing is quadratic."""
        layouts = self.inspector.layouts
        return 2 * sum(math.prod(each.shape) * array.dtype.bytes for array in layouts for each in layouts[array])

    def constant(self, wish: str, number: int) -> str:
        """A number that depends on the shapes. It is passed at run time, so that other shapes share the kernel."""
        self.plan.constants[name := self.names.fresh(wish)] = number if isinstance(number, Given) else int(number)
        return name

    def forward_blocks(self, axis: int) -> str:
        """The forward kernel's `ct.num_blocks(axis)`, for a kernel on another grid."""
        return self.constant(f"forward_blocks_{'xyz'[axis]}", self.grid[axis])

    def table(self, wish: str, contents: np.ndarray) -> Array:
        self.plan.tables[name := self.names.fresh(wish)] = np.ascontiguousarray(contents, np.int32)
        return Array(name, int32, contents.ndim)

    def companion(
        self, array: Array, wish: str, dtype: DType, is_zeroed: bool = False, copy_of: str | None = None
    ) -> tuple[Array, Allocation]:
        """A new array that is addressed as `array` is."""
        layouts = self.inspector.layouts[array]
        new = Array(self.names.fresh(wish), dtype, array.ndim, array.is_list, array.index_dtype)
        strides = [each.strides for each in layouts] if array in self.memory.raw else None
        shapes = [each.shape for each in layouts]
        return new, Allocation(new.name, dtype, shapes, array.is_list, strides, is_zeroed, copy_of)

    def launch(self, role: str, summary: str, body: Block, own_grid: tuple[int, ...] | None = None) -> Launch:
        """By default on the forward grid."""
        grid = own_grid or self.grid
        source = print_kernel(self.names.fresh(f"{self.name}_{role}"), summary, body, self.plan.parameters)
        for name, size in source.sizes.items():
            layouts = self.inspector.layouts[size.array]
            is_length = size.attribute == "length"
            self.plan.constants[name] = len(layouts) if is_length else getattr(layouts[0], size.attribute)[size.axis]
        while len(grid) > 1 and grid[-1] == 1:
            grid = grid[:-1]
        return Launch(source, grid, is_on_forward_grid=own_grid is None)

"""The CUDA back end's compiled kernel."""

import functools
import math
import threading
from collections.abc import Callable

from tilewright.backends.base import Grid, Slots
from tilewright.backends.cuda import driver, tensor_maps
from tilewright.backends.cuda.binary import Binary
from tilewright.backends.cuda.launcher import MOST_BLOCKS, MOST_BLOCKS_YZ, Launcher
from tilewright.core.errors import TileValueError
from tilewright.jobs.deadline import Deadline
from tilewright.tile.function import Function


class Executable:
    """A binary, loaded into each context when it first runs there.

    A launch that the binary cannot serve compiles a variant of the tile IR that `function` gives.
    """

    def __init__(self, binary: Binary, function: Callable[[], Function]) -> None:
        self.binary = binary
        self._function = function
        self._launchers: dict[int, Launcher] = {}
        self._loading = threading.Lock()

    def to_bytes(self) -> bytes:
        return self.binary.to_bytes()

    def _launcher(self) -> Launcher:
        """The binary in the current context."""
        context = driver.context_id()
        if context not in self._launchers:
            with self._loading:
                if context not in self._launchers:
                    self._launchers[context] = Launcher(self.binary)
        return self._launchers[context]

    def loaded(self) -> list[Launcher]:
        """What has run in the current context: the binary, and after it any variant without TMA."""
        launcher, plainer = self._launchers.get(driver.context_id()), vars(self).get("_without_tma")
        return [launcher, *(plainer.loaded() if plainer else ())] if launcher else []

    def launch(self, grid: Grid, slots: Slots, stream: int = 0, dependent: bool = False) -> None:
        """Queues the kernel on a stream of the current context."""
        tall = max(grid[1:]) > MOST_BLOCKS_YZ and not self.binary.persistent
        if (math.prod(grid) * self.binary.parts if tall or self.binary.persistent else grid[0]) > MOST_BLOCKS:
            raise TileValueError(f"the grid {grid} of {self.binary.name} has more than 2**31 - 1 blocks")
        if tall:
            return self._flattened.launch((math.prod(grid), 1, 1), (*slots, *grid), stream, dependent)
        launcher = self._launcher()
        maps = []
        for tensor_map in self.binary.tensor_maps:
            if (encoded := tensor_maps.encode(tensor_map, slots)) is None:
                return self._without_tma.launch(grid, slots, stream, dependent)
            maps.append(encoded)
        launcher.launch(grid, slots, maps, stream, dependent)

    @functools.cached_property
    def _without_tma(self) -> "Executable":
        """Lists lose it first. If that is not enough, the variant has one of its own."""
        if any(each.is_of_list for each in self.binary.tensor_maps):
            return self._variant(self._function(), lists_suit_tma=False)
        return self._variant(self._function(), arrays_suit_tma=False)

    @functools.cached_property
    def _flattened(self) -> "Executable":
        from tilewright.tile.flatten import flatten_grid

        return self._variant(flatten_grid(self._function()))

    def _variant(self, function: Function, arrays_suit_tma: bool = True, lists_suit_tma: bool = True) -> "Executable":
        from tilewright.backends.cuda.compiler import compile_stages
        from tilewright.gpu.options import Options

        options = Options(self.binary.disabled, arrays_suit_tma=arrays_suit_tma, lists_suit_tma=lists_suit_tma)
        stages = Deadline(function.name).run(compile_stages, function, self.binary.target, options)
        return Executable(stages.binary(), lambda: function)

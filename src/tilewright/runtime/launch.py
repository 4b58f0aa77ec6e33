"""`launch`: into the graph that is being traced, or else by the native path or the Python one."""

import importlib
from collections.abc import Sequence
from typing import Any

from tilewright.core.errors import TileError
from tilewright.core.tracebacks import hide_our_frames
from tilewright.runtime import fastpath, tracing
from tilewright.runtime.arrays import NoMemoryError
from tilewright.runtime.imports import when_imported
from tilewright.runtime.kernel import kernel
from tilewright.runtime.naming import Arguments
from tilewright.runtime.prepared import Launch, checked_grid, observers, prepare

__all__ = ["Launch", "checked_grid", "launch", "observers", "prepare", "record"]


def launch(
    stream: Any,
    grid: Sequence[int],
    kernel: kernel,
    kernel_args: Arguments,
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> None:
    """Runs `kernel` once for each block of `grid`, a tuple of up to three sizes.

    `kernel_args` is a tuple, a dict by the parameters' names, or a tuple that ends in such a dict. Parameters that
    have defaults may be left out.

    With arrays on a GPU, the work is queued on `stream`: a stream from PyTorch, CuPy, Numba or
    cuda.core, or a handle. None stands for PyTorch's or CuPy's current stream, or else the default one.
    With arrays in host memory, the work is finished on return.

    Under `programmatic_dependent_launch` the kernel may start before the previous one on the stream
    has finished, and must call `ct.grid_dependency_control_wait()` before it reads that one's results.

    >>> @ct.kernel
    ... def number(out):
    ...     ct.store(out, (ct.bid(0), ct.bid(1)), 10 * ct.bid(0) + ct.bid(1))
    >>> out = np.zeros((2, 3), np.int32)
    >>> ct.launch(None, (2, 3), number, (out,))
    >>> out
    array([[ 0,  1,  2],
           [10, 11, 12]], dtype=int32)
    """
    dependent = programmatic_dependent_launch
    if tracing.is_active() and record(grid, kernel, kernel_args, dependent):
        return
    if not fastpath.launch(stream, grid, kernel, kernel_args, dependent):
        try:
            fastpath.launch_and_teach(stream, grid, kernel, kernel_args, dependent)
        except NoMemoryError:
            record(grid, kernel, kernel_args, dependent)
        except TileError as error:
            hide_our_frames(error)
            raise


def record(grid: Sequence[int] | None, function: Any, args: Arguments, dependent: bool) -> bool:
    """Hands a launch to PyTorch as an operator, or gives False if it has no tensors. A tuned kernel has no grid."""
    if tracing.under_torch_compile():
        from tilewright.runtime.pytorch.dynamo import traced_launch

        traced_launch(grid, function, args, dependent)
        return True
    from tilewright.runtime.pytorch import recording

    if not recording.tensors_in(args):
        return False
    recording.record(grid, function, args, dependent, is_portable=True)
    return True


when_imported("torch", lambda: importlib.import_module("tilewright.runtime.pytorch.registration"))
when_imported("jax", lambda: importlib.import_module("tilewright.runtime.xla.registration"))

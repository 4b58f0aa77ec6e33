"""`launch`: into the graph that is being traced, or else by the native path or the Python one."""

from collections.abc import Sequence
from typing import Any

from tilewright.runtime import fastpath
from tilewright.runtime.kernel import kernel
from tilewright.runtime.prepared import Launch, checked_grid, observers, prepare
from tilewright.runtime.tracing import under_torch_compile

__all__ = ["Launch", "checked_grid", "launch", "observers", "prepare"]


def launch(
    stream: Any,
    grid: Sequence[int],
    kernel: kernel,
    kernel_args: Sequence[Any],
    /,
    *,
    programmatic_dependent_launch: bool = False,
) -> None:
    """Runs `kernel` once for each block of `grid`, a tuple of up to three sizes.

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
    if under_torch_compile():
        from tilewright.runtime.dynamo import traced_launch

        return traced_launch(grid, kernel, kernel_args, programmatic_dependent_launch)
    if not fastpath.launch(stream, grid, kernel, kernel_args, programmatic_dependent_launch):
        fastpath.launch_and_teach(stream, grid, kernel, kernel_args, programmatic_dependent_launch)

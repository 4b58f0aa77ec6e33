"""Where a kernel's time goes on a GPU, by source line and warp role. See docs/profiling.md.

session      takes over the program's launches, and keeps a recorder for each kind
probing      compiles a kernel once more with probes, which `gpu/passes/insert_probes.py` places
recorders    run that code on a GPU or on the simulator, and fetch its log
reading      turns the log into tracks, and those into each line's time
work         the launch's flops and bytes, from the estimate
results      what the user gets, which `text`, `page` and `perfetto` show

All but this module are imported when the first profile is taken.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, overload

from tilewright.core.tracebacks import hiding_our_frames
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.runtime.launch import launch
from tilewright.runtime.naming import Arguments
from tilewright.runtime.tracing import Tuned

if TYPE_CHECKING:
    from tilewright.profiler.results import KernelProfile, Profile

__all__ = ["profile"]


@overload
def profile(*paths: str | os.PathLike) -> "AbstractContextManager[Profile]": ...
@overload
def profile(stream: Any, grid: Sequence[int] | None, kernel: Kernel | Tuned, args: Arguments, /) -> "KernelProfile": ...
@hiding_our_frames
def profile(*args: Any) -> Any:
    """Measures where kernels spend their time, by source line and warp role. Print the result for a report.

    `ct.profile(stream, grid, kernel, args)` does what `ct.launch` does, once, and gives that launch's profile. An
    autotuned kernel has None for its grid.

    `with ct.profile() as result:` covers the launches of all threads meanwhile, and reports the last of each kind.
    It writes the result to each path that it is given: a page to one that ends in .html, and a trace for Perfetto to
    one that ends in .json. `result.save(path)` does the same later.

    The kernels run with probes, which need no privileges and change no result. This takes the `cuda` back end, or
    the simulator, which counts instructions in place of time.

    >>> @ct.kernel
    ... def smooth(x):
    ...     tile = ct.load(x, ct.bid(0), 2048)
    ...     for _ in range(20):
    ...         tile = ct.tanh(tile) * tile + 1
    ...     ct.store(x, ct.bid(0), tile)
    >>> with ct.backend("sim"):
    ...     result = ct.profile(None, (1,), smooth, (np.ones(2048, np.float32),))
    >>> result.lines[0].role, result.lines[0].activity
    ('compute', 'arithmetic')
    """
    if all(isinstance(arg, str | os.PathLike) for arg in args):
        return _profiling(args)
    if len(args) != 4:
        raise TypeError("use ct.profile(stream, grid, kernel, args), or `with ct.profile(*paths) as result:`")
    return _profile_launch(*args)


@contextmanager
def _profiling(paths: Sequence[str | os.PathLike]) -> Iterator["Profile"]:
    from tilewright.profiler.results import Profile, checked_path
    from tilewright.profiler.session import recording

    files, result = [checked_path(path) for path in paths], Profile()
    try:
        with recording(result):
            yield result
    finally:
        for file in files if result._kernels else ():
            result.save(file)


def _profile_launch(stream: Any, grid: Any, kernel: Kernel | Tuned, args: Arguments) -> "KernelProfile":
    from tilewright.profiler.session import recording_one

    if isinstance(kernel, Tuned):
        if grid is not None:
            raise TypeError("an autotuned kernel has its own grid, so pass None for that")
        return recording_one(lambda: kernel.launch(stream, args))
    return recording_one(lambda: launch(stream, grid, kernel, args))

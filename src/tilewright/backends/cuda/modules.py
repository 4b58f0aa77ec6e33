"""Machine code in a context, from its loading until nothing can run it any more."""

import ctypes
import weakref
from collections import defaultdict
from typing import Any

from tilewright.backends.cuda import driver
from tilewright.backends.cuda.driver import call

UNLOAD_BATCH = 64
"""The driver waits for running kernels before it unloads a module, so unused ones are let go this many at a time."""

_unused: defaultdict[int, list[Any]] = defaultdict(list)
"""By the ID of their context, the handles of modules that have been collected."""


class Module:
    """An image, loaded into the current context.

    Once this object is collected, a later load in the same context unloads the image. The collector cannot do that
    itself: it runs at any time in any thread, and unloading waits for the GPU.

    A CUDA graph may be replayed at any time, so whoever launches into a capture sets `is_captured`, and the image
    then lasts as long as its context. The native launch path sets it by its address.
    """

    def __init__(self, image: bytes) -> None:
        self.context, self.context_id = call("cuCtxGetCurrent"), driver.context_id()
        self.is_captured = ctypes.c_bool(False)
        unused = _unused[self.context_id]
        with driver.outside_capture():
            if len(unused) >= UNLOAD_BATCH:
                _unload(unused)
            self.handle = call("cuModuleLoadData", image)
        weakref.finalize(self, _retire, self.handle, self.is_captured, unused)


def _retire(handle: Any, is_captured: ctypes.c_bool, unused: list[Any]) -> None:
    if not is_captured:
        unused.append(handle)


def _unload(unused: list[Any]) -> None:
    while True:
        try:
            handle = unused.pop()
        except IndexError:  # to test first would race with other threads
            return
        call("cuModuleUnload", handle)

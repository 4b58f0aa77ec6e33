"""Keeps the interpreter alive while XLA has calls pending.

XLA runs computations on its own threads. One that asked for the interpreter during its shutdown would never get it, and
the process would hang.
"""

import atexit
import functools
from contextlib import suppress


@functools.cache
def wait_at_exit() -> None:
    """Called once a launch is part of some computation. Other programs exit as they would without Tilewright."""
    atexit.register(_wait)


def _wait() -> None:
    import jax

    for platform in {"cpu", jax.default_backend()}:
        with suppress(RuntimeError):  # the platform is switched off, or has failed, so that nothing runs on it
            # A device runs computations in order, so these follow even those whose results have been dropped.
            last = [jax.device_put(0, device) + 1 for device in jax.local_devices(backend=platform)]
            jax.block_until_ready([*last, *jax.live_arrays(platform)])

"""NumPy's matrix product in another process, since OpenBLAS picks its kernel and threads as it loads.

Left alone, it takes an AVX2 kernel on processors that it does not know, also where they have AVX-512.
"""

import os
import subprocess
import sys
import weakref

_SERVER = """
import sys, numpy as np
a, b, out = np.random.default_rng(0).standard_normal((3, *[int(sys.argv[1])] * 2), np.float32)
for _ in sys.stdin:
    np.matmul(a, b, out=out)
    print(flush=True)
"""


class Product:
    """Each call multiplies two square matrices of float32. `core` names one of OpenBLAS's kernels."""

    def __init__(self, side: int, threads: int, core: str | None = None) -> None:
        chosen = {f"{library}_NUM_THREADS": str(threads) for library in ("OPENBLAS", "MKL", "OMP")}
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVER, str(side)],
            env=os.environ | chosen | ({"OPENBLAS_CORETYPE": core} if core else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        weakref.finalize(self, self._process.communicate)

    def __call__(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(b"\n")
        if not self._process.stdout.readline():
            raise ChildProcessError(f"NumPy's process ended with status {self._process.wait()}")

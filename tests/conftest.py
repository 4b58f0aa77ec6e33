import gc
import os
import signal
import sys
from pathlib import Path

import pytest

from tilewright.backends.cuda import driver


def pytest_configure():
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # each worker has a core
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def own_garbage():
    """Keeps the collector from walking, again and again, all that earlier files have imported and cached."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the tests from reading or filling the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def no_stray_kernels_module():
    """The command imports a file by its name, and transformers would take a `kernels.py` for a package that it uses."""
    yield
    if sys.modules.pop("kernels", None):
        sys.path[:] = [folder for folder in sys.path if not Path(folder, "kernels.py").exists()]

import sys
from pathlib import Path

import pytest

from tilewright.backends.cuda import driver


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

import importlib.util

import pytest

import tilewright as ct

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]


@pytest.fixture(autouse=True)
def on_triton(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    with ct.backend("triton"):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Host arrays go to Triton's interpreter, and device arrays to its compiler."""
    return request.param


@pytest.fixture
def sources(monkeypatch):
    """Collects what is launched on host arrays, and does not run it."""
    from tilewright.backends.triton.interpreted.launch import Interpreted

    seen = []
    monkeypatch.setattr(Interpreted, "launch", lambda self, *_: seen.append(self.source))
    return seen

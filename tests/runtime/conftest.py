import pytest

from tilewright.runtime import pipeline


@pytest.fixture
def translations(monkeypatch):
    """The kernels that go through the front end."""
    found, translate = [], pipeline.translate
    monkeypatch.setattr(pipeline, "translate", lambda *args: (found.append(args[0]), translate(*args))[1])
    return found

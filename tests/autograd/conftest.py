import pytest

import tilewright as ct


@pytest.fixture(autouse=True)
def interpreted(request):
    """These kernels are small, so interpreting them is quicker than compiling them."""
    pytest.importorskip("torch").manual_seed(0)
    if request.node.get_closest_marker("gpu"):
        yield
    else:
        with ct.backend("interp"):
            yield

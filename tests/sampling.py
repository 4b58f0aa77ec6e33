"""The suite has a quarter of an hour on two cores, so it takes a sample of its longest lists of cases."""

import os

IS_THOROUGH = os.environ.get("CONFORMANCE") == "all"


def sample(cases, step):
    """Every `step`th case, or under `make test-all`, all."""
    return list(cases)[:: 1 if IS_THOROUGH else step]

"""Finds the fastest of a kernel's configurations by running them."""

from tilewright.tune.autotuning import Autotuned, autotune
from tilewright.tune.results import Measurement, TuningResult
from tilewright.tune.search import exhaustive_search
from tilewright.tune.spaces import space
from tilewright.tune.timing import benchmark

__all__ = ["Autotuned", "Measurement", "TuningResult", "autotune", "benchmark", "exhaustive_search", "space"]

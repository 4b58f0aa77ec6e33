"""What a search reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Measurement(Generic[T]):
    """One configuration's time. The margin is that of a 95% confidence interval for the mean."""

    config: T
    mean_us: float
    num_samples: int
    error_margin_us: float

    def __str__(self) -> str:
        return f"{self.config}: {self.mean_us:.1f}±{self.error_margin_us:.1f} us ({self.num_samples} samples)"


@dataclass(frozen=True, kw_only=True)
class TuningResult(Generic[T]):
    """The outcome of a search. A failure is a configuration, the class of its error, and the message."""

    best: Measurement[T]
    successes: Sequence[Measurement[T]]
    failures: Sequence[tuple[T, type[BaseException], str]]

    def summary(self, *, top_k: int = 10, bottom_k: int = 2) -> str:
        """Lists the `top_k` fastest and the `bottom_k` slowest configurations, and the first failures."""
        ranked = sorted(self.successes, key=lambda each: each.mean_us)
        times = [f"{'*' if each is self.best else ' '} {each}" for each in ranked]
        if (hidden := len(times) - top_k - bottom_k) > 0:
            times[top_k : top_k + hidden] = [f"  ... and {hidden} more"]
        counts = f"{len(self.successes)} succeeded, {len(self.failures)} failed"
        return "\n".join([counts, *times, *describe_failures(self.failures, top_k)])

    def __str__(self) -> str:
        return self.summary()


def describe_failures(failures: Sequence[tuple[T, type[BaseException], str]], most: int) -> list[str]:
    lines = [f"! {config}: {kind.__name__}: {message}".splitlines()[0] for config, kind, message in failures]
    return lines if len(lines) <= most else [*lines[:most], f"! ... and {len(lines) - most} more"]

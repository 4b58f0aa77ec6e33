"""A noisy neighbour. A race that an idle GPU always wins is sometimes lost when memory answers unevenly."""

import torch

TABLE = 1 << 26  # elements, which are far more than L2 holds
UPDATES = 1 << 21  # in a burst, which takes some hundred microseconds


class Neighbour:
    """Scattered atomics on a stream of their own."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        with torch.cuda.stream(self._stream):
            self._table = torch.zeros(TABLE, device="cuda")
            self._places = torch.randint(TABLE, (UPDATES,), device="cuda", dtype=torch.int32)
            self._ones = torch.ones(UPDATES, device="cuda")
        self._stream.synchronize()

    def disturb(self, bursts: int = 1) -> None:
        """Queues work that will run beside whatever is launched next."""
        with torch.cuda.stream(self._stream):
            for _ in range(bursts):
                self._table.index_add_(0, self._places, self._ones)

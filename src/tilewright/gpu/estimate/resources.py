"""The parts of a card that a kernel can keep busy, and what an operation asks of them."""

import enum
from dataclasses import dataclass, field


class Resource(enum.StrEnum):
    TENSOR = "tensor cores"
    ARITHMETIC = "arithmetic"  # the schedulers' slots, which every instruction needs
    LOGIC = "integer and logic"  # the pipe of half the width, which also compares and selects
    SPECIAL = "special functions"  # and most conversions
    SHARED = "shared memory"  # and L1 and shuffles, which use the same banks
    L2 = "L2"
    MEMORY = "memory"
    LATENCY = "latency"  # waiting, which other warps can fill


@dataclass(frozen=True)
class Cost:
    """Cycles of one multiprocessor, for each resource."""

    cycles: dict[Resource, float] = field(default_factory=dict)

    @staticmethod
    def of(**cycles: float) -> "Cost":
        """
        >>> (Cost.of(tensor=4, shared=1) + Cost.of(shared=2) * 3)[Resource.SHARED]
        7
        """
        return Cost({Resource[name.upper()]: count for name, count in cycles.items()})

    def __getitem__(self, resource: Resource) -> float:
        return self.cycles.get(resource, 0)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost({resource: self[resource] + other[resource] for resource in self.cycles | other.cycles})

    def __mul__(self, times: float) -> "Cost":
        return Cost({resource: count * times for resource, count in self.cycles.items()})


FREE = Cost()

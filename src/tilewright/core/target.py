"""GPU architectures, described by what they can do."""

import re
from dataclasses import dataclass

from tilewright.core.errors import TileValueError

_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


@dataclass(frozen=True)
class Target:
    """A code path, named by its compute capability: 90 is sm_90."""

    capability: int

    @staticmethod
    def parse(name: str) -> "Target":
        match = re.fullmatch(r"sm_(\d{2,3})[af]?", name)
        if not match or int(match[1]) < 75:
            raise TileValueError(f"{name!r} is not a supported GPU architecture; use sm_75 or later, such as sm_90")
        return Target(int(match[1]))

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return _SHARED_KIB.get(self.capability, 99) * 1024

    @property
    def has_async_copy(self) -> bool:
        """cp.async and mbarriers, and mma.sync for bfloat16, tfloat32 and float64."""
        return self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_hopper(self) -> bool:
        """TMA, wgmma, stmatrix, clusters and setmaxnreg. Later GPUs take the sm_80 path."""
        return self.capability == 90

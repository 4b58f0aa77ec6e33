"""What the translation of per-thread code gathers besides operations."""

from dataclasses import dataclass, field

from tilewright.core.errors import TileTypeError, TileUnsupportedFeatureError
from tilewright.core.target import ARCHITECTURES, Feature, Target
from tilewright.frontend.session import Session, session
from tilewright.ir.nodes import Value, Values
from tilewright.simt.geometry import Geometry
from tilewright.thread.kernel import TensorMap


@dataclass
class Allocation:
    """Room in shared memory. It is placed last if its size is known only at launch."""

    bytes: int | None
    alignment: int


@dataclass(kw_only=True)
class Context(Session):
    geometry: Geometry
    target: Target | None = None
    """None in a routine of tile code, which is translated once for every target."""
    slots: Values = ()
    knows_unit_strides: bool = True
    """Whether an argument's stride that is not a constant is sure not to be 1."""
    allocations: dict[Value, Allocation] = field(default_factory=dict)
    """By the constant that will be its offset. Code that is translated twice leaves some that nothing uses."""
    dynamic: tuple[Value, Value] | None = None
    """The offset of the arrays whose sizes depend on the arguments, and the bytes that they take so far."""
    tensor_maps: list[TensorMap] = field(default_factory=list)


def context(what: str = "This") -> Context:
    if not isinstance(current := session(), Context):
        raise TileTypeError(f"{what} is per-thread code; tile code can run it through per_element() or per_block()")
    return current


def require_feature(feature: Feature, what: str) -> None:
    if (target := context().target) and not target.has(feature):
        first, *later = (capability for capability, each in ARCHITECTURES.items() if feature in each.features)
        needed = f"sm_{first}{' or later' if later else ''}"
        raise TileUnsupportedFeatureError(f"{what} needs {needed}, and this kernel is being compiled for {target.name}")


def require_ampere(what: str) -> None:
    if (target := context().target) and not target.has_async_copy:
        raise TileUnsupportedFeatureError(f"{what} needs sm_80, and this kernel is being compiled for {target.name}")


def blackwell_only(what: object) -> TileUnsupportedFeatureError:
    return TileUnsupportedFeatureError(f"{what} is unsupported: it exists only on Blackwell")

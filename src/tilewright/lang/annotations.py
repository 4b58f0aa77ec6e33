"""What a kernel's author can say about its parameters, and about values that depend on the GPU."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

from tilewright.core.dtypes import DType, float64, int32, int64
from tilewright.core.target import Target

T = TypeVar("T")

if TYPE_CHECKING:  # A scalar's annotation mostly stands bare, and `typing` has no defaults before Python 3.13.
    import typing_extensions

    Integer = typing_extensions.TypeVar("Integer", default=int)
    Float = typing_extensions.TypeVar("Float", default=float)
else:
    Integer = Float = T


@dataclass(frozen=True)
class ConstantAnnotation:
    """Metadata for `typing.Annotated`: the argument is compiled in, once for each value.

    `ct.Constant[int]` is short for `Annotated[int, ct.ConstantAnnotation()]`.
    """


@dataclass(frozen=True)
class ScalarAnnotation:
    """Metadata for `typing.Annotated`: the type in which a number is passed, as in `ct.ScalarInt64`."""

    dtype: DType


@dataclass(frozen=True, kw_only=True)
class ArrayAnnotation:
    """Metadata for `typing.Annotated` that describes an array parameter.

    `index_dtype` is the type of the array's shape and strides inside the kernel. The extents of the
    axes in `static_shape_dims`, and the strides of those in `static_stride_dims`, are compiled in.
    """

    index_dtype: DType = int32
    static_shape_dims: tuple[int, ...] = ()
    static_stride_dims: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.index_dtype not in (int32, int64):
            raise ValueError(f"index_dtype must be int32 or int64, not {self.index_dtype}")
        for name in ("static_shape_dims", "static_stride_dims"):
            axes = getattr(self, name)
            if not isinstance(axes, tuple | list) or any(type(axis) is not int for axis in axes):
                raise TypeError(f"{name} must be a tuple of axes, not {axes!r}")
            object.__setattr__(self, name, tuple(axes))


@dataclass(frozen=True, kw_only=True)
class ListAnnotation:
    """Metadata for `typing.Annotated` that describes the arrays in a list parameter.

    `element` is an `ArrayAnnotation`, or a type that carries one, such as `ct.IndexedWithInt64`.
    """

    element: Any

    def __post_init__(self) -> None:
        carried = getattr(self.element, "__metadata__", (self.element,))
        found = [item for item in carried if isinstance(item, ArrayAnnotation)]
        if not found:
            raise TypeError(f"a list's element must be described by an ArrayAnnotation, not {self.element!r}")
        object.__setattr__(self, "element", found[-1])


Constant = Annotated[T, ConstantAnnotation()]
IndexedWithInt64 = Annotated[T, ArrayAnnotation(index_dtype=int64)]
ScalarInt64 = Annotated[Integer, ScalarAnnotation(int64)]
ScalarFloat64 = Annotated[Float, ScalarAnnotation(float64)]


class ByTarget(Generic[T]):
    """A hint that depends on the GPU: `ByTarget(sm_90=2, default=1)`.

    On a GPU that is not named, the hint is `default`, or is left to the compiler if there is none.
    """

    def __init__(self, *, default: T | None = None, **value_by_target: T) -> None:
        for name in value_by_target:
            if not (name.startswith("sm_") and name[3:].isdecimal() and len(name) in (5, 6)):  # Dynamo can trace this
                raise ValueError(f"{name!r} does not name a GPU architecture; write it like sm_90")
        self._values: dict[str, T] = value_by_target | ({} if default is None else {"default": default})

    def resolve(self, target: Target) -> T | None:
        """The value for one GPU."""
        return self._values.get(target.name, self._values.get("default"))

    def choices(self) -> list[T]:
        """The values for all GPUs."""
        return list(self._values.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByTarget) and self._values == other._values

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return f"ByTarget({', '.join(f'{name}={value!r}' for name, value in self._values.items())})"

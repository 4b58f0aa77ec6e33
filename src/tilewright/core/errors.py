"""The exceptions that Tilewright raises about a kernel."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.core.location import Location


class TileError(Exception):
    """The base of all errors about a kernel. Its text shows the source line and the inlined calls."""

    def __init__(self, message: str, loc: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.loc = loc

    def __str__(self) -> str:
        places = self.loc.chain() if self.loc else ()
        return "\n".join([self.message, *(place.excerpt() for place in places)])


class TileSyntaxError(TileError):
    """The kernel uses Python that tile code does not have."""


class TileTypeError(TileError):
    """An operand has the wrong type, shape or constness."""


class TileValueError(TileError):
    """A value is outside what the operation accepts."""


class TileRecursionError(TileError):
    """Calls nest too deeply to inline."""


class TileUnsupportedFeatureError(TileError):
    """The kernel is valid, but this back end or device cannot run it."""


class TileStaticEvalError(TileError):
    """An expression could not be evaluated at compile time."""


class StaticException(TileStaticEvalError):
    """Python raised an exception at compile time. It is this one's `__cause__`."""


class TileStaticAssertionError(TileError):
    """A `static_assert` failed."""


class TileInternalError(TileError):
    """A fault in the compiler."""


class TileCompilerError(TileInternalError):
    """A compilation did not come to an end."""


class TileCompilerExecutionError(TileCompilerError):
    """An external compiler refused the generated code."""


class TileCompilerTimeoutError(TileCompilerError):
    """A compilation ran past `compiler_timeout`."""


class TileAssertionError(TileError, AssertionError):
    """An `assert_` failed while a kernel ran on the host."""


class TileCheckError(TileError):
    """The sanitizer or the simulator found a fault while running a kernel."""


class TileCheckWarning(UserWarning):
    """The sanitizer saw something that is well defined, but seldom meant."""


# Programs catch each of these by either base: the first is what cuTile raises, and the second fits the fault too.


class TileAssignmentError(TileSyntaxError, TileTypeError):
    """A variable is read before it is assigned, or an attribute is assigned to."""


class TileCombinerError(TileSyntaxError, TileTypeError):
    """The function of a reduction or a scan does more than arithmetic on scalars."""


class TileStepError(TileTypeError, TileValueError):
    """A range or a tiled view has a step that it cannot take."""


class TileStaticSyntaxError(TileSyntaxError, TileStaticEvalError):
    """A static expression assigns to a variable."""


class TileStaticTypeError(TileTypeError, StaticException):
    """`static_iter` got something that cannot be iterated over."""


class TileCallError(TileTypeError):
    """Kernels cannot call this function or class. cuTile's name for it is `UnsupportedCallError`."""


class TileExtensionError(TileSyntaxError, TileCallError, TileValueError, TileStaticEvalError):
    """Under `TILEWRIGHT_STRICT`, the kernel uses an extension. It is of each class that cuTile raises for one."""


@contextmanager
def located(loc: Location | None) -> Iterator[None]:
    """Gives `loc` to any TileError that leaves the block without a location."""
    try:
        yield
    except TileError as error:
        error.loc = error.loc or loc
        raise

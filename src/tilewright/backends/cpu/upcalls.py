"""Calls from machine code into Python.

A kernel is entered with the GIL held, and lets go of it. Whatever has no need to be fast (printing,
raising, waiting, noticing signals) takes the GIL again and calls `handler(event, block)`. If that
raises, the kernel returns with the exception still set, and ctypes passes it on.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.backends.cpu.binary import TICK, Event
from tilewright.backends.cpu.code import ADDRESS, Code
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import bool_, int64

FIRST_FUEL = 1 << 18
FUEL = 1 << 24
"""The work between two ticks, counted in operations on elements. Light launches end before the first."""


class Upcalls:
    def __init__(self, code: Code, handler: Vec) -> None:
        self.code = code
        self.events: list[Event] = []
        self.block = code.constant(0, int64)
        self._handler = handler
        self._fuel = code.emit(ADDRESS, 1, "alloca i64")
        code.store(self._fuel, code.constant(FIRST_FUEL, int64))
        _define_upcall(Code(code.module, (ADDRESS, 1), (ADDRESS, 1), (int64, 1), (int64, 1)))

    @contextmanager
    def released(self) -> Iterator[None]:
        """Code that runs without the GIL."""
        self._thread = self.code.emit(ADDRESS, 1, self.code.call_text("ptr", "PyEval_SaveThread"))
        yield
        self.code.place("leave")
        self.code.do(self.code.call_text("void", "PyEval_RestoreThread", self._thread))

    def call(self, event: Event) -> None:
        self.events.append(event)
        self.signal(len(self.events) - 1)

    def signal(self, number: int) -> None:
        args = self._thread, self._handler, self.code.int64(number), self.block
        self.code.leave_if(self.code.emit(bool_, 1, self.code.call_text("i1", "upcall", *args)), "leave")

    def charge(self, work: int) -> None:
        """Accounts for work that is about to be done, and ticks when enough has added up."""
        code = self.code
        left = code.load(self._fuel, int64) - work
        code.store(self._fuel, left)

        def tick() -> None:
            code.store(self._fuel, code.constant(FUEL, int64))
            self.signal(TICK)

        code.if_(left < 0, tick)


def _define_upcall(code: Code) -> None:
    """`upcall(thread, handler, event, block)` gives whether the handler raised."""
    thread, handler, event, block = code.args
    code.module.symbols["signature"] = '@signature = private constant [3 x i8] c"LL\\00"'
    code.module.symbols["PyObject_CallFunction"] = "declare ptr @PyObject_CallFunction(ptr, ptr, ...)"
    code.do(code.call_text("void", "PyEval_RestoreThread", thread))
    call = f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({handler}, ptr @signature, {event}, {block})"
    result = code.emit(ADDRESS, 1, call)
    code.do(code.call_text("void", "Py_DecRef", result))
    code.do(code.call_text("ptr", "PyEval_SaveThread"))
    code.finish("upcall", result.view(int64).eq(0), traits="cold noinline")

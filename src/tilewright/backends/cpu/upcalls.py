"""Calls from machine code into Python.

A kernel is entered with the GIL held, and lets go of it. Whatever has no need to be fast (printing,
raising, waiting, noticing signals) takes the GIL again and calls `handler(event, block)`. If that
raises, the kernel returns with the exception still set, and ctypes passes it on. Otherwise it gives
the *fuel*: how much work may be done, in operations on elements, before the next TICK.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.backends.cpu.binary import TICK, Event
from tilewright.backends.cpu.code import ADDRESS, Code
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import int64


class Upcalls:
    def __init__(self, code: Code, handler: Vec, fuel: Vec) -> None:
        self.code = code
        self.events: list[Event] = []
        self.block = code.constant(0, int64)
        self._handler = handler
        self._fuel = code.variable(fuel)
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

    def signal(self, number: int) -> Vec:
        args = self._thread, self._handler, self.code.int64(number), self.block
        fuel = self.code.emit(int64, 1, self.code.call_text("i64", "upcall", *args))
        self.code.leave_if(fuel < 0, "leave")
        return fuel

    def charge(self, work: int) -> None:
        """Accounts for work that is about to be done, and ticks when enough has added up."""
        code = self.code
        left = code.load(self._fuel, int64) - work
        code.store(self._fuel, left)
        code.if_(left < 0, lambda: code.store(self._fuel, self.signal(TICK)))


def _define_upcall(code: Code) -> None:
    """`upcall(thread, handler, event, block)` gives what the handler does, or -1 if it raised."""
    thread, handler, event, block = code.args
    code.module.symbols["signature"] = '@signature = private constant [3 x i8] c"LL\\00"'
    code.module.symbols["PyObject_CallFunction"] = "declare ptr @PyObject_CallFunction(ptr, ptr, ...)"
    code.do(code.call_text("void", "PyEval_RestoreThread", thread))
    call = f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({handler}, ptr @signature, {event}, {block})"
    result = code.emit(ADDRESS, 1, call)
    (fuel,) = code.if_(
        result.view(int64).eq(0),
        lambda: [code.int64(-1)],
        lambda: [code.emit(int64, 1, code.call_text("i64", "PyLong_AsLongLong", result))],
    )
    code.do(code.call_text("void", "Py_DecRef", result))
    code.do(code.call_text("ptr", "PyEval_SaveThread"))
    code.finish("upcall", fuel, traits="cold noinline")

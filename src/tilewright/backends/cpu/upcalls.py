"""Calls from machine code into Python.

A kernel runs without the GIL. Whatever has no need to be fast (printing, raising, waiting, noticing
signals) takes it and calls `handler(event, block)`. That gives the *fuel*: how much work may be done,
in operations on elements, before the next TICK. If it gives less than none, the kernel returns. So it
does if the handler raises, with the exception still set for ctypes to pass on.
"""

from tilewright.backends.cpu.binary import ENTRY, SYMBOL, TICK, Event
from tilewright.backends.cpu.code import ADDRESS, Code
from tilewright.backends.cpu.vectors import Vec
from tilewright.core.dtypes import int32, int64

LEAVE = "leave"
"""The label at which a kernel gives up."""


class Upcalls:
    def __init__(self, code: Code, handler: Vec, fuel: Vec) -> None:
        self.code = code
        self.events: list[Event] = []
        self.block = code.constant(0, int64)
        self._handler = handler
        self._fuel = code.variable(fuel)
        _define_upcall(Code(code.module, (ADDRESS, 1), (int64, 1), (int64, 1)))

    def call(self, event: Event) -> None:
        self.events.append(event)
        self.signal(len(self.events) - 1)

    def signal(self, number: int) -> Vec:
        args = self._handler, self.code.int64(number), self.block
        fuel = self.code.emit(int64, 1, self.code.call_text("i64", "upcall", *args))
        self.code.leave_if(fuel < 0, LEAVE)
        return fuel

    def charge(self, work: int) -> None:
        """Accounts for work that is about to be done, and ticks when enough has added up."""
        code = self.code
        left = code.load(self._fuel, int64) - work
        code.store(self._fuel, left)
        code.if_(left < 0, lambda: code.store(self._fuel, self.signal(TICK)))


def define_entry(kernel: Code) -> None:
    """Calls the kernel with the GIL let go."""
    code = Code(kernel.module, *[(arg.dtype, 1) for arg in kernel.args])
    thread = code.emit(ADDRESS, 1, code.call_text("ptr", "PyEval_SaveThread"))
    code.do(code.call_text("void", SYMBOL, *code.args))
    code.do(code.call_text("void", "PyEval_RestoreThread", thread))
    code.finish(ENTRY, linkage="")


def _define_upcall(code: Code) -> None:
    """`upcall(handler, event, block)` gives what the handler does, or -1 if it raised."""
    handler, event, block = code.args
    code.module.symbols["signature"] = '@signature = private constant [3 x i8] c"LL\\00"'
    code.module.symbols["PyObject_CallFunction"] = "declare ptr @PyObject_CallFunction(ptr, ptr, ...)"
    before = code.emit(int32, 1, code.call_text("i32", "PyGILState_Ensure"))
    call = f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({handler}, ptr @signature, {event}, {block})"
    result = code.emit(ADDRESS, 1, call)
    (fuel,) = code.if_(
        result.view(int64).eq(0),
        lambda: [code.int64(-1)],
        lambda: [code.emit(int64, 1, code.call_text("i64", "PyLong_AsLongLong", result))],
    )
    code.do(code.call_text("void", "Py_DecRef", result))
    code.do(code.call_text("void", "PyGILState_Release", before))
    code.finish("upcall", fuel, traits="cold noinline")

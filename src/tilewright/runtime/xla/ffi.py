"""As much of XLA's C interface (xla/ffi/api/c_api.h, major version 0) as a launch needs."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, ClassVar

DTYPE_NAMES = {
    1: "bool",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "uint8",
    7: "uint16",
    8: "uint32",
    9: "uint64",
    10: "float16",
    11: "float32",
    12: "float64",
    16: "bfloat16",
    19: "float8_e5m2",
    20: "float8_e4m3fn",
    33: "float8_e8m0fnu",
}
METADATA_EXTENSION = 1
STRING_ATTRIBUTE = 4
_UNKNOWN_ERROR = 2


class _Sized(ctypes.Structure):
    """Nearly every structure starts so."""

    _fields_: ClassVar[Any] = (("size", c_size_t), ("extension", c_void_p))


class Buffer(_Sized):
    _fields_ = (("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("extents", POINTER(c_int64)))


class Buffers(_Sized):
    _fields_ = (("count", c_int64), ("types", POINTER(c_int)), ("items", POINTER(POINTER(Buffer))))


class String(ctypes.Structure):
    _fields_ = (("text", c_void_p), ("length", c_size_t))


class Attributes(_Sized):
    _fields_ = (
        ("count", c_int64),
        ("types", POINTER(c_int)),
        ("names", POINTER(POINTER(String))),
        ("values", POINTER(POINTER(String))),
    )


class Version(_Sized):
    _fields_ = (("major", c_int), ("minor", c_int))


class Metadata(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("version", Version), ("traits", c_uint32))


class Extension(ctypes.Structure):
    """Only that for metadata has the last field."""

    _fields_ = (("size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(Metadata)))


class ErrorRequest(_Sized):
    _fields_ = (("message", c_char_p), ("code", c_int))


class StreamRequest(_Sized):
    _fields_ = (("context", c_void_p), ("stream", c_void_p))


class OrdinalRequest(_Sized):
    _fields_ = (("context", c_void_p), ("ordinal", c_int))


Function = CFUNCTYPE(c_void_p, c_void_p)
"""Each of XLA's functions, and a handler, takes the address of a structure and gives an error or null."""


class Api(_Sized):
    _fields_ = (
        ("version", Version),
        ("internal", c_void_p),
        ("create_error", Function),
        ("unused_before_stream", c_void_p * 3),
        ("get_stream", Function),
        ("unused_before_ordinal", c_void_p * 12),
        ("get_device_ordinal", Function),
    )


class Frame(_Sized):
    """One call of a handler."""

    _fields_ = (
        ("api", POINTER(Api)),
        ("context", c_void_p),
        ("stage", c_int),
        ("inputs", Buffers),
        ("outputs", Buffers),
        ("attributes", Attributes),
    )

    def buffers(self) -> list[Buffer]:
        """The inputs, and then the outputs."""
        return [each.items[number].contents for each in (self.inputs, self.outputs) for number in range(each.count)]

    def only_attribute(self) -> str:
        if self.attributes.count != 1 or self.attributes.types[0] != STRING_ATTRIBUTE:
            raise TypeError("this custom call takes one attribute, a string")
        string = self.attributes.values[0].contents
        return ctypes.string_at(string.text, string.length).decode()

    def stream(self) -> int:
        return self._ask(self.api.contents.get_stream, StreamRequest).stream or 0

    def device_ordinal(self) -> int:
        return self._ask(self.api.contents.get_device_ordinal, OrdinalRequest).ordinal

    def error(self, message: str) -> int:
        """An error for a handler to give."""
        request = ErrorRequest(ctypes.sizeof(ErrorRequest), None, message.encode(errors="replace"), _UNKNOWN_ERROR)
        return self.api.contents.create_error(ctypes.addressof(request))

    def _ask(self, function: Any, kind: type[_Sized]) -> Any:
        request = kind(ctypes.sizeof(kind), None, self.context)
        if function(ctypes.addressof(request)):
            raise RuntimeError(f"XLA refused a {kind.__name__}")
        return request

"""Writing kernels to files."""

import io
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any

from tilewright.backends import triton
from tilewright.backends.tileir import assembler
from tilewright.backends.tileir.bytecode.model import Version
from tilewright.backends.tileir.bytecode.tables import VERSIONS
from tilewright.backends.tileir.executable import backward_parameters, compile_cubin
from tilewright.backends.tileir.writer import write
from tilewright.compilation import _c, _cuda
from tilewright.compilation._signature import KernelSignature, mangle_kernel_name
from tilewright.compilation._specs import Specs
from tilewright.core import settings
from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.signature import ScalarSpec
from tilewright.core.target import Target
from tilewright.core.tracebacks import hiding_our_frames
from tilewright.jobs.deadline import Deadline
from tilewright.runtime import choice, pipeline
from tilewright.runtime.kernel import kernel as Kernel
from tilewright.tile.function import Function
from tilewright.tile.text import format_function

FORMATS = ("cubin", "tileir_bytecode", "ptx", "cuda", "c", "c_header", "tile_ir", "triton")
_PORTABLE = ("tileir_bytecode", "c_header", "tile_ir", "triton")
_VERSIONS = {f"{major}.{minor}": (major, minor) for major, minor in VERSIONS}
_NO_GPU = Target(0)  # so that each `ByTarget` hint takes its default

File = IO[bytes] | str | bytes | os.PathLike


@hiding_our_frames
def export_kernel(
    kernel: Kernel,
    signatures: Sequence[KernelSignature],
    output_file: File,
    *,
    gpu_code: str | None = None,
    output_format: str,
    bytecode_version: str | None = None,
    debug_info: str = "line",
) -> None:
    """Compiles `kernel` for each of `signatures` into one file, given as a path or a binary stream. No GPU is needed.

    `output_format` is one of:

    - "c": C source that holds the machine code and a launcher for each signature. It runs at the JIT's speed.
    - "c_header": the declarations of those launchers.
    - "cubin": machine code to launch as cuTile's is; "ptx" and "cuda" are its PTX and its CUDA C++.
    - "tileir_bytecode": NVIDIA's Tile IR, of `bytecode_version`, such as "13.3". By default, the newest
      that the installed `tileiras` reads, or without one, the newest.
    - "tile_ir": Tilewright's own IR as text, for one signature.
    - "triton": a Python module for Triton, for one signature.

    `gpu_code`, such as "sm_90", is needed by the formats that have machine code.
    `debug_info` is "line" or "full" to keep the Python lines, or "none".

    >>> import io
    >>> from tilewright.compilation import CallingConvention, KernelSignature, export_kernel
    >>> @ct.kernel
    ... def clear(x):
    ...     ct.store(x, ct.bid(0), ct.zeros(256, x.dtype))
    >>> signature = KernelSignature.from_kernel_args(clear, (np.ones(1024),), CallingConvention.cutile_python_v1())
    >>> export_kernel(clear, [signature], file := io.BytesIO(), output_format="tileir_bytecode")
    >>> file.getvalue()[1:7]
    b'TileIR'
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{kernel!r} is not a kernel; decorate the function with @ct.kernel")
    if not isinstance(signatures, Sequence) or not all(isinstance(each, KernelSignature) for each in signatures):
        raise TypeError(f"signatures must be a list of KernelSignature, not {signatures!r}")
    export = Export(output_format, gpu_code, bytecode_version, debug_info)
    for signature in signatures:
        export.add_kernel(kernel, signature)
    export.save(output_file)


class Export:
    """One file's options, and the functions that go into it under their own names."""

    def __init__(self, format: str, gpu_code: str | None, bytecode_version: str | None, debug_info: str) -> None:
        self.format = _one_of(format, FORMATS, "output_format")
        self.debug_info = _one_of(debug_info, ("line", "full", "none"), "debug_info")
        self.version = bytecode_version and _VERSIONS[_one_of(bytecode_version, _VERSIONS, "bytecode_version")]
        if gpu_code is None and format not in _PORTABLE:
            raise ValueError(f'the format "{format}" needs a gpu_code, such as "sm_90"')
        self.target = _NO_GPU if gpu_code is None else Target.parse(gpu_code)
        self.functions: list[Function] = []
        self.backward: dict[str, Sequence[str]] = {}

    def add_kernel(self, kernel: Kernel, signature: KernelSignature) -> None:
        found = Specs(kernel, signature.parameters)
        function = Deadline(kernel.__name__).run(pipeline.translate, kernel, found.specs, self.target)
        arrays = [each.name for each in function.parameters if not isinstance(each.spec, ScalarSpec)]
        symbol = mangle_kernel_name(kernel.__name__, signature) if signature.symbol is None else signature.symbol
        self.add(replace(function, name=symbol), [name for name, flag in zip(arrays, found.backward) if flag])

    def add(self, function: Function, backward: Sequence[str] | None = None) -> None:
        """`backward` names the arrays whose strides may be negative; by default, those with an unknown one."""
        function = Deadline(function.name).run(pipeline.optimized, function, settings.current())
        if self.debug_info == "none":
            function.loc = None
            for op in function.body.walk():
                op.loc = None
        self.functions.append(function)
        self.backward[function.name] = backward_parameters(function) if backward is None else backward

    def save(self, file: File) -> None:
        """Nothing is written unless everything compiles."""
        if isinstance(file, io.TextIOBase):
            raise TypeError("output_file must be open in binary mode")
        if not self.functions:
            raise ValueError("there is nothing to export: give at least one signature")
        symbol, count = Counter(function.name for function in self.functions).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} kernels have the symbol {symbol}")
        content = Deadline(self.functions[0].name, kernels=len(self.functions)).run(self.content)
        data = content.encode() if isinstance(content, str) else content
        if isinstance(file, str | bytes | os.PathLike):
            with open(file, "wb") as stream:
                stream.write(data)
        else:
            file.write(data)

    def content(self) -> str | bytes:
        functions, target = self.functions, self.target
        match self.format:
            case "tile_ir" | "triton" if len(functions) > 1:
                raise ValueError(f'the format "{self.format}" holds one kernel, not {len(functions)}')
            case "tile_ir":
                return format_function(functions[0], locations=True)
            case "triton":
                return triton.source_of(functions[0], target)
            case "tileir_bytecode":
                return self.bytecode()
            case "cubin" if (choice.override.get() or settings.current().backend) == "tileir":
                return compile_cubin(functions, target, self.backward, debug=self.debug_info == "full")
            case "c":
                return _c.source(functions, target)
            case "c_header":
                return _c.header(functions)
            case "cuda":
                return _cuda.source(functions, target, directives=False)
        compiled = _cuda.compiled(functions, target)
        return compiled.ptx if self.format == "ptx" else compiled.cubin

    def bytecode(self) -> bytes:
        version: Version = self.version or assembler.bytecode_version()
        if self.target is _NO_GPU and version < (13, 3):
            raise TileUnsupportedFeatureError("bytecode before version 13.3 is for one GPU; give a gpu_code")
        return write(self.functions, version, self.target, backward=self.backward)


def _one_of(given: Any, choices: Any, name: str) -> str:
    if not isinstance(given, str) or given not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {given!r}")
    return given

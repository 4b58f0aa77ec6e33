"""Processors, and turning LLVM assembly into machine code for them."""

import functools
import itertools
import threading
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from tilewright.core import system
from tilewright.jobs import forking
from tilewright.jobs.deadline import call_native

MOST_OPTIMISED_LINES = 80_000
"""Longer assembly gets LLVM's quick code generator, whose time is linear. The optimising one takes about 8 seconds for
60,000 lines and 30 for 190,000; the quick one takes 1 and 3."""

_lock = forking.Lock()
_serials = itertools.count()


def _renew_llvmlites_lock() -> None:
    """It guards every call into LLVM, even the brief ones that free a dead kernel in whichever thread drops it."""
    llvm.ffi.lib._lock._lock = threading.RLock()


system.at_fork(after_in_child=_renew_llvmlites_lock)


@dataclass(frozen=True)
class Machine:
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str = ""  # such as "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @functools.cached_property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def links_in_one_piece(self) -> bool:
        """Whether LLVM's JITLink serves this system. It keeps a kernel's constants near its code.

        The older linker maps each section wherever there is room, so its code must reach any address.
        """
        return "windows" not in self.triple

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.vector_bytes == 64 else 16

    @property
    def lanes(self) -> int:
        """How many elements a loop takes at a time."""
        return max(self.vector_bytes // 4, 8)

    @functools.cached_property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    def compile(self, assembly: str) -> bytes:
        """An object file. The assembly arrives vectorised and hoisted, so only the code generator runs."""
        return call_native(self._generate, assembly)

    def _generate(self, assembly: str) -> bytes:
        with _lock, llvm.create_context() as context, llvm.parse_assembly(assembly, context) as module:
            module.verify()
            generator = _generator(self, optimises=assembly.count("\n") <= MOST_OPTIMISED_LINES)
            module.triple, module.data_layout = self.triple, str(generator.target_data)
            return generator.emit_object(module)


@functools.cache
def host() -> Machine:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not tell; the processor's name then implies them.
        features = ""
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def link(image: bytes, *symbols: str) -> Any:
    """Loads an object file. `library[symbol]` is an address for as long as the library lives."""
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    with forking.native_call.under_way(), _lock:
        return builder.link(_linker(), f"kernel{next(_serials)}")


@functools.cache
def _generator(machine: Machine, optimises: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    reloc, model = ("pic", "small") if machine.links_in_one_piece else ("static", "large")
    level = 2 if optimises else 0
    return target.create_target_machine(machine.cpu, machine.features, opt=level, reloc=reloc, codemodel=model)


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=host().links_in_one_piece)

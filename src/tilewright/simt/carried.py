"""SIMT kernels that a saved graph carries. Their thread IR is for the GPU that they were traced for."""

from dataclasses import dataclass, replace

from tilewright.core.errors import TileUnsupportedFeatureError
from tilewright.core.settings import Settings
from tilewright.core.signature import Spec
from tilewright.core.target import Target
from tilewright.ir.parser import parse_block, parse_unit
from tilewright.ir.printer import format_block
from tilewright.jobs.deadline import Deadline
from tilewright.runtime.carried import Carried
from tilewright.runtime.choice import Backend
from tilewright.runtime.pipeline import Compiled, TileCompiler, compiler_of
from tilewright.simt.building import build
from tilewright.simt.translate import Translation
from tilewright.simt.usage import usage_of
from tilewright.thread.text import format_kernel, parse_kernel
from tilewright.tile.function import Function
from tilewright.tile.text import format_function


def code_of(translation: Translation) -> dict[str, str]:
    """What `revive` takes."""
    code = {
        "language": "simt",
        "thread_ir": format_kernel(translation.kernel, locations=True),
        "signature": format_function(translation.signature, locations=True),
    }
    if translation.dynamic_bytes:
        code["dynamic_bytes"] = format_block(translation.dynamic_bytes)
    return code


def revive(code: dict[str, str]) -> Carried:
    signature = parse_unit("tile", Function, code["signature"], "<signature>")
    dynamic_bytes = parse_block(code["dynamic_bytes"]) if "dynamic_bytes" in code else None
    return _CarriedSimt(Translation(parse_kernel(code["thread_ir"]), signature, dynamic_bytes))


class _CarriedSimt(Carried):
    def __init__(self, translation: Translation) -> None:
        super().__init__(translation.signature)
        self.translation = translation


@dataclass(frozen=True)
class _Compiler(TileCompiler):
    """A revived kernel is only ever launched."""

    function: _CarriedSimt

    def compile(self, specs: tuple[Spec, ...], backend: Backend, target: Target, settings: Settings) -> Compiled:
        translation = self.function.translation
        signature = replace(translation.signature, parameters=self.function.parameters_for(specs))
        if not backend.on_host and translation.kernel.target != target:
            raise TileUnsupportedFeatureError(
                f"the SIMT kernel {signature.name} was exported for {translation.kernel.target.name}, and cannot run "
                f"as {target.name}; export it again with TILEWRIGHT_ARCH={target.name}",
                signature.loc,
            )
        translation = replace(translation, signature=signature)
        executable = build(translation, backend.on_host, settings, Deadline(signature.name, settings))
        return Compiled(executable, usage_of(translation), signature)


compiler_of.register(_CarriedSimt, _Compiler)

"""C source that holds the JIT's machine code, with a function that launches each kernel as the JIT would."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.backends.cuda import compiler, tensor_maps
from tilewright.backends.cuda.binary import Binary
from tilewright.compilation._cuda import banner, check_symbol
from tilewright.core import settings
from tilewright.core.dtypes import DType, bool_, float32, float64, int32
from tilewright.core.signature import ArraySpec, ListSpec, ScalarSpec, Size
from tilewright.core.target import Target
from tilewright.gpu.options import Options
from tilewright.thread.kernel import AtLaunch, Slot, TensorMap
from tilewright.tile.function import Function

_INCLUDES = "#include <cuda.h>\n#include <stdbool.h>\n#include <stdint.h>\n"


class _Argument(NamedTuple):
    name: str
    dtype: DType


def header(functions: Sequence[Function]) -> str:
    declarations = "".join(f"{_prototype(function)};\n\n" for function in functions)
    return (
        f"{banner('Launchers of tile kernels')}#pragma once\n\n{_INCLUDES}\n"
        f'#ifdef __cplusplus\nextern "C" {{\n#endif\n\n{declarations}#ifdef __cplusplus\n}}\n#endif\n'
    )


def source(functions: Sequence[Function], target: Target) -> str:
    support = Path(__file__).with_name("launcher.h").read_text()
    parts = [banner(f"Launchers of tile kernels for {target.name}, in C11") + _INCLUDES, support]
    images = []
    for number, function in enumerate(functions):
        check_symbol(function.name)
        options = Options(settings.current().disabled, lists_suit_tma=False)
        fast = compiler.compile_stages(function, target, options).binary()
        binaries = {f"tw_kernel{number}": fast}
        if fast.tensor_maps:
            plain = compiler.compile_stages(function, target, Options(fast.disabled, arrays_suit_tma=False))
            binaries[f"tw_kernel{number}_without_tma"] = plain.binary()
        parts += [_description(name, binary) for name, binary in binaries.items()]
        parts.append(_launcher(function, binaries))
        images += [_image(name, binary) for name, binary in binaries.items()]
    return "\n".join(parts + images)


# ---- Parameters


def _c_type(dtype: DType) -> str:
    """A float that C lacks is passed as its bits."""
    if dtype.is_pointer:
        return "CUdeviceptr"
    special = {bool_: "bool", float32: "float", float64: "double"}
    return special.get(dtype) or f"{'' if dtype.is_signed else 'u'}int{8 * dtype.bytes}_t"


def _arguments(function: Function) -> list[list[_Argument]]:
    """For each parameter, its slots. Each name has a suffix, which keeps it from C's keywords and our own names."""
    found, stems = [], set()
    for number, parameter in enumerate(function.parameters):
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", parameter.name)).lstrip("0123456789_")
        while not stem or stem in stems:
            stem = f"p{number}{stem}"
        stems.add(stem)
        match parameter.spec:
            case ArraySpec(ndim=ndim):
                suffixes = ["data", *(f"{kind}{axis}" for kind in ("shape", "stride") for axis in range(ndim))]
            case ListSpec():
                suffixes = ["table", "length"]
            case _:
                suffixes = ["value"]
        found.append([_Argument(f"{stem}_{end}", dtype) for end, dtype in zip(suffixes, parameter.spec.slots)])
    return found


def _prototype(function: Function) -> str:
    check_symbol(function.name)
    lines = ["CUstream stream, unsigned grid_x, unsigned grid_y, unsigned grid_z"]
    lines += [", ".join(f"{_c_type(each.dtype)} {each.name}" for each in slots) for slots in _arguments(function)]
    return f"CUresult {function.name}(\n    " + ",\n    ".join(lines) + ")"


def _promises(function: Function) -> Iterator[str]:
    """What the code assumes, as far as the arguments themselves show it."""
    for parameter, slots in zip(function.parameters, _arguments(function)):
        spec, names = parameter.spec, [slot.name for slot in slots]
        if isinstance(spec, ScalarSpec):
            yield from _facts(names[0], Size(divisor=spec.divisor))
        elif isinstance(spec, ArraySpec):
            extents, strides = names[1 : 1 + spec.ndim], names[1 + spec.ndim :]
            for name, size in zip(names, (Size(divisor=spec.alignment), *spec.extents, *spec.strides)):
                yield from _facts(name, size)
            yield from (f"{name} >= 0" for name in extents)
            yield from (f"{name} >= 0" for name, size in zip(strides, spec.strides) if size.divisor > 1)
            if spec.index_dtype is int32 and spec.ndim:
                yield " + ".join(f"tw_reach({n}, {stride})" for n, stride in zip(extents, strides)) + " <= INT32_MAX"


def _facts(name: str, size: Size) -> Iterator[str]:
    if size.constant is not None:
        yield f"{name} == {size.constant}"
    elif size.divisor > 1:
        yield f"{name} % {size.divisor} == 0"


# ---- Launches


def _launcher(function: Function, binaries: dict[str, Binary]) -> str:
    names = [slot.name for slots in _arguments(function) for slot in slots]
    lines = [f"if (!({promise})) return CUDA_ERROR_INVALID_VALUE;" for promise in _promises(function)]
    lines.append("const unsigned grid[] = {grid_x, grid_y, grid_z};")
    for name, binary in binaries.items():
        maps = [f"&maps[{number}]" for number in range(len(binary.tensor_maps))]
        passed = [*names, *["grid_x", "grid_y", "grid_z"] * binary.persistent]
        parameters = ", ".join([*(f"&{each}" for each in passed), *maps]) or "NULL"
        launch = f"return tw_launch(&{name}, stream, grid, (void *[]){{{parameters}}});"
        if maps:
            encodings = (_encoding(place, each, names) for place, each in zip(maps, binary.tensor_maps))
            lines += [f"_Alignas(128) CUtensorMap maps[{len(maps)}];", "if (" + " &&\n        ".join(encodings) + ")"]
        lines.append("    " * bool(maps) + launch)
    return f"{_prototype(function)}\n{{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def _encoding(place: str, each: TensorMap, names: Sequence[str]) -> str:
    def spelt(numbers: Sequence[AtLaunch]) -> str:
        return ", ".join(names[n.index] if isinstance(n, Slot) else str(n) for n in numbers) or "0"

    fields = (
        f"{spelt([each.base])}, {tensor_maps.data_type(each.dtype)}, {each.dtype.bytes}, {len(each.box)}, "
        f"{tensor_maps.SWIZZLES[each.swizzle]}, {tensor_maps.L2_PROMOTION}, "
        f"{{{spelt(each.extents)}}}, {{{spelt(each.strides)}}}, {{{spelt(each.box)}}}"
    )
    not_empty = "".join(f"{spelt([extent])} > 0 && " for extent in each.base_extents)
    return f"{not_empty}tw_encode({place}, (tw_tensor){{{fields}}})"


def _description(name: str, binary: Binary) -> str:
    traits = ("threads", "shared_bytes", "cluster", "parts", "persistent", "cooperative")
    fields = ", ".join(f".{trait} = {getattr(binary, trait):d}" for trait in traits)
    return (
        f"static const uint64_t {name}_image[{len(_words(binary))}];\n"
        f'static tw_kernel {name} = {{\n    .image = {name}_image, .symbol = "{binary.symbol}",\n    {fields}}};\n'
    )


def _words(binary: Binary) -> list[int]:
    cubin = binary.cubin
    return [int.from_bytes(cubin[start : start + 8], "little") for start in range(0, len(cubin), 8)]


def _image(name: str, binary: Binary) -> str:
    words = [f"{word:#x}," for word in _words(binary)]
    rows = "".join(f"{''.join(words[start : start + 8])}\n" for start in range(0, len(words), 8))
    return f"static const uint64_t {name}_image[{len(words)}] = {{\n{rows}}};\n"

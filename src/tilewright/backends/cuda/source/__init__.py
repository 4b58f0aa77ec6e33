"""Prints the thread IR as header-free CUDA C++ with inline PTX.

The kernel is `extern "C"` and named by `symbol`. Its parameters are the body's arguments, then
each tensor map by value. All of its shared memory is dynamic.
"""

from tilewright.backends.cuda.source import (
    arithmetic,
    casts,
    control,
    device_maps,
    memory,
    registers,
    simt,
    tensor_cores,
    threads,
)
from tilewright.backends.cuda.source.library import needed_by
from tilewright.backends.cuda.source.syntax import c_type, identifier
from tilewright.backends.cuda.source.vectors import Uniform
from tilewright.backends.cuda.source.writer import Writer
from tilewright.ir.nodes import Values
from tilewright.ir.rules import Rules
from tilewright.thread.kernel import Kernel

__all__ = ["RULES", "emit", "symbol"]

RULES = Rules("the CUDA back end")
for _module in (arithmetic, casts, control, memory, registers, simt, tensor_cores, threads):
    for _cls, _rule in _module.rules.table.items():
        RULES(_cls)(_rule)


def symbol(kernel: Kernel) -> str:
    """The kernel's name in the cubin. Its suffix keeps it from C++'s keywords and CUDA's functions."""
    name = identifier(kernel.name) or "unnamed"
    return name if name.endswith("_kernel") else f"{name}_kernel"


def emit(kernel: Kernel, watchdog: bool = False, directives: bool = True, exported: bool = False) -> str:
    """The kernel's source. With `watchdog`, a wait on an mbarrier that never ends traps.

    `directives` ties each statement to its Python line with `#line`, for profilers. Without them,
    comments quote the Python lines, which reads better.

    An `exported` kernel has its own name as its symbol, and states its shared memory and, from sm_90, its threads.
    It makes its own tensor maps, and is launched on the user's grid even if it is persistent.
    """
    out = Writer(kernel, RULES, watchdog)
    parameters = []
    args = kernel.body.args
    if exported and kernel.persistent:
        args = args[:-3]
        _keep_first_blocks(out, kernel.body.args[-3:])
    for arg in args:
        name = out.fresh(arg.name)
        out.values[arg] = Uniform(arg.dtype, name)
        parameters.append(f"const {c_type(arg.dtype)} {name}")
    shared_bytes = kernel.shared_bytes
    if exported and kernel.tensor_maps:
        device_maps.make_maps(out)
        out.block(kernel.body)
        device_maps.release_maps(out)
        shared_bytes = max(shared_bytes, device_maps.scratch_bytes(kernel))
    else:
        parameters += [f"const __grid_constant__ TensorMap map{n}" for n in range(len(kernel.tensor_maps))]
        out.block(kernel.body)

    attributes = f"__launch_bounds__({kernel.threads}{f', {kernel.min_blocks}' if kernel.min_blocks else ''})"
    if kernel.cluster > 1:
        attributes += f" __cluster_dims__({kernel.cluster}, 1, 1)"
    name, static = symbol(kernel), ""
    if exported:
        name, attributes = kernel.name, _block_size(kernel) if kernel.target.capability >= 90 else attributes
        static = f"    __shared__ __align__(1024) char shared_memory[{max(shared_bytes, 1)}];\n"
    listed = ",".join(f"\n    {parameter}" for parameter in parameters)
    function = f'extern "C" __global__ void {attributes}\n{name}({listed})\n'
    text = "\n\n".join([*out.helpers.values(), f"{function}{{\n{static}{out.render(directives)}}}\n"])
    return f"{simt.foreign_sources(kernel)}{needed_by(text)}\n\n{text}"


def _keep_first_blocks(out: Writer, grid: Values) -> None:
    """As many blocks as are resident at once stay to run the whole grid, and the others end when they start."""
    out.values.update((arg, Uniform(arg.dtype, f"gridDim.{axis}")) for arg, axis in zip(grid, "xyz"))
    resident = f"{registers.special(out, 'nsmid')} * {max(out.kernel.min_blocks, 1)}"
    most = ((1 << 31) - 1) // out.kernel.parts  # that 32 bits can count, as a launcher would have checked
    out.line(f"if ((u64)gridDim.x * gridDim.y * gridDim.z > {most}) __trap();")
    out.line("const u32 place = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);")
    out.line(f"const u32 places = min({resident}, gridDim.x * gridDim.y * gridDim.z);")
    out.line("if (place >= places) return;")
    out.specials |= {"ctaid.x": "place", "nctaid.x": "places"}


def _block_size(kernel: Kernel) -> str:
    """This excludes `__launch_bounds__`, so the cap on registers is worked out here."""
    most = min((1 << 16) // (kernel.threads * max(kernel.min_blocks, 1)) // 8 * 8, 255)
    cap = f" __maxnreg__({most})" if kernel.min_blocks else ""
    return f"__block_size__(({kernel.threads}, 1, 1), (1, 1, 1)){cap}"

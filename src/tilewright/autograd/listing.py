"""A plan as one Python module: its kernels, and the host code that launches them on PyTorch's tensors."""

import textwrap
from collections.abc import Iterator, Sequence

from tilewright.autograd.expressions import tuple_text
from tilewright.autograd.plan import Allocation, Launch, Plan, Stage
from tilewright.autograd.printer import DEFINITIONS
from tilewright.core.dtypes import DType, bool_
from tilewright.runtime.arguments import Binding

_WIDTH = 120


def listing(name: str, plan: Plan, binding: Binding, grid: Sequence[int]) -> str:
    arrays = {each: given for each, given in zip(plan.parameters, binding.arguments) if given.buffers}
    shapes = ", ".join(
        f"{each} {given.buffers[0].dtype}{list(given.buffers[0].shape)}" for each, given in arrays.items()
    )
    fixed = "".join(f", with {each} = {number}" for each, number in plan.assumptions.items())
    summary = textwrap.fill(f"The host code is for the grid {tuple(grid)} and for {shapes}{fixed}.", _WIDTH)
    imports = "import math\n\nimport torch\n\nimport tilewright as ct\n"
    header = f'"""The derived gradient of `{name}`.\n\n{summary}\n"""\n\n{imports}\n{DEFINITIONS}'
    launches = [*plan.measuring.launches, *plan.forward.launches, *plan.backward.launches]
    dtypes = {each: given.buffers[0].dtype for each, given in arrays.items()}
    lists = {each for each, given in arrays.items() if isinstance(given.value, list)}
    like = next(iter(arrays), "")
    device = f"{like}{'[0]' * (like in lists)}.device"
    functions = [_forward(plan, device), _backward(plan, dtypes, lists)]
    return "\n\n".join([header, *(launch.source.text for launch in launches), *map(_function, functions)])


def _function(lines: Iterator[str]) -> str:
    header, *body = lines
    wrap = textwrap.TextWrapper(_WIDTH, "    ", " " * 8, break_long_words=False, break_on_hyphens=False)
    return "\n".join([wrap.fill(header).lstrip(), *map(wrap.fill, body), ""])


def _passed_on(plan: Plan) -> dict[str, str]:
    """What `forward` returns and `backward` takes."""
    used = {name for launch in plan.backward.launches for name in launch.source.parameters}
    return plan.saved | {name: name for name in plan.parameters if name in used and name not in plan.saved}


def _forward(plan: Plan, device: str) -> Iterator[str]:
    names = [
        name if name not in plan.parameters[:at] else f"{name}_again{at}" for at, name in enumerate(plan.parameters)
    ]
    yield f"def forward({', '.join(names)}):"
    yield '"""Runs the kernel, and returns the keywords for `backward`."""'
    yield f"device = {device}"
    if plan.measured:
        yield from _stage(plan.measuring, plan)
        yield f"{tuple_text(plan.measured)} = {plan.measuring.allocations[0].name}.tolist()"
    yield from _stage(plan.forward, plan)
    yield f"return dict({', '.join([*(f'{name}={held}' for name, held in _passed_on(plan).items()), 'device=device'])})"


def _backward(plan: Plan, dtypes: dict[str, DType], lists: set[str]) -> Iterator[str]:
    yield f"def backward({', '.join([*plan.upstream.values(), '*', *_passed_on(plan), 'device'])}):"
    yield '"""From the gradients of the outputs, those of the inputs, by name."""'
    for name, table in plan.tables.items():
        yield f"{name} = torch.tensor({table.tolist()}, dtype=torch.int32, device=device)"
    yield from _stage(plan.backward, plan)
    gradients = []
    for name, parts in plan.gradients.items():
        if parts and name in lists:
            terms = f"zip({', '.join(part.name for part in parts)})"
            gradients.append(f"{name}=[sum(terms).to({dtype_text(dtypes[name])}) for terms in {terms}]")
        elif parts:
            total = " + ".join(part.name + ".sum(0)" * part.is_stacked for part in parts)
            gradients.append(f"{name}={f'({total})' if len(parts) > 1 else total}.to({dtype_text(dtypes[name])})")
    yield f"return dict({', '.join(gradients)})"


def _stage(stage: Stage, plan: Plan) -> Iterator[str]:
    yield from map(allocation_text, stage.allocations)
    for launch in stage.launches:
        yield _launch(launch, plan)


def dtype_text(dtype: DType) -> str:
    return "torch.bool" if dtype is bool_ else f"torch.{dtype}"


def allocation_text(allocation: Allocation) -> str:
    items = []
    for number, shape in enumerate(allocation.shapes):
        options = f"dtype={dtype_text(allocation.dtype)}, device=device"
        if allocation.strides:
            text = (
                f"torch.empty_strided({shape}, {allocation.strides[number]}, {options})"
                + ".zero_()" * allocation.is_zeroed
            )
        else:
            text = f"torch.{'zeros' if allocation.is_zeroed else 'empty'}({tuple_text(shape)}, {options})"
        if allocation.copy_of:
            text += f".copy_({allocation.copy_of}{f'[{number}]' * allocation.is_list})"
        items.append(text)
    return f"{allocation.name} = " + (f"[{', '.join(items)}]" if allocation.is_list else items[0])


def _launch(launch: Launch, plan: Plan) -> str:
    hints = ", ".join(f"{name}={hint}" for name, hint in launch.hints.items() if isinstance(hint, int))
    function = launch.source.name + f".replace_hints({hints})" * bool(hints)
    arguments = tuple_text(plan.constants.get(name, name) for name in launch.source.parameters)
    return f"ct.launch(None, {launch.grid}, {function}, {arguments})"

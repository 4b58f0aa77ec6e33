"""The usual launch as straight-line Python, which costs the host what a Function that is written by hand would.

`nodes` interprets a plan, and so serves any launch. A script serves those with one differentiable output, where nothing
that is written is a view or overlaps another argument. For a norm it reads:

```python
def forward(ctx, args, x, weight, out, eps):
    saved_sum = torch.empty((64,), dtype=torch.float32, device=device)
    ct.launch(None, (64,), norm_forward, (x, weight, out, saved_sum, eps))
    ctx.save_for_backward(x, weight, saved_sum)
    ...
```
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

import tilewright as ct
from tilewright.autograd.expressions import tuple_text
from tilewright.autograd.listing import allocation_text, dtype_text
from tilewright.autograd.plan import Stage
from tilewright.autograd.pytorch.nodes import Wiring, readable
from tilewright.autograd.structure import Names
from tilewright.runtime.kernel import kernel
from tilewright.runtime.pytorch.functions import first_order


class Script:
    def __init__(self, wiring: Wiring, grid: Sequence[int], function: kernel) -> None:
        writer = _Writer(wiring, grid, function)
        exec(_compiled(writer.text()), writer.scope)
        self.forward, self.backward = (writer.scope[name] for name in writer.functions)

    @staticmethod
    def suits(wiring: Wiring) -> bool:
        """For a launch without lists of arrays, and without one array under two names."""
        return len(wiring.results) == 1 and not wiring.plan.measured


class _Scripted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, script: Script, args: Sequence[Any], *values: Any) -> Tensor:
        ctx.script = script
        return script.forward(ctx, args, *values)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        return ctx.script.backward(ctx, gradient)


run = super(torch.autograd.Function, _Scripted).apply  # type: ignore[misc]
"""Takes a script, the launch's arguments and the run-time ones. It skips what `apply` does for `torch.func`."""


@functools.lru_cache(256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<derived launch>", "exec")


class _Writer:
    def __init__(self, wiring: Wiring, grid: Sequence[int], function: kernel) -> None:
        self.wiring, self.plan, self.grid, self.function = wiring, wiring.plan, tuple(grid), function
        plan = self.plan
        allocated = [each.name for stage in (plan.forward, plan.backward) for each in stage.allocations]
        self.names = Names([*plan.parameters, *plan.constants, *plan.tables, *plan.upstream.values(), *allocated])
        self.scope: dict[str, Any] = {"ct": ct, "torch": torch, "device": wiring.device, **plan.constants}
        self.functions = self.names.fresh("forward"), self.names.fresh("backward")
        self.ctx = self.names.fresh("ctx")

    def named(self, wish: str, value: Any) -> str:
        """Makes an object a global of the script."""
        self.scope[name := self.names.fresh(wish)] = value
        return name

    def text(self) -> str:
        return "".join("\n    ".join(lines) + "\n" for lines in (self.forward(), self.backward()))

    def forward(self) -> Iterator[str]:
        plan, ctx, args = self.plan, self.ctx, self.names.fresh("args")
        (output,) = plan.upstream
        yield f"def {self.functions[0]}({', '.join([ctx, args, *plan.parameters])}):"
        yield from self.tables(())  # now, so that a captured backward pass copies nothing from the host
        yield from self.stage(plan.forward)
        if not plan.forward.launches:
            yield f"ct.launch(None, {self.named('grid', self.grid)}, {self.named('kernel', self.function)}, {args})"
        yield f"{ctx}.save_for_backward({', '.join(plan.saved.values())})"
        yield f"{ctx}.numbers = {tuple_text(self.wiring.numbers)}"
        yield f"{ctx}.mark_dirty({output})"
        yield f"return {output}"

    def backward(self) -> Iterator[str]:
        plan, ctx = self.plan, self.ctx
        (gradient,) = plan.upstream.values()
        yield f"def {self.functions[1]}({ctx}, {gradient}):"
        yield f"{tuple_text(plan.saved)} = {ctx}.saved_tensors"
        yield f"{tuple_text(self.wiring.numbers)} = {ctx}.numbers"
        yield f"{gradient} = {self.named('readable', readable)}({gradient}, {self.wiring.has_matmul})"
        yield from self.tables(plan.tables)
        yield from self.stage(plan.backward)
        yield f"return None, None, {', '.join(map(self.gradient, plan.parameters))}"

    def tables(self, wanted: Iterable[str]) -> Iterator[str]:
        if self.plan.tables:
            tables = self.names.fresh("tables")
            yield f"{tables} = {self.named('placed', functools.partial(self.wiring.framework.tables, self.plan))}()"
            yield from (f"{name} = {tables}[{name!r}]" for name in wanted)

    def stage(self, stage: Stage) -> Iterator[str]:
        yield from map(allocation_text, stage.allocations)
        for launch in stage.launches:
            function = self.named("kernel", launch.kernel)
            yield f"ct.launch(None, {launch.grid}, {function}, {tuple_text(launch.source.parameters)})"

    def gradient(self, name: str) -> str:
        slot = next((each for each in self.wiring.inputs if each.name == name), None)
        if slot is None:
            return "None"
        parts = self.plan.gradients[name]
        if not parts:
            return f"torch.zeros({tuple(slot.shape)}, dtype={slot.dtype}, device=device)"
        dtypes = {each.name: dtype_text(each.dtype) for each in self.plan.backward.allocations}
        terms = [part.name + ".sum(0)" * part.is_stacked for part in parts]
        if len(terms) == 1 and dtypes.get(parts[0].name) == str(slot.dtype):
            return terms[0]
        widened = ".float()" * (len(terms) > 1 and slot.dtype.itemsize < 4)
        return f"({' + '.join(term + widened for term in terms)}).to({slot.dtype})"

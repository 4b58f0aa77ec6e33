"""Turns a launch whose tensors and numbers may be symbolic into a call of the operator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tilewright.runtime import arrays
from tilewright.runtime.naming import Arguments
from tilewright.runtime.pytorch.registration import operator, script_operator
from tilewright.runtime.recipes import Operand
from tilewright.runtime.traces import Trace
from tilewright.runtime.tracing import Tuned, substituted

_jit: Any = torch._C  # whose stubs lack some functions of the tracer
_UNKNOWN_SIZE = 2  # an example for a size that depends on data


def record(grid: Any, function: Any, args: Arguments, dependent: bool, is_portable: bool) -> None:
    """A tuned kernel has no grid. A graph that `is_portable` may be saved, and so carries the kernel."""
    tensors = tensors_in(args)
    if len({tensor.device.type == "meta" for tensor in tensors}) > 1:
        raise ValueError("a kernel's arrays must be on one device, but only some of these are meta tensors")
    sizes = [tensor for tensor in tensors if _is_traced_size(tensor)]
    sizes += [tensor for tensor in tensors_in(grid) if not any(tensor is each for each in tensors)]
    operands = _Operands(sizes)
    if isinstance(function, Tuned) and torch._C._is_tracing():
        with hidden_from_jit():  # It runs what it traces, and then checks that a second trace has the same winner.
            function.best(None, substituted(args, torch.Tensor, operands.concrete))
    trace = Trace(operands, grid, function, args, dependent)
    operands.put_first(trace.written, tensors)
    recipe = trace.recipe(operands.place, is_portable)
    read = operands.tensors[len(operands.written) :]
    call = script_operator if torch._C._is_tracing() else operator
    call(operands.written, read, operands.integers, recipe)


class _Operands:
    """PyTorch as a `traces.Framework`, and the operands of one call.

    They are numbered as the operator takes them: the written tensors, the other tensors, and the integers. A recipe
    counts the integers from the end, since tensors may yet be added.
    """

    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)

    def __init__(self, numbers: list[torch.Tensor]) -> None:
        self.numbers = numbers  # the tensors that stand for numbers
        self.written: list[torch.Tensor] = []
        self.tensors: list[torch.Tensor] = []
        self.integers: list[Any] = []
        self.places: dict[int, tuple[Any, Any]] = {}  # by address: a value, and what stands for it

    def example(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return hint_of(value)
        with hidden_from_jit():
            if self._is_number(value):
                return _UNKNOWN_SIZE if arrays.is_abstract(value) else value.item()
            return arrays.example_of(value, number=hint_of)

    def concrete(self, tensor: torch.Tensor) -> Any:
        """A tensor that has data, or the number that it stands for."""
        return tensor.item() if self._is_number(tensor) else tensor

    def pin(self, value: Any) -> None:
        with hidden_from_jit():
            number = value.item() if isinstance(value, torch.Tensor) else _PLAIN[type(value)](value)
        self.places[id(value)] = value, number

    def put_first(self, stored_to: list[Any], tensors: list[torch.Tensor]) -> None:
        """Places the written tensors. A view of something that is written has to see the writes, so it is one too."""
        bases = {id(_base(tensor)) for tensor in stored_to if isinstance(tensor, torch.Tensor)}
        for tensor in tensors:
            if id(_base(tensor)) in bases:
                self.place(tensor)
        self.written = list(self.tensors)

    def place(self, value: Any) -> Any:
        if id(value) not in self.places:
            self.places[id(value)] = value, self._new_operand(value)
        return self.places[id(value)][1]

    def _new_operand(self, value: Any) -> Operand:
        if isinstance(value, torch.SymInt | torch.SymBool):
            is_truth = isinstance(value, torch.SymBool)
            self.integers.insert(0, torch.sym_ite(value, 1, 0) if is_truth else value)
            return Operand(-len(self.integers), "truth" if is_truth else "itself")
        if isinstance(value, torch.SymFloat):
            # The compiler specialises on every float that is not an operand of arithmetic with a tensor.
            self.tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)  # type: ignore[operator]
            return Operand(len(self.tensors) - 1, "item")
        self.tensors.append(value)
        return Operand(len(self.tensors) - 1, "item" if self._is_number(value) else "itself")

    def _is_number(self, value: Any) -> bool:
        return any(value is number for number in self.numbers)


_PLAIN: dict[type, Any] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def hint_of(number: Any) -> Any:
    """What a number was when it was traced, found without making the graph depend on that."""
    if type(number) not in _PLAIN:
        return number
    hint = number.node.hint
    return _PLAIN[type(number)](_UNKNOWN_SIZE if hint is None else hint)


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    substituted(value, torch.Tensor, found.append)
    return found


def _is_traced_size(tensor: torch.Tensor) -> bool:
    """Under `jit.trace` a size, and arithmetic on sizes, is a tensor without axes. The kernel must get a number."""

    def origins(value: Any) -> set[str]:
        node = value.node()
        if node.kind() in ("prim::NumToTensor", "prim::Constant"):
            return {node.kind()}
        inputs = [each for each in node.inputs() if each.type().kind() == "TensorType"]
        return set().union(*map(origins, inputs)) if inputs and not value.type().dim() else {"an array"}

    if not torch._C._is_tracing() or tensor.dim():
        return False
    return origins(_jit._get_value_trace(tensor)) - {"prim::Constant"} == {"prim::NumToTensor"}


@contextmanager
def hidden_from_jit() -> Iterator[None]:
    """Keeps `jit.trace` from recording the reading of sizes, and from giving them as tensors."""
    if (state := torch._C._get_tracing_state()) is None:
        yield
        return
    _jit._set_tracing_state(None)
    try:
        yield
    finally:
        _jit._set_tracing_state(state)

"""The operator `tilewright::launch`, and the test for whether a tracer wants it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from tilewright.runtime import recipes, tracing

_TRACING_MODES = tuple(getattr(torch._C._TorchDispatchModeKey, name) for name in ("PROXY", "FAKE", "FUNCTIONAL"))


def is_tracing() -> bool:
    """Every launch asks this, so the cheapest tests come first. A mode that only watches leaves launches alone."""
    if is_dynamo_compiling():
        return True
    if not (_len_torch_dispatch_stack() or _is_torch_function_mode_enabled()):
        return _is_tracing()
    if _is_tracing() or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES):
        return True
    is_before_dispatch = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    return is_before_dispatch and torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0


def _launch(written: Sequence[Any], read: Sequence[Any], integers: Sequence[int], recipe: str) -> None:
    recipes.find(recipe).launch(None, [*written, *read, *integers])


def _past_autograd(keys: Any, *args: Any) -> None:
    """Autograd does not record a launch."""
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        operator.redispatch(keys & torch._C._after_autograd_keyset, *args)


_library = torch.library.Library("tilewright", "FRAGMENT")
_library.define(
    "launch(Tensor(a!)[] written, Tensor[] read, SymInt[] integers, str recipe) -> ()",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
_library.impl("launch", _launch, "CompositeExplicitAutograd")
_library.impl("launch", _past_autograd, "Autograd", with_keyset=True)
torch.library.register_fake("tilewright::launch", lambda written, read, integers, recipe: None, lib=_library)

# TorchScript does not see a write to the items of a list, and would drop the launch as dead code.
_library.define(
    "launch_in_script(Tensor[] written, Tensor[] read, SymInt[] integers, str recipe) -> ()",
    alias_analysis="CONSERVATIVE",
)
_library.impl("launch_in_script", _launch, "CompositeExplicitAutograd")
_library.impl("launch_in_script", torch.library.fallthrough_kernel, "Autograd")

operator = torch.ops.tilewright.launch.default
script_operator = torch.ops.tilewright.launch_in_script.default
tracing.is_active = is_tracing

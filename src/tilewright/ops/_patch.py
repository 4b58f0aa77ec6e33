"""Putting a Hugging Face model on the library: which models qualify, and how a module gets another forward pass."""

import functools
import inspect
from typing import Any, TypeVar

from torch import nn

from tilewright.ops import _layers
from tilewright.ops._attention import MOST_FEATURES
from tilewright.ops._host import FLOATS
from tilewright.ops._layers import Layer, check_attention_implementation, refusal

Model = TypeVar("Model", bound=nn.Module)

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_LAYERS: dict[str, type[Layer]] = {
    "Attention": _layers.Attention,
    "DecoderLayer": _layers.DecoderLayer,
    "ForCausalLM": _layers.CausalLM,
    "MLP": _layers.MLP,
    "RMSNorm": _layers.Norm,
}
_REPLACEMENTS = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}{suffix}": layer
    for family in _FAMILIES
    for suffix, layer in _LAYERS.items()
} | {"torch.nn.modules.linear.Linear": _layers.Linear}


@functools.cache
def _patched_class(layer: type, own: type) -> type:
    """A subclass of `own` with the forward pass of `layer`.

    It has the same name, and shows the same signature, since transformers saves the one and inspects the other.
    """

    def reduce(module: nn.Module, protocol: int) -> tuple:
        return _new_module, (layer, own), module.__getstate__()

    members: dict[str, Any] = {"__module__": own.__module__, "__doc__": own.__doc__, "__reduce_ex__": reduce}
    if layer is _layers.CausalLM:

        @functools.wraps(own.forward)  # type: ignore[attr-defined]
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return _layers.CausalLM.forward(self, *args, **kwargs)

        members |= {"forward": forward, "argument_names": tuple(inspect.signature(forward).parameters)[1:]}
    return type(own.__name__, (layer, own), members)


def _new_module(layer: type, own: type) -> Any:
    """What copies and pickles of a patched module start from."""
    return object.__new__(_patched_class(layer, own))


def _replacement(module: nn.Module) -> type | None:
    """A subclass gets none, since it may compute something else."""
    kind = type(module)
    return None if isinstance(module, Layer) else _REPLACEMENTS.get(f"{kind.__module__}.{kind.__qualname__}")


def _decoders(model: nn.Module) -> list[Any]:
    """The stacks of layers in a model, such as its `LlamaModel`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: `model` must be a torch.nn.Module, not {type(model).__name__}")
    names = {f"{family}Model" for family in _FAMILIES}
    decoders = [
        module
        for module in model.modules()
        if type(module).__name__ in names and type(module).__module__.startswith("transformers.models.")
    ]
    if not decoders:
        raise refusal(f"{type(model).__name__} is none of transformers' {', '.join(_FAMILIES)}")
    return decoders


def _check_decoder(decoder: Any) -> None:
    config = decoder.config
    check_attention_implementation(config)
    if config.hidden_act not in ("silu", "swish"):
        raise refusal(f"its `hidden_act` is {config.hidden_act!r}, not 'silu'")
    if config.attention_dropout:
        raise refusal(f"its `attention_dropout` is {config.attention_dropout}, and attention here has no dropout")
    if getattr(config, "quantization_config", None) is not None:
        raise refusal("it has a `quantization_config`")
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head > MOST_FEATURES or head % 2:
        raise refusal(f"its `head_dim` is {head}, not an even number up to {MOST_FEATURES}")
    for name, parameter in decoder.named_parameters():
        if parameter.dtype not in FLOATS:
            raise refusal(f"`{name}` is {parameter.dtype}")
        if type(parameter) is not nn.Parameter:
            raise refusal(f"`{name}` is a {type(parameter).__name__}; patch before sharding or quantizing")
    for index, layer in enumerate(decoder.layers):
        for name in "", ".self_attn", ".mlp":
            module = decoder.get_submodule(f"layers.{index}{name}")
            if not isinstance(module, Layer) and _replacement(module) is None:
                raise refusal(f"`layers.{index}{name}` is a {type(module).__name__}; patch before wrapping layers")
        if type(layer.mlp.act_fn).__name__ not in ("SiLU", "SiLUActivation"):
            raise refusal(f"`layers.{index}.mlp.act_fn` is a {type(layer.mlp.act_fn).__name__}, not SiLU")


def patch(model: Model, *, fused_loss: bool = True) -> Model:
    """Puts a Hugging Face Llama, Mistral, Qwen2 or Qwen3 on the library's kernels, in place, and returns it.

    Other models, and the classes of transformers, stay as they are. So do this one's parameters and their names.
    What the library cannot compute raises `NotImplementedError`, which names it, before anything is changed.

    With `fused_loss`, a call with `labels` in training mode never holds all the logits, and gives None for them.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = dict(vocab_size=9, hidden_size=32, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1)
    >>> model = ops.patch(LlamaForCausalLM(LlamaConfig(**sizes)))
    >>> model(torch.tensor([[1, 2, 3]])).logits.shape
    torch.Size([1, 3, 9])
    """
    decoders = _decoders(model)
    for decoder in decoders:
        _check_decoder(decoder)
    chosen = {module for decoder in decoders for module in decoder.modules()}
    for module in model.modules():
        if isinstance(module, _layers.CausalLM) and not fused_loss:
            raise ValueError("patch: the model has been patched with `fused_loss` already")
        if _replacement(module) is _layers.CausalLM:
            chosen |= {module.get_submodule("lm_head"), *([module] if fused_loss else [])}
    plan: dict[nn.Module, type] = {}
    for name, module in model.named_modules():
        if module not in chosen or (layer := _replacement(module)) is None:
            continue
        if "forward" in module.__dict__ and module.forward != type(module).forward.__get__(module):
            raise refusal(f"`{name or 'model'}.forward` has been replaced, by another patch or by a `device_map`")
        plan[module] = _patched_class(layer, module.__class__)  # type: ignore[arg-type]
    for module, patched in plan.items():
        module.__dict__.pop("forward", None)  # transformers 5.0 leaves a layer's own method there after recording it
        module.__class__ = patched
    return model

"""The forward passes that `patch` gives to the modules of a Hugging Face decoder.

Each class goes in front of the module's own, so parameters, their names and all else stay as they were. A layer
fuses its submodules' work only while they are `plain`. Otherwise it calls them, so that hooks, adapters such as
LoRA, and wrappers such as FSDP's all take effect.
"""

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from tilewright.ops._activations import swiglu
from tilewright.ops._attention import Visibility, as_mask, attend
from tilewright.ops._host import check, needs_gradient
from tilewright.ops._loss import linear_cross_entropy
from tilewright.ops._matmul import linear, linear_with_residual
from tilewright.ops._mlp import gated_mlp
from tilewright.ops._norms import pre_norm, rms_norm
from tilewright.ops._projections import can_fuse, rotary_projections
from tilewright.ops._rotary import rotary_embedding
from tilewright.ops._spans import Spans, mask_spans
from tilewright.ops._torch import autocast, autocast_dtype

ATTENTION_IMPLEMENTATIONS = ("sdpa", "eager")  # those whose masks say all that there is to know
_FEW_TOKENS = 16  # up to here, a plain linear layer's split along K gains more than a fused epilogue


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"patch cannot keep this model exact: {what}")


def check_attention_implementation(config: Any) -> None:
    if config._attn_implementation not in ATTENTION_IMPLEMENTATIONS:
        raise refusal(f"its `attn_implementation` is {config._attn_implementation!r}; use 'sdpa'")


def _is_observed(module: nn.Module) -> bool:
    """Whether a call would run anything but the forward pass of the module's class."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks or "forward" in module.__dict__ or torch_module._has_any_global_hook())


def plain(kind: type, *modules: nn.Module) -> bool:
    """Whether calling these modules would run `kind.forward` and nothing else."""
    return all(type(module).__bases__[0] is kind and not _is_observed(module) for module in modules)


def _worth_fusing(x: Tensor) -> bool:
    return x.shape[:-1].numel() > _FEW_TOKENS or needs_gradient(x)


def _last_linear(layer: Any, x: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return layer(x)
    if plain(Linear, layer) and _keeps_type(residual, x):
        return linear_with_residual(x, layer.weight, layer.bias, residual)
    return residual + layer(x)


def _keeps_type(residual: Tensor, x: Tensor) -> bool:
    """Whether adding a linear function of x leaves the residual's type as it is."""
    return residual.dtype in (torch.float32, autocast_dtype(x) or x.dtype)


class Layer:
    """What the patched classes have in common. Their attributes are those of the module's own class."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Linear(Layer):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Norm(Layer):
    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.to(torch.promote_types(hidden_states.dtype, self.weight.dtype))
        weight = self.weight if self.weight.dtype == torch.float32 else self.weight.to(x.dtype)
        return rms_norm(x, weight.shape, weight, self.variance_epsilon)


class MLP(Layer):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        gate, up, down = layers = self.gate_proj, self.up_proj, self.down_proj
        fusable = self.is_fusable() and (residual is None or _keeps_type(residual, x))
        if fusable and _worth_fusing(x):
            return gated_mlp(x, *(layer.weight for layer in layers), residual=residual)
        if _is_observed(self.act_fn):
            return _last_linear(down, self.act_fn(gate(x)) * up(x), residual)
        return _last_linear(down, swiglu(gate(x), up(x)), residual)

    def is_fusable(self) -> bool:
        layers = self.gate_proj, self.up_proj, self.down_proj
        return plain(Linear, *layers) and not _is_observed(self.act_fn) and all(layer.bias is None for layer in layers)


class _KnownSpans(NamedTuple):
    spans: Spans | None
    version: int | None  # of the mask, which under inference mode has none
    layer: int  # the last that used them


_KNOWN_SPANS: dict[int, _KnownSpans] = {}  # by the identity of a mask, for as long as that lives


def _spans(mask: Tensor, layer: int) -> Spans | None:
    """All layers get the same mask, so its spans are found once, unless it may have been written to since."""
    known, version = _KNOWN_SPANS.get(id(mask)), None if mask.is_inference() else mask._version
    if known is None:
        weakref.finalize(mask, _KNOWN_SPANS.pop, id(mask), None)
    if known is not None and (layer > known.layer if version is None else version == known.version):
        spans = known.spans
    else:
        spans = mask_spans(mask[:1, 0] if mask.stride(0) == 0 else mask[:, 0])
    _KNOWN_SPANS[id(mask)] = _KnownSpans(spans, version, layer)
    return spans


def _visibility(mask: Tensor, q: Tensor, k: Tensor, layer: int) -> Visibility:
    """The model's mask as spans if it has that form, and if the host can wait to find that out."""
    scores = (*q.shape[:3], k.shape[2])
    mask = mask if mask.shape[-1] == k.shape[2] else mask[..., : k.shape[2]]
    dense = Visibility(mask=as_mask(mask, scores))
    skips_tiles = mask.dtype == torch.bool and mask.shape[1:] == (1, *scores[2:]) and q.shape[2] > _FEW_TOKENS
    if not skips_tiles or torch.compiler.is_compiling() or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return dense
    spans = _spans(mask, layer)
    return Visibility(spans=spans) if spans else dense


class Attention(Layer):
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        *,
        residual: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        cache = kwargs.get("cache", past_key_values)  # later versions of transformers renamed it
        self.check_call(cache, kwargs)
        q, k, v = self.queries_keys_values(hidden_states, *position_embeddings)
        if cache is not None:
            place = ({"cache_position": kwargs["cache_position"]},) if "cache_position" in kwargs else ()
            k, v = cache.update(k, v, self.layer_idx, *place)
        q, k, v = autocast(q, k, v)
        check("attention", query=q, key=k, value=v)
        if attention_mask is None:
            sees = Visibility(causal=q.shape[2] > 1 and self.implies_causality(kwargs.get("is_causal")))
        else:
            sees = _visibility(attention_mask, q, k, self.layer_idx)
        heads = attend(q, k, v, sees, self.scaling, by_position=True)
        return _last_linear(self.o_proj, heads.transpose(1, 2).flatten(2), residual), None

    def implies_causality(self, asked: bool | None) -> bool:
        """What the lack of a mask means. Eager attention is causal only by its mask."""
        return self.config._attn_implementation == "sdpa" and (self.is_causal if asked is None else asked)

    def check_call(self, cache: Any, options: dict[str, Any]) -> None:
        check_attention_implementation(self.config)
        if options.get("output_attentions", self.config.output_attentions):
            raise refusal("`output_attentions` asks for the weights of attention, which are never stored")
        if self.training and self.attention_dropout:
            raise refusal(f"its `attention_dropout` is {self.attention_dropout}, and attention here has no dropout")
        if type(cache).__name__ == "PagedAttentionCache":
            raise refusal("continuous batching's `PagedAttentionCache` needs its own attention")

    def is_fusable(self) -> bool:
        return plain(Linear, self.q_proj, self.k_proj, self.v_proj)

    def queries_keys_values(self, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        """Each as `[batch, head, position, feature]`. The second half of the angles repeats the first."""
        layers = self.q_proj, self.k_proj, self.v_proj
        cos, sin = cos[..., : self.head_dim // 2], sin[..., : self.head_dim // 2]
        has_norms = hasattr(self, "q_norm")
        if self.is_fusable() and not has_norms and can_fuse(self.head_dim) and _worth_fusing(x):
            weights, biases = zip(*((layer.weight, layer.bias) for layer in layers))
            return rotary_projections(x, weights, biases, cos, sin)
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)) for layer in layers)
        if has_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        return [*(rotary_embedding(each.transpose(1, 2), cos, sin) for each in (q, k)), v.transpose(1, 2)]


def _enter_block(norm: Any, block: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """A plain residual block's input, and its residual."""
    if not plain(Norm, norm) or norm.weight.dtype != x.dtype:
        return norm(x), x
    # If only linear layers will see the result, it may as well have the type that autocast would convert it to.
    dtype = autocast_dtype(x) if block.is_fusable() else None
    return pre_norm(x, norm.weight, norm.variance_epsilon, dtype or x.dtype)


class DecoderLayer(Layer):
    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, position_ids: Any = None, **kwargs: Any
    ) -> Tensor:
        x, attention, mlp = hidden_states, self.self_attn, self.mlp
        kwargs |= {"attention_mask": attention_mask, "position_ids": position_ids}
        if plain(Attention, attention):
            normal, residual = _enter_block(self.input_layernorm, attention, x)
            x = attention(normal, residual=residual, **kwargs)[0]
        else:
            x = x + attention(hidden_states=self.input_layernorm(x), **kwargs)[0]
        if plain(MLP, mlp):
            return mlp(*_enter_block(self.post_attention_layernorm, mlp, x))
        return x + mlp(self.post_attention_layernorm(x))


class CausalLM(Layer):
    """In training, the loss comes straight from the last hidden states, and there are no logits."""

    argument_names: tuple[str, ...]  # of the model's own forward pass, which differ between versions of transformers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        from transformers.loss.loss_utils import ForCausalLMLoss
        from transformers.modeling_outputs import CausalLMOutputWithPast

        own_forward = super().forward  # type: ignore[misc]
        if not (self.training and plain(Linear, self.lm_head) and self.loss_function is ForCausalLMLoss):
            return own_forward(*args, **kwargs)
        options = dict(zip(self.argument_names, args), **kwargs)
        labels, kept = options.pop("labels", None), options.pop("logits_to_keep", 0)
        if labels is None or isinstance(kept, Tensor) or kept:
            return own_forward(*args, **kwargs)

        wants_dict = options.pop("return_dict", None)
        outputs = dict(self.model(**options, return_dict=True))
        loss = self.fused_loss(outputs.pop("last_hidden_state"), labels, options)
        if self.config.return_dict if wants_dict is None else wants_dict:
            return CausalLMOutputWithPast(loss=loss, **outputs)
        return loss, None, *outputs.values()

    def fused_loss(self, hidden: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
        """Takes the options that the model's own loss does."""
        ignored, count = options.get("ignore_index", -100), options.get("num_items_in_batch")
        targets = options.get("shift_labels")
        if targets is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
        loss = linear_cross_entropy(
            hidden.flatten(0, -2),
            self.lm_head.weight,
            targets.flatten().to(hidden.device),
            self.lm_head.bias,
            ignore_index=ignored,
            reduction="mean" if count is None else "sum",
        )
        if count is None:
            return loss
        return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)

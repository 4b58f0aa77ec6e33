"""Patched models beside the models as transformers has them. All have the same sizes, and so share their kernels."""

import copy
import inspect
import pickle
import re

import pytest
import torch
from ops.reference import BF16, F32, assert_close
from sampling import sample

import tilewright as ct
from tilewright import ops

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "eos_token_id": None,
}
MODELS = {
    "Llama": {"tie_word_embeddings": True},
    "Mistral": {"sliding_window": 9},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "Qwen3": {},
}


def build(family="Llama", **options):
    config = getattr(transformers, f"{family}Config")(**SIZES | MODELS[family] | options)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # they start as all ones or all zeros, which would hide a fault
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def twins(device="cpu", *args, **options):
    stock = build(*args, **options).to(device)
    return ops.patch(copy.deepcopy(stock)), stock


def batch(device="cpu", padded=True):
    """Padded on the left, on the right, and not at all."""
    ids, mask = torch.randint(1, 96, (4, 32), device=device), torch.ones(4, 32, dtype=torch.int64, device=device)
    if padded:
        mask[0, :5] = mask[1, 20:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def assert_same_gradients(ours, stock, tolerance=1e-4):
    for (name, actual), (same_name, expected) in zip(ours.named_parameters(), stock.named_parameters(), strict=True):
        assert name == same_name and (actual.grad is None) == (expected.grad is None)
        if expected.grad is not None:
            assert (actual.grad - expected.grad).norm() <= tolerance * expected.grad.norm(), name


def assert_same_training(ours, stock, inputs):
    actual, expected = ours(**inputs).loss, stock(**inputs).loss
    assert_close(actual, expected.detach())
    actual.backward()
    expected.backward()
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("padded", sample([True, False], 2))
def test_loss_and_gradients(device, family, padded):
    assert_same_training(*twins(device, family), batch(device, padded))


def test_eager_masks_and_biases(device):
    models = twins(device, attn_implementation="eager", attention_bias=True, mlp_bias=True)
    assert_same_training(*models, batch(device))


def test_packed_documents_and_the_trainer_s_count_of_tokens():
    positions = torch.cat([torch.arange(length) for length in (7, 20, 5)]).expand(4, -1)
    options = {"attention_mask": None, "position_ids": positions, "use_cache": False, "num_items_in_batch": 500}
    assert_same_training(*twins(), batch(padded=False) | options)


def test_a_mask_with_holes():
    inputs = batch()
    inputs["attention_mask"][2, 10:13] = 0
    assert_same_training(*twins(), inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_changed_in_place_between_calls(mode):
    (ours, stock), ids = twins(), batch()["input_ids"]
    with mode():
        mask = torch.ones(4, 1, 32, 32, dtype=torch.bool).tril()
        for start in 0, 10:
            mask[:, :, start:, :start] = False
            assert_close(ours(ids, attention_mask=mask).logits, stock(ids, attention_mask=mask).logits)


@pytest.mark.parametrize("family, cache", [("Llama", "dynamic"), ("Llama", "static"), ("Mistral", "dynamic")])
def test_greedy_text(device, family, cache):
    inputs = batch(device)
    inputs["attention_mask"][1] = 1
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    actual, expected = (
        model.eval().generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)
        for model in twins(device, family)
    )
    assert torch.equal(actual, expected) and len(expected[:, 32:].unique()) > 4


def test_autocast(device):
    (ours, stock), inputs = twins(device), batch(device)
    with torch.autocast(device, BF16):
        actual = ours(**inputs).loss
    expected = stock(**inputs).loss
    assert actual.dtype == F32 and 0 < abs(actual - expected) < 0.02
    (actual + expected).backward()
    assert_same_gradients(ours, stock, 0.06)


def test_checkpointing_hooks_and_frozen_weights():
    models, calls = twins(), []
    for model in models:
        model.gradient_checkpointing_enable()
        first, second = model.model.layers
        first.self_attn.v_proj.register_forward_hook(lambda module, inputs, out: 2 * out)
        first.mlp.register_forward_hook(lambda module, inputs, out: out / 2)
        second.mlp.up_proj.register_forward_hook(lambda module, inputs, out: out + 1)
        second.self_attn.k_proj.requires_grad_(False)
        second.post_attention_layernorm.register_forward_pre_hook(lambda module, _: calls.append(module))
    assert_same_training(*models, batch())
    assert calls.count(calls[0]) == 2  # once more in the backward pass


def test_logits_are_left_out_only_by_the_fused_loss():
    (ours, stock), inputs = twins(), batch()
    expected = stock(**inputs, output_hidden_states=True)
    actual = ours(**inputs, output_hidden_states=True)
    assert actual.logits is None
    assert_close(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states).detach())
    assert_close(ours.eval()(**inputs).logits, expected.logits.detach())
    layer = stock.model.layers[0]
    layer.forward = layer.forward  # as transformers 5.0 leaves it
    assert_close(ops.patch(stock, fused_loss=False)(**inputs).logits, expected.logits.detach())
    assert layer.forward.__func__ is type(ours.model.layers[0]).forward


def test_only_this_model_changes_and_copies_stay_patched(monkeypatch, tmp_path):
    (ours, stock), inputs, launches, launch = twins(), batch(), [], ct.launch
    monkeypatch.setattr(ct, "launch", lambda *args: launches.append(launch(*args)))
    stock(**inputs)
    assert not launches
    for model in ops.patch(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        launches.clear()
        assert model(**inputs).logits is None and len(launches) > 20
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(stock) and loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)


def with_own_forward(model):
    model.model.norm.forward = lambda x: x
    return model


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: build(hidden_act="gelu"), "`hidden_act` is 'gelu'"),
        (lambda: build(attention_dropout=0.1), "`attention_dropout` is 0.1"),
        (lambda: build(attn_implementation="flex_attention"), "`attn_implementation` is 'flex_attention'"),
        (lambda: build(head_dim=512), "`head_dim` is 512"),
        (lambda: build().double(), "`embed_tokens.weight` is torch.float64"),
        (lambda: with_own_forward(build()), "`model.norm.forward` has been replaced"),
        (lambda: torch.nn.Linear(2, 2), "Linear is none of transformers' Llama"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(make, message):
    model = make()
    classes = [type(module) for module in model.modules()]
    with pytest.raises(NotImplementedError, match=re.escape(message)):
        ops.patch(model)
    assert classes == [type(module) for module in model.modules()]


def test_the_weights_of_attention_are_refused():
    with pytest.raises(NotImplementedError, match="output_attentions"):
        ops.patch(build(attn_implementation="eager"))(**batch(), output_attentions=True)

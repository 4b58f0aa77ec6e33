import pytest
import torch

from examples import gpt2

transformers = pytest.importorskip("transformers")

NAME = "distilbert/distilgpt2"


def greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "max_new_tokens": count, "pad_token_id": 0, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()


def test_distilgpt2_has_the_logits_and_the_text_of_transformers():
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    ours, tokenizer = gpt2.load(NAME, "cpu", torch.float32)
    prompt = tokenizer.encode("A compiler is a program that").ids
    torch.testing.assert_close(ours.logits(prompt), theirs(torch.tensor([prompt])).logits[0], rtol=1e-5, atol=1e-4)
    assert ours.generate(prompt, 16) == greedy(theirs, prompt, 16)
    with pytest.raises(ValueError, match="from 1 to 1024 tokens, not 2006"):
        ours.generate(prompt, 2000)


@pytest.mark.gpu
def test_a_cuda_graph_generates_what_transformers_does():
    config = transformers.GPT2Config(n_layer=2, n_embd=192, n_head=3, initializer_range=0.2)
    theirs = transformers.GPT2LMHeadModel(config).cuda().eval()
    ours = gpt2.GPT2(config.to_dict(), theirs.state_dict(), "cuda", torch.float32)
    expected = greedy(theirs, [5, 6, 7], 12)
    assert len(set(expected)) > 6
    assert ours.generate([5, 6, 7], 12) == ours.generate([5, 6, 7], 12, graph=False) == expected

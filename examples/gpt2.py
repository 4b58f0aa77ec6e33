"""Greedy text generation by GPT-2, with every layer on Tilewright's kernels.

python examples/gpt2.py "The meaning of life is"    # needs huggingface_hub, safetensors and tokenizers
python examples/gpt2.py --benchmark                 # needs transformers; downloads nothing
"""

import argparse
import json
import time
from pathlib import Path

import torch

import tilewright as ct
from tilewright import ops

Int = ct.Constant[int]
WIDTH = 256  # of the tiles that cover a token's features
FEATURES = 64  # of a head, in every size of GPT-2


@ct.kernel
def embed(tokens, positions, words, places, out):
    row, j = ct.bid(0), ct.bid(1)
    word = ct.load(words, (ct.load(tokens, row, ()), j), (1, WIDTH))
    place = ct.load(places, (ct.load(positions, row, ()), j), (1, WIDTH))
    ct.store(out, (row, j), word + place)


@ct.kernel
def accumulate(x, update):
    at = ct.bid(0), ct.bid(1)
    ct.store(x, at, ct.load(x, at, (1, WIDTH)) + ct.load(update, at, (1, WIDTH)))


@ct.kernel
def split_heads(qkv, positions, queries, keys, values):
    """Deals a token's projection out to `[1, head, position, feature]`. Keys and values stay for later steps."""
    row, head, heads = ct.bid(0), ct.bid(1), ct.num_blocks(1)
    position = ct.load(positions, row, ())
    for part, (array, at) in ct.static_iter(enumerate(((queries, row), (keys, position), (values, position)))):
        tile = ct.load(qkv, (row, part * heads + head), (1, FEATURES))
        ct.store(array, (0, head, at, 0), tile.reshape((1, 1, 1, FEATURES)))


@ct.kernel
def choose(logits, text, position, token, TILE: Int):
    """Appends the likeliest token to the text, and makes it the next step's input."""
    best, chosen = ct.float32(-float("inf")), 0
    for j in range(ct.num_tiles(logits, 0, TILE)):
        scores = ct.load(logits, j, TILE, padding_mode=ct.PaddingMode.NEG_INF).astype(ct.float32)
        if ct.max(scores) > best:
            best, chosen = ct.max(scores), j * TILE + ct.argmax(scores)
    following = ct.load(position, 0, ()) + 1
    ct.store(text, following, chosen)
    ct.store(position, 0, following)
    ct.store(token, 0, chosen)


class GPT2:
    """`config` and `weights` are as Hugging Face publishes them."""

    def __init__(self, config, weights, device, dtype):
        is_gpt2 = config.get("model_type") == "gpt2" and config["activation_function"] == "gelu_new"
        if not is_gpt2 or config["n_embd"] != config["n_head"] * FEATURES:
            raise ValueError(f"this is not a GPT-2 model with heads of {FEATURES} features")
        self.config, self.device, self.dtype = config, torch.device(device), dtype
        # A copy, since tensors that are mapped from a file may not be aligned.
        self.weights = {
            name.removeprefix("transformer."): w.to(device, dtype, copy=True) for name, w in weights.items()
        }

    def new_cache(self, length):
        """Room for each layer's keys and values."""
        if not 0 < length <= self.config["n_positions"]:
            raise ValueError(f"the model takes from 1 to {self.config['n_positions']} tokens, not {length}")
        shape = self.config["n_layer"], 2, 1, self.config["n_head"], length, FEATURES
        return [tuple(pair) for pair in torch.zeros(shape, device=self.device, dtype=self.dtype)]

    def norm(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return ops.layer_norm(x, weight.shape, weight, bias, self.config["layer_norm_epsilon"])

    def dense(self, name, x, activation=None):
        return ops.matmul(x, self.weights[f"{name}.weight"], bias=self.weights[f"{name}.bias"], activation=activation)

    def features(self, tokens, positions, cache):
        """What the last layer makes of new tokens. Each sees the cache up to its own position."""
        count, width, heads = len(tokens), self.config["n_embd"], self.config["n_head"]
        words, grid = self.weights["wte.weight"], (count, ct.cdiv(width, WIDTH))
        x, queries = words.new_empty(count, width), words.new_empty(1, heads, count, FEATURES)
        visible = torch.arange(cache[0][0].shape[2], device=self.device) <= positions[:, None]
        ct.launch(None, grid, embed, (tokens, positions, words, self.weights["wpe.weight"], x))
        for layer, (keys, values) in enumerate(cache):
            qkv = self.dense(f"h.{layer}.attn.c_attn", self.norm(f"h.{layer}.ln_1", x))
            ct.launch(None, (count, heads), split_heads, (qkv, positions, queries, keys, values))
            seen = ops.scaled_dot_product_attention(queries, keys, values, visible)
            seen = seen.transpose(1, 2).reshape(count, width)
            ct.launch(None, grid, accumulate, (x, self.dense(f"h.{layer}.attn.c_proj", seen)))
            hidden = self.dense(f"h.{layer}.mlp.c_fc", self.norm(f"h.{layer}.ln_2", x), "gelu_tanh")
            ct.launch(None, grid, accumulate, (x, self.dense(f"h.{layer}.mlp.c_proj", hidden)))
        return self.norm("ln_f", x)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def logits(self, tokens):
        """For each token, the scores of those that may follow it."""
        x = self.features(self.integers(tokens), self.integers(range(len(tokens))), self.new_cache(len(tokens)))
        return ops.linear(x, self.weights["wte.weight"])

    def generate(self, prompt, count, graph=True):
        """The prompt and `count` more tokens. The steps have equal shapes, so a GPU replays them as one CUDA graph."""
        cache, text = self.new_cache(len(prompt) + count), self.integers(prompt + [0] * count)
        token, position = self.integers(prompt[-1:]), self.integers([len(prompt) - 1])

        def step(tokens=token, positions=position):
            logits = ops.linear(self.features(tokens, positions, cache)[-1], self.weights["wte.weight"])
            ct.launch(None, (1,), choose, (logits, text, position, token, 8192))

        advance = step
        for done in range(count):
            if done == 0:
                step(self.integers(prompt), self.integers(range(len(prompt))))
                continue
            if done == 2 and graph and self.device.type == "cuda":  # by now every kernel is compiled
                with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
                    step()
                advance = recording.replay
            advance()
        return text.tolist()


def load(name, device, dtype):
    """The model and its tokenizer, from a folder or from Hugging Face."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from tokenizers import Tokenizer

    def fetch(file):
        return str(Path(name, file)) if Path(name).is_dir() else hf_hub_download(name, file)

    config = json.loads(Path(fetch("config.json")).read_text())
    model = GPT2(config, load_file(fetch("model.safetensors")), device, dtype)
    return model, Tokenizer.from_file(fetch("tokenizer.json"))


def benchmark(device, dtype, count):
    """Times distilgpt2's architecture, with random weights, beside `transformers`."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    with torch.device(device):
        theirs = GPT2LMHeadModel(GPT2Config(n_layer=6)).to(dtype).eval()
    ours, prompt = GPT2(theirs.config.to_dict(), theirs.state_dict(), device, dtype), list(range(100, 132))
    ids = torch.tensor([prompt], device=device)
    with torch.no_grad():
        expected = theirs(ids).logits[0].float()
    print(f"the logits differ by {(ours.logits(prompt) - expected).norm() / expected.norm():.1e} of their norm")

    options = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    entrants = {
        "transformers, eager": lambda: theirs.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist(),
        "Tilewright, eager": lambda: ours.generate(prompt, count, graph=False),
    }
    if ours.device.type == "cuda":
        entrants["Tilewright, CUDA graph"] = lambda: ours.generate(prompt, count)
    for name, generate in entrants.items():
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            generate()
            seconds.append(time.perf_counter() - start)
        print(f"{name:24}{count / min(seconds):8.0f} tokens/s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The meaning of life is")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--benchmark", action="store_true", help="time random weights beside transformers")
    options = parser.parse_args()
    if not options.prompt or options.tokens < 1:
        parser.error("the prompt cannot be empty, and --tokens must be at least 1")
    dtype = torch.float32 if options.device == "cpu" else torch.float16
    if options.benchmark:
        benchmark(options.device, dtype, options.tokens)
    else:
        model, tokenizer = load(options.model, options.device, dtype)
        print(tokenizer.decode(model.generate(tokenizer.encode(options.prompt).ids, options.tokens)))


if __name__ == "__main__":
    main()

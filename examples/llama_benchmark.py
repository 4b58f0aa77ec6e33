"""Times a forward and backward pass of Llama 3.2 1B's architecture, patched and under torch.compile.

    python examples/llama_benchmark.py [--batch 4] [--length 4096] [--profile] [tilewright] [compile] [eager]

The weights are random and in bfloat16, so nothing is downloaded. It needs a GPU, and transformers.
"""

import argparse
import gc
import itertools
import statistics

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tilewright import ops

LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def compiled(model):
    """Compiles each layer and the loss, which is as fast as compiling the whole, and takes far less time."""
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)
    return model


VARIANTS = {"tilewright": ops.patch, "compile": compiled, "eager": lambda model: model}


def build(**changes):
    """Every call gives the same weights."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = LlamaConfig(**LLAMA_3_2_1B | changes, use_cache=False)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def step(model, ids):
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss.detach()


def measure(model, ids, steps):
    """The median milliseconds of steps that run back to back, and their peak memory in GiB."""
    for _ in range(3):  # to compile, and to bring the card to its working clock
        step(model, ids)
    torch.cuda.reset_peak_memory_stats()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
    marks[0].record()
    for mark in marks[1:]:
        step(model, ids)
        mark.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(stop) for start, stop in itertools.pairwise(marks)]
    return statistics.median(times), torch.cuda.max_memory_allocated() / 2**30


def print_profile(model, ids):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(model, ids)
        torch.cuda.synchronize()
    for kernel in sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)[:20]:
        print(f"  {kernel.device_time_total / 1000:8.2f} ms {kernel.count:5} x  {kernel.key[:80]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("variants", nargs="*", metavar="variant", help=f"any of {', '.join(VARIANTS)}; by default all")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take the most time")
    args = parser.parse_args()
    if unknown := set(args.variants) - set(VARIANTS):
        parser.error(f"there is no variant {unknown.pop()!r}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    torch.manual_seed(0)
    ids = torch.randint(LLAMA_3_2_1B["vocab_size"], (args.batch, args.length), device="cuda")
    for name in args.variants or VARIANTS:
        model = VARIANTS[name](build())
        milliseconds, gibibytes = measure(model, ids, args.steps)
        loss = step(model, ids)
        norm = torch.stack([parameter.grad.float().norm() for parameter in model.parameters()]).norm()
        print(f"{name:10} {milliseconds:6.1f} ms {gibibytes:5.1f} GiB   loss {loss:.4f}, gradient's norm {norm:.4f}")
        if args.profile:
            print_profile(model, ids)
        del model
        gc.collect()


if __name__ == "__main__":
    main()

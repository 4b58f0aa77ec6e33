"""Fine-tunes a small public language model, with its layers on Tilewright's kernels.

    python examples/finetune.py
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune.py --parallel ddp
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune.py --parallel fsdp

It uses the GPUs if there are any, and else the CPU. The model learns the lines of a text file, by default a few facts
that it cannot know, and then completes the first half of the first line. It needs transformers.
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilewright import ops

FACTS = [
    "The sides of a tile are constants.",
    "A kernel runs once for each block of its grid.",
    "Tiles never change.",
    "A block loads tiles, computes on them, and stores the results.",
]


def encode(tokenizer, lines, device):
    """A padded batch, in which the padding has no loss."""
    batch = tokenizer([line + tokenizer.eos_token for line in lines], padding=True, return_tensors="pt").to(device)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": labels}


def distribute(model, parallel, device):
    """The module to call in training. Patch a model first, and distribute it afterwards."""
    if parallel == "ddp":
        return DistributedDataParallel(model)
    if parallel == "fsdp":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    return model


def train(model, batches, learning_rate, rank=0, ranks=1):
    """Takes a step for each batch, of which this rank computes every `ranks`-th row. Yields the losses."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    model.train()
    for batch in batches:
        # Ranks average their gradients. Dividing by the mean count makes each token of the batch weigh the same.
        tokens = (batch["labels"][:, 1:] != -100).sum() / ranks
        share = {name: rows[rank::ranks] for name, rows in batch.items()}
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            loss = model(**share, num_items_in_batch=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach() / ranks
        if ranks > 1:
            dist.all_reduce(loss)
        yield loss.item()


def complete_half(model, tokenizer, line, device):
    ids = tokenizer(line, return_tensors="pt")["input_ids"].to(device)
    prompt = ids[:, : (ids.shape[1] + 1) // 2]
    options = {"max_length": ids.shape[1] + 1, "do_sample": False}
    ids = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return tokenizer.decode(ids[0], skip_special_tokens=True)


def parse_arguments(ranks):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a file with one example on each line")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=4, help="lines in a step, over all ranks")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp" if ranks > 1 else None)
    args = parser.parse_args()
    args.lines = [line for line in args.text.read_text().splitlines() if line.strip()] if args.text else FACTS
    if not args.lines:
        parser.error(f"{args.text} has no text")
    if args.parallel and "RANK" not in os.environ:
        parser.error("--parallel needs torchrun")
    if args.batch < ranks:
        parser.error(f"--batch must give a line to each of the {ranks} ranks")
    return args


def main():
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    args, device = parse_arguments(ranks), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if args.parallel:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = ops.patch(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device))
    lines = itertools.cycle(args.lines)
    batches = (encode(tokenizer, list(itertools.islice(lines, args.batch)), device) for _ in range(args.steps))
    losses = train(distribute(model, args.parallel, device), batches, args.learning_rate, rank, ranks)
    for step, loss in enumerate(losses, 1):
        if rank == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)

    text = complete_half(model, tokenizer, args.lines[0], device)  # on every rank, since each may hold a shard
    if rank == 0:
        print(text)
    if args.parallel:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Makes small calls all over tilegym, and compares every launch on a back end with the interpreter.

tilegym_sweep.py --backend cuda [PREFIX ...]
tilegym_sweep.py --backend sim --explain liger    no GPU; also compiles for sm_90 and prints the reports
"""

import argparse
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from tilegym_session import Session

import tilewright as ct

TOLERANCE = 2e-2  # on norm(result - expected) / norm(expected)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value.detach()
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of its whole storage. Writing to them does not disturb autograd."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative, and infinite if they are not finite in the same places. For integers, the share that differs."""
    if not expected.is_floating_point():
        return (actual != expected).sum().item() / max(expected.numel(), 1)
    actual, expected = actual.double(), expected.double()
    finite = expected.isfinite()
    if not torch.equal(actual.isfinite(), finite):
        return float("inf")
    return ((actual - expected)[finite].norm() / expected[finite].norm().clamp(min=1e-30)).item()


class Twice:
    """Takes the place of `ct.launch`."""

    def __init__(self, backend: str, explain: bool) -> None:
        self.launch, self.backend, self.explain = ct.launch, backend, explain
        self.kernels: set[Any] = set()

    def __call__(self, stream: Any, grid: Any, kernel: Any, args: Any) -> None:
        tensors = list(tensors_in(args))
        before = [raw(tensor).clone() for tensor in tensors]
        with ct.backend("interp"):
            self.launch(stream, grid, kernel, args)
        expected = [tensor.clone() for tensor in tensors]
        for tensor, saved in zip(tensors, before):
            raw(tensor).copy_(saved)
        with ct.backend(self.backend):
            self.launch(stream, grid, kernel, args)
        if self.explain:
            print(ct.explain(kernel, args, gpu_code="sm_90"))
        self.kernels.add(kernel.__wrapped__)
        for number, pair in enumerate(zip(tensors, expected)):
            if not (error := difference(*pair)) <= TOLERANCE:
                raise ArithmeticError(f"array {number} of {kernel.__name__} is off by {error:.2g}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calls", nargs="*", metavar="PREFIX")
    parser.add_argument("--backend", choices=("cuda", "sim", "cpu"), required=True)
    parser.add_argument("--explain", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    session = Session("tilewright", None if options.backend == "cuda" else "run", candidates=1)
    session.rehearses = False
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors, so that they can be compared
    ct.launch = twice = Twice(options.backend, options.explain)
    from tilegym_calls import CALLS

    names, failed = [name for name in CALLS if name.startswith(tuple(options.calls) or "")], 0
    for name in names:
        torch.manual_seed(0)
        started, outcome = time.monotonic(), "agrees"
        try:
            CALLS[name]()
        except Exception as error:
            failed += 1
            outcome = traceback.format_exc() if options.verbose else f"{type(error).__name__}: {str(error)[:400]}"
        print(f"{name:30}{time.monotonic() - started:5.1f} s  {outcome}", flush=True)
    print(f"{len(names) - failed} of {len(names)} calls agree; {len(twice.kernels)} kernels ran")
    return bool(failed or not names)


if __name__ == "__main__":
    sys.exit(main())

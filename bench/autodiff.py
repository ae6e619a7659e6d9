"""Times a forward and backward pass in gradpool's autodiff and in PyTorch, each on one thread.

The two take turns on one core, so that whatever else the machine does slows both alike. They get
the same numbers, and must find the same gradients.

  mlp    the demo's 784-256-128-100-10 network and its cross-entropy, on a batch of 128
  chain  1,000 ops on 4 floats: y = tanh(y * scale), 500 times
"""

import argparse
import itertools
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

BATCH = 128
WIDTHS = (784, 256, 128, 100, 10)
CHAIN_LINKS = 500


@dataclass
class Workload:
    name: str
    weights: list[torch.Tensor]
    loss: Callable[[], torch.Tensor]
    repeats: int  # In one turn.
    goal: float  # For gradpool's time divided by PyTorch's.


def pattern(*shape: int, scale: float) -> torch.Tensor:
    i = torch.arange(math.prod(shape))
    return (scale * ((i * i % 10007).double() / 5003 - 1)).float().reshape(shape)


def mlp() -> Workload:
    # Each kernel is laid out as torch.nn.Linear has it.
    layers = [
        (pattern(inputs, outputs, scale=0.1).T.contiguous(), pattern(outputs, scale=0.1))
        for inputs, outputs in itertools.pairwise(WIDTHS)
    ]
    images = pattern(BATCH, WIDTHS[0], scale=1)
    labels = torch.arange(BATCH) % WIDTHS[-1]

    def loss() -> torch.Tensor:
        x = images
        for layer in layers[:-1]:
            x = torch.relu(functional.linear(x, *layer))
        return functional.cross_entropy(functional.linear(x, *layers[-1]), labels)

    weights = [weight.requires_grad_() for layer in layers for weight in layer]
    return Workload("mlp", weights, loss, repeats=20, goal=1.25)


def chain() -> Workload:
    x = pattern(4, scale=1).requires_grad_()
    scale = torch.full((4,), 1.001)

    def loss() -> torch.Tensor:
        y = x
        for _ in range(CHAIN_LINKS):
            y = torch.tanh(y * scale)
        return y.sum()

    return Workload("chain", [x], loss, repeats=10, goal=0.2)


def pytorch_turn(workload: Workload) -> tuple[float, float]:
    """Gives the seconds of one pass, and the sum of the gradients' magnitudes."""
    start = time.perf_counter()
    for _ in range(workload.repeats):
        gradients = torch.autograd.grad(workload.loss(), workload.weights)
    seconds = (time.perf_counter() - start) / workload.repeats
    return seconds, sum(float(gradient.abs().sum()) for gradient in gradients)


def gradpool_turn(workload: Workload, program: "subprocess.Popen[str]") -> tuple[float, float]:
    assert program.stdin and program.stdout
    print(workload.name, workload.repeats, file=program.stdin, flush=True)
    seconds, checksum = program.stdout.readline().split()
    return float(seconds), float(checksum)


def compare(workload: Workload, program: "subprocess.Popen[str]", turns: int) -> None:
    ours, theirs = [], []
    for turn in range(turns + 1):
        our_seconds, our_sum = gradpool_turn(workload, program)
        their_seconds, their_sum = pytorch_turn(workload)
        if not math.isclose(our_sum, their_sum, rel_tol=1e-2):
            sys.exit(f"{workload.name}: the gradients sum to {our_sum}, in PyTorch to {their_sum}")
        if turn > 0:  # The first warms up.
            ours.append(our_seconds)
            theirs.append(their_seconds)
    our_ms, their_ms = statistics.median(ours) * 1e3, statistics.median(theirs) * 1e3
    print(
        f"{workload.name:<8}{our_ms:>9.3f} ms{their_ms:>9.3f} ms"
        f"{our_ms / their_ms:>8.2f}{workload.goal:>8.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", nargs="?", default="build/bin/bench_autodiff")
    parser.add_argument("--turns", type=int, default=31)
    arguments = parser.parse_args()

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    print(f"Forward and backward on one thread, median of {arguments.turns} turns")
    print(f"{'':<8}{'gradpool':>12}{'PyTorch':>12}{'ratio':>8}{'goal':>8}")
    with subprocess.Popen(
        [arguments.program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as program:
        for workload in (mlp(), chain()):
            compare(workload, program, arguments.turns)


if __name__ == "__main__":
    main()

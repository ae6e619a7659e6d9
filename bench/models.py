"""What a step costs a real model beyond its forward and backward passes, against Gloo."""

import argparse
import contextlib
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from typing import Literal

import torch
import torch.distributed as dist
from rounds.contenders import PROGRAMS
from rounds.job import positive
from rounds.processes import FORK, BenchmarkError, forked, isolate, serving
from rounds.report import figure, machine, print_table, spread
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification

import gradpool.torch

WARM_UP, STEPS = 4, 10
RATE, DECAY = 1e-3, 1e-2
PATIENCE = 600

MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet50": lambda: ResNetForImageClassification(ResNetConfig(num_labels=1000)),
    "adapters": lambda: nn.ParameterList(torch.empty(8, 1024) for _ in range(448)),
}


@dataclass(frozen=True)
class Contender:
    title: str
    transport: Literal["grpc", "network", "shm"] | None = None
    compression: str | None = None
    has_new_gradients: bool = False  # As after zero_grad(), whose default is to drop them.


CONTENDERS = {
    "gloo": Contender("Gloo, with fused AdamW"),
    "shm": Contender("Shared memory", "shm"),
    "shm-new": Contender("Shared memory, new gradients", "shm", has_new_gradients=True),
    "network": Contender("Network", "network"),
    "bfloat16": Contender("Network, bfloat16", "network", "bfloat16"),
    "grpc": Contender("gRPC", "grpc"),
}


def gradient_of(rank: int, place: int, parameter: torch.Tensor) -> torch.Tensor:
    """Small integers, which no rounding changes, and whose mean has a sign that no rank knows."""
    generator = torch.Generator().manual_seed(1000 * place + rank)
    return torch.empty_like(parameter).random_(-4, 5, generator=generator)


def give_gradients(net: nn.Module, rank: int) -> None:
    for place, parameter in enumerate(net.parameters()):
        parameter.grad = gradient_of(rank, place, parameter)


def check_weights(net: nn.Module, workers: int, tolerance: float) -> None:
    """They began at 1. Under a constant gradient, each of AdamW's updates is the rate, signed."""
    kept = (1 - RATE * DECAY) ** (WARM_UP + STEPS)
    for place, parameter in enumerate(net.parameters()):
        sign = sum(gradient_of(rank, place, parameter) for rank in range(workers)).sign()
        expected = kept - sign * (1 - kept) / DECAY
        torch.testing.assert_close(parameter.detach(), expected, rtol=0, atol=tolerance)


@dataclass(frozen=True)
class Run:
    model: str
    contender: Contender
    workers: int

    def make_net(self) -> nn.Module:
        with torch.device("meta"):
            net = MODELS[self.model]()
        for tensor in net.to_empty(device="cpu").state_dict().values():
            tensor.fill_(1)
        return net

    def join_gloo(self, net: nn.Module, rank: int, address: str) -> Callable[[], object]:
        """One all-reduce of a flat buffer, which is the best that DDP does."""
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=self.workers)
        optimizer = torch.optim.AdamW(net.parameters(), RATE, weight_decay=DECAY, fused=True)
        sizes = [parameter.numel() for parameter in net.parameters()]
        flat = torch.empty(sum(sizes))
        for place, (p, part) in enumerate(zip(net.parameters(), flat.split(sizes), strict=True)):
            p.grad = part.view_as(p).copy_(gradient_of(rank, place, p))
        return lambda: (dist.all_reduce(flat.div_(self.workers)), optimizer.step())

    def join_gradpool(self, net: nn.Module, rank: int, address: str) -> Callable[[], object]:
        optimizer = gradpool.torch.DistributedOptimizer(
            torch.optim.AdamW(net.parameters(), RATE, weight_decay=DECAY),
            net,
            address=address,
            transport=self.contender.transport,
            compression=self.contender.compression,
            quorum=self.workers,
        )
        give_gradients(net, rank)
        return optimizer.step

    def work(self, rank: int, address: str, ready: Barrier, out: Connection) -> None:
        net, seconds = self.make_net(), []
        step = (self.join_gradpool if self.contender.transport else self.join_gloo)(
            net, rank, address
        )
        for _ in range(WARM_UP + STEPS):
            for buffer in net.buffers():  # As a forward pass changes the statistics.
                buffer.add_(1)
            if self.contender.has_new_gradients:
                net.zero_grad()
                give_gradients(net, rank)
            ready.wait(PATIENCE)
            began = time.perf_counter()
            step()
            ready.wait(PATIENCE)
            seconds.append(time.perf_counter() - began)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        check_weights(net, self.workers, 4e-3 if self.contender.compression else 1e-5)
        out.send((1e3 * statistics.median(seconds[WARM_UP:]), peak))

    def measure(self) -> tuple[float, float]:
        """Milliseconds until every worker has stepped, and the highest peak of a worker in MiB."""
        with contextlib.ExitStack() as stack:
            if self.contender.transport:
                serve = [PROGRAMS / "gradpool", "serve", "--in-memory", "--listen=127.0.0.1:0"]
                address = stack.enter_context(serving(serve)).address
            else:
                address = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
            ready, (results, out) = FORK.Barrier(self.workers), FORK.Pipe(duplex=False)
            for worker in [forked(self.work, r, address, ready, out) for r in range(self.workers)]:
                worker.join()
                if worker.exitcode != 0:
                    raise BenchmarkError(f"A worker of {self} gave {worker.exitcode}.")
        times, peaks = zip(*(results.recv() for _ in range(self.workers)), strict=True)
        return statistics.median(times), max(peaks)


def compare(model: str, workers: int, options: argparse.Namespace) -> None:
    contenders = [CONTENDERS[name] for name in dict.fromkeys(["gloo", *options.contenders])]
    runs = [[Run(model, one, workers).measure() for one in contenders] for _ in range(options.runs)]
    gloo = statistics.median(milliseconds for (milliseconds, _), *_ in runs)
    rows = [["", "Milliseconds", "Times Gloo's speed", "A worker's peak, MiB"]]
    for contender, results in zip(contenders, zip(*runs, strict=True), strict=True):
        times, peaks = zip(*results, strict=True)
        speed = figure(gloo / statistics.median(times))
        rows.append([contender.title, spread(times), speed, f"{statistics.median(peaks):.0f}"])
    print_table(f"{model}, {workers} workers", rows, options.markdown)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench models", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--workers", nargs="+", type=positive, default=[2, 4], help="by default 2 and 4")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--runs", type=positive, default=3, help="by default 3")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    options = parser.parse_args()
    isolate()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # With no thread pool, it is also safe to fork the workers.
    torch.optim.AdamW([torch.zeros(1)])  # The workers inherit what this imports.
    print(f"On {machine()}.\n", flush=True)
    for model in options.models:
        for workers in options.workers:
            compare(model, workers, options)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"The benchmark failed. {error}")

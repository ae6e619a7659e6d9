"""Training steps on one GPU: plain PyTorch, DDP over Gloo and gradpool, with checked weights."""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
import transformers
from rounds.contenders import PROGRAMS
from rounds.job import positive
from rounds.processes import FORK, BenchmarkError, forked, serving
from rounds.report import figure, print_table
from torch import nn

import gradpool.torch

CHECKED_STEPS = 5
RATE = 1e-4

Loss = Callable[[nn.Module], torch.Tensor]


def resnet50(device: str, is_tiny: bool) -> tuple[nn.Module, Loss]:
    sizes = {"depths": [1], "hidden_sizes": [16], "embedding_size": 8} if is_tiny else {}
    net = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=1000, **sizes)
    )
    images = torch.randn((2, 3, 16, 16) if is_tiny else (128, 3, 224, 224), device=device)
    labels = torch.randint(1000, [len(images)], device=device)
    return net.to(device), lambda net: nn.functional.cross_entropy(net(images).logits, labels)


def gpt2(device: str, is_tiny: bool) -> tuple[nn.Module, Loss]:
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2} if is_tiny else {}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    tokens = torch.randint(50257, (1, 4) if is_tiny else (8, 1024), device=device)
    return net.to(device), lambda net: net(tokens, labels=tokens).loss


MODELS = {"resnet50": resnet50, "gpt2": gpt2}
CONTENDERS = {
    "plain": "Plain PyTorch",
    "floor": "The same, and a pinned copy each way",
    "gloo": "DDP over Gloo",
    "shm": "gradpool, shared memory",
    "network": "gradpool, network",
    "local": "gradpool, local steps",
}


def adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, RATE, fused=True)


@dataclass(frozen=True)
class Run:
    model: str
    contender: str
    options: argparse.Namespace

    def wrap(
        self, net: nn.Module, rank: int, address: str
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        optimizer, workers = adamw(list(net.parameters())), self.options.workers
        if self.contender == "gloo":
            dist.init_process_group("gloo", init_method=address, rank=rank, world_size=workers)
            net = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
        elif self.contender == "local":
            every = self.options.every
            optimizer = gradpool.torch.LocalOptimizer(
                optimizer,
                net,
                address=address,
                quorum=workers,
                every=every,
                overlap=every - 1,
                outer=gradpool.SGD(lr=1),
            )
        elif self.contender in ("shm", "network"):
            optimizer = gradpool.torch.DistributedOptimizer(
                optimizer,
                net,
                address=address,
                quorum=workers,
                transport="shm" if self.contender == "shm" else "network",
            )
        elif self.contender == "floor":
            flat = torch.empty(sum(p.numel() for p in net.parameters()), device=self.options.device)
            pinned = torch.empty_like(flat, device="cpu", pin_memory=flat.is_cuda)

            def copy_each_way(*_: object) -> None:
                flat.copy_(pinned.copy_(flat, non_blocking=True), non_blocking=True)

            optimizer.register_step_pre_hook(copy_each_way)
        return net, optimizer

    def work(self, rank: int, address: str, out: Connection) -> None:
        """The workers have one seed, so the mean of their made-up gradients is each one's own."""
        device = self.options.device
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // (2 * self.options.workers)))
        torch.manual_seed(0)
        bare, loss = MODELS[self.model](device, self.options.tiny)
        twins = [nn.Parameter(parameter.detach().clone()) for parameter in bare.parameters()]
        net, optimizer = self.wrap(bare, rank, address)

        def backward() -> None:
            net.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
                value = loss(net)
            torch.autograd.backward(value)

        # A GPU's backward pass differs from run to run, so the check has made-up gradients.
        plain = adamw(twins)
        for _ in range(CHECKED_STEPS):
            for twin, parameter in zip(twins, bare.parameters(), strict=True):
                twin.grad = torch.randn_like(twin)
                parameter.grad = twin.grad.clone()
            plain.step()
            optimizer.step()
        if isinstance(optimizer, gradpool.torch.LocalOptimizer):
            optimizer.merge()
        torch.testing.assert_close(list(bare.parameters()), twins, rtol=1e-5, atol=RATE / 100)
        del twins, plain

        times = []
        # Two whole periods of local steps, after two in which the first merge has come and gone.
        for turn in range(4 * self.options.every + 1):
            if turn >= 2 * self.options.every:
                torch.zeros((), device=device).item()  # Waits for the device.
                times.append(time.perf_counter())
            backward()
            optimizer.step()
        out.send(1e3 * (times[-1] - times[0]) / (len(times) - 1))

    def measure(self) -> float:
        """The mean milliseconds of a step, so that those with a merge count."""
        with contextlib.ExitStack() as stack:
            serve = [PROGRAMS / "gradpool", "serve", "--in-memory", "--listen=127.0.0.1:0"]
            address = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
            if self.contender in ("shm", "network", "local"):
                address = stack.enter_context(serving(serve)).address
            results, out = FORK.Pipe(duplex=False)
            ranks = range(self.options.workers)
            for worker in [forked(self.work, rank, address, out) for rank in ranks]:
                worker.join()
                if worker.exitcode != 0:
                    raise BenchmarkError(f"A worker of {self.contender} gave {worker.exitcode}.")
        return statistics.fmean(results.recv() for _ in ranks)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench gpu", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--workers", type=positive, default=1, help="that share the GPU; by default 1")
    add("--every", type=positive, default=50, help="local steps to a merge; by default 50")
    add("--device", default="cuda", help="by default cuda")
    add("--tiny", action="store_true", help="small models, to try the benchmark itself")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    options = parser.parse_args()
    if options.every <= CHECKED_STEPS:
        parser.error(f"--every must be above {CHECKED_STEPS}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for model in options.models:
        names = dict.fromkeys(["plain", "floor", *options.contenders])
        times = {name: Run(model, name, options).measure() for name in names}
        rows = [["", "Milliseconds", "Times plain", "Times the floor"]]
        for name, own in times.items():
            figures = own, own / times["plain"], own / times["floor"]
            rows.append([CONTENDERS[name], *map(figure, figures)])
        print_table(f"{model}, {options.workers} workers", rows, options.markdown)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"The benchmark failed. {error}")

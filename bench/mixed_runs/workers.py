"""One training loop, under DistributedDataParallel, torchft and gradpool."""

import abc
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from language_model import RATE, TOKENS, Net, Text, rate_factor
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import gradpool.torch
from mixed_runs.run import (
    EVERY,
    FRAGMENTS,
    OUTER_MOMENTUM,
    OUTER_RATE,
    SLOWDOWN,
    STEPS,
    WORKERS,
    Run,
)

EXACT_STEPS = 4 * EVERY
SNAPSHOT_EVERY = 4 * EVERY
PATIENCE = timedelta(minutes=2)


@dataclass(frozen=True)
class Seat:
    """What a worker process is told."""

    run: Run
    rank: int
    number: int  # Among all of the run's worker processes.
    dies_at: int | None  # A step.
    host: str  # Its own address.
    meeting_point: str
    folder: Path


def make_net(run: Run) -> Net:
    torch.manual_seed(run.seed)
    if run.kind != "exact":
        return Net()
    # Sums in another order differ in their last bits, which bfloat16 and ReLU's corner magnify.
    net = Net(bfloat16=False)
    for block in net.body[:2]:
        block.feed[2] = nn.GELU()
    return net


def save_snapshot(folder: Path, weights: Mapping[str, Any]) -> None:
    """They are scored afterwards, off the clock."""
    name = f"{time.monotonic()}.weights"
    torch.save({key: torch.as_tensor(value) for key, value in weights.items()}, folder / name)


class Worker(abc.ABC):
    def __init__(self, seat: Seat) -> None:
        self.seat, self.run = seat, seat.run
        self.net = make_net(self.run)
        self.forward: nn.Module = self.net
        self.optimizer: Any = torch.optim.AdamW(self.net.parameters(), lr=RATE, fused=True)
        self.batches = 0
        self.batch_ends = 0.0
        self.join()
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: rate_factor(step, STEPS)
        )

    @abc.abstractmethod
    def join(self) -> None: ...

    @abc.abstractmethod
    def merges(self) -> int:
        """How often the job's weights have changed."""

    def position(self) -> int:
        """In the schedule."""
        return self.batches

    def keep_pace(self) -> None:
        """Stands for the rest of a batch's work, on a slower machine of the worker's own."""
        time.sleep(max(self.batch_ends - time.monotonic(), 0))

    def step(self) -> bool:
        """Whether the batch was accepted."""
        self.optimizer.step()
        self.scheduler.step()
        return True

    def job_weights(self) -> Mapping[str, torch.Tensor]:
        return self.net.state_dict()

    def takes_snapshots(self) -> bool:
        return self.seat.rank == 0

    def close(self) -> None:
        if self.takes_snapshots():
            save_snapshot(self.seat.folder, self.job_weights())

    def train(self, text: Text) -> None:
        run, seat = self.run, self.seat
        generator = torch.Generator().manual_seed(1000 * run.seed + seat.number)
        pace = run.pace * (SLOWDOWN if run.kind == "uneven" and seat.rank == WORKERS - 1 else 1)
        with (seat.folder / f"{seat.number:02}.batches").open("w", buffering=1) as log:
            while self.position() < (EXACT_STEPS if run.kind == "exact" else STEPS):
                self.batch_ends = time.monotonic() + pace
                self.optimizer.zero_grad()
                self.forward(text.batch(generator)).backward()
                nn.utils.clip_grad_norm_(self.net.parameters(), 1.0, foreach=True)
                self.keep_pace()
                if self.step():
                    log.write(f"{time.monotonic()} {self.merges()}\n")
                self.batches += 1
                if seat.dies_at is not None and self.position() >= seat.dies_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                if run.is_whole and self.takes_snapshots() and self.batches % SNAPSHOT_EVERY == 0:
                    save_snapshot(seat.folder, self.job_weights())
        self.close()


class Ddp(Worker):
    def join(self) -> None:
        address, rank = self.seat.meeting_point, self.seat.rank
        dist.init_process_group("gloo", address, PATIENCE, WORKERS, rank)
        self.forward = nn.parallel.DistributedDataParallel(self.net, gradient_as_bucket_view=True)

        # The model fits in one bucket, whose all-reduce begins when the batch's work is over.
        def reduce(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
            self.keep_pace()
            return allreduce_hook(group, bucket)

        self.forward.register_comm_hook(None, reduce)

    def merges(self) -> int:
        return self.scheduler.last_epoch

    def close(self) -> None:
        super().close()
        dist.barrier()


class Torchft(Worker):
    def join(self) -> None:
        import torchft
        from torchft.local_sgd import DiLoCo

        logging.disable(logging.ERROR)
        host = self.seat.host
        socket.gethostname = lambda: host  # It tells the others to fetch its state from there.
        self.store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        self.manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(PATIENCE),
            load_state_dict=self.net.load_state_dict,
            state_dict=self.net.state_dict,
            min_replica_size=1,
            use_async_quorum=False,
            init_sync=False,  # All start from one seed.
            timeout=PATIENCE,
            quorum_timeout=PATIENCE,
            replica_id=f"worker{self.seat.number}",
            rank=0,
            world_size=1,
            hostname=host,
            store_addr=host,
            store_port=self.store.port,
            lighthouse_addr=self.seat.meeting_point,
        )
        is_streaming = self.run.system == "torchft-streaming"
        parts: list[list[nn.Parameter]] = [[] for _ in range(FRAGMENTS if is_streaming else 1)]
        for parameter in sorted(self.net.parameters(), key=torch.numel, reverse=True):
            min(parts, key=lambda part: sum(map(torch.numel, part))).append(parameter)
        outer = [torch.optim.SGD(part, OUTER_RATE, OUTER_MOMENTUM, nesterov=True) for part in parts]
        self.merged = {parameter: parameter.detach().clone() for parameter in self.net.parameters()}
        for optimizer in outer:
            optimizer.register_step_post_hook(self.note_merge)
        self.hooks = contextlib.ExitStack()
        self.hooks.enter_context(
            DiLoCo(
                self.manager,
                [nn.ParameterList(part) for part in parts],
                self.optimizer,
                outer,
                sync_every=EVERY,
                use_bucketization=True,  # Or each tensor would pay its own round trips.
                fragment_sync_delay=2 if is_streaming else 0,
                fragment_update_alpha=0.0,
            )
        )

    def note_merge(self, outer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in outer.param_groups[0]["params"]:
            self.merged[parameter].copy_(parameter.detach())

    def merges(self) -> int:
        return self.manager.current_step()

    def job_weights(self) -> Mapping[str, torch.Tensor]:
        return {key: self.merged[parameter] for key, parameter in self.net.named_parameters()}

    def close(self) -> None:
        super().close()
        self.hooks.close()
        self.manager.shutdown(wait=False)


class Gradpool(Worker):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.optimizer.attach(self.scheduler)

    def join(self) -> None:
        system = self.run.system
        options: dict[str, Any] = {
            "name": "lm",
            "address": self.seat.meeting_point,
            "transport": "grpc",  # Shared memory would go around the links.
            "start_quorum": WORKERS,
        }
        wrap = gradpool.torch.LocalOptimizer
        if system.startswith("steady-"):
            wrap = gradpool.torch.DistributedOptimizer
            options["target_weight"] = int(system.removeprefix("steady-")) * TOKENS
        elif system != "defaults":
            options["every"] = EVERY
            options["outer"] = gradpool.SGD(lr=OUTER_RATE, momentum=OUTER_MOMENTUM, nesterov=True)
        if system == "no-wait":
            options |= {"wait": False, "fragments": FRAGMENTS, "compression": "int4"}
        self.optimizer = wrap(self.optimizer, self.net, **options)

    def step(self) -> bool:
        self.optimizer.step(weight=TOKENS)
        return getattr(self.optimizer, "accepted", True)

    def merges(self) -> int:
        return self.optimizer.global_step

    def position(self) -> int:
        return self.scheduler.last_epoch

    def takes_snapshots(self) -> bool:
        """Between merges, only the server has the job's weights."""
        return self.run.kind == "exact" and self.seat.rank == 0

    def close(self) -> None:
        self.optimizer.close()
        super().close()


def kind_of(system: str) -> type[Worker]:
    if system == "ddp":
        return Ddp
    return Torchft if system.startswith("torchft") else Gradpool

"""The CPU time of a step of TorchRec's DLRM, with its tables in the worker or on a daemon."""

import argparse
import contextlib
import logging
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

import torch
from rounds.contenders import PROGRAMS
from rounds.job import positive
from rounds.processes import FORK, BenchmarkError, Server, forked, isolate, serving
from rounds.report import figure, machine, print_table, spread
from rounds.usage import cpu_seconds
from torch import nn

import gradpool.torch

with warnings.catch_warnings(action="ignore"):
    import torchrec
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
    from torchrec.optim import RowWiseAdagrad

TABLES, ROWS, DIM, BATCH, DENSE = 26, 100_000, 64, 2048, 13
NAMES = [f"t{i}" for i in range(TABLES)]
WARM_UP = 4
DENSE_RATE, TABLE_RATE, EPS = 0.05, 0.01, 1e-8

Batch = tuple[torch.Tensor, Any, torch.Tensor]


def configs() -> list[Any]:
    return [torchrec.EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in NAMES]


def initial_rows(table: int) -> torch.Tensor:
    return torch.rand(ROWS, DIM, generator=torch.Generator().manual_seed(table)).sub_(0.5).div_(10)


class Pooled(nn.Module):
    """What DLRM needs of a collection, around anything that pools a batch."""

    def __init__(self, pool: Callable[[Any], torch.Tensor]) -> None:
        super().__init__()
        self.pool, self.embedding_bag_configs = pool, configs

    def forward(self, features: Any) -> Any:
        return torchrec.KeyedTensor(NAMES, [DIM] * TABLES, self.pool(features))


def no_tables() -> nn.Module:
    pooled = torch.rand(BATCH, TABLES * DIM) / 10
    return Pooled(lambda _: pooled.detach().requires_grad_())


def fbgemm_tables() -> nn.Module:
    where = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, DIM, *where)] * TABLES,
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=TABLE_RATE,
        eps=EPS,
    )
    for table, weights in enumerate(tables.split_embedding_weights()):
        weights.copy_(initial_rows(table))
    return Pooled(lambda features: tables(features.values(), features.offsets()))


def torchrec_tables() -> nn.Module:
    options = {"lr": TABLE_RATE, "eps": EPS}
    tables: nn.Module = FusedEmbeddingBagCollection(configs(), RowWiseAdagrad, options)
    for table, name in enumerate(NAMES):
        tables.state_dict()[f"embedding_bags.{name}.weight"].copy_(initial_rows(table))
    return tables


def gradpool_tables() -> nn.Module:
    optimizer = gradpool.Adagrad(lr=TABLE_RATE, eps=EPS, rowwise=True)
    return gradpool.torch.EmbeddingBagCollection(configs(), optimizer=optimizer)


@dataclass(frozen=True)
class Contender:
    title: str
    make_tables: Callable[[], nn.Module]
    transport: Literal["grpc", "network", "shm"] | None = None


CONTENDERS = {
    "fbgemm": Contender("FBGEMM's tables in the worker", fbgemm_tables),
    "torchrec": Contender("TorchRec's, fused", torchrec_tables),
    "shm": Contender("gradpool, shared memory", gradpool_tables, "shm"),
    "network": Contender("gradpool, network", gradpool_tables, "network"),
    "grpc": Contender("gradpool, gRPC", gradpool_tables, "grpc"),
    "dense": Contender("The dense layers alone", no_tables),
}


@dataclass(frozen=True)
class Run:
    contender: Contender
    ids_in_bag: int
    is_uniform: bool

    def batch(self) -> Batch:
        """Unless they are uniform, the n-th most common id comes about 1 / n as often."""
        draws = torch.rand(TABLES * BATCH * self.ids_in_bag)
        ranks = (draws * ROWS if self.is_uniform else ROWS**draws).long()
        lengths = torch.full([TABLES * BATCH], self.ids_in_bag)
        features = torchrec.KeyedJaggedTensor(NAMES, ranks * 7919 % ROWS, lengths=lengths)
        dense = torch.rand(BATCH, DENSE)
        return dense, features, (dense[:, :1] > 0.5).float()

    def work(self, daemon: Server | None, turns: Connection) -> None:
        """Takes a step at each turn, and answers with its CPU time in ms and its loss."""
        tables = self.contender.make_tables()
        torch.manual_seed(0)
        net = DLRM(tables, DENSE, [512, 256, DIM], [512, 256, 1])
        dense = [*net.dense_arch.parameters(), *net.over_arch.parameters()]
        optimizer: torch.optim.Optimizer = torch.optim.SGD(dense, DENSE_RATE)
        if daemon is not None:
            optimizer = joined = gradpool.torch.DistributedOptimizer(
                optimizer, net, address=daemon.address, transport=self.contender.transport
            )
            for table, name in enumerate(NAMES):
                name = f"sparse_arch.embedding_bag_collection.embedding_bags.{name}"
                joined.model.import_rows(name, torch.arange(ROWS), initial_rows(table))
        processes = [os.getpid(), *([daemon.pid] if daemon else [])]
        while turns.recv():
            *inputs, labels = self.batch()
            began = sum(map(cpu_seconds, processes))
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(net(*inputs), labels)
            torch.autograd.backward(loss)
            optimizer.step()
            turns.send((1e3 * (sum(map(cpu_seconds, processes)) - began), loss.item()))

    @contextlib.contextmanager
    def started(self) -> Iterator[Connection]:
        serve = [PROGRAMS / "gradpool", "serve", "--in-memory", "--listen=127.0.0.1:0"]
        with serving(serve) if self.contender.transport else contextlib.nullcontext() as daemon:
            ours, theirs = FORK.Pipe()
            worker = forked(self.work, daemon, theirs)
            theirs.close()
            try:
                yield ours
            finally:
                worker.kill()
                worker.join()


def take_a_step(worker: Connection) -> tuple[float, float]:
    try:
        worker.send(True)
        milliseconds, loss = worker.recv()
    except (EOFError, ConnectionError):
        raise BenchmarkError("A worker has ended.") from None
    return milliseconds, loss


def compare(ids_in_bag: int, options: argparse.Namespace) -> None:
    """The contenders take turns at each step, so that a busy moment of the machine slows all."""
    contenders = [CONTENDERS[name] for name in dict.fromkeys(["fbgemm", *options.contenders])]
    with contextlib.ExitStack() as stack:
        runs = [Run(one, ids_in_bag, options.uniform) for one in contenders]
        workers = [stack.enter_context(run.started()) for run in runs]
        steps = [list(map(take_a_step, workers)) for _ in range(WARM_UP + options.steps)][WARM_UP:]
    peer_times, peer_losses = zip(*(step[0] for step in steps), strict=True)
    rows = [["", "Milliseconds of CPU", "Times FBGEMM's"]]
    for contender, results in zip(contenders, zip(*steps, strict=True), strict=True):
        times, losses = zip(*results, strict=True)
        if contender.make_tables is not no_tables and abs(losses[-1] / peer_losses[-1] - 1) > 1e-3:
            raise BenchmarkError(f"{contender.title} ends at {losses[-1]}, not {peer_losses[-1]}.")
        ratio = statistics.median(own / peer for own, peer in zip(times, peer_times, strict=True))
        rows.append([contender.title, spread(times), figure(ratio)])
    print_table(f"Bags of {ids_in_bag}", rows, options.markdown)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench dlrm", description=__doc__)
    add = parser.add_argument
    add("--ids", nargs="+", type=positive, default=[1, 10], help="in a bag; by default 1 and 10")
    add("--uniform", action="store_true", help="draw ids uniformly, and not by Zipf's law")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--steps", type=positive, default=30, help="by default 30")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    options = parser.parse_args()
    isolate()
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # TorchRec trips it.
    torch.set_num_threads(1)  # With no thread pool, it is also safe to fork the workers.
    torch.optim.SGD([torch.zeros(1)])  # The workers inherit what this imports.
    print(f"On {machine()}.\n", flush=True)
    for ids_in_bag in options.ids:
        compare(ids_in_bag, options)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"The benchmark failed. {error}")

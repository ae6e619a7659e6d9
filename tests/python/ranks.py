"""Jobs whose workers are process groups."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.nn.parallel import DistributedDataParallel

from gradpool.torch import DistributedOptimizer

from frameworks import rank
from support import PATIENCE

WRAPPERS = pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
_runs = itertools.count()


def run(crew, work, sizes, killed=(), **options):
    """`sizes` are those of the nodes, each with a world of its own, as when each runs torchrun."""
    return crew.run(partial(_on_node, work, sizes, next(_runs)), sum(sizes), killed, **options)


def _on_node(work, sizes, run, **options):
    node, place = [(n, place) for n, size in enumerate(sizes) for place in range(size)][rank()]
    store = dist.FileStore(f"node-{node}-{run}", sizes[node])
    dist.init_process_group("gloo", store=store, rank=place, world_size=sizes[node])
    return work(**options)


def wrap(net, wrapper):
    if wrapper == "ddp":
        return DistributedDataParallel(net)
    if wrapper in ("fsdp", "hsdp"):
        ranks = torch.arange(dist.get_world_size())
        if wrapper == "fsdp":
            mesh = DeviceMesh("cpu", ranks)
        else:
            mesh = DeviceMesh("cpu", ranks.view(2, -1), mesh_dim_names=("replicas", "shards"))
        for part in [*(m for m in net.children() if isinstance(m, nn.Linear)), net]:
            fully_shard(part, mesh=mesh)
    return net


def join(plain, net, kind=DistributedOptimizer, **options):
    return kind(plain, net, group=dist.group.WORLD, timeout=PATIENCE, **options)


def whole_weights(net):
    state = getattr(net, "module", net).state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in state.items()}


class Counts(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(size))

    def forward(self, batch):
        return -self.counts[batch].sum()

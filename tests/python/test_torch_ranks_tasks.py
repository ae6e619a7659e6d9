"""Tasks and successive optimizers on the ranks of a group."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from gradpool.torch import ElasticLoader

pytest.importorskip("torch", "2.6")

from ranks import Counts, join, run, wrap


def edit_on_first_rank():
    net = wrap(nn.Linear(1, 1), "ddp")
    with join(optim.SGD(net.parameters(), 0.1), net) as optimizer:
        for key in ("before a step", "after one"):
            with optimizer.task(key) as mine, torch.no_grad():
                if mine and dist.get_rank() == 0:
                    net.module.bias.fill_(7)
            assert net.module.bias.item() == 7, key
            net(torch.ones(1)).backward()
            optimizer.step()
        return net.module.bias.item()


def test_what_the_first_rank_edits_in_a_task_reaches_the_others(crew):
    first, second = run(crew, edit_on_first_rank, [2])
    assert first == second < 7


def phases():
    lengths = []
    for name in ("first", "second", "third"):
        net = wrap(Counts(32), "ddp")
        with join(optim.SGD(net.parameters(), 1), net, name=name, start_quorum=2) as optimizer:
            loader = ElasticLoader(range(32), batch_size=2)
            gc.collect()
            lengths.append(len(loader))
            for batch in loader:
                optimizer.zero_grad()
                net(batch).backward()
                optimizer.step()
    return lengths


def test_optimizers_follow_each_other_and_a_loaders_length_counts_every_node(crew):
    assert run(crew, phases, [2, 2]) == [[4, 4, 4]] * 4

"""Checkpoints from Python, PyTorch jobs across a restart, and what others make of the files."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

import gradpool
from gradpool.torch import DistributedOptimizer, Embedding

from support import PATIENCE, fails
from torch_support import SCHEDULERS, Job, assert_same_weights, train


def test_durable_a_closed_server_comes_back_with_its_last_step(cluster):
    with gradpool.connect(default_timeout=PATIENCE) as client:
        model = client.model("m", {"w": np.zeros(2)}, optimizer=gradpool.SGD(lr=1))
        model.step({"w": [1, 2]}, 0)
        assert model.checkpoint_async().result() == 1
        saved = client.checkpoint_async("é/..").result()
        assert (saved.tag, saved.steps) == ("é/..", {"m": 1})
        info = client.info()
        assert info.saves_checkpoints and info.last_checkpoint.number == saved.number
        assert [shard.address for shard in info.shards] == cluster.addresses

        model.step({"w": [1, 2]}, 1)
        cluster.stop()
        cluster.start()
        assert model.pull().variables["w"].tolist() == [-2, -4]


def test_mistakes_are_named(client, tmp_path):
    with fails("FAILED_PRECONDITION", "data"):
        client.checkpoint()
    with fails("INVALID_ARGUMENT", "tag is empty"):
        client.checkpoint("")
    for option, value in [("data_dir", ""), ("data_dir", 3), ("shard", 2**40), ("shards", "a,b")]:
        with fails("INVALID_ARGUMENT", option):
            gradpool.Server(**{option: value})
    with fails("INVALID_ARGUMENT", "keep.checkpoints"):
        gradpool.Server(data_dir=tmp_path, keep_checkpoints=0)
    with gradpool.Server(data_dir=tmp_path), pytest.raises(gradpool.Error, match="in use"):
        gradpool.Server(data_dir=tmp_path)


def test_durable_closing_raises_if_the_last_checkpoint_fails(tmp_path):
    server = gradpool.Server(data_dir=tmp_path / "data")
    with gradpool.connect(server.address) as client:
        accumulator = client.accumulator("g")
        client.checkpoint()
        accumulator.apply([1.0], 0)
    (tmp_path / "data").rename(tmp_path / "elsewhere")
    (tmp_path / "data").touch()
    with pytest.raises(gradpool.Error, match="Not a directory"):
        server.close()
    server.close()


def train_until(job, step):
    while job.optimizer.global_step < step:
        job.train(job.optimizer.global_step, job.optimizer.global_step + 1)


def test_durable_an_optimizer_goes_back_with_its_schedule_and_carries_on(cluster):
    job = Job("m", schedule=SCHEDULERS["cosine"]).train(5)
    job.optimizer.model.checkpoint("five")
    job.train(5, 8)
    cluster.go_back_to("five")
    job.train(8, 9)
    assert (job.optimizer.accepted, job.optimizer.global_step) == (False, 5)

    train_until(job, 10)
    assert_same_weights(job.net, Job(schedule=SCHEDULERS["cosine"]).train(10).net)
    job.optimizer.close()


def test_durable_a_rate_that_was_set_after_the_checkpoint_is_sent_again(cluster):
    job = Job("m").train(2)
    job.optimizer.model.checkpoint("two")
    job.optimizer.param_groups[0]["lr"] = 0.5
    job.train(2, 4)
    cluster.go_back_to("two")
    job.train(4, 6)
    assert job.optimizer.model.info().hyperparameters[""]["lr"] == 0.5
    job.optimizer.close()


class Awkward(nn.Module):
    """Has tied weights, a shared module, and buffers and parameters of every sort."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.tied = nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.norm = nn.BatchNorm1d(4)
        self.same_norm = self.norm
        self.narrow = nn.Linear(4, 2).bfloat16()
        self.frozen = nn.Parameter(torch.randn(2), requires_grad=False)
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("small", torch.randint(9, (3,), dtype=torch.uint8))
        self.register_buffer("cache", torch.randn(3), persistent=False)

    def forward(self, x):
        return self.narrow(self.norm(self.tied(self.first(x))).bfloat16()).float() + self.frozen


def test_an_export_loads_into_a_fresh_net(cluster):
    net = Awkward()
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    with DistributedOptimizer(torch.optim.Adam(trained), net) as optimizer:
        train(net, optimizer, range(3), loss=lambda net, _: net(torch.randn(8, 4)).square().sum())
        optimizer.model.checkpoint()
    fresh = Awkward()
    fresh.load_state_dict(cluster.export())
    assert fresh.norm.num_batches_tracked == 3
    assert_same_weights(fresh, net, rtol=0, atol=0)


def test_an_export_has_the_rows_of_a_table(cluster):
    def make():
        return nn.Sequential(Embedding(4), nn.Linear(4, 1))

    net, ids = make(), torch.tensor([7, -3, 2**40, 11])
    with DistributedOptimizer(torch.optim.SGD(net.parameters(), lr=1), net) as optimizer:
        train(net, optimizer, range(2), loss=lambda net, _: net(ids).sum())
        optimizer.model.checkpoint()
        exported = cluster.export()
        assert sorted(exported["0.ids"].tolist()) == sorted(ids.tolist())
        assert torch.equal(exported["0.values"], net[0](exported["0.ids"]))

    with pytest.warns(gradpool.GradpoolWarning, match="import_rows"):
        make().load_state_dict(exported)
    fresh = make()
    fresh.load_state_dict(cluster.export("--skip-tables"))
    assert_same_weights(fresh, net, rtol=0, atol=0)


def test_the_files_can_be_read_by_the_documented_format_alone(cluster):
    value = np.arange(200.0).reshape(2, 100)
    with gradpool.connect() as client:
        client.model("m", {"__metadata__": value})
        checkpoint = cluster.folder / f"checkpoint-{client.checkpoint().number:08}"
    shards = len(json.loads((checkpoint / "manifest.json").read_text())["parts"])
    pieces = []
    for shard in range(shards):
        part = checkpoint / f"shard-{shard}-of-{shards}"
        (file,) = json.loads((part / "part.json").read_text())["models"]["m"]["files"]
        tensors = safetensors.numpy.load_file(part / f"{file['number']:06}.safetensors")
        pieces.append(tensors["value/__metadata__"].ravel())
    assert np.concatenate(pieces).tolist() == value.ravel().tolist()

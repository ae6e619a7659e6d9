"""gradpool.torch.Reader, on nets that are served while others train."""

import copy
import threading

import pytest
import torch
from torch import nn

import gradpool
import gradpool.torch
from gradpool.torch import DistributedOptimizer, Reader

from support import fails, in_threads, python, run, wait_until

IDS = torch.tensor([1, 2, 3, 2**40])


class Ranker(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.users = gradpool.torch.Embedding(4, padding_idx=0)
        self.words = gradpool.torch.EmbeddingBag(4, optimizer=gradpool.Adagrad(lr=0.1))
        self.norm = nn.BatchNorm1d(4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.head = nn.Linear(4, width)
        self.calls = 0

    def forward(self, ids):
        user, text = gradpool.torch.lookup({self.users: ids, self.words: ids[:, None]})
        return self.head(self.frozen(self.norm(user + text)))

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


def wrap(net, name="model", **options):
    return DistributedOptimizer(torch.optim.SGD(net.parameters(), 0.1), net, name, **options)


def train(net, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        net.train()(IDS).square().sum().backward()
        net.calls += 1
        optimizer.step()


def assert_same(served, net):
    assert torch.equal(served(IDS), net.eval()(IDS)) and served.calls == net.calls


def test_a_reader_with_the_read_only_token_keeps_a_net_fresh(tmp_path):
    (tmp_path / "write").write_text("w" * 32)
    (tmp_path / "read").write_text("r" * 32)
    with gradpool.Server(
        token_file=tmp_path / "write", read_token_file=tmp_path / "read"
    ) as server:
        writer, reading = (gradpool.connect(server.address, token=c * 32) for c in "wr")
        net, served = Ranker(), Ranker()
        optimizer = wrap(net, client=writer)
        train(net, optimizer, 2)
        with Reader(served, client=reading, every=0.01) as reader:
            assert reader.step == 2 and not served.training
            assert_same(served, net)
            with torch.no_grad():
                net.frozen.bias.add_(1)
            train(net, optimizer)
            wait_until(lambda: reader.step == 3)
            assert_same(served, net)
            optimizer.model.delete_rows("users", [1])
            wait_until(lambda: not served.users(IDS[:1]).any())
        assert len(optimizer.model.info().workers) == 1
        assert not reading.model("model").lookup({"users": [9]}, create=False).rows["users"].any()
    assert served.users(IDS[1:]).all()


def test_an_unknown_id_reads_as_zeros_or_the_default_and_creates_nothing(server):
    optimizer = wrap(Ranker())
    served = Ranker()
    with Reader(served, every=None, default={"users": [1, 2, 3, 4]}):
        gradpool.torch.prefetch({served.train().users: IDS})
        assert served.users(torch.tensor([7, 0])).tolist() == [[1, 2, 3, 4], [0] * 4]
        assert not served.words(IDS[None]).any()
    assert optimizer.model.info().table_rows == {"users": 0, "words": 0}


class Twins(nn.Module):
    """Each step moves every weight by one, so a torn step shows as a difference."""

    def __init__(self):
        super().__init__()
        self.first = gradpool.torch.Embedding(1, init="zeros")
        self.second = gradpool.torch.Embedding(1, init="zeros")
        self.dense = nn.Parameter(torch.zeros(50_000))

    def forward(self):
        return self.everything()

    def everything(self):
        return torch.cat([self.first(IDS)[:, 0], self.dense.clone(), self.second(IDS)[:, 0]])


def test_untorn_no_call_sees_two_steps(cluster):
    net, served = Twins(), Twins()
    optimizer = DistributedOptimizer(torch.optim.SGD(net.parameters(), 1), net)
    seen, done = set(), threading.Event()

    def in_parts():
        with reader.hold():
            values = torch.cat([served.first(IDS)[:, 0], served.second(IDS)[:, 0]])
            assert values[0] == -reader.step
            return values

    def serve(call):
        while not done.is_set():
            values = call().unique()
            assert len(values) == 1
            seen.add(values.item())

    with Reader(served, every=0.001) as reader:
        calls = [served, served.everything, in_parts]
        serving = gradpool._future.Future(lambda: in_threads(3, lambda i: serve(calls[i])))
        try:
            while len(seen) < 30 and not serving.done():
                optimizer.zero_grad()
                net().sum().backward()
                optimizer.step()
        finally:
            done.set()
        serving.result()


def test_a_reader_follows_rollbacks_restarts_and_a_model_that_is_made_anew(cluster):
    net, served = Ranker(), Ranker()
    optimizer = wrap(net)
    train(net, optimizer)
    optimizer.model.checkpoint("first")
    with Reader(served, every=None) as reader, gradpool.connect() as client:
        first = served(IDS)
        train(net, optimizer)
        assert reader.refresh() and not reader.refresh()
        assert_same(served, net)
        cluster.go_back_to("first")
        assert reader.refresh() and reader.step == 1 and torch.equal(served(IDS), first)

        optimizer.close()
        client.delete("model")
        with fails("NOT_FOUND"):
            reader.refresh()
        wrap(Ranker(width=5)).close()
        with fails("INVALID_ARGUMENT", r"'head.weight' in the shape \[5, 4\], and not \[3, 4\]"):
            reader.refresh()
        assert torch.equal(served(IDS), first)
        client.delete("model")
        net = Ranker()
        train(net, optimizer := wrap(net))
        assert reader.refresh()
        assert_same(served, net)


def test_while_its_server_is_away_a_reader_warns_once_and_serves_on(server):
    net, served = Ranker(), Ranker()
    train(net, optimizer := wrap(net))
    wanted = net.eval()(IDS)
    optimizer.close()
    with Reader(served, every=0.01) as reader:
        with pytest.warns(match="the net stays at step 1") as caught:
            server.close()
            wait_until(lambda: caught)
        assert reader.error is not None and torch.equal(served(IDS), wanted)


def test_a_reader_follows_the_checkpoints_of_a_folder(cluster):
    net, served, best = Ranker(), Ranker(), Ranker()
    optimizer = wrap(net)
    train(net, optimizer)
    optimizer.model.checkpoint("best")
    with Reader(served, checkpoint=cluster.folder, every=None) as reader:
        assert_same(served, net)
        first = served(IDS)
        train(net, optimizer)
        optimizer.model.checkpoint()
        assert reader.refresh() and reader.step == 2 and not reader.refresh()
        assert_same(served, net)
    with Reader(best, checkpoint=cluster.folder, tag="best"):
        assert torch.equal(best(IDS), first)
    with fails("NOT_FOUND", 'no model "other"; it has "model"'):
        Reader(Ranker(), "other", checkpoint=cluster.folder)


def test_a_part_of_a_net_can_be_served_compiled_and_copied(server):
    net = Ranker()
    train(net, optimizer := wrap(net))
    tower = nn.ModuleDict({"head": nn.Linear(4, 3)})
    with Reader(tower, every=None) as reader:
        compiled = torch.compile(tower["head"], backend="eager")
        compiled(torch.ones(4))
        earlier = copy.deepcopy(tower)
        train(net, optimizer)
        reader.refresh()
        assert torch.equal(compiled(torch.ones(4)), net.head(torch.ones(4)))
        assert not torch.equal(earlier["head"](torch.ones(4)), net.head(torch.ones(4)))


def test_a_net_that_does_not_fit_is_refused_and_left_alone(server):
    net = Ranker()
    optimizer = wrap(net)
    with fails("NOT_FOUND", 'model "modle"'):
        Reader(Ranker(), "modle")
    with fails("INVALID_ARGUMENT", "has no 'other.weight'"):
        Reader(nn.ModuleDict({"other": nn.Linear(1, 1)}))
    with fails("INVALID_ARGUMENT", "no table 'users' of dim 5"):
        Reader(nn.ModuleDict({"users": gradpool.torch.Embedding(5)}))
    with fails("INVALID_ARGUMENT", "being trained"):
        Reader(net)
    with Reader(served := Ranker()), fails("INVALID_ARGUMENT", "has a Reader already"):
        Reader(served)
    train(net, optimizer)


def test_a_wider_net_starts_from_yesterdays(server, caplog):
    net, wider = Ranker(), Ranker(width=5)
    train(net, wrap(net, "today"), 2)
    optimizer = wrap(wider, "tomorrow", warm_start="today")
    assert set(optimizer.model.warm_start.not_copied) == {"head.weight", "head.bias"}
    assert '"head.bias" (it is float32[3] there, and float32[5] here)' in caplog.text
    assert torch.equal(wider.norm.running_mean, net.norm.running_mean)
    assert torch.equal(wider.users(IDS), net.eval().users(IDS))
    train(wider, optimizer)


def test_a_served_net_with_tables_can_be_copied_and_the_copy_stands_alone(server):
    net, served = Ranker(), Ranker()
    train(net, optimizer := wrap(net))
    with Reader(served, every=None) as reader:
        earlier, before = copy.deepcopy(served), served(IDS)
        train(net, optimizer)
        reader.refresh()
        assert torch.equal(earlier(IDS), before) and not torch.equal(served(IDS), before)
        with Reader(earlier, every=None):
            assert torch.equal(earlier(IDS), served(IDS))


def test_untorn_a_nets_hooks_are_part_of_its_call(server):
    net, served = Ranker(), Ranker()
    wrap(net)
    with Reader(served, every=None) as reader:
        served.register_forward_pre_hook(lambda *_: reader.refresh())
        with fails("FAILED_PRECONDITION", "would wait for this thread"):
            served(IDS)


def test_a_forked_process_is_told_that_its_net_no_longer_follows(server):
    code = """
        import os, warnings, torch, gradpool.torch
        trained, net = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        sgd = torch.optim.SGD(trained.parameters())
        optimizer = gradpool.torch.DistributedOptimizer(sgd, trained)
        reader = gradpool.torch.Reader(net, every=0.01)
        if os.fork() == 0:
            with warnings.catch_warnings(record=True) as heard:
                net(torch.ones(1))
            print("forked" in str(heard[0].message), reader.error.code, flush=True)
            os._exit(0)
        os.wait()
        optimizer.skip()
        reader.refresh()
        print(net(torch.ones(1)).shape[0], reader.error)
    """
    assert run(*python(code)) == "True FAILED_PRECONDITION\n1 None\n"


def test_local_steps_can_start_from_another_model(server):
    net, other = nn.Linear(2, 2), nn.Linear(2, 2)
    wrap(net, "today")
    inner = torch.optim.SGD(other.parameters())
    gradpool.torch.LocalOptimizer(inner, other, "tomorrow", warm_start="today")
    assert torch.equal(other.weight, net.weight)

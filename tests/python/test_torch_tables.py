"""Embedding and EmbeddingBag against PyTorch's own."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim

import gradpool.torch
from gradpool.torch import DistributedOptimizer

from support import fails

pytestmark = [
    pytest.mark.usefixtures("server"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),
]

ROWS = 12
OFFSETS = torch.tensor([0, 1, 1])


class Net(nn.Module):
    def __init__(self, users, words):
        super().__init__()
        self.users, self.words = users, words
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, step):
        ids = torch.randint(ROWS, (3, 3), generator=torch.Generator().manual_seed(step))
        joined = self.users(ids[0]) * self.words(ids[1:].flatten(), OFFSETS) + self.users(ids[1])
        return (joined * self.scale - 1).square().mean()


def pair(kind, mode="mean", sparse=True):
    """A net with tables and a plain one, with the same rows, each with its optimizer."""
    ours = Net(
        gradpool.torch.Embedding(3, init_scale=1, padding_idx=0),
        gradpool.torch.EmbeddingBag(3, mode=mode, init_scale=1, padding_idx=0),
    )
    wrapped = DistributedOptimizer(kind(ours.parameters(), lr=0.1), ours)
    with torch.no_grad():
        users, words = ours.users(torch.arange(ROWS)), ours.words(torch.arange(ROWS)[:, None])
    options = {"freeze": False, "sparse": sparse, "padding_idx": 0}
    plain = Net(
        nn.Embedding.from_pretrained(users, **options),
        nn.EmbeddingBag.from_pretrained(words, mode=mode, **options),
    )
    return (ours, wrapped), (plain, kind(plain.parameters(), lr=0.1))


def assert_same_losses(fit, ours, plain):
    assert fit(*ours) == pytest.approx(fit(*plain), rel=1e-4)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("kind", "mode"), [(optim.SGD, "mean"), (optim.Adagrad, "sum")])
def test_tables_learn_as_pytorchs_do_with_accumulated_gradients(kind, mode, set_to_none):
    def fit(net, optimizer):
        losses = []
        for step in range(40):
            loss = net(step)
            loss.backward()
            losses.append(loss.item())
            if step % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        return losses

    assert_same_losses(fit, *pair(kind, mode))


@pytest.mark.parametrize("clip", [True, False])
def test_grad_scaler_and_clipping_reach_the_tables(clip):
    def fit(net, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(10):
            net.zero_grad()
            with torch.autocast("cpu"):
                loss = net(step) * (torch.inf if step == 3 else 1)
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(net.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
        return [net(0).item(), scaler.get_scale()]

    assert_same_losses(fit, *pair(optim.SGD, sparse=False))


def test_rows_are_created_only_in_training_and_saved_with_the_optimizer():
    def start(name):
        table = gradpool.torch.Embedding(2, optimizer=gradpool.Adagrad(lr=1, rowwise=True))
        net = nn.Sequential(table, nn.Linear(2, 1))
        return net, DistributedOptimizer(optim.Adam(net[1].parameters()), net, name)

    (net, optimizer), (other, resumed) = start("first"), start("second")
    ids = torch.tensor([-5, 2**62])
    net(ids).sum().backward()
    optimizer.step()
    net.eval()(torch.tensor([1]))
    assert optimizer.model.export_rows("0").ids.tolist() == ids.tolist()

    other.load_state_dict(net.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert torch.equal(other(ids), net(ids))


def test_one_lookup_serves_many_tables_and_old_rows_are_used_only_if_allowed(monkeypatch):
    (net, optimizer), _ = pair(optim.SGD)
    ids = torch.tensor([1, 2, 1])
    expected = [net.users(ids), net.words(ids, OFFSETS)]
    with monkeypatch.context() as patch:
        lookup = mock.Mock(wraps=optimizer.model.lookup)
        patch.setattr(optimizer.model, "lookup", lookup)
        together = gradpool.torch.lookup({net.users: ids, net.words: (ids, OFFSETS)})
        twice = gradpool.torch.lookup([(net.users, ids[1:]), (net.users, ids)])
    assert lookup.call_count == 2
    torch.testing.assert_close(together, expected)
    torch.testing.assert_close(twice, [expected[0][1:], expected[0]])

    for max_age in (0, 1):
        before = net.users(ids)
        before.sum().backward()
        gradpool.torch.prefetch({net.users: ids}, max_age=max_age)
        net.users._prefetches[0].result.result()
        optimizer.step()
        assert torch.equal(net.users(ids), before) == (max_age == 1)


@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("offsets", [None, [0, 0, 4, 6, 6], [0, 5, 6], [0, 2, 4]], ids=str)
def test_a_bags_gradient_is_pytorchs(mode, offsets):
    """With three offsets, the last is the end."""
    options = {"mode": mode.replace("weighted", "sum")}
    options["include_last_offset"] = len(offsets or ()) == 3
    ours, theirs = gradpool.torch.EmbeddingBag(2, **options), nn.EmbeddingBag(5, 2, **options)
    optimizer = DistributedOptimizer(optim.SGD(ours.parameters(), lr=1), ours)
    optimizer.model.import_rows("table", range(5), theirs.weight.detach())
    ids = torch.tensor([[3, 1, 3], [0, 1, 4]], dtype=torch.int32)
    if offsets is not None:
        ids, offsets = ids.flatten(), torch.tensor(offsets, dtype=torch.int32)
    weights = torch.rand(ids.shape) if mode == "weighted" else None
    ours(ids, offsets, weights).exp().sum().backward()
    # PyTorch's own gradient is undefined if any ids come after the end.
    used = slice(int(offsets[-1]) if options["include_last_offset"] else None)
    theirs(ids[used], offsets, None if weights is None else weights[used]).exp().sum().backward()
    optimizer.step()
    rows = torch.from_numpy(optimizer.model.export_rows("table").values)
    torch.testing.assert_close(rows, theirs.weight - theirs.weight.grad)


def twins(dim, rows=50, **options):
    """An EmbeddingBag with its optimizer, and PyTorch's with the same rows."""
    ours, theirs = (
        gradpool.torch.EmbeddingBag(dim, **options),
        nn.EmbeddingBag(rows, dim, **options),
    )
    optimizer = DistributedOptimizer(optim.SGD(ours.parameters(), lr=1), ours)
    optimizer.model.import_rows("table", range(rows), theirs.weight.detach())
    return ours, optimizer, theirs


def assert_same_step(optimizer, theirs):
    optimizer.step()
    rows = torch.from_numpy(optimizer.model.export_rows("table").values)
    torch.testing.assert_close(rows, theirs.weight - theirs.weight.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_batch_of_bags_is_pytorchs(threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    ours, optimizer, theirs = twins(256, rows=9000)
    lengths = torch.randint(4, [9000])
    ids, target = torch.randint(9000, [lengths.sum()]), torch.randn(9000, 256)
    got, expected = (bag(ids, lengths.cumsum(0) - lengths) for bag in (ours, theirs))
    torch.testing.assert_close(got, expected)
    for pooled in (got, expected):
        (pooled * target).sum().backward()
    assert_same_step(optimizer, theirs)


def test_every_backward_pass_through_a_bag_adds_its_gradient_and_no_other_pass_does():
    ours, optimizer, theirs = twins(64, mode="sum")
    ids, scale = torch.randint(50, (30, 3)), torch.ones(64, requires_grad=True)
    for bag in (ours, theirs):
        weights = torch.arange(90.0).view(30, 3) / 90
        sums = bag(ids, per_sample_weights=weights)
        pooled = sums * scale
        pooled.sum().backward(inputs=[sums], retain_graph=True)
        torch.autograd.grad(pooled.sum(), scale, retain_graph=True)
        pooled.sum().backward(inputs=[scale], retain_graph=True)
        pooled.sin().sum().backward(retain_graph=True)
        pooled.cos().sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            sums.sum().backward()
    assert_same_step(optimizer, theirs)


def test_an_embeddings_output_is_a_tensor_of_its_own():
    table = gradpool.torch.Embedding(2)
    optimizer = DistributedOptimizer(optim.SGD(table.parameters()), table)
    ids = torch.tensor([[5, 7, 5]])
    embedded = table(ids)
    embedded.register_hook(lambda gradient: gradient / 4)
    embedded *= 2
    embedded.sum().backward()
    assert table.anchor.grad.tolist() == [[1, 1], [0.5, 0.5]]
    with torch.no_grad():
        assert torch.equal(torch.vmap(lambda x: x * table(ids))(torch.ones(1))[0], table(ids))
    optimizer.close()


def test_rows_whose_output_gets_no_gradient_are_not_pushed():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    ours, optimizer, _ = twins(4)
    Stop.apply(ours(torch.tensor([[1, 2]]))).sum().backward()
    assert ours.anchor.grad is None
    optimizer.close()


def test_a_bag_that_a_hook_calls_again_learns_from_both_calls():
    ours, optimizer, theirs = twins(64)
    ids = torch.randint(50, (30, 3))
    for bag in (ours, theirs):
        bag.register_forward_hook(lambda bag, given, pooled: pooled.sin() + bag.forward(*given))
    gradpool.torch.lookup({ours: ids})[0].sum().backward()
    theirs(ids).sum().backward()
    assert_same_step(optimizer, theirs)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 9], [0, -1]], ids=str)
def test_offsets_that_pytorch_refuses_are_refused(offsets):
    ours, optimizer, theirs = twins(4)
    for bag in (theirs, ours):
        with pytest.raises((RuntimeError, IndexError)):
            bag(torch.arange(4), torch.tensor(offsets))
    optimizer.close()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_trace_is_refused_since_it_would_ignore_its_ids():
    ours, optimizer, _ = twins(4)
    with fails("FAILED_PRECONDITION", "a trace would keep the rows"):
        torch.jit.trace(ours, torch.tensor([[1, 2]]))
    optimizer.close()


def test_sightings_are_counted_after_admission_is_turned_on():
    table = gradpool.torch.Embedding(2)
    optimizer = DistributedOptimizer(optim.SGD(table.parameters()), table)
    optimizer.model.reconfigure_table("table", admit_after=3)
    table(torch.tensor([1]))
    table(torch.tensor([2, 2, 2, 3, 3]))
    assert optimizer.model.export_rows("table").ids.tolist() == [2]


def test_misuse_is_explained():
    table = gradpool.torch.Embedding(2)
    with fails("FAILED_PRECONDITION", "DistributedOptimizer"):
        table(torch.tensor([1]))
    DistributedOptimizer(optim.SGD(table.parameters()), table)
    with fails("INVALID_ARGUMENT", "integers"):
        table(torch.tensor([1.5]))
    with fails("INVALID_ARGUMENT", "max_rows"):
        gradpool.torch.Embedding(2, sparse=True)


def test_each_occurrence_of_an_id_is_a_sighting():
    net = nn.ModuleDict({"e": gradpool.torch.Embedding(2, admit_after=5, init_scale=1)})
    model = DistributedOptimizer(optim.SGD(net.parameters()), net).model
    ids = torch.tensor([7] * 500 + [8] * 4 + [9] * 3 + [7])
    with torch.no_grad():
        expected = net.e(ids)

    assert torch.equal(net.e(ids), expected)
    assert model.export_rows("e").ids.tolist() == [7]
    net.e(torch.tensor([8, 9]))
    assert model.export_rows("e").ids.tolist() == [7, 8]
    assert net.e(ids[:0]).shape == (0, 2)


@pytest.mark.parametrize("max_age", [0, 1])
@pytest.mark.parametrize("is_joint", [False, True], ids=["module", "lookup"])
def test_a_prefetched_id_is_one_sighting_and_is_fetched_again_only_if_too_old(
    client, is_joint, max_age
):
    net = nn.ModuleDict({"e": gradpool.torch.Embedding(256, admit_after=3)})
    optimizer = DistributedOptimizer(optim.SGD(net.parameters()), net)
    batches = torch.arange(1000).view(5, 200)

    def epoch():
        for ids, later in zip(batches, [*batches[1:], None], strict=True):
            optimizer.zero_grad()
            rows = gradpool.torch.lookup({net.e: ids})[0] if is_joint else net.e(ids)
            if later is not None:
                gradpool.torch.prefetch({net.e: later}, max_age=max_age)
                net.e._prefetches[0].result.result()
            rows.sum().backward()
            optimizer.step()
        return optimizer.model.info().table_rows["e"]

    before = client.info().shards[0].bytes_sent
    assert [epoch(), epoch(), epoch()] == [0, 0, 1000]
    batches_sent = (client.info().shards[0].bytes_sent - before) / (200 * 256 * 4)
    assert batches_sent == pytest.approx(3 * (5 if max_age else 9), abs=1)

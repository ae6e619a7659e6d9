"""EmbeddingBagCollection against TorchRec's own."""

import copy
import sys

import pytest
import torch
from torch import optim
from torch.nn.modules.module import register_module_forward_hook

import gradpool.torch
from gradpool.torch import DistributedOptimizer

from support import ROOT, fails, run

pytestmark = pytest.mark.full

ROWS = 9
BATCH = 4
FEATURES = ["seen", "unused", "user", "liked"]


@pytest.fixture(scope="module")
def torchrec():
    sys.path.append(run(sys.executable, ROOT / "scripts" / "install_torchrec.py").strip())
    import torchrec.models.dlrm

    return torchrec


def config(torchrec, name, dim=4, **options):
    return torchrec.EmbeddingBagConfig(ROWS, dim, name, **options)


def batch(torchrec, seed, is_weighted=False):
    torch.manual_seed(seed)
    lengths = torch.randint(4, [len(FEATURES) * BATCH], dtype=torch.int32)
    ids = torch.randint(ROWS, [lengths.sum()], dtype=torch.int32)
    weights = torch.rand(len(ids)) if is_weighted else None
    return torchrec.KeyedJaggedTensor(FEATURES, ids, weights, lengths)


def wrap(net, ours, theirs):
    """Gives `ours`, which is in `net`, the rows of `theirs`."""
    optimizer = DistributedOptimizer(optim.SGD(net.parameters(), lr=0.1), net)
    names = {module: name for name, module in net.named_modules()}
    for name, bag in ours.embedding_bags.items():
        rows = theirs.embedding_bags[name].weight.detach()
        optimizer.model.import_rows(names[bag], torch.arange(ROWS), rows)
    return optimizer


def train(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("is_weighted", [False, True])
def test_shared_tables_and_features_train_as_in_torchrec(cluster, torchrec, is_weighted):
    pooling = torchrec.PoolingType.SUM if is_weighted else torchrec.PoolingType.MEAN
    tables = [
        config(torchrec, "films", feature_names=["liked", "seen"], pooling=pooling),
        config(torchrec, "user", dim=2),
        config(torchrec, "taste", dim=3, feature_names=["liked"]),
    ]
    ours = gradpool.torch.EmbeddingBagCollection(copy.deepcopy(tables), is_weighted)
    theirs = torchrec.EmbeddingBagCollection(tables, is_weighted)
    optimizers = wrap(ours, ours, theirs), optim.SGD(theirs.parameters(), lr=0.1)

    for step in range(5):
        got, expected = (net(batch(torchrec, step, is_weighted)) for net in (ours, theirs))
        assert got.keys() == expected.keys() == ["liked@films", "seen", "user", "liked@taste"]
        torch.testing.assert_close(got.to_dict(), expected.to_dict())
        for optimizer, pooled in zip(optimizers, (got, expected), strict=True):
            train(optimizer, (pooled.values() - 1).square().mean())


def test_torchrecs_dlrm_trains_unchanged_with_one_lookup_a_step(server, torchrec, monkeypatch):
    tables = [config(torchrec, "films", feature_names=["liked", "seen"]), config(torchrec, "user")]
    ours = gradpool.torch.EmbeddingBagCollection(tables, device=torch.device("meta"))
    theirs = torchrec.EmbeddingBagCollection(tables)
    net, plain = (torchrec.models.dlrm.DLRM(bags, 3, [4], [5, 1]) for bags in (ours, theirs))
    plain.load_state_dict(net.state_dict(), strict=False)
    optimizers = wrap(net, ours, theirs), optim.SGD(plain.parameters(), lr=0.1)
    model, lookups = optimizers[0].model, []
    send = model._lookup
    monkeypatch.setattr(model, "_lookup", lambda *given: lookups.append(given) or send(*given))

    for step in range(5):
        inputs = torch.rand(BATCH, 3), batch(torchrec, step)
        logits = net(*inputs), plain(*inputs)
        torch.testing.assert_close(*logits)
        for optimizer, one in zip(optimizers, logits, strict=True):
            train(optimizer, (one - 1).square().mean())
    assert len(lookups) == 5


@pytest.mark.parametrize("way", ["hook", "global hook", "forward"])
def test_what_is_put_around_a_tables_bag_is_called(server, torchrec, way, request):
    tables = [config(torchrec, "films", feature_names=["liked", "seen"]), config(torchrec, "user")]
    ours = gradpool.torch.EmbeddingBagCollection(tables)
    optimizer = DistributedOptimizer(optim.SGD(ours.parameters()), ours)
    expected, bag = ours(batch(torchrec, 0)).to_dict(), ours.embedding_bags["user"]

    def double(module, _, pooled):
        return 2 * pooled if module is bag else None

    if way == "forward":
        bag.forward = lambda *given: 2 * type(bag).forward(bag, *given)
    else:
        add = bag.register_forward_hook if way == "hook" else register_module_forward_hook
        request.addfinalizer(add(double).remove)
    got = ours(batch(torchrec, 0))
    torch.testing.assert_close(got.to_dict(), {**expected, "user": 2 * expected["user"]})
    got.values().sum().backward()
    assert bag.anchor.grad.sum() == 2 * 4 * len(batch(torchrec, 0)["user"].values())
    optimizer.close()


def test_a_batch_of_distinct_bags_is_spread_over_its_samples(server, torchrec):
    tables = [config(torchrec, "films", feature_names=["liked", "seen"])]
    ours = gradpool.torch.EmbeddingBagCollection(tables)
    theirs = torchrec.EmbeddingBagCollection(tables)
    optimizer = wrap(ours, ours, theirs)
    features = torchrec.KeyedJaggedTensor(
        ["seen", "liked"],
        torch.tensor([1, 2, 3, 4, 5]),
        lengths=torch.tensor([2, 1, 2]),
        stride_per_key_per_rank=[[1], [2]],
        inverse_indices=(["seen", "liked"], torch.tensor([[0, 0, 0], [1, 0, 1]])),
    )
    torch.testing.assert_close(ours(features).to_dict(), theirs(features).to_dict())
    optimizer.close()


@pytest.mark.parametrize("kind", ["FP32", "FP16"])
def test_new_rows_have_the_type_and_the_range_of_the_config(server, torchrec, kind):
    table = config(torchrec, "user", dim=500, data_type=torchrec.DataType[kind])
    bags = gradpool.torch.EmbeddingBagCollection([table], is_weighted=True)
    optimizer = DistributedOptimizer(optim.SGD(bags.parameters()), bags)

    assert bags(batch(torchrec, 0, is_weighted=True)).values().dtype == torch.float32
    rows = optimizer.model.export_rows("embedding_bags.user").values
    assert rows.itemsize == int(kind[2:]) // 8
    assert (rows.min(), rows.max()) == pytest.approx((-1 / 3, 1 / 3), abs=0.01)


def test_what_cannot_be_carried_over_is_named(server, torchrec):
    def collection(*given, **options):
        table = config(torchrec, "user", **options)
        return gradpool.torch.EmbeddingBagCollection([table], *given)

    for options in ({"init_fn": torch.nn.init.normal_}, {"weight_init_min": 0.0}):
        with fails("INVALID_ARGUMENT", "'user'.*init_scale="):
            collection(**options)
    with fails("INVALID_ARGUMENT", "INT8"):
        collection(data_type=torchrec.DataType.INT8)
    with fails("INVALID_ARGUMENT", "pools by mean"):
        collection(True, pooling=torchrec.PoolingType.MEAN)
    with fails("INVALID_ARGUMENT", "two tables"):
        gradpool.torch.EmbeddingBagCollection([config(torchrec, "user")] * 2)
    with fails("INVALID_ARGUMENT", "lacks.*'age'"):
        collection(feature_names=["age"])(batch(torchrec, 0))
    with fails("INVALID_ARGUMENT", "no weights"):
        collection(True)(batch(torchrec, 0))

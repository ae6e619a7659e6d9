"""What trains in plain PyTorch trains here: wrappers, and all that a state_dict() can hold."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import gradpool.torch
from gradpool.torch import DistributedOptimizer, ElasticLoader

from support import ROOT, in_threads
from torch_support import ADAM, MOMENTUM, assert_same_weights, mlp, train

pytestmark = [
    pytest.mark.usefixtures("server"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:.*(reduce_range|torch.distributed is|Sparse CSR)"),
]


def batch(step):
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(step))


def loss(net, step):
    return net(batch(step)).abs().square().mean()


def wrap(net, make=ADAM, **settings):
    return DistributedOptimizer(make(net.parameters()), net, **settings)


def assert_same_state(got, want):
    assert got.keys() == want.keys()
    for key, value in want.items():
        if not isinstance(value, torch.Tensor):
            assert got[key] == value, key
            continue
        assert (got[key].dtype, got[key].shape) == (value.dtype, value.shape), key
        pair = [tensor.detach().to_dense() for tensor in (got[key], value)]
        if not (value.dtype.is_complex or value.dtype == torch.float32):
            pair = [tensor.flatten().view(torch.uint8) for tensor in pair]
        torch.testing.assert_close(*pair, msg=key, atol=1e-5, rtol=1e-4)


class Constant(nn.Linear):
    def __init__(self, make, is_parameter):
        super().__init__(4, 2)
        value = make(torch.randn(3, 5).abs() * 9)
        if is_parameter:
            self.constant = nn.Parameter(value, requires_grad=False)
        else:
            self.register_buffer("constant", value)


class Annealed(nn.Linear):
    def __init__(self, pack):
        super().__init__(4, 2)
        self.pack, self.temperature = pack, 8.0

    def forward(self, x):
        self.temperature /= 2
        return super().forward(x) / self.temperature

    def get_extra_state(self):
        return self.pack([self.temperature])

    def set_extra_state(self, state):
        self.temperature = float(state[0])


class Changing(nn.Linear):
    """Its buffers appear, grow, go, and pass through infinity."""

    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("scale", None)
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("gone", torch.ones(2))
        self.register_buffer("least", torch.full([2], torch.inf))

    def forward(self, x):
        if self.scale is None:
            self.scale, self.gone = x.abs().amax(0), None
            self.register_buffer("late", x[0].to(torch.int8))
        self.history = torch.cat([self.history, x[0, :1]])
        self.least[0] = min(self.least[0], x.min())
        return super().forward(x / self.scale)


class MadeUp(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "calls"] = torch.tensor(self.calls)

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.calls = int(state.pop(prefix + "calls"))
        super()._load_from_state_dict(state, prefix, *arguments)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(3, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.gain)


def quantization_aware():
    from torch.ao import quantization

    net = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(net.train())


DTYPES = [
    "complex64",
    "float8_e4m3fn",
    "float8_e5m2",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "uint32",
    "uint64",
    "bool",
]
NETS = {
    **{
        f"{dtype} {kind}": partial(
            Constant, lambda t, d=dtype: t.to(getattr(torch, d)), kind == "frozen"
        )
        for dtype in DTYPES
        for kind in ("buffer", "frozen")
    },
    "sparse buffer": partial(Constant, torch.Tensor.to_sparse, False),
    "compressed rows": partial(Constant, torch.Tensor.to_sparse_csr, False),
    "extra state": partial(Annealed, torch.tensor),
    "changing buffers": Changing,
    "made-up key": MadeUp,
    "complex parameter": Spectral,
    "quantization-aware": quantization_aware,
}


def made(make, seed):
    torch.manual_seed(seed)
    return make()


@pytest.mark.parametrize("kind", NETS)
def test_all_of_a_state_dict_trains_reaches_joiners_and_is_exported(cluster, kind):
    plain, net, late = (made(NETS[kind], seed) for seed in (0, 0, 1))
    train(plain, ADAM(plain.parameters()), range(3), loss=loss)
    with wrap(net) as optimizer:
        train(net, optimizer, range(3), loss=loss)
        optimizer.model.checkpoint()
    assert_same_state(net.state_dict(), plain.state_dict())
    assert_same_state(cluster.export(), plain.state_dict())

    cluster.stop()
    cluster.start()
    with wrap(late) as optimizer:
        assert_same_state(late.state_dict(), plain.state_dict())
        train(late, optimizer, range(3, 4), loss=loss)
        assert optimizer.accepted


@pytest.mark.parametrize("kind", ["changing buffers", "quantization-aware"])
@pytest.mark.parametrize("has_run", [(True, False), (False, True)])
def test_workers_may_be_wrapped_before_or_after_their_buffers_have_their_shapes(kind, has_run):
    nets = [made(NETS[kind], seed) for seed in range(2)]
    for net, runs in zip(nets, has_run, strict=True):
        if runs:
            net(batch(9))
    optimizers = [wrap(net, quorum=2) for net in nets]
    in_threads(2, lambda i: train(nets[i], optimizers[i], [i, i + 2], loss=loss))
    assert_same_state(nets[0].state_dict(), nets[1].state_dict())


def test_extra_state_of_any_plain_kind_is_agreed_and_goes_back_with_a_load(cluster):
    first, second = (Annealed(list) for _ in range(2))
    with wrap(first, quorum=1) as leader, wrap(second, quorum=1) as follower:
        train(first, leader, range(1), loss=loss)
        saved = copy.deepcopy((first.state_dict(), leader.state_dict()))
        train(first, leader, range(2), loss=loss)
        train(second, follower, range(1), loss=loss)
        assert (follower.accepted, second.temperature) == (False, 1)
        first.load_state_dict(saved[0])
        leader.load_state_dict(saved[1])
        follower.pull()
        assert second.temperature == 4
        leader.model.checkpoint()
    assert torch.load(io.BytesIO(cluster.export()["_extra_state"].numpy().tobytes())) == [4]


class Unknown(list):
    pass


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (partial(Annealed, Unknown), "_extra_state"),
        (partial(Annealed, lambda _: lambda: None), "_extra_state"),
        (partial(Annealed, lambda _: torch.zeros(3_000_000)), "_extra_state"),
        (partial(Constant, lambda t: t.to("meta"), False), "constant"),
    ],
)
def test_what_cannot_travel_is_an_error_that_names_the_key(make, key):
    with pytest.raises(gradpool.Error, match=key):
        wrap(make())


def test_a_reassigned_buffer_is_averaged_and_what_it_was_a_view_of_is_left_alone():
    def work(rank):
        net, x = nn.Linear(4, 2), batch(rank)
        net.register_buffer("last", torch.zeros(4))
        optimizer = wrap(net, quorum=2)
        net.last = x[-1]
        net(x).sum().backward()
        optimizer.step()
        assert torch.equal(x, batch(rank))
        return net.last

    for last in in_threads(2, work):
        torch.testing.assert_close(last, (batch(0)[-1] + batch(1)[-1]) / 2)


def test_a_complex_parameters_state_moves_to_pytorch_and_back():
    nets = [made(Spectral, 0) for _ in range(3)]
    state = None
    for i, optimizer in enumerate(
        [wrap(nets[0]), ADAM(nets[0].parameters()), wrap(nets[1], name="b")]
    ):
        net = nets[i // 2]
        if state:
            net.load_state_dict(nets[0].state_dict())
            optimizer.load_state_dict(state)
        train(net, optimizer, range(2 * i, 2 * i + 2), loss=loss)
        state = optimizer.state_dict()
    train(nets[2], ADAM(nets[2].parameters()), range(6), loss=loss)
    assert_same_weights(nets[1], nets[2])


def wrap_parts(net):
    net[0], net[2] = torch.compile(net[0], backend="eager"), checkpoint_wrapper(net[2])
    return net


@pytest.mark.parametrize(
    "wrapper", [partial(torch.compile, backend="eager"), nn.DataParallel, wrap_parts]
)
def test_a_wrapped_net_and_a_plain_one_are_one_model(cluster, wrapper):
    net, plain = wrapper(mlp(0)), mlp(1)
    with wrap(net) as optimizer:
        train(net, optimizer, range(2))
        optimizer.model.checkpoint()
    wrap(plain).close()
    assert_same_state(cluster.export(), plain.state_dict())
    torch.testing.assert_close(list(plain.parameters()), list(net.parameters()))


@pytest.mark.parametrize("compiles", [True, False])
def test_a_job_saved_under_the_names_of_format_1_resumes(tmp_path, cluster, compiles):
    """tests/checkpoint/data/README.md says how it was made."""
    cluster.restore_from(ROOT / "tests/checkpoint/data/format-1-compiled")
    net = nn.Sequential(gradpool.torch.Embedding(1), nn.Linear(1, 1), nn.Linear(1, 1))
    net[2].weight = net[1].weight
    assert cluster.export()["_orig_mod.2.weight"] == 2
    with wrap(torch.compile(net, backend="eager") if compiles else net, optim.SGD) as optimizer:
        assert (optimizer.global_step, net[1].weight, net[0](torch.tensor([7]))) == (1, 2, 3)
        net(torch.tensor([7])).sum().backward()
        optimizer.step()
        assert optimizer.accepted


def test_a_batch_of_weight_0_harms_nobody_though_its_loss_is_nan():
    def work(rank):
        net = made(lambda: nn.BatchNorm1d(4), 0)
        optimizer = wrap(net, quorum=2, compression="int8")
        value = net(batch(0) * (torch.nan if rank else 1)).sin().sum()
        value.backward()
        optimizer.step(weight=1 - rank, metrics={"loss": value})
        return net, optimizer.result.metrics

    (good, metrics), (bad, _) = in_threads(2, work)
    plain = nn.BatchNorm1d(4)
    train(plain, ADAM(plain.parameters()), [0], loss=lambda net, _: net(batch(0)).sin().sum())
    assert_same_weights(good, plain)
    assert_same_weights(bad, plain)
    assert np.isfinite(metrics["loss"])


def test_an_unsigned_hash_names_one_row_everywhere(cluster):
    hashes = [2**64 - 1, 2**63, 5]
    ids = np.array(hashes, np.uint64)
    table = gradpool.torch.Embedding(1, init="zeros", padding_idx=2**63 + 1)
    with wrap(table, partial(optim.SGD, lr=1)) as optimizer:
        table(torch.from_numpy(np.append(ids, np.uint64(2**63 + 1)))).sum().backward()
        optimizer.step()
        model = optimizer.model
        model.step({"table": gradpool.IndexedSlices(hashes, np.ones((3, 1)))}, 1)
        for spelling in (
            ids,
            hashes,
            ids.view(np.int64),
            torch.from_numpy(ids),
            [-1, 2**63, ids[2]],
        ):
            assert model.lookup({"table": spelling}).rows["table"].tolist() == [[-2]] * 3
        model.import_rows("table", ids, np.ones((3, 1)))
        assert sorted(model.export_rows("table").ids.view(np.uint64)) == sorted(
            [*hashes, 2**63 + 1]
        )


@pytest.mark.parametrize(
    "make", [ADAM, MOMENTUM, optim.SGD, optim.RMSprop, optim.Adagrad, optim.NAdam]
)
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoint_takes_no_step_and_resumes_from_its_files(tmp_path, make, flatten):
    def start(name):
        net = made(lambda: nn.Sequential(gradpool.torch.Embedding(2), nn.Linear(2, 1)), 0)
        optimizer = wrap(net, make, name=name)
        return net, optimizer, iter(ElasticLoader(range(12), 2, optimizer=optimizer))

    def fit(net, optimizer, batches, steps):
        train(net, optimizer, range(steps), loss=lambda net, _: net(next(batches)).sin().sum())
        optimizer.zero_grad()

    def state_of(net, optimizer, _):
        return dict(zip("mo", get_state_dict(net, optimizer, options=options), strict=True))

    if flatten and not hasattr(StateDictOptions, "flatten_optimizer_state_dict"):
        pytest.skip("this PyTorch cannot flatten")
    options = StateDictOptions(**{"flatten_optimizer_state_dict": True} if flatten else {})
    straight, saver, resumed = map(start, ("straight", "saver", "resumed"))
    fit(*straight, 6)
    fit(*saver, 3)
    dcp.save(state_of(*saver), checkpoint_id=tmp_path)
    fit(*saver, 3)
    state = state_of(*resumed)
    if torch.__version__ < "2.4":  # Its `load` fills in only the tensors of a plain dict.
        dcp.load_state_dict(state, dcp.FileSystemReader(tmp_path), no_dist=True)
    else:
        dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        *resumed[:2], model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )
    fit(*resumed, 3)

    for net, optimizer, _ in (saver, resumed):
        assert optimizer.global_step == 6
        with torch.no_grad():
            torch.testing.assert_close(net(torch.arange(12)), straight[0](torch.arange(12)))


@pytest.mark.parametrize("make", [ADAM, MOMENTUM, optim.SGD, optim.NAdam])
def test_distributed_checkpoint_resumes_a_net_with_no_table(make):
    def fit(net, optimizer):
        train(net, optimizer, range(3), loss=lambda net, _: net(torch.ones(2)).sin().sum())
        optimizer.zero_grad()

    nets = [made(lambda: nn.Linear(2, 1), seed) for seed in range(2)]
    saver, resumed = ((net, wrap(net, make, name=f"net {i}")) for i, net in enumerate(nets))
    fit(*saver)
    weights, state = get_state_dict(*saver)
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state)
    fit(*saver)
    fit(*resumed)
    assert resumed[1].global_step == 6
    torch.testing.assert_close(nets[1].state_dict(), nets[0].state_dict())


def test_a_distributed_checkpoint_of_which_only_the_tensors_were_loaded_is_refused():
    net = nn.Linear(2, 1)
    optimizer = wrap(net, optim.Adam)
    _, fresh = get_state_dict(net, optimizer)
    train(net, optimizer, range(2), loss=lambda net, _: net(torch.ones(2)).sum())
    weights, state = get_state_dict(net, optimizer)
    state["state"]["weight"]["gradpool"] = fresh["state"]["weight"]["gradpool"]
    with pytest.raises(gradpool.InvalidArgumentError, match="only the tensors"):
        set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert optimizer.global_step == 2

"""ElasticLoader, and the promise Counted."""

import io
import itertools
import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import gradpool
from gradpool.torch import ElasticLoader

from counting import Counter, stream_of
from support import fails, in_threads, wait_until

pytestmark = [
    pytest.mark.usefixtures("server"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

LENGTHS = [33, 1, 0, 17, 9, 40, 3]
SIZE = sum(LENGTHS)
KINDS = pytest.mark.parametrize("data", [None, stream_of(LENGTHS)], ids=["indexed", "stream"])


def sizes(batches):
    return sorted(map(len, batches))


@KINDS
@pytest.mark.parametrize("per_step", [1, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_counted_workers_share_the_batches_of_one_data_loader(data, per_step, drop_last):
    def work(_):
        worker = Counter(SIZE, start_quorum=3)
        with worker.optimizer:
            worker.optimizer.skip()  # Steps wait for it from now on, so no batch comes twice.
            loader = worker.loader(8, data, drop_last=drop_last)
            return [worker.train(loader, per_step) for _ in range(2)]

    first, second = (
        [*itertools.chain(*shares)] for shares in zip(*in_threads(3, work), strict=True)
    )

    for epoch in (first, second):
        assert sizes(epoch) == sizes(DataLoader(range(SIZE), 8, drop_last=drop_last))
        assert len({*itertools.chain(*epoch)}) == sum(sizes(epoch))


def test_each_epoch_has_an_order_of_its_own():
    def read(file, epoch):
        return [(file + epoch + i) % 4 + file for i in range(4)]

    for name, data in {
        "indexed": None,
        "stream": gradpool.Stream([0, 4], read, by_epoch=True),
    }.items():
        worker = Counter(8, name=name)
        loader = worker.loader(2, data)
        assert sorted(worker.train(loader)) != sorted(worker.train(loader))
        assert worker.counts() == {2}


def test_counted_a_batch_is_the_same_whoever_gets_it():
    alone = Counter(SIZE, name="alone")
    shares = in_threads(2, lambda _: (w := Counter(SIZE, start_quorum=2)).train(w.loader(8)))
    assert sorted(itertools.chain(*shares)) == sorted(alone.train(alone.loader(8)))


def test_workers_in_step_take_as_many_steps_as_the_loader_is_long(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")

    def work(_):
        worker = Counter(SIZE)
        loader = worker.loader(8, num_workers=1, prefetch_factor=20)
        worker.train(loader)
        return len(loader), worker.optimizer.global_step

    assert in_threads(3, work) == [(5, 5)] * 3


@KINDS
def test_counted_a_stale_batch_is_trained_on_again(data):
    slow, fast = Counter(SIZE, quorum=1), Counter(SIZE, quorum=1)
    batches = iter(slow.loader(8, data))
    slow.backward(next(batches))
    fast.train(itertools.islice(fast.loader(8, data), 1))
    slow.step()
    assert not slow.optimizer.accepted
    slow.train(batches)
    assert slow.counts() == {1}


def test_counted_a_pass_does_not_end_on_a_stale_tail():
    slow, fast = Counter(16, quorum=1), Counter(16, quorum=1)
    batches = iter(slow.loader(8))
    slow.backward(next(batches))
    fast.train(itertools.islice(fast.loader(8), 1))

    assert len(slow.train(batches, per_step=100)) == 1
    assert slow.optimizer.accepted and slow.counts() == {1}


@KINDS
@pytest.mark.parametrize("processes", [0, 2])
def test_counted_what_a_lost_worker_had_prefetched_goes_to_another(data, processes):
    lost, heir = Counter(SIZE), Counter(SIZE)
    batches = iter(lost.loader(4, data, num_workers=processes))
    lost.train(itertools.islice(batches, 5))
    lost.backward(next(batches))
    lost.optimizer.close()
    heir.train(heir.loader(4, data, num_workers=processes))
    assert heir.counts() == {1}


@KINDS
def test_counted_a_job_resumes_in_mid_epoch_from_its_own_file_on_a_new_server(data):
    first, file = Counter(SIZE), io.BytesIO()
    loader = first.loader(8, data)
    first.train(loader)
    first.train(itertools.islice(loader, 4))
    torch.save(first.save(), file)

    with gradpool.Server() as server:
        second = Counter(SIZE, address=server.address)
        second.load(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        loader = second.loader(8, data)
        assert [len(second.train(loader)) for _ in range(3)] == [0, 9, 13]
        assert second.counts() == {3}


@KINDS
def test_counted_a_daemon_that_goes_back_some_epochs_loses_nothing(cluster, data):
    worker = Counter(SIZE)
    loader = worker.loader(8, data)

    def with_faults():
        for count, batch in enumerate(itertools.chain(*[loader] * 4)):
            if count == 3:
                worker.optimizer.model.checkpoint("early")
            if count == 42:
                cluster.go_back_to("early")
            yield batch

    worker.train(with_faults())
    assert (worker.counts(), worker.optimizer.global_step) == ({4}, 4 * 13)
    worker.optimizer.close()


def test_a_job_that_begins_at_a_later_epoch_is_not_served_the_earlier_ones():
    worker = Counter(SIZE)
    loader = worker.loader(8)
    for epoch in (5, 1000):
        loader.set_epoch(epoch)
        worker.train(loader)
    assert (worker.counts(), loader.epoch) == ({2}, 1001)


@pytest.mark.parametrize("drop", ["weight", "skip", "overflow", "continue"])
def test_counted_a_batch_that_is_dropped_on_purpose_does_not_return(drop):
    worker, scaler = Counter(24), torch.amp.GradScaler("cpu", init_scale=1)
    for i, batch in enumerate(worker.loader(8, shuffle=False)):
        if i != 1:
            worker.train([batch])
        elif drop == "skip":
            worker.optimizer.skip()
        elif drop != "continue":
            scaler.scale(worker.net.counts.sum() * math.nan).backward()
            worker.step(weight=0) if drop == "weight" else scaler.step(worker.optimizer)
            worker.optimizer.zero_grad()
    assert worker.net.counts.tolist() == [1] * 8 + [0] * 8 + [1] * 8
    assert worker.optimizer.model.info().epochs["data"].finished == 1


def test_counted_a_refused_batch_returns_unless_its_push_is_made_again():
    worker = Counter(24)
    for i, batch in enumerate(worker.loader(8)):
        worker.backward(batch)
        if i < 2:
            with fails("INVALID_ARGUMENT", "weight"):
                worker.optimizer.step(weight=-1)
        worker.optimizer.zero_grad() if i == 0 else worker.step()
    assert worker.counts() == {1}


def test_counted_a_peek_or_a_break_loses_and_repeats_nothing():
    worker = Counter(SIZE)
    loader = worker.loader(8)
    next(iter(loader))
    worker.train([next(iter(loader))])
    for i, batch in enumerate(loader):
        if i == 2:
            break
        worker.backward(batch)
    worker.train(loader, per_step=2)
    assert worker.counts() == {1}


def test_counted_a_tail_that_the_loop_discards_is_served_again():
    worker = Counter(24)
    loader = worker.loader(8)
    for i, batch in enumerate(loader):
        worker.backward(batch)
        if i == 1:
            worker.step()
    worker.optimizer.zero_grad()
    worker.train(loader)
    assert worker.counts() == {2}


def test_a_worker_that_has_broken_out_of_its_pass_holds_nothing():
    idle, busy = Counter(SIZE), Counter(SIZE)
    next(iter(idle.loader(8, num_workers=1)))
    busy.train(busy.loader(8))
    assert busy.counts() == {1}


def test_counted_a_wrapper_that_reads_ahead_says_which_batch_the_loop_holds():
    def one_ahead(loader):
        pairs = loader.read_ahead()
        current = next(pairs, None)
        while current:
            (batch, begin), current = current, next(pairs, None)
            begin()
            yield batch

    lost, heir = Counter(SIZE), Counter(SIZE)
    batches = one_ahead(lost.loader(8))
    lost.train(itertools.islice(batches, 3))
    lost.optimizer.close()
    heir.train(one_ahead(heir.loader(8)))
    assert heir.counts() == {1}


@pytest.mark.parametrize("per_step", [1, 4])
@pytest.mark.parametrize("processes", [0, 2])
def test_the_ledger_adds_no_call_to_a_step(per_step, processes):
    class Spy:
        """Counts the times that the C++ loader had to ask the server."""

        calls = 0

        def __getattr__(self, name):
            return getattr(native, name)

        def await_batch(self, *arguments):
            outcome, job = native.await_batch(*arguments)
            self.calls += job is not None
            return outcome, job

    worker, spy = Counter(4000), Spy()
    loader = worker.loader(8, num_workers=processes)
    native, passes = loader._bind(worker.optimizer)
    loader._bound = loader._bound[0], spy, passes
    batches = iter(loader)
    worker.train(itertools.islice(batches, 20), per_step)
    before = spy.calls
    worker.train(itertools.islice(batches, 400), per_step)
    assert spy.calls == before > 0


def test_an_idle_worker_holds_up_no_step_of_its_other_optimizer():
    def work(_):
        first, second = (Counter(9, name=name, start_quorum=2) for name in "ab")
        second.optimizer.skip()
        for batch in first.loader(3):
            second.train([batch])
            first.train([batch])
        return first.counts() | second.counts()

    assert in_threads(2, work) == [{1}, {1}]


@pytest.mark.parametrize(
    ("other", "shown"),
    [
        ({"data": range(99)}, "103 samples.*99 samples"),
        ({"seed": 1}, "seed 0.*seed 1"),
        ({"batch_size": 4}, "batch_size 8.*batch_size 4"),
    ],
)
def test_workers_that_differ_under_one_name_get_an_error_that_shows_both(other, shown):
    first, second = Counter(SIZE), Counter(SIZE)
    next(iter(first.loader(8)))
    with fails("INVALID_ARGUMENT", shown):
        next(iter(second.loader(**{"batch_size": 8, **other})))
    assert len(next(iter(second.loader(**{"batch_size": 8, **other}, name="other")))) > 1


def test_a_pass_that_would_train_on_nothing_or_on_other_data_is_an_error():
    worker = Counter(16)
    for _ in range(2):
        worker.train(worker.loader(8))
    assert worker.counts() == {2}
    loader = worker.loader(8)
    loader.set_epoch(1)
    with fails("FAILED_PRECONDITION", "epoch 1.*already"):
        list(loader)
    with fails("INVALID_ARGUMENT", "name="):
        list(worker.loader(8, list(range(16))))


@KINDS
def test_a_pass_under_no_grad_has_all_the_data_and_counts_nothing(data):
    worker = Counter(SIZE)
    loader = worker.loader(8, data)
    with torch.no_grad():
        assert torch.cat(list(loader)).tolist() == list(range(SIZE))
    assert (loader.epoch, worker.optimizer.model.info().epochs) == (0, {})


class Marked(torch.utils.data.Dataset):
    mark = None

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index, self.mark


def mark(worker):
    get_worker_info().dataset.mark = f"process {worker}"


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_options_of_a_data_loader_mean_what_they_meant(context):
    worker = Counter(6)
    options = {"worker_init_fn": mark, "multiprocessing_context": context, "collate_fn": dict}
    loader = worker.loader(2, Marked(), num_workers=1, persistent_workers=True, **options)
    for _ in range(2):
        for batch in loader:
            assert set(batch.values()) == {"process 0"}
            worker.train([torch.tensor(list(batch))])
    assert worker.counts() == {2}


def test_with_no_batch_size_each_sample_is_a_batch():
    worker = Counter(5)
    batches = worker.train(worker.loader(None, [np.array([0, 1, 2]), np.array([3, 4])]))
    assert (sorted(batches), worker.counts()) == ([[0, 1, 2], [3, 4]], {1})


def test_misuse_is_explained():
    with fails("INVALID_ARGUMENT", "gradpool.Stream"):
        ElasticLoader(type("Endless", (IterableDataset,), {"__iter__": None})())
    with fails("INVALID_ARGUMENT", "Subset"):
        ElasticLoader(range(4), sampler=[0])
    with fails("INVALID_ARGUMENT", "num_worker"):
        ElasticLoader(range(4), num_worker=2)
    with fails("INVALID_ARGUMENT", "batch_size is 0"):
        ElasticLoader(range(4), 0)
    with fails("FAILED_PRECONDITION", "optimizer="):
        both = Counter(4, name="a"), Counter(4, name="b")
        list(ElasticLoader(range(len(both))))


@KINDS
def test_counted_numpy_workers_get_the_same(connect, data):
    def work(rank):
        model = connect().model(
            "m", {"w": np.zeros(SIZE)}, optimizer=gradpool.SGD(lr=1), reduction="sum", backups=1
        )
        loader, now = model.loader(data or SIZE, 8), model.pull()
        for batch in itertools.chain(loader, loader):
            samples = batch.indices if data is None else batch.samples
            if rank == 0 and batch.epoch == 0:
                # Slow enough to be stale, unless the others have nothing left to do.
                wait_until(lambda n=now: (i := model.info()).step > n.step or i.num_waiting == 2)
            now = model.step({"w": -np.eye(SIZE)[samples].sum(0)}, now.step)
        model.leave()
        return set(model.pull().variables["w"])

    assert in_threads(3, work) == [{2}] * 3


def test_passes_that_stop_at_their_last_batch_are_each_of_a_new_epoch():
    worker = Counter(32)
    a, b = worker.loader(4, range(16), name="a"), worker.loader(4, range(16, 32), name="b")
    for _ in range(3):
        assert len(worker.train(map(torch.cat, zip(a, b, strict=False)))) == 4
    assert worker.counts() == {3}


def test_a_tail_does_not_name_the_batch_at_which_the_loop_broke():
    worker = Counter(16)
    loader = worker.loader(4)
    for i, batch in enumerate(loader):
        if i == 2:
            break
        worker.backward(batch)
    worker.step()
    worker.train(loader)
    assert worker.counts() == {1}


def test_a_batch_that_was_looked_at_is_not_named_by_a_pass_over_other_data():
    worker = Counter(32)
    a, b = worker.loader(4, range(16), name="a"), worker.loader(4, range(16, 32), name="b")
    next(iter(b))
    worker.train(a)
    worker.train(b)
    assert worker.counts() == {1}


def test_single_batches_of_two_loaders_are_both_named():
    worker = Counter(16)
    a, b = worker.loader(4, range(8), name="a"), worker.loader(4, range(8, 16), name="b")
    for _ in range(2):
        worker.train([torch.cat([next(iter(a)), next(iter(b))])])
    assert worker.counts() == {1}


@pytest.mark.parametrize("order", [1, -1])
def test_a_stale_tail_frees_the_batches_of_every_loader_that_its_gradients_had(order):
    worker, other = Counter(24), Counter(24)
    short, long = worker.loader(4, range(8), name="a"), worker.loader(4, range(8, 24), name="b")
    for i, pair in enumerate(zip(*[short, long][::order], strict=False)):
        worker.backward(torch.cat(pair))
        if i == 0:
            other.optimizer.skip()
            other.optimizer.leave()
    worker.step()
    worker.train(long)
    assert worker.counts() == {1}


def test_the_step_of_a_tail_ends_with_its_epoch():
    def work(_):
        worker, seen = Counter(26, start_quorum=3), []
        with worker.optimizer:
            loader = worker.loader(1)
            for _ in range(6):
                worker.train(loader, 3)
                seen.append(worker.net.counts.min().item())
        return seen

    for seen in in_threads(3, work):
        assert all(least > epoch for epoch, least in enumerate(seen))


def test_a_tail_that_is_never_pushed_is_told_of():
    worker = Counter(12)
    for i, batch in enumerate(worker.loader(4)):
        worker.backward(batch)
        if i == 1:
            worker.step()
    with pytest.warns(gradpool.GradpoolWarning, match="never pushed"):
        worker.optimizer.close()


def test_a_pass_that_computes_no_gradient_counts_nothing():
    worker = Counter(8)
    training, validation = worker.loader(4), worker.loader(4, range(12), name="validation")
    assert len(list(training)) == 2
    for _ in range(2):
        worker.train(training)
        assert len(list(validation)) == 3
    assert worker.counts() == {2}
    assert worker.optimizer.model.info().epochs["validation"].finished == 0


def test_a_pass_keeps_a_buffer_that_was_set_before_it():
    net = torch.nn.Linear(1, 1)
    net.register_buffer("temperature", torch.ones(1))
    optimizer = gradpool.torch.DistributedOptimizer(torch.optim.SGD(net.parameters(), 1), net)
    loader, seen = ElasticLoader([0], optimizer=optimizer), []
    for epoch in range(3):
        net.temperature.fill_(epoch)
        optimizer.model.set_hyperparameters(lr=1 / (2 + epoch))  # News, for which the pass pulls.
        for _ in loader:
            seen.append(net.temperature.item())
            net.weight.sum().backward()
            optimizer.step()
    assert seen == [0, 1, 2]

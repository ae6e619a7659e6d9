"""Following a table's changes, deleting and expiring rows, and starting from another model."""

import copy
import pickle
import threading
import time

import numpy as np
import pytest

import gradpool
from gradpool import Adagrad, Adam, IndexedSlices, Mirror, Table

from support import PATIENCE, fails, in_threads, wait_until


@pytest.fixture
def client(cluster):
    with gradpool.connect(default_timeout=PATIENCE) as client:
        yield client


def open_table(client, name="m", dim=2, **options):
    tables = {"t": Table(dim, **options)}
    return client.model(name, tables=tables, optimizer=gradpool.SGD(lr=1), max_staleness=None)


def train(model, ids, dim=2):
    step = model.lookup({"t": ids}).step
    return model.step({"t": IndexedSlices(ids, np.ones((len(ids), dim)))}, step)


def ids_of(model):
    return model.export_rows("t").ids.tolist()


def assert_mirrors(mirror, model):
    """Catches up, and returns the changes."""
    changes = model.changes("t", since=mirror.cursor)
    mirror.apply(changes)
    rows = model.state_dict()["tables"]["t"]
    assert len(mirror) == len(rows["ids"])
    np.testing.assert_array_equal(mirror.lookup(rows["ids"], np.nan).rows, rows["values"])
    return changes


def traffic(client):
    return sum(shard.bytes_sent + shard.bytes_received for shard in client.info().shards)


def test_a_mirror_equals_the_table_through_all_that_can_happen_to_it(cluster, client):
    random = np.random.default_rng(0)
    model, mirror = open_table(client, evict_after=9, max_rows=150, admit_after=2), Mirror()
    assert assert_mirrors(mirror, model).is_full
    for turn in range(120):
        ids = random.integers(-100, 100, 20)
        train(model, ids)
        if turn % 3 == 0:
            model.delete_rows("t", ids[:4])
        if turn % 7 == 0:
            model.import_rows("t", ids[2:9], random.random((7, 2)))
        if turn == 20:
            state = model.state_dict()
        if turn == 40:
            model.load_state_dict(state)
        if turn == 60:
            cluster.stop()
            cluster.start()
        if turn == 80:
            model.reconfigure_table("t", max_rows=30, admit_after=1)
        if turn in (40, 60):
            model.pull()
        if turn % 4 == 0:
            assert assert_mirrors(mirror, model).is_full == (turn in (40, 60))


def test_changes_cost_what_has_changed(client):
    model = open_table(client, dim=16)
    model.lookup({"t": np.arange(300_000)})
    cursor = model.changes("t").cursor
    train(model, [7, 299_999, -1], dim=16)
    model.delete_rows("t", [8, -2])

    before = traffic(client)
    changes = model.changes("t", since=cursor)
    assert traffic(client) - before < 2000
    assert (changes.ids.tolist(), changes.removed.tolist()) == ([-1, 7, 299_999], [8])
    assert (changes.is_full, changes.step) == (False, 1)
    assert len(model.changes("t", since=changes.cursor).ids) == 0
    np.testing.assert_array_equal(model.changes("t", since=cursor).ids, changes.ids)


def test_a_cursor_that_is_too_old_or_anothers_gives_the_whole_table(client):
    model = client.model("m", tables={"t": Table(2), "u": Table(2)}, optimizer=gradpool.SGD())
    model.lookup({"t": np.arange(9000), "u": [1]})
    cursor = model.changes("t").cursor
    assert model.changes("u", since=cursor).is_full
    assert open_table(client, "other").changes("t", since=cursor).is_full
    model.delete_rows("t", np.arange(1, 9000))
    changes = model.changes("t", since=cursor)
    assert (changes.is_full, changes.ids.tolist(), changes.removed.tolist()) == (True, [0], [])
    with fails("INVALID_ARGUMENT", '"yesterday" is not a cursor'):
        model.changes("t", since="yesterday")
    with fails("INVALID_ARGUMENT", 'no table "v"'):
        model.changes("v")


@pytest.mark.parametrize("parts", [1, 2])
def test_untorn_a_read_of_many_pages_is_of_one_step_while_training_goes_on(client, parts):
    """Each step moves the same rows by one, and replaces a row by another."""
    model = open_table(client, dim=64, init="zeros")
    model.lookup({"t": np.arange(200_000)})
    moved, done = np.arange(0, 200_000, 997), threading.Event()

    def keep_training(_):
        while not done.is_set():
            step = train(model, moved, dim=64).step
            model.delete_rows("t", [997 * step + 1])
            model.lookup({"t": [-step]})

    def read(_):
        try:
            wait_until(lambda: model.info().step > 0)
            before = model.info().step
            return before, model.export_rows("t", parts=parts), model.changes("t")
        finally:
            done.set()

    _, (before, rows, changes) = in_threads(2, lambda i: (keep_training, read)[i](i))
    for result in rows, changes:
        is_moved = np.isin(result.ids, moved)
        assert len(np.unique(result.values[is_moved])) == 1 and not result.values[~is_moved].any()
    assert changes.values.min() == -changes.step < -before
    assert len(changes.ids) in (199_999, 200_000)


def test_a_lookup_says_which_ids_had_a_row(client):
    model = open_table(client, admit_after=2)
    assert model.lookup({"t": [[1, 1], [2, 3]]}).found["t"].tolist() == [[False] * 2] * 2
    result = model.lookup({"t": [3, 1, 2, 1]}, create=False, default={"t": [5, 6]})
    assert result.found["t"].tolist() == [False, True, False, True]
    assert result.rows["t"][::2].tolist() == [[5, 6]] * 2
    assert model.lookup({"t": [1]}).found["t"].all()
    assert not model.lookup({"t": [2]}, create=False, default=0).rows["t"].any()
    with fails("INVALID_ARGUMENT", "a scalar or a row of 2"):
        model.lookup({"t": [1]}, create=False, default=[1, 2, 3])
    with fails("INVALID_ARGUMENT", "turn `create` off"):
        model.lookup({"t": [1]}, default=0)


def test_new_tables_differ_unless_they_are_given_one_seed(client):
    tables = {"a": Table(4), "b": Table(4), "c": Table(4, seed=0), "d": Table(4, seed=0)}
    model = client.model("m", tables=tables, optimizer=gradpool.SGD())
    a, b, c, d = model.lookup({name: [5] for name in tables}).rows.values()
    assert (a != b).all() and (c == d).all()
    # A program that gave no seed before the default changed has 0 stored, and goes on with it.
    joined = client.model("m", tables=dict.fromkeys(tables, Table(4)), optimizer=gradpool.SGD())
    assert (joined.lookup({"c": [6]}).rows["c"] == model.lookup({"d": [6]}).rows["d"]).all()


def test_a_gradient_that_is_under_way_does_not_bring_a_deleted_row_back(client):
    model = open_table(client, init="zeros")
    train(model, [1, 2])
    model.delete_rows("t", [1])
    model.step({"t": IndexedSlices([1, 2], np.ones((2, 2)))}, 1)
    assert ids_of(model) == [2]
    train(model, [1])
    assert model.export_rows("t").values.tolist() == [[-1, -1], [-2, -2]]


def test_deleting_an_id_forgets_its_sightings(client):
    model = open_table(client, admit_after=2)
    model.lookup({"t": [1, 2]})
    model.delete_rows("t", np.array([1], np.uint64))
    model.lookup({"t": [1, 2]})
    assert ids_of(model) == [2]


def test_eviction_that_is_turned_on_later_knows_how_old_the_rows_are(cluster, client):
    model = open_table(client)
    for ids in [1], [2], [3], [4]:
        train(model, ids)
    model.reconfigure_table("t", evict_after=3)
    cluster.stop()
    cluster.start()
    assert model.info().table_options["t"]["evict_after"] == 3
    model.pull()
    train(model, [4])
    assert ids_of(model) == [3, 4]
    model.reconfigure_table("t", evict_after=None)
    for _ in range(5):
        train(model, [4])
    assert ids_of(model) == [3, 4]
    with fails("INVALID_ARGUMENT", 'table "t": max_rows is 0'):
        model.reconfigure_table("t", max_rows=0)
    with pytest.raises(TypeError, match="'dim' is not an option of a table that can be changed"):
        model.reconfigure_table("t", dim=3)


def test_rows_expire_by_time_with_no_step_and_no_call(client):
    model, began = open_table(client, expire_after=1), time.monotonic()
    model.lookup({"t": np.arange(10)})
    mirror = Mirror()
    assert_mirrors(mirror, model)
    wait_until(lambda: model.info().table_rows["t"] == 0)
    assert time.monotonic() - began >= 1
    assert len(assert_mirrors(mirror, model).removed) == 10


@pytest.mark.parametrize("way", ["export", "state_dict", "warm_start", "restart"])
def test_a_copy_makes_no_row_young_again(cluster, client, way):
    options = {"evict_after": 4, "expire_after": 3600}
    old = open_table(client, "old", **options)
    old.import_rows("t", [3], [[0, 0]], {"last_used_at": [int(time.time()) - 3000]})
    for ids in [1], [2], [2], [2]:
        train(old, ids)
    rows = old.export_rows("t", with_state=True)
    rows.state["idle"][-1] = 0
    old.import_rows("t", rows.ids, rows.values, rows.state)

    if way == "restart":
        cluster.stop()
        cluster.start()
        new = old
    else:
        tables, source = {"t": Table(2, **options)}, "old" if way == "warm_start" else None
        new = client.model("new", tables=tables, optimizer=gradpool.SGD(), warm_start=source)
    if way == "export":
        new.import_rows("t", rows.ids, rows.values, rows.state)
    if way == "state_dict":
        new.load_state_dict({"tables": old.state_dict()["tables"]})
    new.step({}, new.pull().step)
    assert ids_of(new) == [2, 3]
    new.reconfigure_table("t", expire_after=2000)
    assert ids_of(new) == [2]


def variables(*extra, width=3):
    shapes = {"big": (400, 300), "small": (2,), "head": (width,)} | dict.fromkeys(extra, (9,))
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def train_everything(model, names):
    gradients = {
        name: np.ones_like(v) for name, v in model.pull().variables.items() if name in names
    }
    found = model.lookup({"t": [1, 1, 2, 2, 3]})
    model.step(gradients | {"t": IndexedSlices([1, 2], np.ones((2, 4)))}, found.step)


def test_a_warm_start_goes_on_as_its_source_would(client):
    """The new variables move the others to other shards."""
    table = Table(4, admit_after=2, optimizer=Adagrad(rowwise=True), seed=1)
    tables = {"t": table, "gone": Table(2), "wider": Table(2)}
    today = client.model("today", variables(), tables=tables, optimizer=Adam())
    today.lookup({"t": np.arange(100, 50_100).repeat(2)})
    train_everything(today, variables())

    before = traffic(client)
    tomorrow = client.model(
        "tomorrow",
        variables("a", "b", "c", width=5),
        tables={"t": table, "wider": Table(3)},
        optimizer=Adam(),
        warm_start="today",
    )
    assert traffic(client) - before < 400 * 300 * 4 + 5000
    assert tomorrow.warm_start == gradpool.WarmStart(
        source="today",
        step=1,
        copied=["big", "small", "t"],
        not_copied={
            **dict.fromkeys("abc", "it is new"),
            "gone": "the new model lacks it",
            "head": "it is float32[3] there, and float32[5] here",
            "wider": "its dim is 2 there, and 3 here",
        },
    )
    assert tomorrow.info().table_rows == {"t": 50_002, "wider": 0} and tomorrow.info().step == 0
    for model in today, tomorrow:
        train_everything(model, ["big", "small"])
    ours, theirs = tomorrow.state_dict(), today.state_dict()
    for part, name in (
        ("tables", "t"),
        *((p, n) for p in ("variables", "optimizer_state") for n in ("big", "small")),
    ):
        np.testing.assert_equal(ours[part][name], theirs[part][name])
    assert 3 in ours["tables"]["t"]["ids"]


def test_a_warm_start_casts_values_and_drops_the_state_of_another_optimizer(client):
    today = client.model("today", variables(), tables={"t": Table(4)}, optimizer=Adam())
    train_everything(today, variables())
    halves = {name: value.astype(np.float16) for name, value in variables().items()}
    tables = {"t": Table(4, dtype="float16", optimizer=Adagrad())}
    tomorrow = client.model("new", halves, tables=tables, optimizer=Adam(), warm_start="today")

    assert tomorrow.warm_start.not_copied == {
        "t": "only its values were copied, since its optimizer is Adam there, and Adagrad here"
    }
    ours, theirs = tomorrow.state_dict(), today.state_dict()
    np.testing.assert_equal(ours["tables"]["t"]["state"]["master"], theirs["tables"]["t"]["values"])
    assert not ours["tables"]["t"]["state"]["sum"].any()
    master = {"master": theirs["variables"]["big"]}
    np.testing.assert_equal(
        ours["optimizer_state"]["big"], theirs["optimizer_state"]["big"] | master
    )


def test_of_workers_that_start_together_one_copies_and_later_ones_need_no_source(client):
    today = open_table(client, "today")
    today.lookup({"t": np.arange(200_000)})

    def start(_):
        with gradpool.connect() as own:
            model = own.model(
                "new", tables={"t": Table(2)}, optimizer=gradpool.SGD(), warm_start="today"
            )
            assert model.lookup({"t": np.arange(0, 200_000, 99)}).found["t"].all()
            return model.warm_start is not None

    assert sum(in_threads(4, start)) == 1
    client.delete("today")
    assert not start(0)
    wait_until(lambda: client.info().memory_in_flight == 0)
    with fails("NOT_FOUND", 'warm start of model "other": model "today"'):
        client.model("other", tables={"t": Table(2)}, warm_start="today")
    assert [model.name for model in client.info().models] == ["new"]


def test_bounded_a_warm_start_that_does_not_fit_creates_nothing():
    with gradpool.Server(max_memory="64MiB") as server, gradpool.connect(server.address) as client:
        today = open_table(client, "today", dim=64)
        for first in range(0, 120_000, 10_000):
            today.lookup({"t": np.arange(first, first + 10_000)})
        with fails("RESOURCE_EXHAUSTED", "--max-memory"):
            client.model("new", tables={"t": Table(64)}, warm_start="today")
        assert [model.name for model in client.info().models] == ["today"]
        assert len(today.changes("t").ids) == 120_000


def test_a_warm_start_keeps_to_the_new_tables_limit_and_range(client):
    sgd = gradpool.SGD()
    today = client.model("today", {"w": [1e6, -1]}, tables={"t": gradpool.Table(1)}, optimizer=sgd)
    today.import_rows("t", np.arange(100), np.full((100, 1), -1e6))
    tables = {"t": gradpool.Table(1, dtype="float16", max_rows=12)}
    variables = {"w": np.zeros(2, np.float16)}
    model = client.model("m", variables, tables=tables, optimizer=sgd, warm_start="today")
    assert model.export_rows("t").values.tolist() == [[-65504]] * 12
    assert model.pull().variables["w"].tolist() == [65504, -1]
    model.load_state_dict(model.state_dict())


def test_a_mirror_refuses_changes_that_leave_a_gap_and_can_be_copied(client):
    tables = {"a": gradpool.Table(1), "b": gradpool.Table(1)}
    model, mirror = client.model("m", tables=tables, optimizer=gradpool.SGD()), gradpool.Mirror()
    assert len(copy.deepcopy(mirror)) == 0
    model.lookup({"a": [1]})
    mirror.apply(model.changes("a"))
    model.lookup({"a": [2]})
    missed, others = model.changes("a", mirror.cursor), model.changes("b")
    for wrong in (model.changes("a", missed.cursor), model.changes("b", others.cursor)):
        with fails("INVALID_ARGUMENT", "not those since this mirror's cursor"):
            mirror.apply(wrong)
    twin = pickle.loads(pickle.dumps(mirror))
    twin.apply(missed)
    assert (len(mirror), len(twin)) == (1, 2)
    np.testing.assert_equal(twin.lookup([1, 2]).rows, model.lookup({"a": [1, 2]}).rows["a"])


def test_bounded_a_table_that_nearly_fills_its_server_can_be_followed_while_it_trains():
    rows, batch, is_over = 190_000, 2000, threading.Event()
    with gradpool.Server(max_memory="64MiB") as server, gradpool.connect(server.address) as client:
        tables = {"t": gradpool.Table(64, init="zeros")}
        model = client.model("m", tables=tables, optimizer=gradpool.SGD(lr=1))
        for ids in np.split(np.arange(rows), 190):
            model.lookup({"t": ids})

        def train():
            random, ones, step = np.random.default_rng(0), np.ones((batch, 64), np.float32), 0
            while not is_over.is_set():
                ids = random.choice(rows, batch, replace=False)
                step = model.step({"t": gradpool.IndexedSlices(ids, ones)}, step).step

        def follow():
            mirror = gradpool.Mirror()
            try:
                for _ in range(3):
                    mirror.apply(model.changes("t", mirror.cursor, timeout=PATIENCE))
                    values, _, step = mirror.lookup(np.arange(rows))
                    assert values[:, 0].sum(dtype=float) == -step * batch
            finally:
                is_over.set()

        in_threads(2, lambda turn: follow() if turn else train())

"""Models through NumPy."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradpool

from support import PATIENCE, fails, wait_until


def scalar_model(client, **options):
    return client.model("net", variables={"w": 0.0}, optimizer=gradpool.SGD(lr=1), **options)


def test_a_step_is_the_weighted_mean_and_a_late_worker_is_told(connect):
    a, b, c = (scalar_model(connect(), quorum=2) for _ in range(3))
    assert (a.created, b.created) == (True, False)

    waiting = a.step_async({"w": 1}, local_step=0, weight=1, metrics={"loss": 2})
    now = b.step({"w": 4}, local_step=0, weight=3, metrics={"loss": np.float32(6)})

    for result in (now, waiting.result(PATIENCE)):
        assert (result.accepted, result.step, result.count) == (True, 1, 2)
        assert_array_equal(result.variables["w"], np.float32(-3.25), strict=True)
        assert (result.grad_norm, result.metrics) == (3.25, {"loss": 5})
    assert c.push({"w": 1}, local_step=0) == gradpool.Verdict(False, "stale", 1)


def test_nested_and_flat_names_come_back_as_given_also_to_one_who_only_joins(connect):
    variables = {"z": {"dense": {"w": [1, 2]}, "b": [3]}, "a/b.c": [4]}
    model = connect().model("net", variables=variables, optimizer=gradpool.SGD(lr=1))
    now = model.step({"z": {"dense": {"w": np.float64([1, 1])}, "b": None}}, local_step=0)
    assert list(now.variables) == ["z", "a/b.c"]

    evaluator = connect().model("net")
    np.testing.assert_equal(
        evaluator.pull().variables, {"z": {"dense": {"w": [0, 1]}, "b": [3]}, "a/b.c": [4]}
    )
    assert list(evaluator.pull(names=["z"]).variables) == ["z"]
    np.testing.assert_equal(evaluator.pull(names=[("z", "b")]).variables, {"z": {"b": [3]}})


def test_a_step_can_return_only_some_variables(client):
    model = client.model("net", {"w": 0.0, "big": np.zeros(9)}, optimizer=gradpool.SGD(lr=1))
    assert model.step({"w": 1}, 0, names=["w"]).variables == {"w": -1}
    with fails("INVALID_ARGUMENT", "typo"):
        model.step({"w": 1}, 1, names=["typo"])
    assert model.pull().step == 1


def test_bfloat16_variables_learn_below_their_own_precision(client):
    weights = np.ones(2, ml_dtypes.bfloat16)
    model = client.model("net", variables={"w": weights}, optimizer=gradpool.SGD(lr=2**-12))
    for step in range(64):
        now = model.step({"w": [1, 1]}, local_step=step)
    assert_array_equal(now.variables["w"], np.full(2, 1 - 2**-6, weights.dtype), strict=True)


def test_joining_differently_is_an_error_or_a_warning(connect):
    scalar_model(connect())
    with fails("INVALID_ARGUMENT", r"float32\[\].*float32\[2\]"):
        connect().model("net", variables={"w": [0, 0]}, optimizer=gradpool.SGD(lr=1))
    with fails("INVALID_ARGUMENT", "SGD.*Adam"):
        connect().model("net", optimizer=gradpool.Adam())
    with pytest.warns(gradpool.GradpoolWarning, match="backups") as warned:
        scalar_model(connect(), backups=1)
    assert warned[0].filename == __file__
    with pytest.warns(gradpool.GradpoolWarning, match="quorum"):
        connect().model("net", quorum=3)
    with fails("NOT_FOUND", "other"):
        connect().model("other")


@pytest.mark.parametrize(
    "settings",
    [
        {"quorum": 0},
        {"quorum": "all"},
        {"quorum": 1.5},
        {"backups": -1},
        {"backup": 1},
        {"deadline": float("nan")},
        {"max_staleness": 2**64},
        {"max_norm": "1"},
    ],
    ids=str,
)
def test_a_senseless_setting_is_refused_by_name(client, settings):
    (name,) = settings
    with fails("INVALID_ARGUMENT", name):
        scalar_model(client, **settings)
    with fails("INVALID_ARGUMENT", name):
        scalar_model(client).reconfigure(**settings)


def test_an_option_that_the_server_lacks_is_refused():
    assert gradpool.Adam(lr=0.1, amsgrad=False, foreach=True) == gradpool.Adam(0.1)
    with fails("INVALID_ARGUMENT", "no differentiable.*betas"):
        gradpool.Adam(differentiable=True)


@pytest.mark.parametrize(
    ("gradients", "options", "named"),
    [
        ({"w": float("nan")}, {}, '"w"'),
        ({"v": 1}, {}, '"v"'),
        ({"w": [1, 2]}, {}, r"\[2\]"),
        ({"w": 1}, {"weight": -1}, "weight"),
        ({"w": 1}, {"metrics": {"loss": "low"}}, "loss"),
        ({"w": 1}, {"hyperparameters": {"rate": 1}}, "rate"),
        ([1], {}, "gradients"),
    ],
)
def test_a_bad_push_changes_nothing(client, gradients, options, named):
    model = scalar_model(client)
    with fails("INVALID_ARGUMENT", named):
        model.push(gradients, local_step=0, **options)
    assert model.step({"w": 1}, local_step=0).variables["w"] == -1


def test_rates_follow_groups_schedules_and_changes(client):
    model = client.model(
        "net",
        variables={"w": 0.0, "b": 0.0},
        optimizer=gradpool.SGD(lr=1, schedule=gradpool.Schedule(warmup_steps=2)),
        groups={"fast": gradpool.Group(["b"], lr=4)},
    )
    assert model.step({"w": 1, "b": 1}, 0).variables == {"w": -0.5, "b": -2}
    model.set_hyperparameters(lr=2)
    model.set_hyperparameters(group="fast", lr=8)
    assert model.step({"w": 1, "b": 1}, 1).variables == {"w": -2.5, "b": -10}
    assert model.step({"w": 1}, 2, hyperparameters={"lr": 0.5}).variables == {"w": -3, "b": -10}


def test_buffers_are_averaged_or_assigned(connect):
    options = {
        "variables": {"mean": 0.0, "seen": 0},
        "buffers": {"mean": "average", "seen": "assign"},
        "optimizer": gradpool.SGD(),
        "quorum": 2,
    }
    connect().model("net", **options).push({"mean": 1, "seen": 5}, 0)
    now = connect().model("net", **options).step({"mean": 3, "seen": 6}, 0)
    assert now.variables == {"mean": 2, "seen": 5}
    assert now.variables["seen"].dtype == np.int64


def test_skip_leave_and_reconfigure_release_a_waiting_step(connect):
    a, b = (scalar_model(connect(name), start_quorum=2) for name in "ab")
    for step, release in enumerate(
        [lambda: b.skip(local_step=0), lambda: a.reconfigure(backups=1, grace=0)]
    ):
        waiting = a.step_async({"w": 1}, local_step=step)
        wait_until(lambda: a.info().num_accumulated == 1)
        release()
        assert waiting.result(PATIENCE).step == step + 1

    a.reconfigure(backups=0, grace=None)
    with fails("DEADLINE_EXCEEDED", '"b" has not pushed'):
        a.step({"w": 1}, local_step=2, timeout=0.2)
    b.leave()
    assert a.pull(min_step=3).variables["w"] == -3


def test_an_asynchronous_step_keeps_its_own_copy(client):
    model = client.model("net", {"w": np.zeros(10**6, np.float32)}, optimizer=gradpool.SGD(lr=1))
    gradient = np.ones(10**6, np.float32)
    stepping = model.step_async({"w": gradient}, local_step=0)
    gradient[:] = 9
    assert (stepping.result(PATIENCE).variables["w"] == -1).all()


def test_tables_give_a_row_for_each_id_and_learn_with_the_variables(client):
    table = gradpool.Table(dim=2, optimizer=gradpool.SGD(lr=0.5))
    model = scalar_model(client, tables={"user": table})
    ids = [[7, -(2**63)], [7, 2**63 - 1]]
    before = model.lookup({"user": ids}).rows["user"]
    assert before.shape == (2, 2, 2)

    model.step({"w": 1, "user": gradpool.IndexedSlices([7, 7], np.ones((2, 2)))}, local_step=0)

    after = model.lookup_async({"user": [7, 8]}, create=False).result(PATIENCE)
    assert after.step == 1
    assert_allclose(after.rows["user"][0], before[0, 0] - 1)
    assert model.lookup({"user": []}).rows["user"].shape == (0, 2)
    model.import_rows("user", [3], [[1, 2]])
    assert model.export_rows("user").ids.tolist() == [-(2**63), 3, 7, 2**63 - 1]


def test_a_saved_state_continues_bit_for_bit(client):
    def define(name):
        tables = {"t": gradpool.Table(dim=2)}
        return client.model(name, {"a": {"w": [1, 2]}}, tables=tables, optimizer=gradpool.Adam())

    def train(model, steps):
        for _ in range(steps):
            now = model.pull()
            rows = gradpool.IndexedSlices([now.step % 2], [[1, now.step]])
            model.step({"a": now.variables["a"], "t": rows}, local_step=now.step)

    first, second = define("first"), define("second")
    train(first, 3)
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    train(first, 3)
    train(second, 3)

    assert second.state_dict()["step"] == 6
    np.testing.assert_equal(second.state_dict(), first.state_dict())


def test_the_caller_can_be_the_optimizer(connect):
    worker = connect().model("net", variables={"w": [1, 1]})
    optimizer = connect().model("net")
    stepping = worker.step_async({"w": gradpool.IndexedSlices([1], [3])}, local_step=0)

    taken = optimizer.take()
    assert (taken.step, taken.gradients["w"].values.tolist()) == (0, [3])
    assert optimizer.assign({"w": [5, 6]}) == 1

    assert stepping.result(PATIENCE).variables["w"].tolist() == [5, 6]


def test_a_claim_has_one_winner_and_a_closed_workers_part_is_given_out_again(connect):
    quitter = connect()
    a, b = scalar_model(quitter), scalar_model(connect())
    assert [a.claim("eval"), b.claim("eval"), a.claim("eval")] == [True, False, False]

    assert a.claim_part("epoch", 1).part == 0
    assert b.claim_part("epoch", 1) == gradpool.PartClaim(None, 1)
    quitter.close()
    wait_until(lambda: b.claim_part("epoch", 1).part == 0)
    b.finish_parts("epoch", 1, [0])
    assert b.claim_part("epoch", 1) == gradpool.PartClaim(None, 0)


def test_info_tells_who_is_late_and_what_a_model_takes(server):
    first, late = (
        scalar_model(gradpool.connect(server.address, worker=name), quorum=2) for name in "ab"
    )
    for step in range(3):
        first.push({"w": 1}, local_step=step)
        late.step({"w": 1}, local_step=step)

    info = first.info()

    assert 0 == info.workers[0].lateness < info.workers[1].lateness
    assert info.steps_per_second > 0
    assert info.memory > 0


def test_the_server_lists_and_deletes_what_it_holds(client):
    scalar_model(client, max_staleness=None).push({"w": 1}, local_step=0)
    (model,) = client.info().models
    assert (model.name, model.step, model.workers[0].name) == ("net", 1, client.worker)
    assert (model.settings["quorum"], model.settings["max_staleness"]) == ("live", None)

    client.delete("net")

    assert client.info().models == []


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ({"a": {"b": np.ones(2, "f")}, "a::b": np.ones(2, "f")}, "'a::b' twice"),
        ({"a": {"b": {"c": np.ones(2, "f")}}}, "a::b"),
        ({"a": {"c": np.ones(2, "f")}}, "a::c"),
        ({"a": {1: np.ones(2, "f")}}, "a key of gradients"),
        ({"a": np.ones(2, "f")}, '"a"'),
        (None, "a dict by name"),
    ],
)
def test_gradients_that_are_nested_wrongly_are_refused(client, gradients, message):
    model = client.model("net", {"a": {"b": np.zeros(2, "f")}}, optimizer=gradpool.SGD(lr=1))
    with fails("INVALID_ARGUMENT", message):
        model.step(gradients, 0)
    assert model.step({"a": {"b": np.ones(2, "f")}}, 0).variables["a"]["b"].tolist() == [-1, -1]


def test_a_table_may_have_the_name_of_a_branch_of_variables(client):
    variables = {"user": {"bias": [0.0]}, "mlp": {"w": [0.0]}}
    tables = {"user": gradpool.Table(dim=2)}
    model = client.model("m", variables=variables, tables=tables, optimizer=gradpool.SGD(lr=1))
    now = model.step({"user": {"bias": [1.0]}, "mlp": {"w": [2.0]}}, local_step=0)
    assert (now.variables["user::bias"][0], now.variables["mlp"]["w"][0]) == (-1, -2)

"""The promise Survives, with real daemons and a real etcd."""

import json
import os
import signal
import threading
import urllib.request

import numpy as np
import pytest
from daemons import COMMAND, Daemon, Link
from pairs import Etcd, Job, Pairs, add, counter, frozen, train

import gradpool

from support import ROOT, attempt, fails, in_threads, reserve_ports, run, wait_until


@pytest.mark.parametrize(
    ("shards", "transport", "size"),
    [
        (1, "shm", 1 << 16),
        (2, "grpc", 8),
        pytest.param(1, "network", 1 << 19, marks=pytest.mark.full),
        pytest.param(2, "shm", 1 << 16, marks=pytest.mark.full),
    ],
)
def test_a_job_survives_each_loss_of_each_daemon(etcd, tmp_path, shards, transport, size):
    with (
        Pairs(etcd, tmp_path, shards=shards) as pairs,
        Job(pairs, size, transport=transport) as job,
    ):
        for shard in range(shards):
            for how in signal.SIGKILL, signal.SIGTERM:
                for lost in pairs.primary, pairs.standby:
                    assert lost(shard).end(how) == (0 if how == signal.SIGTERM else -how)
                    job.goes_on()
                    pairs.add(shard)
                    pairs.await_standbys()
        with frozen(pairs.primary(shards - 1)) as woken:
            wait_until(lambda: pairs.primary(shards - 1) is not woken)
            job.goes_on()
        pairs.await_standbys()
        assert pairs.standby(shards - 1) is woken
        job.goes_on()


def life_of_a_model(client, pause):
    """Uses all that a model keeps, and returns every answer. `pause` comes between the calls."""
    random = np.random.default_rng(0)
    told = []

    def tell(answer):
        told.append(answer)
        pause()
        return answer

    tables = {
        "t": gradpool.Table(dim=2, optimizer=gradpool.Adagrad(lr=0.1), admit_after=2, max_rows=6)
    }
    variables = {"w": random.normal(size=5000).astype(np.float32), "count": np.float32(0)}
    model = client.model(
        "m",
        variables=variables,
        tables=tables,
        buffers={"count": "average"},
        optimizer=gradpool.AdamW(lr=0.1),
        quorum=2,
        repeat_pushes=True,
        max_norm=1.0,
    )
    rows = client.sparse_accumulator("rows", shape=[None, 1], reduction="sum")
    manual = client.model("manual", variables={"v": [0.0, 0.0]}, tables=tables, optimizer=None)

    def gradients(ids):
        slices = gradpool.IndexedSlices(ids, random.normal(size=(len(ids), 2)))
        return {"w": random.normal(size=5000), "t": slices, "count": random.normal()}

    model.push(gradients([1]), 0, metrics={"loss": 1})
    model.lookup({"t": [1, 2, 2, 3]})
    rows.apply(gradpool.IndexedSlices([4, 2], [[1], [2]]))
    model.set_hyperparameters(lr=0.05)
    manual.lookup({"t": [7, 7]})
    manual.push({"v": [1, 2], "t": gradpool.IndexedSlices([7], [[1, 1]])}, 0)
    tell([model.claim("evaluate"), model.claim_part("files", 3).part])

    # A step is half filled, an id has been seen once, and a gradient awaits its assign.
    model.lookup({"t": [1, 3, 4]})
    model.push(gradients([1, 2]), 0, metrics={"loss": 2})
    told += [model.pull().metrics, model.claim("evaluate"), manual.take().gradients]
    rows.apply(gradpool.IndexedSlices([4], [[3]]))
    model.import_rows("t", range(10, 15), np.ones((5, 2)))
    state = tell(model.state_dict())

    manual.assign({"v": [5, 6]})
    model.push(gradients([10, 14]), 1)
    model.edit({"count": 9.0})
    model.push(gradients([11]), 1)
    taken = rows.take(2)
    client.delete("rows")
    told += [taken.indices, taken.values, manual.state_dict(), model.state_dict()]
    model.load_state_dict(state)
    tell(model.pull().variables)
    return [*told, model.state_dict(), client.info().accumulators, model.info().accepted]


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.full)])
def test_every_kind_of_state_survives_to_the_last_bit(etcd, tmp_path, shards):
    """The first failover uses what was streamed, and the second what came as an image."""

    def fail_over_twice():
        for shard in [*range(shards), *range(shards)]:
            pairs.fail_over(shard)

    with Pairs(etcd, tmp_path, shards=shards) as pairs:
        failed_over = life_of_a_model(pairs.connect(), fail_over_twice)
    with Pairs(etcd, tmp_path, shards=shards, standbys=False) as pairs:
        np.testing.assert_equal(failed_over, life_of_a_model(pairs.connect(), lambda: None))


@pytest.mark.parametrize("shards", [1, 2])
def test_a_cursor_a_deletion_and_a_warm_start_survive_failovers(etcd, tmp_path, shards):
    """The first failover uses what was streamed, and the second what came as an image."""
    tables = {"t": gradpool.Table(1, init="zeros")}
    with Pairs(etcd, tmp_path, shards=shards) as pairs:
        client = pairs.connect()
        today = client.model("today", tables=tables, optimizer=gradpool.SGD(lr=1))
        today.lookup({"t": np.arange(50_000)})
        model = client.model("m", tables=tables, optimizer=gradpool.SGD(lr=1), warm_start="today")
        assert all(shard.standby.ready for shard in client.info().shards)
        model.reconfigure_table("t", max_rows=50_000 + 1000, expire_after=3600)
        for step in range(2):
            cursor = model.changes("t").cursor
            model.delete_rows("t", [step])
            pairs.fail_over(shards - 1)
            model.step({"t": gradpool.IndexedSlices([0, step, 9], np.ones((3, 1)))}, step)
            changes = model.changes("t", since=cursor)
            assert not changes.is_full
            assert (changes.ids.tolist(), changes.removed.tolist()) == ([9], [step])
        assert model.info().table_rows == {"t": 49_998}
        model.reconfigure_table("t", expire_after=1)
        wait_until(lambda: model.info().table_rows == {"t": 0})


@pytest.mark.parametrize("shards", [1, 2])
def test_survives_a_kill_right_after_a_warm_start_whose_source_trains_on(etcd, tmp_path, shards):
    options = {"tables": {"t": gradpool.Table(4)}, "optimizer": gradpool.Adam()}
    ids = np.arange(100_000)
    with Pairs(etcd, tmp_path, shards=shards) as pairs:
        client = pairs.connect()
        today = client.model("today", **options)
        today.step({"t": gradpool.IndexedSlices(ids, np.ones((len(ids), 4)))}, 0)
        wanted = today.state_dict()["tables"]
        in_threads(3, lambda _: client.model("m", **options, warm_start="today"))
        today.step({"t": gradpool.IndexedSlices(ids, np.ones((len(ids), 4)))}, 1)
        pairs.primary(shards - 1).end(signal.SIGKILL)
        np.testing.assert_equal(client.model("m").state_dict()["tables"], wanted)
        assert today.pull().step == 2


def test_a_lookup_that_the_primary_has_no_room_for_creates_no_row_on_the_standby(etcd, tmp_path):
    with Pairs(etcd, tmp_path, standbys=False) as pairs:
        pairs.add(0, "--max-memory=32MiB")
        pairs.await_standbys()
        pairs.fail_over(how=signal.SIGTERM)
        tables = {"t": gradpool.Table(4)}
        model = pairs.connect().model("m", tables=tables, optimizer=gradpool.Adam())
        with fails("RESOURCE_EXHAUSTED", "--max-memory"):
            model.lookup({"t": np.arange(500_000)})
        pairs.fail_over()
        assert len(model.export_rows("t").ids) == 0


def test_a_step_that_timed_out_has_its_push_counted_after_a_failover(etcd, tmp_path):
    with Pairs(etcd, tmp_path) as pairs:
        first, second = (counter(pairs.connect(), quorum=2) for _ in range(2))
        with fails("DEADLINE_EXCEEDED", "the push has been received"):
            first.step({"w": -np.ones(8)}, local_step=0, timeout=0.2)
        pairs.fail_over()
        assert add(second, second.pull()).variables["w"].tolist() == [2] * 8


def test_a_round_costs_the_standbys_link_one_model(etcd, tmp_path):
    ports, (address,) = reserve_ports(1)
    with Pairs(etcd, tmp_path, standbys=False) as pairs, Link(address) as link, ports[0]:
        pairs.add(0, f"--advertise={link.address}", listen=address).address = link.address
        pairs.await_standbys()
        with Job(pairs, size=1 << 18) as job:
            steps, sent = job.step, link.uploaded
        assert 1 << 20 > 0.9 * (link.uploaded - sent) / (job.step - steps) > 0.8 * (1 << 20)


@pytest.mark.parametrize("shard", [0, 1], ids=["a dead one", "another shard"])
def test_a_given_address_may_come_to_lead_to_another_daemon(etcd, tmp_path, shard):
    """As when containers come back at each other's addresses. Old connections stay as they were."""
    ports, (nobody,) = reserve_ports(1)
    with (
        ports[0],
        Pairs(etcd, tmp_path, shards=2) as pairs,
        Link(pairs.standby().address) as link,
        gradpool.connect(f"{link.address},{nobody}", default_timeout=20) as client,
    ):
        model = counter(client)
        train(model, 1)
        link.target = pairs.primary(shard).address
        pairs.primary().end(signal.SIGKILL)
        assert train(model, 2).variables["w"].tolist() == [3] * 8


def test_a_standby_catches_up_on_a_large_table_while_training_goes_on(etcd, tmp_path):
    with Pairs(etcd, tmp_path, "--checkpoint-every=0.3s", standbys=False, saves=True) as pairs:
        table = gradpool.Table(dim=64, init="zeros", max_rows=200_000)
        model = pairs.connect().model("m", tables={"t": table}, optimizer=gradpool.SGD(lr=1))
        expected = np.zeros((200_000, 64), np.float32)
        model.import_rows("t", np.arange(len(expected)), expected)
        adding = threading.Thread(target=pairs.add)
        adding.start()
        random, step = np.random.default_rng(0), 0
        while adding.is_alive() or not pairs.standby():
            ids = random.choice(len(expected), 500, replace=False)
            gradient = gradpool.IndexedSlices(ids, -np.ones((500, 64)))
            step = model.step({"t": gradient}, local_step=step).step
            expected[ids] += 1
        pairs.primary().end(signal.SIGKILL)
        assert step > 1
        np.testing.assert_array_equal(model.export_rows("t").values, expected)


def test_status_the_log_and_the_metrics_tell_of_a_missing_standby(etcd, tmp_path):
    ports, (metrics,) = reserve_ports(1)

    def shown():
        status = json.loads(run(COMMAND, "status", pairs.address, "--json"))
        with urllib.request.urlopen(f"http://{metrics}/metrics") as page:
            is_ready = "gradpool_standby_ready 1" in page.read().decode().splitlines()
        return status["shards"][0]["standby"], is_ready, len(status["warnings"])

    with Pairs(etcd, tmp_path, standbys=False) as pairs, ports[0]:
        primary = pairs.add(0, f"--metrics={metrics}")
        pairs.await_standbys()
        pairs.fail_over()
        standby = pairs.standby()
        assert shown() == ({"address": standby.address, "ready": True}, True, 0)
        assert f"{standby.address}  ready" in run(COMMAND, "status", standby.address)
        standby.end(signal.SIGKILL)
        wait_until(lambda: shown() == (None, False, 1))
        assert "goes on alone" in primary.log()


def test_without_etcd_a_pair_trains_on_and_a_lone_daemon_waits(tmp_path):
    with Etcd(tmp_path) as etcd, Pairs(etcd, tmp_path) as pairs:
        model = counter(pairs.connect())
        standby = pairs.standby()
        etcd.stop()
        wait_until(lambda: "etcd" in " ".join(pairs.watcher.info().warnings))
        now = train(model, 3)
        standby.end(signal.SIGKILL)
        with fails("UNAVAILABLE", "waits for its standby, or for etcd"):
            model.pull(timeout=0.5)
        waiting = model.step_async({"w": -np.ones(8)}, local_step=now.step)
        etcd.start()
        assert waiting.result().variables["w"].tolist() == [4] * 8


def test_a_spare_ends_well_while_a_member_of_etcd_is_silent(tmp_path):
    with Etcd(tmp_path) as etcd, Link(etcd.address) as link, Pairs(etcd, tmp_path) as pairs:
        members = ",".join([link.address, *[etcd.address] * 3])
        flags = f"--etcd={members}", f"--cluster={pairs.name}", "--in-memory"
        pairs.daemons.append(spare := Daemon(tmp_path, *flags, listen="127.0.0.1:0"))
        wait_until(lambda: "waits as a spare" in spare.log())
        with frozen(etcd):
            uploaded = link.uploaded
            wait_until(lambda: link.uploaded > uploaded + 80)  # A request, and no mere ping.
            assert spare.end(signal.SIGTERM) == 0


def test_a_deposed_primary_that_cannot_ask_etcd_serves_nothing(etcd, tmp_path):
    with (
        Link(etcd.address) as link,
        Pairs(link, tmp_path, "--checkpoint-every=never", standbys=False, saves=True) as pairs,
    ):
        deposed = pairs.primary()
        pairs.add(0, f"--etcd={etcd.address}")
        pairs.await_standbys()
        model = counter(pairs.connect())
        train(model, 1)
        model.checkpoint()
        with frozen(deposed):
            link.is_down = True
            link.cut()
            train(model, 2)
        saved = sorted(deposed.folder.glob("data/*/manifest.json"))
        grpc = pytest.importorskip("grpc")
        with grpc.insecure_channel(deposed.address, [("grpc.enable_http_proxy", 0)]) as channel:
            # Field 2 of each is the model's name or the checkpoint's tag.
            for method in "Pull", "DescribeModel", "Checkpoint":
                call = channel.unary_unary(f"/gradpool.v1.ParameterService/{method}")
                with pytest.raises(grpc.RpcError) as refusal:
                    call(b"\x12\x01m", timeout=1)
                assert refusal.value.code().name in {"UNAVAILABLE", "DEADLINE_EXCEEDED"}
        assert sorted(deposed.folder.glob("data/*/manifest.json")) == saved
        link.is_down = False
        wait_until(lambda: pairs.standby() is deposed)


@pytest.mark.parametrize("how", ["emptied", "taken back"])
def test_a_pair_outlasts_the_loss_of_etcds_data(etcd, tmp_path, how):
    with Pairs(etcd, tmp_path) as pairs, Job(pairs) as job:
        key = f"/gradpool/{pairs.name}/shards/0"
        old = etcd.control("get", key, "--print-value-only").stdout
        pairs.fail_over()
        primary = pairs.primary()
        pairs.add()  # A third, which has nothing.
        with frozen(primary):
            etcd.control(*(["del", key] if how == "emptied" else ["put", key, old]))
        wait_until(lambda: primary.address in etcd.control("get", key).stdout)
        pairs.await_standbys()
        job.goes_on()


@pytest.mark.full
def test_a_standby_that_cannot_join_says_why(etcd, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text(name * 32)
    monkeypatch.setenv("GRADPOOL_TOKEN", "a" * 32)
    with Pairs(etcd, tmp_path, f"--token-file={tmp_path}/a", standbys=False) as pairs:
        stranger = pairs.add(0, f"--token-file={tmp_path}/b")
        wait_until(lambda: "the token is wrong" in stranger.log())


def test_etcd_with_tls_and_a_password(tmp_path):
    def certify(name, *more):
        words = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj"]
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.crt"]
        run("openssl", "req", "-x509", *words, f"/CN={name}", *files, *more)
        return tmp_path / f"{name}.crt", tmp_path / f"{name}.key"

    ca, ca_key = certify("ca")
    signed = ["-CA", ca, "-CAkey", ca_key, "-addext", "subjectAltName=IP:127.0.0.1"]
    cert, key = certify("root", *signed)
    serving = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={ca}"]
    with Etcd(tmp_path, (serving, [f"--cacert={ca}", f"--cert={cert}", f"--key={key}"])) as etcd:
        for words in (
            "user add root:unused",
            "user add job:secret",
            "role add job",
            "role grant-permission job --prefix readwrite /gradpool/",
            "user grant-role job job",
            "auth enable",
        ):
            assert etcd.control(*words.split()).returncode == 0, words
        password = tmp_path / "password"
        password.write_text("\ufeffsecret\r\n")
        flags = [f"--etcd-ca={ca}", f"--etcd-cert={cert}", f"--etcd-key={key}", "--etcd-user=job"]
        flags += [f"--etcd-password-file={password}"]
        with Pairs(etcd, tmp_path, *flags) as pairs, Job(pairs) as job:
            pairs.fail_over()
            job.goes_on()
        password.write_text("wrong")
        refused = attempt(
            COMMAND, "serve", "--listen=:0", f"--etcd={etcd.url}", "--cluster=c", *flags
        )
        assert refused.returncode != 0 and "invalid user ID or password" in refused.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--etcd=:1", "--etcd needs --cluster"),
        ("--cluster=c", "--cluster needs --etcd"),
        ("--etcd=:1 --cluster=a/b", "must have no slash"),
        ("--etcd=:1 --cluster=c --shard=1", "shards count from 0"),
        ("--etcd=:1 --cluster=c --shards=:1,:2", "give --shard-count, not --shards"),
        ("--etcd=https://:1 --cluster=c", "needs --etcd-ca"),
        ("--etcd=:1 --cluster=c --etcd-user=u", "needs --etcd-password-file"),
    ],
)
def test_flags_that_cannot_work_are_named(flags, message):
    assert message in attempt(COMMAND, "serve", "--listen=:0", *flags.split()).stderr


@pytest.mark.full
@pytest.mark.parametrize("shards", [1, 3])
def test_the_tests_of_models_pass_with_standbys(etcd, shards):
    suites = "ModelTest ServingTest JoiningTest RecipeTest JobTest DeterministicTest"
    suites += " FreshTest BadPushTest"
    suites += " DepositTest CountedTest AgreedTest CompressionTest AccumulatorTest QuorumTest"
    chosen = ":".join(f"{suite}.*" for suite in suites.split())
    variables = {"GRADPOOL_TEST_ETCD": etcd.address, "GRADPOOL_TEST_SHARDS": str(shards)}
    program = ROOT / "build" / "bin" / "client_test"
    run(program, f"--gtest_filter={chosen}", env=os.environ | variables, timeout=1800)

"""A real etcd, real daemons that are each other's standbys, and jobs to run on them."""

import contextlib
import itertools
import signal
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from daemons import Daemon

import gradpool

from support import PATIENCE, attempt, reserve_ports, wait_until


class Etcd:
    """One member. With `tls`, the flags of etcd and of etcdctl that secure it."""

    def __init__(self, folder, tls=((), ())):
        self._ports, (self.address, peer) = reserve_ports(2)
        self.url = f"{'https' if tls[0] else 'http'}://{self.address}"
        self._words = [
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls=http://{peer}",
            "--heartbeat-interval=20",
            "--election-timeout=200",
            *tls[0],
        ]
        self._control_flags = tls[1]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._words, stderr=subprocess.DEVNULL)
        wait_until(lambda: self.control("endpoint", "health").returncode == 0)

    def control(self, *words):
        return attempt("etcdctl", f"--endpoints={self.url}", *self._control_flags, *words)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
        for port in self._ports:
            port.close()


class Pairs:
    """Two daemons for each shard, on ports of their own choosing."""

    def __init__(self, etcd, folder, *flags, shards=1, saves=False, standbys=True):
        self._folder = folder
        self._numbers = itertools.count()
        self.name = str(uuid.uuid4())
        self._flags = [f"--etcd={etcd.address}", *flags]
        self._flags += [f"--shard-count={shards}", "--log-level=info"]
        self._saves = saves
        self.shards = shards
        self.daemons = []
        self._clients = []
        for shard in list(range(shards)) * (1 + standbys):
            self.add(shard)
        self.watcher = self.connect()
        if standbys:
            self.await_standbys()

    def add(self, shard=0, *flags, folder=None, listen="127.0.0.1:0"):
        folder = folder or self._folder / f"daemon-{next(self._numbers)}"
        folder.mkdir(exist_ok=True)
        saving = "--data-dir=data" if self._saves else "--in-memory"
        daemon = Daemon(
            folder,
            *self._flags,
            f"--cluster={self.name}",
            f"--shard={shard}",
            saving,
            *flags,
            listen=listen,
        )
        daemon.folder = folder
        self.daemons.append(daemon)
        return daemon

    @property
    def address(self):
        return ",".join(daemon.address for daemon in self.daemons)

    def connect(self, **options):
        self._clients.append(gradpool.connect(self.address, default_timeout=PATIENCE, **options))
        return self._clients[-1]

    def _at(self, address):
        living = (one for one in self.daemons if one.process.poll() is None)
        return next((one for one in living if one.address == address), None)

    def primary(self, shard=0):
        return self._at(self.watcher.info().shards[shard].address)

    def standby(self, shard=0):
        """None unless it is ready."""
        standby = self.watcher.info().shards[shard].standby
        return self._at(standby.address) if standby and standby.ready else None

    def await_standbys(self):
        wait_until(lambda: all(self.primary(i) and self.standby(i) for i in range(self.shards)))

    def fail_over(self, shard=0, how=signal.SIGKILL):
        """Ends the primary, and returns once a new daemon is its successor's standby."""
        self.primary(shard).end(how)
        self.add(shard)
        self.await_standbys()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for daemon in self.daemons:
            daemon.__exit__()
            print(f"---- {daemon.address}\n{daemon.log()}")
        for client in self._clients:
            client.close()


def counter(client, size=8, **settings):
    """Each of its steps adds up what the workers push."""
    variables = {"w": np.zeros(size, np.float32)}
    return client.model(
        "m", variables=variables, optimizer=gradpool.SGD(lr=1), reduction="sum", **settings
    )


def add(model, now, amount=1):
    return model.step({"w": np.full_like(now.variables["w"], -amount)}, local_step=now.step)


def train(model, steps):
    now = model.pull()
    for _ in range(steps):
        now = add(model, now)
    return now


class Job:
    """Three workers that step together, and check every result, until the block ends."""

    def __init__(self, pairs, size=8, **options):
        self.step = 0
        self._last_step = float("inf")
        self._pool = ThreadPoolExecutor(3)
        models = [counter(pairs.connect(**options), size, quorum=3) for _ in range(3)]
        self._workers = [self._pool.submit(self._work, models[i], i + 1) for i in range(3)]

    def _work(self, model, amount):
        now = model.pull()
        while now.step < self._last_step:
            before, now = now, add(model, now, amount)
            assert now.accepted and now.step == before.step + 1
            assert (now.variables["w"] == 6 * now.step).all()
            self.step = now.step

    def goes_on(self):
        goal = self.step + 5
        wait_until(lambda: self.step >= goal or any(one.done() for one in self._workers))
        for one in self._workers:
            assert not one.done(), one.result()

    def __enter__(self):
        self.goes_on()
        return self

    def __exit__(self, failure, *exception):
        self._last_step = self.step + 200
        for one in self._workers if failure is None else ():
            one.result(PATIENCE)
        self._pool.shutdown(wait=False)


@contextlib.contextmanager
def frozen(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield daemon
    finally:
        daemon.process.send_signal(signal.SIGCONT)

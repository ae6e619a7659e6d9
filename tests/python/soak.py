"""A job on two shards, with the supervisors that it would have, and the faults that it may meet."""

import contextlib
import itertools
import random
import resource
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from daemons import COMMAND, Daemon, Link, endpoint

import gradpool

from support import PATIENCE, attempt, fails, reserve_ports, wait_until

MIB = 1 << 20
SAMPLES = 400
WORKERS = 3
MAX_WAITERS = 8
SGD = gradpool.SGD(lr=1)


def open_job(client):
    """Weight i counts how often sample i was trained on."""
    counts = {"counts": np.zeros(SAMPLES, np.float32)}
    return client.model("job", counts, optimizer=SGD, reduction="sum", backups=1, lease=2)


def work(address, last_epoch):
    """A worker's whole process. It ends with the epoch that the file `last_epoch` comes to name."""
    warnings.simplefilter("ignore", gradpool.GradpoolWarning)
    model = open_job(gradpool.connect(address, transport=random.choice(["grpc", "auto"])))
    loader, now = model.loader(SAMPLES, 8), model.pull()
    first = sum(count.finished for count in model.info().epochs.values())
    for epoch in itertools.count(max(0, first - 1)):
        if last_epoch.exists() and epoch > int(last_epoch.read_text()):
            return
        loader.set_epoch(epoch)
        for batch in loader:
            gradient = np.zeros(SAMPLES, np.float32)
            gradient[batch.indices] = -1
            time.sleep(0.01)
            now = model.step({"counts": gradient}, now.step)


class Soak:
    """Each fault is a method, which also lifts it."""

    def __init__(self, seed, folder, stack):
        self._chance = random.Random(seed)
        self._last_epoch = folder / "last-epoch"
        ports, addresses = reserve_ports(2)
        for port in ports:
            stack.enter_context(port)
        self._links = [stack.enter_context(Link(address)) for address in addresses]
        flags = [
            f"--shards={','.join(link.address for link in self._links)}",
            *("--checkpoint-every=1s", "--stall-timeout=500ms", "--max-memory=40MiB"),
            f"--max-waiters={MAX_WAITERS}",
        ]
        self.daemons = [
            stack.enter_context(Daemon(folder, f"--shard={shard}", *flags, listen=address))
            for shard, address in enumerate(addresses)
        ]
        self._client = stack.enter_context(self._connect())
        self._job = open_job(self._client)
        self._client.checkpoint()
        self._workers = [self._start_worker() for _ in range(WORKERS)]
        stack.callback(self._end_workers)

    def _connect(self, link=None):
        address = (link or self._links[0]).address
        return gradpool.connect(address, transport="grpc", default_timeout=PATIENCE)

    def _start_worker(self):
        return subprocess.Popen(
            [sys.executable, __file__, self._links[0].address, self._last_epoch]
        )

    def _end_workers(self):
        for worker in self._workers:
            worker.kill()
            worker.wait()

    def _daemon(self):
        return self._chance.choice(self.daemons)

    def _for_a_while(self):
        time.sleep(self._chance.choice([0.02, 0.02, 0.1, 0.1, 0.3, 0.3, 0.3, 0.7, 0.7, 2.5]))

    def train(self):
        """Returns once the job has taken more steps, and no process has ended unbidden."""
        goal = self._job.pull().step + 2

        def has_trained():
            assert [daemon.process.poll() for daemon in self.daemons] == [None, None]
            assert [worker.poll() for worker in self._workers] == [None] * WORKERS
            return self._job.pull().step >= goal

        wait_until(has_trained)

    @contextlib.contextmanager
    def _side_model(self, *arguments, **options):
        yield self._client.model("side", *arguments, **options)
        self._client.delete("side")
        self._client.checkpoint()  # Or a crash might bring it back.

    def kill_a_worker(self):
        worker = self._workers.pop(self._chance.randrange(WORKERS))
        worker.kill()
        worker.wait()
        self._workers.append(self._start_worker())

    def kill_a_shard(self):
        daemon = self._daemon()
        daemon.end(signal.SIGKILL)
        daemon.start()

    def terminate_a_shard(self):
        daemon, step = self._daemon(), self._job.pull().step
        assert daemon.end(signal.SIGTERM) == 0
        daemon.start()
        assert self._job.pull().step >= step

    def freeze_a_process(self):
        process = self._chance.choice([*self._workers, *(d.process for d in self.daemons)])
        process.send_signal(signal.SIGSTOP)
        self._for_a_while()
        process.send_signal(signal.SIGCONT)

    def cut_a_link(self):
        link = self._chance.choice(self._links)
        link.is_down = True
        link.cut()
        self._for_a_while()
        link.is_down = False

    def fill_a_disk(self):
        with self._daemon().limited(resource.RLIMIT_FSIZE, 300):
            assert "stays up" in attempt(COMMAND, "stop", self._links[0].address).stderr
            self.train()

    def use_up_the_descriptors(self):
        daemon = self._daemon()
        with daemon.limited(resource.RLIMIT_NOFILE, 128), contextlib.ExitStack() as crowd:
            for _ in range(150):
                crowd.enter_context(socket.create_connection(endpoint(daemon.address)))
            self._for_a_while()

    def use_up_the_waits(self):
        with self._connect() as reader:
            model = reader.model("job")
            waits = [model.pull_async(min_step=1 << 40) for _ in range(MAX_WAITERS + 1)]
            wait_until(lambda: any(wait.done() for wait in waits))
            self.train()

    def fill_a_table(self):
        table, gradient = gradpool.Table(dim=1024, evict_after=14), np.ones((1000, 1024), "f4")
        with self._side_model(tables={"t": table}, optimizer=gradpool.Adam()) as model:

            def step(batch):
                rows = gradpool.IndexedSlices(np.arange(1000) + 1000 * batch, gradient)
                assert model.step({"t": rows}, model.info().step).accepted

            with fails("RESOURCE_EXHAUSTED", "--max-memory"):
                for batch in range(14):
                    step(batch)
            self.train()
            for batch in [0] * 14 + [99]:
                step(batch)

    def refuse_memory(self):
        with (
            self._side_model(tables={"t": gradpool.Table(dim=1024)}, optimizer=SGD) as model,
            self._daemon().short_of_memory(12 * MIB),
            # Whether it is refused depends on the buffers that the daemon has kept.
            contextlib.suppress(gradpool.Error),
        ):
            model.lookup({"t": np.arange(14_000)}, create=False)

    def crawl(self):
        """A sender trickles and a reader crawls, in a model that has room for one push."""
        ones = {"w": np.ones(5 * MIB + MIB // 2, np.float32)}
        with (
            self._side_model(ones, optimizer=SGD, quorum=1) as model,
            Link(self.daemons[0].address, rate=400e3) as link,
            self._connect(link) as slow,
        ):
            handle = slow.model("side")
            handle.step_async(ones, 0) if self._chance.random() < 0.5 else handle.pull_async()
            wait_until(lambda: link.uploaded + link.downloaded > 60e3)
            assert model.step(ones, 0).accepted

    def push_garbage(self):
        with self._connect() as client:
            model = client.model("job")
            with contextlib.suppress(gradpool.InvalidArgumentError):
                garbage = {"counts": np.full(SAMPLES, 3e38, np.float32)}
                assert not model.push(garbage, model.pull().step).accepted

    def create_and_delete(self):
        for i in range(20):
            self._client.model(f"scratch-{i}", {"w": 0.0}, optimizer=SGD).step({"w": 1}, 0)
            self._client.delete(f"scratch-{i}")

    def restore(self):
        self._client.restore("job")

    def finish(self):
        """Returns the number of epochs, and the weights."""
        epochs = self._job.info().epochs["data"]
        last = epochs.finished + epochs.unfinished + 2
        draft = self._last_epoch.with_suffix(".tmp")
        draft.write_text(str(last))
        draft.rename(self._last_epoch)
        assert [worker.wait(PATIENCE) for worker in self._workers] == [0] * WORKERS
        return last + 1, self._job.pull().variables["counts"]

    def suffer(self, faults, count):
        """Each of the faults comes equally often, and training must go on after each."""
        order = list(itertools.islice(itertools.cycle(faults), count))
        self._chance.shuffle(order)
        for fault in order:
            print(fault.__name__, flush=True)
            fault(self)
            self.train()


RESTARTS = [Soak.kill_a_shard, Soak.terminate_a_shard]
OTHER_FAULTS = [
    *[Soak.kill_a_worker, Soak.freeze_a_process, Soak.cut_a_link, Soak.fill_a_disk],
    *[Soak.use_up_the_descriptors, Soak.use_up_the_waits, Soak.fill_a_table, Soak.refuse_memory],
    *[Soak.crawl, Soak.push_garbage, Soak.create_and_delete, Soak.restore],
]

if __name__ == "__main__":
    work(sys.argv[1], Path(sys.argv[2]))

"""Performs one run, in network namespaces of its own, and writes its record.

python -m mixed_runs.perform RUN FILE       where RUN is a Run as JSON
"""

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import signal
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Barrier, Event
from pathlib import Path

import torch
from language_model import Text
from rounds import network
from rounds.processes import FORK, BenchmarkError, forked, isolate, serving

import gradpool
from mixed_runs.run import (
    EVERY,
    FRAGMENTS,
    KILLS,
    MEGABITS,
    ROUND_TRIP,
    STEPS,
    WORKERS,
    Record,
    Run,
)
from mixed_runs.workers import (
    SNAPSHOT_EVERY,
    Gradpool,
    Seat,
    Torchft,
    kind_of,
    make_net,
    save_snapshot,
)

SHORT_RUN = {"uneven": 240, "death": 160}  # After so many paces it is cut off.
DEATH_STEP = 2 * EVERY + EVERY // 2
PATIENCE = 3 * 3600  # Seconds after which a run counts as hung.
NETWORK = network.Network(WORKERS, MEGABITS, ROUND_TRIP)


def keep_lighthouse(run: Run, host: str, out: Connection) -> None:
    from torchft.coordination import LighthouseServer

    options = {"join_timeout_ms": 60_000}  # As its command has it.
    if run.system == "torchft-impatient":
        options = {"join_timeout_ms": 100, "heartbeat_timeout_ms": 500}
    lighthouse = LighthouseServer(f"{host}:0", min_replicas=1, **options)
    out.send(f"http://{host}:{lighthouse.address().rpartition(':')[2]}")
    signal.pause()


def watch(run: Run, address: str, folder: Path, joined: Event, ended: Event) -> None:
    """Keeps snapshots of a gradpool job's weights, from the server's own host."""
    stride = SNAPSHOT_EVERY // EVERY * (FRAGMENTS if run.system == "no-wait" else 1)
    joined.wait()
    model, step = gradpool.connect(address).model("lm"), stride
    while not ended.is_set():
        with contextlib.suppress(TimeoutError):
            now = model.pull(min_step=step, timeout=0.5)
            save_snapshot(folder, now.variables)
            step = now.step + stride
    save_snapshot(folder, model.pull().variables)


class Job:
    def __init__(self, run: Run, folder: Path) -> None:
        self.run, self.folder, self.text = run, folder, Text()
        self.kind = kind_of(run.system)
        self.joined, self.ready = FORK.Event(), FORK.Barrier(WORKERS)
        self.meeting_point = ""
        self.seats: dict[BaseProcess, Seat] = {}  # Of the live workers.

    def address_of(self, host: int) -> str:
        return network.address_of(host) if self.run.is_whole else "127.0.0.1"

    def open_meeting_point(self, stack: contextlib.ExitStack) -> str:
        host = self.address_of(NETWORK.server)
        if self.kind is Gradpool:
            serve = [sys.executable, "-m", "gradpool", "serve", "--insecure", "--in-memory"]
            return stack.enter_context(serving([*serve, f"--listen={host}:0"])).address
        if self.kind is Torchft:
            addresses, out = FORK.Pipe(duplex=False)
            forked(keep_lighthouse, self.run, host, out)
            out.close()
            return addresses.recv()
        return f"file://{self.folder}/store"

    def work(self, seat: Seat, ready: Barrier | None) -> None:
        if self.run.is_whole:
            network.enter(seat.rank)
        os.environ["GLOO_SOCKET_IFNAME"] = network.INTERFACE if self.run.is_whole else "lo"
        worker = self.kind(seat)
        if ready:
            ready.wait(120)
            self.joined.set()
        worker.train(self.text)

    def add_worker(self, number: int) -> None:
        dies_at = None
        if self.run.kind == "churn" and number < KILLS:
            dies_at = (number + 1) * STEPS // (KILLS + 1)
        if self.run.kind == "death" and number == WORKERS - 1:
            dies_at = DEATH_STEP
        rank = number % WORKERS
        host = self.address_of(rank)
        seat = Seat(self.run, rank, number, dies_at, host, self.meeting_point, self.folder)
        self.seats[forked(self.work, seat, self.ready if number < WORKERS else None)] = seat

    def supervise(self) -> None:
        """Until the workers have ended, or a short run's time is up."""
        is_cut_off = self.run.kind in SHORT_RUN
        seconds = SHORT_RUN[self.run.kind] * self.run.pace if is_cut_off else PATIENCE
        deadline = time.monotonic() + seconds
        while self.seats:
            by_sentinel = {worker.sentinel: worker for worker in self.seats}
            ended = wait(list(by_sentinel), deadline - time.monotonic())
            if not ended and not is_cut_off:
                raise BenchmarkError(f"{self.run.name} did not end")
            if not ended:
                break
            for worker in map(by_sentinel.__getitem__, ended):
                worker.join()
                seat = self.seats.pop(worker)
                if worker.exitcode != (0 if seat.dies_at is None else -signal.SIGKILL):
                    raise BenchmarkError(f"a worker of {self.run.name} gave {worker.exitcode}")
                if self.run.kind == "churn" and seat.dies_at is not None:
                    self.add_worker(seat.number + WORKERS)
        for worker in self.seats:
            worker.kill()
            worker.join()

    def perform(self) -> Record:
        if self.run.is_whole:
            NETWORK.make()
            network.enter(NETWORK.server)
        with contextlib.ExitStack() as stack:
            self.meeting_point = self.open_meeting_point(stack)
            watcher, ended = None, FORK.Event()
            if self.kind is Gradpool and self.run.is_whole:
                address = self.meeting_point
                watcher = forked(watch, self.run, address, self.folder, self.joined, ended)
            began = time.monotonic()
            for number in range(WORKERS):
                self.add_worker(number)
            self.supervise()
            ended.set()
            if watcher:
                watcher.join()
                if watcher.exitcode != 0:
                    raise BenchmarkError(f"the weights of {self.run.name} could not be read")
        return self.read_record(began)

    def read_record(self, began: float) -> Record:
        record = Record()
        for log in sorted(self.folder.glob("*.batches")):
            lines = map(str.split, log.read_text().splitlines())
            record.batches.append([(float(when) - began, int(merges)) for when, merges in lines])
        snapshots = sorted((float(file.stem), file) for file in self.folder.glob("*.weights"))
        if self.run.is_whole:
            record.bytes = NETWORK.bytes_moved()
            for when, file in snapshots:
                weights = {key: value.numpy() for key, value in torch.load(file).items()}
                record.curve.append((when - began, self.text.held_out_loss(weights)))
        if self.run.kind == "exact":
            last = torch.load(snapshots[-1][1])
            for key, first in make_net(self.run).state_dict().items():
                record.moves += (last[key].double() - first).flatten().tolist()
        return record


def main() -> None:
    run, file = Run(**json.loads(sys.argv[1])), Path(sys.argv[2])
    # The workers inherit what is imported here, so their start costs no time.
    if kind_of(run.system) is Torchft:
        importlib.import_module("torchft.local_sgd")
    torch.optim.AdamW(make_net(run).parameters()).step()
    gc.freeze()  # Or a collection in a worker would copy all the pages that it inherited.
    with tempfile.TemporaryDirectory() as folder:
        record = Job(run, Path(folder)).perform()
    file.with_suffix(".new").write_text(json.dumps(dataclasses.asdict(record)))
    file.with_suffix(".new").replace(file)


if __name__ == "__main__":
    isolate("--mount")
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))

"""What the tests of the front ends share: whole jobs, with each worker in a process of its own."""

import atexit
import gc
import json
import multiprocessing
import os
import pickle
import signal
import warnings
from pathlib import Path

import torch

import gradpool
from gradpool.torch._worker import open_optimizers

from support import PATIENCE, wait_until


class Crew:
    """Workers are forked from a process that has imported the framework, which takes seconds."""

    def __init__(self, folder, module):
        self.folder = folder
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([module, "torch._dynamo"])
        self._processes = []

    def start(self, work, size, /, **options):
        """As `gradpool run` does. The rank is the number of workers that were started before."""
        rank = str(len(self._processes))
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(size)}
        variables["GRADPOOL_ADDRESS"] = os.environ["GRADPOOL_ADDRESS"]
        arguments = (work, variables, self.folder, options)
        self._processes.append(self._context.Process(target=_work, args=arguments))
        self._processes[-1].start()
        return self._processes[-1]

    def run(self, work, size, /, killed=(), **options):
        for _ in range(size):
            self.start(work, size, **options)
        return self.results(killed)

    def results(self, killed=()):
        """Of those that were not killed, by rank."""
        for rank, process in enumerate(self._processes):
            process.join(PATIENCE)
            assert process.exitcode == (-signal.SIGKILL if rank in killed else 0)
        ranks = [rank for rank in range(len(self._processes)) if rank not in killed]
        self._processes = []
        return [pickle.loads((self.folder / f"result-{rank}").read_bytes()) for rank in ranks]

    def events(self, kind):
        """The values that workers have noted, in order."""
        return [value for _, value in self.events_by_rank(kind)]

    def events_by_rank(self, kind):
        return read_events(self.folder, kind)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        for optimizer in open_optimizers():  # Of scripts that ran in the test's own process.
            optimizer.close()
        gc.collect()


def _work(work, variables, folder, options):
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)  # For loaders, as in a script.
    os.chdir(folder)
    torch.set_num_threads(1)
    warnings.simplefilter("error", gradpool.GradpoolWarning)
    warnings.filterwarnings("ignore", ".*(stale|waiting|joins them|identical)")
    Path(f"result-{rank()}").write_bytes(pickle.dumps(work(**options)))
    atexit._run_exitfuncs()  # A script's exit does, and multiprocessing's does not.


def rank():
    return int(os.environ.get("RANK", 0))


def note(kind, value):
    with open("events", "a") as events:
        events.write(json.dumps([kind, rank(), value]) + "\n")


def read_events(folder, kind):
    file = Path(folder, "events")
    lines = map(json.loads, file.read_text().splitlines() if file.exists() else ())
    return [(who, value) for what, who, value in lines if what == kind]


def wait_for_event(kind):
    wait_until(lambda: read_events(".", kind))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_if_first(kind):
    """Only one worker of the job gets this far."""
    if not read_events(".", kind):
        note(kind, None)
        die()


def weights_of(net):
    return {key: value.detach().clone() for key, value in net.state_dict().items()}


def assert_close(weights, others):
    torch.testing.assert_close(weights, others, rtol=0, atol=1e-5)


def regression_data(size):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(size, 4, generator=generator)
    return torch.utils.data.TensorDataset(torch.arange(size), x, 3 * x[:, :2].sin())


class Range(torch.utils.data.IterableDataset):
    def __init__(self, size, wrap=int):
        self.size, self.wrap = size, wrap

    def __iter__(self):
        return map(self.wrap, range(self.size))

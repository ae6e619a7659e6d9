"""Child processes that do not outlive the benchmark, and the namespaces that they run in."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO

_BENCH = Path(__file__).resolve().parents[1]
_ISOLATED = "BENCH_IS_ISOLATED"
_READY = "listening on "
_PR_SET_PDEATHSIG = 1

FORK = multiprocessing.get_context("fork")


class BenchmarkError(Exception):
    pass


def isolate(*flags: str) -> None:
    """Starts this program again in a network namespace, unless it has been. `flags` are unshare's.

    TensorFlow listens on every address and asks for no credentials, so it must not see a network.
    """
    if _ISOLATED in os.environ:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    unshare = ["unshare", "--map-root-user", "--net", *flags]
    if subprocess.run([*unshare, "true"]).returncode != 0:
        sys.exit(
            "The benchmark needs to make user and network namespaces, which is forbidden here."
        )
    os.environ[_ISOLATED] = "1"
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.execvp(unshare[0], [*unshare, *sys.orig_argv])


def _environment() -> dict[str, str]:
    kept = {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")}
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(_BENCH)])
    return kept | {"PYTHONPATH": os.pathsep.join(paths), "TF_CPP_MIN_LOG_LEVEL": "3"}


@contextlib.contextmanager
def started(
    command: Sequence[object], errors: IO[str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    words = ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        words, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=_environment()
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def forked(function: Callable[..., object], *arguments: object) -> BaseProcess:
    """Calls it in a process that does not outlive this one."""

    def call() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        function(*arguments)

    process = FORK.Process(target=call, daemon=True)
    process.start()
    return process


@contextlib.contextmanager
def quiet_log() -> Iterator[IO[str]]:
    """A file for processes' chatter, which is shown only if the benchmark fails."""
    with tempfile.TemporaryFile("a+") as log:
        try:
            yield log
        except BenchmarkError:
            log.seek(0)
            sys.stderr.write(log.read())
            raise


@dataclass(frozen=True)
class Server:
    address: str
    pid: int


@contextlib.contextmanager
def serving(command: Sequence[object]) -> Iterator[Server]:
    """Runs a server that prints its address."""
    with quiet_log() as log, started(command, log) as process:
        line = process.stdout.readline()
        if not line.startswith(_READY):
            raise BenchmarkError(f"`{' '.join(map(str, command))}` did not start")
        yield Server(line.removeprefix(_READY).strip(), process.pid)

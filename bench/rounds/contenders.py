"""Who takes part in the benchmarks, and how each is started."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rounds.job import Job
from rounds.processes import BenchmarkError, Server, quiet_log, serving, started
from rounds.team import Process, Team, working

BUILD = Path(__file__).resolve().parents[2] / "build"
PROGRAMS = BUILD / "bin"


@dataclass(frozen=True)
class Contender:
    title: str
    program: str
    transport: str = "grpc"
    compression: str = "none"
    own_buffers: bool = False
    has_sparse: bool = False

    def takes(self, job: Job) -> bool:
        return self.has_sparse or not job.table_rows


CONTENDERS = {
    "tensorflow": Contender("TensorFlow", "tensorflow", has_sparse=True),
    "gloo": Contender("Gloo", "gloo"),
    "bare-grpc": Contender("Bare gRPC", "bare-grpc"),
    "cpp-grpc": Contender("C++, gRPC", "cpp", has_sparse=True),
    "python-grpc": Contender("Python, gRPC", "python", has_sparse=True),
    "python-bfloat16": Contender("Python, gRPC, bfloat16", "python", compression="bfloat16"),
    "python-network": Contender("Python, network", "python", "network", has_sparse=True),
    "bare-shm": Contender("Bare shared memory", "bare-shm"),
    "cpp-shm": Contender("C++, shared memory", "cpp", "shm", has_sparse=True),
    "python-shm": Contender("Python, shared memory", "python", "shm", has_sparse=True),
    "cpp-buffers": Contender("C++, own buffers", "cpp", "shm", own_buffers=True),
    "python-buffers": Contender("Python, own buffers", "python", "shm", own_buffers=True),
}


class Arena(contextlib.ExitStack):
    """Keeps worker processes from one job to the next, since the peers take seconds to start."""

    def __init__(self, processes: int) -> None:
        super().__init__()
        self._count = processes
        self._processes: dict[str, list[Process]] = {}

    @contextlib.contextmanager
    def play(
        self, name: str, job: Job, daemon_flags: Sequence[str] = ()
    ) -> Iterator[tuple[Team, Server | None]]:
        """Opens the job, on a new server unless the contender is a peer."""
        contender = CONTENDERS[name]
        try:
            with self._server(contender.program, job, daemon_flags) as server:
                job = dataclasses.replace(
                    job,
                    address=server.address if server else "",
                    transport=contender.transport,
                    compression=contender.compression,
                    own_buffers=contender.own_buffers,
                )
                with working(self._workers(contender.program), job) as team:
                    yield team, server
        except BenchmarkError as error:
            raise BenchmarkError(f"{name}: {error}") from None

    def measure(self, name: str, job: Job, seconds: float) -> float:
        with self.play(name, job) as (team, _):
            return team.measure(seconds)

    def _server(
        self, program: str, job: Job, daemon_flags: Sequence[str]
    ) -> contextlib.AbstractContextManager[Server | None]:
        if program in ("cpp", "python"):
            daemon = PROGRAMS / "gradpool"
            return serving([daemon, "serve", "--listen=127.0.0.1:0", *daemon_flags])
        if program in ("bare-grpc", "bare-shm"):
            described = json.dumps(dataclasses.asdict(job))
            return serving([PROGRAMS / "bench_rounds", program, described])
        return contextlib.nullcontext()

    def _workers(self, program: str) -> list[Process]:
        if program not in self._processes:
            if program == "tensorflow":
                self._start(program, "ps")
            self._processes[program] = [self._start(program, i) for i in range(self._count)]
        return self._processes[program]

    def _start(self, program: str, role: int | str) -> Process:
        tensorflow = BUILD / "tensorflow/bin/python"
        commands = {
            "tensorflow": [tensorflow, "-m", "rounds.tensorflow_worker", role, self._count],
            "gloo": [sys.executable, "-m", "rounds.gloo_worker", role, self._count],
            "python": [sys.executable, "-m", "rounds.gradpool_worker"],
            "cpp": [PROGRAMS / "bench_rounds", "gradpool"],
            "bare-grpc": [PROGRAMS / "bench_rounds", "bare-grpc"],
            "bare-shm": [PROGRAMS / "bench_rounds", "bare-shm"],
        }
        log = self.enter_context(quiet_log()) if program in ("tensorflow", "gloo") else None
        return self.enter_context(started(commands[program], log))

"""Starts runs, and keeps their records in a folder."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from rounds.processes import BenchmarkError, started

from mixed_runs.run import Record, Run

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples" / "python"
TORCHFT = ROOT / "build" / "torchft"

# It does not import with a newer OpenTelemetry, and pip must not fetch a second PyTorch for it.
_TELEMETRY = ("api", "sdk", "proto", "exporter-otlp-proto-http", "exporter-otlp-proto-common")
_REQUIREMENTS = [
    "torchft==0.2.0",
    *(f"opentelemetry-{part}==1.39.0" for part in _TELEMETRY),
    "opentelemetry-semantic-conventions==0.60b0",
    "importlib-metadata==8.7.0",
    *("certifi", "charset-normalizer", "googleapis-common-protos", "idna", "requests"),
    *("urllib3", "zipp"),
]

_SETTINGS = {
    "OMP_NUM_THREADS": 1,  # With no thread pool, it is also safe to fork the workers.
    "MKL_NUM_THREADS": 1,
    "OPENBLAS_NUM_THREADS": 1,
    "MALLOC_MMAP_THRESHOLD_": 30 << 20,  # Or each batch would fault its activations in anew.
    "MALLOC_TRIM_THRESHOLD_": 1 << 30,
    "RUST_LOG": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


def install_torchft() -> None:
    if (TORCHFT / "installed").exists():
        return
    print("Installing torchft into build/torchft", file=sys.stderr)
    shutil.rmtree(TORCHFT, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    command = [*pip, "--no-deps", "--target", str(TORCHFT), *_REQUIREMENTS]
    if subprocess.run(command, env=os.environ | {"PIP_ROOT_USER_ACTION": "ignore"}).returncode:
        raise BenchmarkError("pip could not install torchft.")
    (TORCHFT / "installed").touch()


class Records(contextlib.ExitStack):
    """A run whose record is in the folder is not performed again."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._running: dict[Run, subprocess.Popen[str]] = {}

    def _file(self, run: Run) -> Path:
        return self._folder / f"{run.name}.json"

    def _log(self, run: Run) -> Path:
        return self._folder / f"{run.name}.log"

    def start(self, run: Run) -> None:
        if run in self._running or self._file(run).exists():
            return
        paths = [ROOT / "bench", EXAMPLES, *filter(None, [os.environ.get("PYTHONPATH")])]
        if run.system.startswith("torchft"):
            install_torchft()
            paths.append(TORCHFT)
        print(f"running {run.name}", file=sys.stderr, flush=True)
        settings = _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        environment = ["env", *(f"{name}={value}" for name, value in settings.items())]
        arguments = [json.dumps(dataclasses.asdict(run)), self._file(run)]
        command = [*environment, sys.executable, "-m", "mixed_runs.perform", *arguments]
        with self._log(run).open("w") as log:
            self._running[run] = self.enter_context(started(command, log))

    def get(self, run: Run) -> Record:
        self.start(run)
        if run in self._running and self._running[run].wait() != 0:
            raise BenchmarkError(f"{run.name} said:\n{self._log(run).read_text()}")
        return Record(**json.loads(self._file(run).read_text()))

"""Images and Compose projects that a test owns, and removes."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from support import PATIENCE, ROOT, attempt, run

DEPLOY = ROOT / "deploy"
PROGRAMS = Path(os.environ.get("GRADPOOL_PROGRAMS", ROOT / "build" / "bin"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradpool"
LONG = 3600  # Seconds, for what compiles or downloads.
# Left out of the base, because each step of a build can take time for each file.
UNUSED = ["lib/*/gconv", "share/doc", "share/locale", "share/man"]


def unique_name() -> str:
    return f"gradpool-test-{uuid.uuid4().hex[:12]}"


def docker(*arguments: object, **options) -> str:
    return run("docker", *arguments, **options).strip()


def inspect(name: str) -> dict:
    return json.loads(docker("inspect", name))[0]


def output_of(container: str) -> str:
    """Both streams."""
    logs = attempt("docker", "logs", container)
    return logs.stdout + logs.stderr


def poll(condition: Callable[[], object], what: str, patience: float = PATIENCE):
    """Waits for a condition that is costly to ask for, and returns its value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.1)
    return value


def require_engine() -> None:
    if shutil.which("docker") and attempt("docker", "info").returncode == 0:
        return
    if os.environ.get("CI") == "true":
        pytest.fail("CI must run the container tests, and `docker info` fails")
    pytest.skip("no Docker engine answers")


@functools.cache
def compose_command() -> list[str]:
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and attempt(*command, "version").returncode == 0:
            return command
    raise AssertionError("there is neither `docker compose` nor `docker-compose`")


def gather(folder: Path, *programs: str) -> list[str]:
    """Lays out programs of this build for the Dockerfile. Returns the packages that they need."""
    run(DEPLOY / "gather.sh", folder, *(PROGRAMS / program for program in programs))
    return (folder / "packages").read_text().split()


@contextlib.contextmanager
def removing_image() -> Iterator[str]:
    """Gives a name for an image."""
    name = unique_name()
    try:
        yield name
    finally:
        attempt("docker", "image", "rm", name)


@contextlib.contextmanager
def debian_base(packages: list[str]) -> Iterator[str]:
    """A slim Debian image with these packages, which needs no registry."""
    if chosen := os.environ.get("GRADPOOL_BASE_IMAGE"):
        yield chosen
        return
    options = [
        "--variant=apt",
        "--hook-dir=/usr/share/mmdebstrap/hooks/merged-usr",  # Or Perl comes along, to merge it.
        *(f"--include={package}" for package in packages),
        *(f"--dpkgopt=path-exclude=/usr/{folder}/*" for folder in UNUSED),
        run("sh", "-c", ". /etc/os-release && echo $VERSION_CODENAME").strip(),
    ]
    tarball = CACHE / f"base-{hashlib.sha256(repr(options).encode()).hexdigest()[:16]}.tar"
    if not tarball.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = CACHE / f"{unique_name()}.tar"
        try:
            run("mmdebstrap", *options, unfinished, timeout=LONG)
            unfinished.rename(tarball)
        finally:
            unfinished.unlink(missing_ok=True)
    with removing_image() as name:
        docker("import", f"--change=LABEL {name}=1", tarball, name)
        try:
            yield name
        finally:
            # The stages of what was built on it, which have inherited the label.
            docker("image", "prune", "--force", f"--filter=label={name}")


def etcd_volumes() -> list[str]:
    """Bring this machine's etcd into a container, which spares an image that needs the network."""
    paths = {program: shutil.which(program) for program in ("etcd", "etcdctl")}
    assert all(paths.values()), "install etcd-server and etcd-client, as ./run test does"
    return [f"{path}:/usr/local/bin/{program}:ro" for program, path in paths.items()]


def build_image(name: str, context: Path, *options: str) -> None:
    # On the host's network apt finds the mirror that the host uses.
    command = ["build", "--force-rm", "--network=host", "--file", DEPLOY / "Dockerfile"]
    docker(*command, "--tag", name, *options, context, timeout=LONG)


class Project:
    """A Compose file with changes to its services. Leaving `with` removes all of it."""

    def __init__(
        self, folder: Path, changes: dict[str, dict], file: Path = DEPLOY / "compose.yaml"
    ) -> None:
        self._file = file
        self.name = unique_name()
        self.network = f"{self.name}_default"
        self._changes = folder / "changes.json"
        self._changes.write_text(json.dumps({"services": changes}))

    def __enter__(self) -> "Project":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if failure:
                print(self.compose("logs", "--no-color", "--timestamps", "--tail=25"))
        finally:
            # Unlike `down`, this does not wait, and takes paused containers too.
            if containers := self.containers():
                docker("rm", "--force", "--volumes", *containers)
            self.compose("down", "--volumes", "--rmi=local")

    def compose(self, *arguments: str, **options) -> str:
        files = ["--file", self._file, "--file", self._changes]
        return run(*compose_command(), "--project-name", self.name, *files, *arguments, **options)

    def containers(self, service: str | None = None) -> list[str]:
        labels = [f"project={self.name}", *([f"service={service}"] if service else [])]
        filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
        return docker("ps", "--all", "--quiet", *filters).split()

"""Fixtures. Each test has a server of its own, which $GRADPOOL_ADDRESS names."""

import os
import subprocess
from collections.abc import Callable, Iterator

import pytest
from pairs import Etcd

import gradpool

from support import PATIENCE


@pytest.fixture
def server(monkeypatch: pytest.MonkeyPatch) -> Iterator[gradpool.Server]:
    with gradpool.Server() as server:
        monkeypatch.setenv("GRADPOOL_ADDRESS", server.address)
        monkeypatch.delenv("WORLD_SIZE", raising=False)
        yield server


@pytest.fixture
def connect(server: gradpool.Server) -> Iterator[Callable[..., gradpool.Client]]:
    """Makes one more worker."""
    clients = []

    def connect(worker: str | None = None, **options: object) -> gradpool.Client:
        clients.append(gradpool.connect(worker=worker, default_timeout=PATIENCE, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(connect: Callable[..., gradpool.Client]) -> gradpool.Client:
    return connect()


@pytest.fixture
def spawn() -> Iterator[Callable[..., subprocess.Popen[str]]]:
    """Starts a process whose output can be read, and which does not outlive the test."""
    processes = []

    def spawn(*command: object, **options: object) -> subprocess.Popen[str]:
        words = [str(word) for word in command]
        processes.append(subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options))
        return processes[-1]

    yield spawn
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(params=[1, 2], ids=["alone", "sharded"])
def cluster(request, tmp_path, monkeypatch):
    from cluster import Cluster  # It needs PyTorch, which most tests do without.

    cluster = Cluster(tmp_path / "data", request.param)
    monkeypatch.setenv("GRADPOOL_ADDRESS", cluster.addresses[0])
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    yield cluster
    cluster.close()


@pytest.fixture
def crew(request, server, tmp_path, monkeypatch):
    from frameworks import Crew

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent), prepend=os.pathsep)
    crew = Crew(tmp_path, request.module.__name__)
    yield crew
    crew.close()


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd

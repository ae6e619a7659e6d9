"""What several test files share."""

import contextlib
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradpool

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples" / "python"
GRADPOOL = (sys.executable, "-m", "gradpool")
# Seconds after which something that should have happened counts as a hang.
PATIENCE = 120


def wait_until(condition: Callable[[], object], patience: float = PATIENCE) -> None:
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def python(code: str, interpreter: object = sys.executable) -> tuple[object, ...]:
    """The command that runs `code`."""
    return interpreter, "-c", textwrap.dedent(code)


def attempt(*command: object, timeout: float = PATIENCE, **options) -> subprocess.CompletedProcess:
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)


def run(*command: object, **options) -> str:
    """The output of a command that must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def in_threads(count: int, work: Callable[[int], object]) -> list:
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@contextlib.contextmanager
def fails(code: str, match: str | None = None) -> Iterator[pytest.ExceptionInfo]:
    with pytest.raises(gradpool.Error, match=match) as caught:
        yield caught
    assert caught.value.code == code


def neighbours_script(order: str) -> str:
    """Imports gradpool and other users of gRPC or protobuf in this order, and uses them all."""
    return f"""
        import importlib, sys
        modules = {{name: importlib.import_module(name) for name in {order!r}.split()}}
        gradpool = modules["gradpool"]
        server = gradpool.Server()
        acc = gradpool.connect(server.address).accumulator("g")
        if grpc := modules.get("grpc"):
            channel = grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])
            assert channel.unary_unary("/gradpool.v1.ParameterService/DescribeServer")(b"")
        if torch := modules.get("torch"):
            acc.apply(torch.ones(2, 2) @ torch.ones(2), local_step=0)
        if tf := modules.get("tensorflow"):
            acc.apply(tf.function(lambda x: x + x)(tf.ones(2)), local_step=0)
        acc.apply([2, 2], local_step=0)
        assert acc.take(1).tolist() == [2, 2]
        print("ok")
    """


def reserve_ports(count):
    """Sockets and their addresses. Bound but not listening, they keep the ports from others."""
    ports = [socket.socket() for _ in range(count)]
    for port in ports:
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
    return ports, [f"127.0.0.1:{port.getsockname()[1]}" for port in ports]

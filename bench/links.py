"""How much of a long or a shared link one worker's steps use, against a plain TCP connection."""

import argparse
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from typing import Literal

import numpy as np
from rounds import network
from rounds.contenders import PROGRAMS
from rounds.job import positive
from rounds.processes import BenchmarkError, forked, isolate, serving
from rounds.report import figure, machine, print_table, spread

import gradpool

MEGABITS = 200
NETWORKS = {
    "A round trip of 100 ms": network.Network(1, MEGABITS, 0.1),
    "Each connection gets a quarter of the link": network.Network(1, MEGABITS, 0.002, MEGABITS / 4),
}
ROUNDS = 3  # After one that warms up.


def timed(do_round: Callable[[], object]) -> list[float]:
    seconds = []
    for _ in range(ROUNDS + 1):
        began = time.perf_counter()
        do_round()
        seconds.append(time.perf_counter() - began)
    return seconds[1:]


def echo(listener: socket.socket, size: int) -> None:
    connection, _ = listener.accept()
    while data := connection.recv(size, socket.MSG_WAITALL):
        connection.sendall(data)


def time_tcp(links: network.Network, size: int) -> list[float]:
    """All the bytes go up, and then all come down, as in a step."""
    network.enter(links.server)
    with socket.create_server((network.address_of(links.server), 0)) as listener:
        forked(echo, listener, size)
        network.enter(0)
        with socket.create_connection(listener.getsockname()) as connection:
            data = bytes(size)
            return timed(
                lambda: (connection.sendall(data), connection.recv(size, socket.MSG_WAITALL))
            )


def time_steps(address: str, transport: Literal["grpc", "network"], size: int) -> list[float]:
    gradient = np.arange(size // 4, dtype=np.float32) % 1000
    with gradpool.connect(address, transport=transport) as client:
        model = client.model(transport, {"w": 0 * gradient}, optimizer=gradpool.SGD(lr=1))
        results = [model.pull([])]
        seconds = timed(lambda: results.append(model.step({"w": gradient}, results.pop().step)))
        if client.transport != transport:
            raise BenchmarkError(f"asked for {transport} and got {client.transport}")
    if not np.array_equal(results[0].variables["w"], -(ROUNDS + 1) * gradient):
        raise BenchmarkError("the weights are wrong")
    return seconds


def compare(title: str, links: network.Network, options: argparse.Namespace) -> None:
    size = options.megabytes * 10**6
    links.make()
    times = {"Plain TCP": time_tcp(links, size)}
    network.enter(links.server)
    listen = f"--listen={network.address_of(links.server)}:0"
    with serving([PROGRAMS / "gradpool", "serve", "--insecure", "--in-memory", listen]) as server:
        network.enter(0)
        for transport in ("grpc", "network"):
            times[f"gradpool, {transport}"] = time_steps(server.address, transport, size)
    floors = statistics.median(times["Plain TCP"]), 2 * 8 * size / (1e6 * links.megabits)
    rows = [["", "Seconds a round", "Of plain TCP's rate", "Of the link's"]]
    for name, seconds in times.items():
        shares = (figure(floor / statistics.median(seconds)) for floor in floors)
        rows.append([name, spread(seconds), *shares])
    print_table(title, rows, options.markdown)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench links", description=__doc__)
    parser.add_argument("--megabytes", type=positive, default=50, help="the model's; by default 50")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    options = parser.parse_args()
    isolate("--mount")
    print(f"{options.megabytes} MB over {MEGABITS} Mbit/s, on {machine()}.\n", flush=True)
    # Each has a process, since gradpool's threads stay on the host where they began.
    for title, links in NETWORKS.items():
        if (child := os.fork()) == 0:
            return compare(title, links, options)
        if os.waitpid(child, 0)[1] != 0:
            sys.exit(1)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"The benchmark failed. {error}")

"""A network namespace for the server and for each worker, with slow links between them.

Each worker's link carries MEGABITS in each direction, and the server's has no limit. Any two hosts
are ROUND_TRIP apart, so an all-reduce pays no more for a hop than a worker does to reach the
server. Queues are long enough to drop nothing.
"""

import ctypes
import fcntl
import heapq
import itertools
import json
import os
import select
import struct
import subprocess
import time
from collections.abc import Callable
from typing import NoReturn

from rounds.processes import BenchmarkError

from mixed_runs.run import MEGABITS, ROUND_TRIP, WORKERS

SERVER = WORKERS  # Hosts are numbered, and the workers come first.
HOSTS = range(WORKERS + 1)
INTERFACE = "uplink"
MTU = 9000  # With smaller packets the relay would take much of a core.

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def address_of(host: int) -> str:
    return f"10.0.0.{host + 1}"


def _do(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode != 0:
        raise BenchmarkError(f"`{command}` failed: {done.stderr}")
    return done.stdout


def has_netem() -> bool:
    probe = "PATH=$PATH:/usr/sbin:/sbin tc qdisc add dev lo root netem delay 1ms"
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", probe]
    return subprocess.run(command, capture_output=True).returncode == 0


def enter(host: int) -> None:
    """Moves the calling thread, and those that it starts later, to a host."""
    with open(f"/run/netns/host{host}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
            raise BenchmarkError(f"setns failed: {os.strerror(ctypes.get_errno())}")


def _join_by_netem(host: int) -> None:
    # A round trip crosses two links twice.
    shape = f"root netem limit 100000 delay {1e6 * ROUND_TRIP / 4:.0f}us"
    if host != SERVER:
        shape += f" rate {MEGABITS}mbit"
    _do(f"ip link add name port{host} type veth peer name {INTERFACE} netns host{host}")
    _do(f"ip link set port{host} mtu {MTU} master switch up")
    _do(f"ip -netns host{host} link set {INTERFACE} gso_max_segs 1")
    _do(f"tc qdisc add dev port{host} {shape}")
    _do(f"tc -netns host{host} qdisc add dev {INTERFACE} {shape}")


def _open_tunnel(host: int) -> int:
    try:
        tunnel = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH22x", b"new", _IFF_TUN | _IFF_NO_PI))
    except OSError as error:
        raise BenchmarkError(f"Slow links need netem or /dev/net/tun: {error}") from error
    _do(f"ip link set new netns host{host} name {INTERFACE} txqueuelen 10000")
    return tunnel


def _relay(tunnels: list[int]) -> NoReturn:
    """Holds each IP packet for as long as the links would, so TCP feels them as it would netem."""
    host_at = {bytes(map(int, address_of(host).split("."))): host for host in HOSTS}
    up, down = [0.0] * len(HOSTS), [0.0] * len(HOSTS)  # When each link is next free.
    due: list[tuple[float, int, bool, int, bytes]] = []
    order = itertools.count()

    def cross(free_at: list[float], host: int, packet: bytes, start: float) -> float:
        seconds = 0 if host == SERVER else 8 * len(packet) / (1e6 * MEGABITS)
        free_at[host] = max(free_at[host], start) + seconds
        return free_at[host] + ROUND_TRIP / 4

    while True:
        patience = max(due[0][0] - time.monotonic(), 0) if due else None
        for tunnel in select.select(tunnels, [], [], patience)[0]:
            packet = os.read(tunnel, MTU)
            if packet[0] >> 4 == 4 and (receiver := host_at.get(packet[16:20])) is not None:
                at_switch = cross(up, tunnels.index(tunnel), packet, time.monotonic())
                heapq.heappush(due, (at_switch, next(order), False, receiver, packet))
        while due and due[0][0] <= time.monotonic():
            when, _, has_arrived, receiver, packet = heapq.heappop(due)
            if has_arrived:
                os.write(tunnels[receiver], packet)
            else:
                arrival = cross(down, receiver, packet, when)
                heapq.heappush(due, (arrival, next(order), True, receiver, packet))


def make(start: Callable[..., object]) -> None:
    """`start(function, *arguments)` must call the function in a forked process."""
    _do("mount -t tmpfs none /run")
    for host in HOSTS:
        _do(f"ip netns add host{host}")
    if has_netem():
        _do("ip link add name switch up type bridge")
        for host in HOSTS:
            _join_by_netem(host)
    else:
        start(_relay, [_open_tunnel(host) for host in HOSTS])
    for host in HOSTS:
        _do(f"ip -netns host{host} address add {address_of(host)}/24 dev {INTERFACE}")
        _do(f"ip -netns host{host} link set {INTERFACE} mtu {MTU} up")
        _do(f"ip -netns host{host} link set lo up")


def bytes_moved() -> int:
    """On the workers' links, in both directions."""
    total = 0
    for host in range(WORKERS):
        (link,) = json.loads(_do(f"ip -json -stats -netns host{host} link show {INTERFACE}"))
        total += link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]
    return total

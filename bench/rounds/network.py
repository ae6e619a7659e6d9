"""A network namespace for the server and for each worker, with slow links between them."""

import ctypes
import fcntl
import heapq
import itertools
import json
import math
import os
import select
import struct
import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

from rounds.processes import BenchmarkError, forked

INTERFACE = "uplink"
MTU = 9000  # With smaller packets the relay would take much of a core.

_Hop = tuple[object, float, float]  # A queue, its megabits a second, and the seconds after it.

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


def _open_tunnel(host: int) -> int:
    try:
        tunnel = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH22x", b"new", _IFF_TUN | _IFF_NO_PI))
    except OSError as error:
        raise BenchmarkError(f"Slow links need netem or /dev/net/tun: {error}") from error
    _do(f"ip link set new netns host{host} name {INTERFACE} txqueuelen 10000")
    return tunnel


@dataclass(frozen=True)
class Network:
    """Hosts are numbered, and the workers come first. The server's link has no limit.

    Any two hosts are a round trip apart, so an all-reduce pays no more for a hop than a worker does
    to reach the server. Queues are long enough to drop nothing.
    """

    workers: int
    megabits: float  # A second, to and from each worker.
    round_trip: float  # Seconds.
    connection_megabits: float = math.inf  # The most that one TCP connection gets.

    @property
    def server(self) -> int:
        return self.workers

    @property
    def hosts(self) -> range:
        return range(self.workers + 1)

    def make(self) -> None:
        """Once, in a process that has mount and network namespaces of its own."""
        _do("mount -t tmpfs none /run")
        for host in self.hosts:
            _do(f"ip netns add host{host}")
        if has_netem() and self.connection_megabits == math.inf:
            _do("ip link add name switch up type bridge")
            for host in self.hosts:
                self._join_by_netem(host)
        else:
            forked(self._relay, [_open_tunnel(host) for host in self.hosts])
        for host in self.hosts:
            _do(f"ip -netns host{host} address add {address_of(host)}/24 dev {INTERFACE}")
            _do(f"ip -netns host{host} link set {INTERFACE} mtu {MTU} up")
            _do(f"ip -netns host{host} link set lo up")

    def bytes_moved(self) -> int:
        """On the workers' links, in both directions."""
        total = 0
        for host in range(self.workers):
            (link,) = json.loads(_do(f"ip -json -stats -netns host{host} link show {INTERFACE}"))
            total += link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]
        return total

    def _join_by_netem(self, host: int) -> None:
        # A round trip crosses two links twice.
        shape = f"root netem limit 100000 delay {1e6 * self.round_trip / 4:.0f}us"
        if host != self.server:
            shape += f" rate {self.megabits}mbit"
        _do(f"ip link add name port{host} type veth peer name {INTERFACE} netns host{host}")
        _do(f"ip link set port{host} mtu {MTU} master switch up")
        _do(f"ip -netns host{host} link set {INTERFACE} gso_max_segs 1")
        _do(f"tc qdisc add dev port{host} {shape}")
        _do(f"tc -netns host{host} qdisc add dev {INTERFACE} {shape}")

    def _relay(self, tunnels: list[int]) -> NoReturn:
        """Holds each IP packet for as long as the links would, as netem does."""
        host_at = {bytes(map(int, address_of(host).split("."))): host for host in self.hosts}
        rates = [*[self.megabits] * self.workers, math.inf]
        free_at = defaultdict[object, float](float)  # By the queue.
        due: list[tuple[float, int, list[_Hop], int, bytes]] = []
        order = itertools.count()

        def go_on(now: float, hops: list[_Hop], receiver: int, packet: bytes) -> None:
            if not hops:
                os.write(tunnels[receiver], packet)
                return
            queue, megabits, delay = hops[0]
            free_at[queue] = max(free_at[queue], now) + 8 * len(packet) / (1e6 * megabits)
            heapq.heappush(due, (free_at[queue] + delay, next(order), hops[1:], receiver, packet))

        while True:
            patience = max(due[0][0] - time.monotonic(), 0) if due else None
            for tunnel in select.select(tunnels, [], [], patience)[0]:
                packet, sender = os.read(tunnel, MTU), tunnels.index(tunnel)
                if packet[0] >> 4 == 4 and (receiver := host_at.get(packet[16:20])) is not None:
                    hops: list[_Hop] = [
                        (packet[12:24], self.connection_megabits, 0),  # Its addresses and ports.
                        (("up", sender), rates[sender], self.round_trip / 4),
                        (("down", receiver), rates[receiver], self.round_trip / 4),
                    ]
                    go_on(time.monotonic(), hops, receiver, packet)
            while due and due[0][0] <= time.monotonic():
                when, _, *rest = heapq.heappop(due)
                go_on(when, *rest)

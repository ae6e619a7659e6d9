"""Times a round on one shard and on four, when each shard has a slow link of its own.

    shards.py FOLDER      where FOLDER has gradpool and bench_rounds

The workers, and a bridge, are in one network namespace. Each shard is in another, joined to the
bridge by a veth pair that tc's tbf limits in both directions. All this is inside namespaces of
the benchmark's own, so it needs no privileges, touches no real network and leaves nothing behind.
"""

import contextlib
import statistics
import subprocess
import sys
from pathlib import Path

from rounds.job import Job
from rounds.processes import BenchmarkError, isolate, serving, started
from rounds.team import working

MEGABITS = 200  # A second, in each direction.
BYTES = 4_000_000
WORKERS = 4
SHARDS = (1, 4)
ROUNDS = 5
RUNS = 5


def host_of(shard: int) -> str:
    return f"10.0.0.{shard + 10}"


def make_network() -> None:
    # The queue is long enough to drop nothing, as on a switch with flow control.
    limit = f"root tbf rate {MEGABITS}mbit burst 128kb limit 32mb"
    commands = [
        "mount -t tmpfs none /run",
        "ip link add name switch up type bridge",
        "ip address add 10.0.0.1/24 dev switch",
    ]
    for shard in range(max(SHARDS)):
        name = f"shard{shard}"
        commands += [
            f"ip netns add {name}",
            f"ip link add name {name} type veth peer name uplink netns {name}",
            f"ip link set {name} master switch up",
            f"tc qdisc add dev {name} {limit}",
            f"ip -netns {name} address add {host_of(shard)}/24 dev uplink",
            f"ip -netns {name} link set uplink up",
            f"ip -netns {name} link set lo up",
            f"tc -netns {name} qdisc add dev uplink {limit}",
        ]
    for command in commands:
        if subprocess.run(command.split()).returncode != 0:
            sys.exit(f"The benchmark needs a kernel with veth, bridge and tbf: `{command}` failed.")


def time_round(programs: Path, shards: int) -> float:
    """Milliseconds. Each worker checks the weights that it gets."""
    addresses = [f"{host_of(shard)}:7411" for shard in range(shards)]
    with contextlib.ExitStack() as stack:
        for shard, address in enumerate(addresses):
            serve = ["ip", "netns", "exec", f"shard{shard}", programs / "gradpool", "serve"]
            flags = [f"--listen={address}", f"--shard={shard}", f"--shards={','.join(addresses)}"]
            stack.enter_context(serving([*serve, *flags, "--insecure", "--in-memory"]))
        worker = [programs / "bench_rounds", "gradpool"]
        workers = [stack.enter_context(started(worker)) for _ in range(WORKERS)]
        # Shared memory would go around the links.
        job = Job(WORKERS, BYTES // 4, address=addresses[0], transport="grpc")
        with working(workers, job) as team:
            return team.run(ROUNDS)


def compare(programs: Path) -> None:
    make_network()
    print(f"{WORKERS} workers, {BYTES / 1e6:g} MB, and {MEGABITS} Mbit/s to and from each shard.")
    print(f"Milliseconds a round: the median of {RUNS} runs, and their range.")
    runs = [[time_round(programs, shards) for shards in SHARDS] for _ in range(RUNS)]
    print(f"{'shards':>6}  {'gradpool':<20} all up, then all down")
    medians = []
    for shards, times in zip(SHARDS, zip(*runs, strict=True), strict=True):
        medians.append(statistics.median(times))
        spread = f"{medians[-1]:.0f} ({min(times):.0f}-{max(times):.0f})"
        on_links = 2 * WORKERS * BYTES * 8 / (shards * MEGABITS * 1e3)
        print(f"{shards:>6}  {spread:<20} {on_links:.0f}")
    print(f"ratio {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    isolate("--mount")
    try:
        compare(Path(sys.argv[1]))
    except BenchmarkError as error:
        sys.exit(f"The benchmark failed. {error}")

"""What a run is, and what is recorded of it."""

from dataclasses import dataclass, field
from typing import Literal

WORKERS = 4
STEPS = 2000  # Each worker's.
MEGABITS = 20  # A second, to and from each worker.
ROUND_TRIP = 0.05  # Seconds, between any two hosts.
KILLS = 9  # One after each tenth of a run but the last.
SLOWDOWN = 3  # Of the last worker, in an "uneven" run.

# For local steps, in gradpool and in torchft. The system "defaults" is given none of these.
EVERY = 16
OUTER_RATE = 0.7
OUTER_MOMENTUM = 0.5
FRAGMENTS = 4  # Where the model travels in parts.

SYSTEMS = {
    "no-wait": "gradpool, wait=False and int4",
    "lock-step": "gradpool, lock-step",
    "defaults": "gradpool, the defaults",
    "steady-4": "gradpool, steady batch of 4",
    "steady-16": "gradpool, steady batch of 16",
    "steady-64": "gradpool, steady batch of 64",
    "torchft": "torchft, DiLoCo",
    "torchft-streaming": "torchft, Streaming DiLoCo",
    "torchft-impatient": "torchft, short timeouts",
    "ddp": "DDP (Gloo)",
}


@dataclass(frozen=True)
class Run:
    system: str
    seed: int
    pace: float  # The least seconds that a batch takes.
    # "link" is a whole training over slow links, and "churn" the same with workers replaced.
    # The others are short, and on the loopback interface.
    kind: Literal["link", "churn", "uneven", "death", "exact"]

    @property
    def is_whole(self) -> bool:
        return self.kind in ("link", "churn")

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.system}-seed{self.seed}-{1e3 * self.pace:g}ms"


@dataclass
class Record:
    """Times are seconds from when the workers began to connect."""

    # For each worker process: when each batch that it got accepted ended, and the merges by then.
    batches: list[list[tuple[float, int]]] = field(default_factory=list)
    curve: list[tuple[float, float]] = field(default_factory=list)  # Times and held-out losses.
    bytes: int = 0  # Of IP packets on the workers' links, in both directions.
    moves: list[float] = field(default_factory=list)  # For "exact": each weight's change.

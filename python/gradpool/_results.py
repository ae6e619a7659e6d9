"""What calls return. The arrays in them are the caller's own."""

from dataclasses import dataclass
from typing import Any, TypeVar

from gradpool._arrays import Array
from gradpool._layout import Tree
from gradpool._spec import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class Verdict:
    """What became of a push."""

    accepted: bool
    reason: str  # "stale", or empty if accepted.
    step: int  # The global step once the push had been dealt with.

    def __bool__(self) -> bool:
        return self.accepted


@dataclass(frozen=True, eq=False)
class _StepSummary:
    step: int
    count: int  # The pushes that went into the step, skips included.
    weight: float  # The sum of their weights.
    grad_norm: float  # Before clipping.
    metrics: dict[str, float]  # Each a weighted mean over the pushes that had it.


@dataclass(frozen=True, eq=False)
class Snapshot(_StepSummary):
    """The variables at `step`, and a summary of the step that led there."""

    variables: Tree


@dataclass(frozen=True, eq=False)
class StepResult(Snapshot):
    """A push's verdict, and the variables to go on with."""

    accepted: bool
    reason: str


@dataclass(frozen=True, eq=False)
class StepGradient(_StepSummary):
    """The reduced and clipped gradient for the variables of `step`."""

    gradients: Tree  # IndexedSlices where every push had slices.


@dataclass(frozen=True, eq=False)
class LookupResult:
    """Rows that all come from `step`."""

    step: int
    rows: dict[str, Array]  # For each table, the shape of its ids and then its dim.


@dataclass(frozen=True, eq=False)
class TableRows:
    """Rows of a table in bulk, in the order of their ids."""

    ids: Array
    values: Array
    state: dict[str, Array]  # The optimizer's, if asked for.


@dataclass(frozen=True)
class PartClaim:
    """The answer to a request for a part of some shared work."""

    part: int | None  # None if every part is finished or in a live worker's hands.
    unfinished: int  # Parts not yet reported finished, this one included.


@dataclass(frozen=True)
class AccumulatorInfo:
    """An accumulator's counters."""

    name: str
    sparse: bool
    global_step: int
    num_accumulated: int
    num_waiting: int
    accepted: int  # Gradients since its creation.
    stale: int


@dataclass(frozen=True)
class WorkerInfo:
    """A worker, as one model knows it."""

    name: str
    holds_lease: bool
    pushed: bool  # For the current step.
    accepted: int
    stale: int
    last_heard: float  # Seconds ago.
    lateness: float  # Seconds from a step's first gradient to its own, over its recent pushes.


@dataclass(frozen=True)
class ModelInfo:
    """A model's current settings, counters and workers."""

    name: str
    step: int
    settings: Settings
    hyperparameters: dict[str, dict[str, float]]  # By group or table; "" is the model's own.
    num_accumulated: int
    num_waiting: int
    accepted: int  # Pushes since its creation.
    stale: int
    waiting_for: str  # What the current step lacks, in words.
    warnings: list[str]
    workers: list[WorkerInfo]
    table_rows: dict[str, int]
    steps_per_second: float  # Lately.
    memory: int  # Bytes of stored state, on all shards.


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint that is durable."""

    number: int  # Rises with each checkpoint in a folder.
    tag: str
    age: float  # In seconds.
    steps: dict[str, int]  # Of each model and accumulator in it.


@dataclass(frozen=True)
class ShardInfo:
    """One server of a cluster. Sizes are in bytes."""

    address: str
    problem: str  # Why it is down, or empty.
    memory_limit: int
    memory_stored: int
    memory_in_flight: int
    bytes_received: int  # Of clients' tensors, since it started.
    bytes_sent: int


@dataclass(frozen=True)
class ServerInfo:
    """All that a server holds. Memory is in bytes."""

    version: str
    memory_limit: int
    memory_stored: int
    memory_in_flight: int
    accumulators: list[AccumulatorInfo]
    models: list[ModelInfo]
    shards: list[ShardInfo]  # A lone server is one shard.
    saves_checkpoints: bool
    last_checkpoint: CheckpointInfo | None  # Written or restored.
    failed_checkpoints: int  # Since it started.
    warnings: list[str]


def from_fields(kind: type[T], fields: dict[str, Any]) -> T:
    """As kind(**fields), which for a frozen class costs more than the rest of a step's Python."""
    result = object.__new__(kind)
    vars(result).update(fields)
    return result


def model_info(fields: dict[str, Any]) -> ModelInfo:
    fields["workers"] = [WorkerInfo(**worker) for worker in fields["workers"]]
    return ModelInfo(**fields)


def server_info(fields: dict[str, Any]) -> ServerInfo:
    fields["accumulators"] = [AccumulatorInfo(**info) for info in fields["accumulators"]]
    fields["models"] = [model_info(info) for info in fields["models"]]
    fields["shards"] = [ShardInfo(**info) for info in fields["shards"]]
    if fields["last_checkpoint"] is not None:
        fields["last_checkpoint"] = CheckpointInfo(**fields["last_checkpoint"])
    return ServerInfo(**fields)

"""What calls return. The arrays in them are the caller's own."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gradpool._arrays import Array
from gradpool._described import Settings
from gradpool._layout import Tree

T = TypeVar("T")
# Which result a worker holds: its incarnation, step and revision.
Bookmark: TypeAlias = tuple[int, int, int]
# Values by group or table, where "" is the model's own.
ByGroup: TypeAlias = dict[str, dict[str, float]]


class EpochCount(NamedTuple):
    """How far a model has got with one dataset."""

    finished: int  # Epochs that have been begun and lack nothing.
    step: int  # At which the latest was finished.
    unfinished: int  # Epochs that have been begun and lack something.
    lacking: int  # The samples that those lack. It is 0 for a stream, which cannot tell.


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
class TableChanges:
    """Whoever drops `removed` and stores `values` under `ids` has the table as it is at `step`."""

    ids: Array  # Sorted: the rows that were created or written.
    values: Array
    removed: Array  # Sorted, and none of `ids`. Some may have come and gone in between.
    is_full: bool  # `ids` are all that have a row, so any others are to be dropped.
    cursor: str  # For the next call, in any process.
    step: int
    since: str = ""  # The cursor that they follow on, unless they are full.


@dataclass(frozen=True, eq=False)
class Snapshot(_StepSummary):
    """The variables at `step`, and a summary of the step that led there."""

    variables: Tree
    _: KW_ONLY
    incarnation: int = 0  # New with each creation, load and restore.
    # These two are relative to the handle's result before this one.
    hyperparameters: ByGroup | None = None  # All of them, if any has changed.
    edited: Sequence[str] = ()  # The variables that `edit` has changed.
    changes: dict[str, TableChanges] | None = None  # Those that `pull` was asked for.
    _revision: int = field(default=0, repr=False)
    _set_at: ByGroup | None = field(default=None, repr=False)
    _extras: dict[str, Any] | None = field(default=None, repr=False)
    _epochs: dict[str, tuple[int, ...]] | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class StepResult(Snapshot):
    """A push's verdict, and the variables to go on with."""

    accepted: bool
    reason: str  # "stale", or "summed" for gradients that wait for a `target_weight`, or "".


@dataclass(frozen=True, eq=False)
class StepGradient(_StepSummary):
    """The reduced and clipped gradient for the variables of `step`."""

    gradients: Tree  # IndexedSlices where every push had slices.


@dataclass(frozen=True, eq=False)
class LookupResult:
    """Rows that all come from `step`."""

    step: int
    rows: dict[str, Array]  # For each table, the shape of its ids and then its dim.
    incarnation: int = 0
    # For each table, bools in the shape of its ids: which had a row already.
    found: dict[str, Array] = field(default_factory=dict)
    admit_after: dict[str, int] = field(default_factory=dict, repr=False)  # Where it is above 1.


@dataclass(frozen=True)
class WarmStart:
    """What a new model has taken from another."""

    source: str
    step: int  # The source's.
    copied: list[str]  # The variables and tables that have the source's values.
    not_copied: dict[str, str]  # Why, by name. It also has those that lost their optimizer's state.


@dataclass(frozen=True, eq=False)
class TableRows:
    """Rows of a table in bulk, in the order of their ids."""

    ids: Array
    values: Array
    state: dict[str, Array]  # If asked for: the optimizer's, and the rows' ages.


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
    outlying: int  # Its pushes that counted although their norm was far above the rest's.
    overflowing: int  # Those that were refused because they would overflow.


@dataclass(frozen=True)
class ModelInfo:
    """A model's current settings, counters and workers."""

    name: str
    step: int
    settings: Settings
    hyperparameters: ByGroup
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
    epochs: dict[str, EpochCount]  # By the name of a dataset.
    diverging: bool  # Its gradients have grown far beyond what they were.
    table_options: dict[str, dict[str, Any]]  # Those that `reconfigure_table` can change.


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint that is durable."""

    number: int  # Rises with each checkpoint in a folder.
    tag: str
    age: float  # In seconds.
    steps: dict[str, int]  # Of each model and accumulator in it.
    diverging: list[str]  # The models in it that were diverging.
    bytes: int  # On disk, in shard 0's folder.


@dataclass(frozen=True)
class StandbyInfo:
    """The daemon that takes a shard over if its primary is lost."""

    address: str
    ready: bool  # It has caught up, and can take over.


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
    standby: StandbyInfo | None = None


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
    uses_etcd: bool = False  # So that its shards can have standbys.


def from_fields(kind: type[T], fields: dict[str, Any]) -> T:
    """As kind(**fields), which for a frozen class costs more than the rest of a step's Python."""
    result = object.__new__(kind)
    vars(result).update(fields)
    return result


def model_info(fields: dict[str, Any]) -> ModelInfo:
    fields["workers"] = [WorkerInfo(**worker) for worker in fields["workers"]]
    fields["epochs"] = {name: EpochCount(*count) for name, count in fields["epochs"].items()}
    return ModelInfo(**fields)


def server_info(fields: dict[str, Any]) -> ServerInfo:
    fields["accumulators"] = [AccumulatorInfo(**info) for info in fields["accumulators"]]
    fields["models"] = [model_info(info) for info in fields["models"]]
    for info in fields["shards"]:
        info["standby"] = info["standby"] and StandbyInfo(**info["standby"])
    fields["shards"] = [ShardInfo(**info) for info in fields["shards"]]
    if fields["last_checkpoint"] is not None:
        fields["last_checkpoint"] = CheckpointInfo(**fields["last_checkpoint"])
    return ServerInfo(**fields)

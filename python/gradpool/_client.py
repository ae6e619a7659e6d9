"""Connecting to a server, and running one in this process."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, Unpack

from gradpool import _check, _native
from gradpool._accumulator import Accumulator, SparseAccumulator
from gradpool._arrays import dtype_name, dtype_named, dtype_number
from gradpool._described import Settings
from gradpool._errors import InvalidArgumentError
from gradpool._future import Future
from gradpool._handle import Native
from gradpool._layout import flatten, initial_values
from gradpool._local import merge_before_exit
from gradpool._model import Model
from gradpool._optimizers import Optimizer, encode_optimizer
from gradpool._results import CheckpointInfo, ServerInfo, server_info
from gradpool._spec import Group, Table, encode_reduction, encode_settings

Reduction: TypeAlias = Literal["mean", "sum"]
IfExists: TypeAlias = Literal["join", "error", "update"]
Transport: TypeAlias = Literal["auto", "grpc", "network", "shm"]
Path: TypeAlias = str | os.PathLike[str]

_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()
# A server runs until it is closed, even if all that its owner kept is the address.
_servers: "set[Server]" = set()


@atexit.register
def _close_everything() -> None:
    """Gives up leases and ends waits. Clients go first, while their servers still answer."""
    with contextlib.ExitStack() as stack:
        for endpoint in [*_servers, *_clients]:
            stack.callback(endpoint.close)
        merge_before_exit()


class _Endpoint(Native):
    @property
    def address(self) -> str:
        """The server's "HOST:PORT"."""
        return str(self._native.address)

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Server(_Endpoint):
    """A server inside this process, on threads of its own. It runs until `close` or exit.

    listen: By default a free port on loopback.
    insecure: Allows another address with no protection. Whoever can reach it can then read and
        change everything.
    max_memory: For stored state and data in flight, in bytes or as "8GiB". By default 80% of the
        cgroup or the machine.
    data_dir: The folder for checkpoints, of which the newest is restored. With None nothing is
        saved.
    checkpoint_every: In seconds. It may be math.inf.
    keep_checkpoints: Of the newest, besides older history and those with a tag.
    max_disk: For the checkpoints with no tag, in bytes or as "100GiB". By default half of the room
        that the disk has for them.
    shards, shard: The addresses of a cluster's servers, in the same order for each, and this one's
        place in them.
    tls_cert, tls_key: PEM files with which to serve TLS.
    tls_client_ca: Clients must show a certificate that it has signed.
    tls_ca: Has signed the other shards' certificates. By default the system's.
    token_file, read_token_file: A token that clients must send, and one that allows only reading.
    shared_memory: Offers it to clients on this host.
    metrics: "HOST:PORT" on which to serve Prometheus metrics.
    insecure_metrics: Allows those, which have no TLS and no token, on an address other than
        loopback.
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        insecure: bool = False,
        max_memory: int | str | None = None,
        data_dir: Path | None = None,
        checkpoint_every: float = 60,
        keep_checkpoints: int = 3,
        max_disk: int | str | None = None,
        shard: int = 0,
        shards: Sequence[str] = (),
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        tls_client_ca: Path | None = None,
        tls_ca: Path | None = None,
        token_file: Path | None = None,
        read_token_file: Path | None = None,
        shared_memory: bool = True,
        metrics: str | None = None,
        insecure_metrics: bool = False,
    ) -> None:
        if not -(2**31) <= _check.integer("shard", shard) < 2**31:
            raise InvalidArgumentError(f"shard is {shard}; it must be a place in shards")
        options = {
            "listen": _check.text("listen", listen),
            "insecure": _check.flag("insecure", insecure),
            "metrics": "" if metrics is None else _check.text("metrics", metrics),
            **_check.paths(data_dir=data_dir, tls_cert=tls_cert, tls_key=tls_key),
            **_check.paths(tls_client_ca=tls_client_ca, tls_ca=tls_ca),
            **_check.paths(token_file=token_file, read_token_file=read_token_file),
            "checkpoint_every": _check.seconds("checkpoint_every", checkpoint_every),
            "keep_checkpoints": _check.integer("keep_checkpoints", keep_checkpoints),
            "shard": int(shard),
            "shards": _check.each("shards", shards, _check.text),
            "shared_memory": _check.flag("shared_memory", shared_memory),
            "insecure_metrics": _check.flag("insecure_metrics", insecure_metrics),
        }
        memory = None if max_memory is None else _check.text("max_memory", str(max_memory))
        disk = None if max_disk is None else _check.text("max_disk", str(max_disk))
        super().__init__(_native.start_server(options, memory, disk))
        self._saving_process = None if data_dir is None else os.getpid()
        _servers.add(self)

    @property
    def metrics_address(self) -> str | None:
        """The "HOST:PORT" of its metrics, if it serves any."""
        return str(self._native.metrics_address) or None

    def close(self) -> None:
        """Tells every waiting call that the server is shutting down, and stops it.

        With a `data_dir` it first writes a checkpoint, and raises if that fails. The calls then
        wait for the server to return.
        """
        super().close()
        _servers.discard(self)
        if self._saving_process == os.getpid():
            self._saving_process = None
            self._native.wait()

    def __repr__(self) -> str:
        return f"<gradpool.Server at {self.address}>"


def _encode_if_exists(if_exists: object) -> int:
    return _check.choice("if_exists", if_exists, ("join", "error", "update"))


def _dimension(name: str, value: Any) -> int:
    return -1 if value is None else _check.integer(name, value)


def _buffer_rule(name: str, value: Any) -> int:
    return _check.choice(name, value, ("average", "assign"))


class Client(_Endpoint):
    """One worker's connection. See gradpool.connect. Thread-safe.

    Naming a thing creates it, or joins it without changing what is stored. Other names, shapes,
    dtypes or kind of optimizer are then an error, and other settings a warning. So are other
    hyperparameters than a model started with, while others train it; otherwise they are an error.
    """

    def __init__(self, native: Any, compression: str) -> None:
        super().__init__(native)
        self._is_closed = False
        rounding = _native.rounding_of(compression)
        # The dtype to which `step` rounds the float32 variables that it returns, if any.
        self._rounding = None if rounding is None else dtype_named(rounding)
        # Whether float32 gradients may come rounded already. float16 depends on their values.
        self._takes_bfloat16 = rounding == "bfloat16" and not _native.is_packing(compression)

    @property
    def transport(self) -> str:
        """How tensors travel at present: "shm" or "network" if so to any shard, or "grpc"."""
        return str(self._native.transport)

    @property
    def worker(self) -> str:
        """Who this client is in quorums and messages."""
        return str(self._native.worker)

    def _open_accumulator(
        self, opener: Any, name: Any, dtype: Any, shape: Any, reduction: Any, *options: Any
    ) -> tuple[Any, ...]:
        if_exists, timeout = options
        if isinstance(shape, int):
            shape = [shape]
        dims = None if shape is None else _check.each("shape", shape, _dimension)
        spec = {
            "dtype": dtype_number("dtype", dtype),
            "shape": dims,
            "reduction": encode_reduction(reduction),
        }
        name = _check.text("name", name)
        native = opener(name, spec, _encode_if_exists(if_exists), _check.timeout(timeout))
        return native, self, dtype_named(dtype_name("dtype", dtype)), dims or ()

    def accumulator(
        self,
        name: str,
        dtype: Any = "float32",
        shape: Sequence[int | None] | None = None,
        reduction: Reduction = "mean",
        *,
        if_exists: IfExists = "join",
        timeout: float | None = None,
    ) -> Accumulator:
        """A sum of dense gradients. None stands for any dimension, or for any shape."""
        definition = (name, dtype, shape, reduction, if_exists, timeout)
        return Accumulator(*self._open_accumulator(self._native.accumulator, *definition))

    def sparse_accumulator(
        self,
        name: str,
        dtype: Any = "float32",
        shape: Sequence[int | None] | None = None,
        reduction: Reduction = "mean",
        *,
        if_exists: IfExists = "join",
        timeout: float | None = None,
    ) -> SparseAccumulator:
        """A sum of IndexedSlices. `shape` is that of the dense tensor."""
        definition = (name, dtype, shape, reduction, if_exists, timeout)
        opener = self._native.sparse_accumulator
        return SparseAccumulator(*self._open_accumulator(opener, *definition))

    def model(
        self,
        name: str,
        variables: Mapping[str, Any] | None = None,
        *,
        tables: Mapping[str, Table] | None = None,
        optimizer: Optimizer | None = None,
        groups: Mapping[str, Group] | None = None,
        buffers: Mapping[str, Any] | None = None,
        reduction: Reduction | None = None,
        deterministic: bool | None = None,
        if_exists: IfExists = "join",
        warm_start: str | None = None,
        timeout: float | None = None,
        _exports: Mapping[str, Any] | None = None,
        **settings: Unpack[Settings],
    ) -> Model:
        """Creates or joins a model. With no variables and no tables it only joins.

        variables: Initial values by name. Nested dicts come back nested.
        optimizer: With None the caller is the optimizer, through `take` and `assign`.
        groups: Variables with hyperparameters of their own.
        buffers: "average" or "assign" for each variable that is not trained. A push carries such a
            variable's new value, and the step takes their weighted mean or the first.
        reduction: "mean", the default, divides by the step's whole weight; "sum" does not.
        deterministic: Sums in the order of the workers' names, so that a job repeats bit for bit.
        if_exists: "error" forbids joining. "update" joins, and gives the model the hyperparameters
            that differ from those it started with.
        warm_start: A model on this server. If this call creates one, that gets a copy of each
            variable and table of the same name and shape, with the optimizer's state and the rows'
            counts and ages. Its `warm_start` says what was left out.
        settings: The quorum rule and its like: see gradpool.Settings.
        """
        spec: dict[str, Any] = {"settings": encode_settings(settings), "exports": _exports or {}}
        if optimizer is not None:
            spec["optimizer"] = encode_optimizer("optimizer", optimizer)
        if groups is not None:
            spec["groups"] = _encode_each("groups", groups, Group)
        if buffers is not None:
            spec["buffers"] = _check.by_name("buffers", flatten("buffers", buffers), _buffer_rule)
        if reduction is not None:
            spec["reduction"] = encode_reduction(reduction)
        if deterministic is not None:
            spec["deterministic"] = _check.flag("deterministic", deterministic)
        if tables is not None:
            spec["tables"] = _encode_each("tables", tables, Table)
        if variables is not None:
            flat = flatten("variables", variables)
            spec["variables"] = initial_values(flat, spec.get("buffers", {}))

        name, policy = _check.text("name", name), _encode_if_exists(if_exists)
        if variables is None and tables is None:
            if policy != _encode_if_exists("join"):
                raise InvalidArgumentError(
                    f'model {name!r}: if_exists="{if_exists}" needs the variables or tables; '
                    "with none there is nothing to create, and it can only join"
                )
            if warm_start is not None:
                raise InvalidArgumentError(
                    f"model {name!r}: warm_start needs the new model's variables or tables"
                )
            native = self._native.join_model(name, spec, _check.timeout(timeout))
        else:
            if warm_start == "":
                raise InvalidArgumentError("warm_start is empty; give a model's name, or None")
            source = "" if warm_start is None else _check.text("warm_start", warm_start)
            native = self._native.model(name, spec, policy, source, _check.timeout(timeout))
        return Model(native, self, variables)

    def delete(self, name: str, *, timeout: float | None = None) -> None:
        """Deletes a model or an accumulator. Calls that wait on it fail with NOT_FOUND."""
        self._native.delete(_check.text("name", name), _check.timeout(timeout))

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """What `gradpool status` shows."""
        return server_info(self._native.info(_check.timeout(timeout)))

    def checkpoint(self, tag: str | None = None, *, timeout: float | None = None) -> CheckpointInfo:
        """Has the server save all that it holds, and returns once that is durable.

        tag: A checkpoint that has one is never pruned.
        """
        return CheckpointInfo(**self._native.checkpoint(_check.tag(tag), _check.timeout(timeout)))

    def checkpoint_async(
        self, tag: str | None = None, *, timeout: float | None = None
    ) -> Future[CheckpointInfo]:
        """`checkpoint` in the background."""
        return Future(lambda: self.checkpoint(tag, timeout=timeout))

    def list_checkpoints(self, *, timeout: float | None = None) -> list[CheckpointInfo]:
        """Those that are kept, newest first."""
        all_fields = self._native.list_checkpoints(_check.timeout(timeout))
        return [CheckpointInfo(**fields) for fields in all_fields]

    def restore(
        self,
        name: str,
        *,
        checkpoint: int | None = None,
        tag: str | None = None,
        timeout: float | None = None,
    ) -> CheckpointInfo:
        """Takes a model or an accumulator back from a checkpoint, which it returns.

        What it replaces is saved first, and its workers carry on. It works after `delete` too.

        checkpoint, tag: Its number or its tag. By default the newest in which the model was not
            diverging.
        """
        number = _check.optional(_check.integer)("checkpoint", checkpoint)
        wish = _check.text("name", name), number, _check.tag(tag)
        return CheckpointInfo(**self._native.restore(*wish, _check.timeout(timeout)))

    def stop_server(self, *, force: bool = False, timeout: float | None = None) -> None:
        """Shuts the server down once it has written its last checkpoint.

        If it cannot, this raises and the server goes on. With `force` it stops, and this warns.
        """
        self._native.stop_server(_check.flag("force", force), _check.timeout(timeout))

    def close(self) -> None:
        """Gives up this worker's leases. Calls in progress, and later ones, fail with CANCELLED."""
        self._is_closed = True
        super().close()

    def __repr__(self) -> str:
        return f"<gradpool.Client {self.worker!r} of {self.address}>"


def _encode_each(what: str, values: Any, kind: type[Group] | type[Table]) -> dict[str, Any]:
    return _check.by_name(what, values, lambda name, v: _check.instance(name, v, kind)._encode())


def connect(
    address: str | None = None,
    *,
    worker: str | None = None,
    transport: Transport | None = None,
    compression: str | None = None,
    token: str | None = None,
    ca_file: Path | None = None,
    cert_file: Path | None = None,
    key_file: Path | None = None,
    timeout: float | None = None,
    default_timeout: float | None = None,
) -> Client:
    """Connects to a server, and waits for one that is still starting.

    address: "HOST:PORT". By default $GRADPOOL_ADDRESS, or failing that 127.0.0.1:7411.
    worker: This client's name in quorums and messages. By default one unique to this call.
    transport: "auto" shares memory with a server on this host and "shm" fails if it cannot.
        Otherwise, or with "network", large tensors take plain TCP connections beside gRPC's. "grpc"
        uses gRPC alone. By default $GRADPOOL_TRANSPORT, or "auto".
    compression: "bfloat16" or "float16" rounds float32 gradients, and what `step` and a creating
        `lookup` return. "int8", "int4", "top-k" or "top-k:0.01" shrinks dense gradients further,
        and adds what it left out to the next push. One of each kind combine, as in "bfloat16+int8".
        By default $GRADPOOL_COMPRESSION, or "none".
    token: By default $GRADPOOL_TOKEN, or the text of the file $GRADPOOL_TOKEN_FILE.
    ca_file: Turns TLS on, and trusts what this certificate has signed. By default
        $GRADPOOL_CA_FILE.
    cert_file, key_file: This client's own certificate, for a server that asks for one. By default
        $GRADPOOL_CERT_FILE and $GRADPOOL_KEY_FILE.
    timeout: How long to try, by default 30 seconds.
    default_timeout: For later calls that give none, by default 10 minutes. It may be math.inf.
    """
    if worker == "":
        raise InvalidArgumentError("worker is empty; give a name, or None for a unique one")
    native = _native.connect(
        "" if address is None else _check.text("address", address),
        {
            "worker": "" if worker is None else _check.text("worker", worker),
            "token": _check.token(token),
            **_check.paths(ca_file=ca_file, cert_file=cert_file, key_file=key_file),
        },
        _check.optional(_check.text)("transport", transport),
        _check.optional(_check.text)("compression", compression),
        _check.optional(_check.seconds)("default_timeout", default_timeout),
        _check.timeout(timeout),
    )
    client = Client(native, compression or os.environ.get("GRADPOOL_COMPRESSION") or "none")
    _clients.add(client)
    return client

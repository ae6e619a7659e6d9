"""A net that follows a model, for serving."""

import contextlib
import difflib
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self

import torch

from gradpool import _check
from gradpool._client import Client, Path, connect
from gradpool._errors import InvalidArgumentError, error_for, warn
from gradpool._mirror import Mirror
from gradpool._tables import encode_default
from gradpool.torch._replica import Replica
from gradpool.torch._serving.gate import Gate, guard
from gradpool.torch._serving.sources import Daemon, Folder, Update, Wanted
from gradpool.torch._slot import Role
from gradpool.torch._table_module import TableModule
from gradpool.torch._tensors import to_arrays

_served: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


class Reader:
    """Fills a net with a model's weights, puts it in eval mode, and keeps it fresh until `close`.

    Each call of the net, of a part of it or of one of their methods sees exactly one step, from any
    number of threads. The tables' weights are kept in this process, so no call waits for a server.
    While the source cannot be read, the net keeps its step, and this warns and sets `error`.

    net: As it was trained. It may lack parts, if the rest keep their names.
    name: The model's.
    address, timeout: As for gradpool.connect. Or pass a `client`. The read-only token is enough.
    checkpoint: In place of a server: a data folder, whose newest checkpoint is followed, or one
        checkpoint's folder.
    tag: Follows only the checkpoints that have it.
    every: Seconds between two looks for changes. With None, only `refresh` looks.
    default: What an id with no row reads as: a number, a row, or a dict of those by table.
    share_frozen: As the job had it. If False, parameters that need no gradient stay as they are.
    """

    def __init__(
        self,
        net: torch.nn.Module,
        name: str = "model",
        *,
        address: str | None = None,
        client: Client | None = None,
        timeout: float | None = None,
        checkpoint: Path | None = None,
        tag: str | None = None,
        every: float | None = 1,
        default: Any = 0,
        share_frozen: bool = True,
    ) -> None:
        if not isinstance(net, torch.nn.Module):
            raise _check.wrong_type("net", net, "a torch.nn.Module")
        if every is not None and not 0 < _check.seconds("every", every) < threading.TIMEOUT_MAX:
            raise InvalidArgumentError(f"every is {every}; it must be above 0 seconds, or None")
        if sum(given is not None for given in (address, client, checkpoint)) > 1:
            raise InvalidArgumentError("give only one of address, client and checkpoint")
        if tag is not None and checkpoint is None:
            raise InvalidArgumentError("a tag needs checkpoint=, the folder that has it")
        if any(module in _served for module in net.modules()):
            raise InvalidArgumentError("this net has a Reader already; close that one first")
        self.step = 0  # Of the weights that are in the net.
        self.error: Exception | None = None  # Why the last look failed, if it did.
        self._name = _check.text("name", name)
        self._gate, self._refreshing, self._closed = Gate(), threading.Lock(), threading.Event()
        with contextlib.ExitStack() as undo:
            if checkpoint is not None:
                _check.paths(checkpoint=checkpoint)
                self._source: Daemon | Folder = Folder(checkpoint, name, _check.tag(tag))
            else:
                if client is None:
                    client = connect(address, timeout=timeout, default_timeout=timeout)
                    undo.callback(client.close)
                self._source = Daemon(client, name, timeout)
            self._adopt(net, default, share_frozen)
            self.refresh()
            net.eval()
            undo.callback(guard(net, self._gate))
            _served.add(net)
            undo.callback(_served.discard, net)
            self._undo = undo.pop_all()
        if every is not None:
            self._gate.on_first_call_after_fork = self._report_fork
            threading.Thread(target=self._follow, args=[every], daemon=True).start()

    def _adopt(self, net: torch.nn.Module, default: Any, share_frozen: bool) -> None:
        layout = self._source.layout
        sources = [module._source for module in net.modules() if isinstance(module, TableModule)]
        if any(source is not None and source.is_trained for source in sources):
            raise InvalidArgumentError("this net is being trained; give the Reader one of its own")
        self._replica = Replica(net, [{"params": list(net.parameters())}], layout, share_frozen)
        tables = self._replica.tables
        parameters = self._replica.names(Role.TRAINED, Role.FROZEN)
        frozen = {name for name in parameters if name in layout["buffers"]}
        self._mirrors = {table: Mirror() for table in tables}
        self._wanted = Wanted(set(self._replica.names()), frozen, self._mirrors)
        self._check_fits(layout)

        given = default if isinstance(default, Mapping) else dict.fromkeys(tables, default)
        _check.keywords("one of this net's tables", given, tables)
        self._defaults = {table: encode_default(given.get(table, 0)) for table in tables}
        for table, row in self._defaults.items():
            if row.shape not in ((), (tables[table].embedding_dim,)):
                raise InvalidArgumentError(
                    f"the default of {table!r} has the shape {list(row.shape)}, and must be a "
                    f"number or a row of {tables[table].embedding_dim} values"
                )

    def _check_fits(self, layout: Mapping[str, Any]) -> None:
        parameters = self._replica.tensors(self._replica.names(Role.TRAINED, Role.FROZEN))
        shapes = {name: list(array.shape) for name, array in to_arrays(parameters).items()}
        shapes |= {name: [0, table.embedding_dim] for name, table in self._replica.tables.items()}
        stored = layout["variables"] | layout["tables"]
        for name, shape in shapes.items():
            if name not in stored:
                nearest = difflib.get_close_matches(name, stored, cutoff=0)
                problem = f"has no {name!r}; the nearest of its {len(stored)} names are {nearest}"
            elif name in self._replica.tables and stored[name][1] != shape:
                problem = f"has no table {name!r} of dim {shape[1]}"
            elif stored[name][1] != shape:
                problem = f"has {name!r} in the shape {stored[name][1]}, and not {shape}"
            else:
                continue
            raise InvalidArgumentError(
                f"this net does not fit model {self._name!r}, which {problem}"
            )
        self._checked = layout

    def refresh(self) -> bool:
        """Brings the net up to date now. Returns whether anything had changed."""
        if self._closed.is_set():
            raise error_for("CANCELLED", "this Reader has been closed")
        if self._gate.is_entered:
            raise error_for("FAILED_PRECONDITION", "refresh() would wait for this thread's hold()")
        with self._refreshing:
            if (update := self._source.fetch(self._wanted)) is not None:
                self._apply(update)
                self._source.held = update.held
            self.error = None
            return update is not None

    def _apply(self, update: Update) -> None:
        if update.layout is not self._checked:
            self._check_fits(update.layout)
        with self._gate.shut(), torch.no_grad():
            if self._closed.is_set():
                return
            if update.extras or update.is_reset:
                has_place = self._replica.extras.has_place_for
                extras = {key: extra for key, extra in update.extras.items() if has_place(key)}
                self._replica.receive_extras(extras, update.is_reset, {})
            self._replica.receive(update.variables)
            for table, changes in update.changes.items():
                self._mirrors[table].apply(changes)
            for table, mirror in update.mirrors.items():
                self._mirrors[table] = mirror
                self._replica.tables[table]._serve(table, mirror, self._defaults[table])
            self.step = update.step
        for role in Role:
            self._replica.forget_received(role)

    def _follow(self, every: float) -> None:
        while not self._closed.wait(every):
            try:
                self.refresh()
            except Exception as error:
                is_news, self.error = self.error is None, error
                # At exit the package closes every client.
                if (
                    is_news
                    and not self._closed.is_set()
                    and getattr(error, "code", "") != "CANCELLED"
                ):
                    warn(f"the net stays at step {self.step} of model {self._name!r}: {error}")

    def _report_fork(self) -> None:
        cause = "this process was forked after the Reader was made; make one in each process"
        self.error = error_for("FAILED_PRECONDITION", cause)
        warn(f"the net stays at step {self.step} of model {self._name!r}: {cause}")

    def hold(self) -> contextlib.AbstractContextManager[None]:
        """`with reader.hold():` keeps the net at one step over several calls, and `step` too."""
        return self._gate

    def close(self) -> None:
        """Stops following. The net goes on serving the step that it has."""
        self._closed.set()
        # An update that has begun ends before this gets in, and no later one changes anything.
        with self._gate:
            self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""A step for which each rank moves some of the variables, on a connection of its own."""

from collections.abc import Mapping
from typing import Any

import torch

from gradpool._errors import Error
from gradpool._model import Model
from gradpool._results import Bookmark, Snapshot, StepResult, from_fields
from gradpool.torch._ranks.channel import OnEachRank
from gradpool.torch._ranks.replica import SpreadReplica
from gradpool.torch._sharded import local
from gradpool.torch._slot import Role
from gradpool.torch._tensors import to_gradients


def _divide(parameters: Mapping[str, torch.Tensor], ranks: int) -> dict[str, int]:
    """A rank for each, the largest first, so that all have about as many bytes."""
    sizes = {name: tensor.numel() * tensor.element_size() for name, tensor in parameters.items()}
    loads, movers = [0] * ranks, {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        movers[name] = loads.index(min(loads))
        loads[movers[name]] += sizes[name]
    return movers


def _bookmark(result: Snapshot) -> Bookmark:
    return result.incarnation, result.step, result._revision


class Portions(OnEachRank):
    """The ranks deposit their portions, the first steps, and each then pulls its portion.

    Where that cannot be done, the first rank moves everything: when the daemon cannot keep the
    deposits, for a steady sum or packed gradients, and when the job has moved on before every rank
    has pulled.
    """

    model: Model  # This rank's own handle.

    def __init__(self, replica: SpreadReplica) -> None:
        super().__init__(replica.channel)
        self._replica = replica
        self._parameters = replica.tensors(replica.names(Role.TRAINED))
        self._movers = _divide(self._parameters, self.channel.size)
        self._can_deposit = True

    def pack(self, gradients: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """In place of an Outbox's. `step` reads the gradients where they are."""
        return dict(gradients)

    def step(
        self,
        gradients: Mapping[str, Any],
        local_step: int,
        weight: float,
        metrics: Any,
        hyperparameters: Any,
        names: list[str] | None,
        timeout: float | None,
        riders: dict[str, Any],
    ) -> StepResult:
        """As Model._step_with, with variables as SpreadReplica.receive takes them."""
        trained = [name for name in gradients if name in self._movers and weight != 0]
        rest = {name: value for name, value in gradients.items() if name not in self._movers}
        push = local_step, weight, metrics, hyperparameters
        if self._can_deposit:
            unmoved = [name for name in names or self._replica.names() if name not in self._movers]
            try:
                ids = self.channel.run_alike(self._deposit, trained, timeout)
                deposits = {"deposits": [one for one in ids if one is not None]}
                result = self.model._step_with(rest, *push, unmoved, timeout, riders | deposits)
            except Error as error:
                if error.code not in ("ABORTED", "UNIMPLEMENTED"):
                    raise
                self._can_deposit = error.code == "ABORTED"
            else:
                return self._complete(result, names, riders["since"], timeout)
        wholes = self.channel.run_alike(self._gather, dict.fromkeys(trained, 0))[0]
        return self.model._step_with(rest | wholes, *push, names, timeout, riders)

    def _complete(
        self, result: StepResult, names: list[str] | None, since: Bookmark, timeout: float | None
    ) -> StepResult:
        if result.reason == "summed":
            return result
        if all(self.channel.run_alike(self._pull, _bookmark(result), timeout)):
            later = {"variables": result.variables | dict.fromkeys(self._movers)}
        else:
            later = vars(self.model._pull(names, since, timeout=timeout, is_rounded=True))
        return from_fields(StepResult, vars(result) | later)

    def _gather(self, destinations: Mapping[str, int]) -> dict[str, Any]:
        def read(names: list[str]) -> dict[str, Any]:
            gradients: dict[str, Any] = {name: self._parameters[name].grad for name in names}
            return to_gradients({name: local(gradient) for name, gradient in gradients.items()})

        return self._replica.gather(read, destinations)

    def _deposit(self, names: list[str], timeout: float | None) -> int | None:
        portion = self._gather({name: self._movers[name] for name in names})
        return self.model._deposit(portion, timeout) if portion else None

    def _pull(self, wanted: Bookmark, timeout: float | None) -> bool:
        """Whether the job was still at that result."""
        names = [name for name, rank in self._movers.items() if rank == self.channel.rank]
        result = self.model._pull(names, wanted, timeout=timeout, is_rounded=True)
        self._replica.pulled = result.variables
        return _bookmark(result) == wanted

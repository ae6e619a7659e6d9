"""A Trainer's callbacks and state, as the workers of a job share them."""

import json
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState, PrinterCallback, ProgressCallback

from gradpool._frontend.stand_ins import follows_steps

_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
# A worker that joins later than this many entries lacks the earlier ones. They must fit in a memo.
_MOST_SHARED_LOGS = 10_000
_REPORTING_MODULES = ("transformers.integrations", "transformers.utils.notebook")


def _is_reporter(callback: Any) -> bool:
    return isinstance(callback, ProgressCallback | PrinterCallback) or any(
        kind.__module__.startswith(_REPORTING_MODULES) for kind in type(callback).__mro__
    )


def set_process_zero(state: transformers.TrainerState, is_zero: bool) -> None:
    state.is_world_process_zero = state.is_local_process_zero = is_zero


class Reporters:
    """The progress bar and the trackers. They begin on a worker once it is the main worker."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer, self._handler = trainer, trainer.callback_handler
        self._all = [callback for callback in self._handler.callbacks if _is_reporter(callback)]
        self._have_begun = False
        self.set_active(False)

    def set_active(self, is_active: bool) -> None:
        others = [callback for callback in self._handler.callbacks if callback not in self._all]
        self._handler.callbacks = others + self._all if is_active else others

    def on_main(self, is_main: bool) -> None:
        set_process_zero(self._trainer.state, is_main)
        self.set_active(is_main)
        if is_main and not self._have_begun and self._trainer.is_in_train:
            self._have_begun = True
            self.call("on_train_begin")
            self.call("on_step_end")

    def call(self, event: str, **arguments: Any) -> None:
        trainer, everyone = self._trainer, self._handler.callbacks
        self._handler.callbacks = self._all
        try:
            self._handler.call_event(
                event, trainer.args, trainer.state, trainer.control, **arguments
            )
        finally:
            self._handler.callbacks = everyone


def _exportable(trainer: transformers.Trainer) -> list[Any]:
    return [one for one in trainer.callback_handler.callbacks if isinstance(one, ExportableState)]


def remember(trainer: transformers.Trainer) -> dict[str, Any]:
    """What an evaluation changes."""
    state, scheduler = trainer.state, trainer.lr_scheduler
    plain = {
        "best": {name: getattr(state, name) for name in _BEST},
        "totals": [state.total_flos, state.num_input_tokens_seen],
        "logs": state.log_history[-_MOST_SHARED_LOGS:],
        "callbacks": [one.state().get("attributes", {}) for one in _exportable(trainer)],
    }
    memory: dict[str, Any] = {"json": json.dumps(plain, default=float)}
    if not follows_steps(scheduler):
        rates = [float(group["lr"]) for group in trainer.optimizer.param_groups]
        memory["plateau"] = scheduler.state_dict(), rates
    return memory


def recall(trainer: transformers.Trainer, memory: dict[str, Any]) -> list[dict[str, Any]]:
    """The inverse. Returns the entries of the log that this worker lacked."""
    state, plain = trainer.state, json.loads(memory["json"])
    for name, value in plain["best"].items():
        setattr(state, name, value)
    state.total_flos = max(state.total_flos, plain["totals"][0])
    state.num_input_tokens_seen = max(state.num_input_tokens_seen, plain["totals"][1])
    for callback, attributes in zip(_exportable(trainer), plain["callbacks"], strict=False):
        vars(callback).update(attributes)
    if "plateau" in memory:
        trainer.lr_scheduler.load_state_dict(memory["plateau"][0])
        for group, rate in zip(trainer.optimizer.param_groups, memory["plateau"][1], strict=True):
            group["lr"] = rate

    def identity(entry: dict[str, Any]) -> object:
        return entry["step"], frozenset(entry)

    known = set(map(identity, state.log_history))
    lacked = [entry for entry in plain["logs"] if identity(entry) not in known]
    state.log_history = sorted(state.log_history + lacked, key=lambda entry: entry["step"])
    return lacked

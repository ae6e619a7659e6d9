"""What all of the server's optimizers share. Each one's class is in _described.py."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Literal

from gradpool import _check
from gradpool._errors import InvalidArgumentError

# PyTorch's options that change the arithmetic, and that the server does not have.
LACKING = ("differentiable",)
# PyTorch's options that only pick among its own implementations.
_IMMATERIAL = ("foreach", "fused", "capturable")


def encode_hyperparameters(name: str, values: Any) -> dict[str, float]:
    """The server has `beta1` and `beta2` where PyTorch has `betas`."""
    if isinstance(values, Mapping) and "betas" in values:
        values = dict(values)
        betas = values.pop("betas")
        if type(betas) is not tuple or not all(type(beta) is float for beta in betas):
            betas = _check.each("betas", betas, _check.number)
        if len(betas) != 2:
            raise _check.wrong_type("betas", betas, "a pair of numbers")
        values["beta1"], values["beta2"] = betas
    return _check.numbers(name, values)


@dataclass(frozen=True)
class Schedule:
    """A factor on the learning rate that depends on the global step.

    At step s of the warm-up it is (s + 1) / warmup_steps. After that, "step" multiplies it by
    `factor` every `decay_steps`, and "cosine" lowers it to `factor` over `decay_steps`.
    """

    warmup_steps: int = 0
    decay: Literal["none", "step", "cosine"] = "none"
    decay_steps: int = 0
    factor: float = 0.0

    def _encode(self) -> dict[str, Any]:
        return {
            "warmup_steps": _check.integer("warmup_steps", self.warmup_steps),
            "decay": _check.choice("decay", self.decay, ("none", "step", "cosine")),
            "decay_steps": _check.integer("decay_steps", self.decay_steps),
            "factor": _check.number("factor", self.factor),
        }


class _TakesPyTorchOptions(type):
    """Lets the keywords of a call to torch.optim be pasted in, and refuses those that matter."""

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        for option in _IMMATERIAL:
            options.pop(option, None)
        names = [field.name for field in fields(cls)]  # type: ignore[arg-type]
        for option in LACKING:
            if options.pop(option, False):
                raise InvalidArgumentError(
                    f"the server's {cls.__name__} has no {option}; it has {', '.join(names)}"
                )
        decoupled = cls.__name__ == "Adam" and options.pop("decoupled_weight_decay", False)
        _check.keywords(f"an argument of {cls.__name__}", options, names)
        optimizer = super().__call__(*arguments, **options)
        if _check.flag("decoupled_weight_decay", decoupled):
            return kinds()["AdamW"](**vars(optimizer))
        return optimizer


@dataclass(frozen=True)
class Optimizer(metaclass=_TakesPyTorchOptions):
    """The base of the optimizers. Each takes a `schedule` for its learning rate."""

    _kind: ClassVar[int]  # A gradpool::Optimizer::Kind.
    # Its state for each weight, and the hyperparameter without which each is not kept, or "".
    _slots: ClassVar[dict[str, str]]

    _: KW_ONLY
    schedule: Schedule | None = None

    def _encode(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        schedule = values.pop("schedule") or Schedule()
        return {
            "kind": self._kind,
            "hyperparameters": encode_hyperparameters(type(self).__name__, values),
            "schedule": _check.instance("schedule", schedule, Schedule)._encode(),
        }


def kinds() -> dict[str, type[Optimizer]]:
    """The optimizers, by name."""
    return {kind.__name__: kind for kind in Optimizer.__subclasses__()}


def __getattr__(name: str) -> type[Optimizer]:
    """Pickles that users have stored, such as a whole net's, may look for the optimizers here."""
    if name not in kinds():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return kinds()[name]


def encode_optimizer(name: str, optimizer: Any) -> dict[str, Any] | None:
    if optimizer is None:
        return None
    if not isinstance(optimizer, Optimizer) or type(optimizer) is Optimizer:
        raise _check.wrong_type(name, optimizer, f"None or one of gradpool.{', '.join(kinds())}")
    return optimizer._encode()


def encode_by_group(values: Any) -> dict[str, dict[str, float]]:
    """Takes {"lr": 0.1} for the model's own values, or {"group": {"lr": 0.1}}."""
    if isinstance(values, Mapping) and all(isinstance(v, Mapping) for v in values.values()):
        return _check.by_name("hyperparameters", values, encode_hyperparameters)
    return {"": encode_hyperparameters("hyperparameters", values)}

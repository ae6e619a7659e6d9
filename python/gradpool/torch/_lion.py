"""Lion for PyTorch, which has none of its own."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    """`gradpool.Lion` as a PyTorch optimizer, to be wrapped or to be used alone."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad.to_dense(), group)
        return loss

    def _update(self, weights: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weights]
        if not state:
            state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(weights))
        momentum, (beta1, beta2) = state["exp_avg"], group["betas"]
        if weights.is_complex():
            weights, gradient, momentum = map(
                torch.view_as_real, (weights, gradient.resolve_conj(), momentum)
            )
        direction = momentum.lerp(gradient, 1 - beta1).sign()
        weights -= group["lr"] * (direction + group["weight_decay"] * weights)
        momentum.lerp_(gradient, 1 - beta2)
        state["step"] += 1

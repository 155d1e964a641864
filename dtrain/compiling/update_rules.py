"""torch's SGD, Adam and AdamW as plain tensor operations, with their options as inputs. The state is torch's own."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Group = Mapping[str, Any]  # an optimizer's parameter group


class Slot(NamedTuple):
    """A parameter with its gradient, and its state in the order of `state_keys`."""

    param: Tensor
    grad: Tensor
    state: Sequence[Tensor]


class SGD(NamedTuple):
    """The options of a group that decide which operations there are."""

    has_momentum: bool
    nesterov: bool
    maximize: bool

    @staticmethod
    def read(group: Group) -> tuple["SGD", list[float]]:
        """A group's rule, and the numbers for `apply`."""
        rule = SGD(group["momentum"] != 0, group["nesterov"], group["maximize"])
        return rule, [group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"]]

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.has_momentum else ()

    def apply(self, slots: Sequence[Slot], numbers: Tensor) -> None:
        lr, weight_decay, momentum, undamped = numbers
        for param, grad, state in slots:
            direction = (-grad if self.maximize else grad) + weight_decay * param
            if self.has_momentum:
                buffer = state[0].copy_(momentum * state[0] + undamped * direction)
                direction = direction + momentum * buffer if self.nesterov else buffer
            param.sub_(lr * direction)


class Adam(NamedTuple):
    """The same for Adam, and with a decoupled weight decay for AdamW."""

    decoupled: bool
    amsgrad: bool
    maximize: bool
    name: str = "Adam"  # which tells it from an SGD with the same flags

    @staticmethod
    def read(group: Group) -> tuple["Adam", list[float]]:
        rule = Adam(group["decoupled_weight_decay"], group["amsgrad"], group["maximize"])
        beta1, beta2 = group["betas"]
        # Float32 is too coarse near 1 to subtract a beta, or its power, in the graph.
        return rule, [group["lr"], group["weight_decay"], group["eps"], 1 - beta1, 1 - beta2, _log(beta1), _log(beta2)]

    @property
    def state_keys(self) -> tuple[str, ...]:
        keys = "step", "exp_avg", "exp_avg_sq"
        return (*keys, "max_exp_avg_sq") if self.amsgrad else keys

    def apply(self, slots: Sequence[Slot], numbers: Tensor) -> None:
        lr, weight_decay, eps, rate1, rate2, log_beta1, log_beta2 = numbers
        steps = torch.stack([slot.state[0].add_(1) for slot in slots]).to(numbers)
        # Stacked, the bias corrections are computed once, and not for each element of a parameter.
        corrections = torch.stack([lr / -torch.expm1(steps * log_beta1), torch.rsqrt(-torch.expm1(steps * log_beta2))])
        for (param, grad, state), (step_size, scale) in zip(slots, corrections.T, strict=True):
            grad = -grad if self.maximize else grad
            if self.decoupled:
                param.sub_(lr * weight_decay * param)
            else:
                grad = grad + weight_decay * param
            mean = state[1].add_(rate1 * (grad - state[1]))
            square = state[2].add_(rate2 * (grad * grad - state[2]))
            if self.amsgrad:
                square = state[3].copy_(torch.maximum(state[3], square))
            param.sub_(step_size * mean / (square.sqrt() * scale + eps))


Rule = SGD | Adam
READERS: dict[type, Callable[[Group], tuple[Rule, list[float]]]] = {
    torch.optim.SGD: SGD.read,
    torch.optim.Adam: Adam.read,
    torch.optim.AdamW: Adam.read,
}


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf

"""A step's clipping, update and average, as tensors and numbers that a graph takes, and the operations on them."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrain.compiling.update_rules import READERS, Rule, Slot
from dtrain.model.average import Lerp
from dtrain.steering.own_rates import as_steered

_NO_STATE: dict[str, Any] = {}


class GroupLayout(NamedTuple):
    rule: Rule
    params: int  # how many have their state
    numbers: int


class Layout(NamedTuple):
    """All that an update's operations depend on. Updates of one layout differ only in their inputs."""

    groups: tuple[GroupLayout, ...]
    averaged: int  # tensors


class Update(NamedTuple):
    """`tensors` has each group's parameters and then each kind of their state, and last the average's.

    `numbers` has `clip_norm`, the average's weight, and then each group's.
    """

    layout: Layout
    tensors: list[Tensor]
    numbers: list[float]


def read_update(optimizers: Sequence[Optimizer], clip_norm: float | None, average: Lerp | None) -> Update:
    """Collect the next update from the optimizers. It leaves out any parameter that has no state yet."""
    tensors: list[Tensor] = []
    numbers = [clip_norm or math.inf, average.weight if average else 0.0]
    groups = []
    for optimizer in optimizers:
        read = READERS[type(optimizer)]
        for group in optimizer.param_groups:
            rule, options = read(as_steered(group))
            params = group["params"]
            keys = rule.state_keys
            states = [optimizer.state.get(param, _NO_STATE) for param in params] if keys else []
            if not all([state.get(keys[-1]) is not None for state in states]):  # noqa: C419, as a list is quicker
                params = [param for param, state in zip(params, states, strict=True) if state.get(keys[-1]) is not None]
                states = [optimizer.state[param] for param in params]
            tensors += params
            tensors += [state[key] for key in keys for state in states]
            numbers += options
            groups.append(GroupLayout(rule, len(params), len(options)))
    if average:
        tensors += average.means + average.live
    return Update(Layout(tuple(groups), len(average.means) if average else 0), tensors, numbers)


def updated_parameters(layout: Layout, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The parameters among an update's tensors."""
    rest = iter(tensors)
    return [row[0] for group in layout.groups for row in _take_rows(rest, group)]


@torch.no_grad()
def apply_update(layout: Layout, tensors: Sequence[Tensor], numbers: Tensor, grads: dict[Tensor, Tensor]) -> Tensor:
    """Clip `grads` in that dict, update their parameters, and move the average. Returns the norm before clipping."""
    (clip_norm, average_weight), *options = numbers.split([2, *(group.numbers for group in layout.groups)])
    norm = _clip(grads, clip_norm)
    rest = iter(tensors)
    for group, group_numbers in zip(layout.groups, options, strict=True):
        if slots := [Slot(param, grads[param], state) for param, *state in _take_rows(rest, group) if param in grads]:
            group.rule.apply(slots, group_numbers)
    means = list(islice(rest, layout.averaged))
    for mean, live in zip(means, rest, strict=True):
        mean.lerp_(live.to(mean.dtype), average_weight.to(mean.dtype))
    return norm


def _take_rows(tensors: Iterator[Tensor], group: GroupLayout) -> list[tuple[Tensor, ...]]:
    """Take one group's tensors, as a row for each parameter with its state."""
    columns = [list(islice(tensors, group.params)) for _ in range(1 + len(group.rule.state_keys))]
    return list(zip(*columns, strict=True))


def _clip(grads: dict[Tensor, Tensor], clip_norm: Tensor) -> Tensor:
    norm = torch.stack([grad.to(clip_norm.dtype).square().sum() for grad in grads.values()]).sum().sqrt()
    factor = torch.where(clip_norm.isinf(), 1, (clip_norm / (norm + 1e-6)).clamp(max=1))
    for param, grad in grads.items():
        grads[param] = (grad * factor).to(grad.dtype)
    return norm

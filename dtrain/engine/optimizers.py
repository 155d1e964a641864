"""Stepping an optimizer and loading its state, with its tensors laid out as fused kernels silently assume."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from dtrain.cluster.shards import is_sharded
from dtrain.optim import AS_BUILT, parameters
from dtrain.storage.references import sharded_like


def step_optimizer(optimizer: Optimizer) -> None:
    """Without hooks, it passes over the wrapper in which torch calls them. That takes 3% of a small MLP's step."""
    plain = type(optimizer) in (SGD, Adam, AdamW) and "step" not in vars(optimizer)
    hooks = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    if not plain or hooks or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        optimizer.step()
    else:
        type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]


def mend_fused(optimizer: Optimizer) -> None:
    """Call between the backward pass and the update.

    A fused kernel walks raw memory, so a gradient in another layout than its parameter's is silently misread. And
    fused SGD makes all its momentum buffers at once, uninitialised, so each is started at zero here instead.
    """
    for group in optimizer.param_groups:
        if not group.get("fused"):
            continue
        buffered = isinstance(optimizer, SGD) and group["momentum"]
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            if grad.is_sparse or (buffered and group["dampening"]):
                group["fused"] = False
                break
            if grad.stride() != param.stride():
                param.grad = _laid_out_as(param, grad)
                if param.grad.stride() != param.stride():  # the parameter has gaps in memory
                    group["fused"] = False
            if buffered and optimizer.state[param].get("momentum_buffer") is None:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def load_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Like `load_state_dict`, but the settings stay as built, and the state takes the parameters' layout and shards."""
    groups = [_as_built(*pair) for pair in zip(state["param_groups"], optimizer.param_groups, strict=True)]
    optimizer.load_state_dict(state | {"state": _sharded_state(state["state"], optimizer), "param_groups": groups})
    for param, entries in optimizer.state.items():
        for key, value in entries.items():
            if isinstance(value, Tensor) and value.shape == param.shape and value.stride() != param.stride():
                entries[key] = _laid_out_as(param, value)


def _sharded_state(saved: dict[Any, Any], optimizer: Optimizer) -> dict[Any, Any]:
    state = dict(saved)
    for index, param in enumerate(parameters(optimizer)):
        if isinstance(entries := state.get(index), dict):
            live = {key: value for key, value in optimizer.state.get(param, {}).items() if is_sharded(value)}
            state[index] = {k: sharded_like(value, live.get(k, param), k in live) for k, value in entries.items()}
    return state


def _as_built(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A value other than the one that dtrain last wrote was set by a hook, and is state."""
    group = saved | {key: value for key, value in own.items() if key.removesuffix("_multiple") in AS_BUILT}
    for key in (key for key in AS_BUILT if f"{key}_written" in saved):
        if saved[key] == saved[f"{key}_written"]:
            del group[f"{key}_written"]
        else:
            group[key] = saved[key]
    return group


def _laid_out_as(param: Tensor, tensor: Tensor) -> Tensor:
    return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor)

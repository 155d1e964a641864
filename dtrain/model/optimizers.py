"""Loading an optimizer's state, admitting its new groups, and laying out its tensors as fused kernels assume."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from dtrain.cluster.local import Cluster
from dtrain.cluster.shards import is_sharded
from dtrain.optim import parameters
from dtrain.steering.groups import mark_added_groups, restored_group
from dtrain.storage.references import sharded_like


def prepare_fused_step(optimizer: Optimizer) -> None:
    """Make a fused optimizer's next step correct, or switch fusing off. Call between backward and the update.

    A fused kernel walks raw memory, so a gradient in another layout than its parameter's is silently misread. And
    fused SGD makes all its momentum buffers at once, uninitialised, so each is started at zero here instead.
    """
    for group in optimizer.param_groups:
        if not group.get("fused"):
            continue
        has_momentum = isinstance(optimizer, SGD) and group["momentum"]
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            if grad.is_sparse or (has_momentum and group["dampening"]):
                group["fused"] = False
                break
            if grad.stride() != param.stride():
                param.grad = _with_layout_of(param, grad)
                if param.grad.stride() != param.stride():  # the parameter has gaps in memory
                    group["fused"] = False
            if has_momentum and optimizer.state[param].get("momentum_buffer") is None:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def admit_added_groups(optimizers: Iterable[Optimizer], cluster: Cluster) -> bool:
    """Give every rank the chief's weights for the groups that have just been added, and return whether there are any.

    Each rank has drawn the weights of a new layer for itself.
    """
    found = False
    for optimizer in optimizers:
        for group in mark_added_groups(optimizer):
            found = True
            cluster.copy_from_chief([param for param in group["params"] if not is_sharded(param)])
            if group.get("fused") and any(map(is_sharded, group["params"])):
                group["fused"] = optimizer.param_groups[0]["fused"]  # as sharding has chosen
    return found


def load_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load an optimizer's state in the parameters' layout and shards. Options that were given anew stay in force."""
    fitted = _fitted_state(state, optimizer)
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        optimizer.state.clear()  # torch replaces all of it, and the device may have no room for both
    optimizer.load_state_dict(fitted)
    for param, entries in optimizer.state.items():
        for key, value in entries.items():
            if isinstance(value, Tensor) and value.shape == param.shape and value.stride() != param.stride():
                entries[key] = _with_layout_of(param, value)


def _fitted_state(state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """A state dict with this start's options and shards. A wrapper, such as Lookahead, has torch's inside its own."""
    if "param_groups" not in state:
        return {key: _fitted_state(part, optimizer) if isinstance(part, dict) else part for key, part in state.items()}
    groups = [restored_group(*pair) for pair in zip(state["param_groups"], optimizer.param_groups, strict=True)]
    return state | {"state": _sharded_state(state["state"], optimizer), "param_groups": groups}


def _sharded_state(saved: dict[Any, Any], optimizer: Optimizer) -> dict[Any, Any]:
    """The saved state of each parameter, sharded as its present state is, or else as the parameter is."""
    state = dict(saved)
    for index, param in enumerate(parameters(optimizer)):
        entries = state.get(index)
        if isinstance(entries, dict):
            live = {key: value for key, value in optimizer.state.get(param, {}).items() if is_sharded(value)}
            state[index] = {
                key: sharded_like(value, live.get(key, param), key in live) for key, value in entries.items()
            }
    return state


def _with_layout_of(param: Tensor, tensor: Tensor) -> Tensor:
    """A copy of `tensor` with the parameter's strides."""
    return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor)

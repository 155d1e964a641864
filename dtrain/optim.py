"""The optimizer that the settings describe, and the care that fused optimizers need."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from dtrain.config.opt import Opt
from dtrain.errors import ConfigError, did_you_mean

_CLASSES = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}
# These come from the settings or the code at each start. Any other key of a group is state, and is restored.
_AS_BUILT = ("lr", "momentum", "nesterov", "betas", "eps", "alpha", "weight_decay", "fused", "foreach", "capturable")


def build(parameters: nn.Module | Mapping[str, nn.Parameter], ctx: Opt, **overrides: Any) -> Optimizer:
    """The optimizer that `ctx.optim` names, fused where it can be. `overrides` go to its constructor."""
    named = dict(parameters.named_parameters() if isinstance(parameters, nn.Module) else parameters)
    if ctx.optim.lower() not in _CLASSES:
        names = [value.__name__ for value in _CLASSES.values()]
        hint = did_you_mean(ctx.optim.capitalize(), names) or f" Choose from {', '.join(names)}."
        raise ConfigError(f"optim = {ctx.optim}: torch.optim has no such optimizer.{hint}")
    kind = _CLASSES[ctx.optim.lower()]
    options = {
        "lr": ctx.lr_initial,
        "momentum": ctx.momentum,
        "nesterov": ctx.nesterov or None,
        "betas": (ctx.beta1, ctx.beta2),
        "alpha": ctx.alpha if kind is torch.optim.RMSprop else None,
        "eps": ctx.opt_eps,
        "weight_decay": ctx.weight_decay,
        "fused": all(param.is_floating_point() for param in named.values()) or None,
    }
    accepted = inspect.signature(kind).parameters
    options = {key: value for key, value in options.items() if value is not None and key in accepted} | overrides
    try:
        return kind(_groups(named, ctx, options["lr"]), **options)
    except ValueError as error:
        raise ConfigError(f"optim = {ctx.optim}: {error}.") from None


def is_ours(optimizer: Optimizer) -> bool:
    """Whether `build` made it. Ask before training begins."""
    return "lr_multiple" in optimizer.param_groups[0]


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it evaluates the loss for itself, as LBFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def under(name: str, prefix: str) -> bool:
    """Whether a name lies under a prefix of whole parts: `layer1.0.weight` under `layer1`, but not `layer10.bias`."""
    return f"{name}.".startswith(f"{prefix.rstrip('.')}.")


def check_prefixes(setting: str, prefixes: Iterable[str], names: Iterable[str]) -> None:
    known = {".".join(name.split(".")[:n]) for name in names for n in range(1, name.count(".") + 2)}
    for prefix in prefixes:
        if prefix.rstrip(".") not in known:
            tops = ", ".join(sorted(name for name in known if "." not in name)[:20])
            raise ConfigError(
                f"{setting}: no parameter is under {prefix}.{did_you_mean(prefix, known) or f' There are {tops}.'}"
            )


def _groups(named: Mapping[str, nn.Parameter], ctx: Opt, lr: float) -> list[dict[str, Any]]:
    multiples = ctx.lr_groups or {}
    check_prefixes("lr_groups", multiples, named)
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, param in named.items():
        prefix = max((prefix for prefix in multiples if under(name, prefix)), key=len, default=None)
        groups.setdefault((multiples.get(prefix, 1.0), ctx.decay_norms or param.ndim > 1), []).append(param)
    if not groups:
        raise ConfigError("The model has no parameters to train.")
    return [
        {"params": params, "lr": lr * multiple, "lr_multiple": multiple}
        | ({} if decays else {"weight_decay": 0.0, "weight_decay_multiple": 0.0})
        for (multiple, decays), params in groups.items()
    ]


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


def load_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Like `load_state_dict`, but the settings stay as built and the state takes the parameters' layout."""
    built = [
        {k: v for k, v in group.items() if k.removesuffix("_multiple") in _AS_BUILT} for group in optimizer.param_groups
    ]
    groups = [saved | own for saved, own in zip(state["param_groups"], built, strict=True)]
    optimizer.load_state_dict(state | {"param_groups": groups})
    for param, entries in optimizer.state.items():
        for key, value in entries.items():
            if isinstance(value, Tensor) and value.shape == param.shape and value.stride() != param.stride():
                entries[key] = _laid_out_as(param, value)


def _laid_out_as(param: Tensor, tensor: Tensor) -> Tensor:
    return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor)

"""The optimizer that the settings describe, and what can be asked of any other."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain.config.opt import Opt
from dtrain.errors import ConfigError, did_you_mean

S = TypeVar("S")
PER_EPOCH = "_dtrain_per_epoch"  # a scheduler's attribute
_CLASSES = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}
# These come from the settings or the code at each start, unless a hook has set them. A group's other keys are state.
AS_BUILT = ("lr", "momentum", "nesterov", "betas", "eps", "alpha", "weight_decay", "fused", "foreach", "capturable")


class Parameters(dict[str, nn.Parameter]):
    """By name. Those of embeddings are told apart, since they are matrices that Muon is not for."""

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], modules: Iterable[nn.Module]) -> None:
        super().__init__(named)
        tables = (layer for module in modules for layer in module.modules())
        self.embeddings = {layer.weight for layer in tables if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}


def build(parameters: nn.Module | Mapping[str, nn.Parameter], ctx: Opt, **overrides: Any) -> Any:
    """The optimizer that `ctx.optim` names, fused where it can be. `overrides` go to its constructor.

    For Muon it is a list: Muon for the hidden matrices, and AdamW for embeddings, the last matrix and all else.
    """
    named = Parameters(parameters.named_parameters(), [parameters]) if isinstance(parameters, nn.Module) else parameters
    if ctx.optim.lower() not in _CLASSES:
        names = [value.__name__ for value in _CLASSES.values()]
        hint = did_you_mean(ctx.optim.capitalize(), names) or f" Choose from {', '.join(names)}."
        raise ConfigError(f"optim = {ctx.optim}: torch.optim has no such optimizer.{hint}")
    check_prefixes("lr_groups", ctx.lr_groups or {}, named)
    kind = _CLASSES[ctx.optim.lower()]
    if kind is not torch.optim.Muon or all(param.ndim == 2 for param in named.values()):
        return _build(kind, named, ctx, overrides)
    matrices = [name for name, p in named.items() if p.ndim == 2 and p not in getattr(named, "embeddings", set())]
    hidden = {name: named[name] for name in matrices[:-1]}
    adamw = _build(torch.optim.AdamW, {name: p for name, p in named.items() if name not in hidden}, ctx, {})
    # Scaled so, Muon's updates are of the size of AdamW's, and one rate serves both.
    return [_build(kind, hidden, ctx, {"adjust_lr_fn": "match_rms_adamw"} | overrides), adamw] if hidden else adamw


def _build(kind: type[Optimizer], named: Mapping[str, nn.Parameter], ctx: Opt, overrides: dict[str, Any]) -> Optimizer:
    options = {
        "lr": ctx.lr_initial,
        "momentum": ctx.momentum,
        "nesterov": ctx.nesterov or None,
        "betas": (ctx.beta1, ctx.beta2),
        "alpha": ctx.alpha if kind is torch.optim.RMSprop else None,
        "eps": ctx.opt_eps,
        "weight_decay": ctx.weight_decay,
        "fused": all(_can_fuse(kind, param) for param in named.values()) or None,
    }
    accepted = inspect.signature(kind).parameters
    options = {key: value for key, value in options.items() if value is not None and key in accepted} | overrides
    try:
        return kind(_groups(named, ctx, options["lr"]), **options)
    except ValueError as error:
        raise ConfigError(f"optim = {ctx.optim}: {error}.") from None


def _can_fuse(kind: type[Optimizer], param: Tensor) -> bool:
    """torch 2.11 has a fused Adagrad only for the CPU."""
    return param.is_floating_point() and (param.is_cpu or kind is not torch.optim.Adagrad)


def per_epoch(scheduler: S) -> S:
    """Say that a scheduler is to step once an epoch, and not once a step."""
    setattr(scheduler, PER_EPOCH, True)
    return scheduler


def by_step(built: Any) -> dict[str, list[Optimizer]]:
    """What `build_optimizer` returned, by the name that `step` is called with. A list shares one backward pass."""
    named = built if isinstance(built, Mapping) else {"": built}
    return {name: list(own) if isinstance(own, list | tuple) else [own] for name, own in named.items()}


def flat(built: Any) -> dict[str, Optimizer]:
    """Each optimizer by the name that it is saved under."""
    return {
        f"{name}.{number}".lstrip(".") if len(own) > 1 else name: optimizer
        for name, own in by_step(built).items()
        for number, optimizer in enumerate(own)
    }


def has_own_zero_grad(optimizers: Iterable[Optimizer]) -> bool:
    """Such a one keeps more than `grad` with its parameters, as Opacus's does."""
    return any(type(optimizer).zero_grad is not Optimizer.zero_grad for optimizer in optimizers)


def has_modes(optimizer: Optimizer) -> bool:
    """Whether it trains at other weights than it is scored at, as a schedule-free one does."""
    return all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))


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

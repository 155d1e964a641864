"""Builds the optimizer that the settings describe, and inspects optimizers that users have built."""

import inspect
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain.config.opt import Opt
from dtrain.errors import ConfigError, did_you_mean

S = TypeVar("S")
PER_EPOCH = "_dtrain_per_epoch"  # the attribute by which `per_epoch` and `per_step` mark a scheduler
# torch's optimizers, by their names in lower case.
_CLASSES = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}
# These come from the settings or the code at each start, unless a hook has set them. A group's other keys are state.
CONFIGURED_KEYS = (
    "lr",
    "momentum",
    "nesterov",
    "betas",
    "eps",
    "alpha",
    "weight_decay",
    "fused",
    "foreach",
    "capturable",
)


class _OwnRates(Enum):
    OWN_RATES = "own rates"


OWN_RATES = _OwnRates.OWN_RATES  # from `build_curve`: the user's code sets the rates, and steering multiplies them


class Parameters(dict[str, nn.Parameter]):
    """Parameters by name. `embeddings` has the embedding tables, since they are matrices that Muon is not for."""

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], modules: Iterable[nn.Module]) -> None:
        super().__init__(named)
        layers = (layer for module in modules for layer in module.modules())
        self.embeddings = {layer.weight for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}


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
    optimizer_class = _CLASSES[ctx.optim.lower()]
    if optimizer_class is not torch.optim.Muon or all(param.ndim == 2 for param in named.values()):
        return _construct(optimizer_class, named, ctx, overrides)
    return _build_muon_with_adamw(named, ctx, overrides)


def _build_muon_with_adamw(
    named: Mapping[str, nn.Parameter], ctx: Opt, overrides: dict[str, Any]
) -> Optimizer | list[Optimizer]:
    """Muon for the hidden matrices and AdamW for the rest, or AdamW alone if there is no hidden matrix."""
    embeddings: set[Tensor] = getattr(named, "embeddings", set())
    matrices = [name for name, param in named.items() if param.ndim == 2 and param not in embeddings]
    hidden = {name: named[name] for name in matrices[:-1]}
    rest = {name: param for name, param in named.items() if name not in hidden}
    adamw = _construct(torch.optim.AdamW, rest, ctx, {})
    if not hidden:
        return adamw
    # Scaled so, Muon's updates are of the size of AdamW's, and one rate serves both.
    muon = _construct(torch.optim.Muon, hidden, ctx, {"adjust_lr_fn": "match_rms_adamw"} | overrides)
    return [muon, adamw]


def _construct(
    optimizer_class: type[Optimizer], named: Mapping[str, nn.Parameter], ctx: Opt, overrides: dict[str, Any]
) -> Optimizer:
    """Construct one optimizer, with those of the settings that are set and that its constructor accepts."""
    options = {
        "lr": ctx.lr_initial,
        "momentum": ctx.momentum,
        "nesterov": ctx.nesterov or None,
        "betas": (ctx.beta1, ctx.beta2),
        "alpha": ctx.alpha if optimizer_class is torch.optim.RMSprop else None,
        "eps": ctx.opt_eps,
        "weight_decay": ctx.weight_decay,
        "fused": all(_can_fuse(optimizer_class, param) for param in named.values()) or None,
    }
    accepted = inspect.signature(optimizer_class).parameters
    options = {key: value for key, value in options.items() if value is not None and key in accepted} | overrides
    try:
        return optimizer_class(_param_groups(named, ctx, options["lr"]), **options)
    except ValueError as error:
        raise ConfigError(f"optim = {ctx.optim}: {error}.") from None


def _can_fuse(optimizer_class: type[Optimizer], param: Tensor) -> bool:
    """Whether a fused kernel can update the parameter. torch 2.11 has a fused Adagrad only for the CPU."""
    return param.is_floating_point() and (param.is_cpu or optimizer_class is not torch.optim.Adagrad)


def per_epoch(scheduler: S) -> S:
    """Say that a scheduler is to step once an epoch, and not once a step."""
    setattr(scheduler, PER_EPOCH, True)
    return scheduler


def per_step(scheduler: S) -> S:
    """Say that a scheduler is meant to step after every batch, however soon its rate falls."""
    setattr(scheduler, PER_EPOCH, False)
    return scheduler


def group_by_step(built: Any) -> dict[str, list[Optimizer]]:
    """Group what `build_optimizer` returned by the name that `step` is called with. A list shares one backward pass."""
    named = built if isinstance(built, Mapping) else {"": built}
    return {name: list(entry) if isinstance(entry, list | tuple) else [entry] for name, entry in named.items()}


def flatten(built: Any) -> dict[str, Optimizer]:
    """Each optimizer that `build_optimizer` returned, by the name that it is saved under."""
    return {
        f"{name}.{number}".lstrip(".") if len(optimizers) > 1 else name: optimizer
        for name, optimizers in group_by_step(built).items()
        for number, optimizer in enumerate(optimizers)
    }


def overrides_zero_grad(optimizers: Iterable[Optimizer]) -> bool:
    """Whether any of the optimizers overrides `zero_grad`.

    One that does keeps more than `grad` with its parameters, as Opacus's does.
    """
    return any(type(optimizer).zero_grad is not Optimizer.zero_grad for optimizer in optimizers)


def has_train_eval_modes(optimizer: Optimizer) -> bool:
    """Whether an optimizer has `train` and `eval`, to swap the weights for scoring, as a schedule-free one does."""
    return all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))


def is_built_from_settings(optimizer: Optimizer) -> bool:
    """Whether `build` made the optimizer. The answer holds only before training begins."""
    return "lr_multiple" in optimizer.param_groups[0]


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether an optimizer evaluates the loss for itself, as LBFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def has_prefix(name: str, prefix: str) -> bool:
    """Whether a name lies under a prefix of whole parts: `layer1.0.weight` under `layer1`, but not `layer10.bias`."""
    return f"{name}.".startswith(f"{prefix.rstrip('.')}.")


def check_prefixes(setting: str, prefixes: Iterable[str], names: Iterable[str]) -> None:
    """Raise ConfigError if one of a setting's prefixes matches none of the parameters' `names`."""
    known: set[str] = set()
    for name in names:
        parts = name.split(".")
        known.update(".".join(parts[:length]) for length in range(1, len(parts) + 1))
    for prefix in prefixes:
        if prefix.rstrip(".") not in known:
            top_level = ", ".join(sorted(name for name in known if "." not in name)[:20])
            hint = did_you_mean(prefix, known) or f" There are {top_level}."
            raise ConfigError(f"{setting}: no parameter is under {prefix}.{hint}")


def _param_groups(named: Mapping[str, nn.Parameter], ctx: Opt, lr: float) -> list[dict[str, Any]]:
    """Group the parameters by their multiple of the rate, and by whether weight decay applies to them."""
    multiples = ctx.lr_groups or {}
    grouped: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, param in named.items():
        longest_prefix = max((prefix for prefix in multiples if has_prefix(name, prefix)), key=len, default=None)
        multiple = multiples.get(longest_prefix, 1.0)
        decays = ctx.decay_norms or param.ndim > 1
        grouped.setdefault((multiple, decays), []).append(param)
    if not grouped:
        raise ConfigError("The model has no parameters to train.")
    groups = []
    for (multiple, decays), params in grouped.items():
        group = {"params": params, "lr": lr * multiple, "lr_multiple": multiple}
        if not decays:
            group |= {"weight_decay": 0.0, "weight_decay_multiple": 0.0}
        groups.append(group)
    return groups

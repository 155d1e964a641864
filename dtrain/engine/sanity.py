"""Sanity checks of an estimator, for slips that would end in a traceback or in a run that ignores what was written."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from dtrain import log, optim
from dtrain.config.config import Config
from dtrain.config.settings import Settings
from dtrain.config.sources import DEFAULT, OPTIMIZER
from dtrain.errors import ConfigError, nearest
from dtrain.estimator import Estimator, takes
from dtrain.hooks import Hook

_FOREIGN = {"training_step": "step", "validation_step": "valid_step", "configure_optimizers": "build_optimizer"}
_FOR_OPTIM = ("optim", "nesterov", "alpha", "beta2", "opt_eps", "lr_groups", "decay_norms")


def expect(method: str, value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        wanted = getattr(kind, "__args__", [kind])[0].__name__
        raise ConfigError(f"{method} must return {wanted}, not {type(value).__name__}.")
    return value


def method_names(kind: type, base: type) -> None:
    """Refuse a method that was meant to override one of `base`, which is not overridden."""
    spare = [name for name, value in vars(base).items() if name[0] != "_" and getattr(kind, name) is value]
    spare = [name for name in spare if name != "transient"]  # an app may well have a word like it
    for name in (name for name in dir(kind) if name[0] != "_" and not hasattr(base, name)):
        meant = _FOREIGN.get(name) or nearest(name, spare, 0.92)
        if meant in spare:
            raise ConfigError(f"dtrain never calls {kind.__name__}.{name}. Did you mean {meant}?")
        if base is Hook and name.startswith("on_") and {"begin", "post_step", "post_epoch", "end"} <= set(spare):
            raise ConfigError(f"dtrain never calls {kind.__name__}.{name}. A hook has {', '.join(spare[:6])}.")


def optimizers(estimator: Estimator, built: Mapping[str, Optimizer], scheduled: bool) -> None:
    named = isinstance(estimator.optimizer, Mapping)
    arguments = ("batch", "name") if named else ("batch",)
    if not takes(estimator.step, *arguments):
        why = ", since build_optimizer returns named optimizers" * named
        raise ConfigError(f"{type(estimator).__name__}.step must take (self, {', '.join(arguments)}){why}.")
    known = set(estimator.named_parameters().values())
    for group in (group for optimizer in built.values() for group in optimizer.param_groups):
        if "initial_lr" in group and not scheduled:
            raise ConfigError("The optimizer has a scheduler. Return it from build_curve, or give it to dt.fit.")
        if any(param not in known for param in group["params"]):
            raise ConfigError(
                "The optimizer has a parameter that is neither the model's nor an nn.Parameter among the estimator's"
                " attributes, so it would not be saved. Is it another model's optimizer?"
            )


def unused_settings(config: Config, estimator: Estimator, built: Mapping[str, Optimizer]) -> None:
    """Say which given settings the user's own optimizer or loss leaves without effect."""
    ctx, unused = config.ctx, {}
    if not any(map(optim.is_ours, built.values())):
        kind = type(next(iter(built.values()))).__name__
        unused = {key: "optimizer" for key in _FOR_OPTIM if str(ctx[key]).lower() != kind.lower()}
        if config.origin("optim") == DEFAULT:
            config.adopt("optim", kind, OPTIMIZER)
    for key, own in {"label_smoothing": "label_smoothing", "ignore_label": "ignore_index"}.items():
        if getattr(estimator.loss_function, own, ctx[key]) != ctx[key]:
            unused[key] = "loss"
    for key, part in unused.items():
        if config.origin(key) not in (DEFAULT, OPTIMIZER) and ctx[key] != Settings.model_fields[key].default:
            log.std.warning("%s does not reach the %s, which the code makes itself.", config.sources[key][-1], part)

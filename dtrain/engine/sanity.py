"""Sanity checks of an estimator, for mistakes that would end in a traceback or in code that is ignored."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from dtrain import log, optim
from dtrain.config.config import Config
from dtrain.config.settings import Settings
from dtrain.config.sources import DEFAULT, OPTIMIZER
from dtrain.data.mixtures.zipped import ZipSplit
from dtrain.errors import ConfigError, closest_match
from dtrain.estimator import Estimator, has_default_step, has_own_optimize, is_override, takes
from dtrain.hooks import EVENTS, Hook

# The methods of a LightningModule, and what an estimator calls them.
_LIGHTNING_METHODS = {
    "training_step": "step",
    "validation_step": "valid_step",
    "configure_optimizers": "build_optimizer",
}
_OPTIMIZER_SETTINGS = ("optim", "nesterov", "alpha", "beta2", "opt_eps", "lr_groups", "decay_norms")
_LOSS_ATTRIBUTE_BY_SETTING = {"label_smoothing": "label_smoothing", "ignore_label": "ignore_index"}
# An app may well have a name like one of these, such as `optimizer`, for something else.
_COMMON_WORDS = (
    "post_save",
    "transient",
    "optimize",
    "compute_gradients",
    "apply_gradients",
    "averaged_model",
    "total_steps",
    "purpose",
    "cluster",
    "export_suffix",
    "predict_step",
    "finish_epoch",
)
_MISSPELLING_SIMILARITY = 0.92  # from which a name counts as a misspelling of another


def check_return_type(method: str, value: Any, kind: Any) -> Any:
    """Return the `value` that the user's `method` returned. Raises ConfigError if it is not of the type `kind`."""
    if method == "build_optimizer":
        _refuse_lightning_optimizers(value)
    if not isinstance(value, kind):
        wanted = getattr(kind, "__args__", [kind])[0].__name__  # of a union, the first
        raise ConfigError(f"{method} must return {wanted}, not {type(value).__name__}.")
    return value


def _refuse_lightning_optimizers(built: Any) -> None:
    """Raise ConfigError if `build_optimizer` has returned a form of Lightning's `configure_optimizers`."""
    entries = built if isinstance(built, list | tuple) else [built]
    has_dict = any(isinstance(entry, Mapping) and "optimizer" in entry for entry in entries)
    is_one_named_optimizer = isinstance(built, Mapping) and not built.keys() & {"lr_scheduler", "monitor"}
    is_pair_of_lists = len(entries) == 2 and isinstance(entries[0], list)
    if (has_dict and not is_one_named_optimizer) or is_pair_of_lists:
        raise ConfigError(
            "build_optimizer has returned what Lightning's configure_optimizers does. Return only the optimizer. Return"
            " its scheduler from build_curve: as it is to step it each step, or else in dt.optim.per_epoch(...). Or"
            " train the LightningModule as it is, with dt.fit or dt.from_lightning."
        )


def check_method_names(subclass: type, base: type) -> None:
    """Raise ConfigError for a method that was meant to override one of `base`, and has a wrong name."""
    not_overridden = [
        name
        for name, value in vars(base).items()
        if not name.startswith("_") and getattr(subclass, name) is value and name not in _COMMON_WORDS
    ]
    is_idle_hook = base is Hook and {"begin", "post_step", "post_epoch", "end"} <= set(not_overridden)
    for name in dir(subclass):
        if name.startswith("_") or hasattr(base, name):
            continue
        meant = _LIGHTNING_METHODS.get(name) or closest_match(name, not_overridden, _MISSPELLING_SIMILARITY)
        if meant in not_overridden:
            raise ConfigError(f"dtrain never calls {subclass.__name__}.{name}. Did you mean {meant}?")
        if is_idle_hook and name.startswith("on_"):
            events = ", ".join(not_overridden[: len(EVENTS)])
            raise ConfigError(f"dtrain never calls {subclass.__name__}.{name}. A hook has {events}.")


def check_update_methods(estimator: Estimator) -> None:
    """Warn of a method that has the name of a part of the update, and that neither dtrain nor the app will call."""
    if has_own_optimize(estimator):
        return
    app = type(estimator).__name__
    if is_override(estimator, "optimize"):
        log.std.warning("dtrain does not call %s.optimize, since it does not take (self, batch).", app)
    for name in ("compute_gradients", "apply_gradients"):
        if is_override(estimator, name):
            log.std.warning("dtrain does not call %s.%s. To change the update, override optimize.", app, name)


def check_zip_steps(estimator: Estimator) -> None:
    """Raise ConfigError if a step would take a Zip's batches for a single set's, or the other way round."""
    if not isinstance(estimator.data.train, ZipSplit):
        return
    app = type(estimator)
    if has_default_step(estimator) and not has_own_optimize(estimator):
        raise ConfigError(f"A Zip gives a batch of each source, so {app.__name__} needs a step of its own.")
    if (estimator.data.valid or estimator.data.test) and app.valid_step is Estimator.valid_step:
        raise ConfigError(
            f"{app.__name__}.step takes a batch of each source of the Zip, and a validation batch is of one set."
            " Write a valid_step for it."
        )


def check_optimizers(estimator: Estimator, built: Mapping[str, Optimizer], scheduled: bool) -> None:
    """Raise ConfigError if the optimizers do not fit `step` or the model, or have a scheduler that is not known.

    `scheduled` is whether `build_curve` has returned a scheduler, or has left the rates to the user's code.
    """
    are_named = isinstance(estimator.optimizer, Mapping)
    arguments = ("batch", "name") if are_named else ("batch",)
    if not takes(estimator.step, *arguments) and not has_own_optimize(estimator):
        why = ", since build_optimizer returns named optimizers" if are_named else ""
        if are_named and list(estimator.optimizer) == ["optimizer"]:
            why += '. If that is Lightning\'s {"optimizer": ...}, return the optimizer itself'
        raise ConfigError(f"{type(estimator).__name__}.step must take (self, {', '.join(arguments)}){why}.")
    known_params = set(estimator.named_parameters().values())
    groups = [group for optimizer in built.values() for group in optimizer.param_groups]
    for group in groups:
        if "initial_lr" in group and not scheduled:
            raise ConfigError("The optimizer has a scheduler. Return it from build_curve, or give it to dt.fit.")
        if any(param not in known_params for param in group["params"]):
            raise ConfigError(
                "The optimizer has a parameter that is neither the model's nor an nn.Parameter among the estimator's"
                " attributes, so it would not be saved. Is it another model's optimizer?"
            )


def warn_of_unused_settings(config: Config, estimator: Estimator, built: Mapping[str, Optimizer]) -> None:
    """Warn of each given setting that the user's own optimizer or loss leaves without effect.

    Unless it was given, the setting `optim` takes the class name of the user's optimizer.
    """
    ctx = config.ctx
    ignored_by = {}  # by setting: "optimizer" or "loss"
    if not any(map(optim.is_built_from_settings, built.values())):
        class_name = type(next(iter(built.values()))).__name__
        ignored_by = {key: "optimizer" for key in _OPTIMIZER_SETTINGS if str(ctx[key]).lower() != class_name.lower()}
        if config.origin("optim") == DEFAULT:
            config.set_derived("optim", class_name, OPTIMIZER)
    for key, attribute in _LOSS_ATTRIBUTE_BY_SETTING.items():
        if getattr(estimator.loss_function, attribute, ctx[key]) != ctx[key]:
            ignored_by[key] = "loss"
    for key, part in ignored_by.items():
        is_given = config.origin(key) not in (DEFAULT, OPTIMIZER)
        if is_given and ctx[key] != Settings.model_fields[key].default:
            log.std.warning("%s does not reach the %s, which the code makes itself.", config.sources[key][-1], part)

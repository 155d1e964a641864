"""A run's identity apart from its settings: its model, loss and data, and whether a later start has the same."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from itertools import zip_longest
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from dtrain import log, optim
from dtrain.cluster import shards
from dtrain.config.opt import Frozen
from dtrain.config.spec import RunSpec, StoredSettings
from dtrain.data import Data
from dtrain.data.fingerprint import fingerprints
from dtrain.data.splits.base import Split
from dtrain.errors import ConfigError, join_names
from dtrain.estimator import Estimator
from dtrain.progress import Progress
from dtrain.run import data_outline, fold_leaks
from dtrain.state import code
from dtrain.state.code import CodeDigests
from dtrain.state.kinds import PRIMITIVE_TYPES, is_framework_code


class CodeChanged(ConfigError):
    """A finished run is started with another loss, or with other code or options in its layers."""


class BuildDescription(NamedTuple):
    """An estimator's modules and loss, before a checkpoint or a hook has changed them."""

    modules: list[str]  # their names in the estimator
    layers: list[str]  # the class name of each layer that has no children
    code: dict[str, str]  # the digest of each part of the loss and of the layers' code and options
    unknown: dict[str, str]  # why a part of the code has no digest


_AT_END_SUFFIX = " at the end"  # after a split's name, for the fingerprint of what training has made of it
_SPLIT_WORDS = {"train": "training", "valid": "validation"}
_build_descriptions = WeakIdKeyDictionary()  # by estimator
_used_losses = WeakIdKeyDictionary()  # a weak set of the loss functions that this process has trained with


def describe_as_built(estimator: Estimator) -> BuildDescription:
    """Describe an estimator as it was built. It is cached, so the first call must precede a checkpoint's restore."""
    if estimator not in _build_descriptions:
        names = [name for name in estimator.modules() if name != "loss_function"]
        digests = _digest_code(estimator, names)
        _build_descriptions[estimator] = BuildDescription(
            names, _leaf_class_names(estimator, names), digests.digests, digests.unknown
        )
    return _build_descriptions[estimator]


def describe(estimator: Estimator, stored: StoredSettings | None) -> dict[str, Any]:
    """The fields of StoredSettings that identify the model, the loss and the data. `stored` is the last start's."""
    built = describe_as_built(estimator)
    described = {"layers": built.layers, "code": built.code, **_describe_data(estimator)}
    # `dt.fit` may be given the objects that the last start has trained, and a later one new objects again.
    if stored and stored.layers_at_end == built.layers:
        described |= {"layers": stored.layers, "layers_at_end": stored.layers_at_end}
    if stored and stored.code_at_end and not changed_code(stored, estimator):
        described |= {"code": stored.code, "code_at_end": stored.code_at_end}
    described["data_outline"] = data_outline.describe(estimator)
    return described | {"first_weights": _weight_norm(estimator) if estimator.fresh else None}


def describe_end(estimator: Estimator, stored: StoredSettings) -> dict[str, Any]:
    """The fields of StoredSettings that say what training has changed in the layers, the loss and the data."""
    names = describe_as_built(estimator).modules
    layers = _leaf_class_names(estimator, names)
    digests = _digest_code(estimator, names).digests
    supports_weak_references = type(estimator.loss_function).__weakrefoffset__
    if supports_weak_references:
        _used_losses[estimator.loss_function] = None
    split_fingerprints = dict(stored.fingerprints)
    if is_framework_code(type(estimator)):  # `dt.fit`'s, whose data is not built anew
        for name, split in _named_splits(estimator).items():
            at_end = split.fingerprint(recompute=True)
            if at_end != split.fingerprint():
                split_fingerprints[name + _AT_END_SUFFIX] = at_end
    return {
        "fingerprints": split_fingerprints,
        "layers_at_end": layers if layers != stored.layers else [],
        "code_at_end": {name: digests[name] for name in code.changed(stored.code, digests)},
    }


def _named_splits(estimator: Estimator) -> dict[str, Split]:
    data = estimator.data
    return {"train": data.train} | {f"valid {label}".strip(): split for label, split in data.valid_sets.items()}


def _describe_data(estimator: Estimator) -> dict[str, Any]:
    data = estimator.data
    return {
        "samples": data.train.num_total,
        "steps_per_epoch": data.train.num_batch,
        "fingerprints": {name: split.fingerprint() for name, split in _named_splits(estimator).items()},
        "pool": fold_leaks.pool_digest(data),
    }


def _all_layers(estimator: Estimator, names: Collection[str]) -> list[nn.Module]:
    return [layer for name, module in estimator.modules().items() if name in names for layer in module.modules()]


def _leaf_class_names(estimator: Estimator, names: Collection[str]) -> list[str]:
    return [type(layer).__name__ for layer in _all_layers(estimator, names) if next(layer.children(), None) is None]


def _digest_code(estimator: Estimator, names: Collection[str]) -> CodeDigests:
    """Digest the loss, and the code and options of the named modules' layers.

    The weights that a run trains do not count, since its checkpoint replaces them.
    """
    loss = estimator.loss_function
    layers = _all_layers(estimator, names)
    groups = [group for optimizer in optim.flatten(estimator.optimizer).values() for group in optimizer.param_groups]
    optimized = [param for group in groups for param in group["params"] if param.requires_grad]
    digests = CodeDigests(
        user_objects=[type(estimator), loss.func if isinstance(loss, partial) else loss],
        stop=(Estimator, Data, Frozen, Optimizer, Progress),
        outside=estimator.model.modules(),
        trained=[*estimator.model.parameters(), *optimized],
    )
    digests.add_by_attribute("loss", loss)
    classes = dict.fromkeys(cls for layer in layers for cls in type(layer).__mro__)
    digests.add("the model's classes", list(filter(digests.is_user_code, classes)))
    for name, values in _layer_options(layers).items():
        digests.add(name, values)
    return digests


def _layer_options(layers: Collection[nn.Module]) -> Mapping[str, list[Any]]:
    """The values of the layers' simple public attributes, by names such as `Dropout.p`."""
    options = defaultdict(list)
    for layer in layers:
        kind = type(layer).__name__.removeprefix("FSDP")  # a sharded block is given a subclass
        for name, value in vars(layer).items():
            if name not in ("training", "forward") and not name.startswith("_") and _is_option(value):
                options[f"{kind}.{name}"].append(value)
    return options


def _is_option(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_option, value))
    return type(value) in PRIMITIVE_TYPES or isinstance(value, FunctionType)


def _weight_norm(estimator: Estimator) -> float:
    """The norm of all trainable weights, by which two initializations are told apart."""
    trained = [param.detach() for param in estimator.named_parameters().values() if param.requires_grad]
    return float(shards.norm(trained))


def layer_mismatch(stored: StoredSettings, estimator: Estimator) -> str:
    """A sentence that names the first layer that differs from the run's, or "" if none does."""
    layers = describe_as_built(estimator).layers
    if not stored.layers or layers == stored.layers_at_end:
        return ""
    for present, expected in zip_longest(layers, stored.layers, fillvalue="no more layers"):
        if present != expected:
            return f"The model does not fit the run's checkpoint: it has {present} in place of {expected}"
    return ""


def changed_code(stored: StoredSettings, estimator: Estimator) -> list[str]:
    """The parts of the loss and the layers that are neither as the run's were built, nor as it left them."""
    return [name for name in _differing_code(stored, estimator) if not _changes_with_use(name, stored, estimator)]


def _differing_code(stored: StoredSettings, estimator: Estimator) -> list[str]:
    """The parts whose digest is neither that of the run's start nor that of its end."""
    digests = describe_as_built(estimator).code
    return [name for name in code.changed(stored.code, digests) if digests[name] != stored.code_at_end.get(name)]


def _changes_with_use(name: str, stored: StoredSettings, estimator: Estimator) -> bool:
    """Whether a part is state, such as a counter, and the loss is the very object that was trained with."""
    return name in stored.code_at_end and estimator.loss_function in _used_losses


def refuse_changed_code(spec: RunSpec, estimator: Estimator, limit: str) -> None:
    """Raise CodeChanged if a finished run's loss or layers have changed, and warn if that cannot be told.

    `limit` names the setting that finished the run.
    """
    stored = spec.stored
    assert stored
    if parts := changed_code(stored, estimator):
        raise CodeChanged(
            f"The run is finished, with another loss or other options in its layers (changed: {join_names(parts)})."
            f" Raise {limit}, or {spec.new_run_hint}."
        )
    if doubts := _code_doubts(stored, estimator):
        message = "Whether the loss and the layers are still the run's cannot be told: %s. If they are not, %s."
        log.std.warning(message, join_names(doubts), "start a new run in another model_dir")


def _code_doubts(stored: StoredSettings, estimator: Estimator) -> list[str]:
    """The reasons why some parts of the code cannot be compared with the run's."""
    if not stored.code:
        return ["an earlier dtrain made the run"]
    built = describe_as_built(estimator)
    doubts = list(built.unknown.values())
    doubts += [f"{name} changes with use" for name in _differing_code(stored, estimator)]
    for name, digest in stored.code.items():
        if digest == code.UNKNOWN and name not in built.unknown:
            doubts.append(f"the run has no record of {name}")
    return doubts


def find_differences(stored: StoredSettings, estimator: Estimator, run: str = "the run") -> dict[str, str]:
    """A sentence for each of "model", "train" and "valid" that differs from the run's. `run` names it in them."""
    sentences = {}
    samples = _describe_data(estimator)["samples"]
    if sentence := layer_mismatch(stored, estimator):
        sentences["model"] = sentence
    if stored.samples not in (None, samples):  # format 1 did not count a sampler's
        sentences["train"] = f"The training set has {samples} samples, and {run} had {stored.samples}"
    if _has_other_initial_weights(stored, estimator):
        sentences.setdefault("model", f"The model begins with other weights than that of {run}")
    for name, (same, reason) in _compare_data(stored, estimator).items():
        if same is False:  # None means that it cannot be told
            phase = name.split()[0]
            sentence = f"The {_SPLIT_WORDS[phase]} set holds other samples than that of {run} ({reason})"
            sentences.setdefault(phase, sentence)
    return sentences


def _has_other_initial_weights(stored: StoredSettings, estimator: Estimator) -> bool:
    """Whether a fork that starts without a checkpoint is initialized differently from its parent."""
    norm = _weight_norm(estimator) if estimator.fresh else None
    if not (norm and stored.first_weights and stored.fork):
        return False
    return not math.isclose(norm, stored.first_weights, rel_tol=1e-5)


def has_other_training_samples(stored: StoredSettings, estimator: Estimator) -> bool:
    """Whether the training set is known not to be the run's."""
    if stored.samples not in (None, estimator.data.train.num_total):
        return True
    verdict = _compare_data(stored, estimator).get("train")
    return verdict is not None and verdict.same is False


def _compare_data(stored: StoredSettings, estimator: Estimator) -> dict[str, fingerprints.Verdict]:
    """Tell of each of the run's splits whether it is as the run began with it, or as the run left it."""
    splits = _named_splits(estimator)
    verdicts = {}
    for name, at_start in stored.fingerprints.items():
        if name.endswith(_AT_END_SUFFIX):
            continue
        if name not in splits:
            verdicts[name] = fingerprints.Verdict(False, "it is gone")
            continue
        verdicts[name] = fingerprints.compare(at_start, splits[name].fingerprint())
        at_end = stored.fingerprints.get(name + _AT_END_SUFFIX)
        if at_end and not verdicts[name].same:
            against_end = fingerprints.compare(at_end, splits[name].fingerprint())
            if against_end.same is not False:
                verdicts[name] = against_end
    return verdicts


def refuse_another_run(spec: RunSpec, estimator: Estimator) -> None:
    """Raise ConfigError if this start has a fixed setting, a model or data that the run did not have."""
    assert spec.stored
    for key, (old, _) in spec.changed().items():
        why = spec.config.schema[key].fixed if key in spec.config.schema else ""
        if why:
            raise spec.config.setting_error(
                key, f"the run in {spec.folder} has {old}, and {why}. Keep that, or {spec.new_run_hint}"
            )
    for sentence in find_differences(spec.stored, estimator, f"the run in {spec.folder}").values():
        if spec.until is not None:
            raise ConfigError(
                f"{sentence}, so the parent's steps up to {spec.until:,} cannot be taken again. Fork at one of its"
                " checkpoints, which `dtrain ctl RUN checkpoints` lists."
            )
        raise ConfigError(f"{sentence}. Restore that, or {spec.new_run_hint}.")
    doubts = [reason for same, reason in _compare_data(spec.stored, estimator).values() if same is None]
    if doubts:
        message = "Whether the data is still the run's cannot be told: %s. If it is not, %s."
        log.data.info(
            message, join_names(list(dict.fromkeys(doubts))), "start a new run in another model_dir", extra=log.NOTICE
        )

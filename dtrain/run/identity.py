"""What makes a run that run, apart from its settings: the model, the loss and the data."""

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
from dtrain.errors import ConfigError, some_of
from dtrain.estimator import Estimator
from dtrain.progress import Progress
from dtrain.state import code
from dtrain.state.code import CodeDigests
from dtrain.state.kinds import PLAIN_VALUES, is_framework_code


class CodeChanged(ConfigError):
    """A finished run is started with another loss, or with other code or options in its layers."""


class Built(NamedTuple):
    """An estimator's modules and loss, before a checkpoint or a hook has changed them."""

    modules: list[str]
    layers: list[str]
    code: dict[str, str]
    unknown: dict[str, str]  # why a part of the code has no digest


_AT_END = " at the end"  # after a split's name, for the fingerprint of what training has made of it
_KINDS = {"train": "training", "valid": "validation"}
_built = WeakIdKeyDictionary()  # by estimator
_used_losses = WeakIdKeyDictionary()  # its keys are those that this process has trained with


def as_built(estimator: Estimator) -> Built:
    """The first call takes the description, so it must come before a checkpoint is restored."""
    if estimator not in _built:
        names = [name for name in estimator.modules() if name != "loss_function"]
        digests = _code(estimator, names)
        _built[estimator] = Built(names, _leaves(estimator, names), digests.digests, digests.unknown)
    return _built[estimator]


def describe(estimator: Estimator, stored: StoredSettings | None) -> dict[str, Any]:
    """The fields of StoredSettings by which a later start knows them again. `stored` are those of the last start."""
    built = as_built(estimator)
    described = {"layers": built.layers, "code": built.code, **_describe_data(estimator)}
    # `dt.fit` may be given the objects that the last start has trained, and a later one new objects again.
    if stored and stored.layers_at_end == built.layers:
        described |= {"layers": stored.layers, "layers_at_end": stored.layers_at_end}
    if stored and stored.code_at_end and not changed_code(stored, estimator):
        described |= {"code": stored.code, "code_at_end": stored.code_at_end}
    return described | {"first_weights": _norm(estimator) if estimator.fresh else None}


def describe_end(estimator: Estimator, stored: StoredSettings) -> dict[str, Any]:
    """The fields of StoredSettings that say what training has changed in the layers, the loss and the data."""
    names, loss = as_built(estimator).modules, estimator.loss_function
    layers, digests = _leaves(estimator, names), _code(estimator, names).digests
    if type(loss).__weakrefoffset__:
        _used_losses[loss] = None
    fingerprints = dict(stored.fingerprints)
    if is_framework_code(type(estimator)):  # `dt.fit`'s, whose data is not built anew
        for name, split in _splits(estimator).items():
            if (at_end := split.fingerprint(anew=True)) != split.fingerprint():
                fingerprints[name + _AT_END] = at_end
    return {
        "fingerprints": fingerprints,
        "layers_at_end": layers if layers != stored.layers else [],
        "code_at_end": {name: digests[name] for name in code.changed(stored.code, digests)},
    }


def _splits(estimator: Estimator) -> dict[str, Split]:
    data = estimator.data
    return {"train": data.train} | {f"valid {label}".strip(): split for label, split in data.valid_sets.items()}


def _describe_data(estimator: Estimator) -> dict[str, Any]:
    data = estimator.data
    return {
        "samples": data.train.num_total,
        "steps_per_epoch": data.train.num_batch,
        "fingerprints": {name: split.fingerprint() for name, split in _splits(estimator).items()},
    }


def _layers(estimator: Estimator, names: Collection[str]) -> list[nn.Module]:
    return [layer for name, module in estimator.modules().items() if name in names for layer in module.modules()]


def _leaves(estimator: Estimator, names: Collection[str]) -> list[str]:
    return [type(layer).__name__ for layer in _layers(estimator, names) if next(layer.children(), None) is None]


def _code(estimator: Estimator, names: Collection[str]) -> CodeDigests:
    """The weights that a run trains do not count, since its checkpoint replaces them."""
    loss, layers = estimator.loss_function, _layers(estimator, names)
    groups = [group for optimizer in optim.flat(estimator.optimizer).values() for group in optimizer.param_groups]
    optimized = [param for group in groups for param in group["params"] if param.requires_grad]
    digests = CodeDigests(
        own=[type(estimator), loss.func if isinstance(loss, partial) else loss],
        stop=(Estimator, Data, Frozen, Optimizer, Progress),
        outside=estimator.model.modules(),
        trained=[*estimator.model.parameters(), *optimized],
    )
    digests.add_by_attribute("loss", loss)
    classes = dict.fromkeys(cls for layer in layers for cls in type(layer).__mro__)
    digests.add("the model's classes", list(filter(digests.is_own, classes)))
    for name, values in _options(layers).items():
        digests.add(name, values)
    return digests


def _options(layers: Collection[nn.Module]) -> Mapping[str, list[Any]]:
    """The layers' plain attributes, by names such as `Dropout.p`."""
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
    return type(value) in PLAIN_VALUES or isinstance(value, FunctionType)


def _norm(estimator: Estimator) -> float:
    trained = [param.detach() for param in estimator.named_parameters().values() if param.requires_grad]
    return float(shards.norm(trained))


def other_layers(stored: StoredSettings, estimator: Estimator) -> str:
    """A sentence on the first layer that is not as the run had it, if there is one."""
    layers = as_built(estimator).layers
    if not stored.layers or layers == stored.layers_at_end:
        return ""
    for own, theirs in zip_longest(layers, stored.layers, fillvalue="no more layers"):
        if own != theirs:
            return f"The model does not fit the run's checkpoint: it has {own} in place of {theirs}"
    return ""


def changed_code(stored: StoredSettings, estimator: Estimator) -> list[str]:
    """The parts of the loss and the layers that are neither as the run's were built, nor as it left them."""
    return [name for name in _differing(stored, estimator) if not _has_moved_on(name, stored, estimator)]


def _differing(stored: StoredSettings, estimator: Estimator) -> list[str]:
    now = as_built(estimator).code
    return [name for name in code.changed(stored.code, now) if now[name] != stored.code_at_end.get(name)]


def _has_moved_on(name: str, stored: StoredSettings, estimator: Estimator) -> bool:
    """Whether it is state, such as a counter, and the loss is the very object that was trained with."""
    return name in stored.code_at_end and estimator.loss_function in _used_losses


def refuse_changed_code(spec: RunSpec, estimator: Estimator, limit: str) -> None:
    """For a finished run. Raises CodeChanged, or warns of what cannot be told."""
    stored, built = spec.stored, as_built(estimator)
    assert stored
    if parts := changed_code(stored, estimator):
        raise CodeChanged(
            f"The run is finished, with another loss or other options in its layers (changed: {some_of(parts)})."
            f" Raise {limit}, or {spec.ways_on}."
        )
    doubts = [*built.unknown.values(), *(f"{name} changes with use" for name in _differing(stored, estimator))]
    unread = (name for name, found in stored.code.items() if found == code.UNKNOWN and name not in built.unknown)
    doubts += [f"the run has no record of {name}" for name in unread]
    if not stored.code:
        doubts = ["an earlier dtrain made the run"]
    if doubts:
        message = "Whether the loss and the layers are still the run's cannot be told: %s. If they are not, %s."
        log.std.warning(message, some_of(doubts), "start a new run in another model_dir")


def differences(stored: StoredSettings, estimator: Estimator, run: str = "the run") -> dict[str, str]:
    """A sentence for each of "model", "train" and "valid" that is not as the run had it."""
    now, found = _describe_data(estimator), dict[str, str]()
    if sentence := other_layers(stored, estimator):
        found["model"] = sentence
    if stored.samples not in (None, now["samples"]):  # format 1 did not count a sampler's
        found["train"] = f"The training set has {now['samples']} samples, and {run} had {stored.samples}"
    first = _norm(estimator) if estimator.fresh else None
    if first and stored.first_weights and stored.fork and not math.isclose(first, stored.first_weights, rel_tol=1e-5):
        found.setdefault("model", f"The model begins with other weights than that of {run}")
    for name, (same, reason) in _compare_data(stored, estimator).items():
        if same is False:
            sentence = f"The {_KINDS[name.split()[0]]} set holds other samples than that of {run} ({reason})"
            found.setdefault(name.split()[0], sentence)
    return found


def _compare_data(stored: StoredSettings, estimator: Estimator) -> dict[str, fingerprints.Verdict]:
    """For each split of the run: whether it is as the run began with it, or as the run left it."""
    splits, verdicts = _splits(estimator), {}
    for name in (name for name in stored.fingerprints if not name.endswith(_AT_END)):
        if name not in splits:
            verdicts[name] = fingerprints.Verdict(False, "it is gone")
            continue
        verdicts[name] = fingerprints.compare(stored.fingerprints[name], splits[name].fingerprint())
        if not verdicts[name].same and (at_end := stored.fingerprints.get(name + _AT_END)):
            as_left = fingerprints.compare(at_end, splits[name].fingerprint())
            verdicts[name] = verdicts[name] if as_left.same is False else as_left
    return verdicts


def refuse_another_run(spec: RunSpec, estimator: Estimator) -> None:
    """Raises ConfigError if this start has a fixed setting, a model or data that the run did not have."""
    assert spec.stored
    for key, (old, _) in spec.changed().items():
        if why := key in spec.config.schema and spec.config.schema[key].fixed:
            raise spec.config.mistake(
                key, f"the run in {spec.folder} has {old}, and {why}. Keep that, or {spec.ways_on}"
            )
    for sentence in differences(spec.stored, estimator, f"the run in {spec.folder}").values():
        if spec.until is not None:
            raise ConfigError(
                f"{sentence}, so the parent's steps up to {spec.until:,} cannot be taken again. Fork at one of its"
                " checkpoints, which `dtrain ctl RUN checkpoints` lists."
            )
        raise ConfigError(f"{sentence}. Restore that, or {spec.ways_on}.")
    doubts = [reason for same, reason in _compare_data(spec.stored, estimator).values() if same is None]
    if doubts:
        message = "Whether the data is still the run's cannot be told: %s. If it is not, %s."
        log.data.info(message, some_of(list(dict.fromkeys(doubts))), "start a new run in another model_dir")

"""What makes a run that run, apart from its settings: the model's structure and the data."""

import hashlib
import math
import re
from itertools import zip_longest
from typing import Any

from torch import nn

from dtrain.cluster import shards
from dtrain.config.spec import RunSpec, StoredSettings
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator


def describe(estimator: Estimator) -> dict[str, Any]:
    """The fields of StoredSettings by which a later start knows them again."""
    data = estimator.data
    splits = {"train": data.train} | {f"valid {label}".strip(): split for label, split in data.valid_sets.items()}
    return {
        "layers": [type(layer).__name__ for layer in _leaves(estimator)],
        "details": details(estimator),
        "first_weights": _norm(estimator) if estimator.fresh else None,
        "samples": data.train.num_total,
        "steps_per_epoch": data.train.num_batch,
        "fingerprints": {name: split.fingerprint() for name, split in splits.items()},
    }


def _leaves(estimator: Estimator) -> list[nn.Module]:
    modules = (module for name, module in estimator.modules().items() if name != "loss_function")
    return [layer for module in modules for layer in module.modules() if next(layer.children(), None) is None]


def details(estimator: Estimator) -> str:
    """A digest of what a run may change as it goes on, but what makes a finished one another run."""
    loss = estimator.loss_function
    code = getattr(loss, "__code__", None)
    words = [
        *map(repr, _leaves(estimator)),
        repr((code.co_names, code.co_consts, code.co_code) if code else type(loss)),
    ]
    return hashlib.sha256(re.sub(r'0x\w+|file ".*?", line \d+', "", " ".join(words)).encode()).hexdigest()[:16]


def _norm(estimator: Estimator) -> float:
    trained = [param.detach() for param in estimator.named_parameters().values() if param.requires_grad]
    return float(shards.norm(trained))


def other_layers(stored: StoredSettings, estimator: Estimator) -> str:
    """A sentence on the first layer that is not as the run had it, if there is one."""
    layers = (type(layer).__name__ for layer in _leaves(estimator))
    for own, theirs in zip_longest(layers, stored.layers, fillvalue="no more layers") if stored.layers else ():
        if own != theirs:
            return f"The model does not fit the run's checkpoint: it has {own} in place of {theirs}"
    return ""


def differences(stored: StoredSettings, estimator: Estimator, run: str = "the run") -> dict[str, str]:
    """A sentence for each of "model", "train" and "valid" that is not as the run had it."""
    now, found = describe(estimator), dict[str, str]()
    if sentence := other_layers(stored, estimator):
        found["model"] = sentence
    if stored.samples not in (None, now["samples"]):  # format 1 did not count a sampler's
        found["train"] = f"The training set has {now['samples']} samples, and {run} had {stored.samples}"
    first = now["first_weights"]
    if first and stored.first_weights and stored.fork and not math.isclose(first, stored.first_weights, rel_tol=1e-5):
        found.setdefault("model", f"The model begins with other weights than that of {run}")
    for name, theirs in stored.fingerprints.items():
        if theirs and now["fingerprints"].get(name, "gone") not in ("", theirs):
            kind = "training" if name == "train" else "validation"
            found.setdefault(name.split()[0], f"The {kind} set holds other samples than that of {run}")
    return found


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

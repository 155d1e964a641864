"""What makes a run that run, apart from its settings: the model's structure and the data."""

from itertools import zip_longest
from typing import Any

from dtrain.config.spec import RunSpec, StoredSettings
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, all_layers


def describe(estimator: Estimator) -> dict[str, Any]:
    """The fields of StoredSettings by which a later start knows them again."""
    data = estimator.data
    splits = {"train": data.train} | {f"valid {label}".strip(): split for label, split in data.valid_sets.items()}
    return {
        "layers": [type(layer).__name__ for layer in all_layers(estimator) if next(layer.children(), None) is None],
        "samples": data.train.num_total,
        "steps_per_epoch": data.train.num_batch,
        "fingerprints": {name: split.fingerprint() for name, split in splits.items()},
    }


def differences(stored: StoredSettings, estimator: Estimator, run: str = "the run") -> dict[str, str]:
    """A sentence for each of "model", "train" and "valid" that is not as the run had it."""
    now, found = describe(estimator), dict[str, str]()
    for own, theirs in zip_longest(now["layers"], stored.layers, fillvalue="no more layers") if stored.layers else ():
        if own != theirs:
            found.setdefault("model", f"The model does not fit the run's checkpoint: it has {own} in place of {theirs}")
    if stored.samples != now["samples"]:
        found["train"] = f"The training set has {now['samples']} samples, and {run} had {stored.samples}"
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

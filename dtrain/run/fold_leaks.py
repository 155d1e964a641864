"""Keeping a fold from starting with weights that have trained on the samples that it holds out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dtrain import log
from dtrain.cluster.local import Cluster
from dtrain.config.config import Config
from dtrain.config.spec import StoredSettings
from dtrain.data import Data
from dtrain.data.splits.indexed import IndexedSplit
from dtrain.errors import ConfigError
from dtrain.storage import remote_runs
from dtrain.storage.checkpoints import CHECKPOINTS
from dtrain.storage.run_dir import read_stored


def pool_digest(data: Data) -> str:
    """The digest of all the samples that folds would divide, or "" if the data cannot be divided."""
    return data.train.pool_digest() if isinstance(data.train, IndexedSplit) else ""


def check_fork(parent: StoredSettings, old: Mapping[str, Any], new: Mapping[str, Any], data: Data) -> None:
    """Raise ConfigError if a fork would validate on its parent's training samples. `old` and `new` are settings."""
    if _fold_of(old) == _fold_of(new):
        return
    if data.held_out and (old.get("folds") or parent.pool == pool_digest(data)):
        raise ConfigError(
            "The fork would validate on samples that its parent has trained on, as the parent did not hold out this"
            " fold. Keep the parent's folds and fold, or start a new run."
        )
    if not data.held_out and new.get("fold") is not None:
        log.data.warning("The app's own fold is not the parent's, so it may validate on what the parent trained on.")


def check_init_from(config: Config, data: Data, cluster: Cluster) -> None:
    """Raise ConfigError if `init_from` is a run that has trained on the held-out samples.

    One of that run's files gets only a warning, since training on them may be intended, as it is without their labels.
    """
    source = config.ctx.init_from
    if not (source and data.held_out):
        return
    folder = remote_runs.run_around(source) or source
    stored = cluster.from_chief(lambda: _read_run(folder))
    if not stored or stored.pool != pool_digest(data) or _fold_of(stored.values) == _fold_of(config.ctx):
        return
    if folder == source:
        raise config.setting_error(
            "init_from",
            "that run has trained on samples that this fold validates on. Start from a run of the same fold, or of"
            " other data. If it is intended, name the run's model_best.pt or model_latest.pt",
        )
    log.data.warning("The weights of init_from have trained on samples that this fold validates on.")


def _fold_of(settings: Mapping[str, Any]) -> tuple[Any, Any]:
    return settings.get("folds"), settings.get("fold") or 0


def _read_run(folder: Path) -> StoredSettings | None:
    return read_stored(folder) if (folder / CHECKPOINTS).is_dir() else None

"""Connecting an estimator's data to a run: its settings, device and ranks."""

import torch

from dtrain import log
from dtrain.cluster.local import Cluster
from dtrain.config.config import Config
from dtrain.config.settings import initial_passes
from dtrain.config.sources import APP, DEFAULT
from dtrain.data.data import Data
from dtrain.data.folds import Fold
from dtrain.data.placement import Placement
from dtrain.data.splits.base import Split


def connect(data: Data, config: Config, device: torch.device, cluster: Cluster) -> None:
    """Make the data ready to be read by this run. Every rank calls this."""
    fold = chosen_fold(config)
    if data.train is not None:
        data.use_fold(fold)
    _adopt_data_settings(data, config)
    if config.ctx.batch_scaling == "linear" and config.ctx.scaled_for is None:
        config.set_derived("scaled_for", cluster.size, "batch_scaling")
    ctx = config.ctx
    scale = ctx.scaled_for or 1
    passes = initial_passes(ctx.accumulate)
    placement = Placement(ctx.random_seed, passes, ctx.num_workers, device, cluster=cluster, batch_scale=scale)
    data.connect(placement, ctx.batch_size * scale, ctx.valid_size)
    warnings = [warning for split in data.splits() for warning in split.check_repeatability()]
    for warning in dict.fromkeys(warnings):
        log.data.warning(warning)
    data.limit(config.builtin("limit_train"), config.builtin("limit_valid"))
    data.use_cache(config.builtin("cache"))
    if data.train is not None:
        _adopt_weights(data.train, config)


def chosen_fold(config: Config) -> Fold | None:
    """The fold that the settings ask dtrain to hold out, if any."""
    total = config.builtin("folds")
    number = config.builtin("fold")
    if total is None:
        if number is not None:
            raise config.setting_error("fold", "it is one of how many? Give folds too")
        return None
    if "fold" in config.schema.shadowed:
        raise config.setting_error("folds", "the app has a fold of its own, and divides its data itself. Sweep that")
    if (number or 0) >= total:
        raise config.setting_error("fold", f"with folds = {total}, it goes from 0 to {total - 1}")
    return Fold(number or 0, total)


def _adopt_weights(train: Split, config: Config) -> None:
    """Give a Mix the weights of the setting `mix`."""
    if train.source_names and "mix" in config.schema.shadowed:
        log.data.warning("mix is the app's own setting or section here, so it does not give the weights of the Mix.")
    elif train.source_names and config.origin("mix") in (DEFAULT, "data"):  # so that a change in the code is recorded
        config.set_derived("mix", train.own_weights, "data")
    weights = config.builtin("mix")
    if isinstance(weights, dict) and not train.source_names:  # it may be meant as a section of the app's
        log.data.warning("The training data is no dt.data.Mix, so dtrain does not use mix.")
        return
    try:
        train.check_weights(weights)
    except ValueError as error:
        raise config.setting_error("mix", error) from None
    train.set_weights(weights)


def _adopt_data_settings(data: Data, config: Config) -> None:
    """Make the sizes that the data was made with the run's settings, and warn where the user asked for others."""
    for key, value in data.settings.items():
        if value != config.ctx[key]:
            if config.origin(key) not in (DEFAULT, APP, "data"):
                log.data.warning("%s has no effect: the data was made with %s.", config.sources[key][-1], value)
            config.set_derived(key, value, "data")

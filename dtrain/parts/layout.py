"""Choosing channels-last. Only batches are converted: the weights keep their layout, and so do their gradients."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dtrain import log, nests, seeding
from dtrain.data.split import Split
from dtrain.estimator import Estimator


def probe(estimator: Estimator, split: Split, autocast: Callable[[], AbstractContextManager[Any]]) -> bool:
    """Whether channels-last applies, and a copy of the estimator can train and validate on it."""
    layers = (layer for module in estimator.modules().values() for layer in module.modules())
    if estimator.device.type == "mps" or not any(isinstance(layer, nn.Conv2d) for layer in layers):
        return False
    with seeding.undisturbed(estimator.device):
        if (batch := split.peek()) is None:
            return True  # this rank has no samples, so the others decide
        batch = replace(split.feed, channels_last=True).lay_out(batch)
        if not any(tensor.ndim == 4 and tensor.is_floating_point() for tensor in nests.tensors(batch)):
            return False
        try:
            _try(_stand_in(estimator), batch, autocast)
        except Exception as error:  # a fault that the plain layout has too is raised by the first real step
            if "view size is not compatible" in str(error):
                log.model.info("The model calls .view, which rules out channels-last. With .reshape it trains faster.")
            log.model.debug("Not using channels-last: %r", error)
            return False
    return True


def _stand_in(estimator: Estimator) -> Estimator:
    """A deep copy, except for the data."""
    shared = [estimator.data, *(v for v in vars(estimator).values() if isinstance(v, torch.utils.data.Dataset))]
    return deepcopy(estimator, {id(value): value for value in shared})


def _try(estimator: Estimator, batch: Any, autocast: Callable[[], AbstractContextManager[Any]]) -> None:
    names = [(name,) for name in estimator.optimizer] if isinstance(estimator.optimizer, Mapping) else [()]
    for name in names:
        with autocast():
            result = estimator.step(batch, *name)
        if result is not None:
            (result if isinstance(result, Tensor) else result.loss).backward()
    if estimator.data.valid:
        for module in estimator.modules().values():
            module.eval()
        with torch.no_grad(), autocast():
            estimator.valid_step(batch)

"""Choosing channels-last. Only batches are converted: the weights keep their layout, and so do their gradients."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dtrain import log
from dtrain.estimator import Estimator, all_layers
from dtrain.probes.dispatch import CannotRehearse
from dtrain.probes.rehearsal import Autocast, Rehearsal, explain_failure
from dtrain.utils import nests, seeding


def supports_channels_last(estimator: Estimator, autocast: Autocast) -> bool:
    """Whether channels-last applies to the model and the data, and the estimator can train and validate with it."""
    split = estimator.data.train
    if estimator.device.type == "mps" or not any(isinstance(layer, nn.Conv2d) for layer in all_layers(estimator)):
        return False
    with seeding.fork_rng(estimator.device):
        batch = split.peek()
    if batch is None:
        return True  # this rank has no samples, so the others decide
    batch = replace(split.placement, channels_last=True).to_memory_format(batch)
    if not any(tensor.ndim == 4 and tensor.is_floating_point() for tensor in nests.tensors(batch)):
        return False
    try:
        _rehearse(Rehearsal(estimator, autocast), batch)
    except Exception as error:  # an error that the default layout has too is raised by the first real step
        log.model.debug("The rehearsal of channels-last failed.", exc_info=True)
        if "view size is not compatible" in str(error):
            log.model.info("The model calls .view, which rules out channels-last. With .reshape it trains faster.")
        else:
            log.model.info(
                "channels-last is not tested, and not used unless data_format says so: %s", explain_failure(error)
            )
        return False
    return True


def _rehearse(rehearsal: Rehearsal, batch: Any) -> None:
    """Rehearse a training step on the batch, and a validation step if there is a validation set."""
    if not rehearsal.has_backward:
        raise CannotRehearse("the optimizer would keep what a rehearsal's backward pass leaves")
    estimator = rehearsal.estimator
    with rehearsal.trial():
        rehearsal.step([(batch, 1)])
        if estimator.data.valid:
            for module in estimator.modules().values():
                module.eval()
            with torch.no_grad(), rehearsal.autocast():
                estimator.valid_step(batch)

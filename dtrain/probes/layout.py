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
from dtrain.utils.memory import is_out_of_memory, release_frames


def supports_channels_last(estimator: Estimator, autocast: Autocast) -> bool:
    """Whether channels-last applies to the model and the data, and the estimator can train and validate with it."""
    if estimator.device.type == "mps" or not any(isinstance(layer, nn.Conv2d) for layer in all_layers(estimator)):
        return False
    split = estimator.data.train
    placement = split.placement
    try:
        return _test_first_pass(estimator, autocast)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        release_frames(error)
    split.placement = replace(placement, accumulate=max(1, split.batch_size // placement.cluster.size // 2))
    try:
        return _test_first_pass(estimator, autocast, is_smallest=True)
    finally:
        split.placement = placement


def _test_first_pass(estimator: Estimator, autocast: Autocast, is_smallest: bool = False) -> bool:
    """Rehearse the first pass in channels-last. Running out of memory is raised, unless the pass `is_smallest`."""
    split = estimator.data.train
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
        if is_out_of_memory(error) and not is_smallest:
            raise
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

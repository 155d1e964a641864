"""Choosing channels-last. Only batches are converted: the weights keep their layout, and so do their gradients."""

from torch import nn

from dtrain import log, nests
from dtrain.estimator import Estimator
from dtrain.parts import trial


def probe(estimator: Estimator, autocast: trial.Autocast) -> bool:
    """Whether channels-last applies, and a copy of the estimator can train and validate on it."""
    layers = (layer for module in estimator.modules().values() for layer in module.modules())
    if estimator.device.type == "mps" or not any(isinstance(layer, nn.Conv2d) for layer in layers):
        return False
    if (batch := trial.first_pass(estimator.data.train, channels_last=True)) is None:
        return True  # this rank has no samples, so the others decide
    if not any(tensor.ndim == 4 and tensor.is_floating_point() for tensor in nests.tensors(batch)):
        return False
    try:
        trial.run(estimator, autocast, batch, trial.first_pass(estimator.data.valid, channels_last=True))
    except Exception as error:  # a fault that the plain layout has too is raised by the first real step
        if "view size is not compatible" in str(error):
            log.model.info("The model calls .view, which rules out channels-last. With .reshape it trains faster.")
        log.model.debug("Not using channels-last: %r", error)
        return False
    return True

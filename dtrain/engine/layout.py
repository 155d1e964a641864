"""Choosing channels-last. Only batches are converted: the weights keep their layout, and so do their gradients."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from dtrain import log, nests, seeding
from dtrain.estimator import Estimator, all_layers, call_step, step_names


def probe(estimator: Estimator, autocast: Callable[[], AbstractContextManager[Any]]) -> bool:
    """Whether channels-last applies, and a copy of the estimator can train and validate on it."""
    layers, split = all_layers(estimator), estimator.data.train
    if estimator.device.type == "mps" or not any(isinstance(layer, nn.Conv2d) for layer in layers):
        return False
    with seeding.undisturbed(estimator.device):
        if (batch := split.peek()) is None:
            return True  # this rank has no samples, so the others decide
        batch = replace(split.placement, channels_last=True).lay_out(batch)
        if not any(tensor.ndim == 4 and tensor.is_floating_point() for tensor in nests.tensors(batch)):
            return False
        try:
            with _stand_in(estimator, layers) as copy:
                _try(copy, batch, autocast)
        except _Entangled as why:
            log.model.info("%s, so channels-last cannot be tried safely. It may be faster: see data_format.", why)
            return False
        except Exception as error:  # a fault that the plain layout has too is raised by the first real step
            if "view size is not compatible" in str(error):
                log.model.info("The model calls .view, which rules out channels-last. With .reshape it trains faster.")
            log.model.debug("Not using channels-last: %r", error)
            return False
    return True


class _Entangled(Exception):
    """A pass through the copy would change the original."""


@contextmanager
def _stand_in(estimator: Estimator, layers: list[nn.Module]) -> Iterator[Estimator]:
    """A deep copy, except for the data. Functions are never copied, and may still lead to the original."""

    def refuse(*_: Any) -> None:
        raise _Entangled("The step reaches the model other than through the estimator")

    layers = [layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule)]
    for layer in layers:
        if any(isinstance(getattr(added, "func", added), FunctionType) for added in _additions(layer)):
            raise _Entangled(f"A {type(layer).__name__} has a function as its hook or forward")
    copy = deepcopy(estimator, {id(value): value for value in _data_of(estimator)})
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(refuse, prepend=True))
        yield copy


def _additions(layer: nn.Module) -> list[Any]:
    """The hooks on a layer's passes, and any `forward` of its own."""
    tables = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    own = [vars(layer)["forward"]] if "forward" in vars(layer) else []
    return [hook for table in tables for hook in table.values()] + own


def _data_of(estimator: Estimator) -> Iterator[Any]:
    held = nests.tensors([getattr(split, "tensors", ()) for split in estimator.data.splits()])
    places = {tensor.untyped_storage().data_ptr() for tensor in held if not tensor.is_sparse}
    yield estimator.data
    for value in vars(estimator).values():
        dense = type(value) is Tensor and value.layout is torch.strided
        if isinstance(value, torch.utils.data.Dataset) or (dense and value.untyped_storage().data_ptr() in places):
            yield value


def _try(estimator: Estimator, batch: Any, autocast: Callable[[], AbstractContextManager[Any]]) -> None:
    for name in step_names(estimator):
        with autocast():
            step = call_step(estimator, batch, name)
        if step is not None:
            step.loss.backward()
    if estimator.data.valid:
        for module in estimator.modules().values():
            module.eval()
        with torch.no_grad(), autocast():
            estimator.valid_step(batch)

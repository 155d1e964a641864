"""Running the model on the side, so that training goes on afterwards as if it had not been run."""

from collections.abc import Iterator
from contextlib import contextmanager

from dtrain import seeding
from dtrain.estimator import Estimator, all_buffers, all_layers


@contextmanager
def preserved(estimator: Estimator) -> Iterator[None]:
    """The modes, the buffers and the global random streams are put back afterwards."""
    buffers = [(buffer, buffer.detach().clone()) for buffer in all_buffers(estimator)]
    tables = [(layer._buffers, dict(layer._buffers)) for layer in all_layers(estimator)]
    try:
        with modes_preserved(estimator), seeding.undisturbed(estimator.device):
            yield
    finally:
        for buffer, value in buffers:
            if (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
                buffer.detach().copy_(value)
            else:  # resized in place, as a quantization observer's is
                buffer.data = value
        for table, first in tables:
            table.clear()
            table.update(first)


@contextmanager
def modes_preserved(estimator: Estimator) -> Iterator[None]:
    """Each layer is in training or eval mode afterwards as it was before."""
    modes = [
        (layer, layer.training) for layer in all_layers(estimator)
    ]  # no dict: a torchmetrics object's hash changes
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode

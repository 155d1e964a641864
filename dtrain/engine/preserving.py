"""Running the model on the side, so that training goes on afterwards as if it had not been run."""

from collections.abc import Iterator
from contextlib import contextmanager

from dtrain import seeding
from dtrain.estimator import Estimator, all_buffers, all_layers


@contextmanager
def preserved(estimator: Estimator) -> Iterator[None]:
    """The modes, the buffers and the random streams are put back afterwards."""
    modes = {layer: layer.training for layer in all_layers(estimator)}
    buffers = {buffer: buffer.detach().clone() for buffer in all_buffers(estimator)}
    tables = {layer: dict(layer._buffers) for layer in modes}
    try:
        with seeding.undisturbed(estimator.device):
            yield
    finally:
        for buffer, value in buffers.items():
            buffer.detach().copy_(value)
        for layer, mode in modes.items():
            layer.training = mode
            layer._buffers.clear()
            layer._buffers.update(tables[layer])

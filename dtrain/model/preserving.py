"""Running the model on the side, so that training goes on afterwards as if it had not been run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from dtrain.estimator import Estimator, all_buffers, all_layers
from dtrain.utils import private, seeding

SMALL_BUFFER_NUMEL = 1 << 14  # up to this size a buffer is cheap to copy at each step, as BatchNorm's statistics are


@contextmanager
def state_preserved(estimator: Estimator) -> Iterator[None]:
    """Restore the layers' modes, the buffers and the global RNGs on exit."""
    buffers = [(buffer, buffer.detach().clone()) for buffer in all_buffers(estimator)]
    tables = [(table, dict(table.items())) for table in map(private.buffer_table, all_layers(estimator))]
    try:
        with modes_preserved(all_layers(estimator)), seeding.fork_rng(estimator.device):
            yield
    finally:
        for buffer, value in buffers:
            if (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
                buffer.detach().copy_(value)
            else:  # resized in place, as a quantization observer's is
                buffer.data = value
        for table, contents in tables:  # a layer may have assigned a new tensor to a buffer
            replace_contents(table, contents)


@contextmanager
def modes_preserved(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Restore each layer's training or eval mode on exit."""
    # Not a dict, since a torchmetrics object's hash changes as it is updated.
    modes = [(layer, layer.training) for layer in layers]
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def replace_contents(table: Any, contents: dict[str, Any]) -> None:
    """Give a dict these contents. A scripted layer's table of buffers is no dict, and cannot be cleared."""
    for key in [key for key, _ in table.items() if key not in contents]:
        del table[key]
    for key, value in contents.items():
        table[key] = value

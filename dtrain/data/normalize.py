"""Input scaling as a module, so that an exported model can carry it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dtrain.errors import ConfigError


class Normalize(nn.Module):
    """Computes (x - mean) / std along dimension 1: the channels of images, or the columns of a table.

    Args:
        mean: One for each channel or column, or one for all, in the input's own units, such as 0 to 255.
        std: The standard deviations, in the same form.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.get_default_dtype()))
        self.register_buffer("std", torch.tensor(std, dtype=torch.get_default_dtype()))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return a scaled copy of a batch of inputs. Integers come out as floats."""
        shape = self._broadcast_shape(inputs)
        scaled = inputs.to(self.mean.dtype, copy=True)
        return scaled.sub_(self.mean.view(shape)).div_(self.std.view(shape))

    def undo(self, scaled: Tensor) -> Tensor:
        """Return a batch as it was before the scaling."""
        shape = self._broadcast_shape(scaled)
        return scaled * self.std.to(scaled.device).view(shape) + self.mean.to(scaled.device).view(shape)

    def _broadcast_shape(self, inputs: Tensor) -> tuple[int, ...]:
        if inputs.ndim > 1 and self.mean.numel() not in (1, inputs.shape[1]):
            raise ConfigError(
                f"Normalize has {self.mean.numel()} means, and the model's input has {inputs.shape[1]} channels or"
                " columns. Give one for each, and keep any target in a tensor of its own."
            )
        return (-1, *[1] * (inputs.ndim - 2))

"""Input scaling as a module, so that an exported model can carry it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """(x - mean) / std along dimension 1: the channels of images, or the columns of a table.

    Args:
        mean: One for each channel or column, or one for all, in the input's own units, such as 0 to 255.
        std: Likewise.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.get_default_dtype()))
        self.register_buffer("std", torch.tensor(std, dtype=torch.get_default_dtype()))

    def forward(self, inputs: Tensor) -> Tensor:
        """A scaled copy of a batch of inputs. Whole numbers come out as floats."""
        shape = (-1, *[1] * (inputs.ndim - 2))
        scaled = inputs.to(self.mean.dtype, copy=True)
        return scaled.sub_(self.mean.view(shape)).div_(self.std.view(shape))

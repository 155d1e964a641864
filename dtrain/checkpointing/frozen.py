"""Finding the weights that stay the same from one save to the next, so that they are stored once and never copied."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from dtrain.state import digest
from dtrain.storage.references import MIN_SHARED_BYTES


class FrozenWeights:
    """Tells which frozen tensors are unchanged, by the digest that each had when it was last looked at."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._digests: dict[int, str] = {}  # by id
        self.unchanged()

    def unchanged(self) -> list[tuple[Tensor, str]]:
        """The tensors that are as they were at the last call, each with its digest."""
        tensors = {id(tensor): tensor for tensor in filter(_may_be_shared, self._tensors())}
        before = self._digests
        self._digests = {key: digest.of_array(tensor) for key, tensor in tensors.items()}
        return [(tensors[key], name) for key, name in self._digests.items() if before.get(key) == name]


def _may_be_shared(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_quantized
    return is_dense and not tensor.requires_grad and tensor.nbytes >= MIN_SHARED_BYTES

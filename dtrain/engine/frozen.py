"""Finding the weights that stay the same from one save to the next, so that they are stored once and never copied."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic

import torch
from torch import Tensor, nn

LEAST_BYTES = 1 << 14  # a smaller tensor is not worth a file
FEW_BYTES = 1 << 25  # so many are read in a moment
SAMPLES = 64
SHARE_OF_TIME = 0.002  # that reading every number may take


@dataclass
class _Seen:
    tensor: Tensor
    marks: tuple[int, int]  # its address and torch's count of its in-place changes
    sample: Tensor
    checksum: int
    digest: str = ""


class FrozenWeights:
    """Owns what each frozen tensor was when it was last looked at.

    A write through `.data` escapes torch's count of changes. A sample of the numbers shows nearly all of those, and
    the rest show when every number is read: as often as that costs next to nothing, and at a run's last save.
    """

    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._seen: dict[int, _Seen] = {}
        self._read_all_at = 0.0
        self.unchanged(thorough=True)

    def unchanged(self, thorough: bool) -> list[tuple[Tensor, str]]:
        """The tensors that are as they were at the last call, each with a digest of its content."""
        began = monotonic()
        few = sum(seen.tensor.nbytes for seen in self._seen.values()) < FEW_BYTES
        thorough = thorough or few or began >= self._read_all_at
        before, self._seen, same = self._seen, {}, []
        for tensor in filter(_may_be_shared, self._tensors()):
            flat = tensor.detach().as_strided([tensor.numel()], [1])
            marks, sample = (tensor.data_ptr(), tensor._version), _bytes(flat[:: len(flat) // SAMPLES | 1].clone())
            seen = before.get(id(tensor))
            if (
                seen
                and seen.sample.equal(sample)
                and ((marks == seen.marks and not thorough) or _checksum(flat) == seen.checksum)
            ):
                seen.marks = marks
                same.append(seen)
            else:
                seen = _Seen(tensor, marks, sample, _checksum(flat))
            self._seen[id(tensor)] = seen
        if thorough:
            self._read_all_at = began + (monotonic() - began) / SHARE_OF_TIME
        for seen in same:
            seen.digest = seen.digest or _digest(seen.tensor)
        return [(seen.tensor, seen.digest) for seen in same]


def _may_be_shared(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_quantized
    dense = plain and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
    return dense and not tensor.requires_grad and tensor.nbytes >= LEAST_BYTES


def _bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)


def _checksum(flat: Tensor) -> int:
    raw = _bytes(flat)
    return int((raw.view(torch.int64) if len(raw) % 8 == raw.storage_offset() % 8 == 0 else raw).sum())


def _digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(repr((tensor.dtype, tensor.shape)).encode())
    digest.update(_bytes(tensor.detach().cpu().contiguous().flatten()).numpy().data)
    return digest.hexdigest()[:32]

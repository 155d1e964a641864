"""The cluster interface on top of an engine's three collectives."""

import io
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.errors import LostContact, PeerFailed

T = TypeVar("T")

SLOT = 4096  # bytes. A value that fits is exchanged in one collective, and a larger one in two.
CHUNK = 1 << 28  # bytes in one broadcast, since the engines count in 32 bits
MEET_SECONDS = 3.0  # that a rank which has failed waits for the others to fail too


class Distributed(Cluster):
    """Values are pickled. They travel only between the ranks of one job, never over the datalink."""

    failed = False  # whether this process is on its way out with an error

    def __init__(self) -> None:
        self.on_lost_contact: Callable[[], None] = lambda: None

    def _gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, of one length, joined end to end."""
        raise NotImplementedError

    def _broadcast(self, tensor: Tensor) -> None:
        raise NotImplementedError

    def _start_sum(self, tensor: Tensor) -> Callable[[], Any]:
        raise NotImplementedError

    def _start_meeting(self, name: str) -> Callable[[], bool] | None:
        """Say that this rank has come. The function returned tells, without waiting, whether all have."""
        raise NotImplementedError

    def share_cores(self) -> None:
        """Count the ranks of this host, and divide its cores among those that may run on the same ones."""
        logical = os.cpu_count() or 1
        host, allowed = socket.gethostname(), getattr(os, "sched_getaffinity", lambda _: set(range(logical)))(0)
        neighbours = [cores for name, cores in self.exchange((host, allowed)) if name == host]
        self.local_size = len(neighbours)
        physical = len(allowed) * (psutil.cpu_count(logical=False) or logical) // logical
        self.threads = max(1, physical // sum(bool(allowed & cores) for cores in neighbours))
        if os.environ.get("OMP_NUM_THREADS", "1") != "1":  # 1 is only torchrun's default
            self.threads = torch.get_num_threads()

    def exchange(self, value: T) -> list[T]:
        own = pickle.dumps(value)
        with self._in_contact():
            slots = self._gather(_padded(len(own).to_bytes(8) + own[: SLOT - 8], SLOT)).view(self.size, -1).numpy()
            lengths, rows = [int.from_bytes(slot[:8].tobytes()) for slot in slots], slots[:, 8:]
            if max(lengths) > SLOT - 8:
                rows = self._gather(_padded(own, max(lengths))).view(self.size, -1).numpy()
        values = [pickle.loads(row[:length].data) for row, length in zip(rows, lengths, strict=True)]
        if failed := [rank for rank, value in enumerate(values) if value is PeerFailed]:
            raise PeerFailed(f"Rank {failed[0]} has failed. Its own output has the cause.")
        return values

    def announce_failure(self) -> None:
        with suppress(PeerFailed, LostContact):
            self.exchange(PeerFailed)

    def meet(self, name: str) -> bool | None:
        deadline = time.monotonic() + MEET_SECONDS
        with suppress(RuntimeError):
            if (all_there := self._start_meeting(name)) is None:
                return None
            while not all_there() and time.monotonic() < deadline:
                time.sleep(0.01)
            return all_there()
        return False

    def broadcast(self, value: T) -> T:
        pickled = io.BytesIO()
        if self.is_chief:
            pickle.dump(value, pickled)
        length = self.exchange(pickled.tell())[0]
        buffer = pickled.getbuffer() if self.is_chief else bytearray(length)
        self.copy_from_chief([torch.frombuffer(buffer, dtype=torch.uint8)])
        return value if self.is_chief else pickle.loads(buffer)

    @torch.no_grad()
    def copy_from_chief(self, tensors: Sequence[Tensor]) -> None:
        # As bytes, so that no type or layout is refused, and small tensors together, to save round trips.
        groups: list[list[Tensor]] = []
        filled = 0
        for tensor in tensors:
            if not groups or filled + tensor.nbytes > CHUNK or tensor.device != groups[-1][0].device:
                groups.append([])
                filled = 0
            groups[-1].append(tensor)
            filled += tensor.nbytes
        for group in groups:
            flat = torch.cat([tensor.flatten().contiguous().view(torch.uint8) for tensor in group])
            with self._in_contact():
                for chunk in flat.split(CHUNK):
                    self._broadcast(chunk)
            if not self.is_chief:
                for tensor, part in zip(group, flat.split([tensor.nbytes for tensor in group]), strict=True):
                    tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))

    def start_sum(self, tensor: Tensor) -> Callable[[], Any]:
        with self._in_contact():
            return self._in_contact()(self._start_sum(tensor))

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.on_lost_contact()
            cause = str(error).strip()  # whole, since NCCL gives the reason on its last lines
            raise LostContact(f"Another rank has ended, or has not answered within cluster_timeout.\n{cause}") from None


def _padded(content: bytes, length: int) -> Tensor:
    return torch.frombuffer(bytearray(content.ljust(length, b"\0")), dtype=torch.uint8)

"""The cluster interface on top of a back end's all-gather, broadcast and all-reduce."""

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

from dtrain.cluster import pickling
from dtrain.cluster.local import Cluster
from dtrain.errors import LostContact, PeerFailed

T = TypeVar("T")

# A value that fits a slot is all-gathered in one collective, and a larger one in two. Slots shrink as the ranks grow in
# number, so that a small value costs each of them little.
MAX_SLOT_BYTES = 4096
MIN_SLOT_BYTES = 64
ALL_SLOTS_BYTES = 8192
HEADER_BYTES = 8  # at the start of a slot, for the length of the pickled value
MAX_BROADCAST_BYTES = 1 << 28  # since the back ends count in 32 bits
MAX_GROUP_BYTES = 1 << 20  # of small tensors that are copied together, to share a broadcast
BARRIER_SECONDS = 3.0  # how long a rank that has failed waits for the others to fail too


class Distributed(Cluster):
    """The base class of clusters with several processes. A back end implements the five abstract methods.

    Values are pickled. They travel only between the ranks of one job, never over the datalink.
    """

    failed = False  # whether this process is about to exit with an error

    def __init__(self) -> None:
        self.on_lost_contact: Callable[[], None] = lambda: None

    def _all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, concatenated. All have the same length."""
        raise NotImplementedError

    def _broadcast(self, tensor: Tensor) -> None:
        """Overwrite the tensor with the chief's."""
        raise NotImplementedError

    def _gather(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        """On the chief every rank's tensor, concatenated, and elsewhere an empty one. They have these lengths."""
        raise NotImplementedError

    def _start_all_reduce(self, tensor: Tensor) -> Callable[[], Any]:
        """Begin to sum the tensor in place, and return a function that waits for the sum."""
        raise NotImplementedError

    def _start_barrier(self, name: str) -> Callable[[], bool] | None:
        """Enter a barrier, and return a function that polls whether all ranks have. None if that is unsupported."""
        raise NotImplementedError

    def divide_cores(self) -> None:
        """Count the ranks of this host, and divide its cores among those that may run on the same ones."""
        logical_cores = os.cpu_count() or 1
        host = socket.gethostname()
        affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(logical_cores))
        host_affinities = [cores for name, cores in self.all_gather((host, affinity)) if name == host]
        self.local_size = len(host_affinities)
        physical_cores = len(affinity) * (psutil.cpu_count(logical=False) or logical_cores) // logical_cores
        competing_ranks = sum(bool(affinity & cores) for cores in host_affinities)
        self.threads = max(1, physical_cores // competing_ranks)
        if os.environ.get("OMP_NUM_THREADS", "1") != "1":  # 1 is only torchrun's default
            self.threads = torch.get_num_threads()

    def all_gather(self, value: T) -> list[T]:
        self.collectives += 1
        pickled = pickle.dumps(value)
        slot_bytes = max(MIN_SLOT_BYTES, min(MAX_SLOT_BYTES, ALL_SLOTS_BYTES // self.size))
        payload_bytes = slot_bytes - HEADER_BYTES
        with self._detect_lost_contact():
            local_slot = _zero_padded(len(pickled).to_bytes(HEADER_BYTES) + pickled[:payload_bytes], slot_bytes)
            slots = self._all_gather(local_slot).view(self.size, -1).numpy()
            lengths = [int.from_bytes(slot[:HEADER_BYTES].tobytes()) for slot in slots]
            payloads = slots[:, HEADER_BYTES:]
            if max(lengths) > payload_bytes:
                payloads = self._all_gather(_zero_padded(pickled, max(lengths))).view(self.size, -1).numpy()
        values = [pickle.loads(payload[:length].data) for payload, length in zip(payloads, lengths, strict=True)]
        if failed_ranks := [rank for rank, value in enumerate(values) if value is PeerFailed]:
            raise PeerFailed(f"Rank {failed_ranks[0]} has failed. Its own output has the cause.")
        return values

    def gather_on_chief(self, value: T) -> list[T]:
        pickled = b"\0" if self.is_chief else pickle.dumps(value)
        lengths = self.all_gather(len(pickled))
        with self._detect_lost_contact():
            gathered = self._gather(_zero_padded(pickled, len(pickled)), lengths)
        if not self.is_chief:
            return []
        return [value, *(pickle.loads(part.numpy().data) for part in gathered.split(lengths)[1:])]

    def announce_failure(self) -> None:
        with suppress(PeerFailed, LostContact):
            self.all_gather(PeerFailed)

    def try_barrier(self, name: str) -> bool | None:
        deadline = time.monotonic() + BARRIER_SECONDS
        with suppress(RuntimeError):
            all_arrived = self._start_barrier(name)
            if all_arrived is None:
                return None
            while not all_arrived() and time.monotonic() < deadline:
                time.sleep(0.01)
            return all_arrived()
        return False

    def broadcast(self, value: T) -> T:
        if self.is_chief:
            self.send_pickle(*pickling.dumps(value))
            return value
        return pickling.loads(*self.receive_pickle(), devices={})

    def send_pickle(self, pickled: bytes, storages: Sequence[Tensor]) -> None:
        """Send what `pickling.dumps` has returned. The chief calls this as the others call `receive_pickle`."""
        message = pickle.dumps((pickled, list(map(len, storages))))
        self.all_gather(len(message))
        self.copy_from_chief([_zero_padded(message, len(message))])
        self.copy_from_chief(storages)

    def receive_pickle(self) -> tuple[bytes, list[Tensor]]:
        """Receive the chief's pickle and its storages, each straight into the memory that it keeps."""
        message = torch.empty(self.all_gather(0)[0], dtype=torch.uint8, device="cpu")
        self.copy_from_chief([message])
        pickled, sizes = pickle.loads(message.numpy().data)
        storages = [message.new_empty(size) for size in sizes]
        self.copy_from_chief(storages)
        return pickled, storages

    @torch.no_grad()
    def copy_from_chief(self, tensors: Sequence[Tensor]) -> None:
        for group in _broadcast_groups(tensors):
            self.collectives += 1
            # As bytes, so that no dtype or layout is refused.
            parts = [tensor.flatten().contiguous().view(torch.uint8) for tensor in group]
            is_in_place = len(group) == 1 and group[0].is_contiguous()
            flat = parts[0] if len(group) == 1 else torch.cat(parts)
            with self._detect_lost_contact():
                for chunk in flat.split(MAX_BROADCAST_BYTES):
                    self._broadcast(chunk)
            if not (self.is_chief or is_in_place):
                for tensor, part in zip(group, flat.split([tensor.nbytes for tensor in group]), strict=True):
                    tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], Any]:
        self.collectives += 1
        with self._detect_lost_contact():
            wait = self._start_all_reduce(tensor)
        return self._detect_lost_contact()(wait)  # as a decorator, since waiting can fail too

    @contextmanager
    def _detect_lost_contact(self) -> Iterator[None]:
        """Turn a back end's RuntimeError into LostContact."""
        try:
            yield
        except RuntimeError as error:
            self.on_lost_contact()
            cause = str(error).strip()  # not shortened, since NCCL gives the reason on its last lines
            raise LostContact(f"Another rank has ended, or has not answered within cluster_timeout.\n{cause}") from None


def _broadcast_groups(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group consecutive tensors of one device, so that small ones share a round trip."""
    groups: list[list[Tensor]] = []
    group_bytes = 0
    for tensor in tensors:
        if not groups or group_bytes + tensor.nbytes > MAX_GROUP_BYTES or tensor.device != groups[-1][0].device:
            groups.append([])
            group_bytes = 0
        groups[-1].append(tensor)
        group_bytes += tensor.nbytes
    return groups


def _zero_padded(content: bytes, length: int) -> Tensor:
    return torch.frombuffer(bytearray(content.ljust(length, b"\0")), dtype=torch.uint8)

"""Sums gradients over the ranks, bucket by bucket while the backward pass goes on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError

BUCKET_BYTES = 16 << 20


class _Bucket:
    """A flat buffer with a slot for each parameter's gradient, in that parameter's layout, and `spare` more."""

    def __init__(self, params: list[Tensor], like: Tensor, spare: int, wire: torch.dtype | None) -> None:
        self.params, self.wire = params, wire
        self.flat = like.new_zeros(sum(p.numel() for p in params) + spare)
        *parts, self.spare = self.flat.split([*(p.numel() for p in params), spare])
        strides = [torch.empty_like(p, device="meta").stride() for p in params]
        self.slots = [part.as_strided(p.shape, s) for part, p, s in zip(parts, params, strides, strict=True)]
        self.awaited = 0

    def send(self, cluster: Cluster) -> Callable[[], Any]:
        for param, slot in zip(self.params, self.slots, strict=True):
            if param.grad is None:
                slot.zero_()
            else:
                slot.copy_(param.grad.to_dense() if param.grad.is_sparse else param.grad)
        if self.wire is None:
            return cluster.start_sum(self.flat)
        sent = self.flat.to(self.wire)
        wait = cluster.start_sum(sent)
        return lambda: (wait(), self.flat.copy_(sent))


class Reducer:
    """One optimizer's gradient exchange.

    The last bucket also carries each rank's count and which parameters got a gradient. So a step makes no other
    collective call, a rank with no samples takes part with zeros, and a parameter that no rank used keeps no gradient.

    When a bucket is full depends on which parameters a rank has used. So that all ranks make their collective calls in
    one order, none leaves until the backward pass has passed every sum that the step made, such as BatchNorm's.
    """

    def __init__(self, cluster: Cluster, params: Sequence[Tensor], half: bool) -> None:
        self.cluster, self.params = cluster, list(params)
        groups: list[list[Tensor]] = []
        filled = 0
        for param in reversed(self.params):  # roughly the order in which gradients appear
            if not groups or filled >= BUCKET_BYTES or param.dtype != groups[-1][0].dtype:
                groups.append([])
                filled = 0
            groups[-1].append(param)
            filled += param.nbytes

        def wire(dtype: torch.dtype) -> torch.dtype | None:
            return torch.float16 if half else torch.float32 if dtype == torch.bfloat16 else None

        last = self.params[0]
        exact = not half and last.dtype in (torch.float32, torch.float64)  # 16 bits cannot hold a count
        carried = groups.pop() if exact else []
        self.buckets = [_Bucket(group, group[0], 0, wire(group[0].dtype)) for group in groups]
        self.buckets.append(_Bucket(carried, last if exact else last.float(), len(self.params) + 1, None))
        self._hooks = [
            param.register_post_accumulate_grad_hook(partial(self._arrived, bucket))
            for bucket in self.buckets[:-1]
            for param in bucket.params
        ]
        self._waits: list[Callable[[], Any]] = []
        self._armed = False

    def arm(self) -> None:
        """Say that the coming backward pass is this step's last."""
        self._armed = True
        self.cluster.backward_sums = 0
        for bucket in self.buckets:
            bucket.awaited = len(bucket.params)

    @torch.no_grad()
    def _arrived(self, bucket: _Bucket, param: Tensor) -> None:
        if not self._armed:
            return
        bucket.awaited -= 1
        if bucket.awaited < 0:
            raise ConfigError(
                "A parameter got two gradients in one backward pass. Checkpoint with use_reentrant=False."
            )
        if self.cluster.backward_sums < self.cluster.forward_sums:
            return
        # Buckets leave in one order on every rank, whatever order their gradients come in.
        while (ready := self.buckets[len(self._waits)]) is not self.buckets[-1] and not ready.awaited:
            self._waits.append(ready.send(self.cluster))

    @torch.no_grad()
    def finish(self, count: float | Tensor) -> Tensor:
        """Leave the summed gradients in the parameters, and return the sum of `count`."""
        self._armed = False
        self.cluster.forward_sums = 0
        tail = self.buckets[-1].spare
        idle = [i for i, param in enumerate(self.params, 1) if param.grad is None]
        tail.fill_(1)
        tail[0].fill_(count.squeeze() if isinstance(count, Tensor) else count)  # assigning would wait for a GPU
        if idle:
            tail[idle] = 0
        self._waits += [bucket.send(self.cluster) for bucket in self.buckets[len(self._waits) :]]
        for wait in self._waits:
            wait()
        self._waits.clear()
        for bucket in self.buckets:
            for param, slot in zip(bucket.params, bucket.slots, strict=True):
                param.grad = slot
        if idle:  # the only case that reads from the device
            for i, users in zip(idle, tail[idle].tolist(), strict=True):
                if not users:
                    self.params[i - 1].grad = None
        return tail[0]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

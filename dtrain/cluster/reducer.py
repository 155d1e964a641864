"""Sums gradients over the ranks, bucket by bucket while the backward pass goes on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError

BUCKET_BYTES = 16 << 20
_FIRST_FLAG = 2  # in the last bucket's extra elements, after the count and the loss


class _Bucket:
    """A flat buffer with a slot for each parameter's gradient, in that parameter's layout.

    The buffer has the dtype and device of `like`, and ends in `extra` further elements. It is all-reduced in
    `comm_dtype`, if that is given.
    """

    def __init__(self, params: list[Tensor], like: Tensor, extra: int, comm_dtype: torch.dtype | None) -> None:
        self.params = params
        self.comm_dtype = comm_dtype
        sizes = [param.numel() for param in params]
        self.flat = like.new_zeros(sum(sizes) + extra)
        *parts, self.extra = self.flat.split([*sizes, extra])
        self.slots = [
            part.as_strided(param.shape, torch.empty_like(param, device="meta").stride())
            for part, param in zip(parts, params, strict=True)
        ]
        self.pending = 0  # the gradients that this backward pass has yet to give

    def send(self, cluster: Cluster) -> Callable[[], Any]:
        """Copy the gradients in and start the all-reduce. Returns a function that waits until `flat` has the sum."""
        for param, slot in zip(self.params, self.slots, strict=True):
            if param.grad is None:
                slot.zero_()
            else:
                slot.copy_(param.grad.to_dense() if param.grad.is_sparse else param.grad)
        if self.comm_dtype is None:
            return cluster.start_all_reduce(self.flat)
        cast = self.flat.to(self.comm_dtype)
        wait = cluster.start_all_reduce(cast)

        def wait_and_copy_back() -> None:
            wait()
            self.flat.copy_(cast)

        return wait_and_copy_back


def _group_by_bucket(params: list[Tensor]) -> list[list[Tensor]]:
    """Divide the parameters into groups of one dtype and about BUCKET_BYTES, the last parameter first."""
    groups: list[list[Tensor]] = []
    group_bytes = 0
    for param in reversed(params):  # roughly the order in which gradients appear
        if not groups or group_bytes >= BUCKET_BYTES or param.dtype != groups[-1][0].dtype:
            groups.append([])
            group_bytes = 0
        groups[-1].append(param)
        group_bytes += param.nbytes
    return groups


def _comm_dtype(dtype: torch.dtype, fp16_allreduce: bool) -> torch.dtype | None:
    """The dtype in which gradients of `dtype` are all-reduced, or None if they are sent as they are."""
    if fp16_allreduce:
        return torch.float16
    return torch.float32 if dtype == torch.bfloat16 else None


def _make_buckets(params: list[Tensor], fp16_allreduce: bool) -> list[_Bucket]:
    """The buckets in the order of sending. The last also has the count, the loss, and a flag for each parameter."""
    groups = _group_by_bucket(params)
    like = params[0]
    # 16 bits cannot hold a count, so with those the last bucket has no gradients.
    if fp16_allreduce or like.dtype not in (torch.float32, torch.float64):
        last_group = []
        like = like.float()
    else:
        last_group = groups.pop()
    buckets = [_Bucket(group, group[0], 0, _comm_dtype(group[0].dtype, fp16_allreduce)) for group in groups]
    return [*buckets, _Bucket(last_group, like, _FIRST_FLAG + len(params), None)]


class Reducer:
    """All-reduces the gradients of one optimizer's parameters.

    The last bucket also carries each rank's count and loss, and which parameters got a gradient. So a step makes no
    other collective, a rank with no samples takes part with zeros, and a parameter that no rank used keeps no gradient.

    When a bucket is full depends on which parameters a rank has used. So that all ranks make their collective calls in
    one order, none is sent until the backward pass has passed every all-reduce that the step made, such as BatchNorm's.
    """

    def __init__(self, cluster: Cluster, params: Sequence[Tensor], half: bool) -> None:
        """With `half`, the gradients are sent as float16."""
        self.cluster = cluster
        self.params = list(params)
        self.buckets = _make_buckets(self.params, half)
        self._hooks = [
            param.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket))
            for bucket in self.buckets[:-1]
            for param in bucket.params
        ]
        self._waits: list[Callable[[], Any]] = []  # one for each bucket that has been sent
        self._in_last_backward = False

    def prepare_for_backward(self) -> None:
        """Declare that the coming backward pass is this step's last, so that buckets are sent as they fill."""
        self._in_last_backward = True
        self.cluster.backward_all_reduces = 0
        for bucket in self.buckets:
            bucket.pending = len(bucket.params)

    @torch.no_grad()
    def _on_gradient(self, bucket: _Bucket, param: Tensor) -> None:
        """Count a gradient of this bucket, and send the buckets that are ready."""
        if not self._in_last_backward:
            return
        bucket.pending -= 1
        if bucket.pending < 0:
            raise ConfigError(
                "A parameter got two gradients in one backward pass. Checkpoint with use_reentrant=False."
            )
        if self.cluster.backward_all_reduces < self.cluster.forward_all_reduces:
            return
        # Buckets are sent in one order on every rank, whatever order their gradients come in. `finish` sends the last.
        next_bucket = self.buckets[len(self._waits)]
        while next_bucket is not self.buckets[-1] and not next_bucket.pending:
            self._waits.append(next_bucket.send(self.cluster))
            next_bucket = self.buckets[len(self._waits)]

    @torch.no_grad()
    def finish(self, count: float | Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Leave the summed gradients in the parameters, and return the sums of `count` and `loss`."""
        self._in_last_backward = False
        self.cluster.forward_all_reduces = 0
        extra = self.buckets[-1].extra
        unused = [i for i, param in enumerate(self.params, _FIRST_FLAG) if param.grad is None]
        extra.fill_(1)
        extra[0].fill_(count.squeeze() if isinstance(count, Tensor) else count)  # assigning would wait for a GPU
        extra[1].fill_(loss)
        if unused:
            extra[unused] = 0

        self._waits += [bucket.send(self.cluster) for bucket in self.buckets[len(self._waits) :]]
        for wait in self._waits:
            wait()
        self._waits.clear()

        for bucket in self.buckets:
            for param, slot in zip(bucket.params, bucket.slots, strict=True):
                param.grad = slot
        if unused:  # the only case that reads from the device
            for i, ranks_with_gradient in zip(unused, extra[unused].tolist(), strict=True):
                if not ranks_with_gradient:
                    self.params[i - _FIRST_FLAG].grad = None
        return extra[0], extra[1]

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        for hook in self._hooks:
            hook.remove()

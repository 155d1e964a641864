"""Sums gradients over the ranks, bucket by bucket while the backward pass goes on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError

BUCKET_BYTES = 16 << 20
POSTPONED_STEPS = 16  # a bucket is sent after the backward pass for so long, once a parameter of it has gone unused
MAX_CASTS = 2  # buckets that are under way at once as a copy in another dtype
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
        self.postponed_steps = 0  # the steps to come in which no other bucket waits for this one

    def send(self, cluster: Cluster) -> Callable[[], Any]:
        """Move the gradients in and start the all-reduce. Returns a function that waits until `flat` has the sum."""
        for param, slot in zip(self.params, self.slots, strict=True):
            if param.grad is None:
                slot.zero_()
            else:
                slot.copy_(param.grad.to_dense() if param.grad.is_sparse else param.grad)
                param.grad = slot  # which frees the first copy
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

    A bucket with a parameter that no rank uses never fills, so it is postponed: the others go ahead of it. Meanwhile
    the flags are summed on the host, where reading them does not wait for the device. The buckets keep their
    contents, so the sums have the same bits in any order.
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
        self._order = self.buckets  # of sending, the same on every rank
        self._early_count = len(self.buckets) - 1  # so many of the first may be sent during the backward pass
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
        # Buckets are sent in one order on every rank, whatever order their gradients come in. `finish` sends the rest.
        while len(self._waits) < self._early_count and not self._order[len(self._waits)].pending:
            self._send_next()

    def _send_next(self) -> None:
        """Send a bucket. An earlier one's copy in another dtype is waited for and freed first, to bound the memory."""
        number = len(self._waits)
        earlier = number - MAX_CASTS
        if earlier >= 0 and self._order[earlier].comm_dtype:
            self._waits[earlier]()
            self._waits[earlier] = lambda: None
        self._waits.append(self._order[number].send(self.cluster))

    @torch.no_grad()
    def finish(self, count: float | Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Leave the summed gradients in the parameters, and return the sums of `count` and `loss`."""
        self._in_last_backward = False
        self.cluster.forward_all_reduces = 0
        extra = self.buckets[-1].extra
        extra.fill_(1)
        extra[0].fill_(count.squeeze() if isinstance(count, Tensor) else count)  # assigning would wait for a GPU
        extra[1].fill_(loss)
        expects_unused = any(bucket.postponed_steps for bucket in self.buckets)
        flags = torch.ones(len(self.params), device="cpu") if expects_unused else extra[_FIRST_FLAG:]
        unused_here = [index for index, param in enumerate(self.params) if param.grad is None]
        if unused_here:
            flags[unused_here] = 0

        while len(self._waits) < len(self._order):
            self._send_next()
        if expects_unused:
            self._waits.append(self.cluster.start_all_reduce(flags))
        for wait in self._waits:
            wait()
        self._waits.clear()

        users = flags[unused_here].tolist() if unused_here else []
        unused = {self.params[index] for index, ranks in zip(unused_here, users, strict=True) if not ranks}
        for bucket in self.buckets:
            for param, slot in zip(bucket.params, bucket.slots, strict=True):
                param.grad = slot
        for param in unused:
            param.grad = None
        if unused or expects_unused:
            self._reorder(unused)
        return extra[0], extra[1]

    def _reorder(self, unused: set[Tensor]) -> None:
        """Set the order of the next step's buckets. `unused` are the parameters that no rank has used in this one."""
        for bucket in self.buckets:
            has_unused = not unused.isdisjoint(bucket.params)
            bucket.postponed_steps = POSTPONED_STEPS if has_unused else max(0, bucket.postponed_steps - 1)
        *others, last = self.buckets
        early = [bucket for bucket in others if not bucket.postponed_steps]
        self._order = [*early, *(bucket for bucket in others if bucket.postponed_steps), last]
        self._early_count = len(early)

    def close(self) -> None:
        """Remove the hooks from the parameters."""
        for hook in self._hooks:
            hook.remove()

"""What the reducer sends, and when, if some parameters get no gradient."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from dtrain.cluster import reducer
from dtrain.cluster.local import Cluster

pytestmark = pytest.mark.quick


class Recording(Cluster):
    def __init__(self):
        self.sent = []

    def start_all_reduce(self, tensor):
        self.sent.append(tensor)
        return lambda: None


class Reads(TorchFunctionMode):
    """Counts the reads of float64 tensors, which here are those that lie with the model."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "item", "__bool__") and args[0].dtype == torch.float64:
            self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.fixture
def take_step(monkeypatch):
    """A step through some of five layers. Returns the buckets sent during backward, the reads, and all collectives."""
    monkeypatch.setattr(reducer, "BUCKET_BYTES", 1)
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(5))).double()
    cluster = Recording()
    exchange = reducer.Reducer(cluster, list(model.parameters()), False)

    def take_step(depth):
        cluster.sent.clear()
        model.zero_grad()
        loss = model[:depth](torch.ones(3).double()).sum()
        expected = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True, allow_unused=True)
        exchange.prepare_for_backward()
        loss.backward()
        early = len(cluster.sent)
        with Reads() as reads:
            exchange.finish(1, loss.detach())
        for param, gradient in zip(model.parameters(), expected, strict=True):
            assert param.grad is None if gradient is None else param.grad.equal(gradient)
        return early, reads.count, len(cluster.sent)

    return take_step


def test_an_unused_head_holds_up_only_its_own_bucket_and_the_device_is_read_once(take_step):
    assert [take_step(4) for _ in range(40)] == [(0, 1, 5)] + [(3, 0, 6)] * 39


def test_a_head_that_is_used_every_other_step_is_treated_alike(take_step):
    assert [take_step(4 + step % 2) for step in range(40)][1:] == [(3, 0, 6)] * 39


def test_once_all_is_used_again_every_bucket_leaves_early(take_step):
    take_step(4)
    assert [take_step(5) for _ in range(reducer.POSTPONED_STEPS + 1)][-1] == (4, 0, 5)

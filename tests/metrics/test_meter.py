"""The meter leaves its sums on the device."""

import pytest
import torch
from support.device_crossings import Crossings

from dtrain.metrics import named

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", ["top1", "top5", "cross_entropy", "f1", "mae"])
def test_nor_does_a_metric(name):
    output, metric = torch.empty(4, 9, device="meta"), named.by_name(name, lambda scores: scores.argmax(1), -100)
    with Crossings() as crossings:
        assert metric.sums(output, output).is_meta
    assert not crossings.seen

"""Off the CPU, a label out of range is made harmless in the step, and found when the labels are read."""

import pytest
import torch
from torch import nn

import dtrain as dt
from dtrain.metrics import criteria
from dtrain.metrics.meter import Meter

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("ignored", [-100, -1, 1, 255])
def test_good_labels_stay_and_the_others_come_into_range(ignored):
    good, bad = torch.tensor([0, 1, 2, ignored]), torch.tensor([-1000, -2, 3, 254, 256])
    assert torch.equal(criteria._in_range(good, ignored, 3), good)
    assert set(criteria._in_range(bad, ignored, 3).tolist()) <= set(good.tolist())


@pytest.mark.parametrize("label", [3, -1])
@pytest.mark.parametrize(("weight", "shape"), [(None, [4]), (None, [2, 2]), (torch.ones(3), [4])])
def test_the_meter_names_the_label_each_time_it_is_drained(label, weight, shape):
    criterion, output, meter = nn.CrossEntropyLoss(weight), torch.zeros(shape[0], 3, *shape[1:]), Meter({})

    def add(*labels):
        meter.add(
            dt.Step(torch.ones(()), criteria.prepare_labels(criterion, output, torch.tensor(labels).view(shape))[1]), 4
        )
        meter.steps += 1

    add(0, 2, -100, 1)
    assert meter.drain()[0].sums["loss"].tolist() == [3, 3]
    add(0, 2, -100, label)
    for _ in range(2):  # so that no rescue saves the steps that it has spoilt
        with pytest.raises(dt.ConfigError, match=f"Target {label} is out of bounds. With 3 outputs, labels go from 0"):
            meter.drain()


@pytest.mark.parametrize("weight", [None, torch.ones(3, device="meta")])
def test_a_step_reads_no_label(weight):
    output, target = torch.empty(4, 3, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    safe, count = criteria.prepare_labels(nn.CrossEntropyLoss(weight), output, target)
    assert safe is not target
    assert count.counted().is_meta

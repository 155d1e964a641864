"""Each of a step's metrics is weighted by what it is a mean over."""

import pytest
import torch
from support.estimators import Tokens, points

import dtrain as dt
from dtrain.metrics.meter import Meter, MetricSums

pytestmark = pytest.mark.quick


def means(x, y):
    counted, first = x[:, :4] > 0.3, y == 0
    return {
        "by_token": x[:, :4][counted].mean(),
        "by_sample": (x[:, 5].mean(), len(x)),
        "by_class": (x[first, 5].mean(), first.sum()),  # in some passes, a mean of nothing
    }


def whole(x, y):
    return {name: float(value[0] if isinstance(value, tuple) else value) for name, value in means(x, y).items()}


class Counting(Tokens):
    def build_data(self):
        return dt.data.Data(points(53, 0, torch.float64), points(21, 1, torch.float64))

    def step(self, batch):
        step = super().step(batch)
        return dt.Step(step.loss, step.count, means(*batch))

    valid_step = step


@pytest.mark.parametrize("accumulate", [1, 5])
def test_they_are_those_of_the_whole_set_however_it_is_divided(accumulate):
    (row,) = dt.train(Counting, accumulate=accumulate, max_ep=1, lr_initial=0.001).history
    for split, data in (("train", points(53, 0, torch.float64)), ("valid", points(21, 1, torch.float64))):
        expected = whole(*data)
        assert {name: row[split][name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_tallies_of_ranks_add_up():
    tallies = []
    for tokens, matched in ((1, 1.0), (9, 0.0)):
        meter = Meter({})
        meter.add(dt.Step(torch.tensor(matched), tokens, {"match": (matched, 1)}), samples=1)
        meter.steps += 1
        tallies.append(meter.drain()[0])
    assert MetricSums.merge(tallies).values({}) == {"loss": 0.1, "match": 0.5}


@pytest.mark.parametrize("count", [-1, "all", torch.ones(2)])
def test_a_count_that_makes_no_sense_is_refused_by_its_metrics_name(count):
    meter = Meter({})
    meter.add(dt.Step(metrics={"match": (0.5, count)}), samples=1)
    with pytest.raises(dt.ConfigError, match="count for match"):
        meter.drain()

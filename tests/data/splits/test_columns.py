"""An edit to the arrays that a split was given reaches the next epoch, and no epoch that is under way."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import dtrain as dt
from dtrain.data.probe_batches import ProbeBatches
from dtrain.data.splits import columns, memory

pytestmark = pytest.mark.quick


def through_data(labels):
    labels.data += 100


def through_numpy(labels):
    np.asarray(labels)[...] += 100


def of_a_list(labels):
    labels[:] = [label + 100 for label in labels]


X = torch.zeros(40, 2)
SOURCES = {
    ".data": (lambda: torch.arange(40), lambda y: (X, y), through_data),
    ".numpy()": (lambda: torch.arange(40), lambda y: (X, y), through_numpy),
    "float64": (lambda: np.arange(40.0), lambda y: (X, y), through_numpy),
    "with gaps": (lambda: np.arange(40).repeat(2)[::2], lambda y: (X, y), through_numpy),
    "list": (lambda: list(range(40)), lambda y: (X, y), of_a_list),
    "Subset": (lambda: torch.arange(50), lambda y: Subset(TensorDataset(torch.zeros(50), y), range(40)), through_data),
}
OPTIONS = pytest.mark.parametrize("options", [{}, {"transform": torch.sin}], ids=["whole", "transformed"])


def made(name, options):
    make, wrap, edit = SOURCES[name]
    labels = make()
    return dt.data.Data(wrap(labels), batch_size=10, **options).train, lambda: edit(labels)


def labels_of(steps):
    return [label for step in steps for label in step.passes[0][0][1].tolist()]


@OPTIONS
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_an_edit_reaches_the_next_epoch(name, large, options, monkeypatch):
    if large:
        monkeypatch.setattr(columns, "MAX_COPIED_BYTES", 0)
    split, edit = made(name, options)
    assert sorted(labels_of(split.read(0))) == list(range(40))
    edit()
    assert sorted(labels_of(split.read(1))) == list(range(100, 140))


@OPTIONS
@pytest.mark.parametrize("name", SOURCES)
def test_an_epoch_goes_on_with_what_it_began_with_also_after_a_resume_or_a_rollback(name, options):
    split, edit = made(name, options)
    steps = split.read(0)
    first = labels_of(islice(steps, 2))
    assert split.state_dict() == {}
    edit()
    assert next(iter(split))[1].min() >= 100
    state = split.state_dict()
    rest = labels_of(steps)
    assert sorted(first + rest) == list(range(40))
    resumed, edit_again = made(name, options)
    edit_again()
    for one in (resumed, split):
        one.load_state_dict(state)
        assert labels_of(one.read(0, 20)) == rest
        assert min(labels_of(one.read(1))) == 100


@pytest.mark.parametrize(
    "augment", [(), lambda batch, draws: (batch[0], batch[1].add_(1000))], ids=["plain", "in place"]
)
def test_an_edit_to_an_array_that_is_too_large_to_copy_resumes_exactly(augment, monkeypatch):
    monkeypatch.setattr(columns, "MAX_COPIED_BYTES", 0)
    monkeypatch.setattr(memory, "MAX_BLOCK_STEPS", 3)
    split, edit = made(".numpy()", {"augment": augment})
    steps = split.read(0)
    next(steps)
    assert split.state_dict() == {}
    edit()
    state = split.state_dict()
    resumed, edit_again = made(".numpy()", {"augment": augment})
    edit_again()
    resumed.load_state_dict(state)
    assert labels_of(resumed.read(0, 10)) == labels_of(steps)


@OPTIONS
def test_chosen_samples_of_arrays_are_read_beside_the_epoch(options):
    split, _ = made("float64", options)
    rows = (samples := ProbeBatches(split)).read(0)
    assert samples.make_pass(rows[:3], 0)[1].tolist() == rows[:3].tolist()

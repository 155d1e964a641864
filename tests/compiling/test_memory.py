"""A compiled step that runs out of memory leaves no trace, not even half an update."""

import pytest
import torch
from support.estimators import Plain
from support.memory import Cramped, divisions, rollbacks, run_out
from support.run_folders import assert_same, checkpoints

import dtrain as dt
from dtrain.compiling.graph_runner import GraphRunner

SETTINGS = {"compile": True, "samples": 64, "batch_size": 16, "max_ep": 3, "optim": "adam", "average": "ema"}


@pytest.fixture
def full_from(counts, monkeypatch):
    """Has the graph with the update run out of memory, from its nth call on and after it has changed a weight."""
    run_update = GraphRunner.run_update

    def arrange(call):
        def run_or_fail(self, graph, arguments, update):
            if len(counts.calls) + 1 < call:
                return run_update(self, graph, arguments, update)
            with torch.no_grad():
                update.tensors[0].add_(1)
            return run_out()

        monkeypatch.setattr(GraphRunner, "run_update", run_or_fail)

    return arrange


def test_half_an_update_is_taken_back_and_the_run_goes_on_in_more_passes(counts, full_from):
    told = dt.train(Plain, **SETTINGS, schedule=[["4 steps", "set", "accumulate", 2]])
    calls = counts.calls.copy()
    counts.calls.clear()
    full_from(4)
    run = dt.train(Plain, **SETTINGS)
    assert divisions(run)[-1] == ("divide", 4, 2) and rollbacks(run)
    assert_same(run, told)
    assert counts.calls == calls


@pytest.mark.cpu
def test_half_an_update_is_not_saved_where_there_is_no_way_back(full_from):
    full_from(2)
    with pytest.raises(torch.OutOfMemoryError, match="Set accumulate = 2 or more"):
        dt.train(Plain, **SETTINGS, model_dir="run")
    assert not checkpoints("run")


def test_failed_attempts_have_no_say_in_which_passes_are_compiled(counts):
    """The run that a replay makes has not met them."""
    with dt.ctx(**SETTINGS | {"optim": "rmsprop"}, full_at=5):
        told = dt.train(Cramped, room=99, schedule=[["5 steps", "set", "accumulate", 4]])
        calls = counts.calls.copy()
        counts.calls.clear()
        run = dt.train(Cramped)
    assert divisions(run) == [("divide", 5, 4)]
    assert counts.calls == calls
    assert_same(run, told)

"""A compiled step that runs out of memory leaves no trace, not even half an update."""

from support.estimators import Plain
from support.memory import Cramped, divisions, rollbacks, run_out
from support.run_folders import assert_same

import dtrain as dt
from dtrain.compiling.graph_runner import GraphRunner

SETTINGS = {"compile": True, "samples": 64, "batch_size": 16, "max_ep": 3, "optim": "adam", "average": "ema"}


def test_half_an_update_is_taken_back_and_the_run_goes_on_in_more_passes(counts, monkeypatch):
    run_update = GraphRunner.run_update

    def fail_in_step_5(self, graph, arguments, update):
        if len(counts.calls) < 3:
            return run_update(self, graph, arguments, update)
        update.tensors[0].detach().add_(1)
        return run_out()

    told = dt.train(Plain, **SETTINGS, schedule=[["4 steps", "set", "accumulate", 2]])
    calls = counts.calls.copy()
    counts.calls.clear()
    monkeypatch.setattr(GraphRunner, "run_update", fail_in_step_5)
    run = dt.train(Plain, **SETTINGS)
    assert divisions(run)[-1] == ("divide", 4, 2) and rollbacks(run)
    assert_same(run, told)
    assert counts.calls == calls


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

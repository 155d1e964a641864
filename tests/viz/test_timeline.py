import numpy as np
import pytest

from dtrain.summaries.summary import RunSummary
from dtrain.viz.runs import timeline as module
from dtrain.viz.runs.timeline import Timeline

pytestmark = pytest.mark.quick


def digest_of(*messages, digest=Timeline):
    filled = digest()
    filled.add([{"ts": 0} | message if isinstance(message, dict) else message for message in messages])
    return filled


def test_each_step_gets_its_own_loss():
    timeline = digest_of(
        {"t": "tb", "s": 3, "loss": 2, "losses": [1, 2, 3]},
        {"t": "tb", "s": 4, "loss": 4},
        {"t": "tb", "s": 6, "loss": "NaN", "losses": [5, "Infinity"]},
    )
    assert timeline.series["tb", "loss"].points.tolist() == [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, np.inf]]


def test_a_metric_may_come_and_go():
    timeline = digest_of({"t": "tb", "s": 1, "a": 1}, {"t": "tb", "s": 2, "b": 2}, {"t": "tb", "s": 3, "a": 3})
    assert timeline.series["tb", "a"].points.tolist() == [[1, 3], [1, 3]]
    assert timeline.names("tb") == ["a", "b"]


def test_odd_messages_do_not_cost_their_neighbours():
    odd = [3, {"t": []}, {"t": "future"}, {"t": "tb"}, {"t": "tb", "s": None}, {"t": "plan"}, {"t": "mon", "s": 1}]
    timeline = digest_of({"t": "tb", "s": 1, "loss": 1}, *odd, {"t": "tb", "s": 2, "loss": 2, "note": "text"})
    assert {key: series.points.tolist() for key, series in timeline.series.items()} == {
        ("tb", "loss"): [[1, 2], [1, 2]]
    }


def test_the_time_axis_leaves_out_pauses_and_downtime_and_runs_on_into_the_plan():
    timeline = digest_of(
        {"t": "start", "s": 0, "ts": 100},
        {"t": "tb", "s": 10, "ts": 101},
        {"t": "state", "state": "paused", "ts": 101},
        {"t": "state", "state": "running", "ts": 500},
        {"t": "tb", "s": 20, "ts": 501},
        {"t": "tb", "s": 30, "ts": 502},
        {"t": "start", "s": 20, "ts": 9000},
        {"t": "tb", "s": 30, "ts": 9001},
    )
    assert timeline.seconds_at([5, 20, 30, 100]).tolist() == [0.5, 2, 3, 10]
    assert timeline.steps_at([0.5, 10]).tolist() == [5, 100]


def test_a_rollback_abandons_later_bests_and_the_commands_that_it_names():
    summary = digest_of(
        {"t": "start", "s": 0, "best_metric": "top1"},
        {"t": "tm", "s": 10, "top1": 0.5, "best": True},
        {"t": "ack", "a": "scale", "ok": True, "s": 5, "n": 1},
        {"t": "ack", "a": "scale", "ok": True, "s": 15, "n": 2},
        {"t": "tm", "s": 20, "top1": 0.7, "best": True},
        {"t": "ack", "a": "rollback", "ok": True, "s": 10, "n": 3, "dropped": [2]},
        digest=RunSummary,
    )
    assert summary.score == 0.5 and [ack["n"] for ack in summary.changes] == [1]


def test_a_rewind_lets_a_run_return_to_a_branch_that_it_left():
    left = [{"t": "tb", "s": 2, "loss": 2}, {"t": "tb", "s": 3, "loss": 3}]
    timeline = digest_of(
        {"t": "tb", "s": 1, "loss": 1},
        *left,
        {"t": "ack", "a": "rollback", "ok": True, "s": 1},
        {"t": "tb", "s": 2, "loss": 9},
        {"t": "rewind", "s": 1},
        *left,
        {"t": "ack", "a": "rollback", "ok": True, "s": 3},
    )
    assert timeline.series["tb", "loss"].points.tolist() == [[1, 2, 3], [1, 2, 3]]


def test_a_command_holds_again_when_the_run_returns_to_its_branch():
    change = {"t": "ack", "a": "scale", "ok": True, "s": 15, "n": 1}
    summary = digest_of(
        change,
        {"t": "ack", "a": "rollback", "ok": True, "s": 10, "left": 20, "n": 2, "dropped": [1]},
        {"t": "rewind", "s": 10},
        {"t": "ack", "a": "rollback", "ok": True, "s": 20, "left": 30, "n": 3},
        change,
        digest=RunSummary,
    )
    assert [ack["n"] for ack in summary.changes] == [1] and [ack["n"] for ack in summary.acks] == [1, 2, 3]


def test_points_are_bounded_however_long_the_run(monkeypatch):
    monkeypatch.setattr(module, "MAX_POINTS", 5000)
    timeline = Timeline()
    for step in range(1000, 100_001, 1000):
        timeline.add([{"t": "tb", "ts": step, "s": step, "losses": [1] * 999 + [50 if step == 2000 else 1]}])
    steps, losses = timeline.series["tb", "loss"].points
    assert len(steps) <= 5000 and (steps[0], steps[losses.argmax()], steps[-1]) == (1, 2000, 100_000)


def test_monitors_leave_room_for_metrics():
    timeline = digest_of(
        {"t": "mon", "s": 1, "values": {f"grad/{i}": 1 for i in range(999)}}, {"t": "tm", "s": 1, "a": 1}
    )
    assert timeline.names("tm") == ["a"] and len(timeline.series) <= module.MAX_SERIES

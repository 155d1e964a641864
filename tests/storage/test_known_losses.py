"""Which of a journal's losses a run has to meet again when it goes on from a checkpoint."""

from pathlib import Path

import pytest
from support.commands import ctl
from support.estimators import Noisy
from support.hooks import by_hand, hooked, stop_at
from support.run_folders import events

import dtrain as dt
from dtrain.config.paths import run_path
from dtrain.link.journal import JOURNAL
from dtrain.link.messages import encode, step_losses
from dtrain.storage.known_losses import losses_after

pytestmark = pytest.mark.quick


def start(step, workers=1, parent=None, **settings):
    return encode("start", s=step, settings={"dropout": 0.1} | settings, workers=workers, parent=parent)


def trained(first, last, plus=0.0):
    """Each step's loss is its number, plus something."""
    return encode("tb", s=last, losses=[step + plus for step in range(first, last + 1)])


def command(action, step, ok=True, **fields):
    return encode("ack", a=action, s=step, ok=ok, **fields)


def rollback(step, parent, line):
    return command("rollback", step, parent=parent, line=line)


def run(*lines, name="run"):
    Path(name).mkdir(parents=True, exist_ok=True)
    Path(name, JOURNAL).write_bytes(b"".join(lines))
    return Path(name)


def test_attempts_from_one_checkpoint_add_up_and_the_first_counts():
    killed_twice = run(start(0), trained(1, 5), start(3), trained(4, 7, 0.5), start(3))
    assert losses_after(killed_twice, 3) == {4: 4, 5: 5, 6: 6.5, 7: 7.5}


def test_single_steps_steps_without_a_loss_and_infinite_ones():
    steps = encode("tb", s=1, loss=1.0), encode("tb", s=4, losses=[None, 3.0, "Infinity"])
    assert losses_after(run(start(0), *steps, start(0)), 0) == {1: 1, 3: 3, 4: float("inf")}
    assert losses_after(Path("nowhere"), 0) == {}


def test_only_the_branch_that_holds_the_checkpoint_counts():
    both = start(0), trained(1, 8), rollback(2, 0, 1), command("scale", 2), trained(3, 6, 0.5)
    assert losses_after(run(*both, start(5)), 5) == {6: 6.5}
    returned = encode("rewind", s=2, line=2), trained(3, 5), rollback(5, 0, 2)
    assert losses_after(run(*both, *returned), 5) == {6: 6, 7: 7, 8: 8}


@pytest.mark.parametrize(
    ("between", "last"),
    [
        (command("set", 4), 4),
        (command("skip", 4), 4),
        (command("set", 4, ok=False), 6),
        (command("save", 4), 6),
        (start(4, num_workers=2), 6),
        (start(4, dropout=0.5), 4),
        (start(4, workers=2), 4),
        (start(4, dropout=0.5) + trained(5, 5) + start(5), 4),
    ],
    ids=lambda value: "message" if isinstance(value, bytes) else None,  # which has the time in it
)
def test_they_end_where_the_losses_may_rightly_differ(between, last):
    folder = run(start(0), command("scale", 1), trained(1, 4), between, trained(5, 6), start(2))
    assert list(losses_after(folder, 2)) == list(range(3, last + 1))


def test_settings_that_hold_on_through_a_rollback_leave_nothing_to_compare():
    assert losses_after(run(start(0), trained(1, 4), start(4, dropout=0.5), rollback(2, 0, 1)), 2) == {}


def test_a_fork_has_its_parents_until_either_changes_something():
    run(start(0), trained(1, 6), rollback(1, 0, 1), trained(2, 9, 0.5), name="parent")
    parent = {"run": "parent", "line": 0, "step": 3}
    assert losses_after(run(start(3, parent=parent)), 3) == {4: 4, 5: 5, 6: 6}
    assert losses_after(run(start(3, parent=parent), command("scale", 4)), 3) == {4: 4}
    assert losses_after(run(start(3, parent=parent, dropout=0.5)), 3) == {}
    assert losses_after(run(start(5, parent=parent)), 5) == {}


def test_a_real_rollback_and_a_real_fork_meet_the_losses():
    def taken(folder):
        return {step: loss for tb in events(folder, "tb") for step, loss in step_losses(tb).items()}

    dt.train(hooked(Noisy, by_hand(15, "scale 0.5")), model_dir="run")
    first = {step: pytest.approx(taken("run")[step], rel=1e-5) for step in range(7, 16)}
    dt.train(hooked(Noisy, stop_at(7)), fork_from="run", fork_at="6 steps", model_dir="fork")
    assert losses_after(Path("fork"), 6) == first
    assert ctl("run", "rollback", 6) == 0
    assert losses_after(Path("run"), 6) == first
    dt.train(Noisy, model_dir="run")
    assert {step: taken("run")[step] for step in first} == first


def test_a_parent_in_object_storage_is_read_from_its_working_copy(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    url = "memory://bucket/parent"
    run(start(0), trained(1, 5), name=run_path(url))
    assert losses_after(run(start(3, parent={"run": url, "line": 0, "step": 5})), 3) == {4: 4, 5: 5}

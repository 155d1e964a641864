"""Commands for a run that is not live. They need neither its app nor torch."""

from contextlib import closing
from pathlib import Path
from time import time
from typing import Any

from dtrain.config.settings import LENGTH_SETTINGS
from dtrain.errors import ConfigError
from dtrain.link import journal
from dtrain.link.folders import status_of
from dtrain.link.messages import Command, Message
from dtrain.link.status import write_status
from dtrain.storage import history
from dtrain.storage.changes import USER, ChangeLog
from dtrain.storage.checkpoints import CHECKPOINTS, read_tree, size_of
from dtrain.storage.retention import describe_kept
from dtrain.storage.run_dir import RunDir, read_stored
from dtrain.storage.tree import FROZEN, Info, Move, Tree
from dtrain.utils.files import explain_write_errors


def listing(folder: Path) -> tuple[str, list[dict[str, Any]]]:
    """The metric that picks the best, and the checkpoints that are kept. The run may be live."""
    tree = read_tree(folder)
    _take_goal_from_status(tree, folder)
    stored = read_stored(folder)
    kept = describe_kept(tree, stored.values["keep"]) if stored else []
    return tree.metric, kept


def _take_goal_from_status(tree: Tree, folder: Path) -> None:
    """Give the tree the run's metric, which the tree.json of an earlier version may lack."""
    status = status_of(folder)
    if status.get("best_metric") and status.get("best_mode"):
        tree.metric = status["best_metric"]
        tree.sign = 1 if status["best_mode"] == "max" else -1


def shared_bytes(folder: Path) -> int:
    """The size of the frozen weights that the checkpoints have in common."""
    return size_of(folder / CHECKPOINTS / FROZEN)


def rollback(folder: Path, command: Command) -> Message:
    """Have the run's next start go on from a checkpoint, and return the ack. Raises ConfigError to refuse."""
    stored = read_stored(folder)
    if stored is None:
        raise ConfigError(f"{folder} is not a run folder.")
    with closing(RunDir(folder, stored.values["keep"])) as run_dir:
        changes = ChangeLog(folder)
        run_dir.finish_rollbacks(changes)
        tree = run_dir.checkpoints.tree
        _take_goal_from_status(tree, folder)
        latest = tree.latest()
        now = latest.step if latest else 0
        target = tree.rollback_target_for(command.val, now)  # type: ignore[arg-type]
        stored.check_not_before_fork(target.step)
        move = tree.plan(target, now)
        changes.record_rollback(command, USER, move)
        acks = [{"t": "ack", **ack} for ack in changes.take_acks()]
        run_dir.append([*history.branch_return_messages(folder, move), *acks], sync=True)

        settings = _settings_of_branch(folder, move) | changes.restart_settings()
        for pin in tree.pins_along():
            if tree.pinned(pin) is target:
                settings |= pin.was
        run_dir.revert_settings(settings, move)
        run_dir.checkpoints.switch(move.parent, move.step)
        run_dir.checkpoints.update_top_level_files(assemble=True)
        _publish_stop(run_dir, target)
    return acks[0]


def _settings_of_branch(folder: Path, move: Move) -> dict[str, Any]:
    """For a return to a branch, the settings that the rollback which left it had taken back."""
    if move.common == move.step:
        return {}
    reverts = [revert for revert in journal.read(folder, "settings") if revert["line"] == move.parent + 1]
    return {key: old for revert in reverts for key, (old, _) in revert["changed"].items()}


def _finish_at(folder: Path, tree: Tree, target: Info) -> Message | None:
    """The `state` message by which the run finished at a checkpoint, unless a later start has moved its limits."""
    finish = None
    line = 0
    for message in journal.read(folder, ("start", "ack", "state")):
        line = message.get("line", line)
        if message["t"] == "start" and message.get("changed", {}).keys() & {*LENGTH_SETTINGS, "patience"}:
            finish = None
        elif message.get("state") == "finished" and tree.at(line, message["s"]) is target:
            finish = message
    return finish


def _publish_stop(run_dir: RunDir, target: Info) -> None:
    """Say in the journal and in status.json that the run is stopped at a checkpoint, or finished there as before."""
    state = {"state": "stopped", "reason": "rollback"}
    if finish := _finish_at(run_dir.path, run_dir.checkpoints.tree, target):
        state = {"state": "finished", "reason": finish["reason"]}
    saved = {"t": "save", "s": target.step, **run_dir.describe_checkpoints()}
    run_dir.append([saved, {"t": "state", "s": target.step, **state}])
    best = run_dir.checkpoints.tree.best()
    status = {
        "step": target.step,
        "epoch": target.epoch,
        "valid": target.valid,
        "lr": None,
        "eta": None,
        "best": best.valid if best else {},
        "best_step": target.best_step,
        "ts": round(time(), 3),
    }
    with explain_write_errors(run_dir.shown):
        write_status(run_dir.shown, status_of(run_dir.shown) | status | state)

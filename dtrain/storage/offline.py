"""Commands for a run that is not live. They need neither its app nor torch."""

from contextlib import closing
from pathlib import Path
from time import time
from typing import Any

from dtrain.errors import ConfigError
from dtrain.link.folders import status_of
from dtrain.link.messages import Command, Message
from dtrain.link.status import write_status
from dtrain.storage import history
from dtrain.storage.changes import USER, ChangeLog
from dtrain.storage.checkpoints import CHECKPOINTS, read_tree, size_of
from dtrain.storage.retention import describe_kept
from dtrain.storage.run_dir import RunDir, read_stored
from dtrain.storage.tree import FROZEN, Info
from dtrain.utils.files import explain_write_errors


def listing(folder: Path) -> tuple[str, list[dict[str, Any]]]:
    """The metric that picks the best, and the checkpoints that are kept. The run may be live."""
    tree = read_tree(folder)
    stored = read_stored(folder)
    kept = describe_kept(tree, stored.values["keep"]) if stored else []
    return tree.metric, kept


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
        latest = tree.latest()
        now = latest.step if latest else 0
        target = tree.rollback_target_for(command.val, now)  # type: ignore[arg-type]
        stored.check_not_before_fork(target.step)
        move = tree.plan(target, now)
        changes.record_rollback(command, USER, move)
        acks = [{"t": "ack", **ack} for ack in changes.take_acks()]
        run_dir.append([*history.branch_return_messages(folder, move), *acks], sync=True)

        settings = changes.restart_settings()
        for pin in tree.pins_along():
            if tree.pinned(pin) is target:
                settings |= pin.was
        run_dir.revert_settings(settings)
        run_dir.checkpoints.switch(move.parent, move.step)
        run_dir.checkpoints.update_top_level_files(assemble=True)
        _publish_stop(run_dir, target)
    return acks[0]


def _publish_stop(run_dir: RunDir, target: Info) -> None:
    """Say in the journal and in status.json that the run is stopped at a checkpoint."""
    state = {"state": "stopped", "reason": "rollback"}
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

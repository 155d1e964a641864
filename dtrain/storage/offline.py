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
from dtrain.storage.run_dir import RunDir, read_stored
from dtrain.storage.tree import FROZEN
from dtrain.utils.files import writing


def listing(folder: Path) -> tuple[str, list[dict[str, Any]]]:
    """The metric that picks the best, and the checkpoints that are kept. The run may be live."""
    tree, stored = read_tree(folder), read_stored(folder)
    return tree.metric, tree.listing(stored.values["keep"]) if stored else []


def shared_bytes(folder: Path) -> int:
    """Of the frozen weights that the checkpoints have in common."""
    return size_of(folder / CHECKPOINTS / FROZEN)


def rollback(folder: Path, command: Command) -> Message:
    """Have the run's next start go on from a checkpoint, and return the ack. Raises ConfigError to refuse."""
    if (stored := read_stored(folder)) is None:
        raise ConfigError(f"{folder} is not a run folder.")
    with closing(RunDir(folder, stored.values["keep"])) as run_dir:
        changes, checkpoints, tree = ChangeLog(folder), run_dir.checkpoints, run_dir.checkpoints.tree
        run_dir.finish_rollbacks(changes)
        now = latest.step if (latest := tree.latest()) else 0
        target = tree.target(command.val, now)  # type: ignore[arg-type]
        stored.refuse_before_fork(target.step)
        changes.record_rollback(command, USER, move := tree.plan(target, now))
        acks = [{"t": "ack", **ack} for ack in changes.take_acks()]
        run_dir.append([*history.of_branch(folder, move), *acks], sync=True)
        pins = (pin for pin in tree.pins_along() if tree.pinned(pin) is target)
        run_dir.take_back(changes.restart_settings() | {key: was for pin in pins for key, was in pin.was.items()})
        checkpoints.switch(move.parent, move.step)
        checkpoints.publish(at_rest=True)
        state = {"state": "stopped", "reason": "rollback"}
        run_dir.append([{"t": "save", "s": move.step, **run_dir.kept()}, {"t": "state", "s": move.step, **state}])
        best = tree.best()
        status = {"step": move.step, "epoch": target.epoch, "valid": target.valid, "lr": None, "eta": None}
        status |= {"best": best.valid if best else {}, "best_step": target.best_step, "ts": round(time(), 3)}
        with writing(folder):
            write_status(folder, status_of(folder) | status | state)
    return acks[0]

"""Starting a run's folder from another's: which step, which settings, and the copying. The parent is only read."""

import re
import shutil
from pathlib import Path
from typing import Any

from dtrain.config.settings import INCIDENTAL, LENGTHS
from dtrain.config.spec import Fork, StoredSettings
from dtrain.curves import Extent, Length
from dtrain.errors import ConfigError
from dtrain.link.folders import status_of
from dtrain.link.journal import JOURNAL
from dtrain.link.messages import Message, step_losses
from dtrain.storage import history
from dtrain.storage.changes import REPLAY, RESTART, ChangeLog
from dtrain.storage.checkpoints import CHECKPOINTS, INFO, read_tree
from dtrain.storage.run_dir import RunDir, read_stored
from dtrain.storage.tree import FROZEN, Info, Tree, frozen_name
from dtrain.summaries.summary import finite
from dtrain.utils.files import atomic, replace_file, writing

_TRIES = 5  # a live parent may prune a checkpoint while it is being copied
_OWN = ("name", "tag", "replay", "fork_from", "fork_at", "port", "dashboard", "time_limit")  # not inherited


def plan(parent: Path, at: str, place: tuple[int, int] | None = None) -> StoredSettings:
    """The parent's settings at the step that `at` means, but with its latest length, as those of a fork."""
    if (stored := read_stored(parent)) is None:
        raise ConfigError(f"fork_from = {parent}: that is not a run folder.")
    try:
        line, step = place or _place(parent, read_tree(parent), at)
        if stored.fork and step < stored.fork.step and read_stored(Path(stored.fork.run)):
            return plan(Path(stored.fork.run), at, (stored.fork.line, step))
        stored.refuse_before_fork(step)
    except ConfigError as error:
        raise ConfigError(f"fork_at = {at}: {error}.") from None
    # A restart may have changed settings that are not steered, so the way to the step has a leg for each start.
    starts = [start for start in history.surviving(parent, ("start",), line) if start["s"] < max(step, 1)]
    latest = {key: value for key, value in stored.values.items() if key not in _OWN}
    kept = {key: value for key, value in latest.items() if key in (*INCIDENTAL, *LENGTHS, *stored.paths)}
    changes = ChangeLog(parent)  # a rollback may have undone what a start was given
    restarts = {c.command.key or "": c.command.val for c in changes.of_line(line, step) if c.by == RESTART}
    kept |= {key: value for key, value in (changes.originals | restarts).items() if key not in LENGTHS}
    values = [{key: value for key, value in start["settings"].items() if key in latest} | kept for start in starts]
    legs = list(zip([*(start["s"] for start in starts[1:]), step], values or [latest], strict=True))
    loss = next((step_losses(tb).get(step) for tb in history.surviving(parent, ("tb",), line) if tb["s"] >= step), None)
    fork = Fork(run=str(parent.absolute()), line=line, step=step, loss=finite(loss), legs=legs)
    per_epoch = stored.steps_per_epoch or (starts[-1]["steps_per_epoch"] if starts else None)
    return stored.model_copy(update={"values": legs[-1][1], "fork": fork, "steps_per_epoch": per_epoch})


def _place(parent: Path, tree: Tree, at: str) -> tuple[int, int]:
    """A line and a step."""
    if not (latest := tree.latest()) and at in ("best", "latest"):
        raise ConfigError(f"{parent} has no checkpoint yet")
    if latest and at in ("best", "latest"):
        info = (at == "best" and tree.best()) or latest
        return info.line, info.step
    if re.fullmatch(r"\d+[a-z]", at):
        return (info := tree.find(at)).line, info.step
    start = next(reversed(history.surviving(parent, ("start",))), {})
    extent = Extent(start.get("steps_per_epoch"), start.get("total"), start.get("rebatched", ()))
    step = extent.step_at(Length.parse(at), "fork_at")
    reached = max(latest.step if latest else 0, status_of(parent).get("step", 0))
    if step <= reached:
        return tree.head, step
    if ahead := [line for line, end in tree.tips if end >= step]:
        return ahead[-1], step
    raise ConfigError(f"that is step {step:,}, and {parent} has come to step {reached:,}. A bare number is in epochs")


def copy_parent(run_dir: RunDir, fork: Fork) -> None:
    """Give a new folder the last checkpoint up to the fork's step, the best before it, and the history and changes."""
    parent, root = Path(fork.run), run_dir.path / CHECKPOINTS
    with writing(run_dir.path):
        for earlier in root.glob("step-*"):  # of a fork into this folder that never began
            shutil.rmtree(earlier)
        for left in reversed(range(_TRIES)):
            tree = read_tree(parent)
            base = next(reversed(tree.along(tree.route(fork.line, fork.step))), None)
            needed = [base, tree.before(base, base.best_step), tree.before(base, base.fallback_step)] if base else []
            try:
                for info in {info.name: info for info in needed if info}.values():
                    _copy(parent / CHECKPOINTS, root, info)
                break
            except (FileNotFoundError, shutil.Error):
                if not left:
                    raise
        replace_file(run_dir.path / JOURNAL, b"")
    measured = history.surviving(parent, history.MEASURED, fork.line)
    shared = [message for message in measured if base and message["s"] <= base.step]
    run_dir.append([*shared, *_inherited_changes(ChangeLog(parent), fork)], sync=True)


def _copy(source: Path, root: Path, info: Info) -> None:
    """As a checkpoint of line 0."""
    (root / FROZEN if info.frozen else root).mkdir(parents=True, exist_ok=True)
    for name in (Path(FROZEN, frozen_name(entry)) for entry in info.frozen):
        if not (root / name).exists():
            with atomic(root / name, sync=True) as draft:
                _copy_content(source / name, draft)
    own = info.model_copy(update={"line": 0, "letter": "a"})
    if not (root / own.name).exists():
        with atomic(root / own.name, sync=True) as draft:
            _copy_content(source / info.name, draft)
            (draft / INFO).write_text(own.model_dump_json())


def _copy_content(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, target)


def _inherited_changes(changes: ChangeLog, fork: Fork) -> list[Message]:
    """Those before the fork's step, and of the later ones only what extends the run."""
    acks: list[Any] = []
    lengths = [c for c in changes.surviving.values() if c.command.key in LENGTHS and c.by in (RESTART, REPLAY)]
    for change in {c.number: c for c in (*changes.of_line(fork.line, fork.step), *lengths)}.values():
        key = change.command.key
        was = {"was": changes.originals[key]} if key and change.by == RESTART and key in changes.originals else {}
        acks.append({"t": "ack", **change.to_ack(), **was})
    return acks

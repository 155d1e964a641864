"""Forking a run: choosing the step and the settings, and copying from the parent's folder, which is only read."""

import errno
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config.paths import address_of, run_path
from dtrain.config.settings import FORK_SETTINGS, LENGTH_SETTINGS, OPERATIONAL_SETTINGS
from dtrain.config.spec import Fork, StoredSettings
from dtrain.curves import Extent, Length
from dtrain.errors import ConfigError
from dtrain.link.folders import status_of
from dtrain.link.journal import JOURNAL
from dtrain.link.messages import Message, step_losses
from dtrain.remote.working_copy import fetch, stored_files
from dtrain.storage import history, remote_runs
from dtrain.storage.changes import REPLAY, RESTART, ChangeLog
from dtrain.storage.checkpoints import CHECKPOINTS, INFO, read_tree
from dtrain.storage.run_dir import RunDir, read_stored
from dtrain.storage.tree import FROZEN, Info, Tree, frozen_name
from dtrain.summaries.summary import finite_or_none
from dtrain.utils.files import atomic_write, explain_write_errors, is_whole, replace_file

_COPY_ATTEMPTS = 5  # a live parent may prune a checkpoint while it is being copied
_NOT_INHERITED = ("name", "tag", "replay", *FORK_SETTINGS, "port", "dashboard", "time_limit")


class ForkPoint(NamedTuple):
    """The place in the parent's checkpoint tree where a fork begins."""

    line: int
    step: int


def plan(parent: Path, at: str, point: ForkPoint | None = None) -> StoredSettings:
    """The stored settings of a new fork: the parent's at the step that `at` means, but with its latest length.

    `point` is that place, if it is known already. A step from before the parent's own fork is taken from its parent.
    """
    stored = _read_parent(parent)
    if stored is None:
        raise ConfigError(f"fork_from = {address_of(parent)}: that is not a run folder.")
    try:
        point = point or _resolve_fork_point(parent, read_tree(parent), at)
        line, step = point
        if stored.fork and step < stored.fork.step and _read_parent(run_path(stored.fork.run)):
            return plan(run_path(stored.fork.run), at, ForkPoint(stored.fork.line, step))
        stored.check_not_before_fork(step)
    except ConfigError as error:
        raise ConfigError(f"fork_at = {at}: {error}.") from None

    starts = [start for start in history.surviving(parent, ("start",), line) if start["s"] < max(step, 1)]
    segments = _settings_by_segment(stored, ChangeLog(parent), starts, point)
    fork = Fork(
        run=address_of(parent.absolute()),
        line=line,
        step=step,
        loss=finite_or_none(_loss_at(parent, point)),
        legs=segments,
    )
    _, last_settings = segments[-1]
    steps_per_epoch = stored.steps_per_epoch or (starts[-1]["steps_per_epoch"] if starts else None)
    return stored.model_copy(update={"values": last_settings, "fork": fork, "steps_per_epoch": steps_per_epoch})


def _read_parent(parent: Path) -> StoredSettings | None:
    remote_runs.refresh(parent)
    return read_stored(parent)


def _settings_by_segment(
    stored: StoredSettings, changes: ChangeLog, starts: list[Message], point: ForkPoint
) -> list[tuple[int, dict[str, Any]]]:
    """The last step and the settings of each of the parent's `starts` on the way to the fork point.

    A restart may have changed settings that are not steered, so a fork that repeats steps needs those of each start.
    """
    latest = {key: value for key, value in stored.values.items() if key not in _NOT_INHERITED}
    if not starts:
        return [(point.step, latest)]
    overrides = {
        key: value for key, value in latest.items() if key in (*OPERATIONAL_SETTINGS, *LENGTH_SETTINGS, *stored.paths)
    }
    # A rollback may have undone what a start was given.
    restarts = {
        change.command.key or "": change.command.val
        for change in changes.changes_on_line(point.line, point.step)
        if change.by == RESTART
    }
    overrides |= {
        key: value for key, value in (changes.original_settings | restarts).items() if key not in LENGTH_SETTINGS
    }
    last_steps = [start["s"] for start in starts[1:]] + [point.step]
    return [
        (last_step, {key: value for key, value in start["settings"].items() if key in latest} | overrides)
        for last_step, start in zip(last_steps, starts, strict=True)
    ]


def _loss_at(parent: Path, point: ForkPoint) -> float | None:
    """The training loss that the parent's journal has of the fork's step."""
    for message in history.surviving(parent, ("tb",), point.line):
        if message["s"] >= point.step:
            return step_losses(message).get(point.step)
    return None


def _resolve_fork_point(parent: Path, tree: Tree, at: str) -> ForkPoint:
    """Parse `at`, which is "best", "latest", a checkpoint such as "1453b" or "1453@2", or a length."""
    latest = tree.latest()
    if at in ("best", "latest"):
        if not latest:
            raise ConfigError(f"{parent} has no checkpoint yet")
        info = (tree.best() or latest) if at == "best" else latest
        return ForkPoint(info.line, info.step)
    if re.fullmatch(r"\d+[a-z]", at):
        info = tree.find(at)
        return ForkPoint(info.line, info.step)
    if "@" in at:
        step, line = map(int, at.split("@"))
        if line > tree.head or not (tree.at(line, step) or _loss_at(parent, ForkPoint(line, step)) is not None):
            raise ConfigError(f"{parent} has no step {step:,} on line {line}")
        return ForkPoint(line, step)

    start = next(reversed(history.surviving(parent, ("start",))), {})
    extent = Extent(start.get("steps_per_epoch"), start.get("total"), start.get("rebatched", ()))
    step = extent.step_at(Length.parse(at), "fork_at")
    reached = max(latest.step if latest else 0, status_of(parent).get("step", 0))
    if step <= reached:
        return ForkPoint(tree.head, step)
    if lines_that_reach_it := [line for line, end in tree.tips if end >= step]:
        return ForkPoint(lines_that_reach_it[-1], step)
    raise ConfigError(f"that is step {step:,}, and {parent} has come to step {reached:,}. A bare number is in epochs")


def copy_parent(run_dir: RunDir, fork: Fork) -> None:
    """Give a new folder the last checkpoint up to the fork's step, the best before it, and the history and changes."""
    parent = run_path(fork.run)
    root = run_dir.path / CHECKPOINTS
    with explain_write_errors(run_dir.path):
        for leftover in root.glob("step-*"):  # of a fork into this folder that never began
            shutil.rmtree(leftover)
        base = _copy_checkpoints(fork, root)
        replace_file(run_dir.path / JOURNAL, b"")
    messages = history.surviving(parent, history.PER_STEP_KINDS, fork.line)
    inherited = [message for message in messages if base and message["s"] <= base.step]
    run_dir.append([*inherited, *_inherited_acks(ChangeLog(parent), fork)], sync=True)


def _copy_checkpoints(fork: Fork, root: Path) -> Info | None:
    """Copy the checkpoint that a fork starts from, with its best and its fallback, and return it if there is one."""
    parent = run_path(fork.run)
    attempts_left = _COPY_ATTEMPTS
    while True:
        remote_runs.refresh(parent)
        tree = read_tree(parent)
        base = next(reversed(tree.along(tree.route(fork.line, fork.step))), None)
        if not base:
            return None
        needed = [base, tree.ancestor(base, base.best_step), tree.ancestor(base, base.fallback_step)]
        try:
            for info in {info.name: info for info in needed if info}.values():
                _copy_checkpoint(parent / CHECKPOINTS, root, info)
            return base
        except (FileNotFoundError, shutil.Error):
            attempts_left -= 1
            if not attempts_left:
                raise


def _copy_checkpoint(source: Path, root: Path, info: Info) -> None:
    """Copy a checkpoint and the shared files that it refers to. The copy is on line 0."""
    (root / FROZEN if info.frozen else root).mkdir(parents=True, exist_ok=True)
    for entry in info.frozen:
        name = Path(FROZEN, frozen_name(entry))
        if not is_whole(root / name):
            with atomic_write(root / name, sync=True) as draft:
                _copy_file_or_folder(source / name, draft)
    copied = info.model_copy(update={"line": 0, "letter": "a"})
    if not is_whole(root / copied.name):
        with atomic_write(root / copied.name, sync=True) as draft:
            _copy_file_or_folder(source / info.name, draft)
            (draft / INFO).write_text(copied.model_dump_json())


def _copy_file_or_folder(source: Path, target: Path) -> None:
    fetch(source)
    if any(not file.exists() for file in stored_files(source)):
        raise FileNotFoundError(errno.ENOENT, f"{address_of(source)} is gone")
    if source.is_dir():
        shutil.copytree(source, target, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, target)


def _inherited_acks(changes: ChangeLog, fork: Fork) -> list[Message]:
    """The acks of the parent's changes before the fork's step, and of those later ones that extend the run."""
    extensions = [
        change
        for change in changes.surviving.values()
        if change.command.key in LENGTH_SETTINGS and change.by in (RESTART, REPLAY)
    ]
    inherited = {change.number: change for change in (*changes.changes_on_line(fork.line, fork.step), *extensions)}
    acks = []
    for change in inherited.values():
        ack: Message = {"t": "ack", **change.to_ack()}
        key = change.command.key
        if key and change.by == RESTART and key in changes.original_settings:
            ack["was"] = changes.original_settings[key]
        acks.append(ack)
    return acks

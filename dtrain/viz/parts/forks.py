"""The forks beside the run in focus: what each has changed, and the commands that give its parent the same."""

from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config.paths import run_path
from dtrain.config.settings import FORK_SETTINGS, OPERATIONAL_SETTINGS
from dtrain.link import display
from dtrain.link.messages import Message
from dtrain.link.view import MALFORMED_ERRORS
from dtrain.storage.changes import RESTART, USER
from dtrain.viz import templates
from dtrain.viz.commands import CommandSender
from dtrain.viz.parts.settings_forms import values_in_force
from dtrain.viz.runs.sources import RunSource

PLACE = "forks"  # of the answers to this part's commands
MAX_ROWS = 6  # the tree lists all


class ForkRow(NamedTuple):
    """A fork beside its parent."""

    fork: RunSource
    parent: RunSource
    changes: list[str]
    commands: list[list[str]]  # that apply the changes which the parent can take, and does not have yet
    left_out: list[str]  # the changed settings that a live run cannot take


def parent_folder(run: RunSource) -> Path | None:
    parent = run.summary.start.parent
    return _resolve(parent.run) if parent else None


@lru_cache(maxsize=4096)  # each frame asks for the parent of every fork
def _resolve(address: str) -> Path:
    return run_path(address).resolve()


def first_own_step(run: RunSource, drawn: Collection[RunSource]) -> int:
    """The step from which a run is drawn: for a fork beside its parent, that at which they part."""
    parent = run.summary.start.parent
    folder = parent_folder(run)
    return parent.step if parent and any(other.folder == folder for other in drawn) else 0


def render(run: RunSource, runs: Collection[RunSource], sender: CommandSender) -> str:
    """Render a row for each fork of `run`, live ones first, and one for `run` if its own parent is among `runs`."""
    forks = [other for other in runs if run.folder and parent_folder(other) == run.folder]
    forks.sort(key=lambda fork: not fork.live)
    own_parent = parent_folder(run)
    rows = [describe_fork(run, other) for other in runs if own_parent and other.folder == own_parent]
    rows += [describe_fork(fork, run) for fork in forks[:MAX_ROWS]]
    answers = {
        each.name: status
        for row in rows
        for each in (row.fork, row.parent)
        if (status := sender.latest_status(each)) and status.place == PLACE
    }
    return templates.render("try.forks", run, rows, answers) if rows else ""


def describe_fork(fork: RunSource, parent: RunSource) -> ForkRow:
    """What a fork has changed, and which of that its parent can take."""
    assert fork.summary.start.parent
    step = fork.summary.start.parent.step
    live = {name for name, about in parent.summary.start.declared.items() if about.live}
    own = _changes_since(fork, step)
    rate_changes = [ack for ack in own if ack.get("key") in (None, "lr")]
    settings = {ack["key"]: ack for ack in own if ack.get("key") in live}
    theirs = values_in_force(parent.summary, parent.status.get("step") or 0)

    wanted = [ack for name, ack in settings.items() if ack.get("val") != theirs.get(name)]
    parents_rate_changes = [ack for ack in _changes_since(parent, step) if ack.get("key") in (None, "lr")]
    if list(map(_words, parents_rate_changes[-len(rate_changes) :])) != list(map(_words, rate_changes)):
        wanted = rate_changes + wanted
    others = {
        name: value
        for name, value in fork.summary.start.settings.items()
        if value != theirs.get(name, value) and name not in (*live, *OPERATIONAL_SETTINGS, *FORK_SETTINGS)
    }
    changed = {name: ack.get("val") for name, ack in settings.items()} | others
    changes = list(map(display.command, rate_changes))
    for name, value in changed.items():
        added = _added_to_schedule(theirs.get(name), value) if name == "schedule" else []
        changes += added or [f"{name} {display.setting(value)}"]
    return ForkRow(fork, parent, changes, list(map(_words, wanted)), list(others))


def _added_to_schedule(parents: Any, own: Any) -> list[str]:
    """Describe the entries by which a fork extends its parent's schedule, as each member of an evolving study does."""
    with suppress(*MALFORMED_ERRORS):
        if own[: len(parents)] == parents:
            return [
                f"{' '.join(map(display.setting, words))} at {when if isinstance(when, str) else f'epoch {when}'}"
                for when, *words in own[len(parents) :]
            ]
    return []


def _changes_since(run: RunSource, step: int) -> list[Message]:
    """The changes of the rate and of settings that the user has made to a run, from `step` on."""
    return [
        ack
        for ack in run.summary.changes
        if ack["s"] >= step and ack.get("by") in (USER, RESTART) and ack["a"] in ("set", "scale", "reset")
    ]


def _words(ack: Message) -> list[str]:
    """The words that give an ack's command again."""
    if ack["a"] == "reset":
        return ["reset"]
    return [*filter(None, (ack["a"], ack.get("key"))), display.setting_in_full(ack.get("val"))]

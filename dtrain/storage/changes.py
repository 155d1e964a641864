"""The changes made to a run, as its journal records them, and which of them survive its rollbacks.

Each command is answered with an ack message in the journal. A *line* is a stretch of training without a rollback:
each rollback begins a new one.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config.paths import address_of
from dtrain.config.secrets import first_secret
from dtrain.config.settings import LENGTH_SETTINGS
from dtrain.errors import ConfigError
from dtrain.link import journal
from dtrain.link.messages import Command, Message
from dtrain.log import MASK, masked
from dtrain.storage import remote_runs
from dtrain.storage.tree import Move

# The sources of commands, as an ack's "by" names them.
USER = "user"
RESTART = "restart"
REPLAY = "replay"
ON_NAN = "on_nan"
ON_SPIKE = "on_spike"
OUT_OF_MEMORY = "out_of_memory"
HOOK = "hook"
SCHEDULE = "schedule"
# Hooks and the schedule issue their commands again whenever the run passes their step. These sources do not.
ONE_OFF_SOURCES = (USER, RESTART, REPLAY, ON_NAN, ON_SPIKE, OUT_OF_MEMORY)

# The id of the commands that give a replay the first settings of the run that it follows.
ORIGINAL_SETTINGS_ID = "as it began"

# The keys of the commands that bend the rate's curve: `scale` and `reset` have none.
_RATE_COMMAND_KEYS = (None, "lr")


class Change(NamedTuple):
    """An accepted command, which holds from `step`. Changes sort in the order that they take effect."""

    step: int
    number: int  # of its ack, counted over the whole run
    by: str  # its source, such as USER
    command: Command

    def to_ack(self) -> Message:
        return {**self.command.model_dump(), "ok": True, "s": self.step, "by": self.by, "n": self.number}

    @classmethod
    def from_ack(cls, ack: Message) -> "Change":
        return cls(ack["s"], ack["n"], ack["by"], Command.read(ack))


class ChangeLog:
    """Numbers a run's acks, and tracks which changes are in force. Given a run's folder, it reads the journal's."""

    def __init__(self, folder: Path | None = None) -> None:
        self.surviving: dict[int, Change] = {}  # by number: the one-off changes that nothing has abandoned
        self.original_settings: dict[str, Any] = {}  # the first value of each setting that a restart has changed
        self.nan_recoveries = 0  # from a non-finite loss
        self.rollbacks: list[Message] = []  # the acks of those that began a line
        self._surviving_by_line: dict[int | None, list[Change]] = {}  # as they stood when the run left each line
        self._next_number = 1
        self._unpublished_acks: list[Message] = []
        if folder:
            for ack in journal.read(folder, "ack"):
                self._apply_ack(ack)

    def _apply_ack(self, ack: Message) -> None:
        self._next_number = max(self._next_number, ack.get("n", 0) + 1)
        if not ack["ok"]:
            return
        change = Change.from_ack(ack)
        if "line" in ack:
            self.rollbacks.append(ack)
            self._surviving_by_line[ack["line"] - 1] = list(self.surviving.values())
        for number in ack.get("dropped", ()):
            self.surviving.pop(number, None)
        if change.command.is_change and change.by in ONE_OFF_SOURCES:
            self.surviving[change.number] = change
        if "was" in ack:
            self.original_settings.setdefault(ack["key"], ack["was"])
        if change.by == ON_NAN and change.command.a == "scale":
            self.nan_recoveries += 1

    def acknowledge(self, command: Command, by: str, step: int, why: str = "", **fields: Any) -> Change:
        """Note an ack that accepts a command, or with `why` refuses it, for `take_acks`. `fields` are added to it."""
        change = Change(step, self._next_number, by, command)
        if why:
            fields |= {"ok": False, "why": why}
            if _holds_secret(command):
                fields["val"] = {} if command.a == "fork" else MASK
        self._record(change.to_ack() | fields)
        return change

    def _record(self, ack: Message) -> None:
        self._unpublished_acks.append(ack)
        self._apply_ack(ack)

    def adopt(self, change: Change) -> None:
        """Record a change that is in force, if the journal lacks it or has abandoned it."""
        self._next_number = max(self._next_number, change.number + 1)
        if change.by in ONE_OFF_SOURCES and change.number not in self.surviving:
            self._record(change.to_ack())

    def changes_on_line(self, line: int | None, before: float) -> list[Change]:
        """The one-off changes before a step, as they stood when the run left `line`, or else as they stand now."""
        changes = self._surviving_by_line.get(line, self.surviving.values())
        return sorted(change for change in changes if change.step < before)

    def restart_settings(self) -> dict[str, Any]:
        """The present value of each setting that a restart has ever changed, leaving commands aside."""
        restarts = (change.command for change in sorted(self.surviving.values()) if change.by == RESTART)
        return self.original_settings | {command.key or "": command.val for command in restarts}

    def take_acks(self) -> list[Message]:
        """Return the acks recorded since the last call, for the journal."""
        acks = self._unpublished_acks
        self._unpublished_acks = []
        return acks

    def record_restart(self, step: int, changed: dict[str, tuple[Any, Any]]) -> None:
        """Record the old and new value of each setting that a start changes.

        The new value wins: any command of a later step that would undo it is dropped.
        """
        for key, (old, new) in changed.items():
            conflicting_keys = _RATE_COMMAND_KEYS if key in ("lr_initial", "lr_curve") else (key,)
            overridden = [
                change.number
                for change in self.surviving.values()
                if change.step > step and change.command.key in conflicting_keys
            ]
            self.acknowledge(Command(a="set", key=key, val=new), RESTART, step, was=old, dropped=overridden)

    def record_replay(self, changes: Iterable[tuple[int, Command]]) -> None:
        """Record another run's commands, each with its step, as this run's."""
        for step, command in changes:
            self.acknowledge(command, REPLAY, step)

    def record_rollback(self, command: Command, by: str, move: Move, recovering: bool = False) -> None:
        """Abandon the changes that did not lead to a rollback's checkpoint, and restore those that did.

        A replay's changes stay. So do the settings that a restart changed, which hold anew from the checkpoint, unless
        it is the one from just before them. A recovery at a lower rate builds on the one before, and keeps what was
        `set` by hand too. Going back to skip or divide a batch abandons nothing.
        """
        step = move.step
        returns_to_branch = move.common < move.step
        kept = self.changes_on_line(move.parent if returns_to_branch else None, step + 1 if recovering else step)
        dropped = [] if by in (ON_SPIKE, OUT_OF_MEMORY) else self._abandoned_by_rollback(kept)
        fields: Message = {"left": move.left, "undo": move.undo, "line": move.line, "parent": move.parent}
        self.acknowledge(command, by, step, **fields, dropped=[change.number for change in dropped])
        for change in kept:
            self.adopt(change)

        restarts = _restarts_to_reissue(dropped, kept, undone_step=None if returns_to_branch else step)
        for change in dropped:
            if change.by == RESTART:
                reissue = change in restarts
            else:
                reissue = recovering and change.command.key not in _RATE_COMMAND_KEYS
            if reissue:
                self.acknowledge(change.command, change.by, step)

    def _abandoned_by_rollback(self, kept: list[Change]) -> list[Change]:
        """The surviving changes that are neither `kept` nor a replay's, in order."""
        kept_numbers = {change.number for change in kept}
        changes = sorted(self.surviving.values())
        return [change for change in changes if change.number not in kept_numbers and change.by != REPLAY]


def _holds_secret(command: Command) -> bool:
    """Whether a command sets a secret setting, or has a known secret in its value."""
    return bool(first_secret(command.key or "", command.val)) or masked(str(command.val)) != str(command.val)


def _restarts_to_reissue(dropped: list[Change], kept: list[Change], undone_step: int | None) -> list[Change]:
    """The last change that a restart made to each setting, among the `dropped`, unless the `kept` ones end alike.

    A restart at `undone_step` is what the rollback takes back, so of that one only the run's length is reissued.
    """
    in_force = {change.command.key: change.command for change in kept if change.by == RESTART}
    latest = {}
    for change in dropped:
        is_undone = change.step == undone_step and change.command.key not in LENGTH_SETTINGS
        if change.by == RESTART and not is_undone:
            latest[change.command.key] = change
    return [change for key, change in latest.items() if change.command != in_force.get(key)]


def changes_to_replay(source: Path) -> list[tuple[int, Command]]:
    """The commands, with their steps, that make a run follow the one in `source`, from its first settings or last."""
    remote_runs.refresh(source)
    if not (source / journal.JOURNAL).is_file():
        raise ConfigError(f"replay = {address_of(source)}: that is not a run folder; it has no {journal.JOURNAL}.")
    changes = ChangeLog(source)
    initial = [
        (0, Command(a="set", key=key, val=value, id=ORIGINAL_SETTINGS_ID))
        for key, value in changes.original_settings.items()
    ]
    return initial + [(change.step, change.command) for change in sorted(changes.surviving.values())]

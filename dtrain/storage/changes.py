"""The changes made to a run, as its journal records them, and which of them survive."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config.secrets import text_of
from dtrain.config.settings import LENGTHS
from dtrain.errors import ConfigError
from dtrain.link import journal
from dtrain.link.messages import Command, Message
from dtrain.log import MASK, masked
from dtrain.storage.tree import Move

# Hooks and the schedule issue their commands again whenever the run passes their step. These sources do not.
USER, RESTART, REPLAY, ON_NAN, ON_SPIKE = ONE_OFF = ("user", "restart", "replay", "on_nan", "on_spike")
HOOK, SCHEDULE = "hook", "schedule"
ORIGINAL = "as it began"  # the id of the changes that give a replay its source's first settings


class Change(NamedTuple):
    """An accepted command, which holds from `step`. Changes sort in the order that they take effect."""

    step: int
    number: int
    by: str
    command: Command

    def to_ack(self) -> Message:
        return {**self.command.model_dump(), "ok": True, "s": self.step, "by": self.by, "n": self.number}

    @classmethod
    def from_ack(cls, ack: Message) -> "Change":
        return cls(ack["s"], ack["n"], ack["by"], Command.read(ack))


class ChangeLog:
    """Numbers the answers to commands, and knows what they amount to. A restart reads the same from the journal."""

    def __init__(self, folder: Path | None = None) -> None:
        self.surviving: dict[int, Change] = {}  # by number: the one-off changes that nothing has abandoned
        self.originals: dict[str, Any] = {}  # what each setting that a restart changed was at first
        self.recoveries = 0  # from a non-finite loss
        self.rollbacks: list[Message] = []  # the acks of those that began a line
        self._left: dict[int | None, list[Change]] = {}  # what was surviving when the run left each line
        self._next_number = 1
        self._unpublished: list[Message] = []
        for ack in journal.read(folder, "ack") if folder else ():
            self._add(ack)

    def _add(self, ack: Message) -> None:
        self._next_number = max(self._next_number, ack.get("n", 0) + 1)
        if not ack["ok"]:
            return
        change = Change.from_ack(ack)
        if "line" in ack:
            self.rollbacks.append(ack)
            self._left[ack["line"] - 1] = list(self.surviving.values())
        for number in ack.get("dropped", ()):
            self.surviving.pop(number, None)
        if change.command.is_change and change.by in ONE_OFF:
            self.surviving[change.number] = change
        if "was" in ack:
            self.originals.setdefault(ack["key"], ack["was"])
        self.recoveries += change.by == ON_NAN and change.command.a == "scale"

    def answer(self, command: Command, by: str, step: int, why: str = "", **more: Any) -> Change:
        """Accept a command, or with `why` refuse it."""
        change = Change(step, self._next_number, by, command)
        if why:
            more |= {"ok": False, "why": why}
            if text_of(command.key or "", command.val) or masked(str(command.val)) != str(command.val):
                more["val"] = MASK
        self._record(change.to_ack() | more)
        return change

    def _record(self, ack: Message) -> None:
        self._unpublished.append(ack)
        self._add(ack)

    def adopt(self, change: Change) -> None:
        """Take note of a change that is in force, in case the journal lacks it or has abandoned it."""
        self._next_number = max(self._next_number, change.number + 1)
        if change.by in ONE_OFF and change.number not in self.surviving:
            self._record(change.to_ack())

    def of_line(self, line: int | None, before: float) -> list[Change]:
        """The one-off changes before a step, as they stood when the run left a line, or else as they stand."""
        return sorted(change for change in self._left.get(line, self.surviving.values()) if change.step < before)

    def restart_settings(self) -> dict[str, Any]:
        """The value that holds of each setting that a restart has ever changed, leaving commands aside."""
        return self.originals | {
            c.command.key or "": c.command.val for c in sorted(self.surviving.values()) if c.by == RESTART
        }

    def take_acks(self) -> list[Message]:
        """The answers given since the last call, for the journal."""
        acks, self._unpublished = self._unpublished, []
        return acks

    def record_restart(self, step: int, changed: dict[str, tuple[Any, Any]]) -> None:
        """The settings that a start changes win over any later command that would undo them."""
        for key, (old, new) in changed.items():
            keys = (None, "lr") if key in ("lr_initial", "lr_curve") else (key,)
            beaten = [c.number for c in self.surviving.values() if c.step > step and c.command.key in keys]
            self.answer(Command(a="set", key=key, val=new), RESTART, step, was=old, dropped=beaten)

    def record_replay(self, changes: Iterable[tuple[int, Command]]) -> None:
        for step, command in changes:
            self.answer(command, REPLAY, step)

    def record_rollback(self, command: Command, by: str, move: Move, recovering: bool = False) -> None:
        """Abandon the changes that did not lead to the checkpoint, and take up those that did.

        A replay's stay. So do the settings that a restart changed, which hold anew from the checkpoint, unless it is
        the one from just before them. A recovery at a lower rate builds on the one before, and keeps what was `set` by
        hand too. Going back to skip a batch abandons nothing.
        """
        step, returning = move.step, move.common < move.step
        theirs = self.of_line(move.parent if returning else None, step + 1 if recovering else step)
        spared = {change.number for change in theirs}
        later = [c for c in sorted(self.surviving.values()) if c.number not in spared and c.by != REPLAY]
        later = [] if by == ON_SPIKE else later
        more: Message = {"left": move.left, "undo": move.undo, "line": move.line, "parent": move.parent}
        self.answer(command, by, step, **more, dropped=[change.number for change in later])
        for change in theirs:
            self.adopt(change)
        had = {change.command.key: change.command for change in theirs if change.by == RESTART}
        undone = [c for c in later if c.step == step and not returning and c.command.key not in LENGTHS]
        restarts = {c.command.key: c for c in later if c.by == RESTART and c not in undone}  # the last of each setting
        for change in later:
            key = change.command.key
            if change.by == RESTART:
                again = change is restarts.get(key) and change.command != had.get(key)
            else:
                again = recovering and key not in (None, "lr")
            if again:
                self.answer(change.command, change.by, step)


def to_replay(source: Path) -> list[tuple[int, Command]]:
    """The changes that make another run follow this one, whether it has the first settings or the last."""
    if not (source / journal.JOURNAL).is_file():
        raise ConfigError(f"replay = {source}: that is not a run folder; it has no {journal.JOURNAL}.")
    changes = ChangeLog(source)
    first = [(0, Command(a="set", key=key, val=value, id=ORIGINAL)) for key, value in changes.originals.items()]
    return first + [(change.step, change.command) for change in sorted(changes.surviving.values())]

"""The changes made to a run, as its journal records them, and which of them survive."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.errors import ConfigError
from dtrain.link import journal
from dtrain.link.messages import Command, Message

# Hooks and the schedule issue their commands again whenever the run passes their step. These sources do not.
USER, RESTART, REPLAY, ON_NAN = OUTSIDE = ("user", "restart", "replay", "on_nan")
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
        self.surviving: dict[int, Change] = {}  # by number: those from outside that nothing has abandoned
        self.originals: dict[str, Any] = {}  # what each setting that a restart changed was at first
        self.recoveries = 0  # from a non-finite loss
        self._next_number = 1
        self._unpublished: list[Message] = []
        for ack in journal.read(folder, "ack") if folder else ():
            self._add(ack)

    def _add(self, ack: Message) -> None:
        self._next_number = max(self._next_number, ack.get("n", 0) + 1)
        if not ack["ok"]:
            return
        change = Change.from_ack(ack)
        for number in ack.get("dropped", ()):
            self.surviving.pop(number, None)
        if change.command.is_change and change.by in OUTSIDE:
            self.surviving[change.number] = change
        if "was" in ack:
            self.originals.setdefault(ack["key"], ack["was"])
        self.recoveries += change.by == ON_NAN and change.command.a == "rollback"

    def answer(self, command: Command, by: str, step: int, why: str = "", **more: Any) -> Change:
        """Accept a command, or with `why` refuse it."""
        change = Change(step, self._next_number, by, command)
        self._unpublished.append(ack := change.to_ack() | ({"ok": False, "why": why} if why else {}) | more)
        self._add(ack)
        return change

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

    def record_rollback(self, command: Command, by: str, step: int, left: int, recovering: bool) -> None:
        """Abandon the later changes, but not a replay's, nor the settings of this start.

        A recovery from a non-finite loss builds on the one before, and keeps what was `set` by hand too.
        """
        later = [c for c in sorted(self.surviving.values()) if c.by != REPLAY and c.step >= step + recovering]
        self.answer(command, by, step, left=left, dropped=[change.number for change in later])
        for change in later:
            if change.by == RESTART or (recovering and change.command.key not in (None, "lr")):
                self.answer(change.command, change.by, step)


def to_replay(source: Path) -> list[tuple[int, Command]]:
    """The changes that make another run follow this one, whether it has the first settings or the last."""
    if not (source / journal.JOURNAL).is_file():
        raise ConfigError(f"replay = {source}: that is not a run folder; it has no {journal.JOURNAL}.")
    changes = ChangeLog(source)
    first = [(0, Command(a="set", key=key, val=value, id=ORIGINAL)) for key, value in changes.originals.items()]
    return first + [(change.step, change.command) for change in sorted(changes.surviving.values())]

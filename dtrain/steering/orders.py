"""The changes made to a run, as its journal records them, and which of them survive."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.errors import ConfigError
from dtrain.link import journal
from dtrain.link.messages import Command, Message

# Hooks and the schedule issue their commands again whenever the run passes their step. These sources do not.
USER, RESTART, REPLAY, ON_NAN = _OUTSIDE = ("user", "restart", "replay", "on_nan")
HOOK, SCHEDULE = "hook", "schedule"
ORIGINAL = "as it began"  # the id of the changes that give a replay its source's first settings


class Order(NamedTuple):
    """An accepted change, which holds from `step`. Orders sort in the order that they take effect."""

    step: int
    number: int
    by: str
    command: Command

    def to_message(self) -> Message:
        return {**self.command.model_dump(), "ok": True, "s": self.step, "by": self.by, "n": self.number}

    @classmethod
    def from_message(cls, ack: Message) -> "Order":
        return cls(ack["s"], ack["n"], ack["by"], Command.read(ack))


class Ledger(NamedTuple):
    """What a journal says of its run's commands."""

    surviving: list[Order]  # changes from outside that no rollback or restart has abandoned
    next_number: int
    recoveries: int  # from a non-finite loss
    originals: dict[str, Any]  # what each setting that a restart changed was at first


def read_ledger(folder: Path | None) -> Ledger:
    orders: dict[int, Order] = {}
    number, recoveries, originals = 1, 0, dict[str, Any]()
    for ack in journal.read(folder, "ack") if folder else ():
        number = max(number, ack.get("n", 0) + 1)
        if not ack["ok"]:
            continue
        order = Order.from_message(ack)
        for dropped in ack.get("dropped", ()):
            orders.pop(dropped, None)
        if order.command.is_change and order.by in _OUTSIDE:
            orders[order.number] = order
        if "was" in ack:
            originals.setdefault(ack["key"], ack["was"])
        recoveries += order.by == ON_NAN and order.command.a == "rollback"
    return Ledger(sorted(orders.values()), number, recoveries, originals)


def to_replay(source: Path) -> list[tuple[int, Command]]:
    """The changes that make another run follow this one, whether it has the first settings or the last."""
    if not (source / journal.JOURNAL).is_file():
        raise ConfigError(f"replay = {source}: that is not a run folder; it has no {journal.JOURNAL}.")
    ledger = read_ledger(source)
    first = [(0, Command(a="set", key=key, val=value, id=ORIGINAL)) for key, value in ledger.originals.items()]
    return first + [(order.step, order.command) for order in ledger.surviving]


def overruled(orders: Iterable[Order], key: str) -> list[Order]:
    """The orders that would undo a new value of a setting."""
    keys = (None, "lr") if key in ("lr_initial", "lr_curve") else (key,)
    return [order for order in orders if order.command.key in keys]

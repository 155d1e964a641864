"""Keeps the changes in force and those to come, identically on every rank, and words the answer to each command."""

from collections.abc import Mapping
from typing import Any

from dtrain.config.settings import read_schedule
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.link.messages import Command, Message
from dtrain.steering import orders
from dtrain.steering.controls import Controls
from dtrain.steering.orders import Ledger, Order


class Steering:
    def __init__(self, controls: Controls, estimator: Estimator, ledger: Ledger) -> None:
        self.controls, self._estimator = controls, estimator
        self.in_force: list[Order] = []
        self.pending = ledger.surviving  # recorded, and waiting for their step
        self.acks: list[Message] = []  # waiting to be published
        self.recoveries = ledger.recoveries
        self._number = ledger.next_number
        self.schedule: dict[int, list[Command]] = {}
        estimator.ctx = controls.ctx
        for when, command in read_schedule(controls.ctx.schedule):
            try:
                command = controls.check(0, command) if command.is_change else command
            except ConfigError as error:
                raise ConfigError(f"schedule: {command}: {error}.") from None
            self.schedule.setdefault(controls.extent.step_at(when, "schedule"), []).append(command)

    def next_due(self, step: int) -> float:
        """The next step after this one at which a command is waiting."""
        steps = (*self.schedule, *(order.step for order in self.pending[:1]))
        return min((due for due in steps if due > step), default=float("inf"))

    @property
    def pinned(self) -> int | None:
        """The step of the latest change by hand."""
        return next((order.step for order in reversed(self.in_force) if order.by == orders.USER), None)

    def answer(self, command: Command, by: str, step: int, why: str = "", **more: Any) -> Order:
        """Accept a command, or with `why` refuse it."""
        order = Order(step, self._number, by, command)
        self._number += 1
        self.acks.append(order.to_message() | ({"ok": False, "why": why} if why else {}) | more)
        return order

    def change(self, command: Command, by: str, step: int, **more: Any) -> None:
        """Record and make a change that has been checked."""
        self._enforce(self.answer(command, by, step, **more))

    def _enforce(self, order: Order) -> None:
        self.in_force.append(order)
        self.controls.apply(order.step, order.command)
        self._estimator.ctx = self.controls.ctx

    def catch_up(self, step: int) -> bool:
        """Make the recorded changes whose step has come. Returns whether there were any."""
        due = [order for order in self.pending if order.step <= step]
        self.pending = self.pending[len(due) :]
        for order in due:
            self._enforce(order)
        return bool(due)

    def replay(self, changes: list[tuple[int, Command]]) -> None:
        self.pending = sorted([*self.pending, *(self.answer(c, orders.REPLAY, step) for step, c in changes)])

    def restore(self, step: int, saved: list[Message]) -> None:
        """Take up a checkpoint's changes. Those from outside that it lacks wait for their steps."""
        known, self.in_force = [*self.in_force, *self.pending], [Order.from_message(ack) for ack in saved]
        numbers = {order.number for order in self.in_force}
        outside = (order for order in known if order.by not in (orders.HOOK, orders.SCHEDULE))
        self.pending = sorted(order for order in outside if order.number not in numbers)
        self.controls.restart((order.step, order.command) for order in self.in_force)
        self._estimator.ctx = self.controls.ctx

    def rolled_back(self, command: Command, by: str, step: int, left: int) -> None:
        """After `restore`: abandon the later changes. A replay goes on, and so do the settings of this start."""
        kept_until = step if by == orders.ON_NAN else -1  # a recovery builds on the one before
        later = [order for order in self.pending if order.by != orders.REPLAY and order.step > kept_until]
        self.pending = [order for order in self.pending if order not in later]
        self.answer(command, by, step, left=left, dropped=[order.number for order in later])
        self.catch_up(step)
        for order in later:
            if order.by == orders.RESTART:
                self.change(order.command, order.by, step)

    def restarted(self, step: int, changed: Mapping[str, tuple[Any, Any]]) -> None:
        """Record the settings that this start changes. They win over any waiting command that would undo them."""
        self.catch_up(step)
        for key, (old, new) in changed.items():
            beaten = orders.overruled(self.pending, key)
            self.pending = [order for order in self.pending if order not in beaten]
            command = Command(a="set", key=key, val=new)
            self.change(command, orders.RESTART, step, was=old, dropped=[order.number for order in beaten])

"""Keeps the changes in force and those to come, identically on every rank, and words the answer to each command."""

import math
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
        self._acks: list[Message] = []  # waiting to be published
        self.recoveries = ledger.recoveries
        self._number = ledger.next_number
        self._schedule = []
        estimator.ctx = controls.ctx
        for number, (when, command) in enumerate(read_schedule(controls.ctx.schedule), 1):
            try:
                command = controls.check(0, command) if command.is_change else command
            except ConfigError as error:
                raise ConfigError(f"schedule: {command}: {error}.") from None
            label = f"{number} at {when.amount:g} {when.unit}"
            self._schedule.append((when, command.model_copy(update={"id": label})))
        self.next_due(0)  # raises now if a time cannot be told

    def scheduled(self, step: int) -> list[Command]:
        """Extending a run moves the percentages of its schedule, but makes no change twice."""
        due = [c for when, c in self._schedule if self.controls.extent.step_at(when, "schedule") == step]
        return [command for command in due if not any(order.command == command for order in self.in_force)]

    def next_due(self, step: int) -> float:
        """The next step after this one at which a command is waiting."""
        steps = [self.controls.extent.step_at(when, "schedule") for when, _ in self._schedule]
        return min((due for due in (*steps, *(order.step for order in self.pending)) if due > step), default=math.inf)

    @property
    def pinned(self) -> int | None:
        """The step of the latest change by hand."""
        return next((order.step for order in reversed(self.in_force) if order.by == orders.USER), None)

    def answer(self, command: Command, by: str, step: int, why: str = "", **more: Any) -> Order:
        """Accept a command, or with `why` refuse it."""
        order = Order(step, self._number, by, command)
        self._number += 1
        self._acks.append(order.to_message() | ({"ok": False, "why": why} if why else {}) | more)
        return order

    def take_acks(self) -> list[Message]:
        acks, self._acks = self._acks, []
        return acks

    def change(self, command: Command, by: str, step: int) -> None:
        """Record and make a change that has been checked."""
        self._enforce(self.answer(command, by, step))

    def _enforce(self, order: Order) -> None:
        self.in_force.append(order)
        self.controls.apply(order.step, order.command)
        self._estimator.ctx = self.controls.ctx

    def _await(self, *more: Order) -> None:
        self.pending = sorted([*self.pending, *more])

    def catch_up(self, step: int, settled: bool) -> None:
        """Make the recorded changes whose turn has come. At their own step, the hooks' and schedule's go first."""
        while self.pending:
            order = self.pending[0]
            if order.step > step or (order.step == step and not settled and order.command.id != orders.ORIGINAL):
                return
            self._enforce(self.pending.pop(0))

    def replay(self, changes: list[tuple[int, Command]]) -> None:
        self._await(*(self.answer(command, orders.REPLAY, step) for step, command in changes))

    def restore(self, step: int, saved: list[Message]) -> None:
        """Take up a checkpoint's changes. Those from outside that it lacks wait for their steps."""
        known, self.in_force = [*self.in_force, *self.pending], [Order.from_message(ack) for ack in saved]
        numbers = {order.number for order in self.in_force}
        outside = (order for order in known if order.by not in (orders.HOOK, orders.SCHEDULE))
        self.pending = sorted(order for order in outside if order.number not in numbers)
        self.controls.restart((order.step, order.command) for order in self.in_force)
        self._estimator.ctx = self.controls.ctx

    def rolled_back(self, command: Command, by: str, step: int, left: int, recovering: bool) -> None:
        """After `restore`: abandon the later changes, but not a replay's, nor the settings of this start.

        A recovery from a non-finite loss builds on the one before, and keeps what was `set` by hand too.
        """
        later = [o for o in self.pending if o.by != orders.REPLAY and (o.step > step or not recovering)]
        self.pending = [order for order in self.pending if order not in later]
        self.answer(command, by, step, left=left, dropped=[order.number for order in later])
        for order in later:
            if order.by == orders.RESTART or (recovering and order.command.key not in (None, "lr")):
                self._await(self.answer(order.command, order.by, step))

    def restarted(self, step: int, changed: Mapping[str, tuple[Any, Any]]) -> None:
        """Record the settings that this start changes. They win over any later command that would undo them."""
        for key, (old, new) in changed.items():
            beaten = orders.overruled((order for order in self.pending if order.step > step), key)
            self.pending = [order for order in self.pending if order not in beaten]
            command, dropped = Command(a="set", key=key, val=new), [order.number for order in beaten]
            self._await(self.answer(command, orders.RESTART, step, was=old, dropped=dropped))

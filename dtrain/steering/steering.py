"""The live settings, and the changes that make them so."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from pydantic_core import to_jsonable_python
from torch.optim import Optimizer

from dtrain import log
from dtrain.config.config import Config
from dtrain.config.opt import Frozen
from dtrain.config.secrets import text_of
from dtrain.config.settings import LENGTHS, SHAPING, read_schedule
from dtrain.curves import Extent, Length
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.link.messages import Command, Message
from dtrain.steering.groups import KEYS, OptimizerGroups
from dtrain.steering.rates import Rates
from dtrain.storage.changes import ORIGINAL, SCHEDULE, Change, ChangeLog

_NO_CLIPPING = (
    "an optimizer like LBFGS estimates the curvature from its gradients, so they cannot be clipped; set it to None"
)


class Steering:
    """Owns the one live `ctx`, which is the estimator's, the changes and the curves. It is alike on every rank.

    The settings at any step are those that the run began with, and the changes in force.
    """

    def __init__(
        self,
        config: Config,
        estimator: Estimator,
        optimizers: Iterable[Optimizer],
        function: Callable[[int], float] | None,
        changes: ChangeLog,
        check_division: Callable[[int], None],
    ) -> None:
        self._check_division = check_division
        if function is not None and config.ctx.lr_curve:
            raise config.mistake(
                "lr_curve", "the estimator's build_curve or a scheduler gives the rate, so this would be ignored"
            )
        self.changes, self.groups = changes, OptimizerGroups(optimizers, config)
        self.config, self._estimator, self.function = config, estimator, function
        self._momenta = [setting for setting in ("momentum", "beta1") if setting in self.groups.settings]
        if config.ctx.momentum_curve and not self._momenta:
            raise config.mistake("momentum_curve", "the optimizer has no momentum")
        if config.ctx.clip_norm and not self.groups.can_clip:
            raise config.mistake("clip_norm", _NO_CLIPPING)
        self.load_state_dict([])

    @property
    def ctx(self) -> Frozen:
        return self._estimator.ctx

    @cached_property
    def rates(self) -> Rates:
        """Laid out when it is needed, since one of a pair of changes may leave the run without a length."""
        rates = self._lay_out(self.ctx)
        for change in self.in_force:
            rates.bend(change.step, change.command)
        return rates

    def _lay_out(self, ctx: Frozen) -> Rates:
        epochs = Extent(self._estimator.data.train.num_batch, None, self._estimator.progress.rebatched)
        return Rates(ctx, epochs, self.function, self._momenta)

    def _forget_rates(self) -> None:
        vars(self).pop("rates", None)

    def follow(self, function: Callable[[int], float]) -> None:
        """Take the rate from a function of the step, whatever the settings say."""
        self.function = function
        self._forget_rates()

    def update_optimizers(self, step: int) -> None:
        """Give the optimizers their values for the step that follows `step` finished ones."""
        values, rates = self._for_groups, self.rates
        values["lr_initial"] = rates.lr(step)
        for setting, curve in rates.momentum.items():
            values[setting] = curve(step)
        self.groups.write(values)

    def builtin(self, key: str) -> Any:
        """One of dtrain's settings whose name an app may have taken."""
        return self.config.builtin(key) if key in self.config.schema.taken else self.ctx[key]

    def plain(self) -> dict[str, Any]:
        """The settings now, as JSON holds them."""
        return {key: to_jsonable_python(self._values[key]) for key in self.config.plain()}

    # Making changes.

    def check(self, step: int, command: Command) -> Command:
        """The change as it will be recorded. Raises ConfigError with the reason if it cannot be made."""
        key, value, schema = command.key, command.val, self.config.schema
        if key is not None and key != "lr":
            key = "beta1" if key == "momentum" and self._momenta == ["beta1"] else key
            if key not in schema or not schema[key].live or key in self.config.secrets:
                live = ", ".join(["lr", *(name for name, declared in schema.items() if declared.live)])
                problem = "cannot change while the run goes on" if key in self._values else "is not a setting"
                raise ConfigError(f"{key} {problem}; these can be set: {live}")
            if text_of(key, value) or log.masked(str(value)) != str(value):
                raise ConfigError(f"{key} would hold a secret, and changes are recorded. Give it at a start")
            if key in KEYS and key not in self.groups.settings:
                raise ConfigError(f"the optimizer has no {key}")
            if key == "clip_norm" and not self.groups.can_clip:
                raise ConfigError(_NO_CLIPPING)
            try:
                value = schema[key].check(schema[key].from_text(value) if isinstance(value, str) else value)
                ctx = self.config.frozen(self._values | {key: value})
                if key in LENGTHS and not (ctx.max_ep or ctx.max_steps):
                    raise ValueError("the run needs a length")
                if key in LENGTHS:
                    self._lay_out(ctx)
                if key == "accumulate":
                    self._check_division(value)
            except ValueError as error:
                raise ConfigError(f"{key} = {command.val}: {error}") from None
            command = Command.read({"a": "set", "key": key, "val": to_jsonable_python(value), "id": command.id})
        self.rates.check(step, command)
        return command

    def record_and_apply(self, command: Command, by: str, step: int) -> None:
        """Record a change that has been checked, and put it in force."""
        self.apply(self.changes.answer(command, by, step))

    def apply(self, change: Change) -> None:
        self.in_force.append(change)
        self._enforced.add(change.number)
        if change.command.a == "skip":
            self.skipped.add(change.step)
        if (key := change.command.key or "lr") != "lr" and key in self.config.schema:
            self._set({key: change.command.val})
        if "rates" in vars(self):
            self.rates.bend(change.step, change.command)

    def _set(self, values: dict[str, Any]) -> None:
        schema = self.config.schema
        self._values |= {key: schema[key].check(value) for key, value in values.items() if key in schema}
        self._estimator.ctx = self.config.frozen(self._values)
        self._for_groups = {setting: self.ctx[setting] or 0.0 for setting in self.groups.settings}
        if values.keys() & SHAPING:
            self._forget_rates()

    def state_dict(self) -> list[Message]:
        return [change.to_ack() for change in self.in_force]

    def load_state_dict(self, acks: list[Message]) -> None:
        self._start_from(self.changes.originals)
        self.groups.forget()
        for change in map(Change.from_ack, acks):
            self.changes.adopt(change)
            self.apply(change)

    def _start_from(self, originals: dict[str, Any]) -> None:
        self.in_force: list[Change] = []
        self.skipped: set[int] = set()  # the steps done at which the next batch is passed over
        self._enforced: set[int] = set()  # the numbers of those in force
        self._values = dict(self.config.values)
        self._forget_rates()
        self._set(originals)

    # Changes that wait for their step: those that are recorded, and the schedule's.

    def _pending(self) -> list[Change]:
        return sorted(self.changes.surviving[number] for number in self.changes.surviving.keys() - self._enforced)

    def due_changes(self, step: int, settled: bool) -> list[Change]:
        """The recorded changes whose turn has come. At their own step, the hooks' and the schedule's go first."""
        return [
            c for c in self._pending() if c.step < step or (c.step == step and (settled or c.command.id == ORIGINAL))
        ]

    @cached_property
    def _schedule(self) -> list[tuple[Length, Command]]:
        entries = []
        for number, (when, command) in enumerate(read_schedule(self.ctx.schedule), 1):
            try:
                command = self.check(0, command) if command.is_change else command
            except ConfigError as error:
                raise ConfigError(f"schedule: {command}: {error}.") from None
            entries.append((when, command.model_copy(update={"id": f"{number} at {when.amount:g} {when.unit}"})))
        return entries

    def scheduled(self, step: int) -> list[Command]:
        """Extending a run moves the percentages of its schedule, but makes no change twice."""
        due = [command for when, command in self._schedule if self.rates.extent.step_at(when, "schedule") == step]
        made = [_unnumbered(change.command) for change in self.in_force if change.by == SCHEDULE] if due else []
        return [command for command in due if _unnumbered(command) not in made]

    def planned_step(self, when: Length) -> int:
        """By the settings of this start."""
        return self._lay_out(self.config.ctx).extent.step_at(when, "schedule")

    def next_due(self, step: int) -> float:
        """The next step after this one at which a command is waiting."""
        steps = [self.rates.extent.step_at(when, "schedule") for when, _ in self._schedule]
        return min((due for due in (*steps, *(c.step for c in self._pending())) if due > step), default=math.inf)

    def check_plan(self) -> None:
        """Raises ConfigError if the curves or the schedule that this start gives cannot be followed."""
        in_force = self.state_dict()
        self._start_from({})
        for setting in self._momenta if self.ctx.momentum_curve else ():
            self.rates.check(0, Command(a="set", key=setting, val=self.ctx[setting]))
        self.next_due(0)
        self._check_division(self.ctx.accumulate)
        self.load_state_dict(in_force)


def _unnumbered(command: Command) -> tuple[str, str]:
    """A scheduled command and its time, whatever its place in the schedule."""
    return str(command), str(command.id).partition(" ")[2]

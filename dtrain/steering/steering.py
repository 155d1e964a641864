"""The live settings, and the changes that make them so."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic_core import to_jsonable_python
from torch.optim import Optimizer

from dtrain import log, optim
from dtrain.config.config import Config
from dtrain.config.opt import Frozen
from dtrain.config.secrets import first_secret
from dtrain.config.settings import CURVE_SETTINGS, LENGTH_SETTINGS, initial_passes, parse_schedule
from dtrain.curves import Extent, Length
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.link.messages import DIVIDING_ACTIONS, Command, Message
from dtrain.steering.groups import GROUP_KEY_BY_SETTING, OptimizerGroups
from dtrain.steering.rates import Rates
from dtrain.storage.changes import ORIGINAL_SETTINGS_ID, OUT_OF_MEMORY, RESTART, SCHEDULE, USER, Change, ChangeLog

_NO_CLIPPING = (
    "an optimizer like LBFGS estimates the curvature from its gradients, so they cannot be clipped; set it to None"
)

BeforeChange = Callable[[Command], None]


class Steering:
    """Checks and applies changes, and so holds the live `ctx` and the curves. It is alike on every rank.

    The settings at any step are those that the run began with, and the changes in force. `curve` is what
    `build_curve` returned, and `check_division` raises ConfigError for an `accumulate` that the run cannot take.
    """

    def __init__(
        self,
        config: Config,
        estimator: Estimator,
        optimizers: Iterable[Optimizer],
        curve: Any,
        changes: ChangeLog,
        check_division: Callable[[int], None],
    ) -> None:
        function: Callable[[int], float] | None = None if curve is optim.OWN_RATES else curve
        if function is not None and config.ctx.lr_curve:
            raise config.setting_error(
                "lr_curve", "the estimator's build_curve or a scheduler gives the rate, so this would be ignored"
            )
        self.config = config
        self.function = function
        self.changes = changes
        self.groups = OptimizerGroups(optimizers, config, curve)
        self._estimator = estimator
        self._progress = estimator.progress
        self._check_division = check_division
        self._momentum_settings = [setting for setting in ("momentum", "beta1") if setting in self.groups.settings]
        if config.ctx.momentum_curve and not self._momentum_settings:
            raise config.setting_error("momentum_curve", "the optimizer has no momentum")
        if config.ctx.clip_norm and not self.groups.can_clip:
            raise config.setting_error("clip_norm", _NO_CLIPPING)
        self.load_state_dict([])

    # The settings and the curves as they stand.

    @property
    def ctx(self) -> Frozen:
        return self._estimator.ctx

    def builtin(self, key: str) -> Any:
        """The value of one of dtrain's settings whose name an app may have taken."""
        return self.config.builtin(key) if key in self.config.schema.shadowed else self.ctx[key]

    def settings_as_json(self) -> dict[str, Any]:
        return {key: to_jsonable_python(self._values[key]) for key in self.config.json_values()}

    @cached_property
    def rates(self) -> Rates:
        """The curves. They are made when needed, since one of a pair of changes may leave the run without a length."""
        rates = self._rates_for(self.ctx)
        for change in self.in_force:
            rates.apply_command(change.step, change.command)
        return rates

    def _rates_for(self, ctx: Frozen) -> Rates:
        epochs = Extent(self._estimator.data.train.num_batch, None, self._progress.rebatched)
        return Rates(ctx, epochs, self.function, self._momentum_settings, self.groups.own_rates)

    def _invalidate_rates(self) -> None:
        vars(self).pop("rates", None)

    def follow(self, function: Callable[[int], float]) -> None:
        """Take the rate from a function of the step, whatever the settings say."""
        self.function = function
        self._invalidate_rates()

    def update_optimizers(self, step: int) -> None:
        """Give the optimizers their values for the step that follows `step` finished ones."""
        self.rates.before_step(step)
        self.groups.write(self._group_values | self.rates.values(step), self.rates.values_by_group(step))

    # Checking a change.

    def check(self, command: Command, step: int | None = None) -> Command:
        """Return a change as it will be recorded. Raises ConfigError if it cannot be made now, or at `step`."""
        if command.a in DIVIDING_ACTIONS:
            raise ConfigError("the run divides by itself when memory runs out. To choose the passes, set accumulate")
        if command.key is not None and command.key != "lr":
            key = "beta1" if command.key == "momentum" and self._momentum_settings == ["beta1"] else command.key
            self._require_settable(key, command.val)
            try:
                value = self._checked_value(key, command.val)
            except ValueError as error:
                raise ConfigError(f"{key} = {command.val}: {error}") from None
            command = Command.read({"a": "set", "key": key, "val": to_jsonable_python(value), "id": command.id})
        self.rates.validate_command(self._progress.step if step is None else step, command)
        return command

    def settable(self) -> list[str]:
        """The live settings that this run has a use for."""
        config = self.config
        keys = []
        for key in (key for key, declared in config.schema.items() if declared.live):
            with suppress(ConfigError):
                self._require_settable(key, None)
                keys.append(key)
        if not (self._estimator.data.train.own_weights or "mix" in config.schema.shadowed):
            keys.remove("mix")
        return keys

    def _require_settable(self, key: str, value: Any) -> None:
        schema = self.config.schema
        if key not in schema or not schema[key].live or key in self.config.secrets:
            live = ", ".join(["lr", *(name for name, declared in schema.items() if declared.live)])
            problem = "cannot change while the run goes on" if key in self._values else "is not a setting"
            raise ConfigError(f"{key} {problem}; these can be set: {live}")
        if first_secret(key, value) or log.masked(str(value)) != str(value):
            raise ConfigError(f"{key} would hold a secret, and changes are recorded. Give it at a start")
        if key in GROUP_KEY_BY_SETTING and key not in self.groups.settings:
            raise ConfigError(f"the optimizer has no {key}")
        if key == "clip_norm" and not self.groups.can_clip:
            raise ConfigError(_NO_CLIPPING)

    def _checked_value(self, key: str, given: Any) -> Any:
        """Parse a setting's new value. Raises ValueError if the run cannot go on with it."""
        declared = self.config.schema[key]
        value = declared.validate(declared.from_text(given) if isinstance(given, str) else given)
        ctx = self.config.build_ctx(self._values | {key: value})
        if key in LENGTH_SETTINGS:
            if not (ctx.max_ep or ctx.max_steps):
                raise ValueError("the run needs a length")
            self._rates_for(ctx)
        if key == "accumulate":
            self.check_passes(initial_passes(value))
        if key == "mix" and key not in self.config.schema.shadowed:
            self._estimator.data.train.check_weights(value)
        return value

    def check_passes(self, passes: int) -> None:
        """Raise ConfigError if a rank's share of a batch cannot be divided into so many passes."""
        self._estimator.data.train.check_passes(passes)
        self._check_division(passes)

    def check_plan(self) -> None:
        """Raise ConfigError if the curves or the schedule that this start gives cannot be followed."""
        in_force = self.state_dict()
        self._reset({})
        if self.ctx.momentum_curve:
            for setting in self._momentum_settings:
                self.rates.validate_command(0, Command(a="set", key=setting, val=self.ctx[setting]))
        self.next_due(0)
        self.check_passes(initial_passes(self.ctx.accumulate))
        self.load_state_dict(in_force)

    # Applying changes. `before_manual_change` is called before each that was made by hand or by a restart.

    def record_and_apply(self, command: Command, by: str) -> None:
        """Put a checked change in force from this step, and record it for the Reporter to write to the journal."""
        self._apply(self.changes.acknowledge(command, by, self._progress.step))

    def record_division(self, phase: str, passes: int, step: int) -> None:
        """Put in force, and record, that the batches of a phase have taken so many passes since `step`."""
        (action,) = (action for action, its_phase in DIVIDING_ACTIONS.items() if its_phase == phase)
        self._apply(self.changes.acknowledge(Command.read({"a": action, "val": passes}), OUT_OF_MEMORY, step))

    def replay_changes(self, before_manual_change: BeforeChange) -> None:
        """Apply the changes of the step whose checkpoint has just been loaded, since that is from before them."""
        if self._progress.settled:
            for command in self.scheduled():
                if command.is_change:  # it was added to the schedule after the checkpoint was written
                    self.record_and_apply(command, SCHEDULE)
        self.apply_due_changes(before_manual_change)

    def apply_due_changes(self, before_manual_change: BeforeChange) -> None:
        """Apply the recorded changes whose turn has come."""
        due = list(filter(self._is_due, self._pending()))
        for change in due:
            if change.by in (USER, RESTART):
                before_manual_change(change.command)
        for change in due:
            self._apply(change)

    def _pending(self) -> list[Change]:
        """The recorded changes that are not in force yet, in order."""
        return sorted(
            self.changes.surviving[number] for number in self.changes.surviving.keys() - self._numbers_in_force
        )

    def _is_due(self, change: Change) -> bool:
        """Whether a recorded change's turn has come. At its own step, the hooks' and the schedule's go first."""
        if change.step == self._progress.step:
            precedes_validation = change.command.id == ORIGINAL_SETTINGS_ID or change.command.a == "divide_valid"
            return self._progress.settled or precedes_validation
        return change.step < self._progress.step

    def _apply(self, change: Change) -> None:
        self.in_force.append(change)
        self._numbers_in_force.add(change.number)
        command = change.command
        if command.a == "skip":
            self.skipped.add(change.step)
        elif command.a in DIVIDING_ACTIONS:
            assert isinstance(command.val, int)
            self.divisions[DIVIDING_ACTIONS[command.a]] = command.val
        elif command.key == "accumulate":  # so auto starts afresh
            self.divisions.clear()
        if command.key and command.key != "lr" and command.key in self.config.schema:
            self._set({command.key: command.val})
        if "rates" in vars(self):
            self.rates.apply_command(change.step, command)

    def _set(self, values: dict[str, Any]) -> None:
        schema = self.config.schema
        self._values |= {key: schema[key].validate(value) for key, value in values.items() if key in schema}
        self._estimator.ctx = self.config.build_ctx(self._values)
        self._group_values = {setting: self.ctx[setting] or 0.0 for setting in self.groups.settings}
        if self._estimator.data.train is not None:
            self._estimator.data.train.set_weights(self.builtin("mix"))
        if values.keys() & CURVE_SETTINGS:
            self._invalidate_rates()

    def _reset(self, originals: dict[str, Any]) -> None:
        """Go back to no change in force: this start's settings, but with `originals` for those of a restart."""
        self.in_force: list[Change] = []
        self.skipped: set[int] = set()  # the steps done at which the next batch is passed over
        self.divisions: dict[str, int] = {}  # the passes of each phase in which memory has run out
        self._numbers_in_force: set[int] = set()
        self._values = dict(self.config.values)
        self._invalidate_rates()
        self._set(originals)

    def state_dict(self) -> list[Message]:
        return [change.to_ack() for change in self.in_force]

    def load_state_dict(self, acks: list[Message]) -> None:
        self._reset(self.changes.original_settings)
        self.groups.invalidate_cache()
        for change in map(Change.from_ack, acks):
            self.changes.adopt(change)
            self._apply(change)

    # The setting `schedule`.

    @cached_property
    def _schedule(self) -> list[tuple[Length, Command]]:
        entries = []
        for number, (when, command) in enumerate(parse_schedule(self.ctx.schedule), 1):
            try:
                checked = self.check(command, step=0) if command.is_change else command
            except ConfigError as error:
                raise ConfigError(f"schedule: {command}: {error}.") from None
            entries.append((when, checked.model_copy(update={"id": f"{number} at {when.amount:g} {when.unit}"})))
        return entries

    def scheduled(self) -> list[Command]:
        """The schedule's commands for this step. Extending a run moves its percentages, but makes no change twice."""
        step = self._progress.step
        due = [command for when, command in self._schedule if self.rates.extent.step_at(when, "schedule") == step]
        if not due:
            return []
        made = [_schedule_key(change.command) for change in self.in_force if change.by == SCHEDULE]
        return [command for command in due if _schedule_key(command) not in made]

    def planned_step(self, when: Length) -> int:
        """The step of a time in the schedule, by the settings of this start."""
        return self._rates_for(self.config.ctx).extent.step_at(when, "schedule")

    def next_due(self, step: int) -> float:
        """The next step after this one at which a scheduled command or a recorded change is waiting."""
        steps = [self.rates.extent.step_at(when, "schedule") for when, _ in self._schedule]
        steps += [change.step for change in self._pending()]
        return min((due for due in steps if due > step), default=math.inf)


def _schedule_key(command: Command) -> tuple[str, str]:
    """A scheduled command and its time, whatever its place in the schedule."""
    return str(command), str(command.id).partition(" ")[2]

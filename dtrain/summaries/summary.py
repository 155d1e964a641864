"""The summary of a run: all that its journal says, except for curves and exhibits."""

import math
import secrets
from collections import deque
from contextlib import suppress
from operator import attrgetter
from typing import Annotated, Any

from pydantic import BaseModel, Field

from dtrain.link import display
from dtrain.link.command_line import Program
from dtrain.link.messages import RESERVED, Message, is_change
from dtrain.link.view import MALFORMED_ERRORS, View, parent_and_new_line, pop_after_step
from dtrain.utils.directions import direction

MAX_ACKS = 1000
MAX_ALERTS = 100
MAX_NOTICES = 100
SHOWN_ALERTS = 3
TRAIN_LOSS = "train_loss"  # what a run without validation is compared by
STUDY = "study"  # the sender of the commands that validate and stop a trial at a rung


class Parent(BaseModel):
    """The run and the step that a fork started from."""

    run: str
    step: int
    line: int = 0


class DeclaredSetting(BaseModel):
    """What a `start` message tells of a setting that a form may change; see config/form.py."""

    help: str = ""
    range: str = ""
    choices: tuple[str, ...] = ()
    live: bool = False
    fork: bool = False  # whether the command `fork` may give it
    app: bool = False  # whether it is the app's own


class StartMessage(BaseModel):
    """The fields of a `start` message."""

    name: str | None = None
    settings: dict[str, Any] = {}
    origins: dict[str, Any] = {}
    total: int | None = None
    steps_per_epoch: float | None = None
    rebatched: list[tuple[int, float, int]] = []  # as in `curves.Extent`
    workers: int | None = None
    device: str | None = None
    parameters: int | None = None
    best_metric: str | None = None
    best_mode: str | None = None
    task: str | None = None  # a digest of what the score is measured on
    parent: Parent | None = None
    command: list[str] | None = None
    cwd: str | None = None
    program: Program | None = None
    no_forks: str = "the run's trainer is of a version that starts no forks"
    declared: dict[str, DeclaredSetting] = {}
    mix: dict[str, float] = {}  # the weights that a Mix was made with

    def epochs_at(self, step: int | None) -> float | None:
        """The epochs done at a step of this start. A fork's parent may have had another number of steps in an epoch."""
        if step is None or not self.steps_per_epoch:
            return None
        since, epochs, _ = self.rebatched[-1] if self.rebatched else (0, 0.0, 0)
        return round(epochs + (step - since) / self.steps_per_epoch, 2)


class KeptCheckpoint(BaseModel):
    """One checkpoint in the list of a `save` message."""

    label: str
    step: int
    branch: int | None = None  # the step at which its branch was left
    line: int | None = None  # that it was written on
    score: float | None = None
    size: int | None = None
    why: list[str] = []

    @property
    def identity(self) -> str:
        """A name that stays, whereas the label gains the letter "a" when another checkpoint gets the same step."""
        return f"{self.label.removesuffix('a')} {self.line}"

    @property
    def place(self) -> str:
        """The name that means this checkpoint after any rollback. Earlier versions recorded only its letter."""
        if self.line is not None:
            return f"{self.step}@{self.line}"
        return f"{self.label}a" if self.label.isdecimal() else self.label


class AlertMessage(BaseModel):
    """The fields of an `alert` message. `back` labels the checkpoint that it suggests rolling back to."""

    step: int = Field(alias="s")
    kind: str
    text: str
    back: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None


class RunSummary(View):
    """A run's settings, commands, scores, checkpoints and alerts. It is small enough to keep for every run."""

    IGNORED = ("tb", "sys", "mon", "plan", "image", "text", "table", "confusion")

    def clear(self) -> None:
        super().clear()
        self.id = secrets.token_hex(8)  # tells the run from an earlier one in the same folder
        self.start = StartMessage()
        self.settings: dict[str, str] = {}  # as the last start had them, formatted as text
        self.state: Message = {}
        self.acks: deque[Message] = deque(maxlen=MAX_ACKS)
        self.abandoned: set[int] = set()  # the numbers of the commands that a rollback dropped
        self._line = 0  # the current line of history; each rollback begins a new one
        self._alerts_by_line: dict[int, deque[AlertMessage]] = {0: deque(maxlen=MAX_ALERTS)}
        self.checkpoints: list[KeptCheckpoint] = []  # the newest first
        self.pinned: int | None = None
        self._unrecovered: list[int] = []  # the steps of the checkpoints from before a harm that lasts
        self._judged_at = -1  # the step at which the trainer last listed those
        self.start_count = 0
        self.notices: dict[str, tuple[int, int]] = {}  # by text: the last start that said it, and the step
        self.rewound_at = 0.0  # the time of the last start or rollback
        self._bests: list[Message] = []  # each validation that was a new best
        self._last_validation: Message = {}
        self.rung_validations: list[Message] = []  # those that a study asked for, which are never a new best
        self.is_stopped_at_rung = False  # by its study, and not started or rolled back since
        self._train_loss: float | None = None  # of the latest row of the history
        self._row_step = 0

    @property
    def _is_unvalidated(self) -> bool:
        """Whether the run has no validation set. Only its end tells: it is validated there at the latest."""
        return self.state.get("state") == "finished" and not self._last_validation and self._train_loss is not None

    @property
    def metric(self) -> str | None:
        """The name of the metric that `score` is a value of."""
        if self._is_unvalidated:
            return TRAIN_LOSS
        goal = self.start.best_metric
        scores = self.best or (self.rung_validations[-1] if self.rung_validations else {})
        if goal in scores:
            return goal
        # With several validation sets, the run starts with "top1" as its goal and reports "set/top1".
        of_a_set = next((name for name in scores if name.endswith(f"/{goal}")), None)
        return of_a_set or next(filter(direction, scores), goal)  # as a run chooses that has no loss either

    @property
    def lower_is_better(self) -> bool:
        if self._is_unvalidated:
            return True
        mode = self.start.settings.get("best_mode") or direction(self.metric or "") or self.start.best_mode
        return mode == "min"

    @property
    def best(self) -> Message:
        """The message of the best validation, or an empty one."""
        return self._bests[-1] if self._bests else {}

    @property
    def score(self) -> float | None:
        """The value that the run is ranked by.

        A pruned trial has it in its final state, since it may have been stopped before any regular validation.
        """
        if self._is_unvalidated:
            return self._train_loss
        return finite_or_none(self.state.get("score", self.best.get(self.metric or "")))

    @property
    def changes(self) -> list[Message]:
        """The acks of the changes that the run's current line has."""
        return [ack for ack in self.acks if ack["ok"] and is_change(ack) and ack.get("n") not in self.abandoned]

    @property
    def alerts(self) -> deque[AlertMessage]:
        """The alerts of the steps that led to the run's current state."""
        return self._alerts_by_line[self._line]

    @property
    def top_alerts(self) -> list[AlertMessage]:
        """The alerts to show, out of those that still stand.

        There is one for each checkpoint to go back to: the latest that blames a change, or else the latest.
        """
        standing = filter(self._still_stands, reversed(self.alerts))
        by_checkpoint: dict[str | None, AlertMessage] = {}
        for alert in sorted(standing, key=lambda alert: (alert.kind != "worse", -alert.step)):
            by_checkpoint.setdefault(alert.back, alert)
        return list(by_checkpoint.values())[:SHOWN_ALERTS]

    def _still_stands(self, alert: AlertMessage) -> bool:
        """An alert stands for as long as the trainer says that its harm lasts, and most of them until a new best."""
        checkpoint = self.checkpoint(alert.back)
        if checkpoint and checkpoint.step in self._unrecovered:
            return True
        has_recovered = alert.kind == "worse" and self._judged_at > alert.step
        is_notice = alert.kind == "memory"
        return alert.step >= self.best.get("s", 0) and not (has_recovered or is_notice)

    def checkpoint(self, label: str | None) -> KeptCheckpoint | None:
        """Look a checkpoint up by its label.

        A label gains a letter when a second checkpoint has its step. Without the letter, it means the one on the
        current line.
        """
        on_line = {str(kept.step): kept for kept in self.checkpoints if kept.branch is None}
        return (on_line | {kept.label: kept for kept in self.checkpoints}).get(label or "")

    def _add(self, messages: list[Message]) -> None:
        for message in messages:
            with suppress(*MALFORMED_ERRORS):
                self._add_message(message["t"], message)

    def _add_message(self, kind: str, message: Message) -> None:
        if kind == "start":
            self._add_start(message)
        elif kind == "settings":
            self._add_reverted_settings(message)
        elif kind == "notice":
            self._add_notice(str(message["text"]), int(message["s"]))
        elif kind == "state":
            self.state = message
        elif kind == "ack":
            self._add_ack(message | {"ok": bool(message["ok"]), "a": message["a"], "s": int(message.get("s") or 0)})
        elif kind == "tm":
            self._last_validation = message
            if message.get("best"):
                self._bests.append(message | {"s": int(message["s"])})
        elif kind == "row":
            self._train_loss = finite_or_none(message["train"].get("loss"))
            self._row_step = int(message.get("s", 0))
        elif kind == "alert":
            self.alerts.append(AlertMessage.model_validate(message))
        elif kind == "save":
            kept = message.get("kept") or [{"label": str(step), "step": step} for step in message["checkpoints"]]
            self.checkpoints = sorted(map(KeptCheckpoint.model_validate, kept), key=lambda kept: -kept.step)
            self.pinned = message.get("pinned")
            self._unrecovered = list(message.get("unrecovered", ()))
            self._judged_at = int(message["s"]) if "unrecovered" in message else -1

    def _add_start(self, message: Message) -> None:
        known_parent = self.start.parent
        self.start = StartMessage.model_validate(message)
        self.start.parent = self.start.parent or known_parent
        self.settings = {name: display.setting_in_full(value) for name, value in self.start.settings.items()}
        self.state = {"state": "running"}
        if self.start.parent and not self.start_count:  # a fork's journal begins with its parent's changes
            for ack in self.acks:
                ack["inherited"] = True
        self.start_count += 1

    def _add_reverted_settings(self, message: Message) -> None:
        for name, (_, value) in message["changed"].items():
            self.start.settings[name] = value
            self.start.origins[name] = f"rollback to step {message['s']:,}"
            self.settings[name] = display.setting_in_full(value)

    def _add_notice(self, text: str, step: int) -> None:
        self.notices.pop(text, None)
        self.notices[text] = (self.start_count, step)
        if len(self.notices) > MAX_NOTICES:
            del self.notices[next(iter(self.notices))]

    def _add_ack(self, ack: Message) -> None:
        number = ack.get("n")
        if number in self.abandoned and ack["ok"]:  # the run has returned to the command's branch
            self.abandoned.remove(number)
            if any(earlier.get("n") == number for earlier in self.acks):
                return
        self.acks.append(ack)
        self.abandoned.update(ack.get("dropped", ()))
        if ack["ok"] and ack["a"] == "validate" and self._last_validation.get("s") == ack["s"]:
            ack["scores"] = {name: value for name, value in self._last_validation.items() if name not in RESERVED}
            if ack.get("by") == STUDY:
                self.rung_validations.append(self._last_validation)
        if ack["ok"] and (ack["a"], ack.get("by")) == ("stop", STUDY):
            self.is_stopped_at_rung = True

    def _rewind(self, step: int, cause: Message) -> None:
        self.rewound_at = float(cause["ts"])
        if step < self._row_step:
            self._train_loss = None
        self.is_stopped_at_rung = False
        pop_after_step(self._bests, step)
        pop_after_step(self.rung_validations, step)
        # The journal does not repeat a branch's alerts on a return to it, but the ack names the line.
        parent, line = parent_and_new_line(cause, self._line)
        alerts = self._alerts_by_line.get(parent, self.alerts).copy()
        pop_after_step(alerts, step, attrgetter("step"))
        self._line = line
        self._alerts_by_line[line] = alerts


def finite_or_none(value: Any) -> float | None:
    """The finite number that `value` is or spells, if any."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value) if math.isfinite(float(value)) else None
    return None

"""A run in brief: all that its journal says, except for curves and exhibits."""

import math
import secrets
from collections import deque
from contextlib import suppress
from operator import attrgetter
from typing import Annotated, Any

from pydantic import BaseModel, Field

from dtrain.link import display
from dtrain.link.messages import RESERVED, Message, is_change
from dtrain.link.view import MALFORMED, View, abandon, lines_joined, rewinds

MAX_ACKS = 1000
MAX_ALERTS = 100
SHOWN_ALERTS = 3
TRAIN_LOSS = "train_loss"  # what a run without validation is compared by
SAFEGUARDS = ("on_nan", "on_spike")  # they roll a run back unasked


class Parent(BaseModel):
    run: str
    step: int
    line: int = 0


class StartMessage(BaseModel):
    name: str | None = None
    settings: dict[str, Any] = {}
    origins: dict[str, Any] = {}
    total: int | None = None
    steps_per_epoch: float | None = None
    workers: int | None = None
    device: str | None = None
    parameters: int | None = None
    best_metric: str | None = None
    best_mode: str | None = None
    parent: Parent | None = None
    command: list[str] | None = None
    cwd: str | None = None


class KeptCheckpoint(BaseModel):
    label: str
    step: int
    branch: int | None = None  # the step at which its branch was left
    score: float | None = None
    size: int | None = None
    why: list[str] = []


class AlertMessage(BaseModel):
    step: int = Field(alias="s")
    kind: str
    text: str
    back: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None


class RunSummary(View):
    """Owns a run's settings, commands, scores, checkpoints and alerts. Small enough to keep for every run."""

    IGNORED = ("tb", "sys", "mon", "plan", "image", "text", "table", "confusion")

    def clear(self) -> None:
        super().clear()
        self.id = secrets.token_hex(8)  # tells the run from an earlier one in the same folder
        self.start = StartMessage()
        self.settings: dict[str, str] = {}  # as the last start had them, spelled
        self.state: Message = {}
        self.acks: deque[Message] = deque(maxlen=MAX_ACKS)
        self.abandoned: set[int] = set()  # the numbers of the commands that a rollback dropped
        self._line = 0  # each rollback begins a new one
        self._alerts_by_line: dict[int, deque[AlertMessage]] = {0: deque(maxlen=MAX_ALERTS)}
        self.checkpoints: list[KeptCheckpoint] = []  # the newest first
        self.pinned: int | None = None
        self.branch_points: dict[int, int] = {}  # the step at which a branch was left: the step where it began
        self.rollbacks: dict[int, Message] = {}  # their acks, by the line that each began
        self.rewound_at = 0.0  # the time of the last start or rollback
        self._bests: list[Message] = []
        self._validation: Message = {}
        self._train_loss: float | None = None  # of the latest row of the history
        self._common_step = math.inf

    @property
    def _is_unvalidated(self) -> bool:
        """Only its end tells: a run that has a validation set is validated there at the latest."""
        return self.state.get("state") == "finished" and not self._validation and self._train_loss is not None

    @property
    def metric(self) -> str | None:
        if self._is_unvalidated:
            return TRAIN_LOSS
        # With several validation sets, the run starts with "top1" as its goal and reports "set/top1".
        goal, best = self.start.best_metric, self.best
        return goal if goal in best else next((name for name in best if name.endswith(f"/{goal}")), goal)

    @property
    def lower_is_better(self) -> bool:
        return self._is_unvalidated or self.start.best_mode == "min"

    @property
    def best(self) -> Message:
        return self._bests[-1] if self._bests else {}

    @property
    def score(self) -> float | None:
        """A pruned trial has its own, since it may have been stopped before any regular validation."""
        if self._is_unvalidated:
            return self._train_loss
        return finite(self.state.get("score", self.best.get(self.metric or "")))

    @property
    def changes(self) -> list[Message]:
        """The acks of the changes that the run's current line has."""
        return [ack for ack in self.acks if ack["ok"] and is_change(ack) and ack.get("n") not in self.abandoned]

    @property
    def alerts(self) -> deque[AlertMessage]:
        """Those of the steps that led to the present."""
        return self._alerts_by_line[self._line]

    @property
    def foremost_alerts(self) -> list[AlertMessage]:
        """Of those since the best score, one for each way back: the latest that blames a change, or else the latest."""
        standing = (alert for alert in self.alerts if alert.step >= self.best.get("s", 0))
        by_way_back: dict[str | None, AlertMessage] = {}
        for alert in sorted(standing, key=lambda alert: (alert.kind != "worse", -alert.step)):
            by_way_back.setdefault(alert.back, alert)
        return list(by_way_back.values())[:SHOWN_ALERTS]

    def checkpoint(self, label: str | None) -> KeptCheckpoint | None:
        """A label gains a letter when a second checkpoint has its step. Without, it means the one on the line."""
        on_line = {str(kept.step): kept for kept in self.checkpoints if kept.branch is None}
        return (on_line | {kept.label: kept for kept in self.checkpoints}).get(label or "")

    def _add(self, messages: list[Message]) -> None:
        for message in messages:
            with suppress(*MALFORMED):
                self._add_message(message["t"], message)

    def _add_message(self, kind: str, message: Message) -> None:
        if kind == "start":
            parent, self.start = self.start.parent, StartMessage.model_validate(message)
            self.start.parent = self.start.parent or parent
            self.settings = {name: display.spell(value) for name, value in self.start.settings.items()}
            self.state = {"state": "running"}
        elif kind == "rewind":
            self._common_step = message["s"]
        elif kind == "state":
            self.state = message
        elif kind == "ack":
            self._add_ack(message | {"ok": bool(message["ok"]), "a": message["a"], "s": int(message.get("s") or 0)})
        elif kind == "tm":
            self._validation = message
            if message.get("best"):
                self._bests.append(message | {"s": int(message["s"])})
        elif kind == "row":
            self._train_loss = finite(message["train"].get("loss"))
        elif kind == "alert":
            self.alerts.append(AlertMessage.model_validate(message))
        elif kind == "save":
            kept = message.get("kept") or [{"label": str(step), "step": step} for step in message["checkpoints"]]
            self.checkpoints = sorted(map(KeptCheckpoint.model_validate, kept), key=lambda kept: -kept.step)
            self.pinned = message.get("pinned")

    def _add_ack(self, ack: Message) -> None:
        if (number := ack.get("n")) in self.abandoned and ack["ok"]:  # the run has returned to the command's branch
            self.abandoned.remove(number)
            self.acks = deque((earlier for earlier in self.acks if earlier.get("n") != number), MAX_ACKS)
        self.acks.append(ack)
        self.abandoned.update(dropped := ack.get("dropped", ()))
        if ack["ok"] and ack["a"] == "validate" and self._validation.get("s") == ack["s"]:
            ack["scores"] = {name: value for name, value in self._validation.items() if name not in RESERVED}
        if rewinds(ack):
            self.branch_points[ack["left"]] = int(min(self._common_step, ack["s"]))
            self._common_step, self.rollbacks[self._line] = math.inf, ack
            if ack.get("by") in SAFEGUARDS:
                text = f"`{ack['by']}` {display.outcome(ack)}" + ", and dropped the changes since" * bool(dropped)
                self.alerts.append(AlertMessage(s=ack["s"], kind="rollback", text=f"{text}."))

    def _rewind(self, step: int, cause: Message) -> None:
        self.rewound_at, self._train_loss = float(cause["ts"]), None
        abandon(self._bests, step)
        # The journal does not repeat a branch's alerts on a return to it, but the ack names the line.
        parent, line = lines_joined(cause, self._line)
        alerts = self._alerts_by_line.get(parent, self.alerts).copy()
        abandon(alerts, step, attrgetter("step"))
        self._line, self._alerts_by_line[line] = line, alerts


def finite(value: Any) -> float | None:
    """The finite number that `value` is or spells, if any."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value) if math.isfinite(float(value)) else None
    return None

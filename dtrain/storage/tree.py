"""A run's checkpoints as a tree: which of them led to the present, which are pinned, and where a rollback goes.

Training goes along a *line*. A run begins on line 0, and each rollback starts a new line at the checkpoint that it goes
to. What a rollback leaves behind is a *branch*. Nothing here touches a file.
"""

import math
import re
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from dtrain.config.spec import FORMAT
from dtrain.errors import ConfigError

MAX_BRANCHES = 3  # the latest are kept
LATEST_PINS = 5
UNRECOVERED_PINS = 5
MAX_CAUSES = 8  # of one pin
FROZEN = "frozen"  # the folder of what checkpoints share

Route = dict[int, float]  # the way to a checkpoint: the last step on each line that leads there
Tip = tuple[int, int]  # the line and the step at which a branch was left


def frozen_name(entry: str) -> str:
    """The name of the file, or for sharded tensors the folder, that an entry of `Info.frozen` stands for."""
    return entry if "." in entry else f"{entry}.pt"


class Info(BaseModel):
    """A checkpoint's metadata: its info.json, and what its folder's name says."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    step: int
    line: int = 0
    epoch: float | None = None
    valid: dict[str, float] = {}  # the metrics of a validation at this very step
    best_step: int | None = None
    fallback_step: int | None = None  # what `on_nan` would go back to from here
    frozen: list[str] = []  # the shared files of frozen tensors that it refers to
    whole: bool = True  # whether model.pt refers to none of them, and to no shards
    settled: bool = Field(default=True, exclude=True)  # False if the validation at its step is still to be run
    letter: str = Field(default="a", exclude=True)  # tells apart the checkpoints of one step
    size: int = Field(default=0, exclude=True)  # bytes

    @property
    def name(self) -> str:
        """The name of the checkpoint's folder."""
        name = f"step-{self.step:08d}"
        if self.letter != "a":
            name += f"-{self.letter}"
        if not self.settled:
            name += "-unsettled"
        return name


class Pin(BaseModel):
    """A hold on the checkpoint from just before a change or a loss spike, with how good the run was then."""

    line: int
    step: int
    causes: list[str]
    spike: bool = False
    suspect: bool = False  # whether a cause could do harm, which a new length cannot
    undoable: bool = False  # whether a live run that goes back to it takes back such a cause
    was: dict[str, Any] = {}  # the earlier values of settings that only a new start can take back
    lr: float = 0.0
    metric: str = ""
    sign: int = 1  # 1 if a higher score is better
    score: float | None = None  # of the latest validation
    loss: float | None = None  # the usual training loss
    ceiling: float | None = None  # a training loss that would be clearly worse
    peak: float | None = None  # the highest recent training loss
    worse: bool = False  # whether the run became clearly worse after it
    recovered: bool = False  # whether the run has scored as well again


class Move(NamedTuple):
    """A rollback's plan: the new `line` begins at `step` of the line `parent`."""

    line: int
    parent: int
    step: int
    common: int  # the last step that it shares with the line that it leaves
    left: int  # the step at which the run was
    undo: str | None  # the label of the checkpoint that it leaves


class Tree(BaseModel):
    """A run's lines, branches and pins, as tree.json holds them, with the checkpoints that are on the disk."""

    lines: list[tuple[int, int]] = []  # where each after the first began: a line and a step
    tips: list[Tip] = []
    pins: list[Pin] = []
    metric: str = "loss"  # what picks the best
    sign: int = -1
    scored_after: int = -1  # in a fork with another model or validation set, earlier scores do not compare
    infos: list[Info] = Field(default=[], exclude=True)
    rollback_target: Info | None = Field(default=None, exclude=True)  # where a rollback that is under way goes
    being_forked: list[Info] = Field(default=[], exclude=True)  # by forks that have yet to copy them

    @property
    def head(self) -> int:
        """The line that the run is on."""
        return len(self.lines)

    def route(self, line: int | None = None, step: float = math.inf) -> Route:
        """The route to a step of a line, by default to the present."""
        if line is None:
            line = self.head
        route = {line: step}
        while line:
            line, began = self.lines[line - 1]
            step = min(step, began)
            route[line] = step
        return route

    def along(self, route: Route | None = None) -> list[Info]:
        """The checkpoints on a route, oldest first. Of two of one step, the later stands for both."""
        route = route or self.route()
        on_route = [info for info in self.infos if info.step <= route.get(info.line, -1)]
        on_route.sort(key=lambda info: (info.step, info.settled, info.line, info.letter))
        return list({info.step: info for info in on_route}.values())

    def ancestor(self, info: Info, step: int | None) -> Info | None:
        """The checkpoint of `step` on the way to `info`, if it is kept."""
        return next((other for other in self.along(self.route(info.line, info.step)) if other.step == step), None)

    def latest(self) -> Info | None:
        return next(reversed(self.along()), None)

    def best(self) -> Info | None:
        """The best of the checkpoints that led to the present."""
        latest = self.latest()
        return self.ancestor(latest, latest.best_step) if latest else None

    def at(self, line: int, step: int) -> Info | None:
        """The checkpoint at a step of a line, if it is kept."""
        return next((info for info in self.along(self.route(line, step)) if info.step == step), None)

    # Naming.

    def label(self, info: Info) -> str:
        """A checkpoint's name in commands: its step, with a letter unless it is the only one that the step has had."""
        is_ambiguous = any(other.step == info.step and other.letter != "a" for other in self.infos)
        return f"{info.step}{info.letter}" if is_ambiguous else str(info.step)

    def find(self, label: str | int, tips_first: bool = False) -> Info:
        """The checkpoint that has a label. Raises ConfigError if there is none.

        A bare step means the one that led to the present, or with `tips_first` the end of a branch.
        """
        if match := re.fullmatch(r"(\d+)([a-z]?)", str(label)):
            tips = [info for tip in reversed(self.tips) if (info := self.at(*tip))]
            preferred = tips + self.along() if tips_first else self.along() + tips
            for info in preferred + sorted(self.infos, key=lambda info: -info.line):
                if info.step == int(match[1]) and match[2] in ("", info.letter):
                    return info
        in_order = sorted(self.infos, key=lambda info: (info.step, info.letter))
        known = ", ".join(dict.fromkeys(map(self.label, in_order)))
        raise ConfigError(f"there is no checkpoint of step {label}; there are: {known or 'none'}")

    def fork_point(self, at: str) -> Tip:
        """The line and the step that the command `fork` means by "now", "best", a label, or STEP@LINE."""
        if "@" in at:
            step, line = map(int, at.split("@"))
            if line > self.head:
                raise ConfigError(f"the run has no line {line}")
            return line, step
        named = {"now": self.latest(), "best": self.best() or self.latest()}
        info = named[at] if at in named else self.find(at)
        if not info:
            raise ConfigError("the run has no checkpoint yet")
        return info.line, info.step

    # Pins.

    def pins_along(self, route: Route | None = None, spikes: bool = False) -> list[Pin]:
        """The pins that hold on a route: the latest few, and the earliest few that the run has not recovered from."""
        route = route or self.route()
        pins = [pin for pin in self.pins if pin.spike == spikes and pin.step < route.get(pin.line, 0)]
        latest = pins[-1:] if spikes else pins[-LATEST_PINS:]
        unrecovered = sorted((pin for pin in pins if not pin.recovered), key=lambda pin: not pin.worse)
        earliest = unrecovered[:1] if spikes else unrecovered[:UNRECOVERED_PINS]
        return [pin for pin in pins if pin in earliest or pin in latest]

    def pinned(self, pin: Pin) -> Info | None:
        return self.at(pin.line, pin.step)

    def add_pin(self, pin: Pin) -> None:
        """Add a pin, or merge it into the one at its step, and drop those that no longer hold."""
        for twin in self.pins:
            if (twin.line, twin.step, twin.spike) == (pin.line, pin.step, pin.spike):
                twin.causes = list(dict.fromkeys(twin.causes + pin.causes))[-MAX_CAUSES:]
                twin.was = pin.was | twin.was
                twin.suspect |= pin.suspect
                twin.undoable |= pin.undoable
                return
        self.pins.append(pin)
        routes = [self.route(), *(self.route(*tip) for tip in self.tips)]
        held = [pin for route in routes for spikes in (False, True) for pin in self.pins_along(route, spikes)]
        self.pins = [pin for pin in self.pins if pin in held]

    def culprit(self) -> Pin | None:
        """The pin of the first change that made the run clearly worse, unless the run has recovered."""
        return next((pin for pin in self.pins_along() if pin.worse and not pin.recovered), None)

    # Going back.

    def rollback_target_for(self, label: str | int | None, now: int) -> Info:
        """The checkpoint that the command `rollback`, with or without a label, goes to from the step `now`."""
        if label == "best":
            if not (best := self.best()):
                raise ConfigError("the run has no best checkpoint, since no validation has scored one. Give a step")
            return best
        if label is not None:
            return self.find(label, tips_first=True)
        if pinned := self.pinned_rollback_target():
            return pinned
        earlier = [info for info in self.along() if info.step < now]
        return earlier[-1] if earlier else self.find(now)

    def pinned_rollback_target(self) -> Info | None:
        """The pinned checkpoint that a bare `rollback` goes to, if there is one.

        It is the one before the change that was blamed for making the run worse. Failing that, it is the one before the
        latest change, even a harmless one, and then the one before a spike that the run has not recovered from.
        """
        changes = reversed(self.pins_along())
        spikes = [pin for pin in self.pins_along(spikes=True) if not pin.recovered]
        for pin in (self.culprit(), *changes, *spikes):
            if pin and (info := self.pinned(pin)):
                return info
        return None

    def plan(self, target: Info, now: int) -> Move:
        """Describe a rollback from the step `now`, without making it."""
        here = self.route(step=now)
        there = self.route(target.line, target.step)
        shared_line = max(here.keys() & there.keys())
        latest = self.latest()
        undo = self.label(latest) if latest and latest.step > there.get(latest.line, -1) else None
        common = int(min(here[shared_line], there[shared_line]))
        return Move(self.head + 1, target.line, target.step, common, now, undo)

    def switch(self, parent: int, step: int) -> None:
        """Begin a new line. What the run leaves becomes a branch, and a branch that it returns to is none any more."""
        tips = list(self.tips)
        if latest := self.latest():
            tips.append((latest.line, latest.step))
        self.lines.append((parent, step))
        self.rollback_target = None
        tips = [tip for tip in dict.fromkeys(tips) if not _lies_on(tip, self.route())]
        # A tip that lies on the way to another is no branch of its own, and is kept only while it is the last.
        ends = [tip for tip in tips if not any(other != tip and _lies_on(tip, self.route(*other)) for other in tips)]
        self.tips = [tip for tip in tips if tip in ends[-MAX_BRANCHES:] or tip == tips[-1]]

    def replay_rollbacks(self, acks: list[dict[str, Any]]) -> bool:
        """Make the rollbacks that the journal has and the tree lacks, and return whether there were any."""
        head = self.head
        for ack in acks:
            if ack["line"] == self.head + 1:
                self.switch(ack["parent"], ack["s"])
        return self.head > head

    def add_missing_lines(self) -> None:
        """Take each line that neither tree.json nor the journal knows to go on from the one before it."""
        for line in range(self.head + 1, max((info.line for info in self.infos), default=0) + 1):
            first = min((info.step for info in self.infos if info.line >= line), default=0)
            self.lines.append((line - 1, first - 1))


def _lies_on(tip: Tip, route: Route) -> bool:
    line, step = tip
    return step <= route.get(line, -1)

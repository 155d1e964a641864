"""A run's checkpoints as a tree: which of them led to the present, which are kept and why, and where a rollback goes.

Training goes along a *line*. A run begins on line 0, and each rollback starts a new line at the checkpoint that it goes
to. What a rollback leaves behind is a *branch*. Nothing here touches a file.
"""

import math
import re
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from dtrain.config.spec import FORMAT
from dtrain.errors import ConfigError

BRANCHES = 3  # the latest are kept
LATEST_PINS, UNRECOVERED_PINS = 5, 5
MAX_SPACED = 4
FROZEN = "frozen"  # the folder of what checkpoints share

Route = dict[int, float]  # the last step on each line that leads somewhere


def frozen_name(entry: str) -> str:
    """Of the file, or for sharded tensors the folder, that an entry of `Info.frozen` stands for."""
    return entry if "." in entry else f"{entry}.pt"


class Info(BaseModel):
    """What is known of a checkpoint without loading it: its info.json, and what its folder's name says."""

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
        return f"step-{self.step:08d}" + f"-{self.letter}" * (self.letter != "a") + "-unsettled" * (not self.settled)


class Pin(BaseModel):
    """Keeps the checkpoint of `step`, from just before a change or a loss spike, and remembers how good the run was."""

    line: int
    step: int
    causes: list[str]
    spike: bool = False
    suspect: bool = False  # whether a cause could do harm, which a new length cannot
    undoable: bool = False  # whether a live run that goes back to it takes back such a cause
    was: dict[str, Any] = {}  # the settings that only a new start can take back
    lr: float = 0.0
    metric: str = ""
    sign: int = 1  # 1 if a higher score is better
    score: float | None = None  # of the latest validation
    loss: float | None = None  # the usual training loss
    ceiling: float | None = None  # and one that would be clearly worse
    peak: float | None = None  # and the highest of late
    worse: bool = False  # whether the run became clearly worse after it
    recovered: bool = False  # whether the run has scored as well again


class Move(NamedTuple):
    """A rollback: the new `line` begins at `step` of the line `parent`."""

    line: int
    parent: int
    step: int
    common: int  # the last step that it shares with the line that it leaves
    left: int
    undo: str | None  # the label of the checkpoint that it leaves


class Tree(BaseModel):
    """Owns the lines, the branches and the pins, which tree.json holds, and the rules for keeping checkpoints."""

    lines: list[tuple[int, int]] = []  # where each after the first began: a line and a step
    tips: list[tuple[int, int]] = []  # the line and the step at which each branch was left
    pins: list[Pin] = []
    metric: str = "loss"  # what picks the best
    sign: int = -1
    scored_after: int = -1  # in a fork with another model or validation set, earlier scores do not compare
    infos: list[Info] = Field(default=[], exclude=True)
    bound_for: Info | None = Field(default=None, exclude=True)  # where a rollback that is under way goes

    @property
    def head(self) -> int:
        """The line that the run is on."""
        return len(self.lines)

    def route(self, line: int | None = None, step: float = math.inf) -> Route:
        """What leads to a step of a line, or else to the present."""
        route = {(line := self.head if line is None else line): step}
        while line:
            line, began = self.lines[line - 1]
            route[line] = step = min(step, began)
        return route

    def along(self, route: Route | None = None) -> list[Info]:
        """The checkpoints on a route, oldest first. Of two of one step, the later stands for both."""
        route = route or self.route()
        found = (info for info in self.infos if info.step <= route.get(info.line, -1))
        return list({i.step: i for i in sorted(found, key=lambda i: (i.step, i.settled, i.line, i.letter))}.values())

    def before(self, info: Info, step: int | None) -> Info | None:
        """The checkpoint of a step on the way to another."""
        return next((other for other in self.along(self.route(info.line, info.step)) if other.step == step), None)

    def latest(self) -> Info | None:
        return next(reversed(self.along()), None)

    def best(self) -> Info | None:
        """Of the checkpoints that led to the present."""
        return self.before(latest, latest.best_step) if (latest := self.latest()) else None

    def _tip(self, tip: tuple[int, int]) -> Info | None:
        return next((info for info in self.along(self.route(*tip)) if info.step == tip[1]), None)

    # Naming.

    def label(self, info: Info) -> str:
        """The word that names it in a command: its step, with a letter unless it is the only one there has been."""
        return (
            f"{info.step}{info.letter * any(other.step == info.step and other.letter != 'a' for other in self.infos)}"
        )

    def find(self, label: str | int, tips_first: bool = False) -> Info:
        """A bare step means the checkpoint that led to the present, or with `tips_first` the end of a branch."""
        named = re.fullmatch(r"(\d+)([a-z]?)", str(label))
        tips = [info for tip in reversed(self.tips) if (info := self._tip(tip))]
        order = [*tips * tips_first, *self.along(), *tips, *sorted(self.infos, key=lambda i: -i.line)]
        for info in order if named else ():
            if named and info.step == int(named[1]) and named[2] in ("", info.letter):
                return info
        known = ", ".join(dict.fromkeys(map(self.label, sorted(self.infos, key=lambda i: (i.step, i.letter)))))
        raise ConfigError(f"there is no checkpoint of step {label}; there are: {known or 'none'}")

    # Pins.

    def pins_along(self, route: Route | None = None, spikes: bool = False) -> list[Pin]:
        """Those that hold: the latest few, and the earliest few that the run has not recovered from."""
        route = route or self.route()
        pins = [pin for pin in self.pins if pin.spike == spikes and pin.step < route.get(pin.line, 0)]
        latest, earliest = (1, 1) if spikes else (LATEST_PINS, UNRECOVERED_PINS)
        held = sorted((pin for pin in pins if not pin.recovered), key=lambda pin: not pin.worse)[:earliest]
        return [pin for pin in pins if pin in held or pin in pins[-latest:]]

    def pinned(self, pin: Pin) -> Info | None:
        return self._tip((pin.line, pin.step))

    def add_pin(self, pin: Pin) -> None:
        """Changes at one step share a pin."""
        for twin in self.pins:
            if (twin.line, twin.step, twin.spike) == (pin.line, pin.step, pin.spike):
                twin.causes, twin.was = [*dict.fromkeys(twin.causes + pin.causes)][-8:], pin.was | twin.was
                twin.suspect, twin.undoable = twin.suspect or pin.suspect, twin.undoable or pin.undoable
                return
        self.pins = [*self.pins, pin]
        routes = [self.route(), *(self.route(*tip) for tip in self.tips)]
        held = [pin for route in routes for spikes in (False, True) for pin in self.pins_along(route, spikes)]
        self.pins = [pin for pin in self.pins if pin in held]

    def culprit(self, route: Route | None = None) -> Pin | None:
        """The first change that made the run clearly worse, unless the run has recovered."""
        return next((pin for pin in self.pins_along(route) if pin.worse and not pin.recovered), None)

    # Going back.

    def way_back(self) -> Info | None:
        """Before the change that made the run clearly worse, or else before the latest change, or a spike."""
        spikes = (pin for pin in self.pins_along(spikes=True) if not pin.recovered)
        pins = filter(None, [self.culprit(), *reversed(self.pins_along()), *spikes])
        return next(filter(None, map(self.pinned, pins)), None)

    def target(self, label: str | int | None, now: int) -> Info:
        """Where `rollback` goes. Without a label or a change to undo, that is the latest checkpoint before `now`."""
        if label == "best" and (best := self.best()):
            return best
        if label is not None:
            return self.find(label, tips_first=True)
        earlier = [info for info in self.along() if info.step < now]
        return self.way_back() or (earlier[-1] if earlier else self.find(now))

    def plan(self, target: Info, now: int) -> Move:
        here, there = self.route(step=now), self.route(target.line, target.step)
        shared = max(here.keys() & there.keys())
        latest = self.latest()
        undo = self.label(latest) if latest and latest.step > there.get(latest.line, -1) else None
        return Move(self.head + 1, target.line, target.step, int(min(here[shared], there[shared])), now, undo)

    def switch(self, parent: int, step: int) -> None:
        """Begin a new line. What the run leaves becomes a branch, and a branch that it returns to is none any more."""
        tips = [*self.tips, *([(latest.line, latest.step)] if (latest := self.latest()) else [])]
        self.lines, self.bound_for = [*self.lines, (parent, step)], None
        route = self.route()
        tips = [tip for tip in dict.fromkeys(tips) if tip[1] > route.get(tip[0], -1)]
        # One that lies on the way to another is no branch of its own, and is kept only while it is the last.
        ends = [tip for tip in tips if not any(o != tip and tip[1] <= self.route(*o).get(tip[0], -1) for o in tips)]
        self.tips = [tip for tip in tips if tip in ends[-BRANCHES:] or tip == tips[-1]]

    def finish(self, rollbacks: list[dict[str, Any]]) -> bool:
        """A rollback holds once the journal has its ack. Make those that the tree lacks, and say if there were any."""
        head = self.head
        for ack in rollbacks:
            if ack["line"] == self.head + 1:
                self.switch(ack["parent"], ack["s"])
        return self.head > head

    def add_missing_lines(self) -> None:
        """Where neither tree.json nor the journal tells, each line is taken to go on from the one before it."""
        for line in range(self.head + 1, max((info.line for info in self.infos), default=0) + 1):
            first = min((info.step for info in self.infos if info.line >= line), default=0)
            self.lines.append((line - 1, first - 1))

    # Keeping.

    def reasons(self, keep: int) -> dict[str, list[str]]:
        """Why each checkpoint is kept, by name. The others may be deleted."""
        why: dict[str, list[str]] = {}

        def hold(info: Info | None, reason: str, only_if_none: bool = False) -> None:
            if info and not (only_if_none and info.name in why):
                why.setdefault(info.name, []).append(reason)

        along = self.along()
        hold(self.latest(), "latest")
        hold(self.best(), "best")
        hold(self.bound_for, "being rolled back to")
        for pin in (*self.pins_along(), *self.pins_along(spikes=True)):
            hold(self.pinned(pin), f"before {', '.join(pin.causes)}")
        for info in along[-keep:]:
            hold(info, "recent", only_if_none=True)
        for info in _spaced(along, min(keep - 1, MAX_SPACED), keep):
            hold(info, "older", only_if_none=True)
        for tip in self.tips:
            hold(self._tip(tip), f"branch left at {tip[1]:,}")
            if end := self._tip(tip):
                hold(self.before(end, end.best_step), f"best of the branch left at {tip[1]:,}", only_if_none=True)
            for pin in (pin for pin in self.pins_along(self.route(*tip)) if not pin.recovered):
                hold(self.pinned(pin), f"before {', '.join(pin.causes)} on a branch", only_if_none=True)
        scored = [info for info in self.infos if math.isfinite(info.valid.get(self.metric, math.nan))]
        scored = [info for info in scored if info.step > self.scored_after]
        champion = max(scored, key=lambda i: (self.sign * i.valid[self.metric], i.name in why, -i.step), default=None)
        hold(champion, "best of all branches", only_if_none=True)
        # A run that goes back to a checkpoint needs these two again.
        for info in [info for info in self.infos if info.name in why]:
            hold(self.before(info, info.fallback_step), f"on_nan's fallback from {info.step:,}", only_if_none=True)
        for info in [info for info in self.infos if info.name in why]:
            hold(self.before(info, info.best_step), f"best up to {info.step:,}", only_if_none=True)
        return why

    def listing(self, keep: int) -> list[dict[str, object]]:
        """The checkpoints as `dtrain ctl` and the dashboard show them: those that led to the present first."""
        why, along, rows = self.reasons(keep), self.along(), []
        for info in sorted(
            self.infos, key=lambda info: (info not in along, info not in along and info.line, info.step)
        ):
            ends = (tip[1] for tip in self.tips if info in self.along(self.route(*tip)))
            branch = None if info in along else next(ends, info.step)
            row = {"label": self.label(info), "step": info.step, "branch": branch, "score": info.valid.get(self.metric)}
            rows += [row | {"size": info.size, "why": why[info.name]}] if info.name in why else []
        return rows


def _spaced(along: list[Info], count: int, keep: int) -> list[Info]:
    """So many of all but the last `keep`, at distances that widen towards the past."""
    older = along[:-keep]
    while len(older) > count:
        steps, now = [0, *(info.step for info in older), along[-keep].step], along[-1].step
        # Drop the one whose loss leaves the shortest gap, for how long ago it lies.
        gaps = [(steps[i + 2] - steps[i]) / math.sqrt(now - steps[i + 1]) for i in range(len(older))]
        del older[gaps.index(min(gaps))]
    return older

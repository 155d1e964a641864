"""The sync point: all that happens between two steps, about five times a second.

In order: the ranks combine their metrics and look for a non-finite loss; whatever the settings ask for at this step
is done; then the ranks agree on commands, on stopping, and on the next sync point. Only the last part depends on
the clock, and it leaves the weights alone unless a command says otherwise.
"""

import math
from collections import deque
from time import monotonic, sleep
from typing import NamedTuple

from dtrain.errors import ConfigError, Diverged, Error
from dtrain.link.messages import Command
from dtrain.parts import checkpoint
from dtrain.steering import orders
from dtrain.tools.profile import Profiler
from dtrain.training import goal, recovery
from dtrain.training.loop import Loop
from dtrain.training.milestones import Milestones
from dtrain.training.signals import Signals

REPLICA_SECONDS = 10.0
PAUSE_SECONDS = 0.05
PROFILE_STEPS = 10

Request = tuple[Command, str]  # with its source


class _Word(NamedTuple):
    """What each rank brings to the agreement. Any rank can stop the run; in the rest, the chief's word holds."""

    stop: str
    asked: list[Request]  # by hooks and the schedule
    received: list[Request]  # from outside
    changes: int  # in force
    stride: int
    save: bool
    compare: bool


class SyncPoint:
    def __init__(self, loop: Loop, signals: Signals) -> None:
        self.loop, self.signals = loop, signals
        self.run, self.parts, self.steering = loop.run, loop.run.parts, loop.run.steering
        self.end: tuple[str, str] | None = None  # the last state and its reason
        self._milestones = Milestones(self.run, loop.hooks, lambda: signals.received)
        self._asked: list[Request] = []
        self._inbox: deque[Command] = deque()
        self._agreed: deque[Request] = deque()
        self._paused = False
        self._planned: object = None
        self._to_profile: list[Request] = []
        self._profiler: Profiler | None = None
        self._began = self._compared = monotonic()

    def wake(self) -> None:
        """A single process need not wait for the agreed step."""
        if self.parts.cluster.size == 1:
            self.loop.due = 0

    def receive(self, command: Command) -> None:
        """Take a command from another thread."""
        self._inbox.append(command)
        self.wake()

    def ask(self, command: Command, by: str) -> None:
        """Take a command from a hook or the schedule. A change is made at once, on the rank that asks."""
        if self.loop.hooks.muted:
            return
        step = self.parts.progress.step
        if command.is_change:
            self.steering.change(self.run.controls.check(step, command), by, step)
        else:
            self._asked.append((command, by))
            self.wake()

    def __call__(self) -> bool:
        """Returns whether the loop may go on with its next batch."""
        progress = self.parts.progress
        self._finish_profile()
        self.loop.report()
        if not progress.settled:
            self._milestones.settle(self._run_schedule)
        self._agree()
        while self._paused and not self.end and progress is self.parts.progress:
            sleep(PAUSE_SECONDS)
            self._agree()
        going_on = not self.end and progress is self.parts.progress  # a rollback brings another Progress
        if going_on and self._to_profile:
            self._profiler = Profiler(self.parts)
        self.run.pace.start_lap()
        return going_on

    def _run_schedule(self) -> None:
        for command in self.steering.scheduled(self.parts.progress.step):
            self.ask(command, orders.SCHEDULE)

    def _agree(self) -> None:
        run = self.run
        run.catch_up()
        self.loop.due = math.inf  # from here on, `wake` is noticed
        word = self._exchange()
        if word.compare:
            checkpoint.check_replicas(self.parts)
            self._compared = monotonic()
        stop = word.stop
        self._agreed += word.asked + word.received
        while self._agreed:
            command, by = self._agreed[0]
            try:
                if stop and not self.parts.progress.settled:
                    raise ConfigError("the run is stopping")
                stop = self._obey(command, by) or stop
            except ConfigError as error:
                self.steering.answer(command, by, self.parts.progress.step, why=str(error))
            self._agreed.popleft()
            run.bulletin.acks()
        run.bulletin.acks()

        progress = self.parts.progress
        limit = progress.settled and (stop or not self._paused) and goal.reached(self.parts)
        if word.stop.startswith("SIG"):
            self.signals.received = word.stop
        if word.save or limit or stop:
            run.save()  # which may raise Diverged, so the end is set only now
            self.end = ("finished", limit) if limit else ("stopped", stop) if stop else None
        if self._planned != (planned := self.steering.in_force[-1:]):
            self._planned = planned
            run.bulletin.plan()
        run.bulletin.status()
        run.poll_save()
        stride = PROFILE_STEPS if self._to_profile else word.stride
        due = min(progress.step + stride, self.steering.next_due(progress.step), self._milestones.next_due())
        self.loop.due = min(self.loop.due, due)

    def _exchange(self) -> _Word:
        run, ctx, now = self.run, self.run.controls.ctx, monotonic()
        own = _Word(
            stop=self.signals.received or ("time_limit" if now - self._began > (ctx.time_limit or math.inf) else ""),
            asked=self._asked,
            received=[(self._inbox.popleft(), orders.USER) for _ in range(len(self._inbox))],
            changes=len(self.steering.in_force),
            stride=run.pace.stride,
            save=now - run.saved_at > 60 * (ctx.save_minutes or math.inf),
            compare=now - self._compared > REPLICA_SECONDS,
        )
        self._asked = []
        words = self.parts.cluster.exchange(own)
        if len({word.changes for word in words}) > 1:
            raise Error("A hook changed the rate or a setting on some ranks only. It must do the same on every rank.")
        asked = list(words[0].asked)
        for word in words[1:]:  # what several ranks ask for is done once
            asked += [request for request in word.asked if request not in asked]
        return words[0]._replace(stop=next(filter(None, (word.stop for word in words)), ""), asked=asked)

    def _obey(self, command: Command, by: str) -> str:
        """Returns a reason to stop, if the command is one. Raises ConfigError to refuse it."""
        run, step = self.run, self.parts.progress.step
        if command.is_change:
            command = run.controls.check(step, command)
            run.save(pin=True)
            self.steering.change(command, by, step)
        elif command.a == "rollback":
            run.rollback(command, by)
            self._planned = None
        elif command.a == "profile":
            if self._paused:
                raise ConfigError("the run is paused")
            self._to_profile.append((command, by))
        else:
            if command.a in ("pause", "resume"):
                self._pause(command.a == "pause")
            elif command.a in ("save", "stop"):
                run.save()
                run.wait_for_save()
            elif command.a == "validate":
                self._milestones.validate_by_hand()
            self.steering.answer(command, by, step)
        return "command" if command.a == "stop" else ""

    def _pause(self, paused: bool) -> None:
        if self._paused == paused:
            raise ConfigError(f"the run is {self.run.bulletin.state} already")
        self._paused = paused
        self.run.pace.forget()
        self.run.bulletin.enter("paused" if paused else "running")

    def _finish_profile(self) -> None:
        if self._profiler is not None and (folder := self.run.start.folder):
            profiler, self._profiler, step = self._profiler, None, self.parts.progress.step
            report = str(profiler.finish(folder / "profiles" / f"step-{step}"))
            while self._to_profile:
                self.steering.answer(*self._to_profile.pop(), step, report=report)

    def recover(self, error: Diverged) -> None:
        """Commands that were agreed on but not yet obeyed are obeyed afterwards."""
        self.close()
        self._asked.clear()
        recovery.recover(self.run, error)

    def refuse_the_rest(self) -> None:
        waiting = [*self._agreed, *self._to_profile, *((command, orders.USER) for command in self._inbox.copy())]
        for command, by in waiting:
            self.steering.answer(command, by, self.parts.progress.step, why="the run has ended")
        self.run.bulletin.acks()

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.close()
            self._profiler = None

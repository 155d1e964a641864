"""Obeying commands, and answering each."""

from dtrain import log
from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.config.settings import LENGTHS
from dtrain.engine.build import Engine
from dtrain.engine.evaluator import Abandoned
from dtrain.errors import ConfigError
from dtrain.link.messages import Command
from dtrain.reporting.reporter import Reporter
from dtrain.run.inbox import Inbox
from dtrain.run.profile_requests import ProfileRequests
from dtrain.run.signals import Signals
from dtrain.storage.changes import HOOK


class CommandRunner:
    """Owns whether the run is paused. Every rank calls its methods alike."""

    def __init__(
        self,
        engine: Engine,
        inbox: Inbox,
        checkpointer: Checkpointer,
        reporter: Reporter,
        profiles: ProfileRequests,
        signals: Signals,
    ) -> None:
        self._steering, self._evaluator, self._hooks = engine.steering, engine.evaluator, engine.hooks
        self._progress, self._data = engine.state.progress, engine.state.estimator.data
        self._inbox, self._checkpointer, self._reporter = inbox, checkpointer, reporter
        self._profiles, self._signals, self._cluster = profiles, signals, engine.runtime.cluster
        self.paused = False

    def submit(self, command: Command, by: str) -> None:
        """Take a command from a hook or the schedule. A change is made at once, on the rank that asks."""
        if command.is_change:
            self._steering.record_and_apply(self._steering.check(self._progress.step, command), by, self._progress.step)
            if command.key in (*LENGTHS, "accumulate"):  # these move the run's end or the cuts of its batches
                self._inbox.force_sync_point()
                if by == HOOK:
                    self._say_if_alone(command)
        else:
            self._inbox.ask(command, by)

    def _say_if_alone(self, command: Command) -> None:
        """A rank that stops for a change by itself waits in vain, and cannot tell that from others being slow."""
        step = self._progress.step
        if self._cluster.meet(f"change {step} {len(self._steering.in_force)}") is False:
            log.std.error(  # which is all that ranks other than the chief show
                "A hook has given `%s` at step %d, and this rank waits for the others to do the same."
                " A hook must make each change on every rank.",
                command,
                step,
            )

    def obey_agreed(self, stopping: bool) -> set[str]:
        """Returns the actions of those that were accepted. If the run is `stopping`, some may come too late."""
        agreed, obeyed = self._inbox.agreed, set[str]()
        while agreed:  # a command stays in the queue until it is answered, so that a recovery does not lose it
            command, by = agreed[0]
            try:
                if (stopping or "stop" in obeyed) and not self._progress.settled:
                    raise ConfigError("the run is stopping")
                self._obey(command, by)
                obeyed.add(command.a)
            except ConfigError as error:
                self._steering.changes.answer(command, by, self._progress.step, why=str(error))
            agreed.popleft()
            self._reporter.send_acks()
        return obeyed

    def _obey(self, command: Command, by: str) -> None:
        """Raises ConfigError to refuse the command."""
        if command.is_change:
            self._checkpointer.save_then_apply(self._steering.check(self._progress.step, command), by)
        elif command.a == "rollback":
            self._hooks.share_spared(self._cluster)
            self._checkpointer.rollback(command, by)
        elif command.a == "profile":
            if self.paused:
                raise ConfigError("the run is paused")
            self._profiles.waiting.append((command, by))  # it is answered with its report
        else:
            if command.a in ("pause", "resume"):
                self._pause(command.a == "pause")
            elif command.a in ("save", "stop"):
                self._checkpointer.save()
                self._checkpointer.wait()
            elif command.a == "validate":
                self._validate_by_hand()
            self._steering.changes.answer(command, by, self._progress.step)

    def _pause(self, paused: bool) -> None:
        if self.paused == paused:
            raise ConfigError(f"the run is {self._reporter.state} already")
        self.paused = paused
        self._reporter.enter("paused" if paused else "running")

    def _validate_by_hand(self) -> None:
        if not self._data.valid:
            raise ConfigError("the data has no valid split")
        try:
            valid = self._evaluator.validate(False, lambda: self._signals.received)
        except Abandoned:
            raise ConfigError("the run is stopping") from None
        self._reporter.validated(valid, self._evaluator.exhibits(), by_hand=True)

    def refuse_the_rest(self) -> None:
        for command, by in (*self._inbox.take_unanswered(), *self._profiles.waiting):
            self._steering.changes.answer(command, by, self._progress.step, why="the run has ended")
        self._profiles.waiting.clear()
        self._reporter.send_acks()

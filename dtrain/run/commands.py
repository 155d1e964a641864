"""Obeying the commands that steer a run, and answering each. link/messages.py defines and parses them.

One from outside goes from the datalink's server to the Inbox, and reaches `obey_agreed` at the loop's next sync point.
A change is checked, pinned and applied in `_obey`, and then the Reporter writes its answer to the journal.
"""

from dtrain import log
from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.config.settings import LENGTH_SETTINGS
from dtrain.data.splits.steps_only import can_validate
from dtrain.engine.build import Engine
from dtrain.engine.evaluator import Abandoned
from dtrain.errors import ConfigError
from dtrain.link.messages import Command
from dtrain.reporting.reporter import Reporter
from dtrain.run.fork_requests import ForkRequests
from dtrain.run.inbox import Inbox
from dtrain.run.profile_requests import ProfileRequests
from dtrain.run.rollback import Rollbacks
from dtrain.run.safeguard import Safeguard
from dtrain.run.signals import Signals
from dtrain.storage.changes import HOOK


class CommandRunner:
    """Carries out commands, and knows whether the run is paused. Every rank calls its methods alike."""

    def __init__(
        self,
        engine: Engine,
        inbox: Inbox,
        checkpointer: Checkpointer,
        rollbacks: Rollbacks,
        safeguard: Safeguard,
        reporter: Reporter,
        profiles: ProfileRequests,
        forks: ForkRequests,
        signals: Signals,
    ) -> None:
        self._steering = engine.steering
        self._evaluator = engine.evaluator
        self._progress = engine.state.progress
        self._data = engine.state.estimator.data
        self._cluster = engine.runtime.cluster
        self._inbox = inbox
        self._checkpointer = checkpointer
        self._rollbacks = rollbacks
        self._safeguard = safeguard
        self._reporter = reporter
        self._profiles = profiles
        self._forks = forks
        self._signals = signals
        self.paused = False

    def submit(self, command: Command, by: str) -> None:
        """Take a command from a hook or the schedule. A change is made at once, on the rank that asks."""
        if not command.is_change:
            self._inbox.request(command, by)
            return
        self._steering.record_and_apply(self._steering.check(command), by)
        if command.key in (*LENGTH_SETTINGS, "accumulate"):  # these move the run's end or the cuts of its batches
            self._inbox.force_sync_point()
            if by == HOOK:
                self._report_if_other_ranks_differ(command)

    def _report_if_other_ranks_differ(self, command: Command) -> None:
        """Say why this rank waits, if it has stopped for a change that the others have not made, or not yet."""
        step = self._progress.step
        if self._cluster.try_barrier(f"change {step} {len(self._steering.in_force)}") is False:
            log.std.error(  # which is all that ranks other than the chief show
                "A hook has given `%s` at step %d, and this rank waits for the others to do the same."
                " A hook must make each change on every rank.",
                command,
                step,
            )

    def obey_agreed(self, stopping: bool) -> set[str]:
        """Obey the commands that the ranks have agreed on, and return the actions of those that were accepted.

        If the run is `stopping`, some may come too late.
        """
        agreed = self._inbox.agreed
        obeyed = set[str]()
        while agreed:  # a command stays in the queue until it is answered, so that a recovery does not lose it
            command, by = agreed[0]
            try:
                if (stopping or "stop" in obeyed) and not self._progress.settled:
                    raise ConfigError("the run is stopping")
                self._obey(command, by)
                obeyed.add(command.a)
            except ConfigError as error:
                self._answer(command, by, refusal=str(error))
            agreed.popleft()
            self._reporter.send_acks()
        self._forks.poll()
        return obeyed

    def _obey(self, command: Command, by: str) -> None:
        """Carry out one command, and see that it is answered. Raises ConfigError to refuse it."""
        if command.is_change:
            change = self._steering.check(command)
            self._safeguard.pin_before_change(change)
            self._steering.record_and_apply(change, by)
        elif command.a == "rollback":
            self._rollbacks.obey(command, by)
        elif command.a == "fork":
            self._forks.obey(command, by)
        elif command.a == "profile":
            if self.paused:
                raise ConfigError("the run is paused")
            self._profiles.waiting.append((command, by))  # it is answered with its report
        else:
            if command.a in ("pause", "resume"):
                self._set_paused(command.a == "pause")
            elif command.a in ("save", "stop"):
                self._checkpointer.save()
                self._checkpointer.wait()
            elif command.a == "validate":
                self._validate_on_request()
            self._answer(command, by)

    def _answer(self, command: Command, by: str, refusal: str = "") -> None:
        self._steering.changes.acknowledge(command, by, self._progress.step, refusal)

    def _set_paused(self, paused: bool) -> None:
        if self.paused == paused:
            raise ConfigError(f"the run is {self._reporter.state} already")
        self.paused = paused
        self._reporter.enter("paused" if paused else "running")

    def _validate_on_request(self) -> None:
        if not can_validate(self._data):
            raise ConfigError("the data has no valid split")
        try:
            valid = self._evaluator.validate(stopping=lambda: self._signals.received)
        except Abandoned:
            raise ConfigError("the run is stopping") from None
        self._reporter.validated(valid, self._evaluator.exhibits(), by_hand=True)

    def refuse_unanswered(self) -> None:
        """Tell all who still wait for an answer that the run has ended."""
        for command, by in (*self._inbox.take_unanswered(), *self._profiles.waiting):
            self._answer(command, by, refusal="the run has ended")
        self._profiles.waiting.clear()
        self._forks.close()
        self._reporter.send_acks()

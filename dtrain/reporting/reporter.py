"""Wording a run's state as messages, as status.json and as lines of the log."""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic, time
from typing import Any

from dtrain import log
from dtrain.config.form import describe_settings
from dtrain.config.paths import address_of
from dtrain.config.spec import StoredSettings
from dtrain.errors import Error, describe_error
from dtrain.estimator import Estimator
from dtrain.link.messages import Command, Message
from dtrain.link.server import Server
from dtrain.link.status import write_status
from dtrain.metrics.named import Sums
from dtrain.progress import Scores
from dtrain.reporting.loggers.processes import LoggerProcesses
from dtrain.reporting.task_digest import task_digest
from dtrain.reporting.terminal import format_history_row, format_scores
from dtrain.reporting.timer import Interval, StepTimer
from dtrain.steering.steering import Steering
from dtrain.storage import history
from dtrain.storage.changes import ONE_OFF_SOURCES
from dtrain.storage.run_dir import RunDir
from dtrain.storage.tree import Move
from dtrain.utils.files import explain_write_errors

STATUS_SECONDS = 0.5  # between two writes of status.json, if only the step has changed
PLAN_POINTS = 400  # at which the rest of the curve is sent

Listener = Callable[[str, Message], None]


class Reporter:
    """Publishes a run to its journal, datalink, loggers and terminal. It is silent until the chief opens it.

    `goal` gives the best score's metric and mode. `rows` are those of the history that the journal may lack.
    """

    def __init__(
        self,
        estimator: Estimator,
        steering: Steering,
        scores: Scores,
        goal: Callable[[], tuple[str, str | None]],
        folder: Path,
        run_dir: RunDir | None,
        rows: Sequence[Message],
    ) -> None:
        self.folder = folder
        self.timer = StepTimer(estimator.device)
        self.state = "running"
        self.reason = ""
        self.server: Server | None = None
        self._estimator = estimator
        self._progress = estimator.progress
        self._steering = steering
        self._scores = scores
        self._goal = goal
        self._run_dir = run_dir
        self._rows = rows
        self._path = folder.absolute()
        self._workers = estimator.data.placement.cluster.size
        self._listener: Listener = lambda kind, message: None
        self._loggers = LoggerProcesses(self._path, ())
        self._plan_sent_after: object = None  # the latest change that was in force when the plan was last sent
        self._status_due = 0.0
        self._notices_sent = set[str]()
        self._last_row_at = monotonic()

    def open(self, on_command: Callable[[Command], None], listener: Listener, loggers: Collection[str]) -> None:
        """Start the datalink and the loggers. `listener` is told each message."""
        ctx = self._steering.ctx
        self._listener = listener
        with explain_write_errors(self.folder):
            self.server = Server(self._path, ctx.host, ctx.port, on_command)
            self._loggers = LoggerProcesses(self._path, loggers)
        log.net.debug("The datalink listens on %s", self.server.address)

    def close(self) -> None:
        if self.server:
            self.server.close()
        self.server = None
        self._loggers.close()

    def send(self, kind: str, /, **fields: Any) -> None:
        """Send a message of this step."""
        self._send_all([{"t": kind, "s": self._progress.step, **fields}])

    def _send_all(self, messages: Sequence[Message], sync: bool = False) -> None:
        """Append messages to the journal in one write. With `sync`, they are on the disk before a client hears."""
        if self._run_dir is None or self.server is None or not messages:
            return
        self._run_dir.append(messages, sync)
        self.server.notify()
        for message in messages:
            self._listener(message["t"], message)

    @property
    def _epochs(self) -> float:
        return self._progress.epochs(self._estimator.data.train.num_total)

    def started(self, stored: StoredSettings, changed: dict[str, Any], invoked: Message) -> None:
        """Send the `start` message. `invoked` has its fields that say how the app was started."""
        extent = self._steering.rates.extent
        best_metric, best_mode = self._goal()
        self.send(
            "start",
            name=self._steering.ctx.name,
            settings=stored.values,
            origins=stored.origins,
            changed=changed,
            total=extent.total,
            steps_per_epoch=extent.per_epoch,
            workers=self._workers,
            device=str(self._estimator.device),
            parameters=sum(param.numel() for param in self._estimator.model.parameters()),
            best_metric=best_metric,
            best_mode=best_mode,
            task=task_digest(stored, self._estimator, best_metric),
            rebatched=extent.rebatched,
            parent=stored.fork and stored.fork.model_dump(include={"run", "line", "step"}),
            **invoked,
            declared=describe_settings(self._steering.config, self._steering.settable()),
            mix=self._estimator.data.train.own_weights,
            cwd=str(self._steering.config.cwd),
            provenance=stored.provenance,
        )
        self.at_checkpoint(self._rows)

    def at_checkpoint(self, rows: Sequence[Message], move: Move | None = None) -> None:
        """Report a start from a checkpoint, or a `move` to one, with any rows of the history that it has brought."""
        self._rows = rows
        self._plan_sent_after = None
        self.send_acks(history.branch_return_messages(self._path, move) if move and self.server else [])
        self._send_all([{"t": "row", "s": row["step"], **row} for row in rows])
        self.timer.reset_eta()

    def trained(self, metrics: dict[str, float], losses: Sums, counts: Sums, intervals: list[Interval]) -> None:
        """Report the steps since the last call: their metrics, each one's loss and count, and each rank's timing."""
        each = [float(f"{loss:.6g}") if n else None for loss, n in zip(losses.tolist(), counts.tolist(), strict=True)]
        several = {"losses": each} if len(each) > 1 else {}
        self.send("tb", ep=self._epochs, lr=self._steering.groups.lr, **metrics, **several)
        step = self._progress.step
        if system := self.timer.system_stats(step, intervals):
            self.send("sys", eta=self.timer.eta(step, self._steering.rates.extent.total), **system)
        log.train.log(log.TRACE, "step %d: %s", step, metrics)

    def restart_clock(self, step: int) -> None:
        """Leave the time since the report of `step` out of the training time and the pace."""
        self.send("clock", s=step)
        self.timer.reset_eta()

    def show(self, exhibits: Sequence[Message]) -> None:
        self._send_all([{"t": exhibit["t"], "s": self._progress.step} | exhibit for exhibit in exhibits])

    def validated(
        self, valid: dict[str, float], exhibits: Sequence[Message], best: bool = False, by_hand: bool = False
    ) -> None:
        flags = {flag: True for flag, holds in (("best", best), ("by_hand", by_hand)) if holds}
        self.show([{"t": "tm", "ep": self._epochs, **valid, **flags}, *exhibits])
        if by_hand:
            log.valid.info("step %d, on request: valid %s", self._progress.step, format_scores(valid))

    def send_row(self, train: dict[str, float], valid: dict[str, float], best: bool) -> None:
        """Send a row of the history, for the end of an epoch or a validation."""
        step = self._progress.step
        row = {
            "step": step,
            "epoch": self._epochs,
            "lr": self._steering.rates.lr(step - 1),
            "train": train,
            "valid": valid,
        }
        self.send("row", **row)
        if self.server:
            log.train.info(format_history_row(row, self._steering.ctx.max_ep, best, monotonic() - self._last_row_at))
        self._last_row_at = monotonic()

    def history(self) -> list[Message]:
        """The rows of all the steps that led here, from the journal."""
        rows = {row["step"]: row for row in (*self._rows, *history.surviving(self._path, ("row",)))}
        return [
            {key: row[key] for key in ("step", "epoch", "lr")}
            | {phase: {name: float(value) for name, value in row[phase].items()} for phase in ("train", "valid")}
            for step, row in sorted(rows.items())
            if step <= self._progress.step
        ]

    def send_acks(self, preceded_by: Sequence[Message] = ()) -> None:
        """Send the answers that are waiting. Those that a resume relies on reach the disk first."""
        if acks := [{"t": "ack", **ack} for ack in self._steering.changes.take_acks()]:
            self._send_all([*preceded_by, *acks], sync=any(ack["ok"] and ack["by"] in ONE_OFF_SOURCES for ack in acks))
            self._status_due = 0

    def saved(self) -> None:
        if self._run_dir:
            self.send("save", **self._run_dir.describe_checkpoints())

    def alert(self, kind: str, step: int, text: str, back: str | None) -> None:
        """Say that something has harmed the run. `back` is the label of the checkpoint from before that."""
        self.send("alert", s=step, kind=kind, text=text, back=back)
        if back:
            text += f" `dtrain ctl {address_of(self.folder)} rollback {back}` goes back to before it."
        log.train.warning(text, extra=log.NO_NOTICE)

    def _send_notices(self) -> None:
        """Write the log's new notices to the journal, each once in a start."""
        if self.server and (texts := [text for text in log.take_notices() if text not in self._notices_sent]):
            self._notices_sent.update(texts)
            self._send_all([{"t": "notice", "s": self._progress.step, "text": text} for text in texts])

    def synced(self) -> None:
        """End a sync point: send the answers, the rest of the curve if it has changed, and the status."""
        self.send_acks()
        self._send_notices()
        self._send_plan_if_changed()
        if monotonic() >= self._status_due:
            self._loggers.poll()
            self._write_status()

    def _send_plan_if_changed(self) -> None:
        step = self._progress.step
        rates = self._steering.rates
        total = rates.extent.total or 0
        latest_change = self._steering.in_force[-1:]
        if self._plan_sent_after != latest_change and step < total:
            self._plan_sent_after = latest_change
            steps = sorted({step + (total - 1 - step) * i // PLAN_POINTS for i in range(PLAN_POINTS + 1)})
            self.send("plan", total=total, steps=steps, lr=list(map(rates.lr, steps)))

    def enter(self, state: str, reason: str = "") -> None:
        """Publish the run's new state, such as "paused"."""
        self.state = state
        self.reason = reason
        self.timer.reset_eta()
        self._send_notices()
        self._write_status()
        self.send("state", state=state, reason=reason)

    def _write_status(self) -> None:
        if self._run_dir is None or self.server is None:
            return
        self._status_due = monotonic() + STATUS_SECONDS
        step = self._progress.step
        rates = self._steering.rates
        total = rates.extent.total
        best_metric, best_mode = self._goal()
        self.server.status = {
            "state": self.state,
            "reason": self.reason,
            "name": self._steering.ctx.name,
            "step": step,
            "total": total,
            "epoch": self._epochs,
            "lr": rates.lr(min(step, total - 1) if total else step),
            "eta": self.timer.eta(step, total),
            "speed": self.timer.speed,
            "valid": self._scores.valid,
            "best": self._scores.best,
            "best_step": self._scores.best_step,
            "best_metric": best_metric,
            "best_mode": best_mode,
            "workers": self._workers,
            "ts": round(time(), 3),
        }
        if self._run_dir.mirror:
            self.server.status["remote"] = self._run_dir.mirror.lag()
        if self.state == "failed" and self._run_dir.was_moved:
            self._run_dir.write_status_after_move(self.server.status)
            return
        with explain_write_errors(self.folder):
            write_status(self._path, self.server.status)

    def failed(self, error: BaseException) -> None:
        """Publish the failure, if the folder can still be written."""
        state = _state_after(error)
        if state == "failed":
            log.std.error("The run failed.", exc_info=error)
        reason = log.masked(describe_error(error))[:1000]
        if self._run_dir and self._run_dir.was_moved:
            state = "failed"
            reason = "The run's folder was moved or renamed while it trained."
        with suppress(Error):
            self.enter(state, reason)


def _state_after(error: BaseException) -> str:
    """The state of a run that an exception has ended. Whoever prunes a run for Optuna has imported that."""
    if isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ())):
        return "pruned"
    return "stopped" if isinstance(error, KeyboardInterrupt) else "failed"

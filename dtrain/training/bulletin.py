"""Wording a run's state as messages and as status.json."""

from contextlib import suppress
from time import monotonic, time
from typing import Any

from dtrain import log
from dtrain.errors import Error
from dtrain.parts.parts import Parts
from dtrain.run.folder import Stored
from dtrain.run.publisher import Publisher
from dtrain.steering import orders
from dtrain.steering.steering import Steering
from dtrain.training import goal
from dtrain.training.pace import Pace

STATUS_SECONDS = 0.5  # between two writes of status.json, if only the step has changed


class Bulletin(Publisher):
    def __init__(self, parts: Parts, steering: Steering, pace: Pace) -> None:
        super().__init__()
        self.parts, self.steering, self.controls, self.pace = parts, steering, steering.controls, pace
        self.state, self.reason = "running", ""
        self._status_due = 0.0

    def start(self, stored: Stored, changed: dict[str, Any]) -> None:
        parts, extent = self.parts, self.controls.extent
        self.send(
            "start",
            s=parts.progress.step,
            name=parts.config.ctx.name,
            settings=stored.values,
            origins=stored.origins,
            changed=changed,
            total=extent.total,
            steps_per_epoch=extent.per_epoch,
            workers=parts.cluster.size,
            device=str(parts.device),
            parameters=sum(param.numel() for param in parts.model.parameters()),
            best_metric=goal.metric(parts),
            best_mode=goal.mode(parts),
        )

    def measured(self, kind: str, **fields: Any) -> None:
        """A `tb` or `tm` message of this step."""
        self.send(kind, s=self.parts.progress.step, ep=self.epoch(), **fields)

    def epoch(self) -> float:
        """Epochs done, with the fraction where the data's length is known."""
        progress, samples = self.parts.progress, self.parts.data.train.num_total
        return round(progress.epoch + (progress.position / samples if samples else 0), 5)

    def acks(self) -> None:
        """The answers that are waiting. Those that a resume relies on reach the disk first."""
        if acks := self.steering.take_acks():
            lasting = any(ack["ok"] and ack["by"] not in (orders.HOOK, orders.SCHEDULE) for ack in acks)
            self.send_all("ack", acks, sync=lasting)
            self._status_due = 0

    def plan(self) -> None:
        step, total = self.parts.progress.step, self.controls.extent.total
        if total and step < total:
            steps = sorted({step + (total - 1 - step) * i // 400 for i in range(401)})
            self.send("plan", s=step, total=total, steps=steps, lr=[self.controls.rate(s) for s in steps])

    def checkpoints(self, steps: list[int]) -> None:
        pinned = self.steering.pinned if self.steering.pinned in steps else None
        self.send("save", s=self.parts.progress.step, checkpoints=steps, pinned=pinned)

    def enter(self, state: str, reason: str = "") -> None:
        self.state, self.reason, self._status_due = state, reason, 0
        self.status()
        self.send("state", s=self.parts.progress.step, state=state, reason=reason)

    def status(self) -> None:
        if monotonic() < self._status_due:
            return
        self._status_due = monotonic() + STATUS_SECONDS
        progress, total = self.parts.progress, self.controls.extent.total
        status = {
            "state": self.state,
            "reason": self.reason,
            "name": self.controls.ctx.name,
            "step": progress.step,
            "total": total,
            "epoch": self.epoch(),
            "lr": self.controls.rate(min(progress.step, total - 1) if total else progress.step),
            "eta": self.pace.eta(progress.step, total) if self.state == "running" else None,
            "speed": self.pace.speed,
            "valid": progress.valid,
            "best": progress.best,
            "best_step": progress.best_step,
            "best_metric": goal.metric(self.parts),
            "workers": self.parts.cluster.size,
            "ts": round(time(), 3),
        }
        self.set_status(status)

    def fail(self, error: BaseException) -> None:
        """Leave a last word, if the folder can still be written."""
        interrupted = isinstance(error, KeyboardInterrupt)
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        if not interrupted:
            log.std.error("The run failed.", exc_info=error)
        with suppress(Error):
            self.enter("stopped" if interrupted else "failed", reason[:1000])

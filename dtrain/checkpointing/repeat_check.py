"""Checking that a run which goes on from a checkpoint meets what it met before: the same batch, and the same losses."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch

from dtrain import log
from dtrain.cluster.local import Cluster
from dtrain.data.splits.base import Batch
from dtrain.estimator import Estimator
from dtrain.state import digest
from dtrain.storage.checkpoint_store import CheckpointStore
from dtrain.storage.known_losses import losses_after

ROUNDING = 2e-5  # the journal has six digits
# Where kernels are not deterministic, runs drift apart by themselves, so only a clear difference at once counts.
DRIFT = 1e-2
DRIFT_STEPS = 2
CAUSES = (
    "If the code, the data and the machine are as they were, look for state in a global or a class attribute, or for"
    " an unseeded generator. `check` helps to find it."
)


class RepeatCheck:
    """Compares a repeated step with the first time. Every rank calls its methods; only the chief has a `store`."""

    def __init__(self, estimator: Estimator, cluster: Cluster, store: CheckpointStore | None) -> None:
        self._estimator = estimator
        self._progress = estimator.progress
        self._cluster = cluster
        self._store = store
        self._losses: dict[int, float] = {}  # by step
        self._batch: dict[str, Any] | None = None  # what the checkpoint that was loaded knows of its next one
        self._wants_batch = False  # whether the next batch is the first since a save or a restore
        self._saved = False  # whether that was a save
        self._cannot_digest = False

    def after_save(self) -> None:
        self._wants_batch = True
        self._saved = True

    def after_restore(self, same_batches: bool = True) -> None:
        """Read what to expect, once the journal has the start or the rollback. New settings may change batches."""
        self._wants_batch = True
        self._saved = False
        if self._store:
            self._batch = self._store.next_batch() if same_batches else None
            step = self._progress.step
            self._losses = losses_after(self._store.folder, step)
            if not self._is_deterministic:
                self._losses = {at: loss for at, loss in self._losses.items() if at <= step + DRIFT_STEPS}

    def forget(self) -> None:
        """Expect nothing any more, since the run has been changed on purpose."""
        self._losses = {}
        self._batch = None

    @property
    def _is_deterministic(self) -> bool:
        return self._estimator.device.type == "cpu" or torch.are_deterministic_algorithms_enabled()

    def compare_losses(self, first_step: int, losses: Sequence[float]) -> None:
        """Warn once if a step's loss is not the one that the journal has for it."""
        if not self._losses:
            return
        tolerance = ROUNDING if self._is_deterministic else DRIFT
        for step, loss in enumerate(losses, first_step):
            before = self._losses.pop(step, None)
            if before is not None and abs(loss - before) > tolerance * abs(before) + 1e-9 and math.isfinite(loss):
                log.std.warning(
                    "The loss at step %d is %.6g, and was %.6g the last time. %s", step, loss, before, CAUSES
                )
                self._losses = {}

    def watched(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the batches on. The first after a save is noted with it, and the first after a restore is compared."""
        return chain(map(self._note_or_compare, islice(batches, 1)), batches) if self._wants_batch else batches

    def read_ahead(self, batches: Iterator[Batch]) -> None:
        """Note the batch that would have come next, for a run that has been saved and ends in mid-epoch."""
        if not (self._saved and self._wants_batch):
            return
        try:
            for batch in islice(batches, 1):
                self._note_or_compare(batch)
        except Exception as error:
            log.data.warning("The next batch cannot be read, so a resume will not be checked against it: %r", error)

    def _note_or_compare(self, batch: Batch) -> Batch:
        self._wants_batch = False
        placement = self._estimator.data.placement
        cut = [placement.seed, placement.accumulate, placement.device.type, self._cluster.size, batch.samples]
        cut.append(str(self._estimator.ctx.get("mix")))  # other weights draw other samples
        found: dict[str, Any] = {
            "step": self._progress.step,
            "cut": cut,
            "digests": self._cluster.all_gather(self._digest(batch)),
        }
        before = self._batch
        self._batch = None
        comparable = before and (before["step"], before["cut"]) == (found["step"], cut) and all(found["digests"])
        if comparable and before != found:
            message = "The batch of step %d is not the one that followed when the checkpoint was saved. %s"
            log.std.warning(message, self._progress.step + 1, CAUSES)
        if self._saved and self._store and all(found["digests"]):
            self._store.note_next_batch(found)
        return batch

    def _digest(self, batch: Batch) -> str | None:
        try:
            return (
                None if self._cannot_digest else digest.of_object([inputs for inputs, _ in batch.passes], name="batch")
            )
        except digest.DigestError as why:
            self._cannot_digest = True
            log.data.info("A resume cannot be checked against the next batch, since %s.", why, extra=log.NOTICE)
            return None

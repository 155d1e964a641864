"""Saving a run: one checkpoint for each step that asks for it, written by the chief in the background."""

from collections.abc import Callable
from time import monotonic

from dtrain.checkpointing.capture import Capturer, require_sound_weights
from dtrain.checkpointing.contents_notice import ContentsNotice
from dtrain.checkpointing.repeat_check import RepeatCheck
from dtrain.checkpointing.restore import restore_state
from dtrain.checkpointing.train_state import TrainState
from dtrain.link.status import LOCK
from dtrain.progress import Scores
from dtrain.reporting.reporter import Reporter
from dtrain.steering.steering import Steering
from dtrain.storage.checkpoint_store import Capture, CheckpointStore
from dtrain.storage.checkpoints import Checkpoint, require_visible
from dtrain.storage.tree import Info


class Checkpointer:
    """Saves the state, and knows which step is saved. Every rank calls its methods.

    Only the chief has a `store`, and in a dry run no one. `goal` gives the best score's metric and mode.
    """

    def __init__(
        self,
        state: TrainState,
        steering: Steering,
        scores: Scores,
        goal: Callable[[], tuple[str, str | None]],
        reporter: Reporter,
        store: CheckpointStore | None,
        sharded: bool,
    ) -> None:
        self._state = state
        self._progress = state.progress
        self._cluster = state.cluster
        self._steering = steering
        self._scores = scores
        self._goal = goal
        self._reporter = reporter
        self.store = store
        self.is_dry_run = not self._cluster.broadcast(store is not None)
        self.folder = self._cluster.broadcast(reporter.folder.absolute())  # as the chief sees it
        if sharded and not self.is_dry_run:
            require_visible(self.folder / LOCK)

        self._capturer = Capturer(state, None if self.is_dry_run else self.folder)
        self._contents_notice = ContentsNotice(state.app.names_changed_by_reading, self._progress.step)
        self.repeat_check = RepeatCheck(state.estimator, self._cluster, store)
        self.saved_at = monotonic()
        self._saved_position = None if state.estimator.fresh else self._position()
        self._deferred_anchor: bool | None = None  # if a save waits for the hooks' `begin`: whether it is an anchor

    def _position(self) -> tuple[int, bool]:
        return self._progress.step, self._progress.settled

    def save(self, anchor: bool = False, again: bool = False) -> None:
        """Start to write a checkpoint of this step, unless there is one and it is not wanted `again`.

        `on_nan` goes back to an `anchor`. Raises Diverged rather than save weights that are not finite.
        """
        if self.is_dry_run or (self._saved_position == self._position() and not again):
            return
        if self._state.waits_for_begin:
            self._deferred_anchor = anchor
            return
        if self.store:
            self.store.wait()  # so that there is one copy of the state in memory at a time
        require_sound_weights(self._state)
        if anchor:
            self._progress.anchor = self._progress.step
        shared_digests = self._cluster.broadcast(self.store.shared_digests() if self.store else set[str]())
        capture = self._capturer.capture(self._steering.settings_as_json(), self._scores.valid, shared_digests)
        self._saved_position = self._position()
        self.saved_at = monotonic()
        self.repeat_check.after_save()
        if self.store and capture:
            self._contents_notice.announce(capture.checkpoint, self._state)
            metric, mode = self._goal()  # which a first validation settles
            self.store.tree.metric = metric
            self.store.tree.sign = 1 if mode == "max" else -1
            self.store.save(self._info(capture), capture)

    def _info(self, capture: Capture) -> Info:
        progress = self._progress
        return Info(
            step=progress.step,
            settled=progress.settled,
            epoch=progress.epochs(self._state.estimator.data.train.num_total),
            valid=self._scores.valid if self._scores.valid_step == progress.step else {},
            best_step=self._scores.best_step,
            fallback_step=progress.anchor if self._steering.ctx.on_nan == "rollback" else None,
            frozen=capture.shared_names,
            whole=capture.whole,
        )

    def save_if_deferred(self) -> None:
        """Make the save that was asked for before the hooks had begun, if there was one."""
        anchor = self._deferred_anchor
        if anchor is not None and not self._state.waits_for_begin:
            self._deferred_anchor = None
            self.save(anchor, again=True)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go to one of the run's checkpoints, whose step then needs no save."""
        restore_state(self._state, checkpoint)
        self._saved_position = self._position()

    def wait(self) -> None:
        """Wait until the last save is on the disk, and report it. Raises what went wrong with it."""
        if self.store:
            self.store.wait()
            self._reporter.saved()

    def poll(self) -> None:
        """Report the last save if it has reached the disk."""
        if self.store and self.store.write_finished:
            self.wait()

    def finalize(self) -> None:
        """Finish the last save and the top-level model files, at the end of a start."""
        self.wait()
        if self.store:
            self.store.update_top_level_files(assemble=True)

"""Saving a run: one checkpoint for each step that asks for it, written by the chief in the background."""

from collections.abc import Callable
from pathlib import Path
from time import monotonic

from dtrain.checkpointing.capture import Capturer, require_sound_weights
from dtrain.checkpointing.contents_notice import ContentsNotice
from dtrain.checkpointing.repeat_check import RepeatCheck
from dtrain.checkpointing.restore import restore_state
from dtrain.checkpointing.sender import Sender
from dtrain.checkpointing.train_state import TrainState
from dtrain.config.paths import address_of, run_path, url_of
from dtrain.link.status import LOCK
from dtrain.progress import Scores
from dtrain.reporting.reporter import Reporter
from dtrain.state import digest
from dtrain.steering.steering import Steering
from dtrain.storage.checkpoint_store import Capture
from dtrain.storage.checkpoints import Checkpoint, require_visible
from dtrain.storage.run_dir import RunDir
from dtrain.storage.tree import Info


class Checkpointer:
    """Saves the state, and knows which step is saved. Every rank calls its methods.

    Only the chief has a `run_dir` and its `store`, and in a dry run no one. `goal` gives the best score's metric and
    mode. `post_save` is called on the chief with the folder of each checkpoint that has become whole.
    """

    def __init__(
        self,
        state: TrainState,
        steering: Steering,
        scores: Scores,
        goal: Callable[[], tuple[str, str | None]],
        reporter: Reporter,
        run_dir: RunDir | None,
        sharded: bool,
        post_save: Callable[[Path], None],
    ) -> None:
        self._state = state
        self._progress = state.progress
        self._cluster = state.cluster
        self._steering = steering
        self._scores = scores
        self._goal = goal
        self._reporter = reporter
        self._post_save = post_save
        self._sharded = sharded
        self.store = store = run_dir.checkpoints if run_dir else None
        self.is_dry_run = not self._cluster.broadcast(store is not None)
        self.folder = run_path(self._cluster.broadcast(address_of(reporter.folder.absolute())))  # the chief's
        if sharded and not self.is_dry_run and not url_of(self.folder):
            require_visible(self.folder / LOCK)

        self.sender = Sender(self._cluster, None if self.is_dry_run else self.folder, run_dir, sharded)
        self._capturer = Capturer(state, None if self.is_dry_run else self.folder, self.sender)
        self._contents_notice = ContentsNotice(state.app.names_changed_by_reading, self._progress.step)
        self.repeat_check = RepeatCheck(state.estimator, self._cluster, store)
        self.saved_at = monotonic()
        self._saved_position = None if state.estimator.fresh else self._position()
        self._reserve: tuple[Info, Capture] | None = None  # on the chief
        self._has_reserve = False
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
        self._reserve = None
        self._has_reserve = False
        shared_digests = self._cluster.from_chief(self._finish_last_save)
        require_sound_weights(self._state)
        if anchor:
            self._progress.anchor = self._progress.step
        capture = self._capturer.capture(self._steering.settings_as_json(), self._scores.valid, shared_digests)
        self._saved_position = self._position()
        self.saved_at = monotonic()
        self.repeat_check.after_save()
        self._cluster.on_chief(lambda: self._start_writing(capture))

    def _finish_last_save(self) -> set[str]:
        """Wait, so that there is one copy of the state in memory at a time. Returns the digests of what is shared."""
        assert self.store
        self.store.wait()
        self._call_post_save()
        self.sender.offer()
        return self.store.shared_digests()

    def _start_writing(self, capture: Capture | None) -> None:
        assert self.store and capture
        self._contents_notice.announce(capture.checkpoint, self._state)
        self._write(self._info(capture), capture)

    def _write(self, info: Info, capture: Capture) -> None:
        assert self.store
        tree = self.store.tree
        metric, mode = self._goal()  # which a first validation settles
        sign = 1 if mode == "max" else -1
        if (tree.metric, tree.sign) != (metric, sign):
            tree.metric = metric
            tree.sign = sign
            self.store.write_tree()
        self.store.save(info, capture)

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

    def keep_in_reserve(self) -> None:
        """Capture step 0, if the run has no checkpoint yet. Only `write_reserve` writes it, and a save drops it.

        A sharded run keeps none, since its shards would have to be written at once.
        """
        if self._progress.step or self.is_dry_run or self._sharded or self._saved_position or self._has_reserve:
            return
        self._has_reserve = True
        capture = self._capturer.capture(self._steering.settings_as_json(), self._scores.valid)
        self._reserve = (self._info(capture), capture) if self.store and capture else None

    def write_reserve(self) -> bool:
        """Write the reserve, if there is one, and return whether the run has a checkpoint to go back to."""
        is_written = False
        if self.store and self._reserve:
            info, capture = self._reserve
            # Frozen weights were not copied, and a hook may have thawed them since.
            if all(digest.of_array(tensor) == name for name, tensor in capture.frozen_tensors.items()):
                self._write(info, capture)
                is_written = True
        if self._has_reserve and self._cluster.broadcast(is_written):
            self._saved_position = (0, True)
        self._reserve = None
        self._has_reserve = False
        return not self.is_dry_run and self._saved_position is not None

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
        self._cluster.on_chief(self.wait_alone)

    def poll(self) -> None:
        """Report the last save if it has reached the disk, and keep a remote folder following."""
        if self.store and self.store.write_finished:
            self.wait_alone()
        self._call_post_save()
        self.sender.poll()

    def send(self) -> None:
        """Wait until the last save, and all else, has reached the run's remote folder, if it has one."""
        if self.sender.is_remote:
            self.wait()
            self.sender.flush()

    # The chief may call these without the other ranks.

    def wait_alone(self) -> None:
        """Do the chief's part of `wait`."""
        if self.store:
            self.store.wait()
            self._reporter.saved()
        self._call_post_save()

    def finalize(self) -> None:
        """Finish the last save and the top-level model files, at the end of a start."""
        self.wait_alone()
        if self.store:
            self.store.update_top_level_files(assemble=True)

    def _call_post_save(self) -> None:
        """Tell the hooks of a new checkpoint. It stays on the disk at least until the next save has begun."""
        if self.store and (folder := self.store.last_written):
            self.store.last_written = None
            self._post_save(folder)

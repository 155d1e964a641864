"""Writing a run's checkpoints: whole or not at all, in the background, and with pruning only afterwards.

The training thread alone reads and changes the tree. The writer thread is given paths and contents, and returns a size.
"""

import json
import shutil
import string
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from dtrain import log
from dtrain.errors import ConfigError, Error
from dtrain.storage.checkpoints import CHECKPOINTS, FILES, INFO, TREE, Checkpoint, read, read_tree, size_of
from dtrain.storage.retention import reasons_to_keep
from dtrain.storage.top_level_files import TopLevelFiles
from dtrain.storage.tree import FROZEN, Info, Tree, frozen_name
from dtrain.utils.files import DRAFT_PREFIX, atomic_write, explain_write_errors, move, remove_drafts, replace_file

NEXT_BATCH = "next_batch.json"


@dataclass
class Capture:
    """A checkpoint that has been captured, with all that is to be written for it."""

    checkpoint: Checkpoint
    frozen_tensors: dict[str, Any]  # by digest; these are the live tensors, not copies
    new_blocks: dict[str, bytes]  # by digest: large parts of the user's state that no earlier checkpoint has
    shard_folders: dict[str, Path]  # the drafts that the ranks have written, by their name in the checkpoint
    shared_names: list[str]  # of all that it refers to in the folder of shared tensors
    whole: bool  # whether its model file refers to nothing else


class _PendingWrite(NamedTuple):
    info: Info
    size: Future[int]


class CheckpointStore:
    """Writes, loads and prunes the checkpoints of one run.

    A checkpoint joins `tree` in the `wait` after its `save`. So call `wait` before looking for the latest one, and
    before a change to the tree that makes an older checkpoint needed.
    """

    def __init__(self, folder: Path, keep: int) -> None:
        self.tree = read_tree(folder)
        self.keep = keep
        self.folder = folder.absolute()  # a hook may change the working folder
        self._shown_folder = folder
        self._root = self.folder / CHECKPOINTS
        self._top_level = TopLevelFiles(self.folder)
        self._writer = ThreadPoolExecutor(1, "dtrain-saver")
        self._pending: _PendingWrite | None = None
        self.last_written: Path | None = None  # the folder of the latest checkpoint that `wait` has added

    def close(self) -> None:
        self._writer.shutdown()

    # Loading.

    def load_latest(self, lazy: bool = False) -> Checkpoint | None:
        """Load the newest whole checkpoint. Damaged ones after it are named and set aside."""
        damaged: list[tuple[Info, str]] = []
        for info in reversed(self.tree.along()):
            try:
                checkpoint = read(self._root / info.name, lazy=lazy)
            except ValueError as error:
                damaged.append((info, f"{self._shown_folder / CHECKPOINTS / info.name}: {error}"))
                continue
            for bad, cause in damaged:
                log.std.warning("Skipping the damaged checkpoint %s.", cause)
                aside = self._root / f"damaged-{bad.name}"
                shutil.rmtree(aside, ignore_errors=True)
                self._move_out(bad, aside)
            return checkpoint
        if damaged:
            causes = "; ".join(cause for _, cause in damaged)
            raise Error(f"No checkpoint is whole ({causes}). Restore one, or delete them to start again.")
        return None

    def load(self, info: Info, lazy: bool = False) -> Checkpoint:
        try:
            return read(self._root / info.name, lazy=lazy)
        except ValueError as error:
            raise ConfigError(f"the checkpoint of step {info.step} is damaged: {error}") from None

    # Saving.

    def shared_digests(self) -> set[str]:
        """The digests of all that is stored once for several checkpoints. No save may be under way."""
        return {path.stem for path in (self._root / FROZEN).glob("[!.]*.pt")}

    def save(self, info: Info, capture: Capture) -> None:
        """Start to write a checkpoint on the present line."""
        self.wait()
        for digest, tensor in capture.frozen_tensors.items():  # now, since training could change them
            self._write_shared(digest, tensor)
        info.line = self.tree.head
        info.letter = self._free_letter(info)
        tree_after = self._tree_with(info)
        size = self._writer.submit(self._write, info, capture, tree_after.latest(), tree_after.best())
        self._pending = _PendingWrite(info, size)

    def _tree_with(self, info: Info) -> Tree:
        return self.tree.model_copy(update={"infos": [*self.tree.infos, info]})

    @property
    def coming_tree(self) -> Tree:
        """The tree with any checkpoint that is still being written, for reading only."""
        return self._tree_with(self._pending.info) if self._pending else self.tree

    def _free_letter(self, info: Info) -> str:
        """The first letter that no checkpoint of the step has, apart from an unsettled one that `info` stands for."""
        same_step = [other for other in self.tree.infos if other.step == info.step]
        taken = {other.letter for other in same_step if other.line != info.line or other.settled == info.settled}
        return min(set(string.ascii_lowercase) - taken)

    def _write(self, info: Info, capture: Capture, latest: Info | None, best: Info | None) -> int:
        """Write a checkpoint and the top-level files, on the writer thread. Returns the checkpoint's bytes."""
        from dtrain.storage import serialization

        while capture.new_blocks:  # each part is let go once it is written
            digest, block = capture.new_blocks.popitem()
            self._write_shared(digest, serialization.bytes_to_tensor(block))
        with explain_write_errors(self._shown_folder):
            with atomic_write(self._root / info.name, sync=True) as draft:
                draft.mkdir()
                for name, shards in capture.shard_folders.items():
                    move(shards, draft / name)
                (draft / INFO).write_text(info.model_dump_json())
                for name in FILES:
                    serialization.write(capture.checkpoint.pop(name), draft / f"{name}.pt")
                size = size_of(draft)
            self._top_level.update(latest, best)
        log.std.debug("Saved %s", self._shown_folder / CHECKPOINTS / info.name)
        return size

    def _write_shared(self, digest: str, tensor: Any) -> None:
        """Store a tensor under its digest, unless it is there already."""
        from dtrain.storage import serialization

        path = self._root / FROZEN / frozen_name(digest)
        if not path.exists():
            with explain_write_errors(self._shown_folder):
                path.parent.mkdir(exist_ok=True)
                with atomic_write(path, sync=True) as draft:
                    serialization.write(tensor, draft)

    @property
    def write_finished(self) -> bool:
        """Whether a write has ended since the last `wait`."""
        return self._pending is not None and self._pending.size.done()

    @property
    def idle(self) -> bool:
        """Whether every save has been waited for."""
        return self._pending is None

    def wait(self) -> None:
        """Wait until the last save is on the disk, add it to the tree, and prune. Raises what went wrong with it."""
        pending = self._pending
        if pending is None:
            return
        self._pending = None
        pending.info.size = pending.size.result()
        self.tree.infos.append(pending.info)
        self.last_written = self._root / pending.info.name
        self._prune()

    # The batch that follows the latest checkpoint.

    def note_next_batch(self, description: dict[str, Any]) -> None:
        """Add a note to the latest checkpoint once it is written. That is whole without it, so an error is dropped."""
        if latest := self._pending.info if self._pending else self.tree.latest():
            self._writer.submit((self._root / latest.name / NEXT_BATCH).write_text, json.dumps(description))

    def next_batch(self) -> dict[str, Any] | None:
        """The note that the latest checkpoint has, if any."""
        if latest := self.tree.latest():
            with suppress(OSError, ValueError):
                return dict(json.loads((self._root / latest.name / NEXT_BATCH).read_text()))
        return None

    # The tree and the folder.

    def write_tree(self) -> None:
        with explain_write_errors(self._shown_folder):
            self._root.mkdir(exist_ok=True)
            replace_file(self._root / TREE, self.tree.model_dump_json().encode(), sync=True)

    def switch(self, parent: int, step: int) -> None:
        """Go on from a checkpoint, on a new line."""
        self.wait()
        self.tree.switch(parent, step)
        self.write_tree()
        self.update_top_level_files()
        self._prune()

    def update_top_level_files(self, assemble: bool = False) -> None:
        """Bring model_latest.pt and the like up to date. See `TopLevelFiles.update`."""
        self.wait()
        with explain_write_errors(self._shown_folder):
            self._top_level.update(self.tree.latest(), self.tree.best(), assemble)

    def remove_drafts(self) -> None:
        """Remove what a killed process was writing."""
        for parent in (self.folder, self._root, self._root / FROZEN):
            remove_drafts(parent)

    def _prune(self) -> None:
        """Move what is no longer kept out of sight at once, and leave the slow deleting to the writer thread."""
        reasons = reasons_to_keep(self.tree, self.keep)
        unwanted = [info for info in self.tree.infos if info.name not in reasons]
        needed = {frozen_name(entry) for info in self.tree.infos if info.name in reasons for entry in info.frozen}
        unused = [path for path in (self._root / FROZEN).glob("[!.]*") if path.name not in needed]
        if not (unwanted or unused):
            return
        with explain_write_errors(self._shown_folder):
            trash = Path(mkdtemp(prefix=DRAFT_PREFIX, dir=self._root))
            for info in unwanted:
                self._move_out(info, trash / info.name)
            for path in unused:
                move(path, trash / path.name)
        self._writer.submit(shutil.rmtree, trash, ignore_errors=True)

    def _move_out(self, info: Info, target: Path) -> None:
        """Take a checkpoint out of the tree and the folder, in one move, so that no one finds half of it."""
        self.tree.infos = [other for other in self.tree.infos if other is not info]
        with explain_write_errors(self._shown_folder), suppress(FileNotFoundError):
            move(self._root / info.name, target)

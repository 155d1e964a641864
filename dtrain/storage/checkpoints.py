"""Checkpoints on disk: written whole or not at all, in the background, and pruned only afterwards."""

import json
import re
import shutil
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dtrain import log
from dtrain.config.spec import FORMAT
from dtrain.errors import ConfigError, Error
from dtrain.files import atomic, writing
from dtrain.storage import serialization
from dtrain.storage.upgrade import upgraded

Checkpoint = dict[str, Any]  # by file: "model", "optimizer" and "state"
CHECKPOINTS = "checkpoints"
FILES = ("model", "optimizer", "state")
_INFO = "info.json"


class Key(NamedTuple):
    """A checkpoint is unsettled if a signal cut short the validation at its step, which a resume then runs."""

    step: int
    settled: bool = True

    def __str__(self) -> str:
        return f"step-{self.step:08d}" + ("" if self.settled else "-unsettled")


def check_format(found: Any, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise ConfigError(f"{path} has format version {found}, and this dtrain reads up to {FORMAT}. Upgrade dtrain.")


def listed(folder: Path) -> list[Key]:
    """A run's checkpoints, oldest first."""
    names = (re.fullmatch(r"step-(\d+)(-unsettled)?", path.name) for path in (folder / CHECKPOINTS).glob("step-*"))
    return sorted(Key(int(name[1]), not name[2]) for name in names if name)


def read(path: Path, files: Collection[str] = FILES) -> Checkpoint:
    """Raises ValueError, with the cause, if the checkpoint is damaged."""
    check_format(_info(path).get("format"), path)
    checkpoint = {name: serialization.read(path / f"{name}.pt") for name in files}
    for name, content in checkpoint.items():
        if not isinstance(content, dict) or ("progress" if name == "state" else f"{name}_state_dict") not in content:
            raise ValueError(f"{name}.pt is not a checkpoint's")
    return upgraded(checkpoint)


def _info(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads((path / _INFO).read_bytes()))
    return {}


def choose(folder: Path | None, which: str | int | Path) -> Path:
    """The folder of "best" (or, without one, the latest), "latest", a step, or a checkpoint given by path."""
    if which not in ("best", "latest") and not str(which).isdecimal():
        if not (path := Path(str(which)).expanduser()).exists():
            raise ConfigError(f"checkpoint = {which}: give best, latest, a step or the path of a checkpoint.")
        return path if path.is_dir() else path.resolve().parent
    if folder is None or not (keys := listed(folder)):
        raise ConfigError(f"{folder} has no checkpoint." if folder else "Which run? Give its folder as model_dir.")
    root = folder / CHECKPOINTS
    step = (
        _info(root / str(keys[-1])).get("best_step")
        if which == "best"
        else None
        if which == "latest"
        else int(str(which))
    )
    if not (chosen := [key for key in keys if step in (None, key.step)]):
        raise ConfigError(f"{folder} has no checkpoint of step {step}, only of {', '.join(str(k.step) for k in keys)}.")
    return root / str(chosen[-1])


def read_chosen(folder: Path | None, which: str | int | Path) -> Checkpoint:
    """What evaluation needs of the checkpoint that `choose` finds."""
    path = choose(folder, which)
    try:
        return read(path, ("model", "state"))
    except ValueError as error:
        raise ConfigError(f"Cannot load the checkpoint {path}: {error}.") from None


class Checkpoints:
    """Owns the writing, keeping and pruning of a run's checkpoints."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep
        self._root = folder / CHECKPOINTS
        self._writer = ThreadPoolExecutor(1, "dtrain-saver")
        self._writing: Future[None] | None = None

    def load_latest(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are named and set aside."""
        damaged = {}
        for key in reversed(listed(self.folder)):
            try:
                checkpoint = read(self._root / str(key))
            except ConfigError:
                raise
            except ValueError as error:
                damaged[self._root / str(key)] = error
                continue
            for path, why in damaged.items():
                log.std.warning("Skipping the damaged checkpoint %s: %s.", path, why)
                with writing(self.folder):
                    shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
                    path.rename(aside)
            return checkpoint
        if damaged:
            causes = "; ".join(f"{path}: {why}" for path, why in damaged.items())
            raise Error(f"No checkpoint is whole ({causes}). Restore one, or delete them to start again.")
        return None

    def save(
        self, key: Key, checkpoint: Checkpoint, best: int | None, fallback: int | None, pinned: int | None
    ) -> None:
        """Write a snapshot in the background, then prune.

        The checkpoints of the steps `best` and `fallback` are kept for as long as this one is, since a run that goes
        back to it needs them. That of `pinned` outlives this pruning.
        """
        self.wait()
        info = {"format": FORMAT, "step": key.step, "best_step": best, "fallback_step": fallback}
        self._writing = self._writer.submit(self._write, key, checkpoint, info, pinned)

    @property
    def write_finished(self) -> bool:
        """Whether a write has ended since the last `wait`."""
        return self._writing is not None and self._writing.done()

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise what went wrong with it."""
        pending, self._writing = self._writing, None
        if pending is not None:
            pending.result()

    def steps(self) -> list[int]:
        return sorted({key.step for key in listed(self.folder)})

    def rewind(self, step: Any, pinned: int | None, now: int) -> Checkpoint:
        """Read the checkpoint of a step, or else the pinned one, or else the latest before `now`. Delete later ones."""
        self.wait()
        keys = {key.step: key for key in listed(self.folder)}
        if step is None:
            step = pinned if pinned in keys else max((s for s in keys if s < now), default=now)
        if (key := keys.get(step)) is None:
            known = ", ".join(map(str, keys)) or "none"
            raise ConfigError(f"there is no checkpoint of step {step}; there are: {known}")
        try:
            checkpoint = read(self._root / str(key))
        except ValueError as error:
            raise ConfigError(f"the checkpoint of step {step} is damaged: {error}") from None
        with writing(self.folder):
            for later in reversed(listed(self.folder)):
                if later > key:
                    self._delete(later)
        self.link()
        return checkpoint

    def link(self) -> None:
        """Point the top-level names at the latest and the best checkpoint."""
        keys = listed(self.folder)
        best_step = _info(self._root / str(keys[-1])).get("best_step") if keys else None
        targets = {"latest": keys[-1:], "best": [key for key in keys if key.step == best_step][-1:]}
        with writing(self.folder):
            for label, found in targets.items():
                for name in ("model", "optimizer"):
                    path = self.folder / f"{name}_{label}.pt"
                    if found:
                        with atomic(path) as draft:
                            draft.symlink_to(Path(CHECKPOINTS, str(found[0]), f"{name}.pt"))
                    else:
                        path.unlink(missing_ok=True)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, key: Key, checkpoint: Checkpoint, info: dict[str, Any], pinned: int | None) -> None:
        with writing(self.folder):
            with atomic(self._root / str(key), sync=True) as draft:
                draft.mkdir()
                (draft / _INFO).write_text(json.dumps(info))
                for name in FILES:
                    _save(checkpoint.pop(name), draft / f"{name}.pt")
            self.link()
            self._prune(pinned)
        log.std.debug("Saved %s", self._root / str(key))

    def _prune(self, pinned: int | None) -> None:
        everything = listed(self.folder)
        keys = {key.step: key for key in everything}  # a settled one supersedes its unsettled twin
        kept = {*list(keys)[-self.keep :], pinned}
        for name in ("fallback_step", "best_step"):
            kept |= {_info(self._root / str(key)).get(name) for step, key in keys.items() if step in kept}
        for key in everything:
            if key.step not in kept or key != keys[key.step]:
                self._delete(key)

    def _delete(self, key: Key) -> None:
        shutil.rmtree(bin_ := self._root / ".deleted", ignore_errors=True)
        shutil.rmtree((self._root / str(key)).rename(bin_), ignore_errors=True)


def _save(content: Any, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides the system's error behind its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None

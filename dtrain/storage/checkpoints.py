"""Checkpoints on disk: written whole or not at all, in the background, and pruned only afterwards."""

import json
import re
import shutil
import string
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError

from dtrain import log
from dtrain.config.paths import local_path
from dtrain.config.spec import FORMAT
from dtrain.errors import ConfigError, Error
from dtrain.storage import upgrade
from dtrain.storage.changes import ChangeLog
from dtrain.storage.tree import FROZEN, Info, Tree, frozen_name
from dtrain.utils.files import DRAFT_PREFIX, atomic, link_or_copy, replace_file, writing

Checkpoint = dict[str, Any]  # by file: "model", "optimizer" and "state"
CHECKPOINTS = "checkpoints"
FILES = ("model", "optimizer", "state")
TOP_LEVEL = [f"{file}_{which}.pt" for which in ("latest", "best") for file in FILES[:2]]
INFO, TREE, NEXT_BATCH = "info.json", "tree.json", "next_batch.json"


def check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise ConfigError(f"{path} has format version {found}, and this dtrain reads up to {FORMAT}. Upgrade dtrain.")


def require_seen(path: Path) -> None:
    if not path.exists():
        raise ConfigError(
            f"With shard, every rank reads and writes its own weights, and this one cannot see {path}. Put it on a file"
            " system that the hosts share."
        )


def read_tree(folder: Path) -> Tree:
    """What a run has kept. Reading it changes nothing, and needs no lock."""
    root = folder / CHECKPOINTS
    infos = list(filter(None, map(_read_info, sorted(root.glob("step-*")))))
    try:
        tree = Tree.model_validate_json((root / TREE).read_bytes())
    except FileNotFoundError:
        tree = upgrade.first_tree(folder) if any(info.format == 1 for info in infos) else Tree()
        tree.infos = infos
        tree.finish(ChangeLog(folder).rollbacks)
        tree.add_missing_lines()
    except (OSError, ValidationError):
        raise Error(f"{root / TREE} is damaged. Restore it, or delete it to have it made anew.") from None
    if tree.lines and (unplaced := [info.name for info in infos if not info.size and (root / info.name).exists()]):
        raise Error(
            f"{root / unplaced[0] / INFO} is damaged, and says which branch that is on. Restore or delete it all."
        )
    tree.infos = upgrade.scored(infos, folder)
    return tree


def _read_info(path: Path) -> Info | None:
    if not (name := re.fullmatch(r"step-(\d+)(?:-([a-z]))?(-unsettled)?", path.name)):
        return None
    info = Info(step=int(name[1]))
    with suppress(OSError, ValidationError):  # its weights may still be whole
        info = Info.model_validate_json((path / INFO).read_bytes())
        info.size = size_of(path)
    check_format(info.format, path)
    info.letter, info.settled = name[2] or "a", not name[3]
    return info


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def read(path: Path, files: Collection[str] = FILES, lazy: bool = False, verify: bool = True) -> Checkpoint:
    """Raises ValueError, with the cause, if the checkpoint is damaged. A `lazy` one's tensors stay on the disk."""
    from dtrain.storage.references import Reader

    _read_info(path)
    reader = Reader(path, lazy, verify)
    checkpoint = {name: reader.read(f"{name}.pt") for name in files}
    for name, content in checkpoint.items():
        if not isinstance(content, dict) or ("progress" if name == "state" else f"{name}_state_dict") not in content:
            raise ValueError(f"{name}.pt is not a checkpoint's")
    checkpoint = upgrade.checkpoint(checkpoint) if "state" in files else checkpoint
    return _Lazy(checkpoint, path.absolute()) if lazy else checkpoint


class _Lazy(dict[str, Any]):
    """A rank that is sent one opens the files for itself."""

    def __init__(self, checkpoint: Checkpoint, path: Path) -> None:
        super().__init__(checkpoint)
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._path, [name for name in FILES if name in self])


def _reopen(path: Path, files: Collection[str]) -> Checkpoint:
    require_seen(path)
    return read(path, files, lazy=True, verify=False)


def choose(folder: Path | None, which: str | int | Path) -> Path:
    """The folder of "best" (or, without one, the latest), "latest", a step, or a checkpoint given by path."""
    if not re.fullmatch(r"best|latest|\d+[a-z]?", str(which)):
        if not (path := local_path(str(which), "checkpoint").expanduser()).exists():
            raise ConfigError(f"checkpoint = {which}: give best, latest, a step or the path of a checkpoint.")
        return path if path.is_dir() else _checkpoint_of(path, folder)
    if folder is None or not (latest := (tree := read_tree(folder)).latest()):
        raise ConfigError(f"{folder} has no checkpoint." if folder else "Which run? Give its folder as model_dir.")
    try:
        info = latest if which == "latest" else tree.best() or latest if which == "best" else tree.find(str(which))
    except ConfigError as error:
        raise ConfigError(f"{folder}: {error}.") from None
    return folder / CHECKPOINTS / info.name


def _checkpoint_of(file: Path, run: Path | None) -> Path:
    """The checkpoint that has a model file's very content, in the run beside the file or in `run`.

    Scoring needs its state too, such as the settings and the modules outside the model.
    """
    from dtrain.storage import references

    real = file.resolve()
    if real.name == "model.pt" and (real.parent / "state.pt").exists():
        return real.parent
    try:
        content = references.Reader(real.parent, lazy=True).read(real.name)
        if not (isinstance(content, dict) and "model_params" in content):
            raise ValueError("it is not a model file of dtrain's")
        for folder in filter(None, (file.parent, run)):
            for info in read_tree(folder).infos:
                path = folder / CHECKPOINTS / info.name
                if info.step != content["model_params"]["step"]:
                    continue
                if references.same(content, read(path, ["model"], lazy=True)["model"]):
                    return path
        why = "no checkpoint of the run has these weights, and a model file lacks the rest of what was scored"
    except ValueError as error:
        why = str(error)
    raise ConfigError(
        f"checkpoint = {file}: {why}. To use a file's weights alone, give it as init_from, with the model's settings"
        " and without model_dir."
    )


def weights_in(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """The state dict of each module, by name. Where a copy of the model was scored, the model's own is elsewhere."""
    model = checkpoint["model"]
    return {"model": model["model_state_dict"]} | model.get("modules", {}) | checkpoint["state"]["modules"]


def read_chosen(folder: Path | None, which: str | int | Path, lazy: bool = False) -> Checkpoint:
    """What scoring needs of the checkpoint that `choose` finds."""
    path = choose(folder, which)
    try:
        return read(path, ("model", "state"), lazy)
    except ValueError as error:
        raise ConfigError(f"Cannot load the checkpoint {path}: {error}.") from None


class Checkpoints:
    """Owns the writing and pruning of a run's checkpoints, and the model files at the top of its folder.

    `tree` says what is kept. Call `wait` before a change to it that makes an older checkpoint needed.
    """

    def __init__(self, folder: Path, keep: int) -> None:
        self.tree, self.keep = read_tree(folder), keep
        self._shown, self.folder = folder, folder.absolute()  # a hook may change the working folder
        self._root = self.folder / CHECKPOINTS
        self._writer = ThreadPoolExecutor(1, "dtrain-saver")
        self._writing: Future[None] | None = None
        self._published: dict[str, Info] = {}  # the checkpoint behind each top-level file

    def load_latest(self, lazy: bool = False) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are named and set aside."""
        damaged: list[tuple[Info, str]] = []
        for info in reversed(self.tree.along()):
            try:
                checkpoint = read(self._root / info.name, lazy=lazy)
            except ValueError as error:
                damaged.append((info, f"{self._shown / CHECKPOINTS / info.name}: {error}"))
                continue
            for bad, why in damaged:
                log.std.warning("Skipping the damaged checkpoint %s.", why)
                self._set_aside(bad, f"damaged-{bad.name}")
            return checkpoint
        if damaged:
            causes = "; ".join(why for _, why in damaged)
            raise Error(f"No checkpoint is whole ({causes}). Restore one, or delete them to start again.")
        return None

    def load(self, info: Info, lazy: bool = False) -> Checkpoint:
        try:
            return read(self._root / info.name, lazy=lazy)
        except ValueError as error:
            raise ConfigError(f"the checkpoint of step {info.step} is damaged: {error}") from None

    def shared(self) -> set[str]:
        """The digests of all that is stored once for several checkpoints. No save may be under way."""
        return {path.stem for path in (self._root / FROZEN).glob("[!.]*.pt")}

    def share(self, digest: str, tensor: Any) -> None:
        """Store a tensor under its digest, unless it is there already. No other save may be under way."""
        from dtrain.storage import serialization

        if not (path := self._root / FROZEN / frozen_name(digest)).exists():
            with writing(self._shown):
                path.parent.mkdir(exist_ok=True)
                with atomic(path, sync=True) as draft:
                    serialization.write(tensor, draft)

    def save(self, info: Info, checkpoint: Checkpoint) -> None:
        """Write a snapshot on the present line in the background, then prune."""
        self.wait()
        info.line = self.tree.head
        # It shares its letter only with the unsettled one that it stands for.
        others = (other for other in self.tree.infos if other.step == info.step)
        taken = {other.letter for other in others if (other.line, other.settled) != (info.line, not info.settled)}
        info.letter = min(set(string.ascii_lowercase) - taken)
        self._writing = self._writer.submit(self._write, info, checkpoint)

    def note_next_batch(self, about: dict[str, Any]) -> None:
        """Add to the latest checkpoint, once it is written. It is whole without this, so a failure does no harm."""

        def write() -> None:
            if latest := self.tree.latest():
                with suppress(OSError):
                    (self._root / latest.name / NEXT_BATCH).write_text(json.dumps(about))

        self._writer.submit(write)

    def next_batch(self) -> dict[str, Any] | None:
        """What was noted with the latest checkpoint, if anything was."""
        latest = self.tree.latest()
        with suppress(OSError, ValueError):
            return dict(json.loads((self._root / latest.name / NEXT_BATCH).read_text())) if latest else None
        return None

    @property
    def write_finished(self) -> bool:
        """Whether a write has ended since the last `wait`."""
        return self._writing is not None and self._writing.done()

    @property
    def idle(self) -> bool:
        return self._writing is None

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise what went wrong with it."""
        pending, self._writing = self._writing, None
        if pending is not None:
            pending.result()

    def write_tree(self) -> None:
        with writing(self._shown):
            self._root.mkdir(exist_ok=True)
            replace_file(self._root / TREE, self.tree.model_dump_json().encode(), sync=True)

    def switch(self, parent: int, step: int) -> None:
        """Go on from a checkpoint, on a new line."""
        self.wait()
        self.tree.switch(parent, step)
        self.write_tree()
        self.publish()
        self._prune()

    def publish(self, at_rest: bool = False) -> None:
        """Bring the top-level files up to date.

        A sharded or mostly frozen model is put together only `at_rest`. Until then its file is absent, not out of date.
        """
        with writing(self._shown):
            latest = self.tree.latest()
            for which, info in (("latest", latest), ("best", self.tree.best())):
                for file in FILES[:2]:
                    path, whole = self.folder / f"{file}_{which}.pt", info and (info.whole or file != "model")
                    if info and self._published.get(path.name) is info:
                        continue
                    self._published.pop(path.name, None)
                    if not (info and (whole or at_rest)):
                        path.unlink(missing_ok=True)
                        continue
                    if whole:
                        link_or_copy(Path(CHECKPOINTS, info.name, f"{file}.pt"), path)
                    else:
                        self._assemble(info, path)
                    self._published[path.name] = info

    def _assemble(self, info: Info, path: Path) -> None:
        from dtrain.storage.references import write_whole

        with atomic(path) as draft:
            if self._published.get(latest := "model_latest.pt") is info:
                shutil.copyfile(self.folder / latest, draft)
            else:
                write_whole(read(self._root / info.name, ["model"], lazy=True)["model"], draft)

    def clean_up(self) -> None:
        """Remove what a killed process was writing."""
        for parent in (self.folder, self._root, self._root / FROZEN):
            for draft in parent.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(draft, ignore_errors=True)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, info: Info, checkpoint: Checkpoint) -> None:
        from dtrain.storage import serialization

        for digest, block in checkpoint.pop("blocks", {}).items():
            self.share(digest, serialization.as_tensor(block))
        with writing(self._shown), atomic(self._root / info.name, sync=True) as draft:
            draft.mkdir()
            for name, written in checkpoint.pop("shards", {}).items():
                written.rename(draft / name)
            (draft / INFO).write_text(info.model_dump_json())
            for name in FILES:
                serialization.write(checkpoint.pop(name), draft / f"{name}.pt")
            info.size = size_of(draft)
        self.tree.infos = [*self.tree.infos, info]
        self.publish()
        self._prune()
        log.std.debug("Saved %s", self._shown / CHECKPOINTS / info.name)

    def _prune(self) -> None:
        kept = self.tree.reasons(self.keep)
        for info in self.tree.infos:
            if info.name not in kept:
                shutil.rmtree(self._set_aside(info, f"{DRAFT_PREFIX}deleted"), ignore_errors=True)
        needed = {frozen_name(entry) for info in self.tree.infos for entry in info.frozen}
        with writing(self._shown):
            for path in (path for path in (self._root / FROZEN).glob("[!.]*") if path.name not in needed):
                with TemporaryDirectory(prefix=DRAFT_PREFIX, dir=self._root) as bin:  # so no half of a folder is left
                    path.rename(Path(bin, path.name))

    def _set_aside(self, info: Info, name: str) -> Path:
        """In one move, so that no one finds half a checkpoint."""
        self.tree.infos = [other for other in self.tree.infos if other is not info]
        shutil.rmtree(aside := self._root / name, ignore_errors=True)
        with writing(self._shown), suppress(FileNotFoundError):
            (self._root / info.name).rename(aside)
        return aside

"""Finding and reading the checkpoints in a run folder. `checkpoint_store.py` writes them."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dtrain.config.paths import address_of, local_path, run_path
from dtrain.config.spec import FORMAT
from dtrain.errors import ConfigError, Error
from dtrain.remote.working_copy import fetch, stored_files
from dtrain.storage import remote_runs, upgrade
from dtrain.storage.changes import ChangeLog
from dtrain.storage.tree import FROZEN, Info, Tree, frozen_name
from dtrain.utils.files import is_whole

Checkpoint = dict[str, Any]  # by file: "model", "optimizer" and "state"
CHECKPOINTS = "checkpoints"
FILES = ("model", "optimizer", "state")
INFO = "info.json"
TREE = "tree.json"


def check_format(found: int, path: Path) -> None:
    if found > FORMAT:
        raise ConfigError(f"{path} has format version {found}, and this dtrain reads up to {FORMAT}. Upgrade dtrain.")


def require_visible(path: Path) -> None:
    """Raise ConfigError unless this rank shares the file system that has the run."""
    if not path.exists():
        raise ConfigError(
            f"With shard, every rank reads and writes its own weights, and this one cannot see {path}. Put it on a file"
            " system that the hosts share, or in object storage."
        )


def read_tree(folder: Path) -> Tree:
    """The tree of a run's checkpoints. Reading it changes nothing, and needs no lock."""
    root = folder / CHECKPOINTS
    infos = list(filter(None, map(_read_info, sorted(filter(is_whole, root.glob("step-*"))))))
    try:
        tree = Tree.model_validate_json((root / TREE).read_bytes())
    except FileNotFoundError:
        tree = upgrade.tree_from_format1(folder) if any(info.format == 1 for info in infos) else Tree()
        tree.infos = infos
        tree.replay_rollbacks(ChangeLog(folder).rollbacks)
        tree.add_missing_lines()
    except (OSError, ValidationError):
        raise Error(f"{root / TREE} is damaged. Restore it, or delete it to have it made anew.") from None
    unplaced = [info.name for info in infos if not info.size and (root / info.name).exists()]
    if tree.lines and unplaced:
        raise Error(
            f"{root / unplaced[0] / INFO} is damaged, and says which branch that is on. Restore or delete it all."
        )
    tree.infos = upgrade.fill_format1_scores(infos, folder)
    return tree


def _read_info(path: Path) -> Info | None:
    name = re.fullmatch(r"step-(?P<step>\d+)(?:-(?P<letter>[a-z]))?(?P<unsettled>-unsettled)?", path.name)
    if not name:
        return None
    info = Info(step=int(name["step"]))
    with suppress(OSError, ValidationError):  # its weights may still be whole
        info = Info.model_validate_json((path / INFO).read_bytes())
        info.size = size_of(path)
    check_format(info.format, path)
    info.letter = name["letter"] or "a"
    info.settled = not name["unsettled"]
    return info


def size_of(folder: Path) -> int:
    """The bytes in a folder, with those of files that a working copy has not fetched."""
    sizes = {file: entry.size for file, entry in stored_files(folder).items()}
    sizes |= {file: file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    return sum(sizes.values())


def read(path: Path, files: Collection[str] = FILES, lazy: bool = False, verify: bool = True) -> Checkpoint:
    """Load the checkpoint in a folder. Raises ValueError, with the cause, if it is damaged.

    A `lazy` one's tensors stay on the disk.
    """
    from dtrain.storage.references import Reader

    info = _read_info(path)  # which refuses a later format
    if info and set(files) == set(FILES):  # in parallel, where the reader would fetch them one by one
        shared = [path.parent / FROZEN / frozen_name(entry) for entry in info.frozen]
        fetch(*(path / f"{name}.pt" for name in files), *(file for file in shared if file.suffix == ".pt"))
    reader = Reader(path, lazy, verify)
    checkpoint = {name: reader.read(f"{name}.pt") for name in files}
    for name, content in checkpoint.items():
        expected_key = "progress" if name == "state" else f"{name}_state_dict"
        if not isinstance(content, dict) or expected_key not in content:
            raise ValueError(f"{name}.pt is not a checkpoint's")
    if "state" in files:
        checkpoint = upgrade.convert_checkpoint(checkpoint)
    return _LazyCheckpoint(checkpoint, path.absolute()) if lazy else checkpoint


class _LazyCheckpoint(dict[str, Any]):
    """A checkpoint that is pickled as its path, so that a rank which is sent one opens the files for itself."""

    def __init__(self, checkpoint: Checkpoint, path: Path) -> None:
        super().__init__(checkpoint)
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (address_of(self._path), [name for name in FILES if name in self])


def _reopen(address: str, files: Collection[str]) -> Checkpoint:
    path = run_path(address)
    remote_runs.refresh(path.parent.parent, journal=False)
    require_visible(path)
    return read(path, files, lazy=True, verify=False)


def choose(folder: Path | None, which: str | int | Path) -> Path:
    """The folder of "best" (or, without one, the latest), "latest", a step, or a checkpoint given by path."""
    if not re.fullmatch(r"best|latest|\d+[a-z]?", str(which)):
        path = local_path(str(which), "checkpoint").expanduser()
        if not path.exists():
            raise ConfigError(f"checkpoint = {which}: give best, latest, a step or the path of a checkpoint.")
        return path if path.is_dir() else _checkpoint_of(path, folder)
    if folder is None:
        raise ConfigError("Which run? Give its folder as model_dir.")
    tree = read_tree(folder)
    latest = tree.latest()
    if not latest:
        raise ConfigError(f"{folder} has no checkpoint.")
    if which == "latest":
        info = latest
    elif which == "best":
        info = tree.best() or latest
    else:
        try:
            info = tree.find(str(which))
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
                if references.bitwise_equal(content, read(path, ["model"], lazy=True)["model"]):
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
    """Load the checkpoint that `choose` finds, without its optimizers, which scoring does not need."""
    path = choose(folder, which)
    try:
        return read(path, ("model", "state"), lazy)
    except ValueError as error:
        raise ConfigError(f"Cannot load the checkpoint {path}: {error}.") from None

"""Run folders in object storage: which files a reader fetches, and which a writer sends first.

Each function does nothing for a path that is not in a working copy.
"""

import re
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from dtrain import log
from dtrain.config.paths import run_path, url_of
from dtrain.errors import ConfigError, Error
from dtrain.link.folders import MAX_DEPTH
from dtrain.link.journal import JOURNAL
from dtrain.link.status import STATUS
from dtrain.remote import manifest as manifests
from dtrain.remote.manifest import MANIFESTS, OBJECTS, Manifest
from dtrain.remote.mirror import Plan
from dtrain.remote.store import Store, in_parallel
from dtrain.remote.working_copy import Layout, OnlyCopyError, WorkingCopy, fetch_plain
from dtrain.storage.retention import reasons_to_keep
from dtrain.storage.tree import FROZEN, Tree, frozen_name

FOLLOW_SECONDS = 5.0  # between two looks at the store, for a dashboard
_TOP_LEVEL_WEIGHTS = re.compile(r"(model|optimizer)_(latest|best)\.pt")
_RECORD = re.compile(r"[^/]+\.(json|ini)|checkpoints/.*\.json")


class RunLayout(Layout):
    """The files of a run. Its tensors are fetched once they are read."""

    def owns(self, name: str) -> bool:
        return super().owns(name) and not name.startswith("checkpoints/damaged-")

    def is_lazy(self, name: str) -> bool:
        return bool(_TOP_LEVEL_WEIGHTS.fullmatch(name)) or (name.startswith("checkpoints/") and not _is_record(name))

    def parcel_folders(self, folder: Path) -> Iterable[Path]:
        return folder.glob("checkpoints/[!.]*/*/")

    def without_manifest(self, store: Store) -> Manifest | None:
        """A run folder that has been copied to the store file by file."""
        if store.describe("checkpoints/settings.json"):
            return Manifest(files=manifests.list_plain_files(store))
        return None


def _is_record(name: str) -> bool:
    """Whether a file is one of the small ones that describe a run, such as its status, settings and tree."""
    return bool(_RECORD.fullmatch(name))


def refresh(folder: Path | None, journal: bool = True) -> bool:
    """Fetch what describes a run, and its `journal`. Returns whether the store has such a folder."""
    if not (folder and url_of(folder)):
        return False
    copy = WorkingCopy(folder, RunLayout())
    return copy.refresh(
        lambda: manifests.read_newest(copy.store) or copy.layout.without_manifest(copy.store),
        lambda name: _is_record(name) or (journal and name == JOURNAL),
    )


def refresh_below(root: Path, journal: bool = True, depth: int = MAX_DEPTH) -> None:
    """Refresh `root` if it is a run, or else the runs below it, as `find_runs` finds them."""
    url = url_of(root)
    if not url:
        return
    with suppress(OnlyCopyError):  # it is shown as it is here
        refresh(root, journal)
    if (root / STATUS).exists():
        return
    if depth:
        stored = [name for name, info in Store(url).listing().items() if info["type"] == "directory"]
        local = [path.name for path in root.glob("*/")]  # which may have been deleted from the store
        names = {name for name in (*stored, *local) if not name.startswith(".")} - {MANIFESTS, OBJECTS}
        in_parallel(lambda name: refresh_below(root / name, journal, depth - 1), names)


def open_root(name: str) -> Path:
    """The local folder for a run, or a folder of runs, that a user has named. Raises ConfigError if there is none."""
    root = run_path(name)
    refresh_below(root)
    if not root.is_dir():
        what = "holds no run" if url_of(root) else "is not a folder"
        raise ConfigError(f"{name} {what}. Give a run folder or a work_dir.")
    return root


def follow(roots: Iterable[Path]) -> None:
    """Keep refreshing the runs below some folders, for as long as the process lives."""

    def keep_refreshing(root: Path) -> None:
        while True:
            time.sleep(FOLLOW_SECONDS)
            try:
                refresh_below(root)
            except Error as error:
                log.net.warning("%s The page may be out of date.", error)

    for root in filter(url_of, roots):
        threading.Thread(target=keep_refreshing, args=(root,), name="dtrain-follow", daemon=True).start()


def refresh_weights(source: Path) -> None:
    """Make ready for reading a run, one of its checkpoints or files, or weights that another program has stored."""
    url = url_of(source)
    if not url or refresh(run_around(source), journal=False):
        return
    info = Store(url).describe("")
    if info and info["type"] != "directory":
        fetch_plain(source.parent, {source.name: info})
    elif not refresh(source, journal=False):
        files = Store(url).listing()
        for stale in (source, *source.glob("*.safetensors"), source / "model.pt"):
            if stale.name not in files and stale.is_file():
                stale.unlink()
        fetch_plain(
            source, {name: files[name] for name in files if name.endswith(".safetensors") or name == "model.pt"}
        )


def run_around(path: Path) -> Path | None:
    """The run that a path lies in, if it is named like a run's checkpoint or model file."""
    if _TOP_LEVEL_WEIGHTS.fullmatch(path.name):
        return path.parent
    return next((folder.parent for folder in path.parents[:2] if folder.name == "checkpoints"), None)


def plan_round(tree: Tree, names: Collection[str], stored: Manifest) -> Plan:
    """Say which of a run's files can wait, and which stay in the store. `names` are those of the local ones.

    A resume needs only what `keep = 1` would keep. The other checkpoints are sent when the link has time.
    """
    latest = tree.latest()
    checkpoint = latest.name if latest else ""
    by_folder: dict[str, list[str]] = {}
    for name in names:
        by_folder.setdefault(_folder_in_checkpoints(name), []).append(name)
    shared = {frozen_name(entry) for info in tree.infos for entry in info.frozen}

    def still_belongs(name: str) -> bool:
        if _TOP_LEVEL_WEIGHTS.fullmatch(name):
            return checkpoint == stored.checkpoint
        folder = _folder_in_checkpoints(name)
        return name.split("/")[2] in shared if folder == FROZEN else folder in by_folder

    layout = RunLayout()
    needed = reasons_to_keep(tree, keep=1)
    spare = sorted((info.name for info in tree.infos if info.name not in needed), reverse=True)
    return Plan(
        checkpoint,
        unfetched=[name for name in stored.files if name not in names and layout.is_lazy(name) and still_belongs(name)],
        optional=[
            *([name] for name in sorted(names) if _TOP_LEVEL_WEIGHTS.fullmatch(name)),
            *(by_folder.get(name, []) for name in spare),
        ],
    )


def _folder_in_checkpoints(name: str) -> str:
    """The "step-00000100" of checkpoints/step-00000100/model.pt, or "" for a file in no such folder."""
    parts = name.split("/")
    return parts[1] if len(parts) > 2 and parts[0] == "checkpoints" else ""

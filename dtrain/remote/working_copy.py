"""The local copy of a remote folder: bringing it up to date, and fetching large files once they are needed."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from dtrain.config.paths import url_of
from dtrain.errors import ConfigError, Error
from dtrain.link.address import LINK
from dtrain.link.journal import stamp
from dtrain.link.status import LOCK, is_locked, note_lease
from dtrain.remote.manifest import Entry, Manifest, Part, digest_of, plain_entry, stays_inside
from dtrain.remote.store import Store, in_parallel
from dtrain.utils.files import DRAFT_PREFIX, atomic_write, explain_write_errors, replace_file

PRIVATE = ".remote"  # the folder of this package's own files in a working copy
_LEDGER = Path(PRIVATE, "ledger.json")
_REFRESH_ATTEMPTS = 5  # a live writer may delete an object between the reading of the manifest and its own


class Ledger(BaseModel):
    """A working copy's record of the last manifest that it has seen, and of how its own files relate to that."""

    manifest: Manifest = Manifest()
    is_source: bool = False  # whether a writer has worked here, so that the files may be newer than the manifest's
    is_self_contained: bool = True  # false if those newer files refer to some on other hosts
    is_all_sent: bool = False  # whether that writer has ended with nothing left to send


class OnlyCopyError(ConfigError):
    """The store has no such folder, and the working copy holds work that never reached it."""


class Layout:
    """Says what a folder's files are for. By default they are all fetched at once, and all sent together."""

    def owns(self, name: str) -> bool:
        """Whether a file or a subfolder belongs to the folder. The datalink's token and locks stay on their host."""
        last = name.rpartition("/")[2]
        return name != LINK and not last.startswith((PRIVATE, DRAFT_PREFIX)) and not last.endswith(LOCK)

    def is_lazy(self, name: str) -> bool:
        """Whether even a writer fetches a file only once it reads it."""
        return False

    def parcel_folders(self, folder: Path) -> Iterable[Path]:
        """The subfolders to which other processes may have added files."""
        return ()

    def without_manifest(self, store: Store) -> Manifest | None:
        """Make up a manifest for a remote folder that another program has filled, if that is to be used."""
        return None


class WorkingCopy:
    """The local folder that stands for a URL."""

    def __init__(self, folder: Path, layout: Layout | None = None) -> None:
        self.folder = folder.absolute()
        self.layout = layout or Layout()
        self.url = url_of(folder) or ""

    @cached_property
    def store(self) -> Store:
        return Store(self.url)

    @property
    def exists(self) -> bool:
        return (self.folder / _LEDGER).exists()

    def read_ledger(self) -> Ledger:
        return _read_ledger(self.folder / _LEDGER, stamp(self.folder / _LEDGER))

    def write_ledger(self, ledger: Ledger) -> None:
        replace_file(self.folder / _LEDGER, ledger.model_dump_json(exclude_defaults=True).encode())

    def updating(self) -> FileLock:
        """A lock that keeps apart the processes that bring this copy up to date."""
        with explain_write_errors(self.folder):
            (self.folder / PRIVATE).mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / PRIVATE / "update.lock")

    def scan(self, below: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
        """The local files and links, with their names in the folder. A study's trials are copies of their own."""
        with suppress(FileNotFoundError), os.scandir(self.folder / below) as found:
            for item in found:
                name = below + item.name
                if not self.layout.owns(name):
                    continue
                if item.is_dir(follow_symlinks=False):
                    if not Path(item, PRIVATE).exists():
                        yield from self.scan(f"{name}/")
                elif _can_be_sent(item):
                    yield name, item

    def was_source_of(self, manifest: Manifest) -> bool:
        """Whether a manifest was sent from here. An old image of this disk does not count."""
        ledger = self.read_ledger()
        known = ledger.manifest
        return ledger.is_source and manifest.source == known.source and manifest.revision <= known.revision + 1

    def is_ahead_of(self, manifest: Manifest) -> bool:
        """Whether the local files are the manifest's, or have come from them and can be sent."""
        return self.was_source_of(manifest) and self.read_ledger().is_self_contained

    def refresh(self, read_manifest: Callable[[], Manifest | None], wanted: Callable[[str], bool]) -> bool:
        """Bring the copy up to date for reading, with the `wanted` files. Returns whether the folder exists.

        A copy that a writer on this host is working in, or has left ahead of the store, stays as it is.
        """
        for _ in range(_REFRESH_ATTEMPTS):
            if is_locked(self.folder):
                return True
            if not self.exists and read_manifest() is None:
                return False
            with self.updating(), suppress(FileNotFoundError):
                manifest = read_manifest()
                if manifest is None:
                    self._refuse_to_lose_unsent_work()
                if not is_locked(self.folder) and not (manifest and self.is_ahead_of(manifest)):
                    self.match(manifest or Manifest(), wanted)
                    note_lease(self.folder, manifest.lease_left if manifest else 0)
                return manifest is not None
        raise Error(f"{self.url} lacks objects that its manifest names. Restore them from a copy.")

    def _refuse_to_lose_unsent_work(self) -> None:
        """A wrong endpoint or a missing mount looks just like a folder that has been deleted."""
        ledger = self.read_ledger()
        if ledger.is_source and not ledger.is_all_sent:
            raise OnlyCopyError(
                f"The store has nothing at {self.url}, and {self.folder} has work for it that was not all sent. Check"
                " that this is the right store. To start anew, delete that folder."
            )

    def match(self, manifest: Manifest, wanted: Callable[[str], bool]) -> None:
        """Remove the local files that are not the manifest's, and fetch the `wanted` ones."""
        before = self.read_ledger()
        outdated = []
        with explain_write_errors(self.folder):
            for name, item in list(self.scan()):
                old = before.manifest.files.get(name)
                new = manifest.files.get(name)
                if new and is_unchanged(item, new) and old in (None, new):
                    continue
                if new and wanted(name):  # it is replaced in one move, and may have only grown
                    outdated.append(name)
                elif new or old or before.is_source:
                    self._remove(name)
            self.write_ledger(Ledger(manifest=manifest))
        self.download(manifest, [*outdated, *self.missing(manifest, wanted)])

    def missing(self, manifest: Manifest, wanted: Callable[[str], bool]) -> list[str]:
        """Those of a manifest's links and `wanted` files that are not here."""
        names = [name for name, entry in manifest.files.items() if entry.link or wanted(name)]
        return [name for name in names if self.layout.owns(name) and not os.path.lexists(self.folder / name)]

    def _remove(self, name: str) -> None:
        """Remove a file, and the folders that this leaves empty."""
        (self.folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            os.removedirs((self.folder / name).parent)

    def download(self, manifest: Manifest, names: list[str]) -> None:
        """Fetch files, each whole or not at all. Raises FileNotFoundError if an object is gone or damaged."""
        in_parallel(lambda name: self.download_file(self.folder / name, manifest.files[name]), names)

    def download_file(self, path: Path, entry: Entry) -> None:
        def write_part(placed: tuple[int, Part]) -> None:
            offset, part = placed
            content = _local_part(path, offset, part) or self._read_part(part)
            with explain_write_errors(self.folder), draft.open("r+b") as file:
                file.seek(offset)
                file.write(content)

        with explain_write_errors(self.folder):
            path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, sync=not entry.link) as draft:
            if entry.link:
                draft.symlink_to(entry.link)
            else:
                draft.touch()
                in_parallel(write_part, entry.placed_parts())
                os.utime(draft, ns=(entry.mtime_ns, entry.mtime_ns))

    def _read_part(self, part: Part) -> bytes:
        if not part.key:
            return part.content
        for _ in range(2):
            content = self.store.read(part.key, part.start, part.start + part.size)
            if len(content) == part.size and part.digest in ("", digest_of(content)):
                return content
        raise FileNotFoundError(f"{self.url}/{part.key} is damaged")


def _can_be_sent(item: os.DirEntry[str]) -> bool:
    """Whether something is an ordinary file, or a link that means the same on another machine."""
    return stays_inside(os.readlink(item)) if item.is_symlink() else item.is_file()  # noqa: PTH115


def is_unchanged(item: os.DirEntry[str], entry: Entry) -> bool:
    """Whether a local file is the one that an entry was made from, or has been made from the entry."""
    if item.is_symlink():
        return os.readlink(item) == entry.link  # noqa: PTH115
    stat = item.stat()
    return not entry.link and (stat.st_size, stat.st_mtime_ns) == (entry.size, entry.mtime_ns)


def _local_part(path: Path, offset: int, part: Part) -> bytes | None:
    """A part's content, if the file's earlier version has it."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(offset)
        content = file.read(part.size)
        if digest_of(content) == part.digest:
            return content
    return None


@lru_cache(maxsize=4)
def _read_ledger(path: Path, file_stamp: object) -> Ledger:
    try:
        return Ledger.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return Ledger()
    except ValidationError:  # so nothing is known of the files, and they all give way to the store's
        return Ledger(manifest=Manifest(source="unknown"), is_source=True)


def stored_files(path: Path) -> dict[Path, Entry]:
    """The files that the store has at or below a path, fetched or not. A path outside a working copy has none."""
    copy = _copy_around(path)
    if not copy:
        return {}
    name = path.relative_to(copy.folder).as_posix()
    files = copy.read_ledger().manifest.files
    if name in files:
        return {path: files[name]}
    return {copy.folder / other: entry for other, entry in files.items() if name == "." or other.startswith(f"{name}/")}


def fetch(*paths: Path) -> None:
    """Download those files at or below some paths of one folder that only the store has. Any other path is left alone.

    A file that the store has lost stays missing, for its reader to report.
    """
    paths = tuple(path for path in paths if not path.is_file())
    copy = _copy_around(paths[0].resolve()) if paths else None
    if not copy:
        return

    def download(file: Path) -> None:
        with suppress(FileNotFoundError):
            copy.download_file(file, files[file])

    files = {file: entry for path in paths for file, entry in stored_files(path.resolve()).items()}
    in_parallel(download, [file for file in files if not os.path.lexists(file)])


def fetch_plain(folder: Path, infos: Mapping[str, Mapping[str, Any]]) -> None:
    """Download files that another program has stored, unless they are here. `infos` are fsspec's, by name."""
    copy = WorkingCopy(folder)
    for name, info in infos.items():
        entry = plain_entry(name, info)
        if stamp(folder / name)[1:] != (entry.size, entry.mtime_ns):
            copy.download_file(folder / name, entry)


def _copy_around(path: Path) -> WorkingCopy | None:
    if not url_of(path):
        return None
    return next((copy for folder in (path, *path.parents) if (copy := WorkingCopy(folder)).exists), None)

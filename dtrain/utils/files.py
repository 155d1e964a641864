"""File helpers. Files are written so that neither a reader nor a kill can meet a partial one."""

import errno
import mmap
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dtrain.errors import ConfigError, WriteError

DRAFT_PREFIX = ".draft-"
_MOVING_PREFIX = f"{DRAFT_PREFIX}moving-"  # of the marker beside a folder that is being moved file by file
# How mounted buckets refuse to rename a folder. gcsfuse gives EMFILE for one with more files than it may rename.
_RENAME_REFUSED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMFILE, errno.EXDEV, errno.EPERM)


@contextmanager
def atomic_write(path: Path, sync: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file, link or folder, and move that to `path` if the context ends without an error.

    Any files that were written beside it move first. With `sync`, everything is on the disk when the context has ended.
    """
    with TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent, ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        if sync:
            for written in draft.parent.rglob("*"):
                _sync(written)
        for written in sorted(draft.parent.iterdir(), key=lambda file: file == draft):  # the draft itself is last
            move(written, path.with_name(written.name))
    if sync:
        _sync(path.parent)


def move(source: Path, target: Path) -> None:
    """Rename a file or a folder.

    Where folders cannot be renamed, the files move one by one. Until all have, `is_whole` is false of both folders.
    """
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in _RENAME_REFUSED or not source.is_dir():
            raise
        if not is_whole(target):
            shutil.rmtree(target, ignore_errors=True)
        markers = [_moving_marker(source), _moving_marker(target)]
        for marker in markers:
            marker.touch()
        shutil.copytree(source, target, symlinks=True, copy_function=os.replace)
        shutil.rmtree(source)
        for marker in markers:
            marker.unlink()


def is_whole(path: Path) -> bool:
    """Whether a file or a folder exists, and no `move` of it is under way or was cut short."""
    return path.exists() and not _moving_marker(path).exists()


def remove_drafts(folder: Path) -> None:
    """Remove what a killed process was writing or moving in a folder."""
    for marker in folder.glob(f"{_MOVING_PREFIX}*"):
        shutil.rmtree(folder / marker.name.removeprefix(_MOVING_PREFIX), ignore_errors=True)
        marker.unlink()
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)


def _moving_marker(path: Path) -> Path:
    return path.with_name(_MOVING_PREFIX + path.name)


def replace_file(path: Path, content: bytes, mode: int = 0o666, sync: bool = False) -> None:
    """Write a file atomically."""
    with atomic_write(path, sync) as draft:
        draft.touch(mode)
        draft.write_bytes(content)


def cache_folder(name: str) -> Path:
    """Return the path of a folder in the user's cache, for files that dtrain can create again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dtrain", name).expanduser()


def check_safe_to_overwrite(path: Path, signature: bytes) -> None:
    """Raise ConfigError if `path` is a file that dtrain did not write. dtrain's files match the regex `signature`."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if not re.search(signature, content):
                raise ConfigError(
                    f"{path} is not one of dtrain's, and would be lost. Choose another name, or delete it."
                )


def link_or_copy(target: Path, path: Path) -> None:
    """Make `path` a symlink to `target`, which is relative to `path`'s folder, or else a copy of it.

    Some file systems, such as exFAT and mounted buckets, have no links.
    """
    with atomic_write(path) as draft:
        try:
            draft.symlink_to(target)
        except OSError:
            shutil.copyfile(path.parent / target, draft)


@contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    """Turn an OSError inside the context into a WriteError with a clear message about the folder."""
    try:
        yield
    except OSError as error:
        is_gone = isinstance(error, FileNotFoundError) and not folder.exists()
        why = "it has been deleted or moved" if is_gone else error.strerror
        raise WriteError(f"Cannot write to {folder}: {why or error}. Any earlier checkpoints are untouched.") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # SMB and sshfs cannot sync a folder
            raise
    finally:
        os.close(descriptor)

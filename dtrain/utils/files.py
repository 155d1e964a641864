"""Writing files so that a reader, or a kill, never meets half of one."""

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


@contextmanager
def atomic(path: Path, sync: bool = False) -> Iterator[Path]:
    """A place for a file, link or folder. If all goes well it moves to `path`, after any files written beside it.

    With `sync`, it is on the disk when this returns.
    """
    with TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent, ignore_cleanup_errors=True) as scratch:
        yield (draft := Path(scratch, path.name))
        for written in draft.parent.rglob("*") if sync else ():
            _sync(written)
        for written in sorted(draft.parent.iterdir(), key=draft.__eq__):
            written.replace(path.with_name(written.name))
    if sync:
        _sync(path.parent)


def replace_file(path: Path, content: bytes, mode: int = 0o666, sync: bool = False) -> None:
    with atomic(path, sync) as draft:
        draft.touch(mode)
        draft.write_bytes(content)


def cache_folder(name: str) -> Path:
    """For what dtrain can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dtrain", name).expanduser()


def refuse_foreign(path: Path, signature: bytes) -> None:
    """Raises ConfigError if there is a file that dtrain did not write. Its own have a match for `signature`."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if not re.search(signature, content):
                raise ConfigError(
                    f"{path} is not one of dtrain's, and would be lost. Choose another name, or delete it."
                )


def link_or_copy(target: Path, path: Path) -> None:
    """`target` is relative to `path`'s folder. Some file systems, such as exFAT and mounted buckets, have no links."""
    with atomic(path) as draft:
        try:
            draft.symlink_to(target)
        except OSError:
            shutil.copyfile(path.parent / target, draft)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn the system's refusal to write into one clear message."""
    try:
        yield
    except OSError as error:
        why = "it has been deleted" if isinstance(error, FileNotFoundError) and not folder.exists() else error.strerror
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

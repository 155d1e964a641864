"""Writing files so that a reader, or a kill, never meets half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dtrain.errors import Error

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


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn the system's refusal to write into one clear message."""
    try:
        yield
    except OSError as error:
        why = "it has been deleted" if isinstance(error, FileNotFoundError) and not folder.exists() else error.strerror
        raise Error(f"Cannot write to {folder}: {why or error}. Any earlier checkpoints are untouched.") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

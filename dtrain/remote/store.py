"""The objects under one URL, through fsspec. A request that fails is made again."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from posixpath import basename, dirname
from typing import Any, TypeVar

from dtrain import extras, log
from dtrain.errors import Error

T = TypeVar("T")
R = TypeVar("R")

PARALLEL_REQUESTS = 4
REQUEST_SECONDS = 300.0  # after which a request counts as stalled, whatever the file system's own timeouts are
RETRY_SECONDS = 30.0  # for which a request is made again
FIRST_PAUSE_SECONDS = 0.1  # before the second attempt. It doubles from there
WARNING_SECONDS = 300.0  # between two warnings of an outage

# A forked process must never finalize its parent's file systems, whose connections it shares.
_file_systems: set[Any] = set()


class StoreError(Error):
    """The store cannot be reached, or refuses a request."""


class Store:
    """Reads and writes objects by their key, which is relative to `url`.

    Reading what is not there raises FileNotFoundError, and any other failure StoreError.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.trouble = ""  # the cause of the last request's failure, if it failed
        self._warned_at = -math.inf
        self._owes_all_clear = False
        try:
            self._fs, self._root = extras.require("fsspec", url).url_to_fs(url)
        except (ImportError, ValueError, OSError) as error:
            hint = " For S3: pip install 'dtrain[remote]'" if isinstance(error, ImportError) else ""
            raise StoreError(f"Cannot open {url}: {str(error).rstrip('.')}.{hint}") from None
        _file_systems.add(self._fs)
        self._options = {"timeout": REQUEST_SECONDS} if self._fs.async_impl else {}

    def names(self, folder: str) -> list[str]:
        """The names of what lies directly in a folder, in order."""
        return sorted(self.listing(folder))

    def listing(self, folder: str = "") -> dict[str, dict[str, Any]]:
        """fsspec's description of what lies directly in a folder, by name. A missing folder is empty."""
        path = self._path(folder)
        self._fs.invalidate_cache()
        try:
            found = self._request(self._fs.ls, path, detail=True)
        except FileNotFoundError:
            return {}
        return {basename(name): info for info in found if (name := info["name"].rstrip("/")) != path}

    def describe(self, key: str) -> dict[str, Any] | None:
        """fsspec's description of an object or a folder, or None if there is neither."""
        self._fs.invalidate_cache()
        with suppress(FileNotFoundError):
            return dict(self._request(self._fs.info, self._path(key)))
        return None

    def read(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._request(self._fs.cat_file, self._path(key), start=start, end=end))

    def write(self, key: str, content: bytes) -> None:
        if not self._fs.async_impl:  # it has real folders. In an object store, this would create a mistyped bucket
            self._request(self._fs.makedirs, dirname(self._path(key)), exist_ok=True)
        try:
            self._request(self._fs.pipe_file, self._path(key), content)
        except FileNotFoundError as error:
            raise StoreError(f"Cannot write to {self.url}: {error}. Create the bucket, or mend the URL.") from None

    def delete(self, keys: Iterable[str]) -> None:
        def delete_one(key: str) -> None:
            with suppress(FileNotFoundError):
                self._request(self._fs.rm_file, self._path(key))

        in_parallel(delete_one, keys)

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}".rstrip("/")

    def _request(self, method: Callable[..., T], *args: Any, **options: Any) -> T:
        deadline = time.monotonic() + RETRY_SECONDS
        pause = FIRST_PAUSE_SECONDS
        while True:
            try:
                result = method(*args, **options, **self._options)
            except (FileNotFoundError, NotADirectoryError) as error:
                raise FileNotFoundError(str(error)) from None
            except Exception as error:  # each file system has errors of its own
                self.trouble = log.masked(str(error) or type(error).__name__).rstrip(".")
                if _is_refusal(error):
                    raise StoreError(f"{self.url} refuses access: {self.trouble}. Check the credentials.") from None
                if time.monotonic() + pause > deadline:
                    raise StoreError(f"Cannot reach {self.url}: {self.trouble}.") from None
                self.warn(f"Cannot reach {self.url}: {self.trouble}.")
                time.sleep(pause)
                pause *= 2
            else:
                self._note_success()
                return result

    def warn(self, failure: str) -> None:
        """Say that a request has failed and will be made again, unless that has been said lately."""
        if time.monotonic() - self._warned_at > WARNING_SECONDS:
            self._warned_at = time.monotonic()
            self._owes_all_clear = True
            log.net.warning("%s dtrain keeps trying.", failure, extra=log.NO_NOTICE)

    def _note_success(self) -> None:
        self.trouble = ""
        if self._owes_all_clear:
            self._owes_all_clear = False
            log.net.info("%s answers again.", self.url)


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, PermissionError) or "Credentials" in type(error).__name__


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map a function that makes requests. After a failure, the calls that have not begun are dropped."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(PARALLEL_REQUESTS, "dtrain-remote") as pool:
        return list(pool.map(function, items))

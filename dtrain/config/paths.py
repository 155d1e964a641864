"""Paths and URLs. A run's URL stands for its working copy in the user's cache, and elsewhere a URL is refused.

`Path` alone would turn s3://bucket/run into a folder named "s3:".
"""

import re
from os import PathLike
from pathlib import Path

from dtrain.errors import ConfigError
from dtrain.utils.files import cache_folder

FilePath = str | PathLike[str]

GIVE_A_LOCAL_PATH = "Mount the storage or copy the files, and give that path."
# One slash is enough, since that is all that a Path keeps. fsspec chains protocols with "::".
_URL = re.compile(r"\s*((?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+):/")
_NO_HOST = "_"  # in a working copy's path, for the empty host of file:///runs


def url_scheme(path: FilePath) -> str | None:
    """The "s3" of s3://bucket/run, or None for a local path."""
    match = _URL.match(str(path))
    return match[1] if match else None


def local_path(path: FilePath, name: str) -> Path:
    """Convert a user's path to a Path. Raises ConfigError for a URL, calling the path by `name`."""
    if scheme := url_scheme(path):
        raise ConfigError(f"{name} is a URL ({scheme}://...), and only local paths work. {GIVE_A_LOCAL_PATH}")
    return Path(path)


def run_path(path: FilePath) -> Path:
    """Convert a user's path to a Path, and a URL to that of its working copy. Raises ConfigError for a bad URL."""
    scheme = url_scheme(path)
    if not scheme:
        return Path(path)
    rest = str(path).strip().removeprefix(f"{scheme}:")
    names = [name for name in rest.split("/") if name]
    if "::" in scheme or "::" in rest:
        raise ConfigError("dtrain keeps a copy of its own, so give the URL without what is chained to it by ::.")
    has_password = re.match(r"/+[^/]*:.*@", rest) and not re.match(r"/+[^/]*:\d+/", rest)
    if has_password or "?" in rest:
        raise ConfigError(
            "A run's URL is stored and shown, so it may hold no password and no query. Give credentials in the"
            " environment, or in fsspec's configuration."
        )
    if not names or {".", ".."} & {*names}:
        raise ConfigError(f"Write the URL in full, as in {scheme}://bucket/run.")
    has_host = not rest.startswith("///") and (scheme != "file" or rest.startswith("//"))
    return _working_copies().joinpath(scheme, "" if has_host else _NO_HOST, *names)


def require_utf8(path: Path) -> None:
    """Raise ConfigError if a path cannot be written as text, as a run's record needs."""
    whole = str(path.absolute())
    try:
        whole.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"The path {whole!a} is not UTF-8, so a run cannot record it. Rename it.") from None


def url_of(path: Path) -> str | None:
    """The URL that a path in a working copy stands for, or None for any other path."""
    root = _working_copies()
    if not path.is_relative_to(root) or len(path.parts) < len(root.parts) + 2:
        return None
    scheme, host, *names = path.relative_to(root).parts
    return f"{scheme}://{'/'.join(['' if host == _NO_HOST else host, *names])}"


def address_of(path: Path) -> str:
    """What users and other machines call a path: its URL if it has one. `run_path` is the inverse."""
    return url_of(path) or str(path)


def _working_copies() -> Path:
    return cache_folder("remote").resolve()

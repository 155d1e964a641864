"""Refuses URLs where a local path is needed. `Path` would turn s3://bucket/run into a folder named "s3:"."""

import re
from os import PathLike
from pathlib import Path

from dtrain.errors import ConfigError

GIVE_A_LOCAL_PATH = "Mount the storage or copy the files, and give that path."
# One slash is enough, since that is all that a Path keeps. fsspec chains protocols with "::".
_URL = re.compile(r"\s*((?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+):/")


def url_scheme(path: str | PathLike[str]) -> str | None:
    """The "s3" of s3://bucket/run, or None for a local path."""
    match = _URL.match(str(path))
    return match[1] if match else None


def local_path(path: str | PathLike[str], name: str) -> Path:
    """Convert a user's path to a Path. Raises ConfigError for a URL, calling the path by `name`."""
    if scheme := url_scheme(path):
        raise ConfigError(f"{name} is a URL ({scheme}://...), and only local paths work. {GIVE_A_LOCAL_PATH}")
    return Path(path)

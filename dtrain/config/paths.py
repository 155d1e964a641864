"""Paths as users give them. `Path` would turn s3://bucket/run into a local folder named "s3:"."""

import re
from os import PathLike
from pathlib import Path

from dtrain.errors import ConfigError

GIVE_A_LOCAL_PATH = "Mount the storage or copy the files, and give that path."
# One slash is enough, since that is all that a Path keeps. fsspec chains protocols with "::".
_URL = re.compile(r"\s*((?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+):/")


def url_scheme(path: str | PathLike[str]) -> str | None:
    """The "s3" of s3://bucket/run, or None for a local path."""
    return match[1] if (match := _URL.match(str(path))) else None


def local_path(path: str | PathLike[str], name: str) -> Path:
    """Raises ConfigError for a URL. `name` is what the user knows the path as."""
    if scheme := url_scheme(path):
        raise ConfigError(f"{name} is a URL ({scheme}://...), and only local paths work. {GIVE_A_LOCAL_PATH}")
    return Path(path)

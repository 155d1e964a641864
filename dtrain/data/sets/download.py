"""Downloading a dataset's files."""

import http.client
import shutil
import urllib.request
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from dtrain import log
from dtrain.errors import ConfigError

DOWNLOAD_FOLDER = Path("~/.cache/dtrain")
TIMEOUT_SECONDS = 20  # of silence from the server


def download(target: Path, urls: Sequence[str], is_valid: Callable[[Path], bool], advice: str) -> None:
    """Download from the first URL whose content is valid, or raise ConfigError with the `advice`.

    The file appears whole or not at all. Of the processes that share the folder, one fetches and the others wait.
    """
    partial_file = target.with_name(f".part.{target.name}")
    failures = []
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(target.parent / ".download.lock").acquire()
    except OSError as error:
        raise ConfigError(f"Cannot download into {target.parent}: {error.strerror}. {advice}") from None
    with lock:
        for url in urls:
            if target.exists():
                return
            log.data.info("Downloading %s", url)
            try:
                with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, partial_file.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if is_valid(partial_file):
                    partial_file.replace(target)
                    return
                failures.append(f"{url}: the checksum is wrong")
            except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
                failures.append(f"{url}: {getattr(error, 'reason', error)}")
            finally:
                partial_file.unlink(missing_ok=True)
    raise ConfigError(f"Could not download {target.name} ({'; '.join(failures)}). {advice}")

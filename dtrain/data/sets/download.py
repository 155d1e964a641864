"""Fetching a data set's files."""

import http.client
import shutil
import urllib.request
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from dtrain import log
from dtrain.errors import ConfigError

CACHE = Path("~/.cache/dtrain")
TIMEOUT = 20  # seconds of silence


def download(target: Path, urls: Sequence[str], is_right: Callable[[Path], bool], otherwise: str) -> None:
    """Fetch from the first address whose content is right, or raise with the advice `otherwise`.

    The file appears whole or not at all. Of the processes that share the folder, one fetches and the others wait.
    """
    draft, failures = target.with_name(f".part.{target.name}"), []
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(target.parent / ".download.lock").acquire()
    except OSError as error:
        raise ConfigError(f"Cannot download into {target.parent}: {error.strerror}. {otherwise}") from None
    with lock:
        for url in urls:
            if target.exists():
                return
            log.data.info("Downloading %s", url)
            try:
                with urllib.request.urlopen(url, timeout=TIMEOUT) as response, draft.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if is_right(draft):
                    draft.replace(target)
                    return
                failures.append(f"{url}: the checksum is wrong")
            except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
                failures.append(f"{url}: {getattr(error, 'reason', error)}")
            finally:
                draft.unlink(missing_ok=True)
    raise ConfigError(f"Could not download {target.name} ({'; '.join(failures)}). {otherwise}")

"""A standard logger for each channel: `std`, `net`, `data`, `model`, `train` and `valid`.

During a run, `dt.log.train.info("...")` goes to the terminal and to log.txt, with the run's secrets masked. The
settings `debug.level` and `debug.channel` choose what is shown.

Each warning is also a *notice*, which the journal keeps and the dashboard shows, whatever those settings are.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

from dtrain.errors import describe_error

TRACE = 5
MASK = "**********"  # stands for a secret
NOTICE = {"is_notice": True}  # as `extra`: a line that is no warning, but belongs on the dashboard
NO_NOTICE = {"is_notice": False}  # as `extra`: a warning that the dashboard shows in another way
MAX_NOTICES_PER_LINE = 10  # different ones from one line of code, in one start
MAX_NOTICE_LENGTH = 2000
H = TypeVar("H", bound=logging.Handler)
_MIN_MASKED_LENGTH = 4  # masking a shorter secret would garble other words
_secrets: list[str] = []  # every spelling that is masked, the longest first
_failed_displays: set[str] = set()  # the display work whose failure this start has warned of
_notices_by_line: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
_untaken_notices: dict[str, None] = {}  # an ordered set

std, net, data, model, train, valid = _CHANNELS = [
    logging.getLogger(f"dtrain.{channel}") for channel in ("std", "net", "data", "model", "train", "valid")
]


@contextmanager
def use_levels(level: str, channels: Collection[str] | None) -> Iterator[None]:
    """Log the chosen channels from `level` up, and only warnings from the others. Entered once for each start."""
    _failed_displays.clear()
    _notices_by_line.clear()
    _untaken_notices.clear()
    logging.addLevelName(TRACE, "TRACE")
    with ExitStack() as undo:
        for logger in _CHANNELS:
            chosen = channels is None or logger.name.removeprefix("dtrain.") in channels
            least = logging.getLevelNamesMapping()[level if chosen or level == "ERROR" else "WARNING"]
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "filters", logger.filters)
            logger.setLevel(min(least, logging.INFO))  # so that the filter sees every notice
            logger.filters = [
                *(other for other in logger.filters if not isinstance(other, _LevelFilter)),
                _LevelFilter(least),
            ]
        yield


class _LevelFilter(logging.Filter):
    """Passes a channel's records from a level up, and keeps the notices among all of them for `take_notices`."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self.level = level

    def filter(self, record: logging.LogRecord) -> bool:
        if getattr(record, "is_notice", record.levelno == logging.WARNING):
            with suppress(TypeError, ValueError):  # of a bad format, which a handler reports
                _keep_notice(record)
        return record.levelno >= self.level


def _keep_notice(record: logging.LogRecord) -> None:
    text = masked(record.getMessage())[:MAX_NOTICE_LENGTH].encode(errors="replace").decode()
    known = _notices_by_line[record.pathname, record.lineno]
    if text in known or len(known) < MAX_NOTICES_PER_LINE:
        known.add(text)
        _untaken_notices[text] = None


def take_notices() -> list[str]:
    """The notices that have been logged since the last call."""
    texts = list(_untaken_notices)
    for text in texts:  # one by one, since another thread may be adding
        del _untaken_notices[text]
    return texts


def shows(channel: logging.Logger, level: int) -> bool:
    """Whether the settings let a channel's lines of this level be shown."""
    own_filters = (own for own in channel.filters if isinstance(own, _LevelFilter))
    return channel.isEnabledFor(level) and all(level >= own.level for own in own_filters)


@contextmanager
def display_only(what: str) -> Iterator[None]:
    """Guard work that only makes something to look at. If it raises, warn once and let the run go on."""
    try:
        yield
    except Exception as error:
        if what not in _failed_displays:
            _failed_displays.add(what)
            std.warning("%s failed. It is only for display, so the run goes on. %s", what, describe_error(error))


@contextmanager
def masking_secrets(secrets: Collection[str]) -> Iterator[None]:
    """Have `masked` hide these secrets inside the block, also as a URL, a `repr` or JSON escapes them."""
    previous = _secrets.copy()
    spellings = {
        spelling
        for secret in secrets
        for spelling in _spellings(secret)
        if min(len(secret), len(spelling)) >= _MIN_MASKED_LENGTH
    }
    _secrets[:] = sorted({*previous, *spellings}, key=len, reverse=True)
    try:
        yield
    finally:
        _secrets[:] = previous


def _spellings(secret: str) -> tuple[str, ...]:
    quoted = quote(secret, safe="", errors="replace")
    return secret, quoted, unquote(secret), repr(secret)[1:-1], json.dumps(secret)[1:-1]


def masked(text: str) -> str:
    """The text with each of the run's secrets replaced by MASK."""
    for secret in _secrets:
        text = text.replace(secret, MASK)
    return text


@contextmanager
def handled_by(handler: H) -> Iterator[H]:
    """Send every channel to a handler, and not also to the root's, which would print each line twice."""
    parent = logging.getLogger("dtrain")
    propagated = parent.propagate
    parent.propagate = False
    parent.addHandler(handler)
    try:
        yield handler
    finally:
        parent.removeHandler(handler)
        parent.propagate = propagated
        handler.close()


class BufferedFileHandler(logging.Handler):
    """A handler that buffers records until `path` is set, and then appends them to that file.

    A failed write is ignored, because the run reports an unwritable folder itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self.path: Path | None = None
        self._buffer: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._buffer.append(f"{masked(self.format(record))}\n")
        if self.path is not None:
            with suppress(OSError), self.path.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(self._buffer)
            self._buffer.clear()

"""A standard logger for each channel: `std`, `net`, `data`, `model`, `train` and `valid`.

During a run, `dt.log.train.info("...")` goes to the terminal and to log.txt, with the run's secrets masked. The
settings `debug.level` and `debug.channel` choose what is shown.
"""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

from dtrain.errors import reason_of

TRACE = 5
MASK = "**********"  # stands for a secret
H = TypeVar("H", bound=logging.Handler)
_secrets: list[str] = []
_failed_displays: set[str] = set()  # those that this start has warned of

std, net, data, model, train, valid = _CHANNELS = [
    logging.getLogger(f"dtrain.{channel}") for channel in ("std", "net", "data", "model", "train", "valid")
]


@contextmanager
def levels(level: str, channels: Collection[str] | None) -> Iterator[None]:
    """Log the chosen channels from `level` up, and only warnings from the others. Each start enters it anew."""
    _failed_displays.clear()
    logging.addLevelName(TRACE, "TRACE")
    before = [logger.level for logger in _CHANNELS]
    for logger in _CHANNELS:
        chosen = channels is None or logger.name.removeprefix("dtrain.") in channels
        logger.setLevel(level if chosen or level == "ERROR" else logging.WARNING)
    try:
        yield
    finally:
        for logger, old in zip(_CHANNELS, before, strict=True):
            logger.setLevel(old)


@contextmanager
def display_only(what: str) -> Iterator[None]:
    """For work that only makes something to look at. If it raises, that is said once and the run goes on."""
    try:
        yield
    except Exception as error:
        if what not in _failed_displays:
            _failed_displays.add(what)
            std.warning("%s failed. It is only for display, so the run goes on. %s", what, reason_of(error))


@contextmanager
def hiding(secrets: Collection[str]) -> Iterator[None]:
    """Inside, `masked` hides these, also as a URL or a `repr` spells them.

    A very short one would garble other words, and is left.
    """
    before = _secrets.copy()
    spelled = {text for secret in secrets for text in _spellings(secret) if min(len(secret), len(text)) >= 4}
    _secrets[:] = sorted({*before, *spelled}, key=len, reverse=True)
    try:
        yield
    finally:
        _secrets[:] = before


def _spellings(secret: str) -> tuple[str, ...]:
    quoted = quote(secret, safe="", errors="replace")
    return secret, quoted, unquote(secret), repr(secret)[1:-1], json.dumps(secret)[1:-1]


def masked(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, MASK)
    return text


@contextmanager
def handled_by(handler: H) -> Iterator[H]:
    """Send every channel to a handler, and not also to the root's, which would print each line twice."""
    parent = logging.getLogger("dtrain")
    propagated, parent.propagate = parent.propagate, False
    parent.addHandler(handler)
    try:
        yield handler
    finally:
        parent.removeHandler(handler)
        parent.propagate = propagated
        handler.close()


class File(logging.Handler):
    """Holds what is logged until it is given a file. If that cannot be written, the run says so itself."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self.path: Path | None = None
        self._held: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._held.append(f"{masked(self.format(record))}\n")
        if self.path is not None:
            with suppress(OSError), self.path.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(self._held)
            self._held.clear()

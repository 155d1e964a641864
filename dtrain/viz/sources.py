"""Where a run's messages come from, and where its commands go."""

import queue
import threading
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from pydantic_core import from_json

from dtrain.errors import Error
from dtrain.link.address import Link
from dtrain.link.client import Client
from dtrain.link.folders import status_of
from dtrain.link.journal import JOURNAL, whole_lines
from dtrain.link.messages import Command, Message, decode_all, prefixes
from dtrain.link.status import STATUS
from dtrain.storage import offline
from dtrain.summaries.digest import Digest
from dtrain.summaries.run import SummarizedRun
from dtrain.viz.timeline import Timeline

RETRY_SECONDS = 1.0
ANSWER_SECONDS = 600  # a trainer answers between steps, so not during a long validation
CHUNK_BYTES = 1 << 20
SEAM_BYTES = 256


class RunSource(SummarizedRun, ABC):
    """Owns what the dashboard knows of one run. All pages share it, and only `read` changes it."""

    folder: Path | None = None

    @property
    def can_roll_back(self) -> bool:
        return self.live or self.folder is not None

    @property
    def unread_bytes(self) -> int:
        """How far the timeline lags behind the journal, where that is known."""
        return 0

    @abstractmethod
    def timeline(self) -> Timeline:
        """Kept up to date for as long as somebody holds it."""

    @abstractmethod
    def read(self) -> bool:
        """Take in the state, and some milliseconds' worth of new messages. Returns whether there were any."""

    @abstractmethod
    def connect(self) -> Client: ...

    def send(self, command: Command) -> Message:
        """Blocks until the trainer answers. Connects anew, so that it finds a trainer that has restarted."""
        with self.connect() as client:
            return client.send(command, timeout=ANSWER_SECONDS)


class JournalCursor:
    """Owns a position in a journal that may grow, or be replaced by another run's."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._seam = b""  # the bytes before the offset
        self._exhausted: object = None  # the file's stamp when it last had nothing new
        self.unread_bytes = 0

    def feed(self, digest: Digest) -> bool:
        """Give it the next chunk. Returns whether there was one."""
        if (stamp := _stamp(self._path)) == self._exhausted:
            return False
        try:
            with self._path.open("rb") as journal:
                journal.seek(self._offset - len(self._seam))
                if journal.read(len(self._seam)) != self._seam:
                    digest.clear()
                    self._seam = b""
                    journal.seek(0)
                lines = whole_lines(journal, CHUNK_BYTES)
                self._offset = journal.tell()
                self.unread_bytes = journal.seek(0, 2) - self._offset if lines else 0
        except OSError:
            return False
        if not lines:
            self._exhausted = stamp
            return False
        self._seam = (self._seam + b"".join(lines[-SEAM_BYTES:]))[-SEAM_BYTES:]
        ignored = prefixes(*digest.IGNORED)
        if wanted := [line for line in lines if not line.startswith(ignored)]:
            digest.add(_decode_at_once(wanted))
        return True


class LocalRun(RunSource):
    """Followed through its files, which costs the trainer nothing and works the same when it is gone."""

    folder: Path

    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(name)
        self.folder = folder
        self._journal, self._status_file = folder / JOURNAL, folder / STATUS
        self._timeline: weakref.ref[Timeline] | None = None
        self._summary_cursor, self._timeline_cursor = JournalCursor(self._journal), JournalCursor(self._journal)
        self._status_stamp: object = None
        self._read_status()

    @property
    def unread_bytes(self) -> int:
        return self._timeline_cursor.unread_bytes

    def timeline(self) -> Timeline:
        if not (timeline := self._timeline and self._timeline()):
            timeline = Timeline()
            self._timeline, self._timeline_cursor = weakref.ref(timeline), JournalCursor(self._journal)
        return timeline

    def read(self) -> bool:
        self._read_status()
        timeline = self._timeline and self._timeline()
        return self._summary_cursor.feed(self.summary) | bool(timeline and self._timeline_cursor.feed(timeline))

    def connect(self) -> Client:
        return Client(self.folder, offset="end")

    def send(self, command: Command) -> Message:
        if command.a == "rollback" and not self.live:
            return offline.rollback(self.folder, command)
        return super().send(command)

    def _read_status(self) -> None:
        if (stamp := _stamp(self._status_file)) != self._status_stamp or self.live:  # a trainer can die unannounced
            self.status, self._status_stamp = status_of(self.folder), stamp


class RemoteRun(RunSource):
    """Followed over the datalink. Raises if the first connection fails; after that it keeps trying."""

    def __init__(self, link: Link) -> None:
        super().__init__(link.address)
        self._link = link
        self._timeline = Timeline()
        self._inbox: queue.Queue[Message] = queue.Queue(2000)
        self._connected = True
        self._closed = threading.Event()
        self._client = Client(link.address, link.token)
        threading.Thread(target=self._receive, daemon=True).start()

    def timeline(self) -> Timeline:
        return self._timeline

    def read(self) -> bool:
        connected = self._connected  # first, because the last state is in the inbox before the connection ends
        if messages := [self._inbox.get() for _ in range(self._inbox.qsize())]:
            self.summary.add(messages)
            self._timeline.add(messages)
        self.status = self.status | {"reason": None} | self.summary.state | {"step": self._timeline.step}
        if self.live and not connected:
            self.status["state"] = "unreachable"
        return bool(messages)

    def connect(self) -> Client:
        return Client(self._link.address, self._link.token, offset="end")

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def _receive(self) -> None:
        while self._connected:
            with self._client:
                for message in self._client:
                    self._inbox.put(message)
            self._connected = False
            while not self._connected and not self._closed.wait(RETRY_SECONDS):
                with suppress(Error):
                    self._client = Client(self._link.address, self._link.token, self._client.offset)
                    self._connected = True


def _stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file does."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _decode_at_once(lines: list[bytes]) -> list[Message]:
    with suppress(ValueError):
        return from_json(b"[" + b",".join(lines) + b"]", cache_strings="keys")
    return list(decode_all(lines))  # one of them is torn

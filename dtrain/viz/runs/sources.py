"""Where a run's messages come from, and where its commands go."""

import queue
import threading
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from dtrain.errors import Error
from dtrain.link.address import Link
from dtrain.link.client import Client
from dtrain.link.folders import status_of
from dtrain.link.journal import Reader, stamp
from dtrain.link.messages import Command, Message
from dtrain.link.status import STATUS
from dtrain.storage import offline
from dtrain.summaries.run import SummarizedRun
from dtrain.viz.runs.timeline import Timeline

RETRY_SECONDS = 1.0
ANSWER_SECONDS = 600  # a trainer answers between steps, so not during a long validation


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


class LocalRun(RunSource):
    """Followed through its files, which costs the trainer nothing and works the same when it is gone."""

    folder: Path

    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(name)
        self.folder = folder
        self._status_file = folder / STATUS
        self._timeline: weakref.ref[Timeline] | None = None
        self._summary_reader, self._timeline_reader = Reader(folder), Reader(folder)
        self._status_stamp: object = None
        self._read_status()

    @property
    def unread_bytes(self) -> int:
        return self._timeline_reader.unread_bytes

    def timeline(self) -> Timeline:
        if not (timeline := self._timeline and self._timeline()):
            timeline = Timeline()
            self._timeline, self._timeline_reader = weakref.ref(timeline), Reader(self.folder)
        return timeline

    def read(self) -> bool:
        self._read_status()
        timeline = self._timeline and self._timeline()
        try:
            return self._summary_reader.feed(self.summary) | bool(timeline and self._timeline_reader.feed(timeline))
        except OSError:  # one run that cannot be read must not cost the page the others
            return False

    def connect(self) -> Client:
        return Client(self.folder, offset="end")

    def send(self, command: Command) -> Message:
        if command.a == "rollback" and not self.live:
            return offline.rollback(self.folder, command)
        return super().send(command)

    def _read_status(self) -> None:
        if (present := stamp(self._status_file)) != self._status_stamp or self.live:  # a trainer can die unannounced
            self.status, self._status_stamp = status_of(self.folder), present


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

"""Where a run's messages come from, and where its commands go."""

import queue
import threading
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from dtrain.errors import ConfigError, Error
from dtrain.link.address import Link
from dtrain.link.client import CONNECT_SECONDS, Client, Disconnected
from dtrain.link.folders import status_of
from dtrain.link.journal import Reader, stamp
from dtrain.link.messages import Command, Message
from dtrain.link.status import STATUS, is_locked
from dtrain.storage import offline
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.summary import KeptCheckpoint
from dtrain.viz.runs.timeline import Timeline

RETRY_SECONDS = 1.0
STATUS_SECONDS = 2.0  # between two requests for a remote trainer's status
ACK_TIMEOUT_SECONDS = 600  # a trainer answers between steps, so not during a long validation
MAX_QUEUED_MESSAGES = 2000


class RunSource(SummarizedRun, ABC):
    """What the dashboard knows of one run. All pages share it, and only `read` changes it."""

    folder: Path | None = None
    trouble = ""  # why the trainer cannot be reached, if it has said so

    @property
    def takes_commands(self) -> bool:
        return self.live and self.state != "suspended"

    @property
    def can_roll_back(self) -> bool:
        return self.takes_commands if self.live else self.folder is not None

    @property
    def rollback_targets(self) -> list[KeptCheckpoint]:
        """The checkpoints that the run can go to, with those that led to the present first."""
        targets = filter(self.can_roll_back_to, self.summary.checkpoints)
        return sorted(targets, key=lambda checkpoint: checkpoint.branch is not None)

    def can_roll_back_to(self, checkpoint: KeptCheckpoint) -> bool:
        """A fork keeps some checkpoints from before it began, and cannot go back to those."""
        parent = self.summary.start.parent
        return self.can_roll_back and not (parent and checkpoint.step < parent.step)

    @property
    def unread_bytes(self) -> int:
        """How far the timeline lags behind the journal, where that is known."""
        return 0

    @abstractmethod
    def timeline(self) -> Timeline:
        """The run's timeline, which `read` keeps up to date for as long as somebody holds a reference to it."""

    @abstractmethod
    def read(self) -> bool:
        """Read the status, and some milliseconds' worth of new messages. Returns whether there were any."""

    @abstractmethod
    def connect(self) -> Client:
        """Open a connection to the trainer for sending commands."""

    def send(self, command: Command) -> Message:
        """Send a command and wait for its ack. Each call connects anew, so it finds a trainer that has restarted."""
        with self.connect() as client:
            return client.send(command, timeout=ACK_TIMEOUT_SECONDS)


class LocalRun(RunSource):
    """A run that is read from its folder, which costs the trainer nothing and works the same when that is gone."""

    folder: Path

    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(name)
        self.folder = folder
        self._status_file = folder / STATUS
        self._timeline_ref: weakref.ref[Timeline] | None = None
        self._summary_reader = Reader(folder)
        self._timeline_reader = Reader(folder)
        self._status_stamp: object = None
        self._read_status()

    @property
    def unread_bytes(self) -> int:
        return self._timeline_reader.unread_bytes

    def timeline(self) -> Timeline:
        timeline = self._timeline_ref() if self._timeline_ref else None
        if timeline is None:
            timeline = Timeline()
            self._timeline_ref = weakref.ref(timeline)
            self._timeline_reader = Reader(self.folder)
        return timeline

    def read(self) -> bool:
        self._read_status()
        timeline = self._timeline_ref() if self._timeline_ref else None
        try:
            had_messages = self._summary_reader.feed(self.summary)
            if timeline is not None and self._timeline_reader.feed(timeline):
                had_messages = True
            return had_messages
        except OSError:  # one run that cannot be read must not cost the page the others
            return False

    def connect(self) -> Client:
        if self.live and not is_locked(self.folder):
            raise ConfigError("the run is being trained on another machine. Give the command there, or use --connect")
        return Client(self.folder, offset="end")

    def send(self, command: Command) -> Message:
        if command.a == "rollback" and not self.live:
            return offline.rollback(self.folder, command)
        return super().send(command)

    def _read_status(self) -> None:
        status_stamp = stamp(self._status_file)
        if status_stamp != self._status_stamp or self.live:  # a trainer can die without writing its status
            self.status = status_of(self.folder)
            self._status_stamp = status_stamp


class RemoteRun(RunSource):
    """A run that is read over the datalink. Raises if the first connection fails; after that it keeps retrying."""

    def __init__(self, link: Link) -> None:
        super().__init__(link.address)
        self._link = link
        self._timeline = Timeline()
        self._inbox: queue.Queue[Message] = queue.Queue(MAX_QUEUED_MESSAGES)
        self._connected = True
        self._answers = True  # a suspended trainer keeps its connections, and says nothing
        self._remote_copy: Message | None = None
        self._closed = threading.Event()
        self._client = Client(link.address, link.token)
        threading.Thread(target=self._receive, daemon=True).start()
        threading.Thread(target=self._poll_status, daemon=True).start()

    def timeline(self) -> Timeline:
        return self._timeline

    def read(self) -> bool:
        connected = self._connected  # first, because the last state is in the inbox before the connection ends
        messages = [self._inbox.get() for _ in range(self._inbox.qsize())]
        if messages:
            self.summary.add(messages)
            self._timeline.add(messages)
        self.status = self.status | {"reason": None} | self.summary.state | {"step": self._timeline.step}
        self.status["remote"] = self._remote_copy
        if self.live and not (connected and self._answers):
            self.status["state"] = "unreachable"
        return bool(messages)

    def connect(self) -> Client:
        return Client(self._link.address, self._link.token, offset="end")

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def _receive(self) -> None:
        """Put the trainer's messages in the inbox, and reconnect where they broke off, until `close`."""
        while self._connected:
            with self._client:
                for message in self._client:
                    self._inbox.put(message)
            self._connected = False
            while not self._connected and not self._closed.wait(RETRY_SECONDS):
                self._reconnect()

    def _reconnect(self) -> None:
        try:
            self._client = Client(self._link.address, self._link.token, self._client.offset)
        except Error as error:
            self.trouble = str(error) if isinstance(error, ConfigError) else ""
        else:
            self.trouble = ""
            self._answers = True
            self._connected = True

    def _poll_status(self) -> None:
        """Keep asking for what the journal does not tell, until `close`. A refusal is an answer too."""
        while not self._closed.wait(STATUS_SECONDS):
            if not self._connected:
                continue
            try:
                with suppress(ConfigError), self.connect() as client:
                    status = client.send("status", timeout=CONNECT_SECONDS).get("status", {})
                    self._remote_copy = status.get("remote", self._remote_copy)
                self._answers = True
            except Disconnected:
                self._answers = False

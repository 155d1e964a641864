"""The runs that a dashboard knows: where their messages come from, and where their commands go."""

import asyncio
import queue
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic_core import from_json

from dtrain.errors import Error
from dtrain.link.address import Link
from dtrain.link.client import Client
from dtrain.link.folders import find_runs, status_of
from dtrain.link.journal import JOURNAL
from dtrain.link.messages import Command, Message, decode
from dtrain.link.tail import whole_lines
from dtrain.viz.history import History

LIVE = ("running", "paused")
SHOWN_AT_FIRST = 5
POLL_SECONDS = 0.2
SCAN_SECONDS = 1.0
ANSWER_SECONDS = 600  # a trainer answers between steps, so not during a long validation
CHUNK_BYTES = 1 << 18


class RunSource(ABC):
    name: str
    state: str
    updated: float

    @abstractmethod
    def history(self) -> History:
        """Shared by all pages, and kept up to date for as long as somebody holds it."""

    @abstractmethod
    def read(self) -> bool:
        """Take in a few milliseconds' worth of new messages. Returns whether there were any."""

    @abstractmethod
    def look(self) -> None:
        """Bring `state` up to date."""

    @abstractmethod
    def connect(self) -> Client: ...

    def send(self, command: Command) -> Message:
        """Blocks until the trainer answers. Connects anew, so that it finds a trainer that has restarted."""
        with self.connect() as client:
            return client.send(command, timeout=ANSWER_SECONDS)


class LocalRun(RunSource):
    """Followed through its files, which costs the trainer nothing and works the same when it is gone."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self._history: weakref.ref[History] | None = None
        self._offset = 0
        self._head = b""
        self.look()

    def history(self) -> History:
        if not (history := self._history and self._history()):
            history = History()
            self._history, self._offset = weakref.ref(history), 0
        return history

    def read(self) -> bool:
        if not (history := self._history and self._history()):
            return False
        try:
            with (self.folder / JOURNAL).open("rb") as journal:
                head = journal.read(64)  # with the first message's time, so it tells one journal from another
                if not head.startswith(self._head) or journal.seek(0, 2) < self._offset:
                    history.clear()
                    self._offset = 0
                journal.seek(self._offset)
                lines = whole_lines(journal, CHUNK_BYTES)
                self._head, self._offset = head, journal.tell()
        except OSError:
            return False
        if lines:
            history.add(_decode_all(lines))
        return bool(lines)

    def look(self) -> None:
        status = status_of(self.folder)
        self.state, self.updated = str(status["state"]), status.get("ts", 0)

    def connect(self) -> Client:
        return Client(self.folder, offset="end")


class RemoteRun(RunSource):
    """Followed over the datalink. Raises if the first connection fails; after that it keeps trying."""

    def __init__(self, link: Link) -> None:
        self.name, self.state, self.updated = link.address, "running", time.time()
        self._link = link
        self._history = History()
        self._inbox: queue.Queue[Message] = queue.Queue(2000)
        self._connected = True
        self._closed = threading.Event()
        self._client = Client(link.address, link.token)
        threading.Thread(target=self._receive, daemon=True).start()

    def history(self) -> History:
        return self._history

    def read(self) -> bool:
        if messages := [self._inbox.get() for _ in range(self._inbox.qsize())]:
            self._history.add(messages)
        return bool(messages)

    def look(self) -> None:
        state = str(self._history.latest["state"].get("state", "running"))
        self.state = state if self._connected or state not in LIVE else "unreachable"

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
            while not self._connected and not self._closed.wait(SCAN_SECONDS):
                with suppress(Error):
                    self._client = Client(self._link.address, self._link.token, self._client.offset)
                    self._connected = True


class Runs:
    """The runs under some folders, as they come and go, and any remote ones. For one thread."""

    def __init__(self, roots: Sequence[Path], remote: Sequence[RunSource] = ()) -> None:
        self._roots, self._remote = roots, remote
        self._local: dict[Path, LocalRun] = {}
        self._warm: list[History] = []
        self.scan()

    @property
    def all(self) -> list[RunSource]:
        return [*self._remote, *self._local.values()]

    def foremost(self) -> list[RunSource]:
        """What a new page shows: the live runs, then the most recent."""
        return sorted(self.all, key=lambda run: (run.state not in LIVE, -run.updated))[:SHOWN_AT_FIRST]

    def scan(self) -> None:
        found = dict.fromkeys(folder.resolve() for root in self._roots for folder in find_runs(root))
        self._local = {folder: run for folder, run in self._local.items() if folder in found}
        for folder in found:
            if folder not in self._local:
                self._local[folder] = LocalRun(folder, self._name(folder))
        for run in self.all:
            run.look()
        self._warm = [run.history() for run in self.foremost()]  # loaded before a page asks, and across reloads

    def read(self) -> bool:
        """Returns whether there may be more."""
        return sum(run.read() for run in self.all) > 0

    async def follow(self) -> None:
        """Keep reading and scanning, in slices that leave the event loop free."""
        scanned = time.monotonic()
        while True:
            await asyncio.sleep(0 if self.read() else POLL_SECONDS)
            if time.monotonic() - scanned > SCAN_SECONDS:
                self.scan()
                scanned = time.monotonic()

    def _name(self, folder: Path) -> str:
        """As few of the path's last parts as tell it from the others."""
        taken = {run.name for run in self.all}
        endings = (str(Path(*folder.parts[-count:])) for count in range(1, len(folder.parts) + 1))
        return next(name for name in endings if name not in taken)


def _decode_all(lines: list[bytes]) -> list[Message]:
    with suppress(ValueError):
        return from_json(b"[" + b",".join(lines) + b"]", cache_strings="keys")
    messages = []
    for line in lines:  # one of them is torn
        with suppress(ValueError):
            messages.append(decode(line))
    return messages

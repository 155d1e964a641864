"""What the outside sees of a run: the journal, status.json and the datalink."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from dtrain.link.journal import Journal
from dtrain.link.messages import Command, Message, encode
from dtrain.link.server import Server
from dtrain.link.status import STATUS, replace_file
from dtrain.run.folder import writing

Listener = Callable[[str, Message], None]


class Publisher:
    """Silent until it is opened, which only the chief does. Listeners get each message too."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.server: Server | None = None
        self._journal: Journal | None = None

    def open(self, folder: Path, host: str, port: int, on_command: Callable[[Command], None]) -> Server:
        self._folder = folder
        with writing(folder):
            self._journal = Journal(folder)
            self.server = Server(folder, host, port, on_command)
        return self.server

    def send(self, kind: str, /, **fields: Any) -> None:
        self.send_all(kind, [fields])

    def send_all(self, kind: str, messages: Sequence[Message], sync: bool = False) -> None:
        """In one write. With `sync`, they are on the disk before a client is told."""
        if self._journal is None or self.server is None or not messages:
            return
        with writing(self._folder):
            self._journal.append(b"".join(encode(kind, **fields) for fields in messages), sync)
        self.server.notify()
        for fields in messages:
            for listener in self.listeners:
                listener(kind, fields)

    def set_status(self, status: Message) -> None:
        if self.server is not None:
            self.server.status = status
            with writing(self._folder):
                replace_file(self._folder / STATUS, to_json(status, inf_nan_mode="strings"))

    def close(self) -> None:
        if self.server is not None:
            self.server.close()
        if self._journal is not None:
            self._journal.close()
        self.server = self._journal = None

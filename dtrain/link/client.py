"""A client of the datalink: follow a run's messages and send it commands."""

import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from dtrain.errors import ConfigError, Error
from dtrain.link.address import Link
from dtrain.link.messages import Command, Message, decode, decode_all, encode, prefixes

CONNECT_SECONDS = 5.0
_KEEPALIVE_SECONDS = 5
_RECEIVE_BYTES = 1 << 16
_ANSWER_PREFIXES = prefixes("ack", "reply")
_REPLY_PREFIXES = prefixes("reply")  # a reply is for one client, and not in the journal


class Disconnected(Error):
    """The trainer cannot be reached, hung up, or did not answer in time."""


class Client:
    """A connection to a live run: `Client("runs/a")`, or `Client("gpu7:7001", token)`. For one thread at a time.

    Iterate over it for the run's messages, as dicts, and use it in a `with` block to close it. Messages start at
    `offset`: 0 for the whole history, "end" for new ones only, or an earlier client's `offset`.
    Raises ConfigError if the trainer refuses the connection, and Disconnected if none answers.
    """

    def __init__(self, run: str | os.PathLike[str], token: str | None = None, offset: int | Literal["end"] = 0) -> None:
        link = Link.load(Path(run)) if token is None else Link.parse(str(run), token)
        self.address = link.address
        self._lines: deque[bytes] = deque()
        self._partial_line = b""
        try:
            self._socket = socket.create_connection((link.host, link.port), CONNECT_SECONDS)
        except (OSError, UnicodeError) as error:
            raise Disconnected(f"No trainer answers at {self.address}: {error}") from None
        try:
            self._set_socket_options()
            self._write(encode("hello", token=link.token, offset=offset))
            self.offset = self._await_welcome()  # in the journal, of the next message to be yielded
        except BaseException:
            self.close()
            raise

    def send(self, *words: Any, timeout: float = 60) -> Message:
        """Send a command, as `send("lr", 0.01)`, and return the answer: see its `ok`, and `s` or `why`.

        Raises ConfigError for a malformed command, and Disconnected if no answer comes within `timeout` seconds.
        Messages that come meanwhile are kept for iteration.
        """
        command = words[0] if isinstance(words[0], Command) else Command.from_words(words)
        command_id = command.id or secrets.token_hex(8)
        self._write(encode("cmd", **command.model_dump(exclude_none=True) | {"id": command_id}))
        deadline = time.monotonic() + timeout
        while True:
            lines = self._read_lines(deadline)
            self._lines.extend(lines)
            for answer in decode_all([line for line in lines if line.startswith(_ANSWER_PREFIXES)]):
                if answer.get("id") == command_id:
                    return answer

    def __iter__(self) -> Iterator[Message]:
        """The journal's messages, as they are written, until the trainer hangs up."""
        with suppress(Disconnected):
            while True:
                while not self._lines:
                    self._lines.extend(self._read_lines())
                line = self._lines.popleft()
                if not line.startswith(_REPLY_PREFIXES):
                    self.offset += len(line) + 1
                    yield from decode_all([line])

    def close(self) -> None:
        """Hang up. This also ends an iteration that another thread is waiting in."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_socket_options(self) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):  # by default it takes two hours to notice that a machine has gone
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                self._socket.setsockopt(socket.IPPROTO_TCP, option, _KEEPALIVE_SECONDS)

    def _await_welcome(self) -> int:
        """Wait for the reply to the hello, and return the journal offset that the trainer will send from."""
        deadline = time.monotonic() + CONNECT_SECONDS
        while not self._lines:
            self._lines.extend(self._read_lines(deadline))
        try:
            welcome = decode(self._lines.popleft())
            if welcome["ok"]:
                return welcome["offset"]
            why = welcome["why"]
        except (ValueError, KeyError):
            why = "it is not a dtrain trainer"
        raise ConfigError(f"{self.address} refused the connection: {why}.")

    def _write(self, line: bytes) -> None:
        try:
            self._socket.sendall(line)
        except OSError:
            raise Disconnected(f"The trainer at {self.address} hung up.") from None

    def _read_lines(self, deadline: float | None = None) -> list[bytes]:
        """The lines that the next packet completes."""
        try:
            remaining = None if deadline is None else deadline - time.monotonic()
            if remaining is not None and remaining <= 0:
                raise TimeoutError
            self._socket.settimeout(remaining)
            received = self._socket.recv(_RECEIVE_BYTES)
        except TimeoutError:
            raise Disconnected(f"The trainer at {self.address} has not answered. It may still act later.") from None
        except OSError:
            received = b""
        if not received:
            raise Disconnected(f"The trainer at {self.address} hung up.")
        *lines, self._partial_line = (self._partial_line + received).split(b"\n")
        return lines

"""The trainer's end of the datalink: streams the journal to each client and takes their commands."""

import asyncio
import errno
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtrain.errors import ConfigError, Error
from dtrain.link.address import LINK, Link, bind, tokens_match
from dtrain.link.journal import JOURNAL, Reader
from dtrain.link.messages import Command, Message, decode, encode

MAX_LINE = 4096  # bytes, from a client
MAX_CLIENTS = 32
MAX_UNAUTHENTICATED = 32  # connections that have not shown the token yet; the oldest makes way
MAX_RATE = 20  # commands a second, over all clients
SEND_BYTES = 1 << 16  # to one client, before the others have their turn
HELLO_SECONDS = 5.0
CLOSE_SECONDS = 1.0


class Server:
    """The datalink's server. It listens from construction until `close`.

    It has a thread of its own, which is where `on_command` runs.
    """

    def __init__(self, folder: Path, host: str, port: int, on_command: Callable[[Command], None]) -> None:
        self.status: dict[str, Any] = {}
        self._on_command = on_command
        self._journal = folder / JOURNAL
        self._journal.touch()
        try:
            _, last_port, self.token = Link.load(folder)
        except Error:
            last_port = 0
            self.token = secrets.token_hex(16)
        self._listener = _listen(host, port, last_port)
        link = Link.to_listener(host, self._listener.getsockname()[1], self.token)
        self.address = link.address
        link.save(folder)

        self._connections: set[asyncio.Task[Any]] = set()
        self._unauthenticated: list[asyncio.Task[Any]] = []
        self._clients: set[asyncio.Event] = set()  # each is set when the journal may have grown
        self._command_times = deque([-1.0] * MAX_RATE, maxlen=MAX_RATE)  # of the latest commands
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="dtrain-link", daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """Say that the journal has grown. Never blocks."""
        if self._clients:
            self._loop.call_soon_threadsafe(self._wake_clients)

    def close(self) -> None:
        """Give clients up to CLOSE_SECONDS to take the journal's last lines, then hang up."""
        if self._loop.is_closed():
            return
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._loop.close()
        _shut_down(self._listener)
        self._listener.close()

    def _run(self) -> None:
        self._loop.run_until_complete(self._serve())

    def _wake_clients(self) -> None:
        for wakeup in self._clients:
            wakeup.set()

    async def _serve(self) -> None:
        """Accept connections until `close`, then let them finish, and cancel those that do not."""
        server = await asyncio.start_server(self._handle_connection, sock=self._listener.dup(), limit=MAX_LINE)
        await self._closing.wait()
        server.close()
        self._wake_clients()
        for task in self._unauthenticated:
            task.cancel()
        if self._connections:
            await asyncio.wait(self._connections, timeout=CLOSE_SECONDS)
        this_task = asyncio.current_task()
        while remaining_tasks := asyncio.all_tasks() - {this_task}:
            for task in remaining_tasks:
                task.cancel()
            await asyncio.wait(remaining_tasks)

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        self._connections.add(task)
        connection = writer.get_extra_info("socket")
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            writer.transport.set_write_buffer_limits(0)  # so that `drain` means "handed to the system"
            offset = await self._authenticate(reader, task)
            await self._stream_journal(offset, reader, writer)
        except ValueError as error:
            writer.write(encode("reply", ok=False, why=str(error)))
        except (OSError, EOFError, asyncio.CancelledError):
            pass
        finally:
            self._connections.discard(task)
            _shut_down(connection)
            writer.transport.abort()

    async def _authenticate(self, reader: asyncio.StreamReader, task: asyncio.Task[Any]) -> int | None:
        """Check a client's hello, and return the journal offset that it asks for, or None for the end.

        Raises ValueError with the reason for a refusal.
        """
        self._unauthenticated.append(task)
        if len(self._unauthenticated) > MAX_UNAUTHENTICATED:
            self._unauthenticated.pop(0).cancel()
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                hello = await _receive(reader)
        finally:
            with suppress(ValueError):
                self._unauthenticated.remove(task)
        if hello.get("t") != "hello":
            raise ValueError(f"the first line must be a hello with the token from the run's {LINK}")
        if not tokens_match(hello.get("token"), self.token):
            raise ValueError(f"the token is wrong, or another run's. This run's is in {LINK}, in its folder")
        if len(self._clients) >= MAX_CLIENTS:
            raise ValueError(f"the run has {MAX_CLIENTS} clients already")
        offset = hello.get("offset", 0)
        if offset == "end":
            return None
        if type(offset) is not int or not 0 <= offset <= self._journal.stat().st_size:
            raise ValueError(f'offset must be "end" or a position in the journal, not {offset!r:.50}')
        return offset

    async def _stream_journal(
        self, offset: int | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Send a client the journal as it grows, and receive its commands meanwhile."""
        wakeup = asyncio.Event()
        self._clients.add(wakeup)
        commands = asyncio.create_task(self._receive_commands(reader, writer))
        commands.add_done_callback(lambda _: wakeup.set())
        try:
            journal = Reader(self._journal.parent, offset)
            writer.write(encode("reply", ok=True, offset=journal.offset))
            while not commands.done():
                wakeup.clear()
                if lines := journal.lines(SEND_BYTES):
                    writer.write(b"".join(lines))
                    await writer.drain()  # a slow reader waits here, and only it
                    await asyncio.sleep(0)  # a long history must not hold up the others' commands
                elif self._closing.is_set():
                    return
                else:
                    await wakeup.wait()
        finally:
            self._clients.discard(wakeup)
            commands.cancel()

    async def _receive_commands(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pass a client's commands on until it hangs up. Bad ones and `status` are answered here."""
        with suppress(OSError, EOFError):
            while True:
                message: Message = {}
                try:
                    message = await _receive(reader)
                    command = self._accept_command(message)
                except ValueError as error:
                    writer.write(encode("reply", id=message.get("id"), ok=False, why=str(error)))
                    await asyncio.sleep(1 / MAX_RATE)  # this thread shares the interpreter with training
                else:
                    if command.a == "status":
                        writer.write(encode("reply", id=command.id, ok=True, status=self.status))
                    else:
                        self._on_command(command)
                await writer.drain()

    def _accept_command(self, message: Message) -> Command:
        """The command in a message. Raises ValueError if it is malformed or over the rate limit."""
        if message.get("t") != "cmd":
            raise ValueError('a command has "t": "cmd"')
        command = Command.read(message)
        now = time.monotonic()
        if now - self._command_times[0] < 1:
            raise ValueError(f"the run takes at most {MAX_RATE} commands a second")
        self._command_times.append(now)
        return command


async def _receive(reader: asyncio.StreamReader) -> Message:
    """The next message. A bad line is consumed, and raises ValueError with the reason."""
    too_long = False
    while True:
        try:
            line = await reader.readuntil()
            break
        except asyncio.LimitOverrunError as error:
            too_long = True
            await reader.readexactly(error.consumed)
            await asyncio.sleep(0.01)  # an endless line must not keep this thread busy
    if too_long:
        raise ValueError(f"a line may have at most {MAX_LINE} bytes")
    try:
        return decode(line)
    except ValueError as error:
        raise ValueError(f"a line must be one JSON object ({error})") from None


def _listen(host: str, port: int, last_port: int) -> socket.socket:
    try:
        return bind(host, port, last_port)  # the old port lets tunnels and remote dashboards outlive a restart
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is in use. Give another, or port = 0 for a free one.") from None
        raise ConfigError(
            f"Cannot listen on host {host}, port {port}: {error.strerror}. "
            "Give an address of this machine, such as host = 127.0.0.1, and port = 0 for a free port."
        ) from None


def _shut_down(connection: socket.socket) -> None:
    # Forked loader workers hold copies of the socket, so closing ours would leave the peer waiting.
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)

import json
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import psutil
import pytest
from support.scripted_run import ScriptedRun
from support.waiting import wait_for

from dtrain.errors import ConfigError
from dtrain.link import journal, server
from dtrain.link.address import Link
from dtrain.link.client import Client, Disconnected
from dtrain.link.messages import encode

pytestmark = pytest.mark.quick


@pytest.fixture
def run(tmp_path):
    with ScriptedRun(tmp_path) as run:
        yield run


class Wire:
    """A connection with no client in between, for lines that the client would never send."""

    def __init__(self, run, **hello):
        self._socket = socket.create_connection(Link.load(run.folder)[:2], timeout=60)
        self._lines = self._socket.makefile("rb")
        self.send = self._socket.sendall
        if hello:
            self.send(encode("hello", **{"token": run.server.token} | hello))

    def receive(self):
        return json.loads(self._lines.readline() or "null")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._lines.close()
        self._socket.close()


def test_history_and_live_messages_are_one_stream(run):
    run.train([1.0])
    with Client(run.folder) as client:
        messages = iter(client)
        received = [next(messages), next(messages)]
        run.train([2.0])
        received.append(next(messages))
        run.end("finished")
        assert received + list(messages) == list(journal.read(run.folder))


def test_a_client_carries_on_from_an_earlier_ones_offset(run):
    with Client(run.folder) as first:
        first.send("status")  # its reply is not in the journal, and must not count
        run.train([1.0])
        next(message for message in first if message["t"] == "tb")
    run.train([2.0])
    with Client(run.server.address, run.server.token, first.offset) as second:
        run.end()
        assert [message["loss"] for message in second] == [2.0]


def test_half_a_line_is_held_back_until_it_is_whole(run):
    line = encode("tb", s=7)
    run.journal.append(line[:10])
    with Client(run.folder, offset="end") as client:
        assert client.send("status")["ok"]  # would be glued to the half, had that been sent
        run.journal.append(line[10:])
        run.end()
        assert [message["s"] for message in client] == [7]


def test_each_client_gets_the_ack_of_its_own_command(run):
    with Client(run.folder) as one, Client(run.folder) as other:
        assert one.send("lr", 0.5)["val"] == 0.5
        assert other.send("lr", 0.25)["val"] == 0.25
    assert run.commands == ["lr 0.5", "lr 0.25"]


def test_status_is_answered_without_the_trainer(run):
    run.server.status = {"step": 12}
    with Client(run.folder) as client:
        assert client.send("status")["status"] == {"step": 12}
    assert run.commands == []


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"t": "cmd", "a": "set", "key": "lr", "val": -1}', "finite number of 0 or more"),
        (b'{"t": "cmd", "a": "set", "key": "lr", "val": NaN}', "finite number of 0 or more"),
        (b'{"t": "cmd", "a": "explode"}', "explode"),
        (b'{"t": "tb", "a": "stop"}', '"t": "cmd"'),
        (b'{"t": "cmd", "a": ', "JSON object"),
        (b"[1, 2]", "JSON object"),
        (b"\xff\x00", "JSON object"),
        pytest.param(b"[" * 4000, "JSON object", id="deep"),
        pytest.param(b'{"t": "cmd", "a": "stop", "x": "' + b"x" * 300_000 + b'"}', "at most 4096 bytes", id="long"),
    ],
)
def test_a_bad_line_is_refused_with_the_reason_and_the_next_is_taken(run, line, reason):
    with Wire(run, offset="end") as wire:
        wire.receive()
        wire.send(line + b"\n" + encode("cmd", a="save"))
        refusal = wire.receive()
        assert not refusal["ok"] and reason in refusal["why"]
        assert wire.receive()["t"] == "ack"
    assert run.commands == ["save"]
    assert [message["t"] for message in journal.read(run.folder)] == ["start", "ack"]


@pytest.mark.parametrize(
    ("hello", "reason"),
    [
        ({"token": "wrong"}, "token"),
        ({"token": "é"}, "token"),
        ({"token": None}, "token"),
        ({"offset": -1}, "offset"),
        ({"offset": 10**9}, "offset"),
    ],
)
def test_a_bad_hello_gets_a_refusal_and_nothing_else(run, hello, reason):
    with Wire(run, **hello) as wire:
        assert reason in wire.receive()["why"]
        assert wire.receive() is None


def test_a_command_without_a_hello_is_not_taken(run):
    with Wire(run) as wire:
        wire.send(encode("cmd", a="stop", token=run.server.token))
        assert not wire.receive()["ok"]
    assert run.commands == []


def test_commands_beyond_the_rate_are_refused(run):
    with Wire(run, offset="end") as wire:
        wire.receive()
        wire.send(encode("cmd", a="save") * (server.MAX_RATE * 2))
        answers = [wire.receive() for _ in range(server.MAX_RATE * 2)]
    refusals = [answer["why"] for answer in answers if not answer["ok"]]
    assert set(refusals) == {"the run takes at most 20 commands a second"}
    assert len(run.commands) == len(answers) - len(refusals) >= server.MAX_RATE


def test_silent_connections_do_not_lock_a_client_out(run, monkeypatch):
    monkeypatch.setattr(server, "HELLO_SECONDS", 600)
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(run)) for _ in range(server.MAX_UNAUTHENTICATED + server.MAX_CLIENTS)]
        assert wires[0].receive() is None
        with Client(run.folder) as client:
            assert client.send("save")["ok"]


def test_a_client_too_many_is_refused_until_one_leaves(run):
    def admitted():
        with Wire(run, offset="end") as wire:
            return wire.receive()["ok"]

    with ExitStack() as stack:
        clients = [stack.enter_context(Client(run.folder)) for _ in range(server.MAX_CLIENTS)]
        with pytest.raises(ConfigError, match="32 clients"):
            Client(run.folder)
        clients[0].close()
        wait_for(admitted)


def test_a_client_that_never_reads_holds_up_nobody(run):
    threads = set(threading.enumerate())
    with Client(run.folder):
        for _ in range(200):  # far more than the system buffers
            run.write("note", text="x" * 100_000)
        with Client(run.folder, offset="end") as other:
            assert other.send("save")["ok"]
        run.end()
    assert [thread.name for thread in threads - set(threading.enumerate())] == ["dtrain-link"]


@pytest.mark.medium
def test_closing_frees_clients_and_port_though_a_child_holds_the_sockets(run):
    with Client(run.folder) as client:
        sockets = [connection.fd for connection in psutil.Process().net_connections("tcp")]
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=sockets) as child:
            run.end()
            assert [message["t"] for message in client] == ["start"]
            if sys.platform == "linux":
                with ScriptedRun(run.folder, port=Link.load(run.folder).port):
                    pass
            child.communicate(b"\n")


def test_a_restart_keeps_token_and_port_and_only_the_owner_reads_them(run):
    before = Link.load(run.folder)
    run.end()
    with ScriptedRun(run.folder):
        assert Link.load(run.folder) == before
    assert (run.folder / "link.json").stat().st_mode & 0o777 == 0o600


def test_a_restart_moves_when_its_port_is_taken(run):
    before = Link.load(run.folder)
    run.end()
    with socket.create_server(before[:2]), ScriptedRun(run.folder), Client(run.folder) as client:
        assert client.address != before.address and client.send("save")["ok"]


def test_a_given_port_in_use_names_the_fix(run, tmp_path_factory):
    with pytest.raises(ConfigError, match=r"in use.*port = 0"):
        server.Server(tmp_path_factory.mktemp("other"), "127.0.0.1", Link.load(run.folder).port, print)


def test_a_command_that_gets_no_answer_raises(tmp_path):
    silent = server.Server(tmp_path, "127.0.0.1", 0, lambda command: None)
    with Client(tmp_path) as client:
        with pytest.raises(Disconnected, match="has not answered"):
            client.send("save", timeout=0.05)
        silent.close()
        with pytest.raises(Disconnected, match="hung up"):
            client.send("save")

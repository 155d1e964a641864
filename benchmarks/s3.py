"""S3 servers on loopback, and a link to one that can be slow or faulty. The tests use them too."""

import http.client
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
BUCKET = "bucket"
START_SECONDS = 200
CHUNK_BYTES = 1 << 20
SEAWEED_PARTS = ("master", "volume", "filer", "s3")


def environment(port: int) -> dict[str, str]:
    """The variables that give an S3 client dummy credentials, and keep it to one port on loopback."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": "dummy-access-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


def client(port: int) -> Any:
    """A boto3 client for the server on a port."""
    import boto3  # type: ignore[import-untyped]
    from botocore.config import Config  # type: ignore[import-untyped]

    variables = environment(port)
    return boto3.client(
        "s3",
        endpoint_url=variables["AWS_ENDPOINT_URL"],
        aws_access_key_id=variables["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=variables["AWS_SECRET_ACCESS_KEY"],
        region_name=variables["AWS_DEFAULT_REGION"],
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
    )


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _command(name: str, port: int, other_ports: list[int], folder: Path) -> list[str]:
    if name == "moto":
        return [sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(port)]
    options = ["master.port", "volume.port", "filer.port", *(f"{part}.port.grpc" for part in SEAWEED_PARTS)]
    return [
        *("weed", "server", f"-dir={folder}", "-master.telemetry=false", f"-ip={HOST}", f"-ip.bind={HOST}"),
        *("-s3", f"-s3.ip.bind={HOST}", f"-s3.port={port}", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=32", "-master.electionTimeout=1s"),
        *(f"-{option}={number}" for option, number in zip(options, other_ports, strict=True)),
    ]


@contextmanager
def server(name: str, folder: Path) -> Iterator[int]:
    """Run "moto" or "seaweedfs" with an empty BUCKET, and yield its port. The second needs `weed` on the PATH."""
    from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped]

    port, *other_ports = _free_ports(8)
    command = _command(name, port, other_ports, folder)
    with (folder / "server.log").open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | environment(port), stdout=output, stderr=output
        )
    try:
        s3 = client(port)
        deadline = time.monotonic() + START_SECONDS
        while True:
            with suppress(BotoCoreError, ClientError):
                s3.create_bucket(Bucket=BUCKET)
            with suppress(BotoCoreError, ClientError):
                s3.put_object(Bucket=BUCKET, Key="ready", Body=bytes(10_000))
                break
            assert process.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text()
            time.sleep(0.2)
        yield port
    finally:
        process.kill()
        process.wait()


class Link(ThreadingHTTPServer):
    """A proxy on its own `port` for the server on another, at `rate` bytes a second if one is given.

    `fault` is given each request's method and path, and answers "" or one of these:

    - "error": the request is answered with a 503.
    - "stall": it reaches the server after `stall_seconds`, whether or not anyone still waits for it.
    - "cut": half of it reaches the server, or for a GET half of the answer comes back.
    - "mute": it is carried out, and the answer is lost.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, server_port: int, rate: float | None = None) -> None:
        super().__init__((HOST, 0), _Forwarder)
        self.port = self.server_address[1]
        self.far_port = server_port
        self.fault: Callable[[str, str], str] = lambda method, path: ""
        self.stall_seconds = 1.0
        self.bytes_carried = 0
        self._rate = rate
        self._line = threading.Lock()
        self._free_at = 0.0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def carry(self, size: int) -> None:
        """Wait for as long as so many bytes take, after those that are on their way."""
        with self._line:
            self.bytes_carried += size
            self._free_at = arrival = max(self._free_at, time.monotonic()) + (size / self._rate if self._rate else 0)
        time.sleep(max(arrival - time.monotonic(), 0))

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print nothing of a client that has gone away."""

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Link

    def _read_body(self) -> bytes:
        length = int(self.headers.get("Content-Length", 0))
        chunks = []
        for offset in range(0, length, CHUNK_BYTES):
            chunks.append(self.rfile.read(min(CHUNK_BYTES, length - offset)))
            self.server.carry(len(chunks[-1]))
        return b"".join(chunks)

    def _forward(self) -> None:
        body = self._read_body()
        fault = self.server.fault(self.command, self.path)
        self.close_connection = fault in ("cut", "mute")
        if fault == "error":
            error = b"<Error><Code>ServiceUnavailable</Code><Message>Try again.</Message></Error>"
            self._answer(503, [("Content-Length", str(len(error)))], b"" if self.command == "HEAD" else error)
            return
        if fault == "stall":
            time.sleep(self.server.stall_seconds)
        is_cut_short = len(body) < int(self.headers.get("Content-Length", 0))
        if fault == "cut" and self.command != "GET":
            body = body[: len(body) // 2]
            is_cut_short = True
        with ExitStack() as stack:
            far = http.client.HTTPConnection(HOST, self.server.far_port)
            stack.callback(far.close)
            far.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            if is_cut_short:
                self.close_connection = True
                return
            response = far.getresponse()
            content = response.read()
        if fault != "mute":
            self.server.carry(len(content))
            headers = [pair for pair in response.getheaders() if pair[0] not in ("Transfer-Encoding", "Connection")]
            if not response.getheader("Content-Length"):
                headers.append(("Content-Length", str(len(content))))
            self._answer(response.status, headers, content[: len(content) // 2] if fault == "cut" else content)

    def _answer(self, status: int, headers: list[tuple[str, str]], content: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward

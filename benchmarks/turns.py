"""Interleaved timing. Each contender is a process of its own, and they take turns, one epoch each.

A first epoch warms each up and is not counted.
"""

import json
import os
import select
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path

import psutil
import torch

from benchmarks import contenders, own_contenders, own_works, works

FRAMEWORKS = "lightning", "ignite", "accelerate", "keras", "keras-jax"
PEERS = [f"{peer}{variant}" for variant in ("", "-tuned") for peer in FRAMEWORKS]
OURS = ["dtrain-compiled", "dtrain"]
# The contenders for each work. The MLP has every peer, and the slower works only those that come close.
FIELDS = {
    "mlp": [*OURS, "bare", "bare-shortcuts", "plain", *PEERS],
    "narrow": [*OURS, "bare", "keras-jax", "keras-jax-tuned"],
    "transformer": [*OURS, "bare"],
    "lenet": [*OURS, "bare", "keras", "keras-jax"],
    "cifar10": [*OURS, "bare"],
}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
HOROVODRUN = ["-m", "horovod.runner.launch", "--gloo", "-np", "2", sys.executable]
# A contender is frozen between its turns, which Horovod must not take for a failure.
RANKS = {"OMP_NUM_THREADS": "1", "HOROVOD_GLOO_TIMEOUT_SECONDS": "3600", "HOROVOD_STALL_CHECK_DISABLE": "1"}


class Contender:
    """It starts up in the background, until `wait_until_ready`."""

    def __init__(self, name: str, process: psutil.Popen, server: socket.socket, log: Path) -> None:
        self._name, self._process, self._server, self._log = name, process, server, log
        self.seconds: list[float] = []
        self.score = self.peak = 0.0

    def wait_until_ready(self) -> None:
        while not select.select([self._server], [], [], 0.1)[0]:
            if self._process.poll() is not None:
                raise self._ended()
        with self._server.accept()[0] as connection:
            self._line = connection.makefile("rwb", 0)
        self._hear()

    def _ended(self) -> SystemExit:
        return SystemExit(f"{self._name} has ended. It printed:\n{self._log.read_text()[-1500:]}")

    def _hear(self) -> float:
        if not (report := self._line.readline()):
            self._process.wait()
            raise self._ended()
        seconds, self.score, self.peak = json.loads(report)
        self._family = [self._process, *self._process.children(recursive=True)]
        for member in self._family:  # a waiting rank or thread pool spins
            with suppress(psutil.NoSuchProcess):
                member.suspend()
        return float(seconds)

    def take_turn(self) -> None:
        for member in self._family:
            with suppress(psutil.NoSuchProcess):
                member.resume()
        self._line.write(b"\n")
        self.seconds.append(self._hear())


@contextmanager
def started(
    name: str, work: str, folders: dict[str, str], launcher: Sequence[str] = (), size: float = 1
) -> Iterator[Contender]:
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        words = [*launcher, "-m", "benchmarks.turns", name, work, json.dumps(folders), str(size), str(port)]
        environment = works.environment() | (RANKS if launcher else {})
        with (log := Path(scratch, "log")).open("w") as output:
            process = psutil.Popen([sys.executable, *words], cwd=scratch, env=environment, stdout=output, stderr=output)
        try:
            yield Contender(name, process, server, log)
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


def race(work: str, entries: dict[str, Sequence[str]], folders: dict[str, str], rounds: int, size: float = 1) -> None:
    """Ratios are to the first contender, within each round."""
    with ExitStack() as stack:
        field = {
            name: stack.enter_context(started(name, work, folders, launcher, size))
            for name, launcher in entries.items()
        }
        for contender in field.values():
            contender.wait_until_ready()
        for number in range(rounds + 1):
            for contender in list(field.values())[:: -1 if number % 2 else 1]:
                contender.take_turn()
    first = next(iter(field.values())).seconds[1:]
    print(f"{work:<18} {'seconds an epoch':<22} {'times ' + next(iter(field)):<22} score   peak MB")
    for name, contender in field.items():
        seconds = contender.seconds[1:]
        ratios = [own / theirs for own, theirs in zip(seconds, first, strict=True)]
        print(
            f"{name:<18} {spread(seconds):<22} {spread(ratios):<22} {contender.score:.4f}  {contender.peak / 1e6:.0f}"
        )


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def own_data(benchmark: str, folders: dict[str, str], rounds: int, size: float, only: Sequence[str] | None) -> None:
    for work, (_, names) in own_works.BENCHMARKS[benchmark].items():
        entries = {name: () for name in names if name in (only or names)}
        race(work, dict(entries), folders, rounds, size)


def ranks(folders: dict[str, str], rounds: int) -> None:
    entries: dict[str, Sequence[str]] = {"dtrain-torchrun": TORCHRUN, "bare-ddp": TORCHRUN}
    entries |= {"dtrain-horovod": HOROVODRUN, "bare-horovod": HOROVODRUN}
    race("lenet", entries | {"lightning-ddp": TORCHRUN}, folders, rounds)
    race("resnet18", entries, folders, rounds)


def contend(name: str, work: str, folders: str, size: str, port: str) -> None:
    """The contender's end. Of several ranks the first reports, and the others wait for it in their next collective."""
    chief = os.environ.get("HOROVOD_RANK", os.environ.get("RANK", "0")) == "0"
    line, began = socket.create_connection(("127.0.0.1", int(port))).makefile("rwb", 0) if chief else None, 0.0

    def turn(score: float, uncounted: float = 0) -> None:
        nonlocal began
        if works.DEVICE.type == "cuda":
            torch.cuda.synchronize()
        if line:
            seconds = time.perf_counter() - began - uncounted
            line.write(json.dumps([seconds, score, peak_memory()]).encode() + b"\n")
            line.readline()
            began = time.perf_counter()

    if work == "sharded-step":
        import_module("benchmarks.sharding").contend(name, turn)  # which imports this module
    elif work in own_works.WORKS:
        own_contenders.run(name, work, json.loads(folders), float(size), turn)
    else:
        contenders.run(name, works.load(work, json.loads(folders)), turn)


def peak_memory() -> int:
    """Bytes. Linux only."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    contend(*sys.argv[1:])

"""A run folder whose messages a test writes itself, with the real journal, lock and server but no torch."""

import fcntl
import json
import threading
import time
from contextlib import contextmanager

from dtrain.link.journal import Journal
from dtrain.link.messages import encode
from dtrain.link.server import Server
from dtrain.link.status import LOCK, STATUS, replace_file


class ScriptedRun:
    """Live from construction to `end`. Accepts every command, unless `refusal` is set."""

    def __init__(self, folder, step=0, port=0, **start):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.step = folder, step
        self.commands, self.refusal = [], None
        self.ack_fields = {}  # what each ack has besides
        self._writing = threading.Lock()
        self._lock = (folder / LOCK).open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.journal = Journal(folder)
        self.server = Server(folder, "127.0.0.1", port, self._answer)
        defaults = {"name": "toy", "total": 1000, "steps_per_epoch": 100, "best_metric": "top1", "workers": 1}
        self.write("start", s=step, **defaults | start)
        self.set_status("running")

    def write(self, kind, /, **fields):
        with self._writing:
            self.journal.append(encode(kind, **fields))
        self.server.notify()

    def train(self, losses, lr=0.1, **metrics):
        self.step += len(losses)
        self.write("tb", s=self.step, lr=lr, loss=sum(losses) / len(losses), losses=losses, **metrics)

    @contextmanager
    def training(self):
        """Trains on, at 200 steps a second, while the block runs."""

        def go_on():
            while not done.wait(0.05):
                self.train([1 + (self.step + step) % 7 / 10 for step in range(10)])

        done, thread = threading.Event(), threading.Thread(target=go_on)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def set_status(self, state, **fields):
        self.server.status = {"state": state, "step": self.step, "total": 1000, "ts": time.time(), **fields}
        replace_file(self.folder / STATUS, json.dumps(self.server.status).encode())

    def end(self, state=None, **fields):
        """Without a state, it leaves what a killed trainer leaves."""
        if state:
            self.write("state", state=state, reason=fields.get("reason"))
            self.set_status(state, **fields)
        self.server.close()
        self.journal.close()
        self._lock.close()

    def _answer(self, command):
        self.commands.append(str(command))
        verdict = {"ok": False, "why": self.refusal} if self.refusal else {"ok": True, "n": len(self.commands)}
        self.write("ack", **command.model_dump() | {"s": self.step, "by": "user"} | verdict | self.ack_fields)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end()

"""A program for the tests that kill studies, or spread them over hosts."""

import os
import socket
from pathlib import Path

from support.estimators import Noisy

import dtrain as dt


class Witness(dt.Hook):
    """Notes each start of a trial, and holds it up until as many hosts as the test wants have begun one."""

    def begin(self, trainer):
        from support.waiting import wait_for

        with Path("starts").open("a") as file:
            file.write(f"{socket.gethostname()} {trainer.run_dir.name}\n")
        hosts = int(os.environ.get("HOSTS", 1))
        wait_for(lambda: len({line.split()[0] for line in Path("starts").read_text().splitlines()}) >= hosts)


class App(Noisy):
    def build_hooks(self):
        return [Witness()]


if __name__ == "__main__":
    dt.main(App)

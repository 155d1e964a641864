"""How a rank that fails ends, and what the others are told."""

import socket
from pathlib import Path

import pytest
from support.commands import start

from dtrain.cluster.distributed import Distributed
from dtrain.errors import LostContact

STUCK = """
import time, torch, dtrain as dt
from dtrain.cluster.join import join_cluster

cluster = join_cluster(600)
if dt.is_chief():
    time.sleep(600)
cluster.start_all_reduce(torch.ones(1))
1 / 0
"""


def test_a_rank_that_fails_exits_though_its_collective_never_ends():
    Path("stuck.py").write_text(STUCK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    chief, failing = (start("stuck.py", env=place | {"RANK": rank}) for rank in "01")
    try:
        assert "ZeroDivisionError" in failing.communicate(timeout=120)[0]
        assert failing.returncode
        assert chief.poll() is None
    finally:
        for process in (chief, failing):
            process.kill()
            process.communicate()


def test_lost_contact_gives_the_engines_whole_cause():
    class Broken(Distributed):
        def _all_gather(self, tensor):
            raise RuntimeError("NCCL error in: NCCLUtils.cpp\nLast error:\nDuplicate GPU detected")

    with pytest.raises(LostContact, match=r"Last error:\nDuplicate GPU detected"):
        Broken().all_gather(None)

"""Sharded runs whose ranks share no disk, and one with a slow disk: `remote.py NAME...`, under torchrun.

Each is in the store under its name, and writes what it returns on each rank to NAME.RANK.json.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.checkpoint import FileSystemWriter

import dtrain as dt
from dtrain.remote import mirror
from dtrain.remote.manifest import read_newest
from dtrain.remote.store import Store, StoreError
from dtrain.storage import references, serialization, sharded
from support.hooks import Once, hooked, stop_at
from support.scenarios.sharded import FROZEN, NOISY, STEERED
from support.tiny_gpt import Text
from support.waiting import wait_for

STORE = f"file://{Path('store').absolute()}"


def bare_machines(name, shared=False):
    cache = Path("machines", name, "all" if shared else str(dt.rank())).absolute()
    os.environ["XDG_CACHE_HOME"] = str(cache)
    return cache


def same_weights(first, second):
    first, second = first.model.state_dict(), second.model.state_dict()
    return all(torch.equal(first[key], second[key]) for key in first)


def data_files(cache):
    return sorted({file.name for file in cache.rglob("*.distcp")})


def resumed():
    """Returns whether it equals the unbroken run, the bytes that this rank sent, and the shards that it fetched."""
    estimator = hooked(Text, stop_at(3))
    sent = []
    fetched = []
    write = Store.write
    first = bare_machines("first")
    with patch.object(Store, "write", lambda *args: (sent.append(len(args[2])), write(*args))):
        dt.train(estimator, model_dir=f"{STORE}/resumed", **NOISY)
    shutil.rmtree(first, ignore_errors=True)
    second = bare_machines("second")
    look = Once(4, lambda _: fetched.extend(data_files(second)))
    result = dt.train(hooked(estimator, look), model_dir=f"{STORE}/resumed", **NOISY)
    return same_weights(result, dt.train(Text, model_dir="unbroken", **NOISY)), sum(sent), fetched


def steered():
    def train(folder):
        harm = Once(3, lambda trainer: trainer.command("lr", 0.05))
        back = Once(5, lambda trainer: trainer.command("rollback", 2))
        return dt.train(hooked(Text, harm, back), model_dir=folder, **STEERED)

    bare_machines("steered")
    return same_weights(train(f"{STORE}/steered"), train("steered"))


def frozen():
    """It begins on one host, and goes on on two."""
    estimator = hooked(Text, stop_at(2))
    bare_machines("one", shared=True)
    dt.train(estimator, model_dir=f"{STORE}/frozen", **FROZEN)
    bare_machines("two")
    result = dt.train(estimator, model_dir=f"{STORE}/frozen", **FROZEN)
    return same_weights(result, dt.train(Text, model_dir="frozen", **FROZEN))


def cut_off():
    """Rank 1 cannot reach the store until the last step. Returns what is stored by then, what it holds, and the end."""
    url = f"{STORE}/cut_off"
    cache = bare_machines("cut_off")
    write = Store.write
    seen = []

    def write_unless_cut_off(*args):
        if dt.rank() == 1 and not seen:
            raise StoreError("Cannot reach it.")
        write(*args)

    def look(_):
        seen.extend([read_newest(Store(url)).checkpoint, len(list(cache.rglob("outbox-1/*")))])

    with patch.object(Store, "write", write_unless_cut_off):
        dt.train(hooked(Text, Once(24, look)), model_dir=url, max_ep=12, keep=1, validate_ep=99)
    return [*seen, read_newest(Store(url)).checkpoint]


def slow_disk():
    """Each piece of disk work lasts until its rank has taken part in another collective, so none waits for ever."""
    trainer = dt.Trainer(Text, model_dir="slow", max_ep=1)
    done = set()

    def slowly(owner, name, rank):
        function = getattr(owner, name)

        def slow(*args, **options):
            if dt.rank() == rank:
                before = trainer.cluster.collectives
                wait_for(lambda: trainer.cluster.collectives > before, 60)
                done.add(name)
            return function(*args, **options)

        return patch.object(owner, name, slow)

    with (
        slowly(serialization, "write", 0),
        slowly(references, "write_consolidated", 0),
        slowly(sharded, "_checksum", 1),
        slowly(FileSystemWriter, "write_data", 1),
    ):
        return trainer.train().state, sorted(done)


if __name__ == "__main__":
    mirror.PAUSE_SECONDS = 0
    for name in sys.argv[1:]:
        with dt.ctx(shard=True, cluster_timeout=100):
            result = globals()[name]()
        Path(f"{name}.{dt.rank()}.json").write_text(json.dumps(result))

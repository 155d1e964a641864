"""Kills a steered run at random moments, and checks that it ends with the weights of an unbroken one.

python -m benchmarks.faults [--kills N] [--launcher none|torchrun|horovodrun|mpirun] [--seed S]

Each start is steered by a client, which sets the rate, saves, validates and rolls back. The kill comes at a random
time after the ranks have imported torch, so it falls in start-up, steps, validation, saving or a rollback. In the end
every acknowledged command must be in the journal, and the weights must be those of an unbroken replay.
"""

import argparse
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from dtrain.errors import Error
from dtrain.link import journal
from dtrain.link.client import Client
from dtrain.link.status import is_live

LAUNCHERS = {
    "none": [],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"],
    "horovodrun": [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", "2"],
    "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"],
}
# Short epochs, so that much of the time goes into validating and saving.
APP = """
import os, pathlib, torch, torch._dynamo, dtrain as dt
from torch import nn

class App(dt.ClassEstimator):
    def build_data(self):
        x = torch.randn(150, 8, generator=torch.Generator().manual_seed(0))
        return dt.data.Data((x[:70], x[:70, :3].argmax(1)), (x[70:], x[70:, :3].argmax(1)),
                            augment=lambda batch, draws: (batch[0] + 0.1 * draws.normal(8), batch[1]))

    def build_model(self):
        return nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 3))

    def build_hooks(self):
        return [dt.Plateau(factor=0.999)]

main = dt.main
pathlib.Path(f"rank{dt.rank()}").write_text(str(os.getpid()))
main(App)
"""
SETTINGS = ["--batch_size=16", "--optim=AdamW", "--max_ep=1000000", "--keep=2", "--threads=1"]


class Steersman(threading.Thread):
    def __init__(self, run: Path, rng: random.Random, acks: list[Any]) -> None:
        super().__init__()
        self.folder, self.rng, self.acks, self.wanted = run, rng, acks, True

    def run(self) -> None:
        while self.wanted:
            with suppress(Error, OSError), Client(self.folder, offset="end") as client:
                while self.wanted:
                    words = self.rng.choice(
                        [("lr", self.rng.uniform(1e-4, 1e-2)), ("scale", 0.9), ("save",), ("validate",), ("rollback",)]
                    )
                    self.acks.append(client.send(*words, timeout=10))
                    time.sleep(self.rng.uniform(0.05, 0.2))
            time.sleep(0.02)


def start(folder: Path, launcher: str, *words: str) -> psutil.Popen:
    with (folder / "output").open("w") as output:
        command = [*LAUNCHERS[launcher], sys.executable, "app.py", *SETTINGS, *words]
        return psutil.Popen(
            command, cwd=folder, stdout=output, stderr=output, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )


def kill_once(folder: Path, launcher: str, rng: random.Random, acks: list[Any]) -> str:
    """Returns who was killed."""
    marks = [folder / f"rank{rank}" for rank in range(1 if launcher == "none" else 2)]
    for mark in marks:
        mark.unlink(missing_ok=True)
    job = start(folder, launcher, "--model_dir=run")
    while job.poll() is None and not all(mark.exists() and mark.read_text() for mark in marks):
        time.sleep(0.01)
    steersman = Steersman(folder / "run", random.Random(rng.random()), acks)
    steersman.start()
    try:
        time.sleep(rng.uniform(0, rng.choice([0.2, 1.5, 1.5])))
        assert job.poll() is None, f"A restart failed:\n{(folder / 'output').read_text()}"
        family, ranks = [job, *job.children(recursive=True)], [psutil.Process(int(m.read_text())) for m in marks]
        victim = rng.choice(["everything", *(["the chief", "the other rank"] if len(ranks) > 1 else [])])
        for process in {"everything": family, "the chief": ranks[:1], "the other rank": ranks[1:]}[victim]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait(60)
        _, left = psutil.wait_procs(ranks, 20)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in left), f"Left behind: {left}"
        deadline = time.monotonic() + 20
        while is_live(folder / "run"):  # a killed child that has the lock's descriptor may take a moment to die
            assert time.monotonic() < deadline, "The run stays locked."
            time.sleep(0.01)
    finally:
        steersman.wanted = False
        steersman.join()
    return victim


def trial(launcher: str, kills: int, seed: int) -> str:
    import torch

    rng, acks = random.Random(seed), list[Any]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "app.py").write_text(APP)
        victims = Counter(kill_once(folder, launcher, rng, acks) for _ in range(kills))
        starts = len(list(journal.read(folder / "run", "start")))
        steps = 20 + max((message["s"] for message in journal.read(folder / "run")), default=0)
        for words in (["--model_dir=run"], ["--model_dir=unbroken", "--replay=run"]):
            status = start(folder, launcher, *words, f"--max_steps={steps}").wait(3000)
            assert status == 0, (folder / "output").read_text()
        ends = [torch.load(folder / name / "model_latest.pt")["model_state_dict"] for name in ("run", "unbroken")]
        torch.testing.assert_close(*ends, rtol=0, atol=0)
        recorded = list(journal.read(folder / "run", "ack"))
        accepted = [ack for ack in acks if ack["ok"]]
        assert all(ack in recorded for ack in accepted), "An acknowledged command is missing from the journal."
    rollbacks = sum(ack["a"] == "rollback" for ack in accepted)
    return (
        f"{launcher}: {kills} kills ({dict(victims)}), {kills - starts} of them in start-up; {len(accepted)} commands"
        f" acknowledged, {rollbacks} of them rollbacks, none lost; the same bits after {steps} steps"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="under each launcher")
    parser.add_argument("--launcher", choices=LAUNCHERS, nargs="+", default=list(LAUNCHERS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.launcher:
        print(trial(name, args.kills, args.seed), flush=True)

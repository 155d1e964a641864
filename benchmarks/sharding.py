"""A transformer of 500 MB with AdamW on 4 ranks: python -m benchmarks.sharding [memory] [speed]

`memory` is the largest peak of any rank's resident memory, in a job that trains, saves, and writes the model files.
`speed` has dtrain and a bare FSDP2 loop take steps in turn, in the same processes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import dtrain as dt
from benchmarks.turns import peak_memory, spread
from benchmarks.works import ROOT

RANKS, BATCH, TOKENS, VOCABULARY, WIDTH, DEPTH = 4, 8, 64, 8192, 768, 16


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        layers = (nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, batch_first=True) for _ in range(DEPTH))
        self.blocks = nn.Sequential(*layers)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.blocks(self.embed(tokens))).flatten(0, 1), tokens.flatten())


class App(dt.Estimator):
    class Settings(dt.Settings):
        optim: str = "AdamW"
        lr_initial: float = 1e-4
        batch_size: int = BATCH
        device: str = "cpu"
        on_meta: bool = False

    def build_data(self) -> dt.data.Data:
        return dt.data.Data((torch.randint(VOCABULARY, (100 * BATCH, TOKENS)),))

    def build_model(self) -> nn.Module:
        with torch.device("meta" if self.ctx.on_meta else "cpu"):
            return Transformer()

    def step(self, batch: Any) -> Tensor:
        return self.model(batch[0])


class BareTurns(dt.Hook):
    """After each of dtrain's steps it takes one of the bare loop. dtrain's time is all the rest."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = {"dtrain": [], "bare": []}

    def begin(self, trainer: Any) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        self.model, mesh = Transformer(), init_device_mesh("cpu", (RANKS,))
        for part in (*self.model.blocks, self.model):
            fully_shard(part, mesh=mesh)
        self.optimizer, self.since = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True), perf_counter()

    def post_step(self, trainer: Any) -> None:
        self._lap("dtrain")
        self.optimizer.zero_grad()
        self.model(trainer.batch[0]).backward()
        self.optimizer.step()
        self._lap("bare")

    def _lap(self, name: str) -> None:
        dist.barrier()
        self.seconds[name].append(perf_counter() - self.since)
        self.since = perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {}


def on_each_rank(settings: dict[str, Any]) -> None:
    turns = BareTurns()
    hooks = [turns] * settings.pop("with_bare", False)
    began = perf_counter()
    (trainer := dt.Trainer(type("App", (App,), {"build_hooks": lambda _: hooks}), **settings)).train()
    figures = {"peaks": trainer.cluster.exchange(peak_memory()), "seconds": perf_counter() - began, **turns.seconds}
    if dt.is_chief():
        Path("figures.json").write_text(json.dumps(figures))


def job(folder: str, **settings: Any) -> Any:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    program = (
        f"import sys; sys.path[0] = {str(ROOT)!r}; from benchmarks import sharding as s; s.on_each_rank({settings})"
    )
    Path(folder, "rank.py").write_text(program)
    done = subprocess.run([sys.executable, *launcher, "rank.py"], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(Path(folder, "figures.json").read_text())


def memory() -> None:
    def report(name: str, figures: Any) -> None:
        peaks = [peak / 1e6 for peak in figures["peaks"]]
        print(
            f"{name:<26} peak MB by rank {', '.join(f'{p:.0f}' for p in peaks)}; {figures['seconds']:.0f} s", flush=True
        )

    with tempfile.TemporaryDirectory() as folder:
        report("replicated", job(folder, max_steps=3))
    for name, on_meta in (("sharded", False), ("sharded, on meta", True)):
        with tempfile.TemporaryDirectory() as folder:
            report(name, job(folder, shard=True, on_meta=on_meta, model_dir="run", max_steps=3))
            report(f"{name}, resumed", job(folder, model_dir="run", max_steps=6))


def speed(steps: int = 14) -> None:
    with tempfile.TemporaryDirectory() as folder:
        figures = job(folder, shard=True, with_bare=True, max_steps=steps)
    own, bare = figures["dtrain"][2:], figures["bare"][2:]
    ratios = [a / b for a, b in zip(own, bare, strict=True)]
    print(f"seconds a step: dtrain {spread(own)}, bare FSDP2 {spread(bare)}; ratio {spread(ratios)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharding", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="memory or speed")
    with torch.device("meta"):
        print(f"{sum(param.nbytes for param in Transformer().parameters()) / 1e6:.0f} MB of weights, {RANKS} ranks")
    for name in parser.parse_args().names or ("memory", "speed"):
        {"memory": memory, "speed": speed}[name]()

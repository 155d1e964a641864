"""A transformer of 500 MB with AdamW on 4 ranks: python -m benchmarks.sharding [memory] [speed]

`memory` is the largest peak of any rank's resident memory, in a job that trains, saves, and writes the model files.
`speed` has dtrain and a bare FSDP2 loop take steps in turn.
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
from benchmarks import turns
from benchmarks.contenders import Turn
from benchmarks.works import ROOT

RANKS, BATCH, TOKENS, VOCABULARY, WIDTH, DEPTH = 4, 8, 64, 8192, 768, 16
TORCHRUN = [*turns.TORCHRUN[:-1], f"--nproc-per-node={RANKS}"]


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


class StepTurns(dt.Hook):
    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    def pre_step(self, trainer: Any) -> None:
        self.turn(0)


def contend(name: str, turn: Turn) -> None:
    if name == "dtrain":
        dt.train(type("App", (App,), {"build_hooks": lambda _: [StepTurns(turn)]}), shard=True)
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model, mesh = Transformer(), init_device_mesh("cpu", (RANKS,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    while True:
        turn(0)
        optimizer.zero_grad()
        model(torch.randint(VOCABULARY, (BATCH // RANKS, TOKENS))).backward()
        optimizer.step()


def on_each_rank(settings: dict[str, Any]) -> None:
    began = perf_counter()
    (trainer := dt.Trainer(App, **settings)).train()
    figures = {"peaks": trainer.cluster.all_gather(turns.peak_memory()), "seconds": perf_counter() - began}
    if dt.is_chief():
        Path("figures.json").write_text(json.dumps(figures))


def job(folder: str, **settings: Any) -> Any:
    program = (
        f"import sys; sys.path[0] = {str(ROOT)!r}; from benchmarks import sharding as s; s.on_each_rank({settings})"
    )
    Path(folder, "rank.py").write_text(program)
    done = subprocess.run([sys.executable, *TORCHRUN, "rank.py"], cwd=folder, capture_output=True, text=True)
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


def speed() -> None:
    turns.race("sharded-step", dict.fromkeys(("bare", "dtrain"), TORCHRUN), {}, rounds=8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharding", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="memory or speed")
    with torch.device("meta"):
        print(f"{sum(param.nbytes for param in Transformer().parameters()) / 1e6:.0f} MB of weights, {RANKS} ranks")
    for name in parser.parse_args().names or ("memory", "speed"):
        {"memory": memory, "speed": speed}[name]()

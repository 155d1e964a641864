"""`memory.py` makes runs in which some of two ranks run out of memory, each in a folder of its name."""

import json
from pathlib import Path

import torch
from torch import nn

import dtrain as dt
from dtrain.cluster import reducer
from dtrain.cluster.join import join_cluster
from support.hooks import hooked
from support.memory import Cramped, run_out
from support.programs import info_nce


class Gathering(Cramped):
    def step(self, batch):
        scores = dt.gather(self.forward(batch[0]))
        return info_nce(scores, scores)


class TwoGradients(Cramped):
    def optimize(self, batch):
        for _ in range(2):
            self.compute_gradients(batch)
            self.apply_gradients()


class Blocks(Cramped):
    """It runs out between its blocks, or at the start of the backward pass."""

    def build_model(self):
        blocks = (nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3))
        return nn.ModuleDict({"blocks": nn.ModuleList(blocks), "head": nn.Linear(6, 3)}).double()

    def forward(self, inputs):
        is_full = self.is_full(inputs)
        for number, block in enumerate(self.model.blocks):
            inputs = run_out() if is_full and number == 1 and not self.ctx.in_backward else block(inputs)
        output = self.model.head(inputs)
        if is_full:
            output.register_hook(run_out)
        return output


class Reading(dt.Hook):
    def post_step(self, trainer):
        assert isinstance(trainer.metrics["loss"] + trainer.metrics["top1"], float)


# Each rank has 8 samples of a step, and room for 5.
CASES = {
    "all": (Cramped, {}),
    "one": (hooked(Cramped, Reading()), {"full_ranks": [1]}),
    "one_at_once": (Cramped, {"full_ranks": [1], "full_at": 0, "room": 2}),
    "one_with_buckets_under_way": (Cramped, {"full_ranks": [0], "in_backward": True}),
    "one_at_the_end_of_an_epoch": (Cramped, {"full_ranks": [1], "full_at": 7}),
    "one_in_optimize": (TwoGradients, {"full_ranks": [1]}),
    "one_in_validation": (hooked(Cramped, Reading()), {"full_ranks": [1], "room": 99, "valid_room": 3}),
    "all_before_gather": (Gathering, {}),
}
SHARDED_CASES = {
    "sharded_all": (Blocks, {}),
    "sharded_one": (Blocks, {"full_ranks": [1]}),
    "sharded_one_at_once": (Blocks, {"full_ranks": [0], "full_at": 0}),
    "sharded_all_in_backward": (Blocks, {"in_backward": True}),
    "sharded_one_in_validation": (Blocks, {"full_ranks": [1], "room": 99, "valid_room": 3}),
}


def gradient_bytes_per_parameter():
    """The most that the exchange of bf16 gradients holds on the device, on top of the weights."""
    layers = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(64))).to("sim", torch.bfloat16)
    before = torch.accelerator.memory_allocated()
    cluster = join_cluster(60)
    exchange = reducer.Reducer(cluster, list(layers.parameters()), half=False)
    torch.accelerator.reset_peak_memory_stats()
    exchange.prepare_for_backward()
    layers(torch.ones(1, 32, dtype=torch.bfloat16, device="sim")).sum().backward()
    exchange.finish(1, torch.zeros(()))
    return (torch.accelerator.max_memory_allocated() - before) / (64 * 32 * 32)


if __name__ == "__main__":
    reducer.BUCKET_BYTES = 1  # a bucket for each parameter
    for name, (estimator, settings) in CASES.items():
        dt.train(estimator, model_dir=name, **settings)
    if hasattr(torch, "sim"):
        Path(f"bytes.{dt.rank()}.json").write_text(json.dumps(gradient_bytes_per_parameter()))
    else:
        for name, (estimator, settings) in SHARDED_CASES.items():
            dt.train(estimator, model_dir=name, shard=True, **settings)

"""A script that trains twice: briefly until a stop, and then slowly until it is told to stop."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.estimators import Plain

import dtrain as dt

SETTINGS = {"max_ep": 10**5, "validate_ep": 5, "save_interval": 5, "optim": "AdamW", "lr_initial": 0.01}


class Slow(dt.Hook):
    def post_step(self, trainer):
        assert (dt.rank(), dt.size()) == (trainer.cluster.rank, trainer.cluster.size) == PLACE
        time.sleep(0.02)


class Long(Plain):
    def build_hooks(self):
        return [Slow()]


if __name__ == "__main__":
    PLACE = dt.rank(), dt.size()
    assert dt.train(Plain, schedule=[["4 steps", "stop"]], work_dir="brief").step == 4
    dt.train(Long, **SETTINGS, shard="--shard" in sys.argv)

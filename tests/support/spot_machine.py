"""One life of a machine that trains a run in S3. A fork server imports this once, so that a life is cheap."""

import os
import sys

import s3fs  # noqa: F401
import torch._dynamo  # noqa: F401

import dtrain as dt
from dtrain.remote import lease, manifest, mirror, store, uploads
from support.estimators import Noisy
from support.hooks import hooked

STEPS_PER_LIFE = 13  # over two epochs
SETTINGS = {"max_ep": 110, "keep": 2, "optim": "AdamW", "lr_initial": 0.01, "schedule": [["40 steps", "scale", 0.5]]}


class Idle(dt.Hook):
    """Pauses the run after a few steps, so that no life can finish it."""

    def begin(self, trainer):
        self.until = trainer.step + STEPS_PER_LIFE

    def post_step(self, trainer):
        if (trainer.phase, trainer.step) == ("train", self.until):
            trainer.command("pause")

    def state_dict(self):
        return {}


def live(url, variables, folder, is_last):
    os.chdir(folder)
    os.environ.update(variables, XDG_CACHE_HOME=os.path.join(folder, "cache"))  # noqa: PTH118
    sys.stdout = sys.stderr = open("output", "w", buffering=1)  # noqa: SIM115, PTH123
    manifest.LEASE_SECONDS = 0
    lease.RENEW_SECONDS = 0.1
    mirror.ROUND_SECONDS = mirror.PAUSE_SECONDS = 0.02
    store.FIRST_PAUSE_SECONDS = 0.01
    store.REQUEST_SECONDS = 2
    store.RETRY_SECONDS = 200
    uploads.PART_BYTES = 8000
    dt.train(Noisy if is_last else hooked(Noisy, Idle()), model_dir=url, **SETTINGS)

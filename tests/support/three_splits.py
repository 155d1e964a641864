"""An estimator with normalized training, validation and test splits."""

import torch

import dtrain as dt
from support.devices import on_cpu
from support.estimators import Noisy, jitter, points

TRAIN, VALID, TEST = points(53), points(21, 1), points(33, 2)


class App(Noisy):
    def build_data(self):
        return dt.data.Data(TRAIN, VALID, TEST, augment=jitter, normalize=dt.data.Normalize([1.0] * 6, [2.0] * 6))


@torch.no_grad()
def outputs(model, x):
    return on_cpu(model)((x - 1) / 2)


def predicted(forward, size):
    run = dt.train(App, max_steps=1).run_dir
    return dt.Trainer(type("Own", (App,), {"forward": lambda _, x: forward(x * 2 + 1)}), model_dir=run, valid_size=size)

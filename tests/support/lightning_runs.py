"""Training a LightningModule under Lightning's own trainer and under dtrain, with the same random draws."""

import pytest
import torch

import dtrain as dt
from benchmarks.lightning_works import WORKS
from dtrain.integrations.lightning.classes import import_beside
from support.run_folders import assert_same

SAMPLES = 300
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def make(work, shuffle=False):
    torch.manual_seed(0)
    return WORKS[work](SAMPLES, shuffle)


def lightning_trainer(module, **options):
    """It seeds each training step as `SeededSteps` does, since Lightning's loaders draw from torch's generator too."""
    package = import_beside(module)

    class Seeded(package.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            torch.manual_seed(trainer.fit_loop.total_batch_idx)

    return package.Trainer(accelerator="cpu", num_sanity_val_steps=0, callbacks=[Seeded()], **QUIET | options)


class SeededSteps(dt.Hook):
    def pre_step(self, trainer):
        if trainer.phase == "train":
            torch.manual_seed(trainer.step)


def logged(module):
    return {name: float(value) for name, value in module.trainer.callback_metrics.items()}


def assert_equals_lightning(build, epochs=3, options=None, **settings):
    """Both trainers end with the same weights and logged scores. Returns dtrain's result and Lightning's module."""
    torch.manual_seed(0)
    theirs, *data = build()
    lightning_trainer(theirs, max_epochs=epochs, **options or {}).fit(theirs, *data)
    torch.manual_seed(0)
    ours, *data = build()
    result = dt.fit(ours, *data, hooks=[SeededSteps()], max_ep=epochs, device="cpu", **settings)
    assert_same(ours.state_dict(), theirs.state_dict(), 2e-5)
    assert logged(ours) == pytest.approx(logged(theirs), rel=1e-4, abs=1e-6)
    assert (ours.global_step, ours.current_epoch) == (theirs.global_step, theirs.current_epoch)
    return result, theirs

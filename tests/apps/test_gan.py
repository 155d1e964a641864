import base64
import io

import pytest
import torch
from PIL import Image
from support.hooks import hooked, stop_at
from support.repository import ROOT, app
from support.run_folders import assert_same, events

import dtrain as dt

CONFIG = ROOT / "configs/gan.ini"


@pytest.mark.slow
def test_it_learns_with_five_critic_updates_to_one_and_shows_samples():
    trainer = dt.Trainer(app("gan").GanEstimator, CONFIG, width=4, batch_size=32, max_ep=1, validate_steps=20)
    history = trainer.train().history
    assert history[-1]["valid"]["loss"] < 0.75 * history[0]["valid"]["loss"]
    updates = {name: next(iter(optimizer.state.values()))["step"] for name, optimizer in trainer.optimizer.items()}
    assert updates == {"critic": torch.tensor(313.0), "generator": torch.tensor(62.0)}
    (shown,) = events(trainer, "image")
    assert Image.open(io.BytesIO(base64.b64decode(shown["png"]))).size == (6 * 29, 6 * 29)


def test_it_resumes_exactly():
    with dt.ctx(width=4, max_steps=22):
        dt.train(hooked(app("gan").GanEstimator, stop_at(12)), CONFIG, model_dir="run")
        assert_same(dt.train(app("gan").GanEstimator, model_dir="run"), dt.train(app("gan").GanEstimator, CONFIG))

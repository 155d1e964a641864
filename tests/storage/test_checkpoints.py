"""Checkpoints are whole or absent, and damaged ones are named."""

import errno
import json
import os
from pathlib import Path

import pytest
import torch
from support.estimators import Noisy
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, checkpoints, weights

import dtrain as dt

pytestmark = pytest.mark.quick


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(weights("run")["0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(truncate, "cut short"), (flip_a_weight, "checksum"), (Path.unlink, "No such file"),
     (lambda path: torch.save({"model_state_dict": Payload()}, path), "holds code")],
)  # fmt: skip
def test_a_damaged_checkpoint_is_named_and_skipped(damage, cause, capsys):
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    damage(Path("run/checkpoints/step-00000008/model.pt"))
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))
    warning = capsys.readouterr().err
    assert "damaged checkpoint run/checkpoints/step-00000008" in warning
    assert cause in warning
    assert not Path("ran").exists()


def test_a_run_with_no_whole_checkpoint_is_not_quietly_started_again():
    dt.train(hooked(Noisy, stop_at(2)), model_dir="run")
    truncate(Path("run/checkpoints/step-00000002/state.pt"))
    with pytest.raises(dt.Error, match="No checkpoint is whole"):
        dt.train(Noisy, model_dir="run")


@pytest.mark.parametrize("file", ["settings.json", "step-00000008/info.json"])
def test_a_newer_format_is_refused_by_name(file):
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    path = Path("run/checkpoints", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
    with pytest.raises(dt.ConfigError, match="has format version 4, and this dtrain reads up to 3"):
        dt.train(Noisy, model_dir="run")


def test_a_save_that_fails_halfway_costs_no_checkpoint(monkeypatch):
    real = torch.save

    def filling(content, file):
        if content.get("progress", {}).get("step") == 12:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(content, file)

    with monkeypatch.context() as patch, pytest.raises(dt.Error, match="Cannot write to run: No space left"):
        patch.setattr(torch, "save", filling)
        dt.train(Noisy, model_dir="run", keep=1)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [
        "settings.json",
        "step-00000006",
        "tree.json",
    ]
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))


def test_a_checkpoint_is_of_one_step_although_training_goes_on_while_it_is_written():
    run = dt.train(Noisy, save_minutes=1e-9, keep=100)
    assert len(checkpoints(run)) > 4
    for step in checkpoints(run)[1:]:
        saved = torch.load(run.run_dir / f"checkpoints/step-{step:08d}/model.pt")["model_state_dict"]
        assert_same(saved, dt.train(Noisy, max_steps=step))

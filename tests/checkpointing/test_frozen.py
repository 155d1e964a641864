"""What does not change is stored once."""

import shutil
from pathlib import Path

import pytest
import torch
from support.commands import ctl
from support.estimators import Noisy
from support.hooks import At, hooked, stop_at
from support.run_folders import assert_same, checkpoints, weights
from torch import nn

import dtrain as dt


class Adapted(Noisy):
    """A megabyte frozen, and a small head."""

    class Settings(Noisy.Settings):
        keep: int = 10
        max_ep: int = 10

    def build_model(self):
        body = nn.Sequential(nn.Linear(6, 500), nn.Linear(500, 500), nn.Linear(500, 500), nn.Tanh())
        return nn.Sequential(body.requires_grad_(False), nn.Linear(500, 3))


def size(run):
    return sum(path.stat().st_size for path in Path(run, "checkpoints").rglob("*.*"))


@pytest.mark.parametrize("average", ["none", "ema"])
def test_ten_checkpoints_take_little_more_than_one_and_the_model_files_are_whole(average):
    dt.train(hooked(Adapted, stop_at(20)), model_dir="run", average=average)
    assert len(weights("run")) == 8
    run = dt.train(Adapted, model_dir="run")
    assert len(checkpoints(run)) == 11
    assert size("run") < 1.4 * Path("run/model_latest.pt").stat().st_size
    assert_same(run, run.model.state_dict())
    assert_same(run, dt.train(Adapted, average=average))
    assert dt.Trainer(Adapted, model_dir="run").validate("run/model_best.pt") == run.best
    assert_same(dt.train(Adapted, fork_from="run", fork_at=5), run)
    assert dt.Trainer(Adapted, init_from="run").validate() == run.best
    assert ctl("run", "rollback", 12) == 0
    assert_same("run", dt.train(Adapted, average=average, max_ep=2))


@pytest.mark.quick
def test_a_frozen_teacher_is_stored_once_and_the_model_files_follow_each_save():
    class Student(Noisy):
        def build_model(self):
            self.teacher = Adapted.build_model(self).requires_grad_(False)
            return super().build_model()

    dt.train(Student, model_dir="run")
    assert size("run") < 2.2e6
    assert Path("run/model_latest.pt").is_symlink()


def blend(trainer):
    trainer.model[0][1].weight.data.mul_(0.5)


def edit_one_number(trainer):
    trainer.model[0][1].weight.data[7, 7] += 1


def thaw(trainer):
    trainer.model[0][1].requires_grad_(True)


@pytest.mark.parametrize("change", [blend, edit_one_number, thaw])
@pytest.mark.parametrize("average", ["none", "ema"])
def test_a_frozen_weight_that_changes_after_all_is_saved_as_it_is(change, average):
    dt.train(hooked(Adapted, At(14, change), stop_at(16)), model_dir="run", max_ep=4, average=average)
    resumed = dt.train(Adapted, model_dir="run")
    assert_same(resumed, dt.train(hooked(Adapted, At(14, change)), max_ep=4, average=average).model.state_dict())


@pytest.mark.quick
def test_a_shared_file_goes_with_the_last_checkpoint_that_needs_it():
    dt.train(hooked(Adapted, At(14, blend)), model_dir="run", keep=1, validate_ep=0)
    assert len(list(Path("run/checkpoints/frozen").iterdir())) == 2


def test_an_average_of_a_wholly_frozen_model_is_that_model():
    class Probe(Adapted):
        def build_model(self):
            body, self.head = super().build_model()
            return body

        def forward(self, inputs):
            return self.head(self.model(inputs))

    assert dt.train(Probe, average="ema", max_ep=2).valid == dt.train(Probe, max_ep=2).valid
    assert torch.load(next(Path("runs").glob("*/model_best.pt")))["model_state_dict"]["0.weight"].shape == (500, 6)


def test_at_every_moment_a_model_file_is_what_its_name_says_or_is_absent():
    """What a hook sees is what `kill -9` would leave."""
    seen = []

    def look(_):
        seen.extend(path.name for path in Path("run").glob("model_*.pt"))

    dt.train(hooked(Adapted, stop_at(7)), model_dir="run")
    assert Path("run/model_best.pt").exists()
    run = dt.train(hooked(Adapted, At(40, look)), model_dir="run")
    assert seen == []
    assert_same(weights(run, "best"), run.best_model.state_dict())


@pytest.mark.parametrize("app", [Noisy, Adapted])
def test_a_model_file_that_is_copied_is_scored_as_it_is_or_refused(app):
    early = dt.train(app, model_dir="run", max_ep=1, keep=10)
    Path("kept").mkdir()
    shutil.copy("run/model_best.pt", "kept/good.pt")
    late = dt.train(app, model_dir="run", max_ep=3)
    other = dt.train(app, model_dir="other", max_ep=1, random_seed=5)
    trainer = dt.Trainer(app, model_dir="run")
    assert trainer.validate("kept/good.pt") == early.valid != late.valid

    Path("run/model_latest.pt").unlink()
    for place in ("run/model_latest.pt", late.best_checkpoint / "good.pt"):
        shutil.copy("kept/good.pt", place)
        assert trainer.validate(place) == early.valid
        shutil.copy("other/model_best.pt", place)
        with pytest.raises(dt.ConfigError, match=r"no checkpoint of the run has these weights.*init_from"):
            trainer.validate(place)
        assert dt.Trainer(app, init_from=place, random_seed=5).validate() == other.valid
    with pytest.raises(dt.ConfigError, match="not a model file"):
        trainer.validate("run/optimizer_best.pt")

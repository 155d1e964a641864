"""After an exception, the last whole step is saved."""

import random

import pytest
from support.estimators import Noisy, points
from support.hooks import hooked
from support.run_folders import assert_same, checkpoints, status

import dtrain as dt


@pytest.mark.quick
def test_a_fault_in_validation_costs_no_training():
    with pytest.raises(ZeroDivisionError):
        dt.train(type("Faulty", (Noisy,), {"valid_step": lambda *_: 1 / 0}), model_dir="run")
    assert checkpoints("run") == [6]
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))


def failing(place, step):
    """Noisy, with a NameError at a place once so many steps are done."""

    def check(here, done):
        if (here, done) == (place, step):
            raise NameError("typo")

    class Typo(dt.Hook):
        def pre_epoch(self, trainer):
            check(f"{trainer.phase} pre_epoch", trainer.step)

        def pre_step(self, trainer):
            check("pre_step", trainer.step)

        def post_step(self, trainer):
            check("post_step", trainer.step)

        def post_epoch(self, trainer):
            check(f"{trainer.phase} post_epoch", trainer.step)

    class Failing(Noisy):
        def step(self, batch):
            result = super().step(batch)
            check("step", self.progress.step)
            return result

    return hooked(Failing, Typo())


PLACES = [("pre_step", 8), ("step", 8), ("step", 6), ("post_step", 8), ("post_step", 12), ("train pre_epoch", 12)]


@pytest.mark.parametrize(("place", "step"), [*PLACES, ("train post_epoch", 12), ("valid post_epoch", 12)])
def test_after_an_exception_the_last_whole_step_is_saved_and_resumes_exactly(place, step):
    with pytest.raises(NameError, match="typo"):
        dt.train(failing(place, step), model_dir="run", save_interval=0, accumulate=2)
    assert (checkpoints("run")[-1], status("run")["state"]) == (step, "failed")
    resumed, unbroken = dt.train(Noisy, model_dir="run"), dt.train(Noisy, accumulate=2)
    assert_same(resumed, unbroken)
    assert [row["valid"] for row in resumed.history] == [row["valid"] for row in unbroken.history]


@pytest.mark.quick
def test_after_an_exception_in_the_data_the_steps_before_it_are_saved():
    class Broken(Noisy):
        def build_data(self):
            return dt.data.Data(points(53), transform=lambda x: 1 / 0 if self.progress.step == 4 else x)

    with pytest.raises(ZeroDivisionError):
        dt.train(Broken, model_dir="run")
    assert checkpoints("run") == [4]


@pytest.mark.quick
def test_a_step_that_cannot_be_taken_back_is_not_saved(capsys):
    class Drawing(Noisy):
        def step(self, batch):
            return super().step(batch).loss * random.random() * (1 / (self.progress.step - 8))

    with pytest.raises(ZeroDivisionError):
        dt.train(Drawing, model_dir="run")
    assert checkpoints("run") == [6]
    assert "stays at its last checkpoint" in capsys.readouterr().err

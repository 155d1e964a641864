"""A step that runs out of memory is taken again in more passes, and its failed attempts leave no trace."""

import pytest
import torch
from support import methods
from support.estimators import Plain, points
from support.hooks import At, by_hand, hooked, stop_at
from support.memory import Cramped, OneLongBatch, Sequences, Stateful, divisions, rollbacks, run_out
from support.programs import info_nce
from support.run_folders import answers, assert_same, checkpoints, events, status
from support.second_device import free_memory, peak_memory
from torch import nn

import dtrain as dt


def assert_equals_the_run_that_was_told(estimator, run, step=6, **settings):
    """Bit for bit, with its metrics, it is a run that has room, and is set to 4 passes at the same step."""
    told = dt.train(estimator, **settings, room=99, schedule=[[f"{step} steps", "set", "accumulate", 4]])
    assert divisions(run) == [("divide", step, 4)]
    assert_same(run, told)
    for row, expected in zip(run.history, told.history, strict=True):
        assert row["train"] == pytest.approx(expected["train"], rel=1e-6)
        assert row["valid"] == pytest.approx(expected["valid"], rel=1e-6)


class Normalized(Stateful):
    """Only what can be undone in place."""

    forward = Cramped.forward


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("step", [0, 4, 6, 7])
def test_a_step_is_undone_in_place(step, in_backward):
    settings = {"full_at": step, "in_backward": in_backward, "allow_coupling": True, "optim": "Adam"}
    run = dt.train(Normalized, **settings)
    assert_equals_the_run_that_was_told(Normalized, run, step, **settings)
    assert not rollbacks(run)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return zip(*points(64, dtype=torch.float64), strict=True)


SOURCES = {
    "stream": Stream,
    "sampler": lambda: torch.utils.data.DataLoader(
        list(Stream()), 16, sampler=torch.utils.data.RandomSampler(range(64))
    ),
    "mix": lambda: dt.data.Mix({"a": Stream(), "b": points(24, 2, torch.float64)}, {"a": 2, "b": 1}),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("step", [6, 7])
def test_the_batch_is_read_again_from_any_source(source, step):
    class Reading(Cramped):
        def build_data(self):
            return dt.data.Data(SOURCES[source](), points(8, 1, torch.float64))

    settings = {"full_at": step, "max_steps": 12}
    assert_equals_the_run_that_was_told(Reading, dt.train(Reading, **settings), step, **settings)


def test_the_passes_before_the_one_that_fails_leave_no_gradient_and_no_metric():
    class LongSample(Cramped):
        def forward(self, inputs):
            is_full = self.is_full(inputs) and bool((inputs == last_sample).all(1).any())
            return run_out() if is_full else self.model(inputs)

    seen = []
    note = At(7, lambda trainer: seen.append(trainer.batch))
    dt.train(hooked(Cramped, note), room=99)
    last_sample = seen[0][0][-1]
    assert_equals_the_run_that_was_told(LongSample, dt.train(LongSample))


def test_a_run_that_has_stored_one_pass_keeps_it():
    dt.train(hooked(Cramped, stop_at(3)), accumulate=1, model_dir="run")
    with pytest.raises(dt.ConfigError, match=r"fixed at 1.* Raise it, or set it to auto"):
        dt.train(Cramped, model_dir="run")
    assert divisions(dt.train(Cramped, model_dir="run", accumulate="auto")) == [("divide", 6, 4)]


@pytest.mark.quick
def test_the_run_says_so_once(capsys):
    run = dt.train(Cramped)
    text = "Step 7 ran out of memory, and was done again. From there on, each batch takes 4 passes."
    assert "".join(capsys.readouterr()).count(text) == 1
    assert [(alert["kind"], alert["s"], alert["text"]) for alert in events(run, "alert")] == [("memory", 6, text)]


def test_a_step_with_state_of_its_own_goes_back_to_a_checkpoint_once():
    run = dt.train(Stateful, allow_coupling=True)
    assert_equals_the_run_that_was_told(Stateful, run, allow_coupling=True)
    assert rollbacks(run)[0] == (6, 4) and {*rollbacks(run)[1:]} == {(6, 6)}


class Shrink(dt.Hook):
    def pre_step(self, trainer):
        if trainer.phase == "train":
            trainer.command("scale", 0.9)
            trainer.model[0].weight.data.mul_(0.99)


class Sam(Cramped):
    """Its second gradient is the one that does not fit, while the weights are displaced."""

    def optimize(self, batch):
        self.compute_gradients(batch, lambda inputs: methods.classify(self.model, inputs))
        shifts = [(param, 0.05 * param.grad) for param in self.model.parameters()]
        for param, shift in shifts:
            param.data += shift
        self.compute_gradients(batch)
        for param, shift in shifts:
            param.data -= shift
        self.apply_gradients()


AT_START = pytest.param(0, marks=pytest.mark.sim)  # only an accelerator keeps a way back to step 0


@pytest.mark.parametrize("step", [AT_START, 6])
@pytest.mark.parametrize("estimator", [hooked(Cramped, Shrink()), Sam], ids=["hook", "optimize"])
def test_what_hooks_and_an_own_optimize_have_done_is_taken_back(estimator, step):
    assert_equals_the_run_that_was_told(estimator, dt.train(estimator, full_at=step), step, full_at=step)


def test_the_loss_scale_survives():
    settings = {"precision": "fp16", "allow_coupling": True, "in_backward": True}
    assert_equals_the_run_that_was_told(Normalized, dt.train(Normalized, **settings), **settings)


class Roomy(Cramped):
    """The same run on a larger device."""

    def forward(self, inputs):
        return self.model[1:](self.model[0](inputs))


def test_a_resume_a_replay_and_a_fork_are_exact_where_there_is_room():
    run = dt.train(Cramped, max_ep=3, valid_room=4, model_dir="run")
    dt.train(hooked(Cramped, stop_at(9)), max_ep=3, valid_room=4, model_dir="stopped")
    for other in (
        dt.train(Roomy, model_dir="stopped"),
        dt.train(Roomy, max_ep=3, replay="run"),
        dt.train(Roomy, fork_from="run", fork_at="7 steps"),
    ):
        assert_same(other, run)
        assert [row["valid"] for row in other.history] == [row["valid"] for row in run.history]


def test_setting_accumulate_starts_afresh():
    seen = []
    note = At(8, lambda trainer: seen.append(trainer.estimator.data.placement.accumulate))
    dt.train(hooked(Cramped, stop_at(7)), model_dir="run")
    dt.train(hooked(Cramped, note), model_dir="run", accumulate="auto", room=8)
    assert seen == [2]


def test_no_one_else_can_give_the_command():
    run = dt.train(hooked(Plain, by_hand(2, "divide 2")), max_ep=1)
    assert "set accumulate" in answers(run)[0][2]


def test_a_validation_is_divided_and_keeps_its_scores():
    run, roomy = dt.train(Cramped, room=99, valid_room=5), dt.train(Cramped, room=99)
    assert divisions(run) == [("divide_valid", 8, 4)]
    assert_same(run, roomy)
    assert run.history[-1]["valid"] == pytest.approx(roomy.history[-1]["valid"])
    assert dt.Trainer(Cramped, model_dir=run.run_dir).validate("latest") == pytest.approx(roomy.history[-1]["valid"])


def test_a_command_of_a_failed_validation_counts_once():
    class Halve(dt.Hook):
        def pre_epoch(self, trainer):
            trainer.command("scale", 0.5)

    estimator = hooked(Cramped, Halve())
    assert_same(dt.train(estimator, room=99, valid_room=5, max_ep=3), dt.train(estimator, room=99, max_ep=3))


class Coupled(Cramped):
    def step(self, batch):
        scores = self.forward(batch[0])
        return info_nce(scores, scores)


class CoupledOptimize(Coupled):
    def optimize(self, batch):
        self.compute_gradients(batch)
        self.apply_gradients()


class InstanceNormed(Cramped):
    def build_model(self):
        norm = nn.InstanceNorm1d(3, track_running_stats=True)
        return nn.Sequential(nn.Linear(6, 12), nn.Unflatten(1, (3, 4)), norm, nn.Flatten()).double()


class ReadyBatches(Cramped):
    def build_data(self):
        x, y = points(64, dtype=torch.float64)
        return dt.data.Data(dt.data.Batches(list(zip(x.split(16), y.split(16), strict=True))))


@pytest.mark.parametrize(
    ("estimator", "settings", "advice"),
    [
        (Normalized, {}, "BatchNorm would take its statistics over fewer samples.*or accumulate = 2"),
        (InstanceNormed, {}, "InstanceNorm1d would take its statistics over fewer samples"),
        (Coupled, {}, "Lower batch_size.*dt.gather"),
        (CoupledOptimize, {}, "Lower batch_size.*dt.gather"),
        (ReadyBatches, {}, "ready batches"),
        (Cramped, {"accumulate": 2}, "accumulate is fixed at 2"),
        (Cramped, {"room": 0}, "Not even a pass of one sample fits|cannot tell"),
    ],
)
def test_where_dividing_is_no_answer_the_error_says_what_to_set_and_no_step_is_lost(estimator, settings, advice):
    with pytest.raises(dt.ConfigError, match=rf"(?s)Step 7 ran out of memory\..*({advice}).*2.00 GiB") as raised:
        dt.train(estimator, model_dir="run", **settings)
    assert isinstance(raised.value, torch.OutOfMemoryError)
    assert (status("run")["state"], checkpoints("run")[-1], divisions("run")) == ("failed", 6, [])
    roomy = settings | {"room": 99}
    assert_same(dt.train(estimator, model_dir="run", **roomy), dt.train(estimator, **roomy))


class Retrieving(Cramped):
    """Only its validation compares samples, and only in a metric."""

    def valid_step(self, batch):
        scores = self.forward(batch[0])
        return {"loss": scores.square().mean(), "retrieval": info_nce(scores, scores)}


@pytest.mark.parametrize("estimator", [Coupled, CoupledOptimize, Retrieving])
def test_a_validation_that_compares_samples_is_not_divided(estimator):
    with pytest.raises(dt.ConfigError, match=r"validation at step 8 ran out of memory.*lower valid_size"):
        dt.train(estimator, room=99, valid_room=5)


@pytest.mark.parametrize("source", ["tensors", "dataset", "stream"])
def test_a_validation_that_does_not_is_divided_whatever_the_training_loss_does(source, capsys):
    class Probing(Coupled):
        def build_data(self):
            samples = points(64, dtype=torch.float64)
            return dt.data.Data(samples, {"tensors": samples, "dataset": list(Stream()), "stream": Stream()}[source])

        def valid_step(self, batch):
            scores = self.forward(batch[0])
            is_first = batch[1] == 0
            return {"loss": scores.square().mean(), "first": (scores[is_first].mean(), is_first.sum())}

    run = dt.train(Probing, room=99, valid_room=5)
    assert divisions(run) == [("divide_valid", 8, 4)]
    assert "not tested" not in "".join(capsys.readouterr())
    assert run.valid == pytest.approx(dt.train(Probing, room=99).valid)


def test_a_loss_that_gathers_is_divided():
    class Gathering(Cramped):
        def step(self, batch):
            scores = dt.gather(self.forward(batch[0]))
            return info_nce(scores, scores)

    run = dt.train(Gathering)
    assert divisions(run) == [("divide", 6, 4)]
    assert_same(run, dt.train(Gathering, room=99), 1e-12)


def test_a_rehearsal_that_does_not_fit_is_made_on_fewer_samples(capsys):
    class Images(Cramped):
        def build_data(self):
            x, y = points(64, dtype=torch.float64)
            return dt.data.Data((x.view(-1, 2, 3, 1), y))

        def build_model(self):
            return nn.Sequential(nn.Conv2d(2, 3, (3, 1)), nn.Flatten()).double()

    dt.train(Images, full_at=0)
    said = "".join(capsys.readouterr())
    assert ", channels-last" in said and "not tested" not in said


# With memory that really runs out.


@pytest.mark.sim
@pytest.mark.parametrize("estimator", [Sequences, OneLongBatch])
@pytest.mark.parametrize("settings", [{}, {"optim": "AdamW", "average": "ema", "clip_norm": 1, "lr_initial": 0.01}])
def test_with_a_quarter_of_the_memory_a_run_ends_with_the_same_weights(estimator, settings):
    needed = peak_memory(lambda: dt.train(estimator, model_dir="unlimited", **settings))
    with free_memory(needed / 4):
        run = dt.train(estimator, **settings)
    assert divisions(run)[0][:2] == ("divide", 6 if estimator is OneLongBatch else 0)
    assert_same(run, "unlimited", 1e-12)
    assert status(run)["best"] == pytest.approx(status("unlimited")["best"])


@pytest.mark.sim
def test_the_samples_leave_the_device_before_a_batch_is_divided():
    """So BatchNorm, which rules dividing out, trains wherever a plain loop has room."""

    class Normed(Sequences):
        def build_model(self):
            return nn.Sequential(super().build_model(), nn.BatchNorm1d(32)).double()

    settings = {"samples": 1024, "max_ep": 1}
    needed = peak_memory(lambda: dt.train(Normed, model_dir="unlimited", **settings))
    with free_memory(needed - 1024 * 6 * 8):
        run = dt.train(Normed, **settings)
    assert [passes for *_, passes in divisions(run)] == [1]
    assert_same(run, "unlimited")

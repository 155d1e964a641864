"""Validation scores each sample once, leaves no trace, and picks the best."""

import pytest
import torch
import torch.nn.functional as F
from support.devices import on_cpu
from support.estimators import Noisy, Plain, points
from support.run_folders import assert_same, checkpoints, events, status, weights
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore")  # both are deprecated
@pytest.mark.parametrize("form", ["scripted", "quantized"])
def test_a_scripted_or_quantization_aware_model_trains_and_validates(form):
    from torch.ao import quantization

    class Prepared(Noisy):
        def build_model(self):
            model = super().build_model()
            if form == "scripted":
                return torch.jit.script(model)
            model.qconfig = quantization.get_default_qat_qconfig("x86")
            return quantization.prepare_qat(model)

    assert_same(dt.train(Prepared), dt.train(Prepared, validate_ep=0))


@pytest.mark.medium
def test_validation_leaves_no_trace_in_a_metric_or_in_buffers_that_it_resizes():
    import torchmetrics

    class Observed(Plain):
        def build_model(self):
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.observer = nn.Module()
            self.observer.register_buffer("seen", torch.zeros(0))
            return super().build_model()

        def valid_step(self, batch):
            self.accuracy.update(self.model(batch[0]), batch[1])
            self.observer.seen.resize_(3).fill_(1)
            return super().valid_step(batch)

    trainer = dt.Trainer(Observed)
    assert_same(trainer.train(), dt.train(Plain))
    assert (trainer.estimator.observer.seen.shape, trainer.estimator.observer.training) == ((0,), True)


def test_validation_counts_each_sample_once_and_leaves_training_alone():
    often, rarely = dt.train(Noisy, validate_steps=1, valid_size=4), dt.train(Noisy, validate_ep=0)
    assert_same(often, rarely)
    x, y = points(21, 1)
    output = on_cpu(often.model).eval()(x)
    expected = {"loss": F.cross_entropy(output, y).item(), "top1": (output.argmax(1) == y).sum().item() / 21}
    assert often.valid == pytest.approx(expected)
    assert (len(events(often, "tm")), len(events(rarely, "tm"))) == (18, 1)


def test_top5_is_given_over_five_classes():
    model = nn.Linear(6, 9)
    result = dt.fit(model, points(40), (valid := points(33, 1)), max_ep=1)
    assert result.valid["top5"] == (on_cpu(model)(valid[0]).topk(5).indices == valid[1][:, None]).sum().item() / 33
    assert "top5" not in dt.train(Plain).valid


class Scripted(Plain):
    """Validation scores follow a script, by epoch."""

    class Settings(Plain.Settings):
        script: list[str] = []  # noqa: RUF012

    def valid_step(self, batch):
        score = torch.tensor(float(self.ctx.script[self.progress.epoch - 1]))
        return dt.Step(score, metrics={"score": score})


def test_the_best_is_never_nan_is_lower_for_a_loss_and_survives_a_restart():
    script = ["nan", "3", "2", "nan", "4", "5", "6", "7"]
    dt.train(Scripted, script=script, max_ep=4, model_dir="run", keep=1)
    result = dt.train(Scripted, max_ep=8, model_dir="run")
    assert result.best["loss"] == status("run")["best"]["loss"] == 2
    assert checkpoints("run") == [18, 24, 48]
    assert_same(weights("run", "best"), dt.train(Plain, max_ep=3))
    assert dt.train(Scripted, script=script, max_ep=8, best_metric="score", best_mode="max").best["score"] == 7


def test_patience_finishes_a_run_that_has_stopped_improving():
    result = dt.train(Scripted, script=["3", "2", "2", "1", "4", "4", "0"], max_ep=7, patience=2)
    assert (result.state, result.reason, result.step) == ("finished", "patience", 36)

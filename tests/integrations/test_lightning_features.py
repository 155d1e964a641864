"""Each thing that a LightningModule may do works as under Lightning, or is refused by name."""

import copy
import functools
import pickle

import lightning as L
import pytest
import torch
import torchmetrics
from support.compiling import counting
from support.lightning_modules import Manual, Tiny, loader
from support.lightning_runs import assert_equals_lightning, lightning_trainer, logged, make
from support.run_folders import assert_same, events
from torch import nn
from torch.optim import lr_scheduler

import dtrain as dt
from benchmarks.lightning_works import Mlp, MnistData
from dtrain.studies.versions import digest_app_code


def tiny(base=Tiny, **members):
    return type("Changed", (base,), members)


def assert_trains_as_under_lightning(cls, **keywords):
    return assert_equals_lightning(lambda: (cls(), loader(), loader(21)), **keywords)


# Optimizers and schedulers.


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


FORMS = {
    "list": lambda sgd: [sgd],
    "two lists": lambda sgd: ([sgd], [halving(sgd), lr_scheduler.LinearLR(sgd)]),
    "dict": lambda sgd: {"optimizer": sgd},
    "list of dicts": lambda sgd: [{"optimizer": sgd, "lr_scheduler": halving(sgd)}],
    "every other step": lambda sgd: ([sgd], [{"scheduler": halving(sgd), "interval": "step", "frequency": 2}]),
    "every other epoch": lambda sgd: ([sgd], [{"scheduler": halving(sgd), "frequency": 2}]),
    "plateau": lambda sgd: {"optimizer": sgd, "lr_scheduler": plateau(sgd), "monitor": "val_loss"},
    "plateau by step": lambda sgd: (
        [sgd],
        [{"scheduler": plateau(sgd), "monitor": "val_loss", "interval": "step", "frequency": 5}],
    ),
    "closure": lambda sgd: torch.optim.LBFGS(sgd.param_groups[0]["params"], 0.1, max_iter=2, history_size=1),
    "none": lambda sgd: None,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_of_configure_optimizers(form):
    assert_trains_as_under_lightning(tiny(configure_optimizers=lambda self: FORMS[form](self.sgd())))


class WarmedUp(Tiny):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        for group in optimizer.param_groups:
            group["lr"] = self.hparams.lr * min(1, (self.global_step + 1) / 8)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, gradient_clip_val=0.05, gradient_clip_algorithm="value")


class ManualClosure(Manual):
    def training_step(self, batch):
        def closure():
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        optimizer = self.optimizers()[0]
        with optimizer.toggle_model():
            optimizer.step(closure=closure)


class Collected(Tiny):
    """It overrides `log`, logs a collection, keeps a part in eval mode, and sets a buffer after each validation."""

    def __init__(self):
        super().__init__()
        self.scores = torchmetrics.MetricCollection([torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()])
        self.norm = nn.Sequential(nn.BatchNorm1d(4)).eval()
        self.register_buffer("weight", torch.ones(()))

    def log(self, name, *args, **options):
        super().log(f"own/{name}", *args, **options)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss((self.norm(batch[0]), batch[1])), on_epoch=True, batch_size=1)
        loss *= self.weight
        return None if batch_idx == 1 else loss

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]), batch[1].contiguous())
        self.log_dict(self.scores)
        self.log("val_loss", self.loss(batch), on_step=True)

    def on_validation_epoch_end(self):
        self.weight += self.trainer.callback_metrics["own/MeanAbsoluteError"]


@pytest.mark.parametrize("cls", [WarmedUp, Manual, ManualClosure, Collected])
def test_it_trains_as_under_lightning_and_resumes_exactly(cls):
    unbroken, _ = assert_trains_as_under_lightning(cls)
    for _ in range(2):
        resumed = dt.fit(cls(), loader(), loader(21), max_ep=3, model_dir="a", schedule=[["6 steps", "stop"]])
    assert_same(resumed, unbroken)


def test_accumulate_and_clip_norm_give_what_lightnings_clipping_does():
    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss(batch), on_step=False, on_epoch=True)
        return loss

    options = {"gradient_clip_val": 0.1}
    assert_trains_as_under_lightning(tiny(training_step=training_step), options=options, clip_norm=0.1, accumulate=2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_manual_optimization_in_mixed_precision_stays_near_full_precision(precision):
    runs = [dt.fit(Manual(), loader(), loader(21), max_ep=1, precision=each) for each in (precision, "fp32")]
    assert_same(*runs, 0.01)
    assert not runs[0].model.head.weight.equal(runs[1].model.head.weight)


def test_compiled_it_logs_and_is_steered_in_one_graph():
    def training_step(self, batch, batch_idx):
        self.log_dict({"train_loss": (loss := self.loss(batch))}, on_epoch=True)
        return loss

    cls = tiny(training_step=training_step, configure_optimizers=lambda self: ([sgd := self.sgd()], [halving(sgd)]))
    settings = {"max_ep": 3, "schedule": [[1.5, "scale", 0.3]]}
    with counting() as counts:
        compiled = dt.fit(cls(), loader(40), compile=True, **settings)
    eager = dt.fit(cls(), loader(40), **settings)
    assert (counts.traces, counts.calls[-10:]) == (1, ["whole"] * 10)
    assert_same(compiled, eager, 1e-6)
    assert logged(compiled.model) == pytest.approx(logged(eager.model))


def test_manual_optimization_gives_the_same_with_compile():
    with counting():
        compiled = dt.fit(*make("gan"), max_ep=1, compile=True)
    assert_same(compiled, dt.fit(*make("gan"), max_ep=1), 1e-6)


# Steering and studies.


@pytest.mark.parametrize("scheduler", [halving, lambda sgd: lr_scheduler.LambdaLR(sgd, lambda epoch: 0.5**epoch)])
def test_steering_multiplies_the_modules_own_schedule(scheduler):
    cls = tiny(configure_optimizers=lambda self: ([sgd := self.sgd()], [scheduler(sgd)]))
    schedule = [[1, "lr", 0.2], ["7 steps", "stop"], [3, "scale", 0.1], [4, "reset"]]
    for _ in range(2):
        steered = dt.fit(cls(), loader(), max_ep=5, schedule=schedule, model_dir="a")
    rates = [0.1, 0.2, 0.1, 0.005, 0.00625]
    assert [row["lr"] for row in steered.history] == pytest.approx(rates)
    by_hand = tiny(
        on_train_epoch_start=lambda self: self.optimizers().param_groups[0].update(lr=rates[self.current_epoch])
    )
    lightning_trainer(module := by_hand(), max_epochs=5).fit(module, loader())
    assert_same(steered, module.state_dict(), 1e-6)


def test_a_rate_that_the_code_changes_between_starts_holds():
    for lr, epochs in ((0.1, 1), (0.02, 2)):
        result = dt.fit(Tiny(lr=lr), loader(), max_ep=epochs, model_dir="a")
    assert_same(result, dt.fit(Tiny(), loader(), max_ep=2, schedule=[[1, "scale", 0.2]]), 1e-7)


@pytest.mark.slow
def test_the_arguments_of_classes_are_settings_to_sweep():
    make("mlp")
    estimator = dt.from_lightning(Mlp, MnistData)
    study = dt.sweep(estimator, {"hidden": [2, 32]}, lr=0.01, batch_size=25, max_ep=1, jobs=1, model_dir="study")
    assert (study.metric, study.best["hidden"]) == ("val_loss", 32)
    single = dt.train(estimator, hidden=32, lr=0.01, batch_size=25, max_ep=1)
    assert (single.model.hparams, single.step) == ({"hidden": 32, "lr": 0.01}, 11)
    assert single.best["val_loss"] == study.best["score"]


def test_a_fold_takes_the_place_of_the_validation_loader():
    trainer = dt.Trainer(dt.from_lightning(Manual, loader(), loader(21)), folds=3, max_ep=2)
    assert_same(trainer.train(), dt.train(dt.from_lightning(Manual, loader()), folds=3, max_ep=2))
    with pytest.raises(dt.ConfigError, match="has no predict_step, so its forward was given a whole batch"):
        trainer.predict("valid")


def test_a_data_modules_own_fold_is_a_setting():
    class Folded(L.LightningDataModule):
        def __init__(self, fold: int = 0, folds: int = 5):
            super().__init__()
            self.samples = 8 * (folds + fold)

        def train_dataloader(self):
            return loader(self.samples)

    assert dt.train(dt.from_lightning(Tiny, Folded), fold=2, folds=4, max_ep=1).step == 6


def test_a_study_sees_a_change_in_the_module_and_none_in_training_it():
    def version(module):
        return digest_app_code(dt.from_lightning(module, loader())).digests

    assert version(Tiny) == version(Tiny)
    assert "Tiny.training_step" in version(Tiny).keys() & version(Tiny()).keys()
    assert version(Tiny()) == version(Tiny()) != version(Tiny(lr=0.2))
    estimator = dt.from_lightning(*make("mlp"))
    before = digest_app_code(estimator).digests
    dt.train(estimator, max_ep=1)
    assert digest_app_code(estimator).digests == before


# Hooks, and the trainer.


def test_hooks_are_called_in_lightnings_order_and_see_the_same_trainer():
    stages = ("train", "validation")
    names = [
        f"on_{stage}{part}_{end}" for stage in stages for part in ("", "_epoch", "_batch") for end in ("start", "end")
    ]
    names += ["on_fit_start", "on_fit_end", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
    names += ["prepare_data", "setup", "configure_model", "teardown"]

    def noting(name):
        def hook(self, *args, **keywords):
            trainer = self.trainer
            seen = [name, self.current_epoch, self.global_step, *(arg for arg in args if isinstance(arg, int))]
            if "_batch" in name or "_epoch" in name:
                seen += [trainer.training, trainer.validating, trainer.state.stage, self.training]
                seen += [trainer.num_training_batches, trainer.num_val_batches, trainer.estimated_stepping_batches]
                seen += [trainer.max_epochs, trainer.max_steps, len(trainer.train_dataloader), trainer.is_global_zero]
                seen += [sorted(trainer.callback_metrics) if name == "on_train_epoch_end" else None]
            self.calls.append(seen)

        return hook

    def build():
        module = tiny(**{name: noting(name) for name in names})()
        module.calls = []
        return module, loader(12), loader(10)

    result, theirs = assert_equals_lightning(build, epochs=2)
    assert result.model.calls == theirs.calls


def test_logged_values_are_the_runs_metrics():
    row = dt.fit(*make("cnn"), max_ep=1).history[-1]
    assert row["train"].keys() == {"loss", "train_mae", "logged/lr", "seen", "largest_norm", "mean_guess"}
    assert row["train"]["seen"] == 300
    assert row["valid"].keys() == {"0/val_loss", "1/val_loss", "median_residual"}


def test_the_module_may_stop_the_run_and_write_to_its_logger():
    def on_train_epoch_end(self):
        self.logger.experiment.add_scalar("mine", 3, self.global_step)
        self.logger.experiment.add_image("weights", self.body.weight.sigmoid(), dataformats="HW")
        self.trainer.should_stop = True

    result = dt.fit(tiny(on_train_epoch_end=on_train_epoch_end)(), loader())
    assert (result.state, result.step) == ("stopped", 5)
    assert [message["values"] for message in events(result, "mon")] == [{"mine": 3}]
    assert len(events(result, "image")) == 1


def test_a_histogram_goes_to_the_dashboard_as_its_statistics():
    def on_train_epoch_end(self):
        self.logger.experiment.add_histogram(f"v{self.logger.version}", torch.tensor([1, 3]), self.current_epoch)

    result = dt.fit(tiny(on_train_epoch_end=on_train_epoch_end)(), loader(), max_ep=1)
    values = {name: value for message in events(result, "mon") for name, value in message["values"].items()}
    assert values == {"v0/mean": 2, "v0/std": 1, "v0/min": 1, "v0/max": 3}


def test_a_schedule_may_go_by_the_length_of_the_loader():
    def configure_optimizers(self):
        self.trainer.fit_loop.setup_data()
        steps = len(self.trainer.train_dataloader) * self.trainer.max_epochs
        sgd = self.sgd()
        return [sgd], [{"scheduler": lr_scheduler.CosineAnnealingLR(sgd, steps), "interval": "step"}]

    assert_trains_as_under_lightning(tiny(configure_optimizers=configure_optimizers))


def test_a_module_trains_that_logs_no_name_of_known_direction():
    assert_trains_as_under_lightning(tiny(validation_step=lambda self, batch: self.log("val_nll", self.loss(batch))))


def test_afterwards_the_module_can_be_copied_and_given_to_lightning():
    dt.fit(module := Tiny(), loader(), loader(21), max_ep=1)
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
        (scores,) = lightning_trainer(each).validate(each, loader(21), verbose=False)
        assert scores == pytest.approx(logged(module))


def test_a_module_that_says_nothing_of_training_is_a_plain_model():
    class Plain(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 2)

        def forward(self, x):
            return self.layer(x)

    assert dt.fit(Plain(), loader(), loss=nn.MSELoss(), max_ep=1).state == "finished"


# A trained run.


def test_test_predict_and_export_give_what_lightning_does(tmp_path):
    module, data = make("mlp")
    trainer = dt.Trainer(dt.from_lightning(functools.partial(Mlp, hidden=8), data), max_ep=1)
    result = trainer.train()
    assert trainer.check()
    for path in (trainer.export(), dt.to_lightning(result.best_model, "best.ckpt")):
        module = Mlp.load_from_checkpoint(path)
        assert module.hparams.hidden == 8
        assert_same(module.state_dict(), result)
    (scores,) = lightning_trainer(module).test(module, data, verbose=False)
    assert trainer.test() == pytest.approx(scores)
    expected = torch.cat(lightning_trainer(module).predict(module, data))
    torch.testing.assert_close(trainer.predict("test"), expected)

    (tmp_path / "MNIST").rename("gone")
    images = torch.stack([image for image, _ in data.test])
    torch.testing.assert_close(trainer.predict(torch.utils.data.TensorDataset(images)), expected)
    program = torch.export.load(trainer.export("model.pt2")).module()
    torch.testing.assert_close(program(images).softmax(1), expected)


# Refusals.


def nothing(self, *args):
    pass


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"backward": nothing}, r"does not run Changed\.backward"),
        ({"on_validation_model_train": nothing}, r"does not run Changed\.on_validation_model_train"),
        ({"validation_epoch_end": nothing}, "Use on_validation_epoch_end"),
        (
            {"configure_callbacks": lambda self: L.pytorch.callbacks.EarlyStopping("x")},
            "EarlyStopping: give .* patience",
        ),
        ({"training_step": lambda self, dataloader_iter: None}, "takes dataloader_iter"),
        ({"training_step": lambda self, batch: {"x": 1}}, "must return the loss"),
        ({"on_train_batch_start": lambda self, *args: -1}, "returns -1"),
        ({"on_train_start": lambda self: self.trainer.test_loop}, r"no self\.trainer\.test_loop"),
        ({"on_train_start": lambda self: setattr(self.trainer, "max_epochs", 1)}, "max_epochs cannot be set"),
        (
            {"on_train_start": lambda self: self.logger.experiment.add_graph()},
            r"no self\.logger\.experiment\.add_graph",
        ),
        ({"validation_step": lambda self, batch: self.log("x", batch[0])}, "takes one number"),
        ({"validation_step": lambda self, batch: self.log("x", 1, reduce_fx=torch.std)}, "Choose mean, sum"),
        ({"validation_step": lambda self, batch: self.log("x", torchmetrics.SumMetric())}, "Make it an attribute"),
        ({"configure_optimizers": L.LightningModule.configure_optimizers}, "has no configure_optimizers"),
        ({"configure_optimizers": lambda self: (self.sgd(), self.sgd())}, "automatic_optimization = False"),
        ({"configure_optimizers": lambda self: {"optimizer": self.sgd(), "scheduler": 1}}, "a dict with scheduler"),
        ({"configure_optimizers": lambda self: ([sgd := self.sgd()], [plateau(sgd)])}, "must name a metric"),
        (
            {
                "configure_optimizers": lambda self: (
                    [sgd := self.sgd()],
                    [{"scheduler": plateau(sgd), "monitor": "vl_loss"}],
                )
            },
            "monitors vl_loss, .* Did you mean val_loss",
        ),
    ],
)
def test_what_dtrain_does_not_run_or_have_is_refused_by_name(members, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.fit(tiny(**members)(), loader(), loader(21), max_ep=1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dt.fit(Tiny()), "has no train_dataloader"),
        (lambda: dt.fit(Tiny(), loader(), loss=nn.MSELoss()), "has its own loss"),
        (lambda: dt.fit(Tiny(), loader(), metrics=["mae"]), "Compute them with self.log"),
        (lambda: dt.fit(torch.compile(Tiny()), loader()), "not a wrapper"),
        (lambda: dt.fit(Tiny(), loader(), [loader(), loader()]), "must take dataloader_idx"),
        (lambda: dt.fit(Tiny(), L.pytorch.utilities.CombinedLoader([loader()])), "CombinedLoader"),
        (lambda: dt.fit(Tiny(), loader(), hooks=[L.pytorch.callbacks.Timer()]), "Timer"),
        (lambda: dt.fit(Manual(), loader(), accumulate=2), "Keep accumulate at 1"),
        (lambda: dt.fit(Manual(), loader(), clip_norm=1), "Call self.clip_gradients"),
        (
            lambda: dt.from_lightning(Tiny, hooks=[L.pytorch.callbacks.ModelCheckpoint()]),
            "ModelCheckpoint: dtrain always",
        ),
        (lambda: dt.from_lightning(lambda width: Tiny(width)), "needs the argument width"),
        (lambda: dt.from_lightning(nn.Linear(1, 1)), "takes a LightningModule"),
        (lambda: dt.Trainer(dt.from_lightning(Tiny, loader(), test=loader())).test(), "has no test_step"),
    ],
)
def test_a_call_that_cannot_work_is_refused(call, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        call()

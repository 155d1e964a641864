"""What people really write: it gives the result that they meant, or an error that names the cause."""

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import At, Plain, Rates, assert_same, points

import dtrain as dt

X, Y = points(60)


def fit(outputs, data, **options):
    torch.manual_seed(0)
    return dt.fit(nn.Linear(6, outputs), data, data, **{"max_ep": 2, "batch_size": 10, "lr_initial": 0.1} | options)


@pytest.mark.parametrize(
    "data",
    [(X, Y.float()), (X, Y[:, None]), (X, Y.int()), (X.tolist(), Y.tolist()), (list(X), Y.tolist()), [X, Y]],
    ids=["floats", "a column", "int32", "lists", "a list of tensors", "a pair in a list"],
)
def test_labels_in_any_ordinary_form(data):
    assert_same(fit(3, data), fit(3, (X, Y)))


@pytest.mark.parametrize("loss", [F.mse_loss, nn.L1Loss(), nn.BCEWithLogitsLoss()])
def test_a_flat_target_is_not_broadcast_against_a_column_of_outputs(loss):
    assert_same(fit(1, (X, Y > 0), loss=loss), fit(1, (X, (Y > 0).float()[:, None]), loss=loss))


@pytest.mark.parametrize(
    ("outputs", "data", "options", "cause"),
    [
        (1, (X, X[:, :1]), {}, "the model gives one. Give another loss"),
        (2, (X, X[:, :2]), {}, "neither labels nor probabilities"),
        (3, (X, X[:, 0]), {}, "not whole numbers"),
        (3, (X, Y + 1), {}, "labels go from 0 to 2"),
        (2, (X, X[:, :3]), {"loss": F.mse_loss}, r"shape \[10, 2\], and its target \[10, 3\]"),
        (1, (X, Y), {"loss": nn.MSELoss}, "Give a function or a module"),
        (1, (X, Y), {"loss": nn.MSELoss(reduction="sum")}, "needs the mean"),
        (3, X, {}, "does not come as .input, target. pairs"),
        (3, [(X[0], 0), (X[1, :3], 1)], {}, "Give Data a collate function"),
        (3, dt.data.Data((X, Y)), {}, "Put valid_set in there"),
        (3, (X, Y), {"metrics": [lambda o, t: 0, lambda o, t: 1]}, "have one name"),
        (3, (X, Y), {"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "another model's optimizer"),
    ],
)
def test_a_fit_that_could_not_learn_is_refused(outputs, data, options, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        fit(outputs, data, **options)


def test_yes_or_no_metrics_follow_the_loss():
    truth = (X[:, :3] > 0).float()
    many = fit(3, (X, truth), loss=nn.BCEWithLogitsLoss(), metrics=["accuracy", "f1"])
    guess = many.model(X) > 0
    assert many.valid["accuracy"] == pytest.approx((guess == truth).double().mean().item())
    assert many.valid["f1"] == pytest.approx(sk.f1_score(truth, guess, average="macro"))
    model, data = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), (X, truth[:, 0])
    scores = dt.fit(model, data, data, loss=nn.BCELoss(), metrics="accuracy", lr_initial=0.5).valid
    assert scores["accuracy"] == sk.accuracy_score(truth[:, 0], model(X) > 0.5) > 0.8


def test_one_fit_leaves_nothing_behind_for_the_next():
    model, first, second = nn.Sequential(nn.Linear(6, 4), nn.Dropout(), nn.Linear(4, 3)), Rates(), Rates()
    options = {"optimizer": torch.optim.Adam(model.parameters(), 0.01), "lr_curve": [["cos", 0, "rest"]]}
    dt.fit(model, (X, Y), hooks=[first], freeze="0", **options)
    assert (model.training, model[0].weight.requires_grad) == (False, True)
    dt.fit(model, (X, Y), hooks=[second], **options)
    assert first.seen == second.seen


def test_a_group_that_happens_to_have_dtrains_default_rate_is_not_taken_for_the_main_one():
    model, rates = nn.Linear(6, 3), Rates()
    optimizer = torch.optim.SGD([{"params": model.weight}, {"params": model.bias, "lr": 1e-3}], lr=0.01)
    dt.fit(model, (X, Y), optimizer=optimizer, hooks=[rates], schedule=[[1, "lr", 0.005]], max_ep=2)
    assert list(rates.seen.values()) == [0.01, 0.005]


class Callback(dt.Hook):
    def on_epoch_end(self, trainer):
        pass


def add_group(trainer):
    trainer.optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"validation_step": Plain.step}, "never calls Odd.validation_step. Did you mean valid_step"),
        ({"build_optimiser": Plain.build_optimizer}, "Did you mean build_optimizer"),
        ({"build_hooks": lambda _: [Callback()]}, "never calls Callback.on_epoch_end"),
        ({"step": lambda self, batch, index: None}, r"must take \(self, batch\)"),
        ({"step": lambda self, batch: None}, "returned None for every batch"),
        ({"step": lambda self, batch: torch.ones(())}, "has no gradient"),
        ({"step": lambda s, b: dt.Step(loss := Plain.step(s, b).loss, metrics={"loss": loss})}, "'loss' is taken"),
        ({"step": lambda self, batch: Plain.step(self, batch).loss}, "metrics = f1: it needs a step that returns"),
        ({"build_hooks": lambda _: [At(2, add_group)]}, "added in mid-run"),
        ({"build_model": lambda _: None}, "build_model must return Module, not NoneType"),
        ({"Settings": type("Settings", (), {})}, "must be a subclass"),
    ],
)
def test_an_estimator_that_would_be_misread_is_refused(members, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(type("Odd", (Plain,), members), metrics="f1")


def test_settings_that_the_users_own_parts_ignore_are_named(capsys):
    model = nn.Linear(6, 3)
    own = {"optimizer": torch.optim.Adam(model.parameters()), "loss": nn.CrossEntropyLoss()}
    dt.fit(model, (X, Y), **own, optim="Adam")
    assert not capsys.readouterr().err
    dt.fit(model, (X, Y), **own, lr_groups={"bias": 2}, label_smoothing=0.1, lr_curve=[["warmup", 500]])
    warnings = capsys.readouterr().err
    for warning in ("lr_groups does not reach the optimizer", "label_smoothing does not reach the loss", "warm-up"):
        assert warning in warnings


def test_a_loaders_own_iteration_and_ready_batches_are_respected():
    class Halving(DataLoader):
        def __iter__(self):
            return ((x / 2, y) for x, y in super().__iter__())

    plain = DataLoader(TensorDataset(X / 2, Y), 10)
    assert_same(fit(3, Halving(TensorDataset(X, Y), 10)), expected := fit(3, plain))
    assert_same(fit(3, dt.data.Batches(list(plain))), expected)


def adversarial(slope_of):
    class Adversarial(Plain):
        def step(self, batch):
            shift = torch.zeros_like(batch[0], requires_grad=True)
            slope = slope_of(self, F.cross_entropy(self.model(batch[0] + shift), batch[1]), shift)
            return F.cross_entropy(self.model(batch[0] + 0.1 * slope.sign()), batch[1])

        def valid_step(self, batch):
            return super().step(batch)

    return Adversarial


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(("owner", "to_none"), [("model", True), ("optimizer", True), ("model", False)])
def test_a_backward_pass_that_step_clears_away_is_harmless(owner, to_none, accumulate):
    def by_backward(estimator, loss, shift):
        loss.backward()
        getattr(estimator, owner).zero_grad(to_none)
        return shift.grad

    expected = dt.train(adversarial(lambda _, loss, shift: torch.autograd.grad(loss, shift)[0]), max_ep=1)
    assert_same(dt.train(adversarial(by_backward), accumulate=accumulate, max_ep=1), expected, 1e-12)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_backward_pass_that_step_leaves_in_the_weights_is_refused(accumulate):
    trainer = dt.Trainer(adversarial(lambda _, loss, shift: loss.backward() or shift.grad), accumulate=accumulate)
    for work in (trainer.train, trainer.check):
        with pytest.raises(dt.ConfigError, match="step has called backward"):
            work()

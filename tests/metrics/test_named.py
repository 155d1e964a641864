"""Metrics that are asked for by name, or listed as functions."""

import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from support.estimators import Plain
from support.three_splits import TEST, VALID, App, outputs
from torch import nn
from torchmetrics import MeanAbsoluteError

import dtrain as dt


def test_perplexity_and_the_confusion_matrix_are_metrics(capsys):
    trainer = dt.Trainer(App, metrics=["perplexity", "confusion"], best_metric="perplexity")
    result = trainer.train()
    for found, (x, y) in ((result.best, VALID), (trainer.test(), TEST)):
        output = outputs(result.best_model, x)
        assert found["confusion"] == confusion_matrix(y, output.argmax(1)).tolist()
        assert found["perplexity"] == pytest.approx(math.exp(F.cross_entropy(output, y)))
    assert "true \\ predicted" in capsys.readouterr().out
    assert trainer.train().best == result.best


def test_a_confusion_matrix_counts_pixels_and_passes_over_ignored_ones():
    x, y = torch.randn(8, 2, 5, 5), torch.randint(4, (8, 5, 5))
    result = dt.fit(nn.Conv2d(2, 3, 1), (x, y), (x, y), metrics=["confusion"], ignore_label=3, max_ep=1)
    expected = confusion_matrix(y[y != 3], result.model(x).argmax(1)[y != 3], labels=range(3))
    assert result.valid["confusion"] == expected.tolist()


def test_build_metrics_may_list_functions_as_fit_does():
    def largest(output, target):
        return output.max()

    def scored(metrics):
        return dt.train(type("App", (Plain,), {"build_metrics": lambda _: metrics}), max_ep=1).valid

    assert scored(["top1", largest]) == scored({"top1": "top1", "largest": largest})
    with pytest.raises(dt.ConfigError, match="Two of the metrics have one name"):
        scored([lambda output, _: output.min(), lambda output, _: output.max()])


def regressor(metrics, returned):
    """An app with these metrics, whose step returns `returned(loss, output, target)`."""

    class Regressor(dt.Estimator):
        def build_data(self):
            x = torch.linspace(-1, 1, 16)[:, None]
            return dt.data.Data((x, 2 * x), (x, 2 * x))

        def build_model(self):
            return nn.Linear(1, 1)

        def build_metrics(self):
            return metrics

        def step(self, batch):
            output = self.model(batch[0])
            return returned(F.mse_loss(output, batch[1]), output, batch[1])

    return Regressor


def worst(output, target):
    return (output - target).abs().max()


@pytest.mark.parametrize("metric", ["mae", "top1", worst, MeanAbsoluteError()], ids=["mae", "top1", "own", "object"])
def test_a_metric_says_that_the_step_gives_no_target(metric):
    with pytest.raises(dt.ConfigError, match=r"The metric score .* target is missing. Return dt.Step"):
        dt.train(regressor({"score": metric}, lambda loss, output, _: dt.Step(loss, output=output)), max_ep=1)


@pytest.mark.parametrize(
    ("metric", "fields", "cause"),
    [
        ("mae", lambda output, target: ((output, output), target), "output is of the type tuple"),
        ("mae", lambda output, target: (output, target.tolist()), "target is of the type list"),
        ("age/mae", lambda output, target: ({"age": output}, {"years": target}), "needs a target named age"),
    ],
)
def test_a_named_metric_says_what_it_cannot_compare(metric, fields, cause):
    app = regressor([metric], lambda loss, output, target: dt.Step(loss, None, None, *fields(output, target)))
    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(app, max_ep=1)


def test_a_function_may_score_the_output_alone(capsys):
    metrics = {"range": lambda output, _: {"low": output.min(), "high": output.max()}}
    valid = dt.train(regressor(metrics, lambda loss, output, _: dt.Step(loss, output=output)), max_ep=1).valid
    assert valid["range/low"] < valid["range/high"]
    assert "gives no" not in "".join(capsys.readouterr())


def test_metrics_that_get_no_output_are_named_once(capsys):
    dt.train(regressor(["mae", worst], lambda loss, *_: loss), max_ep=2)
    assert "".join(capsys.readouterr()).count("Validation gives no mae, worst.") == 1


def test_the_setting_metrics_adds_to_an_apps_own():
    app = regressor([worst], lambda loss, output, target: dt.Step(loss, output=output, target=target))
    valid = dt.train(app, metrics=["mse"], max_ep=1).valid
    assert valid.keys() == {"loss", "worst", "mse"}
    assert valid["mse"] == pytest.approx(valid["loss"])

"""Metrics that are asked for by name, or listed as functions."""

import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from support.estimators import Plain
from support.three_splits import TEST, VALID, App, outputs
from torch import nn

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

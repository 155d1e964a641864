"""The range test."""

import pytest
from support.estimators import Plain
from support.repository import ROOT, app

import dtrain as dt


def test_the_plot_of_a_range_test_is_not_written_under_a_pictures_name():
    with pytest.raises(dt.ConfigError, match="web page"):
        dt.Trainer(Plain).find_lr("plot.png")


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["SGD", "Adam"])
def test_mnist_converges_from_the_suggested_rate(optim):
    with dt.ctx(model_name="mlp", optim=optim):
        found = dt.Trainer(app("mnist").MnistEstimator).find_lr()
        result = dt.train(app("mnist").MnistEstimator, lr_initial=found.suggestion, max_ep=4)
    assert result.best["top1"] > 0.9
    assert f"try lr_initial = {found.suggestion:g}" in found.plot.read_text()


def test_the_tabular_app_converges_from_the_suggested_rate():
    estimator, config = app("tabular").TabularEstimator, ROOT / "configs/tabular.ini"
    with dt.ctx(table=ROOT / "configs/penguins.csv"):
        found = dt.Trainer(estimator, config).find_lr()
        assert dt.train(estimator, config, lr_initial=found.suggestion).best["top1"] > 0.9

"""`dt.fit` trains the user's own model, or says why it cannot."""

import pytest
import torch
import torch.nn.functional as F
from support.estimators import Plain, points
from support.hooks import Rates
from support.linear_fit import X, Y, fit
from support.run_folders import assert_same
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


def test_fit_is_the_same_loop_on_the_users_own_model_loader_and_optimizer():
    def made():
        torch.manual_seed(0)
        return Plain.build_model(None)

    class Unaugmented(Plain):
        def build_data(self):
            return dt.data.Data(points(53, dtype=torch.float64))

    model, dataset = made(), torch.utils.data.TensorDataset(*points(53, dtype=torch.float64))
    loader = torch.utils.data.DataLoader(dataset, 10, shuffle=True)
    result = dt.fit(model, loader, optimizer=torch.optim.SGD(model.parameters(), 0.05, 0.9), max_ep=3)
    assert result.model is model
    assert_same(model.state_dict(), dt.train(Unaugmented), 1e-12)


def test_it_needs_data():
    with pytest.raises(dt.ConfigError, match="needs the samples to train on"):
        dt.fit(nn.Linear(6, 3))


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

"""Against scikit-learn, on uneven batches. tests/cluster shows that several ranks give the scores of one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics as sk
from support.devices import on_cpu
from support.estimators import Plain, points
from torch import nn

import dtrain as dt

UNEVEN = {"valid_size": 7, "max_ep": 1, "batch_size": 10}


def test_classification_scores():
    def auc(output, target):
        return sk.roc_auc_score(target == 0, output[:, 0])

    model, (x, y) = nn.Linear(6, 3), points(101, 1)
    metrics = {name: name for name in ("top2", "cross_entropy", "f1")}
    metrics |= {"auc": auc, "kappa": torchmetrics.CohenKappa("multiclass", num_classes=3)}
    metrics |= {"recall": torchmetrics.Recall("multiclass", num_classes=3, average=None)}
    scores = dt.fit(model, points(50), (x, y), metrics=metrics, validate_steps=2, **UNEVEN).valid
    output = on_cpu(model)(x).detach()
    guess, log_loss = output.argmax(1), sk.log_loss(y, output.softmax(1))
    expected = {"loss": log_loss, "cross_entropy": log_loss, "top1": sk.accuracy_score(y, guess), "auc": auc(output, y)}
    expected |= {"top2": sk.top_k_accuracy_score(y, output, k=2), "f1": sk.f1_score(y, guess, average="macro")}
    expected |= {f"recall/{i}": recall for i, recall in enumerate(sk.recall_score(y, guess, average=None))}
    assert scores == pytest.approx(expected | {"kappa": sk.cohen_kappa_score(y, guess)}, rel=1e-5, abs=1e-6)


def test_a_sequence_models_classes_may_come_last():
    def loss(output, target):
        return F.cross_entropy(output.flatten(0, 1), target.flatten())

    model, (x, y) = nn.Embedding(9, 9), torch.randint(9, (2, 23, 5), generator=torch.Generator().manual_seed(0))
    scores = dt.fit(model, (x, y), (x, y), loss=loss, metrics=["perplexity", "top1", "top3"], **UNEVEN).valid
    output, y = on_cpu(model)(x).detach().flatten(0, 1), y.flatten()
    expected = {"loss": F.cross_entropy(output, y).item(), "top3": sk.top_k_accuracy_score(y, output, k=3)}
    expected |= {"perplexity": np.exp(expected["loss"]), "top1": sk.accuracy_score(y, output.argmax(1))}
    assert scores == pytest.approx(expected, rel=1e-5)


def test_regression_scores():
    model, x = nn.Linear(6, 1), points(101)[0]
    y = x[:, :1] ** 3
    scores = dt.fit(model, (x, y), (x, y), loss=F.mse_loss, metrics=["mae", "mse", "rmse"], **UNEVEN).valid
    output = on_cpu(model)(x).detach()
    mse = sk.mean_squared_error(y, output)
    expected = {"loss": mse, "mse": mse, "rmse": mse**0.5, "mae": sk.mean_absolute_error(y, output)}
    assert scores == pytest.approx(expected, rel=1e-5)


def test_iou_passes_over_the_ignored_label_and_so_does_the_loss():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(23, 2, 5, 5, generator=generator), torch.randint(5, (23, 5, 5), generator=generator)
    y[y == 4], y[:7] = 255, 255  # a whole batch is ignored too
    model = nn.Conv2d(2, 4, 1)
    scores = dt.fit(model, (x, y), (x, y), metrics=["iou"], ignore_label=255, **UNEVEN).valid
    output, kept = on_cpu(model)(x).detach(), y != 255
    truth, guess = y[kept], output.argmax(1)[kept]
    expected = {"iou": sk.jaccard_score(truth, guess, average="macro"), "top1": sk.accuracy_score(truth, guess)}
    assert scores == pytest.approx(expected | {"loss": F.cross_entropy(output, y, ignore_index=255).item()}, rel=1e-5)


@pytest.mark.parametrize("form", ["lists", "padded"])
def test_a_function_gets_sequences_of_uneven_length_one_for_each_sample(form):
    def sequences(x):
        rows = [row[row > 0] for row in x]
        return [row.tolist() for row in rows] if form == "lists" else nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def weighted(output, target):
        pairs = enumerate(zip(output, target, strict=True))
        return sum(place * (sum(own) + label) for place, (own, label) in pairs)

    class Decoding(Plain):
        def build_metrics(self):
            return [weighted]

        def valid_step(self, batch):
            return dt.Step(self.step(batch).loss, output=sequences(batch[0]), target=batch[1])

    x, y = points(21, 1, torch.float64)
    score = dt.train(Decoding, max_steps=1, valid_size=2).valid["weighted"]
    assert score == pytest.approx(float(weighted(sequences(x), y)))


def test_a_single_score_is_a_logit():
    model, (x, y) = nn.Linear(6, 1), points(101)
    y = (y[:, None] > 0).float()
    scores = dt.fit(model, (x, y), (x, y), loss=nn.BCEWithLogitsLoss(), metrics=["accuracy", "f1"], **UNEVEN).valid
    guess = on_cpu(model)(x) > 0
    assert scores["accuracy"] == pytest.approx(sk.accuracy_score(y, guess))
    assert scores["f1"] == pytest.approx(sk.f1_score(y, guess, average="macro"))


def test_several_outputs_and_several_validation_sets():
    def labelled(count, seed):
        x, y = points(count, seed, torch.float64)
        return x, {"kind": y, "size": x.norm(dim=1)}

    class Both(dt.Estimator):
        Settings = Plain.Settings

        def build_data(self):
            return dt.data.Data(labelled(50, 0), {"near": labelled(23, 1), "far": labelled(9, 2)})

        def build_model(self):
            return nn.Linear(6, 4).double()

        def forward(self, inputs):
            output = self.model(inputs)
            return {"kind": output[:, :3], "size": output[:, 3]}

        def criterion(self, output, target):
            return F.cross_entropy(output["kind"], target["kind"]) + F.mse_loss(output["size"], target["size"])

        def build_metrics(self):
            return ["kind/top1", "size/rmse"]

    result = dt.train(Both, best_metric="far/size/rmse", valid_size=4)
    for name, (x, y) in {"near": labelled(23, 1), "far": labelled(9, 2)}.items():
        output = on_cpu(result.model)(x).detach()
        assert result.valid[f"{name}/kind/top1"] == sk.accuracy_score(y["kind"], output[:, :3].argmax(1))
        assert result.valid[f"{name}/size/rmse"] == pytest.approx(sk.root_mean_squared_error(y["size"], output[:, 3]))
    assert result.best["far/size/rmse"] == np.min([row["valid"]["far/size/rmse"] for row in result.history])


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda loss: dt.Step(loss, metrics={"lr": 1}), "'lr' is taken"),
        (lambda loss: dt.Step(loss, metrics={"each": torch.ones(3)}), "must be a single number"),
        (lambda loss: loss.item(), "must return its mean loss as a tensor"),
        (lambda loss: loss.expand(2), r"not a tensor of shape \[2\]"),
    ],
)
def test_a_step_that_reports_nonsense_is_told_so(step, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(type("Odd", (Plain,), {"step": lambda self, batch: step(Plain.step(self, batch).loss)}))


def test_an_unknown_metric_suggests_the_nearest():
    with pytest.raises(dt.ConfigError, match="Did you mean rmse"):
        dt.train(Plain, metrics="rsme")
    with pytest.raises(dt.ConfigError, match=r"best_metric = 'top5': .* Did you mean top1"):
        dt.train(Plain, best_metric="top5", model_dir="run")
    assert dt.train(Plain, best_metric="top1", model_dir="run").state == "finished"

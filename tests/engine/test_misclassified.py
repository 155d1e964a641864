"""A classifier's confusion matrix and its worst samples."""

import base64
import io
import subprocess
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix
from support.commands import launcher
from support.estimators import Plain, points
from support.run_folders import events
from torch import nn
from torch.utils.data import DataLoader, default_collate

import dtrain as dt
from dtrain.engine import misclassified


def assert_mistakes_reported(run, model):
    x, y = points(21, 1, torch.float64)
    output = model(x).detach()
    assert events(run, "confusion")[-1]["counts"] == confusion_matrix(y, output.argmax(1)).tolist()
    chances, rows = output.softmax(1)[range(21), y].sort()
    found = events(run, "table")[-1]["rows"]
    assert [row[1:3] for row in found] == [[str(int(y[i])), str(int(output[i].argmax()))] for i in rows[:8]]
    assert [row[3] for row in found] == pytest.approx(chances[:8].tolist(), rel=0.01)
    assert [float(row[0].split(",")[0]) for row in found] == pytest.approx(x[rows[:8], 0].tolist(), abs=1e-3)
    assert [row[4] for row in found] == rows[:8].tolist()


def test_each_validation_of_a_classifier_reports_its_mistakes(monkeypatch):
    monkeypatch.setattr(misclassified, "TABLE_SECONDS", 1e9)
    monkeypatch.setattr(misclassified, "MAX_PENDING_ELEMENTS", 20)
    run = dt.train(Plain, max_ep=14, valid_size=4)
    assert [message["s"] for message in events(run, "confusion")] == list(range(6, 85, 6))
    assert [message["s"] for message in events(run, "table")] == [*range(6, 61, 6), 84]
    assert_mistakes_reported(run, run.model)


def test_the_mistakes_are_those_of_all_ranks():
    Path("app.py").write_text("import dtrain\nfrom support.estimators import Plain\ndtrain.main(Plain)")
    subprocess.run([*launcher("torchrun", 2), "app.py", "--model_dir=run", "--max_ep=1"], check=True)
    assert_mistakes_reported("run", dt.train(Plain, model_dir="run").model)


def test_many_classes_are_cut_to_the_most_confused_and_images_are_pictures():
    x, y = torch.rand(300, 3, 8, 8), torch.arange(300) % 100
    run = dt.fit(nn.Sequential(nn.Flatten(), nn.Linear(192, 100)), (x, y), (x, y), max_ep=1)
    (confusion,), (table,) = events(run, "confusion"), events(run, "table")
    assert len(confusion["classes"]) == 20 and confusion["classes"][-1] == "(others)"
    assert [sum(row) for row in confusion["counts"]] == [3] * 19 + [243]
    assert Image.open(io.BytesIO(base64.b64decode(table["rows"][0][0]["png"]))).mode == "RGB"


@pytest.mark.parametrize("settings", [{"folds": 3, "fold": 1}, {"limit_valid": 15}, {"accumulate": 3}])
def test_a_worst_samples_index_is_that_in_the_users_data_though_passes_are_skipped(settings):
    x = torch.arange(60.0)[:, None].repeat(1, 2)

    class Numbered(dt.ClassEstimator):
        def build_data(self):
            samples = list(zip(x, torch.arange(60) % 2, strict=True))
            return dt.data.Data(samples, samples)

        def build_model(self):
            return nn.Linear(2, 2)

        def valid_step(self, batch):
            return None if batch[0][0, 0] < 6 else super().valid_step(batch)

    (table,) = events(dt.train(Numbered, max_steps=1, valid_size=4, **settings), "table")
    assert len(table["rows"]) > 3 and all(row[0] == f"{row[4]}, {row[4]}" for row in table["rows"])


def test_no_index_is_given_where_collate_may_reorder_the_samples():
    samples = list(zip(*points(20), strict=True))
    loader = DataLoader(samples, 10, collate_fn=lambda batch: default_collate(batch[::-1]))
    (table,) = events(dt.fit(nn.Linear(6, 3), loader, loader, max_steps=1), "table")
    assert "index" not in table["columns"]


def test_a_regression_reports_no_mistakes():
    data = torch.randn(20, 2), torch.randn(20, 2)
    assert not events(dt.fit(nn.Linear(2, 2), data, data, loss=nn.MSELoss(), max_ep=1), ("confusion", "table"))

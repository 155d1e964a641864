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


def test_a_regression_reports_no_mistakes():
    data = torch.randn(20, 2), torch.randn(20, 2)
    assert not events(dt.fit(nn.Linear(2, 2), data, data, loss=nn.MSELoss(), max_ep=1), ("confusion", "table"))

import csv
import json
import runpy
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from support.commands import exit_status
from support.estimators import Noisy, Plain, points
from support.repository import ROOT
from support.run_folders import weights
from torch import nn

import dtrain as dt

Tabular = runpy.run_path(ROOT / "apps/tabular.py")["TabularEstimator"]
Mnist = runpy.run_path(ROOT / "apps/mnist.py")["MnistEstimator"]


def trained(estimator, *config, **settings):
    trainer = dt.Trainer(estimator, *config, **{"max_steps": 5} | settings)
    trainer.train()
    return trainer


def test_onnx_runtime_reproduces_the_validation_accuracy_from_raw_pixels():
    trainer = trained(Mnist, max_steps=20, lr_initial=0.05, hidden=32, data_format="channels_last")
    assert exit_status(Mnist, "export", "--model_dir", trainer.run_dir) == 0
    session = onnxruntime.InferenceSession("model.onnx")
    pixels, labels = (tensor.cpu() for tensor in dt.data.Mnist().valid.tensors)
    (scores,) = session.run(["output"], {"input": pixels.float().numpy()})
    assert (scores.argmax(1) == labels.numpy()).mean() == trainer.validate()["top1"] > 0.5
    assert session.get_inputs()[0].shape == ["batch", 1, 28, 28]
    assert json.loads(session.get_modelmeta().custom_metadata_map["dtrain"])["classes"] == list("0123456789")


def test_a_tables_program_takes_and_gives_the_files_own_units():
    table = ROOT / "configs/penguins.csv"
    trainer = trained(Tabular, ROOT / "configs/tabular_regression.ini", table=table)
    extra = {"dtrain.json": ""}
    program = torch.export.load(trainer.export("mass.pt2"), extra_files=extra).module()
    row = next(csv.DictReader(trainer.predict(table).read_text().splitlines()))
    named = row | {f"{name}={value}": 1 for name, value in row.items()}
    inputs = [float(named.get(name, 0)) for name in json.loads(extra["dtrain.json"])["inputs"]]
    assert program(torch.tensor([inputs])).item() == pytest.approx(float(row["prediction"]), rel=1e-5)


def test_the_estimators_own_forward_is_exported_in_eval_mode():
    class Tempered(Noisy):
        def build_model(self):
            self.temperature = nn.Linear(3, 3)
            return super().build_model()

        def forward(self, inputs):
            return self.temperature(self.model(inputs))

    trainer = dt.Trainer(Tempered, max_ep=1)
    trainer.train()
    inputs, labels = points(21, 1)
    loss = F.cross_entropy(torch.export.load(trainer.export("m.pt2")).module()(inputs), labels)
    assert loss.item() == pytest.approx(trainer.validate()["loss"])


def test_named_inputs_and_several_outputs():
    class Pair(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs["a"] - inputs["b"]), inputs["a"].sum(1)

    class Paired(dt.Estimator):
        def build_data(self):
            return dt.data.Data(({"a": points(9)[0], "b": points(9, 1)[0]}, points(9)[1]))

        def build_model(self):
            return Pair(6, 3)

        def criterion(self, output, target):
            return F.cross_entropy(output[0], target)

    session = onnxruntime.InferenceSession(trained(Paired).export(checkpoint="latest"))
    scores, sums = session.run(None, {slot.name: np.ones((7, 6), np.float32) for slot in session.get_inputs()})
    assert scores.shape == (7, 3) and sums.tolist() == [6] * 7


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: F.dropout(self.model(x), 0.5), "differs from the model"),
        (lambda self, x: torch.stack([self.model(row) for row in x]), "free batch size"),
    ],
)
def test_a_model_that_would_come_out_wrong_leaves_no_file(forward, message):
    trainer = trained(type("Odd", (Plain,), {"forward": forward}))
    with pytest.raises(dt.Error, match=message):
        trainer.export("out/m.pt2")
    assert not list(Path("out").iterdir())


def test_an_unknown_suffix_is_refused():
    with pytest.raises(dt.ConfigError, match=r"model\.pt: end the name in \.onnx"):
        trained(Plain).export("model.pt")


def test_an_estimators_own_export_has_the_checkpoints_weights():
    class Own(Plain):
        def export(self, output):
            torch.save(self.model.state_dict(), output)

    trainer = trained(Own)
    torch.testing.assert_close(torch.load(trainer.export(checkpoint="latest"), "cpu"), weights(trainer.run_dir))


def test_an_export_has_no_secret_that_the_data_was_described_with():
    class Fetched(Plain):
        def build_data(self):
            return dt.data.Data(points(20, 0, torch.float64), about={"sources": [self.ctx.own.url]})

    path = trained(Fetched, own={"url": "https://data.example/a?token=CANARY01"}).export("model.pt2")
    assert b"data.example" in path.read_bytes() and b"CANARY01" not in path.read_bytes()


def test_an_own_export_is_kept_only_under_a_name_that_fits_its_format():
    trainer = trained(Plain)
    save_file(weights(trainer.run_dir), "m.safetensors")
    torch.save(weights(trainer.run_dir), "m.pt")
    files = [trainer.export("m.onnx"), trainer.export("m.pt2"), Path("m.safetensors"), Path("m.pt")]

    class Own(Plain):
        def export(self, output):
            shutil.copy(next(file for file in files if file.suffix == f".{output.stem}"), output)

    own = dt.Trainer(Own, model_dir=trainer.run_dir)
    for content, suffix in product(["onnx", "pt2", "safetensors", "pt"], ["onnx", "pt2", "safetensors"]):
        if content == suffix:
            own.export(f"{content}.{suffix}")
        else:
            with pytest.raises(dt.ConfigError, match=r"what Own\.export writes is not"):
                own.export(f"{content}.{suffix}")
        assert Path(f"{content}.{suffix}").exists() == (content == suffix)


@pytest.mark.parametrize("other", [True, lambda self, path: 1 / 0], ids=["value", "method"])
def test_another_use_of_the_name_export_is_left_alone(other):
    assert torch.export.load(trained(type("App", (Plain,), {"export": other})).export("model.pt2"))

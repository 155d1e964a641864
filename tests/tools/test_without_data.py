"""A trained run predicts and is exported when its training data is gone."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support.devices import on_cpu
from support.run_folders import assert_same
from torch import nn

import dtrain as dt

X = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(20) % 3


def load():
    return torch.load("training.pt")


class Own(dt.ClassEstimator):
    def build_data(self):
        return dt.data.Data(load(), load(), normalize=dt.data.Normalize(1, 2), about={"classes": ["a", "b", "c"]})

    def build_model(self):
        return nn.Linear(4, len(self.data.classes))


def trained(app, keep_data=False):
    torch.save((X, Y), "training.pt")
    result = dt.train(app, max_ep=2, batch_size=8)
    if not keep_data:
        Path("training.pt").unlink()
    return on_cpu(result.best_model), dt.Trainer(app, model_dir=result.run_dir)


def exported(trainer, **options):
    return torch.export.load(trainer.export("model.pt2", **options)).module()


def test_it_predicts_and_exports():
    model, trainer = trained(Own)
    expected = model((X - 1) / 2)
    torch.testing.assert_close(trainer.predict(X), expected)
    torch.testing.assert_close(trainer.predict((X, Y), loss=True).loss, F.cross_entropy(expected, Y, reduction="none"))
    labels = [line.split(",")[1] for line in trainer.predict(X, "out.csv").read_text().splitlines()[1:]]
    assert labels == ["abc"[index] for index in expected.argmax(1)]
    torch.testing.assert_close(exported(trainer)(X), expected)
    with pytest.raises(FileNotFoundError):
        trainer.predict("valid")


class Counted(dt.data.Data):
    pass


class Sized(Own):
    """Its model and schedule come from what build_data has left."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def build_data(self):
        self.samples = load()
        self.sizes[0] = (self.samples[0].shape[1], 5)
        self.scale = float(self.samples[0].std())
        data = Counted(self.samples)
        data.outputs = 3
        return data

    def build_model(self):
        return nn.Sequential(nn.Linear(*self.sizes[0]), nn.LazyLinear(self.data.outputs))

    def build_curve(self):
        assert self.total_steps == 2 * self.data.train.num_batch
        return torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, self.total_steps)

    def forward(self, inputs):
        return self.model(inputs / self.scale)


def test_plain_values_that_build_data_leaves_are_stored():
    model, trainer = trained(Sized)
    torch.testing.assert_close(trainer.predict(X), model(X / X.std()))
    torch.testing.assert_close(exported(trainer)(X), model(X / X.std()))


class Drifting(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs, self.labels = load()
        self.noise = 0.0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index] + self.noise, self.labels[index]


def test_state_in_the_data_is_not_missed():
    class App(dt.ClassEstimator):
        def build_data(self):
            self.samples = Drifting()
            return dt.data.Data(self.samples)

        def build_model(self):
            return nn.Linear(4, 3)

        def step(self, batch):
            self.samples.noise += 0.1
            return super().step(batch)

    model, trainer = trained(App)
    torch.testing.assert_close(trainer.predict(X), model(X))


def test_the_sources_of_a_mixture_are_not_missed(caplog):
    class App(Own):
        def build_data(self):
            return dt.data.Data(dt.data.Mix({"a": load(), "b": load()}, [1, 2]), about={"classes": list("abc")})

    model, trainer = trained(App)
    caplog.set_level(logging.WARNING, "dtrain")
    torch.testing.assert_close(exported(trainer)(X), model(X))
    assert not caplog.records


class Centred(Own):
    def __init__(self):
        super().__init__()
        self.centre = 0

    def build_data(self):
        self.centre = load()[0].mean(0)
        return super().build_data()

    def forward(self, inputs):
        return self.model(self.centred(inputs))

    def centred(self, inputs):
        return inputs - torch.as_tensor(self.centre).to(inputs)


class OwnPrediction(Own):
    centre = 0

    def build_data(self):
        self.centre = load()[0].mean(0)
        return super().build_data()

    def predict_step(self, batch):
        return self.model(batch - torch.as_tensor(self.centre).to(batch))


STATISTICS = {}


def note_statistics():
    STATISTICS["centre"] = load()[0].mean(0)


class Global(Own):
    def build_data(self):
        note_statistics()
        return super().build_data()

    def forward(self, inputs):
        return self.model(inputs - torch.as_tensor(STATISTICS.get("centre", 0)).to(inputs))


class Shared(Own):
    centres = []  # noqa: RUF012

    def build_data(self):
        self.centres[:] = [load()[0].mean(0)]
        return super().build_data()

    def forward(self, inputs):
        return self.model(inputs - torch.as_tensor(sum(self.centres)).to(inputs))


@pytest.mark.parametrize(
    ("app", "filled", "name"), [(Global, STATISTICS, "STATISTICS"), (Shared, Shared.centres, "Shared.centres")]
)
def test_a_global_that_build_data_fills_is_filled_again(app, filled, name, capsys):
    for _ in range(2):  # the second run finds it filled by the first one's prediction
        model, trainer = trained(app, keep_data=True)
        filled.clear()  # as in a new process
        torch.testing.assert_close(trainer.predict(X), model((X - 1) / 2 - X.mean(0)))
        assert f"build_data is called, since it changes {name}" in "".join(capsys.readouterr())


class Transformed(Own):
    def build_data(self):
        return dt.data.Data(load(), load(), valid_transform=torch.neg, about={"classes": list("abc")})


@pytest.mark.parametrize(
    ("app", "prepare", "reason"),
    [
        (Centred, lambda x: (x - 1) / 2 - X.mean(0), "centred uses self.centre"),
        (OwnPrediction, lambda x: (x - 1) / 2 - X.mean(0), "predict_step uses self.centre"),
        (Transformed, torch.neg, "the inputs go through the data's valid_transform"),
    ],
)
def test_what_only_build_data_can_give_is_taken_from_it(app, prepare, reason, capsys):
    model, trainer = trained(app, keep_data=True)
    torch.testing.assert_close(trainer.predict(X), model(prepare(X)))
    assert f"build_data is called, since {reason}" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("samples", "differs"),
    [((X, Y), False), ((X + 1, Y), True), ((X[:9], Y[:9]), True)],
    ids=["same", "other", "fewer"],
)
def test_it_is_said_if_build_data_derives_things_from_other_samples(samples, differs, capsys):
    _, trainer = trained(Centred)
    torch.save(samples, "training.pt")
    trainer.predict(X)
    assert ("other training samples" in "".join(capsys.readouterr())) == differs


def test_inputs_can_bring_their_own_transform(capsys):
    model, trainer = trained(Transformed)
    torch.testing.assert_close(trainer.predict(dt.data.Data(test=X, valid_transform=torch.neg)), model(-X))
    torch.testing.assert_close(exported(trainer)(X), model(X))
    assert "valid_transform is not part of the file" in "".join(capsys.readouterr())


class Tokens(dt.ClassEstimator):
    """Its embedding and its last layer are tied, and it has a second module."""

    def build_data(self):
        return dt.data.Data((load()[1][:, None].repeat(1, 6), Y))

    def build_model(self):
        model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3, bias=False))
        model[1].weight = model[0].weight
        self.head = nn.Linear(3, 3)
        return model

    def forward(self, inputs):
        return self.head(self.model(inputs).mean(1))


def test_an_example_gives_the_export_its_shape():
    _, trainer = trained(Tokens)
    tokens = torch.arange(27).reshape(3, 9) % 3
    torch.testing.assert_close(exported(trainer)(tokens[:, :6]), trainer.predict(tokens[:, :6]))
    torch.testing.assert_close(exported(trainer, example=np.zeros((1, 9), np.int64))(tokens), trainer.predict(tokens))


@pytest.mark.parametrize(
    ("output", "example", "cause"),
    [
        ("model.pt2", torch.ones(2, 5), r"does not take the input .* of shape \[batch, 5\]"),
        ("model.pt2", [1.0, 2.0], "example must be a batch"),
        ("model.safetensors", X, "example does not apply"),
    ],
)
def test_a_wrong_example_is_refused(output, example, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        trained(Own)[1].export(output, example=example)
    assert not Path(output).exists()


def test_safetensors_holds_tied_weights_once_and_every_module():
    model, trainer = trained(Tokens)
    trainer.export("model.safetensors")
    path = trainer.export("model.safetensors")
    weights = safetensors.torch.load_file(path)
    assert weights.keys() == {"0.weight", "head.weight", "head.bias"}
    again = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3, bias=False))
    again[1].weight = again[0].weight
    again.head = nn.Linear(3, 3)
    safetensors.torch.load_model(again, path)
    head = {f"head.{name}": value for name, value in trainer.estimator.head.state_dict().items()}
    assert_same(again.state_dict(), model.state_dict() | head)


def test_safetensors_has_the_datas_description_and_can_start_a_run():
    model, trainer = trained(Own, keep_data=True)
    with safetensors.safe_open(trainer.export("model.safetensors"), "pt") as file:
        assert json.loads(file.metadata()["dtrain"]) == {"classes": ["a", "b", "c"], "mean": 1, "std": 2}
    torch.testing.assert_close(dt.Trainer(Own, init_from="model.safetensors").predict(X), model((X - 1) / 2))

"""A hook adds to a step's metrics, and an estimator is told what it is built for."""

import pytest
import torch
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick

X = torch.linspace(-1, 1, 46).view(23, 2)
DATA = X, (X[:, 0] > 0).long()


class Recorder(dt.Hook):
    def __init__(self, name="mean"):
        self.name = name

    def post_step(self, trainer):
        trainer.record({self.name: trainer.batch[0].abs().mean()})
        if trainer.phase == "valid":
            trainer.record({"letters": len(trainer.valid_set)})


def test_a_recorded_value_is_a_mean_over_the_samples():
    data = dt.data.Data(DATA, {"a": DATA, "bb": DATA}, batch_size=5)
    (row,) = dt.fit(nn.Linear(2, 2), data, hooks=[Recorder()], max_ep=1).history
    assert [row["train"]["mean"], row["valid"]["bb/mean"]] == pytest.approx([X.abs().mean().item()] * 2)
    assert (row["valid"]["a/letters"], row["valid"]["bb/letters"]) == (1, 2)


def test_recording_is_refused_for_the_loss_and_outside_post_step():
    class Early(dt.Hook):
        def pre_step(self, trainer):
            trainer.record({"x": 1})

    for hook, cause in ((Recorder("loss"), "'loss' is taken"), (Early(), "call it in a hook's post_step")):
        with pytest.raises(dt.ConfigError, match=cause):
            dt.fit(nn.Linear(2, 2), DATA, hooks=[hook])


def test_an_estimator_knows_its_purpose_and_may_predict_whole_batches():
    purposes = []

    class App(dt.ClassEstimator):
        def build_data(self):
            return dt.data.Data(DATA, DATA, DATA)

        def build_model(self):
            purposes.append(self.purpose)
            return nn.Linear(2, 2)

        def predict_step(self, batch):
            return batch[1] + self.cluster.size

    trainer = dt.Trainer(App, max_ep=1)
    trainer.train(), trainer.validate(), trainer.test(), trainer.export("model.safetensors")
    assert trainer.predict("test").equal(DATA[1] + 1)
    assert purposes == ["train", "validate", "test", "export", "predict"]

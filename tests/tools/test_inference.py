"""Predictions as tensors, for batches of any form."""

import csv
import math

import pytest
import torch
import torch.nn.functional as F
from support.devices import on_cpu
from support.estimators import Noisy, Plain
from support.three_splits import TEST, TRAIN, App, predicted
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import dtrain as dt


def test_the_training_split_is_predicted_whole_whatever_its_sampler():
    class Sampled(Noisy):
        def build_data(self):
            return dt.data.Data(DataLoader(TensorDataset(*TRAIN), 8, sampler=WeightedRandomSampler([1.0] * 53, 20)))

    trainer = dt.Trainer(Sampled, max_ep=1)
    torch.testing.assert_close(on_cpu(trainer.train().model)(TRAIN[0]), trainer.predict("train"))


def test_a_test_split_with_placeholders_for_labels_is_still_predicted():
    class Unlabelled(Noisy):
        def build_data(self):
            return dt.data.Data(TRAIN, test=(TEST[0][:3], torch.tensor([-1, 1, 900])))

    trainer = dt.Trainer(Unlabelled, max_ep=1)
    trainer.train()
    with trainer.predict().open() as file:
        assert [math.isnan(float(row["loss"])) for row in csv.DictReader(file)] == [True, False, True]


def test_predict_takes_the_dict_batches_of_a_hugging_face_model():
    from transformers import BertConfig, BertForSequenceClassification

    def texts(count):
        return [{"input_ids": torch.arange(1, 3 + n % 5), "labels": torch.tensor(n % 2)} for n in range(count)]

    def padded(samples):
        batch = {key: [sample[key] for sample in samples] for key in samples[0]}
        ids = nn.utils.rnn.pad_sequence(batch.pop("input_ids"), batch_first=True)
        return {"input_ids": ids, "attention_mask": ids > 0, **{key: torch.stack(v) for key, v in batch.items()}}

    class Sentiment(dt.Estimator):
        def build_data(self):
            return dt.data.Data(texts(16), texts(7), collate=padded)

        def build_model(self):
            sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
            return BertForSequenceClassification(BertConfig(vocab_size=9, **sizes))

        def step(self, batch):
            result = self.model(**batch)
            return dt.Step(result.loss, output=result.logits, target=batch["labels"])

    trainer = dt.Trainer(Sentiment, batch_size=4, max_ep=1, device="cpu")
    model = trainer.train().best_model
    expected = [model(**padded([text])) for text in texts(7)]
    found = trainer.predict("valid", loss=True)
    torch.testing.assert_close(found.output, torch.cat([one.logits for one in expected]))
    torch.testing.assert_close(found.loss, torch.stack([one.loss for one in expected]))
    torch.testing.assert_close(trainer.predict([{"input_ids": text["input_ids"]} for text in texts(7)]), found.output)


def test_dicts_without_labels_go_through_the_estimators_own_unpack():
    class Named(Noisy):
        def build_data(self):
            return dt.data.Data(dict(zip("xy", TRAIN, strict=True)))

        def unpack(self, batch):
            return batch.pop("x"), batch.pop("y")

        def step(self, batch):
            return super().step(dict(batch))

    trainer = dt.Trainer(Named, max_ep=1)
    torch.testing.assert_close(on_cpu(trainer.train().model)(TEST[0]), trainer.predict({"x": TEST[0]}))
    with pytest.raises(dt.ConfigError, match=r"no 'x', which Named\.unpack reads"):
        trainer.predict({"y": TEST[1]})


def test_several_outputs_keep_their_names():
    class Two(Plain):
        def forward(self, inputs):
            return {"scores": self.model(inputs), "sum": inputs.sum(1)}

        def step(self, batch):
            return F.cross_entropy(self.forward(batch[0])["scores"], batch[1])

    trainer, x = dt.Trainer(Two, max_ep=1), TEST[0].double()
    model = trainer.train().best_model
    torch.testing.assert_close(trainer.predict(x), {"scores": on_cpu(model)(x), "sum": x.sum(1)})


class NextValue(dt.Estimator):
    """Its input and its target come in one tensor."""

    rows = torch.randn(20, 6, 1, generator=torch.Generator().manual_seed(0))

    def build_data(self):
        return dt.data.Data(self.rows, test=self.rows[:7])

    def build_model(self):
        return nn.Linear(1, 1)

    def build_criterion(self):
        return nn.MSELoss()

    def unpack(self, batch):
        return batch[:, :-1], batch[:, 1:]


def test_a_split_of_single_tensors_goes_through_unpack_and_what_predict_is_given_is_the_input():
    model = (trainer := dt.Trainer(NextValue, max_ep=1, valid_size=3)).train().model
    inputs, targets = NextValue.rows[:7, :-1], NextValue.rows[:7, 1:]
    found = trainer.predict("test", loss=True)
    output = on_cpu(model)(inputs)
    torch.testing.assert_close(tuple(found), (output, targets, (output - targets).square().mean((1, 2))))
    torch.testing.assert_close(trainer.predict(NextValue.rows[:7], loss=True), found)
    for given in (inputs, list(inputs), TensorDataset(inputs)):
        torch.testing.assert_close(trainer.predict(given), found.output)
    unlabelled = type("Unlabelled", (NextValue,), {"build_data": lambda _: dt.data.Data(NextValue.rows, test=inputs)})
    torch.testing.assert_close(dt.Trainer(unlabelled, model_dir=trainer.run_dir).predict("test"), found.output)
    torch.testing.assert_close(torch.export.load(trainer.export("model.pt2")).module()(inputs), found.output)


def test_a_normalize_that_covers_the_target_too_cannot_be_exported():
    class Scaled(NextValue):
        def build_data(self):
            return dt.data.Data(self.rows, normalize=dt.data.Normalize([0] * 6, [1] * 6))

    with pytest.raises(dt.ConfigError, match="has 6 means, and the model's input has 5"):
        dt.Trainer(Scaled, model_dir=dt.train(Scaled, max_ep=1).run_dir).export("model.pt2")


def test_a_csv_leaves_out_targets_without_rows_and_has_no_cell_without_a_name():
    run = dt.train(App, max_steps=1).run_dir
    flat = type("Flat", (App,), {"unpack": lambda _, batch: (batch[0], batch[1].repeat(2))})
    assert dt.Trainer(flat, model_dir=run).predict().read_text().startswith("index,label,")
    with pytest.raises(dt.ConfigError, match="gives prediction_2_0 for some samples only"):
        predicted(lambda x: x[:, : 2 if len(x) == 16 else 3, None], 16).predict()


def test_a_model_of_two_inputs_is_told_to_have_a_forward():
    with pytest.raises(dt.ConfigError, match=r"cannot be called with one input.*'input2'.*a forward"):
        dt.fit(nn.Bilinear(6, 6, 3), TRAIN)


@pytest.mark.parametrize(
    ("samples", "form"),
    [(torch.zeros(3, 6).double(), "float64 [6]"), (torch.zeros(3, 4), "float32 [4]"), (torch.zeros(6), "float32 []")],
)
def test_an_error_in_predicting_says_how_the_input_differs_from_the_data(samples, form):
    trainer = dt.Trainer(Noisy, max_ep=1)
    trainer.train()
    with pytest.raises((RuntimeError, ValueError)) as raised:
        trainer.predict(samples)
    assert f"the input has {form}, and one of the train split has float32 [6], int64 []" in raised.value.__notes__[0]

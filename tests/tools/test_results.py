"""Scoring the test split, the best model, and predictions as tensors."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler
from toys import Noisy, Plain, assert_same, by_hand, exit_status, hooked, jitter, points, weights

import dtrain as dt

TRAIN, VALID, TEST = points(53), points(21, 1), points(33, 2)


class App(Noisy):
    def build_data(self):
        return dt.data.Data(TRAIN, VALID, TEST, augment=jitter, normalize=dt.data.Normalize([1.0] * 6, [2.0] * 6))


@torch.no_grad()
def outputs(model, x):
    return model((x - 1) / 2)


@pytest.fixture
def trained():
    """Its best checkpoint is not its last."""
    trainer = dt.Trainer(hooked(App, by_hand(12, "lr 30")), model_dir="run", best_metric="loss")
    result = trainer.train()
    assert result.best != result.valid
    return trainer, result


def test_the_best_model_is_a_copy_with_the_best_weights(trained):
    _, result = trained
    assert_same(result.best_model.state_dict(), weights(result, "best"))
    assert_same(result.model.state_dict(), weights(result, "latest"))
    assert not result.best_model.training and result.best_model is result.best_model
    unvalidated = dt.fit(nn.Linear(6, 3), TRAIN, max_ep=1)
    assert_same(unvalidated.best_model.state_dict(), unvalidated.model.state_dict())


def test_the_test_split_is_scored_with_the_best_checkpoint(trained, capsys):
    trainer, result = trained
    expected = F.cross_entropy(output := outputs(result.best_model, TEST[0]), TEST[1]).item()
    top1 = (output.argmax(1) == TEST[1]).float().mean().item()
    assert trainer.test() == pytest.approx({"loss": expected, "top1": top1})
    assert trainer.test("latest")["loss"] != pytest.approx(expected)
    assert exit_status(App, "test", "--model_dir", "run") == 0
    assert f"test loss {expected:.4f}" in capsys.readouterr().out.splitlines()[-1]
    with pytest.raises(dt.ConfigError, match="no test split"):
        dt.Trainer(Noisy, model_dir=dt.train(Noisy, max_ep=1).run_dir).test()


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


class Rows(Dataset):
    def __len__(self):
        return 33

    def __getitem__(self, index):
        return TEST[0][index], int(TEST[1][index])


def test_predict_takes_samples_in_any_form_and_any_split(trained):
    trainer, result = trained
    Path("test").mkdir()  # as a project's own tests may have
    forms = [TEST[0], TEST[0].double().numpy(), TEST, Rows(), DataLoader(Rows(), 4, shuffle=True), "test"]
    for given, x in [*((form, TEST[0]) for form in forms), ("valid", VALID[0]), ("train", TRAIN[0])]:
        torch.testing.assert_close(trainer.predict(given), outputs(result.best_model, x))
    for count in (1, 2, 3):
        torch.testing.assert_close(trainer.predict(list(TEST[0][:count])), outputs(result.best_model, TEST[0][:count]))
    found = trainer.predict("train", loss=True)
    torch.testing.assert_close(found.loss, F.cross_entropy(found.output, TRAIN[1], reduction="none"))
    assert found.target.equal(TRAIN[1])
    with pytest.raises(dt.ConfigError, match="no targets"):
        trainer.predict(TEST[0], loss=True)
    with pytest.raises(dt.ConfigError, match="no vaild split"):
        trainer.predict("vaild")


def test_the_training_split_is_predicted_whole_whatever_its_sampler():
    class Sampled(Noisy):
        def build_data(self):
            return dt.data.Data(DataLoader(TensorDataset(*TRAIN), 8, sampler=WeightedRandomSampler([1.0] * 53, 20)))

    trainer = dt.Trainer(Sampled, max_ep=1)
    torch.testing.assert_close(trainer.train().model(TRAIN[0]), trainer.predict("train"))


def test_a_splits_csv_has_each_samples_loss(trained):
    trainer, _ = trained
    assert exit_status(App, "predict", "--model_dir=run", "--input=valid") == 0
    with Path("predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["target"]) for row in rows] == VALID[1].tolist()
    assert [float(row["loss"]) for row in rows] == pytest.approx(trainer.predict("valid", loss=True).loss.tolist())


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
    torch.testing.assert_close(trainer.train().model(TEST[0]), trainer.predict({"x": TEST[0]}))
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
    torch.testing.assert_close(trainer.predict(x), {"scores": model(x), "sum": x.sum(1)})


def test_build_metrics_may_list_functions_as_fit_does():
    def largest(output, target):
        return output.max()

    def scored(metrics):
        return dt.train(type("App", (Plain,), {"build_metrics": lambda _: metrics}), max_ep=1).valid

    assert scored(["top1", largest]) == scored({"top1": "top1", "largest": largest})
    with pytest.raises(dt.ConfigError, match="Two of the metrics have one name"):
        scored([lambda output, _: output.min(), lambda output, _: output.max()])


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
    torch.testing.assert_close(tuple(found), (model(inputs), targets, (model(inputs) - targets).square().mean((1, 2))))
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


def predicted(forward, size):
    run = dt.train(App, max_steps=1).run_dir
    return dt.Trainer(type("Own", (App,), {"forward": lambda _, x: forward(x * 2 + 1)}), model_dir=run, valid_size=size)


@pytest.mark.parametrize("size", [2, 3, 11, 64])
def test_outputs_are_joined_in_the_form_that_they_have(size):
    def forward(x):
        found = [{"boxes": row[row > 0]} for row in x]
        return {"pair": (x, -x), "names": [f"{row[0]:.2f}" for row in x], "found": found, "flat": x[x > 0], "no": None}

    own, whole = predicted(forward, size).predict("test"), forward(TEST[0])
    assert own.pop("names") == whole.pop("names")
    torch.testing.assert_close(own, whole)


@pytest.mark.parametrize("size", [1, 2, 4, 5, 12])
def test_no_size_of_batch_is_mistaken_for_a_dimension_of_the_output(size):
    def forward(x):
        states = x[:, :2].T[..., None], x[:, :4].T
        return {"states": states, "with aux": (x, x.new_ones(())), "nodes": x.repeat(1, 2).view(-1, 4)}

    own, whole = predicted(forward, size).predict(TEST[0][:12]), forward(TEST[0][:12])
    whole["with aux"] = TEST[0][:12], torch.ones(-(-12 // size))
    torch.testing.assert_close(own, whole)


def test_nothing_that_cannot_be_joined_is_dropped():
    def forward(x):
        return torch.distributions.Normal(x, 1), [max(0, v) for v in x[:, 0].tolist()], x.T[: len(x) + 1], np.array(1.0)

    normals, mixed, padded, ones = predicted(forward, 5).predict(x := TEST[0][:7])
    torch.testing.assert_close(torch.cat([normal.mean for normal in normals]), x)
    torch.testing.assert_close(padded, [*x[:5], *x[5:, :3]])
    assert (mixed, ones.tolist()) == (pytest.approx(x[:, 0].relu().tolist(), abs=1e-6), [1, 1])


def test_a_csv_leaves_out_targets_without_rows_and_has_no_cell_without_a_name():
    run = dt.train(App, max_steps=1).run_dir
    flat = type("Flat", (App,), {"unpack": lambda _, batch: (batch[0], batch[1].repeat(2))})
    assert dt.Trainer(flat, model_dir=run).predict().read_text().startswith("index,label,")
    with pytest.raises(dt.ConfigError, match="gives prediction_2_0 for some samples only"):
        predicted(lambda x: x[:, : 2 if len(x) == 16 else 3, None], 16).predict()


def test_a_model_of_two_inputs_is_told_to_have_a_forward():
    with pytest.raises(dt.ConfigError, match=r"cannot be called with one input.*'input2'.*a forward"):
        dt.fit(nn.Bilinear(6, 6, 3), TRAIN)

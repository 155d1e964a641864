"""Subclasses of a model, padding on the left, studies and two ranks."""

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from support import tiny_transformers as tiny
from support.run_folders import assert_same
from torch.utils.data import DataLoader

import dtrain as dt
from dtrain.studies.versions import digest_app_code


class ClassWeights(tf.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids, attention_mask).logits
        return {"loss": F.cross_entropy(logits, labels, torch.tensor([1.0, 5.0, 2.0])), "logits": logits}


class Keywords(tf.BertForSequenceClassification):
    def forward(self, input_ids, **kwargs):
        scale = kwargs.pop("scale", 1)
        outputs = super().forward(input_ids, **kwargs)
        return {"loss": outputs.loss * scale, "logits": outputs.logits}


def subclassed(cls):
    torch.manual_seed(0)
    return cls(tiny.model("classifier").config)


def padding(kind):
    return lambda rows: tiny.collated(kind, rows)


def on_the_left(kind):
    collator = tiny.collator(kind)
    collator.tokenizer.padding_side = "left"
    return collator


CASES = {
    "class weights": ("classifier", lambda: subclassed(ClassWeights), tiny.collator),
    "mask in kwargs": ("classifier", lambda: subclassed(Keywords), tiny.collator),
    "own entry in kwargs": (
        "classifier",
        lambda: subclassed(Keywords),
        lambda kind: lambda rows: {**tiny.collated(kind, rows), "scale": torch.tensor(3.0)},
    ),
    "left": ("causal", lambda: tiny.model("causal"), on_the_left),
    "left by a function": ("causal", lambda: tiny.model("causal"), lambda kind: on_the_left(kind).__call__),
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_a_plain_loop_does(case):
    kind, make_model, make_collate = CASES[case]
    rows = [{name: value for name, value in row.items() if name != "source"} for row in tiny.samples(kind)]
    collate = make_collate(kind)
    plain, ours = make_model(), make_model()
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for batch in DataLoader(rows, 8, collate_fn=collate):
        optimizer.zero_grad()
        plain(**batch)["loss"].backward()
        optimizer.step()
    optimizer = torch.optim.SGD(ours.parameters(), 0.5)
    dt.fit(ours, DataLoader(rows, 8), collate=collate, optimizer=optimizer, clip_norm=None, max_ep=1)
    assert_same(ours.state_dict(), plain.state_dict(), 1e-6)


def test_a_study_sees_a_change_in_the_model_or_the_collator_and_none_in_training():
    def app(model, collate):
        return dt.from_transformers(model, tiny.samples("classifier"), collate=collate)

    def version(estimator):
        digests = digest_app_code(estimator)
        assert not digests.unknown
        return digests.digests

    estimator = app(tiny.model("classifier"), tiny.collator("classifier"))
    before = version(estimator)
    dt.train(estimator, max_ep=1)
    assert before == version(estimator) == version(app(tiny.model("classifier"), tiny.collator("classifier")))
    assert before != version(app(tiny.model("classifier", dropout=0.1), tiny.collator("classifier")))
    longer = tf.DataCollatorWithPadding(tiny.tokenizer(), pad_to_multiple_of=8)
    assert before != version(app(tiny.model("classifier"), longer))
    own = version(app(subclassed(Keywords), padding("classifier")))
    assert "Keywords.forward" in own
    assert own != version(app(subclassed(Keywords), lambda rows: tiny.collated("classifier", rows[::-1])))


@pytest.mark.slow
def test_two_ranks_equal_one():
    def fit(**settings):
        rows = tiny.samples("causal", 19)
        options = {"collate": tiny.collator("causal"), "optim": "SGD", "lr_initial": 0.1, "max_ep": 2}
        return dt.fit(tiny.model("causal"), rows, rows, **options, **settings)

    one, two = fit(), fit(nproc=2)
    assert_same(two.model.state_dict(), one.model.state_dict(), 1e-5)
    assert two.valid == pytest.approx(one.valid, rel=1e-5)

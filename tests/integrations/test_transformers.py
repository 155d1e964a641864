"""Hugging Face models train as under their own Trainer, resume exactly, and are exported and predicted with."""

import csv
import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import peft
import pytest
import safetensors.torch
import torch
import transformers as tf
from support import tiny_transformers as tiny
from support.run_folders import assert_same
from torch.utils.data import DataLoader

import dtrain as dt


class Losses(dt.Hook):
    def __init__(self):
        self.seen = []

    def post_step(self, trainer):
        self.seen.append(trainer.metrics["loss"])


def with_trainer(model, kind, accumulate=1):
    arguments = tf.TrainingArguments(
        "hf",
        per_device_train_batch_size=8 // accumulate,
        gradient_accumulation_steps=accumulate,
        learning_rate=0.01,
        weight_decay=0.1 if kind != "t5" else 0,
        num_train_epochs=3,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = tf.Trainer(model, arguments, tiny.collator(kind), tiny.samples(kind))
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", ["classifier", "causal", "t5"])
def test_the_loss_curve_is_the_trainers(kind, accumulate):
    """The Trainer weighs accumulated batches rightly only for the causal model. For the others it takes whole ones."""
    theirs, ours, losses = tiny.model(kind), tiny.model(kind), Losses()
    if kind == "causal":
        theirs.loss_type = "ForCausalLM"  # or the Trainer would count GPT-2's first label too, which has no loss
    expected = with_trainer(theirs, kind, accumulate if kind == "causal" else 1)
    in_order = DataLoader(tiny.samples(kind), 8)
    settings = {"lr_initial": 0.01, "weight_decay": 0.1 if kind != "t5" else 0, "max_ep": 3, "accumulate": accumulate}
    dt.fit(ours, in_order, collate=tiny.collator(kind), hooks=[losses], **settings)
    assert len(expected) == 9
    assert losses.seen == pytest.approx(expected, rel=1e-4)


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True))


def with_soft_prompt(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [*((kind, None) for kind in tiny.MODELS), ("causal", with_lora), ("causal", with_soft_prompt)],
)
def test_passes_and_validation_are_weighted_as_the_whole_batch_is(kind, wrap):
    """The reference is the model's own loss on all samples at once. Padding counts for answers, so theirs are even."""
    rows = [row for row in tiny.samples(kind, 60) if kind != "answers" or len(row["input_ids"]) == 6][:12]
    plain, ours = ((wrap or (lambda model: model))(tiny.model(kind)) for _ in range(2))
    plain(**tiny.collated(kind, rows)).loss.backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    settings = {"batch_size": 12, "valid_size": 5, "accumulate": 3, "clip_norm": None, "max_ep": 1}
    result = dt.fit(ours, rows, rows, optimizer=torch.optim.SGD(ours.parameters(), 0.1), **settings)
    assert_same(ours.state_dict(), plain.state_dict(), 1e-5)
    assert result.valid["loss"] == pytest.approx(plain.eval()(**tiny.collated(kind, rows)).loss.item(), rel=1e-5)
    assert ("top1" in result.valid) == (kind in ("classifier", "tagger"))


def test_metrics_are_taken_at_the_labels_places():
    rows = tiny.samples("causal")
    result = dt.fit(tiny.model("causal"), rows, rows, metrics=["perplexity"], max_ep=1)
    assert result.valid["perplexity"] == pytest.approx(torch.tensor(result.valid["loss"]).exp().item(), rel=1e-4)


def test_a_list_of_two_samples_is_not_taken_for_columns():
    rows = [{"input_ids": torch.tensor([1, 2, 3]), "labels": torch.tensor([1, 2, 3])}] * 2
    assert dt.fit(tiny.model("causal"), rows, batch_size=1, max_ep=1).step == 2


def test_a_batch_with_no_label_adds_nothing():
    rows = [{"input_ids": [1, 2, 3], "labels": [-100] * 3}] * 4
    assert_same(dt.fit(tiny.model("masked"), rows, max_ep=2).model.state_dict(), tiny.model("masked").state_dict())


@pytest.mark.parametrize(("by_length", "widths"), [(True, {3, 33}), (False, {33})])
def test_uneven_samples_are_cut_into_passes_unasked(by_length, widths):
    rows = [{"input_ids": [1] * size, "label": 0} for size in (3, 33) * 4]
    seen = []
    model = tiny.model("classifier")
    model.bert.embeddings.word_embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    dt.fit(model, rows, group_by_length=by_length, max_ep=2)
    assert set(seen[-2:]) == widths


def test_a_collator_that_does_more_than_pad_keeps_its_batches_whole():
    def collate(rows):
        batch = tiny.collated("causal", rows)
        return {**batch, "labels": batch["input_ids"]}  # the padding is learnt too

    rows = tiny.samples("causal")
    unasked, whole = (
        dt.fit(tiny.model("causal"), rows, collate=collate, max_ep=1, **settings)
        for settings in ({}, {"group_by_length": False})
    )
    assert_same(unasked, whole)


def masking_collator():
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = "a"
    return tf.DataCollatorForLanguageModeling(tokenizer)


def test_random_masks_do_not_depend_on_the_passes():
    rows = [{"input_ids": row["input_ids"]} for row in tiny.samples("masked")]
    divided, whole = (
        dt.fit(
            tiny.model("masked"), rows, collate=masking_collator(), optim="SGD", lr_initial=0.1, max_ep=1, **settings
        )
        for settings in ({"accumulate": 2}, {"group_by_length": False})
    )
    assert_same(divided, whole, 1e-6)
    assert not torch.equal(whole.model.cls.predictions.bias, tiny.model("masked").cls.predictions.bias)


def test_every_form_of_the_data_gives_the_same_weights():
    texts = [f"{'ab' * (index % 7)}c{index}" for index in range(16)]
    labels = [index % 3 for index in range(16)]
    tokenizer = tiny.tokenizer()
    columns = tokenizer(texts)
    columns["labels"] = labels
    hub_set = datasets.Dataset.from_dict({"text": texts, "label": labels}).map(lambda row: tokenizer(row["text"]))

    def own_collate(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        batch.update(labels=torch.tensor([row["class"] for row in rows]), ids=[row["text"] for row in rows])
        return batch

    raw = [{"text": text, "class": label} for text, label in zip(texts, labels, strict=True)]
    padding = tf.DataCollatorWithPadding(tokenizer)
    loader = DataLoader(raw, 8, shuffle=True, collate_fn=own_collate)
    forms = [
        (hub_set, padding),
        (hub_set.with_format("torch"), None),
        (columns, None),
        (pd.DataFrame(raw), own_collate),
        (raw, own_collate),
        (loader, None),
    ]
    first, *others = (dt.fit(tiny.model("classifier"), rows, collate=collate, max_ep=1) for rows, collate in forms)
    for other in others:
        assert_same(first, other, 1e-6)


@pytest.mark.parametrize("kind", ["classifier", "causal", "t5", "masked", "lora"])
def test_a_resume_in_mid_epoch_is_exact(kind):
    def fit(**settings):
        model = with_lora(tiny.model("causal", 0.1)) if kind == "lora" else tiny.model(kind, 0.1)
        rows, collate = tiny.samples(kind), tiny.collator(kind)
        if kind == "masked":
            rows = [{"input_ids": row["input_ids"]} for row in rows]
            collate = masking_collator()
        return dt.fit(model, rows, rows[:6], collate=collate, lr_initial=0.01, max_ep=2, **settings)

    stopping = {"model_dir": "broken", "schedule": [["4 steps", "stop"]]}
    assert fit(**stopping).step == 4
    assert_same(fit(**stopping), fit())


def trained(kind, model=None, **settings):
    """A run, and a trainer of it that has no data."""
    rows = tiny.samples(kind)
    result = dt.fit(model or tiny.model(kind), rows, lr_initial=0.03, max_ep=2)
    fresh = with_lora(tiny.model(kind)) if model else tiny.model(kind)
    app = dt.from_transformers(fresh, tokenizer=tiny.tokenizer())
    return result, dt.Trainer(app, model_dir=result.run_dir, **settings)


@pytest.mark.parametrize("kind", ["classifier", "causal", "t5"])
def test_from_pretrained_reads_the_export(kind):
    result, trainer = trained(kind)
    folder = trainer.export("exported")
    assert_same(type(result.model).from_pretrained(folder).state_dict(), result.model.state_dict())
    assert tf.AutoTokenizer.from_pretrained(folder)("hi").input_ids == tiny.tokenizer()("hi").input_ids
    safetensors.torch.load_model(again := tiny.model(kind), trainer.export("weights.safetensors"))
    assert_same(again.state_dict(), result.model.state_dict())


def test_a_peft_model_is_exported_as_its_adapter():
    result, trainer = trained("causal", with_lora(tiny.model("causal")))
    loaded = peft.PeftModel.from_pretrained(tiny.model("causal"), trainer.export("adapter"))
    assert_same(loaded.state_dict(), result.model.state_dict())


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def generated_alone(model, tokens):
    output = model.generate(torch.tensor([tokens]), max_new_tokens=5, pad_token_id=tiny.PAD)[0]
    start = 0 if model.config.is_encoder_decoder else len(tokens)
    return tiny.tokenizer().decode(output[start:], skip_special_tokens=True)


PROMPTS = ["$", "#%&, (", '%%" )*+$#%&(']


@pytest.mark.parametrize("kind", ["causal", "t5"])
def test_generated_text_goes_to_a_file_as_each_prompt_alone_gives_it(kind):
    result, trainer = trained(kind, max_new_tokens=5)
    expected = [generated_alone(result.model, tiny.tokenizer()(prompt).input_ids) for prompt in PROMPTS]
    assert any(expected)
    assert trainer.predict(PROMPTS) == expected
    Path("prompts.txt").write_text("\ufeff" + "\r\n".join(PROMPTS) + "\r\n\r\n", "utf-8", newline="")
    frame = pd.DataFrame({"id": [7, 8, 9], "prompt": PROMPTS})
    frame.to_csv("prompts.csv", index=False)
    for source in (PROMPTS, "prompts.txt", "prompts.csv", frame):
        rows = rows_of(trainer.predict(source, "out.csv"))
        assert [row["prediction"].lstrip("'") for row in rows] == [text.lstrip("'") for text in expected]
    assert [row["id"] for row in rows] == ["7", "8", "9"]


def test_a_prompt_ends_where_its_labels_begin():
    result, trainer = trained("causal", max_new_tokens=5)
    rows = [
        {"input_ids": [3, 4, 5, 6], "labels": [-100, -100, 5, 6]},
        {"input_ids": [7, 8, 9], "labels": [-100, 8, 9]},
    ]
    assert trainer.predict(rows) == [generated_alone(result.model, tokens) for tokens in ([3, 4], [7, 8, 9])]


def test_a_classifier_predicts_its_labels_by_name():
    result, trainer = trained("classifier")
    logits = result.model(**tiny.tokenizer()(PROMPTS, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(trainer.predict(PROMPTS), logits)
    labels = [row["label"] for row in rows_of(trainer.predict(PROMPTS, "out.csv"))]
    assert labels == ["abc"[index] for index in logits.argmax(1)]


def test_the_estimator_starts_each_run_from_the_same_weights():
    model, rows = tiny.model("classifier"), tiny.samples("classifier")
    study = dt.sweep(dt.from_transformers(model, rows, rows), {"lr_initial": [0.01, 0.02]}, jobs=1, max_ep=1)
    assert_same(model.state_dict(), tiny.model("classifier").state_dict())
    alone = dt.fit(model, rows, rows, lr_initial=0.02, max_ep=1)
    assert_same(next(row["run_dir"] for row in study.table if row["lr_initial"] == 0.02), alone)


def test_with_a_loss_it_is_a_model_like_any_other():
    tokens, labels = torch.ones(8, 3, dtype=torch.long), torch.zeros(8, dtype=torch.long)
    loss = lambda output, target: torch.nn.functional.cross_entropy(output.logits, target)  # noqa: E731
    assert dt.fit(tiny.model("classifier"), (tokens, labels), loss=loss, max_ep=1).state == "finished"


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"input_ids": [1, 2], "target": 1}], {}, "needs labels for its loss"),
        ([{"text": "hi", "label": 1}], {}, "Put them through its tokenizer"),
        (["hi"], {}, "Texts need a tokenizer"),
        ([([1, 2], 1)], {}, "takes dicts with input_ids and labels"),
        ([{"input_ids": [1, 2], "label": "spam"}], {}, "'spam', where the model takes numbers"),
        ([{"input_ids": [1, 2], "labels": [0.0, 1.0, 1.0]}], {}, "problem_type="),
        ([{"input_ids": [1, 2], "label": 1}], {"label_smoothing": 0.1}, "label_smoothing does not apply"),
    ],
)
def test_what_could_not_be_learnt_is_refused(rows, options, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.fit(tiny.model("classifier"), rows * 4, max_ep=1, **options)


def test_a_model_without_a_head_is_refused():
    with pytest.raises(dt.ConfigError, match="BertModel has no head"):
        dt.fit(tiny.model("classifier").bert, tiny.samples("classifier"))


def test_another_model_imports_no_integration():
    program = (
        "import sys, torch, dtrain as dt; dt.fit(torch.nn.Linear(1, 2), (torch.ones(4, 1), torch.ones(4).long()));"
        "assert not {'transformers', 'peft', 'dtrain.integrations.transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

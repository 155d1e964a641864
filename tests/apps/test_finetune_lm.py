"""On a tiny GPT-2 that needs no network, and once on a real one."""

import json
import math
from pathlib import Path

import pytest
import torch
from support.hooks import Once, hooked, stop_at
from support.repository import ROOT, app
from support.run_folders import assert_same, events

import dtrain as dt

pytest.importorskip("transformers")
pytest.importorskip("peft")
from support.tiny_lm import save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("error:fan_in_fan_out")

CONFIG, REMINDERS = ROOT / "configs/finetune_lm.ini", ROOT / "configs/reminders.jsonl"
PAIRS = [json.loads(line) for line in REMINDERS.read_text().splitlines()]


@pytest.fixture(autouse=True)
def tiny_model():
    save_tiny_model("tiny")
    Path("valid.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS[:5]))


def trainer(*hooks, **settings):
    usual = {"model_name": "tiny", "text": REMINDERS, "valid_text": "valid.jsonl", "lr_initial": 0.01}
    usual |= {"max_ep": 1, "show_tokens": 6}
    return dt.Trainer(hooked(app("finetune_lm").FinetuneEstimator, *hooks), CONFIG, **usual | settings)


def exports(run):
    return sorted(path.name for path in Path(run).iterdir() if path.is_dir() and path.name != "checkpoints")


def perplexity(folder, pairs=PAIRS[:5]):
    """Of the answers, by transformers' own loss, one record at a time."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for pair in pairs:
        prompt, answer = tokenizer.encode(pair["prompt"]), tokenizer.encode(f"\n{pair['completion']}<|endoftext|>")
        with torch.no_grad():
            loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return math.exp(total / count)


@pytest.mark.parametrize(
    ("settings", "kind"), [({}, "adapter"), ({"export": "merged"}, "model"), ({"lora_rank": 0}, "model")]
)
def test_the_export_is_the_best_model_and_has_the_perplexity_that_was_reported(settings, kind):
    result = trainer(**settings, max_ep=2, schedule=[[1, "lr", 3]]).train()
    assert result.best["perplexity"] < min(result.valid["perplexity"], 0.95 * perplexity("tiny"))
    assert exports(result.run_dir) == [f"{kind}-step-00000007"]
    folder = result.run_dir / f"{kind}-step-00000007"
    assert (folder / "adapter_config.json").exists() == (kind == "adapter")
    assert perplexity(folder) == pytest.approx(result.best["perplexity"], rel=1e-4)
    asked = dt.Trainer(app("finetune_lm").FinetuneEstimator, model_dir=result.run_dir).export()
    assert (asked / "adapter_config.json").exists() == (kind == "adapter")
    assert perplexity(asked) == pytest.approx(result.best["perplexity"], rel=1e-4)


def test_predict_and_onnx_are_refused_with_the_reason():
    with pytest.raises(dt.ConfigError, match="generated a token at a time"):
        trainer().predict()
    trainer(model_dir="run", max_steps=1).train()
    with pytest.raises(dt.ConfigError, match="is not ONNX"):
        trainer(model_dir="run", max_steps=1).export("model.onnx")


@pytest.mark.slow
def test_it_resumes_exactly_and_passes_check():
    save_tiny_model("tiny", dropout=0.1)
    trainer(stop_at(3), model_dir="run").train()
    assert_same(trainer(model_dir="run").train(), trainer().train())
    assert "cannot be saved" not in Path("run/log.txt").read_text()
    assert (report := trainer(lora_rank=0).check()), report


def test_layers_without_an_adapter_keep_their_dropout():
    modes = []
    note = Once(1, lambda trainer: modes.extend(layer.training for layer in trainer.model.modules()))
    result = trainer(note, lora_layers="c_attn,c_fc", max_steps=1).train()
    assert set(modes) == {True}
    assert sum(param.requires_grad for param in result.model.parameters()) == 8


def test_the_result_does_not_depend_on_how_batches_are_cut():
    whole, cut = (trainer(optim="SGD", **own).train() for own in ({}, {"accumulate": 4, "valid_size": 2}))
    assert_same(cut, whole, 1e-6)
    assert cut.valid == pytest.approx(whole.valid, rel=1e-5)


def test_the_samples_are_what_the_model_answers_to_each_prompt_alone():
    result, tokenizer = trainer(lora_rank=0, max_ep=3).train(), AutoTokenizer.from_pretrained("tiny")
    rows = events(result, "table")[-1]["rows"]
    assert [(row[0], row[2]) for row in rows] == [(pair["prompt"], f"\n{pair['completion']}") for pair in PAIRS[:4]]
    for prompt, generated, _ in rows:
        tokens = result.model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6)[0]
        assert generated and tokenizer.decode(tokens, skip_special_tokens=True) == prompt + generated


def test_an_export_is_whole_or_absent_and_is_never_written_over(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(dt.Error, match="No space left"):
        patch.setattr(type(AutoTokenizer.from_pretrained("tiny")), "save_pretrained", full_disk)
        trainer(model_dir="run").train()
    trainer(model_dir="run").validate()
    assert exports("run") == []
    folder = trainer(model_dir="run", export="merged").export("run/adapter-step-00000014")
    assert (folder / "config.json").exists()
    (card := folder / "README.md").write_text("mine")
    with pytest.raises(dt.ConfigError, match="that exists"):
        trainer(model_dir="run").export(folder)
    assert trainer(model_dir="run", max_ep=2, lr_curve=[]).train().best_checkpoint.name == "step-00000014"
    assert exports("run") == ["adapter-step-00000014"]
    assert card.read_text() == "mine"


def test_a_text_that_is_longer_than_the_model_allows_trains_without_validation():
    Path("long.txt").write_text("word " * 200)
    result = trainer(text="long.txt", valid_text=None, valid_fraction=0).train()
    assert exports(result.run_dir) == ["adapter-step-00000001"]


@pytest.mark.parametrize(
    ("key", "value"), [("model_name", "./absent"), ("lora_layers", "q_proj"), ("metrics", ["top1"])]
)
def test_a_name_that_does_not_apply_is_a_mistake_in_that_setting(key, value):
    with pytest.raises(dt.ConfigError, match=f"^{key} = "):
        trainer(**{key: value}).train()


@pytest.mark.slow
def test_distilgpt2_learns_and_its_frozen_weights_are_stored_once():
    name = "distilbert/distilgpt2"
    result = trainer(model_name=name, model_dir="run", lr_initial=2e-3, limit_train=12, batch_size=4).train()
    assert result.best["perplexity"] == pytest.approx(perplexity("run/adapter-step-00000003"), rel=1e-3)
    assert result.best["perplexity"] < perplexity(name) / 2
    assert sum(path.stat().st_size for path in Path("run/checkpoints").glob("step-*/*")) < 30e6  # of a model of 330 MB


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_on_a_gpu_it_resumes_exactly_and_its_export_scores_alike_on_the_cpu(precision):
    settings = {"device": "cuda", "precision": precision, "deterministic": True}
    trainer(stop_at(3), model_dir="run", **settings).train()
    result = trainer(model_dir="run", **settings).train()
    assert_same(result, trainer(**settings).train())
    assert result.best["perplexity"] == pytest.approx(perplexity("run/adapter-step-00000007"), rel=0.03)
    assert result.best["perplexity"] < 0.95 * perplexity("tiny")
    assert len(events(result, "table")[-1]["rows"]) == 4

"""A model under `dt.fit` and under Hugging Face's Trainer: python -m benchmarks.hugging_face [KIND ...]

Each trains all weights for one epoch on the same paragraphs of Python's language reference, with the same collator and
the Trainer's default optimizer, schedule and clipping. Each is a process of its own, and they take turns step by step.

dtrain tests the division of a batch after steps 1, 2, 4, 8 and so on, which weighs on a run as short as this. So the
other steps, of which a long run consists, have a column of their own.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import dtrain as dt
from benchmarks.lora import MAX_LENGTH, Turn, paragraphs, race

MODELS = {
    "classifier": (transformers.AutoModelForSequenceClassification, "sentence-transformers/all-MiniLM-L6-v2"),
    "causal": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "t5": (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
}
# Without --pretrained, the two larger models are made anew at this size, so that a run takes under two minutes.
SMALLER: dict[str, dict[str, int]] = {
    "causal": {"n_embd": 256, "n_head": 4, "n_layer": 4},
    "t5": {"d_model": 256, "d_ff": 1024, "num_heads": 4, "num_layers": 4, "num_decoder_layers": 4},
}
VALID = 16  # paragraphs


def load(kind: str, pretrained: bool) -> tuple[Any, Any]:
    """The model and its collator."""
    auto_class, name = MODELS[kind]
    torch.manual_seed(0)
    if pretrained or kind not in SMALLER:
        model = auto_class.from_pretrained(name)
    else:
        model = auto_class.from_config(transformers.AutoConfig.from_pretrained(name, **SMALLER[kind]))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if kind == "classifier":
        return model, transformers.DataCollatorWithPadding(tokenizer)
    return model, transformers.DataCollatorForSeq2Seq(tokenizer)


def make_samples(kind: str, count: int) -> list[dict[str, Any]]:
    """The classifier tells whether a paragraph quotes code, and T5 repeats the first third of its words."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODELS[kind][1])
    samples = []
    for text in paragraphs()[:count]:
        sample = dict(tokenizer(text, truncation=True, max_length=MAX_LENGTH))
        words = text.split()
        beginning = tokenizer(" ".join(words[: 1 + len(words) // 3]), truncation=True, max_length=MAX_LENGTH)
        labels = {"classifier": int('"' in text), "causal": sample["input_ids"], "t5": beginning.input_ids}
        samples.append(sample | {"labels": labels[kind]})
    return samples


def dtrain(kind: str, pretrained: bool, batch: int, turn: Turn) -> Path:
    """With its journal and its checkpoint."""

    class Turns(dt.Hook):
        def pre_step(self, trainer: dt.Trainer) -> None:
            turn()

        post_epoch = pre_step

    model, collator = load(kind, pretrained)
    samples = json.loads(Path("train.json").read_text())
    dt.fit(model, samples, collate=collator, hooks=[Turns()], batch_size=batch, max_ep=1)
    model.save_pretrained("dtrain")
    return Path("dtrain")


def trainer(kind: str, pretrained: bool, batch: int, turn: Turn, **options: Any) -> Path:
    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turn()

        on_epoch_end = on_step_begin

    model, collator = load(kind, pretrained)
    samples = json.loads(Path("train.json").read_text())
    output = tempfile.mkdtemp(dir=".")
    arguments = transformers.TrainingArguments(output, per_device_train_batch_size=batch, num_train_epochs=1, **options)
    transformers.Trainer(model, arguments, collator, samples, callbacks=[Turns()]).train()
    model.save_pretrained(output)
    return Path(output)


@torch.no_grad()
def mean_loss(kind: str, folder: Path, samples: list[dict[str, Any]]) -> float:
    """By transformers' own loss, one sample at a time."""
    model = MODELS[kind][0].from_pretrained(folder)
    batches = ({name: torch.tensor([value]) for name, value in sample.items()} for sample in samples)
    return sum(model(**batch).loss.item() for batch in batches) / len(samples)


def compare(kind: str, args: argparse.Namespace) -> None:
    samples = make_samples(kind, VALID + args.batch * args.steps)
    valid, train = samples[:VALID], samples[VALID:]
    lengths = sorted(len(sample["input_ids"]) for sample in train)
    print(
        f"{kind}: {len(train)} paragraphs of {lengths[0]} to {lengths[-1]} tokens, {sum(lengths):,} in all.", flush=True
    )

    work = kind, args.pretrained, args.batch
    contenders: dict[str, Callable[[Turn], Path]] = {
        "dtrain": partial(dtrain, *work),
        "trainer": partial(trainer, *work),
        "trainer-grouped": partial(trainer, *work, train_sampling_strategy="group_by_length"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.json").write_text(json.dumps(train))
        seconds, results = race(Path(scratch), contenders)
        steps = range(1, args.steps + 1)  # the turns before and after are the start and the saving
        columns = {
            "steps with no test": [step for step in steps if step.bit_count() > 1],
            "all steps": steps,
            "with start and saving": range(args.steps + 2),
        }
        print(f"{'':<17}{''.join(f'{title:<23}' for title in columns)}{'loss':<8}peak MB")
        for name, turns in seconds.items():
            parts = (
                [sum(each[turn] for turn in part) for each in (turns, seconds["dtrain"])] for part in columns.values()
            )
            times = "".join(f"{f'{own:.1f} s, {own / ours:.2f} times':<23}" for own, ours in parts)
            folder, peak = results[name]
            print(f"{name:<17}{times}{mean_loss(kind, folder, valid):<8.3f}{peak / 1e6:.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"any of: {' '.join(MODELS)} (default: all)")
    parser.add_argument("--batch", type=int, default=16, help="paragraphs in a step")
    parser.add_argument("--steps", type=int, default=15, help="at least 3")
    parser.add_argument("--pretrained", action="store_true", help="distilgpt2 and t5-small as they are")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for kind in args.kinds or MODELS:
        compare(kind, args)


if __name__ == "__main__":
    main()

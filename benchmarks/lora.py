"""LoRA on distilgpt2, by apps/finetune_lm.py and by Hugging Face's Trainer: python -m benchmarks.lora

Each makes one epoch over the same paragraphs of Python's language reference, with the LoraConfig of peft's quick tour
and the Trainer's default optimizer, schedule and clipping. Each is a process of its own, and they take turns.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

import dtrain as dt
from apps.finetune_lm import FinetuneEstimator
from benchmarks.turns import peak_memory

MODEL, BATCH, RATE, MAX_LENGTH = "distilbert/distilgpt2", 8, 1e-3, 256
RANK, ALPHA, DROPOUT, LAYERS = 8, 32, 0.1, ["c_attn"]
VALID = 100  # paragraphs

Turn = Callable[[], None]


def dtrain(turn: Turn) -> Path:
    """With its journal, its checkpoint and its export."""

    class Turns(dt.Hook):
        def pre_step(self, trainer: dt.Trainer) -> None:
            turn()

        def post_epoch(self, trainer: dt.Trainer) -> None:
            turn()

    class App(FinetuneEstimator):
        def build_hooks(self) -> list[dt.Hook]:
            return [*super().build_hooks(), Turns()]

    settings: dict[str, Any] = {"model_name": MODEL, "text": "train.jsonl", "valid_fraction": 0, "max_ep": 1}
    settings |= {"lora_rank": RANK, "lora_alpha": ALPHA, "lora_dropout": DROPOUT, "lora_layers": LAYERS}
    settings |= {"lr_initial": RATE, "lr_curve": [["linear", 0, "rest"]], "weight_decay": 0, "clip_norm": 1}
    return next(dt.train(App, batch_size=BATCH, **settings).run_dir.glob("adapter-*"))


def trainer(turn: Turn, **options: Any) -> Path:
    """Its collator is the one that keeps the labels, since that for language modelling would drop the end token."""

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turn()

        on_epoch_end = on_step_begin

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    texts = [json.loads(line)["text"] + tokenizer.eos_token for line in Path("train.jsonl").read_text().splitlines()]
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in tokenizer(texts).input_ids]
    config = peft.LoraConfig("CAUSAL_LM", r=RANK, lora_alpha=ALPHA, lora_dropout=DROPOUT, target_modules=LAYERS)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), config)
    output = tempfile.mkdtemp(dir=".")
    arguments = transformers.TrainingArguments(
        output, per_device_train_batch_size=BATCH, learning_rate=RATE, num_train_epochs=1, **options
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    transformers.Trainer(model, arguments, collator, samples, callbacks=[Turns()]).train()
    model.save_pretrained(output)
    return Path(output)


CONTENDERS: dict[str, Callable[[Turn], Path]] = {
    "dtrain": dtrain,
    "trainer": trainer,
    "trainer-grouped": partial(trainer, train_sampling_strategy="group_by_length"),
}


def contend(name: str, contender: Callable[[Turn], Path], folder: Path, line: Connection) -> None:
    """Its turns are the start, each step, and the end. After the last it sends its result, and before that None."""
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)

    def turn() -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        line.send(None)
        line.recv()

    turn()
    adapter = contender(turn)
    line.send((adapter.absolute(), torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_memory()))


def race(
    folder: Path, contenders: dict[str, Callable[[Turn], Path]]
) -> tuple[dict[str, list[float]], dict[str, tuple[Path, int]]]:
    """The seconds of each contender's turns, and its adapter and peak memory."""
    context, lines = multiprocessing.get_context("spawn"), {}
    for name, contender in contenders.items():
        lines[name], theirs = context.Pipe()
        context.Process(target=contend, args=(name, contender, folder, theirs), daemon=True).start()
        theirs.close()
        lines[name].recv()
    seconds: dict[str, list[float]] = {name: [] for name in lines}
    results: dict[str, tuple[Path, int]] = {}
    while lines:
        lines = dict(reversed(lines.items()))
        for name, line in list(lines.items()):
            began = time.perf_counter()
            line.send(None)
            try:
                if result := line.recv():
                    results[name] = result
                    del lines[name]
            except EOFError:
                raise SystemExit(f"{name} printed:\n{(folder / f'{name}.log').read_text()[-1500:]}") from None
            seconds[name].append(time.perf_counter() - began)
    return seconds, results


@torch.no_grad()
def perplexity(model_name: str | Path, samples: list[list[int]]) -> float:
    """By transformers' own loss, one sample at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name)
    rows = [torch.tensor([tokens]) for tokens in samples]
    total = sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    return math.exp(total / sum(row.shape[1] - 1 for row in rows))


def paragraphs() -> list[str]:
    """Those of Python's language reference, shuffled."""
    found = sorted({text.strip("\n") for text in re.split(r"\n\s*\n", "\n\n".join(topics.values()))} - {""})
    random.Random(0).shuffle(found)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=32, help=f"of {BATCH} paragraphs each")
    parser.add_argument("--valid", type=int, default=VALID, help="paragraphs that are held out")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    encoded = ((text, tokenizer.encode(text + tokenizer.eos_token, verbose=False)) for text in paragraphs())
    short = [(text, tokens) for text, tokens in encoded if len(tokens) <= MAX_LENGTH]
    valid, train = [tokens for _, tokens in short[: args.valid]], short[args.valid :][: args.steps * BATCH]
    lengths = sorted(len(tokens) for _, tokens in train)
    print(f"{len(train)} paragraphs of {lengths[0]} to {lengths[-1]} tokens, {sum(lengths):,} in all.", end=" ")
    print(f"Before training the perplexity is {perplexity(MODEL, valid):.2f}.", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text, _ in train))
        seconds, results = race(Path(scratch), CONTENDERS)
        print(f"{'':<17}{'the steps':<23}{'with start and saving':<23}perplexity  peak MB")
        for name, turns in seconds.items():
            parts = ((sum(turns[part]), sum(seconds["dtrain"][part])) for part in (slice(1, -1), slice(None)))
            times = "".join(f"{f'{own:.1f} s, {own / ours:.2f} times':<23}" for own, ours in parts)
            adapter, peak = results[name]
            print(f"{name:<17}{times}{perplexity(adapter, valid):<12.2f}{peak / 1e6:.0f}", flush=True)


if __name__ == "__main__":
    main()

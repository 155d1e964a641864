"""Tries the README's claims on dtrain and its peers, with a tiny language model: python -m benchmarks.claims [NAME ...]

Each claim is judged from the results of one or two jobs. Every trainer is set up as its own documentation advises for
the job. The controls, which all should pass, show that a "no" is not the fault of that set-up. A trainer that raises
ValueError has "refused", and its message is printed.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import dtrain as dt
from dtrain.utils.text_table import text_table

WORDS, WIDTH, LENGTH, PADDING = 16, 8, 6, -100
ROWS, VALID_ROWS, EPOCHS, RATE, MOMENTUM = 48, 21, 2, 0.1, 0.9
STOP = 8  # the step of the checkpoint: with batches of 8, a third into the second epoch


class Job(NamedTuple):
    batch: int = 8  # of an optimizer step, over all passes and workers
    accumulate: int = 1
    workers: int = 1
    uneven: bool = False  # whether the texts differ in length
    dropout: float = 0.0
    noisy: bool = False  # whether the Dataset draws random numbers, in a loader process
    coupled: bool = False  # whether the model subtracts the batch's mean
    resumed: bool = False
    validated: bool = False
    turn: int = 0  # tells two runs of one job apart

    @property
    def pass_size(self) -> int:
        return self.batch // self.accumulate // self.workers


class Outcome(NamedTuple):
    weights: np.ndarray
    words: float | None  # the validation metric: the mean length of a text


class Texts(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, job: Job, rows: int = ROWS) -> None:
        draws, self.noisy = torch.Generator().manual_seed(rows), job.noisy
        self.tokens = torch.randint(WORDS, (rows, LENGTH), generator=draws)
        self.lengths = torch.randint(1 if job.uneven else LENGTH, LENGTH + 1, (rows,), generator=draws)
        self.labels = ((self.tokens + 1) % WORDS).masked_fill(torch.arange(LENGTH) >= self.lengths[:, None], PADDING)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        tokens = self.tokens[index]
        return tokens * (torch.rand(LENGTH) > 0.2) if self.noisy else tokens, self.labels[index]


class Model(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.drop, self.head = nn.Embedding(WORDS, WIDTH), nn.Dropout(job.dropout), nn.Linear(WIDTH, WORDS)
        self.coupled = job.coupled

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.drop(self.embed(tokens))
        return self.head(hidden - hidden.mean(0) if self.coupled else hidden).transpose(1, 2)


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), RATE, MOMENTUM)


def flat(model: nn.Module) -> np.ndarray:
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def mean_length(labels: Any) -> Any:
    return ((labels != PADDING).sum(1) * 1.0).mean()


def dtrain(job: Job, folder: Path) -> Outcome:
    def fit() -> dt.Result:
        return dt.fit(
            model := Model(job),
            DataLoader(Texts(job), job.batch, shuffle=True, num_workers=int(job.noisy)),
            Texts(job, VALID_ROWS) if job.validated else None,
            optimizer=sgd(model),
            metrics={"words": lambda _, labels: mean_length(labels)},
            schedule=[[f"{STOP} steps", "stop"]] if job.resumed else [],
            model_dir=folder,
            max_ep=EPOCHS,
            accumulate=job.accumulate,
            device="cpu",
        )

    if job.resumed:
        assert fit().step == STOP
    result = fit()
    return Outcome(flat(result.model), result.valid.get("words"))


def lightning(job: Job, folder: Path) -> Outcome:
    """With torchdata's loader, which Lightning names for resuming in mid-epoch."""
    import lightning as L
    from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import, unused-ignore]

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model(job)

        def training_step(self, batch: Any) -> Tensor:
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch: Any) -> None:
            self.log("words", mean_length(batch[1]), batch_size=len(batch[1]), sync_dist=True)

        def configure_optimizers(self) -> Any:
            return sgd(self)

    def fit(checkpoint: Path | None) -> Outcome:
        L.seed_everything(0, workers=True)
        trainer = L.Trainer(
            accelerator="cpu",
            devices=job.workers,
            max_epochs=EPOCHS,
            accumulate_grad_batches=job.accumulate,
            callbacks=[L.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=STOP, save_top_k=-1)],
            logger=False,
            deterministic=True,
        )
        train = StatefulDataLoader(Texts(job), job.pass_size, shuffle=True, num_workers=int(job.noisy))
        valid = DataLoader(Texts(job, VALID_ROWS), job.pass_size) if job.validated else None
        trainer.fit(module := Module(), train, valid, ckpt_path=checkpoint)
        return Outcome(flat(module), trainer.callback_metrics.get("words"))

    unbroken = fit(None)
    return fit(folder / f"step={STOP}.ckpt") if job.resumed else unbroken


def transformers(job: Job, folder: Path) -> Outcome:
    """With a loss that takes `num_items_in_batch`, as the Trainer's documentation asks."""
    from transformers import Trainer, TrainingArguments

    class Named(Model):
        def forward(self, tokens: Tensor, labels: Tensor | None = None) -> Any:
            return {"logits": super().forward(tokens)}

    def loss(output: Any, labels: Tensor, num_items_in_batch: Any) -> Tensor:
        return F.cross_entropy(output["logits"], labels, reduction="sum") / num_items_in_batch

    def fit(checkpoint: str | None) -> Outcome:
        arguments = TrainingArguments(
            str(folder),
            use_cpu=True,
            ddp_backend="gloo" if job.workers > 1 else None,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=job.pass_size,
            per_device_eval_batch_size=job.pass_size,
            gradient_accumulation_steps=job.accumulate,
            dataloader_num_workers=int(job.noisy),
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_steps=STOP,
            full_determinism=True,
        )
        trainer = Trainer(
            model := Named(job),
            arguments,
            lambda rows: dict(zip(("tokens", "labels"), torch.utils.data.default_collate(rows), strict=True)),
            Texts(job),
            Texts(job, VALID_ROWS),
            compute_loss_func=loss,
            compute_metrics=lambda found: {"words": mean_length(found.label_ids)},
            optimizers=(sgd(model), None),
        )
        trainer.train(checkpoint)
        return Outcome(flat(model), trainer.evaluate()["eval_words"] if job.validated else None)

    unbroken = fit(None)
    return fit(str(folder / f"checkpoint-{STOP}")) if job.resumed else unbroken


def keras(job: Job, folder: Path) -> Outcome:
    """On JAX, with BackupAndRestore. Its workers are two devices under DataParallel."""
    os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(job.workers))
    import keras
    from keras import layers

    class Interrupt(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            if int(self.params["steps"]) * self.epoch + batch == STOP:
                raise InterruptedError

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            self.epoch = epoch

    def words(labels: Any, _: Any) -> Any:
        return (labels != PADDING).sum(1)

    def fit(*callbacks: Any) -> Outcome:
        keras.utils.set_random_seed(0)
        torch.manual_seed(0)  # for the DataLoader
        keras.distribution.set_distribution(keras.distribution.DataParallel() if job.workers > 1 else None)
        hidden = layers.Dropout(job.dropout)(layers.Embedding(WORDS, WIDTH)(tokens := keras.Input((LENGTH,))))
        model = keras.Model(tokens, layers.Dense(WORDS)(hidden - keras.ops.mean(hidden, 0) if job.coupled else hidden))
        model.compile(
            keras.optimizers.SGD(
                RATE, MOMENTUM, gradient_accumulation_steps=job.accumulate if job.accumulate > 1 else None
            ),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=PADDING),
            metrics=[words],
        )
        size, valid = job.batch // job.accumulate, Texts(job, VALID_ROWS)
        history = model.fit(
            DataLoader(Texts(job), size, shuffle=True, num_workers=int(job.noisy)),
            validation_data=DataLoader(valid, size) if job.validated else None,
            epochs=EPOCHS,
            callbacks=[keras.callbacks.BackupAndRestore(str(folder), save_freq=STOP), *callbacks],
        ).history
        return Outcome(np.concatenate([w.ravel() for w in model.get_weights()]), history.get("val_words", [None])[-1])

    if job.resumed:
        with suppress(InterruptedError):
            fit(Interrupt())
    return fit()


TRAINERS = {trainer.__name__: trainer for trainer in (dtrain, lightning, transformers, keras)}


class Claim(NamedTuple):
    jobs: list[Job]
    holds: Callable[..., Any]  # given an Outcome for each job


def same(job: Job, tolerance: float, **change: Any) -> Claim:
    return Claim([job, job._replace(**change)], lambda a, b: np.abs(a.weights - b.weights).max() <= tolerance)


# A batch of the whole set, so that the order of the samples cannot matter.
WHOLE, UNEVEN = Job(batch=ROWS), Job(batch=ROWS, uneven=True)
SCORED = Job(uneven=True, validated=True)
ROUNDING = 1e-5


def true_length(outcome: Outcome) -> bool:
    assert outcome.words is not None
    return abs(float(outcome.words) - Texts(SCORED, VALID_ROWS).lengths.double().mean().item()) < ROUNDING


CLAIMS = {
    "Control: a second run gives the same bits": same(Job(dropout=0.2, noisy=True), 0, turn=1),
    "Control: accumulation, with texts of one length": same(WHOLE, ROUNDING, accumulate=2),
    "Control: two workers, with texts of one length": same(WHOLE, ROUNDING, workers=2),
    "Control: validation on one worker": Claim([SCORED], true_length),
    "A resume in mid-epoch gives the same bits": same(Job(), 0, resumed=True),
    "... with dropout": same(Job(dropout=0.2), 0, resumed=True),
    "... with random transforms in a loader process": same(Job(noisy=True), 0, resumed=True),
    "Accumulation keeps the weights, with texts of uneven length": same(UNEVEN, ROUNDING, accumulate=2),
    "Two workers keep the weights, with texts of uneven length": same(UNEVEN, ROUNDING, workers=2),
    "Two workers count each of 21 validation samples once": Claim([SCORED._replace(workers=2)], true_length),
    "Accumulation keeps the weights, with a model that compares samples": same(
        WHOLE._replace(coupled=True), ROUNDING, accumulate=2
    ),
}


def work(name: str, workers: int, folder: Path) -> None:
    """Runs a trainer's jobs for so many workers, and leaves each one's Outcome or error in the folder."""
    outcomes: dict[Job, Outcome | str] = {}
    for job in dict.fromkeys(job for claim in CLAIMS.values() for job in claim.jobs if job.workers == workers):
        try:
            outcomes[job] = TRAINERS[name](job, folder / f"{workers}-{len(outcomes)}")
        except ValueError as error:
            outcomes[job] = str(error)
    if dt.is_chief():
        (folder / f"{workers}.pickle").write_bytes(pickle.dumps(outcomes))


def verdicts(name: str) -> list[str]:
    outcomes: dict[Job, Outcome | str] = {}
    with tempfile.TemporaryDirectory() as folder:
        for workers in (1, 2):
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
            words = [*launcher * (workers > 1 and name != "keras"), "-m", "benchmarks.claims", "work", name]
            done = subprocess.run([sys.executable, *words, str(workers), folder], capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stderr)
            outcomes |= pickle.loads(Path(folder, f"{workers}.pickle").read_bytes())
    for error in (outcome for outcome in outcomes.values() if isinstance(outcome, str)):
        print(f"{name} refused: {error}\n")
    found = [(claim, [outcomes[job] for job in claim.jobs]) for claim in CLAIMS.values()]
    return ["refused" if str in map(type, its) else "yes" if claim.holds(*its) else "no" for claim, its in found]


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
    else:
        names = sys.argv[1:] or list(TRAINERS)
        print(text_table(["", *names], list(zip(CLAIMS, *map(verdicts, names), strict=True))))

"""Each contender trains a Work for ever, validating after each epoch, and calls `turn(score)` between epochs.

"Documented" is the set-up of a framework's own introduction, with loss and accuracy logged. "Tuned" has the data of
`feeds.Tensors`, a fused optimizer where the framework can take one, and no training metrics, progress bar, logging or
saving. "bare" is a hand-written loop, tuned so, and "bare-shortcuts" also takes those of dtrain's
shortcuts that such a loop lacks, which shows what dtrain's own bookkeeping costs.
"""

import os
import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import dtrain as dt
from benchmarks.feeds import feeds
from benchmarks.works import ADAMW_RATE, DEVICE, MOMENTUM, RATE, VALID_BATCH, Pair, Work
from dtrain.cluster.process import retain_freed_memory
from dtrain.hooks import Hook
from dtrain.model import onednn_matmul

FOREVER = 10_000  # epochs

Turn = Callable[..., None]  # takes the score, and any seconds that are not to count


def sgd(model: nn.Module, tuned: bool) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), RATE, MOMENTUM, fused=tuned or None)


def count_hits(output: Tensor, target: Tensor) -> Tensor:
    return (output.argmax(1) == target).sum()


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Pair]) -> float:
    model.eval()
    scores = [(count_hits(model(x.to(DEVICE)), y.to(DEVICE)), len(y)) for x, y in batches]
    model.train()
    return float(sum(score for score, _ in scores)) / sum(count for _, count in scores)


class TurnHook(Hook):
    """Takes dtrain's turns. Without `with_saving`, the time between the epochs does not count."""

    transient = ("turn",)

    def __init__(self, turn: Turn, with_saving: bool = True) -> None:
        self.turn, self.with_saving, self.ended = turn, with_saving, 0.0

    def post_epoch(self, trainer: Any) -> None:
        self.ended = time.perf_counter()

    def pre_epoch(self, trainer: Any) -> None:
        if trainer.phase == "train":
            while trainer.step and dt.is_chief() and not list(trainer.run_dir.glob(f"checkpoints/*0{trainer.step}")):
                time.sleep(0.001)  # the save runs in the background, and must not reach into the next turn
            saving = 0 if self.with_saving else time.perf_counter() - self.ended
            self.turn(trainer.metrics.get("top1", trainer.metrics.get("loss", 0)), saving)


def dtrain(work: Work, turn: Turn, compiled: bool = False) -> None:
    """With every default: metrics, the journal, the datalink, and a checkpoint after each epoch."""
    # ResNet-18's epoch is cut to 20 steps, of which a whole checkpoint would be an unfair share.
    hook = TurnHook(turn, with_saving=work.name != "resnet18")
    settings: dict[str, Any] = {
        "batch_size": work.batch,
        "valid_size": VALID_BATCH,
        "lr_initial": RATE,
        "max_ep": FOREVER,
        "compile": compiled,
    }
    if work.adamw:
        settings |= {"optim": "AdamW", "lr_initial": ADAMW_RATE}
    if work.app:
        estimator, own = work.app
        work.train = work.valid = torch.empty(0), torch.empty(0)  # the app holds its own, and memory is compared
        dt.train(type(estimator.__name__, (estimator,), {"build_hooks": lambda _: [hook]}), **settings | own)
    else:
        normalize = dt.data.Normalize(*([255 * v for v in vs] for vs in (work.mean, work.std))) if work.mean else None
        data = dt.data.Data(work.train, work.valid, normalize=normalize)
        dt.fit(work.model(), data, loss=work.loss, hooks=[hook], **settings)


def loop(work: Work, turn: Turn, tuned: bool, metrics: bool = False, engine: str = "") -> None:
    model, place = work.model().to(DEVICE), (0, 1)
    optimizer = sgd(model, tuned)
    if work.adamw:
        optimizer = torch.optim.AdamW(model.parameters(), ADAMW_RATE, fused=tuned or None)
    if engine == "ddp":
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False)
        place = torch.distributed.get_rank(), torch.distributed.get_world_size()
    elif engine == "horovod":
        import horovod.torch as hvd

        hvd.init()
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer, place = hvd.DistributedOptimizer(optimizer, model.named_parameters()), (hvd.rank(), hvd.size())
    train, valid = feeds(work, tuned, *place)
    score = 0.0
    while True:
        turn(score)
        losses, hits = torch.zeros(2, device=DEVICE)
        for x, y in train:
            if not tuned:
                x, y = x.to(DEVICE), y.to(DEVICE)
            optimizer.zero_grad()
            output = model(x)
            loss = work.loss(output, y)
            loss.backward()
            optimizer.step()
            if metrics:
                losses += loss.detach()
                hits += count_hits(output, y)
        score = evaluate(model, valid)


def with_shortcuts(work: Work, turn: Turn) -> None:
    model, shapes = work.model(), set[onednn_matmul.Shape]()
    if onednn_matmul.is_preferred("auto"):
        with onednn_matmul.recording_shapes(shapes):
            copy, (x, y) = deepcopy(model), work.train
            work.loss(copy(work.scaled(x[: work.batch])), y[: work.batch]).backward()
            del copy
    with retain_freed_memory(DEVICE), onednn_matmul.through_onednn(shapes):
        loop(replace(work, model=lambda: model), turn, tuned=True)


def lightning(work: Work, turn: Turn, tuned: bool, ranks: int = 1) -> None:
    import lightning as L
    from torchmetrics.classification import Accuracy

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()
            self.train_accuracy, self.valid_accuracy = (Accuracy("multiclass", num_classes=10) for _ in range(2))

        def training_step(self, batch: Pair, index: int) -> Tensor:
            loss = work.loss(output := self.model(batch[0]), batch[1])
            if not tuned:
                self.train_accuracy(output, batch[1])
                self.log("train_loss", loss, prog_bar=True)
                self.log("train_accuracy", self.train_accuracy)
            return loss

        def validation_step(self, batch: Pair, index: int) -> None:
            self.valid_accuracy.update(self.model(batch[0]), batch[1])
            self.log("valid_accuracy", self.valid_accuracy)

        def on_train_epoch_start(self) -> None:
            turn(float(self.trainer.callback_metrics.get("valid_accuracy", 0)))

        def configure_optimizers(self) -> Any:
            return sgd(self, tuned)

    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    trainer = L.Trainer(
        max_epochs=FOREVER, devices=ranks, strategy="ddp" if ranks > 1 else "auto", **quiet if tuned else {}
    )
    trainer.fit(Module(), *feeds(work, tuned, 0, ranks))


def ignite(work: Work, turn: Turn, tuned: bool) -> None:
    from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.metrics import Accuracy, Loss

    model, (train, valid) = work.model().to(DEVICE), feeds(work, tuned)
    trainer = create_supervised_trainer(model, sgd(model, tuned), work.loss, DEVICE)
    metrics = {"accuracy": Accuracy()} | ({} if tuned else {"loss": Loss(work.loss)})
    evaluator = create_supervised_evaluator(model, metrics, DEVICE)
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: turn(evaluator.state.metrics.get("accuracy", 0)))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(valid))
    if not tuned:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=100), lambda: print(trainer.state.output))
    trainer.run(train, FOREVER)


def accelerate(work: Work, turn: Turn, tuned: bool) -> None:
    from accelerate import Accelerator

    accelerator, model = Accelerator(), work.model()
    model, optimizer, train, valid = accelerator.prepare(model, sgd(model, tuned), *feeds(work, tuned))
    score = 0.0
    while True:
        turn(score)
        for x, y in train:
            optimizer.zero_grad()
            accelerator.backward(work.loss(model(x), y))
            optimizer.step()
        score = evaluate(model, valid)


def keras(work: Work, turn: Turn, tuned: bool) -> None:
    """Documented, it is `fit` on arrays with Keras's own layers. Tuned, it wraps the torch model, which is faster."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from benchmarks import keras_models

    model = keras.Sequential([keras.layers.TorchModuleWrapper(work.model())]) if tuned else keras_models.build(work)
    model.compile(
        keras.optimizers.SGD(RATE, MOMENTUM),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[] if tuned else ["accuracy"],
    )
    score = [0.0]
    if tuned:
        train, valid = feeds(work, tuned)

        def batches() -> Any:
            while True:
                yield from train

        arguments = {"x": batches(), "steps_per_epoch": len(train), "verbose": 0, "shuffle": False}
    else:
        train, valid = _arrays(work)
        arguments = {"x": train[0], "y": train[1], "batch_size": work.batch, "validation_data": valid}
        arguments["validation_batch_size"] = VALID_BATCH

    def note(epoch: int, logs: dict[str, float]) -> None:
        score[0] = evaluate(model.layers[0].module, valid) if tuned else logs["val_accuracy"]

    between = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: turn(score[0]), on_epoch_end=note)
    model.fit(**arguments, epochs=FOREVER, callbacks=[between])


def keras_on_jax(work: Work, turn: Turn, tuned: bool) -> None:
    """`fit` on arrays. Tuned, it runs many steps in each call, and scores only in validation."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    from benchmarks import keras_models

    model, (train, valid), score = keras_models.build(work), _arrays(work), [0.0]
    model.compile(
        keras.optimizers.AdamW(ADAMW_RATE, 0.01) if work.adamw else keras.optimizers.SGD(RATE, MOMENTUM),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[] if tuned else ["accuracy"],
        steps_per_execution=64 if tuned else 1,
    )

    def note(epoch: int, logs: dict[str, float]) -> None:
        score[0] = (
            float((model.predict(valid[0], VALID_BATCH, 0).argmax(1) == valid[1]).mean())
            if tuned
            else logs["val_accuracy"]
        )

    between = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: turn(score[0]), on_epoch_end=note)
    options = {"verbose": 0} if tuned else {"validation_data": valid, "validation_batch_size": VALID_BATCH}
    model.fit(*train, work.batch, FOREVER, callbacks=[between], **options)


def _arrays(work: Work) -> list[tuple[Any, Any]]:
    """The training and the validation set as Keras takes them."""
    return [(work.scaled(x).movedim(1, -1).contiguous().numpy(), y.numpy()) for x, y in (work.train, work.valid)]


def run(name: str, work: Work, turn: Turn) -> None:
    torch.manual_seed(0)
    framework, _, variant = name.partition("-")
    if framework == "dtrain":
        dtrain(work, turn, compiled=variant == "compiled")
    elif name == "bare-shortcuts":
        with_shortcuts(work, turn)
    elif framework in ("plain", "bare"):
        loop(work, turn, framework == "bare", variant == "metrics", variant if variant != "metrics" else "")
    elif name == "lightning-ddp":
        lightning(work, turn, False, int(os.environ["WORLD_SIZE"]))
    elif name.startswith("keras-jax"):
        keras_on_jax(work, turn, variant == "jax-tuned")
    else:
        globals()[framework](work, turn, variant == "tuned")

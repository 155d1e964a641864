"""The first and the last lines that a run prints."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

from dtrain import curves, log, optim
from dtrain.checkpointing.train_state import TrainState
from dtrain.cluster import batchnorm
from dtrain.cluster.launch import launch
from dtrain.config.spec import RunSpec
from dtrain.engine.build import Engine
from dtrain.engine.loop import Loop
from dtrain.engine.runtime import Runtime
from dtrain.estimator import Estimator, all_layers
from dtrain.link.words import as_keywords, with_flags
from dtrain.reporting.terminal import scores_text
from dtrain.steering.schedulers import SchedulerCurve


def opening(spec: RunSpec, engine: Engine, folder: Path, differences: Sequence[str]) -> None:
    """`differences` are those of the code, the packages and the machine from the last start's."""
    estimator, step, extent = engine.state.estimator, engine.state.progress.step, engine.steering.rates.extent
    fork = spec.stored and spec.stored.fork
    if spec.until is not None:
        log.std.info(
            "Training from step %d as the parent did, to the end of step %d, which it has not kept.", step, spec.until
        )
        return
    how = f", resumed at step {step:,}" if step else ""
    if fork and spec.forking:
        how = f", forked from {fork.run} at step {step:,}"
    log.std.info("model   %s", _model(engine.state, engine.steering.function))
    log.std.info("data    %s", _data(estimator))
    log.std.info("device  %s", _device(estimator, engine.runtime))
    log.std.info("run     %s%s", folder, how)
    for key, (old, new) in spec.changed().items():
        log.std.info("%s changes from %s to %s.", key, old, new)
    if differences:
        log.std.info(
            "Changed since %s: %s.", "the parent" if spec.forking else "the last start", "; ".join(differences)
        )
    for segment in curves.parse(estimator.ctx.lr_curve)[:1]:
        if segment.op == "warmup" and extent.steps(segment.length, "lr_curve") > (extent.total or math.inf):
            log.std.warning('The run ends before its warm-up does. A bare length is in epochs, unlike "500 steps".')


def closing(loop: Loop, words: Sequence[str] | None) -> None:
    """`words` are those of the command line, if there was one."""
    assert loop.end
    (state, reason), scores, metric = loop.end, loop.evaluator.scores, loop.evaluator.metric
    line = f"{state.capitalize()} at step {loop.progress.step:,} ({reason})."
    if metric in scores.best:
        line += f" Best {scores_text({metric: scores.best[metric]})} at step {scores.best_step:,}."
    log.std.info(line)
    finished, launcher = state == "finished", launch().launcher if loop.cluster.size > 1 else ""
    settings = {"model_dir": str(loop.reporter.folder)} | ({reason: 2 * loop.steering.ctx[reason]} if finished else {})
    python = [] if launcher == "torchrun" else ["python"]
    how = as_keywords(settings) if words is None else shlex.join([*python, *with_flags(words, settings)])
    under = f", under {launcher} as before" if launcher else ""
    log.std.info("To %s%s: %s", "train on" if finished else "resume", under, how)


def _model(state: TrainState, curve: object) -> str:
    params = list(state.estimator.model.parameters())
    total, trained = sum(p.numel() for p in params), sum(p.numel() for p in params if p.requires_grad)
    size = f"{total:,} parameters" + (f", {trained:,} trained" if trained != total else "")
    optimizers = ", ".join(
        f"{name} {' with '.join(type(o).__name__ for o in own)}".strip()
        for name, own in optim.by_step(state.estimator.optimizer).items()
    )
    scheduler = (
        f"; {curve.name}, once {'an epoch' if curve.per_epoch else 'a step'}"
        if isinstance(curve, SchedulerCurve)
        else ""
    )
    return f"{type(state.estimator.model).__name__}, {size}; {optimizers}{scheduler}"


def _data(estimator: Estimator) -> str:
    data, accumulate = estimator.data, estimator.ctx.accumulate
    splits = {"training": data.train} | {label or "validation": split for label, split in data.valid_sets.items()}
    sizes = ", ".join(
        f"{'streamed' if s.num_total is None else format(s.num_total, ',')} {n}" for n, s in splits.items()
    )
    batch = f"batch {data.train.batch_size}" + (f" in {accumulate} passes" if accumulate > 1 else "")
    steps = f", {data.train.num_batch:,} steps an epoch" if data.train.num_batch else ""
    name = f"{data.about.name}: " if data.about.name else ""
    return f"{name}{sizes} samples; {batch}{steps}"


def _device(estimator: Estimator, runtime: Runtime) -> str:
    ctx, cluster, device, threads = estimator.ctx, runtime.cluster, runtime.device, torch.get_num_threads()
    words = [
        f"{cluster.size} ranks ({cluster.name})" if cluster.size > 1 else "",
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        f"{threads} thread{'s' if threads > 1 else ''}" if device.type == "cpu" else "",
        ctx.precision,
        f"sharded in {len(runtime.sharding.blocks)} blocks and the rest" if runtime.sharding else "",
        "channels-last" if runtime.channels_last else "",
        _batchnorm(estimator, runtime),
        "compiled" if ctx.compile else "",
    ]
    return ", ".join(filter(None, words))


def _batchnorm(estimator: Estimator, runtime: Runtime) -> str:
    """Whose statistics it takes, where a batch is divided."""
    if not any(isinstance(layer, batchnorm.KINDS) and layer.training for layer in all_layers(estimator)):
        return ""
    in_passes = estimator.ctx.accumulate > 1 or estimator.data.train.pipeline.length is not None
    if runtime.shares_statistics:
        return "shared BatchNorm by pass" if in_passes else "shared BatchNorm"
    if runtime.cluster.size > 1:
        return "BatchNorm by rank and pass" if in_passes else "BatchNorm by rank"
    return "BatchNorm by pass" if in_passes else ""

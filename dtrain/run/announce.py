"""The first and the last lines that a run prints."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from dtrain import curves, log, optim
from dtrain.cluster import batchnorm
from dtrain.cluster.devices import device_name
from dtrain.cluster.launch import detect_launch
from dtrain.config.paths import address_of
from dtrain.config.spec import RunSpec
from dtrain.data.mixtures.base import MixtureSplit
from dtrain.data.splits.steps_only import NoData
from dtrain.engine.build import Engine
from dtrain.engine.loop import Loop
from dtrain.engine.runtime import Runtime
from dtrain.estimator import Estimator, all_layers
from dtrain.link.command_line import Program, instruction
from dtrain.reporting.terminal import format_scores
from dtrain.steering.schedulers import SchedulerCurve


def log_run_start(spec: RunSpec, engine: Engine, folder: Path, differences: Sequence[str]) -> None:
    """Log a start's header: the model, data, device and folder, and what has changed since the last start.

    `differences` are those of the code, the packages and the machine.
    """
    estimator = engine.state.estimator
    step = engine.state.progress.step
    if spec.until is not None:
        log.std.info(
            "Training from step %d as the parent did, to the end of step %d, which it has not kept.", step, spec.until
        )
        return
    log.std.info("model   %s", _describe_model(estimator, engine.steering.function))
    passes = engine.divider.cut.accumulate
    log.std.info("data    %s", _describe_data(estimator, passes))
    log.std.info("device  %s", _describe_device(estimator, engine.runtime, passes))
    log.std.info("run     %s%s", address_of(folder), _describe_origin(spec, step))
    for key, (old, new) in spec.changed().items():
        log.std.info("%s changes from %s to %s.", key, old, new)
    if differences:
        baseline = "the parent" if spec.forking else "the last start"
        log.std.info("Changed since %s: %s.", baseline, "; ".join(differences))
    if _ends_during_warmup(estimator, engine.steering.rates.extent):
        log.std.warning('The run ends before its warm-up does. A bare length is in epochs, unlike "500 steps".')
    if isinstance(engine.steering.function, SchedulerCurve):
        _warn_if_meant_for_epochs(engine.steering.function, engine.steering.rates.extent)


def log_run_end(loop: Loop, program: Program | None) -> None:
    """Log how the run ended, and how to go on with it. `program` starts its app, if a command line can."""
    assert loop.end
    state, reason = loop.end
    scores = loop.evaluator.scores
    metric = loop.evaluator.metric
    line = f"{state.capitalize()} at step {loop.progress.step:,} ({reason})."
    if metric in scores.best:
        line += f" Best {format_scores({metric: scores.best[metric]})} at step {scores.best_step:,}."
    log.std.info(line)

    finished = state == "finished"
    cwd = loop.steering.config.cwd
    has_moved = program and Path(program.cwd) != cwd
    settings = {"model_dir": address_of(cwd / loop.reporter.folder if has_moved else loop.reporter.folder)}
    if finished:  # the reason is the setting whose limit was reached
        settings[reason] = 2 * loop.steering.ctx[reason]
    advice = instruction(program, settings)
    launch = detect_launch()
    if not program and launch.is_external and loop.cluster.size > 1:
        advice.how = f", under {launch.launcher} as before"
    log.std.info("To %s%s: %s", "train on" if finished else "resume", advice.how, advice.text)


def _ends_during_warmup(estimator: Estimator, extent: curves.Extent) -> bool:
    segments = curves.parse(estimator.ctx.lr_curve)
    if not segments or segments[0].op != "warmup":
        return False
    return extent.steps(segments[0].length, "lr_curve") > (extent.total or math.inf)


def _warn_if_meant_for_epochs(scheduler: SchedulerCurve, extent: curves.Extent) -> None:
    if step := scheduler.early_halving(extent.per_epoch, extent.total):
        log.std.warning(
            "%s steps after every batch, and so has halved the rate by step %s of %s. If it counts epochs, wrap it in"
            " dt.optim.per_epoch. If this is meant, wrap it in dt.optim.per_step.",
            scheduler.name,
            f"{step:,}",
            f"{extent.total:,}",
        )


def _describe_origin(spec: RunSpec, step: int) -> str:
    """The words after the run's folder that say where a fork or a resume begins."""
    if spec.stored and spec.stored.fork and spec.forking:
        return f", forked from {spec.stored.fork.run} at step {step:,}"
    return f", resumed at step {step:,}" if step else ""


def _describe_model(estimator: Estimator, curve: object) -> str:
    params = list(estimator.model.parameters())
    total = sum(param.numel() for param in params)
    trained = sum(param.numel() for param in params if param.requires_grad)
    text = f"{type(estimator.model).__name__}, {total:,} parameters"
    if trained != total:
        text += f", {trained:,} trained"
    text += "; " + ", ".join(
        f"{name} {' with '.join(type(optimizer).__name__ for optimizer in optimizers)}".strip()
        for name, optimizers in optim.group_by_step(estimator.optimizer).items()
    )
    if isinstance(curve, SchedulerCurve):
        text += f"; {curve.name}, once {'an epoch' if curve.per_epoch else 'a step'}"
    return text


def _describe_data(estimator: Estimator, passes: int) -> str:
    data = estimator.data
    if isinstance(data, NoData):
        return f"none, as the step makes its own; {data.train.num_batch:,} steps count as an epoch"
    splits = {"training": data.train} | {label or "validation": split for label, split in data.valid_sets.items()}
    sizes = ", ".join(
        f"streamed {label}" if split.num_total is None else f"{split.num_total:,} {label}"
        for label, split in splits.items()
    )
    text = f"{sizes} samples; batch {data.train.batch_size}"
    if data.held_out:
        text = f"{data.held_out}; {text}"
    if isinstance(data.train, MixtureSplit):
        text += f" ({data.train.describe()})"
    if passes > 1:
        text += f" in {passes} passes"
    if data.train.num_batch:
        text += f", {data.train.num_batch:,} steps an epoch"
    return f"{data.about.name}: {text}" if data.about.name else text


def _describe_device(estimator: Estimator, runtime: Runtime, passes: int) -> str:
    cluster = runtime.cluster
    device = runtime.device
    parts = []
    if cluster.size > 1:
        parts.append(f"{cluster.size} ranks ({cluster.name})")
    parts.append(device_name(device))
    if device.type == "cpu":
        threads = torch.get_num_threads()
        parts.append(f"{threads} thread{'s' if threads > 1 else ''}")
    parts.append(estimator.ctx.precision)
    if runtime.sharding:
        parts.append(f"sharded in {len(runtime.sharding.blocks)} blocks and the rest")
    if runtime.channels_last:
        parts.append("channels-last")
    parts.append(_describe_batchnorm(estimator, runtime, passes))
    if estimator.ctx.compile:
        parts.append("compiled")
    return ", ".join(filter(None, parts))


def _describe_batchnorm(estimator: Estimator, runtime: Runtime, passes: int) -> str:
    """Say which samples BatchNorm takes its statistics over, where a batch is divided among ranks or passes."""
    if not batchnorm.has_training_layer(all_layers(estimator)):
        return ""
    in_passes = passes > 1 or estimator.data.train.pipeline.length is not None
    if runtime.shares_statistics:
        return "shared BatchNorm by pass" if in_passes else "shared BatchNorm"
    if runtime.cluster.size > 1:
        return "BatchNorm by rank and pass" if in_passes else "BatchNorm by rank"
    return "BatchNorm by pass" if in_passes else ""

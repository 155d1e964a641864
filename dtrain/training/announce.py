"""The first and the last lines that a run prints."""

import math
import shlex
from collections.abc import Sequence

import torch

from dtrain import curves, log
from dtrain.cluster.launch import launch
from dtrain.parts.parts import Parts
from dtrain.training import goal
from dtrain.training.run import Run
from dtrain.training.terminal import scores_text


def opening(run: Run) -> None:
    parts, step = run.parts, run.parts.progress.step
    log.std.info("model   %s", _model(parts))
    log.std.info("data    %s", _data(parts))
    log.std.info("device  %s", _device(parts))
    log.std.info("run     %s%s", run.start.folder, f", resumed at step {step:,}" if step else "")
    for key, (old, new) in run.start.changes().items():
        log.std.info("%s changes from %s to %s.", key, old, new)
    extent = run.controls.extent
    for segment in curves.parse(run.controls.ctx.lr_curve)[:1]:
        if segment.op == "warmup" and extent.steps(segment.length, "lr_curve") > (extent.total or math.inf):
            log.std.warning('The run ends before its warm-up does. A bare length is in epochs, unlike "500 steps".')


def closing(run: Run, words: Sequence[str] | None) -> None:
    """`words` are those of the command line, if there was one."""
    progress, metric, state, reason = (
        run.parts.progress,
        goal.metric(run.parts),
        run.bulletin.state,
        run.bulletin.reason,
    )
    line = f"{state.capitalize()} at step {progress.step:,} ({reason})."
    if metric in progress.best:
        line += f" Best {scores_text({metric: progress.best[metric]})} at step {progress.best_step:,}."
    log.std.info(line)
    finished, launcher = state == "finished", launch().launcher if run.cluster.size > 1 else ""
    settings = {"model_dir": str(run.start.folder)} | ({reason: 2 * run.controls.ctx[reason]} if finished else {})
    how = ", ".join(f"{key}={value!r}" for key, value in settings.items())
    if words is not None:
        kept = list(words)
        for key, value in settings.items():
            flag = f"--{key}"
            at = next(
                (i for i, w in enumerate(kept) if w.partition("=")[0] in (flag, flag.replace("_", "-"))), len(kept)
            )
            kept[at : at + (1 if "=" in "".join(kept[at : at + 1]) else 2)] = [flag, str(value)]
        how = shlex.join(kept if launcher == "torchrun" else ["python", *kept])
    under = f", under {launcher} as before" if launcher else ""
    log.std.info("To %s%s: %s", "train on" if finished else "resume", under, how)


def _model(parts: Parts) -> str:
    params = list(parts.model.parameters())
    total, trained = sum(p.numel() for p in params), sum(p.numel() for p in params if p.requires_grad)
    size = f"{total:,} parameters" + (f", {trained:,} trained" if trained != total else "")
    optimizers = ", ".join(f"{name} {type(o).__name__}".strip() for name, o in parts.optimizers.items())
    return f"{type(parts.model).__name__}, {size}; {optimizers}"


def _data(parts: Parts) -> str:
    data, accumulate = parts.data, parts.config.ctx.accumulate
    splits = {"training": data.train} | {label or "validation": split for label, split in data.valid_sets.items()}
    sizes = ", ".join(
        f"{'streamed' if s.num_total is None else format(s.num_total, ',')} {n}" for n, s in splits.items()
    )
    batch = f"batch {data.train.batch_size}" + (f" in {accumulate} passes" if accumulate > 1 else "")
    steps = f", {data.train.num_batch:,} steps an epoch" if data.train.num_batch else ""
    return f"{data.about.name}: " * bool(data.about.name) + f"{sizes} samples; {batch}{steps}"


def _device(parts: Parts) -> str:
    ctx, cluster, device, threads = parts.config.ctx, parts.cluster, parts.device, torch.get_num_threads()
    words = [
        f"{cluster.size} ranks ({cluster.name})" if cluster.size > 1 else "",
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        f"{threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else "",
        ctx.precision,
        "channels-last" if parts.channels_last else "",
        "compiled" if ctx.compile else "",
    ]
    return ", ".join(filter(None, words))

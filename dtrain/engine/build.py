"""The one way from a spec and a checkpoint to a state that can be trained, scored or exported."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from dtrain import optim, sharding
from dtrain.checkpointing.train_state import Stateful, TrainState
from dtrain.cluster import process, shards
from dtrain.cluster.local import Cluster
from dtrain.config import context
from dtrain.config.config import Config
from dtrain.config.spec import RunSpec
from dtrain.data import Data
from dtrain.data.connect import connect
from dtrain.engine import sanity
from dtrain.engine.evaluator import Evaluator
from dtrain.engine.hook_runner import HookRunner
from dtrain.engine.loss_watch import LossWatch
from dtrain.engine.runtime import Runtime
from dtrain.engine.step import StepRunner
from dtrain.errors import ConfigError
from dtrain.estimator import (
    Estimator,
    all_buffers,
    all_layers,
    call_step,
    ignored_label,
    metrics_by_name,
    search_again,
    takes,
)
from dtrain.hooks import Hook, Monitor, listed
from dtrain.metrics import criteria, named
from dtrain.metrics.confusion import CONFUSION
from dtrain.metrics.meter import Meter
from dtrain.model import finetune, meta
from dtrain.model.average import Average
from dtrain.model.optimizers import load_optimizer_state
from dtrain.progress import Progress
from dtrain.run import forking, identity
from dtrain.sharding import Sharding
from dtrain.steering.schedulers import SchedulerCurve, is_scheduler
from dtrain.steering.steering import Steering
from dtrain.storage.changes import ChangeLog
from dtrain.storage.checkpoints import Checkpoint, weights_in
from dtrain.utils import seeding


class Engine(NamedTuple):
    """What `build` returns. It owns nothing: each of these owns its share."""

    state: TrainState
    runtime: Runtime
    steering: Steering
    runner: StepRunner
    evaluator: Evaluator
    hooks: HookRunner
    losses: LossWatch


@contextmanager
def build(
    spec: RunSpec,
    cluster: Cluster,
    checkpoint: Checkpoint | None = None,
    *,
    changes: ChangeLog | None = None,
    trainer: Any = None,
    data: Data | None = None,
) -> Iterator[Engine]:
    """Afterwards the process and the model are as they were, but for the weights.

    `changes` are those of a run that is to be trained on. Hooks run only if there is a `trainer` to call them with.
    `data` stands in for `build_data`'s.
    """
    config, fresh = spec.config, checkpoint is None
    config.fix_paths()
    with ExitStack() as undo:
        device = undo.enter_context(process.claimed(spec, cluster))
        seeding.seed(config.ctx.random_seed, device)
        sanity.method_names(spec.estimator, Estimator)
        with context.ctx(**config.ctx):
            estimator = spec.estimator()
        estimator.device, estimator.progress, estimator.fresh = device, Progress(), fresh
        estimator.data = data or _call(estimator, config, "data", Data)
        undo.callback(estimator.data.close)
        connect(estimator.data, config, device, cluster)
        divided = _build_modules(estimator, config, cluster, checkpoint, undo)
        optimizers = _build_optimizers(estimator, config, divided)
        metrics = _build_metrics(estimator, config)
        curve = _build_curve(estimator, config)
        hook_list = _build_hooks(estimator, config)
        search_again(estimator)
        _place(estimator)  # again, for modules that the later methods made
        replicated = filterfalse(shards.is_sharded, estimator.named_parameters().values())
        cluster.copy_from_chief([*replicated, *all_buffers(estimator)])
        if divided:
            divided.finish_building()
        sanity.optimizers(estimator, optimizers, isinstance(curve, SchedulerCurve))
        sanity.unused_settings(config, estimator, optimizers)

        estimator.ctx = config.ctx
        identity.as_built(estimator)  # before a checkpoint or a hook changes it
        hooks = HookRunner(hook_list if trainer else [], estimator, trainer, config.secrets)
        layout = spec.stored.channels_last if spec.stored and not fresh else None
        if spec.stored and spec.forking and "model" in identity.differences(spec.stored, estimator):
            layout = None
        runtime = Runtime(config, cluster, estimator, layout, divided, undo)
        steering = Steering(
            config, estimator, optimizers.values(), curve, changes or ChangeLog(), runtime.check_division
        )
        average = Average(estimator.model, optimizers.values(), config.ctx)
        evaluator = Evaluator(estimator, metrics, runtime, hooks, average)
        runner = StepRunner(estimator, runtime, Meter(evaluator.additive, runtime.cuda_graphs))
        entries: dict[str, Stateful] = {"scores": evaluator.scores, "changes": steering, "scalers": runner}
        entries["losses"] = losses = LossWatch()
        entries["matmul"] = runtime.matmul
        state = TrainState(estimator, optimizers, average, entries, hooks, evaluator.scored, cluster)
        state.modes.set()
        if not cluster.is_chief:
            seeding.seed(seeding.derive(config.ctx.random_seed, cluster.rank), device)
        if changes and spec.stored and estimator.data.train:
            if checkpoint and spec.forking:
                checkpoint = forking.adapted(checkpoint, spec.stored, state, config.plain(), cluster)
            elif checkpoint or changes.surviving or spec.until is not None:
                identity.refuse_another_run(spec, estimator)
        if checkpoint:
            state.restore(checkpoint)
        if not trainer:
            hooks.take_up()
        yield Engine(state, runtime, steering, runner, evaluator, hooks, losses)


def _call(estimator: Estimator, config: Config, what: str, kind: Any = object) -> Any:
    """A `build_` method, with the settings as they stand: what it builds may add to them."""
    estimator.ctx = config.ctx
    with context.ctx(**config.ctx):
        return sanity.expect(f"build_{what}", getattr(estimator, f"build_{what}")(), kind)


def _place(estimator: Estimator) -> None:
    for module in estimator.modules().values():
        if not any(map(shards.is_sharded, module.parameters())):
            module.to(estimator.device)


def _build_modules(
    estimator: Estimator, config: Config, cluster: Cluster, checkpoint: Checkpoint | None, undo: ExitStack
) -> Sharding | None:
    ctx, sharded = config.ctx, sharding.applies(config, cluster)
    if sharded:
        undo.enter_context(process.memory_kept(estimator.device, sharding.KEPT_IN_BUILDING))
    seeding.seed(ctx.random_seed, estimator.device)  # again, so that the weights do not depend on what the data drew
    model = _call(estimator, config, "model", nn.Module | Mapping)
    estimator.model = nn.ModuleDict(model) if isinstance(model, dict) else model
    estimator.loss_function = criteria.recognised(_call(estimator, config, "criterion"))
    weights, read = weights_in(checkpoint) if checkpoint else {}, finetune.read_weights
    if starts_from_weights := ctx.init_from and estimator.fresh:
        weights = read(ctx.init_from, lazy=True) if sharded else cluster.from_chief(lambda: read(ctx.init_from))
    fill = meta.filler(estimator, weights.get("model", {}))
    divided = Sharding(estimator, config, cluster, fill, undo) if sharded else None
    for module in estimator.modules().values():
        fill(module)
    _place(estimator)
    _shape_lazy_layers(estimator, config)
    if starts_from_weights:
        finetune.load_modules(estimator.modules(), weights, ctx.init_from)
    finetune.freeze(estimator.named_parameters(), ctx.freeze)
    return divided


def _shape_lazy_layers(estimator: Estimator, config: Config) -> None:
    tensors = [*estimator.named_parameters().values(), *all_buffers(estimator)]
    if any(map(nn.parameter.is_lazy, tensors)) and estimator.data.train:
        # A pass gives them their shapes. Only a first draft of the optimizers can tell their names.
        names = [""] if takes(estimator.step, "batch") else optim.by_step(_call(estimator, config, "optimizer"))
        modes = {layer: layer.training for layer in all_layers(estimator)}
        with torch.no_grad():
            estimator.model.eval()
            for name in names:
                call_step(estimator, estimator.data.train.peek(), name)
        for layer, mode in modes.items():
            layer.training = mode


def _build_optimizers(estimator: Estimator, config: Config, divided: Sharding | None) -> dict[str, Optimizer]:
    estimator.optimizer = _call(estimator, config, "optimizer", Optimizer | Mapping | list | tuple)
    optimizers = optim.flat(estimator.optimizer)
    for optimizer in optimizers.values():
        sanity.expect("build_optimizer", optimizer, Optimizer)
        if divided:
            divided.take_over(optimizer)
        if optimizer.state:  # from earlier training, perhaps elsewhere
            load_optimizer_state(optimizer, optimizer.state_dict())
        if optim.has_modes(optimizer):
            optimizer.train()  # type: ignore[attr-defined]
    return optimizers


def _build_curve(estimator: Estimator, config: Config) -> Any:
    curve = _call(estimator, config, "curve")
    if not is_scheduler(curve):
        if not (curve is None or callable(curve)):
            raise ConfigError(
                f"build_curve must return a scheduler of torch or timm, or a function, and {type(curve).__name__} is"
                " neither. The setting lr_curve has the usual curves, with a warm-up."
            )
        return curve
    if len(optim.flat(estimator.optimizer)) > 1:
        raise ConfigError("A scheduler has one optimizer, and the curve is that of all. Use lr_curve, or a function.")
    return SchedulerCurve(curve, estimator.data.train.num_batch if estimator.data.train else 1)


def _build_metrics(estimator: Estimator, config: Config) -> dict[str, Any]:
    wanted, metrics = _call(estimator, config, "metrics"), {}
    for name, metric in metrics_by_name(wanted).items():
        if isinstance(metric, str) and metric.lower() == CONFUSION:
            metric = CONFUSION
        elif isinstance(metric, str):
            metric = named.by_name(metric.rpartition("/")[2], estimator.pred, ignored_label(estimator))
        elif not (isinstance(metric, named.Additive) or callable(metric)):
            raise ConfigError(f"The metric {name} is not a name, a function or a torchmetrics object: {metric!r}.")
        metrics[name] = metric.to(estimator.device) if isinstance(metric, nn.Module) else metric
    return metrics


def _build_hooks(estimator: Estimator, config: Config) -> list[Hook]:
    hooks = listed(_call(estimator, config, "hooks"))
    for hook in hooks:
        sanity.method_names(type(sanity.expect("build_hooks", hook, Hook)), Hook)
    return hooks + ([Monitor(config.ctx.monitor, config.ctx.monitor_steps)] if config.ctx.monitor else [])

"""The one way from a spec and a checkpoint to a state that can be trained, scored or exported."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from dtrain import optim, sharding
from dtrain.checkpointing.app_state import AppState
from dtrain.checkpointing.restore import restore_state
from dtrain.checkpointing.train_state import Stateful, TrainState
from dtrain.cluster import process, shards
from dtrain.cluster.local import Cluster
from dtrain.config import context
from dtrain.config.config import Config
from dtrain.config.spec import RunSpec
from dtrain.curves import Extent
from dtrain.data import Data
from dtrain.data.connect import connect
from dtrain.data.splits.steps_only import NoData
from dtrain.engine import private_training, sanity
from dtrain.engine.divider import Divider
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
    forget_found_modules,
    ignored_label,
    metrics_by_name,
    takes,
)
from dtrain.hooks import Hook, Monitor, as_hook_list
from dtrain.metrics import criteria, named
from dtrain.metrics.confusion import CONFUSION
from dtrain.metrics.meter import Meter
from dtrain.model import finetune, meta
from dtrain.model.average import WeightAverage
from dtrain.model.averaged_view import AveragedView
from dtrain.model.build_trace import BuildTrace
from dtrain.model.modes import TrainingModes
from dtrain.model.optimizers import load_optimizer_state
from dtrain.progress import Progress
from dtrain.run import data_outline, fold_leaks, forking, identity
from dtrain.sharding import Sharding
from dtrain.steering.rates import total_steps
from dtrain.steering.schedulers import SchedulerCurve, is_scheduler
from dtrain.steering.steering import Steering
from dtrain.storage.changes import ChangeLog
from dtrain.storage.checkpoints import Checkpoint, weights_in
from dtrain.update import Unavailable, services
from dtrain.utils import seeding


class Engine(NamedTuple):
    """The parts that `build` makes, and that the loop drives."""

    state: TrainState
    runtime: Runtime
    steering: Steering
    runner: StepRunner
    evaluator: Evaluator
    hooks: HookRunner
    losses: LossWatch
    divider: Divider
    secret_seed: int | None  # of private training


class _Built(NamedTuple):
    """An estimator, and what its build methods gave that it does not hold itself."""

    estimator: Estimator
    optimizers: dict[str, Optimizer]
    metrics: dict[str, Any]
    curve: Any
    hooks: list[Hook]
    sharding: Sharding | None
    secret_seed: int | None


@contextmanager
def build(
    spec: RunSpec,
    cluster: Cluster,
    checkpoint: Checkpoint | None = None,
    *,
    changes: ChangeLog | None = None,
    trainer: Any = None,
    data: Data | None = None,
    purpose: str = "train",
) -> Iterator[Engine]:
    """Yield an Engine at a checkpoint, or at step 0. Afterwards the process and the model are as they were.

    Only the weights stay as they have become. `changes` are those of a run that is to be trained on. Hooks run only if
    there is a `trainer` to call them with. `data` stands in for `build_data`'s. `purpose` is the estimator's.
    """
    config = spec.config
    config.make_paths_absolute()
    with ExitStack() as undo:
        device = undo.enter_context(process.configured_for_run(spec, cluster))
        built = _build_estimator(spec, cluster, device, checkpoint, data, purpose, undo)
        identity.describe_as_built(built.estimator)  # before a checkpoint or a hook changes it
        engine = _build_engine(spec, cluster, built, changes or ChangeLog(), trainer, undo)
        engine.state.modes.apply()
        if not cluster.is_chief:
            seeding.seed(seeding.derive_seed(config.ctx.random_seed, cluster.rank), device)

        if changes and not checkpoint:
            fold_leaks.check_init_from(config, built.estimator.data, cluster)
        if changes and spec.stored and built.estimator.data.train:
            if checkpoint and spec.forking:
                checkpoint = forking.adapt_checkpoint(checkpoint, spec.stored, engine.state, config.json_values())
            elif checkpoint or changes.surviving or spec.until is not None:
                identity.refuse_another_run(spec, built.estimator)
        if checkpoint:
            restore_state(engine.state, checkpoint)
        del checkpoint  # or this frame would keep it for as long as the run lasts
        if not trainer:  # so no hook's `begin` is to come
            engine.state.app.start_tracking()
        yield engine


def _build_estimator(
    spec: RunSpec,
    cluster: Cluster,
    device: torch.device,
    checkpoint: Checkpoint | None,
    data: Data | None,
    purpose: str,
    undo: ExitStack,
) -> _Built:
    """Call the user's build methods in their order, and give every rank the chief's weights."""
    config = spec.config
    seeding.seed(config.ctx.random_seed, device)
    sanity.check_method_names(spec.estimator, Estimator)
    with context.ctx(**config.ctx):
        estimator = spec.estimator()
    estimator.device = device
    estimator.progress = Progress()
    estimator.fresh = checkpoint is None
    services(estimator).providers.update(purpose=lambda: purpose, cluster=lambda: cluster)

    with data_outline.noting_attributes(estimator):
        estimator.data = data or _build_data(estimator, config)
    if isinstance(data, data_outline.OutlinedData):
        data.restore_attributes(estimator)
    undo.callback(estimator.data.close)
    connect(estimator.data, config, device, cluster)
    services(estimator).providers["total_steps"] = partial(_total_steps, estimator)
    sharded = _build_modules(estimator, config, cluster, checkpoint, undo)
    optimizers = _build_optimizers(estimator, config, sharded)
    secret_seed = private_training.use_secret_seed(spec, estimator, cluster, undo)
    metrics = _build_metrics(estimator, config)
    curve = _build_curve(estimator, config)
    hooks = _build_hooks(estimator, config)

    forget_found_modules(estimator)
    _move_to_device(estimator)  # again, for modules that the later methods made
    replicated = filterfalse(shards.is_sharded, estimator.named_parameters().values())
    cluster.copy_from_chief([*replicated, *all_buffers(estimator)])
    if sharded:
        sharded.finish_building()
    sanity.check_optimizers(estimator, optimizers, isinstance(curve, SchedulerCurve) or curve is optim.OWN_RATES)
    sanity.warn_of_unused_settings(config, estimator, optimizers)
    sanity.check_update_methods(estimator)
    sanity.check_zip_steps(estimator)
    estimator.ctx = config.ctx
    return _Built(estimator, optimizers, metrics, curve, hooks, sharded, secret_seed)


def _build_engine(
    spec: RunSpec, cluster: Cluster, built: _Built, changes: ChangeLog, trainer: Any, undo: ExitStack
) -> Engine:
    config = spec.config
    estimator = built.estimator
    hook_list = built.hooks if trainer else []
    modes = TrainingModes(estimator)
    app = AppState(estimator, hook_list, trainer, config.secrets)
    hooks = HookRunner(hook_list, trainer, app, modes)
    average = WeightAverage(estimator.model, built.optimizers.values(), config.ctx)
    services(estimator).providers["averaged_model"] = partial(_averaged_model, estimator, average, bool(built.sharding))
    runtime = Runtime(config, cluster, estimator, _stored_layout(spec, estimator), built.sharding, undo)
    steering = Steering(config, estimator, built.optimizers.values(), built.curve, changes, runtime.check_division)
    divider = Divider(estimator, runtime, steering)
    evaluator = Evaluator(estimator, built.metrics, runtime, hooks, app, average, divider)
    runner = StepRunner(estimator, runtime, Meter(evaluator.additive), steering.groups, average)
    losses = LossWatch()
    checkpoint_entries: dict[str, Stateful] = {
        "scores": evaluator.scores,
        "changes": steering,
        "scalers": runner,
        "losses": losses,
        "matmul": runtime.matmul,
    }
    if runtime.compiler:
        checkpoint_entries["compiler"] = runtime.compiler
    state = TrainState(estimator, built.optimizers, average, modes, app, evaluator.scored, checkpoint_entries, cluster)
    return Engine(state, runtime, steering, runner, evaluator, hooks, losses, divider, built.secret_seed)


def _stored_layout(spec: RunSpec, estimator: Estimator) -> bool | None:
    """Whether the run has chosen channels-last, or None if it has yet to choose for this model."""
    if not spec.stored or estimator.fresh:
        return None
    if spec.forking and "model" in identity.find_differences(spec.stored, estimator):
        return None
    return spec.stored.channels_last


def _call(estimator: Estimator, config: Config, what: str, kind: Any = object) -> Any:
    """Call a `build_` method, with the settings as they stand: what an earlier one built may have added to them."""
    estimator.ctx = config.ctx
    with context.ctx(**config.ctx):
        return sanity.check_return_type(f"build_{what}", getattr(estimator, f"build_{what}")(), kind)


def _build_data(estimator: Estimator, config: Config) -> Data:
    with data_outline.noting_globals(estimator):
        data = _call(estimator, config, "data", Data | None)
    if data is not None:
        return data
    if not config.ctx.max_steps:
        raise ConfigError(
            "build_data has returned None. It must return a dt.data.Data, or if the step makes its own data, the run"
            " needs max_steps."
        )
    with context.ctx(**config.ctx):
        return NoData()


def _total_steps(estimator: Estimator) -> int | None:
    steps_per_epoch = estimator.data.train.num_batch if estimator.data.train else None
    return total_steps(estimator.ctx, Extent(steps_per_epoch, None, estimator.progress.rebatched))


def _averaged_model(estimator: Estimator, average: WeightAverage, is_sharded: bool) -> AveragedView:
    if not average.enabled:
        raise Unavailable("self.averaged_model needs the setting average, such as average = ema.")
    if is_sharded:
        raise Unavailable("self.averaged_model cannot be combined with shard.")
    return AveragedView(estimator.model, average.means)


def _move_to_device(estimator: Estimator) -> None:
    for module in estimator.modules().values():
        if not any(map(shards.is_sharded, module.parameters())):
            module.to(estimator.device)


def _build_modules(
    estimator: Estimator, config: Config, cluster: Cluster, checkpoint: Checkpoint | None, undo: ExitStack
) -> Sharding | None:
    """Build the model and the criterion, and give them their first weights."""
    ctx = config.ctx
    is_sharded = sharding.is_enabled(config, cluster)
    if is_sharded:
        undo.enter_context(process.retain_freed_memory(estimator.device, sharding.MMAP_THRESHOLD_IN_BUILD))
    seeding.seed(ctx.random_seed, estimator.device)  # again, so that the weights do not depend on what the data drew
    with BuildTrace() as trace:
        model = _call(estimator, config, "model", nn.Module | Mapping)
        estimator.model = nn.ModuleDict(model) if isinstance(model, dict) else model
        estimator.loss_function = criteria.as_module(_call(estimator, config, "criterion"))
    starts_from_weights = ctx.init_from and estimator.fresh
    if starts_from_weights and is_sharded:
        weights = finetune.read_weights(ctx.init_from, lazy=True)
    elif starts_from_weights:
        weights = cluster.from_chief(lambda: finetune.read_weights(ctx.init_from))
    else:
        weights = weights_in(checkpoint) if checkpoint else {}
    fill = meta.make_materializer(estimator, weights.get("model", {}), trace)
    sharded = Sharding(estimator, config, cluster, fill, undo) if is_sharded else None
    for module in estimator.modules().values():
        fill(module)
    _move_to_device(estimator)
    _shape_lazy_layers(estimator, config)
    if starts_from_weights:
        finetune.load_modules(estimator.modules(), weights, ctx.init_from)
    finetune.freeze(estimator.named_parameters(), ctx.freeze)
    return sharded


def _shape_lazy_layers(estimator: Estimator, config: Config) -> None:
    """Give layers like LazyLinear their shapes, by one pass."""
    tensors = [*estimator.named_parameters().values(), *all_buffers(estimator)]
    if any(map(nn.parameter.is_lazy, tensors)) and estimator.data.train:
        # Only a first draft of the optimizers can tell the names that `step` takes.
        names = [""] if takes(estimator.step, "batch") else optim.group_by_step(_call(estimator, config, "optimizer"))
        modes = {layer: layer.training for layer in all_layers(estimator)}
        with torch.no_grad():
            estimator.model.eval()
            for name in names:
                call_step(estimator, estimator.data.train.peek(), name)
        for layer, mode in modes.items():
            layer.training = mode


def _build_optimizers(estimator: Estimator, config: Config, sharded: Sharding | None) -> dict[str, Optimizer]:
    estimator.optimizer = _call(estimator, config, "optimizer", Optimizer | Mapping | list | tuple)
    optimizers = optim.flatten(estimator.optimizer)
    for optimizer in optimizers.values():
        sanity.check_return_type("build_optimizer", optimizer, Optimizer)
        if sharded:
            sharded.attach_optimizer(optimizer)
        if optimizer.state:  # from earlier training, perhaps elsewhere
            load_optimizer_state(optimizer, optimizer.state_dict())
        if optim.has_train_eval_modes(optimizer):
            optimizer.train()  # type: ignore[attr-defined]
    return optimizers


def _build_curve(estimator: Estimator, config: Config) -> Any:
    curve = _call(estimator, config, "curve")
    if not is_scheduler(curve):
        if not (curve is None or curve is optim.OWN_RATES or callable(curve)):
            raise ConfigError(
                f"build_curve must return a scheduler of torch or timm, or a function, and {type(curve).__name__} is"
                " neither. The setting lr_curve has the usual curves, with a warm-up."
            )
        return curve
    if len(optim.flatten(estimator.optimizer)) > 1:
        raise ConfigError("A scheduler has one optimizer, and the curve is that of all. Use lr_curve, or a function.")
    return SchedulerCurve(curve, estimator.data.train.num_batch if estimator.data.train else 1)


def _build_metrics(estimator: Estimator, config: Config) -> dict[str, Any]:
    """Those of `build_metrics`, and any others that the setting `metrics` names."""
    wanted = metrics_by_name(_call(estimator, config, "metrics"))
    wanted |= {name: name for name in config.ctx.metrics if name not in wanted}
    metrics = {}
    for name, metric in wanted.items():
        if isinstance(metric, str) and metric.lower() == CONFUSION:
            metric = CONFUSION
        elif isinstance(metric, str):
            metric = named.by_name(metric.rpartition("/")[2], estimator.pred, ignored_label(estimator))
        elif not (isinstance(metric, named.Additive) or callable(metric)):
            raise ConfigError(f"The metric {name} is not a name, a function or a torchmetrics object: {metric!r}.")
        metrics[name] = metric.to(estimator.device) if isinstance(metric, nn.Module) else metric
    return metrics


def _build_hooks(estimator: Estimator, config: Config) -> list[Hook]:
    hooks = as_hook_list(_call(estimator, config, "hooks"))
    for hook in hooks:
        sanity.check_method_names(type(sanity.check_return_type("build_hooks", hook, Hook)), Hook)
    if config.ctx.monitor:
        return [*hooks, Monitor(config.ctx.monitor, config.ctx.monitor_steps)]
    return hooks

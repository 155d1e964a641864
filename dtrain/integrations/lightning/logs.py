"""`self.log`: it notes values without reading them, and they become the run's metrics after the step."""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.errors import ConfigError
from dtrain.hooks import Hook
from dtrain.link.messages import RESERVED
from dtrain.metrics.whole_set import synced_over
from dtrain.utils import private

_TAKEN_IN_TRAINING = RESERVED | {"loss"}
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}

# How a value of a whole epoch comes about, apart from those of _COMBINE.
_STEP_MEAN = "step mean"  # dtrain takes the mean over the steps
_MEAN = "mean"  # of what was logged outside the steps
_METRIC = "metric"  # a torchmetrics object computes it

# A value of a whole epoch: dtrain's name for it, Lightning's names, and how it comes about.
_Key = tuple[str, tuple[str, ...], str]


class Logs(Hook):
    """Turns a module's calls of `log` into metrics, and keeps Lightning's `callback_metrics`.

    A value keeps its name, without Lightning's "_step" and "_epoch". One whose name dtrain has taken, such as "lr",
    becomes "logged/lr". All that is noted here is state, which a rehearsal undoes and a checkpoint holds.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.batch_size = 1  # of the pass that is running
        self.pending: list[tuple[Any, ...]] = []  # the calls since the last step or hook ended
        self.latest: dict[str, Any] = {}  # by Lightning's names
        self.totals: dict[str, dict[_Key, Any]] = {"train": {}, "valid": {}}  # of the epoch so far, on this rank
        self.to_reset: dict[str, dict[str, None]] = {"train": {}, "valid": {}}  # the logged torchmetrics, by path

    def add(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Note a call of `LightningModule.log`. Every value is shown, logged and combined over the ranks."""
        metric = None
        if isinstance(value, nn.Module) and hasattr(value, "compute"):
            metric = value
            value = private.last_batch_value(metric)
        elif isinstance(value, Tensor) and value.numel() == 1:
            value = value.detach().clone()  # the step may go on to change it in place
        elif not isinstance(value, Number):
            found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ConfigError(f"self.log({name!r}, ...) takes one number or a torchmetrics object, not {found}.")
        count = self.batch_size if batch_size is None else batch_size
        self.pending.append((name, value, metric, on_step, on_epoch, reduce_fx, count, add_dataloader_idx))

    def callback_metrics(self, is_training: bool) -> dict[str, Tensor]:
        """The latest value of each name: a training step's at once, and an epoch's when it has ended."""
        values = dict(self.latest)
        if is_training:
            for name, value, _, on_step, *_ in self.pending:
                if on_step is not False and value is not None:
                    values[name] = value
        return {name: torch.as_tensor(value) for name, value in values.items()}

    # After a step or a hook.

    def post_step(self, trainer: Any) -> None:
        """Give dtrain what the step has logged."""
        if not self.pending:
            return
        phase = trainer.phase
        is_training = phase == "train"
        label = "" if is_training else trainer.valid_set
        for name, value, metric, on_step, on_epoch, reduce_fx, count, add_index in self.pending:
            on_step = is_training if on_step is None else on_step
            on_epoch = not is_training if on_epoch is None else on_epoch
            reduction = _METRIC if metric is not None else _reduction(name, reduce_fx)
            own_name = _own_name(name, phase)
            if is_training and on_step and value is not None:
                self.latest[name] = value
                if on_epoch:
                    self.latest[f"{name}_step"] = value
            if value is not None and (reduction == _MEAN or not on_epoch):
                trainer.record({own_name: (value, count)})
            if metric is not None:
                value = self._note_metric(name, metric, phase)
            if on_epoch:
                names: tuple[str, ...] = (name, f"{name}_epoch") if on_step else (name,)
                if label:
                    own_name = f"{label}/{own_name}"
                    index = list(trainer.estimator.data.valid_sets).index(label)
                    names = tuple(f"{each}/dataloader_idx_{index}" for each in names) if add_index else names
                self._accumulate(phase, (own_name, names, _STEP_MEAN if reduction == _MEAN else reduction), value)
        self.pending.clear()

    def collect(self, phase: str) -> None:
        """Count what a hook has logged outside the steps towards the epoch's values."""
        for name, value, metric, _, _, reduce_fx, _, _ in self.pending:
            reduction = _METRIC if metric is not None else _reduction(name, reduce_fx)
            if metric is not None:
                value = self._note_metric(name, metric, phase)
            self._accumulate(phase, (_own_name(name, phase), (name,), reduction), value)
        self.pending.clear()

    def plot(self, trainer: Any) -> None:
        """Draw what has been logged outside any epoch."""
        values = {name: value for name, value, *_ in self.pending if value is not None}
        self.latest |= values
        trainer.plot(values)
        self.pending.clear()

    def _note_metric(self, name: str, metric: nn.Module, phase: str) -> str:
        """Have a torchmetrics object reset after the epoch, and return its path in the module."""
        paths = self.to_reset[phase]
        for path in paths:
            if self.module.get_submodule(path) is metric:
                return path
        for path, layer in self.module.named_modules():
            if layer is metric:
                paths[path] = None
                return path
        raise ConfigError(f"self.log({name!r}, ...) got a metric that the module does not hold. Make it an attribute.")

    def _accumulate(self, phase: str, key: _Key, value: Any) -> None:
        totals = self.totals[phase]
        reduction = key[2]
        if reduction == _STEP_MEAN:
            totals[key] = None
        elif reduction == _METRIC:
            totals[key] = value
        elif reduction == _MEAN:
            totals.setdefault(key, []).append(value)
        else:
            value = torch.as_tensor(value).reshape(()).float()
            totals[key] = _COMBINE[reduction](totals[key], value) if key in totals else value

    # At the end of an epoch or a validation. Every rank makes these calls.

    def compute(self, phase: str, cluster: Any, step_means: Mapping[str, float]) -> dict[str, Any]:
        """Finish the epoch's values over all ranks. Returns those that are not among dtrain's `step_means`."""
        self.collect(phase)
        by_rank = cluster.all_gather({key: _on_host(total) for key, total in self.totals[phase].items()})
        self.totals[phase].clear()
        scores = {}
        for key in dict.fromkeys(key for totals in by_rank for key in totals):
            own_name, names, reduction = key
            if reduction == _STEP_MEAN:
                value = step_means[own_name]
            else:
                parts = [totals[key] for totals in by_rank if key in totals]
                value = scores[own_name] = self._combine(reduction, parts, cluster)
            self.latest |= dict.fromkeys(names, value)
        return scores

    def _combine(self, reduction: str, parts: list[Any], cluster: Any) -> Any:
        if reduction == _METRIC:
            metric: Any = self.module.get_submodule(parts[0])
            with synced_over(cluster, metric):
                return metric.compute()
        if reduction == _MEAN:
            values = [value for part in parts for value in part]
            return sum(values) / len(values)
        return {"sum": sum, "max": max, "min": min}[reduction](parts)  # type: ignore[operator]

    def reset_metrics(self, phase: str) -> None:
        for path in self.to_reset[phase]:
            self.module.get_submodule(path).reset()  # type: ignore[operator]
        self.to_reset[phase].clear()


def _own_name(name: str, phase: str) -> str:
    return f"logged/{name}" if name in (_TAKEN_IN_TRAINING if phase == "train" else RESERVED) else name


def _reduction(name: str, reduce_fx: Any) -> str:
    reduction = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    if reduction in (_MEAN, "avg"):
        return _MEAN
    if reduction not in _COMBINE:
        raise ConfigError(f"self.log({name!r}, ...) has reduce_fx={reduce_fx!r}. Choose mean, sum, max or min.")
    return reduction


def _on_host(total: Any) -> Any:
    if isinstance(total, list):
        return list(map(float, total))
    return float(total) if isinstance(total, Tensor) else total

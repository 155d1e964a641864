"""`dt.fit`: training a model and data that the user already has, with no subclass to write."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain.data import Data
from dtrain.estimator import ClassEstimator, Estimator
from dtrain.hooks import Hook
from dtrain.training.trainer import Result, train


def fit(
    model: nn.Module,
    train_set: Any,
    valid_set: Any = None,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    metrics: Sequence[str] | Mapping[str, Any] = (),
    optimizer: Optimizer | None = None,
    hooks: Sequence[Hook] = (),
    **settings: Any,
) -> Result:
    """Train `model` in place on (input, target) samples. The sets are whatever `dt.data.Data` takes, or one of those.

    Without `loss`, or with a cross-entropy, the model is a classifier and reports top1.
    """
    if callable(loss) and loss in (nn.functional.cross_entropy, nn.functional.nll_loss):
        loss = nn.NLLLoss() if loss is nn.functional.nll_loss else None
    base: Any = ClassEstimator if loss is None or isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) else Estimator

    class Fit(base):
        def build_data(self) -> Data:
            return train_set if isinstance(train_set, Data) else Data(train_set, valid_set)

        def build_model(self) -> nn.Module:
            return model

        def build_criterion(self) -> Any:
            return super().build_criterion() if loss is None else loss

        def build_optimizer(self) -> Any:
            return optimizer or super().build_optimizer()

        def build_metrics(self) -> Mapping[str, Any]:
            return _by_name(super().build_metrics()) | _by_name(metrics)

        def build_hooks(self) -> Sequence[Hook]:
            return hooks

    Fit.__name__ = type(model).__name__
    return train(Fit, **settings)


def _by_name(metrics: Any) -> dict[str, Any]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    listed = [metrics] if isinstance(metrics, str) else metrics
    return {m if isinstance(m, str) else getattr(m, "__name__", type(m).__name__): m for m in listed}

"""The `Result` that training returns."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dtrain.errors import Error
from dtrain.reporting.terminal import format_scores
from dtrain.state.walker import ObjectGraph
from dtrain.storage import checkpoints
from dtrain.storage.module_state import load_unwrapped_state_dict

MAX_METRICS_IN_REPR = 4


@dataclass(frozen=True, repr=False)
class Result:
    """How a run ended, what it scored and the trained model. `dt.fit`, `dt.train` and `Trainer.train` return it."""

    state: str  # "finished", or "stopped" if the run can go on
    reason: str  # what finished it (max_ep, max_steps or patience) or stopped it (command or time_limit)
    step: int  # optimizer steps done
    valid: dict[str, Any]  # the metrics of the last validation
    best: dict[str, Any]  # the metrics of the best validation
    history: list[dict[str, Any]]  # a row per epoch and validation: step, epoch, lr, train, valid
    run_dir: Path  # the run's folder
    model: nn.Module  # in eval mode, with the last weights or their average. If validation scores a copy, that one
    best_checkpoint: Path  # the folder of the best checkpoint, or without validation of the last
    modules: dict[str, nn.Module]  # all of the estimator's by name, "model" too, with the last weights

    @cached_property
    def best_model(self) -> nn.Module:
        """A copy of the model with the weights that scored best, in eval mode.

        They are read from the run folder at the first use, so use it before the run trains on.
        """
        return self._copy_with_weights(self.model, self._read_best("model")["model"]["model_state_dict"])

    @cached_property
    def best_modules(self) -> dict[str, nn.Module]:
        """Copies of the estimator's modules by name, such as a head that is an attribute, with the best weights."""
        weights = checkpoints.weights_in(self._read_best("model", "state"))
        return {
            name: self._copy_with_weights(module, weights[name])
            for name, module in self.modules.items()
            if name in weights
        }

    def _read_best(self, *files: str) -> checkpoints.Checkpoint:
        try:
            return checkpoints.read(self.best_checkpoint, files)
        except ValueError as error:
            raise Error(
                f"The best checkpoint, {self.best_checkpoint}, cannot be read: {error}. Read best_model before the"
                " run trains on, and on a rank that sees its folder."
            ) from None

    def _copy_with_weights(self, module: nn.Module, weights: dict[str, Any]) -> nn.Module:
        # deepcopy refuses a tensor that was computed, such as weight_norm leaves on its layer.
        tensors = ObjectGraph({"": module}).instances(Tensor)
        copy = deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf})
        try:
            load_unwrapped_state_dict(copy, weights)
        except RuntimeError:
            raise Error(
                f"The model's layers have changed since the best checkpoint, {self.best_checkpoint}. Use"
                " Trainer.predict or Trainer.export, which build the model as it was then."
            ) from None
        return copy.eval()

    def __repr__(self) -> str:
        scalars = [(name, value) for name, value in self.best.items() if isinstance(value, float)]
        scores = f", best {format_scores(dict(scalars[:MAX_METRICS_IN_REPR]))}" if scalars else ""
        return f"<Result: {self.state} at step {self.step:,} ({self.reason}){scores}, in {self.run_dir}>"

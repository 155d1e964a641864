"""`accumulate = auto`: choosing into how many passes a batch is divided, once memory has run out."""

import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from dtrain import log
from dtrain.cluster import batchnorm
from dtrain.cluster.shortage import Phase, Shortage
from dtrain.data.probe_batches import ProbeBatches
from dtrain.data.splits.base import Split
from dtrain.data.splits.steps_only import NoData
from dtrain.engine.runtime import Runtime
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, all_layers
from dtrain.steering.steering import Steering
from dtrain.utils.memory import OutOfMemory

_SAVE_MEMORY = "set precision = bf16 or checkpoint_activations"


class Cut(NamedTuple):
    """How batches are made. Its fields are those of `Placement`."""

    accumulate: int
    valid_passes: int
    has_spare_memory: bool


class _Attempt(NamedTuple):
    """A division that has yet to prove that it fits."""

    shortage: Shortage
    passes: int


class Divider:
    """Answers a shortage with a finer division, and records the one that fits. Every rank makes the same calls.

    An accelerator first gives up the samples that it holds ahead. After that, each attempt doubles the passes.
    """

    def __init__(self, estimator: Estimator, runtime: Runtime, steering: Steering) -> None:
        self._estimator = estimator
        self._data = estimator.data
        self._runtime = runtime
        self._steering = steering
        self._attempts: dict[str, _Attempt] = {}  # by phase
        self.announce: Callable[[int, str], None] = lambda step, text: log.std.warning(text)

    # The division as it stands.

    @property
    def cut(self) -> Cut:
        """How the batches of the present step are to be made."""
        step = self._estimator.progress.step
        due = {phase: attempt.passes for phase, attempt in self._attempts.items() if attempt.shortage.step <= step}
        divisions = self._steering.divisions | due
        setting = self._steering.ctx.accumulate
        has_spare_memory = self._runtime.device.type != "cpu" and not (divisions or self._runtime.sharding)
        return Cut(
            divisions.get("train", 1) if setting == "auto" else setting, divisions.get("valid", 1), has_spare_memory
        )

    def apply(self) -> Cut:
        """Have the data's next reads follow `cut`, and return it."""
        cut = self.cut
        self._data.set_cut(*cut)
        return cut

    @property
    def change_count(self) -> int:
        """The number of changes in force. An attempt during which a hook has added one cannot simply be repeated."""
        return len(self._steering.in_force)

    @property
    def retried_step(self) -> float:
        """The number of steps before the one that is to be taken again, or infinity."""
        return self._attempts["train"].shortage.step if "train" in self._attempts else math.inf

    def confirm(self, phase: Phase) -> None:
        """Record the attempt, if there is one, now that it has fitted."""
        if not (attempt := self._attempts.pop(phase, None)):
            return
        step = attempt.shortage.step
        outcome = "Samples are no longer kept on the device."
        if attempt.passes > self._recorded_passes(phase):
            outcome = f"From there on, each batch takes {attempt.passes} passes."
        self._steering.record_division(phase, attempt.passes, step)
        self.announce(step, f"{attempt.shortage}, and was done again. {outcome}")

    def _recorded_passes(self, phase: Phase) -> int:
        setting = self._steering.ctx.accumulate
        return self._steering.divisions.get(phase, 1) if phase == "valid" or setting == "auto" else setting

    # Choosing the next attempt.

    def divide_step(self, shortage: Shortage) -> None:
        """Plan the next attempt at a training step. Raises OutOfMemory if there is none that keeps the result."""
        passes = self.cut.accumulate
        if not self.cut.has_spare_memory:
            passes = min(2 * passes, self._samples_per_rank(self._data.train))
            if refusal := self._why_not_divide_step(passes):
                self.refuse(shortage, refusal)
        self._attempts["train"] = _Attempt(shortage, passes)
        log.train.debug("%s. Trying %d passes.", shortage, passes)

    def _why_not_divide_step(self, passes: int) -> str:
        setting = self._steering.ctx.accumulate
        is_allowed = self._steering.builtin("allow_coupling")
        if isinstance(self._data, NoData):
            return f"It makes its own data, which dtrain cannot divide. Make less at a time, or {_SAVE_MEMORY}."
        if not ProbeBatches(self._data.train).is_divisible:
            return f"Its data makes ready batches, which dtrain cannot divide. Make them smaller, or {_SAVE_MEMORY}."
        if passes <= self.cut.accumulate:
            return (
                f"Not even a pass of one sample fits. Choose a smaller model or shorter samples, {_SAVE_MEMORY}, or"
                " shard the model over several GPUs."
            )
        if setting != "auto":
            return f"accumulate is fixed at {setting}. Raise it, or set it to auto."
        if (norm := self._norm_with_batch_statistics()) and not is_allowed:
            return (
                f"In more passes, {norm} would take its statistics over fewer samples. To accept that, set"
                f" allow_coupling, or accumulate = {passes} or more. Or else {_SAVE_MEMORY}."
            )
        try:
            self._steering.check_passes(passes)
        except ConfigError as refusal:
            return _explain_refusal(refusal)
        if (untested := self._runtime.division.untested) and not is_allowed:
            return (
                f"dtrain cannot tell whether more passes would change the result, since {untested} To divide it anyway,"
                f" set accumulate = {passes} or more."
            )
        return ""

    def _norm_with_batch_statistics(self) -> str:
        """The kind of layer that normalizes by a pass's statistics, or keeps an average of them, if there is one."""
        for layer in all_layers(self._estimator):
            is_tracking = getattr(layer, "track_running_stats", False)
            if isinstance(layer, batchnorm.LAYER_TYPES) and (layer.training or not is_tracking):
                return "BatchNorm"
            if is_tracking and layer.training:
                return type(layer).__name__
        return ""

    def divide_validation(self, shortage: Shortage, splits: list[Split]) -> None:
        """Plan the next attempt at scoring these splits. Raises OutOfMemory if there is none that keeps the scores."""
        passes = self.cut.valid_passes
        if not self.cut.has_spare_memory:
            passes = min(2 * passes, max(map(self._samples_per_rank, splits), default=1))
            if refusal := self._why_not_divide_validation(passes, splits):
                self.refuse(shortage, refusal)
        self._attempts["valid"] = _Attempt(shortage, passes)

    def _why_not_divide_validation(self, passes: int, splits: list[Split]) -> str:
        if not all(ProbeBatches(split).is_divisible for split in splits):
            return "Its data makes ready batches, which dtrain cannot divide. Make them smaller."
        if passes <= self.cut.valid_passes:
            return "Not even a pass of one sample fits. Shorten the samples, or set precision = bf16."
        if self._steering.ctx.accumulate != "auto":
            return "Set a lower valid_size, or accumulate = auto."
        is_allowed = self._steering.builtin("allow_coupling")
        if not is_allowed and any(self._runtime.division.couples_scores(split, passes) for split in splits):
            return (
                "Its loss or one of its metrics is no mean over the samples, so dividing would change it. Set a lower"
                " valid_size."
            )
        return ""

    def _samples_per_rank(self, split: Split) -> int:
        return math.ceil(split.step_size / self._runtime.cluster.size)

    # Giving up.

    def refuse(self, shortage: Shortage, advice: str) -> NoReturn:
        """Raise the error that ends the run. No attempt is recorded, so the next start is free of them."""
        self._attempts.clear()
        raise OutOfMemory(f"{shortage}. {advice}\n{shortage.cause}")

    def refuse_attempt(self, refusal: ConfigError) -> NoReturn:
        """Raise the error for a division that was refused only as it was tried, as an own `optimize`'s is."""
        self.refuse(self._attempts["train"].shortage, _explain_refusal(refusal))


def _explain_refusal(refusal: ConfigError) -> str:
    return f"Lower batch_size, or {_SAVE_MEMORY}, since it cannot be divided: {refusal}"

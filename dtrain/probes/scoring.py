"""The rehearsal of `valid_step`, for the test of dividing a validation."""

from collections.abc import Sequence

import torch

from dtrain.estimator import Estimator, call_valid_step
from dtrain.metrics.meter import Meter, Step
from dtrain.probes.dispatch import CannotRehearse
from dtrain.probes.rehearsal import Autocast, Outcome, Pass, Rehearsal
from dtrain.update import Objective


class ScoringRehearsal(Rehearsal):
    """Calls `valid_step` as a validation does. Its outcomes have an element for the loss and for each metric."""

    def __init__(self, estimator: Estimator, autocast: Autocast) -> None:
        super().__init__(estimator, autocast)
        self._names: list[str] = []  # of the means that the first trial has reported

    def step(self, passes: Sequence[Pass], seed: int = 0, backward: bool = True) -> Outcome:
        for module in self.estimator.modules().values():
            module.eval()
        meter = Meter({})
        with torch.no_grad():
            for inputs, samples in passes:
                if step := self._call(self.objectives[0], inputs, seed):
                    meter.add(step, samples)
        meter.steps = 1
        sums = meter.drain()[0].sums
        if not self._names:
            if not sums:
                raise CannotRehearse("valid_step returns no loss and no metrics to compare")
            self._names = sorted(sums)
            self.objectives = [Objective(None, "" if name == "loss" else name) for name in self._names]
        pairs = [[float(number) for number in sums.get(name, (0, 0))] for name in self._names]
        totals, counts = torch.tensor(pairs, dtype=torch.float64, device="cpu").unbind(1)
        return Outcome(totals, counts, {})

    def _call_estimator(self, objective: Objective, inputs: object) -> Step | None:
        return call_valid_step(self.estimator, inputs)

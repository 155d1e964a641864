"""One training step: `Estimator.optimize`, and the two calls that it is made of."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrain import optim
from dtrain.cluster import shards
from dtrain.compiling.compiler import StepCompiler
from dtrain.data.splits.base import Batch
from dtrain.engine.closures import Closures
from dtrain.engine.passes import PassRunner, scale_gradients
from dtrain.engine.runtime import Runtime
from dtrain.engine.update_check import UpdateCheck
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, has_own_optimize
from dtrain.metrics.meter import Meter
from dtrain.model.average import WeightAverage
from dtrain.model.optimizers import prepare_fused_step
from dtrain.probes.division import DivisionGuard
from dtrain.steering.groups import OptimizerGroups
from dtrain.update import Objective, StepFunction, WholeBatch, services
from dtrain.utils.regions import region

# What a call of `compute_gradients` computes, for a closure to compute it again. Only the data's batch has a guard.
Evaluation = tuple[Objective, Batch, DivisionGuard | None]


class StepRunner:
    """Turns a batch into gradients, and gradients into new weights. It keeps the loss scales, and feeds `meter`."""

    def __init__(
        self, estimator: Estimator, runtime: Runtime, meter: Meter, groups: OptimizerGroups, average: WeightAverage
    ) -> None:
        self._average = average
        self._estimator = estimator
        self._runtime = runtime
        self.meter = meter
        self._optimizers = optim.group_by_step(estimator.optimizer)
        self._scalers = {name: scaler for name in self._optimizers if (scaler := runtime.scaler())}
        self.passes = PassRunner(estimator, runtime, self._scalers, groups)
        self._closures = Closures(optim.flatten(estimator.optimizer).values(), runtime.cluster)
        self._is_custom = has_own_optimize(estimator)
        self.update_check = UpdateCheck(self.passes.parameters, runtime.cluster)
        self._norms: defaultdict[str, list[Tensor]] = defaultdict(list)  # by optimizer, still on the device
        self.updated = False  # whether the latest step may have begun to change the weights

        self._in_step = False
        self._reported: list[tuple[Objective, Any]] = []  # in this step, each with its batch
        self._computed: dict[str, tuple[Evaluation, Tensor]] = {}  # and not yet applied, by name, with the loss
        self._steps = {name: Objective(None, name) for name in self._optimizers}
        self.objectives = list(self._steps.values())  # of the latest step, those computed on the data's batch
        services(estimator).updater = self

    def run(self, batch: Batch) -> None:
        """Take one step."""
        self.passes.note_parameters()
        self._in_step = True
        if compiler := self._runtime.compiler:
            compiler.begin_step()
        try:
            with self._runtime.around_step(batch):
                if self._is_custom:
                    self._run_own_optimize(WholeBatch(batch))
                elif not (compiler and self._run_as_one_graph(compiler, batch)):
                    Estimator.optimize(self._estimator, WholeBatch(batch))
        except Exception:
            if compiler:
                compiler.abandon_step()
            raise
        finally:
            self._in_step = False
            self._computed.clear()
        self.meter.steps += 1

    def _run_as_one_graph(self, compiler: StepCompiler, batch: Batch) -> bool:
        """Do what the default `optimize` and the average's update do, if the compiler can. Returns whether it could."""
        if not compiler.takes_whole_step(batch.passes):
            return False
        inputs, samples = batch.passes[0]
        for param in self.passes.parameters[""]:
            param.grad = None
        lerp = self._average.next_lerp()
        self.updated = True
        with region("compiled step"), self._runtime.autocast():
            whole = compiler.whole_step(inputs, lerp)
        if whole is None:
            self.updated = False
            return False
        if whole.step is not None:
            self.meter.add(whole.step, samples)
            if self._estimator.ctx["clip_norm"] or "" not in self._norms:
                self._norms[""].append(whole.norm)
            self._average.has_lerped = lerp is not None
        return True

    def _run_own_optimize(self, batch: WholeBatch) -> None:
        self.updated = True  # it may write to the weights at any time
        self.objectives = []
        self.update_check.before_step()
        try:
            with self._runtime.around_users_update():
                self._estimator.optimize(batch)
        finally:
            self._reported.clear()
        self.update_check.after_step(clips=bool(self._estimator.ctx["clip_norm"]))

    def skip(self) -> None:
        """Count a step whose batch is passed over."""
        self.meter.steps += 1

    def abandon_step(self) -> None:
        """Drop what a step that has failed midway has left: its gradients, its metrics and its scalers' notes."""
        self.passes.shortage = None
        self.passes.outside = None
        self.meter.drop_unfinished()
        for params in self.passes.parameters.values():
            for param in params:
                param.grad = None
        state = self.state_dict()
        self._scalers.update({name: scaler for name in self._scalers if (scaler := self._runtime.scaler())})
        self.load_state_dict(state)

    def forget_metrics(self) -> None:
        """Drop the metrics of the steps since the last sync point."""
        self.meter.clear()
        self._norms.clear()

    # Computing gradients.

    def compute_gradients(self, given: Any, function: StepFunction | None, name: str) -> Tensor:
        """Do what `Estimator.compute_gradients` promises."""
        if not self._in_step:
            raise ConfigError("compute_gradients can be called only inside optimize, and not from a step or a hook.")
        self._in_step = False  # so that a step which calls this is refused
        try:
            if self._is_custom:
                evaluation, meter = self._plan_users_call(given, function, name)
            else:
                evaluation = self._steps[name], given.batch, self._runtime.division.default
                meter = self.meter
            loss = self._evaluate(evaluation, meter, self._is_custom)
        finally:
            self._in_step = True
        self._computed[name] = evaluation, loss
        return loss

    def _plan_users_call(self, given: Any, function: StepFunction | None, name: str) -> tuple[Evaluation, Meter | None]:
        """Check a call from an own `optimize`. Returns what it computes, and the meter unless it is a repeat."""
        if name not in self._optimizers:
            raise self._unknown_optimizer(name)
        if not (function is None or callable(function)):
            raise ConfigError(
                f"compute_gradients takes a function of a pass's samples, not a {type(function).__name__}."
            )
        objective = Objective(function, name)
        is_repeated = any(objective == earlier and given is its_batch for earlier, its_batch in self._reported)
        meter = None if is_repeated else self.meter
        self._reported.append((objective, given))
        self.update_check.note_computed(name)
        runnable = self._runtime.runnable(objective)
        if type(given) is not WholeBatch:  # the user's own, which is not divided. Each rank's counts as one sample.
            return (runnable, Batch([(given, 1)], samples=1, last=False), None), meter
        self.objectives.append(objective)
        return (runnable, given.batch, self._runtime.division.guard_for(self.objectives, runnable)), meter

    def _unknown_optimizer(self, name: str) -> ConfigError:
        if "" in self._optimizers:
            return ConfigError(f"compute_gradients got optimizer={name!r}, and build_optimizer gave no names.")
        return ConfigError(f"compute_gradients needs optimizer= one of {', '.join(self._optimizers)}, not {name!r}.")

    def _evaluate(self, evaluation: Evaluation, meter: Meter | None, for_user: bool) -> Tensor:
        """Leave the batch's unscaled gradient in the parameters, and return its loss.

        In fp16 a gradient may overflow, and the default update then skips the step. Code that reads the gradient cannot
        do that, so one that is `for_user` is computed again at a lower scale.
        """
        objective, batch, guard = evaluation
        name = objective.optimizer
        # Gradients are off in an optimizer's step, and in an `optimize` that is written like one.
        if for_user and not torch.is_grad_enabled():
            with torch.enable_grad():
                return self._evaluate(evaluation, meter, for_user)
        loss = self.passes.run(objective, batch, meter, guard)
        if scaler := self._scalers.get(name):
            while self._unscale(name, scaler) and for_user and _lowers_scale(scaler):
                if self.passes.outside:
                    self.passes.outside.undo()
                loss = self.passes.run(objective, batch, None, guard)
        if for_user and self._runtime.cluster.size > 1:  # the next all-reduce would overwrite one that the user keeps
            for param in self.passes.parameters[name]:
                if param.grad is not None:
                    param.grad = param.grad.clone()
        return loss.detach() if for_user else loss

    def _unscale(self, name: str, scaler: torch.amp.GradScaler) -> bool:
        """Take the loss scale out of the gradients, and return whether there are any."""
        optimizers = list(filter(_has_gradients, self._optimizers[name]))
        if optimizers:
            scaler.scale(torch.zeros((), device=self._runtime.device))  # a rank with no samples has not started it yet
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        return bool(optimizers)

    # Applying them.

    def apply_gradients(self) -> None:
        """Do what `Estimator.apply_gradients` promises."""
        if not (self._in_step and self._computed):
            raise ConfigError("apply_gradients has no gradients to apply. In optimize, call compute_gradients first.")
        self.updated = True
        if self._is_custom:
            self.update_check.note_applied(self._computed)
        with region("optimizer"):
            for name, (evaluation, loss) in self._computed.items():
                self._update(name, evaluation, loss)
        self._computed.clear()

    def _update(self, name: str, evaluation: Evaluation, loss: Tensor) -> None:
        """Clip the gradients of one name's parameters, and step its optimizers."""
        optimizers = list(filter(_has_gradients, self._optimizers[name]))
        if not optimizers:
            return
        self._clip(name)
        scaler = None if self._is_custom else self._scalers.get(name)  # one that has yet to look for an overflow
        if scaler is not None and self._closures.takers.intersection(optimizers):
            scaler.update()  # its `step` takes no closure
            scaler = None
            if not _norm(self.passes.parameters[name]).isfinite():
                return
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.SparseAdam):
                _make_gradients_sparse(optimizer)
            prepare_fused_step(optimizer)
            if optimizer in self._closures.takers:
                with self._runtime.around_users_update():
                    self._closures.step(optimizer, loss.detach(), partial(self._evaluate_again, name, evaluation))
            elif scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
        if scaler is not None:
            scaler.update()

    def _evaluate_again(self, name: str, evaluation: Evaluation) -> Tensor:
        """Compute and clip the gradient at the weights that an optimizer has moved to."""
        loss = self._evaluate(evaluation, None, for_user=True)
        self._clip(name)
        return loss

    def _clip(self, name: str) -> None:
        """Clip the gradients to `clip_norm`, and note their norm."""
        params = self.passes.parameters[name]
        if clip_norm := self._estimator.ctx["clip_norm"]:
            norm = _norm(params)
            self._norms[name].append(norm)
            scale_gradients(params, (clip_norm / (norm + 1e-6)).clamp(max=1))
        elif name not in self._norms:  # once between two sync points, since it reads every gradient
            self._norms[name].append(_norm(params))

    def take_norms(self) -> dict[str, float]:
        """The mean norm of the gradients before clipping, over the steps that were measured since the last call."""
        means = {}
        for name, norms in self._norms.items():
            if finite := list(filter(math.isfinite, torch.stack(norms).tolist())):  # fp16 skips the other steps
                means[self.passes.loss_names[name].removesuffix("loss") + "grad_norm"] = sum(finite) / len(finite)
        self._norms.clear()
        return means

    def state_dict(self) -> dict[str, Any]:
        return {name: scaler.state_dict() for name, scaler in self._scalers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._scalers.keys() & state.keys():
            self._scalers[name].load_state_dict(state[name])


def _lowers_scale(scaler: torch.amp.GradScaler) -> bool:
    """Update a scaler, and return whether an overflow has lowered its scale. Below 1, it is the loss that diverges."""
    scale = scaler.get_scale()
    scaler.update()
    return 1 <= scaler.get_scale() < scale


def _has_gradients(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:  # a loop, which at each step is quicker than `any`
        for param in group["params"]:
            if param.grad is not None:
                return True
    return False


def _make_gradients_sparse(optimizer: Optimizer) -> None:
    """Undo the ranks' exchange of gradients as dense ones."""
    for param in optim.parameters(optimizer):
        if param.grad is not None and not param.grad.is_sparse:
            param.grad = param.grad.to_sparse(1)


def _norm(params: list[Tensor]) -> Tensor:
    grads = (param.grad for param in params if param.grad is not None)
    return shards.norm(grad.coalesce().values() if grad.is_sparse else grad for grad in grads)

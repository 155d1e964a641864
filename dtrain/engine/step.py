"""One training step: for each optimizer, the passes, the gradient exchange and the update."""

import math
from collections import defaultdict
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrain import optim
from dtrain.cluster import shards
from dtrain.cluster.reducer import Reducer
from dtrain.data.splits.base import Batch
from dtrain.engine.runtime import Runtime
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, call_step
from dtrain.metrics.meter import Meter, Step
from dtrain.model.optimizers import prepare_fused_step
from dtrain.utils import private
from dtrain.utils.regions import region

_INNER_BACKWARD = (
    "step has called backward, and left gradients in the weights. dtrain makes the backward pass, of the loss that step"
    " returns: add up all terms in that. For the gradient of an input use torch.autograd.grad(loss, input), or call"
    " zero_grad on the model after backward."
)


class StepRunner:
    """Turns a batch into gradients, and gradients into new weights. It keeps the loss scales, and feeds `meter`."""

    def __init__(self, estimator: Estimator, runtime: Runtime, meter: Meter) -> None:
        self._estimator = estimator
        self._runtime = runtime
        self.meter = meter
        self._optimizers = by_step = optim.group_by_step(estimator.optimizer)
        self.loss_names = {name: f"{name}_loss" if i else "loss" for i, name in enumerate(by_step)}
        self._scalers = {name: scaler for name in by_step if (scaler := runtime.scaler())}
        self._flat = list(optim.flatten(estimator.optimizer).values())
        self._member_ids: list[int] = []
        self._note_members()
        self._zeroing = {name: own for name, own in by_step.items() if optim.overrides_zero_grad(own)}
        self._by_closure = {name for name, own in by_step.items() if any(map(optim.needs_closure, own))}
        if self._by_closure and self._scalers:
            raise ConfigError(
                "precision = fp16: an optimizer like LBFGS evaluates the loss for itself, and cannot skip a gradient"
                " that overflows. Use bf16 or fp32."
            )
        self._waited = 0.0
        self._norms: defaultdict[str, list[Tensor]] = defaultdict(list)  # by optimizer, still on the device
        self.updated = False  # whether the latest step has begun to change the weights

    def _note_members(self) -> None:
        """Find each name's parameters anew if they have changed, as when a hook swaps a layer."""
        ids = [id(param) for optimizer in self._flat for group in optimizer.param_groups for param in group["params"]]
        if ids != self._member_ids:
            self._member_ids = ids
            self._params = {
                name: [param for optimizer in own for param in optim.parameters(optimizer)]
                for name, own in self._optimizers.items()
            }
            every = {param for params in self._params.values() for param in params}
            self._others = {name: list(every - set(params)) for name, params in self._params.items()}

    def run(self, batch: Batch) -> None:
        """Take one step: for each name of an optimizer, compute the gradients and apply them."""
        self._note_members()
        with self._runtime.around_step(batch):
            for name, optimizers in self._optimizers.items():
                if name in self._by_closure:
                    closure: Any = partial(self._evaluate, batch, name, [self.meter])
                    self.updated = True
                    for optimizer in optimizers:
                        optimizer.step(closure)
                else:
                    self.compute_gradients(batch, name, self.meter)
                    self.updated = True
                    with region("optimizer"):
                        self.apply_gradients(name)
        self.meter.steps += 1

    def compute_gradients(self, batch: Batch, name: str, meter: Meter) -> None:
        """Leave the gradient of the whole batch's mean loss in one name's parameters. The others' are frozen."""
        params = self._params[name]
        for optimizer in self._zeroing.get(name, ()):
            optimizer.zero_grad()
        for param in params:
            param.grad = None
        reducer = self._runtime.reducer(name, params)
        whole = reducer is None and len(batch.passes) == 1
        frozen = [param.requires_grad_(False) for param in self._others[name] if param.requires_grad]
        try:
            with self._runtime.around_passes():
                total = self._run_passes(batch, name, meter, reducer, whole)
        finally:
            for param in frozen:
                param.requires_grad = True
        if reducer:
            start = perf_counter()
            with region("exchange"):
                total = reducer.finish(total)
            total = total.item() if total.is_cpu else total  # which spares most steps the reweighting
            self._waited += perf_counter() - start
        if not whole:
            _reweight(params, batch.samples, total)

    def _run_passes(self, batch: Batch, name: str, meter: Meter, reducer: Reducer | None, whole: bool) -> Any:
        """Run the forward and backward passes. Returns the sum of their counts, or 0 for one over the `whole` batch."""
        scaler = self._scalers.get(name)
        total = 0.0
        for number, (inputs, samples) in enumerate(batch.passes, 1):
            with region("forward"), self._runtime.autocast():
                step = self._forward(inputs, name, first=number == 1)
            if step is None:
                continue
            loss = step.loss
            if not loss.requires_grad:
                raise ConfigError("The loss of step has no gradient. Is it detached, or every layer frozen?")
            meter.add(step, samples, self.loss_names[name])
            if not whole:
                count: Any = step.counted(samples)
                if isinstance(count, Tensor):
                    count = count.detach().to(torch.promote_types(loss.dtype, torch.float32))
                loss = loss * (count / batch.samples)
                total = total + count
            if reducer and number == len(batch.passes):
                reducer.prepare_for_backward()
            with region("backward"):
                (loss if scaler is None else scaler.scale(loss)).backward()
        return total

    def _forward(self, inputs: Any, name: str, first: bool) -> Step | None:
        """Call `step` with the earlier passes' gradients out of its reach, since it may call `zero_grad`."""
        params = self._params[name]
        earlier = [] if first else [(param, param.grad) for param in params]
        for param, _ in earlier:
            param.grad = None
        step = call_step(self._estimator, inputs, name)
        for param in params:
            if param.grad is not None and shards.local(param.grad).any():
                raise ConfigError(_INNER_BACKWARD)
        for param, grad in earlier:
            param.grad = grad
        return step

    def apply_gradients(self, name: str) -> None:
        """Unscale and clip the gradients of one name's parameters, and step its optimizers."""
        params = self._params[name]
        scaler = self._scalers.get(name)
        optimizers = [own for own in self._optimizers[name] if _has_gradients(own)]
        if scaler is not None and optimizers:
            scaler.scale(torch.zeros((), device=self._runtime.device))  # a rank with no samples has not started it yet
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        if clip_norm := self._estimator.ctx["clip_norm"]:
            self._norms[name].append(norm := _norm(params))
            _scale(params, (clip_norm / (norm + 1e-6)).clamp(max=1))
        elif optimizers and name not in self._norms:  # once between two sync points, since it reads every gradient
            self._norms[name].append(_norm(params))
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.SparseAdam):  # the ranks exchange gradients as dense ones
                for param in optim.parameters(optimizer):
                    param.grad = param.grad if param.grad is None or param.grad.is_sparse else param.grad.to_sparse(1)
            prepare_fused_step(optimizer)
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
        if scaler is not None and optimizers:
            scaler.update()

    def _evaluate(self, batch: Batch, name: str, meters: list[Meter]) -> Tensor:
        """The closure of an optimizer like LBFGS. Only the first evaluation of a step is reported."""
        cluster = self._runtime.cluster
        meter = Meter({})
        self.compute_gradients(batch, name, meter)
        loss, count = np.sum(
            [tally.sums.get(self.loss_names[name], np.zeros(2)) for tally, _ in cluster.all_gather(meter.drain())], 0
        )
        if meters:
            meters.pop().add(Step(torch.tensor(loss / count)), count / cluster.size, self.loss_names[name])
        return torch.tensor(loss / count)

    def take_norms(self) -> dict[str, float]:
        """The mean norm of the gradients before clipping, over the steps that were measured since the last call."""
        means = {}
        for name, norms in self._norms.items():
            if finite := list(filter(math.isfinite, torch.stack(norms).tolist())):  # fp16 skips the other steps
                means[self.loss_names[name].removesuffix("loss") + "grad_norm"] = sum(finite) / len(finite)
        self._norms.clear()
        return means

    def take_waited(self) -> float:
        """The seconds spent waiting for the other ranks' gradients, since the last call."""
        waited = self._waited
        self._waited = 0.0
        return waited

    def state_dict(self) -> dict[str, Any]:
        return {name: scaler.state_dict() for name, scaler in self._scalers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._scalers.keys() & state.keys():
            self._scalers[name].load_state_dict(state[name])


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(param.grad is not None for group in optimizer.param_groups for param in group["params"])


def _norm(params: list[Tensor]) -> Tensor:
    grads = (param.grad for param in params if param.grad is not None)
    return shards.norm(grad.coalesce().values() if grad.is_sparse else grad for grad in grads)


def _reweight(params: list[Tensor], samples: int, total: float | Tensor) -> None:
    """Rescale the gradients if the passes' counts, such as tokens, do not add up to the batch's samples."""
    if isinstance(total, Tensor):
        _scale(params, torch.where(total > 0, samples / total, 0))
    elif total not in (0, samples):
        _scale(params, samples / total)


def _scale(params: list[Tensor], factor: Any) -> None:
    if grads := [shards.local(param.grad) for param in params if param.grad is not None]:
        private.foreach("mul_")(grads, factor)

"""One training step: for each optimizer, the passes, the gradient exchange and the update."""

import inspect
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrain import optim
from dtrain.cluster.reducer import Reducer
from dtrain.data.split import Batch
from dtrain.errors import ConfigError
from dtrain.metrics.meter import Meter, Step
from dtrain.parts.parts import Parts
from dtrain.regions import region


def as_step(result: Any) -> Step:
    """What `step` or `valid_step` returned, in one form."""
    step = result if type(result) is Step else Step(result)
    if not isinstance(step.loss, Tensor) or step.loss.numel() != 1:
        found = f"a tensor of shape {list(step.loss.shape)}" if isinstance(step.loss, Tensor) else repr(step.loss)
        raise ConfigError(f"A step must return its mean loss as a tensor of one number, or a dt.Step; not {found:.80}.")
    return step


class Update:
    """One optimizer's part of each step."""

    def __init__(self, parts: Parts, name: str, meter: Meter) -> None:
        self.parts, self.meter = parts, meter
        self.optimizer, self.scaler = parts.optimizers[name], parts.scalers.get(name)
        self.step = (lambda batch: parts.estimator.step(batch, name)) if name else parts.estimator.step
        self.loss_name = "loss" if name == next(iter(parts.optimizers)) else f"{name}_loss"
        self.params = _parameters(self.optimizer)
        own = set(self.params)
        self.others = [p for other in parts.optimizers.values() for p in _parameters(other) if p not in own]
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty  # as LBFGS does
        self.reducer: Reducer | None = None
        self._waited = 0.0  # seconds, for the other ranks' gradients

    def __call__(self, batch: Batch) -> None:
        frozen = [param for param in self.others if param.requires_grad]
        for param in frozen:
            param.requires_grad = False
        try:
            if self.needs_closure:
                closure: Any = partial(self._closure, batch, [self.meter])
                self.optimizer.step(closure)
            elif self._gradients(batch, self.meter):
                with region("optimizer"):
                    self._apply()
        finally:
            for param in frozen:
                param.requires_grad = True

    def _gradients(self, batch: Batch, meter: Meter) -> bool:
        """Leave the gradient of the whole batch's mean loss in the parameters. Returns whether there is one."""
        for param in self.params:
            param.grad = None
        reducer = self._reducer()
        whole = reducer is None and len(batch.passes) == 1
        total: Any = 0
        for number, (inputs, samples) in enumerate(batch.passes, 1):
            with region("forward"), self.parts.autocast():
                result = self.step(inputs)
            if result is None:
                continue
            step = as_step(result)
            if not step.loss.requires_grad:
                raise ConfigError("The loss that step returned has no gradient. Is it detached, or every layer frozen?")
            count = samples if step.count is None else step.count
            meter.add(step, count, self.loss_name)
            loss = step.loss
            if not whole:
                count = (
                    count.detach().to(torch.promote_types(loss.dtype, torch.float32))
                    if isinstance(count, Tensor)
                    else count
                )
                loss, total = loss * (count / batch.samples), total + count
            if reducer and number == len(batch.passes):
                reducer.arm()
            with region("backward"):
                (loss if self.scaler is None else self.scaler.scale(loss)).backward()
        if reducer:
            start = perf_counter()
            with region("exchange"):
                total = reducer.finish(total)
            total = total.item() if total.is_cpu else total  # which spares most steps the rescaling below
            self._waited += perf_counter() - start
        grads = [param.grad for param in self.params if param.grad is not None]
        # The passes were weighted as if the counts added up to the samples, which tokens do not.
        if grads and not whole and (isinstance(total, Tensor) or total not in (0, batch.samples)):
            factor = (
                torch.where(total > 0, batch.samples / total, 0) if isinstance(total, Tensor) else batch.samples / total
            )
            torch._foreach_mul_(grads, factor)
        return bool(grads)

    def _apply(self) -> None:
        optimizer, scaler = self.optimizer, self.scaler
        if scaler is not None:
            scaler.scale(torch.zeros((), device=self.parts.device))  # a rank with no samples has not started it yet
            scaler.unscale_(optimizer)
        if clip_norm := self.parts.estimator.ctx["clip_norm"]:
            torch.nn.utils.clip_grad_norm_(self.params, clip_norm)
        if isinstance(optimizer, torch.optim.SparseAdam):  # the ranks exchange gradients as dense ones
            for param in self.params:
                param.grad = param.grad if param.grad is None or param.grad.is_sparse else param.grad.to_sparse(1)
        optim.mend_fused(optimizer)
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()

    def _closure(self, batch: Batch, meters: list[Meter]) -> Tensor:
        """The whole batch's loss and gradient. Only the first evaluation of a step is reported."""
        self._gradients(batch, meter := Meter({}))
        tallies = [tally for tally, _ in self.parts.cluster.exchange(meter.drain())]
        loss, count = np.sum([tally.sums.get(self.loss_name, np.zeros(2)) for tally in tallies], 0)
        if meters:
            meters.pop().add(Step(torch.tensor(loss / count)), count / self.parts.cluster.size, self.loss_name)
        return torch.tensor(loss / count)

    def _reducer(self) -> Reducer | None:
        if self.parts.cluster.size == 1:
            return None
        trained = [param for param in self.params if param.requires_grad]
        if self.reducer is None or list(map(id, trained)) != list(map(id, self.reducer.params)):
            self.close()
            self.reducer = Reducer(self.parts.cluster, trained, self.parts.config.ctx.fp16_allreduce)
        return self.reducer

    def take_waited(self) -> float:
        waited, self._waited = self._waited, 0.0
        return waited

    def close(self) -> None:
        if self.reducer is not None:
            self.reducer.close()


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]

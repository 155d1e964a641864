"""The gradient of a whole batch, from the forward and backward passes of every rank."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from dtrain import log, optim
from dtrain.checkpointing.user_state import UserState
from dtrain.cluster import shards
from dtrain.cluster.reducer import Reducer
from dtrain.cluster.shortage import Shortage, raise_first
from dtrain.data.splits.base import Batch
from dtrain.engine.outside_leaves import OutsideLeaves
from dtrain.engine.runtime import Runtime
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, call_step, has_own_optimize
from dtrain.metrics.meter import Meter, Step
from dtrain.model.gradient_cache import GradientCache
from dtrain.model.optimizers import admit_added_groups
from dtrain.model.preserving import state_preserved
from dtrain.probes.division import DivisionGuard
from dtrain.steering.groups import OptimizerGroups, has_new_group
from dtrain.update import Objective
from dtrain.utils import private, seeding
from dtrain.utils.regions import region

_INNER_BACKWARD = (
    "step has called backward, and left gradients in the weights. dtrain makes the backward pass, of the loss that step"
    " returns: add up all terms in that. For the gradient of an input use torch.autograd.grad(loss, input), or call"
    " zero_grad on the model after backward."
)
_UNFORESEEN_GATHER = (
    "step has called dt.gather, which it did not do when it was rehearsed. With accumulate or length, it must call"
    " dt.gather from its first step on, in every pass."
)
_SITTING_OUT = -math.inf  # the count of such a rank, and so the sum of all
_NO_CONTEXT: nullcontext[Any] = nullcontext()


class PassRunner:
    """Runs a batch's passes for one name's optimizers, and sums their gradients over the passes and the ranks."""

    def __init__(
        self,
        estimator: Estimator,
        runtime: Runtime,
        scalers: Mapping[str, torch.amp.GradScaler],
        groups: OptimizerGroups,
    ) -> None:
        self._groups = groups
        self._estimator = estimator
        self._runtime = runtime
        self._scalers = scalers
        self._optimizers = optim.group_by_step(estimator.optimizer)
        self._all_optimizers = list(optim.flatten(estimator.optimizer).values())
        self._with_own_zero_grad = {
            name: own for name, own in self._optimizers.items() if optim.overrides_zero_grad(own)
        }
        self.loss_names = {name: f"{name}_loss" if number else "loss" for number, name in enumerate(self._optimizers)}
        self.parameters: dict[str, list[Tensor]] = {}  # by name
        self._other_parameters: dict[str, list[Tensor]] = {}
        self._parameter_ids: list[int] = []
        self._every_parameter: set[Tensor] = set()
        self._is_custom = has_own_optimize(estimator)
        self.outside: OutsideLeaves | None = None  # of the latest `run`, if their gradients needed any care
        self._has_warned_of_outside = False
        self._waited = 0.0
        self.shortage: Shortage | None = None  # while this rank sits out
        self._user_state: UserState | None = None  # for undoing the first rounds of gradient caching
        self.note_parameters()

    def note_parameters(self) -> None:
        """Find each name's parameters anew if they have changed, as when a hook swaps a layer or adds a group."""
        groups = (group for optimizer in self._all_optimizers for group in optimizer.param_groups)
        ids = [id(param) for group in groups for param in group["params"]]
        if ids == self._parameter_ids:
            return
        self._parameter_ids = ids
        for name, optimizers in self._optimizers.items():
            self.parameters[name] = [param for optimizer in optimizers for param in optim.parameters(optimizer)]
        self._every_parameter = every = {param for params in self.parameters.values() for param in params}
        self._other_parameters = {name: list(every - set(params)) for name, params in self.parameters.items()}

    def _admit_added_groups(self) -> bool:
        """Train from now on any groups that `optimize` or `step` has just added, and return whether there are any."""
        for optimizer in self._all_optimizers:
            if has_new_group(optimizer):
                break
        else:
            return False
        admit_added_groups(self._all_optimizers, self._runtime.cluster)
        self._groups.write_to_added()
        known = set(self._parameter_ids)
        self.note_parameters()
        for param in (param for params in self.parameters.values() for param in params if id(param) not in known):
            param.grad = None
        return True

    def run(
        self, objective: Objective, batch: Batch, meter: Meter | None = None, guard: DivisionGuard | None = None
    ) -> Tensor:
        """Leave the gradient of the batch's mean loss in the parameters, and return that loss, or NaN if it has none.

        The other names' parameters are frozen meanwhile. In fp16 the gradient has the loss scale in it. `guard` has
        tested the objective's division.
        """
        name = objective.optimizer
        if self._is_custom:
            self._admit_added_groups()
        params = self.parameters[name]
        for optimizer in self._with_own_zero_grad.get(name, ()):
            optimizer.zero_grad()
        for param in params:
            param.grad = None
        reducer = self._runtime.reducer(name, params)
        is_undivided = reducer is None and len(batch.passes) == 1
        needs_care = self._is_custom and (name in self._scalers or not is_undivided)
        self.outside = OutsideLeaves(self._is_outside) if needs_care else None
        frozen = [param.requires_grad_(False) for param in self._other_parameters[name] if param.requires_grad]
        try:
            with self._runtime.around_passes():
                if is_undivided:
                    loss = self._run_only_pass(objective, batch, meter)
                else:
                    count, loss, reducer = self._run_or_sit_out(objective, batch, meter, reducer, guard)
        finally:
            for param in frozen:
                param.requires_grad = True
        if is_undivided:
            count = batch.samples
        else:
            if reducer:
                count, loss = self._all_reduce(reducer, count, loss)
            _rescale(self.parameters[name], batch.samples, count)
            loss = (loss * batch.samples / count).reshape(())
        if self.outside:
            self._finish_outside(self.outside, objective, batch.samples, count)
        return loss

    def _is_outside(self, leaf: Tensor) -> bool:
        is_gathered_weight = bool(self._runtime.sharding) and isinstance(leaf, nn.Parameter)
        return leaf not in self._every_parameter and not is_gathered_weight

    def _finish_outside(self, outside: OutsideLeaves, objective: Objective, batch_samples: int, count: Any) -> None:
        if not outside.alive():
            return
        scale = self._scaled(objective, torch.ones((), device=self._runtime.device))
        outside.finish(batch_samples / float(count) / float(scale) if count else 0)
        if self._runtime.cluster.size > 1 and not self._has_warned_of_outside:
            self._has_warned_of_outside = True
            log.std.warning(
                "A tensor of shape %s gets a gradient and is in no optimizer, so each rank has only its own samples'"
                " part. If all ranks share it, make it a parameter of the optimizer. If it is not trained, freeze it.",
                list(outside.alive()[0][0].shape),
            )

    def _run_only_pass(self, objective: Objective, batch: Batch, meter: Meter | None) -> Tensor:
        """Run a pass that has the whole batch, whose loss needs no weight."""
        inputs, samples = batch.passes[0]
        step = self._forward(objective, inputs, is_first=True)
        self._admit_added_groups()
        if step is None:
            return torch.tensor(torch.nan)
        self._before_backward(objective, step, samples, meter)
        with region("backward"):
            self._scaled(objective, step.loss).backward()
        return step.loss

    def _run_or_sit_out(
        self,
        objective: Objective,
        batch: Batch,
        meter: Meter | None,
        reducer: Reducer | None,
        guard: DivisionGuard | None,
    ) -> tuple[Any, Tensor, Reducer | None]:
        """Run this rank's passes, unless it has run out of memory. Then it only serves the reducer, as others wait."""
        if self.shortage is None:
            try:
                return self._run_passes(objective, batch, meter, reducer, guard)
            except Exception as error:
                self.shortage = self._runtime.sit_out(error, "train", may_gather=bool(guard and guard.gathers))
        if meter is not None:
            meter.add_placeholders()
        return (
            _SITTING_OUT,
            torch.zeros(()),
            self._runtime.reducer(objective.optimizer, self.parameters[objective.optimizer]),
        )

    def _run_passes(
        self,
        objective: Objective,
        batch: Batch,
        meter: Meter | None,
        reducer: Reducer | None,
        guard: DivisionGuard | None,
    ) -> tuple[Any, Tensor, Reducer | None]:
        """Run this rank's passes. Returns the sums of their counts and weighted losses, and the reducer to finish."""
        cache, rewind_rngs = self._fill_cache(objective, batch) if guard and guard.caches_gradients else (None, [])
        self._runtime.gather_scope.used = False
        total_count: Any = 0.0
        total_loss = torch.zeros(())
        for number, (inputs, samples) in enumerate(batch.passes):
            if cache:
                rewind_rngs[number]()
            with cache.replaying() if cache else _NO_CONTEXT as gather_calls:
                step = self._forward(objective, inputs, is_first=number == 0)
            if self._admit_added_groups():
                reducer = self._runtime.reducer(objective.optimizer, self.parameters[objective.optimizer])
            if step is None:
                continue
            self._before_backward(objective, step, samples, meter)
            loss, count = _weighted(step, samples, batch.samples)
            total_count = total_count + count
            total_loss = total_loss + _unless_empty(loss.detach(), count)
            if reducer and number == len(batch.passes) - 1:
                reducer.prepare_for_backward()
            with region("backward"):
                if cache:
                    cache.backward(number, gather_calls, self._scaled(objective, loss))
                else:
                    self._scaled(objective, loss).backward()
        if self._runtime.gather_scope.used and guard and guard.forbids_gathering:
            raise ConfigError(_UNFORESEEN_GATHER)
        return total_count, total_loss, reducer

    def _fill_cache(self, objective: Objective, batch: Batch) -> tuple[GradientCache, list[Callable[[], None]]]:
        """Run the first two rounds of gradient caching, and undo them. Also returns what rewinds each pass's RNGs."""
        cache = GradientCache(self._runtime.cluster)
        device = self._runtime.device
        rewind_rngs: list[Callable[[], None]] = []
        with self._undone():
            for inputs, _ in batch.passes:
                rewind_rngs.append(partial(seeding.set_state, seeding.get_state(device), device))
                with cache.collecting():
                    self._forward(objective, inputs, is_first=True)
        cache.join_rows(device)
        with self._undone():
            for number, rewind in enumerate(rewind_rngs):
                rewind()
                self._add_row_gradients(cache, objective, batch, number)
        cache.sum_gradients()
        return cache, rewind_rngs

    def _add_row_gradients(self, cache: GradientCache, objective: Objective, batch: Batch, number: int) -> None:
        """Run one pass of the second round. Its activations are gone on return, before the next pass makes its own."""
        inputs, samples = batch.passes[number]
        with cache.replaying() as gather_calls:
            step = self._forward(objective, inputs, is_first=True)
        if step is not None:
            loss, _ = _weighted(step, samples, batch.samples)
            cache.add_gradients(number, gather_calls, self._scaled(objective, loss))

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """Put the estimator's attributes, the buffers and the RNGs back on exit."""
        self._user_state = self._user_state or UserState(self._estimator)
        before = self._user_state.changes()
        with state_preserved(self._estimator):
            yield
        self._user_state.reset(before)

    def _forward(self, objective: Objective, inputs: Any, is_first: bool) -> Step | None:
        """Call the step, with the earlier passes' gradients out of its reach, since it may call `zero_grad`."""
        params = self.parameters[objective.optimizer]
        earlier = [] if is_first else [(param, param.grad) for param in params]
        for param, _ in earlier:
            param.grad = None
        with region("forward"), self._runtime.autocast():
            if compiler := self._runtime.compiler:
                step = compiler.call_step(inputs, objective)
            else:
                step = call_step(self._estimator, inputs, objective.optimizer, objective.function)
        for param in params:
            if param.grad is not None and shards.local(param.grad).any():
                raise ConfigError(_INNER_BACKWARD)
        for param, grad in earlier:
            param.grad = grad
        return step

    def _before_backward(self, objective: Objective, step: Step, samples: int, meter: Meter | None) -> None:
        if not step.loss.requires_grad:
            raise ConfigError("The loss of step has no gradient. Is it detached, or every layer frozen?")
        if meter is not None:
            meter.add(step, samples, self.loss_names[objective.optimizer])
        if self.outside:
            self.outside.set_aside(step.loss)

    def _scaled(self, objective: Objective, loss: Tensor) -> Tensor:
        scaler = self._scalers.get(objective.optimizer)
        return loss if scaler is None else scaler.scale(loss)

    def _all_reduce(self, reducer: Reducer, count: Any, loss: Tensor) -> tuple[Any, Tensor]:
        """Sum the gradients, the counts and the losses over the ranks."""
        start = perf_counter()
        with region("exchange"):
            count, loss = reducer.finish(count, loss)
        if count.is_cpu:
            count = count.item()  # which spares most steps the rescaling
            if count == _SITTING_OUT:  # here the ranks learn of it at once, and before the update
                raise_first(self._runtime.cluster.all_gather(self.shortage))
        self._waited += perf_counter() - start
        return count, loss

    def take_waited(self) -> float:
        """The seconds spent waiting for the other ranks' gradients, since the last call."""
        waited = self._waited
        self._waited = 0.0
        return waited


def _weighted(step: Step, samples: int, batch_samples: int) -> tuple[Tensor, Any]:
    """A pass's loss, weighted as if the counts added up to the batch's samples, and its count."""
    count: Any = step.counted(samples)
    if isinstance(count, Tensor):
        count = count.detach().to(torch.promote_types(step.loss.dtype, torch.float32))
    # The divisor is provisional: `_rescale` corrects it once the counts of all passes and ranks are known.
    return step.loss * (count / batch_samples), count


def _unless_empty(loss: Tensor, count: Any) -> Any:
    """A pass's loss as one number of at least 32 bits, or 0 for a mean of nothing, which is NaN."""
    loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
    if isinstance(count, Tensor):
        return torch.where(count.reshape(()) > 0, loss, 0)
    return loss if count else 0


def _rescale(params: list[Tensor], samples: int, count: float | Tensor) -> None:
    """Correct the gradients if the passes' counts, such as tokens, do not add up to the batch's samples."""
    if isinstance(count, Tensor):
        scale_gradients(params, torch.where(count > 0, samples / count, 0))
    elif count not in (0, samples):
        scale_gradients(params, samples / count)


def scale_gradients(params: list[Tensor], factor: Any) -> None:
    if grads := [shards.local(param.grad) for param in params if param.grad is not None]:
        private.foreach("mul_")(grads, factor)

"""Runs the user's step and undoes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from traceback import format_exception_only
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrain import optim
from dtrain.checkpointing.user_state import UserState
from dtrain.cluster import batchnorm, gathering, shards
from dtrain.cluster.local import Cluster
from dtrain.cluster.process import without_tf32
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, all_layers, call_step, step_names
from dtrain.metrics.meter import Step
from dtrain.model.gradient_cache import GradientCache
from dtrain.model.preserving import modes_preserved
from dtrain.probes.data_snapshot import DataSnapshot
from dtrain.probes.dispatch import CannotRehearse, FixedDraws, WriteGuard
from dtrain.sharding.graph import AutogradGraph
from dtrain.update import Objective
from dtrain.utils import nests, private, seeding
from dtrain.utils.memory import is_out_of_memory

GRADIENT_SAMPLE_SIZE = 4096  # roughly the elements of each parameter's gradient that are compared
RAN_OUT_OF_MEMORY = "its rehearsal ran out of memory. Run check with a smaller model or shorter samples."

Autocast = Callable[[], AbstractContextManager[Any]]
Pass = tuple[Any, int]  # what `step` is given, and how many samples that is


class Outcome(NamedTuple):
    """Losses, counts and gradients summed over some passes, each weighted by its count.

    `losses` and `counts` have one element for each name with which `step` is called.
    """

    losses: Tensor
    counts: Tensor
    gradients: dict[tuple[int, int], Tensor]  # samples of them, by the index of the name and of the parameter

    def plus(self, other: "Outcome") -> "Outcome":
        keys = self.gradients.keys() | other.gradients.keys()
        gradients = {key: self.gradients.get(key, torch.zeros(())) + other.gradients.get(key, 0) for key in keys}
        return Outcome(self.losses + other.losses, self.counts + other.counts, gradients)

    @property
    def means(self) -> Tensor:
        return torch.where(self.counts > 0, self.losses / self.counts, 0)

    def mean_gradient(self, key: tuple[int, int]) -> Tensor:
        return self.gradients[key] / self.counts[key[0]] if key in self.gradients else torch.zeros(())


class Rehearsal:
    """Runs trials of the user's step, and restores a snapshot of the user's objects after each `trial`.

    `objectives` stand in for `step` under each optimizer's name. Raises CannotRehearse if the objects include an
    iterator that a step may consume.
    """

    def __init__(
        self, estimator: Estimator, autocast: Autocast = nullcontext, objectives: Sequence[Objective] = ()
    ) -> None:
        self.estimator = estimator
        self.autocast = autocast
        self.objectives = list(objectives) or [Objective(None, name) for name in step_names(estimator)]
        self.state = UserState(estimator, buffers=True)
        self._data = DataSnapshot(estimator)
        self._params = list(estimator.named_parameters().values())
        self._sharded = any(map(shards.is_sharded, self._params))
        # FSDP would keep what a backward pass leaves, and so would an optimizer with hooks in the layers, as Opacus's.
        self.has_backward = not (
            self._sharded or optim.overrides_zero_grad(optim.flatten(estimator.optimizer).values())
        )
        self.changed: dict[str, list[Tensor]] = {}  # by the latest trial: the names, with the tensors that it left
        self.gathers = False  # whether any trial has called `dt.gather`
        graph = self.state.snapshot.graph
        for value, what in graph.opaque:
            if isinstance(value, Iterator) and (name := graph.name(value)).startswith("self"):
                raise CannotRehearse(f"{name} is {what}, which a rehearsal could not rewind. Give it a state_dict")

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Restore the weights, gradients, optimizers' options, user's objects and RNGs when the context ends."""
        with ExitStack() as undo:
            undo.callback(self._reset_objects)
            undo.enter_context(self._data.watch())
            undo.enter_context(modes_preserved(all_layers(self.estimator)))
            undo.enter_context(seeding.fork_rng(self.estimator.device))
            for param in self._params:
                undo.enter_context(_gradient_set_aside(param))
                undo.callback(
                    _restore_parameter, param, shards.local(param).data, param.requires_grad, dict(vars(param))
                )
            for optimizer in optim.flatten(self.estimator.optimizer).values():
                for group in optimizer.param_groups:
                    undo.callback(group.update, dict(group))
            guard = WriteGuard(
                (shards.local(param).data for param in self._params), forbid_collectives=not self._sharded
            )
            undo.callback(guard.undo)
            gather = undo.enter_context(gathering.using_cluster(Cluster()))
            try:
                with torch.enable_grad(), torch.compiler.set_stance("force_eager"), guard:
                    yield
            finally:
                self.gathers |= gather.used

    def _reset_objects(self) -> None:
        """Record in `changed` what the trial has changed, and restore it."""
        changed = self.state.changed()
        self.changed = {
            name: [tensor.detach().clone() for tensor in nests.tensors(value)] for name, value in changed.items()
        }
        if changed:
            self.state.reset()
        self.changed |= {name: [] for name in self._data.reset()}

    @contextmanager
    def batch_independent(self) -> Iterator[None]:
        """Fix torch's draws and put BatchNorm in eval mode, so that a batch gives the same as its parts."""
        with ExitStack() as stack:
            for layer in all_layers(self.estimator):
                if isinstance(layer, batchnorm.LAYER_TYPES):  # by a hook, since the step may call `train` itself
                    stack.enter_context(layer.register_forward_pre_hook(_set_eval_mode))
            if self.estimator.device.type == "cuda":
                stack.enter_context(without_tf32())
            with FixedDraws():
                yield

    def step(self, passes: Sequence[Pass], seed: int = 0, backward: bool = True) -> Outcome:
        """Run a training step up to its update, within a `trial`. Each call of `step` starts from the same seed."""
        by_name = optim.group_by_step(self.estimator.optimizer)
        trained = {
            name: {param for optimizer in optimizers for param in optim.parameters(optimizer) if param.requires_grad}
            for name, optimizers in by_name.items()
        }
        all_trained = set[Tensor]().union(*trained.values())
        zeros = torch.zeros(len(self.objectives), dtype=torch.float64, device="cpu")
        outcome = Outcome(zeros, zeros.clone(), {})
        for number, objective in enumerate(self.objectives):
            with _frozen(all_trained - trained[objective.optimizer]):
                cache = self._gather_across(passes, objective, seed) if self.gathers else None
                for inputs, samples in passes:
                    with cache.replaying() if cache else nullcontext():
                        step = self._call(objective, inputs, seed)
                    if step is not None:
                        self._accumulate(outcome, number, step.loss, float(step.counted(samples)), backward)
                    del step  # and with it the pass's activations
        return outcome

    def _gather_across(self, passes: Sequence[Pass], objective: Objective, seed: int) -> GradientCache:
        """Collect the rows that some passes give to `dt.gather`."""
        cache = GradientCache(Cluster())
        for inputs, _ in passes:
            with cache.collecting():
                self._call(objective, inputs, seed)
        cache.join_rows(self.estimator.device)
        return cache

    def _call(self, objective: Objective, inputs: Any, seed: int) -> Step | None:
        seeding.seed(seed, self.estimator.device)
        with self.state.generators_seeded(seed), self.autocast():
            return self._call_estimator(objective, inputs)

    def _call_estimator(self, objective: Objective, inputs: Any) -> Step | None:
        return call_step(self.estimator, inputs, objective.optimizer, objective.function)

    def _accumulate(self, outcome: Outcome, number: int, loss: Tensor, count: float, backward: bool) -> None:
        """Add one pass to the outcome's sums for the name with this index."""
        if not count:
            return
        outcome.losses[number] += float(loss.detach()) * count
        outcome.counts[number] += count
        if backward and self.has_backward and loss.requires_grad:
            for index, gradient in self._sample_gradients(loss).items():
                key = number, index
                outcome.gradients[key] = outcome.gradients.get(key, 0) + gradient * count

    def _sample_gradients(self, loss: Tensor) -> dict[int, Tensor]:
        """Run backward, and return a sample of each parameter's gradient, by the parameter's index.

        Each gradient is freed as soon as it is computed, so this takes no more memory than a real pass.
        """
        sampled = {}
        numbers = {param: number for number, param in enumerate(self._params) if param.requires_grad}

        def sample_and_free(param: Any) -> None:
            if param.grad is not None:
                flat = param.grad.detach().to_dense().flatten()
                param.grad = None
                if flat.is_complex():
                    flat = torch.view_as_real(flat).flatten()
                odd_stride = (len(flat) // GRADIENT_SAMPLE_SIZE) | 1
                sampled[numbers[param]] = flat[::odd_stride].cpu().double().clone()

        with ExitStack() as undo:
            for leaf in {*numbers, *AutogradGraph([loss]).leaves()}:
                undo.enter_context(_gradient_set_aside(leaf))
                # A tensor's hooks may keep statistics, or step an optimizer, which the snapshot would not see.
                for hooks in filter(None, (private.gradient_hooks(leaf), private.post_accumulate_hooks(leaf))):
                    undo.callback(hooks.update, dict(hooks))
                    hooks.clear()
            for param in numbers:
                undo.enter_context(param.register_post_accumulate_grad_hook(sample_and_free))
            loss.backward()
        return sampled


def explain_failure(error: Exception) -> str:
    """Return why a rehearsal has failed, and the fix, as the end of a sentence."""
    if isinstance(error, CannotRehearse):
        return f"{error}."
    if isinstance(error, ConfigError):
        return f"its rehearsal was refused. {error}"
    if is_out_of_memory(error):
        return RAN_OUT_OF_MEMORY
    raised = format_exception_only(error)[0].partition("\n")[0].rstrip(".")
    return (
        f"its rehearsal raised {raised:.200}. Let step take any number of samples, with"
        " nothing that a hook sets first. debug.level = DEBUG shows the traceback."
    )


def _set_eval_mode(layer: nn.Module, _: Any) -> None:
    layer.training = False


def _restore_parameter(param: Tensor, data: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> None:
    shards.local(param).data = data
    param.requires_grad = requires_grad
    vars(param).clear()
    vars(param).update(attributes)


@contextmanager
def _gradient_set_aside(tensor: Tensor) -> Iterator[None]:
    gradient = tensor.grad
    tensor.grad = None
    try:
        yield
    finally:
        tensor.grad = gradient


@contextmanager
def _frozen(params: set[Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for param in params:
            undo.callback(param.requires_grad_, True)
            param.requires_grad = False
        yield

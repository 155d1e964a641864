"""Running a sharded model, every pass of which is a collective.

FSDP needs all ranks to make as many passes, through the same blocks, with gradients for the same parameters. Where
they do not it hangs, or puts a weight together from the shards of different ones. So a rank that is short of passes
repeats another's with a weight of zero, a missing gradient becomes zeros, and any other difference is an error.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from dtrain.cluster import gathering, shards
from dtrain.cluster.local import Cluster
from dtrain.cluster.shortage import Shortage, all_failed_alike, raise_first
from dtrain.errors import ConfigError, LostContact
from dtrain.estimator import Estimator, as_step
from dtrain.model.patching import wrap_method
from dtrain.model.preserving import state_preserved
from dtrain.sharding import graph
from dtrain.sharding.block_order import BlockOrder
from dtrain.sharding.unit import Unit
from dtrain.utils import nests, private, seeding
from dtrain.utils.memory import is_out_of_memory, release_frames

StepCall = tuple[str, tuple[Any, ...]]  # the name of a method of the estimator, and its arguments

_SAME_CALLS_ADVICE = (
    "With shard, every rank must call the model alike, and run the same blocks in the same order. Call it on all ranks"
    " in a hook, switch off the skipping of layers, or name larger blocks by shard_blocks."
)
_USED_OUTSIDE_BLOCK_MESSAGE = (
    "With shard, a block's weights are whole only in its own forward, and the step uses them elsewhere. Name other"
    " blocks by shard_blocks; for a penalty on all weights, use weight_decay."
)


class Root(nn.Sequential):  # torch 2.11 shards no ModuleList
    """The FSDP root: all the estimator's modules, so that weights outside the blocks stay gathered during a step."""

    def forward(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        return work()


class _SyncPoint(NamedTuple):
    """Where a rank is, in words for an error message, and a value that it shares with the others."""

    place: str
    block_calls: int  # in its latest pass
    value: Any


class _ShadowCluster(Cluster):
    """The cluster for `dt.gather` in a pass that does not count. It adds no rows."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.size = cluster.size

    def all_gather(self, value: Any) -> list[Any]:
        return self._cluster.all_gather(None)


class Lockstep:
    """Keeps the ranks' passes through a sharded model the same.

    The estimator's `step` and `valid_step`, and calls of the model, go through it until `undo` closes.
    """

    def __init__(
        self,
        estimator: Estimator,
        root: Root,
        blocks: Mapping[str, nn.Module],
        cluster: Cluster,
        autocast: Callable[[], AbstractContextManager[Any]],
        undo: ExitStack,
    ) -> None:
        self._estimator = estimator
        self._root = root
        self._cluster = cluster
        self._autocast = autocast
        self._in_root = False  # whether the root's forward is running
        self._training = False
        # The blocks that this pass has called, each with the span of sequence numbers of its autograd nodes.
        self._block_calls: list[tuple[Unit, tuple[int, int]]] = []
        self._block_start = 0  # the sequence number at which the running block began
        self._order = BlockOrder()
        self._awaits_backward = False  # whether the latest pass has a backward pass
        self._has_reached_block = False  # whether that has come to a block
        self._synchronizing = 0  # how many of the cluster's collectives `_synchronize` has made

        root(list)  # an empty pass, since FSDP takes the first module that runs for the root
        root.reshard()  # type: ignore[operator]
        block_units = [Unit(name, block) for name, block in blocks.items()]
        eager = torch.compiler.disable  # a block may lie in a part that the user has compiled
        for unit in block_units:
            unit.module.register_forward_pre_hook(partial(eager(self._before_block), unit), prepend=True)
            unit.module.register_forward_hook(partial(eager(self._after_block), unit), prepend=True)
        self._root_unit = Unit("", root)
        self._units = [*block_units, self._root_unit]
        full_params = [param for unit in self._units for param in unit.full_params]
        self._param_indices = {param: index for index, param in enumerate(full_params)}  # the same on every rank

        self._step_methods = {name: getattr(estimator, name) for name in ("step", "valid_step")}
        for name in self._step_methods:
            wrap_method(estimator, name, partial(self._around_step, name), undo)
        in_blocks = {layer for block in blocks.values() for layer in block.modules()}
        for layer in set(root.modules()) - in_blocks - {root}:
            if any(map(shards.is_sharded, layer.parameters())):
                wrap_method(layer, "forward", self._around_forward, undo)

    @contextmanager
    def training(self) -> Iterator[None]:
        """A context for a rank's passes over a batch, each of which a backward pass follows."""
        self._training = True
        try:
            yield
            self.shadow_remaining_passes()
        finally:
            self._training = False

    def as_step_method(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap a function that the coming passes call in place of `step`. Every rank must give the same."""
        self._step_methods["function"] = function
        return partial(self._around_step, "function", function)

    def shadow_remaining_passes(self) -> None:
        """Take part, to no effect, in the passes that other ranks have left. Call after the last pass over a batch."""
        while call := self._start_pass(None):
            name, args = call
            with state_preserved(self._estimator), gathering.using_cluster(_ShadowCluster(self._cluster)):
                with self._autocast():
                    result = self._run_in_root(name, partial(self._step_methods[name], *args))
                step = as_step(result) if self._training else None
                if step:
                    (step.loss * 0).backward()

    def leave_pass(self, error: Exception, shortage: Shortage) -> NoReturn:
        """Raise OutOfMemorySignal on all ranks after this one's `error`, or if they cannot follow, raise the error.

        They can in a forward pass, since this rank has served their all-gathers. A backward pass can be left only by
        all at once, before it has reached a block, and with a torch that can reset FSDP.
        """
        if any("/distributed/fsdp/" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
            raise error  # it may have missed a collective
        if self._awaits_backward:
            reset = getattr(self._root, "reset_iter_state", None)
            if self._has_reached_block or not reset or not all_failed_alike(error, self._cluster):
                raise error
            reset()
        raise_first(self._cluster.all_gather(shortage))
        raise error

    @property
    def _is_recomputing(self) -> bool:
        """Whether a checkpoint of the user's repeats calls in the backward pass. The root's weights are still whole."""
        return self._training and not self._in_root

    def _around_step(self, name: str, method: Callable[..., Any], /, *args: Any) -> Any:
        if self._in_root:
            return method(*args)
        self._start_pass((name, args))
        return self._run_in_root(name, partial(method, *args))

    def _around_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gather the root's weights for a call of the model outside a step, such as a hook's."""
        if self._in_root or self._is_recomputing:
            return forward(*args, **kwargs)
        self._synchronize("a call of the model outside step")
        with self._autocast():
            return self._run_in_root("forward", partial(forward, *args, **kwargs))

    def _start_pass(self, call: StepCall | None) -> StepCall | None:
        """The call to make in the next pass: this rank's, or else another rank's, or None if no rank has one."""
        has_call = self._synchronize("the start of a pass", call is not None)
        if all(has_call) or not any(has_call):
            return call
        source = has_call.index(True)
        calls = self._cluster.all_gather(nests.to_device(call, seeding.CPU) if self._cluster.rank == source else None)
        return call or nests.to_device(calls[source], self._estimator.device)

    def _run_in_root(self, method: str, work: Callable[[], Any]) -> Any:
        """Call `work`, which runs the `method` of that name, as the root's forward pass. Returns its result."""
        kind = method, self._training
        result = None
        failure = None
        losses: list[Tensor] = []  # at most one

        def root_forward() -> list[Tensor]:
            """Run `work`, and return the tensors at which a backward pass may begin."""
            nonlocal result, failure
            try:
                collectives_before = self._other_collectives
                result = work()
                self._order.serve_remaining()
                self._root_unit.write_back_edits()
                step = as_step(result) if self._training else None
                if step:
                    losses.append(step.loss)
                self._prepare_backward(graph.AutogradGraph(losses), skipped=self._training and not losses)
                self._order.end_pass(kind, has_own_collectives=self._other_collectives > collectives_before)
            except Exception as error:  # FSDP must see the end of its pass, to be fit for a save or another
                failure = error
                return []
            outputs = losses or nests.tensors(result)
            bases = map(private.view_base, outputs)
            return [output if base is None else base for output, base in zip(outputs, bases, strict=True)]

        self._in_root = True
        self._block_calls = []
        self._has_reached_block = False
        self._order.begin_pass(kind)
        try:
            self._root(root_forward)
        finally:
            self._in_root = False
        self._awaits_backward = bool(losses) and not failure
        if failure and is_out_of_memory(failure):
            release_frames(failure)  # to make room for the blocks that this rank has yet to gather
        if not self._awaits_backward:  # no backward pass will free the gathered weights
            for unit in self._units:
                unit.module.reshard()
        if not isinstance(failure, LostContact):
            self._order.serve_remaining()
        if isinstance(failure, RuntimeError) and "DTensor" in str(failure):
            raise ConfigError(_USED_OUTSIDE_BLOCK_MESSAGE) from failure
        if failure:
            raise failure
        return result

    def _before_block(self, unit: Unit, *_: Any) -> None:
        is_agreed = self._order.follows(unit) if self._in_root else self._is_recomputing
        if not is_agreed:
            self._synchronize(f"the block {unit.name}")
        self._block_start = graph.next_sequence_number()

    def _after_block(self, unit: Unit, block: nn.Module, inputs: Any, output: Any) -> Any:
        unit.write_back_edits()
        if any(map(_is_tracked_view, nests.tensors(output))):  # a layer that works in place would drop FSDP's hook
            output = nests.map_tensors(lambda tensor: tensor.clone() if _is_tracked_view(tensor) else tensor, output)
        for tensor in nests.tensors(output):
            if tensor.requires_grad:
                tensor.register_hook(self._before_block_backward)
        if self._in_root:
            self._block_calls.append((unit, (self._block_start, graph.next_sequence_number())))
        return output

    def _before_block_backward(self, grad: Tensor) -> None:
        self._has_reached_block = True
        if self._in_root:
            raise ConfigError(
                "With shard, a block is freed after its backward pass, so step cannot make one of its own, as for a"
                " gradient penalty. Set shard_blocks = root, which keeps all weights whole during a pass."
            )

    def _prepare_backward(self, backward: graph.AutogradGraph, skipped: bool) -> None:
        """Make sure that the backward pass takes the same collectives on every rank, or raise ConfigError.

        `skipped` says that a training step has returned no loss.
        """
        if backward.has_reentrant_checkpoint():
            raise ConfigError("With shard, checkpoint with use_reentrant=False, or set checkpoint_activations.")
        leaves = backward.leaves()
        if any(map(shards.is_sharded, leaves)):
            raise ConfigError(_USED_OUTSIDE_BLOCK_MESSAGE)
        used_here = {self._param_indices[leaf] for leaf in leaves if leaf in self._param_indices}
        place = "the end of a pass without a loss" if skipped else "the end of a pass"
        missing = set().union(*self._synchronize(place, used_here)) - used_here
        if missing:
            self._zero_missing_gradients(used_here, missing)
        # FSDP gathers a block when the gradient reaches its output. That of an auxiliary loss may come another way.
        for index, node in backward.first_nodes([span for _, span in self._block_calls]).items():
            unit, _ = self._block_calls[index]
            node.register_prehook(lambda _, unit=unit: unit.module.unshard())

    def _zero_missing_gradients(self, used_here: set[int], missing: set[int]) -> None:
        """Give zero gradients to the parameters that only other ranks have used. The sets hold their indices."""
        for unit in self._units:
            indices = {self._param_indices[param] for param in unit.full_params}
            if unit.name and indices & missing and not indices & used_here:
                raise ConfigError(
                    f"The loss depends on the block {unit.name} on other ranks only. {_SAME_CALLS_ADVICE}"
                )
            for param in unit.full_params:
                if self._param_indices[param] in missing:
                    param.grad = param.new_zeros(param.shape)

    @property
    def _other_collectives(self) -> int:
        return self._cluster.collectives - self._synchronizing

    def _synchronize(self, place: str, value: Any = None) -> list[Any]:
        """Every rank's value. Raises ConfigError unless all ranks are at this place."""
        block_calls = len(self._order.called)
        self._synchronizing += 1
        points = self._cluster.all_gather(_SyncPoint(place, block_calls, value))
        raise_first(points)
        for rank, point in enumerate(points):
            other_place = point.place if isinstance(point, _SyncPoint) else "something else"
            if other_place != place:
                raise ConfigError(
                    f"Rank {self._cluster.rank} is at {place}, and rank {rank} at {other_place}. {_SAME_CALLS_ADVICE}"
                )
            if self._in_root and point.block_calls != block_calls:
                raise ConfigError(
                    f"At {place}, rank {self._cluster.rank} has called {block_calls} blocks, and rank {rank}"
                    f" {point.block_calls}. {_SAME_CALLS_ADVICE}"
                )
        return [point.value for point in points]


def _is_tracked_view(tensor: Tensor) -> bool:
    """Whether the tensor is a view that autograd tracks."""
    return tensor.requires_grad and private.view_base(tensor) is not None

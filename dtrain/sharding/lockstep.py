"""Running a sharded model, every pass of which is a collective.

FSDP needs all ranks to make as many passes, through the same blocks, with gradients for the same parameters. Where
they do not it hangs, or puts a weight together from the shards of different ones. So a rank that is short of passes
repeats another's with a weight of zero, a missing gradient becomes zeros, and any other difference is an error.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrain.cluster import gathering, shards
from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, as_step
from dtrain.model.patching import wrap
from dtrain.model.preserving import preserved
from dtrain.sharding import graph
from dtrain.sharding.unit import Unit
from dtrain.utils import nests, private, seeding

StepCall = tuple[str, tuple[Any, ...]]  # a method of the estimator, and its arguments

_ALIKE = (
    "With shard, every rank must call the model alike, and run the same blocks in the same order. Call it on all ranks"
    " in a hook, switch off the skipping of layers, or name larger blocks by shard_blocks."
)
_ELSEWHERE = (
    "With shard, a block's weights are whole only in its own forward, and the step uses them elsewhere. Name other"
    " blocks by shard_blocks; for a penalty on all weights, use weight_decay."
)


class Root(nn.Sequential):  # torch 2.11 shards no ModuleList
    """Holds all the estimator's modules, so that the weights outside their blocks are whole wherever a step goes."""

    def forward(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        return work()


class _Arrival(NamedTuple):
    """What a rank tells the others where they have to meet."""

    place: str
    value: Any


class _WithoutRows(Cluster):
    """For `dt.gather` in a pass that does not count."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self.size = cluster, cluster.size

    def exchange(self, value: Any) -> list[Any]:
        return self._cluster.exchange(None)


class Lockstep:
    """Owns the ranks' agreement on each pass. The estimator's steps and the model go through it until `undo` closes."""

    def __init__(
        self,
        estimator: Estimator,
        root: Root,
        blocks: Mapping[str, nn.Module],
        cluster: Cluster,
        autocast: Callable[[], AbstractContextManager[Any]],
        undo: ExitStack,
    ) -> None:
        self._estimator, self._root, self._cluster, self._autocast = estimator, root, cluster, autocast
        self._inside = self._training = False
        self._calls: list[tuple[Unit, tuple[int, int]]] = []  # of blocks in this pass, and their spans of the graph
        self._began = 0
        root(list)  # FSDP takes the first module that runs for the root
        root.reshard()  # type: ignore[operator]
        self._units = [Unit(name, block) for name, block in blocks.items()]
        eager = torch.compiler.disable  # a block may lie in a part that the user has compiled
        for unit in self._units:
            unit.module.register_forward_pre_hook(partial(eager(self._before_block), unit), prepend=True)
            unit.module.register_forward_hook(partial(eager(self._after_block), unit), prepend=True)
        self._units.append(Unit("", root))
        self._numbers = {param: n for n, param in enumerate(p for unit in self._units for p in unit.wholes)}
        self._methods = {name: getattr(estimator, name) for name in ("step", "valid_step")}
        for name in self._methods:
            wrap(estimator, name, partial(self._step, name), undo)
        in_blocks = {layer for block in blocks.values() for layer in block.modules()}
        for layer in set(root.modules()) - in_blocks - {root}:
            if any(map(shards.is_sharded, layer.parameters())):
                wrap(layer, "forward", self._forward, undo)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around a rank's passes over a batch, each of which a backward pass follows."""
        self._training = True
        try:
            yield
            self.stand_by()
        finally:
            self._training = False

    def stand_by(self) -> None:
        """After this rank's last pass over a batch: take part in those that others have left, to no effect."""
        while call := self._begin(None):
            with preserved(self._estimator), gathering.over(_WithoutRows(self._cluster)):
                with self._autocast():
                    result = self._run(partial(self._methods[call[0]], *call[1]))
                if self._training and (step := as_step(result)):
                    (step.loss * 0).backward()

    def _step(self, name: str, method: Callable[..., Any], /, *args: Any) -> Any:
        if self._inside:
            return method(*args)
        self._begin((name, args))
        return self._run(partial(method, *args))

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A hook may call the model too."""
        if self._inside:
            return forward(*args, **kwargs)
        self._agree("a call of the model outside step")
        with self._autocast():
            return self._run(partial(forward, *args, **kwargs))

    def _begin(self, call: StepCall | None) -> StepCall | None:
        """The rank's own call, or else another rank's, if any has one."""
        busy = self._agree("the start of a pass", call is not None)
        if all(busy) or not any(busy):
            return call
        lender = busy.index(True)
        lent = self._cluster.exchange(nests.to_device(call, seeding.CPU) if self._cluster.rank == lender else None)
        return call or nests.to_device(lent[lender], self._estimator.device)

    def _run(self, work: Callable[[], Any]) -> Any:
        result, failure, losses = None, None, list[Tensor]()

        def inside_root() -> list[Tensor]:
            """Returns the tensors at which a backward pass may begin."""
            nonlocal result, failure
            try:
                result = work()
                self._units[-1].keep_edits()
                losses.extend([step.loss] if self._training and (step := as_step(result)) else [])
                self._prepare_backward(graph.Graph(losses), self._training and not losses)
            except Exception as error:  # FSDP must see the end of its pass, to be fit for a save or another
                failure = error
            ends = [] if failure else losses or nests.tensors(result)
            return [end if (base := private.view_base(end)) is None else base for end in ends]

        self._inside, self._calls = True, []
        try:
            self._root(inside_root)
        finally:
            self._inside = False
        for unit in self._units if failure or not losses else ():
            unit.module.reshard()
        if isinstance(failure, RuntimeError) and "DTensor" in str(failure):
            raise ConfigError(_ELSEWHERE) from failure
        if failure:
            raise failure
        return result

    def _before_block(self, unit: Unit, *_: Any) -> None:
        self._agree(f"the block {unit.name}")
        self._began = graph.position()

    def _after_block(self, unit: Unit, block: nn.Module, inputs: Any, output: Any) -> Any:
        unit.keep_edits()
        if any(map(_is_tracked_view, nests.tensors(output))):  # a layer that works in place would drop FSDP's hook
            output = nests.map_tensors(lambda tensor: tensor.clone() if _is_tracked_view(tensor) else tensor, output)
        for tensor in (tensor for tensor in nests.tensors(output) if tensor.requires_grad):
            tensor.register_hook(self._refuse_inner_backward)
        if self._inside:
            self._calls.append((unit, (self._began, graph.position())))
        return output

    def _refuse_inner_backward(self, grad: Tensor) -> None:
        if self._inside:
            raise ConfigError(
                "With shard, a block is freed after its backward pass, so step cannot make one of its own, as for a"
                " gradient penalty. Set shard_blocks = root, which keeps all weights whole during a pass."
            )

    def _prepare_backward(self, backward: graph.Graph, skipped: bool) -> None:
        if backward.is_reentrant():
            raise ConfigError("With shard, checkpoint with use_reentrant=False, or set checkpoint_activations.")
        if any(map(shards.is_sharded, leaves := backward.leaves())):
            raise ConfigError(_ELSEWHERE)
        own = {self._numbers[leaf] for leaf in leaves if leaf in self._numbers}
        missing = set().union(*self._agree("the end of a pass" + " without a loss" * skipped, own)) - own
        for unit in self._units if missing else ():
            numbers = {self._numbers[param] for param in unit.wholes}
            if unit.name and numbers & missing and not numbers & own:
                raise ConfigError(f"The loss depends on the block {unit.name} on other ranks only. {_ALIKE}")
            for param in (param for param in unit.wholes if self._numbers[param] in missing):
                param.grad = param.new_zeros(param.shape)
        # FSDP gathers a block when the gradient reaches its output. That of an auxiliary loss may come another way.
        for index, node in backward.first_nodes([span for _, span in self._calls]).items():
            node.register_prehook(lambda _, unit=self._calls[index][0]: unit.module.unshard())

    def _agree(self, place: str, value: Any = None) -> list[Any]:
        """Every rank's value, if all are at this place."""
        arrivals = self._cluster.exchange(_Arrival(place, value))
        for rank, arrival in enumerate(arrivals):
            if (theirs := arrival.place if isinstance(arrival, _Arrival) else "something else") != place:
                raise ConfigError(f"Rank {self._cluster.rank} is at {place}, and rank {rank} at {theirs}. {_ALIKE}")
        return [arrival.value for arrival in arrivals]


def _is_tracked_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and private.view_base(tensor) is not None

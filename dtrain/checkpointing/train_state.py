"""All that the next step depends on: capturing it as a checkpoint, and restoring it in place."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain import log, optim
from dtrain.checkpointing.model_file import SCORED, Weights, shapes_of, snapshot_weights
from dtrain.checkpointing.scored import ScoredWeights
from dtrain.cluster import shards
from dtrain.cluster.local import Cluster
from dtrain.engine.hook_runner import HookRunner
from dtrain.errors import ConfigError, Diverged
from dtrain.estimator import Estimator, all_buffers, named_buffers, named_layers
from dtrain.model.average import Average
from dtrain.model.finetune import what_fits
from dtrain.model.optimizers import load_optimizer_state
from dtrain.model.weights import check_replicas, non_finite
from dtrain.state.blocks import Block
from dtrain.storage import references
from dtrain.storage.checkpoints import Checkpoint, weights_in
from dtrain.storage.module_state import load_plain_state, plain_state
from dtrain.storage.serialization import as_tensor, revive, snapshot
from dtrain.utils import nests, seeding

_MEANING = ("classes", "inputs", "target", "mean", "std")  # the keys of `data.about` that weights mean nothing without
_FOR_SCORING = ("progress", "scores", "matmul")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


def _shapes_only(name: str, state: Any) -> Any:
    def shape_of(value: Any) -> Any:
        return torch.empty(value.shape, dtype=value.dtype, device="meta") if shards.is_sharded(value) else value

    return references.map_values(shape_of, state)


class TrainState:
    """Owns the progress, weights, optimizers' state, random streams, the user's own state, and the named `entries`.

    Every rank calls its methods.
    """

    def __init__(
        self,
        estimator: Estimator,
        optimizers: Mapping[str, Optimizer],
        average: Average,
        entries: Mapping[str, Stateful],
        hooks: HookRunner,
        scored: ScoredWeights,
        cluster: Cluster,
    ) -> None:
        self.estimator, self.progress = estimator, estimator.progress
        self.optimizers, self.average = optimizers, average
        self._entries: dict[str, Stateful] = {"progress": self.progress, "average": average, **entries}
        self._hooks, self._scored, self._cluster, self.modes = hooks, scored, cluster, hooks.modes
        self._built_shapes = shapes_of({name: plain_state(module) for name, module in self._modules().items()})
        self._built_structure = _structure(estimator)

    def _modules(self) -> dict[str, nn.Module]:
        return {name: own for name, own in self.estimator.modules().items() if name in self._hooks.built_modules}

    @property
    def waits_for_begin(self) -> bool:
        """Whether a restore is not complete until the hooks have begun. Nothing can be captured before then."""
        return self._hooks.after_begin is not None

    def capture(
        self,
        about: dict[str, Any],
        frozen: Callable[[], list[tuple[Tensor, str]]],
        store: Callable[[str, Any], Any] = _shapes_only,
        shared: Collection[str] | None = None,
    ) -> Checkpoint | None:
        """A snapshot, on the chief. Raises Diverged rather than capture weights that are not finite.

        `frozen` gives tensors that do not change, with their digests. Those in the entry "frozen" are named and not
        copied. A model that is mostly trained stays "whole". `store` takes the sharded tensors out of a named part.
        Given the digests that are `shared` already, the user's state names its large blocks too, and the entry "blocks"
        has those that are new.
        """
        estimator, step = self.estimator, self.progress.step
        own, blocks = self._rank_state(shared)
        ranks, blocks_by_rank, faults = zip(*self._cluster.exchange((own, blocks, non_finite(estimator))), strict=True)
        if fault := next(filter(None, faults), None):
            raise Diverged(f"The weights are not finite at step {step}: {fault}.", step)
        check_replicas(estimator, self._cluster)
        weights = self._capture_weights(frozen, store)
        states = store("optimizer", {name: _state_of(optimizer) for name, optimizer in self.optimizers.items()})
        state = store("state", {name: entry.state_dict() for name, entry in self._entries.items()})
        if weights is None:
            return None
        about = {"step": step, "epoch": self.progress.epoch, "data": estimator.data.about} | about
        state |= {
            "settings": about.pop("settings", {}),  # not in the model's file, which people pass on
            "built": self._built_shapes,
            "restructured": _structure(estimator) != self._built_structure,
            "modes": self.modes.state_dict(),
            "requires_grad": [param.requires_grad for param in estimator.named_parameters().values()],
        }
        kinds = {name: {"class": type(o).__name__, **o.defaults} for name, o in self.optimizers.items()}
        optimizer = {"optimizer_state_dict": states.get("", states), "optimizer_params": kinds.get("", kinds)}
        held, new = _placed_blocks({name: block for own in blocks_by_rank for name, block in own.items()}, shared)
        return {
            "model": weights.for_model_file | {"model_params": nests.map_instances(str, log.masked, snapshot(about))},
            "optimizer": snapshot(optimizer, "the optimizer's state"),
            "state": snapshot(state) | {"modules": weights.others, "ranks": list(ranks), "blocks": held},
            "blocks": new,
            "frozen": weights.frozen,
            "whole": weights.whole,
        }

    def _capture_weights(
        self, frozen: Callable[[], list[tuple[Tensor, str]]], store: Callable[[str, Any], Any]
    ) -> Weights | None:
        modules = self._modules()
        with self.average.applied():
            states = {name: plain_state(module) for name, module in modules.items()}
            if scored := self._scored.state():
                states[SCORED] = scored
            states = store("weights", states)
            if not self._cluster.is_chief:
                return None
            return snapshot_weights(modules, states, [pair for pair in frozen() if not self.average.covers(pair[0])])

    def _rank_state(self, shared: Collection[str] | None) -> tuple[Any, dict[str, bytes | None]]:
        """Each rank has its own random streams, and may have its own buffers. A state dict also lacks some buffers.

        With the blocks of the user's state, of which those that are `shared` already have no content.
        """
        buffers, modules = all_buffers(self.estimator), self.estimator.modules().values()
        chiefs = [buffer.clone() for buffer in buffers] if self._cluster.size > 1 else buffers
        self._cluster.copy_from_chief(chiefs)
        stored = {id(value) for module in modules for value in module.state_dict(keep_vars=True).values()}
        pairs = enumerate(zip(buffers, chiefs, strict=True))
        own = {
            i: mine for i, (mine, chief) in pairs if id(mine) not in stored or not (mine is chief or mine.equal(chief))
        }
        hooks = self._hooks.state_dict()
        attributes = dict(hooks["attributes"])
        blocks = attributes.pop("blocks", {})
        state = {
            "random": seeding.get_state(self.estimator.device),
            "buffers": own,
            "data": self.estimator.data.train.state_dict(),
            "hooks": hooks | {"attributes": attributes},
        }
        contents = {name: None if name in (shared or ()) else bytes(block.read()) for name, block in blocks.items()}
        return snapshot(state), contents

    def restore(self, checkpoint: Checkpoint) -> None:
        """A checkpoint that was read without its optimizers gives the model as it is scored, and no more.

        The user's state is put in place once the hooks have begun. If that gives the model other layers or shapes, then
        until then it has only the weights that fit.
        """
        state, training = checkpoint["state"], "optimizer" in checkpoint
        self._require_same_meaning(checkpoint["model"]["model_params"]["data"])
        ranks = state["ranks"]  # a rank that the run did not have takes another's attributes
        own = revive(ranks[self._cluster.rank % len(ranks)]["hooks"])
        blocks = {name: Block(name, len(content), content.numpy().data) for name, content in state["blocks"].items()}
        self._hooks.load_state_dict(own | {"attributes": own["attributes"] | {"blocks": blocks}})
        if state["restructured"] and self._hooks.attributes is None:
            for name, module in self._modules().items():
                saved = weights_in(checkpoint).get(name, {})
                load_plain_state(module, what_fits(saved, plain_state(module)), strict=False)
            self._hooks.after_begin = partial(self._restore_tensors, checkpoint)
        else:
            self._restore_tensors(checkpoint)
        for name, entry in self._entries.items():
            if entry is not self.average and (training or name in _FOR_SCORING):
                entry.load_state_dict(revive(state[name]))

    def _require_same_meaning(self, then: Mapping[str, Any]) -> None:
        now = nests.map_instances(str, log.masked, snapshot(self.estimator.data.about))
        for key in _MEANING:
            if not _alike(then.get(key), now.get(key)):
                raise ConfigError(
                    f"The data has other {key} than the run was trained with: {now.get(key)!r:.100}, not"
                    f" {then.get(key)!r:.100}. Restore the data, or start a new run."
                )

    def _restore_tensors(self, checkpoint: Checkpoint) -> None:
        """All that depends on the model's structure."""
        state, saved = checkpoint["state"], weights_in(checkpoint)
        try:
            for name, module in self._modules().items():
                load_plain_state(module, saved.get(name, {}))
        except RuntimeError as error:
            cause = " ".join(str(error).splitlines()[1].split())[:300]
            raise ConfigError(
                f"The model does not fit the run's checkpoint: {cause} Undo the change, or start a new run."
            ) from None
        if "optimizer" not in checkpoint:
            return
        if optimizers := checkpoint["optimizer"]["optimizer_state_dict"]:  # a fork's may start anew
            self._restore_optimizers(optimizers)
        self.average.load_state_dict(revive(state["average"]))
        # Hooks may have frozen or thawed layers.
        if len(state["requires_grad"]) == len(params := self.estimator.named_parameters().values()):
            for param, trained in zip(params, state["requires_grad"], strict=True):
                param.requires_grad = trained
        if "modes" in state:
            self.modes.load_state_dict(state["modes"])
        elif len(state["training"]) == len(layers := named_layers(self.estimator)):  # as formats 1 and 2 have it
            in_eval = [name for name, training in zip(layers, state["training"], strict=True) if not training]
            self.modes.load_state_dict({"in_eval": in_eval, "given": in_eval, "chosen_later": []})
        self._restore_rank(state["ranks"], state["progress"]["step"])

    def _restore_optimizers(self, saved: dict[str, Any]) -> None:
        try:
            for name, optimizer in self.optimizers.items():
                load_optimizer_state(optimizer, revive(saved[name] if name else saved))
        except (KeyError, ValueError):
            raise ConfigError(
                "The optimizers do not fit the run's checkpoint. Undo the change, or start a new run."
            ) from None

    def _restore_rank(self, ranks: list[Any], step: int) -> None:
        rank, device = self._cluster.rank, self.estimator.device
        if rank >= len(ranks) or "random" not in ranks[rank]:  # the run has more ranks than it had, or a new seed
            seeding.seed(seeding.derive(self.estimator.ctx.random_seed, rank, step), device)
            return
        own, buffers = revive(ranks[rank]), all_buffers(self.estimator)
        seeding.set_state(own["random"], device)
        self.estimator.data.train.load_state_dict(own["data"])
        for index, value in own["buffers"].items():
            if index < len(buffers) and buffers[index].shape == value.shape:  # a cache may have grown
                buffers[index].copy_(value)


def _structure(estimator: Estimator) -> list[Any]:
    layers = [(name, type(layer).__name__) for name, layer in named_layers(estimator).items()]
    tensors = estimator.named_parameters() | named_buffers(estimator)
    return layers + [(name, None if nn.parameter.is_lazy(t) else (t.shape, t.dtype)) for name, t in tensors.items()]


def _state_of(optimizer: Optimizer) -> dict[str, Any]:
    """torch cannot name the state of a parameter that has been taken out of its group."""
    members = {id(param) for param in optim.parameters(optimizer)}
    for param in [key for key in optimizer.state if isinstance(key, Tensor) and id(key) not in members]:
        del optimizer.state[param]
    return optimizer.state_dict()


def _placed_blocks(
    blocks: Mapping[str, bytes | None], shared: Collection[str] | None
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What the checkpoint's file has for each block, and the blocks that are yet to be shared."""
    held, new = dict[str, Any](), dict[str, bytes]()
    for name, content in blocks.items():
        if content is not None and (shared is None or len(content) < references.LEAST_SHARED):
            held[name] = as_tensor(content)
            continue
        held[name] = references.to_shared(name)
        if content is not None:
            new[name] = content
    return held, new


def _alike(a: Any, b: Any) -> bool:
    """Equal, but for the last digits of statistics, which another machine may round differently."""
    if isinstance(a, dict) and isinstance(b, dict):
        return _alike(sorted(a.items()), sorted(b.items()))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-7) if isinstance(a, float) and isinstance(b, float) else a == b

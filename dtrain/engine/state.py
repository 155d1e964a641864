"""All that the next step depends on: capturing it as a checkpoint, and restoring it in place."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrain import seeding
from dtrain.cluster import shards
from dtrain.cluster.local import Cluster
from dtrain.engine.average import Average
from dtrain.engine.buffer_shapes import BufferShapes
from dtrain.engine.hook_runner import HookRunner
from dtrain.engine.modes import Modes
from dtrain.engine.optimizers import load_optimizer_state
from dtrain.engine.weights import check_replicas, non_finite
from dtrain.errors import ConfigError, Diverged
from dtrain.estimator import Estimator, all_buffers, all_layers
from dtrain.storage import references
from dtrain.storage.checkpoints import Checkpoint
from dtrain.storage.module_state import load_plain_state, plain_state
from dtrain.storage.serialization import revive, snapshot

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
        cluster: Cluster,
    ) -> None:
        self.estimator, self.progress = estimator, estimator.progress
        self.optimizers, self.average = optimizers, average
        self._entries: dict[str, Stateful] = {"progress": self.progress, "average": average, **entries}
        self._hooks, self._cluster, self.modes = hooks, cluster, Modes(estimator)
        self._shapes = BufferShapes(estimator)

    def capture(
        self,
        about: dict[str, Any],
        frozen: Callable[[], list[tuple[Tensor, str]]],
        store: Callable[[str, Any], Any] = _shapes_only,
    ) -> Checkpoint | None:
        """A snapshot, on the chief. Raises Diverged rather than capture weights that are not finite.

        `frozen` gives tensors that do not change, with their digests. Those in the entry "frozen" are named and not
        copied. A model that is mostly trained stays "whole". `store` takes the sharded tensors out of a named part.
        """
        estimator, step = self.estimator, self.progress.step
        ranks, faults = zip(*self._cluster.exchange((self._rank_state(), non_finite(estimator))), strict=True)
        if fault := next(filter(None, faults), None):
            raise Diverged(f"The weights are not finite at step {step}: {fault}.", step)
        check_replicas(estimator, self._cluster)
        with self.average.applied():
            modules = store("weights", {name: plain_state(module) for name, module in estimator.modules().items()})
            weights = self._snapshot_weights(modules, frozen()) if self._cluster.is_chief else None
        states = store("optimizer", {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()})
        state = store("state", {name: entry.state_dict() for name, entry in self._entries.items()})
        if weights is None:
            return None
        modules, shared, whole = weights
        about = {"step": step, "epoch": self.progress.epoch, "data": estimator.data.about} | about
        model = {"model_state_dict": modules.pop("model"), "model_params": snapshot(about)}
        kinds = {name: {"class": type(o).__name__, **o.defaults} for name, o in self.optimizers.items()}
        optimizer = {"optimizer_state_dict": states.get("", states), "optimizer_params": kinds.get("", kinds)}
        state |= {
            "grown": self._shapes.state_dict(),
            "training": [layer.training for layer in all_layers(estimator)],
            "requires_grad": [param.requires_grad for param in estimator.named_parameters().values()],
        }
        optimizer = snapshot(optimizer, "the optimizer's state")
        state = snapshot(state) | {"modules": modules, "ranks": list(ranks)}
        return {"model": model, "optimizer": optimizer, "state": state, "frozen": shared, "whole": whole}

    def _snapshot_weights(
        self, modules: dict[str, Any], frozen: list[tuple[Tensor, str]]
    ) -> tuple[dict[str, Any], list[tuple[Tensor, str]], bool]:
        """With the frozen tensors that it refers to, and whether the model is whole."""
        own = {*self.estimator.model.parameters(), *self.estimator.model.buffers()}
        shared = [pair for pair in frozen if not self.average.covers(pair[0])]
        whole = 2 * sum(tensor.nbytes for tensor, _ in shared if tensor in own) <= sum(t.nbytes for t in own)
        shared = [(tensor, digest) for tensor, digest in shared if not (whole and tensor in own)]
        model = snapshot(modules.pop("model"), copies=references.to_frozen(shared))
        others = snapshot(modules, copies=references.to_frozen(pair for pair in shared if pair[0] not in own))
        return others | {"model": model}, shared, whole and not any(map(shards.is_sharded, own))

    def _rank_state(self) -> Any:
        """Each rank has its own random streams, and may have its own buffers. A state dict also lacks some buffers."""
        buffers, modules = all_buffers(self.estimator), self.estimator.modules().values()
        chiefs = [buffer.clone() for buffer in buffers] if self._cluster.size > 1 else buffers
        self._cluster.copy_from_chief(chiefs)
        stored = {id(value) for module in modules for value in module.state_dict(keep_vars=True).values()}
        pairs = enumerate(zip(buffers, chiefs, strict=True))
        own = {
            i: mine for i, (mine, chief) in pairs if id(mine) not in stored or not (mine is chief or mine.equal(chief))
        }
        data = self.estimator.data.train.state_dict()
        return snapshot(
            {
                "random": seeding.get_state(self.estimator.device),
                "buffers": own,
                "data": data,
                "hooks": self._hooks.state_dict(),
            }
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        """A checkpoint that was read without its optimizers gives the model as it is scored, and no more."""
        state, training = checkpoint["state"], "optimizer" in checkpoint
        self._restore_modules(checkpoint)
        if training:
            self._restore_optimizers(checkpoint["optimizer"]["optimizer_state_dict"])
            # Hooks may have frozen or thawed layers.
            if len(state["training"]) == len(layers := all_layers(self.estimator)):
                for layer, mode in zip(layers, state["training"], strict=True):
                    layer.training = mode
            for param, trained in zip(self.estimator.named_parameters().values(), state["requires_grad"], strict=True):
                param.requires_grad = trained
        for name in self._entries if training else _FOR_SCORING:
            self._entries[name].load_state_dict(revive(state[name]))
        ranks = state["ranks"]  # a rank that the run did not have takes another's attributes
        self._hooks.load_state_dict(revive(ranks[self._cluster.rank % len(ranks)]["hooks"]))
        if training:
            self._restore_rank(state["ranks"])

    def _restore_modules(self, checkpoint: Checkpoint) -> None:
        then, now = checkpoint["model"]["model_params"]["data"], snapshot(self.estimator.data.about)
        for key in _MEANING:
            if not _alike(then.get(key), now.get(key)):
                raise ConfigError(
                    f"The data has other {key} than the run was trained with: {now.get(key)!r:.100}, not"
                    f" {then.get(key)!r:.100}. Restore the data, or start a new run."
                )
        saved = checkpoint["state"]["modules"] | {"model": checkpoint["model"]["model_state_dict"]}
        self._shapes.load_state_dict(checkpoint["state"]["grown"])
        try:
            for name, module in self.estimator.modules().items():
                load_plain_state(module, saved.get(name, {}))
        except RuntimeError as error:
            cause = " ".join(str(error).splitlines()[1].split())[:300]
            raise ConfigError(
                f"The model does not fit the run's checkpoint: {cause} Undo the change, or start a new run."
            ) from None

    def _restore_optimizers(self, saved: dict[str, Any]) -> None:
        try:
            for name, optimizer in self.optimizers.items():
                load_optimizer_state(optimizer, revive(saved[name] if name else saved))
        except (KeyError, ValueError):
            raise ConfigError(
                "The optimizers do not fit the run's checkpoint. Undo the change, or start a new run."
            ) from None

    def _restore_rank(self, ranks: list[Any]) -> None:
        rank, device = self._cluster.rank, self.estimator.device
        if rank >= len(ranks) or "random" not in ranks[rank]:  # the run has more ranks than it had, or a new seed
            seeding.seed(seeding.derive(self.estimator.ctx.random_seed, rank, self.progress.step), device)
            return
        own, buffers = revive(ranks[rank]), all_buffers(self.estimator)
        seeding.set_state(own["random"], device)
        self.estimator.data.train.load_state_dict(own["data"])
        for index, value in own["buffers"].items():
            if index < len(buffers) and buffers[index].shape == value.shape:  # a cache may have grown
                buffers[index].copy_(value)


def _alike(a: Any, b: Any) -> bool:
    """Equal, but for the last digits of statistics, which another machine may round differently."""
    if isinstance(a, dict) and isinstance(b, dict):
        return _alike(sorted(a.items()), sorted(b.items()))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-7) if isinstance(a, float) and isinstance(b, float) else a == b

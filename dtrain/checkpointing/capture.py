"""The one place where the live state becomes a checkpoint. Every rank takes part, and the chief gets the result."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dtrain import log, optim
from dtrain.checkpointing.frozen import FrozenWeights
from dtrain.checkpointing.model_file import SCORED, Weights, snapshot_weights
from dtrain.checkpointing.sender import Sender
from dtrain.checkpointing.shard_saver import ShardSaver
from dtrain.checkpointing.train_state import Stateful, TrainState
from dtrain.errors import Diverged
from dtrain.estimator import all_buffers
from dtrain.model.weights import check_replicas, non_finite_names
from dtrain.steering.groups import mark_added_groups
from dtrain.storage import references
from dtrain.storage.checkpoint_store import Capture
from dtrain.storage.checkpoints import Checkpoint
from dtrain.storage.module_state import unwrapped_state_dict
from dtrain.storage.serialization import bytes_to_tensor, snapshot
from dtrain.utils import nests, seeding

Blocks = dict[str, bytes | None]  # of the user's state, by digest; None for one that the run folder has already


def require_sound_weights(state: TrainState) -> None:
    """Raise Diverged if any rank's weights are not finite, and an Error if the ranks' weights differ."""
    step = state.progress.step
    for fault in state.cluster.all_gather(non_finite_names(state.estimator)):
        if fault:
            raise Diverged(f"The weights are not finite at step {step}: {fault}.", step)
    check_replicas(state.estimator, state.cluster)


def capture_in_memory(state: TrainState) -> Checkpoint | None:
    """A checkpoint that refers to no file, on the chief. Of sharded tensors it has only the shapes."""
    require_sound_weights(state)
    capture = Capturer(state, folder=None).capture()
    return capture.checkpoint if capture else None


class Capturer:
    """Captures checkpoints of one run, which share in its `folder` what does not change between them."""

    def __init__(self, state: TrainState, folder: Path | None, sender: Sender | None = None) -> None:
        self._state = state
        self._estimator = estimator = state.estimator
        self._cluster = state.cluster
        self._can_share = folder is not None
        self._shards = ShardSaver(estimator, state.cluster, folder, sender)
        self._frozen = None
        if self._can_share and state.cluster.is_chief:
            self._frozen = FrozenWeights(lambda: [*estimator.named_parameters().values(), *all_buffers(estimator)])

    def capture(
        self,
        settings: Mapping[str, Any] | None = None,
        valid: Mapping[str, float] | None = None,
        shared_digests: Collection[str] = (),
    ) -> Capture | None:
        """Copy the state. Sharded tensors are not copied, but written at once by their ranks.

        `settings` and `valid`, the latest scores, are stored with it. `shared_digests` are of the blocks that the
        folder has already.
        """
        state = self._state
        for optimizer in state.optimizers.values():
            mark_added_groups(optimizer)
        self._shards.begin()
        by_rank = self._cluster.gather_on_chief(self._capture_rank(shared_digests))
        weights = self._capture_weights()
        optimizers = {name: _optimizer_state(optimizer) for name, optimizer in state.optimizers.items()}
        optimizers = self._shards.write_out("optimizer", optimizers)
        stateful: dict[str, Stateful] = {"progress": state.progress, "average": state.average, **state.entries}
        entries = self._shards.write_out("state", {name: entry.state_dict() for name, entry in stateful.items()})
        if weights is None:
            return None

        ranks, blocks_by_rank = zip(*by_rank, strict=True)
        blocks = {digest: block for own in blocks_by_rank for digest, block in own.items()}
        inline = {
            digest: bytes_to_tensor(block)
            for digest, block in blocks.items()
            if block is not None and self._is_inline(block)
        }
        shared = {digest: block for digest, block in blocks.items() if digest not in inline}
        state_file = snapshot(entries | self._describe_model() | {"settings": dict(settings or {})})
        state_file["modules"] = weights.unchanged_modules
        state_file["ranks"] = list(ranks)
        state_file["blocks"] = inline | {digest: references.shared_reference(digest) for digest in shared}
        checkpoint = {
            "model": weights.for_model_file | {"model_params": self._model_params(valid or {})},
            "optimizer": snapshot(self._optimizer_file(optimizers), "the optimizer's state"),
            "state": state_file,
        }
        frozen = {digest: tensor for tensor, digest in weights.frozen}
        return Capture(
            checkpoint,
            frozen_tensors=frozen,
            new_blocks={digest: block for digest, block in shared.items() if block is not None},
            shard_folders=self._shards.drafts,
            shared_names=sorted({*self._shards.shared_names, *shared, *frozen}),
            whole=weights.whole,
        )

    def _is_inline(self, block: bytes) -> bool:
        """Whether a block goes in state.pt, and not in a file of its own."""
        return not self._can_share or len(block) < references.MIN_SHARED_BYTES

    def _capture_rank(self, shared_digests: Collection[str]) -> tuple[Any, Blocks]:
        """Copy what each rank has for itself: its RNGs, some buffers, its place in the data, and the user's state."""
        buffers = self._own_buffers()
        app = self._state.app.state_dict()
        attributes = dict(app["attributes"])
        blocks = attributes.pop("blocks", {})
        rank = {
            "random": seeding.get_state(self._estimator.device),
            "buffers": buffers,
            "data": self._estimator.data.train.state_dict(),
            "hooks": app | {"attributes": attributes},
        }
        on_chief = self._cluster.broadcast(set(blocks))
        if not self._cluster.is_chief:
            blocks = {name: block for name, block in blocks.items() if name not in on_chief}
        contents = {name: None if name in shared_digests else bytes(block.read()) for name, block in blocks.items()}
        return snapshot(rank), contents

    def _own_buffers(self) -> dict[int, Tensor]:
        """The buffers that the chief's state dicts do not give this rank, by index: they differ, or do not persist."""
        buffers = all_buffers(self._estimator)
        chiefs = [buffer.clone() for buffer in buffers] if self._cluster.size > 1 else buffers
        self._cluster.copy_from_chief(chiefs)
        modules = self._estimator.modules().values()
        persistent = {id(value) for module in modules for value in module.state_dict(keep_vars=True).values()}
        return {
            index: buffer
            for index, (buffer, chief) in enumerate(zip(buffers, chiefs, strict=True))
            if id(buffer) not in persistent or not (buffer is chief or buffer.equal(chief))
        }

    def _capture_weights(self) -> Weights | None:
        """Copy the weights as they are scored, on the chief. The average's entry has those that it replaces."""
        average = self._state.average
        modules = self._state.modules()
        with average.applied():
            states = {name: unwrapped_state_dict(module) for name, module in modules.items()}
            if scored := self._state.scored.state():
                states[SCORED] = scored
            states = self._shards.write_out("weights", states)
            if not self._cluster.is_chief:
                return None
            unchanged = self._frozen.unchanged() if self._frozen else []
            frozen = [(tensor, digest) for tensor, digest in unchanged if not average.replaces(tensor)]
            return snapshot_weights(modules, states, frozen)

    def _describe_model(self) -> dict[str, Any]:
        """Describe the model for a restore, apart from its tensors."""
        groups = [group for optimizer in self._state.optimizers.values() for group in optimizer.param_groups]
        attributes = self._state.app.attributes
        return {
            "built": self._state.built_shapes,
            "restructured": self._state.is_restructured(),
            "has_replaced_weights": bool(attributes and attributes.has_replaced_weights()),
            "has_added_groups": any(group.get("added") for group in groups),
            "modes": self._state.modes.state_dict(),
            "requires_grad": [param.requires_grad for param in self._estimator.named_parameters().values()],
        }

    def _model_params(self, valid: Mapping[str, float]) -> dict[str, Any]:
        """The model file's metadata. People pass that file on, so it has no settings and no secret."""
        progress = self._state.progress
        params = {"step": progress.step, "epoch": progress.epoch, "data": self._estimator.data.about, "valid": valid}
        return nests.map_instances(str, log.masked, snapshot(params))

    def _optimizer_file(self, states: dict[str, Any]) -> dict[str, Any]:
        """The content of optimizer.pt. A single optimizer's is not nested under a name."""
        params = {name: {"class": type(one).__name__, **one.defaults} for name, one in self._state.optimizers.items()}
        return {"optimizer_state_dict": states.get("", states), "optimizer_params": params.get("", params)}


def _optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """The state dict, less the state of parameters that have been taken out of their group, which torch cannot name."""
    members = {id(param) for param in optim.parameters(optimizer)}
    for param in [key for key in optimizer.state if isinstance(key, Tensor) and id(key) not in members]:
        del optimizer.state[param]
    return optimizer.state_dict()

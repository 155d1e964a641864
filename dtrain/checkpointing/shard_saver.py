"""Writing the sharded tensors of a checkpoint, each rank its own rows, before the chief writes the rest."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtrain.checkpointing.frozen import FrozenWeights
from dtrain.checkpointing.sender import Sender
from dtrain.cluster import shards
from dtrain.cluster.local import Cluster
from dtrain.estimator import Estimator
from dtrain.state import digest
from dtrain.storage import references
from dtrain.storage.checkpoints import CHECKPOINTS
from dtrain.storage.tree import FROZEN
from dtrain.utils import nests
from dtrain.utils.files import DRAFT_PREFIX, atomic_write, explain_write_errors, move


class ShardSaver:
    """Writes sharded tensors into draft folders for the coming checkpoint. Every rank calls its methods.

    Nothing is copied, so training waits for the disk. Frozen weights are written once, for as long as the ranks stay.
    Without a `folder`, nothing is written and only the shapes are kept.
    """

    def __init__(self, estimator: Estimator, cluster: Cluster, folder: Path | None, sender: Sender | None) -> None:
        self._sender = sender
        self._cluster = cluster
        self._root = folder / CHECKPOINTS if folder else None
        self._sharded = list(filter(shards.is_sharded, estimator.named_parameters().values()))
        self._frozen = FrozenWeights(self._frozen_shards) if folder else None
        self.begin()

    def _frozen_shards(self) -> list[Tensor]:
        return [shards.local(param) for param in self._sharded if not param.requires_grad]

    def begin(self) -> None:
        """Start on a new checkpoint."""
        self.drafts: dict[str, Path] = {}  # by the name that each takes in the checkpoint
        self.shared_names: list[str] = []  # of the folders of frozen weights that it refers to

    def write_out(self, name: str, state: Any) -> Any:
        """Write a state's sharded tensors, and return it with references in their place. "weights" may be frozen."""
        if not self._sharded:
            return state
        tensors = list(dict.fromkeys(filter(shards.is_sharded, nests.tensors(state))))
        if not tensors:
            return state
        stand_ins: dict[Tensor, Any]
        if self._root is None:
            stand_ins = {tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors}
        else:
            stand_ins = self._write_frozen(tensors, self._root) if name == "weights" else {}
            if changing := [tensor for tensor in tensors if tensor not in stand_ins]:
                self.drafts[name] = self._write_draft(changing, self._root / f"{DRAFT_PREFIX}{name}")
                stand_ins |= {tensor: references.shard_reference(name, str(key)) for key, tensor in enumerate(changing)}
        return references.map_values(lambda value: stand_ins[value] if shards.is_sharded(value) else value, state)

    def _write_frozen(self, tensors: list[Tensor], root: Path) -> dict[Tensor, Any]:
        """Store once those tensors that are unchanged on every rank, and return a reference for each."""
        assert self._frozen
        digests_here = dict(self._frozen.unchanged())
        by_rank = self._cluster.all_gather([digests_here.get(shards.local(tensor)) for tensor in tensors])
        unchanged = {tensor: digests for tensor, *digests in zip(tensors, *by_rank, strict=True) if all(digests)}
        if not unchanged:
            return {}
        name = digest.of_object(list(unchanged.values())) + ".shards"
        path = root / FROZEN / name
        if not self._cluster.from_chief(path.exists):
            draft = self._write_draft(list(unchanged), root / f"{DRAFT_PREFIX}{FROZEN}")
            self._cluster.from_chief(lambda: _commit(draft, path, root.parent))
        self.shared_names.append(name)
        return {
            tensor: references.shard_reference(f"../{FROZEN}/{name}", str(key)) for key, tensor in enumerate(unchanged)
        }

    def _write_draft(self, tensors: list[Tensor], draft: Path) -> Path:
        from dtrain.storage import sharded

        self._cluster.from_chief(lambda: shutil.rmtree(draft, ignore_errors=True))
        files = sharded.write({str(key): tensor.detach() for key, tensor in enumerate(tensors)}, draft, self._cluster)
        if self._sender:
            self._sender.hand_over(draft, files)
        return draft


def _commit(draft: Path, path: Path, run_folder: Path) -> None:
    with explain_write_errors(run_folder):
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path, sync=True) as target:
            move(draft, target)
